"""Plants synthetic errors in one image's labels.

A recipe is one way to corrupt a label. Schubert et al. use drop, flip, shift and spawn. The others imitate
mistakes that annotators make.

    drop       Remove the label.
    flip       Give it another class, chosen uniformly among those that it can be confused with.
    lookalike  Give it another class, chosen in proportion to how easily the two are confused.
    shift      Add Gaussian noise to the centre and size of its box.
    side       Move one side of its box.
    resize     Make its box too loose or too tight all round.
    merge      Replace it and a neighbour with one box around both.
    spawn      Keep it, and add a label where the image has no object.
    double     Keep it, and add a second box on its object.
    nest       Keep it, and add a smaller box inside it.
    stuck      Give it, and every other label of its class, one wrong class. Only `with_stuck_class` does this.

Seeded results depend on the order of the random draws, so reordering them changes fitted models and benchmarks.

Shapes: N labels of the image, M labels after planting, P labels of the dataset, K classes.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array, Size
from boxaudit_core.records import ErrorType

Recipe = Literal["drop", "flip", "lookalike", "shift", "side", "resize", "merge", "spawn", "double", "nest", "stuck"]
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
    "nest": "spurious",
    "stuck": "wrong_class",
}
PAPER_RECIPES: tuple[Recipe, ...] = ("drop", "flip", "shift", "spawn")

# The ranges of IoU between a planted box and the true one.
MISPLACED_IOU = (0.4, 0.7)
_DOUBLE_IOU = (0.6, 0.99)
# A spawned box has less than this IoU with every true label.
_MAX_SPAWN_IOU = 0.3
# Each of two merged boxes covers a share in this range of the box around both.
_MERGED_AREA_SHARE = (0.2, 0.7)
# Boxes are drawn by rejection sampling, from this many candidates.
_CANDIDATES = 64

# How far boxes move, as fractions of their width and height. A pair is the range of a uniform distribution.
_SHIFT_STD = 0.15
_DOUBLE_STD = (0.02, 0.1)
_SIDE_OUTWARDS = (0.4, 1.3)
_SIDE_INWARDS = (0.3, 0.6)
_SIDE_OUTWARDS_PROBABILITY = 0.7
_RESIZE_MARGIN = (-0.2, 0.3)
_RESIZE_STD = 0.03
_NESTED_SIZE = (0.5, 0.85)

# The direction in which each of x1, y1, x2 and y2 moves when a box grows.
_OUTWARDS = np.array([-1, -1, 1, 1])
_NO_RECIPE = ""


@dataclass(frozen=True)
class Population:
    """The labels of the whole dataset, which spawned boxes and wrong classes are drawn from.

    Attributes:
        normalised_xyxy: (P, 4), every box, normalised to run from 0 to 1 across its image.
        classes: (P,), the class index of each box.
        lookalikes: (K, K). Entry [a, b] is how easily class a is mistaken for class b. At 0, it never is.
    """

    normalised_xyxy: Array
    classes: Array
    lookalikes: Array


@dataclass(frozen=True)
class Planted:
    """An image's labels after planting.

    Attributes:
        xyxy: (M, 4), the boxes.
        classes: (M,), the class indices.
        source: (M,), the index of the original label that each came from.
        recipes: (M,), the recipe that made each label wrong, or "" if it is correct.
        dropped: The indices of the original labels that the "drop" recipe removed.
    """

    xyxy: Array
    classes: Array
    source: Array
    recipes: Array
    dropped: Array


class _PlantedLabel(NamedTuple):
    xyxy: Array
    category: int
    source: int
    recipe: str


def plant(
    xyxy: Array,
    classes: Array,
    size_wh: Size,
    rates: Mapping[Recipe, float],
    population: Population,
    rng: np.random.Generator,
) -> Planted:
    """Corrupt the labels of one image, given as boxes (N, 4) and class indices (N,).

    Each label gets at most one recipe, with the probability in `rates`. If that recipe cannot be carried out, such
    as a merge with no neighbour, the label stays correct.
    """
    plan = _draw_recipes(len(xyxy), rates, rng)
    merge_partners = _choose_merge_partners(xyxy, classes, plan)
    merged_away = set(merge_partners.values())

    labels = []
    for index, (box, category, recipe) in enumerate(zip(xyxy, classes, plan, strict=True)):
        if recipe == "drop" or index in merged_away:
            continue

        # Either of these becomes None if the recipe cannot be carried out.
        wrong_box: Array | None = box
        wrong_category: int | None = category
        if recipe == "flip":
            wrong_category = draw_other_class(category, population.lookalikes[category] > 0, rng)
        elif recipe == "lookalike":
            wrong_category = draw_other_class(category, population.lookalikes[category], rng)
        elif recipe in ("shift", "side", "resize", "double"):
            wrong_box = perturb_box(box, recipe, size_wh, rng)
        elif recipe == "nest":
            wrong_box = _draw_nested_box(box, rng)
        elif recipe == "spawn":
            wrong_box, wrong_category = _draw_spurious_label(xyxy, size_wh, population, rng)
        elif index in merge_partners:
            wrong_box = geometry.enclosing(box, xyxy[merge_partners[index]])
        else:
            wrong_box = None

        correct = _PlantedLabel(xyxy=box, category=category, source=index, recipe=_NO_RECIPE)
        if wrong_box is None or wrong_category is None:
            labels.append(correct)
            continue
        if recipe in ("spawn", "double", "nest"):
            labels.append(correct)
        labels.append(_PlantedLabel(xyxy=wrong_box, category=wrong_category, source=index, recipe=recipe))

    return Planted(
        xyxy=np.array([label.xyxy for label in labels], dtype=np.float64).reshape(-1, 4),
        classes=np.array([label.category for label in labels], dtype=np.int64),
        source=np.array([label.source for label in labels], dtype=np.int64),
        recipes=np.array([label.recipe for label in labels], dtype=str),
        dropped=np.flatnonzero([recipe == "drop" for recipe in plan]),
    )


def with_stuck_class(planted: Planted, population: Population, rng: np.random.Generator) -> Planted:
    """Give every correct label of one class the same wrong class, as when a tool's class stays selected."""
    is_correct = planted.recipes == _NO_RECIPE
    if not is_correct.any():
        return planted
    true_class = rng.choice(planted.classes[is_correct])
    lookalikes = population.lookalikes[true_class]
    # Half are mistakes between look-alikes, and half are slips to any class.
    wrong_class = draw_other_class(true_class, lookalikes if rng.random() < 0.5 else lookalikes > 0, rng)
    return planted if wrong_class is None else with_class_swapped(planted, true_class, wrong_class)


