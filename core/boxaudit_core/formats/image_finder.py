"""Which image on disk a label file means."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from pathlib import Path


class ImageFinder:
    """Matches the paths in label files to images, whatever their case, slashes or leading folders."""

    def __init__(self, images: Iterable[Path]) -> None:
        self.images = list(images)
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for image in self.images:
            self._by_stem[_folded(image.stem)].append(image)
        self._namesakes: dict[str, _Namesakes] = {}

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
        groups = [self._by_stem[stem] for stem in stems if stem in self._by_stem]
        if not groups:
            return None, ()
        hints = {_folded(word) for word in (*label_file.parts[:-1], *label_file.stem.split("_"))}

        def fit(image: Path) -> tuple[int, ...]:
            return (
                _shared_tail(folders, image.parts[:-1]),
                _folded(image.name) == _folded(base),
                _folded(image.stem) == _folded(base),
                len(hints.intersection(map(_folded, image.parts[:-1]))),
                image.name == base,
                # Segmentation masks share their photograph's stem.
                not is_mask(image),
                image.parent == label_file.parent.joinpath(*folders),
            )

        if len(groups) == len(groups[0]) == 1:
            return groups[0][0], fit(groups[0][0])
        if base not in self._namesakes:
            self._namesakes[base] = _Namesakes(base, [*chain(*groups)])
        fits: dict[Path, tuple[int, ...]] = {}
        for images, rest_at_most in self._namesakes[base].likeliest_first(folders, hints):
            fits |= {image: fit(image) for image in images if image not in fits}
            if (best := max(fits.values()))[:4] > rest_at_most:
                break
        winners = [image for image, own in fits.items() if own == best]
        return (winners[0] if len(winners) == 1 else None), best


class _Namesakes:
    """The images that one file name may mean. Thousands of clips may each have a 0001.jpg."""

    def __init__(self, base: str, images: list[Path]) -> None:
        self._images, self._under = images, defaultdict[str, list[Path]](list)
        self._naming = max((_folded(one.name) == _folded(base), _folded(one.stem) == _folded(base)) for one in images)
        for image in images:
            for folder in {*map(_folded, image.parts[:-1])}:
                self._under[folder].append(image)

    def likeliest_first(self, folders: Sequence[str], hints: set[str]) -> Iterator[tuple[list[Path], tuple[int, ...]]]:
        """Those under each named folder, the rarest first, with the best start that another's fit could have."""
        untried = {word for word in (*hints, *map(_folded, folders)) if word in self._under}
        for folder in sorted(untried, key=lambda word: len(self._under[word])):
            untried.remove(folder)
            tail = len([*takewhile(untried.__contains__, map(_folded, reversed(folders)))])
            yield self._under[folder], (tail, *self._naming, len(hints & untried))
        yield self._images, ()


def is_mask(image: Path) -> bool:
    return bool(re.search("mask|segment", image.parent.name, re.IGNORECASE))


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _shared_tail(a: Sequence[str], b: Sequence[str]) -> int:
    pairs = list(zip(reversed(a), reversed(b), strict=False))
    return next((count for count, (x, y) in enumerate(pairs) if _folded(x) != _folded(y)), len(pairs))
