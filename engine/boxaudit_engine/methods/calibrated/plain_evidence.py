"""Floors under the trees' scores, so that an error of a kind that was never planted is not passed as sound.

The trees know only the planted errors, and a fault that no given label resembles gets a rate near zero. Each floor
comes from one witness by a fixed, monotone rule, which no other feature can argue with.

Shapes: L labels, U unmatched detections, C classes.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.calibration import MIN_PLANTED, row_weights
from boxaudit_engine.methods.calibrated.class_statistics import ClassStatistics
from boxaudit_engine.methods.calibrated.columns import Columns, apartness
from boxaudit_engine.methods.calibrated.faults import FAULTS_OF_TYPE, Fault
from boxaudit_engine.methods.calibrated.features import Unmatched
from boxaudit_engine.methods.calibrated.heuristics import LabelRules, ramp
from boxaudit_engine.methods.calibrated.synthetic_errors import SyntheticErrors

# The share of wrong classes that the class floor assumes, however clean the dataset seems.
WRONG_CLASS_PRIOR = 0.01
# The most that the detector's fixed rules can give a label.
RULES_CEILING = 0.05
# The most that a label gets for lying in another of its class. It falls to 0 as this share of the labels do so.
NESTED_CEILING = 0.5
USUAL_NESTED_SHARE = 0.1
NESTED_IOU = 0.2
# Confidence includes the predicted IoU, so even a plain object has only about this much.
FULL_CONFIDENCE = 0.85
MAX_BELIEF = 0.98
# The share of objects that the floor assumes to be unlabelled, however complete the labels seem. It is far higher
# where a closer look has paid, which shows that people left out a kind of object.
MIN_UNLABELLED = 0.005
CLOSER_UNLABELLED = 0.5
# Belief in a detection falls with its similarity to the exemplars, as a share of a typical label's, to this power.
SIMILARITY_POWER = 3
MAX_RELATIVE_SIMILARITY = 1.15


@dataclass(frozen=True)
class PlainEvidence:
    """What the floors need to know of a dataset. The fields' names are the keys in scorer.json."""

    # Logistic calibration of the class margin: the log of the likelihood ratio is slope * margin + intercept.
    # Both are None where no wrong class could be planted.
    margin_slope: float | None
    margin_intercept: float | None
    # (C,) the share of each class's labels that lie in another of that class.
    nested_share: Array
    # (C,) how similar a typical label is to the nearest exemplar of its class. Zero with no exemplars.
    typical_similarity: Array

    @classmethod
    def fit(cls, synthetic: SyntheticErrors, trust: Array, classes: int) -> "PlainEvidence":
        """`trust` is how far each given label looks right."""
        table = synthetic.labels
        features = dict(zip(synthetic.label_columns, table.features.T, strict=True))
        slope, intercept = _calibrate_margin(_class_margin(features), table.fault, row_weights(table, trust, trust))

        nested_share = np.zeros(classes)
        typical_similarity = np.zeros(classes)
        for index in np.unique(table.classes[table.is_given]):
            rows = table.is_given & (table.classes == index)
            nested_share[index] = np.mean(features["nested_iou"][rows] > NESTED_IOU)
            if "exemplar_similarity" in features:
                typical_similarity[index] = np.median(features["exemplar_similarity"][rows])
        return cls(slope, intercept, nested_share, typical_similarity)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "PlainEvidence":
        arrays = {name: np.array(document[name]) for name in ("nested_share", "typical_similarity")}
        return cls(document["margin_slope"], document["margin_intercept"], **arrays)

    def to_json(self) -> dict[str, Any]:
        return {name: np.asarray(value).tolist() for name, value in vars(self).items()}

    def label_floors(self, features: Columns, classes: Array) -> Array:
        """(L, faults): the least probability of each fault."""
        floors = RULES_CEILING * LabelRules().predict(features, fold=0)
        floors[:, Fault.NONE] = 0
        floors[:, Fault.WRONG_CLASS] = self._wrong_class(features)
        is_unusual = ramp(self.nested_share[classes], USUAL_NESTED_SHARE, 0)
        nested = NESTED_CEILING * is_unusual * ramp(features["nested_iou"], NESTED_IOU, 2 * NESTED_IOU)
        floors[:, Fault.DOUBLED] = np.maximum(floors[:, Fault.DOUBLED], nested)
        return floors

    def missing_floor(self, unmatched: Unmatched, distinctness: Array, unlabelled: float) -> Array:
        """(U,) for detections that the detector believes in, and that look like labelled objects.

        `distinctness` is from 1 for an object of its own to 0 for a repeat of another.
        """
        likeness: Array | float = 1.0
        if "exemplar_similarity" in unmatched.columns:
            typical = np.maximum(self.typical_similarity[unmatched.detections.classes], 1e-6)
            likeness = (
                np.clip(unmatched.columns["exemplar_similarity"] / typical, 0, MAX_RELATIVE_SIMILARITY)
                ** SIMILARITY_POWER
            )
        return _missing_probability(_belief(unmatched, likeness) * distinctness, unlabelled)

    def _wrong_class(self, features: Columns) -> Array | float:
        if self.margin_slope is None or self.margin_intercept is None:
            return 0.0
        prior_log_odds = np.log(WRONG_CLASS_PRIOR / (1 - WRONG_CLASS_PRIOR))
        return _sigmoid(self.margin_slope * _class_margin(features) + self.margin_intercept + prior_log_odds)


def often_unlabelled_floor(unmatched: Unmatched, statistics: ClassStatistics) -> Array:
    """(U,) for classes in which many confident detections have no label.

    The trees learn from labels that were there to be dropped. People leave out other objects than those that they
    label: hidden, cut off or crowded ones.
    """
    belief = _belief(unmatched) * apartness(unmatched.columns)
    return _missing_probability(belief, statistics.unlabelled[unmatched.detections.classes])


def _belief(unmatched: Unmatched, likeness: Array | float = 1.0) -> Array:
    """The probability that each detection is an object, before it is known to have no label."""
    return np.minimum(likeness * unmatched.detections.confidence / FULL_CONFIDENCE, MAX_BELIEF)


def _missing_probability(belief: Array, unlabelled_share: Array | float) -> Array:
    """Bayes' rule: a detection with no label is either an unlabelled object, or no object."""
    unlabelled_object = belief * unlabelled_share
    return unlabelled_object / (unlabelled_object + 1 - belief)


def _class_margin(features: Columns) -> Array:
    return (features["class_margin"] + features["pooled_class_margin"]) / 2


def _calibrate_margin(margin: Array, fault: Array, weights: Array) -> tuple[float, float] | tuple[None, None]:
    """Platt scaling, with planted wrong classes and right labels given equal total weight."""
    from scipy.optimize import minimize

    is_wrong = np.isin(fault, FAULTS_OF_TYPE["wrong_class"])
    is_right = fault == Fault.NONE
    if weights[is_wrong].sum() < MIN_PLANTED:
        return None, None

    def loss(parameters: Array) -> float:
        logits = parameters[0] * margin.astype(np.float64) + parameters[1]
        missed = np.average(np.logaddexp(0, -logits[is_wrong]), weights=weights[is_wrong])
        false_alarms = np.average(np.logaddexp(0, logits[is_right]), weights=weights[is_right])
        return float(missed + false_alarms)

    # The upper bound keeps the slope finite where the margin parts the two perfectly.
    slope, intercept = minimize(loss, [1.0, 0.0], bounds=[(0, 3), (None, None)]).x
    return float(slope), float(intercept)


def _sigmoid(logits: Array) -> Array:
    return np.exp(-np.logaddexp(0, -logits))
