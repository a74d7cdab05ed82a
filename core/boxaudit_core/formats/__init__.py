"""Reads a dataset from its files, whose format is recognised from their content, and patches those files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import bdd100k, coco, cvat, kitti, label_studio, labelme, voc, yolo
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import DatasetPaths, read_names
from boxaudit_core.formats.recognising import label_files_by_format
from boxaudit_core.records import Dataset
from boxaudit_core.runtime.gc import no_garbage_collection


@dataclass(frozen=True)
class Format:
    # Reads the label files that were recognised as this format.
    read: Callable[[DatasetPaths, list[Path]], Dataset]
    # Returns the bytes of one label file after the edits, which must all be to that file. Only the edited records
    # change. It raises ValueError if the file cannot take an edit.
    patch: Callable[[bytes, Sequence[Edit], Dataset], bytes]


FORMATS = {
    "coco": Format(coco.read, coco.patch),
    "yolo": Format(yolo.read, yolo.patch),
    "voc": Format(voc.read, voc.patch),
    "kitti": Format(kitti.read, kitti.patch),
    "bdd100k": Format(bdd100k.read, bdd100k.patch),
    "cvat": Format(cvat.read, cvat.patch),
    "label-studio": Format(label_studio.read, label_studio.patch),
    "labelme": Format(labelme.read, labelme.patch),
}


@no_garbage_collection()
def read_dataset(
    path: str | Path,
    images: str | Path | None = None,
    *,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
) -> Dataset:
    """Read a dataset in any of the `FORMATS`. A bad label becomes a finding, not an exception.

    Args:
        path: The dataset's folder, or one label file.
        images: The folder of the images, if they are not in or below the labels' folder.
        format: The format to read, if the folder holds labels in several.
        names: A file of YOLO class names: one a line, or YAML with `names`.
        split: The only split to keep, such as "val".

    Returns:
        The images with their labels, and the findings about files and images.

    Raises:
        DatasetError: If there are no labels, or it is unclear how to read them.
    """
    for location in (path, images, names):
        if location is not None and not Path(location).exists():
            raise DatasetError(f"There is no file or folder {location}.")
    if format is not None and format not in FORMATS:
        raise DatasetError(f"Unknown format {format!r}; choose from {', '.join(FORMATS)}.")
    source = DatasetPaths(
        path=Path(path).absolute(),
        images=Path(images).absolute() if images else None,
        names=read_names(Path(names)) if names else None,
    )
    allowed = [format] if format else list(FORMATS)
    recognised = {name: files for name, files in label_files_by_format(source).items() if name in allowed}
    if not recognised:
        raise DatasetError(f"Found no labels in {path}. Looked for these formats: {', '.join(allowed)}.")
    if len(recognised) > 1:
        examples = ", ".join(f"{name} ({source.relative(files[0])})" for name, files in recognised.items())
        raise DatasetError(f"{path} holds labels in several formats: {examples}. Choose one with --format.")
    format, label_files = recognised.popitem()
    dataset = FORMATS[format].read(source, label_files)
    return dataset if split is None else _select_split(dataset, split)


def _select_split(dataset: Dataset, split: str) -> Dataset:
    samples = tuple(sample for sample in dataset.samples if sample.split == split)
    if not samples:
        splits = sorted({sample.split for sample in dataset.samples if sample.split})
        raise DatasetError(f"The dataset has no split {split!r}. Its splits: {', '.join(splits) or 'none'}.")
    other_images = {sample.name for sample in dataset.samples if sample.split != split}
    findings = tuple(finding for finding in dataset.findings if finding.image not in other_images)
    return replace(dataset, samples=samples, findings=findings)
