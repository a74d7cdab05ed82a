"""Plants errors in copies of the dataset's own labels, and tabulates the features of planted and given alike."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from boxaudit_core.geometry import Array, Size, greedy_match, iou
from boxaudit_core.noise import recipes
from boxaudit_engine.evidence import RoIPredictions, Rows, Targets, View
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.methods.calibrated.columns import Columns, matrix
from boxaudit_engine.methods.calibrated.faults import Fault
from boxaudit_engine.methods.calibrated.features import BoxFeatures, FeatureExtractor

# Only the mix within a fault matters: how common each fault really is gets estimated from the given labels.
RATES: dict[recipes.Recipe, float] = {
    "drop": 0.08,
    "flip": 0.035,
    "lookalike": 0.025,
    "shift": 0.06,
    "side": 0.03,
    "resize": 0.015,
    "merge": 0.04,
    "spawn": 0.05,
    "double": 0.015,
    "nest": 0.01,
}
# The share of plantings in which every label of one class gets the same wrong class.
STUCK_CLASS_RATE = 0.04
MAX_SPAWN_RATE = 0.6
_FAULT_OF_RECIPE = {
    "": Fault.NONE,
    "flip": Fault.WRONG_CLASS,
    "lookalike": Fault.WRONG_CLASS,
    "stuck": Fault.STUCK_CLASS,
    "shift": Fault.SHIFTED,
    "side": Fault.LOOSE,
    "resize": Fault.LOOSE,
    "merge": Fault.MERGED,
    "spawn": Fault.ON_NOTHING,
    "double": Fault.DOUBLED,
    "nest": Fault.DOUBLED,
}
# Each image is planted on several times, until about this many labels have been seen.
LABELS_WANTED = 25_000
MAX_PLANTINGS = 12
# From this overlap, an unmatched detection is the object whose label was dropped.
DROPPED_IOU = 0.4


@dataclass(frozen=True)
class Table(Rows):
    """A row for each label, or for each unmatched detection, of each image as given and after each planting."""

    features: Array
    # What was planted, or 0. For a detection, 1 means that its label was dropped.
    fault: Array
    fold: Array
    classes: Array
    is_given: Array
    # For a given row, its index among the given rows. For another, that of the given row it stands for, or -1.
    origin: Array
    # The given label that a planted error was made from, or -1.
    source: Array


@dataclass(frozen=True)
class SyntheticErrors:
    labels: Table
    unmatched: Table
    label_columns: list[str]
    unmatched_columns: list[str]


@dataclass(frozen=True)
class OutOfFoldImage:
    view: View
    extractor: FeatureExtractor
    labelling: Labelling
    fold: int


def population_of(
    labels: Sequence[tuple[Targets, Size]], confident: Sequence[RoIPredictions], is_judged: Array
) -> recipes.Population:
    """What to draw spurious boxes and wrong classes from. `is_judged` marks the classes that may be planted."""
    classes = np.concatenate([targets.classes for targets, _ in labels])
    normalised_xyxy = np.concatenate([targets.xyxy / np.tile(size_wh, 2) for targets, size_wh in labels])
    # Classes look alike to people much as they do to the detector.
    confusion = np.full((len(is_judged), len(is_judged)), 1e-3)
    for detections in confident:
        np.add.at(confusion, detections.classes, detections.probabilities[:, :-1] * detections.confidence[:, None])
    kept = is_judged[classes]
    return recipes.Population(normalised_xyxy[kept], classes[kept], confusion * is_judged)


def plant_and_tabulate(
    images: Iterable[OutOfFoldImage], image_count: int, population: recipes.Population, seed: int
) -> SyntheticErrors:
    rng = np.random.default_rng(seed)
    plantings_per_image = min(math.ceil(LABELS_WANTED / len(population.classes)), MAX_PLANTINGS)
    labels_per_image = len(population.classes) / image_count
    tables = _Tables()
    for image in images:
        targets = image.labelling.targets
        plantings = [
            _plant(targets, image.view.size_wh, labels_per_image, population, rng)
            for _ in range(plantings_per_image if len(targets) else 0)
        ]
        tables.add(image, plantings)
    return tables.joined()


def _plant(
    targets: Targets, size_wh: Size, labels_per_image: float, population: recipes.Population, rng: np.random.Generator
) -> recipes.Planted:
    # Stray boxes turn up on images with few objects too, and not only in proportion to the objects.
    spawn_rate = RATES["spawn"] * (0.25 + 0.75 * labels_per_image / len(targets))
    rates = dict(RATES)
    rates["spawn"] = min(spawn_rate, MAX_SPAWN_RATE)
    planted = recipes.plant(targets.xyxy, targets.classes, size_wh, rates, population, rng)
    if rng.random() < STUCK_CLASS_RATE:
        return recipes.with_stuck_class(planted, population, rng)
    return planted


class _Tables:
    """Collects the rows of both tables, image by image."""

    def __init__(self) -> None:
        self._labels: list[Table] = []
        self._unmatched: list[Table] = []
        self._given_labels = 0
        self._given_unmatched = 0
        self._columns: tuple[list[str], list[str]] = [], []

    def add(self, image: OutOfFoldImage, plantings: Sequence[recipes.Planted]) -> None:
        targets = image.labelling.targets
        detections = image.view.detections
        planted_targets = [Targets(planted.xyxy, planted.classes) for planted in plantings]
        given, *after_planting = image.extractor.extract_many([targets, *planted_targets])
        self._columns = list(given.labels), list(given.unmatched.columns)

        # Number the given rows. A detection that needs no label, as in a crowd, gets no row at all.
        needs_label = ~image.labelling.excuses(detections.xyxy, detections.classes)
        open_detections = given.unmatched.indices[needs_label[given.unmatched.indices]]
        label_origin = self._given_labels + np.arange(len(targets))
        detection_origin = np.full(len(detections), -1)
        detection_origin[open_detections] = self._given_unmatched + np.arange(len(open_detections))
        self._given_labels += len(targets)
        self._given_unmatched += len(open_detections)

        def unmatched_rows(features: BoxFeatures) -> Table:
            unmatched = features.unmatched
            origin = detection_origin[unmatched.indices]
            return _given_rows(unmatched.columns, image.fold, unmatched.detections.classes, origin)

        self._labels.append(_given_rows(given.labels, image.fold, targets.classes, label_origin))
        self._unmatched.append(unmatched_rows(given)[needs_label[given.unmatched.indices]])

        for planted, features in zip(plantings, after_planting, strict=True):
            fault = _faults(planted, features)
            origin = label_origin[planted.source]
            # A spawned box is wrong whether or not the label that it was planted beside is.
            source = np.where((fault != Fault.NONE) & (planted.recipes != "spawn"), origin, -1)
            rows = _given_rows(features.labels, image.fold, planted.classes, origin)
            self._labels.append(_as_planted(rows, fault, source))

            dropped = _dropped_label_of_each(features.unmatched.detections, targets.xyxy[planted.dropped])
            source = np.append(label_origin[planted.dropped], -1)[dropped]
            rows = _as_planted(unmatched_rows(features), (dropped >= 0).astype(int), source)
            self._unmatched.append(rows[needs_label[features.unmatched.indices]])

    def joined(self) -> SyntheticErrors:
        return SyntheticErrors(Table.joined(self._labels), Table.joined(self._unmatched), *self._columns)


def _given_rows(columns: Columns, fold: int, classes: Array, origin: Array) -> Table:
    count = len(origin)
    return Table(
        features=matrix(columns, list(columns)),
        fault=np.zeros(count, dtype=np.int64),
        fold=np.full(count, fold),
        classes=classes,
        is_given=np.ones(count, dtype=bool),
        origin=origin,
        source=np.full(count, -1),
    )


def _as_planted(rows: Table, fault: Array, source: Array) -> Table:
    return replace(rows, fault=fault, source=source, is_given=np.zeros(len(rows), dtype=bool))


def _faults(planted: recipes.Planted, features: BoxFeatures) -> Array:
    fault = np.array([_FAULT_OF_RECIPE[recipe] for recipe in planted.recipes.tolist()], dtype=np.int64)
    # Of two boxes on one object, the one to remove is the one that fits it worse, whichever was planted.
    for copy in np.flatnonzero(planted.recipes == "double"):
        original = copy - 1
        if features.twin[copy] == original and features.labels["twin_lead"][copy] < 0:
            fault[[original, copy]] = fault[[copy, original]]
    return fault


def _dropped_label_of_each(unmatched: RoIPredictions, dropped_xyxy: Array) -> Array:
    """For each unmatched detection, the dropped label whose object it is, or -1."""
    overlap = iou(unmatched.xyxy, dropped_xyxy)
    return greedy_match(overlap * (overlap >= DROPPED_IOU) * (0.2 + unmatched.confidence[:, None]), 1e-9)
