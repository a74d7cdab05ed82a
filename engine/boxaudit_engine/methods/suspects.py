"""What a method returns for one image, and the paper's methods' way of naming each box's fault."""

from dataclasses import dataclass

import numpy as np

from boxaudit_core.geometry import Array, best_match, iou, paired_iou
from boxaudit_core.records import ErrorType, Method, Thresholds
from boxaudit_engine.evidence import Targets, View
from boxaudit_engine.methods import baselines
from boxaudit_engine.methods.loss import inspect_losses

# An unmatched box this close to a label is about that label, unless the label fits its own object.
NEAR_IOU = 0.3
FITS_IOU = 0.75


@dataclass(frozen=True)
class Suspect:
    """`target` is None for an unlabelled object. `boxes` are where the model sees objects of class `seen`.

    `twin` is the other label on the same object, where that is what makes this one spurious.
    """

    target: int | None
    type: ErrorType
    score: float
    boxes: Array
    seen: int
    probabilities: Array
    terms: Array
    twin: int | None = None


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
    (boxes, scores), given = PAPER_METHODS[method](view, targets, thresholds), view.read(targets.xyxy)
    settled = view.read(view.read(given.refined).refined)
    adrift = paired_iou(targets.xyxy, settled.xyxy) < FITS_IOU
    nearest, overlap = best_match(iou(boxes.xyxy, targets.xyxy) * adrift)
    about = np.where(boxes.target >= 0, boxes.target, np.where(overlap >= NEAR_IOU, nearest, -1))
    suspects, named = [], set()
    for row, target in enumerate(about.tolist()):
        score, terms = float(scores[row]), boxes.terms[row]
        if target < 0:
            p = boxes.probabilities[row]
            suspects.append(Suspect(None, "missing", score, boxes.xyxy[[row]], int(p[:-1].argmax()), p, terms))
        elif target not in named:
            named.add(target)
            p, seen = settled.probabilities[target], int(settled.classes[target])
            kind: ErrorType = "misplaced" if seen == targets.classes[target] else "wrong_class"
            if p[-1] > 0.5 or paired_iou(targets.xyxy[target], settled.xyxy[target]) < NEAR_IOU:
                kind, p = "spurious", given.probabilities[target]
            suspects.append(Suspect(target, kind, score, settled.xyxy[[target]], seen, p, terms))
    return suspects
