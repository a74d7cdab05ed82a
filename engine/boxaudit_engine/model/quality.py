"""How well each class is detected out of fold, measured against the given labels."""

from collections.abc import Sequence

import numpy as np

from boxaudit_core.geometry import Array, iou, match_once
from boxaudit_core.records import ClassQuality
from boxaudit_engine.evidence import RoIPredictions, Targets

# Below either of these, doubts about a class say more about the detector than about its labels.
MIN_LABELS, MIN_AP = 6, 0.1


def class_quality(
    images: Sequence[tuple[RoIPredictions, Targets]],
    classes: Sequence[str],
    min_iou: float = 0.5,
    known: Array | None = None,
) -> tuple[ClassQuality, ...]:
    """`known` marks the classes that a pretrained detector has. Those need no labels here to be checked."""
    hit = np.concatenate(
        [
            match_once(iou(found.xyxy, given.xyxy) * (found.classes[:, None] == given.classes), min_iou) >= 0
            for found, given in images
        ]
    )
    order = np.argsort(-np.concatenate([found.confidence for found, _ in images]), kind="stable")
    hit, predicted = hit[order], np.concatenate([found.classes for found, _ in images])[order]
    labels = np.bincount(np.concatenate([given.classes for _, given in images]), minlength=len(classes)).tolist()
    quality = []
    for index, name in enumerate(classes):
        hits = hit[predicted == index]
        ap = float((hits.cumsum() / np.arange(1, len(hits) + 1))[hits].sum() / max(labels[index], 1))
        enough = labels[index] >= MIN_LABELS
        checked = enough and ap >= MIN_AP if known is None else known[index] and (ap >= MIN_AP or not enough)
        quality.append(ClassQuality(name, labels[index], round(ap, 3), bool(checked)))
    return tuple(quality)
