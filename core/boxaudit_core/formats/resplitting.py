"""Writes a dataset again under new splits.

In the `KEPT_FORMATS` the records are the user's own, with every field that they had. The rest are written as COCO.
"""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.formats.files import read_json
from boxaudit_core.formats.ids import id_text
from boxaudit_core.records import Dataset, Label, Sample
from boxaudit_core.records.locators import as_json_path

Record = dict[str, Any]


class _Folders(NamedTuple):
    """Where a split keeps its images and its label files."""

    images: str
    labels: str


_COCO_FOLDERS = _Folders(images="images", labels="")
_COCO_FILE = "annotations.json"
# The formats with a label file for each image.
_PER_IMAGE_FOLDERS = {
    "yolo": _Folders(images="images", labels="labels"),
    "voc": _Folders(images="JPEGImages", labels="Annotations"),
    "kitti": _Folders(images="image_2", labels="label_2"),
    "labelme": _Folders(images="", labels=""),
}
KEPT_FORMATS = ("coco", *_PER_IMAGE_FOLDERS)


def unique_file_names(samples: Sequence[Sample]) -> dict[str, str]:
    """By sample name, a file name such that all images, and their label files, can share one folder.

    An image keeps its own name, or gets a number as in a~2.jpg if its stem is taken.
    """
    file_names = {}
    # Stems are compared without case, as some file systems do.
    uses: Counter[str] = Counter()
    for sample in samples:
        original = PurePosixPath(sample.path.name if sample.path else sample.name.replace("\\", "/"))
        stem = original.stem
        while stem.casefold() in uses:
            uses[original.stem.casefold()] += 1
            stem = f"{original.stem}~{uses[original.stem.casefold()]}"
        uses[stem.casefold()] = 1
        file_names[sample.name] = stem + original.suffix
    return file_names


def write_splits(
    dataset: Dataset,
    splits: Mapping[str, Sequence[Sample]],
    file_names: Mapping[str, str],
    out: Path,
    with_images: bool,
) -> None:
    """Write a folder for each split into `out`. `file_names` are the `unique_file_names` of the samples."""
    folders = _PER_IMAGE_FOLDERS.get(dataset.format, _COCO_FOLDERS)
    coco_documents = _read_coco_documents(dataset) if dataset.format == "coco" else {}
    for split, samples in splits.items():
        image_folder = out / split / folders.images
        label_folder = out / split / folders.labels
        image_folder.mkdir(parents=True, exist_ok=True)
        label_folder.mkdir(parents=True, exist_ok=True)
        for sample in samples:
            if with_images and sample.path:
                shutil.copyfile(sample.path, image_folder / file_names[sample.name])

        if dataset.format in _PER_IMAGE_FOLDERS:
            for sample in samples:
                _copy_label_file(dataset, sample, file_names[sample.name], label_folder)
            continue
        renamed = [replace(sample, name=f"{folders.images}/{file_names[sample.name]}") for sample in samples]
        if dataset.format == "coco":
            (label_folder / _COCO_FILE).write_text(json.dumps(_coco_subset(renamed, coco_documents)))
        else:
            write_coco(replace(dataset, samples=_with_numbered_labels(renamed)), label_folder / _COCO_FILE)
    if dataset.format == "yolo":
        _write_yolo_config(dataset, list(splits), out / "data.yaml")


def _copy_label_file(dataset: Dataset, sample: Sample, image_name: str, folder: Path) -> None:
    original = dataset.root / (sample.file or "")
    # A background image in YOLO may have no label file.
    if not original.is_file():
        return
    copy = folder / (Path(image_name).stem + original.suffix)
    if dataset.format == "labelme":
        copy.write_text(json.dumps(read_json(original) | {"imagePath": image_name}, indent=2))
    else:
        shutil.copyfile(original, copy)


def _write_yolo_config(dataset: Dataset, splits: Sequence[str], file: Path) -> None:
    config: Record = {split: f"{split}/images" for split in splits}
    config["names"] = {int(number): name for number, name in (dataset.class_ids or {}).items()}
    if dataset.keypoint_values:
        for original_file in dataset.root.glob("*.y*ml"):
            original = yaml.safe_load(original_file.read_bytes())
            config |= {key: original[key] for key in ("kpt_shape", "flip_idx") if key in original}
    file.write_bytes(yaml.safe_dump(config, encoding="utf-8", allow_unicode=True, sort_keys=False))


def _with_numbered_labels(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Give the labels ids that are unique in a COCO file, and drop those that their reader found faulty."""
    ids = count(1)
    numbered = []
    for sample in samples:
        labels = tuple(replace(label, id=next(ids)) for label in sample.labels if not label.fault)
        numbered.append(replace(sample, labels=labels))
    return tuple(numbered)


def _read_coco_documents(dataset: Dataset) -> dict[str | None, Record]:
    """The parsed label files, by their names in `Sample.file`."""
    if dataset.class_ids is None:
        raise DatasetError("The label files number their classes differently, so their records cannot be mixed.")
    files = dict.fromkeys(sample.file for sample in dataset.samples)
    return {file: read_json(dataset.root / (file or "")) for file in files}


def _coco_subset(samples: Sequence[Sample], documents: Mapping[str | None, Record]) -> Record:
    """A COCO document of the samples' original records. Ids stay, unless they come from several files and clash."""

    def copy_record(item: Sample | Label) -> Record:
        section, index = as_json_path(item.locator)
        return dict(documents[item.file][str(section)][index])

    images = []
    annotations_by_image = []
    for sample in samples:
        images.append(copy_record(sample) | {"file_name": sample.name})
        annotations_by_image.append([copy_record(label) for label in sample.labels])
    annotations = [record for records in annotations_by_image for record in records]
    if len(documents) > 1:
        _renumber_if_ids_clash(images)
        _renumber_if_ids_clash(annotations)
    for image, records in zip(images, annotations_by_image, strict=True):
        for record in records:
            record["image_id"] = image["id"]

    categories = {}
    for document in documents.values():
        for category in document["categories"]:
            if isinstance(category, dict):
                categories[id_text(category.get("id"))] = category
    first_document = next(iter(documents.values()))
    return first_document | {"images": images, "annotations": annotations, "categories": list(categories.values())}


def _renumber_if_ids_clash(records: Sequence[Record]) -> None:
    ids = {id_text(record.get("id")) for record in records}
    if len(ids) < len(records):
        for number, record in enumerate(records, 1):
            record["id"] = number
