"""Scores one image: the probability that each label is wrong, and that each unmatched detection lacks one.

1. Extract features from the detector and the exemplar index.
2. Predict each fault's probability with the trees.
3. Raise it to the floor that plain evidence sets.
4. Add the objects that only a closer look finds.
5. Keep one suspect for each object, and give it its type, its fix and the paper's loss.

Shapes: L labels, U unmatched detections.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from boxaudit_core.geometry import Array, ioa, iou, nms, stack
from boxaudit_core.records import ClassQuality
from boxaudit_engine.evidence import RoIPredictions, Targets, View
from boxaudit_engine.exemplars.index import ExemplarIndex
from boxaudit_engine.methods.calibrated.class_statistics import ClassStatistics
from boxaudit_engine.methods.calibrated.columns import apartness, apartness_of_small
from boxaudit_engine.methods.calibrated.faults import FAULTS_OF_TYPE, Fault
from boxaudit_engine.methods.calibrated.features import BoxFeatures, FeatureExtractor, Unmatched
from boxaudit_engine.methods.calibrated.forest import Forest
from boxaudit_engine.methods.calibrated.heuristics import LabelRules, UnmatchedRules
from boxaudit_engine.methods.calibrated.plain_evidence import (
    CLOSER_UNLABELLED,
    MIN_UNLABELLED,
    PlainEvidence,
    often_unlabelled_floor,
)
from boxaudit_engine.methods.loss import detection_losses, label_losses
from boxaudit_engine.methods.suspects import Suspect

# Less likely errors than this are left out of replies and reports.
MIN_SCORE = 0.001
# Two boxes are on one object from this IoU, or if one lies this far in the other and they have the lower IoU.
SAME_OBJECT_IOU = 0.5
PART_SHARE = 0.9
PART_IOU = 0.3


@dataclass(frozen=True)
class Scorer:
    statistics: ClassStatistics
    labels: Forest | LabelRules
    unmatched: Forest | UnmatchedRules
    # None for an uncalibrated model, and for one of format 1.
    plain_evidence: PlainEvidence | None = None
    # None for those too, and for a detector that gives no appearance vectors.
    exemplars: ExemplarIndex | None = None

    @classmethod
    def uncalibrated(cls, classes: int) -> "Scorer":
        return cls(ClassStatistics.unknown(classes), LabelRules(), UnmatchedRules())

    def suspects(self, view: View, targets: Targets, fold: int) -> list[Suspect]:
        features = FeatureExtractor(view, fold, self.statistics, self.exemplars).extract(targets)
        about_labels = self._label_suspects(view, targets, features, fold)

        scores = self._missing_scores(features.unmatched, fold, looks_closer=view.closer is not None)
        scores = _discounted_by_fixes(scores, features.unmatched, about_labels)
        missing = _missing_suspects(view, targets, features.unmatched, scores)
        if view.closer is not None:
            missing += self._closer_suspects(view.closer, targets, features.refined, fold)
        if self.plain_evidence is None:
            return about_labels + missing
        return _one_for_each_object(about_labels, missing)

    def _closer_suspects(self, closer: View, targets: Targets, refined: RoIPredictions, fold: int) -> list[Suspect]:
        """Unlabelled objects in a closer view. The trees never saw one, so plain evidence alone scores them."""
        if self.plain_evidence is None:
            return []
        unmatched = FeatureExtractor(closer, fold, self.statistics, self.exemplars).unmatched(targets, refined)
        scores = self.plain_evidence.missing_floor(unmatched, apartness_of_small(unmatched.columns), CLOSER_UNLABELLED)
        return _missing_suspects(closer, targets, unmatched, scores)

    def _label_suspects(self, view: View, targets: Targets, features: BoxFeatures, fold: int) -> list[Suspect]:
        faults = self.labels.predict(features.labels, fold)
        # An older model's trees know fewer faults.
        faults = np.pad(faults, [(0, 0), (0, len(Fault) - faults.shape[1])])
        if self.plain_evidence is not None:
            faults = _raised_to(faults, self.plain_evidence.label_floors(features.labels, targets.classes))
        _blame_one_twin(faults, features.twin)
        terms = label_losses(view, targets).terms
        rows = np.flatnonzero(1 - faults[:, Fault.NONE] >= MIN_SCORE).tolist()
        return [self._label_suspect(row, faults[row], terms[row], targets, features, view) for row in rows]

    def _missing_scores(self, unmatched: Unmatched, fold: int, looks_closer: bool) -> Array:
        scores = self.unmatched.predict(unmatched.columns, fold)[:, 1]
        scores = np.maximum(scores, often_unlabelled_floor(unmatched, self.statistics))
        if self.plain_evidence is not None:
            unlabelled = CLOSER_UNLABELLED if looks_closer else MIN_UNLABELLED
            floor = self.plain_evidence.missing_floor(unmatched, apartness(unmatched.columns), unlabelled)
            scores = np.maximum(scores, floor)
        return scores

    def _label_suspect(
        self, row: int, faults: Array, terms: Array, targets: Targets, features: BoxFeatures, view: View
    ) -> Suspect:
        """The label's likeliest type of error, with the fix for it."""
        suspect = Suspect(
            target=row,
            type=max(FAULTS_OF_TYPE, key=lambda error_type: faults[FAULTS_OF_TYPE[error_type]].sum()),
            score=float(1 - faults[Fault.NONE]),
            boxes=features.refined.refined[[row]],
            predicted_class=int(targets.classes[row]),
            probabilities=features.refined.probabilities[row],
            terms=terms,
        )
        if suspect.type == "wrong_class":
            by_class = features.class_probabilities[row]
            other_class = np.where(np.arange(len(by_class)) == targets.classes[row], -1, by_class).argmax()
            probabilities = suspect.probabilities if self.exemplars is None else np.append(by_class, 0)
            return replace(suspect, predicted_class=int(other_class), probabilities=probabilities)
        if suspect.type == "misplaced":
            is_merged = faults[Fault.MERGED] > faults[Fault.SHIFTED] + faults[Fault.LOOSE]
            if is_merged and features.pair[row, 0] >= 0:
                return replace(suspect, boxes=view.detections.xyxy[features.pair[row]])
            return suspect
        is_doubled = faults[Fault.DOUBLED] > faults[Fault.ON_NOTHING] and features.twin[row] >= 0
        twin = int(features.twin[row]) if is_doubled else None
        return replace(suspect, probabilities=features.as_labelled.probabilities[row], twin=twin)

    def to_json(self) -> dict[str, Any]:
        """All but the exemplars, which are arrays."""
        if not (isinstance(self.labels, Forest) and isinstance(self.unmatched, Forest)):
            return {}
        return {
            "classes": {name: values.tolist() for name, values in asdict(self.statistics).items()},
            "labels": self.labels.to_json(),
            "unclaimed": self.unmatched.to_json(),
            "plain_evidence": self.plain_evidence and self.plain_evidence.to_json(),
        }

    @classmethod
    def from_json(cls, document: dict[str, Any], exemplars: ExemplarIndex | None) -> "Scorer":
        plain_evidence = document.get("plain_evidence")
        return cls(
            statistics=ClassStatistics(**{name: np.array(values) for name, values in document["classes"].items()}),
            labels=Forest.from_json(document["labels"]),
            unmatched=Forest.from_json(document["unclaimed"]),
            plain_evidence=PlainEvidence.from_json(plain_evidence) if plain_evidence else None,
            exemplars=exemplars,
        )


