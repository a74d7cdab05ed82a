"""Prints the paper's Tables 1, 2 and 5 for EMNIST-Det, beside ours from a small Cascade R-CNN.

Each step's result is kept in the work folder, so a run that was stopped goes on where it was.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import boxaudit
from boxaudit_core.formats import read_dataset
from detections import mean_ap, out_of_fold

TRAIN_IMAGES = 15_000
TEST_IMAGES = 1000
METHODS = ("loss", "score", "entropy", "pd", "uncalibrated", "calibrated")
PAPER_TYPE_NAMES = {"all": "All", "missing": "Drop", "wrong_class": "Flip", "misplaced": "Shift", "spurious": "Spawn"}
# Schubert et al., Swin-T, by type of error and training labels: the AUROC of the loss, score, entropy and PD,
# then their max F1.
PAPER = {
    ("all", "clean"): (99.46, 73.24, 71.49, 59.67, 95.54, 64.74, 49.58, 62.32),
    ("all", "noisy"): (99.40, 82.44, 77.32, 62.26, 93.43, 62.37, 45.25, 62.24),
    ("missing", "clean"): (98.94, 99.12, 88.16, 0.00, 94.91, 89.63, 56.70, 0.00),
    ("missing", "noisy"): (98.85, 99.19, 88.22, 0.00, 93.27, 90.24, 48.97, 0.00),
    ("wrong_class", "clean"): (99.74, 99.78, 91.09, 99.34, 92.89, 90.08, 59.51, 86.79),
    ("wrong_class", "noisy"): (99.62, 99.83, 90.79, 99.51, 89.42, 88.70, 49.32, 87.44),
    ("misplaced", "clean"): (99.80, 51.52, 93.55, 40.71, 91.76, 11.14, 49.41, 10.61),
    ("misplaced", "noisy"): (99.56, 50.26, 88.01, 50.70, 87.86, 10.92, 40.71, 10.88),
    ("spurious", "clean"): (99.37, 75.62, 97.92, 97.04, 98.87, 19.89, 65.08, 78.97),
    ("spurious", "noisy"): (99.68, 50.95, 98.48, 97.16, 97.77, 19.26, 59.18, 79.33),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("glyphs", type=Path, help="as for `boxaudit emnist-det`")
    parser.add_argument("backgrounds", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/glyphs"))
    options = parser.parse_args()
    work = options.work
    data = work / "data"
    if not (data / "test.json").exists():
        boxaudit.emnist_det(options.glyphs, options.backgrounds, out=data, train=TRAIN_IMAGES, test=TEST_IMAGES)
    for split in ("train", "test"):
        if not (work / split / "truth.json").exists():
            boxaudit.corrupt(data / f"{split}.json", out=work / split)

    training_labels = {"clean": data / "train.json", "noisy": work / "train/noisy.json"}
    train_detectors(work, training_labels)
    results = {name: evaluate_detector(work, name) for name in training_labels}
    for name in training_labels:
        detections = out_of_fold(work / name / "model", read_dataset(data / "test.json"))
        print(f"mAP50 on the clean test labels, trained on {name} labels: {100 * mean_ap(detections, 0.5):.1f}")
    print_table("auroc", results, paper_columns=slice(0, 4))
    print_table("max_f1", results, paper_columns=slice(4, 8))


def train_detectors(work: Path, training_labels: dict[str, Path]) -> None:
    """Train a detector on each label file, side by side and on one core each."""
    script = Path(__file__).with_name("training.py")
    one_core = os.environ | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, script, labels, work / "data", work / name], env=one_core)
        for name, labels in training_labels.items()
        if not (work / name / "epoch_1.pth").exists()
    ]
    exit_codes = [process.wait() for process in processes]
    if any(exit_codes):
        sys.exit("Training failed.")


def evaluate_detector(work: Path, name: str) -> dict[str, Any]:
    """Audit the noisy test labels by every method, with one trained detector. Returns the figures by method."""
    labels = work / "test/noisy.json"
    images = work / "data"
    folder = work / name
    if not (folder / "model").exists():
        boxaudit.fit(
            labels, images, model=folder / "config.py", checkpoint=folder / "epoch_1.pth", out=folder / "model"
        )
    for method in METHODS:
        if not (folder / method / "report.json").exists():
            boxaudit.audit(labels, images, model=folder / "model", method=method, out=folder / method)
    reports = [folder / method for method in METHODS]
    return boxaudit.evaluate(reports, work / "test/truth.json", out=folder)["methods"]


def print_table(measure: str, results: dict[str, Any], paper_columns: slice) -> None:
    """The paper's figures follow ours in brackets, for the methods that it has."""
    methods = [*METHODS, "naive"]
    print(f"\n| {measure} | Train labels | {' | '.join(methods)} |")
    print("|---" * (2 + len(methods)) + "|")
    for (error_type, name), paper_row in PAPER.items():
        values = [results[name][method][error_type][measure] for method in methods]
        cells = ["-" if value is None else f"{100 * value:.1f}" for value in values]
        for column, paper_value in enumerate(paper_row[paper_columns]):
            cells[column] += f" ({paper_value:.1f})"
        print(f"| {PAPER_TYPE_NAMES[error_type]} | {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
