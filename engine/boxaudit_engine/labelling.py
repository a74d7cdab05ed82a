"""One image's usable labels, sorted into those that are judged and those that only excuse a detection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array, Size, masks
from boxaudit_core.records import ANY_CLASS, Label
from boxaudit_core.runtime import hashing
from boxaudit_engine.evidence import ImageRef, Targets

# With fewer labels than this, nothing about a class can be measured.
MIN_CLASS_LABELS = 6
# The class index of a label that the model does not know, and of a region that is ignored whatever is in it.
UNKNOWN_CLASS = -1
EVERY_CLASS = -2
# A detection belongs to a crowd if more than this share of its box is in the crowd's box.
MIN_IN_CROWD = 0.5
# An object fills about half of its box, so one that is mostly in a crowd's mask has this share of its box there.
MIN_IN_MASK = 0.3
# From this overlap, a detection is the object of an exempt label.
EXEMPT_IOU = 0.3


@dataclass(frozen=True)
class Labelling:
    # The labels that are judged.
    targets: Targets
    # Each target's index among the image's labels.
    positions: list[int]
    # Boxes of objects that are labelled but not judged: marked difficult, or of a class that is not checked.
    exempt: Array
    crowds: Targets
    crowd_masks: Sequence[str | None] = ()
    size_wh: Size = (0, 0)

    @classmethod
    def of(
        cls, labels: Sequence[Label], usable: Sequence[int], classes: Mapping[str, int], size_wh: Size
    ) -> "Labelling":
        """Sort the labels at the positions `usable`. `classes` gives the index of each class that is judged."""
        class_index = {**classes, ANY_CLASS: EVERY_CLASS}

        def targets_at(positions: list[int]) -> Targets:
            xyxy = geometry.stack(labels[position].xyxy for position in positions)
            indices = [class_index.get(labels[position].category, UNKNOWN_CLASS) for position in positions]
            return Targets(geometry.clip(xyxy, size_wh), np.array(indices, dtype=np.int64))

        judged: list[int] = []
        exempt: list[int] = []
        crowds: list[int] = []
        for position in usable:
            label = labels[position]
            if label.crowd:
                crowds.append(position)
            elif label.difficult or class_index.get(label.category, UNKNOWN_CLASS) < 0:
                exempt.append(position)
            else:
                judged.append(position)
        return cls(
            targets=targets_at(judged),
            positions=judged,
            exempt=targets_at(exempt).xyxy,
            crowds=targets_at(crowds),
            crowd_masks=[labels[position].mask for position in crowds],
            size_wh=size_wh,
        )

    def judging(self, classes: Array) -> "Labelling":
        """A copy in which the labels of every other class are exempt."""
        kept = np.isin(self.targets.classes, classes)
        exempt = np.concatenate([self.exempt, self.targets.xyxy[~kept]])
        return replace(self, targets=self.targets[kept], positions=list(compress(self.positions, kept)), exempt=exempt)

    def digest(self) -> str:
        """A hash of everything here that training uses."""
        arrays = self.targets.xyxy, self.targets.classes, self.exempt, self.crowds.xyxy
        return hashing.digest(b"|".join(array.tobytes() for array in arrays))

    def excuses(self, xyxy: Array, classes: Array) -> Array:
        """Whether each detection needs no label: it is an exempt object, or lies mostly in a crowd of its class."""
        if not len(self.crowds) and not len(self.exempt):
            return np.zeros(len(xyxy), dtype=bool)
        is_exempt = (geometry.iou(xyxy, self.exempt) >= EXEMPT_IOU).any(1)
        return np.logical_or(is_exempt, self._in_crowds(xyxy, classes).any(1))

    def _in_crowds(self, xyxy: Array, classes: Array) -> Array:
        """(detections, crowds), by each crowd's mask where it has one that can be read, and else by its box."""
        same_class = (classes[:, None] == self.crowds.classes) | (self.crowds.classes == EVERY_CLASS)
        in_crowd = (geometry.ioa(xyxy, self.crowds.xyxy) > MIN_IN_CROWD) & same_class
        for crowd, mask in enumerate(self.crowd_masks):
            rows = np.flatnonzero(in_crowd[:, crowd])
            if not mask or not len(rows):
                continue
            share = masks.share_inside(xyxy[rows], mask, self.size_wh)
            if share is not None:
                in_crowd[rows, crowd] = share >= MIN_IN_MASK
        return in_crowd


@dataclass(frozen=True)
class Example:
    """One image to fit on. Every head trains on it, except the head of `fold`."""

    image: ImageRef
    labelling: Labelling
    fold: int
