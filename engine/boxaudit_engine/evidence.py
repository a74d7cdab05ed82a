"""What a detector tells the methods, all in numpy and in the image's pixels.

Shapes: N boxes, C classes. Probabilities are (N, C + 1), with background last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from boxaudit_core.geometry import Array, Size
from boxaudit_engine.detectors.class_match import ClassMatch


@dataclass(frozen=True)
class Rows:
    """Arrays that share their first axis."""

    # The fields' names, which `dataclass` fills in.
    __match_args__: ClassVar[tuple[str, ...]]

    def __len__(self) -> int:
        return len(getattr(self, self.__match_args__[0]))

    def __getitem__(self, index: Array | slice) -> Self:
        return type(self)(*[getattr(self, name)[index] for name in self.__match_args__])

    def __add__(self, other: Self) -> Self:
        return self.joined([self, other])

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in cls.__match_args__))


@dataclass(frozen=True)
class Targets(Rows):
    """Labels as a detector takes them."""

    xyxy: Array
    classes: Array


@dataclass(frozen=True)
class RoIPredictions(Rows):
    """What the second stage makes of some boxes, with no label in sight."""

    xyxy: Array
    probabilities: Array
    refined: Array
    # The IoU that the box is expected to have with its object.
    predicted_iou: Array
    # The expected error of each refined edge, as a share of the box's width or height.
    spread: Array
    # What is in the box, as a unit vector.
    appearance: Array

    @cached_property
    def classes(self) -> Array:
        return self.probabilities[:, :-1].argmax(1)

    @cached_property
    def foreground(self) -> Array:
        return 1 - self.probabilities[:, -1]

    @cached_property
    def confidence(self) -> Array:
        return self.probabilities[:, :-1].max(1) * self.predicted_iou


@dataclass(frozen=True)
class FirstStage(Rows):
    """The losses are NaN for a detector that has no first stage."""

    xyxy: Array
    objectness: Array
    cls_loss: Array
    reg_loss: Array


@dataclass(frozen=True)
class SecondStage(Rows):
    """`xyxy` is the final box, and `match` the target that it was scored against, or -1."""

    xyxy: Array
    probabilities: Array
    match: Array
    cls_loss: Array
    reg_loss: Array


@dataclass(frozen=True)
class ImageRef:
    """An image to look at. `digest` is the hash of its content."""

    name: str
    content: Path | bytes
    digest: str
    size_wh: Size


class View(Protocol):
    """One image as a detector sees it. Making a view is slow and needs no labels; asking it is fast."""

    @property
    def size_wh(self) -> Size: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def detections(self) -> RoIPredictions: ...

    def read(self, xyxy: Array) -> RoIPredictions: ...

    def objectness(self, xyxy: Array) -> Array:
        """The first stage's strongest vote for each box: a proposal's objectness times its IoU squared."""

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        """The proposals of at least that objectness, each with its training loss."""

    def first_stage_of(self, targets: Targets) -> FirstStage:
        """Each target as a proposal, with the loss of its best positive anchor."""

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage: ...


class Detector(Protocol):
    def view(self, subject: ImageRef, fold: int) -> View:
        """The image, as seen by the part of the detector that did not train on `fold`."""

    def warm_up(self) -> None:
        """Load whatever the first view would."""

    def settings(self) -> dict[str, Any]: ...

    def weights(self) -> dict[str, Array]: ...


class OutsideDetector(Detector, Protocol):
    """One that the user brought, which has classes of its own."""

    kind: str
    # Changes whenever what it sees in an image would.
    key: str
    classes: ClassMatch
    warnings: Sequence[str]
