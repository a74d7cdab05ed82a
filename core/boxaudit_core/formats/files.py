"""Where a dataset's files are, and reading them."""

import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from boxaudit_core.errors import DatasetError
from boxaudit_core.images import SUFFIXES

_SPLIT = re.compile(r"(?<![a-z])(trainval|train|valid|val|test)(?:ing|ation)?(?![a-z])", re.IGNORECASE)
_LABEL_FOLDERS = {"annotation", "annotations", "label", "label_2", "labels"}


@dataclass(frozen=True)
class DatasetPaths:
    """Where the user said that a dataset is, and the folders and files that follow from that."""

    # The dataset's folder, or one label file.
    path: Path
    images: Path | None
    # Class names by number, if the user gave a file of them.
    names: tuple[str, ...] | None

    @cached_property
    def folder(self) -> Path:
        return normal(self.path if self.path.is_dir() else self.path.parent)

    @cached_property
    def root(self) -> Path:
        """The dataset's top folder: one up, if only its folder of labels was named."""
        if self.folder.name.lower() in _LABEL_FOLDERS and not images_below(self.folder):
            return self.folder.parent
        return self.folder

    @cached_property
    def image_root(self) -> Path:
        return normal(self.images) if self.images else self.root

    @cached_property
    def files(self) -> list[Path]:
        return files_below(self.folder) if self.path.is_dir() else [self.folder / self.path.name]

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def relative(self, file: Path) -> str:
        return Path(os.path.relpath(file, self.root)).as_posix()

    def image_name(self, image: Path) -> str:
        return Path(os.path.relpath(image, self.image_root)).as_posix()


def files_below(folder: Path) -> list[Path]:
    """Every file in a repeatable order, except hidden ones and what archivers and editors leave behind."""
    files = []
    # Links are followed, and one may lead back to a folder above it.
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(parent))
        folders[:] = sorted(
            name
            for name in folders
            if not name.startswith((".", "__MACOSX")) and os.path.realpath(Path(parent, name)) not in visited
        )
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
    return files


def images_below(folder: Path) -> list[Path]:
    return [file for file in files_below(folder) if file.suffix.lower() in SUFFIXES]


def normal(path: Path) -> Path:
    """The path with any ".." collapsed. Unlike `resolve`, this does not follow links."""
    return Path(os.path.normpath(path))


def split_in(path: str) -> str | None:
    """The split that a path names, as in annotations/instances_val2017.json."""
    match = _SPLIT.search(path)
    if match is None:
        return None
    split = match[1].lower()
    return "val" if split == "valid" else split


def split_in_folders(path: str) -> str | None:
    """The split that the folders of a path name. The file's own name is ignored."""
    return split_in(path.rpartition("/")[0])


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{file.name} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error
    except OSError as error:
        raise DatasetError(f"{file} cannot be read: {error.strerror}.") from error


def numbered_lines(file: Path) -> list[tuple[int, str]]:
    """The stripped lines with their numbers from 1, except blank lines and comments."""
    numbered = enumerate(map(str.strip, read_text(file).splitlines()), 1)
    return [(number, line) for number, line in numbered if line and not line.startswith("#")]


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise DatasetError(f"{file} is not valid JSON: {error}.") from error


def read_yaml(file: Path) -> Any:
    try:
        # Everything as text, so that a class called "no" or "007" keeps its name.
        return yaml.load(read_text(file), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise DatasetError(f"{file.name} is not valid YAML: {' '.join(str(error).split())}") from error


def read_names(file: Path) -> tuple[str, ...]:
    """Class names by number, from a YAML file's `names` or from one name a line. An unused number has the name ''."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        return tuple(line.strip() for line in read_text(file).strip().splitlines())
    match read_yaml(file):
        case {"names": list(names)}:
            return tuple(str(name) for name in names)
        case {"names": dict(names)} if names and all(re.fullmatch(r"[0-9]{1,6}", key) for key in names):
            by_number = {int(key): str(name) for key, name in names.items()}
            return tuple(by_number.get(number, "") for number in range(max(by_number) + 1))
    raise DatasetError(f"{file.name} needs `names`: a list, or a mapping from class number to name.")
