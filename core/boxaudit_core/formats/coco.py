"""COCO: one JSON file for each split, with lists of images, annotations and categories."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import DatasetBuilder, declared_size
from boxaudit_core.formats.edits import Edit, compact_number
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in, split_in_folders
from boxaudit_core.formats.ids import as_number, id_text, label_id, unused_ids
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.outlines import box_corners
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.json_text import JsonText
from boxaudit_core.geometry import NO_BOX, Box
from boxaudit_core.geometry.masks import mask_text
from boxaudit_core.records import Dataset, JsonPath, Label, LabelId, Mask, Outline, Shape, UnknownShape
from boxaudit_core.records.locators import place_of
from boxaudit_core.rules import label_finding

_SECTIONS = ("images", "annotations", "categories")
# How exporters write a flag that is set.
_TRUE = (1, "1", "true")
# COCO's own fields. Any others become tags.
_IMAGE_FIELDS = {"id", "file_name", "width", "height", "license", "coco_url", "flickr_url"}
_ANNOTATION_FIELDS = {"id", "image_id", "category_id", "bbox", "area", "iscrowd", "ignore", "segmentation"}

Record = dict[str, Any]
T = TypeVar("T")


@dataclass(slots=True)
class _Image:
    """An image as one label file lists it. A file name that is listed under two ids is one image."""

    name: str
    record: Record
    file: Path
    label_file: str
    locator: JsonPath
    ids: list[str] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("coco", source)
    classes: list[tuple[str, str]] = []
    images: list[_Image] = []
    for file in files:
        document = _load(file)
        label_file = source.relative(file)
        category_records = _records_by_id(document, "categories", "name", label_file, builder)
        categories = {id: str(record["name"]) for id, (_, record) in category_records.items()}
        file_images = _read_images(document, file, label_file, builder)
        _read_annotations(document["annotations"], file_images, categories, label_file, builder)
        classes += categories.items()
        images += file_images
    _add_samples(images, source, builder)
    return builder.build(classes)


def _load(file: Path) -> Record:
    document = read_json(file)
    for section in _SECTIONS:
        if not isinstance(document, dict) or not isinstance(document.get(section), list):
            raise DatasetError(f"{file} is not a COCO label file: it has no list called {section!r}.")
    return document


def _records_by_id(
    document: Record, section: str, name_field: str, file: str, builder: DatasetBuilder
) -> dict[str, tuple[JsonPath, Record]]:
    """The section's records with their locators. One that lacks an id or its `name_field` becomes a finding."""
    records: dict[str, tuple[JsonPath, Record]] = {}
    for index, record in enumerate(document[section]):
        locator = (section, index)
        if not isinstance(record, dict) or record.get("id") is None or record.get(name_field) in (None, ""):
            message = f"The record needs an id and a {name_field}."
            builder.add_finding("malformed_record", message, file=file, locator=locator)
            continue
        _, first = records.setdefault(id_text(record["id"]), (locator, record))
        if first[name_field] != record[name_field]:
            raise DatasetError(
                f"{file}, {place_of(locator)}: id {record['id']} is used for both {first[name_field]} and "
                f"{record[name_field]}, so its annotations could belong to either."
            )
    return records


def _read_images(document: Record, file: Path, label_file: str, builder: DatasetBuilder) -> list[_Image]:
    by_name: dict[str, _Image] = {}
    for id, (locator, record) in _records_by_id(document, "images", "file_name", label_file, builder).items():
        name = str(record["file_name"])
        if name not in by_name:
            by_name[name] = _Image(name=name, record=record, file=file, label_file=label_file, locator=locator)
        by_name[name].ids.append(id)
    return list(by_name.values())


def _read_annotations(
    annotations: list[Any], images: list[_Image], categories: dict[str, str], file: str, builder: DatasetBuilder
) -> None:
    """Add each annotation to its image's labels.

    This loop is most of the time that a large file takes, so a plain record goes through it with almost no calls.
    """
    image_of = _with_numeric_keys({id: image for image in images for id in image.ids})
    category_of = _with_numeric_keys(categories)
    first_use_of_id: dict[LabelId, JsonPath] = {}
    for index, record in enumerate(annotations):
        locator = ("annotations", index)
        fault = None
        try:
            image = image_of[record["image_id"]]
            category = category_of[record["category_id"]]
            x, y, w, h = record["bbox"]
            # Adding 0.0 makes a float of a number, and fails on anything else.
            xyxy = x + 0.0, y + 0.0, x + 0.0 + w, y + 0.0 + h
        except (KeyError, TypeError, ValueError, OverflowError):
            owner = _image_of_irregular(record, image_of, file, locator, builder)
            if owner is None:
                continue
            image = owner
            category = categories.get(id_text(record.get("category_id")), "")
            xyxy, fault = _box_of_irregular(record, category)

        get = record.get
        id = comparable_id = get("id")
        if type(id) is not int:
            comparable_id = None if id is None else as_number(id_text(id))
            id = label_id(id, len(image.labels))
        crowd = get("iscrowd") in _TRUE
        difficult = get("ignore") in _TRUE
        # Keyword arguments would be slower.
        label = Label(id, category, xyxy, crowd, difficult, file, locator, fault)
        if segmentation := get("segmentation"):
            label.shape = _shape(segmentation)
            if crowd:
                label.mask = mask_text(segmentation)
        if not _ANNOTATION_FIELDS.issuperset(record):
            label.tags = tags_in(record, _ANNOTATION_FIELDS)
        image.labels.append(label)

        if comparable_id is not None:
            first_use = first_use_of_id.setdefault(comparable_id, locator)
            if first_use is not locator:
                message = f"{place_of(first_use)} has the same id."
                builder.findings.append(label_finding("duplicate_id", message, image.name, label))


