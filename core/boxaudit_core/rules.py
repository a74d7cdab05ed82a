"""Rule-based checks of labels. They need no model, and decide which labels are valid input for one."""

import math
from collections.abc import Sequence

from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Dataset, Finding, Label, Severity
from boxaudit_core.runtime.gc import no_garbage_collection

# A label with an error is not shown to the model, and an image with one is not checked.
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
# Exporters round, and count from 0 or from 1, so a box may reach this many pixels past the edge without a warning.
MAX_OVERHANG = 1.5
# Boxes are rounded to a hundredth of a pixel, so a shorter side would vanish.
_MIN_SIDE_PIXELS = 0.01
# If the image's size is unknown, the coordinates may still be normalised, and a tiny side may be real.
_MIN_SIDE_NORMALISED = 1e-9


def finding(
    code: str, message: str, image: str | None = None, file: str | None = None, place: str | None = None
) -> Finding:
    """Make a finding about a file or an image, with the severity of its code."""
    return Finding(code=code, severity=SEVERITIES[code], message=message, image=image, file=file, place=place)


def label_finding(code: str, message: str, image: str, label: Label) -> Finding:
    """Make a finding about one label, with the severity of its code."""
    return Finding(
        code=code,
        severity=SEVERITIES[code],
        message=message,
        image=image,
        annotation_id=label.id,
        file=label.file,
        place=label.place,
    )


def screen(labels: Sequence[Label], size_wh: Size | None, image: str) -> tuple[list[int], list[Finding]]:
    """Check the labels of one image.

    Returns the positions of the labels that a model can use, and a finding for each label with a fault.
    If the image's size is unknown, no label is usable.
    """
    usable: list[int] = []
    findings: list[Finding] = []
    first_position_of: dict[tuple[object, ...], int] = {}
    w, h = size_wh or (0, 0)
    for position, label in enumerate(labels):
        x1, y1, x2, y2 = label.xyxy
        fault = label.fault
        # A fast path, since nearly every box is inside the image and more than a pixel wide and high.
        is_clearly_valid = 0 <= x1 < x2 - 1 and 0 <= y1 < y2 - 1 and x2 <= w and y2 <= h
        if not fault and not is_clearly_valid:
            fault = _box_fault(label.xyxy, size_wh)

        has_error = fault and SEVERITIES[fault[0]] == "error"
        if size_wh and not has_error:
            # Compare in hundredths of a pixel. round(100 * x) is several times faster than round(x, 2).
            key = label.category, label.crowd, round(100 * x1), round(100 * y1), round(100 * x2), round(100 * y2)
            first_position = first_position_of.setdefault(key, position)
            if first_position == position:
                usable.append(position)
            else:
                fault = "duplicate_label", f"The same class and box as label {labels[first_position].id}."

        if fault:
            code, message = fault
            findings.append(label_finding(code, message, image, label))
    return usable, findings


@no_garbage_collection()
def all_findings(dataset: Dataset) -> list[Finding]:
    """The dataset's findings about files and images, followed by those about its labels."""
    findings = list(dataset.findings)
    for sample in dataset.samples:
        _, label_findings = screen(sample.labels, sample.size_wh, sample.name)
        findings += label_findings
    return findings


def _box_fault(xyxy: Box, size_wh: Size | None) -> tuple[str, str] | None:
    """The code and message of the first rule that the box breaks, or None."""
    x1, y1, x2, y2 = xyxy
    # The factor also catches values that would overflow when `screen` converts them to hundredths of a pixel.
    if not math.isfinite(100 * (abs(x1) + abs(y1) + abs(x2) + abs(y2))):
        return "malformed_box", "The box has a value that is not a finite number."
    if x2 < x1 or y2 < y1:
        return "negative_size", f"The box is {x2 - x1:g} wide and {y2 - y1:g} high."
    min_side = _MIN_SIDE_PIXELS if size_wh else _MIN_SIDE_NORMALISED
    if min(x2 - x1, y2 - y1) < min_side:
        return "no_area", f"The box is {x2 - x1:g} wide and {y2 - y1:g} high."
    if size_wh is None:
        return None

    w, h = size_wh
    if min(x2, y2, w - x1, h - y1) < _MIN_SIDE_PIXELS:
        return "outside_image", f"The box lies outside the {w} x {h} image."
    overhang = max(-x1, -y1, x2 - w, y2 - h)
    if overhang > MAX_OVERHANG:
        return "partly_outside", f"The box reaches {overhang:.0f} px past the edge of the {w} x {h} image."
    return None
