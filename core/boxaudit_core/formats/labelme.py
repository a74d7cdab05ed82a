"""LabelMe: one JSON file for each image. Every shape that has an area gives a box."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import outlines
from boxaudit_core.formats.builder import DatasetBuilder, declared_size, faulty_label
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in_folders
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.json_text import JsonText
from boxaudit_core.records import Dataset, JsonPath, Label, Mask, OtherShape, Outline, Shape, UnknownShape

# LabelMe's own fields. Any others become tags.
_DOCUMENT_FIELDS = ("version", "shapes", "imagePath", "imageData", "imageWidth", "imageHeight")
_TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")

Record = dict[str, Any]


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("labelme", source)
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(file.stem, file) for file in files])
    taken = set(paths)
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        try:
            document = _load(file)
        except DatasetError as error:
            # A JSON file that is named after no image is taken not to be a label file.
            if path:
                message = str(error).replace(str(file), label_file)
                builder.add_unreadable_file(message, file=label_file, image=source.image_name(path))
            continue
        if path is None:
            path = finder.claim(str(document.get("imagePath")), file, taken)
        labels, other_shapes = _read_shapes(document["shapes"], label_file)
        if other_shapes:
            builder.counts["other_shapes"] += len(other_shapes)
        builder.add_sample(
            source.image_name(path) if path else label_file,
            path,
            labels,
            file=label_file,
            split=split_in_folders(label_file),
            declared_wh=declared_size(document.get("imageWidth"), document.get("imageHeight")),
            tags=tags_in(document, _DOCUMENT_FIELDS),
            other_shapes=other_shapes,
        )
    builder.count_unlisted_images(finder.images, taken)
    return builder.build()


def _load(file: Path) -> Record:
    document = read_json(file)
    if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
        raise DatasetError("It has no list of shapes.")
    return document


def _read_shapes(records: list[Any], file: str) -> tuple[list[Label], list[OtherShape]]:
    labels: list[Label] = []
    other_shapes = []
    for index, record in enumerate(records):
        locator = ("shapes", index)
        if isinstance(record, dict) and record.get("shape_type") in _TYPES_WITHOUT_AREA:
            category = str(record.get("label") or "")
            other_shapes.append(OtherShape(category, outlines.parse_shape(_shape, record), locator))
        else:
            labels.append(_label(record, len(labels), file, locator))
    return labels, other_shapes


def _label(record: Any, position: int, file: str, locator: JsonPath) -> Label:
    try:
        points_xy = outlines.flat_points(record["points"])
        if record.get("shape_type") == "circle":
            x, y, radius = _circle(points_xy)
            points_xy = [x - radius, y - radius, x + radius, y + radius]
        xyxy = geometry.hull(points_xy)
        category = str(record["label"] or "")
    except (KeyError, TypeError, ValueError):
        message = f"Wanted a label and points, got {record!r:.60}."
        return faulty_label(position, "malformed_box", message, file, locator)
    is_rectangle = record.get("shape_type") == "rectangle"
    return Label(
        id=position,
        category=category,
        xyxy=xyxy,
        file=file,
        locator=locator,
        fault=None if category else ("unknown_class", "The shape has no label."),
        shape=None if is_rectangle else outlines.parse_shape(_shape, record),
        tags=tags_in(record.get("flags")),
    )


def _circle(points_xy: Sequence[float]) -> tuple[float, float, float]:
    """The centre and radius of a circle that is given as its centre and a point on its rim."""
    x, y, rim_x, rim_y = points_xy
    return x, y, math.dist((x, y), (rim_x, rim_y))


def _shape(record: Record) -> Shape:
    points_xy = outlines.flat_points(record["points"])
    match record.get("shape_type"):
        # Early versions of LabelMe had only polygons, and wrote no type.
        case "polygon" | None:
            return Outline("polygon", [points_xy])
        case "oriented_rectangle":
            return Outline("rotated_box", [points_xy])
        case "circle":
            x, y, radius = _circle(points_xy)
            return outlines.ellipse((x, y), (radius, radius))
        case "line" | "linestrip":
            return Outline("polyline", [points_xy])
        case "point" | "points":
            return Outline("points", [points_xy])
        case "mask":
            return Mask("labelme", record)
    return UnknownShape(record)


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    records = text.objects_in(("shapes",))
    for edit in edits:
        if edit.new is None:
            text.remove(edit.json_path)
        elif edit.old is None:
            fields = _changed_fields(edit, template=records[0] if records else {})
            text.append(("shapes",), {**fields, "group_id": None, "flags": {}})
        else:
            text.update(edit.json_path, _changed_fields(edit, template=text[edit.json_path]))
    return text.result()


def _changed_fields(edit: Edit, template: Record) -> Record:
    """The fields to write, in the style of the shape `template`."""
    fields: Record = {}
    if edit.category is not None:
        fields["label"] = edit.category
    if edit.xyxy:
        x1, y1, x2, y2 = edit.xyxy
        # Some forks of LabelMe list all four corners.
        if template.get("shape_type") == "rectangle" and len(template.get("points") or []) == 4:
            fields["points"] = [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]
        else:
            fields["points"] = [[x1, y1], [x2, y2]]
        fields["shape_type"] = "rectangle"
        if template.get("mask"):
            fields["mask"] = None
    return fields
