"""The canvas: an image as the backbones see it, resized to about `side` x `side` cells with its aspect ratio kept."""

import numpy as np

from boxaudit_core.geometry import Array, Size

# The side of a cell in pixels, which is also the stride of the coarse map.
CELL = 16

# The canvas is the smallest of these on which nine objects in ten are at least CELLS_PER_OBJECT wide.
SIDES = (16, 20, 24, 28, 32)
CELLS_PER_OBJECT = 2.5
SMALL_OBJECT_QUANTILE = 0.1

# Larger canvases are slow. One is used only if the median object would be under MIN_CELLS_PER_OBJECT wide,
# and the images are more than MIN_DOWNSCALE times as wide as the smaller canvas, so that there is detail to gain.
LARGE_SIDES = (48, 64)
MIN_CELLS_PER_OBJECT = 1.25
MIN_DOWNSCALE = 1.2

# Neither side of a canvas is more than this many times `side`. A narrower image is distorted to fit.
MAX_STRETCH = 4


def choose_side(relative_sizes: Array, image_side: float) -> int:
    """The side of a dataset's canvas, in cells.

    Args:
        relative_sizes: For each object, the square root of its share of its image's area.
        image_side: The square root of a typical image's area, in pixels.
    """
    small_object, median_object = np.quantile(relative_sizes, [SMALL_OBJECT_QUANTILE, 0.5])
    large_enough = [side for side in SIDES if small_object * side >= CELLS_PER_OBJECT]
    side = min(large_enough, default=SIDES[-1])
    for larger_side in LARGE_SIDES:
        objects_too_small = median_object * side < MIN_CELLS_PER_OBJECT
        detail_to_gain = image_side > MIN_DOWNSCALE * side * CELL
        if objects_too_small and detail_to_gain:
            side = larger_side
    return side


def grid(size_wh: Size, side: int) -> Size:
    """The width and height of an image's canvas, in cells."""
    width, height = size_wh
    stretch = (width / height) ** 0.5
    stretch = min(max(stretch, 1 / MAX_STRETCH), MAX_STRETCH)
    return round(side * stretch), round(side / stretch)
