"""Reads and patches YOLO label files."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import DatasetBuilder, faulty_label
from boxaudit_core.formats.edits import Edit
from boxaudit_core.formats.files import (
    DatasetPaths,
    images_below,
    numbered_lines,
    read_names,
    read_yaml,
    split_in_folders,
)
from boxaudit_core.formats.outlines import box_corners
from boxaudit_core.formats.text.line_text import LineText
from boxaudit_core.formats.yolo import layout
from boxaudit_core.records import Dataset, Label, LineLocator, Outline, Sample

# A box may overhang the image, so a fraction may pass 1. Above this, a value is taken to be in pixels.
MAX_FRACTION = 2


@dataclass(frozen=True)
class _Image:
    """An image and its label file. One of the two may be missing."""

    path: Path | None
    file: Path | None
    # Its label file, or where one would be created.
    file_for_new_labels: Path
    split: str | None = None


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    """`files` are the `layout.defining_files`."""
    if len(files) > 1:
        raise DatasetError(f"Several files describe a dataset: {', '.join(map(source.relative, files))}. Name one.")
    builder = DatasetBuilder("yolo", source)
    if files[0].suffix.lower() == ".txt":
        config = {}
        names = source.names or layout.names_nearby(source)
    else:
        config = read_yaml(files[0])
        names = source.names or read_names(files[0])
    split_of = {} if source.images else layout.listed_images(config, files[0], builder)
    for image in _find_images(source, split_of):
        _add_sample(image, names, "kpt_shape" in config, source, builder)
    _refuse_pixel_values(builder.samples)
    dataset = builder.build(_declared_classes(names, builder.samples))
    return replace(dataset, keypoint_values=_keypoint_values(config))


def _find_images(source: DatasetPaths, split_of: dict[Path, str]) -> list[_Image]:
    """The images that the config lists, or else all that there are, and then the label files that have no image."""
    paths = list(split_of) or images_below(source.image_root)
    if not paths:
        raise DatasetError(f"Found no images in {source.image_root}. Name their folder with --images.")
    label_file_of, orphans = layout.match_label_files(paths, source, listed_in_config=bool(split_of))
    if not label_file_of:
        raise DatasetError(
            f"No label file matches an image. For {paths[0]}, looked for {layout.usual_label_file(paths[0])}, "
            f"then in all of {source.folder}."
        )
    label_folder_of = {path.parent: file.parent for path, file in label_file_of.items()}

    def new_label_file(path: Path) -> Path:
        """It goes with the labels of the images beside it."""
        usual = layout.usual_label_file(path)
        return label_folder_of.get(path.parent, usual.parent) / usual.name

    images = []
    for path in paths:
        file = label_file_of.get(path)
        split = split_of.get(path)
        images.append(_Image(path=path, file=file, file_for_new_labels=file or new_label_file(path), split=split))
    return images + [_Image(path=None, file=file, file_for_new_labels=file) for file in orphans]


def _add_sample(
    image: _Image, names: Sequence[str] | None, has_keypoints: bool, source: DatasetPaths, builder: DatasetBuilder
) -> None:
    label_file = source.relative(image.file_for_new_labels)
    name = source.image_name(image.path) if image.path else label_file
    lines = []
    if image.file:
        try:
            lines = numbered_lines(image.file)
        except DatasetError as error:
            builder.add_unreadable_file(str(error), file=label_file, image=name)
            return
        if not lines:
            builder.counts["empty_label_files"] += 1
    elif image.path:
        builder.unlabelled.append(image.path)
        builder.counts["images_without_label_file"] += 1
    labels = [
        _label(line, position, names, has_keypoints, label_file, LineLocator(number))
        for position, (number, line) in enumerate(lines)
    ]
    split = image.split or split_in_folders(name)
    builder.add_sample(name, image.path, labels, file=label_file, split=split, normalised=True)


def _label(
    line: str, position: int, names: Sequence[str] | None, has_keypoints: bool, file: str, locator: LineLocator
) -> Label:
    def faulty(code: str, message: str) -> Label:
        return faulty_label(position, code, message, file, locator)

    try:
        class_number, *values = map(float, line.split())
    except ValueError:
        return faulty("malformed_box", f"Wanted numbers with spaces between them, got {line!r:.60}.")
    if len(values) < 4:
        return faulty("malformed_box", f"Wanted a class and four numbers or a polygon, got {line!r:.60}.")

    # One value after a box or a polygon is a confidence or a track id.
    if len(values) <= 5 or has_keypoints:
        coordinates = values[:4]
        xyxy = geometry.from_cxcywh(coordinates)
        shape = None
    else:
        coordinates = values[:-1] if len(values) % 2 else values
        xyxy = geometry.hull(coordinates)
        shape = Outline("polygon", [coordinates])
    if MAX_FRACTION < max(coordinates) < math.inf:
        return faulty("pixel_values", f"Wanted fractions of the image from 0 to 1, got {line!r:.60}.")
    category = _class_name(class_number, names)
    if not category:
        return faulty("unknown_class", f"No class has the number {class_number:g}.")
    return Label(id=position, category=category, xyxy=xyxy, file=file, locator=locator, shape=shape)


def _class_name(number: float, names: Sequence[str] | None) -> str:
    """'' if there is no such class. With no list of names, a class is called by its number."""
    if not number.is_integer() or number < 0:
        return ""
    if not names:
        return str(int(number))
    return names[int(number)] if number < len(names) else ""


def _refuse_pixel_values(samples: Sequence[Sample]) -> None:
    """If most lines are in pixels, the fault is with the export and not with single labels."""
    labels = [label for sample in samples for label in sample.labels]
    in_pixels = [label for label in labels if label.fault and label.fault[0] == "pixel_values"]
    if len(in_pixels) > len(labels) / 2:
        raise DatasetError(
            f"The labels hold pixel values ({in_pixels[0].file}, {in_pixels[0].place}), but YOLO wants "
            "fractions: divide by each image's width and height."
        )


def _declared_classes(names: Sequence[str] | None, samples: Sequence[Sample]) -> list[tuple[str, str]]:
    """Pairs of a class number and its name."""
    if names:
        return [(str(number), name) for number, name in enumerate(names)]
    numbers = {label.category for sample in samples for label in sample.labels}
    return [(number, number) for number in sorted(numbers)]


def _keypoint_values(config: dict[str, Any]) -> int:
    """`kpt_shape` is the number of keypoints and the number of values for each."""
    dimensions = re.findall(r"\d+", str(config.get("kpt_shape", "")))
    return math.prod(map(int, dimensions)) if dimensions else 0


def patch(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    text = LineText(data)
    class_numbers = {name: number for number, name in (dataset.class_ids or {}).items()}
    # A class, a box, and keypoints that are all marked as absent.
    blank_line = " ".join(["0"] * (5 + dataset.keypoint_values))
    # Ultralytics takes every line of a file for a polygon if one is.
    file_has_polygons = any(label.shaped for label in edits[0].sample.labels)
    for edit in edits:
        if edit.new is None:
            text.remove(edit.line_number)
        elif edit.old is None:
            text.append(_edited_line(blank_line, edit, class_numbers, as_polygon=file_has_polygons))
        else:
            line = _edited_line(text[edit.line_number], edit, class_numbers, as_polygon=edit.old.shaped)
            text.set(edit.line_number, line)
    return text.result()


def _edited_line(line: str, edit: Edit, class_numbers: dict[str, str], as_polygon: bool) -> str:
    class_number, *values = line.split()
    if edit.category is not None:
        class_number = class_numbers[edit.category]
    if edit.xyxy:
        x1, y1, x2, y2 = geometry.scaled(edit.xyxy, [1 / side for side in edit.size_wh])
        if as_polygon:
            values = [f"{value:.6f}" for value in box_corners((x1, y1, x2, y2))]
        else:
            cxcywh = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            values[:4] = [f"{value:.6f}" for value in cxcywh]
    return " ".join([class_number, *values])
