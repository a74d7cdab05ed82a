"""Finds the image on disk that a label file means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

# How well an image fits a name. Scores compare item by item, and higher is better. See `_score`.
_Score = tuple[int, ...]


class ImageFinder:
    """Matches the paths in label files to images, whatever their case, slashes or leading folders."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.images = list(images)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[_folded(image.stem)].append(image)
        self._namesakes: dict[str, _Namesakes] = {}

    def find_all(self, wanted: Sequence[tuple[str, Path]]) -> list[Path | None]:
        """The image for each (path as written, label file), or None unless just one fits best.

        An image goes only to the best of the paths that fit it, so that the labels of a lost
        val/1.jpg never land on train/1.jpg.
        """
        if not self.images:
            return [None] * len(wanted)
        matches = [self._find(name, label_file) for name, label_file in wanted]
        best_score: dict[Path | None, _Score] = {}
        for image, score in matches:
            best_score[image] = max(best_score.get(image, score), score)
        return [image if score == best_score[image] else None for image, score in matches]

    def claim(self, name: str, label_file: Path, taken: set[Path | None]) -> Path | None:
        """The image of that name, unless it is in `taken`. It is then added to `taken`."""
        (image,) = self.find_all([(name, label_file)])
        if image in taken:
            return None
        taken.add(image)
        return image

    def _find(self, name: str, label_file: Path) -> tuple[Path | None, _Score]:
        *folders, file_name = name.replace("\\", "/").split("/")
        # The name may come with or without a suffix, and a stem may have dots of its own.
        stems = {_folded(file_name), _folded(file_name.rpartition(".")[0] or file_name)}
        groups = [self._by_stem[stem] for stem in stems if stem in self._by_stem]
        if not groups:
            return None, ()
        # Words of the label file's path, such as "val2017", that may also name a folder of images.
        hints = {_folded(word) for word in (*label_file.parts[:-1], *label_file.stem.split("_"))}
        if len(groups) == 1 and len(groups[0]) == 1:
            image = groups[0][0]
            return image, _score(image, folders, file_name, hints, label_file)

        if file_name not in self._namesakes:
            self._namesakes[file_name] = _Namesakes(file_name, list(chain(*groups)))
        scores: dict[Path, _Score] = {}
        for images, upper_bound in self._namesakes[file_name].likeliest_first(folders, hints):
            for image in images:
                if image not in scores:
                    scores[image] = _score(image, folders, file_name, hints, label_file)
            best_score = max(scores.values())
            if best_score[: len(upper_bound)] > upper_bound:
                break
        winners = [image for image, score in scores.items() if score == best_score]
        return (winners[0] if len(winners) == 1 else None), best_score


def _score(image: Path, folders: Sequence[str], file_name: str, hints: set[str], label_file: Path) -> _Score:
    """The evidence that `image` is the one written as `folders`/`file_name`, strongest first."""
    image_folders = image.parts[:-1]
    return (
        _common_suffix_length(folders, image_folders),
        *_name_score(image, file_name),
        len(hints.intersection(map(_folded, image_folders))),
        image.name == file_name,
        # Segmentation masks share their photograph's stem.
        not is_mask(image),
        image.parent == label_file.parent.joinpath(*folders),
    )


def _name_score(image: Path, file_name: str) -> _Score:
    folded_name = _folded(file_name)
    return _folded(image.name) == folded_name, _folded(image.stem) == folded_name


class _Namesakes:
    """The images that one file name may mean, indexed by folder.

    Thousands of clips may each have a 0001.jpg, and scoring them all for every name would take quadratic time.
    """

    def __init__(self, file_name: str, images: list[Path]) -> None:
        self._images = images
        self._best_name_score = max(_name_score(image, file_name) for image in images)
        self._by_folder: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            for folder in set(map(_folded, image.parts[:-1])):
                self._by_folder[folder].append(image)

    def likeliest_first(self, folders: Sequence[str], hints: set[str]) -> Iterator[tuple[list[Path], _Score]]:
        """Yield the images under each folder that is named or hinted at, the smallest group first, and then all.

        Each group comes with an upper bound on the leading items of the score of any image not yet yielded.
        """
        folders = [_folded(folder) for folder in folders]
        untried = {word for word in (*hints, *folders) if word in self._by_folder}
        for folder in sorted(untried, key=lambda word: len(self._by_folder[word])):
            untried.remove(folder)
            longest_suffix = 0
            for word in reversed(folders):
                if word not in untried:
                    break
                longest_suffix += 1
            yield self._by_folder[folder], (longest_suffix, *self._best_name_score, len(hints & untried))
        yield self._images, ()


def is_mask(image: Path) -> bool:
    """Whether the image lies in a folder of segmentation masks."""
    return bool(re.search("mask|segment", image.parent.name, re.IGNORECASE))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _common_suffix_length(folders: Sequence[str], other_folders: Sequence[str]) -> int:
    length = 0
    for folder, other in zip(reversed(folders), reversed(other_folders), strict=False):
        if _folded(folder) != _folded(other):
            break
        length += 1
    return length
