"""YOLO: one text file for each image, with a class number and fractions of the image on each line."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import Builder
from boxaudit_core.formats.files import (
    DatasetPaths,
    files_below,
    images_below,
    numbered_lines,
    read_names,
    read_yaml,
    split_in,
)
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import Dataset, Label

LABEL_LINE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*\d[\d.]*(?:[ \t,]+[-+.\deE]+){4}", re.MULTILINE)
_NOT_LABELS = re.compile(r"classes|_?darknet|labels|labelmap|readme.*|licen[cs]e|train|val|valid|test", re.IGNORECASE)
_NAME_FILES = re.compile(r"classes\.txt|.*\.names|.*\.labels", re.IGNORECASE)


def label_files(source: DatasetPaths) -> list[Path]:
    """The dataset's YAML files, or failing those a text file that holds labels."""
    yamls = source.with_suffix(".yaml", ".yml")
    if configs := [file for file in yamls if re.search(rb"\bnames[\"']?\s*:", file.read_bytes())]:
        depth = min(len(file.parts) for file in configs)
        return [file for file in configs if len(file.parts) == depth]
    return next(([file] for file in source.with_suffix(".txt") if LABEL_LINE.search(file.read_bytes())), [])


def read(source: DatasetPaths, files: list[Path]) -> Dataset:
    if len(files) > 1:
        raise DatasetError(f"Several files describe a dataset: {', '.join(map(source.relative, files))}. Name one.")
    builder, described = Builder("yolo", source), files[0].suffix.lower() != ".txt"
    config = read_yaml(files[0]) if described else {}
    names = source.names or (read_names(files[0]) if described else names_nearby(source))
    splits = {} if source.images else _listed_images(config, files[0], builder)
    images = list(splits) or images_below(source.image_root)
    label_of, orphans = _pair(images, source, bool(splits))
    if not label_of:
        where = _usual_place(images[0]) if images else None
        raise DatasetError(
            f"No label file matches an image. For {images[0]}, looked for {where}, then in all of {source.folder}."
            if images
            else f"Found no images in {source.image_root}. Name their folder with --images."
        )
    folders = {image.parent: file.parent for image, file in label_of.items()}
    entries = [(image, label_of.get(image)) for image in images]
    for image, file in [*entries, *((None, orphan) for orphan in orphans)]:
        label_file = source.relative(file) if file else None
        name = source.image_name(image) if image else str(label_file)
        try:
            records = numbered_lines(file) if file else []
        except DatasetError as error:
            builder.unreadable(str(error), name, label_file)
            continue
        if image and not file:
            builder.unlabelled.append(image)
        if not records:
            builder.counts["empty_label_files" if file else "images_without_label_file"] += 1
        labels = [
            _label(line, position, names, "kpt_shape" in config, label_file, f"line {number}")
            for position, (number, line) in enumerate(records)
        ]
        split = (image and splits.get(image)) or split_in(name.rpartition("/")[0])
        home = label_file or source.relative(_new_place(image or Path(), folders))
        builder.add(name, image, labels, file=home, split=split, fractions=True)
    _refuse_pixels([label for sample in builder.samples for label in sample.labels])
    numbers = sorted({label.category for sample in builder.samples for label in sample.labels} - {""})
    read = builder.finish([(str(i), name) for i, name in enumerate(names)] if names else [(n, n) for n in numbers])
    shape = re.findall(r"\d+", str(config.get("kpt_shape", "")))
    return replace(read, keypoint_values=math.prod(map(int, shape)) if shape else 0)


def may_hold_labels(file: Path) -> bool:
    return file.suffix.lower() == ".txt" and not _NOT_LABELS.fullmatch(file.stem)


def names_nearby(source: DatasetPaths) -> tuple[str, ...] | None:
    nearby = [*source.files, *sorted(source.root.iterdir())]
    configs = [file for file in nearby if file.name in ("data.yaml", "dataset.yaml")]
    lists = {
        read_names(file): file for file in [*configs, *nearby] if file in configs or _NAME_FILES.fullmatch(file.name)
    }
    if len(lists) > 1:
        files = " and ".join(map(source.relative, lists.values()))
        raise DatasetError(f"{files} list different classes. Choose one with --names.")
    return next(iter(lists), None)


