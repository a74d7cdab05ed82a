"""Reads a dataset from its files, whose format is recognised from their content."""

from dataclasses import replace
from pathlib import Path

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import bdd100k, coco, cvat, kitti, label_studio, labelme, voc, yolo
from boxaudit_core.formats.files import DatasetPaths, read_names
from boxaudit_core.formats.recognising import label_files
from boxaudit_core.records import Dataset
from boxaudit_core.runtime.gc import no_garbage_collection

READERS = {
    "coco": coco.read,
    "yolo": yolo.read,
    "voc": voc.read,
    "kitti": kitti.read,
    "bdd100k": bdd100k.read,
    "cvat": cvat.read,
    "label-studio": label_studio.read,
    "labelme": labelme.read,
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
    for given in (path, images, names):
        if given is not None and not Path(given).exists():
            raise DatasetError(f"There is no file or folder {given}.")
    if format is not None and format not in READERS:
        raise DatasetError(f"Unknown format {format!r}; choose from {', '.join(READERS)}.")
    source = DatasetPaths(
        Path(path).absolute(), Path(images).absolute() if images else None, read_names(Path(names)) if names else None
    )
    tried = [format] if format else list(READERS)
    found = {name: files for name, files in label_files(source).items() if name in tried}
    if not found:
        raise DatasetError(f"Found no labels in {path}. Looked for these formats: {', '.join(tried)}.")
    if len(found) > 1:
        examples = ", ".join(f"{name} ({source.relative(files[0])})" for name, files in found.items())
        raise DatasetError(f"{path} holds labels in several formats: {examples}. Choose one with --format.")
    ((chosen, files),) = found.items()
    dataset = READERS[chosen](source, files)
    return dataset if split is None else _only(dataset, split)


def _only(dataset: Dataset, split: str) -> Dataset:
    samples = tuple(sample for sample in dataset.samples if sample.split == split)
    if not samples:
        known = ", ".join(sorted({sample.split for sample in dataset.samples if sample.split})) or "none"
        raise DatasetError(f"The dataset has no split {split!r}. Its splits: {known}.")
    others = {sample.name for sample in dataset.samples if sample.split != split}
    findings = tuple(found for found in dataset.findings if found.image not in others)
    return replace(dataset, samples=samples, findings=findings)