def _with_numeric_keys(by_id: dict[str, T]) -> dict[LabelId, T]:
    """Enter each value under 7 as well as "7", so that an annotation's ids need no conversion."""
    return {spelling: value for id, value in by_id.items() for spelling in (id, as_number(id))}


def _image_of_irregular(
    record: Any, image_of: dict[LabelId, _Image], file: str, locator: JsonPath, builder: DatasetBuilder
) -> _Image | None:
    """The image of an annotation that is not plain. If it has none, that becomes a finding."""
    if not isinstance(record, dict):
        builder.add_finding("malformed_record", "The annotation is not a JSON object.", file=file, locator=locator)
        return None
    image = image_of.get(id_text(record.get("image_id")))
    if image is None:
        message = f"No image has the id {record.get('image_id')}."
        builder.add_finding("unknown_image", message, file=file, locator=locator)
    return image


def _box_of_irregular(record: Record, category: str) -> tuple[Box, tuple[str, str] | None]:
    """The box and the fault of an annotation that is not plain. With no `bbox`, the box is its polygons' hull."""
    if not category:
        return NO_BOX, ("unknown_class", f"No category has the id {record.get('category_id')}.")
    bbox = record.get("bbox")
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        if not bbox:
            return geometry.hull([float(value) for polygon in record["segmentation"] for value in polygon]), None
        if type(bbox) is list:
            return geometry.from_xywh([float(value) for value in bbox]), None
    return NO_BOX, ("malformed_box", f"Wanted a bbox of four numbers or a polygon, got {bbox!r:.60}.")


def _shape(segmentation: Any) -> Shape | None:
    """Wraps the parsed segmentation. Copying it, or checking each of its numbers, would slow a large file down."""
    if _is_rectangle(segmentation):
        return None
    if type(segmentation) is list and type(segmentation[0]) is list:
        return Outline("polygon", segmentation)
    if type(segmentation) is dict and "counts" in segmentation:
        return Mask("coco", segmentation)
    return UnknownShape(segmentation)


def _is_rectangle(segmentation: Any) -> bool:
    """Some exporters repeat the box as a polygon, which then says nothing more than the box."""
    match segmentation:
        case [[x1, y1, x2, y2, x3, y3, x4, y4, *closing_point]] if closing_point in ([], [x1, y1]):
            starts_horizontally = (y1, x2, y3, x4) == (y2, x3, y4, x1)
            starts_vertically = (x1, y2, x3, y4) == (x2, y3, x4, y1)
            return starts_horizontally or starts_vertically
    return False


def _add_samples(images: list[_Image], source: DatasetPaths, builder: DatasetBuilder) -> None:
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(image.name, image.file) for image in images])
    name_uses = Counter(image.name for image in images)
    split_of_file = cache(split_in)
    first_file_of: dict[Path, str] = {}
    for image, path in zip(images, paths, strict=True):
        split = split_of_file(image.label_file) or split_in_folders(image.name.replace("\\", "/"))
        if path is not None:
            first_file = first_file_of.setdefault(path, image.label_file)
            if first_file != image.label_file and split == split_of_file(first_file):
                raise DatasetError(
                    f"{first_file} and {image.label_file} both label {image.name}. Name one of the files."
                )
        record = image.record
        builder.add_sample(
            f"{image.label_file}:{image.name}" if name_uses[image.name] > 1 else image.name,
            path,
            image.labels,
            file=image.label_file,
            locator=image.locator,
            split=split,
            declared_wh=declared_size(record.get("width"), record.get("height")),
            ids=image.ids,
            tags=() if _IMAGE_FIELDS.issuperset(record) else tags_in(record, _IMAGE_FIELDS),
        )
    builder.count_unlisted_images(finder.images, first_file_of)


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    annotations = text.objects_in(("annotations",))
    categories = text.objects_in(("categories",))
    new_annotation_ids = unused_ids(record.get("id") for record in annotations)
    new_category_ids = unused_ids(record.get("id") for record in categories)
    # Reversed, so that the first of two categories with one name wins.
    category_ids = {str(record.get("name")): record.get("id") for record in reversed(categories)}
    # A new annotation gets the optional fields that the file's first one has.
    template = annotations[0] if annotations else {"area": 0}

    for edit in edits:
        path = edit.json_path
        if edit.new is None:
            text.remove(path)
            continue
        fields: Record = {}
        if edit.category is not None:
            if edit.category not in category_ids:
                category_ids[edit.category] = next(new_category_ids)
                text.append(("categories",), {"id": category_ids[edit.category], "name": edit.category})
            fields["category_id"] = category_ids[edit.category]
        if edit.xyxy:
            fields |= _box_fields(edit.xyxy, text[path] if edit.old else template, is_new=edit.old is None)
        if edit.old:
            text.update(path, fields)
        else:
            ids = {"id": next(new_annotation_ids), "image_id": text[path]["id"]}
            text.append(("annotations",), {**ids, **fields, "iscrowd": 0})
    return text.result()


def _box_fields(xyxy: Box, template: Record, is_new: bool) -> Record:
    """The `bbox`, with an `area` and a `segmentation` that agree with it if the annotation `template` has those."""
    x, y, w, h = map(compact_number, geometry.to_xywh(xyxy))
    fields: Record = {"bbox": [x, y, w, h]}
    if "area" in template:
        fields["area"] = compact_number(w * h)
    segmentation = template.get("segmentation")
    if _is_rectangle(segmentation):
        fields["segmentation"] = [[compact_number(value) for value in box_corners((x, y, x + w, y + h))]]
    elif segmentation or (is_new and "segmentation" in template):
        fields["segmentation"] = []
    return fields
