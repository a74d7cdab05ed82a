"""Writes a dataset again under new splits. The records are the user's own, with every field that they had."""

import json
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.coco import key
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.formats.files import read_json
from boxaudit_core.records import Dataset, Sample

# The formats with a label file for each image: the folders of a split's images and of its labels.
_FOLDERS = {
    "yolo": ("images", "labels"),
    "voc": ("JPEGImages", "Annotations"),
    "kitti": ("image_2", "label_2"),
    "labelme": ("", ""),
}
KEPT_FORMATS = ("coco", *_FOLDERS)


def file_names(samples: Sequence[Sample]) -> dict[str, str]:
    """Each image's name in a folder that it shares with any other: its own, numbered if the stem is taken."""
    names, taken = {}, Counter[str]()
    for sample in samples:
        own = PurePosixPath(sample.path.name if sample.path else sample.name.replace("\\", "/"))
        stem = own.stem
        while stem.casefold() in taken:
            taken[own.stem.casefold()] += 1
            stem = f"{own.stem}~{taken[own.stem.casefold()]}"
        taken[stem.casefold()] = 1
        names[sample.name] = stem + own.suffix
    return names


def write_splits(
    dataset: Dataset, splits: Mapping[str, Sequence[Sample]], names: Mapping[str, str], out: Path, with_images: bool
) -> None:
    pictures, labels = _FOLDERS.get(dataset.format, ("images", ""))
    originals = cache(lambda file: read_json(dataset.root / file))
    for split, samples in splits.items():
        for folder in (pictures, labels):
            (out / split / folder).mkdir(parents=True, exist_ok=True)
        for sample in samples:
            name, own = Path(names[sample.name]), dataset.root / (sample.file or "")
            if with_images and sample.path:
                shutil.copyfile(sample.path, out / split / pictures / name)
            if dataset.format in _FOLDERS and own.is_file():
                copy = shutil.copyfile(own, out / split / labels / (name.stem + own.suffix))
                if dataset.format == "labelme":
                    copy.write_text(json.dumps(read_json(own) | {"imagePath": str(name)}, indent=2))
        moved = [replace(sample, name=f"images/{names[sample.name]}") for sample in samples]
        if dataset.format == "coco":
            (out / split / "annotations.json").write_text(json.dumps(_coco(moved, dataset, originals)))
        elif dataset.format not in _FOLDERS:
            write_coco(replace(dataset, samples=_numbered(moved)), out / split / "annotations.json")
    if dataset.format == "yolo":
        classes = {int(number): name for number, name in (dataset.class_ids or {}).items()}
        configs = (yaml.safe_load(file.read_bytes()) for file in dataset.root.glob("*.y*ml") if dataset.keypoint_values)
        kept = {name: config[name] for config in configs for name in ("kpt_shape", "flip_idx") if name in config}
        document = {**{split: f"{split}/images" for split in splits}, "names": classes, **kept}
        (out / "data.yaml").write_bytes(yaml.safe_dump(document, encoding="utf-8", allow_unicode=True, sort_keys=False))


def _numbered(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    ids = iter(range(1, 1 + sum(len(sample.labels) for sample in samples)))
    sound = ([one for one in sample.labels if not one.fault] for sample in samples)
    return tuple(
        replace(sample, labels=tuple(replace(one, id=next(ids)) for one in own))
        for sample, own in zip(samples, sound, strict=True)
    )


def _coco(samples: Sequence[Sample], dataset: Dataset, originals: Any) -> dict[str, Any]:
    """Ids stay, unless they come from several files and clash."""
    if dataset.class_ids is None:
        raise DatasetError("The label files number their classes differently, so their records cannot be mixed.")
    documents = [originals(file) for file in dict.fromkeys(sample.file for sample in dataset.samples)]

    def record(file: str | None, place: str | None) -> dict[str, Any]:
        section, _, index = (place or "").rstrip("]").partition("[")
        return dict(originals(file)[section][int(index)])

    images = [record(sample.file, sample.place) | {"file_name": sample.name} for sample in samples]
    labels = [[record(one.file, one.place) for one in sample.labels] for sample in samples]
    annotations = [one for own in labels for one in own]
    for records in (images, annotations):
        if len(documents) > 1 and len({key(one.get("id")) for one in records}) < len(records):
            for number, one in enumerate(records, 1):
                one["id"] = number
    for image, own in zip(images, labels, strict=True):
        for one in own:
            one["image_id"] = image["id"]
    categories = {
        key(one.get("id")): one for document in documents for one in document["categories"] if type(one) is dict
    }
    return {**documents[0], "images": images, "annotations": annotations, "categories": list(categories.values())}
