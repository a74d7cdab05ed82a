"""Prints the accuracy tables of docs/benchmarks.md.

Each case is audited with default settings and only its noisy labels. Results are kept in the work
folder, so a run that was stopped goes on where it was; delete the folder after changing the code.
"""

import argparse
import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import boxaudit
from boxaudit_core.formats import read_dataset
from cleaning import cleaning_gain
from detections import out_of_fold
from objectlab import objectlab_variants
from planting import plant_human_errors

DETAILS = [
    *(f"recall_{kind}" for kind in ("missing", "wrong_class", "misplaced", "spurious")),
    *("type_accuracy", "fix_accuracy", "precision_at_100", "calibration_error", "expected_over_actual"),
]


@dataclass(frozen=True)
class Case:
    dataset: str
    errors: str
    seeds: tuple[int, ...] = (0,)
    gamma: float = 0.2
    model: str | None = None


CASES = {
    "aquarium": Case("aquarium", "paper", (0, 1)),
    "blood": Case("blood", "paper", (0, 1)),
    "bccd": Case("bccd", "real"),
    "blood-4%": Case("blood", "paper", gamma=0.04),
    "blood-human": Case("blood", "human"),
    "coco300": Case("coco300", "paper", (0, 1), model="facebook/detr-resnet-50"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds NAME/ and NAME.json for each dataset, and bccd-truth.json")
    parser.add_argument("--judge", type=Path, required=True, help="a script with the commands corrupt and score")
    parser.add_argument("--work", type=Path, default=Path("build/accuracy"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--cleaning", nargs="*", choices=CASES, default=["aquarium"], help="cases to refit on fixes")
    options = parser.parse_args()
    results = {name: [run(name, seed, options) for seed in CASES[name].seeds] for name in options.cases}

    def means(method: str, measures: list[str], name: str) -> list[float | None]:
        runs = [result[method] for result in results[name]]
        return [np.mean([one[measure] for one in runs]) if measure in runs[0] else None for measure in measures]

    methods = ["cleanlab", "loss", "calibrated"]
    show("AP", methods, {name: [means(method, ["ap"], name)[0] for method in methods] for name in results})
    show("Default method", DETAILS, {name: means("calibrated", DETAILS, name) for name in results})
    gains = {name: cleaned(name, options) for name in options.cleaning if name in results}
    show("mAP, trained on", ["noisy, IoU 0.5", "fixed, IoU 0.5", "noisy, IoU 0.75", "fixed, IoU 0.75"], gains)


def run(name: str, seed: int, options: argparse.Namespace) -> dict:
    case, folder = CASES[name], options.work / f"{name}-{seed}"
    if (kept := folder / "result.json").exists():
        return json.loads(kept.read_text())

    def judge(*arguments: object) -> str:
        return subprocess.check_output([sys.executable, options.judge, *map(str, arguments)], text=True)

    folder.mkdir(parents=True, exist_ok=True)
    images, given = options.data / case.dataset, options.data / f"{case.dataset}.json"
    labels, truth = folder / "noisy.json", folder / "truth.json"
    if case.errors == "real":
        labels, truth = given, options.data / f"{case.dataset}-truth.json"
    elif case.errors == "human":
        plant_human_errors(read_dataset(given, images), case.gamma, seed, folder)
    else:
        judge("corrupt", given, folder, "--seed", seed, "--gamma", case.gamma)

    started, model = time.monotonic(), folder / "calibrated/model"
    boxaudit.audit(labels, images, out=folder / "calibrated", model=case.model)
    result: dict = {"seconds": round(time.monotonic() - started)}
    boxaudit.audit(labels, images, out=folder / "loss", model=model, method="loss")
    for method in ("calibrated", "loss"):
        result[method] = json.loads(judge("score", truth, folder / method / "report.json"))
    scores = []
    for proposals in objectlab_variants(*out_of_fold(model, read_dataset(labels, images))):
        (folder / "cleanlab.json").write_text(json.dumps({"proposals": proposals}))
        scores.append(json.loads(judge("score", truth, folder / "cleanlab.json")))
    result["cleanlab"] = max(scores, key=lambda score: score["ap"])
    kept.write_text(json.dumps(result))
    print(name, seed, result, file=sys.stderr, flush=True)
    return result


def cleaned(name: str, options: argparse.Namespace) -> list[float]:
    folder, dataset = options.work / f"{name}-0", CASES[name].dataset
    if not (kept := folder / "cleaning.json").exists():
        clean = read_dataset(options.data / f"{dataset}.json", options.data / dataset)
        noisy = read_dataset(folder / "noisy.json", options.data / dataset)
        kept.write_text(json.dumps(cleaning_gain(clean, noisy, folder / "calibrated", folder / "refitted")))
    return json.loads(kept.read_text())


def show(title: str, columns: list[str], rows: dict[str, list]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join('' if value is None else f'{value:.3f}' for value in values)} |")


if __name__ == "__main__":
    main()
