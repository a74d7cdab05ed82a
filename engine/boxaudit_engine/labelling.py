"""One image's usable labels, sorted into those that are judged and those that only excuse an object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.records import Label, Size
from boxaudit_engine.evidence import Targets


@dataclass(frozen=True)
class Labelling:
    targets: Targets
    # Where each target stands among the image's labels.
    positions: list[int]
    # Objects that are labelled but not judged: marked difficult, or of a class that is not checked.
    exempt: Array
    crowds: Targets

    @classmethod
    def of(
        cls, labels: Sequence[Label], usable: Sequence[int], classes: Mapping[str, int], size_wh: Size
    ) -> "Labelling":
        def targets(positions: list[int]) -> Targets:
            xyxy = geometry.clip(geometry.stack(labels[i].xyxy for i in positions), size_wh)
            return Targets(xyxy, np.array([classes.get(labels[i].category, -1) for i in positions], dtype=np.int64))

        crowds = [i for i in usable if labels[i].crowd]
        single = [i for i in usable if not labels[i].crowd]
        judged = [i for i in single if labels[i].category in classes and not labels[i].difficult]
        return cls(targets(judged), judged, targets(sorted({*single} - {*judged})).xyxy, targets(crowds))

    def judging(self, classes: Array) -> "Labelling":
        """With the labels of every other class exempt."""
        kept = np.isin(self.targets.classes, classes)
        exempt = np.concatenate([self.exempt, self.targets.xyxy[~kept]])
        return Labelling(self.targets[kept], list(compress(self.positions, kept)), exempt, self.crowds)

    def excuses(self, xyxy: Array, classes: Array) -> Array:
        """Whether each found object is an exempt one, or lies mostly in a crowd of its class."""
        same_class = classes[:, None] == self.crowds.classes
        in_crowd = ((geometry.inside(xyxy, self.crowds.xyxy) > 0.5) & same_class).any(1)
        return in_crowd | (geometry.iou(xyxy, self.exempt) >= 0.3).any(1)


@dataclass(frozen=True)
class Example:
    """One image to fit on. Every head but that of `fold` trains on it."""

    path: Path
    digest: str
    size_wh: Size
    labelling: Labelling
    fold: int
