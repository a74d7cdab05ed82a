"""How alike images look, from the fine structure of their thumbnails, however they are turned or mirrored.

Shapes: N known images, Q queries, 8 poses, D numbers in a structure.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array

THUMBNAIL = 24
# Comparing all pairs takes time by the square. Among more images than this, only those that hash alike are compared.
ALL_PAIRS_UP_TO, HASH_TABLES = 10_000, 96


class SimilarityIndex:
    def __init__(self, thumbnails: Sequence[Array]) -> None:
        self._known = _structure(thumbnails)

    @staticmethod
    def poses(thumbnails: Sequence[Array]) -> Array:
        """(8, Q, D). Turning an image turns its structure."""
        upright = _structure(thumbnails).reshape(-1, THUMBNAIL - 2, THUMBNAIL - 2)
        turned = [np.rot90(side, turns, (1, 2)) for side in (upright, upright[:, :, ::-1]) for turns in range(4)]
        return np.reshape(turned, (8, len(upright), -1))

    def between(self, poses: Array, known: Sequence[int]) -> Array:
        """The correlation of one query's (8, D) with each of those images."""
        return (poses @ self._known[list(known)].T).max(0)

    def by_pose(self, poses: Array, known: int) -> Array:
        return poses @ self._known[known]

    @staticmethod
    def posed(fractions: Array, pose: int) -> Array:
        """Where boxes lie once their image is in that pose. They are xyxy, in fractions of its sides."""
        x1, y1, x2, y2 = fractions.T
        if pose >= 4:
            x1, x2 = 1 - x2, 1 - x1
        for _ in range(pose % 4):
            x1, y1, x2, y2 = y1, 1 - x2, y2, 1 - x1
        return np.column_stack([x1, y1, x2, y2])

    def alike(self, poses: Array, least: float) -> list[list[int]]:
        """For each query, the known images that correlate with it at least that much."""
        if len(self._known) <= ALL_PAIRS_UP_TO or poses.shape[1] == 1:
            return [np.flatnonzero(row >= least).tolist() for row in (poses @ self._known.T).max(0)]
        candidates = self._buckets[np.arange(HASH_TABLES), self._hashes(poses)]
        found: list[set[int]] = [set() for _ in range(poses.shape[1])]
        for pose, own in zip(poses, candidates, strict=True):
            queries, others = np.nonzero(own >= 0)[0], own[own >= 0]
            near = np.einsum("pd,pd->p", pose[queries], self._known[others]) >= least
            for query, other in zip(queries[near].tolist(), others[near].tolist(), strict=True):
                found[query].add(other)
        return [sorted(own) for own in found]

    @cached_property
    def _planes(self) -> Array:
        """(D, tables, bits), with enough bits that most buckets are empty."""
        shape = self._known.shape[1], HASH_TABLES, len(self._known).bit_length() + 1
        return np.random.default_rng(0).standard_normal(shape, dtype=np.float32)

    def _hashes(self, structures: Array) -> Array:
        sides = np.tensordot(structures, self._planes, 1) > 0
        return (sides @ 2 ** np.arange(sides.shape[-1], dtype=np.float32)).astype(np.int64)

    @cached_property
    def _buckets(self) -> Array:
        """One image for each hash, or -1. That is enough to join a group, however large it is."""
        buckets = np.full((HASH_TABLES, 2 ** self._planes.shape[2]), -1, dtype=np.int32)
        for images in np.array_split(np.arange(len(self._known)), len(self._known) // 2000 + 1):
            buckets[np.arange(HASH_TABLES), self._hashes(self._known[images])] = images[:, None]
        return buckets


def _structure(thumbnails: Sequence[Array]) -> Array:
    """Each thumbnail's Laplacian as a vector, of unit length unless the image is nearly flat."""
    grey = np.array(thumbnails, dtype=np.float32).reshape(-1, THUMBNAIL, THUMBNAIL)
    around = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
    detail = 4 * grey[:, 1:-1, 1:-1] - around
    # Letterbox bars and seams are shared by unrelated images, and would outweigh their content.
    detail -= np.median(detail, axis=1, keepdims=True) + np.median(detail, axis=2, keepdims=True)
    flat = detail.reshape(len(grey), (THUMBNAIL - 2) ** 2)
    return flat / np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), THUMBNAIL)
