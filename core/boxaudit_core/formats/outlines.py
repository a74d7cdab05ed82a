"""Builds the shapes that readers keep, and moves them along with their boxes."""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import cycle
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Outline, Shape, UnknownShape

_MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)


def parse_shape(parse: Callable[[Any], Shape], record: Any) -> Shape:
    """Call `parse` on the record. Only boxes are audited, so malformed geometry is kept unparsed, with no finding."""
    try:
        return parse(record)
    except _MALFORMED:
        return UnknownShape(record)


def flat_points(points: Iterable[Sequence[Any]]) -> list[float]:
    """From pairs to x, y, x, y..."""
    return [float(value) for x, y in points for value in (x, y)]


def box_corners(xyxy: Box) -> list[float]:
    """The four corners as x, y, x, y..., clockwise from the top left."""
    x1, y1, x2, y2 = xyxy
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def rotated_corners(xyxy: Box, degrees: float, pivot_xy: Sequence[float]) -> list[float]:
    """The corners of a box that is turned clockwise about the pivot."""
    return _moved_points(box_corners(xyxy), lambda point: geometry.rotated(point, degrees, pivot_xy))


def ellipse(centre_xy: Sequence[float], radii_xy: Sequence[float], degrees: float = 0) -> Outline:
    x, y = centre_xy
    radius_x, radius_y = radii_xy
    xyxy = x - radius_x, y - radius_y, x + radius_x, y + radius_y
    return Outline("ellipse", [rotated_corners(xyxy, degrees, centre_xy)])


def scaled(outline: Outline, factors_xy: Sequence[float]) -> Outline:
    parts = [list(map(operator.mul, part, cycle(factors_xy))) for part in outline.parts]
    return Outline(outline.kind, parts)


def oriented(outline: Outline, stored_wh: Size, orientation: int) -> Outline:
    """An outline on the stored pixels, moved to where an EXIF orientation shows it."""
    orient_box = partial(geometry.oriented, stored_wh=stored_wh, orientation=orientation)
    return Outline(outline.kind, [_moved_points(part, orient_box) for part in outline.parts])


def _moved_points(points_xy: Sequence[float], move_box: Callable[[Box], Box]) -> list[float]:
    moved_xy: list[float] = []
    for x, y in zip(points_xy[0::2], points_xy[1::2], strict=True):
        # A point moves as a box of no size does.
        moved_xy += move_box((x, y, x, y))[:2]
    return moved_xy
