"""Pairs the boxes of two labellings of one image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.geometry import Array
from boxaudit_core.records import Sample

# From this overlap, two boxes are taken to be on one object.
SAME_OBJECT = 0.3


@dataclass(frozen=True)
class Boxes:
    """An image's sound labels of single objects, in fractions of its sides."""

    positions: Sequence[int]
    fractions: Array
    classes: Array

    @classmethod
    def of(cls, sample: Sample) -> "Boxes":
        size_wh, labels = sample.size_wh or (1, 1), sample.labels
        positions = [at for at in rules.screen(labels, sample.size_wh, "")[0] if not labels[at].crowd]
        xyxy = geometry.clip(geometry.stack(labels[at].xyxy for at in positions), size_wh)
        return cls(positions, xyxy / np.tile(size_wh, 2), np.array([labels[at].category for at in positions], object))


@dataclass(frozen=True)
class Pairing:
    """Rows of the first's boxes and of the second's."""

    pairs: list[tuple[int, int, float]]
    only_first: list[int]
    only_second: list[int]


def pair(first: Boxes, second: Boxes) -> Pairing:
    """By overlap. The class only settles near ties, or the pairing would flatter the agreement on classes."""
    overlap = geometry.iou(first.fractions, second.fractions)
    favoured = overlap + 0.05 * (first.classes[:, None] == second.classes)
    match = geometry.match_once(np.where(overlap >= SAME_OBJECT, favoured, 0), SAME_OBJECT).tolist()
    pairs = [(row, column, float(overlap[row, column])) for row, column in enumerate(match) if column >= 0]
    alone = [row for row, column in enumerate(match) if column < 0]
    return Pairing(pairs, alone, sorted({*range(len(second.positions))} - {*match}))
