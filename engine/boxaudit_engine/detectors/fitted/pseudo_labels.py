"""A half-trained head's corrections to its own training labels, so that it stops learning their errors.

Without them, objects that are often left unlabelled are learned as background, and so never found.
The corrections serve training only: every image is still judged on its given labels, by another head.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from boxaudit_core.geometry import Array, best_match, inside, iou, paired_iou
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.evidence import RoIPredictions, Targets, View

# Multiples of a class's estimated number of unlabelled objects: that many of its most confident
# unlabelled detections become labels, and up to the second stop being background.
ADOPTED, IGNORED = 1.0, 1.5
MIN_CONFIDENCE = 0.1
# A label is moved only to a box that the head expects to fit this well. A weak head that learns
# from its own boxes gets worse.
SURE_FIT = 0.8
# An object is plain to see from this confidence, held between two quantiles of its class's labelled
# objects: where many labels are missing, every confidence is low.
PLAIN_CONFIDENCE, PLAIN_QUANTILES = 0.5, (0.2, 0.6)


def relabel(views: Iterable[View], lessons: Sequence[TrainingTargets]) -> list[TrainingTargets]:
    settled, spare = [], []
    for view, lesson in zip(views, lessons, strict=True):
        settled.append(view.read(view.read(lesson.targets.xyxy).refined))
        spare.append(_unlabelled(view.detections, lesson, settled[-1]))
    bars = _confidence_bars(RoIPredictions.joined(settled), RoIPredictions.joined(spare))
    return [_corrected(*image, bars) for image in zip(lessons, settled, spare, strict=True)]


def _unlabelled(found: RoIPredictions, lesson: TrainingTargets, settled: RoIPredictions) -> RoIPredictions:
    known = np.concatenate([lesson.targets.xyxy, settled.refined, lesson.ignored])
    overlap = iou(found.xyxy, known)
    # A box on part of a labelled object is a false detection, and must stay background.
    part = best_match(inside(found.xyxy, known) * (overlap > 0.15))[1] >= 0.8
    in_crowd = best_match(inside(found.xyxy, lesson.crowds))[1] >= 0.5
    return found[(best_match(overlap)[1] < 0.4) & ~part & ~in_crowd]


def _confidence_bars(labelled: RoIPredictions, spare: RoIPredictions) -> Array:
    """(classes, 2): the confidence from which an unlabelled detection is adopted, and ignored."""
    bars = np.ones((labelled.probabilities.shape[1], 2))
    for category in np.intersect1d(labelled.classes, spare.classes):
        ranked = -np.sort(-spare.confidence[spare.classes == category])
        own = labelled.confidence[labelled.classes == category]
        bar = np.clip(PLAIN_CONFIDENCE, *np.quantile(own, PLAIN_QUANTILES))
        # Unlabelled objects are taken to be plain to see as often as labelled ones.
        missing = (ranked >= bar).sum() / (own >= bar).mean()
        for column, multiple in enumerate((ADOPTED, IGNORED)):
            bars[category, column] = ranked[: int(multiple * missing)].min(initial=1)
    return np.maximum(bars, MIN_CONFIDENCE)


def _corrected(lesson: TrainingTargets, settled: RoIPredictions, spare: RoIPredictions, bars: Array) -> TrainingTargets:
    given = lesson.targets
    as_given = settled.probabilities[np.arange(len(given)), given.classes]
    classes = np.where((settled.confidence > 0.5) & (as_given < 0.1), settled.classes, given.classes)
    adrift = (
        (settled.predicted_iou >= SURE_FIT)
        & (settled.foreground > 0.5)
        & (paired_iou(given.xyxy, settled.refined) < 0.7)
    )
    targets = Targets(np.where(adrift[:, None], settled.refined, given.xyxy), classes)
    empty = settled.foreground < 0.02
    adopted, ignored = (spare.confidence[:, None] >= bars[spare.classes]).T
    return TrainingTargets(
        targets[~empty] + Targets(spare.xyxy, spare.classes)[adopted],
        np.concatenate([lesson.ignored, spare.xyxy[ignored & ~adopted], given.xyxy[empty]]),
        lesson.crowds,
    )
