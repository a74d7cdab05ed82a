"""How often `check --since` fails a batch of 30 new images, by the share of errors in its labels.

A scratch git repository holds the images that the model is fitted on. Each batch is drawn from the others.
"""

import argparse
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import boxaudit
from boxaudit_core.records import Inspection, Query
from boxaudit_engine import inspector

BATCH_IMAGES = 30
HELD_OUT_SHARE = 0.3
ERROR_RATES = (0, 0.02, 0.05, 0.1, 0.2)
# Errors are planted in all the held-out images this many times, and each batch is drawn from one planting.
PLANTINGS = 10

# The JSON of a COCO file.
Coco = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/gate"))
    parser.add_argument("--batches", type=int, default=200)
    options = parser.parse_args()
    model = options.work / "model"

    training, held_out = split_labels(options.labels, options.images)
    repository = Repository(options.work / "repository", options.images, training)
    if not model.exists():
        repository.commit_training_images()
        boxaudit.fit(repository.folder, out=model)

    rng = np.random.default_rng(0)
    print("| Errors | Batches that fail | Mean estimate |\n|---|---|---|")
    with cached_inspections(model):
        for rate in ERROR_RATES:
            plantings = plant_errors(held_out, options.images, rate, options.work)
            verdicts = []
            for number in range(options.batches):
                noisy = plantings[number % PLANTINGS]
                batch_images = rng.choice(noisy["images"], BATCH_IMAGES, replace=False).tolist()
                repository.add_batch(subset(noisy, batch_images))
                verdict = boxaudit.check(repository.folder, since="HEAD", model=model)
                assert verdict.images == BATCH_IMAGES
                verdicts.append(verdict)
            failed = np.mean([not verdict.passed for verdict in verdicts])
            estimate = np.mean([verdict.error_rate.rate for verdict in verdicts])
            print(f"| {rate:.0%} | {failed:.1%} | {estimate:.1%} |", flush=True)


class Repository:
    """A git repository with the training images committed, and at most one batch added but not committed."""

    def __init__(self, folder: Path, source_images: Path, training: Coco) -> None:
        self.folder = folder
        self._source_images = source_images
        self._training = training
        folder.mkdir(parents=True, exist_ok=True)

    def commit_training_images(self) -> None:
        self._write(self._training, new_images=self._training["images"])
        self._git("init")
        self._git("add", "--all")
        self._git("commit", "--message", "labels")

    def add_batch(self, batch: Coco) -> None:
        """Put this batch in place of the last one."""
        self._git("clean", "--force", "-d")
        # Planting gave the batch's labels fresh ids, which may clash with the committed ones.
        new_labels = [label | {"id": f"new-{label['id']}"} for label in batch["annotations"]]
        combined = self._training | {
            "images": self._training["images"] + batch["images"],
            "annotations": self._training["annotations"] + new_labels,
        }
        self._write(combined, new_images=batch["images"])

    def _write(self, coco: Coco, new_images: list[dict[str, Any]]) -> None:
        (self.folder / "labels.json").write_text(json.dumps(coco))
        for image in new_images:
            file = self.folder / image["file_name"]
            file.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._source_images / image["file_name"], file)

    def _git(self, *arguments: str) -> None:
        identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com"]
        subprocess.run(["git", *identity, *arguments], cwd=self.folder, check=True, capture_output=True)


def split_labels(labels: Path, images: Path) -> tuple[Coco, Coco]:
    """The training and the held-out part. No held-out image has a near-duplicate among the training images."""
    coco = json.loads(labels.read_bytes())
    split = boxaudit.split(labels, images, sizes=(1 - HELD_OUT_SHARE, HELD_OUT_SHARE))
    held_out_names = set(split["images"]["val"])
    training = [image for image in coco["images"] if image["file_name"] not in held_out_names]
    held_out = [image for image in coco["images"] if image["file_name"] in held_out_names]
    return subset(coco, training), subset(coco, held_out)


def subset(coco: Coco, images: list[dict[str, Any]]) -> Coco:
    image_ids = {image["id"] for image in images}
    annotations = [label for label in coco["annotations"] if label["image_id"] in image_ids]
    return coco | {"images": images, "annotations": annotations}


def plant_errors(clean: Coco, images: Path, rate: float, work: Path) -> list[Coco]:
    """One noisy copy of the labels for each planting."""
    clean_file = work / "pool.json"
    clean_file.write_text(json.dumps(clean))
    plantings = []
    for seed in range(PLANTINGS):
        boxaudit.corrupt(clean_file, images, out=work / str(seed), gamma=rate, seed=seed)
        plantings.append(json.loads((work / str(seed) / "noisy.json").read_bytes()))
    return plantings


@contextmanager
def cached_inspections(model: Path) -> Iterator[None]:
    """The batches share their images, so one inspector serves them all, and answers each query once."""
    shared_inspector = inspector.Inspector.load(model)
    inspect = shared_inspector.inspect
    answers: dict[object, Inspection] = {}

    def cached_inspect(query: Query) -> Inspection:
        # A label's id and its place in the file differ from batch to batch, and do not change its score.
        label_keys = tuple((label.category, label.xyxy, label.crowd, label.difficult) for label in query.labels)
        key = (replace(query, labels=()), label_keys)
        if key not in answers:
            answers[key] = inspect(query)
        return answers[key]

    with (
        patch.multiple(inspector, MAX_CACHED_VIEWS=10**4, MAX_CACHED_BYTES=2**32),
        patch.object(shared_inspector, "inspect", cached_inspect),
        patch.object(inspector.Inspector, "load", return_value=shared_inspector),
    ):
        yield


if __name__ == "__main__":
    main()
