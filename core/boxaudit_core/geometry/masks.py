"""Measures how much of a box lies inside a crowd's mask.

Only a grid of points in each box is tested. The mask is never rasterised, so its size costs no memory.

Shapes: N boxes, P points in each box.
"""

import json
from typing import Any

import numpy as np

from boxaudit_core.geometry.boxes import Array, Size, sizes

_POINTS_PER_SIDE = 8

# COCO's compressed RLE writes each number as a run of characters, lowest bits first. A character's code, less
# that of "0", holds five bits of the number and one bit that says whether more characters follow.
_RLE_FIRST_CHARACTER = ord("0")
_RLE_BITS_PER_CHARACTER = 5
_RLE_VALUE_BITS = 0b011111
_RLE_SIGN_BIT = 0b010000
_RLE_CONTINUATION_BIT = 0b100000
_RLE_MAX_BITS = 60


def mask_text(segmentation: Any) -> str | None:
    """A COCO segmentation as JSON text, which a hashable record can hold. None if it is empty."""
    return json.dumps(segmentation) if segmentation else None


def share_inside(xyxy: Array, mask: str, size_wh: Size) -> Array | None:
    """Estimate the share of each box that lies inside a mask, (N,).

    `mask` comes from `mask_text`. Returns None unless it holds polygons, or an RLE for an image of `size_wh`.
    """
    x, y = _grid_points(xyxy)
    try:
        segmentation = json.loads(mask)
        if isinstance(segmentation, list):
            in_each_polygon = [_in_polygon(x, y, polygon) for polygon in segmentation]
            return np.any(in_each_polygon, axis=0).mean(axis=1)
        height, width = segmentation["size"]
        if (width, height) != size_wh:
            return None
        return _in_rle(x, y, segmentation["counts"], height).mean(axis=1)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        return None


def _grid_points(xyxy: Array) -> tuple[Array, Array]:
    """The x and y, each (N, P), of the cell centres of a regular grid over each box."""
    cells = np.indices((_POINTS_PER_SIDE, _POINTS_PER_SIDE)).reshape(2, -1).T
    offsets = (cells + 0.5) / _POINTS_PER_SIDE
    points = xyxy[:, None, :2] + offsets * sizes(xyxy)[:, None]
    return points[..., 0], points[..., 1]


def _in_polygon(x: Array, y: Array, polygon: list[float]) -> Array:
    """Ray casting: a point is inside if a ray from it to the right crosses an odd number of edges."""
    vertices = np.array(polygon, dtype=float).reshape(-1, 2)
    inside = np.zeros(x.shape, dtype=bool)
    for (x1, y1), (x2, y2) in zip(vertices, np.roll(vertices, 1, axis=0), strict=True):
        if y1 == y2:
            continue
        edge_spans_y = (y1 > y) != (y2 > y)
        crossing_x = x1 + (y - y1) * (x2 - x1) / (y2 - y1)
        inside ^= edge_spans_y & (x < crossing_x)
    return inside


def _in_rle(x: Array, y: Array, counts: str | list[int], height: int) -> Array:
    """Test points against a COCO RLE. Its runs go down the columns, and alternate from background to mask."""
    run_lengths = _decompress_rle(counts) if isinstance(counts, str) else counts
    run_ends = np.cumsum(run_lengths, dtype=np.float64)
    pixel_index = np.floor(x) * height + np.floor(y)
    run_index = np.searchsorted(run_ends, pixel_index, side="right")
    return run_index % 2 == 1


def _decompress_rle(text: str) -> list[int]:
    """Decode the run lengths of a compressed RLE, as `rleFrString` in pycocotools does."""
    run_lengths: list[int] = []
    value = 0
    bit_count = 0
    for character in text:
        code = ord(character) - _RLE_FIRST_CHARACTER
        value |= (code & _RLE_VALUE_BITS) << bit_count
        bit_count += _RLE_BITS_PER_CHARACTER
        if bit_count > _RLE_MAX_BITS:
            raise ValueError("A run length is too large.")
        if code & _RLE_CONTINUATION_BIT:
            continue
        if code & _RLE_SIGN_BIT:
            value -= 1 << bit_count
        # From the fourth run on, the number is the difference from the run two before.
        if len(run_lengths) > 2:
            value += run_lengths[-2]
        run_lengths.append(value)
        value = 0
        bit_count = 0
    return run_lengths
