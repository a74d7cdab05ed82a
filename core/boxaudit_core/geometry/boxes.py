"""Box arithmetic, and the one place where other box conventions are converted.

Shapes: a set of boxes is (N, 4) in xyxy; a pairwise result is (N, M).
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
Size = tuple[int, int]
Array = NDArray[Any]
NO_BOX: Box = (float("nan"),) * 4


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
    """The box around a flat list of points: x, y, x, y..."""
    xs, ys = points_xy[0::2], points_xy[1::2]
    if math.isnan(sum(points_xy)):
        return NO_BOX  # min and max would pass over it
    return min(xs), min(ys), max(xs), max(ys)


def scaled(xyxy: Box, size_wh: Sequence[float]) -> Box:
    w, h = size_wh
    return xyxy[0] * w, xyxy[1] * h, xyxy[2] * w, xyxy[3] * h


def rounded(xyxy: Iterable[float]) -> Box:
    """To a hundredth of a pixel, which is what files and replies carry."""
    x1, y1, x2, y2 = xyxy
    return round(float(x1), 2), round(float(y1), 2), round(float(x2), 2), round(float(y2), 2)


def oriented(xyxy: Box, stored_wh: Size, orientation: int) -> Box:
    """A box on the stored pixels, moved to where an EXIF orientation shows it."""
    (x1, y1, x2, y2), (w, h) = xyxy, stored_wh
    if orientation in (2, 3, 7, 8):
        x1, x2 = w - x2, w - x1
    if orientation in (3, 4, 6, 7):
        y1, y2 = h - y2, h - y1
    return (y1, x1, y2, x2) if orientation >= 5 else (x1, y1, x2, y2)


def rotated(xyxy: Box, degrees: float, about_xy: Sequence[float]) -> Box:
    """The hull of a box that is turned clockwise. Its corners may come in any order."""
    (cx, cy), cos, sin = about_xy, math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = [(x - cx, y - cy) for x in xyxy[0::2] for y in xyxy[1::2]]
    return hull([value for x, y in corners for value in (cx + x * cos - y * sin, cy + x * sin + y * cos)])


def stack(boxes: Iterable[Box]) -> Array:
    return np.array(list(boxes), dtype=np.float64).reshape(-1, 4)


def clip(xyxy: Array, size_wh: Size) -> Array:
    return np.clip(xyxy, 0, (*size_wh, *size_wh))


def sizes(xyxy: Array) -> Array:
    return xyxy[..., 2:] - xyxy[..., :2]


def centres(xyxy: Array) -> Array:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2


def area(xyxy: Array) -> Array:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def around(a: Array, b: Array) -> Array:
    """The smallest box that holds both."""
    return np.concatenate([np.minimum(a[..., :2], b[..., :2]), np.maximum(a[..., 2:], b[..., 2:])], axis=-1)


def _shared(a: Array, b: Array) -> Array:
    w = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    h = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    return np.maximum(w, 0) * np.maximum(h, 0)


def paired_iou(a: Array, b: Array) -> Array:
    """IoU of each box of `a` with the box at the same place in `b`."""
    shared = _shared(a, b)
    return shared / np.maximum(area(a) + area(b) - shared, 1e-12)


def iou(a: Array, b: Array) -> Array:
    return paired_iou(a[:, None], b[None])


def inside(a: Array, b: Array) -> Array:
    """The share of each box of `a` that lies within each box of `b`."""
    return _shared(a[:, None], b[None]) / np.maximum(area(a), 1e-12)[:, None]


def best_match(overlap: Array) -> tuple[Array, Array]:
    """For each row, its best column and that value; -1 and 0 if there are no columns."""
    if not overlap.shape[1]:
        return np.full(len(overlap), -1), np.zeros(len(overlap))
    return overlap.argmax(1), overlap.max(1)


def match_once(overlap: Array, threshold: float) -> Array:
    """For each row its column, or -1. The best pairs go first and no column is used twice."""
    match, taken = np.full(len(overlap), -1), set()
    rows, columns = np.nonzero(overlap >= threshold)
    for pair in np.argsort(-overlap[rows, columns], kind="stable"):
        if match[rows[pair]] < 0 and columns[pair] not in taken:
            match[rows[pair]] = columns[pair]
            taken.add(columns[pair])
    return match


def nms(xyxy: Array, priority: Array, threshold: float) -> Array:
    """Indices of the boxes that survive non-maximum suppression, highest priority first."""
    left, kept = np.argsort(-priority, kind="stable"), list[int]()
    # A block at a time: one matrix is quicker than a step for each box, but all pairs would be too many.
    while len(left):
        block, left = left[:64], left[64:]
        clashes, alive = np.triu(iou(xyxy[block], xyxy[block]) > threshold, 1), np.ones(len(block), dtype=bool)
        for row in np.flatnonzero(clashes.any(1)):
            if alive[row]:
                alive &= ~clashes[row]
        kept += block[alive].tolist()
        left = left[~(iou(xyxy[block[alive]], xyxy[left]) > threshold).any(0)]
    return np.array(kept, dtype=np.int64)
