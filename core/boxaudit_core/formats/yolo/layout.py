"""Finds the files of a YOLO dataset: its class names, the images of each split, and each image's label file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boxaudit_core.errors import DatasetError
from boxaudit_core.formats.builder import DatasetBuilder
from boxaudit_core.formats.files import DatasetPaths, files_below, images_below, normal, numbered_lines, read_names
from boxaudit_core.formats.image_finder import ImageFinder
from boxaudit_core.records import LineLocator

# Recognises a label file: a class number and four more numbers, perhaps after a BOM.
LABEL_LINE = re.compile(rb"^(?:\xef\xbb\xbf)?[ \t]*\d[\d.]*(?:[ \t,]+[-+.\deE]+){4}", re.MULTILINE)
_NAMES_KEY = re.compile(rb"\bnames[\"']?\s*:")
# The stems of the text files that often lie among label files.
_NOT_LABELS = re.compile(r"classes|_?darknet|labels|labelmap|readme.*|licen[cs]e|train|val|valid|test", re.IGNORECASE)
_NAME_FILES = re.compile(r"classes\.txt|.*\.names|.*\.labels", re.IGNORECASE)


def defining_files(source: DatasetPaths) -> list[Path]:
    """The files that show this to be a YOLO dataset: its topmost YAML configs, or else one label file."""
    configs = [file for file in source.with_suffix(".yaml", ".yml") if _NAMES_KEY.search(file.read_bytes())]
    if configs:
        depth = min(len(file.parts) for file in configs)
        return [file for file in configs if len(file.parts) == depth]
    for file in source.with_suffix(".txt"):
        if LABEL_LINE.search(file.read_bytes()):
            return [file]
    return []


def may_hold_labels(file: Path) -> bool:
    """Judged by the file's name alone."""
    return file.suffix.lower() == ".txt" and not _NOT_LABELS.fullmatch(file.stem)


def names_nearby(source: DatasetPaths) -> tuple[str, ...] | None:
    """The class names from a config or a names file, among the labels or in the dataset's top folder."""
    nearby = [*source.files, *sorted(source.root.iterdir())]
    configs = [file for file in nearby if file.name in ("data.yaml", "dataset.yaml")]
    name_files = [file for file in nearby if file in configs or _NAME_FILES.fullmatch(file.name)]
    file_of_names = {read_names(file): file for file in [*configs, *name_files]}
    if len(file_of_names) > 1:
        files = " and ".join(map(source.relative, file_of_names.values()))
        raise DatasetError(f"{files} list different classes. Choose one with --names.")
    return next(iter(file_of_names), None)


def listed_images(config: dict[str, Any], config_file: Path, builder: DatasetBuilder) -> dict[Path, str]:
    """The images that the config lists, each with the first split that lists it."""
    split_of: dict[Path, str] = {}
    for key, entry in _split_entries(config):
        location = _locate(entry, config_file.parent, prefix=str(config.get("path", "")))
        if location is None:
            builder.add_finding("split_missing", f"Found no {entry} for the {key} split.", file=config_file.name)
            continue
        images = images_below(location) if location.is_dir() else _images_in_list(location, config_file.parent, builder)
        for image in images:
            split_of.setdefault(image, "val" if key == "valid" else key)
    return split_of


def _split_entries(config: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each split's key with each folder or list of images that is given for it."""
    for key in ("train", "val", "valid", "test"):
        value = config.get(key) or []
        entries = value if isinstance(value, list) else [value]
        for entry in entries:
            # The config is read as text throughout, so YAML's null arrives as a word.
            if entry not in ("null", "~"):
                yield key, str(entry)


def _images_in_list(list_file: Path, config_folder: Path, builder: DatasetBuilder) -> list[Path]:
    images = []
    for number, line in numbered_lines(list_file):
        image = _locate(line, list_file.parent) or _locate(line, config_folder)
        if image:
            images.append(image)
        else:
            message = "No image file fits this name."
            builder.add_finding("image_missing", message, file=list_file.name, image=line, locator=LineLocator(number))
    return images


def _locate(entry: str, base: Path, prefix: str = "") -> Path | None:
    """Find `prefix`/`entry`, which may have been written on another computer.

    Ever shorter tails of the path are tried below `base` and beside it. A match below `base` wins over the path as
    written, so that a copy of a dataset does not read the original. The last name alone is the weakest match.
    """
    written = Path(prefix.replace("\\", "/"), entry.replace("\\", "/"))
    parts = [part for part in written.parts if part not in ("/", "..")]
    tails = [Path(*parts[start:]) for start in range(len(parts))]
    below = [base / tail for tail in tails]
    beside = [base.parent / tail for tail in tails]
    for candidate in [*below[:-1], base / written, *beside[:-1], *below[-1:], *beside[-1:]]:
        if candidate.exists():
            return normal(candidate)
    return None


def usual_label_file(image: Path) -> Path:
    """Where Ultralytics looks for an image's labels: the last `images` folder in its path becomes `labels`."""
    parts = list(image.with_suffix(".txt").parts)
    image_folders = [index for index, part in enumerate(parts[:-1]) if part.lower() == "images"]
    if image_folders:
        parts[image_folders[-1]] = "labels"
    return Path(*parts)


def match_label_files(
    images: list[Path], source: DatasetPaths, listed_in_config: bool
) -> tuple[dict[Path, Path], list[Path]]:
    """Match images to label files: first in the usual place, then by name anywhere in the dataset.

    Returns:
        The label file of each image that has one, and the label files that have no image.
    """
    label_file_of = {}
    for image in images:
        file = usual_label_file(image)
        # With --images, labels that lie beside those images belong to some other labelling.
        if file.is_file() and (not source.images or file.is_relative_to(source.folder)):
            label_file_of[image] = file

    matched = set(label_file_of.values())
    unmatched = [file for file in files_below(source.folder) if may_hold_labels(file) and file not in matched]
    if listed_in_config and matched:
        # Label files in other folders belong to splits that the config does not list.
        label_folders = {usual_label_file(image).parent for image in images}
        unmatched = [file for file in unmatched if file.parent in label_folders]

    finder = ImageFinder(image for image in images if image not in label_file_of)
    images_by_name = finder.find_all([(file.stem, file) for file in unmatched])
    orphans = []
    for file, namesake in zip(unmatched, images_by_name, strict=True):
        if namesake and namesake not in label_file_of:
            label_file_of[namesake] = file
        elif LABEL_LINE.search(file.read_bytes()):
            orphans.append(file)
    return label_file_of, orphans
