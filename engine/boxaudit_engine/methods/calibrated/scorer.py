"""Scores one image: the probability that each label is wrong, and that each unclaimed object lacks one."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from boxaudit_core.geometry import Array, iou
from boxaudit_core.records import ErrorType
from boxaudit_engine.evidence import RoIPredictions, Targets, View
from boxaudit_engine.methods.calibrated.calibration import Forest
from boxaudit_engine.methods.calibrated.features import BoxFeatures, ClassFacts, Columns, apartness, gather
from boxaudit_engine.methods.calibrated.heuristics import LabelRules, UnclaimedRules
from boxaudit_engine.methods.calibrated.synthetic_errors import FAULTS
from boxaudit_engine.methods.loss import detection_losses, label_losses
from boxaudit_engine.methods.suspects import Suspect

# Less likely errors than this are left out of replies and reports.
MIN_SCORE = 0.001
# Confidence counts the expected IoU too, which even a plain object has only this much of.
FULL_CONFIDENCE = 0.85
_WRONG_CLASS, _MISPLACED, _LOOSE, _MERGED, _SPURIOUS, _DOUBLED = range(1, len(FAULTS))


@dataclass(frozen=True)
class Scorer:
    facts: ClassFacts
    labels: Forest | LabelRules
    unclaimed: Forest | UnclaimedRules

    @classmethod
    def uncalibrated(cls, classes: int) -> "Scorer":
        return cls(ClassFacts.unknown(classes), LabelRules(), UnclaimedRules())

    def suspects(self, view: View, targets: Targets, fold: int) -> list[Suspect]:
        clues, found = gather(view, targets, self.facts), view.detections
        faults, missing = self.labels.judge(clues.labels, fold), self.unclaimed.judge(clues.unclaimed, fold)[:, 1]
        _blame_one_twin(faults, clues.twin)
        terms = label_losses(view, targets).terms
        suspects = [
            _about_label(row, faults[row], terms[row], targets, clues, view)
            for row in np.flatnonzero(1 - faults[:, 0] >= MIN_SCORE).tolist()
        ]
        spare = found[clues.detections]
        missing = np.maximum(missing, _overlooked(spare, clues.unclaimed, self.facts))
        for suspect in suspects:
            # An object that a label's fix would cover is that label's error, not a second one.
            if suspect.type == "misplaced":
                missing *= 1 - suspect.score * (iou(spare.xyxy, suspect.boxes) >= 0.5).any(1)
        kept = missing >= MIN_SCORE
        spare, missing, terms = spare[kept], missing[kept], detection_losses(view, targets, clues.detections[kept])
        return suspects + [
            Suspect(None, "missing", float(score), xyxy[None], int(seen), p, own)
            for score, xyxy, seen, p, own in zip(
                missing, spare.xyxy, spare.classes, spare.probabilities, terms, strict=True
            )
        ]

    def to_json(self) -> dict[str, Any]:
        def plain(forest: Forest) -> dict[str, Any]:
            trees = [fold.model_to_string().partition("\nparameters:")[0] for fold in forest.trees]
            return {"columns": forest.columns, "odds": forest.odds.tolist(), "trees": trees}

        if not (isinstance(self.labels, Forest) and isinstance(self.unclaimed, Forest)):
            return {}
        facts = {name: values.tolist() for name, values in asdict(self.facts).items()}
        return {"classes": facts, "labels": plain(self.labels), "unclaimed": plain(self.unclaimed)}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Scorer":
        import lightgbm  # only here and where trees are grown, since it takes a second

        def forest(plain: dict[str, Any]) -> Forest:
            try:
                trees = [lightgbm.Booster(model_str=text) for text in plain["trees"]]
            except lightgbm.basic.LightGBMError as error:
                raise ValueError(error) from error
            return Forest(trees, plain["columns"], np.array(plain["odds"]))

        facts = ClassFacts(**{name: np.array(values) for name, values in document["classes"].items()})
        return cls(facts, forest(document["labels"]), forest(document["unclaimed"]))


def _overlooked(spare: RoIPredictions, columns: Columns, facts: ClassFacts) -> Array:
    """The probability of a missing label by Bayes' rule, from the detector's own belief in the object.

    The trees know only of labels that were there to be hidden, and people leave out other objects than
    those that they label: hidden, cut off or crowded ones.
    """
    belief = np.minimum(spare.confidence / FULL_CONFIDENCE, 0.98) * apartness(columns)
    unlabelled = belief * facts.unlabelled[spare.classes]
    return unlabelled / (unlabelled + 1 - belief)


def _blame_one_twin(faults: Array, twin: Array) -> None:
    """Two boxes on one object are one error, and removing both would make another."""
    for row in np.flatnonzero(twin >= 0):
        other = twin[row]
        if twin[other] == row and (faults[row, _DOUBLED], row) < (faults[other, _DOUBLED], other):
            faults[row, 0] += faults[row, _DOUBLED]
            faults[row, _DOUBLED] = 0


def _about_label(row: int, faults: Array, terms: Array, targets: Targets, clues: BoxFeatures, view: View) -> Suspect:
    settled, own = clues.settled, targets.classes[row]
    chances: dict[ErrorType, float] = {
        "wrong_class": faults[_WRONG_CLASS],
        "misplaced": faults[_MISPLACED] + faults[_LOOSE] + faults[_MERGED],
        "spurious": faults[_SPURIOUS] + faults[_DOUBLED],
    }
    kind, boxes, seen, twin = max(chances, key=chances.__getitem__), settled.refined[[row]], own, None
    p = clues.given.probabilities[row] if kind == "spurious" else settled.probabilities[row]
    if kind == "wrong_class":
        both = (settled.probabilities[row] + clues.given.probabilities[row])[:-1]
        seen = np.where(np.arange(len(both)) == own, -1, both).argmax()
    elif kind == "misplaced" and faults[_MERGED] > faults[_MISPLACED] + faults[_LOOSE] and clues.pair[row, 0] >= 0:
        boxes = view.detections.xyxy[clues.pair[row]]
    elif kind == "spurious" and faults[_DOUBLED] > faults[_SPURIOUS] and clues.twin[row] >= 0:
        twin = int(clues.twin[row])
    return Suspect(row, kind, float(1 - faults[0]), boxes, int(seen), p, terms, twin)
