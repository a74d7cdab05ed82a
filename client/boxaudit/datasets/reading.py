"""Which dataset a command was given, and the note of it that an audit leaves for `review` and `apply`."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_core.runtime.storage import read_versioned, write_atomically

FILE, FORMAT_VERSION = "dataset.json", 1
_PATHS = ("dataset", "images", "names")


@dataclass(frozen=True)
class DatasetFiles:
    dataset: str | Path
    images: str | Path | None = None
    format: str | None = None
    names: str | Path | None = None
    split: str | None = None
    group_by: str | None = None

    def read(self, shown: Progress = QUIET) -> Dataset:
        read = read_dataset(self.dataset, self.images, format=self.format, names=self.names, split=self.split)
        labels = sum(len(sample.labels) for sample in read.samples)
        counts = {"images": len(read.samples), "labels": labels, "classes": len(read.classes), **read.counts}
        shown.say(f"Read as {read.format}: " + ", ".join(f"{n:,} {of.replace('_', ' ')}" for of, n in counts.items()))
        return read

    def note_in(self, folder: Path, read: Dataset) -> None:
        """Paths are relative, so that the note holds in another checkout."""
        paths = {key: Path(given).resolve() for key in _PATHS if (given := getattr(self, key))}
        note = {
            "format_version": FORMAT_VERSION,
            **{key: Path(os.path.relpath(path, folder.resolve())).as_posix() for key, path in paths.items()},
            "format": read.format,
            "split": self.split,
            "group_by": self.group_by,
            "labels": {sample.name: labels_digest(sample) for sample in read.samples},
        }
        write_atomically(folder / FILE, json.dumps(note, indent=0).encode())


def labels_digest(sample: Sample) -> str:
    labels = [(one.id, one.category, [f"{v:.2f}" for v in one.xyxy], one.crowd) for one in sample.labels]
    return hashlib.sha256(json.dumps(labels).encode()).hexdigest()[:16]


def noted_labels(folder: Path) -> dict[str, str]:
    """By name, a digest of each image's labels as they were audited."""
    return _note(folder)["labels"]


def _note(folder: Path) -> dict[str, Any]:
    if not (folder / FILE).is_file():
        raise BoxauditError(f"{folder} has no {FILE}. Run `boxaudit audit DATASET --out {folder}` first.")
    return read_versioned(folder / FILE, FORMAT_VERSION, BoxauditError)


def audited_dataset(
    folder: Path, dataset: str | Path | None = None, images: str | Path | None = None
) -> tuple[DatasetFiles, Dataset]:
    """The dataset that was audited into `folder`, if its labels are still the same. It may have moved."""
    note = _note(folder)
    noted = {key: (folder.resolve() / note[key]).resolve() if key in note else None for key in _PATHS}
    path = dataset or noted["dataset"] or folder
    if not Path(path).exists():
        raise DatasetError(f"The audited dataset is not at {path}. Say where it is with --dataset and --images.")
    given = images or noted["images"], note["format"], noted["names"], note["split"], note.get("group_by")
    files = DatasetFiles(Path(path).resolve(), *given)
    require_unchanged(folder, read := files.read())
    return files, read


def require_unchanged(folder: Path, read: Dataset) -> None:
    now = {sample.name: labels_digest(sample) for sample in read.samples}
    if changed := sorted({name for name, _ in now.items() ^ noted_labels(folder).items()}):
        raise DatasetError(
            f"The labels have changed since the audit, on {len(changed):,} of the images, such as {changed[0]}. "
            f"Audit them again into {folder}: that keeps your decisions."
        )
