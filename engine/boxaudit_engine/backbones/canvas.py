"""The canvas: an image as the backbones see it, resized to a grid of cells with its aspect ratio kept."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from boxaudit_core.geometry import Array, Size

# The side of a cell in pixels, which is also the stride of the coarse map.
CELL = 16

# The canvas is the smallest of these on which nine objects in ten are at least CELLS_PER_OBJECT wide.
SIDES = (16, 20, 24, 28, 32)
CELLS_PER_OBJECT = 2.5
SMALL_OBJECT_QUANTILE = 0.1

# Tiles are slow. They are used only if the median object would be under MIN_CELLS_PER_OBJECT wide on the largest
# of those canvases, and the images are more than MIN_DOWNSCALE times as wide, so that there is detail to gain.
MIN_CELLS_PER_OBJECT = 1.25
MIN_DOWNSCALE = 1.2
# A tiled image keeps its own resolution, or is reduced until the median object is this many cells wide.
TILED_CELLS_PER_OBJECT = 2
# A tile answers for at most TILE_SIDE cells each way. It also sees TILE_MARGIN cells of its neighbours, so that an
# object on a seam is seen whole.
TILE_SIDE = 30
TILE_MARGIN = 2
# 16.8 megapixels. A larger image is reduced to this.
MAX_SIDE = 256

# A closer look is on the largest of SIDES, and is worth taking only if that is this many times the canvas.
MIN_CLOSER_ZOOM = 1.5

# Neither side of a canvas is more than this many times `side`. A narrower image is distorted to fit.
MAX_STRETCH = 4

# x1, y1, x2, y2 on the canvas, in cells.
Cells = tuple[int, int, int, int]


class Tile(NamedTuple):
    # What the backbones are shown, and the part of that whose features are used.
    outer: Cells
    inner: Cells

    @property
    def grid_wh(self) -> Size:
        x1, y1, x2, y2 = self.outer
        return x2 - x1, y2 - y1


@dataclass(frozen=True)
class Canvas:
    """How a dataset's images are resized. The fields' names are the keys in model.json.

    Attributes:
        side: Each image gets about `side` x `side` cells.
        min_scale: If above 0, an image is never reduced by more than this factor. A large one gets more cells
            instead, in overlapping tiles.
    """

    side: int
    min_scale: float = 0.0

    @classmethod
    def choose(cls, object_sides: Array, image_sides: Array) -> "Canvas":
        """From the square root of each object's area, and of its image's, in pixels."""
        small_object, median_object = np.quantile(object_sides / image_sides, [SMALL_OBJECT_QUANTILE, 0.5])
        large_enough = [side for side in SIDES if small_object * side >= CELLS_PER_OBJECT]
        side = min(large_enough, default=SIDES[-1])
        objects_too_small = median_object * side < MIN_CELLS_PER_OBJECT
        detail_to_gain = np.median(image_sides) > MIN_DOWNSCALE * side * CELL
        if not (objects_too_small and detail_to_gain):
            return cls(side)
        scale = TILED_CELLS_PER_OBJECT * CELL / np.median(object_sides)
        # Rounded, so that an edit to a few labels does not change it and make the cached features useless.
        return cls(side, min_scale=min(float(f"{scale:.1g}"), 1.0))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Canvas":
        return cls(settings["side"], settings.get("min_scale", 0.0))

    def closer(self) -> "Canvas | None":
        """The canvas for a closer look at each image, or None if this one is nearly as large as is affordable."""
        return Canvas(SIDES[-1]) if SIDES[-1] >= MIN_CLOSER_ZOOM * self.side else None

    def side_for(self, size_wh: Size) -> int:
        at_min_scale = round(self.min_scale * math.sqrt(size_wh[0] * size_wh[1]) / CELL)
        return max(self.side, min(at_min_scale, MAX_SIDE))

    def grid(self, size_wh: Size) -> Size:
        """The width and height of an image's canvas, in cells."""
        side = self.side_for(size_wh)
        stretch = (size_wh[0] / size_wh[1]) ** 0.5
        stretch = min(max(stretch, 1 / MAX_STRETCH), MAX_STRETCH)
        return round(side * stretch), round(side / stretch)

    def scale(self, size_wh: Size) -> Array:
        """(4,): what to multiply an xyxy box in an image's pixels by, to put it on that image's canvas."""
        return np.tile(np.multiply(self.grid(size_wh), CELL) / size_wh, 2)

    def tiles(self, size_wh: Size) -> list[Tile]:
        """The tiles of an image's canvas, row by row. Most canvases are one tile."""
        width, height = self.grid(size_wh)
        if self.side_for(size_wh) == self.side:
            whole = 0, 0, width, height
            return [Tile(whole, whole)]
        tiles = []
        for (y1, y2), (x1, x2) in product(_spans(height), _spans(width)):
            start = max(x1 - TILE_MARGIN, 0), max(y1 - TILE_MARGIN, 0)
            end = min(x2 + TILE_MARGIN, width), min(y2 + TILE_MARGIN, height)
            tiles.append(Tile(outer=(*start, *end), inner=(x1, y1, x2, y2)))
        return tiles


def _spans(cells: int) -> list[tuple[int, int]]:
    """Cut a side into nearly equal parts of at most TILE_SIDE cells."""
    count = math.ceil(cells / TILE_SIDE)
    return list(pairwise(cells * index // count for index in range(count + 1)))
