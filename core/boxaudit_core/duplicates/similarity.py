"""Image similarity that ignores quarter turns and mirroring.

An image's descriptor is the Laplacian of its grey thumbnail, scaled to unit length, so the dot product of two
descriptors is the correlation of their fine detail. A pose is one of the 8 ways to turn and mirror a square:
poses 0 to 3 are that many anticlockwise quarter turns, and 4 to 7 are the same after a left-right mirror.

Shapes: N indexed images, Q queries, D numbers in a descriptor, T hash tables, B bits in a hash.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array

# The side of a thumbnail, in pixels.
THUMBNAIL_SIDE = 24
# Comparing all pairs takes quadratic time. Among more images than this, candidates come from
# locality-sensitive hashing (LSH) by random hyperplanes.
ALL_PAIRS_UP_TO = 10_000
LSH_TABLES = 96

_POSES = 8
# The Laplacian is not defined on the border pixels.
_LAPLACIAN_SIDE = THUMBNAIL_SIDE - 2
# Images are hashed this many at a time, to bound memory.
_HASH_BATCH_SIZE = 2000
_EMPTY_BUCKET = -1


def describe_in_all_poses(thumbnails: Sequence[Array]) -> Array:
    """The descriptor of each thumbnail in each pose, (8, Q, D)."""
    # Turning an image turns its Laplacian, so that is computed only once.
    upright = _describe(thumbnails).reshape(-1, _LAPLACIAN_SIDE, _LAPLACIAN_SIDE)
    mirrored = upright[:, :, ::-1]
    poses = [np.rot90(upright, turns, axes=(1, 2)) for turns in range(4)]
    poses += [np.rot90(mirrored, turns, axes=(1, 2)) for turns in range(4)]
    return np.reshape(poses, (_POSES, len(upright), -1))


def boxes_in_pose(normalised_xyxy: Array, pose: int) -> Array:
    """Move boxes along with their image into a pose. Their coordinates run from 0 to 1."""
    x1, y1, x2, y2 = normalised_xyxy.T
    is_mirrored, quarter_turns = divmod(pose, 4)
    if is_mirrored:
        x1, x2 = 1 - x2, 1 - x1
    for _ in range(quarter_turns):
        x1, y1, x2, y2 = y1, 1 - x2, y2, 1 - x1
    return np.column_stack([x1, y1, x2, y2])


class SimilarityIndex:
    """The descriptors of N images, searchable by correlation. Queries come from `describe_in_all_poses`."""

    def __init__(self, thumbnails: Sequence[Array]) -> None:
        self._descriptors = _describe(thumbnails)

    def correlations(self, query: Array, indices: Sequence[int]) -> Array:
        """The correlation of one query, (8, D), with each of those indexed images, in the best pose for each."""
        return (query @ self._descriptors[list(indices)].T).max(axis=0)

    def correlation_by_pose(self, query: Array, index: int) -> Array:
        """The correlation of one query, (8, D), with one indexed image, in each pose."""
        return query @ self._descriptors[index]

    def search(self, queries: Array, min_correlation: float) -> list[list[int]]:
        """For each query in (8, Q, D), the indexed images that correlate with it at least that much."""
        is_single_query = queries.shape[1] == 1
        if is_single_query or len(self._descriptors) <= ALL_PAIRS_UP_TO:
            return self._search_all_pairs(queries, min_correlation)
        return self._search_lsh(queries, min_correlation)

    def _search_all_pairs(self, queries: Array, min_correlation: float) -> list[list[int]]:
        correlations = (queries @ self._descriptors.T).max(axis=0)  # (Q, N)
        return [np.flatnonzero(row >= min_correlation).tolist() for row in correlations]

    def _search_lsh(self, queries: Array, min_correlation: float) -> list[list[int]]:
        """Compare each query only with the images in the buckets that it hashes to."""
        bucket_contents = self._buckets[np.arange(LSH_TABLES), self._hash(queries)]  # (8, Q, T)
        matches: list[set[int]] = [set() for _ in range(queries.shape[1])]
        for descriptors, contents in zip(queries, bucket_contents, strict=True):
            query_rows, tables = np.nonzero(contents != _EMPTY_BUCKET)
            candidates = contents[query_rows, tables]
            correlations = np.einsum("pd,pd->p", descriptors[query_rows], self._descriptors[candidates])
            is_match = correlations >= min_correlation
            for row, candidate in zip(query_rows[is_match].tolist(), candidates[is_match].tolist(), strict=True):
                matches[row].add(candidate)
        return [sorted(indices) for indices in matches]

    @cached_property
    def _hyperplanes(self) -> Array:
        """The normals of the random hyperplanes, (D, T, B). There are enough bits that most buckets stay empty."""
        image_count, dimensions = self._descriptors.shape
        bits = image_count.bit_length() + 1
        return np.random.default_rng(0).standard_normal((dimensions, LSH_TABLES, bits), dtype=np.float32)

    def _hash(self, descriptors: Array) -> Array:
        """Hash (..., D) to (..., T). Each bit says on which side of one hyperplane the descriptor lies."""
        bits = np.tensordot(descriptors, self._hyperplanes, axes=1) > 0
        bit_values = 2 ** np.arange(bits.shape[-1], dtype=np.float32)
        return (bits @ bit_values).astype(np.int64)

    @cached_property
    def _buckets(self) -> Array:
        """The hash tables, (T, 2**B). A bucket keeps only one image, which is enough to link a group of any size."""
        image_count = len(self._descriptors)
        bits = self._hyperplanes.shape[2]
        buckets = np.full((LSH_TABLES, 2**bits), _EMPTY_BUCKET, dtype=np.int32)
        for batch in np.array_split(np.arange(image_count), image_count // _HASH_BATCH_SIZE + 1):
            hashes = self._hash(self._descriptors[batch])
            buckets[np.arange(LSH_TABLES), hashes] = batch[:, None]
        return buckets


def _describe(thumbnails: Sequence[Array]) -> Array:
    """The descriptor of each thumbnail, (N, D)."""
    grey = np.array(thumbnails, dtype=np.float32).reshape(-1, THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    neighbour_sum = grey[:, :-2, 1:-1] + grey[:, 2:, 1:-1] + grey[:, 1:-1, :-2] + grey[:, 1:-1, 2:]
    laplacian = 4 * grey[:, 1:-1, 1:-1] - neighbour_sum

    # Remove lines that cross the whole image. Unrelated images share letterbox bars and seams, and those would
    # outweigh their content.
    column_medians = np.median(laplacian, axis=1, keepdims=True)
    row_medians = np.median(laplacian, axis=2, keepdims=True)
    laplacian -= column_medians + row_medians

    vectors = laplacian.reshape(len(grey), _LAPLACIAN_SIDE**2)
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    # The floor is about one grey level a pixel. It leaves a nearly flat image with a short vector, which matches none.
    return vectors / np.maximum(norms, THUMBNAIL_SIDE)
