"""Scores for a detector that no dataset has calibrated. They rank errors, but are not probabilities."""

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.features import Columns, apartness
from boxaudit_engine.methods.calibrated.synthetic_errors import FAULTS


class LabelRules:
    def judge(self, clues: Columns, fold: int) -> Array:
        there = clues["settled_foreground"] * _ramp(clues["settled_iou"], 0.2, 0.4)
        agreed = clues["settled_agreement"]
        # An object that the detector fails to see still leaves a trace in its proposals.
        untraced = (1 - np.minimum(clues["objectness"], 1)) ** 8
        chances = {
            "wrong_class": there * (1 - agreed) * clues["top_agreement"],
            "misplaced": there**2 * agreed * 0.9 * _ramp(clues["settled_iou"], 0.85, 0.6),
            "spurious": 0.95 * (1 - there) ** 2 * untraced,
            "doubled": 0.8 * there * agreed * (clues["twin_lead"] >= 0) * _ramp(clues["same_class_iou"], 0.5, 0.8),
        }
        faults = np.column_stack([chances.get(fault, 0 * there) for fault in FAULTS])
        faults /= np.maximum(faults.sum(1, keepdims=True), 1)
        faults[:, 0] = 1 - faults.sum(1)
        return faults


class UnclaimedRules:
    def judge(self, clues: Columns, fold: int) -> Array:
        missing = 0.99 * clues["confidence"] ** 2 * np.minimum(clues["objectness"], 1) ** 0.5 * apartness(clues)
        return np.column_stack([1 - missing, missing])


def _ramp(values: Array, zero_at: float, one_at: float) -> Array:
    return np.clip((values - zero_at) / (one_at - zero_at), 0, 1)
