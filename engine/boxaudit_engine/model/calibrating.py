"""Fits the scorer for a detector. Each image is seen as an audit sees it: out of fold."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array
from boxaudit_core.records import ClassQuality
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.evidence import Detector, View
from boxaudit_engine.exemplars.index import ExemplarIndex, Exemplars
from boxaudit_engine.labelling import Example
from boxaudit_engine.methods.calibrated.calibration import learn
from boxaudit_engine.methods.calibrated.class_statistics import ClassStatistics, confident_detections
from boxaudit_engine.methods.calibrated.features import FeatureExtractor
from boxaudit_engine.methods.calibrated.plain_evidence import PlainEvidence
from boxaudit_engine.methods.calibrated.scorer import Scorer, judged_classes
from boxaudit_engine.methods.calibrated.synthetic_errors import (
    OutOfFoldImage,
    plant_and_tabulate,
    population_of,
)
from boxaudit_engine.methods.suspects import Suspect
from boxaudit_engine.model.folds import FOLDS
from boxaudit_engine.model.quality import class_quality, with_recognised_classes

# The error rate is estimated on at most this many images.
ERROR_RATE_IMAGES = 300


class Calibration(NamedTuple):
    quality: tuple[ClassQuality, ...]
    scorer: Scorer


def calibrate(
    detector: Detector,
    examples: Sequence[Example],
    classes: Sequence[str],
    seed: int,
    progress: Progress,
    *,
    known: Array | None = None,
    more_exemplars: Sequence[Example] = (),
) -> Calibration:
    """Measure each class, index the labels, plant errors among them, and learn to find those.

    `known` marks the classes that a pretrained detector has. The labels of `more_exemplars` are only indexed.
    """
    labels = [(example.labelling.targets, example.image.size_wh) for example in examples]
    detections = []
    confident = []
    appearances = []
    for view, example in _views(detector, examples, progress, "Measuring quality"):
        detections.append((view.detections, example.labelling.targets))
        confident.append(confident_detections(view))
        appearances.append(_exemplars_of(view, example))
    quality = class_quality(detections, classes, known=known)
    _require_a_detected_class(quality)

    if more_exemplars:
        for view, example in _views(detector, more_exemplars, progress, "Indexing more labels"):
            appearances.append(_exemplars_of(view, example))
    labelled = Exemplars.joined(appearances)
    if known is not None:
        labelled = labelled[known[labelled.classes]]
    exemplars = None
    # Predictions from a file have no appearance.
    if labelled.appearance.any():
        exemplars = ExemplarIndex.build(labelled, len(classes), FOLDS, seed)
        quality = with_recognised_classes(quality, exemplars)

    statistics = ClassStatistics.measure(labels, confident, quality)
    is_judged = judged_classes(quality, exemplars)
    images = (
        OutOfFoldImage(
            view=view,
            extractor=FeatureExtractor(view, example.fold, statistics, exemplars),
            labelling=example.labelling.judging(np.flatnonzero(is_judged)),
            fold=example.fold,
        )
        for view, example in _views(detector, examples, progress, "Calibrating")
    )
    synthetic = plant_and_tabulate(images, len(examples), population_of(labels, confident, is_judged), seed)
    for_labels, for_unmatched = learn(synthetic, FOLDS, seed)
    scorer = Scorer(
        statistics=statistics,
        labels=for_labels.forest,
        unmatched=for_unmatched.forest,
        plain_evidence=PlainEvidence.fit(synthetic, for_labels.trust, len(classes)),
        exemplars=exemplars,
    )
    return Calibration(quality, scorer)


def unexcused_suspects(detector: Detector, scorer: Scorer, example: Example, fold: int) -> list[Suspect]:
    """The suspects that the head of `fold` finds in an image, less the objects that need no label."""
    labelling = example.labelling
    suspects = scorer.suspects(detector.view(example.image, fold), labelling.targets, fold)
    return [
        suspect
        for suspect in suspects
        if suspect.target is not None or not labelling.excuses(suspect.boxes, np.array([suspect.predicted_class]))[0]
    ]


def error_rate(detector: Detector, calibration: Calibration, examples: Sequence[Example], progress: Progress) -> float:
    """The share of errors that the finished model sees in the labels, which is the prior that its scores assume."""
    judged = np.flatnonzero(judged_classes(calibration.quality, calibration.scorer.exemplars))
    sample = sorted(examples, key=lambda example: example.image.digest)[:ERROR_RATE_IMAGES]
    errors = 0.0
    labels = 0.0
    for example in progress.over(sample, "Estimating the error rate"):
        example = replace(example, labelling=example.labelling.judging(judged))
        suspects = unexcused_suspects(detector, calibration.scorer, example, example.fold)
        errors += sum(suspect.score for suspect in suspects)
        labels += len(example.labelling.targets) + sum(suspect.score for suspect in suspects if suspect.target is None)
    return round(errors / max(labels, 1), 5)


def _views(
    detector: Detector, examples: Sequence[Example], progress: Progress, step: str
) -> Iterator[tuple[View, Example]]:
    for example in progress.over(examples, step):
        yield detector.view(example.image, example.fold), example


def _exemplars_of(view: View, example: Example) -> Exemplars:
    targets = example.labelling.targets
    return Exemplars(view.read(targets.xyxy).appearance, targets.classes, np.full(len(targets), example.fold))


def _require_a_detected_class(quality: Sequence[ClassQuality]) -> None:
    if not any(class_.checked for class_ in quality):
        raise DatasetError(
            "The detector finds no class where its labels are. They may not lie on their objects (other "
            "images, other units), or be too few. `boxaudit describe` runs the checks that need no model."
        )
