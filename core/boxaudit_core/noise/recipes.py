"""Plants label errors in one image's labels: the paper's four recipes, and those that people make."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array, Size
from boxaudit_core.records import ErrorType

Recipe = Literal["drop", "flip", "lookalike", "shift", "side", "resize", "merge", "spawn", "double"]
TYPE_OF: dict[Recipe, ErrorType] = {
    "drop": "missing",
    "flip": "wrong_class",
    "lookalike": "wrong_class",
    "shift": "misplaced",
    "side": "misplaced",
    "resize": "misplaced",
    "merge": "misplaced",
    "spawn": "spurious",
    "double": "spurious",
}
PAPER_RECIPES: tuple[Recipe, ...] = ("drop", "flip", "shift", "spawn")
# A misplaced box overlaps its object this much.
MISPLACED_IOU = 0.4, 0.7
_TRIES = 64


@dataclass(frozen=True)
class Population:
    """What a dataset's labels are like: every box as shares of its image, with its class.

    `lookalikes[a, b]` is how readily class a is taken for class b; at 0, it never is.
    """

    shares_xyxy: Array
    classes: Array
    lookalikes: Array


@dataclass(frozen=True)
class Planted:
    """The labels after planting. Each has the index of the label that it came from, and its recipe or ''."""

    xyxy: Array
    classes: Array
    source: Array
    recipes: Array
    dropped: Array


def plant(
    xyxy: Array,
    classes: Array,
    size_wh: Size,
    rates: Mapping[Recipe, float],
    population: Population,
    rng: np.random.Generator,
) -> Planted:
    """Each label undergoes at most one recipe, at that recipe's rate, where the recipe can be followed."""
    names, chances = [*rates, ""], [*rates.values(), max(1 - sum(rates.values()), 0)]
    plan: list[str] = rng.choice(names, len(xyxy), p=chances).tolist()
    rows: list[tuple[Array, int, int, str]] = []
    partners = _merge_partners(xyxy, classes, plan)
    for index, (box, category, recipe) in enumerate(zip(xyxy, classes, plan, strict=True)):
        if recipe == "drop" or index in partners.values():
            continue
        wrong: tuple[Array, int] | None = None
        if recipe in ("flip", "lookalike"):
            likeness = population.lookalikes[category]
            other = flipped(category, likeness if recipe == "lookalike" else likeness > 0, rng)
            wrong = None if other is None else (box, other)
        elif recipe in ("shift", "side", "resize", "double"):
            elsewhere = moved(box, recipe, size_wh, rng)
            wrong = None if elsewhere is None else (elsewhere, category)
        elif recipe == "spawn":
            wrong = _spawned(xyxy, size_wh, population, rng)
        elif index in partners:
            wrong = geometry.around(box, xyxy[partners[index]]), category
        if wrong is None or recipe in ("spawn", "double"):
            rows.append((box, category, index, ""))
        if wrong is not None:
            rows.append((*wrong, index, recipe))
    boxes, categories, sources, recipes = zip(*rows, strict=True) if rows else ((), (), (), ())
    return Planted(
        np.array(boxes, dtype=np.float64).reshape(-1, 4),
        np.array(categories, dtype=np.int64),
        np.array(sources, dtype=np.int64),
        np.array(recipes, dtype=str),
        np.flatnonzero([recipe == "drop" for recipe in plan]),
    )


def flipped(category: int, likeness: Array, rng: np.random.Generator) -> int | None:
    """Another class, drawn in proportion to `likeness`."""
    weights = (np.arange(len(likeness)) != category) * likeness
    return int(rng.choice(len(likeness), p=weights / weights.sum())) if weights.any() else None


def moved(box: Array, recipe: str, size_wh: Size | None, rng: np.random.Generator) -> Array | None:
    """The first of many tries that overlaps the box as the recipe wants. With `size_wh`, it stays on the image."""
    outwards, (low, high) = np.array([-1, -1, 1, 1]), MISPLACED_IOU
    if recipe == "side":
        growth = np.where(rng.random(_TRIES) < 0.7, rng.uniform(0.4, 1.3, _TRIES), -rng.uniform(0.3, 0.6, _TRIES))
        moves = np.eye(4)[rng.integers(4, size=_TRIES)] * growth[:, None] * outwards
    elif recipe == "resize":
        moves = (rng.uniform(-0.2, 0.3, (_TRIES, 1)) + rng.normal(0, 0.03, (_TRIES, 4))) * outwards
    else:
        deviation = 0.15 if recipe == "shift" else rng.uniform(0.02, 0.1)
        centre, size = rng.normal(0, deviation, (2, _TRIES, 2))
        moves = np.hstack([centre - size / 2, centre + size / 2])
        low, high = (low, high) if recipe == "shift" else (0.6, 0.99)
    tries = box + moves * np.tile(geometry.sizes(box), 2)
    if size_wh:
        tries = geometry.clip(tries, size_wh)
    overlap = geometry.paired_iou(tries, box)
    fitting = tries[(low <= overlap) & (overlap <= high)]
    return fitting[0] if len(fitting) else None


def _spawned(xyxy: Array, size_wh: Size, population: Population, rng: np.random.Generator) -> tuple[Array, int] | None:
    """Some label of the dataset, put on this image where it has no object."""
    drawn = rng.integers(len(population.classes), size=_TRIES)
    tries = population.shares_xyxy[drawn] * np.tile(size_wh, 2)
    free = np.flatnonzero(geometry.best_match(geometry.iou(tries, xyxy))[1] < 0.3)
    return (tries[free[0]], int(population.classes[drawn[free[0]]])) if len(free) else None


def _merge_partners(xyxy: Array, classes: Array, plan: list[str]) -> dict[int, int]:
    """For labels that are to be merged, an untouched neighbour of the same class and a like size."""
    partners, free = {}, np.array([recipe == "" for recipe in plan])
    for index in (index for index, recipe in enumerate(plan) if recipe == "merge"):
        both = geometry.area(geometry.around(xyxy[index], xyxy))
        own, other = geometry.area(xyxy[index]) / both, geometry.area(xyxy) / both
        fits = free & (classes == classes[index]) & (np.minimum(own, other) >= 0.2) & (np.maximum(own, other) <= 0.7)
        if fits.any():
            partners[index] = int(np.where(fits, own + other, 0).argmax())
            free[partners[index]] = False
    return partners
