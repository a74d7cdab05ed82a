"""Near-duplicate images, found from names and content together.

Two images are linked if they are the same file, share a source by name, look the same in their
fine structure (also when mirrored or turned), or are numbered in sequence and look much alike.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import compress
from pathlib import PurePosixPath

import numpy as np

from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.duplicates.similarity import SimilarityIndex
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array

# Correlations of fine structure. Unrelated images of one kind of surface stay low, since shading is
# taken out first. A false link costs a fold little; a missed one lets a head see its test image.
COPY = 0.95
SAME_PICTURE = 0.65
NEXT_FRAME = 0.4
_BLOCK, _LINKS_KEPT = 256, 8
_KEY_MEANINGS = {
    "file": "the same file",
    "pattern": "of one group by name",
    "export": "exported from one source",
    "video": "frames of one video",
}

_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))*\.rf\.[0-9a-z]+", re.IGNORECASE)
_VIDEO = re.compile(r"(.*?(?:[._-](?:mov|mp4|avi|mkv|webm)|frame))[._ -]*(?:frame[._ -]*)?\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,18})")


def original_name(name: str) -> str:
    """The file's stem, less what Roboflow adds to each exported copy."""
    stem = PurePosixPath(name.replace("\\", "/")).stem
    return copy[1] if (copy := _ROBOFLOW.fullmatch(stem)) else stem


class DuplicateIndex:
    """Known images, searchable for the near-duplicates of any image.

    With `copies_only`, frames of one video and other views of one scene are not linked.
    """

    def __init__(self, prints: Sequence[Fingerprint], pattern: str | None = None, copies_only: bool = False) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise BoxauditError(f"The group pattern {pattern!r} is no regular expression: {error}.") from error
        self.prints, self._copies_only = prints, copies_only
        self._likeness = SimilarityIndex([known.thumbnail for known in prints])
        self._by_key: dict[str, list[int]] = defaultdict(list)
        self._by_number: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index, known in enumerate(prints):
            for key in self._keys(known):
                self._by_key[key].append(index)
            if number := _number(known.name):
                self._by_number[number].append(index)

    def closest(self, image: Fingerprint) -> int | None:
        """The known image that this one is most surely a near-duplicate of."""
        if same_file := self._by_key.get(f"file:{image.digest}"):
            return same_file[0]
        poses, linked = next(self._links([image]))
        return linked[self._likeness.between(poses, linked).argmax()] if linked else None

    def groups(self) -> Array:
        """For each known image, the lowest index in its group."""
        return joined(len(self.prints), self.pairs)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """Links between known images: enough to join every group, and few more, so that copies cannot fill memory."""
        sets, found = _Sets(len(self.prints)), []
        for index, (_, linked) in enumerate(self._links(self.prints)):
            others = enumerate(sorted({*linked} - {index}))
            found += [(index, other) for count, other in others if sets.join(index, other) or count < _LINKS_KEPT]
        return found

    def likeness(self, a: int, b: int) -> tuple[float, int]:
        """How well two known images correlate, and in which of the first one's poses."""
        by_pose = self._likeness.by_pose(SimilarityIndex.poses([self.prints[a].thumbnail])[:, 0], b)
        return float(by_pose.max()), int(by_pose.argmax())

    def why(self, a: int, b: int) -> str:
        """What links two known images."""
        theirs = set(self._keys(self.prints[b]))
        shared, (alike, _) = (
            [key.partition(":")[0] for key in self._keys(self.prints[a]) if key in theirs],
            self.likeness(a, b),
        )
        if shared:
            return _KEY_MEANINGS[shared[0]]
        return (
            "copies" if alike >= COPY else "much alike" if alike >= SAME_PICTURE else "numbered in sequence, and alike"
        )

    def _links(self, queries: Sequence[Fingerprint]) -> Iterator[tuple[Array, list[int]]]:
        """For each, its poses and the known images that it is linked to."""
        for start in range(0, len(queries), _BLOCK):
            block = queries[start : start + _BLOCK]
            poses = SimilarityIndex.poses([image.thumbnail for image in block])
            alike = self._likeness.alike(poses, COPY if self._copies_only else SAME_PICTURE)
            for image, own, linked in zip(block, poses.swapaxes(0, 1), alike, strict=True):
                linked += [self._by_key[key][0] for key in self._keys(image) if key in self._by_key]
                if not self._copies_only and (number := _number(image.name)):
                    numbers = ((number[0], number[1] + step) for step in (-2, -1, 1, 2))
                    beside = [other for near in numbers for other in self._by_number.get(near, [])]
                    linked += compress(beside, self._likeness.between(own, beside) >= NEXT_FRAME)
                yield own, linked

    def _keys(self, image: Fingerprint) -> Iterator[str]:
        yield f"file:{image.digest}"
        if self._pattern and (given := self._pattern.search(image.name)):
            yield f"pattern:{given.groups() or given[0]}"
        if ".rf." in image.name:
            yield f"export:{original_name(image.name)}"
        if not self._copies_only and (video := _VIDEO.fullmatch(original_name(image.name))):
            # A bare "frame_0012" names no video, so its folder does.
            folder = PurePosixPath(image.name).parent if video[1].lower() == "frame" else ""
            yield f"video:{folder}/{video[1]}"


def _number(name: str) -> tuple[str, int] | None:
    numbered = _NUMBERED.fullmatch(original_name(name))
    return (numbered[1], int(numbered[2])) if numbered else None


class _Sets:
    def __init__(self, count: int) -> None:
        self._parent = list(range(count))

    def root(self, index: int) -> int:
        while self._parent[index] != index:
            self._parent[index] = self._parent[self._parent[index]]
            index = self._parent[index]
        return index

    def join(self, a: int, b: int) -> bool:
        """Whether they were apart."""
        low, high = sorted((self.root(a), self.root(b)))
        self._parent[high] = low
        return low != high


def joined(count: int, pairs: Iterable[tuple[int, int]]) -> Array:
    """For each of that many things, the lowest that a chain of pairs leads to."""
    sets = _Sets(count)
    for pair in pairs:
        sets.join(*pair)
    return np.array([sets.root(index) for index in range(count)], dtype=np.int64)
