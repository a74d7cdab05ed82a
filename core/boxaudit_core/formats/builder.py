"""Collects what a reader finds into a Dataset, checking each image against what its labels declare."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from boxaudit_core import geometry, images, rules
from boxaudit_core.errors import ImageError
from boxaudit_core.formats import outlines
from boxaudit_core.formats.files import DatasetPaths
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Dataset, Finding, Label, LabelId, Locator, OtherShape, Outline, Sample, Shape, Tags
from boxaudit_core.records.locators import place_of


def declared_size(width: Any, height: Any) -> Size | None:
    """The image size that a label file states, or None if it is not two numbers."""
    try:
        return round(float(width)), round(float(height))
    except (TypeError, ValueError, OverflowError):
        return None


def faulty_label(id: LabelId, code: str, message: str, file: str | None, locator: Locator) -> Label:
    """Stands in for a record that gives no box. The rules report it as a finding with this code and message."""
    return Label(id=id, category="", xyxy=geometry.NO_BOX, file=file, locator=locator, fault=(code, message))


@dataclass(frozen=True)
class _Transform:
    """From a label file's coordinates to pixels of the upright image."""

    box: Callable[[Box], Box]
    outline: Callable[[Outline], Outline]

    def shape(self, shape: Shape) -> Shape:
        if not isinstance(shape, Outline):
            return shape
        # COCO's polygons are not checked when they are read, so this may be the first use of their points.
        return outlines.parse_shape(self.outline, shape)

    def label(self, label: Label) -> Label:
        shape = None if label.shape is None else self.shape(label.shape)
        return replace(label, xyxy=self.box(label.xyxy), shape=shape)


def _from_fractions(size_wh: Size) -> _Transform:
    return _Transform(
        box=lambda xyxy: geometry.scaled(xyxy, size_wh),
        outline=lambda outline: outlines.scaled(outline, size_wh),
    )


def _from_stored_pixels(header: images.Header) -> _Transform:
    return _Transform(
        box=lambda xyxy: geometry.oriented(xyxy, header.stored_wh, header.orientation),
        outline=lambda outline: outlines.oriented(outline, header.stored_wh, header.orientation),
    )


class DatasetBuilder:
    def __init__(self, format: str, source: DatasetPaths) -> None:
        self._format = format
        self._root = source.root
        self.samples: list[Sample] = []
        self.findings: list[Finding] = []
        self.counts: Counter[str] = Counter()
        self.unlabelled: list[Path] = []

    def add_finding(
        self, code: str, message: str, *, file: str | None, image: str | None = None, locator: Locator | None = None
    ) -> None:
        self.findings.append(rules.finding(code, message, image, file, place_of(locator)))

    def add_unreadable_file(self, message: str, *, file: str | None, image: str | None) -> None:
        self.add_finding("unreadable_labels", message, file=file, image=image)
        self.counts["unreadable_label_files"] += 1

    def count_unlisted_images(self, all_images: Iterable[Path], listed_images: Iterable[Path | None]) -> None:
        self.unlabelled = sorted(set(all_images).difference(listed_images))
        self.counts["unlisted_images"] = len(self.unlabelled)

    def add_sample(
        self,
        name: str,
        path: Path | None,
        labels: Sequence[Label],
        *,
        file: str | None,
        split: str | None,
        locator: Locator | None = None,
        declared_wh: Size | None = None,
        normalised: bool = False,
        ids: Sequence[str] = (),
        tags: Tags = (),
        other_shapes: Sequence[OtherShape] = (),
    ) -> None:
        """Add one image, and bring its boxes and shapes to pixels of the upright image.

        Args:
            path: The image file, or None if none was found.
            declared_wh: The image's size according to the label file.
            normalised: Whether the coordinates are fractions of the image's width and height.
        """
        header = self._read_header(name, path, file)
        transform = None
        applied_orientation = 1
        if header is None:
            path = None
            size_wh = declared_wh if declared_wh and min(declared_wh) > 0 else None
        else:
            size_wh = header.size_wh
            if normalised:
                transform = _from_fractions(size_wh)
            elif declared_wh == header.stored_wh and declared_wh != size_wh:
                applied_orientation = header.orientation
                transform = _from_stored_pixels(header)
                message = "The labels were drawn without the image's EXIF rotation, and were turned to match it."
                self.add_finding("labels_unrotated", message, file=file, image=name)
            elif declared_wh and declared_wh != size_wh:
                message = "Declared as {} x {}, but the image is {} x {}.".format(*declared_wh, *size_wh)
                self.add_finding("size_mismatch", message, file=file, image=name)

        if transform is not None:
            labels = [transform.label(label) for label in labels]
            other_shapes = [replace(other, shape=transform.shape(other.shape)) for other in other_shapes]
        sample = Sample(
            name=name,
            path=path,
            size_wh=size_wh,
            labels=tuple(labels),
            split=split,
            ids=tuple(ids),
            file=file,
            locator=locator,
            applied_orientation=applied_orientation,
            tags=tags,
            other_shapes=tuple(other_shapes),
        )
        self.samples.append(sample)

    def build(self, declared_classes: Iterable[tuple[str, str]] = ()) -> Dataset:
        """`declared_classes` are the (id, name) pairs that the files list. Classes that only labels use follow them."""
        declared = [(id, name) for id, name in dict.fromkeys(declared_classes) if name]
        declared_names = [name for _, name in declared]
        used_names = {label.category for sample in self.samples for label in sample.labels} - {""}
        class_ids = dict(declared)
        ids_are_unambiguous = len(class_ids) == len(declared)
        return Dataset(
            format=self._format,
            classes=tuple(dict.fromkeys([*declared_names, *sorted(used_names)])),
            samples=_with_unique_names(self.samples),
            findings=tuple(self.findings),
            counts={kind: count for kind, count in self.counts.items() if count},
            class_ids=class_ids if class_ids and ids_are_unambiguous else None,
            root=self._root,
            unlabelled=tuple(self.unlabelled),
        )

    def _read_header(self, name: str, path: Path | None, file: str | None) -> images.Header | None:
        if path is None:
            message = "No image file, or more than one, fits this name."
            self.add_finding("image_missing", message, file=file, image=name)
            return None
        try:
            return images.read_header(path)
        except ImageError as error:
            self.add_finding("image_unreadable", str(error), file=file, image=name)
            return None


def _with_unique_names(samples: Sequence[Sample]) -> tuple[Sample, ...]:
    """Proposals and fixes find their image by its name, so no two may share one."""
    samples = _prefix_repeated_names(samples, lambda sample: sample.file)
    samples = _prefix_repeated_names(samples, lambda sample: sample.place)
    return tuple(samples)


def _prefix_repeated_names(samples: Sequence[Sample], prefix_of: Callable[[Sample], str | None]) -> list[Sample]:
    uses = Counter(sample.name for sample in samples)
    return [
        replace(sample, name=f"{prefix_of(sample)}:{sample.name}") if uses[sample.name] > 1 else sample
        for sample in samples
    ]
