"""KITTI: one text file for each image. A line is a class, three numbers, the box, seven more, and perhaps a score."""

import re
from collections.abc import Sequence
from pathlib import Path

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import DatasetBuilder, faulty_label
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import DatasetPaths, images_below, numbered_lines, split_in_folders
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.formats.text.line_text import LineText
from boxaudit_core.records import ANY_CLASS, Dataset, Label, LineLocator

# A number with the white space before it.
_NUMBER = r"[ \t]+(?:[-+]?[\d.]+(?:[eE][-+]?\d+)?|nan|inf)"
# Recognises a KITTI file. The class has no colon, unlike the keys of the calibration files.
LABEL_LINE = re.compile(rf"^[^\d\s#][^\n:]{{0,99}}?(?:{_NUMBER}){{14,15}}[ \t\r]*$".encode(), re.MULTILINE)
_FIELDS = re.compile(rf"(\S.{{0,99}}?)((?:{_NUMBER}){{3}})((?:{_NUMBER}){{4}})((?:{_NUMBER}){{7,8}})")
# The class of a region in which nothing needs a label.
_IGNORE_REGION = "DontCare"
# A new label starts from this line, which has KITTI's values for "not known" around the box.
_BLANK_LINE = "_ 0.00 0 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10"


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder = DatasetBuilder("kitti", source)
    finder = ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(_expected_image(file), file) for file in files])
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        name = source.image_name(path) if path else label_file
        try:
            lines = numbered_lines(file)
        except DatasetError as error:
            builder.add_unreadable_file(str(error), file=label_file, image=name)
            continue
        labels = [
            _label(line, position, label_file, LineLocator(number)) for position, (number, line) in enumerate(lines)
        ]
        builder.add_sample(name, path, labels, file=label_file, split=split_in_folders(label_file))
    builder.count_unlisted_images(finder.images, paths)
    return builder.build()


def _expected_image(file: Path) -> str:
    """label_2 goes with image_2, not with the other camera's image_3."""
    image_folder = file.parent.name.replace("label", "image")
    return f"{file.parent.parent.name}/{image_folder}/{file.stem}"


def _split_line(line: str) -> tuple[str, ...]:
    """The class, the numbers before the box, the box, and the numbers after it. Joined, they are the line."""
    fields = _FIELDS.fullmatch(line)
    if fields is None:
        raise ValueError(line)
    return fields.groups()


def _label(line: str, position: int, file: str, locator: LineLocator) -> Label:
    try:
        category, _, box, _ = _split_line(line)
        x1, y1, x2, y2 = map(float, box.split())
    except ValueError:
        message = f"Wanted a class and 14 or 15 numbers, got {line!r:.60}."
        return faulty_label(position, "malformed_box", message, file, locator)
    is_ignore_region = category == _IGNORE_REGION
    return Label(
        id=position,
        category=ANY_CLASS if is_ignore_region else category,
        xyxy=(x1, y1, x2, y2),
        crowd=is_ignore_region,
        file=file,
        locator=locator,
    )


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = LineText(data)
    for edit in edits:
        if edit.new is None:
            text.remove(edit.line_number)
        elif edit.old is None:
            text.append(_edited_line(_BLANK_LINE, edit))
        else:
            text.set(edit.line_number, _edited_line(text[edit.line_number], edit))
    return text.result()


def _edited_line(line: str, edit: Edit) -> str:
    category, before_box, box, after_box = _split_line(line)
    if edit.xyxy:
        box = "".join(f" {value:.2f}" for value in edit.xyxy)
    return f"{edit.category or category}{before_box}{box}{after_box}"
