"""Pairs the boxes of two labellings of one image."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.geometry import Array
from boxaudit_core.records import Sample

# From this IoU, two boxes can be on the same object.
MIN_PAIR_IOU = 0.3
# This is added to the IoU of two boxes of one class. It is only enough to break near ties, since pairing by class
# would inflate the measured agreement on classes.
_SAME_CLASS_BONUS = 0.05


@dataclass(frozen=True)
class Boxes:
    """The valid labels of one image, without crowds.

    Attributes:
        positions: The index of each box among all of the image's labels.
        fractions: (N, 4), xyxy, normalised to run from 0 to 1 across the image.
        classes: (N,), the class names.
    """

    positions: Sequence[int]
    fractions: Array
    classes: Array

    @classmethod
    def of(cls, sample: Sample) -> "Boxes":
        usable, _ = rules.screen(sample.labels, sample.size_wh, sample.name)
        positions = [position for position in usable if not sample.labels[position].crowd]
        labels = [sample.labels[position] for position in positions]
        size_wh = sample.size_wh or (1, 1)
        xyxy = geometry.clip(geometry.stack(label.xyxy for label in labels), size_wh)
        return cls(
            positions=positions,
            fractions=xyxy / np.tile(size_wh, 2),
            classes=np.array([label.category for label in labels], dtype=object),
        )


@dataclass(frozen=True)
class Pairing:
    """A one-to-one matching of two `Boxes`, by their rows.

    Attributes:
        pairs: For each match, its row in the first, its row in the second, and the IoU.
        only_first: The unmatched rows of the first.
        only_second: The unmatched rows of the second.
    """

    pairs: list[tuple[int, int, float]]
    only_first: list[int]
    only_second: list[int]


def pair(first: Boxes, second: Boxes) -> Pairing:
    """Match boxes one to one, greedily by IoU."""
    ious = geometry.iou(first.fractions, second.fractions)
    same_class = first.classes[:, None] == second.classes
    match_quality = np.where(ious >= MIN_PAIR_IOU, ious + _SAME_CLASS_BONUS * same_class, 0)
    matches = geometry.greedy_match(match_quality, MIN_PAIR_IOU).tolist()
    return Pairing(
        pairs=[(row, column, float(ious[row, column])) for row, column in enumerate(matches) if column >= 0],
        only_first=[row for row, column in enumerate(matches) if column < 0],
        only_second=sorted(set(range(len(second.positions))) - set(matches)),
    )
