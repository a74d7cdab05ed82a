"""Curves as SVG, told apart by dash as well as by colour."""

from collections.abc import Mapping
from itertools import cycle

import numpy as np

from boxaudit.reports.pages import render
from boxaudit_core.geometry import Array

SIDE = 400
# Okabe and Ito's colours, which colour-blind readers can tell apart.
_STYLES = [
    ("#0072b2", "none"),
    ("#d55e00", "9 4"),
    ("#009e73", "2 3"),
    ("#cc79a7", "9 3 2 3"),
    ("#e69f00", "14 5"),
    ("#000000", "5 5"),
]


def curves(named: Mapping[str, tuple[Array, Array]], x_title: str, y_title: str) -> str:
    """Both axes run from 0 to 1."""
    lines = []
    for (name, (x, y)), style in zip(named.items(), cycle(_STYLES)):
        points = np.round(SIDE * np.column_stack([x, 1 - y]))
        points = points[np.diff(points, axis=0, prepend=-1).any(1)]
        lines.append((name, " ".join(f"{x:.0f},{y:.0f}" for x, y in points), *style))
    return render("curves.svg", lines=lines, side=SIDE, x_title=x_title, y_title=y_title)
