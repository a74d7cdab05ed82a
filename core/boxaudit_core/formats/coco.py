"""COCO: one JSON file for each split. Ids are opaque, and 7 is the same id as "7"."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, declared_size, plain_id
from boxaudit_core.formats.source import ImageFinder, Source, images_below, read_json, split_in
from boxaudit_core.geometry import NO_BOX, from_xywh, hull
from boxaudit_core.masks import mask_text
from boxaudit_core.records import Box, Dataset, Label
from boxaudit_core.rules import label_finding

_SECTIONS = ("images", "annotations", "categories")
_SET = (1, "1", "true")
Record = dict[str, Any]


class _Image(NamedTuple):
    name: str
    place: str
    record: Record
    ids: list[str]
    labels: list[Label]


def read(source: Source, files: list[Path]) -> Dataset:
    builder, classes = Builder("coco", source), list[tuple[str, str]]()
    entries: list[tuple[Path, str, _Image]] = []
    for file in files:
        document, label_file = _load(file), source.relative(file)
        named = _complete(document, "categories", "name", label_file, builder)
        categories = {id: str(category["name"]) for id, (_, category) in named.items()}
        classes += categories.items()
        # A file that is listed under two ids is one image.
        by_name: dict[str, _Image] = {}
        for id, (place, record) in _complete(document, "images", "file_name", label_file, builder).items():
            by_name.setdefault(name := str(record["file_name"]), _Image(name, place, record, [], [])).ids.append(id)
        _read_labels(document["annotations"], by_name.values(), categories, label_file, builder)
        entries += [(file, label_file, image) for image in by_name.values()]

    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(image.name, file) for file, _, image in entries])
    uses, splits = Counter(image.name for _, _, image in entries), cache(split_in)
    labelled_in: dict[Path, str] = {}
    for (_, label_file, (name, place, record, ids, labels)), path in zip(entries, paths, strict=True):
        split = splits(label_file) or splits(name.replace("\\", "/").rpartition("/")[0])
        other = labelled_in.setdefault(path, label_file) if path else label_file
        if other != label_file and split == splits(other):
            raise DatasetError(f"{other} and {label_file} both label {name}. Name one of the files.")
        size_wh = declared_size(record.get("width"), record.get("height"))
        name = f"{label_file}:{name}" if uses[name] > 1 else name
        builder.add(name, path, labels, file=label_file, place=place, split=split, declared_wh=size_wh, ids=ids)
    builder.counts["unlisted_images"] = len(finder.images) - len(labelled_in)
    return builder.finish(classes)


def _load(file: Path) -> Record:
    document = read_json(file)
    for section in _SECTIONS:
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise DatasetError(f"{file} is not a COCO label file: it has no list called {section!r}.")
    return document


def key(id: Any) -> str:
    return str(int(id) if type(id) is float and id.is_integer() else id)


def is_rectangle(segmentation: Any) -> bool:
    """Some exporters repeat the box as a polygon, which is then no mask."""
    match segmentation:
        case [[x1, y1, x2, y2, x3, y3, x4, y4, *closing]] if closing in ([], [x1, y1]):
            return (y1, x2, y3, x4) == (y2, x3, y4, x1) or (x1, y2, x3, y4) == (x2, y3, x4, y1)
    return False


def _complete(document: Record, section: str, field: str, file: str, builder: Builder) -> dict[str, tuple[str, Record]]:
    """By id, the place and content of each of the section's records that has an id and `field`."""
    records: dict[str, tuple[str, Record]] = {}
    for index, record in enumerate(document[section]):
        place = f"{section}[{index}]"
        if not isinstance(record, dict) or record.get("id") is None or record.get(field) in (None, ""):
            builder.note("malformed_record", f"The record needs an id and a {field}.", None, file, place)
        elif (first := records.setdefault(key(record["id"]), (place, record))[1])[field] != record[field]:
            raise DatasetError(
                f"{file}, {place}: id {record['id']} is used for both {first[field]} and {record[field]}, "
                "so its annotations could belong to either."
            )
    return records


def _read_labels(
    annotations: list[Any], images: Iterable[_Image], categories: dict[str, str], file: str, builder: Builder
) -> None:
    """Adds each label to its image. This loop is most of the time that a large file takes."""
    image_of, first_use = {id: image for image in images for id in image.ids}, dict[str, str]()
    for index, record in enumerate(annotations):
        place = f"annotations[{index}]"
        if type(record) is not dict:
            builder.note("malformed_record", "The annotation is not a JSON object.", None, file, place)
            continue
        get = record.get
        if (image := image_of.get(key(get("image_id")))) is None:
            builder.note("unknown_image", f"No image has the id {get('image_id')}.", None, file, place)
            continue
        category, xyxy, fault = categories.get(key(get("category_id")), ""), _box(record), None
        if not category:
            xyxy, fault = None, ("unknown_class", f"No category has the id {get('category_id')}.")
        elif xyxy is None:
            fault = ("malformed_box", f"Wanted a bbox of four numbers or a polygon, got {get('bbox')!r:.60}.")
        id, crowd, outline = plain_id(get("id"), len(image.labels)), get("iscrowd") in _SET, get("segmentation")
        shaped, mask = bool(outline) and not is_rectangle(outline), mask_text(outline) if crowd else None
        label = Label(id, category, xyxy or NO_BOX, crowd, get("ignore") in _SET, file, place, fault, shaped, mask)
        image.labels.append(label)
        if get("id") is not None and (first := first_use.setdefault(str(id), place)) is not place:
            builder.findings.append(label_finding("duplicate_id", f"{first} has the same id.", image.name, label))


def _box(record: Record) -> Box | None:
    try:
        if bbox := record.get("bbox"):
            return from_xywh([*map(float, bbox)]) if type(bbox) is list else None
        return hull([float(value) for polygon in record["segmentation"] for value in polygon])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
