"""How far a dataset's numbers can be trusted, as plain data for `describe` and the report."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

from boxaudit.reports.pictures import whole_picture
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.records import Dataset, Report
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.statistics import intervals, slices

PAIRS_SHOWN, CONFUSIONS_SHOWN = 24, 10


@dataclass(frozen=True)
class Suppose:
    """A model with this recall, which is to be measured to within the margin, and with this accuracy."""

    recall: float = 0.8
    margin: float = 0.05
    accuracy: float = 0.9
    # The share of labels with the wrong class. The default is an audit's estimate.
    wrong_classes: float | None = None


def assess(dataset: Dataset, duplicates: Duplicates | None, report: Report | None, suppose: Suppose) -> dict[str, Any]:
    """What cannot be told without the images, or without probabilities, is None."""
    needed, wrong = intervals.objects_needed(suppose.recall, suppose.margin), suppose.wrong_classes
    report = report if report and report.method == "calibrated" else None
    if report and wrong is None and (judged := sum(slices.judged_counts(report, dataset).values())):
        wrong = sum(proposal.score for proposal in report.queue("wrong_class")) / judged
    return {
        "leakage": duplicates and [asdict(leak) for leak in duplicates.leaks()],
        "conflicting_duplicates": duplicates and [asdict(conflict) for conflict in duplicates.conflicts()],
        "sample_size": {
            "recall": suppose.recall,
            "margin": suppose.margin,
            "objects_needed": needed,
            "cells": _cells(dataset, suppose.recall, needed),
        },
        "class_noise": None if wrong is None else _class_noise(wrong, dataset, suppose.accuracy),
        "slices": report
        and [{"by": s.by, "value": s.value, **vars(s.estimate)} for s in slices.slices(report, dataset)],
        "confusions": report
        and [
            {"labelled": given, "seen": seen, "count": count}
            for given, seen, count in slices.confusions(report.proposals)[:CONFUSIONS_SHOWN]
        ],
    }


def _cells(dataset: Dataset, recall: float, needed: int) -> list[dict[str, Any]]:
    counts = Counter((s.split, label.category) for s in dataset.samples for label in s.labels if not label.crowd)
    used, splits = {name for _, name in counts}, dict.fromkeys(sample.split for sample in dataset.samples)
    return [
        {
            "split": split,
            "class": name,
            "objects": counts[split, name],
            "wilson": [round(end, 3) for end in intervals.wilson_interval(recall, counts[split, name])],
            "normal_margin": round(intervals.normal_margin(recall, counts[split, name]), 3),
            "more_needed": max(needed - counts[split, name], 0),
        }
        for split in splits
        for name in dataset.classes
        if name in used
    ]


def _class_noise(wrong: float, dataset: Dataset, accuracy: float) -> dict[str, Any] | None:
    if (classes := len({label.category for sample in dataset.samples for label in sample.labels} - {""})) < 2:
        return None
    corrected = intervals.corrected_accuracy(accuracy, wrong, classes)
    return {
        "wrong_classes": round(wrong, 4),
        "classes": classes,
        "accuracy": accuracy,
        "measured_if_true": round(intervals.measured_accuracy(accuracy, wrong, classes), 4),
        "true_if_measured": corrected and round(corrected, 4),
    }


def pair_pictures(trust: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    """By name, each image of the pairs that a page shows, and its split."""
    shown = [one["pair"] for key in ("leakage", "conflicting_duplicates") for one in (trust[key] or [])[:PAIRS_SHOWN]]
    names = {name for pair in (*shown, *trust.get("near_duplicates", [])[:PAIRS_SHOWN]) for name in pair[:2]}
    samples = [sample for sample in dataset.samples if sample.name in names]
    return {s.name: (made, s.split) for s, made in zip(samples, parallel_map(whole_picture, samples, 4), strict=True)}
