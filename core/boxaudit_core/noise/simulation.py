"""The error simulation of Schubert et al., section 3.1.2, on a whole dataset."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Box
from boxaudit_core.noise import recipes
from boxaudit_core.records import ANY_CLASS, Dataset, ErrorType, KnownError, Label, Sample


@dataclass(frozen=True)
class Simulation:
    """A dataset with planted errors, and the list of those errors."""

    noisy: Dataset
    errors: tuple[KnownError, ...]


def simulate(dataset: Dataset, gamma: float, seed: int) -> Simulation:
    """Apply each of drop, flip, shift and spawn to floor(gamma / 4 * labels) labels. No label gets two recipes.

    Crowds and difficult labels are kept as they are. Broken labels, ignored regions and images of
    unknown size are left out.
    """
    rng = np.random.default_rng(seed)
    samples = [sample for sample in dataset.samples if sample.size_wh]
    true_labels = _valid_labels(samples)
    eligible_rows = [row for row, (_, label) in enumerate(true_labels) if not (label.crowd or label.difficult)]
    # Exact arithmetic, since a float product can fall just below a whole number and be floored to one less.
    errors_per_recipe = int(Fraction(str(gamma)) * len(eligible_rows) / len(recipes.PAPER_RECIPES))
    if len(samples) < 2 or not eligible_rows:
        raise DatasetError("Planting errors needs some labels, and two images whose size is known.")

    shuffled_rows = rng.permutation(eligible_rows).tolist()
    planned_recipes = np.repeat(recipes.PAPER_RECIPES, errors_per_recipe).tolist()
    recipe_by_row = dict(zip(shuffled_rows, planned_recipes, strict=False))

    # Labels get random ids and are then sorted by id, so that neither an id nor the order gives an error away.
    id_count = len(true_labels) + errors_per_recipe  # each spawn adds a label
    new_ids = iter((1 + rng.permutation(id_count)).tolist())

    labels_by_image: list[list[Label]] = [[] for _ in samples]
    errors = []
    for row, (image_index, true_label) in enumerate(true_labels):
        sample = samples[image_index]
        recipe = recipe_by_row.get(row)
        label = replace(true_label, id=next(new_ids))
        if recipe == "drop":
            errors.append(_known_error("missing", sample, wrong_label=None, true_label=true_label))
            continue
        if recipe == "spawn":
            target_index = _draw_other_image(image_index, len(samples), rng)
            target = samples[target_index]
            copy = replace(true_label, id=next(new_ids), xyxy=_transfer_box(true_label.xyxy, sample, target))
            labels_by_image[target_index].append(copy)
            errors.append(KnownError(type="spurious", image=target.name, xyxy=copy.xyxy, annotation_id=copy.id))
        elif recipe in ("flip", "shift"):
            wrong_label = _flip(label, dataset.classes, rng) if recipe == "flip" else _shift(label, rng)
            if wrong_label is not None:
                errors.append(_known_error(recipes.TYPE_OF[recipe], sample, wrong_label, true_label))
                label = wrong_label
        labels_by_image[image_index].append(label)

    noisy_samples = []
    for sample, labels in zip(samples, labels_by_image, strict=True):
        labels.sort(key=lambda label: label.id)
        noisy_samples.append(replace(sample, labels=tuple(labels)))
    return Simulation(noisy=replace(dataset, samples=tuple(noisy_samples), findings=()), errors=tuple(errors))


def _valid_labels(samples: Sequence[Sample]) -> list[tuple[int, Label]]:
    """Every label that is neither broken nor an ignored region, each with the index of its image."""
    valid = []
    for image_index, sample in enumerate(samples):
        usable, _ = rules.screen(sample.labels, sample.size_wh, sample.name)
        for position in usable:
            label = sample.labels[position]
            if label.category != ANY_CLASS:
                valid.append((image_index, label))
    return valid


def _flip(label: Label, classes: Sequence[str], rng: np.random.Generator) -> Label | None:
    other_class = recipes.draw_other_class(classes.index(label.category), np.ones(len(classes)), rng)
    return None if other_class is None else replace(label, category=classes[other_class])


def _shift(label: Label, rng: np.random.Generator) -> Label | None:
    xyxy = recipes.perturb_box(np.array(label.xyxy), "shift", size_wh=None, rng=rng)
    return None if xyxy is None else replace(label, xyxy=geometry.rounded(xyxy))


def _draw_other_image(image_index: int, image_count: int, rng: np.random.Generator) -> int:
    offset = 1 + int(rng.integers(image_count - 1))
    return (image_index + offset) % image_count


def _transfer_box(xyxy: Box, source: Sample, target: Sample) -> Box:
    """The box at the same relative place in another image. The paper needs no scaling: its images have one size."""
    scale_xy = np.divide(target.size_wh or 1, source.size_wh or 1).tolist()
    return geometry.rounded(geometry.scaled(xyxy, scale_xy))


def _known_error(type: ErrorType, sample: Sample, wrong_label: Label | None, true_label: Label) -> KnownError:
    return KnownError(
        type=type,
        image=sample.name,
        xyxy=(wrong_label or true_label).xyxy,
        annotation_id=wrong_label.id if wrong_label else None,
        true_xyxy=true_label.xyxy,
        true_category=true_label.category,
    )
