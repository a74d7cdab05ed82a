"""Fixed rules from features to scores. They need no fit, and rank errors without giving probabilities."""

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.columns import Columns, apartness
from boxaudit_engine.methods.calibrated.faults import Fault


class LabelRules:
    def predict(self, features: Columns, fold: int) -> Array:
        """(labels, faults), where each row sums to 1."""
        refined_iou = features["settled_iou"]
        on_object = features["settled_foreground"] * ramp(refined_iou, 0.2, 0.4)
        right_class = features["settled_agreement"]
        # An object that the detector fails to see still leaves a trace in its region proposals.
        no_trace = (1 - np.minimum(features["objectness"], 1)) ** 8
        is_worse_twin = features["twin_lead"] >= 0
        overlaps_twin = ramp(features["same_class_iou"], 0.5, 0.8)

        faults = np.zeros((len(on_object), len(Fault)))
        faults[:, Fault.WRONG_CLASS] = on_object * (1 - right_class) * features["top_agreement"]
        faults[:, Fault.SHIFTED] = on_object**2 * right_class * 0.9 * ramp(refined_iou, 0.85, 0.6)
        faults[:, Fault.ON_NOTHING] = 0.95 * (1 - on_object) ** 2 * no_trace
        faults[:, Fault.DOUBLED] = 0.8 * on_object * right_class * is_worse_twin * overlaps_twin
        faults /= np.maximum(faults.sum(1, keepdims=True), 1)
        faults[:, Fault.NONE] = 1 - faults.sum(1)
        return faults


class UnmatchedRules:
    def predict(self, features: Columns, fold: int) -> Array:
        """(detections, 2): not missing, and missing."""
        objectness = np.minimum(features["objectness"], 1)
        missing = 0.99 * features["confidence"] ** 2 * objectness**0.5 * apartness(features)
        return np.column_stack([1 - missing, missing])


def ramp(values: Array, zero_at: float, one_at: float) -> Array:
    """Linear from 0 to 1 between those two values, and flat beyond them."""
    return np.clip((values - zero_at) / (one_at - zero_at), 0, 1)
