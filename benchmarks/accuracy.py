"""Prints the accuracy tables of docs/benchmarks.md. benchmarks/build_data.py builds the data folder.

Each case is audited with default settings and only its noisy labels, in the folder CASE-SEED of the work folder.
If that holds noisy.json and truth.json already, they are used. Its result is kept there too, so a run that was
stopped goes on where it was; delete the folder after changing the code.
"""

import argparse
import json
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

import boxaudit
from boxaudit.experiments.truth_files import read_truth
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import ERROR_TYPES
from boxaudit_core.statistics.ranking import SCORE_THRESHOLD
from cleaning import cleaning_gain
from detections import Detections, out_of_fold
from objectlab import objectlab_variants
from planting import plant_human_errors

# One method's figures on one case, by measure. A measure that does not apply is None or absent.
Figures = dict[str, float | None]


@dataclass(frozen=True)
class Case:
    """`errors` are the dataset's real ones, or are planted in a share `gamma` of its labels."""

    dataset: str
    errors: Literal["real", "paper", "human"]
    gamma: float = 0.2
    # A pretrained detector. Without one, the default detector is fitted.
    model: str | None = None


CASES = {
    "groceries": Case("groceries", "real"),
    "hazy": Case("hazy", "real"),
    "bccd": Case("bccd", "real"),
    "coco1200": Case("coco1200", "paper"),
    "aerial": Case("aerial", "paper"),
    "aquarium": Case("aquarium", "paper"),
    "aquarium-4%": Case("aquarium", "paper", gamma=0.04),
    "blood": Case("blood", "paper"),
    "blood-4%": Case("blood", "paper", gamma=0.04),
    "blood-human": Case("blood", "human"),
    "coco300": Case("coco300", "paper", model="facebook/detr-resnet-50"),
}
METHOD_TITLES = {"cleanlab": "cleanlab ObjectLab", "loss": "`--method loss`", "calibrated": "Default method"}
MEASURE_TITLES = {
    "max_f1": "Max F1",
    "precision_at_k": "Precision at 100",
    **{f"recall_{type}": f"Recall: {type.replace('_', ' ')}" for type in ERROR_TYPES},
    "type_accuracy": "Right type",
    "fix_accuracy": "Right fix",
    "calibration_error": "Calibration error",
    "estimated_over_actual": "Estimated / actual errors",
    "recall_at_threshold": f"Recall from {SCORE_THRESHOLD}",
    "precision_at_threshold": f"Precision from {SCORE_THRESHOLD}",
}


def main() -> None:
    options = parse_options()
    runs_by_case = {}
    gains = {}
    for name in options.cases:
        case = CASES[name]
        # The seed only chooses the planted errors.
        seeds = options.seeds[:1] if case.errors == "real" else options.seeds
        folders = {seed: options.work / f"{name}-{seed}" for seed in seeds}
        absent = [path for folder in folders.values() for path in absent_inputs(case, options.data, folder)]
        if absent:
            print(f"Skipping {name}: there is no {absent[0]}.", file=sys.stderr)
            continue
        runs_by_case[name] = [run_case(case, seed, options.data, folder) for seed, folder in folders.items()]
        if name in options.cleaning:
            gains[name] = run_cleaning(case, options.data, folders[seeds[0]])
    if not runs_by_case:
        sys.exit(f"{options.data} holds the data of no case. Build it with benchmarks/build_data.py.")

    ap_rows = {}
    for name, runs in runs_by_case.items():
        ap_rows[name] = {title: mean_of(runs, method, "ap") for method, title in METHOD_TITLES.items()}
    print_table("AP", ap_rows)
    detail_rows = {}
    for measure, title in MEASURE_TITLES.items():
        detail_rows[title] = {name: mean_of(runs, "calibrated", measure) for name, runs in runs_by_case.items()}
    print_table("Default method", detail_rows)
    if gains:
        print_table("mAP, trained on", gains)


def parse_options() -> argparse.Namespace:
    planted_cases = [name for name, case in CASES.items() if case.errors != "real"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds NAME/, NAME.json and, for real errors, NAME-truth.json")
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="plantings to take the mean of (default: 0)")
    parser.add_argument("--cleaning", nargs="+", choices=planted_cases, default=[], help="cases to refit on fixes")
    return parser.parse_args()


def has_noisy_labels(folder: Path) -> bool:
    return (folder / "noisy.json").exists() and (folder / "truth.json").exists()


