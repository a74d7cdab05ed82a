"""Shares and how far they can be trusted. Every interval is at 95 %."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array

Z = 1.96
# An assumed rate counts as this many labels, so that one doubtful box casts no doubt on a few others.
PRIOR_LABELS = 50


def wilson_interval(share: float, objects: float) -> tuple[float, float]:
    """For a share, such as a recall, that was measured on that many objects."""
    _require_shares(share)
    if objects <= 0:
        return 0.0, 1.0
    centre = (share + Z**2 / (2 * objects)) / (1 + Z**2 / objects)
    half = Z * math.sqrt(share * (1 - share) / objects + Z**2 / (4 * objects**2)) / (1 + Z**2 / objects)
    return max(centre - half, 0.0), min(centre + half, 1.0)


def normal_margin(share: float, objects: float) -> float:
    """The familiar plus-or-minus. It is too narrow for few objects, and near 0 and 1."""
    _require_shares(share)
    return Z * math.sqrt(share * (1 - share) / objects) if objects > 0 else 1.0


def objects_needed(share: float, margin: float) -> int:
    """To measure the share to within the margin, by the normal form."""
    if not (0 < share < 1 and 0 < margin < 1):
        raise BoxauditError(f"The recall and the margin must lie between 0 and 1; got {share} and {margin}.")
    return math.ceil(Z**2 * share * (1 - share) / margin**2)


def measured_accuracy(true: float, wrong_labels: float, classes: int) -> float:
    """What a model scores against labels of which that share is wrong, if both err at random and independently."""
    _require_shares(true, wrong_labels)
    return true * (1 - wrong_labels) + (1 - true) * wrong_labels / max(classes - 1, 1)


def corrected_accuracy(measured: float, wrong_labels: float, classes: int) -> float | None:
    """The inverse. None if no model could score that against such labels."""
    worst, best = (measured_accuracy(true, wrong_labels, classes) for true in (0, 1))
    return (measured - worst) / (best - worst) if worst <= measured <= best and worst < best else None


def kappa(confusion: Array) -> float | None:
    """Cohen's: agreement beyond chance. None where chance alone gives full agreement."""
    shares = confusion / max(confusion.sum(), 1)
    chance = float(shares.sum(0) @ shares.sum(1))
    return (float(shares.trace()) - chance) / (1 - chance) if confusion.any() and chance < 1 else None


def _require_shares(*values: float) -> None:
    if wrong := [value for value in values if not 0 <= value <= 1]:
        raise BoxauditError(f"Wanted a share from 0 to 1, such as 0.8; got {wrong[0]}.")


@dataclass(frozen=True)
class Estimate:
    """`rate` is errors over labels, the missing ones included. `low` to `high` is its interval."""

    images: int
    labels: float
    errors: float
    rate: float
    low: float
    high: float


def estimate(counts: ArrayLike) -> Estimate | None:
    """From each image's labels and errors.

    The interval is Wilson's, for the fewer independent labels that these are worth: errors come in clumps by image.
    """
    labels, errors = np.array(counts, dtype=np.float64).reshape(-1, 2).T
    if not labels.sum():
        return None
    rate, n = min(float(errors.sum() / labels.sum()), 1), len(labels)
    # The fewest that they can be worth is one for each image, and with no spread to go by, that is what counts.
    worth = float(labels.sum() ** 2 / (labels**2).sum())
    if n > 1 and 0 < rate < 1:
        variance = n / (n - 1) * ((errors - rate * labels) ** 2).sum() / labels.sum() ** 2
        # Student's quantile in place of Z, since that variance is itself an estimate, from the images with errors.
        inflation = (1 + (Z**2 + 1) / (4 * max(int(np.count_nonzero(errors)) - 1, 0.5))) ** 2
        worth = max(float(min(rate * (1 - rate) / max(variance, 1e-12), labels.sum()) / inflation), worth)
    rounded = (round(value, 5) for value in (rate, *wilson_interval(rate, worth)))
    return Estimate(n, round(float(labels.sum()), 1), round(float(errors.sum()), 1), *rounded)


def at_own_rate(scores: Sequence[float], missing: Sequence[bool], labels: int, assumed: float) -> Array:
    """Probabilities of error that assumed one error rate, moved to the rate that they themselves point to.

    This is expectation maximisation for a shifted prior. Without it, a model fitted on clean labels would excuse
    a bad batch, and one fitted on bad labels would fail a clean batch.
    """
    given, adds_a_label = np.clip(scores, 1e-9, 1 - 1e-9), np.array(missing, dtype=bool)
    rate = assumed = float(np.clip(assumed, 1e-3, 0.9))
    for _ in range(200):
        raised = given * rate / assumed
        moved = raised / (raised + (1 - given) * (1 - rate) / (1 - assumed))
        errors, among = moved.sum() + PRIOR_LABELS * assumed, labels + moved[adds_a_label].sum() + PRIOR_LABELS
        rate = float(np.clip(errors / among, 1e-3, 0.9))
    return moved
