"""Label Studio's JSON export: a list of tasks. Boxes are in percent, and turn about their top left corner.

A task is one image. Each of its annotations is one person's work, as a list of results. A region is one shape: the
results that share an id, such as a rectangle and its class.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from boxaudit_core import geometry, images
from boxaudit_core.errors import DatasetError, ImageError
from boxaudit_core.formats import outlines
from boxaudit_core.formats.builder import DatasetBuilder, faulty_label
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in, split_in_folders
from boxaudit_core.formats.ids import label_id
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.tags import tags_in
from boxaudit_core.formats.text.json_text import JsonText
from boxaudit_core.records import Dataset, JsonPath, Label, Mask, OtherShape, Outline, Shape, Tags
from boxaudit_core.records.locators import as_json_path
from boxaudit_core.runtime.hashing import digest

SIDES = ("x", "y", "width", "height")
# The types of result that are boxes, and the keys under which a result's value lists a box's classes.
BOX_TYPES = ("rectanglelabels", "rectangle")
CLASS_KEYS = ("rectanglelabels", "labels")
# Each of these types also exists with "labels" on its end.
_OTHER_SHAPE_TYPES = ("polygon", "ellipse", "keypoint", "brush", "vector", "bitmask")
# An upload gets eight characters in front of its name, which the user's own copy lacks.
UPLOAD_PREFIX = r"^upload/.*/[0-9a-f]{8}-"
# As long as the ids that Label Studio gives to regions.
_REGION_ID_LENGTH = 10

Record = dict[str, Any]


@dataclass
class _Task:
    """A task with the results of the one annotation that is read."""

    image_name: str
    file: Path
    results: list[Record]
    results_path: JsonPath
    tags: Tags


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("label-studio", source)
    tasks: list[_Task] = []
    for file in files:
        tasks += _read_tasks(file, source.relative(file), builder)

    finder = ImageFinder(images_below(source.image_root))
    by_stored_name = finder.find_all([(task.image_name, task.file) for task in tasks])
    by_original_name = finder.find_all([(re.sub(UPLOAD_PREFIX, "", task.image_name), task.file) for task in tasks])
    paths = [stored or original for stored, original in zip(by_stored_name, by_original_name, strict=True)]
    for task, path in zip(tasks, paths, strict=True):
        label_file = source.relative(task.file)
        other_shapes = list(_other_shapes(task, path))
        builder.counts["other_shapes"] += len(other_shapes)
        builder.add_sample(
            task.image_name,
            path,
            labels_of(task.results, path, label_file, task.results_path),
            file=label_file,
            locator=task.results_path,
            split=split_in(label_file) or split_in_folders(task.image_name),
            normalised=True,
            tags=task.tags,
            other_shapes=other_shapes,
        )
    builder.count_unlisted_images(finder.images, paths)
    return builder.build()


def _read_tasks(file: Path, label_file: str, builder: DatasetBuilder) -> list[_Task]:
    records = read_json(file)
    if not isinstance(records, list):
        raise DatasetError(f"{file} is not a list of tasks. Export the project from Label Studio as JSON.")
    tasks = []
    for index, record in enumerate(records):
        try:
            task = _read_task(record, index, file, builder)
        except (KeyError, TypeError, ValueError, AttributeError):
            message = "The task needs an image and results."
            builder.add_finding("malformed_record", message, file=label_file, locator=(index,))
            continue
        if task is not None:
            tasks.append(task)
    return tasks


def _read_task(record: Record, index: int, file: Path, builder: DatasetBuilder) -> _Task | None:
    """None for a task that nobody has labelled, which must not pass for a background image."""
    name = image_name(record["data"])
    annotations = record.get("annotations") or []
    completed = sum(not annotation.get("was_cancelled") for annotation in annotations)
    builder.counts["tasks_not_labelled"] += 0 if completed else 1
    builder.counts["other_annotations_of_a_task"] += max(completed - 1, 0)
    chosen = preferred_annotation(annotations)
    if chosen is None:
        return None
    annotation = annotations[chosen]
    return _Task(
        image_name=name,
        file=file,
        results=[dict(result) for result in annotation["result"] or []],
        results_path=(index, "annotations", chosen, "result"),
        tags=tags_in({**record["data"], "annotator": _annotator(annotation)}),
    )


def image_name(data: Record) -> str:
    """The image's path in a task's `data`: an upload's path, a local file's ?d= or a bucket's address.

    Raises:
        ValueError: If no value in `data` is the address of an image.
    """
    addresses = [urlsplit(value) for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    for address in addresses:
        query = parse_qs(address.query)
        path = query["d"][0] if "d" in query else unquote(address.path)
        if PurePosixPath(path).suffix.lower() in images.SUFFIXES:
            return path.removeprefix("/data/").lstrip("/")
    raise ValueError


def _annotator(annotation: Record) -> Any:
    user = annotation.get("completed_by")
    return user.get("email") if isinstance(user, dict) else user


def preferred_annotation(annotations: list[Record]) -> int | None:
    """The index of the annotation marked as ground truth, or else of the latest. Cancelled ones do not count."""

    def precedence(index: int) -> tuple[bool, str, int]:
        annotation = annotations[index]
        return bool(annotation.get("ground_truth")), str(annotation.get("updated_at") or ""), index

    completed = [index for index, annotation in enumerate(annotations) if not annotation.get("was_cancelled")]
    return max(completed, key=precedence, default=None)


def labels_of(
    results: list[Record], image: Path | bytes | None, file: str = "", results_path: JsonPath = ()
) -> list[Label]:
    """The boxes among an annotation's results, in fractions of the image. `image` is opened only for a rotated box."""
    labels: list[Label] = []
    for index, result in enumerate(results):
        if result.get("type") in BOX_TYPES:
            labels.append(_label(result, results, image, len(labels), file, (*results_path, index)))
    return labels


