"""Pseudo-labels: a half-trained head corrects its own training labels, so that it stops learning their errors.

Without them, objects that are often left unlabelled are learned as background, and so never found.
They serve training only: every image is still judged on its given labels, by another head.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from boxaudit_core.geometry import Array, best_match, ioa, iou, paired_iou
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.evidence import RoIPredictions, Targets, View

# A detection is unmatched if its IoU with every label is below this.
MAX_UNMATCHED_IOU = 0.4
# A detection on part of a labelled object is false, and must stay background. It is a part if this much of it is
# inside the label, unless their IoU is so low that it may be a small object in front of a large one.
MIN_PART_INSIDE = 0.8
MIN_PART_IOU = 0.15
# A detection belongs to a crowd if this much of it is inside.
MIN_CROWD_INSIDE = 0.5

# Multiples of a class's estimated number of unlabelled objects. Its most confident unmatched detections become
# pseudo-labels up to the first multiple, and are ignored up to the second. None below MIN_CONFIDENCE is either.
ADOPTED_MULTIPLE = 1.0
IGNORED_MULTIPLE = 1.5
MIN_CONFIDENCE = 0.1
# An object is easy to detect from this confidence. Where many labels are missing every confidence is low,
# so it is held between two quantiles of the confidences of the class's labelled objects.
EASY_CONFIDENCE = 0.5
EASY_QUANTILES = (0.2, 0.6)

# A label gets the predicted class if the head is this confident, and gives the label's class so little probability.
RECLASSIFY_MIN_CONFIDENCE = 0.5
RECLASSIFY_MAX_PROBABILITY = 0.1
# A label moves to its refined box if that is foreground, has a high predicted IoU, and overlaps the label poorly.
# The predicted IoU must be high because a weak head that learns from its own boxes gets worse.
MOVE_MIN_FOREGROUND = 0.5
MOVE_MIN_PREDICTED_IOU = 0.8
MOVE_MAX_IOU = 0.7
# A label with less foreground probability than this is taken to be spurious, and is ignored.
SPURIOUS_MAX_FOREGROUND = 0.02


class _Thresholds(NamedTuple):
    """For each class, the confidence from which an unmatched detection becomes a pseudo-label, or is ignored."""

    adopt: Array
    ignore: Array


def pseudo_label(views: Iterable[View], labels_by_image: Sequence[TrainingTargets]) -> list[TrainingTargets]:
    """Each image's labels as the head would correct them. The views' boxes must be on the canvas."""
    refined_by_image = []
    unmatched_by_image = []
    for view, labels in zip(views, labels_by_image, strict=True):
        refined_boxes = view.read(labels.targets.xyxy).refined
        refined = view.read(refined_boxes)
        refined_by_image.append(refined)
        unmatched_by_image.append(_unmatched(view.detections, labels, refined))

    thresholds = _thresholds(RoIPredictions.joined(refined_by_image), RoIPredictions.joined(unmatched_by_image))
    return [
        _corrected(labels, refined, unmatched, thresholds)
        for labels, refined, unmatched in zip(labels_by_image, refined_by_image, unmatched_by_image, strict=True)
    ]


def _unmatched(detections: RoIPredictions, labels: TrainingTargets, refined: RoIPredictions) -> RoIPredictions:
    """The detections that no label accounts for, either as given or as refined."""
    labelled_boxes = np.concatenate([labels.targets.xyxy, refined.refined, labels.ignored])
    overlaps = iou(detections.xyxy, labelled_boxes)
    _, best_iou = best_match(overlaps)
    inside_label = ioa(detections.xyxy, labelled_boxes) >= MIN_PART_INSIDE
    is_part = (inside_label & (overlaps > MIN_PART_IOU)).any(1)
    in_crowd = (ioa(detections.xyxy, labels.crowds) >= MIN_CROWD_INSIDE).any(1)
    return detections[(best_iou < MAX_UNMATCHED_IOU) & ~is_part & ~in_crowd]


def _thresholds(labelled: RoIPredictions, unmatched: RoIPredictions) -> _Thresholds:
    class_count = labelled.probabilities.shape[1]
    adopt = np.ones(class_count)
    ignore = np.ones(class_count)
    for category in np.intersect1d(labelled.classes, unmatched.classes):
        highest_first = -np.sort(-unmatched.confidence[unmatched.classes == category])
        unlabelled_count = _estimate_unlabelled(labelled.confidence[labelled.classes == category], highest_first)
        adopt[category] = highest_first[: int(ADOPTED_MULTIPLE * unlabelled_count)].min(initial=1)
        ignore[category] = highest_first[: int(IGNORED_MULTIPLE * unlabelled_count)].min(initial=1)
    return _Thresholds(adopt=np.maximum(adopt, MIN_CONFIDENCE), ignore=np.maximum(ignore, MIN_CONFIDENCE))


def _estimate_unlabelled(labelled_confidence: Array, unmatched_confidence: Array) -> float:
    """How many objects of one class have no label.

    As in positive-unlabelled learning, labels are taken to be missing at random. So the same share of the
    unlabelled objects is easy to detect as of the labelled ones.
    """
    lowest, highest = np.quantile(labelled_confidence, EASY_QUANTILES)
    easy_from = np.clip(EASY_CONFIDENCE, lowest, highest)
    easy_share = (labelled_confidence >= easy_from).mean()
    return (unmatched_confidence >= easy_from).sum() / easy_share


def _corrected(
    labels: TrainingTargets, refined: RoIPredictions, unmatched: RoIPredictions, thresholds: _Thresholds
) -> TrainingTargets:
    """One image's new labels. `refined` is the prediction at each label's refined box."""
    corrected = Targets(_corrected_boxes(labels.targets, refined), _corrected_classes(labels.targets, refined))
    spurious = refined.foreground < SPURIOUS_MAX_FOREGROUND
    adopted = unmatched.confidence >= thresholds.adopt[unmatched.classes]
    ignored = ~adopted & (unmatched.confidence >= thresholds.ignore[unmatched.classes])
    pseudo_labels = Targets(unmatched.xyxy, unmatched.classes)[adopted]
    return TrainingTargets(
        targets=corrected[~spurious] + pseudo_labels,
        ignored=np.concatenate([labels.ignored, unmatched.xyxy[ignored], labels.targets.xyxy[spurious]]),
        crowds=labels.crowds,
    )


def _corrected_boxes(targets: Targets, refined: RoIPredictions) -> Array:
    misplaced = (
        (refined.predicted_iou >= MOVE_MIN_PREDICTED_IOU)
        & (refined.foreground > MOVE_MIN_FOREGROUND)
        & (paired_iou(targets.xyxy, refined.refined) < MOVE_MAX_IOU)
    )
    return np.where(misplaced[:, None], refined.refined, targets.xyxy)


def _corrected_classes(targets: Targets, refined: RoIPredictions) -> Array:
    label_probability = refined.probabilities[np.arange(len(targets)), targets.classes]
    wrong_class = (refined.confidence > RECLASSIFY_MIN_CONFIDENCE) & (label_probability < RECLASSIFY_MAX_PROBABILITY)
    return np.where(wrong_class, refined.classes, targets.classes)
