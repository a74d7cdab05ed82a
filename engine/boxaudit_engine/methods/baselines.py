"""The baselines of Schubert et al., section 3.2: detection score, entropy and probability differential."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from boxaudit_core.geometry import Array, iou, nms
from boxaudit_core.records import Thresholds
from boxaudit_engine.evidence import Targets, View
from boxaudit_engine.methods.loss import BoxLosses, label_losses, proposal_losses

# A prediction speaks for a label from this overlap, at which training would assign it.
ASSIGNED_IOU = 0.5
Ranked = tuple[BoxLosses, Array]


def by_detection_score(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    """A detection that agrees with a label, in class and place, is no sign of an error, and scores 0."""
    boxes, scores = _survivors(view, targets, thresholds, lambda s: s, lambda p: p[:, :-1].max(1))
    same_class = boxes.probabilities[:, :-1].argmax(1)[:, None] == targets.classes
    scores = scores * ~((iou(boxes.xyxy, targets.xyxy) >= thresholds.match_iou) & same_class).any(1)
    order = np.argsort(-scores, kind="stable")
    return boxes[order], scores[order]


def by_entropy(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    return _survivors(view, targets, thresholds, lambda s: entropy(np.column_stack([s, 1 - s])), entropy)


def by_probability_differential(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    """Hu et al.'s score for each label. It is 1/2 where no prediction overlaps the label."""
    proposals = view.first_stage(targets, 0).xyxy
    assigned = iou(targets.xyxy, proposals) >= ASSIGNED_IOU
    classes, assigned = view.read(proposals[assigned.any(0)]).probabilities[:, :-1], assigned[:, assigned.any(0)]
    scores = np.full(len(targets), 0.5)
    for row in np.flatnonzero(assigned.any(1)):
        p, own = classes[assigned[row]], targets.classes[row]
        scores[row] = np.mean(1 + np.delete(p, own, axis=1).max(1, initial=0) - p[:, own]) / 2
    order = np.argsort(-scores, kind="stable")
    return label_losses(view, targets)[order], scores[order]


def entropy(probabilities: Array) -> Array:
    return -(probabilities * np.log(np.maximum(probabilities, 1e-300))).sum(1)


def _survivors(
    view: View,
    targets: Targets,
    thresholds: Thresholds,
    of_objectness: Callable[[Array], Array],
    of_probabilities: Callable[[Array], Array],
) -> Ranked:
    """Both suppressions, by the given measures. Labels enter with objectness 1, and always reach the second stage."""
    labels = replace(view.first_stage_of(targets), objectness=np.ones(len(targets)))
    first = labels + view.first_stage(targets, thresholds.min_objectness)
    kept = nms(first.xyxy, of_objectness(first.objectness), thresholds.nms_iou)
    proposals = first[kept[kept >= len(labels)][: thresholds.max_proposals]]
    boxes = (proposal_losses(view, targets, proposals) + label_losses(view, targets)).from_score(thresholds.min_score)
    scores = of_probabilities(boxes.probabilities)
    kept = nms(boxes.xyxy, scores, thresholds.nms_iou)
    return boxes[kept], scores[kept]
