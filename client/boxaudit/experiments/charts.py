"""Curves as SVG, told apart by dash as well as by colour."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

from boxaudit.reports.pages import render
from boxaudit_core.geometry import Array

# The width and height of the plot area, in pixels.
SIDE = 400
# Okabe and Ito's colours, which colour-blind readers can tell apart, each with an SVG dash pattern.
_STYLES = [
    ("#0072b2", "none"),
    ("#d55e00", "9 4"),
    ("#009e73", "2 3"),
    ("#cc79a7", "9 3 2 3"),
    ("#e69f00", "14 5"),
    ("#000000", "5 5"),
]


def curves(xy_by_name: Mapping[str, tuple[Array, Array]], x_title: str, y_title: str) -> str:
    """Plot each curve's x and y values. Both axes run from 0 to 1."""
    lines = []
    for (name, (x, y)), (colour, dashes) in zip(xy_by_name.items(), cycle(_STYLES)):
        lines.append((name, _polyline_points(x, y), colour, dashes))
    return render("curves.svg", lines=lines, side=SIDE, x_title=x_title, y_title=y_title)


def _polyline_points(x: Array, y: Array) -> str:
    # SVG's y axis points down.
    pixels = np.round(SIDE * np.column_stack([x, 1 - y]))
    # A curve has a point for each proposal. Leaving out repeats of a pixel keeps the file small.
    is_new = np.diff(pixels, axis=0, prepend=-1).any(1)
    return " ".join(f"{column:.0f},{row:.0f}" for column, row in pixels[is_new])
