"""Finds near-duplicate images, from their names and their content.

Two images are linked for one of the reasons in `LinkReason`. A group is a connected component of those links.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from itertools import compress
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from boxaudit_core.duplicates.fingerprints import Fingerprint
from boxaudit_core.duplicates.similarity import SimilarityIndex, describe_in_all_poses
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array

# The correlations from which two images are linked. They can be low, because the Laplacian removes shading, so
# even unrelated images of one kind of surface correlate little. They should be low, because a false link costs
# a fold little, while a missed link lets a head train on its test image.
COPY_CORRELATION = 0.95
SIMILAR_CORRELATION = 0.65
NEXT_FRAME_CORRELATION = 0.4

# An image's neighbours in a numbered sequence.
_FRAME_OFFSETS = (-2, -1, 1, 2)
_QUERY_BATCH_SIZE = 256
# `DuplicateIndex.pairs` keeps this many links of each image, even if they join no new groups.
_REDUNDANT_LINKS_KEPT = 8

# These match a file's stem, such as "cat_jpg.rf.3f9a", "clip_mp4-0012" or "frame_0012", and "IMG_0012".
_ROBOFLOW_COPY = re.compile(r"(?P<original>.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))*\.rf\.[0-9a-z]+", re.IGNORECASE)
_VIDEO_FRAME = re.compile(
    r"(?P<video>.*?(?:[._-](?:mov|mp4|avi|mkv|webm)|frame))[._ -]*(?:frame[._ -]*)?\d+", re.IGNORECASE
)
_NUMBERED = re.compile(r"(?P<prefix>.*?)(?<!\d)(?P<number>\d{1,18})")


class LinkReason(Enum):
    """Why two images count as near-duplicates. If several apply, the first is reported."""

    SAME_FILE = auto()  # The files have the same bytes.
    SAME_GROUP_BY_NAME = auto()  # The user's group pattern gives the same match in both names.
    SAME_EXPORT_SOURCE = auto()  # By their names, Roboflow made both from one image.
    SAME_VIDEO = auto()  # By their names, they are frames of one video.
    COPY = auto()  # They reach COPY_CORRELATION.
    SIMILAR = auto()  # They reach SIMILAR_CORRELATION.
    NEXT_FRAME = auto()  # They are numbered in sequence, and reach NEXT_FRAME_CORRELATION.


# Images that have a key in common are linked, whatever they look like.
_LinkKey = tuple[LinkReason, str]


class DuplicateIndex:
    """A set of images, searchable for the near-duplicates of any image.

    Args:
        prints: The images to index. Results are indices into this sequence.
        pattern: A regular expression. Images whose names give the same match, or the same groups, are linked.
        copies_only: Whether to leave frames of one video, and other views of one scene, unlinked.
    """

    def __init__(
        self, fingerprints: Sequence[Fingerprint], pattern: str | None = None, copies_only: bool = False
    ) -> None:
        try:
            self._pattern = re.compile(pattern) if pattern else None
        except re.error as error:
            raise BoxauditError(f"The group pattern {pattern!r} is no regular expression: {error}.") from error
        self.fingerprints = fingerprints
        self._copies_only = copies_only
        self._similarity = SimilarityIndex([image.thumbnail for image in fingerprints])
        self._by_key: dict[_LinkKey, list[int]] = defaultdict(list)
        self._by_sequence_number: dict[tuple[str, int], list[int]] = defaultdict(list)
        for index, image in enumerate(fingerprints):
            for key in self._link_keys(image):
                self._by_key[key].append(index)
            sequence_number = _sequence_number(image.name)
            if sequence_number:
                self._by_sequence_number[sequence_number].append(index)

    def closest(self, image: Fingerprint) -> int | None:
        """Of the indexed images that are linked to this one, the most similar. None if none is linked."""
        same_file = self._by_key.get((LinkReason.SAME_FILE, image.digest))
        if same_file:
            return same_file[0]
        query, linked = next(self._find_links([image]))
        if not linked:
            return None
        return linked[self._similarity.correlations(query, linked).argmax()]

    def groups(self) -> Array:
        """For each indexed image, the lowest index in its group."""
        return connected_components(len(self.fingerprints), self.pairs)

    @cached_property
    def pairs(self) -> list[tuple[int, int]]:
        """Links between the indexed images.

        These connect every group, but are not all links: those among many copies of one image could fill memory.
        """
        components = _disjoint_set(len(self.fingerprints))
        pairs = []
        for index, (_, linked) in enumerate(self._find_links(self.fingerprints)):
            others = sorted(set(linked) - {index})
            for rank, other in enumerate(others):
                joins_two_groups = components.merge(index, other)
                if joins_two_groups or rank < _REDUNDANT_LINKS_KEPT:
                    pairs.append((index, other))
        return pairs

    def best_alignment(self, a: int, b: int) -> tuple[float, int]:
        """The highest correlation of two indexed images, and the pose of `a` that gives it."""
        query = describe_in_all_poses([self.fingerprints[a].thumbnail])[:, 0]
        correlations = self._similarity.correlation_by_pose(query, b)
        return float(correlations.max()), int(correlations.argmax())

    def link_reason(self, a: int, b: int) -> LinkReason:
        """Why two indexed images are linked. They must be one of the `pairs`."""
        keys_of_b = set(self._link_keys(self.fingerprints[b]))
        for reason, value in self._link_keys(self.fingerprints[a]):
            if (reason, value) in keys_of_b:
                return reason
        correlation, _ = self.best_alignment(a, b)
        if correlation >= COPY_CORRELATION:
            return LinkReason.COPY
        if correlation >= SIMILAR_CORRELATION:
            return LinkReason.SIMILAR
        return LinkReason.NEXT_FRAME

    def _find_links(self, images: Sequence[Fingerprint]) -> Iterator[tuple[Array, list[int]]]:
        """For each image, yield its descriptor in all poses, (8, D), and the indexed images that it is linked to."""
        min_correlation = COPY_CORRELATION if self._copies_only else SIMILAR_CORRELATION
        for start in range(0, len(images), _QUERY_BATCH_SIZE):
            batch = images[start : start + _QUERY_BATCH_SIZE]
            queries = describe_in_all_poses([image.thumbnail for image in batch])
            similar = self._similarity.search(queries, min_correlation)
            for row, image in enumerate(batch):
                query = queries[:, row]
                yield query, similar[row] + self._linked_by_key(image) + self._linked_by_sequence(image, query)

    def _linked_by_key(self, image: Fingerprint) -> list[int]:
        """The first indexed image with each of this image's keys. The others with that key are linked to it too."""
        return [self._by_key[key][0] for key in self._link_keys(image) if key in self._by_key]

    def _linked_by_sequence(self, image: Fingerprint, query: Array) -> list[int]:
        """The indexed images that are numbered next to this one and look somewhat like it."""
        if self._copies_only:
            return []
        sequence_number = _sequence_number(image.name)
        if sequence_number is None:
            return []
        prefix, number = sequence_number
        neighbours: list[int] = []
        for offset in _FRAME_OFFSETS:
            neighbours += self._by_sequence_number.get((prefix, number + offset), [])
        is_similar = self._similarity.correlations(query, neighbours) >= NEXT_FRAME_CORRELATION
        return list(compress(neighbours, is_similar))

    def _link_keys(self, image: Fingerprint) -> Iterator[_LinkKey]:
        yield LinkReason.SAME_FILE, image.digest

        match = self._pattern.search(image.name) if self._pattern else None
        if match:
            yield LinkReason.SAME_GROUP_BY_NAME, str(match.groups() or match[0])

        if ".rf." in image.name:
            yield LinkReason.SAME_EXPORT_SOURCE, _original_stem(image.name)

        video = None if self._copies_only else _video_name(image.name)
        if video:
            yield LinkReason.SAME_VIDEO, video


