"""BDD100K: JSON with a list of frames, or a file for each image. Corners are inclusive, and sizes are not given."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import DatasetBuilder, faulty_label
from boxaudit_core.formats.edits import Edit, compact_number
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in
from boxaudit_core.formats.ids import label_id, unused_ids
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.outlines import flat_points, parse_shape
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.json_text import JsonText
from boxaudit_core.records import Dataset, JsonPath, Label, Mask, OtherShape, Outline, Shape, Tags, UnknownShape

_CORNERS = ("x1", "y1", "x2", "y2")
_SHAPE_FIELDS = ("poly2d", "rle")
# The fields of a frame that do not become tags.
_FRAME_FIELDS = ("name", "url", "timestamp", "frameIndex")

Record = dict[str, Any]


@dataclass
class _Frame:
    name: str
    file: Path
    label_file: str
    # The frame's list of labels.
    locator: JsonPath
    tags: Tags
    labels: list[Label] = field(default_factory=list)
    other_shapes: list[OtherShape] = field(default_factory=list)


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("bdd100k", source)
    frames: list[_Frame] = []
    for file in files:
        frames += _read_frames(file, source.relative(file), builder)
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(frame.name, frame.file) for frame in frames])
    for frame, path in zip(frames, paths, strict=True):
        builder.add_sample(
            frame.name,
            path,
            frame.labels,
            file=frame.label_file,
            locator=frame.locator,
            split=split_in(frame.label_file),
            tags=frame.tags,
            other_shapes=frame.other_shapes,
        )
        builder.counts["other_shapes"] += len(frame.other_shapes)
    builder.count_unlisted_images(finder.images, paths)
    return builder.build()


def _read_frames(file: Path, label_file: str, builder: DatasetBuilder) -> Iterator[_Frame]:
    document = read_json(file)
    frames_path: JsonPath
    if isinstance(document, dict):
        # A file for one image has its name and attributes at the top level.
        top_level = document
        frames_path = ("frames",)
        records = document.get("frames")
    else:
        top_level = {}
        frames_path = ()
        records = document
    if not isinstance(records, list):
        raise DatasetError(f"{file} is not a BDD100K label file: it has no list of frames.")

    for index, record in enumerate(records):
        frame_path = (*frames_path, index)
        name = isinstance(record, dict) and (record.get("name") or top_level.get("name"))
        if not name:
            builder.add_finding("malformed_record", "The frame needs a name.", file=label_file, locator=frame_path)
            continue
        labels_key = "objects" if "objects" in record else "labels"
        tags = tags_in(top_level.get("attributes")) + tags_in(record, _FRAME_FIELDS)
        frame = _Frame(name=str(name), file=file, label_file=label_file, locator=(*frame_path, labels_key), tags=tags)
        _read_labels(record.get(labels_key) or [], frame)
        yield frame


def _read_labels(records: list[Any], frame: _Frame) -> None:
    for index, record in enumerate(records):
        locator = (*frame.locator, index)
        if isinstance(record, dict) and record.get("box2d") is None:
            category = str(record.get("category") or "")
            frame.other_shapes.append(OtherShape(category, parse_shape(_shape, record), locator))
        else:
            frame.labels.append(_label(record, len(frame.labels), frame.label_file, locator))


def _label(record: Any, position: int, file: str, locator: JsonPath) -> Label:
    try:
        x1, y1, x2, y2 = (float(record["box2d"][corner]) for corner in _CORNERS)
        category = str(record["category"] or "")
        attributes = record.get("attributes") or {}
        crowd = bool(attributes.get("crowd"))
    except (KeyError, TypeError, ValueError, AttributeError):
        message = f"Wanted a category and a box2d with {', '.join(_CORNERS)}, got {record!r:.60}."
        return faulty_label(position, "malformed_box", message, file, locator)
    has_shape = any(map(record.get, _SHAPE_FIELDS))
    return Label(
        id=label_id(record.get("id"), position),
        category=category,
        xyxy=(x1, y1, x2 + 1, y2 + 1),
        crowd=crowd,
        difficult=bool(attributes.get("ignored")),
        file=file,
        locator=locator,
        fault=None if category else ("unknown_class", "The label has no category."),
        shape=parse_shape(_shape, record) if has_shape else None,
        tags=tags_in(attributes),
    )


def _shape(record: Record) -> Shape:
    """The vertices of a `poly2d` include the control points of any Bézier curves."""
    if polygons := record.get("poly2d"):
        parts = [flat_points(polygon["vertices"]) for polygon in polygons]
        closed = all(polygon.get("closed", True) for polygon in polygons)
        return Outline("polygon" if closed else "polyline", parts)
    if record.get("rle"):
        return Mask("coco", dict(record["rle"]))
    return UnknownShape(record)


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    new_ids = unused_ids(label.id for sample in dataset.samples for label in sample.labels)
    # For frames that have no list of labels yet.
    new_lists: dict[JsonPath, list[Record]] = defaultdict(list)
    for edit in edits:
        path = edit.json_path
        if edit.new is None:
            text.remove(path)
        elif edit.old:
            text.update(path, _changed_fields(edit, text[path]))
        else:
            record = {"id": next(new_ids), "attributes": {}, **_changed_fields(edit, {})}
            frame = text[path[:-1]]
            if frame.get(path[-1]) is None:
                new_lists[path].append(record)
            else:
                text.append(path, record)
    for path, records in new_lists.items():
        text.set(path, records)
    return text.result()


def _changed_fields(edit: Edit, old_record: Record) -> Record:
    fields: Record = {}
    if edit.category is not None:
        fields["category"] = edit.category
    if edit.xyxy:
        x1, y1, x2, y2 = edit.xyxy
        inclusive_corners = map(compact_number, (x1, y1, x2 - 1, y2 - 1))
        fields["box2d"] = dict(zip(_CORNERS, inclusive_corners, strict=True))
        # A shape would not fit the moved box.
        fields |= {name: None for name in _SHAPE_FIELDS if old_record.get(name)}
    return fields
