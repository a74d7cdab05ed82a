"""What every method returns for one image."""

from dataclasses import dataclass

from boxaudit_core.geometry import Array
from boxaudit_core.records import ErrorType


@dataclass(frozen=True)
class Suspect:
    """One suspected error, in the detector's terms. `explaining.explain` turns it into a proposal."""

    # The index of the suspect label among the targets, or None for an unlabelled object.
    target: int | None
    type: ErrorType
    score: float
    # (K, 4) where the model sees the object. There are several if one label is drawn around several objects.
    boxes: Array
    predicted_class: int
    # (C + 1,) with background last.
    probabilities: Array
    # (4,) rpn_cls, rpn_reg, roi_cls and roi_reg.
    terms: Array
    # Another target on the same object, where that is what makes this one spurious.
    twin: int | None = None
