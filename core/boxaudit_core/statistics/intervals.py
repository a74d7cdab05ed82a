"""Proportions, such as a recall or an error rate, and their confidence intervals. Every interval is at 95 %."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array

# A two-sided 95 % interval ends at this quantile, and Z is that quantile of the normal distribution.
_UPPER_QUANTILE = 0.975
Z = 1.96

# In `adjust_for_prior_shift`, the assumed rate is a prior that weighs as much as this many labels. It keeps one
# likely error
# in a small batch from raising the probabilities of all the other labels.
PRIOR_LABELS = 50
_EM_ITERATIONS = 200
_EM_RATE_RANGE = (1e-3, 0.9)


def wilson_interval(share: float, objects: float) -> tuple[float, float]:
    """Give the 95 % Wilson score interval of a measured proportion.

    Args:
        share: The measured proportion, such as a recall, from 0 to 1.
        objects: The number of independent objects that it was measured on.

    Returns:
        The lower and upper ends of the interval. With no objects, they are 0 and 1.

    Raises:
        BoxauditError: If `share` is not from 0 to 1.
    """
    _require_shares(share)
    if objects <= 0:
        return 0.0, 1.0
    denominator = 1 + Z**2 / objects
    centre = (share + Z**2 / (2 * objects)) / denominator
    half_width = Z * math.sqrt(share * (1 - share) / objects + Z**2 / (4 * objects**2)) / denominator
    return max(centre - half_width, 0.0), min(centre + half_width, 1.0)


def normal_margin(share: float, objects: float) -> float:
    """Give the 95 % margin of error of a measured proportion, by the normal approximation (the Wald interval).

    It is too narrow for few objects, and for shares near 0 or 1. Prefer `wilson_interval`.

    Args:
        share: The measured proportion, such as a recall, from 0 to 1.
        objects: The number of independent objects that it was measured on.

    Returns:
        The half-width of the interval. With no objects, it is 1.

    Raises:
        BoxauditError: If `share` is not from 0 to 1.
    """
    _require_shares(share)
    if objects > 0:
        return Z * math.sqrt(share * (1 - share) / objects)
    return 1.0


def objects_needed(share: float, margin: float) -> int:
    """Give the sample size that measures a proportion to within a margin, by the normal approximation.

    Args:
        share: The proportion that you expect to measure, such as a recall.
        margin: The wanted half-width of the 95 % interval.

    Returns:
        The number of independent objects.

    Raises:
        BoxauditError: If either argument is not strictly between 0 and 1.
    """
    if not (0 < share < 1 and 0 < margin < 1):
        raise BoxauditError(f"The recall and the margin must lie between 0 and 1; got {share} and {margin}.")
    return math.ceil(Z**2 * share * (1 - share) / margin**2)


def measured_accuracy(true: float, wrong_labels: float, classes: int) -> float:
    """Give the accuracy that a classifier appears to have against noisy test labels.

    It assumes that the classifier and the labels err independently, and uniformly over the other classes.

    Args:
        true: The classifier's accuracy against correct labels, from 0 to 1.
        wrong_labels: The share of the test labels that have the wrong class, from 0 to 1.
        classes: The number of classes.

    Returns:
        The expected share of predictions that agree with the noisy labels.

    Raises:
        BoxauditError: If `true` or `wrong_labels` is not from 0 to 1.
    """
    _require_shares(true, wrong_labels)
    both_right = true * (1 - wrong_labels)
    same_mistake = (1 - true) * wrong_labels / max(classes - 1, 1)
    return both_right + same_mistake


def corrected_accuracy(measured: float, wrong_labels: float, classes: int) -> float | None:
    """Recover a classifier's true accuracy from that against noisy test labels. This inverts `measured_accuracy`.

    Args:
        measured: The accuracy against the noisy labels.
        wrong_labels: The share of the test labels that have the wrong class, from 0 to 1.
        classes: The number of classes.

    Returns:
        The true accuracy. None if no classifier could score `measured` against such labels, or if the labels are
        no better than chance.

    Raises:
        BoxauditError: If `wrong_labels` is not from 0 to 1.
    """
    if_always_wrong = measured_accuracy(0, wrong_labels, classes)
    if_always_right = measured_accuracy(1, wrong_labels, classes)
    if if_always_wrong < if_always_right and if_always_wrong <= measured <= if_always_right:
        return (measured - if_always_wrong) / (if_always_right - if_always_wrong)
    return None


def kappa(confusion: Array) -> float | None:
    """Cohen's kappa of a confusion matrix. None if the matrix is empty, or if chance alone gives full agreement."""
    if not confusion.any():
        return None
    joint = confusion / max(confusion.sum(), 1)
    observed_agreement = float(joint.trace())
    chance_agreement = float(joint.sum(axis=0) @ joint.sum(axis=1))
    if chance_agreement >= 1:
        return None
    return (observed_agreement - chance_agreement) / (1 - chance_agreement)


