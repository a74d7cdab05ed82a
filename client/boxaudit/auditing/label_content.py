"""What is compared to tell whether a label has been edited."""

from boxaudit_core.geometry import Box
from boxaudit_core.records import Label

LabelContent = tuple[Box, str, bool, bool, tuple[str, str] | None]


def label_content(label: Label) -> LabelContent:
    """What the label says about its object, box first.

    Its id and its place in its file are left out, since editing other labels can change them.
    """
    return label.xyxy, label.category, label.crowd, label.difficult, label.fault
