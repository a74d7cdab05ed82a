"""One image's usable labels, sorted into those that are judged and those that only excuse an object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array, Size, masks
from boxaudit_core.records import ANY_CLASS, Label
from boxaudit_core.runtime import hashing
from boxaudit_engine.evidence import ImageRef, Targets

EVERY_CLASS = -2
# An object fills about half of its box, so one that is mostly in a mask has this much of its box there.
MIN_MASKED = 0.3


@dataclass(frozen=True)
class Labelling:
    targets: Targets
    # Where each target stands among the image's labels.
    positions: list[int]
    # Objects that are labelled but not judged: marked difficult, or of a class that is not checked.
    exempt: Array
    # A class of EVERY_CLASS is a region that is ignored whatever is in it.
    crowds: Targets
    crowd_masks: Sequence[str | None] = ()
    size_wh: Size = (0, 0)

    @classmethod
    def of(
        cls, labels: Sequence[Label], usable: Sequence[int], classes: Mapping[str, int], size_wh: Size
    ) -> "Labelling":
        def targets(positions: list[int]) -> Targets:
            xyxy = geometry.clip(geometry.stack(labels[i].xyxy for i in positions), size_wh)
            return Targets(xyxy, np.array([classes.get(labels[i].category, -1) for i in positions], dtype=np.int64))

        classes = {**classes, ANY_CLASS: EVERY_CLASS}
        crowds = [i for i in usable if labels[i].crowd]
        single = [i for i in usable if not labels[i].crowd]
        judged = [i for i in single if classes.get(labels[i].category, -1) >= 0 and not labels[i].difficult]
        exempt = targets(sorted({*single} - {*judged})).xyxy
        return cls(targets(judged), judged, exempt, targets(crowds), [labels[i].mask for i in crowds], size_wh)

    def judging(self, classes: Array) -> "Labelling":
        """With the labels of every other class exempt."""
        kept = np.isin(self.targets.classes, classes)
        exempt = np.concatenate([self.exempt, self.targets.xyxy[~kept]])
        return replace(self, targets=self.targets[kept], positions=list(compress(self.positions, kept)), exempt=exempt)

    def digest(self) -> str:
        """Of all that a head is taught."""
        parts = self.targets.xyxy, self.targets.classes, self.exempt, self.crowds.xyxy
        return hashing.digest(b"|".join(part.tobytes() for part in parts))

    def excuses(self, xyxy: Array, classes: Array) -> Array:
        """Whether each found object is an exempt one, or lies mostly in a crowd of its class."""
        if not len(self.crowds) and not len(self.exempt):
            return np.zeros(len(xyxy), dtype=bool)
        fitting = (classes[:, None] == self.crowds.classes) | (self.crowds.classes == EVERY_CLASS)
        in_crowd = (geometry.inside(xyxy, self.crowds.xyxy) > 0.5) & fitting
        for crowd, mask in enumerate(self.crowd_masks):
            rows = np.flatnonzero(in_crowd[:, crowd])
            if mask and len(rows) and (share := masks.share_inside(xyxy[rows], mask, self.size_wh)) is not None:
                in_crowd[rows, crowd] = share >= MIN_MASKED
        return in_crowd.any(1) | (geometry.iou(xyxy, self.exempt) >= 0.3).any(1)


@dataclass(frozen=True)
class Example:
    """One image to fit on. Every head but that of `fold` trains on it."""

    subject: ImageRef
    labelling: Labelling
    fold: int
