"""How far a dataset's numbers can be trusted, as plain data for `describe` and the report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from boxaudit.reports.pictures import PICTURE_THREADS, Picture, whole_picture
from boxaudit_core import defaults
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.records import Dataset, Report
from boxaudit_core.records.report import error_range
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.statistics import intervals, slices

PAIRS_SHOWN = 24
CONFUSIONS_SHOWN = 10


@dataclass(frozen=True)
class Assumptions:
    """What is assumed about a model that will be evaluated on the dataset."""

    # Its recall, and the margin that this is to be measured within.
    recall: float = defaults.RECALL
    margin: float = defaults.MARGIN
    # Its classification accuracy.
    accuracy: float = defaults.ACCURACY
    # The share of labels with the wrong class. None takes an audit's estimate.
    wrong_classes: float | None = None


def assess(
    dataset: Dataset, duplicates: Duplicates | None, report: Report | None, assumptions: Assumptions
) -> dict[str, Any]:
    """Assess leakage, sample sizes, class noise, and where the errors lie.

    The entries that need the images are None without `duplicates`. Those that need probabilities are None without a
    calibrated `report`.
    """
    trust: dict[str, Any] = {
        "leakage": None,
        "conflicting_duplicates": None,
        "sample_size": _sample_size(dataset, assumptions),
        "class_noise": None,
        "slices": None,
        "confusions": None,
    }
    if duplicates is not None:
        trust["leakage"] = [asdict(leak) for leak in duplicates.leaks()]
        trust["conflicting_duplicates"] = [asdict(conflict) for conflict in duplicates.conflicts()]

    wrong_class_rate = assumptions.wrong_classes
    rate_range = None
    if report is not None and report.method == "calibrated":
        trust["slices"] = _error_rate_slices(report, dataset)
        trust["confusions"] = _confusions(report, dataset)
        errors, labels = _count_wrong_classes(report, dataset)
        if wrong_class_rate is None and labels:
            wrong_class_rate = errors / labels
            rate_range = slices.rate_range(errors, labels)
    if wrong_class_rate is not None:
        trust["class_noise"] = _class_noise(dataset, wrong_class_rate, rate_range, assumptions.accuracy)
    return trust


def _sample_size(dataset: Dataset, assumptions: Assumptions) -> dict[str, Any]:
    """The objects needed to measure the recall, and a cell for each split and class that says how many it has."""
    needed = intervals.objects_needed(assumptions.recall, assumptions.margin)
    counts = Counter(
        (sample.split, label.category) for sample in dataset.samples for label in sample.labels if not label.crowd
    )
    labelled_classes = {category for _, category in counts}
    classes = [category for category in dataset.classes if category in labelled_classes]
    splits = dict.fromkeys(sample.split for sample in dataset.samples)

    cells = []
    for split in splits:
        for category in classes:
            objects = counts[split, category]
            low, high = intervals.wilson_interval(assumptions.recall, objects)
            cell = {
                "split": split,
                "class": category,
                "objects": objects,
                "wilson": [round(low, 3), round(high, 3)],
                "normal_margin": round(intervals.normal_margin(assumptions.recall, objects), 3),
                "more_needed": max(needed - objects, 0),
            }
            cells.append(cell)
    return {"recall": assumptions.recall, "margin": assumptions.margin, "objects_needed": needed, "cells": cells}


def _error_rate_slices(report: Report, dataset: Dataset) -> list[dict[str, Any]]:
    return [
        {"by": part.by, "value": part.value, **vars(part.estimate), "rate_range": _rounded_range(part.rate_range)}
        for part in slices.slices(report, dataset)
    ]


def _confusions(report: Report, dataset: Dataset) -> list[dict[str, Any]]:
    label_counts = Counter(label.category for sample in dataset.samples for label in sample.labels)
    confusions = []
    for labelled, predicted, count in slices.confusions(report.proposals)[:CONFUSIONS_SHOWN]:
        fewest, most = error_range(count, label_counts[labelled])
        count_range = [fewest, min(most, label_counts[labelled])]
        confusions.append({"labelled": labelled, "seen": predicted, "count": count, "count_range": count_range})
    return confusions


def _count_wrong_classes(report: Report, dataset: Dataset) -> tuple[float, float]:
    """The expected number of wrong classes, and the number of labels that they are among.

    A label of an unchecked class counts only as far as it is suspected, as a missing label does in an error rate.
    """
    judged_labels = sum(slices.judged_counts(report, dataset).values())
    if not judged_labels:
        return 0, 0
    proposals = report.queue("wrong_class")
    unchecked_classes = set(report.summary.unchecked_classes)
    errors = sum(proposal.score for proposal in proposals)
    unchecked_errors = sum(proposal.score for proposal in proposals if proposal.category in unchecked_classes)
    return errors, judged_labels + unchecked_errors


def _class_noise(
    dataset: Dataset, wrong_class_rate: float, rate_range: tuple[float, float] | None, accuracy: float
) -> dict[str, Any] | None:
    """What wrong classes do to a measured accuracy. None with fewer than two classes.

    `rate_range` is the plausible rates if the rate is an audit's estimate, and None if the user gave it.
    """
    categories = {label.category for sample in dataset.samples for label in sample.labels}
    class_count = len(categories - {""})
    if class_count < 2:
        return None
    corrected = intervals.corrected_accuracy(accuracy, wrong_class_rate, class_count)
    measured = intervals.measured_accuracy(accuracy, wrong_class_rate, class_count)
    noise: dict[str, Any] = {
        "wrong_classes": round(wrong_class_rate, 4),
        "classes": class_count,
        "accuracy": accuracy,
        "measured_if_true": round(measured, 4),
        "true_if_measured": None if corrected is None else round(corrected, 4),
        "wrong_classes_range": None,
        "measured_if_true_range": None,
        "true_if_measured_range": None,
    }
    if rate_range is not None:
        measured_range = [intervals.measured_accuracy(accuracy, rate, class_count) for rate in rate_range]
        noise["wrong_classes_range"] = _rounded_range(rate_range)
        noise["measured_if_true_range"] = _rounded_range(measured_range)
        noise["true_if_measured_range"] = _corrected_range(accuracy, rate_range, class_count)
    return noise


def _corrected_range(accuracy: float, rate_range: tuple[float, float], class_count: int) -> list[float] | None:
    """The true accuracies that measure as `accuracy` at those rates of wrong classes. None if there are none."""
    at_lowest, at_highest = (intervals.corrected_accuracy(accuracy, rate, class_count) for rate in rate_range)
    if at_lowest is None:
        return None
    if at_highest is None:
        # As the rate rises, the true accuracy moves away from chance, until it reaches 1 or 0.
        at_highest = 1.0 if accuracy > 1 / class_count else 0.0
    return _rounded_range([at_lowest, at_highest])


def _rounded_range(ends: Sequence[float]) -> list[float]:
    return [round(min(ends), 4), round(max(ends), 4)]


def pair_pictures(trust: dict[str, Any], dataset: Dataset) -> dict[str, tuple[Picture | None, str | None]]:
    """By name, the picture and the split of each image that a page shows beside its near-duplicate."""
    names = set()
    for key in ("leakage", "conflicting_duplicates"):
        for entry in (trust[key] or [])[:PAIRS_SHOWN]:
            names.update(entry["pair"])
    for group in trust.get("near_duplicates", [])[:PAIRS_SHOWN]:
        names.update(group[:2])

    samples = [sample for sample in dataset.samples if sample.name in names]
    pictures = parallel_map(whole_picture, samples, PICTURE_THREADS)
    return {sample.name: (picture, sample.split) for sample, picture in zip(samples, pictures, strict=True)}
