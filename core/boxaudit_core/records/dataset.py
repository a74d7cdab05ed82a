"""A dataset as its files give it. Boxes are float pixels, xyxy, in the EXIF-oriented image."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from boxaudit_core.geometry import Box, Size

LabelId = int | str
# Whatever else the files say of an image or a label, such as its annotator: pairs of a name and a value.
Tags = tuple[tuple[str, str], ...]
Severity = Literal["error", "warning", "info"]
# A crowd of this class is a region in which nothing needs a label.
ANY_CLASS = ""


@dataclass(slots=True, unsafe_hash=True)
class Label:
    """Never changed once it is read. It is not frozen only because that makes it five times as slow to make."""

    id: LabelId
    category: str
    xyxy: Box
    crowd: bool = False
    difficult: bool = False
    file: str | None = None
    place: str | None = None
    # Rule code and message for a record that its reader could not make a box of.
    fault: tuple[str, str] | None = None
    # Whether the box comes with, or from, a mask, a polygon or a rotation.
    shaped: bool = False
    # A crowd's COCO segmentation, as JSON.
    mask: str | None = None
    tags: Tags = field(default=(), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of a dataset with its labels. `path` is None if the image cannot be opened."""

    name: str
    path: Path | None
    size_wh: Size | None
    labels: tuple[Label, ...]
    split: str | None = None
    # What the label files call it, in a format that numbers its images.
    ids: tuple[str, ...] = ()
    # Where a new label would go.
    file: str | None = None
    place: str | None = None
    # The EXIF orientation by which its labels were turned when they were read.
    turned: int = 1
    tags: Tags = ()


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
    """`findings` are about files and images; `rules.screen` adds those about labels."""

    format: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    findings: tuple[Finding, ...]
    counts: dict[str, int]
    # Each class by its id or number in the files, where they agree on that.
    class_ids: dict[str, str] | None = None
    # The folder that label files are named from.
    root: Path = Path()
    # How many numbers follow the box on a YOLO line.
    keypoint_values: int = 0
    # Images among the others of which no label file says anything.
    unlabelled: tuple[Path, ...] = ()
