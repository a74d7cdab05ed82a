"""Label Studio's JSON export: a list of tasks. Boxes are in percent, and turn about their top left corner."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from boxaudit_core import geometry, images
from boxaudit_core.errors import DatasetError, ImageError
from boxaudit_core.formats.builder import Builder, plain_id, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import Dataset, Label

SIDES, BOX_TYPES, CLASS_KEYS = (
    ("x", "y", "width", "height"),
    ("rectanglelabels", "rectangle"),
    ("rectanglelabels", "labels"),
)
_OTHER_SHAPES = re.compile("polygon|ellipse|keypoint|brush|vector|bitmask")
# An upload gets eight characters in front of its name, which the user's own copy lacks.
UPLOAD_PREFIX = r"^upload/.*/[0-9a-f]{8}-"
Record = dict[str, Any]


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, entries = Builder("label-studio", source), []
    for file in files:
        tasks, label_file = read_json(file), source.relative(file)
        if not isinstance(tasks, list):
            raise DatasetError(f"{file} is not a list of tasks. Export the project from Label Studio as JSON.")
        for index, task in enumerate(tasks):
            try:
                name, chosen = image_name(task["data"]), _chosen(task.get("annotations") or [], builder)
                if chosen is not None:
                    results = [dict(result) for result in task["annotations"][chosen]["result"] or []]
                    tags = tags_in({**task["data"], "annotator": annotator(task["annotations"][chosen])})
                    entries.append((name, file, f"[{index}].annotations[{chosen}].result", results, tags))
            except (KeyError, TypeError, ValueError, AttributeError):
                builder.note("malformed_record", "The task needs an image and results.", None, label_file, f"[{index}]")
    finder = ImageFinder(images_below(source.image_root))
    as_stored, as_uploaded = (
        finder.find_all([(re.sub(prefix, "", name), file) for name, file, *_ in entries])
        for prefix in ("^$", UPLOAD_PREFIX)
    )
    paths = [stored or uploaded for stored, uploaded in zip(as_stored, as_uploaded, strict=True)]
    for (name, file, place, results, tags), path in zip(entries, paths, strict=True):
        label_file = source.relative(file)
        labels = labels_of(results, path, label_file, place)
        builder.counts["other_shapes"] += sum(bool(_OTHER_SHAPES.match(str(one.get("type")))) for one in results)
        split = split_in(label_file) or split_in(name.rpartition("/")[0])
        builder.add(name, path, labels, file=label_file, place=place, split=split, fractions=True, tags=tags)
    builder.unlisted(finder.images, paths)
    return builder.finish()


def image_name(data: Record) -> str:
    """From an upload's path, a local file's ?d= or a bucket's address."""
    addresses = [urlsplit(value) for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    for address in addresses:
        path = parse_qs(address.query).get("d", [unquote(address.path)])[0]
        if PurePosixPath(path).suffix.lower() in images.SUFFIXES:
            return path.removeprefix("/data/").lstrip("/")
    raise ValueError


def annotator(annotation: Record) -> Any:
    return who.get("email") if isinstance(who := annotation.get("completed_by"), dict) else who


def _chosen(annotations: list[Record], builder: Builder) -> int | None:
    """A task with none was never labelled, and is no background."""
    done = sum(not annotation.get("was_cancelled") for annotation in annotations)
    builder.counts["tasks_not_labelled"] += not done
    builder.counts["other_annotations_of_a_task"] += max(done - 1, 0)
    return standing_annotation(annotations)


def standing_annotation(annotations: list[Record]) -> int | None:
    """The one marked as ground truth, or else the latest."""
    done = [index for index, annotation in enumerate(annotations) if not annotation.get("was_cancelled")]

    def standing(index: int) -> tuple[bool, str, int]:
        return bool(annotations[index].get("ground_truth")), str(annotations[index].get("updated_at") or ""), index

    return max(done, key=standing, default=None)


def labels_of(results: list[Record], image: Path | bytes | None, file: str = "", place: str = "") -> list[Label]:
    """In fractions of the image."""
    boxes = [(index, result) for index, result in enumerate(results) if result.get("type") in BOX_TYPES]
    return [_label(box, results, image, at, file, f"{place}[{index}]") for at, (index, box) in enumerate(boxes)]


def _label(
    result: Record, results: list[Record], image: Path | bytes | None, position: int, file: str, place: str
) -> Label:
    id = plain_id(result.get("id"), position)
    try:
        x, y, w, h = (float(result["value"][side]) / 100 for side in SIDES)
        degrees, aspect = float(result["value"].get("rotation") or 0), 1.0
        # With separate tags for rectangles and labels, the class is in a second result of the same id.
        region = [result, *(other for other in results if "id" in other and other["id"] == result.get("id"))]
        names = [name for one in region for key in CLASS_KEYS for name in one["value"].get(key) or []]
        if degrees and image:
            with suppress(ImageError):
                width, height = images.read_header(image).size_wh
                aspect = width / height
        turned = geometry.rotated((x * aspect, y, (x + w) * aspect, y + h), degrees, (x * aspect, y))
    except (KeyError, TypeError, ValueError, AttributeError):
        fault = "malformed_box", f"Wanted numbers for {', '.join(SIDES)}, got {result.get('value')!r:.60}."
        return Label(id, "", geometry.NO_BOX, file=file, place=place, fault=fault)
    xyxy, unnamed = (
        geometry.scaled(turned, (1 / aspect, 1)),
        None if names else ("unknown_class", "The box has no label."),
    )
    return Label(id, str(names[0]) if names else "", xyxy, file=file, place=place, fault=unnamed, shaped=bool(degrees))
