"""How much of a box lies in a crowd's mask. It asks about points, so no mask is ever drawn, however large."""

import json
from typing import Any

import numpy as np

from boxaudit_core.geometry.boxes import Array, sizes

_POINTS = 8


def mask_text(segmentation: Any) -> str | None:
    """A COCO segmentation as text, which a frozen record can hold. None if it is empty."""
    return json.dumps(segmentation) if segmentation else None


def share_inside(xyxy: Array, mask: str, size_wh: tuple[int, int]) -> Array | None:
    """For each box. None if the mask is neither polygons nor a run-length code for an image of this shape."""
    steps = (np.indices((_POINTS, _POINTS)).reshape(2, -1).T + 0.5) / _POINTS
    x, y = np.moveaxis(xyxy[:, None, :2] + steps * sizes(xyxy)[:, None], 2, 0)
    try:
        shape = json.loads(mask)
        if isinstance(shape, list):
            return np.any([_in_polygon(x, y, np.array(ring, float).reshape(-1, 2)) for ring in shape], axis=0).mean(1)
        (height, width), counts = shape["size"], shape["counts"]
        if (width, height) != size_wh:
            return None
        # Runs go down the columns, and start outside.
        ends = np.cumsum(_unpacked(counts) if isinstance(counts, str) else counts, dtype=np.float64)
        return (np.searchsorted(ends, np.floor(x) * height + np.floor(y), side="right") % 2).mean(1)
    except (KeyError, IndexError, TypeError, ValueError, OverflowError):
        return None


def _in_polygon(x: Array, y: Array, corners: Array) -> Array:
    inside = np.zeros(x.shape, dtype=bool)
    for (x1, y1), (x2, y2) in zip(corners, np.roll(corners, 1, axis=0), strict=True):
        if y1 != y2:
            inside ^= ((y1 > y) != (y2 > y)) & (x < x1 + (y - y1) * (x2 - x1) / (y2 - y1))
    return inside


def _unpacked(text: str) -> list[int]:
    """COCO's compressed counts: five bits a character, with a sign, and from the fourth on a difference."""
    counts: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value, shift = value | (code & 31) << shift, shift + 5
        if shift > 60:
            raise ValueError
        if not code & 32:
            counts.append(value - (1 << shift if code & 16 else 0) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
