"""`agree`: how well two labellings of the same images agree, and their disagreements as a report to review."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import read_report, write_report
from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.records import NO_MODEL, ErrorType, ImageScore, Loss, Proposal, Report, Sample, Suggestion, Summary
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_core.statistics import intervals
from boxaudit_core.statistics.agreement import Boxes, Pairing, pair

# The labels support an IoU threshold if this share of the paired boxes reach it.
SUPPORTED_SHARE = 0.9
THRESHOLDS = np.arange(30, 100, 5) / 100
# Two boxes on one object go to review below this overlap.
REVIEW_BELOW = 0.75
_NO_LOSS = Loss(None, None, None, None, None)


def agree(
    first: str | Path,
    second: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """With `out`, `review` shows each disagreement as a change from the first labelling to the second."""
    if out is not None and Path(out, "report.json").exists() and read_report(out).method != "agreement":
        raise BoxauditError(f"{out} holds an audit, whose report this would replace. Choose another --out.")
    files = DatasetFiles(first, images, format, names, split)
    a, b = files.read(Progress(progress)), DatasetFiles(second, images, format, names, split).read(Progress(progress))
    if not (shared := _same_images(a.samples, b.samples)):
        raise DatasetError(f"{first} and {second} have no image of known size in common. Images are matched by name.")
    classes, overlaps, proposals, alone = Counter[tuple[str, str]](), list[float](), list[Proposal](), [0, 0]
    for sample, other in shared:
        ours, theirs = Boxes.of(sample), Boxes.of(other)
        paired = pair(ours, theirs)
        classes.update((ours.classes[row], theirs.classes[column]) for row, column, _ in paired.pairs)
        overlaps += [overlap for _, _, overlap in paired.pairs]
        alone = [alone[0] + len(paired.only_first), alone[1] + len(paired.only_second)]
        proposals += _disagreements(sample, ours, theirs, paired)
    result = {
        "images": len(shared),
        "images_only_in": [len(a.samples) - len(shared), len(b.samples) - len(shared)],
        "paired_boxes": len(overlaps),
        "boxes_only_in": alone,
        **_about_classes(classes),
        **_about_overlaps(np.array(overlaps)),
        "disagreements": len(proposals),
    }
    if out is not None:
        worst = {proposal.image: proposal.score for proposal in sorted(proposals, key=lambda proposal: proposal.score)}
        scores = tuple(ImageScore(sample.name, worst.get(sample.name, 0)) for sample, _ in shared)
        labels = sum(len(sample.labels) for sample in a.samples)
        summary = Summary(a.format, len(a.samples), len(a.samples) - len(shared), labels, ())
        report = Report(Path(first).resolve().name, "agreement", summary, NO_MODEL, tuple(proposals), (), scores)
        Path(out).mkdir(parents=True, exist_ok=True)
        write_report(ranked(report, a), a, Path(out))
        files.note_in(Path(out), a)
        write_atomically(Path(out, "agreement.json"), json.dumps(result, indent=1).encode())
    return result


def _same_images(first: Sequence[Sample], second: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """By file, then by name, then by the name's stem; each only where it fits one image on either side."""
    left, found = [[sample for sample in side if sample.size_wh] for side in (first, second)], []
    for key in (lambda s: s.path, lambda s: s.name, lambda s: PurePosixPath(s.name.replace("\\", "/")).stem):
        uses = [Counter(map(key, side)) for side in left]
        once = {value for value in uses[0] if value and uses[0][value] == uses[1][value] == 1}
        theirs = {key(sample): sample for sample in left[1]}
        found += [(sample, theirs[key(sample)]) for sample in left[0] if key(sample) in once]
        left = [[sample for sample in side if key(sample) not in once] for side in left]
    return found


def _about_classes(pairs: Counter[tuple[str, str]]) -> dict[str, Any]:
    names = sorted({name for two in pairs for name in two})
    confusion = np.array([[pairs[a, b] for b in names] for a in names]).reshape(len(names), len(names))
    differing = [{"first": a, "second": b, "count": count} for (a, b), count in pairs.most_common() if a != b]
    agreement = float(confusion.trace() / confusion.sum()) if names else None
    return {"class_agreement": agreement, "kappa": intervals.kappa(confusion), "confusions": differing}


def _about_overlaps(overlaps: geometry.Array) -> dict[str, Any]:
    if not len(overlaps):
        return {"iou": None, "strictest_iou": None}
    reaching = {f"{least:.2f}": float((overlaps >= least - 1e-9).mean()) for least in THRESHOLDS}
    low, median, high = np.quantile(overlaps, [0.1, 0.5, 0.9]).tolist()
    return {
        "iou": {"mean": float(overlaps.mean()), "p10": low, "median": median, "p90": high, "share_reaching": reaching},
        "strictest_iou": max(float(least) for least, share in reaching.items() if share >= SUPPORTED_SHARE),
    }


def _disagreements(sample: Sample, ours: Boxes, theirs: Boxes, paired: Pairing) -> Iterator[Proposal]:
    """The score only sets the order: classes, then boxes that one side lacks, then the least overlap."""

    def proposal(type: ErrorType, score: float, row: int | None, column: int | None, reason: str) -> Proposal:
        fix = Suggestion(None, None)
        if column is not None:
            xyxy = geometry.scaled(tuple(theirs.fractions[column]), sample.size_wh or (1, 1))
            fix = Suggestion(theirs.classes[column], geometry.rounded(xyxy))
        if row is None:
            about = None, None, type, score, fix.xyxy or geometry.NO_BOX, fix.category or ""
            return Proposal(sample.name, *about, fix, _NO_LOSS, reason)
        label = sample.labels[at := ours.positions[row]]
        return Proposal(
            sample.name, label.id, at, type, score, geometry.rounded(label.xyxy), label.category, fix, _NO_LOSS, reason
        )

    for row, column, overlap in paired.pairs:
        if (own := ours.classes[row]) != (other := theirs.classes[column]):
            yield proposal("wrong_class", 1, row, column, f"The first labelling says {own}, and the second {other}.")
        elif overlap < REVIEW_BELOW:
            reason = f"The two boxes on this {own} overlap at IoU {overlap:.2f}."
            yield proposal("misplaced", round(1 - overlap, 4), row, column, reason)
    for row in paired.only_first:
        yield proposal("spurious", 0.9, row, None, f"Only the first labelling has this {ours.classes[row]}.")
    for column in paired.only_second:
        yield proposal("missing", 0.9, None, column, f"Only the second labelling has this {theirs.classes[column]}.")
