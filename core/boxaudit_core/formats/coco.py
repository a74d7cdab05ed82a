"""COCO: one JSON file for each split. Ids are opaque, and 7 is the same id as "7"."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, declared_size
from boxaudit_core.formats.source import ImageFinder, Source, images_below, split_in
from boxaudit_core.records import Box, Dataset, Label
from boxaudit_core.rules import label_finding

_SECTIONS = ("images", "annotations", "categories")
Record = dict[str, Any]


def label_files(source: Source) -> list[Path]:
    files = source.with_suffix(".json")
    if not source.path.is_dir():
        return files
    contents = ((file, file.read_bytes()) for file in files)
    return [
        file
        for file, data in contents
        if b'"image_id"' in data and (b'"category_id"' in data and b'"file_name"' in data)
    ]


def read(source: Source, files: list[Path]) -> Dataset:
    builder, classes = Builder("coco"), list[str]()
    entries: list[tuple[Path, Record, list[Label]]] = []
    for file in files:
        document, name = _load(file), source.relative(file)
        categories = {_key(c["id"]): str(c["name"]) for c in _complete(document, "categories", "name", name, builder)}
        classes += categories.values()
        listed = _complete(document, "images", "file_name", name, builder)
        labels = _labels(document["annotations"], listed, categories, name, builder)
        entries += [(file, image, found) for image, found in labels]

    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(str(image["file_name"]), file) for file, image, _ in entries])
    uses = Counter(str(image["file_name"]) for _, image, _ in entries)
    labelled_in: dict[Path, Path] = {}
    for (file, image, found), path in zip(entries, paths, strict=True):
        name, label_file = str(image["file_name"]), source.relative(file)
        split = split_in(label_file) or split_in(name.replace("\\", "/").rpartition("/")[0])
        other = labelled_in.setdefault(path, file) if path else file
        if other != file and split == split_in(source.relative(other)):
            raise DatasetError(f"{source.relative(other)} and {label_file} both label {name}. Name one of the files.")
        if uses[name] > 1:
            name = f"{label_file}:{name}"
        size_wh = declared_size(image.get("width"), image.get("height"))
        builder.add(name, path, found, file=label_file, split=split, declared_wh=size_wh)
    builder.counts["unlisted_images"] = len(finder.images) - len(labelled_in)
    return builder.finish(classes)


def _load(file: Path) -> Record:
    try:
        document = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{file} is not valid JSON: {error}.") from error
    for section in _SECTIONS:
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise DatasetError(f"{file} is not a COCO label file: it has no list called {section!r}.")
    return document


def _key(id: Any) -> str:
    return str(int(id) if isinstance(id, float) and id.is_integer() else id)


def _complete(document: Record, section: str, field: str, file: str, builder: Builder) -> list[Record]:
    """The section's records that have an id and `field`."""
    records: dict[str, Record] = {}
    for index, record in enumerate(document[section]):
        place = f"{section}[{index}]"
        if not isinstance(record, dict) or record.get("id") is None or record.get(field) in (None, ""):
            builder.note("malformed_record", f"The record needs an id and a {field}.", None, file, place)
        elif (first := records.setdefault(_key(record["id"]), record))[field] != record[field]:
            raise DatasetError(
                f"{file}, {place}: id {record['id']} is used for both {first[field]} and {record[field]}, "
                "so its annotations could belong to either."
            )
    return list(records.values())


def _labels(
    annotations: list[Any], images: list[Record], categories: dict[str, str], file: str, builder: Builder
) -> list[tuple[Record, list[Label]]]:
    """Each image with its labels. A file that is listed under two ids is one image."""
    name_of = {_key(image["id"]): str(image["file_name"]) for image in images}
    labels: dict[str, list[Label]] = defaultdict(list)
    first_use: dict[str, str] = {}
    for index, record in enumerate(annotations):
        place = f"annotations[{index}]"
        if not isinstance(record, dict):
            builder.note("malformed_record", "The annotation is not a JSON object.", None, file, place)
            continue
        if (name := name_of.get(_key(record.get("image_id")))) is None:
            builder.note("unknown_image", f"No image has the id {record.get('image_id')}.", None, file, place)
            continue
        label = _label(record, len(labels[name]), categories, file, place)
        labels[name].append(label)
        if record.get("id") is not None and (first := first_use.setdefault(_key(label.id), place)) != place:
            builder.findings.append(label_finding("duplicate_id", f"{first} has the same id.", name, label))
    return [(image, labels[name]) for name, image in {str(i["file_name"]): i for i in images}.items()]


def _label(record: Record, position: int, categories: dict[str, str], file: str, place: str) -> Label:
    id = record.get("id")
    id = position if id is None else id if type(id) in (int, str) else _key(id)
    category, xyxy, fault = categories.get(_key(record.get("category_id")), ""), _box(record), None
    if not category:
        xyxy, fault = None, ("unknown_class", f"No category has the id {record.get('category_id')}.")
    elif xyxy is None:
        fault = ("malformed_box", f"Wanted a bbox of four numbers or a polygon, got {record.get('bbox')!r:.60}.")
    crowd, ignored = (record.get(flag) in (1, "1", "true") for flag in ("iscrowd", "ignore"))
    return Label(id, category, xyxy or geometry.NO_BOX, crowd, ignored, file, place, fault)


def _box(record: Record) -> Box | None:
    try:
        if bbox := record.get("bbox"):
            return geometry.from_xywh([float(value) for value in bbox]) if isinstance(bbox, list) else None
        polygons = record["segmentation"]
        return geometry.hull([float(value) for polygon in polygons for value in polygon])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
