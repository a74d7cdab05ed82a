"""Positive-unlabelled learning: the probability of each fault, with no label known to be right.

The planted errors are the positives. The given labels are the unlabelled set, since they hold real errors too.
Each round has four steps:

1. Train trees to tell planted from given, and predict out of fold.
2. Estimate how many given rows really have each fault (mixture proportion estimation).
3. Correct the trees' priors from the planted rates to those.
4. Give less weight to the given rows that look wrong, so that the next round compares errors with correct labels.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.faults import FAULTS_OF_TYPE, Fault
from boxaudit_engine.methods.calibrated.forest import Forest, reweighted
from boxaudit_engine.methods.calibrated.synthetic_errors import SyntheticErrors, Table

if TYPE_CHECKING:
    import lightgbm

ROUNDS = 3
# A row shows a fault clearly from this probability, or from that of the clearest share of the planted rows if lower.
CLEAR = 0.8
MIN_CLEAR_SHARE = 0.25
# A fault that could be planted fewer times than this is never proposed, such as a wrong class where there is one.
MIN_PLANTED = 10
# Wrong classes are counted apart for each class that has this many planted.
MIN_PLANTED_OF_CLASS = 50
# The odds are lowered by at most this factor to agree with the counts.
MAX_LOWERING = 4
# A given row stops counting as right when its probability of error reaches this.
DISTRUST = 0.85
# A fault that the dataset seems not to hold is still possible in the next image.
MIN_RATE = 0.001
TREES = 130
_SETTINGS: dict[str, object] = {
    "learning_rate": 0.08,
    "num_leaves": 24,
    "min_data_in_leaf": 50,
    "min_sum_hessian_in_leaf": 1.0,
    "lambda_l2": 5.0,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
# Monotone constraints: these can only make an object likelier, or less likely, to be missing. Otherwise the trees
# would learn that a kind of object which is often left unlabelled needs no label.
_RISING = (
    *("confidence", "foreground", "fit", "top_agreement", "steadiness", "objectness"),
    *("exemplar_agreement", "exemplar_top", "exemplar_similarity", "exemplar_nearest"),
)
_FALLING = ("spread", "label_iou", "settled_iou", "loose_iou", "stronger_iou", "within_stronger", "within_label")


class Learned(NamedTuple):
    forest: Forest
    # For each given row, from 1 if it looks right to 0 if it looks wrong.
    trust: Array


def learn(synthetic: SyntheticErrors, folds: int, seed: int) -> tuple[Learned, Learned]:
    """The trees for labels, and those for unmatched detections."""
    settings = _SETTINGS | {"seed": seed % 2**31}
    multiclass = settings | {"objective": "multiclass", "num_class": len(Fault)}
    labels = synthetic.labels
    strata = {int(fault): [np.ones(len(labels), dtype=bool)] for fault in Fault if fault != Fault.NONE}
    for fault in FAULTS_OF_TYPE["wrong_class"]:
        strata[fault] = _by_class(labels, fault)
    for_labels = _Learner(labels, synthetic.label_columns, strata, multiclass, folds).run()

    slopes = [(name in _RISING) - (name in _FALLING) for name in synthetic.unmatched_columns]
    binary = settings | {"objective": "binary", "monotone_constraints": slopes}
    strata = {1: [np.ones(len(synthetic.unmatched), dtype=bool)]}
    learner = _Learner(synthetic.unmatched, synthetic.unmatched_columns, strata, binary, folds)
    return for_labels, learner.run(label_trust=for_labels.trust)


def row_weights(table: Table, trust: Array, label_trust: Array) -> Array:
    """A row counts as much as the given row behind it is trusted. A planted error needs a right label to start from."""
    # The appended 1 is the weight of a row with the index -1, which has no given row behind it.
    return np.where(table.fault > 0, np.append(label_trust, 1)[table.source], np.append(trust, 1)[table.origin])


@dataclass(frozen=True)
class _Learner:
    table: Table
    columns: list[str]
    # For each fault, masks of the rows among which it is counted apart.
    strata: dict[int, list[Array]]
    settings: dict[str, object]
    folds: int

    def run(self, label_trust: Array | None = None) -> Learned:
        """`label_trust` is for a table of detections. In a table of labels, it is the trust in its own rows."""
        table = self.table
        trust = np.ones(table.is_given.sum())
        counts = None
        for _ in range(ROUNDS):
            weights = row_weights(table, trust, trust if label_trust is None else label_trust)
            trees = [self._train(weights * (table.fold != fold)) for fold in range(self.folds)]
            predicted = self._predict_out_of_fold(trees)
            given = predicted[table.is_given]
            odds_per_error = self._odds_per_error(weights, trust)

            if counts is None:
                counts = self._count_real_faults(weights, predicted, clear=None)
                odds = np.append(1, (counts * odds_per_error)[1:])
                # The negatives still include the real errors, so these odds are already a probability.
                wrong = _odds_of_error(given, odds)
            else:
                calibrated = reweighted(predicted, np.append(1, (counts * odds_per_error)[1:]))
                counts = self._count_real_faults(weights, calibrated, clear=CLEAR)
                odds = _lowered_to_counts(np.append(1, (counts * odds_per_error)[1:]), given, counts)
                wrong = 1 - 1 / (1 + _odds_of_error(given, odds))
            trust = 1 - np.minimum(wrong / DISTRUST, 1)
        return Learned(Forest(trees, self.columns, odds), trust)

    @property
    def _fault_count(self) -> int:
        """Including fault 0, which is none."""
        return len(self.strata) + 1

    def _train(self, weights: Array) -> "lightgbm.Booster":
        import lightgbm

        used = weights > 0
        rows = lightgbm.Dataset(self.table.features[used], self.table.fault[used], weight=weights[used])
        return lightgbm.train(self.settings, rows, TREES)

    def _predict_out_of_fold(self, trees: list["lightgbm.Booster"]) -> Array:
        uncorrected = Forest(trees, self.columns, np.ones(self._fault_count))
        predicted = np.zeros((len(self.table), self._fault_count))
        for fold in range(self.folds):
            rows = self.table.fold == fold
            predicted[rows] = uncorrected.probabilities(self.table.features[rows], fold)
        return predicted

    def _odds_per_error(self, weights: Array, trust: Array) -> Array:
        """(faults,) the prior correction that one real error of each fault would call for."""
        planted = np.bincount(self.table.fault, weights, self._fault_count)
        return (planted >= MIN_PLANTED) * planted[0] / np.maximum(planted, 1) / max(trust.sum(), 1)

    def _count_real_faults(self, weights: Array, predicted: Array, clear: float | None) -> Array:
        """(faults,) the given rows that show each fault clearly, divided by the share of planted rows that do.

        With no threshold `clear`, a row shows it clearly if it scores as high as the median planted row.
        """
        table = self.table
        counts = np.zeros(self._fault_count)
        for fault, strata in self.strata.items():
            for stratum in strata:
                planted = stratum & (table.fault == fault) & (weights > 0)
                if not planted.any():
                    continue
                scores = predicted[planted, fault]
                quantiles = [0.5, 1 - MIN_CLEAR_SHARE]
                median, clearest = np.quantile(scores, quantiles, weights=weights[planted], method="inverted_cdf")
                threshold = median if clear is None else min(clear, clearest)
                recall = np.average(scores >= threshold, weights=weights[planted])
                counts[fault] += (predicted[stratum & table.is_given, fault] >= threshold).sum() / recall
        return np.maximum(counts, MIN_RATE * table.is_given.sum())


def _odds_of_error(predicted: Array, odds: Array) -> Array:
    return predicted[:, 1:] @ odds[1:] / np.maximum(predicted[:, 0], 1e-12)


def _lowered_to_counts(odds: Array, given: Array, counts: Array) -> Array:
    """Distrusting doubtful rows makes the trees too sure, so lower the odds until they expect no more than counted."""
    for factor in np.geomspace(1, 1 / MAX_LOWERING, 15):
        expected = (1 - 1 / (1 + factor * _odds_of_error(given, odds))).sum()
        if expected <= counts[1:].sum():
            break
    return np.append(1, factor * odds[1:])


def _by_class(labels: Table, fault: Fault) -> list[Array]:
    """Masks of the rows of each class that has enough planted wrong labels, and one of the rest together.

    People mistake one class for one other, and planting does so for all. Over all classes at once, the clearest
    planted rows would be those of mistakes that nobody made, and the count would be zero.
    """
    classes, planted = np.unique(labels.classes[labels.fault == fault], return_counts=True)
    common = classes[planted >= MIN_PLANTED_OF_CLASS]
    return [*(labels.classes == index for index in common), ~np.isin(labels.classes, common)]
