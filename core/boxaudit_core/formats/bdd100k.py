"""BDD100K: JSON with a list of frames, or a file for each image. Corners are inclusive, and sizes are not given."""

from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, plain_id, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import Dataset, Label

CORNERS = ("x1", "y1", "x2", "y2")


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, entries = Builder("bdd100k", source), []
    for file in files:
        document, label_file = read_json(file), source.relative(file)
        whole = document if isinstance(document, dict) else {}
        frames, prefix = (whole.get("frames"), "frames") if whole else (document, "")
        if not isinstance(frames, list):
            raise DatasetError(f"{file} is not a BDD100K label file: it has no list of frames.")
        for index, frame in enumerate(frames):
            place = f"{prefix}[{index}]"
            if not isinstance(frame, dict) or not (name := frame.get("name") or whole.get("name")):
                builder.note("malformed_record", "The frame needs a name.", None, label_file, place)
                continue
            key = "objects" if "objects" in frame else "labels"
            labels = _labels(frame.get(key) or [], label_file, f"{place}.{key}", builder)
            tags = tags_in(whole.get("attributes")) + tags_in(frame, ("name", "url", "timestamp", "frameIndex"))
            entries.append((str(name), file, f"{place}.{key}", labels, tags))
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(name, file) for name, file, *_ in entries])
    for (name, file, place, labels, tags), path in zip(entries, paths, strict=True):
        label_file = source.relative(file)
        builder.add(name, path, labels, file=label_file, place=place, split=split_in(label_file), tags=tags)
    builder.unlisted(finder.images, paths)
    return builder.finish()


def _labels(records: list[Any], file: str, within: str, builder: Builder) -> list[Label]:
    labels: list[Label] = []
    for index, record in enumerate(records):
        if isinstance(record, dict) and record.get("box2d") is None:
            builder.counts["other_shapes"] += 1
            continue
        place, position = f"{within}[{index}]", len(labels)
        try:
            x1, y1, x2, y2 = (float(record["box2d"][corner]) for corner in CORNERS)
            id, category, flags = (
                plain_id(record.get("id"), position),
                str(record["category"] or ""),
                record.get("attributes"),
            )
            crowd, ignored = (bool((flags or {}).get(flag)) for flag in ("crowd", "ignored"))
        except (KeyError, TypeError, ValueError, AttributeError):
            fault = "malformed_box", f"Wanted a category and a box2d with {', '.join(CORNERS)}, got {record!r:.60}."
            labels.append(Label(position, "", geometry.NO_BOX, file=file, place=place, fault=fault))
        else:
            unnamed = None if category else ("unknown_class", "The label has no category.")
            shaped = bool(record.get("poly2d") or record.get("rle"))
            labels.append(Label(id, category, (x1, y1, x2 + 1, y2 + 1), crowd, ignored, file, place, unnamed, shaped))
            labels[-1].tags = tags_in(flags)
    return labels