def absent_inputs(case: Case, data: Path, folder: Path) -> list[Path]:
    inputs = [data / case.dataset]
    if not has_noisy_labels(folder):
        inputs.append(data / f"{case.dataset}.json")
        if case.errors == "real":
            inputs.append(data / f"{case.dataset}-truth.json")
    return [path for path in inputs if not path.exists()]


def write_noisy_labels(case: Case, seed: int, data: Path, folder: Path) -> None:
    """Write noisy.json and truth.json into `folder`."""
    labels = data / f"{case.dataset}.json"
    images = data / case.dataset
    folder.mkdir(parents=True, exist_ok=True)
    if case.errors == "real":
        shutil.copyfile(labels, folder / "noisy.json")
        shutil.copyfile(data / f"{case.dataset}-truth.json", folder / "truth.json")
    elif case.errors == "human":
        plant_human_errors(read_dataset(labels, images), case.gamma, seed, folder)
    else:
        boxaudit.corrupt(labels, images, out=folder, gamma=case.gamma, seed=seed)


def run_case(case: Case, seed: int, data: Path, folder: Path) -> dict[str, Any]:
    """Returns the figures of each method, and the `seconds` that the default audit took."""
    result_file = folder / "result.json"
    if result_file.exists():
        return json.loads(result_file.read_text())
    if not has_noisy_labels(folder):
        write_noisy_labels(case, seed, data, folder)
    labels = folder / "noisy.json"
    truth = folder / "truth.json"
    images = data / case.dataset

    started = time.monotonic()
    boxaudit.audit(labels, images, out=folder / "calibrated", model=case.model)
    seconds = round(time.monotonic() - started)
    # The other two methods get the detector that the default one has just fitted.
    model = folder / "calibrated/model"
    boxaudit.audit(labels, images, out=folder / "loss", model=model, method="loss")
    detections = out_of_fold(model, read_dataset(labels, images))

    result = {
        "seconds": seconds,
        "calibrated": measure_report(folder / "calibrated", truth),
        "loss": measure_report(folder / "loss", truth),
        "cleanlab": measure_cleanlab(detections, truth, folder / "cleanlab"),
    }
    result_file.write_text(json.dumps(result))
    print(folder.name, result, file=sys.stderr, flush=True)
    return result


def measure_report(report: Path, truth: Path) -> Figures:
    evaluation = boxaudit.evaluate(report, truth, match="id")
    ((name, details),) = evaluation["details"].items()
    recalls = {f"recall_{type}": recall for type, recall in details.pop("recall_by_type").items()}
    return evaluation["methods"][name]["all"] | recalls | details


def measure_cleanlab(detections: Detections, truth_file: Path, folder: Path) -> Figures:
    """The figures of the setting with the highest AP. Each setting's report is written into `folder`."""
    truth = read_truth(truth_file)
    # A truth that lists its images holds missing labels alone.
    only = "missing" if truth.images is not None else truth.only
    images_with_errors = {error.image for error in truth.errors}
    folder.mkdir(exist_ok=True)
    best: Figures = {"ap": 0.0}
    for number, (setting, proposals) in enumerate(objectlab_variants(detections, only).items()):
        # Such a setting finds nothing, and `evaluate` would take its report for that of another dataset.
        if images_with_errors.isdisjoint(proposal["image"] for proposal in proposals):
            continue
        report = folder / f"{number}.json"
        report.write_text(json.dumps({"method": f"cleanlab, {setting}", "proposals": proposals}))
        figures = measure_report(report, truth_file)
        if figures["ap"] > best["ap"]:
            best = figures
    return best


def run_cleaning(case: Case, data: Path, folder: Path) -> Figures:
    result_file = folder / "cleaning.json"
    if not result_file.exists():
        images = data / case.dataset
        clean = read_dataset(data / f"{case.dataset}.json", images)
        noisy = read_dataset(folder / "noisy.json", images)
        result_file.write_text(json.dumps(cleaning_gain(clean, noisy, folder / "calibrated", folder / "refitted")))
    return json.loads(result_file.read_text())


def mean_of(runs: list[dict[str, Any]], method: str, measure: str) -> float | None:
    values = [run[method].get(measure) for run in runs]
    return None if None in values else float(np.mean(values))


def print_table(title: str, rows: dict[str, Figures]) -> None:
    """Print as Markdown. Each row has the same keys, which are the titles of the columns."""
    columns = list(next(iter(rows.values())))
    print(f"\n| {title} | {' | '.join(columns)} |")
    print("|---" * (1 + len(columns)) + "|")
    for name, row in rows.items():
        cells = ["" if value is None else f"{value:.3f}" for value in row.values()]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
