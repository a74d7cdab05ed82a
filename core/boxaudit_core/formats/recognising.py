"""Tells from their content which files hold labels, and in what format."""

import re
from collections import defaultdict
from pathlib import Path

from boxaudit_core.formats import kitti, yolo
from boxaudit_core.formats.files import DatasetPaths

# Keys that a file of each format has somewhere. The first format that fits wins.
_JSON_KEYS = {
    "coco": (b'"image_id"', b'"category_id"', b'"file_name"', b'"annotations"'),
    "labelme": (b'"shapes"', b'"imagePath"'),
    "label-studio": (b'"data"', b'"result"', b'"from_name"'),
    "bdd100k": (b'"name"', b'"box2d"'),
}
_XML_ROOT = re.compile(rb"<(annotations?)[\s>]")
# The root element is looked for in this many bytes at the start of an XML file.
_XML_HEAD = 2000
# These have a file for each image. Once one is recognised so are those beside it, so that a broken one is reported.
_PER_IMAGE_FORMATS = ("labelme", "voc", "kitti", "yolo")


def label_files_by_format(source: DatasetPaths) -> dict[str, list[Path]]:
    """For each format that the dataset holds labels in, the files to give to its reader."""
    text_files = [file for file in source.with_suffix(".txt") if yolo.may_hold_labels(file)]
    by_format: dict[str, list[Path]] = defaultdict(list)
    for file, format in _formats_of(source.with_suffix(".json", ".xml") + text_files).items():
        # YOLO's reader finds the label files itself, from the images.
        if format and format != "yolo":
            by_format[format].append(file)
    if yolo_files := yolo.defining_files(source):
        by_format["yolo"] = yolo_files
    if not by_format and source.path.suffix.lower() == ".json" and source.path.is_file():
        # The COCO reader will say what the file lacks.
        by_format["coco"] = source.files
    return dict(by_format)


def _formats_of(files: list[Path]) -> dict[Path, str | None]:
    """Each file's format by its content, or else that of the per-image files of its folder and suffix."""
    by_content: dict[Path, str | None] = {}
    by_folder: dict[tuple[Path, str], str | None] = {}
    for file in files:
        # Every JSON file is opened, since one in another format may lie among LabelMe's.
        if file.suffix.lower() == ".json" or (file.parent, file.suffix) not in by_folder:
            by_content[file] = format_of(file)
            if by_content[file] in _PER_IMAGE_FORMATS:
                by_folder[file.parent, file.suffix] = by_content[file]
    return {file: by_content.get(file) or by_folder.get((file.parent, file.suffix)) for file in files}


def format_of(file: Path) -> str | None:
    """The format that a file's content looks like, if any. The file is not parsed."""
    data = file.read_bytes()
    suffix = file.suffix.lower()
    if suffix == ".json":
        return _json_format(data)
    if suffix == ".xml":
        return _xml_format(data)
    if kitti.LABEL_LINE.search(data):
        return "kitti"
    if yolo.LABEL_LINE.search(data):
        return "yolo"
    return None


def _json_format(data: bytes) -> str | None:
    for format, keys in _JSON_KEYS.items():
        if all(key in data for key in keys):
            return format
    return None


def _xml_format(data: bytes) -> str | None:
    root = _XML_ROOT.search(data[:_XML_HEAD])
    if root is None:
        return None
    return "cvat" if root[1] == b"annotations" else "voc"
