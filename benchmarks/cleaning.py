"""What cleaning buys: detector mAP against the clean labels, after training on noisy labels and on their fixes."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import boxaudit
from boxaudit_core.records import Dataset, Label, Report
from boxaudit_engine.model import fitting
from boxaudit_engine.model.quality import class_quality
from detections import out_of_fold

ACCEPTED = 0.5


def cleaning_gain(clean: Dataset, noisy: Dataset, audit: Path, refitted: Path) -> list[float]:
    """mAP at IoU 0.5 before and after, then at 0.75."""
    fitting.fit(_fixed(noisy, boxaudit.read_report(audit))).save(refitted)
    runs = [out_of_fold(model, clean) for model in (audit / "model", refitted)]
    return [
        float(np.mean([c.ap50 for c in class_quality([(found, on.targets) for _, on, found in images], names, iou)]))
        for iou in (0.5, 0.75)
        for images, names in runs
    ]


def _fixed(dataset: Dataset, report: Report) -> Dataset:
    """With every likely proposal accepted unseen."""
    removed, added = set(), defaultdict(list)
    for proposal in (proposal for proposal in report.proposals if proposal.score >= ACCEPTED):
        removed.add((proposal.image, proposal.position))
        if (fix := proposal.suggestion).xyxy:
            added[proposal.image] += [Label("fix", fix.category, box) for box in fix.parts or [fix.xyxy]]
    samples = (
        replace(s, labels=(*(one for i, one in enumerate(s.labels) if (s.name, i) not in removed), *added[s.name]))
        for s in dataset.samples
    )
    return replace(dataset, samples=tuple(samples))
