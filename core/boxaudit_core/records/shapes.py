"""The geometry that label files hold besides upright boxes.

A shape may share its lists with the parsed label file, since a copy would double the memory that a large file takes.
Never change them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from boxaudit_core.records.locators import Locator

OutlineKind = Literal["polygon", "rotated_box", "ellipse", "polyline", "points", "cuboid"]
MaskEncoding = Literal["coco", "cvat", "label-studio", "labelme"]


@dataclass(frozen=True, slots=True)
class Outline:
    """A shape that is given by points, in the same coordinates as the boxes of its image.

    Each part is a flat list: x, y, x, y... A polygon may have several. A rotated box is its four corners in order,
    and an ellipse is the four corners of the rotated box around it. No rule checks the points.
    """

    kind: OutlineKind
    parts: Sequence[Sequence[float]] = field(hash=False)


@dataclass(frozen=True, slots=True)
class Mask:
    """A pixel mask, still in the encoding of its format. It is not turned with the boxes for an EXIF orientation."""

    encoding: MaskEncoding
    # The part of the record that holds the mask with its size or position.
    data: dict[str, Any] = field(hash=False, repr=False)


@dataclass(frozen=True, slots=True)
class UnknownShape:
    """A shape of a kind that its reader does not know, or whose geometry is malformed."""

    record: Any = field(hash=False, repr=False)


Shape = Outline | Mask | UnknownShape


@dataclass(frozen=True, slots=True)
class OtherShape:
    """An annotation that gives no box, such as a point or a line. It is not a label, and is not audited."""

    category: str
    shape: Shape
    locator: Locator
