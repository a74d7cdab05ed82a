"""Collects what a reader finds into a Dataset, checking each image against what its labels declare."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from boxaudit_core import geometry, images
from boxaudit_core.errors import ImageError
from boxaudit_core.records import Dataset, Finding, Label, Sample, Size
from boxaudit_core.rules import finding


def declared_size(width: Any, height: Any) -> Size | None:
    try:
        return round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None


class Builder:
    def __init__(self, format: str) -> None:
        self.format = format
        self.samples: list[Sample] = []
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()

    def note(self, code: str, message: str, image: str | None, file: str | None, place: str | None = None) -> None:
        self.findings.append(finding(code, message, image, file, place))

    def add(
        self,
        name: str,
        path: Path | None,
        labels: Sequence[Label],
        *,
        file: str | None,
        split: str | None,
        declared_wh: Size | None = None,
        fractions: bool = False,
    ) -> None:
        """Add one image. With `fractions`, the boxes are shares of its width and height."""
        header = self._header(name, path, file)
        size_wh = header.size_wh if header else declared_wh if declared_wh and min(declared_wh) > 0 else None
        if header and fractions:
            labels = [replace(label, xyxy=geometry.scaled(label.xyxy, header.size_wh)) for label in labels]
        elif header and declared_wh == header.stored_wh != size_wh:
            turn = header.stored_wh, header.orientation
            labels = [replace(label, xyxy=geometry.oriented(label.xyxy, *turn)) for label in labels]
            message = "The labels were drawn without the image's EXIF rotation, and were turned to match it."
            self.note("labels_unrotated", message, name, file)
        elif header and declared_wh and declared_wh != size_wh:
            message = "Declared as {} x {}, but the image is {} x {}.".format(*declared_wh, *header.size_wh)
            self.note("size_mismatch", message, name, file)
        self.samples.append(Sample(name, path if header else None, size_wh, tuple(labels), split))

    def finish(self, declared_classes: Iterable[str] = ()) -> Dataset:
        used = {label.category for sample in self.samples for label in sample.labels}
        classes = tuple(name for name in dict.fromkeys([*declared_classes, *sorted(used)]) if name)
        return Dataset(self.format, classes, tuple(self.samples), tuple(self.findings), dict(+self.counts))

    def _header(self, name: str, path: Path | None, file: str | None) -> images.Header | None:
        if path is None:
            self.note("image_missing", "No image file, or more than one, fits this name.", name, file)
            return None
        try:
            return images.read_header(path)
        except ImageError as error:
            self.note("image_unreadable", str(error), name, file)
            return None
