"""The interface between detectors and the methods that rank labels. All of it is numpy, in the image's pixels.

Shapes: N boxes, C classes. Boxes are (N, 4) xyxy. Probabilities are (N, C + 1), with background last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from boxaudit_core import images
from boxaudit_core.geometry import Array, Size
from boxaudit_core.runtime.hashing import digest


@dataclass(frozen=True)
class Rows:
    """A table whose columns are arrays with the same first axis. It can be indexed, and joined with `+`."""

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
        columns = [np.concatenate([getattr(part, name) for part in parts]) for name in cls.__match_args__]
        return cls(*columns)


@dataclass(frozen=True)
class Targets(Rows):
    """Labels as a detector takes them: boxes, and class indices."""

    xyxy: Array
    classes: Array


@dataclass(frozen=True)
class RoIPredictions(Rows):
    """The second stage's outputs for the boxes `xyxy`. They do not depend on any label."""

    xyxy: Array
    probabilities: Array
    # (N, 4) each box after box regression.
    refined: Array
    # (N,) the IoU that the box is expected to have with its object.
    predicted_iou: Array
    # (N, 4) the expected error of each refined edge, as a share of the box's width or height.
    spread: Array
    # (N, D) an embedding of the box's content, of unit length.
    appearance: Array

    @cached_property
    def classes(self) -> Array:
        """The likeliest class other than background."""
        return self.probabilities[:, :-1].argmax(1)

    @cached_property
    def foreground(self) -> Array:
        """The probability that the box holds an object of any class."""
        return 1 - self.probabilities[:, -1]

    @cached_property
    def confidence(self) -> Array:
        """The detection score: the likeliest class's probability times the predicted IoU."""
        return self.probabilities[:, :-1].max(1) * self.predicted_iou


@dataclass(frozen=True)
class FirstStage(Rows):
    """Region proposals with their training losses. The losses are NaN for a detector that has no first stage."""

    xyxy: Array
    objectness: Array
    cls_loss: Array
    reg_loss: Array


@dataclass(frozen=True)
class SecondStage(Rows):
    """Refined boxes with their training losses. `match` is the target that each was scored against, or -1."""

    xyxy: Array
    probabilities: Array
    match: Array
    cls_loss: Array
    reg_loss: Array


@dataclass(frozen=True)
class ImageRef:
    """An image for a detector to run on. `digest` identifies it in caches."""

    name: str
    content: Path | bytes
    digest: str
    size_wh: Size


class View(Protocol):
    """A detector's features of one image. Making a view is slow and needs no labels; querying it is fast."""

    @property
    def size_wh(self) -> Size: ...

    @property
    def nbytes(self) -> int:
        """About how much memory the view holds."""

    @property
    def detections(self) -> RoIPredictions:
        """The detector's ordinary output, after non-maximum suppression."""

    @property
    def closer(self) -> "View | None":
        """The same image at a higher resolution, if the detector takes a closer look for small objects."""

    def read(self, xyxy: Array) -> RoIPredictions:
        """Run the second stage on any boxes."""

    def objectness(self, xyxy: Array) -> Array:
        """The first stage's strongest support for each box: a proposal's objectness times its IoU squared."""

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        """The region proposals of at least that objectness, each with its loss against the targets."""

    def first_stage_of(self, targets: Targets) -> FirstStage:
        """Each target as a region proposal, with the loss of its best positive anchor."""

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Run the second stage on the boxes, and give each one's loss against the targets."""


class Detector(Protocol):
    """What every kind of detector provides. Subclass it to inherit the defaults."""

    def identify(self, name: str, image: bytes) -> ImageRef:
        """The reference to pass to `view`. Raises ImageError if the detector cannot run on this image."""
        size_wh = images.read_header(image).size_wh
        return ImageRef(name, image, digest(image), size_wh)

    def view(self, image_ref: ImageRef, fold: int) -> View:
        """The image, as seen by the part of the detector that did not train on `fold`."""

    def warm_up(self) -> None:
        """Load whatever the first view would."""
        return

    def settings(self) -> dict[str, Any]:
        """What the model folder keeps of the detector in model.json."""

    def weights(self) -> dict[str, Array]:
        """What the model folder keeps of the detector in detector.safetensors."""
