"""Where a dataset's files are, and which image on disk a label file means."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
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
class Source:
    path: Path
    images: Path | None
    names: tuple[str, ...] | None

    @cached_property
    def folder(self) -> Path:
        return Path(os.path.normpath(self.path if self.path.is_dir() else self.path.parent))

    @cached_property
    def root(self) -> Path:
        """The dataset's top folder: one up, if only its folder of labels was named."""
        if self.folder.name.lower() in _LABEL_FOLDERS and not images_below(self.folder):
            return self.folder.parent
        return self.folder

    @cached_property
    def image_root(self) -> Path:
        return Path(os.path.normpath(self.images)) if self.images else self.root

    @cached_property
    def files(self) -> list[Path]:
        return files_below(self.folder) if self.path.is_dir() else [self.folder / self.path.name]

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.suffix.lower() in suffixes]

    def relative(self, file: Path) -> str:
        return Path(os.path.relpath(file, self.root)).as_posix()

    def image_name(self, image: Path) -> str:
        return Path(os.path.relpath(image, self.image_root)).as_posix()


class ImageFinder:
    """Matches the paths in label files to images, whatever their case, slashes or leading folders."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.images = list(images)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[_folded(image.stem)].append(image)

    def find_all(self, wanted: Sequence[tuple[str, Path]]) -> list[Path | None]:
        """The image for each (path as written, label file), if just one fits best.

        An image goes only to the best of the paths that fit it, so that the labels of a lost
        val/1.jpg never land on train/1.jpg.
        """
        if not self.images:
            return [None] * len(wanted)
        matches = [self._find(name, label_file) for name, label_file in wanted]
        best: dict[Path | None, tuple[int, ...]] = {}
        for image, fit in matches:
            best[image] = max(best.get(image, fit), fit)
        return [image if fit == best[image] else None for image, fit in matches]

    def _find(self, name: str, label_file: Path) -> tuple[Path | None, tuple[int, ...]]:
        *folders, base = name.replace("\\", "/").split("/")
        stems = {_folded(base), _folded(base.rpartition(".")[0] or base)}
        candidates = [image for stem in stems for image in self._by_stem.get(stem, [])]
        if not candidates:
            return None, ()
        hints = {_folded(word) for word in (*label_file.parent.parts, *label_file.stem.split("_"))}
        fits = {
            image: (
                _shared_tail(folders, image.parent.parts),
                _folded(image.name) == _folded(base),
                _folded(image.stem) == _folded(base),
                len(hints.intersection(map(_folded, image.parent.parts))),
                image.name == base,
                # Segmentation masks share their photograph's stem.
                not is_mask(image),
                image.parent == label_file.parent.joinpath(*folders),
            )
            for image in candidates
        }
        best = max(fits.values(), default=())
        winners = [image for image, fit in fits.items() if fit == best]
        return (winners[0] if len(winners) == 1 else None), best


def files_below(folder: Path) -> list[Path]:
    """Every file in a steady order, less hidden ones and what archivers and editors leave behind."""
    files, visited = [], set()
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
    """With no "..", and its links as they are."""
    return Path(os.path.normpath(path))


def is_mask(image: Path) -> bool:
    return bool(re.search("mask|segment", image.parent.name, re.IGNORECASE))


def split_in(path: str) -> str | None:
    """The split that a path names, as in annotations/instances_val2017.json."""
    named = _SPLIT.search(path)
    return {"valid": "val"}.get(named[1].lower(), named[1].lower()) if named else None


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DatasetError(f"{file.name} is not UTF-8 text (byte {error.start}); save it as UTF-8.") from error
    except OSError as error:
        raise DatasetError(f"{file} cannot be read: {error.strerror}.") from error


def numbered_lines(file: Path) -> list[tuple[int, str]]:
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
    """Class names by number, from a YAML file's `names` or from one name a line. A gap is ''."""
    if file.suffix.lower() not in (".yaml", ".yml"):
        return tuple(line.strip() for line in read_text(file).strip().splitlines())
    match read_yaml(file):
        case {"names": list(names)}:
            return tuple(str(name) for name in names)
        case {"names": dict(names)} if names and all(re.fullmatch(r"[0-9]{1,6}", key) for key in names):
            by_number = {int(key): str(name) for key, name in names.items()}
            return tuple(by_number.get(number, "") for number in range(max(by_number) + 1))
    raise DatasetError(f"{file.name} needs `names`: a list, or a mapping from class number to name.")


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _shared_tail(a: Sequence[str], b: Sequence[str]) -> int:
    pairs = list(zip(reversed(a), reversed(b), strict=False))
    return next((count for count, (x, y) in enumerate(pairs) if _folded(x) != _folded(y)), len(pairs))