def connected_components(count: int, pairs: Iterable[tuple[int, int]]) -> Array:
    """Label the connected components of a graph of `count` nodes: each node gets the lowest node of its component."""
    components = _disjoint_set(count)
    for a, b in pairs:
        components.merge(a, b)
    # Nodes are visited in ascending order, so the first to reach a root is the lowest of its component.
    lowest_by_root: dict[int, int] = {}
    labels = [lowest_by_root.setdefault(components[node], node) for node in range(count)]
    return np.array(labels, dtype=np.int64)


def _disjoint_set(count: int) -> Any:
    # Imported here because it is slow to import, and many commands never group images.
    from scipy.cluster.hierarchy import DisjointSet

    return DisjointSet(range(count))


def _original_stem(name: str) -> str:
    """The file's stem, without the suffix that Roboflow adds to each exported copy."""
    stem = PurePosixPath(name.replace("\\", "/")).stem
    match = _ROBOFLOW_COPY.fullmatch(stem)
    return match["original"] if match else stem


def _video_name(name: str) -> str | None:
    """The video that an image is a frame of, judging by its name, or None."""
    match = _VIDEO_FRAME.fullmatch(_original_stem(name))
    if not match:
        return None
    # A bare "frame_0012" does not name its video, so the folder identifies it.
    folder = PurePosixPath(name).parent if match["video"].lower() == "frame" else ""
    return f"{folder}/{match['video']}"


def _sequence_number(name: str) -> tuple[str, int] | None:
    """Split a name such as "IMG_0012.jpg" into ("IMG_", 12). None if its stem does not end in a number."""
    match = _NUMBERED.fullmatch(_original_stem(name))
    return (match["prefix"], int(match["number"])) if match else None
