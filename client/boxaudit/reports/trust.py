"""How far a dataset's numbers can be trusted, as plain data for `describe` and the report."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from boxaudit.reports.pictures import PICTURE_THREADS, Picture, whole_picture
from boxaudit_core import defaults
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.records import Dataset, Report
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
    if report is not None and report.method == "calibrated":
        trust["slices"] = _error_rate_slices(report, dataset)
        trust["confusions"] = _confusions(report)
        if wrong_class_rate is None:
            wrong_class_rate = _estimate_wrong_class_rate(report, dataset)
    if wrong_class_rate is not None:
        trust["class_noise"] = _class_noise(dataset, wrong_class_rate, assumptions.accuracy)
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
    return [{"by": part.by, "value": part.value, **vars(part.estimate)} for part in slices.slices(report, dataset)]


def _confusions(report: Report) -> list[dict[str, Any]]:
    commonest = slices.confusions(report.proposals)[:CONFUSIONS_SHOWN]
    return [{"labelled": labelled, "seen": predicted, "count": count} for labelled, predicted, count in commonest]


def _estimate_wrong_class_rate(report: Report, dataset: Dataset) -> float | None:
    checked_labels = sum(slices.judged_counts(report, dataset).values())
    if not checked_labels:
        return None
    expected_errors = sum(proposal.score for proposal in report.queue("wrong_class"))
    return expected_errors / checked_labels


def _class_noise(dataset: Dataset, wrong_class_rate: float, accuracy: float) -> dict[str, Any] | None:
    """What wrong classes do to a measured accuracy. None with fewer than two classes."""
    categories = {label.category for sample in dataset.samples for label in sample.labels}
    class_count = len(categories - {""})
    if class_count < 2:
        return None
    corrected = intervals.corrected_accuracy(accuracy, wrong_class_rate, class_count)
    measured = intervals.measured_accuracy(accuracy, wrong_class_rate, class_count)
    return {
        "wrong_classes": round(wrong_class_rate, 4),
        "classes": class_count,
        "accuracy": accuracy,
        "measured_if_true": round(measured, 4),
        "true_if_measured": None if corrected is None else round(corrected, 4),
    }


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
