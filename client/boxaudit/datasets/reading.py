"""Reads the dataset that a command was given, and the note of it that an audit leaves for `review` and `apply`."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.hashing import digest
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_core.runtime.storage import read_versioned, write_atomically

NOTE_FILE = "dataset.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class DatasetFiles:
    """Where a dataset is and how to read it. The fields are the options of the same names."""

    dataset: str | Path
    images: str | Path | None = None
    format: str | None = None
    names: str | Path | None = None
    split: str | None = None
    group_by: str | None = None

    def read(self, progress: Progress = QUIET) -> Dataset:
        dataset = read_dataset(self.dataset, self.images, format=self.format, names=self.names, split=self.split)
        counts = {
            "images": len(dataset.samples),
            "labels": sum(len(sample.labels) for sample in dataset.samples),
            "classes": len(dataset.classes),
            **dataset.counts,
        }
        phrases = [f"{count:,} {noun.replace('_', ' ')}" for noun, count in counts.items()]
        progress.say(f"Read as {dataset.format}: {', '.join(phrases)}")
        return dataset

    def write_note(self, folder: Path, dataset: Dataset) -> None:
        """Write the folder's dataset.json. Its paths are relative, so that it holds in another checkout."""
        note: dict[str, object] = {"format_version": FORMAT_VERSION}
        for key, path in (("dataset", self.dataset), ("images", self.images), ("names", self.names)):
            if path:
                relative = os.path.relpath(Path(path).resolve(), folder.resolve())
                note[key] = Path(relative).as_posix()
        note["format"] = dataset.format
        note["split"] = self.split
        note["group_by"] = self.group_by
        note["labels"] = _digests_by_image(dataset)
        write_atomically(folder / NOTE_FILE, json.dumps(note, indent=0).encode())


def audited_dataset(
    folder: Path, dataset: str | Path | None = None, images: str | Path | None = None
) -> tuple[DatasetFiles, Dataset]:
    """Read the dataset that was audited into `folder`, and raise if its labels have changed since.

    `dataset` and `images` say where these are now, if they have moved.
    """
    note = _read_note(folder)

    def noted_path(key: str) -> Path | None:
        return (folder.resolve() / note[key]).resolve() if key in note else None

    path = dataset or noted_path("dataset") or folder
    if not Path(path).exists():
        raise DatasetError(f"The audited dataset is not at {path}. Say where it is with --dataset and --images.")
    files = DatasetFiles(
        dataset=Path(path).resolve(),
        images=images or noted_path("images"),
        format=note["format"],
        names=noted_path("names"),
        split=note["split"],
        group_by=note.get("group_by"),
    )
    current = files.read()
    require_unchanged(folder, current)
    return files, current


def require_unchanged(folder: Path, dataset: Dataset) -> None:
    """Raise unless the dataset has the same images and labels as when it was audited into `folder`."""
    differences = _digests_by_image(dataset).items() ^ audited_label_digests(folder).items()
    changed = sorted({name for name, _ in differences})
    if changed:
        raise DatasetError(
            f"The labels have changed since the audit, on {len(changed):,} of the images, such as {changed[0]}. "
            f"Audit them again into {folder}: that keeps your decisions."
        )


def audited_label_digests(folder: Path) -> dict[str, str]:
    """For each image's name, a digest of its labels as they were audited."""
    return _read_note(folder)["labels"]


def _read_note(folder: Path) -> dict[str, Any]:
    file = folder / NOTE_FILE
    if not file.is_file():
        raise BoxauditError(f"{folder} has no {NOTE_FILE}. Run `boxaudit audit DATASET --out {folder}` first.")
    return read_versioned(file, FORMAT_VERSION, BoxauditError)


def _digests_by_image(dataset: Dataset) -> dict[str, str]:
    return {sample.name: _labels_digest(sample) for sample in dataset.samples}


def _labels_digest(sample: Sample) -> str:
    """Users' dataset.json files hold this digest, so any change to it would make every earlier audit look stale."""
    labels = []
    for label in sample.labels:
        corners = [f"{value:.2f}" for value in label.xyxy]
        labels.append((label.id, label.category, corners, label.crowd))
    return digest(json.dumps(labels).encode())[:16]
