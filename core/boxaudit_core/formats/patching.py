"""Changes records inside a label file, and leaves every other byte as it was."""

from collections.abc import Sequence

from boxaudit_core.formats import json_formats, line_formats, xml_formats
from boxaudit_core.formats.text.splices import Edit
from boxaudit_core.records import Dataset

_PATCHERS = {
    "coco": json_formats.patch_coco,
    "bdd100k": json_formats.patch_bdd100k,
    "labelme": json_formats.patch_labelme,
    "label-studio": json_formats.patch_label_studio,
    "voc": xml_formats.patch_voc,
    "cvat": xml_formats.patch_cvat,
    "yolo": line_formats.patch_yolo,
    "kitti": line_formats.patch_kitti,
}


def patched(data: bytes, edits: Sequence[Edit], dataset: Dataset) -> bytes:
    """One of the dataset's label files after the edits, which must all be to that file."""
    return _PATCHERS[dataset.format](data, edits, dataset)
