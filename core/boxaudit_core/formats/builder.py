"""Collects what a reader finds into a Dataset, checking each image against what its labels declare."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from boxaudit_core import geometry, images
from boxaudit_core.errors import ImageError
from boxaudit_core.formats.files import DatasetPaths
from boxaudit_core.geometry import Size
from boxaudit_core.records import Dataset, Finding, Label, LabelId, Sample, Tags
from boxaudit_core.rules import finding


def declared_size(width: Any, height: Any) -> Size | None:
    try:
        return round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None


def plain_id(id: Any, position: int) -> LabelId:
    """A record's own id as a whole number or text, or else its position."""
    if type(id) in (int, str):
        return id
    return position if id is None else str(int(id) if isinstance(id, float) and id.is_integer() else id)


def tags_in(record: Any, but: Container[str] = ()) -> Tags:
    """A record's plain values, and those of the records in it such as `attributes`. A list of words is one value."""
    found: dict[str, str] = {}
    for name, value in record.items() if isinstance(record, dict) else ():
        if name not in but:
            for key, one in value.items() if isinstance(value, dict) else [(name, value)]:
                text = ", ".join(one) if isinstance(one, list) and all(type(v) is str for v in one) else one
                if isinstance(text, str | int) and 0 < len(str(text)) <= 200:
                    found[str(key)] = str(text)
    return tuple(found.items())


class Builder:
    def __init__(self, format: str, source: DatasetPaths) -> None:
        self.format, self._root = format, source.root
        self.samples: list[Sample] = []
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.unlabelled: list[Path] = []

    def note(self, code: str, message: str, image: str | None, file: str | None, place: str | None = None) -> None:
        self.findings.append(finding(code, message, image, file, place))

    def unreadable(self, message: str, image: str | None, file: str | None) -> None:
        self.note("unreadable_labels", message, image, file)
        self.counts["unreadable_label_files"] += 1

    def unlisted(self, images: Iterable[Path], listed: Iterable[Path | None]) -> None:
        self.unlabelled = sorted({*images}.difference(listed))
        self.counts["unlisted_images"] = len(self.unlabelled)

    def add(
        self,
        name: str,
        path: Path | None,
        labels: Sequence[Label],
        *,
        file: str | None,
        split: str | None,
        place: str | None = None,
        declared_wh: Size | None = None,
        fractions: bool = False,
        ids: Sequence[str] = (),
        tags: Tags = (),
    ) -> None:
        """Add one image. With `fractions`, the boxes are shares of its width and height."""
        header, turned = self._header(name, path, file), 1
        size_wh = header.size_wh if header else declared_wh if declared_wh and min(declared_wh) > 0 else None
        if header and fractions:
            labels = [replace(label, xyxy=geometry.scaled(label.xyxy, header.size_wh)) for label in labels]
        elif header and declared_wh == header.stored_wh != size_wh:
            stored_wh, turned = header.stored_wh, header.orientation
            labels = [replace(label, xyxy=geometry.oriented(label.xyxy, stored_wh, turned)) for label in labels]
            message = "The labels were drawn without the image's EXIF rotation, and were turned to match it."
            self.note("labels_unrotated", message, name, file)
        elif header and declared_wh and declared_wh != size_wh:
            message = "Declared as {} x {}, but the image is {} x {}.".format(*declared_wh, *header.size_wh)
            self.note("size_mismatch", message, name, file)
        where = tuple(ids), file, place, turned, tags
        self.samples.append(Sample(name, path if header else None, size_wh, tuple(labels), split, *where))

    def finish(self, declared_classes: Iterable[tuple[str, str]] = ()) -> Dataset:
        """Each declared class comes as its id and its name."""
        declared = [pair for pair in dict.fromkeys(declared_classes) if pair[1]]
        used = {label.category for sample in self.samples for label in sample.labels}
        classes = tuple(name for name in dict.fromkeys([*(name for _, name in declared), *sorted(used)]) if name)
        class_ids = dict(declared) if declared and len(dict(declared)) == len(declared) else None
        found = self._named_apart(), tuple(self.findings), dict(+self.counts)
        return Dataset(self.format, classes, *found, class_ids, self._root, unlabelled=tuple(self.unlabelled))

    def _named_apart(self) -> tuple[Sample, ...]:
        """Proposals and fixes find their image by its name, so no two may share one."""
        samples = self.samples
        for prefix in (lambda sample: sample.file, lambda sample: sample.place):
            uses = Counter(sample.name for sample in samples)
            if len(uses) < len(samples):
                samples = [replace(s, name=f"{prefix(s)}:{s.name}") if uses[s.name] > 1 else s for s in samples]
        return tuple(samples)

    def _header(self, name: str, path: Path | None, file: str | None) -> images.Header | None:
        if path is None:
            self.note("image_missing", "No image file, or more than one, fits this name.", name, file)
            return None
        try:
            return images.read_header(path)
        except ImageError as error:
            self.note("image_unreadable", str(error), name, file)
            return None
