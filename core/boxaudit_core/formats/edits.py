"""A change to one label, in the terms that a format's patcher needs."""

from dataclasses import dataclass

from boxaudit_core import geometry
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import JsonPath, Label, LineLocator, Locator, Sample, XmlLocator
from boxaudit_core.records.locators import as_json_path

# The two quarter turns undo each other. Every other EXIF orientation undoes itself.
_INVERSE_ORIENTATION = {6: 8, 8: 6}


@dataclass(frozen=True)
class Edit:
    """Replaces the label `old` with `new`. With no `old` it adds a label, and with no `new` it removes one."""

    sample: Sample
    old: Label | None
    new: Label | None

    @property
    def category(self) -> str | None:
        """The class to write. None if it stays, or the label is removed."""
        if self.new is None:
            return None
        if self.old and self.old.category == self.new.category:
            return None
        return self.new.category

    @property
    def xyxy(self) -> Box | None:
        """The box to write, the way up that the file has its boxes. None if it stays, or the label is removed."""
        if self.new is None:
            return None
        if self.old and geometry.rounded(self.old.xyxy) == geometry.rounded(self.new.xyxy):
            return None
        applied = self.sample.applied_orientation
        inverse = _INVERSE_ORIENTATION.get(applied, applied)
        return geometry.rounded(geometry.oriented(self.new.xyxy, self.size_wh, inverse))

    @property
    def size_wh(self) -> Size:
        return self.sample.size_wh or (1, 1)

    @property
    def locator(self) -> Locator | None:
        """The label's locator, or its image's if the label is new. The three properties below narrow its type."""
        return self.old.locator if self.old else self.sample.locator

    @property
    def json_path(self) -> JsonPath:
        return as_json_path(self.locator)

    @property
    def xml_locator(self) -> XmlLocator:
        assert isinstance(self.locator, XmlLocator)
        return self.locator

    @property
    def line_number(self) -> int:
        assert isinstance(self.locator, LineLocator)
        return self.locator.number


def compact_number(value: float) -> float:
    """The value to two decimals. A whole one becomes an int, so that it is written without ".0"."""
    rounded = round(float(value), 2)
    return int(rounded) if rounded.is_integer() else rounded
