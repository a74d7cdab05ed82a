"""Prints the paper's Tables 1, 2 and 5 for EMNIST-Det, beside ours from a small Cascade R-CNN.

Each step's result is kept in the work folder, so a run that was stopped goes on where it was.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import boxaudit
from boxaudit_core.formats import read_dataset
from boxaudit_engine.model.quality import class_quality
from detections import out_of_fold

TRAIN_IMAGES, TEST_IMAGES = 15_000, 1000
METHODS = ("loss", "score", "entropy", "pd", "uncalibrated", "calibrated")
TYPES = {"all": "All", "missing": "Drop", "wrong_class": "Flip", "misplaced": "Shift", "spurious": "Spawn"}
# Schubert et al., Swin-T: AUROC of the loss, score, entropy and PD, then their max F1.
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
    work, data = options.work, options.work / "data"
    if not (data / "test.json").exists():
        boxaudit.emnist_det(options.glyphs, options.backgrounds, out=data, train=TRAIN_IMAGES, test=TEST_IMAGES)
    for split in (split for split in ("train", "test") if not (work / split / "truth.json").exists()):
        boxaudit.corrupt(data / f"{split}.json", out=work / split)
    train(work, {"clean": data / "train.json", "noisy": work / "train/noisy.json"})
    results = {name: evaluated(work, name) for name in ("clean", "noisy")}
    for name in results:
        print(f"mAP50 on the clean test labels, trained on {name} labels: {100 * clean_map(work, name):.1f}")
    for offset, measure in ((0, "auroc"), (4, "max_f1")):
        print(f"\n| {measure} | Train labels | {' | '.join(METHODS)} | naive |\n|---|---|{'---|' * (len(METHODS) + 1)}")
        for (type, name), paper in PAPER.items():
            ours = [results[name][method][type][measure] for method in (*METHODS, "naive")]
            theirs = [f" ({value:.1f})" for value in paper[offset : offset + 4]] + [""] * 3
            cells = (("-" if a is None else f"{100 * a:.1f}") + b for a, b in zip(ours, theirs, strict=True))
            print(f"| {TYPES[type]} | {name} | {' | '.join(cells)} |")


def train(work: Path, labels_of: dict[str, Path]) -> None:
    """Side by side, a core each."""
    script, one_core = Path(__file__).with_name("training.py"), os.environ | {"OMP_NUM_THREADS": "1"}
    runs = [
        subprocess.Popen([sys.executable, script, labels, work / "data", work / name], env=one_core)
        for name, labels in labels_of.items()
        if not (work / name / "epoch_1.pth").exists()
    ]
    if {run.wait() for run in runs} - {0}:
        sys.exit("Training failed.")


def evaluated(work: Path, name: str) -> dict:
    test, own = (work / "test/noisy.json", work / "data"), work / name
    if not (own / "model").exists():
        boxaudit.fit(*test, model=own / "config.py", checkpoint=own / "epoch_1.pth", out=own / "model")
    for method in (method for method in METHODS if not (own / method / "report.json").exists()):
        boxaudit.audit(*test, model=own / "model", method=method, out=own / method)
    return boxaudit.evaluate([own / method for method in METHODS], work / "test/truth.json", out=own)["methods"]


def clean_map(work: Path, name: str) -> float:
    images, classes = out_of_fold(work / name / "model", read_dataset(work / "data/test.json"))
    return float(np.mean([c.ap50 for c in class_quality([(found, on.targets) for _, on, found in images], classes)]))


if __name__ == "__main__":
    main()
