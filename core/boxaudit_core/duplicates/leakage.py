"""Near-duplicates that lie in different splits, and copies whose labels disagree."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from boxaudit_core.duplicates import fingerprints, index
from boxaudit_core.duplicates.similarity import SimilarityIndex
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_core.statistics.agreement import Boxes, pair

# Frames of a still scene correlate nearly as well as copies do, and their labels may rightly differ.
SURE_COPY = 0.98
_PAIRS_COMPARED = 50


@dataclass(frozen=True)
class Leak:
    """One group that spans splits. `pair` is the two of its images, from different splits, that look most alike."""

    splits: dict[str, list[str]]
    pair: tuple[str, str]
    why: str


@dataclass(frozen=True)
class Conflict:
    pair: tuple[str, str]
    other_class: int
    only_first: int
    only_second: int


class Duplicates:
    def __init__(self, dataset: Dataset, pattern: str | None, progress: Progress = QUIET) -> None:
        self.samples, prints, self.unreadable = fingerprints.fingerprint_all(dataset.samples, progress)
        self._index = index.DuplicateIndex(prints, pattern)
        self._group_of, self._members = self._index.groups().tolist(), defaultdict[int, list[Sample]](list)
        for sample, group in zip(self.samples, self._group_of, strict=True):
            self._members[group].append(sample)

    def groups(self) -> list[list[str]]:
        return [[sample.name for sample in members] for members in self._members.values() if len(members) > 1]

    def leaks(self) -> list[Leak]:
        """Largest first. The splits of a group may be joined only through images of no split."""
        crossing, found = defaultdict(list), []
        for a, b in self._index.pairs:
            if self.samples[a].split != self.samples[b].split:
                crossing[self._group_of[a]].append((a, b))
        for group, pairs in crossing.items():
            if len(splits := _by_split(self._members[group])) > 1:
                a, b = max(pairs[:: len(pairs) // _PAIRS_COMPARED + 1], key=lambda two: self._index.likeness(*two))
                found.append(Leak(splits, (self.samples[a].name, self.samples[b].name), self._index.why(a, b)))
        return sorted(found, key=lambda leak: -sum(map(len, leak.splits.values())))

    def conflicts(self) -> list[Conflict]:
        """Each image is compared with its first copy, however that is resized, turned or mirrored."""
        found, compared = [], set()
        for a, b in sorted({(max(two), min(two)) for two in self._index.pairs}):
            if a in compared:
                continue
            (alike, pose), why = self._index.likeness(a, b), self._index.why(a, b)
            if why == "the same file" or (alike >= SURE_COPY and why != "frames of one video"):
                compared.add(a)
                first, second = Boxes.of(self.samples[a]), Boxes.of(self.samples[b])
                pose = 0 if why == "the same file" else pose
                paired = pair(replace(first, fractions=SimilarityIndex.posed(first.fractions, pose)), second)
                other_class = sum(first.classes[row] != second.classes[column] for row, column, _ in paired.pairs)
                if any(counts := (other_class, len(paired.only_first), len(paired.only_second))):
                    found.append(Conflict((self.samples[a].name, self.samples[b].name), *counts))
        return sorted(found, key=lambda one: -(one.other_class + one.only_first + one.only_second))


def _by_split(samples: Sequence[Sample]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for sample in samples:
        if sample.split:
            splits.setdefault(sample.split, []).append(sample.name)
    return splits
