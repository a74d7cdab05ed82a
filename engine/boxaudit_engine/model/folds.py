"""Cross-validation folds. The head of fold k trains on the other folds, and judges the images of fold k."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from boxaudit_core.duplicates.fingerprints import Fingerprint, fingerprint
from boxaudit_core.duplicates.index import DuplicateIndex
from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array
from boxaudit_core.statistics.runs import natural_order
from boxaudit_core.statistics.splitting import stratified_group_split

FOLDS = 3
# A group larger than this share of the images would leave its head too little to learn from.
MAX_GROUP_SHARE = 0.5


class Folds:
    def __init__(self, fingerprints: Sequence[Fingerprint], of_image: Array, pattern: str | None) -> None:
        """`of_image` is the fold of each fingerprint's image, and `pattern` the user's --group-by."""
        self.fingerprints = fingerprints
        self.of_image = of_image
        self.pattern = pattern
        self._by_digest = {image.digest: int(fold) for image, fold in zip(fingerprints, of_image, strict=True)}

    @cached_property
    def _index(self) -> DuplicateIndex:
        return DuplicateIndex(self.fingerprints, self.pattern)

    def fold_of(self, name: str, image: bytes, digest: str) -> int:
        """The fold of this image or of its near-duplicate. A new image gets one by its hash."""
        if digest in self._by_digest:
            return self._by_digest[digest]
        closest = self._index.closest(fingerprint(name, image)) if self.fingerprints else None
        return by_hash(digest) if closest is None else int(self.of_image[closest])


NO_FOLDS = Folds([], np.zeros(0, dtype=np.int64), None)


def by_hash(digest: str) -> int:
    return int(digest, 16) % FOLDS


def assign(
    fingerprints: Sequence[Fingerprint], class_counts: Array, pattern: str | None, seed: int
) -> tuple[Folds, list[str]]:
    """Stratified group folds, with near-duplicates as the groups, and warnings about them.

    `class_counts` is (images, classes).
    """
    image_count = len(fingerprints)
    groups = DuplicateIndex(fingerprints, pattern).groups()
    warnings = []
    largest = np.bincount(groups).max()
    if largest > MAX_GROUP_SHARE * image_count:
        groups = _cut_largest_group(groups, fingerprints, pattern)
        warnings.append(
            f"{largest} of {image_count} images show one scene, so it was cut into {FOLDS} stretches by file name. "
            "Heads have seen images much like those they judge, and may pass errors that repeat across them."
        )
    if np.bincount(groups).max() > (1 - 1 / FOLDS) * image_count or len(np.unique(groups)) < FOLDS:
        raise DatasetError(
            "Nearly all images are copies of each other, or fall in one --group-by group, so no head could judge "
            "images that it has not seen. Use --model with a model fitted on other images of these classes."
        )
    of_image = stratified_group_split(groups, class_counts, [1] * FOLDS, seed)
    return Folds(fingerprints, of_image, pattern), warnings


def _cut_largest_group(groups: Array, fingerprints: Sequence[Fingerprint], pattern: str | None) -> Array:
    """Cut one long video, or a fixed camera's images, into a run of neighbouring frames for each fold."""
    members = np.flatnonzero(groups == np.bincount(groups).argmax()).tolist()
    members.sort(key=lambda index: natural_order(fingerprints[index].name))
    cut = groups.copy()
    for run in np.array_split(np.array(members), FOLDS):
        cut[run] = run[:1]
    # Copies of one frame must still stay together, so each follows the first of them.
    first_copy = DuplicateIndex(fingerprints, pattern, copies_only=True).groups()
    return cut[first_copy]
