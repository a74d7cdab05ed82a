"""The error rate that a review of randomly drawn images gives."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from boxaudit_core.decisions import Decision, accepted

Z = 1.96


@dataclass(frozen=True)
class Estimate:
    """`rate` is errors over labels, the missing ones included. `low` to `high` is its 95 % interval."""

    images: int
    labels: int
    errors: int
    rate: float
    low: float
    high: float


def random_order(names: Iterable[str]) -> list[str]:
    """By hash, so that it is the same after every audit and owes nothing to the model."""
    return sorted(names, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())


def checked_so_far(order: Sequence[str], decisions: Sequence[Decision]) -> list[tuple[int, int]]:
    """The labels and errors of each image up to the first unchecked one. Past a gap, a sample is not random."""
    own = [decision for decision in decisions if decision.origin == "sample"]
    labels = {d.image: d.labels or 0 for d in own if d.verdict == "checked"}
    faults = {(d.image, d.id if d.type == "missing" else d.position): d for d in accepted(own)}.values()
    errors, missing = Counter(d.image for d in faults), Counter(d.image for d in faults if d.type == "missing")
    return [(labels[name] + missing[name], errors[name]) for name in takewhile(labels.__contains__, order)]


def estimate(counts: Sequence[tuple[int, int]]) -> Estimate | None:
    """Wilson's interval, for the fewer independent labels that these are worth: errors come in clumps by image."""
    labels, errors = np.array(counts, dtype=np.float64).reshape(-1, 2).T
    if not labels.sum():
        return None
    rate, n = errors.sum() / labels.sum(), len(counts)
    # The fewest that they can be worth is one for each image, and with no spread to go by, that is what counts.
    worth = float(labels.sum() ** 2 / (labels**2).sum())
    if n > 1 and 0 < rate < 1:
        variance = n / (n - 1) * ((errors - rate * labels) ** 2).sum() / labels.sum() ** 2
        # Student's quantile in place of Z, since that variance is itself an estimate, from the images with errors.
        inflation = (1 + (Z**2 + 1) / (4 * max(int(np.count_nonzero(errors)) - 1, 0.5))) ** 2
        worth = max(float(min(rate * (1 - rate) / max(variance, 1e-12), labels.sum()) / inflation), worth)
    centre = (rate + Z**2 / (2 * worth)) / (1 + Z**2 / worth)
    half = Z * math.sqrt(rate * (1 - rate) / worth + Z**2 / (4 * worth**2)) / (1 + Z**2 / worth)
    return Estimate(n, int(labels.sum()), int(errors.sum()), rate, max(centre - half, 0), min(centre + half, 1))
