"""YOLO: one text file for each image, with a class number and fractions of the image on each line."""

from boxaudit_core.formats.yolo.labels import MAX_FRACTION, patch, read
from boxaudit_core.formats.yolo.layout import LABEL_LINE, defining_files, may_hold_labels, names_nearby

__all__ = ["LABEL_LINE", "MAX_FRACTION", "defining_files", "may_hold_labels", "names_nearby", "patch", "read"]
