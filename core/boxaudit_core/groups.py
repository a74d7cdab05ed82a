"""Near-duplicate images, found from names and content together.

Two images are linked if they are the same file, share a source by name, look the same in their
fine structure (also when mirrored or turned), or are numbered in sequence and look much alike.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from PIL import Image

from boxaudit_core import images
from boxaudit_core.errors import BoxauditError, ImageError
from boxaudit_core.geometry import Array
from boxaudit_core.progress import QUIET, Progress
from boxaudit_core.records import Finding, Sample
from boxaudit_core.rules import finding

THUMBNAIL = 24
# Correlations of fine structure. Unrelated images of one kind of surface stay low, since shading is
# taken out first. A false link costs a fold little; a missed one lets a head see its test image.
COPY = 0.95
SAME_PICTURE = 0.65
NEXT_FRAME = 0.4
_BLOCK = 512

_ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))*\.rf\.[0-9a-z]+", re.IGNORECASE)
_VIDEO = re.compile(r"(.*?(?:[._-](?:mov|mp4|avi|mkv|webm)|frame))[._ -]*(?:frame[._ -]*)?\d+", re.IGNORECASE)
_NUMBERED = re.compile(r"(.*?)(?<!\d)(\d{1,18})")


@dataclass(frozen=True, slots=True, eq=False)
class Fingerprint:
    name: str
    digest: str
    thumbnail: Array


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def fingerprint(name: str, data: bytes) -> Fingerprint:
    grey = images.decode(data, at_least=4 * THUMBNAIL).convert("L")
    return Fingerprint(name, digest(data), np.asarray(grey.resize((THUMBNAIL,) * 2, Image.Resampling.BICUBIC)))


def fingerprint_all(
    samples: Sequence[Sample], progress: Progress = QUIET
) -> tuple[list[Sample], list[Fingerprint], list[Finding]]:
    """The samples whose images decode, their fingerprints, and a finding for each that does not."""
    readable, prints, findings = [], [], []
    for sample in progress.over(samples, "Reading images"):
        try:
            if sample.path:
                prints.append(fingerprint(sample.name, images.read_bytes(sample.path)))
                readable.append(sample)
        except ImageError as error:
            findings.append(finding("image_unreadable", str(error), sample.name))
    return readable, prints, findings


def original_name(name: str) -> str:
    """The file's stem, less what Roboflow adds to each exported copy."""
    stem = PurePosixPath(name.replace("\\", "/")).stem
    return copy[1] if (copy := _ROBOFLOW.fullmatch(stem)) else stem


class Index:
    """Known images, searchable for the near-duplicates of any image.

    With `copies_only`, frames of one video and other views of one scene are not linked.
    """

    def __init__(self, prints: Sequence[Fingerprint], pattern: str | None = None, copies_only: bool = False) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise BoxauditError(f"The group pattern {pattern!r} is no regular expression: {error}.") from error
        self.prints, self._copies_only = prints, copies_only
        self._structure = _structure([known.thumbnail for known in prints])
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
        likeness, linked = next(self._links([image]))
        return max(linked, key=likeness.__getitem__, default=None)

    def groups(self) -> Array:
        """For each known image, the lowest index in its group."""
        parent = list(range(len(self.prints)))

        def root(index: int) -> int:
            while parent[index] != index:
                parent[index] = parent[parent[index]]
                index = parent[index]
            return index

        for index, (_, linked) in enumerate(self._links(self.prints)):
            for other in linked:
                low, high = sorted((root(index), root(other)))
                parent[high] = low
        return np.array([root(index) for index in range(len(parent))], dtype=np.int64)

    def _links(self, queries: Sequence[Fingerprint]) -> Iterator[tuple[Array, list[int]]]:
        for start in range(0, len(queries), _BLOCK):
            block = queries[start : start + _BLOCK]
            likeness = np.zeros((len(block), len(self.prints)), dtype=np.float32)
            for turns in range(4):
                turned = [np.rot90(image.thumbnail, turns) for image in block]
                for pose in (turned, [np.fliplr(thumbnail) for thumbnail in turned]):
                    np.maximum(likeness, _structure(pose) @ self._structure.T, out=likeness)
            for image, row in zip(block, likeness, strict=True):
                linked = np.flatnonzero(row >= (COPY if self._copies_only else SAME_PICTURE)).tolist()
                linked += [self._by_key[key][0] for key in self._keys(image) if key in self._by_key]
                if not self._copies_only and (number := _number(image.name)):
                    for step in (-2, -1, 1, 2):
                        beside = self._by_number.get((number[0], number[1] + step), [])
                        linked += [other for other in beside if row[other] >= NEXT_FRAME]
                yield row, linked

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


def _structure(thumbnails: Sequence[Array]) -> Array:
    """Each thumbnail's Laplacian as a vector, of unit length unless the image is nearly flat."""
    grey = np.array(thumbnails, dtype=np.float32).reshape(-1, THUMBNAIL, THUMBNAIL)
    around = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
    detail = 4 * grey[:, 1:-1, 1:-1] - around
    # Letterbox bars and seams are shared by unrelated images, and would outweigh their content.
    detail -= np.median(detail, axis=1, keepdims=True) + np.median(detail, axis=2, keepdims=True)
    flat = detail.reshape(len(grey), (THUMBNAIL - 2) ** 2)
    return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), THUMBNAIL)
