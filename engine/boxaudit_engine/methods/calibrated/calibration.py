"""Learns the probability of each fault from a rehearsal, with no label known to be right.

The trees first learn planted errors against the given labels, which hold real errors too. Where a
fault's planted rows crowd together, the given rows among them tell how common it really is. Each
later round gives less weight to the given rows that look wrong, so the last one compares errors
with correct labels, and its odds, scaled to the real rates, are those of a real error. Each fold's
trees learn from the other folds' rows.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_engine.methods.calibrated.features import Columns
from boxaudit_engine.methods.calibrated.synthetic_errors import FAULTS, SyntheticErrors, Table, matrix

if TYPE_CHECKING:
    import lightgbm

ROUNDS = 3
# A fault's real count is read from the rows with this probability of it, or else from the clearest planted share.
CLEAR, MIN_CLEAR_SHARE = 0.8, 0.25
# A fault that could be planted fewer times than this is never proposed, such as a wrong class where there is one.
MIN_PLANTED = 10
MIN_PLANTED_OF_CLASS = 50
MAX_LOWERING = 4
# A given row stops counting as right when its probability of error reaches this.
DISTRUST = 0.85
# A fault that the dataset seems not to hold is still possible in the next image.
MIN_RATE = 0.001
TREES = 90
_SETTINGS: dict[str, object] = {
    "learning_rate": 0.12,
    "num_leaves": 12,
    "min_data_in_leaf": 30,
    "min_sum_hessian_in_leaf": 1.0,
    "lambda_l2": 5.0,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
# More of these can only make an object likelier to be missing, however many like it are unlabelled.
_RISING = ("confidence", "foreground", "fit", "top_agreement", "steadiness", "objectness")
_FALLING = ("spread", "label_iou", "settled_iou", "loose_iou", "stronger_iou", "within_stronger", "within_label")


@dataclass(frozen=True)
class Forest:
    """One set of trees for each fold. `odds` corrects for how much more often each fault was planted than it occurs."""

    trees: list["lightgbm.Booster"]
    columns: list[str]
    odds: Array

    def judge(self, clues: Columns, fold: int) -> Array:
        return self.probabilities(matrix(clues, self.columns), fold)

    def probabilities(self, clues: Array, fold: int) -> Array:
        """(rows, faults), where fault 0 is none."""
        if not len(clues):
            return np.zeros((0, len(self.odds)))
        p = np.asarray(self.trees[fold].predict(clues, num_threads=1 if len(clues) < 1000 else 0))
        return _weighed(np.column_stack([1 - p, p]) if p.ndim == 1 else p, self.odds)


def _weighed(p: Array, odds: Array) -> Array:
    return p * odds / np.maximum(p @ odds, 1e-300)[:, None]


def learn(rehearsal: SyntheticErrors, folds: int, seed: int) -> tuple[Forest, Forest, float]:
    """The forest for labels, that for unclaimed detections, and the share of errors that they see in the labels."""
    settings = _SETTINGS | {"seed": seed % 2**31}
    many = settings | {"objective": "multiclass", "num_class": len(FAULTS)}
    for_labels, trust, wrong = _learn(rehearsal.labels, rehearsal.label_columns, len(FAULTS), many, folds, None)
    slopes = [(name in _RISING) - (name in _FALLING) for name in rehearsal.unclaimed_columns]
    two = settings | {"objective": "binary", "monotone_constraints": slopes}
    for_unclaimed, _, missing = _learn(rehearsal.unclaimed, rehearsal.unclaimed_columns, 2, two, folds, trust)
    return for_labels, for_unclaimed, round((wrong + missing) / (len(trust) + missing), 5)


def _learn(
    table: Table, columns: list[str], faults: int, settings: dict[str, object], folds: int, source_trust: Array | None
) -> tuple[Forest, Array, float]:
    """The forest, how far each given row can be trusted to be right, and how many of them it expects to be wrong."""
    trust, counts = np.ones(table.given.sum()), np.zeros(faults)
    parts = {fault: [np.ones(len(table), dtype=bool)] for fault in range(1, faults)}
    if faults == len(FAULTS):
        parts[FAULTS.index("wrong_class")] = _by_class(table, columns)
    for finished in range(ROUNDS):
        sources = trust if source_trust is None else source_trust
        weights = np.where(table.fault > 0, np.append(sources, 1)[table.source], np.append(trust, 1)[table.origin])
        trees = [_grow(table, weights * (table.fold != fold), settings) for fold in range(folds)]
        raw, p = Forest(trees, columns, np.ones(faults)), np.zeros((len(table), faults))
        for fold in range(folds):
            p[table.fold == fold] = raw.probabilities(table.clues[table.fold == fold], fold)
        fitted = np.bincount(table.fault, weights, faults)
        per_error = (fitted >= MIN_PLANTED) * fitted[0] / np.maximum(fitted, 1) / max(trust.sum(), 1)
        if finished:
            counts = _real_counts(table, weights, _weighed(p, np.append(1, (counts * per_error)[1:])), CLEAR, parts)
        else:
            counts = _real_counts(table, weights, p, None, parts)
        odds, given = np.append(1, (counts * per_error)[1:]), p[table.given]
        if finished:
            odds = _within_counts(odds, given, counts)
        against = given[:, 1:] @ odds[1:] / np.maximum(given[:, 0], 1e-12)
        # At first the errors are weighed against all given rows, themselves among them: that is a probability.
        wrong = against / (1 + against) if finished else against
        trust = 1 - np.minimum(wrong / DISTRUST, 1)
    return Forest(trees, columns, odds), trust, float(wrong.sum())


def _within_counts(odds: Array, p: Array, counts: Array) -> Array:
    """Distrusting doubtful rows makes the trees too sure, so lower the odds until they expect no more than is there."""
    for factor in np.geomspace(1, 1 / MAX_LOWERING, 15):
        against = factor * (p[:, 1:] @ odds[1:])
        if (against / np.maximum(against + p[:, 0], 1e-12)).sum() <= counts[1:].sum():
            break
    return np.append(1, factor * odds[1:])


def _grow(table: Table, weights: Array, settings: dict[str, object]) -> "lightgbm.Booster":
    import lightgbm

    used = weights > 0
    return lightgbm.train(settings, lightgbm.Dataset(table.clues[used], table.fault[used], weight=weights[used]), TREES)


def _by_class(table: Table, columns: list[str]) -> list[Array]:
    """The rows of each class that has enough planted wrong labels, and those of the rest together.

    People mistake one class for one other, and planting does for all. Over all classes at once, the clearest
    planted rows would be those of the mistakes that nobody made, and the count would be none.
    """
    share = table.clues[:, columns.index("class_share")]
    classes, planted = np.unique(share[table.fault == FAULTS.index("wrong_class")], return_counts=True)
    common = classes[planted >= MIN_PLANTED_OF_CLASS]
    return [*(share == one for one in common), ~np.isin(share, common)]


def _real_counts(table: Table, weights: Array, p: Array, clear: float | None, parts: dict[int, list[Array]]) -> Array:
    """How many given rows have each fault: those that show it clearly, over the share of planted rows that do.

    Clearly is from the probability `clear`; while `p` is not yet one, it is as clearly as half of the planted.
    Each fault is counted in each of its `parts` of the rows.
    """
    counts = np.zeros(p.shape[1])
    for fault, rows in ((fault, rows) for fault, own in parts.items() for rows in own):
        planted = rows & (table.fault == fault) & (weights > 0)
        if planted.any():
            scores, own = p[planted, fault], weights[planted]
            half, top = np.quantile(scores, [0.5, 1 - MIN_CLEAR_SHARE], weights=own, method="inverted_cdf")
            bar = half if clear is None else min(clear, top)
            counts[fault] += (p[rows & table.given, fault] >= bar).sum() / np.average(scores >= bar, weights=own)
    return np.maximum(counts, MIN_RATE * table.given.sum())
