"""Edits to YOLO and KITTI files, which have a line for each label."""

from collections.abc import Callable, Sequence

from boxaudit_core import geometry
from boxaudit_core.formats import kitti
from boxaudit_core.formats.text.splices import Edit
from boxaudit_core.records import Dataset

# KITTI's values for what is not known, around the box.
_BLANK_KITTI = "_ 0.00 0 -10 0 0 0 0 -1 -1 -1 -1000 -1000 -1000 -10"


def patch_yolo(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    numbers = {name: number for number, name in (dataset.class_ids or {}).items()}
    # Ultralytics takes every line of a file for a polygon if one is.
    polygons = any(label.shaped for label in edits[0].sample.labels)

    def rewritten(line: str | None, edit: Edit) -> str:
        number, *values = line.split() if line else ["0"] * (5 + dataset.keypoint_values)
        if xyxy := edit.xyxy:
            x1, y1, x2, y2 = geometry.scaled(xyxy, [1 / side for side in edit.size_wh])
            if edit.old.shaped if edit.old else polygons:
                values = [f"{value:.6f}" for value in (x1, y1, x2, y1, x2, y2, x1, y2)]
            else:
                values[:4] = [f"{value:.6f}" for value in ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)]
        return " ".join([number if edit.category is None else numbers[edit.category], *values])

    return _patch_lines(data, edits, rewritten)


def patch_kitti(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    def rewritten(line: str | None, edit: Edit) -> str:
        category, before, box, after = kitti.fields_of(line or _BLANK_KITTI)
        if xyxy := edit.xyxy:
            box = "".join(f" {value:.2f}" for value in xyxy)
        return f"{edit.category or category}{before}{box}{after}"

    return _patch_lines(data, edits, rewritten)


def _patch_lines(data: bytes, edits: Sequence[Edit], rewritten: Callable[[str | None, Edit], str]) -> bytes:
    text = data.decode()
    mark, newline = "\ufeff" * text.startswith("\ufeff"), "\r\n" if "\r\n" in text else "\n"
    lines, added = text.removeprefix(mark).splitlines(keepends=True), []
    for edit in edits:
        if edit.old:
            line = lines[index := edit.numbers[0] - 1]
            lines[index] = line.replace(line.strip(), rewritten(line.strip(), edit)) if edit.new else ""
        else:
            added.append(rewritten(None, edit) + newline)
    kept = "".join(lines)
    open_ended = bool(added and kept) and not kept.endswith(("\n", "\r"))
    return (mark + kept + newline * open_ended + "".join(added)).encode()
