"""The exemplar index: what the labels that look most like a box are called.

A box is compared only with the labels of other folds, so never with its own image or a near-duplicate of it.
Two classifiers vote. Nearest neighbours need only a few labels of a class. A ridge classifier is not swayed
by a cluster of look-alikes that were all given the same wrong class.

Shapes: E exemplars, N query boxes, D numbers in an appearance vector, C classes, F folds.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from threadpoolctl import ThreadpoolController

from boxaudit_core.geometry import Array
from boxaudit_engine.evidence import Rows

# The index keeps at most this many labels of a class, and this many in all, so that exact search stays quick.
MAX_PER_CLASS = 1500
MAX_EXEMPLARS = 30_000

# This many nearest exemplars vote, each with the weight exp(cosine similarity / temperature).
NEIGHBOURS = 30
NEIGHBOUR_TEMPERATURE = 0.05
# Added to each class's share of the votes, so that a class with none is unlikely but not impossible.
VOTE_SMOOTHING = 0.01
RIDGE_PENALTY = 3.0
# The ridge classifier's outputs run from about 0 to 1. Times this, they serve as logits.
RIDGE_SCALE = 20.0
# An exemplar's weight is its class's size to the power of minus this. At 1, classes would count equally,
# and the few wrong labels in a rare class would outvote a common one.
CLASS_BALANCE = 0.5
# Boxes are compared in blocks of this many, to bound the memory.
_BLOCK = 512


@dataclass(frozen=True)
class Exemplars(Rows):
    # (E, D), of unit length.
    appearance: Array
    classes: Array
    folds: Array


@dataclass(frozen=True)
class Votes(Rows):
    """The index's opinion of some boxes."""

    # (N, C) the log-probability of each class, from both classifiers.
    log_probabilities: Array
    # (N, C) the cosine similarity of the nearest exemplar of each class, or 0 if there is none.
    similarity: Array

    def abstaining(self, classes: Array) -> "Votes":
        """A copy in which a box's own class, given as (N,), ties with the best one if it has no exemplars.

        The index cannot hold it against a label that it has never seen that class.
        """
        rows = np.flatnonzero(self.similarity[np.arange(len(classes)), classes] == 0)
        log_probabilities = self.log_probabilities.copy()
        log_probabilities[rows, classes[rows]] = log_probabilities[rows].max(1)
        return Votes(log_probabilities, self.similarity)


