"""Plants errors in the dataset's own labels, and tabulates the clues about planted and given alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.geometry import Array, Size, iou, match_once
from boxaudit_core.noise import recipes
from boxaudit_core.records import ClassQuality
from boxaudit_engine.evidence import RoIPredictions, Rows, Targets, View
from boxaudit_engine.labelling import MIN_CLASS_LABELS, Labelling
from boxaudit_engine.methods.calibrated.features import BoxFeatures, ClassFacts, Columns, gather_all, shape

# Finer than the types that users see, because each fault gets a rate of its own: a dataset full of
# shifted boxes may have no loose ones.
FAULTS = ("none", "wrong_class", "misplaced", "loose", "merged", "spurious", "doubled")
_FAULT_OF = {"": "none", "side": "loose", "resize": "loose", "merge": "merged", "double": "doubled"}
# Only the mix within a fault matters: how common each fault is gets estimated from the given labels.
RATES: dict[recipes.Recipe, float] = {
    "drop": 0.08,
    "flip": 0.035,
    "lookalike": 0.025,
    "shift": 0.06,
    "side": 0.03,
    "resize": 0.015,
    "merge": 0.04,
    "spawn": 0.05,
    "double": 0.02,
}
CONFIDENT, MIN_UNLABELLED = 0.5, 0.002
# Images are planted on again and again until about this many labels have been seen.
LABELS_WANTED, MAX_ROUNDS = 25_000, 12


@dataclass(frozen=True)
class Table(Rows):
    """A row for each label, or for each unclaimed detection, of each image as given and as planted on."""

    clues: Array
    # 0 where nothing was planted.
    fault: Array
    fold: Array
    # For a row as given, its own number among such rows. Otherwise that of the row it stands for, or -1.
    origin: Array
    # The given label that the planted error was made from, or -1.
    source: Array
    given: Array


@dataclass(frozen=True)
class SyntheticErrors:
    labels: Table
    unclaimed: Table
    label_columns: list[str]
    unclaimed_columns: list[str]


def confident_detections(view: View) -> RoIPredictions:
    """Those that both stages believe in. The second alone is often sure of a leaf or a reflection."""
    found = view.detections
    return found[np.minimum(found.confidence, view.objectness(found.xyxy)) >= CONFIDENT]


def survey(
    labels: Sequence[tuple[Targets, Size]], detections: Sequence[RoIPredictions], quality: Sequence[ClassQuality]
) -> tuple[recipes.Population, ClassFacts]:
    """What the dataset's labels are like, for planting among them and for telling an odd one.

    `detections` holds each image's sure ones.
    """
    classes, count = np.concatenate([targets.classes for targets, _ in labels]), len(quality)
    shares = np.concatenate([targets.xyxy / np.tile(size_wh, 2) for targets, size_wh in labels])
    shapes = np.concatenate([shape(targets.xyxy, size_wh) for targets, size_wh in labels])
    members = [
        shapes[classes == index] if one.labels >= MIN_CLASS_LABELS else shapes for index, one in enumerate(quality)
    ]
    facts = ClassFacts(
        share=np.bincount(classes, minlength=count) / len(classes),
        ap=np.array([one.ap50 for one in quality]),
        unlabelled=_unlabelled_share([targets for targets, _ in labels], detections, count),
        shape_mean=np.array([np.median(own, axis=0) for own in members]),
        shape_deviation=np.array([own.std(0) + 0.05 for own in members]),
    )
    # Classes look alike to people much as they do to the detector.
    confusion, checked = np.full((count, count), 1e-3), np.array([one.checked for one in quality])
    for found in detections:
        np.add.at(confusion, found.classes, found.probabilities[:, :-1] * found.confidence[:, None])
    return recipes.Population(shares[checked[classes]], classes[checked[classes]], confusion * checked), facts


def _unlabelled_share(labels: Sequence[Targets], detections: Sequence[RoIPredictions], classes: int) -> Array:
    """By class, the share of sure detections with no label, beyond what the detector's own faults explain.

    It is taken to see things that are not there as often as it fails to see labelled ones.
    """
    totals, lonely = np.full((2, classes), 10.0), np.zeros((2, classes))  # ten more, so that a few prove nothing
    for targets, sure in zip(labels, detections, strict=True):
        near = iou(sure.xyxy, targets.xyxy) >= 0.3
        for side, (own, alone) in enumerate([(sure.classes, ~near.any(1)), (targets.classes, ~near.any(0))]):
            np.add.at(totals[side], own, 1)
            np.add.at(lonely[side], own, alone)
    unlabelled, undetected = lonely / totals
    return np.maximum(unlabelled - undetected, MIN_UNLABELLED)


def plant_and_tabulate(
    images: Iterable[tuple[View, Labelling, int]],
    count: int,
    population: recipes.Population,
    facts: ClassFacts,
    seed: int,
) -> SyntheticErrors:
    """`images` gives, for `count` images, the out-of-fold view, the labels and the fold."""
    rng = np.random.default_rng(seed)
    rounds = min(-(-LABELS_WANTED // len(population.classes)), MAX_ROUNDS)
    typical = len(population.classes) / count
    labels: list[Table] = []
    unclaimed: list[Table] = []
    labels_seen = unclaimed_seen = 0
    for view, labelling, fold in images:
        given, found = labelling.targets, view.detections
        # Stray boxes turn up on images with few objects as well, and not only in proportion to the objects.
        rates = dict(RATES)
        rates["spawn"] = min(RATES["spawn"] * (0.25 + 0.75 * typical / max(len(given), 1)), 0.6)
        plantings = [
            recipes.plant(given.xyxy, given.classes, view.size_wh, rates, population, rng)
            for _ in range(rounds if len(given) else 0)
        ]
        clues, *after = gather_all(view, [given, *(Targets(one.xyxy, one.classes) for one in plantings)], facts)
        judged = ~labelling.excuses(found.xyxy, found.classes)
        label_rows = labels_seen + np.arange(len(given))
        open_rows = clues.detections[judged[clues.detections]]
        detection_rows = np.full(len(found), -1)
        detection_rows[open_rows] = unclaimed_seen + np.arange(len(open_rows))
        labels.append(_table(clues.labels, fold, label_rows))
        unclaimed.append(_table(clues.unclaimed, fold, detection_rows[clues.detections])[judged[clues.detections]])
        labels_seen, unclaimed_seen = labels_seen + len(given), unclaimed_seen + len(open_rows)

        for planted, clues in zip(plantings, after, strict=True):
            fault, origin = _faults(planted, clues), label_rows[planted.source]
            # A spawned box is wrong whatever the label that drew it is.
            source = np.where((fault > 0) & (planted.recipes != "spawn"), origin, -1)
            labels.append(_table(clues.labels, fold, origin, fault, source))

            spare = found[clues.detections]
            overlap = iou(spare.xyxy, given.xyxy[planted.dropped])
            dropped = match_once(overlap * (overlap >= 0.4) * (0.2 + spare.confidence[:, None]), 1e-9)
            source = np.append(label_rows[planted.dropped], -1)[dropped]
            table = _table(clues.unclaimed, fold, detection_rows[clues.detections], (dropped >= 0).astype(int), source)
            unclaimed.append(table[judged[clues.detections]])
    return SyntheticErrors(Table.joined(labels), Table.joined(unclaimed), list(clues.labels), list(clues.unclaimed))


def matrix(columns: Columns, names: Sequence[str]) -> Array:
    return np.array([columns[name] for name in names], dtype=np.float32).T


def _table(
    columns: Columns, fold: int, origin: Array, fault: Array | None = None, source: Array | None = None
) -> Table:
    none = np.zeros(len(origin), dtype=np.int64)
    planted = (none, none - 1) if fault is None or source is None else (fault, source)
    return Table(
        matrix(columns, list(columns)), planted[0], none + fold, origin, planted[1], none == (fault is not None)
    )


def _faults(planted: recipes.Planted, clues: BoxFeatures) -> Array:
    names = [_FAULT_OF.get(recipe) or recipes.TYPE_OF[recipe] for recipe in planted.recipes.tolist()]
    fault = np.array([FAULTS.index(name) for name in names], dtype=np.int64)
    # Of two boxes on one object, the one to remove is the one that fits it worse, whichever was planted.
    for copy in np.flatnonzero(planted.recipes == "double"):
        if clues.twin[copy] == copy - 1 and clues.labels["twin_lead"][copy] < 0:
            fault[[copy - 1, copy]] = fault[[copy, copy - 1]]
    return fault
