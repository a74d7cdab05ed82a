"""Which head may judge which image. The head of fold k trains on every fold but k."""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from boxaudit_core.duplicates.fingerprints import Fingerprint, fingerprint
from boxaudit_core.duplicates.index import DuplicateIndex
from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array
from boxaudit_core.statistics.splitting import stratified_group_split

FOLDS = 3
# A group larger than this share of the images would leave its head too little to learn from.
MAX_GROUP_SHARE = 0.5


class Folds:
    def __init__(self, prints: Sequence[Fingerprint], of_image: Array, pattern: str | None) -> None:
        self.prints, self.of_image, self.pattern = prints, of_image, pattern
        self._by_digest = {known.digest: int(fold) for known, fold in zip(prints, of_image, strict=True)}

    @cached_property
    def _index(self) -> DuplicateIndex:
        return DuplicateIndex(self.prints, self.pattern)

    def judge_of(self, name: str, image: bytes, digest: str) -> int:
        """The fold of this image or of its near-duplicate; for a new image, one chosen by its hash."""
        if digest in self._by_digest:
            return self._by_digest[digest]
        closest = self._index.closest(fingerprint(name, image)) if self.prints else None
        return by_hash(digest) if closest is None else int(self.of_image[closest])


NO_FOLDS = Folds([], np.zeros(0, dtype=np.int64), None)


def by_hash(digest: str) -> int:
    return int(digest, 16) % FOLDS


def assign(
    prints: Sequence[Fingerprint], class_counts: Array, pattern: str | None, seed: int
) -> tuple[Folds, list[str]]:
    """Folds that keep near-duplicates together and spread each class evenly, and warnings about them.

    `class_counts` is (images, classes).
    """
    groups, warnings = DuplicateIndex(prints, pattern).groups(), []
    if (largest := np.bincount(groups).max()) > MAX_GROUP_SHARE * len(prints):
        groups = _cut_largest(groups, prints, pattern)
        warnings.append(
            f"{largest} of {len(prints)} images show one scene, so it was cut into {FOLDS} stretches by file name. "
            "Heads have seen images much like those they judge, and may pass errors that repeat across them."
        )
    if np.bincount(groups).max() > (1 - 1 / FOLDS) * len(prints) or len(np.unique(groups)) < FOLDS:
        raise DatasetError(
            "Nearly all images are copies of each other, or fall in one --group-by group, so no head could judge "
            "images that it has not seen. Use --model with a model fitted on other images of these classes."
        )
    return Folds(prints, stratified_group_split(groups, class_counts, [1] * FOLDS, seed), pattern), warnings


def _cut_largest(groups: Array, prints: Sequence[Fingerprint], pattern: str | None) -> Array:
    """One long video, or a fixed camera: runs of neighbouring frames are the best that can be kept apart."""
    copies, cut = DuplicateIndex(prints, pattern, copies_only=True).groups(), groups.copy()
    members = np.flatnonzero(groups == np.bincount(groups).argmax()).tolist()
    members.sort(key=lambda index: re.sub(r"\d+", lambda digits: digits[0].zfill(20), prints[index].name))
    for stretch in np.array_split(np.array(members), FOLDS):
        cut[stretch] = stretch[:1]
    return cut[copies]