def _require_shares(*values: float) -> None:
    for value in values:
        if not 0 <= value <= 1:
            raise BoxauditError(f"Wanted a share from 0 to 1, such as 0.8; got {value}.")


@dataclass(frozen=True)
class Estimate:
    """An error rate with its 95 % confidence interval.

    Attributes:
        images: The number of images that it rests on.
        labels: The number of labels, including the missing ones.
        errors: The number of errors. Counts are fractional if they are sums of probabilities.
        rate: `errors` divided by `labels`.
        low: The lower end of the interval.
        high: The upper end of the interval.
    """

    images: int
    labels: float
    errors: float
    rate: float
    low: float
    high: float


def estimate(counts: ArrayLike) -> Estimate | None:
    """Estimate an error rate from (images, 2) counts: each image's labels and errors. None if there are no labels.

    Errors cluster by image, so labels are not independent. The interval is Wilson's, at the effective sample size.
    """
    labels, errors = np.array(counts, dtype=np.float64).reshape(-1, 2).T
    total_labels = float(labels.sum())
    total_errors = float(errors.sum())
    if total_labels == 0:
        return None
    rate = min(total_errors / total_labels, 1)
    low, high = wilson_interval(rate, _effective_sample_size(labels, errors, rate))
    return Estimate(
        images=len(labels),
        labels=round(total_labels, 1),
        errors=round(total_errors, 1),
        rate=round(rate, 5),
        low=round(low, 5),
        high=round(high, 5),
    )


def _effective_sample_size(labels: Array, errors: Array, rate: float) -> float:
    """How many independent labels would measure the rate as precisely as these do, which are clustered by image."""
    image_count = len(labels)
    total_labels = labels.sum()
    # At worst, the labels of an image are all right or all wrong, and each image is one weighted observation. Kish's
    # formula gives that lower bound. It is also the answer when there is no variation to estimate a variance from.
    worst_case = float(total_labels**2 / (labels**2).sum())
    if image_count < 2 or not 0 < rate < 1:
        return worst_case

    # The variance of a ratio estimator under cluster sampling.
    residuals = errors - rate * labels
    variance = image_count / (image_count - 1) * (residuals**2).sum() / total_labels**2
    # This is the number of labels divided by the design effect, which is not allowed to be below 1.
    sample_size = min(rate * (1 - rate) / max(variance, 1e-12), total_labels)

    # The variance is itself an estimate, so shrink the sample as if the interval used Student's t in place of Z.
    # Nearly all of the variance comes from the images with errors, so each of those gives one degree of freedom,
    # up to the usual limit of one less than the number of images.
    degrees_of_freedom = min(int(np.count_nonzero(errors)), image_count - 1)
    sample_size *= (Z / _student_t_quantile(degrees_of_freedom)) ** 2
    return max(float(sample_size), worst_case)


def _student_t_quantile(degrees_of_freedom: int) -> float:
    # Imported here because it is slow to import, and many commands never estimate a rate.
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE))


def adjust_for_prior_shift(scores: Sequence[float], missing: Sequence[bool], labels: int, assumed: float) -> Array:
    """Adjust probabilities of error to the error rate of their own batch: expectation maximisation for prior shift.

    Without this, a model fitted on clean labels would pass a bad batch, and one fitted on noisy labels would fail
    a clean batch.

    Args:
        scores: Each proposal's probability of being an error, if the error rate were `assumed`.
        missing: For each proposal, whether it is of a missing label. Such an error also adds to the label count.
        labels: The number of labels that the model judged.
        assumed: The error rate of the labels that the model was fitted on.

    Returns:
        The adjusted probability of each proposal.
    """
    probabilities = np.clip(scores, 1e-9, 1 - 1e-9)
    is_missing = np.array(missing, dtype=bool)
    assumed_rate = float(np.clip(assumed, *_EM_RATE_RANGE))
    rate = assumed_rate
    for _ in range(_EM_ITERATIONS):
        # E step: by Bayes' rule, replace the assumed prior with the present estimate of the rate.
        error_weights = probabilities * rate / assumed_rate
        correct_weights = (1 - probabilities) * (1 - rate) / (1 - assumed_rate)
        adjusted = error_weights / (error_weights + correct_weights)
        # M step: estimate the rate from the adjusted probabilities.
        expected_errors = adjusted.sum() + PRIOR_LABELS * assumed_rate
        expected_labels = labels + adjusted[is_missing].sum() + PRIOR_LABELS
        rate = float(np.clip(expected_errors / expected_labels, *_EM_RATE_RANGE))
    return adjusted
