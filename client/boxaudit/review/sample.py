"""A review of randomly drawn images, which gives an error rate."""

from collections import Counter
from collections.abc import Iterable, Sequence

from boxaudit_core.corrections.decisions import Decision, accepted
from boxaudit_core.runtime.hashing import digest


def random_order(names: Iterable[str]) -> list[str]:
    """Shuffle by a hash of each name, so that the order is the same after every audit and independent of the model."""
    # Stored decisions rely on this order, so the hash must not change.
    return sorted(names, key=lambda name: digest(ascii(name).encode()))


def checked_so_far(order: Sequence[str], decisions: Sequence[Decision]) -> list[tuple[int, int]]:
    """Count (labels, errors) on each image of `order`, up to the first that has not been checked.

    Images after a gap are left out, because the sample would not be random with them. A missing label counts both as
    a label and as an error.
    """
    sample_decisions = [decision for decision in decisions if decision.origin == "sample"]
    label_counts = {}
    for decision in sample_decisions:
        if decision.verdict == "checked":
            label_counts[decision.image] = decision.labels or 0

    # Several fixes to one label are one error.
    errors = {}
    for decision in accepted(sample_decisions):
        label_key = decision.id if decision.type == "missing" else decision.position
        errors[decision.image, label_key] = decision
    error_counts = Counter(decision.image for decision in errors.values())
    missing_counts = Counter(decision.image for decision in errors.values() if decision.type == "missing")

    counts = []
    for name in order:
        if name not in label_counts:
            break
        counts.append((label_counts[name] + missing_counts[name], error_counts[name]))
    return counts
