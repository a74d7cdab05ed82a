"""KITTI: one text file for each image. A line is a class, three numbers, the box, seven more, and perhaps a score."""

import re
from pathlib import Path

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder
from boxaudit_core.formats.files import DatasetPaths, images_below, numbered_lines, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import ANY_CLASS, Dataset, Label

_NUMBER = r"[ \t]+(?:[-+]?[\d.]+(?:[eE][-+]?\d+)?|nan|inf)"
LABEL_LINE = re.compile(rf"^[^\d\s#][^\n:]{{0,99}}?(?:{_NUMBER}){{14,15}}[ \t\r]*$".encode(), re.MULTILINE)
_RECORD = re.compile(rf"(\S.{{0,99}}?)((?:{_NUMBER}){{3}})((?:{_NUMBER}){{4}})((?:{_NUMBER}){{7,8}})")
IGNORED = "DontCare"


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, images = Builder("kitti", source), images_below(source.image_root)
    # label_2 goes with image_2, not with the other camera's image_3.
    wanted = [
        (f"{file.parent.parent.name}/{file.parent.name.replace('label', 'image')}/{file.stem}", file) for file in files
    ]
    paths = ImageFinder(images).find_all(wanted)
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        name = source.image_name(path) if path else label_file
        try:
            lines = numbered_lines(file)
        except DatasetError as error:
            builder.unreadable(str(error), name, label_file)
            continue
        labels = [_label(line, position, label_file, f"line {number}") for position, (number, line) in enumerate(lines)]
        builder.add(name, path, labels, file=label_file, split=split_in(label_file.rpartition("/")[0]))
    builder.unlisted(images, paths)
    return builder.finish()


def fields_of(line: str) -> tuple[str, ...]:
    """The class, the numbers before the box, the box, and the rest."""
    if record := _RECORD.fullmatch(line):
        return record.groups()
    raise ValueError(line)


def _label(line: str, position: int, file: str, place: str) -> Label:
    try:
        category, _, corners, _ = fields_of(line)
        x1, y1, x2, y2 = map(float, corners.split())
    except ValueError:
        fault = "malformed_box", f"Wanted a class and 14 or 15 numbers, got {line!r:.60}."
        return Label(position, "", geometry.NO_BOX, file=file, place=place, fault=fault)
    region = category == IGNORED
    return Label(position, ANY_CLASS if region else category, (x1, y1, x2, y2), region, False, file, place)
