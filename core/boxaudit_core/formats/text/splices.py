"""An edit to a label, and the cuts in a file's bytes that carry it out."""

import re
from dataclasses import dataclass

from boxaudit_core import geometry
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Label, Sample


@dataclass(frozen=True)
class Edit:
    """With no `old` it adds a label, and with no `new` it removes one."""

    sample: Sample
    old: Label | None
    new: Label | None

    @property
    def category(self) -> str | None:
        """The class to write, if any."""
        return self.new.category if self.new and (not self.old or self.old.category != self.new.category) else None

    @property
    def xyxy(self) -> Box | None:
        """The box to write, if any, turned as the file has it."""
        if not self.new or (self.old and geometry.rounded(self.old.xyxy) == geometry.rounded(self.new.xyxy)):
            return None
        undo = {6: 8, 8: 6}.get(self.sample.turned, self.sample.turned)
        return geometry.rounded(geometry.oriented(self.new.xyxy, self.size_wh, undo))

    @property
    def size_wh(self) -> Size:
        return self.sample.size_wh or (1, 1)

    @property
    def place(self) -> str:
        """The label's, or for a new one its image's."""
        return (self.old.place if self.old else self.sample.place) or ""

    @property
    def numbers(self) -> list[int]:
        """Those in a place such as "image 3, box 2"."""
        return [int(digits) for digits in re.findall(r"\d+", self.place)]


def short(value: float) -> float:
    """Without a needless .0."""
    return int(rounded) if (rounded := round(float(value), 2)).is_integer() else rounded


class Splices:
    def __init__(self, data: bytes) -> None:
        self.data, self._cuts = data, list[tuple[int, int, bytes]]()

    def put(self, start: int, end: int, new: bytes) -> None:
        self._cuts.append((start, end, new))

    def result(self) -> bytes:
        parts, done = [], 0
        for start, end, new in sorted(self._cuts, key=lambda cut: cut[:2]):
            if start < done:
                raise ValueError("two changes overlap")
            parts += [self.data[done:start], new]
            done = end
        return b"".join([*parts, self.data[done:]])