def with_class_swapped(planted: Planted, true_class: int, wrong_class: int) -> Planted:
    """Flip every label of `true_class` that is still correct."""
    stuck = (planted.recipes == _NO_RECIPE) & (planted.classes == true_class)
    return replace(
        planted,
        classes=np.where(stuck, wrong_class, planted.classes),
        recipes=np.where(stuck, "stuck", planted.recipes),
    )


def _draw_recipes(count: int, rates: Mapping[Recipe, float], rng: np.random.Generator) -> list[str]:
    no_recipe_rate = max(1 - sum(rates.values()), 0)
    return rng.choice([*rates, _NO_RECIPE], size=count, p=[*rates.values(), no_recipe_rate]).tolist()


def draw_other_class(category: int, class_weights: Array, rng: np.random.Generator) -> int | None:
    """Draw a class other than `category`, in proportion to `class_weights`, (K,). None if no other has weight."""
    is_other = np.arange(len(class_weights)) != category
    weights = np.where(is_other, class_weights, 0)
    if not weights.any():
        return None
    return int(rng.choice(len(weights), p=weights / weights.sum()))


def perturb_box(box: Array, recipe: str, size_wh: Size | None, rng: np.random.Generator) -> Array | None:
    """Move a box, (4,), by the recipe "shift", "side", "resize" or "double". With `size_wh`, it stays in the image.

    Returns None if no candidate has an IoU with the original box that is in the recipe's range.
    """
    if recipe == "shift":
        offsets = _gaussian_offsets(_SHIFT_STD, rng)
    elif recipe == "side":
        offsets = _one_side_offsets(rng)
    elif recipe == "resize":
        offsets = _resize_offsets(rng)
    else:
        offsets = _gaussian_offsets(rng.uniform(*_DOUBLE_STD), rng)

    candidates = box + offsets * np.tile(geometry.sizes(box), 2)
    if size_wh:
        candidates = geometry.clip(candidates, size_wh)

    min_iou, max_iou = _DOUBLE_IOU if recipe == "double" else MISPLACED_IOU
    ious = geometry.paired_iou(candidates, box)
    accepted = candidates[(min_iou <= ious) & (ious <= max_iou)]
    return accepted[0] if len(accepted) else None


