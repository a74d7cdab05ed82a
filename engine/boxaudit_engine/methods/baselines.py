"""The baselines of Schubert et al., section 3.2: detection score, entropy and probability differential."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from boxaudit_core.geometry import Array, iou, nms
from boxaudit_core.records import Thresholds
from boxaudit_engine.evidence import Targets, View
from boxaudit_engine.methods.loss import BoxLosses, label_losses, proposal_losses

# From this overlap, training would assign a region proposal to a label.
ASSIGNED_IOU = 0.5
# Boxes and their scores, highest first.
Ranked = tuple[BoxLosses, Array]


def by_detection_score(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    """Rank by the highest class probability. A detection that agrees with a label, in class and place, scores 0."""
    boxes, scores = _two_stage_nms(view, targets, thresholds, lambda objectness: objectness, _detection_score)
    same_class = boxes.probabilities[:, :-1].argmax(1)[:, None] == targets.classes
    same_place = iou(boxes.xyxy, targets.xyxy) >= thresholds.match_iou
    agrees = (same_class & same_place).any(1)
    return _ranked(boxes, np.where(agrees, 0, scores))


def by_entropy(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    return _two_stage_nms(view, targets, thresholds, _binary_entropy, entropy)


def by_probability_differential(view: View, targets: Targets, thresholds: Thresholds) -> Ranked:
    """Rank the labels by Hu et al.'s score. It is 1/2 for a label that no region proposal overlaps."""
    proposals = view.first_stage(targets, 0).xyxy
    assigned = iou(targets.xyxy, proposals) >= ASSIGNED_IOU
    on_a_label = assigned.any(0)
    assigned = assigned[:, on_a_label]
    class_probabilities = view.read(proposals[on_a_label]).probabilities[:, :-1]

    scores = np.full(len(targets), 0.5)
    for row in np.flatnonzero(assigned.any(1)):
        probabilities = class_probabilities[assigned[row]]
        labelled_class = targets.classes[row]
        best_other = np.delete(probabilities, labelled_class, axis=1).max(1, initial=0)
        scores[row] = np.mean(1 + best_other - probabilities[:, labelled_class]) / 2
    return _ranked(label_losses(view, targets), scores)


def entropy(probabilities: Array) -> Array:
    return -(probabilities * np.log(np.maximum(probabilities, 1e-300))).sum(1)


def _binary_entropy(objectness: Array) -> Array:
    return entropy(np.column_stack([objectness, 1 - objectness]))


def _detection_score(probabilities: Array) -> Array:
    return probabilities[:, :-1].max(1)


def _ranked(boxes: BoxLosses, scores: Array) -> Ranked:
    order = np.argsort(-scores, kind="stable")
    return boxes[order], scores[order]


def _two_stage_nms(
    view: View,
    targets: Targets,
    thresholds: Thresholds,
    score_objectness: Callable[[Array], Array],
    score_probabilities: Callable[[Array], Array],
) -> Ranked:
    """Run both stages, with non-maximum suppression after each by the given score.

    Labels enter the first suppression with objectness 1, and reach the second stage whether or not they survive it.
    """
    labels = replace(view.first_stage_of(targets), objectness=np.ones(len(targets)))
    candidates = labels + view.first_stage(targets, thresholds.min_objectness)
    kept = nms(candidates.xyxy, score_objectness(candidates.objectness), thresholds.nms_iou)
    kept_proposals = kept[kept >= len(labels)]
    proposals = candidates[kept_proposals[: thresholds.max_proposals]]

    boxes = proposal_losses(view, targets, proposals) + label_losses(view, targets)
    boxes = boxes.scoring_at_least(thresholds.min_score)
    scores = score_probabilities(boxes.probabilities)
    kept = nms(boxes.xyxy, scores, thresholds.nms_iou)
    return boxes[kept], scores[kept]
