"""Runs one of the paper's methods. They only rank boxes, so the type of each error is worked out here."""

import numpy as np

from boxaudit_core.geometry import Array, best_match, iou, paired_iou
from boxaudit_core.records import ErrorType, Method, Thresholds
from boxaudit_engine.evidence import Targets, View
from boxaudit_engine.methods import baselines
from boxaudit_engine.methods.loss import BoxLosses, inspect_losses
from boxaudit_engine.methods.suspects import Suspect

# From this overlap, two boxes are about the same object.
NEAR_IOU = 0.3
# A label that overlaps its refined box this much is well placed.
WELL_PLACED_IOU = 0.75


def by_loss(view: View, targets: Targets, thresholds: Thresholds) -> baselines.Ranked:
    boxes = inspect_losses(view, targets, thresholds)
    return boxes, boxes.total


PAPER_METHODS = {
    "loss": by_loss,
    "score": baselines.by_detection_score,
    "entropy": baselines.by_entropy,
    "pd": baselines.by_probability_differential,
}


def by_paper_method(method: Method, view: View, targets: Targets, thresholds: Thresholds) -> list[Suspect]:
    """A suspect for each ranked box. Of several boxes about one label, only the best is kept."""
    boxes, scores = PAPER_METHODS[method](view, targets, thresholds)
    as_labelled = view.read(targets.xyxy)
    refined = view.read(view.read(as_labelled.refined).refined)
    refined_iou = paired_iou(targets.xyxy, refined.xyxy)

    suspects = []
    reported = set()
    for row, target in enumerate(_target_of_each(boxes, targets, refined_iou).tolist()):
        error_type: ErrorType
        if target in reported:
            continue
        if target < 0:
            error_type = "missing"
            xyxy = boxes.xyxy[[row]]
            probabilities = boxes.probabilities[row]
            predicted_class = int(probabilities[:-1].argmax())
        else:
            reported.add(target)
            xyxy = refined.xyxy[[target]]
            probabilities = refined.probabilities[target]
            predicted_class = int(refined.classes[target])
            if probabilities[-1] > 0.5 or refined_iou[target] < NEAR_IOU:
                error_type = "spurious"
                probabilities = as_labelled.probabilities[target]
            elif predicted_class == targets.classes[target]:
                error_type = "misplaced"
            else:
                error_type = "wrong_class"
        suspect = Suspect(
            target=None if target < 0 else target,
            type=error_type,
            score=float(scores[row]),
            boxes=xyxy,
            predicted_class=predicted_class,
            probabilities=probabilities,
            terms=boxes.terms[row],
        )
        suspects.append(suspect)
    return suspects


def _target_of_each(boxes: BoxLosses, targets: Targets, refined_iou: Array) -> Array:
    """The target that each box is about, or -1. An unmatched box near a badly placed label is about that label."""
    badly_placed = refined_iou < WELL_PLACED_IOU
    nearest, overlap = best_match(iou(boxes.xyxy, targets.xyxy) * badly_placed)
    nearest = np.where(overlap >= NEAR_IOU, nearest, -1)
    return np.where(boxes.target >= 0, boxes.target, nearest)
