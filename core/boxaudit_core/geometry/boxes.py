"""Box arithmetic, and the one place where other box conventions are converted.

A `Box` is one tuple (x1, y1, x2, y2), and a `Size` is (width, height).
Shapes: a set of boxes is an array (N, 4) in xyxy, and a pairwise result is (N, M).
"""

import math
from collections.abc import Iterable, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
Size = tuple[int, int]
Array = NDArray[Any]
NO_BOX: Box = (float("nan"),) * 4

# Keeps a ratio of areas finite when a box has no area.
_MIN_AREA = 1e-12
_NMS_BLOCK_SIZE = 64


def from_xywh(xywh: Sequence[float]) -> Box:
    x, y, w, h = xywh
    return x, y, x + w, y + h


def to_xywh(xyxy: Box) -> Box:
    x1, y1, x2, y2 = xyxy
    return x1, y1, x2 - x1, y2 - y1


def from_cxcywh(cxcywh: Sequence[float]) -> Box:
    x, y, w, h = cxcywh
    return x - w / 2, y - h / 2, x + w / 2, y + h / 2


def hull(points_xy: Sequence[float]) -> Box:
    """The bounding box of a flat list of points: x, y, x, y... It is NO_BOX if any value is NaN."""
    if math.isnan(sum(points_xy)):
        return NO_BOX  # min and max could ignore the NaN
    xs = points_xy[0::2]
    ys = points_xy[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def scaled(xyxy: Box, size_wh: Sequence[float]) -> Box:
    """Multiply x by the width and y by the height, as from normalised coordinates to pixels."""
    w, h = size_wh
    return xyxy[0] * w, xyxy[1] * h, xyxy[2] * w, xyxy[3] * h


def rounded(xyxy: Iterable[float]) -> Box:
    """Round to a hundredth of a pixel, which is the precision of files and replies."""
    x1, y1, x2, y2 = xyxy
    return round(float(x1), 2), round(float(y1), 2), round(float(x2), 2), round(float(y2), 2)


def oriented(xyxy: Box, stored_wh: Size, orientation: int) -> Box:
    """Move a box from the stored pixels to the upright image, for an EXIF orientation from 1 to 8."""
    x1, y1, x2, y2 = xyxy
    w, h = stored_wh
    if orientation in (2, 3, 7, 8):  # flip left to right
        x1, x2 = w - x2, w - x1
    if orientation in (3, 4, 6, 7):  # flip top to bottom
        y1, y2 = h - y2, h - y1
    if orientation >= 5:  # transpose
        return y1, x1, y2, x2
    return x1, y1, x2, y2


def rotated(xyxy: Box, degrees: float, about_xy: Sequence[float]) -> Box:
    """The bounding box of a box that is rotated clockwise about a point. Its corners may come in any order."""
    cx, cy = about_xy
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    corners_xy = []
    for x, y in product(xyxy[0::2], xyxy[1::2]):
        dx = x - cx
        dy = y - cy
        corners_xy += [cx + dx * cos - dy * sin, cy + dx * sin + dy * cos]
    return hull(corners_xy)


def stack(boxes: Iterable[Box]) -> Array:
    """The boxes as an array (N, 4), also when there are none."""
    return np.array(list(boxes), dtype=np.float64).reshape(-1, 4)


def clip(xyxy: Array, size_wh: Size) -> Array:
    return np.clip(xyxy, 0, (*size_wh, *size_wh))


def sizes(xyxy: Array) -> Array:
    """The width and height of each box, (..., 2)."""
    return xyxy[..., 2:] - xyxy[..., :2]


def centres(xyxy: Array) -> Array:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def area(xyxy: Array) -> Array:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def enclosing(a: Array, b: Array) -> Array:
    """The smallest box that encloses both, element by element. The arguments broadcast."""
    top_left = np.minimum(a[..., :2], b[..., :2])
    bottom_right = np.maximum(a[..., 2:], b[..., 2:])
    return np.concatenate([top_left, bottom_right], axis=-1)


def _intersection_area(a: Array, b: Array) -> Array:
    w = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    h = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(w, 0) * np.maximum(h, 0)


def paired_iou(a: Array, b: Array) -> Array:
    """Element-wise IoU, (N,): each box of `a` with the box at the same index of `b`. The arguments broadcast."""
    intersection = _intersection_area(a, b)
    union = area(a) + area(b) - intersection
    return intersection / np.maximum(union, _MIN_AREA)


def iou(a: Array, b: Array) -> Array:
    """Pairwise IoU, (N, M)."""
    return paired_iou(a[:, None], b[None])


def ioa(a: Array, b: Array) -> Array:
    """Pairwise intersection over area (IoA), (N, M): the share of each box of `a` that lies in each box of `b`."""
    intersection = _intersection_area(a[:, None], b[None])
    return intersection / np.maximum(area(a), _MIN_AREA)[:, None]


def best_match(overlap: Array) -> tuple[Array, Array]:
    """For each row of (N, M), the column with the highest value, and that value. They are -1 and 0 if M is 0."""
    if overlap.shape[1] == 0:
        return np.full(len(overlap), -1), np.zeros(len(overlap))
    return overlap.argmax(axis=1), overlap.max(axis=1)


def greedy_match(overlap: Array, threshold: float) -> Array:
    """Greedy one-to-one matching on (N, M), highest overlap first. Pairs below the threshold never match.

    Returns the matched column of each row, or -1.
    """
    rows, columns = np.nonzero(overlap >= threshold)
    best_first = np.argsort(-overlap[rows, columns], kind="stable")
    matches = np.full(len(overlap), -1)
    matched_columns = set()
    for row, column in zip(rows[best_first].tolist(), columns[best_first].tolist(), strict=True):
        if matches[row] < 0 and column not in matched_columns:
            matches[row] = column
            matched_columns.add(column)
    return matches


def nms(xyxy: Array, priority: Array, threshold: float) -> Array:
    """Indices of the boxes that survive non-maximum suppression, highest priority first."""
    remaining = np.argsort(-priority, kind="stable")
    kept: list[int] = []
    # Work in blocks: one IoU matrix is faster than a Python step for each box, but that of all pairs is too large.
    while len(remaining):
        block = remaining[:_NMS_BLOCK_SIZE]
        remaining = remaining[_NMS_BLOCK_SIZE:]
        survivors = block[_nms_mask(xyxy[block], threshold)]
        kept += survivors.tolist()
        suppressed = (iou(xyxy[survivors], xyxy[remaining]) > threshold).any(axis=0)
        remaining = remaining[~suppressed]
    return np.array(kept, dtype=np.int64)


def _nms_mask(sorted_xyxy: Array, threshold: float) -> Array:
    """Which of a few boxes survive each other. They must be sorted with the highest priority first."""
    suppresses = np.triu(iou(sorted_xyxy, sorted_xyxy) > threshold, k=1)
    keep = np.ones(len(sorted_xyxy), dtype=bool)
    for row in np.flatnonzero(suppresses.any(axis=1)):
        if keep[row]:
            keep &= ~suppresses[row]
    return keep
