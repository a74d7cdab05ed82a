"""Errors of the kinds that people make, written as COCO labels with the truth beside them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np

from boxaudit.experiments.truth_files import write_truth
from boxaudit_core import geometry
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.geometry import Array
from boxaudit_core.noise import recipes
from boxaudit_core.records import Dataset, KnownError, Label, Sample, Truth
from boxaudit_core.statistics.runs import natural_order

RECIPES = ("lookalike", "side", "double", "nest", "merge")
# Only this share of the objects, the smallest, can lose their labels.
SMALL_SHARE = 1 / 3
# A stuck class lasts for this many images, at the least and at the most.
RUN_IMAGES = (3, 20)


def plant_human_errors(dataset: Dataset, rate: float, seed: int, out: Path) -> None:
    """Write noisy.json and truth.json into `out`. Drops, runs and each recipe get equal parts of the `rate`."""
    planter = _Planter(dataset, rate / (len(RECIPES) + 2), np.random.default_rng(seed))
    samples = []
    errors = []
    stuck_classes = planter.draw_runs(dataset)
    for sample in dataset.samples:
        remaining, dropped = planter.drop_small_labels(sample)
        noisy, wrong = planter.corrupt_labels(remaining, stuck_classes.get(sample.name))
        samples.append(noisy)
        errors += dropped + wrong
    write_coco(replace(dataset, samples=tuple(samples)), out / "noisy.json")
    write_truth(Truth(tuple(errors)), out / "truth.json")


class _Planter:
    """Each method returns the changed sample and the errors that it planted."""

    def __init__(self, dataset: Dataset, rate_per_recipe: float, rng: np.random.Generator) -> None:
        self._classes = dataset.classes
        self._rate = rate_per_recipe
        self._rng = rng
        self._label_ids: Iterator[int] = count()
        labels = [label for sample in dataset.samples for label in sample.labels]
        areas = geometry.area(geometry.stack(label.xyxy for label in labels))
        self._small_area = np.quantile(areas, SMALL_SHARE)
        lookalikes = _nearest_in_size(areas, self._class_indices(labels), len(self._classes))
        # The population's boxes are used only for spawns, which are not planted here.
        self._population = recipes.Population(np.zeros((0, 4)), np.zeros(0), lookalikes)

    def drop_small_labels(self, sample: Sample) -> tuple[Sample, list[KnownError]]:
        is_small = geometry.area(geometry.stack(label.xyxy for label in sample.labels)) <= self._small_area
        is_dropped = is_small & (self._rng.random(len(sample.labels)) < self._rate / SMALL_SHARE)
        kept = []
        errors = []
        for label, dropped in zip(sample.labels, is_dropped, strict=True):
            if dropped:
                errors.append(
                    KnownError("missing", sample.name, label.xyxy, true_xyxy=label.xyxy, true_category=label.category)
                )
            else:
                kept.append(label)
        return replace(sample, labels=tuple(kept)), errors

    def draw_runs(self, dataset: Dataset) -> dict[str, int]:
        """For each image of a run, the class whose labels are all given its look-alike there."""
        samples = sorted(dataset.samples, key=lambda sample: natural_order(sample.name))
        labels_left = self._rate * sum(len(sample.labels) for sample in samples)
        stuck_classes = {}
        for start in self._rng.permutation(len(samples)):
            stuck_class = int(self._rng.integers(len(self._classes)))
            for sample in samples[start : start + self._rng.integers(*RUN_IMAGES, endpoint=True)]:
                if labels_left > 0 and sample.name not in stuck_classes:
                    stuck_classes[sample.name] = stuck_class
                    labels_left -= np.count_nonzero(self._class_indices(list(sample.labels)) == stuck_class)
        return stuck_classes

    def corrupt_labels(self, sample: Sample, stuck_class: int | None) -> tuple[Sample, list[KnownError]]:
        boxes = geometry.stack(label.xyxy for label in sample.labels)
        classes = self._class_indices(list(sample.labels))
        rates = dict.fromkeys(RECIPES, self._rate)
        planted = recipes.plant(boxes, classes, sample.size_wh, rates, self._population, self._rng)
        if stuck_class is not None:
            lookalike = self._population.lookalikes[stuck_class].argmax()
            planted = recipes.with_class_swapped(planted, stuck_class, lookalike)
        labels = []
        errors = []
        # In a random order, so that neither the order nor the ids give an error away.
        for row in self._rng.permutation(len(planted.xyxy)):
            label = Label(
                next(self._label_ids), self._classes[planted.classes[row]], geometry.rounded(planted.xyxy[row])
            )
            labels.append(label)
            if planted.recipes[row]:
                true_label = sample.labels[planted.source[row]]
                error = KnownError(
                    type=recipes.TYPE_OF[planted.recipes[row]],
                    image=sample.name,
                    xyxy=label.xyxy,
                    annotation_id=label.id,
                    true_xyxy=true_label.xyxy,
                    true_category=true_label.category,
                )
                errors.append(error)
        return replace(sample, labels=tuple(labels)), errors

    def _class_indices(self, labels: list[Label]) -> Array:
        return np.array([self._classes.index(label.category) for label in labels], dtype=int)


def _nearest_in_size(areas: Array, classes: Array, class_count: int) -> Array:
    """A one-hot matrix (classes, classes) that takes each class for the other one nearest to it in median area."""
    log_areas = np.array([np.log(np.median(areas[classes == index])) for index in range(class_count)])
    distances = np.abs(log_areas[:, None] - log_areas)
    np.fill_diagonal(distances, np.inf)
    return np.eye(class_count)[distances.argmin(1)]
