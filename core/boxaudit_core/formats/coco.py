"""COCO: one JSON file for each split. Ids are opaque, and 7 is the same id as "7"."""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, declared_size, plain_id, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.geometry import NO_BOX, Box, from_xywh, hull
from boxaudit_core.geometry.masks import mask_text
from boxaudit_core.records import Dataset, Label, LabelId
from boxaudit_core.rules import label_finding

_SECTIONS = ("images", "annotations", "categories")
_SET = (1, "1", "true")
_IMAGE_FIELDS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url"}
_LABEL_FIELDS = {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "ignore", "segmentation"}
Record = dict[str, Any]
T = TypeVar("T")


class _Image(NamedTuple):
    name: str
    place: str
    record: Record
    ids: list[str]
    labels: list[Label]


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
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
        tags = () if _IMAGE_FIELDS.issuperset(record) else tags_in(record, _IMAGE_FIELDS)
        builder.add(
            name, path, labels, file=label_file, place=place, split=split, declared_wh=size_wh, ids=ids, tags=tags
        )
    builder.unlisted(finder.images, labelled_in)
    return builder.finish(classes)


def _load(file: Path) -> Record:
    document = read_json(file)
    for section in _SECTIONS:
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise DatasetError(f"{file} is not a COCO label file: it has no list called {section!r}.")
    return document


def key(id: Any) -> str:
    return str(int(id) if type(id) is float and id.is_integer() else id)


def as_number(key: str) -> LabelId:
    """The whole number that is written just so, if there is one."""
    return int(key) if key.isdecimal() and len(key) < 99 and key == str(int(key)) else key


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
    image_of, first_use = _also_as_numbers({id: image for image in images for id in image.ids}), dict[LabelId, str]()
    category_of = _also_as_numbers(categories)
    for index, record in enumerate(annotations):
        place, fault = f"annotations[{index}]", None
        try:
            # Nearly every record is this plain.
            image, category, (x, y, w, h) = (
                image_of[record["image_id"]],
                category_of[record["category_id"]],
                record["bbox"],
            )
            xyxy: Box | None = x + 0.0, y + 0.0, x + 0.0 + w, y + 0.0 + h
        except (KeyError, TypeError, ValueError, OverflowError):
            if not isinstance(record, dict):
                builder.note("malformed_record", "The annotation is not a JSON object.", None, file, place)
                continue
            if key(record.get("image_id")) not in image_of:
                builder.note("unknown_image", f"No image has the id {record.get('image_id')}.", None, file, place)
                continue
            image, category = image_of[key(record.get("image_id"))], categories.get(key(record.get("category_id")), "")
            if not category:
                xyxy, fault = None, ("unknown_class", f"No category has the id {record.get('category_id')}.")
            elif (xyxy := _box(record)) is None:
                fault = "malformed_box", f"Wanted a bbox of four numbers or a polygon, got {record.get('bbox')!r:.60}."
        get = record.get
        id = same_id = get("id")
        if type(id) is not int:
            id = plain_id(id, len(image.labels))
            same_id = place if same_id is None else as_number(str(id))
        label = Label(id, category, xyxy or NO_BOX, get("iscrowd") in _SET, get("ignore") in _SET, file, place, fault)
        if outline := get("segmentation"):
            label.shaped, label.mask = not is_rectangle(outline), mask_text(outline) if label.crowd else None
        if not _LABEL_FIELDS.issuperset(record):
            label.tags = tags_in(record, _LABEL_FIELDS)
        image.labels.append(label)
        if (first := first_use.setdefault(same_id, place)) is not place:
            builder.findings.append(label_finding("duplicate_id", f"{first} has the same id.", image.name, label))


def _also_as_numbers(by_key: dict[str, T]) -> dict[LabelId, T]:
    return {spelling: value for id, value in by_key.items() for spelling in (id, as_number(id))}


def _box(record: Record) -> Box | None:
    try:
        if bbox := record.get("bbox"):
            return from_xywh([*map(float, bbox)]) if type(bbox) is list else None
        return hull([float(value) for polygon in record["segmentation"] for value in polygon])
    except (KeyError, TypeError, ValueError, OverflowError):
        return None