def _listed_images(config: dict[str, Any], file: Path, builder: Builder) -> dict[Path, str]:
    """The images of each split that the YAML file lists."""
    splits: dict[Path, str] = {}
    for key in ("train", "val", "valid", "test"):
        entries = config.get(key) or []
        for entry in entries if isinstance(entries, list) else [entries]:
            if entry in ("null", "~"):
                continue
            found = _locate(str(entry), file.parent, str(config.get("path", "")))
            if found is None:
                builder.note("split_missing", f"Found no {entry} for the {key} split.", None, file.name)
                continue
            images = images_below(found) if found.is_dir() else _images_in_list(found, file.parent, builder)
            for image in images:
                splits.setdefault(image, "val" if key == "valid" else key)
    return splits


def _images_in_list(file: Path, base: Path, builder: Builder) -> list[Path]:
    images = []
    for number, line in numbered_lines(file):
        if image := _locate(line, file.parent, "") or _locate(line, base, ""):
            images.append(image)
        else:
            builder.note("image_missing", "No image file fits this name.", line, file.name, f"line {number}")
    return images


def _locate(entry: str, base: Path, prefix: str) -> Path | None:
    """Where a path from another computer is here. What lies below `base` wins over the path as written."""
    written = Path(prefix.replace("\\", "/"), entry.replace("\\", "/"))
    parts = [part for part in written.parts if part not in ("/", "..")]
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    below, beside = [base / tail for tail in tails], [base.parent / tail for tail in tails]
    candidates = [*below[:-1], base / written, *beside[:-1], *below[-1:], *beside[-1:]]
    return next((Path(os.path.normpath(path)) for path in candidates if path.exists()), None)


def _usual_place(image: Path) -> Path:
    parts = list(image.with_suffix(".txt").parts)
    if folders := [index for index, part in enumerate(parts[:-1]) if part.lower() == "images"]:
        parts[folders[-1]] = "labels"
    return Path(*parts)


def _new_place(image: Path, folders: dict[Path, Path]) -> Path:
    """For an image with no label file: with the labels of the images beside it."""
    usual = _usual_place(image)
    return folders[image.parent] / usual.name if image.parent in folders else usual


def _pair(images: list[Path], source: DatasetPaths, listed: bool) -> tuple[dict[Path, Path], list[Path]]:
    """Each image's label file, and the label files that have no image."""
    # With --images, labels that lie beside those images belong to some other labelling.
    label_of = {
        image: file
        for image in images
        if (file := _usual_place(image)).is_file() and (not source.images or file.is_relative_to(source.folder))
    }
    used = set(label_of.values())
    spare = [file for file in files_below(source.folder) if may_hold_labels(file) and file not in used]
    folders = {file.parent for file in used}
    if listed and folders:
        folders |= {_usual_place(image).parent for image in images}
        spare = [file for file in spare if file.parent in folders]
    finder = ImageFinder(image for image in images if image not in label_of)
    orphans = []
    for file, image in zip(spare, finder.find_all([(file.stem, file) for file in spare]), strict=True):
        if image and image not in label_of:
            label_of[image] = file
        elif LABEL_LINE.search(file.read_bytes()):
            orphans.append(file)
    return label_of, orphans


def _label(
    line: str, position: int, names: tuple[str, ...] | None, keypoints: bool, file: str | None, place: str
) -> Label:
    def faulty(code: str, message: str) -> Label:
        return Label(position, "", geometry.NO_BOX, file=file, place=place, fault=(code, message))

    try:
        number, *values = map(float, line.split())
    except ValueError:
        return faulty("malformed_box", f"Wanted numbers with spaces between them, got {line!r:.60}.")
    # A fifth value is a confidence or a track id.
    boxed = len(values) in (4, 5) or (keypoints and len(values) > 4)
    if boxed:
        values = values[:4]
        xyxy = geometry.from_cxcywh(values)
    elif len(values) >= 6:
        values = values[: len(values) // 2 * 2]
        xyxy = geometry.hull(values)
    else:
        return faulty("malformed_box", f"Wanted a class and four numbers or a polygon, got {line!r:.60}.")
    if 2 < max(values) < float("inf"):
        return faulty("pixel_values", f"Wanted fractions of the image from 0 to 1, got {line!r:.60}.")
    if not number.is_integer() or number < 0 or (names and not (number < len(names) and names[int(number)])):
        return faulty("unknown_class", f"No class has the number {number:g}.")
    category = names[int(number)] if names else str(int(number))
    return Label(position, category, xyxy, file=file, place=place, shaped=not boxed)


def _refuse_pixels(labels: list[Label]) -> None:
    in_pixels = [label for label in labels if label.fault and label.fault[0] == "pixel_values"]
    if len(in_pixels) > len(labels) / 2:
        raise DatasetError(
            f"The labels hold pixel values ({in_pixels[0].file}, {in_pixels[0].place}), but YOLO wants "
            "fractions: divide by each image's width and height."
        )
