"""Faults that show with no model, and which labels are fit to be put before one."""

import math
from collections.abc import Sequence

from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Dataset, Finding, Label, Severity
from boxaudit_core.runtime.gc import no_garbage_collection

# An error keeps its label from the model, or leaves its image unchecked.
SEVERITIES: dict[str, Severity] = {
    "malformed_box": "error",
    "pixel_values": "error",
    "negative_size": "error",
    "no_area": "error",
    "outside_image": "error",
    "duplicate_label": "error",
    "unknown_class": "error",
    "unknown_image": "error",
    "malformed_record": "error",
    "unreadable_labels": "error",
    "image_missing": "error",
    "image_unreadable": "error",
    "image_refused": "error",
    "no_predictions": "error",
    "no_label_file": "error",
    "classes_reordered": "error",
    "leakage": "error",
    "partly_outside": "warning",
    "duplicate_id": "warning",
    "size_mismatch": "warning",
    "split_missing": "warning",
    "labels_unrotated": "info",
}
# Exporters round, and count from 0 or from 1, so a box may overhang by this many pixels unremarked.
OVERHANG = 1.5


def finding(
    code: str, message: str, image: str | None = None, file: str | None = None, place: str | None = None
) -> Finding:
    return Finding(code, SEVERITIES[code], message, image, None, file, place)


def label_finding(code: str, message: str, image: str, label: Label) -> Finding:
    return Finding(code, SEVERITIES[code], message, image, label.id, label.file, label.place)


def screen(labels: Sequence[Label], size_wh: Size | None, image: str) -> tuple[list[int], list[Finding]]:
    """The positions of the labels that a model can use, and what is wrong with any label."""
    usable, findings = list[int](), list[Finding]()
    seen: dict[tuple[object, ...], Label] = {}
    w, h = size_wh or (0, 0)
    for position, label in enumerate(labels):
        x1, y1, x2, y2 = label.xyxy
        plainly_sound = 0 <= x1 < x2 - 1 and 0 <= y1 < y2 - 1 and x2 <= w and y2 <= h
        fault = label.fault or (None if plainly_sound else _box_fault(label.xyxy, size_wh))
        if size_wh and not (fault and SEVERITIES[fault[0]] == "error"):
            # To a hundredth of a pixel, and several times quicker than rounding to two digits.
            key = label.category, label.crowd, round(100 * x1), round(100 * y1), round(100 * x2), round(100 * y2)
            first = seen.setdefault(key, label)
            if len(seen) > len(usable):
                usable.append(position)
            else:
                fault = "duplicate_label", f"The same class and box as label {first.id}."
        if fault:
            findings.append(label_finding(*fault, image, label))
    return usable, findings


@no_garbage_collection()
def all_findings(dataset: Dataset) -> list[Finding]:
    about_labels = (screen(sample.labels, sample.size_wh, sample.name)[1] for sample in dataset.samples)
    return [*dataset.findings, *(found for findings in about_labels for found in findings)]


def _box_fault(xyxy: Box, size_wh: Size | None) -> tuple[str, str] | None:
    x1, y1, x2, y2 = xyxy
    if not math.isfinite(100 * (abs(x1) + abs(y1) + abs(x2) + abs(y2))):
        return "malformed_box", "The box has a value that is not a finite number."
    if x2 < x1 or y2 < y1:
        return "negative_size", f"The box is {x2 - x1:g} wide and {y2 - y1:g} high."
    if min(x2 - x1, y2 - y1) < (0.01 if size_wh else 1e-9):
        return "no_area", f"The box is {x2 - x1:g} wide and {y2 - y1:g} high."
    if size_wh is None:
        return None
    w, h = size_wh
    if min(x2, y2, w - x1, h - y1) < 0.01:
        return "outside_image", f"The box lies outside the {w} x {h} image."
    if (overhang := max(-x1, -y1, x2 - w, y2 - h)) > OVERHANG:
        return "partly_outside", f"The box reaches {overhang:.0f} px past the edge of the {w} x {h} image."
    return None
