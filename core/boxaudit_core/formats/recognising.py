"""Tells from their content which files hold labels, and in what format."""

import re
from collections import defaultdict
from pathlib import Path

from boxaudit_core.formats import kitti, yolo
from boxaudit_core.formats.files import DatasetPaths

# Keys that a file of each format has somewhere. The first that fits wins.
_JSON_KEYS = (
    ("coco", (b'"image_id"', b'"category_id"', b'"file_name"', b'"annotations"')),
    ("labelme", (b'"shapes"', b'"imagePath"')),
    ("label-studio", (b'"data"', b'"result"', b'"from_name"')),
    ("bdd100k", (b'"name"', b'"box2d"')),
)
# These have a file for each image. Once one is recognised so are those beside it, so that a broken one is reported.
_PER_IMAGE = ("labelme", "voc", "kitti")


def label_files(source: DatasetPaths) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = defaultdict(list)
    beside: dict[tuple[Path, str], str] = {}
    candidates = source.with_suffix(".json", ".xml") + [
        f for f in source.with_suffix(".txt") if yolo.may_hold_labels(f)
    ]
    kinds = {}
    for file in candidates:
        if file.suffix.lower() == ".json" or (file.parent, file.suffix) not in beside:
            kinds[file] = kind = format_of(file)
            if kind in _PER_IMAGE or kind == "yolo":
                beside[file.parent, file.suffix] = kind
    for file in candidates:
        if (kind := kinds.get(file) or beside.get((file.parent, file.suffix))) and kind != "yolo":
            found[kind].append(file)
    if files := yolo.label_files(source):
        found["yolo"] = files
    if not found and source.path.suffix.lower() == ".json" and source.path.is_file():
        found["coco"] = source.files  # whose reader says what the file lacks
    return dict(found)


def format_of(file: Path) -> str | None:
    data = file.read_bytes()
    if file.suffix.lower() == ".json":
        return next((kind for kind, keys in _JSON_KEYS if all(key in data for key in keys)), None)
    if file.suffix.lower() == ".xml":
        root = re.search(rb"<(annotations?)[\s>]", data[:2000])
        return None if root is None else "cvat" if root[1] == b"annotations" else "voc"
    return "kitti" if kitti.LABEL_LINE.search(data) else "yolo" if yolo.LABEL_LINE.search(data) else None