def _label(
    result: Record, results: list[Record], image: Path | bytes | None, position: int, file: str, locator: JsonPath
) -> Label:
    id = label_id(result.get("id"), position)
    shape = None
    try:
        x, y, w, h = _fractions(result["value"], SIDES)
        degrees = float(result["value"].get("rotation") or 0)
        names = _class_names(result, results, CLASS_KEYS)
        # A rotation is in pixels, so x and y are brought to the same unit for it.
        aspect = _aspect_ratio(image) if degrees else 1.0
        unrotated = x * aspect, y, (x + w) * aspect, y + h
        top_left = unrotated[:2]
        to_fractions = (1 / aspect, 1)
        xyxy = geometry.scaled(geometry.rotated(unrotated, degrees, top_left), to_fractions)
        if degrees:
            corners = outlines.rotated_corners(unrotated, degrees, top_left)
            shape = outlines.scaled(Outline("rotated_box", [corners]), to_fractions)
    except (KeyError, TypeError, ValueError, AttributeError):
        message = f"Wanted numbers for {', '.join(SIDES)}, got {result.get('value')!r:.60}."
        return faulty_label(id, "malformed_box", message, file, locator)
    return Label(
        id=id,
        category=str(names[0]) if names else "",
        xyxy=xyxy,
        file=file,
        locator=locator,
        fault=None if names else ("unknown_class", "The box has no label."),
        shape=shape,
    )


def _fractions(value: Record, keys: Sequence[str]) -> list[float]:
    return [float(value[key]) / 100 for key in keys]


def _class_names(result: Record, results: list[Record], class_keys: Sequence[str]) -> list[Any]:
    """With separate tags for shapes and labels, the class is in a second result of the same id."""
    same_id = [other for other in results if "id" in other and other["id"] == result.get("id")]
    names: list[Any] = []
    for member in (result, *same_id):
        for key in class_keys:
            names += member["value"].get(key) or []
    return names


def _aspect_ratio(image: Path | bytes | None) -> float:
    """Width over height, or 1 if the image cannot be read."""
    if image:
        with suppress(ImageError):
            width, height = images.read_header(image).size_wh
            return width / height
    return 1.0


def _other_shapes(task: _Task, image: Path | None) -> Iterator[OtherShape]:
    """In fractions of the image."""
    for index, result in enumerate(task.results):
        result_type = str(result.get("type"))
        if not result_type.startswith(_OTHER_SHAPE_TYPES):
            continue
        try:
            category = str(_class_names(result, task.results, (result_type, "labels"))[0])
        except (LookupError, TypeError, AttributeError):
            category = ""
        shape = outlines.parse_shape(partial(_shape, image=image), result)
        yield OtherShape(category, shape, (*task.results_path, index))


