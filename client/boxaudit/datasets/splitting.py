"""`split`: a copy of a dataset in new splits, with near-duplicates kept together and the classes balanced."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxaudit.datasets.applying import require_outside_dataset
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.spreadsheet import write_csv
from boxaudit_core import defaults
from boxaudit_core.duplicates.index import connected_components
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.formats.resplitting import KEPT_FORMATS, unique_file_names, write_splits
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.seeds import require_seed
from boxaudit_core.runtime.storage import new_folder, require_empty
from boxaudit_core.statistics.splitting import stratified_group_split

SPLITS = ("train", "val", "test")
ASSIGNMENTS = "boxaudit-splits.csv"


def split(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    sizes: Sequence[float] = defaults.SPLIT_SIZES,
    group_field: str | None = None,
    labels_only: bool = False,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = defaults.SEED,
    progress: bool = False,
) -> dict[str, Any]:
    """Make a stratified group split: near-duplicate images stay together, and each split gets its share of each class.

    Args:
        dataset: The dataset's folder, or one label file. It is never changed.
        images: The folder of the images, if they are not in or below the labels' folder.
        out: A new or empty folder, outside the dataset, for the copy. Without it, nothing is written.
        sizes: The relative sizes of train, val and, if there is a third, test.
        group_field: A field of the images or labels, such as a video's id. Images that share a value stay together.
        labels_only: Do not copy the images.
        format: The format to read, if the folder holds labels in several.
        names: A file of YOLO class names: one a line, or YAML with `names`.
        split: Read only this one of the dataset's present splits.
        group_by: A regular expression. Images whose names give the same match stay together.
        seed: The seed of the random assignment.
        progress: Show progress on standard error.

    Returns:
        A dict with `images` (the image names in each split), `objects` (each split's number of labels by class),
        `groups` (how many groups the images form) and `notes`.

    Raises:
        BoxauditError: If `sizes`, `seed` or `out` cannot be used.
        DatasetError: If the dataset cannot be read, most of its images are absent, nothing has `group_field`, or
            there are too few groups to fill the splits.
    """
    if not 2 <= len(sizes) <= 3 or not all(0 < size < np.inf for size in sizes):
        raise BoxauditError(f"Wanted two or three sizes above 0, such as 70 15 15; got {' '.join(map(str, sizes))}.")
    if out is not None:
        require_empty(Path(out))
        require_outside_dataset(out, dataset)
    original = DatasetFiles(dataset, images, format, names, split).read(Progress(progress))

    group_of = _group_images(original, group_by, group_field, Progress(progress))
    group_count = len(set(group_of))
    class_counts = np.array([list(_count_classes([sample], original).values()) for sample in original.samples])
    split_of = stratified_group_split(group_of, class_counts, sizes, require_seed(seed))
    splits: dict[str, list[Sample]] = {name: [] for name in SPLITS[: len(sizes)]}
    for sample, split_index in zip(original.samples, split_of, strict=True):
        splits[SPLITS[split_index]].append(sample)
    if not all(splits.values()):
        raise DatasetError(
            f"The images form {group_count:,} groups, the largest of {np.bincount(group_of).max():,} images, "
            f"which cannot fill {len(sizes)} splits without leakage."
        )

    if out is not None:
        file_names = unique_file_names(original.samples)
        with new_folder(Path(out)) as draft:
            write_splits(original, splits, file_names, draft, with_images=not labels_only)
            _write_assignments(draft / ASSIGNMENTS, original.samples, split_of, group_of, file_names)
    return {
        "images": {name: [sample.name for sample in samples] for name, samples in splits.items()},
        "objects": {name: _count_classes(samples, original) for name, samples in splits.items()},
        "groups": group_count,
        "notes": list(_notes(original, splits)),
    }


def _group_images(dataset: Dataset, group_by: str | None, group_field: str | None, progress: Progress) -> Array:
    """A group number for each sample, (N,). The images of a group must go to the same split."""
    duplicates = Duplicates(dataset, group_by, progress)
    if len(duplicates.samples) < len(dataset.samples) / 2:
        raise DatasetError("Near-duplicates are found from the images, and most are absent. Name them with --images.")
    index_of = {sample.name: index for index, sample in enumerate(dataset.samples)}
    links: list[tuple[int, int]] = []
    for first, *others in duplicates.groups():
        links += [(index_of[first], index_of[other]) for other in others]
    if group_field:
        links += _links_by_field(dataset.samples, group_field)
    return connected_components(len(dataset.samples), links)


def _links_by_field(samples: Sequence[Sample], field: str) -> list[tuple[int, int]]:
    """Index pairs of images that have the same value of the field, on themselves or on a label."""
    links = []
    first_with_value: dict[str, int] = {}
    field_names = set()
    for index, sample in enumerate(samples):
        label_tags = [tag for label in sample.labels for tag in label.tags]
        for name, value in {*sample.tags, *label_tags}:
            field_names.add(name)
            if name == field:
                links.append((index, first_with_value.setdefault(value, index)))
    if not links:
        available = ", ".join(sorted(field_names)) or "none"
        raise DatasetError(f"No image or label has the field {field!r}. They have: {available}.")
    return links


def _count_classes(samples: Iterable[Sample], dataset: Dataset) -> dict[str, int]:
    """The samples' number of labels for each of the dataset's classes."""
    counts = Counter(label.category for sample in samples for label in sample.labels)
    return {category: counts[category] for category in dataset.classes}


def _write_assignments(
    file: Path, samples: Sequence[Sample], split_of: Array, group_of: Array, file_names: Mapping[str, str]
) -> None:
    rows = [
        (sample.name, sample.split, SPLITS[split_index], file_names[sample.name], int(group))
        for sample, split_index, group in zip(samples, split_of, group_of, strict=True)
    ]
    write_csv(file, ["image", "old_split", "split", "new_name", "group"], rows)


def _notes(dataset: Dataset, splits: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    used_classes = {label.category for sample in dataset.samples for label in sample.labels}
    for name, samples in splits.items():
        absent = used_classes - {label.category for sample in samples for label in sample.labels}
        if absent:
            yield f"{name} has no {', '.join(sorted(absent))}: too few groups hold them."
    if dataset.format not in KEPT_FORMATS:
        yield f"The copy is in COCO format, with only the boxes of the {dataset.format} files."
    omitted_images = dataset.counts.get("unlisted_images", 0) + dataset.counts.get("unreadable_label_files", 0)
    if omitted_images:
        yield f"{omitted_images:,} images are left out, since they have no label file that can be read."
    stray_records = sum(finding.code in ("unknown_image", "malformed_record") for finding in dataset.findings)
    if stray_records:
        yield f"{stray_records:,} records are left out, since they belong to no image. `boxaudit describe` lists them."
