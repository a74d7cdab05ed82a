"""LabelMe: one JSON file for each image. Every shape that has an area gives a box."""

import math
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder, declared_size, tags_in
from boxaudit_core.formats.files import DatasetPaths, images_below, read_json, split_in
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import Dataset, Label

_OWN_FIELDS = ("version", "shapes", "imagePath", "imageData", "imageWidth", "imageHeight")
_NO_AREA = ("point", "points", "line", "linestrip")


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    builder, finder = Builder("labelme", source), ImageFinder(images_below(source.image_root))
    paths = finder.find_all([(file.stem, file) for file in files])
    taken = set(paths)
    for file, path in zip(files, paths, strict=True):
        label_file = source.relative(file)
        try:
            document = read_json(file)
            if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
                raise DatasetError("It has no list of shapes.")
        except DatasetError as error:
            # A JSON file that is named after no image was never a label file.
            if path:
                builder.unreadable(str(error).replace(str(file), label_file), source.image_name(path), label_file)
            continue
        if path is None and (named := finder.find_all([(str(document.get("imagePath")), file)])[0]) not in taken:
            taken.add(path := named)
        labels: list[Label] = []
        for index, shape in enumerate(document["shapes"]):
            if isinstance(shape, dict) and shape.get("shape_type") in _NO_AREA:
                builder.counts["other_shapes"] += 1
            else:
                labels.append(_label(shape, len(labels), label_file, f"shapes[{index}]"))
        builder.add(
            source.image_name(path) if path else label_file,
            path,
            labels,
            file=label_file,
            split=split_in(label_file.rpartition("/")[0]),
            declared_wh=declared_size(document.get("imageWidth"), document.get("imageHeight")),
            tags=tags_in(document, _OWN_FIELDS),
        )
    builder.unlisted(finder.images, taken)
    return builder.finish()


def _label(shape: Any, position: int, file: str, place: str) -> Label:
    try:
        points, kind = [(float(x), float(y)) for x, y in shape["points"]], shape.get("shape_type")
        if kind == "circle":
            (x, y), radius = points[0], math.dist(*points)
            points = [(x - radius, y - radius), (x + radius, y + radius)]
        xyxy, category = geometry.hull([value for point in points for value in point]), str(shape["label"] or "")
    except (KeyError, IndexError, TypeError, ValueError):
        fault = "malformed_box", f"Wanted a label and points, got {shape!r:.60}."
        return Label(position, "", geometry.NO_BOX, file=file, place=place, fault=fault)
    unnamed = None if category else ("unknown_class", "The shape has no label.")
    tags = tags_in(shape.get("flags"))
    return Label(position, category, xyxy, file=file, place=place, fault=unnamed, shaped=kind != "rectangle", tags=tags)