def judged_classes(quality: Sequence[ClassQuality], exemplars: ExemplarIndex | None) -> Array:
    """Marks the classes whose labels the scorer looks at: the checked ones, and any other that has exemplars."""
    is_checked = np.array([class_.checked for class_ in quality])
    return is_checked if exemplars is None else is_checked | (exemplars.class_counts > 0)


def _raised_to(faults: Array, floors: Array) -> Array:
    """(L, faults). Where a label's highest floor is above its probability of any error, that fault gets the rest."""
    rows = np.arange(len(faults))
    strongest = floors.argmax(1)
    shortfall = np.maximum(floors[rows, strongest] - (1 - faults[:, Fault.NONE]), 0)
    raised = faults.copy()
    raised[rows, strongest] += shortfall
    raised[:, Fault.NONE] -= shortfall
    return raised


def _blame_one_twin(faults: Array, twin: Array) -> None:
    """Two boxes on one object are one error, and removing both would make another. Changes `faults` in place."""
    doubled = faults[:, Fault.DOUBLED]
    for row in np.flatnonzero(twin >= 0):
        other = twin[row]
        if twin[other] == row and (doubled[row], row) < (doubled[other], other):
            faults[row, Fault.NONE] += doubled[row]
            doubled[row] = 0


def _discounted_by_fixes(scores: Array, unmatched: Unmatched, about_labels: list[Suspect]) -> Array:
    """An object that a misplaced label's fix would cover is that label's error, and not a second one."""
    for suspect in about_labels:
        if suspect.type == "misplaced":
            is_covered = (iou(unmatched.detections.xyxy, suspect.boxes) >= SAME_OBJECT_IOU).any(1)
            scores = scores * (1 - suspect.score * is_covered)
    return scores


def _missing_suspects(view: View, targets: Targets, unmatched: Unmatched, scores: Array) -> list[Suspect]:
    rows = np.flatnonzero(scores >= MIN_SCORE)
    all_terms = detection_losses(view, targets, unmatched.indices[rows])
    suspects = []
    for row, terms in zip(rows, all_terms, strict=True):
        foreground = unmatched.detections.foreground[row]
        by_class = unmatched.class_probabilities[row]
        suspect = Suspect(
            target=None,
            type="missing",
            score=float(scores[row]),
            boxes=unmatched.detections.xyxy[[row]],
            predicted_class=int(by_class.argmax()),
            probabilities=np.append(foreground * by_class, 1 - foreground),
            terms=terms,
        )
        suspects.append(suspect)
    return suspects


def _one_for_each_object(about_labels: list[Suspect], missing: list[Suspect]) -> list[Suspect]:
    """Of the suspects that would each put a box on one object, keep the likeliest.

    Those are missing objects and the fixes of misplaced labels. Two labels are never merged here.
    """
    xyxy = stack(suspect.boxes[0] for suspect in missing)
    scores = np.array([suspect.score for suspect in missing])
    is_kept = np.zeros(len(missing), dtype=bool)
    is_kept[nms(xyxy, scores, SAME_OBJECT_IOU)] = True
    is_part = (ioa(xyxy, xyxy) >= PART_SHARE) & (iou(xyxy, xyxy) >= PART_IOU)
    is_kept &= ~((is_part | is_part.T) & (scores > scores[:, None]) & is_kept).any(1)

    kept_labels = []
    for suspect in about_labels:
        if suspect.type == "misplaced":
            rivals = is_kept & (iou(xyxy, suspect.boxes) >= SAME_OBJECT_IOU).any(1)
            if (scores[rivals] > suspect.score).any():
                continue
            is_kept &= ~rivals
        kept_labels.append(suspect)
    return [*kept_labels, *compress(missing, is_kept)]
