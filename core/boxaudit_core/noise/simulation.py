"""The error simulation of Schubert et al., section 3.1.2, on a whole dataset."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.errors import DatasetError
from boxaudit_core.noise import recipes
from boxaudit_core.records import ANY_CLASS, Dataset, KnownError, Label, Sample

GAMMA = 0.2


@dataclass(frozen=True)
class Simulation:
    noisy: Dataset
    errors: tuple[KnownError, ...]


def simulate(dataset: Dataset, gamma: float, seed: int) -> Simulation:
    """Drops, flips, shifts and spawns floor(gamma / 4 * labels) labels each, and none twice.

    Crowds and difficult labels are kept as they are. Broken labels, ignored regions and images of
    unknown size are left out.
    """
    rng = np.random.default_rng(seed)
    samples = [sample for sample in dataset.samples if sample.size_wh]
    given = [(index, s.labels[i]) for index, s in enumerate(samples) for i in rules.screen(s.labels, s.size_wh, "")[0]]
    given = [(index, label) for index, label in given if label.category != ANY_CLASS]
    open_rows = [row for row, (_, label) in enumerate(given) if not (label.crowd or label.difficult)]
    each = int(Fraction(str(gamma)) * len(open_rows) / 4)
    if len(samples) < 2 or not open_rows:
        raise DatasetError("Planting errors needs some labels, and two images whose size is known.")
    plan = dict(zip(rng.permutation(open_rows).tolist(), np.repeat(recipes.PAPER_RECIPES, each).tolist(), strict=False))

    # Ids are dealt at random and set the order, so that neither gives an error away.
    ids = iter((1 + rng.permutation(len(given) + each)).tolist())
    labels: list[list[Label]] = [[] for _ in samples]
    errors = []
    for row, (image, true) in enumerate(given):
        recipe, label = plan.get(row), replace(true, id=next(ids))
        if recipe == "drop":
            errors.append(KnownError("missing", samples[image].name, true.xyxy, None, true.xyxy, true.category))
            continue
        wrong = None
        if recipe == "flip":
            flipped = recipes.flipped(dataset.classes.index(true.category), np.ones(len(dataset.classes)), rng)
            wrong = None if flipped is None else replace(label, category=dataset.classes[flipped])
        elif recipe == "shift":
            shifted = recipes.moved(np.array(true.xyxy), "shift", None, rng)
            wrong = None if shifted is None else replace(label, xyxy=geometry.rounded(shifted))
        elif recipe == "spawn":
            other = (image + 1 + int(rng.integers(len(samples) - 1))) % len(samples)
            copy = _carried(replace(true, id=next(ids)), samples[image], samples[other])
            labels[other].append(copy)
            errors.append(KnownError("spurious", samples[other].name, copy.xyxy, copy.id))
        if recipe and wrong:
            name = samples[image].name
            errors.append(KnownError(recipes.TYPE_OF[recipe], name, wrong.xyxy, wrong.id, true.xyxy, true.category))
        labels[image].append(wrong or label)
    noisy = (
        replace(s, labels=tuple(sorted(own, key=lambda one: one.id))) for s, own in zip(samples, labels, strict=True)
    )
    return Simulation(replace(dataset, samples=tuple(noisy), findings=()), tuple(errors))


def _carried(label: Label, source: Sample, target: Sample) -> Label:
    """At the same place on another image. The paper's images are all of one size."""
    zoom = np.divide(target.size_wh or 1, source.size_wh or 1).tolist()
    return replace(label, xyxy=geometry.rounded(geometry.scaled(label.xyxy, zoom)))
