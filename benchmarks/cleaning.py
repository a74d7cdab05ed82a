"""What cleaning buys: detector mAP against the clean labels, after training on noisy labels and on their fixes."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import boxaudit
from boxaudit_core.records import Dataset, Label, Report
from boxaudit_engine.model import fitting
from detections import mean_ap, out_of_fold

MIN_ACCEPTED_SCORE = 0.5


def cleaning_gain(clean: Dataset, noisy: Dataset, audit_folder: Path, refitted_folder: Path) -> dict[str, float]:
    """Fix the noisy labels by their audit and fit again. Returns the mAP before and after, by column title."""
    fitting.fit(apply_likely_fixes(noisy, boxaudit.read_report(audit_folder))).save(refitted_folder)
    before = out_of_fold(audit_folder / "model", clean)
    after = out_of_fold(refitted_folder, clean)
    gain = {}
    for iou in (0.5, 0.75):
        gain[f"noisy, IoU {iou}"] = mean_ap(before, iou)
        gain[f"fixed, IoU {iou}"] = mean_ap(after, iou)
    return gain


def apply_likely_fixes(dataset: Dataset, report: Report) -> Dataset:
    """The dataset as it would be if every likely proposal were accepted without review."""
    removed_positions = defaultdict(set)
    added_labels = defaultdict(list)
    for proposal in report.proposals:
        if proposal.score < MIN_ACCEPTED_SCORE:
            continue
        removed_positions[proposal.image].add(proposal.position)
        fix = proposal.suggestion
        if fix.xyxy:
            added_labels[proposal.image] += [Label("fix", fix.category, box) for box in fix.parts or [fix.xyxy]]

    samples = []
    for sample in dataset.samples:
        kept = [label for position, label in enumerate(sample.labels) if position not in removed_positions[sample.name]]
        samples.append(replace(sample, labels=(*kept, *added_labels[sample.name])))
    return replace(dataset, samples=tuple(samples))
