"""`split`: a copy of a dataset in new splits, with near-duplicates kept together and the classes balanced."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.spreadsheet import write_csv
from boxaudit_core.duplicates.index import joined
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats.resplitting import KEPT_FORMATS, file_names, write_splits
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_core.runtime.storage import new_folder, require_empty
from boxaudit_core.statistics.splitting import stratified_group_split

SPLITS = ("train", "val", "test")


def split(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    sizes: Sequence[float] = (70, 15, 15),
    group_field: str | None = None,
    labels_only: bool = False,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> dict[str, Any]:
    """`sizes` are those of train, val and perhaps test. With no `out`, it only says what the splits would be."""
    if not 2 <= len(sizes) <= 3 or not all(0 < size < np.inf for size in sizes):
        raise BoxauditError(f"Wanted two or three sizes above 0, such as 70 15 15; got {' '.join(map(str, sizes))}.")
    if out is not None:
        require_empty(Path(out))
        if Path(out).resolve().is_relative_to(Path(dataset).resolve()):
            raise BoxauditError(
                f"{out} is inside the dataset, which would then hold every label twice. Choose another."
            )
    read = DatasetFiles(dataset, images, format, names, split).read(Progress(progress))
    samples, duplicates = read.samples, Duplicates(read, group_by, Progress(progress))
    if len(duplicates.samples) < len(samples) / 2:
        raise DatasetError("Near-duplicates are found from the images, and most are absent. Name them with --images.")
    number = {sample.name: index for index, sample in enumerate(samples)}
    links = [(number[first], number[other]) for first, *others in duplicates.groups() for other in others]
    group_of = joined(len(samples), [*links, *_sharing(samples, group_field)])
    counts = [Counter(label.category for label in sample.labels) for sample in samples]
    part_of = stratified_group_split(
        group_of, np.array([[own[c] for c in read.classes] for own in counts]), sizes, require_seed(seed)
    )
    splits = {name: [samples[i] for i in np.flatnonzero(part_of == at)] for at, name in enumerate(SPLITS[: len(sizes)])}
    if not all(splits.values()):
        raise DatasetError(
            f"The images form {len(set(group_of)):,} groups, the largest of {np.bincount(group_of).max():,} images, "
            f"which cannot fill {len(sizes)} splits without leakage."
        )
    if out is not None:
        with new_folder(Path(out)) as draft:
            write_splits(read, splits, files := file_names(samples), draft, not labels_only)
            rows = (
                (s.name, s.split, SPLITS[part_of[i]], files[s.name], int(group_of[i])) for i, s in enumerate(samples)
            )
            write_csv(draft / "boxaudit-splits.csv", ["image", "old_split", "split", "new_name", "group"], rows)
    labels = {name: Counter(label.category for s in own for label in s.labels) for name, own in splits.items()}
    return {
        "images": {name: [sample.name for sample in own] for name, own in splits.items()},
        "objects": {name: {c: own[c] for c in read.classes} for name, own in labels.items()},
        "groups": len(set(group_of)),
        "notes": list(_notes(read, labels)),
    }


def _sharing(samples: Sequence[Sample], field: str | None) -> Iterator[tuple[int, int]]:
    """Pairs of images that have the same value of the field, on themselves or on a label."""
    first, known = dict[str, int](), set[str]()
    for index, sample in enumerate(samples if field else ()):
        for name, value in {*sample.tags, *(tag for label in sample.labels for tag in label.tags)}:
            known.add(name)
            if name == field:
                yield index, first.setdefault(value, index)
    if field and not first:
        raise DatasetError(
            f"No image or label has the field {field!r}. They have: {', '.join(sorted(known)) or 'none'}."
        )


def _notes(dataset: Dataset, labels: Mapping[str, Counter[str]]) -> Iterator[str]:
    for name, own in labels.items():
        if absent := sorted({c for other in labels.values() for c in other} - {*own}):
            yield f"{name} has no {', '.join(absent)}: too few groups hold them."
    if dataset.format not in KEPT_FORMATS:
        yield f"The copy is in COCO format, with only the boxes of the {dataset.format} files."
    if left := dataset.counts.get("unlisted_images", 0) + dataset.counts.get("unreadable_label_files", 0):
        yield f"{left:,} images are left out, since they have no label file that can be read."
    if left := sum(found.code in ("unknown_image", "malformed_record") for found in dataset.findings):
        yield f"{left:,} records are left out, since they belong to no image. `boxaudit describe` lists them."