class ExemplarIndex:
    def __init__(self, exemplars: Exemplars, ridge: Array) -> None:
        """`exemplars` are sorted by class. `ridge` is (F, D + 1, C): each fold's weights, with the bias last."""
        self._exemplars = exemplars
        self._ridge = ridge
        self._thread_pools = ThreadpoolController()
        self.class_counts = np.bincount(exemplars.classes, minlength=ridge.shape[2])

    @classmethod
    def build(cls, labels: Exemplars, classes: int, folds: int, seed: int) -> "ExemplarIndex":
        """The ridge classifiers learn from every label. The neighbours are a sample of each class."""
        ridge = np.stack([_fit_ridge(labels[labels.folds != fold], classes) for fold in range(folds)])
        sample = labels[_sample_by_class(labels.classes, seed)]
        return cls(Exemplars(sample.appearance.astype(np.float16), sample.classes, sample.folds), ridge)

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "ExemplarIndex":
        return cls(Exemplars(arrays["appearance"], arrays["classes"], arrays["folds"]), arrays["ridge"])

    def to_arrays(self) -> dict[str, Array]:
        exemplars = self._exemplars
        return {
            "appearance": exemplars.appearance,
            "classes": exemplars.classes,
            "folds": exemplars.folds,
            "ridge": self._ridge,
        }

    def vote(self, appearance: Array, fold: int) -> Votes:
        """Compare boxes of an image of `fold`, given as (N, D) appearance vectors, with the other folds' labels."""
        blocks = np.array_split(appearance.astype(np.float32), len(appearance) // _BLOCK + 1)
        # numpy's BLAS threads go on spinning after a product, and would take cores from the detector.
        with self._thread_pools.limit(limits=1, user_api="blas"):
            return Votes.joined([self._vote_on_block(block, fold) for block in blocks])

    def _vote_on_block(self, appearance: Array, fold: int) -> Votes:
        exemplars = self._outside_fold[fold]
        similarity = appearance @ exemplars.appearance.T

        neighbour_logits = np.log(self._neighbour_shares(similarity, exemplars.classes) + VOTE_SMOOTHING)
        weights = self._ridge[fold]
        ridge_logits = RIDGE_SCALE * (appearance @ weights[:-1] + weights[-1])

        nearest = np.zeros(ridge_logits.shape)
        present, starts = np.unique(exemplars.classes, return_index=True)
        nearest[:, present] = np.maximum.reduceat(similarity, starts, axis=1)
        return Votes(log_softmax((neighbour_logits + ridge_logits) / 2), nearest)

    def cross_validate(self) -> tuple[Array, Array]:
        """Each exemplar's class, (E,), and the other folds' log-probabilities for it, (E, C)."""
        exemplars = self._exemplars
        log_probabilities = np.zeros((len(exemplars), len(self.class_counts)), dtype=np.float32)
        for fold in range(len(self._ridge)):
            rows = exemplars.folds == fold
            log_probabilities[rows] = self.vote(exemplars.appearance[rows], fold).log_probabilities
        return exemplars.classes, log_probabilities

    @cached_property
    def _outside_fold(self) -> list[Exemplars]:
        stored = self._exemplars
        exemplars = Exemplars(stored.appearance.astype(np.float32), stored.classes, stored.folds)
        return [exemplars[exemplars.folds != fold] for fold in range(len(self._ridge))]

    def _neighbour_shares(self, similarity: Array, classes: Array) -> Array:
        """(N, C): each class's share of the nearest exemplars' votes."""
        shares = np.zeros((len(similarity), len(self.class_counts)))
        count = min(NEIGHBOURS, len(classes))
        if not count:
            return shares
        nearest = np.argpartition(similarity, -count, axis=1)[:, -count:]
        weights = np.exp((np.take_along_axis(similarity, nearest, 1) - 1.0) / NEIGHBOUR_TEMPERATURE, dtype=np.float64)
        weights /= self.class_counts[classes[nearest]] ** CLASS_BALANCE
        np.add.at(shares, (np.arange(len(similarity))[:, None], classes[nearest]), weights)
        return shares / shares.sum(1, keepdims=True)


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def _fit_ridge(labels: Exemplars, classes: int) -> Array:
    """(D + 1, C): weighted ridge regression from the centred appearance to the one-hot class."""
    dimensions = labels.appearance.shape[1]
    if not len(labels):
        return np.zeros((dimensions + 1, classes))
    weights = np.bincount(labels.classes)[labels.classes] ** -CLASS_BALANCE
    weights /= weights.mean()
    mean = np.average(labels.appearance, axis=0, weights=weights)
    centred = labels.appearance - mean
    weighted = centred * weights[:, None]

    class_sums = np.zeros((classes, dimensions))
    np.add.at(class_sums, labels.classes, weighted)
    coefficients = np.linalg.solve(weighted.T @ centred + RIDGE_PENALTY * np.eye(dimensions), class_sums.T)
    priors = np.bincount(labels.classes, weights, classes) / len(labels)
    bias = priors - mean @ coefficients
    return np.vstack([coefficients, bias])


def _sample_by_class(classes: Array, seed: int) -> Array:
    """The rows to keep, sorted by class. Classes take turns to draw one of their labels, so rare ones stay whole."""
    shuffled = np.random.default_rng(seed).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    turn = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    drawn = np.argsort(turn, kind="stable")[:MAX_EXEMPLARS]
    return by_class[np.sort(drawn[turn[drawn] < MAX_PER_CLASS])]
