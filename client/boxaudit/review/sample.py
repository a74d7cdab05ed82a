"""A review of randomly drawn images, which gives an error rate."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import takewhile

from boxaudit_core.corrections.decisions import Decision, accepted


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