def _gaussian_offsets(std: float, rng: np.random.Generator) -> Array:
    """Offsets of xyxy, (candidates, 4), that move a box's centre and change its size."""
    centre_offsets, size_offsets = rng.normal(0, std, size=(2, _CANDIDATES, 2))
    return np.hstack([centre_offsets - size_offsets / 2, centre_offsets + size_offsets / 2])


def _one_side_offsets(rng: np.random.Generator) -> Array:
    """Offsets of xyxy, (candidates, 4), that move one side of a box."""
    moves_outwards = rng.random(_CANDIDATES) < _SIDE_OUTWARDS_PROBABILITY
    outward_distances = rng.uniform(*_SIDE_OUTWARDS, size=_CANDIDATES)
    inward_distances = rng.uniform(*_SIDE_INWARDS, size=_CANDIDATES)
    growth = np.where(moves_outwards, outward_distances, -inward_distances)
    one_hot_sides = np.eye(4)[rng.integers(4, size=_CANDIDATES)]
    return one_hot_sides * growth[:, None] * _OUTWARDS


def _resize_offsets(rng: np.random.Generator) -> Array:
    """Offsets of xyxy, (candidates, 4), that move all sides of a box out or in by about the same margin."""
    margins = rng.uniform(*_RESIZE_MARGIN, size=(_CANDIDATES, 1))
    jitter = rng.normal(0, _RESIZE_STD, size=(_CANDIDATES, 4))
    return (margins + jitter) * _OUTWARDS


def _draw_nested_box(box: Array, rng: np.random.Generator) -> Array:
    size = geometry.sizes(box) * rng.uniform(*_NESTED_SIZE, size=2)
    start = box[:2] + (geometry.sizes(box) - size) * rng.random(2)
    return np.concatenate([start, start + size])


def _draw_spurious_label(
    xyxy: Array, size_wh: Size, population: Population, rng: np.random.Generator
) -> tuple[Array, int] | tuple[None, None]:
    """The box and class of a random label of the dataset that lands on no object of this image, if one is found."""
    rows = rng.integers(len(population.classes), size=_CANDIDATES)
    candidates = population.normalised_xyxy[rows] * np.tile(size_wh, 2)
    _, best_ious = geometry.best_match(geometry.iou(candidates, xyxy))
    on_background = np.flatnonzero(best_ious < _MAX_SPAWN_IOU)
    if len(on_background) == 0:
        return None, None
    chosen = on_background[0]
    return candidates[chosen], int(population.classes[rows[chosen]])


def _choose_merge_partners(xyxy: Array, classes: Array, plan: list[str]) -> dict[int, int]:
    """Map each label that is to be merged to a neighbour of the same class and a similar size, if it has one.

    The neighbour has no recipe of its own, and is used only once.
    """
    min_share, max_share = _MERGED_AREA_SHARE
    is_available = np.array([recipe == _NO_RECIPE for recipe in plan])
    partners = {}
    for index, recipe in enumerate(plan):
        if recipe != "merge":
            continue
        merged_areas = geometry.area(geometry.enclosing(xyxy[index], xyxy))
        label_shares = geometry.area(xyxy[index]) / merged_areas
        partner_shares = geometry.area(xyxy) / merged_areas
        is_eligible = (
            is_available
            & (classes == classes[index])
            & (np.minimum(label_shares, partner_shares) >= min_share)
            & (np.maximum(label_shares, partner_shares) <= max_share)
        )
        if is_eligible.any():
            # Choose the pair that fills its merged box best.
            partner = int(np.where(is_eligible, label_shares + partner_shares, 0).argmax())
            partners[index] = partner
            is_available[partner] = False
    return partners
