"""Finds near-duplicates that lie in different splits, and copies of an image whose labels disagree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from boxaudit_core.duplicates.fingerprints import fingerprint_all
from boxaudit_core.duplicates.index import DuplicateIndex, LinkReason
from boxaudit_core.duplicates.similarity import boxes_in_pose
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_core.statistics import agreement

# Labels are compared from this correlation. It is above the index's threshold for copies, because frames of a still
# scene correlate nearly as well as copies do, and their labels may rightly differ.
CERTAIN_COPY_CORRELATION = 0.98
# The example pair of a leak is the best of at most this many, evenly spaced among its links.
_MAX_EXAMPLE_CANDIDATES = 50

_REASON_TEXTS = {
    LinkReason.SAME_FILE: "the same file",
    LinkReason.SAME_GROUP_BY_NAME: "of one group by name",
    LinkReason.SAME_EXPORT_SOURCE: "exported from one source",
    LinkReason.SAME_VIDEO: "frames of one video",
    LinkReason.COPY: "copies",
    LinkReason.SIMILAR: "much alike",
    LinkReason.NEXT_FRAME: "numbered in sequence, and alike",
}


@dataclass(frozen=True)
class Leak:
    """A group of near-duplicates that spans splits. Reports store these fields under these names.

    Attributes:
        splits: The names of the group's images in each split.
        pair: An example: the two images from different splits that look most alike.
        why: Why those two are linked, in English, for display.
    """

    splits: dict[str, list[str]]
    pair: tuple[str, str]
    why: str

    @property
    def image_count(self) -> int:
        return sum(len(names) for names in self.splits.values())


@dataclass(frozen=True)
class Conflict:
    """Two copies of an image whose labels disagree. Reports store these fields under these names.

    Attributes:
        pair: The names of the two images.
        other_class: How many boxes are on both, but with different classes.
        only_first: How many boxes are on the first only.
        only_second: How many boxes are on the second only.
    """

    pair: tuple[str, str]
    other_class: int
    only_first: int
    only_second: int

    @property
    def disagreements(self) -> int:
        return self.other_class + self.only_first + self.only_second


class Duplicates:
    """The near-duplicates within one dataset. `pattern` is the group pattern of `DuplicateIndex`.

    Attributes:
        samples: The samples whose images could be decoded.
        unreadable: A finding for each image that could not.
    """

    def __init__(self, dataset: Dataset, pattern: str | None, progress: Progress = QUIET) -> None:
        self.samples, fingerprints, self.unreadable = fingerprint_all(dataset.samples, progress)
        self._index = DuplicateIndex(fingerprints, pattern)
        self._group_of: list[int] = self._index.groups().tolist()
        self._members: dict[int, list[Sample]] = defaultdict(list)
        for sample, group in zip(self.samples, self._group_of, strict=True):
            self._members[group].append(sample)

    def groups(self) -> list[list[str]]:
        """The image names of each group that has more than one image."""
        return [[sample.name for sample in members] for members in self._members.values() if len(members) > 1]

    def leaks(self) -> list[Leak]:
        """The groups that span splits, largest first."""
        cross_split_links = defaultdict(list)
        for a, b in self._index.pairs:
            if self.samples[a].split != self.samples[b].split:
                cross_split_links[self._group_of[a]].append((a, b))

        leaks = []
        for group, links in cross_split_links.items():
            # A link may end at an image of no split. Such images can join two splits, but do not count as one.
            splits = _names_by_split(self._members[group])
            if len(splits) > 1:
                a, b = self._most_similar(links)
                why = _REASON_TEXTS[self._index.link_reason(a, b)]
                leaks.append(Leak(splits=splits, pair=(self.samples[a].name, self.samples[b].name), why=why))
        return sorted(leaks, key=lambda leak: leak.image_count, reverse=True)

    def conflicts(self) -> list[Conflict]:
        """The copies whose labels disagree, worst first.

        Each image is compared with its first copy only, which may be resized, turned or mirrored.
        """
        links = sorted({(max(link), min(link)) for link in self._index.pairs})
        compared = set()
        conflicts = []
        for later, earlier in links:
            if later in compared:
                continue
            pose = self._pose_if_copy(later, earlier)
            if pose is None:
                continue
            compared.add(later)
            conflict = _compare_labels(self.samples[later], self.samples[earlier], pose)
            if conflict.disagreements:
                conflicts.append(conflict)
        return sorted(conflicts, key=lambda conflict: conflict.disagreements, reverse=True)

    def _most_similar(self, links: list[tuple[int, int]]) -> tuple[int, int]:
        stride = len(links) // _MAX_EXAMPLE_CANDIDATES + 1
        return max(links[::stride], key=lambda link: self._index.best_alignment(*link))

    def _pose_if_copy(self, a: int, b: int) -> int | None:
        """If two linked images are certainly copies, the pose that aligns `a` with `b`. Otherwise None."""
        reason = self._index.link_reason(a, b)
        if reason is LinkReason.SAME_FILE:
            return 0  # upright, even if a symmetric image matches itself in other poses too
        if reason is LinkReason.SAME_VIDEO:
            return None
        correlation, pose = self._index.best_alignment(a, b)
        return pose if correlation >= CERTAIN_COPY_CORRELATION else None


def _compare_labels(first: Sample, second: Sample, pose_of_first: int) -> Conflict:
    first_boxes = agreement.Boxes.of(first)
    second_boxes = agreement.Boxes.of(second)
    aligned_boxes = replace(first_boxes, fractions=boxes_in_pose(first_boxes.fractions, pose_of_first))
    pairing = agreement.pair(aligned_boxes, second_boxes)
    other_class = sum(first_boxes.classes[row] != second_boxes.classes[column] for row, column, _ in pairing.pairs)
    return Conflict(
        pair=(first.name, second.name),
        other_class=other_class,
        only_first=len(pairing.only_first),
        only_second=len(pairing.only_second),
    )


def _names_by_split(samples: Sequence[Sample]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for sample in samples:
        if sample.split:
            names.setdefault(sample.split, []).append(sample.name)
    return names