def _shape(result: Record, image: Path | None) -> Shape:
    value = result["value"]
    match result["type"].removesuffix("labels"):
        case "polygon":
            return Outline("polygon", [[percent / 100 for percent in outlines.flat_points(value["points"])]])
        case "keypoint":
            return Outline("points", [_fractions(value, ("x", "y"))])
        case "vector":
            points_xy = outlines.flat_points(_fractions(vertex, ("x", "y")) for vertex in value["vertices"])
            return Outline("polygon" if value.get("closed") else "polyline", [points_xy])
        case "ellipse":
            x, y, radius_x, radius_y = _fractions(value, ("x", "y", "radiusX", "radiusY"))
            degrees = float(value.get("rotation") or 0)
            aspect = _aspect_ratio(image) if degrees else 1.0
            ellipse = outlines.ellipse((x * aspect, y), (radius_x * aspect, radius_y), degrees)
            return outlines.scaled(ellipse, (1 / aspect, 1))
    return Mask("label-studio", result)


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = JsonText(data)
    template = _first_region(text, dataset, edits[0].sample.file)
    for edit in edits:
        if edit.new is None:
            _remove_region(text, edit.json_path)
        elif edit.old is None:
            _add_region(text, edit, template)
        else:
            for path in _region_of(text, edit.json_path):
                text.update((*path, "value"), _changed_value(edit, text[path]["value"]))
    return text.result()


def _first_region(text: JsonText, dataset: Dataset, file: str | None) -> list[Record]:
    """The results of the file's first sound box. An export has no labelling config, so new boxes are modelled on it."""
    for sample in dataset.samples:
        if sample.file != file:
            continue
        for label in sample.labels:
            if not label.fault:
                return [text[path] for path in _region_of(text, as_json_path(label.locator))]
    return []


def _region_of(text: JsonText, box_path: JsonPath) -> list[JsonPath]:
    """The paths of a box's result and of the other results that describe its region."""
    id = text[box_path].get("id")
    results_path = box_path[:-1]
    paths = [box_path]
    for index, result in enumerate(text[results_path]):
        if id and result.get("id") == id and result.get("type") not in BOX_TYPES:
            paths.append((*results_path, index))
    return paths


def _remove_region(text: JsonText, box_path: JsonPath) -> None:
    """Remove a region's results, and its relations to other regions."""
    for path in _region_of(text, box_path):
        text.remove(path)
    id = text[box_path].get("id")
    results_path = box_path[:-1]
    for index, result in enumerate(text[results_path]):
        if id and id in (result.get("from_id"), result.get("to_id")):
            text.remove((*results_path, index))


def _add_region(text: JsonText, edit: Edit, template: list[Record]) -> None:
    if not template:
        raise ValueError("it has no box that shows which tags a new one needs")
    # The id comes from the box, so that the same fixes always give the same file.
    id = digest(repr((edit.sample.name, edit.category, edit.xyxy)).encode())[:_REGION_ID_LENGTH]
    width, height = edit.size_wh
    for model in template:
        if model["type"] not in (*BOX_TYPES, "labels"):
            continue
        tag_fields: Record = {key: model[key] for key in ("from_name", "to_name", "type") if key in model}
        result = {
            "id": id,
            **tag_fields,
            "original_width": width,
            "original_height": height,
            "value": _changed_value(edit, model["value"]),
        }
        text.append(edit.json_path, result)


def _changed_value(edit: Edit, template: Record) -> Record:
    """The fields to write in a result's value. It gets a box or a class only if the value `template` has one."""
    fields: Record = {}
    if edit.xyxy and "x" in template:
        percent_xywh = geometry.scaled(geometry.to_xywh(edit.xyxy), [100 / side for side in edit.size_wh])
        for side, percent in zip(SIDES, percent_xywh, strict=True):
            fields[side] = round(percent, 5)
        fields["rotation"] = 0
    if edit.category is not None:
        for key in CLASS_KEYS:
            if key in template:
                # Only a box's first class is audited, so any others stay.
                other_classes = template[key][1:] if edit.old else []
                fields[key] = [edit.category, *other_classes]
    return fields
