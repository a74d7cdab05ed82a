"""How well each class is detected out of fold, measured against the given labels."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from boxaudit_core.geometry import Array, greedy_match, iou
from boxaudit_core.records import ClassQuality
from boxaudit_engine.evidence import RoIPredictions, Targets
from boxaudit_engine.exemplars.index import ExemplarIndex
from boxaudit_engine.labelling import MIN_CLASS_LABELS

# Below this AP, doubts about a class say more about the detector than about its labels.
MIN_AP = 0.1
# The exemplars recognise a class if they rank its labels with an AP this far along from chance to 1.
MIN_RECOGNITION = 0.1


def class_quality(
    images: Sequence[tuple[RoIPredictions, Targets]],
    classes: Sequence[str],
    min_iou: float = 0.5,
    known: Array | None = None,
) -> tuple[ClassQuality, ...]:
    """Each class's AP over the images' detections and labels, and whether the class can be checked.

    `known` marks the classes that a pretrained detector has. Those are checked even if they have few labels here.
    """
    is_hit = np.concatenate([_true_positives(detections, targets, min_iou) for detections, targets in images])
    confidence = np.concatenate([detections.confidence for detections, _ in images])
    predicted_class = np.concatenate([detections.classes for detections, _ in images])
    order = np.argsort(-confidence, kind="stable")
    is_hit = is_hit[order]
    predicted_class = predicted_class[order]
    labelled_class = np.concatenate([targets.classes for _, targets in images])
    label_counts = np.bincount(labelled_class, minlength=len(classes)).tolist()

    quality = []
    for index, name in enumerate(classes):
        ap = _average_precision(is_hit[predicted_class == index], label_counts[index])
        measurable = label_counts[index] >= MIN_CLASS_LABELS
        if known is None:
            checked = measurable and ap >= MIN_AP
        else:
            checked = bool(known[index]) and (ap >= MIN_AP or not measurable)
        quality.append(ClassQuality(name, label_counts[index], round(ap, 3), checked))
    return tuple(quality)


def with_recognised_classes(quality: Sequence[ClassQuality], exemplars: ExemplarIndex) -> tuple[ClassQuality, ...]:
    """Also check the classes that the detector seldom finds, but that the exemplars can tell from the others."""
    classes, log_probabilities = exemplars.cross_validate()
    widened = []
    for index, class_ in enumerate(quality):
        count = int(exemplars.class_counts[index])
        chance = count / len(classes)
        order = np.argsort(-log_probabilities[:, index], kind="stable")
        ap = _average_precision(classes[order] == index, count)
        recognised = count >= MIN_CLASS_LABELS and ap > chance + MIN_RECOGNITION * (1 - chance)
        widened.append(replace(class_, checked=class_.checked or recognised))
    return tuple(widened)


def _average_precision(hits: Array, positives: int) -> float:
    """`hits` is in order of falling score."""
    precision = hits.cumsum() / np.arange(1, len(hits) + 1)
    return float(precision[hits].sum() / max(positives, 1))


def _true_positives(detections: RoIPredictions, targets: Targets, min_iou: float) -> Array:
    same_class = detections.classes[:, None] == targets.classes
    return greedy_match(iou(detections.xyxy, targets.xyxy) * same_class, min_iou) >= 0
