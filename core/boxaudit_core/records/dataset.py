"""A dataset as its files give it. Boxes are float pixels, xyxy, in the EXIF-oriented image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from boxaudit_core.geometry import Box, Size
from boxaudit_core.records.locators import Locator, place_of
from boxaudit_core.records.shapes import OtherShape, Shape

LabelId = int | str
# Whatever else the files say of an image or a label, such as its annotator: pairs of a name and a value.
Tags = tuple[tuple[str, str], ...]
Severity = Literal["error", "warning", "info"]
# A crowd of this class is a region in which no object of any class needs a label.
ANY_CLASS = ""


@dataclass(slots=True, eq=False)
class Label:
    """One annotated box.

    Treat it as frozen. It is not declared so only because that makes it five times as slow to construct.
    Equality ignores `tags` and the geometry of `shape`, but not whether there is a shape.
    """

    id: LabelId
    category: str
    xyxy: Box
    crowd: bool = False
    difficult: bool = False
    # The label file, relative to the dataset's root, and the record in it.
    file: str | None = None
    locator: Locator | None = None
    # Rule code and message for a record that its reader could not make a box of.
    fault: tuple[str, str] | None = None
    # The polygon, rotated box or mask that the box comes with, or was computed from.
    shape: Shape | None = field(default=None, repr=False)
    # A crowd's COCO segmentation, as JSON.
    mask: str | None = None
    tags: Tags = field(default=(), repr=False)

    @property
    def place(self) -> str | None:
        """The locator as text, for findings and messages."""
        return place_of(self.locator)

    @property
    def shaped(self) -> bool:
        return self.shape is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Label):
            return NotImplemented
        return self._compared_values() == other._compared_values()

    def __hash__(self) -> int:
        return hash(self._compared_values())

    def _compared_values(self) -> tuple[object, ...]:
        return (
            self.id,
            self.category,
            self.xyxy,
            self.crowd,
            self.difficult,
            self.file,
            self.locator,
            self.fault,
            self.shape is not None,
            self.mask,
        )


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of a dataset with its labels. `path` is None if the image cannot be opened."""

    name: str
    path: Path | None
    size_wh: Size | None
    labels: tuple[Label, ...]
    split: str | None = None
    # The image's ids in the label file, in a format that numbers its images.
    ids: tuple[str, ...] = ()
    # The label file that a new label would go in. If that file covers several images, the image's record in it.
    file: str | None = None
    locator: Locator | None = None
    # The EXIF orientation by which its labels were turned when they were read. 1 means not turned.
    applied_orientation: int = 1
    tags: Tags = ()
    other_shapes: tuple[OtherShape, ...] = field(default=(), compare=False, repr=False)

    @property
    def place(self) -> str | None:
        """The locator as text, for findings and messages."""
        return place_of(self.locator)


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault that a rule found, with no model."""

    code: str
    severity: Severity
    message: str
    image: str | None = None
    annotation_id: LabelId | None = None
    file: str | None = None
    place: str | None = None


@dataclass(frozen=True, slots=True)
class Dataset:
    """What a reader returns. `findings` are about files and images; `rules.screen` adds those about labels."""

    format: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    findings: tuple[Finding, ...]
    # How many things of each kind gave no label, such as "other_shapes" or "unlisted_images".
    counts: dict[str, int]
    # Class names by their id or number in the files. None if the files declare none, or disagree.
    class_ids: dict[str, str] | None = None
    # The folder that the paths of label files are relative to.
    root: Path = Path()
    # How many numbers follow the box on a YOLO line.
    keypoint_values: int = 0
    # Images in the dataset's folders that no label file covers.
    unlabelled: tuple[Path, ...] = ()
