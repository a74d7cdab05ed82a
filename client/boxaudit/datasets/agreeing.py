"""`agree`: how well two labellings of the same images agree, and their disagreements as a report to review."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import read_report, write_report
from boxaudit_core import geometry
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.records import (
    NO_MODEL,
    Dataset,
    ErrorType,
    ImageScore,
    Loss,
    Proposal,
    Report,
    Sample,
    Suggestion,
    Summary,
)
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_core.statistics import intervals
from boxaudit_core.statistics.agreement import Boxes, Pairing, pair

# The labels support an IoU threshold if this share of the paired boxes reach it.
SUPPORTED_SHARE = 0.9
IOU_THRESHOLDS = np.arange(30, 100, 5) / 100
# So that rounding does not put an IoU that equals a threshold just below it.
IOU_TOLERANCE = 1e-9
# Two boxes on one object go to review below this IoU.
REVIEW_BELOW_IOU = 0.75
# A disagreement's score only sets the order of review: different classes, then boxes that one labelling lacks, then
# misplaced boxes, which score 1 - IoU.
WRONG_CLASS_SCORE = 1
UNMATCHED_SCORE = 0.9

_NO_LOSS = Loss(total=None, rpn_cls=None, rpn_reg=None, roi_cls=None, roi_reg=None)
_REMOVE_LABEL = Suggestion(category=None, xyxy=None)


@dataclass
class _Comparison:
    """Totals over the images that both labellings have."""

    # How many paired boxes have each (first class, second class).
    class_pairs: Counter[tuple[str, str]] = field(default_factory=Counter)
    paired_ious: list[float] = field(default_factory=list)
    boxes_only_in_first: int = 0
    boxes_only_in_second: int = 0
    disagreements: list[Proposal] = field(default_factory=list)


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
    """Compare two labellings of the same images.

    Args:
        first: A folder, a label file or a YOLO data.yaml.
        second: Another labelling of the same images, in any format.
        images: The folder of the images, if they are not with the labels.
        out: A folder for agreement.json and a report. `boxaudit review` opens it, and shows each disagreement as a
            change from the first labelling to the second.
        format: The format of both labellings, if a folder holds several.
        names: A file of YOLO class names: one a line, or YAML.
        split: Read only this split, such as "train".
        progress: Whether to show progress on standard error.

    Returns:
        The content of agreement.json. `images`, `paired_boxes` and `disagreements` are counts, and `images_only_in`
        and `boxes_only_in` have a count for each labelling. `class_agreement`, `kappa` and `confusions` compare the
        classes of the paired boxes; `iou` and `strictest_iou` compare their places.

    Raises:
        DatasetError: If a labelling cannot be read, or the two have no image in common.
        BoxauditError: If `out` holds an audit.
    """
    if out is not None and Path(out, "report.json").exists() and read_report(out).method != "agreement":
        raise BoxauditError(f"{out} holds an audit, whose report this would replace. Choose another --out.")
    first_files = DatasetFiles(dataset=first, images=images, format=format, names=names, split=split)
    second_files = DatasetFiles(dataset=second, images=images, format=format, names=names, split=split)
    first_dataset = first_files.read(Progress(progress))
    second_dataset = second_files.read(Progress(progress))

    image_pairs = _match_images(first_dataset.samples, second_dataset.samples)
    if not image_pairs:
        raise DatasetError(f"{first} and {second} have no image of known size in common. Images are matched by name.")
    comparison = _compare(image_pairs)
    agreement = {
        "images": len(image_pairs),
        "images_only_in": [len(dataset.samples) - len(image_pairs) for dataset in (first_dataset, second_dataset)],
        "paired_boxes": len(comparison.paired_ious),
        "boxes_only_in": [comparison.boxes_only_in_first, comparison.boxes_only_in_second],
        **_class_statistics(comparison.class_pairs),
        **_iou_statistics(np.array(comparison.paired_ious)),
        "disagreements": len(comparison.disagreements),
    }

    if out is not None:
        compared = [sample for sample, _ in image_pairs]
        report = _as_report(Path(first).resolve().name, first_dataset, compared, comparison.disagreements)
        Path(out).mkdir(parents=True, exist_ok=True)
        write_report(report, first_dataset, Path(out))
        first_files.write_note(Path(out), first_dataset)
        write_atomically(Path(out, "agreement.json"), json.dumps(agreement, indent=1).encode())
    return agreement


def _match_images(first: Sequence[Sample], second: Sequence[Sample]) -> list[tuple[Sample, Sample]]:
    """Pair the images of known size: by file, then the rest by name, then by the name's stem.

    A key is used only where it belongs to exactly one image on each side.
    """
    unmatched_first = [sample for sample in first if sample.size_wh]
    unmatched_second = [sample for sample in second if sample.size_wh]
    pairs = []
    for key_of in (lambda sample: sample.path, lambda sample: sample.name, _stem):
        first_counts = Counter(map(key_of, unmatched_first))
        second_counts = Counter(map(key_of, unmatched_second))
        unique_keys = {key for key in first_counts if key and first_counts[key] == second_counts[key] == 1}
        second_by_key = {key_of(sample): sample for sample in unmatched_second}
        for sample in unmatched_first:
            if key_of(sample) in unique_keys:
                pairs.append((sample, second_by_key[key_of(sample)]))
        unmatched_first = [sample for sample in unmatched_first if key_of(sample) not in unique_keys]
        unmatched_second = [sample for sample in unmatched_second if key_of(sample) not in unique_keys]
    return pairs


def _stem(sample: Sample) -> str:
    return PurePosixPath(sample.name.replace("\\", "/")).stem


def _compare(image_pairs: Sequence[tuple[Sample, Sample]]) -> _Comparison:
    comparison = _Comparison()
    for first_sample, second_sample in image_pairs:
        first = Boxes.of(first_sample)
        second = Boxes.of(second_sample)
        pairing = pair(first, second)
        for row, column, iou in pairing.pairs:
            comparison.class_pairs[first.classes[row], second.classes[column]] += 1
            comparison.paired_ious.append(iou)
        comparison.boxes_only_in_first += len(pairing.only_first)
        comparison.boxes_only_in_second += len(pairing.only_second)
        comparison.disagreements.extend(_disagreements(first_sample, first, second, pairing))
    return comparison


def _class_statistics(class_pairs: Counter[tuple[str, str]]) -> dict[str, Any]:
    names = sorted({name for both in class_pairs for name in both})
    matrix = np.zeros((len(names), len(names)), dtype=int)
    confusions = []
    for (first, second), count in class_pairs.most_common():
        matrix[names.index(first), names.index(second)] = count
        if first != second:
            confusions.append({"first": first, "second": second, "count": count})
    return {
        "class_agreement": float(matrix.trace() / matrix.sum()) if names else None,
        "kappa": intervals.kappa(matrix),
        "confusions": confusions,
    }


def _iou_statistics(ious: geometry.Array) -> dict[str, Any]:
    if not len(ious):
        return {"iou": None, "strictest_iou": None}
    share_reaching = {}
    for threshold in IOU_THRESHOLDS:
        share_reaching[f"{threshold:.2f}"] = float((ious >= threshold - IOU_TOLERANCE).mean())
    supported = [float(threshold) for threshold, share in share_reaching.items() if share >= SUPPORTED_SHARE]
    p10, median, p90 = np.quantile(ious, [0.1, 0.5, 0.9]).tolist()
    return {
        "iou": {"mean": float(ious.mean()), "p10": p10, "median": median, "p90": p90, "share_reaching": share_reaching},
        "strictest_iou": max(supported),
    }


def _disagreements(sample: Sample, first: Boxes, second: Boxes, pairing: Pairing) -> Iterator[Proposal]:
    """Propose the changes that would turn the first labelling of `sample` into the second."""
    for row, column, iou in pairing.pairs:
        position = first.positions[row]
        first_class = first.classes[row]
        second_class = second.classes[column]
        if first_class != second_class:
            reason = f"The first labelling says {first_class}, and the second {second_class}."
            fix = _suggest(sample, second, column)
            yield _change_label(sample, position, "wrong_class", WRONG_CLASS_SCORE, fix, reason)
        elif iou < REVIEW_BELOW_IOU:
            reason = f"The two boxes on this {first_class} overlap at IoU {iou:.2f}."
            fix = _suggest(sample, second, column)
            yield _change_label(sample, position, "misplaced", round(1 - iou, 4), fix, reason)

    for row in pairing.only_first:
        reason = f"Only the first labelling has this {first.classes[row]}."
        yield _change_label(sample, first.positions[row], "spurious", UNMATCHED_SCORE, _REMOVE_LABEL, reason)

    for column in pairing.only_second:
        reason = f"Only the second labelling has this {second.classes[column]}."
        yield _add_label(sample, _suggest(sample, second, column), reason)


def _suggest(sample: Sample, boxes: Boxes, index: int) -> Suggestion:
    """One of the other labelling's boxes, in the pixels of `sample`."""
    xyxy = geometry.scaled(tuple(boxes.fractions[index]), sample.size_wh or (1, 1))
    return Suggestion(category=boxes.classes[index], xyxy=geometry.rounded(xyxy))


def _change_label(
    sample: Sample, position: int, error_type: ErrorType, score: float, fix: Suggestion, reason: str
) -> Proposal:
    label = sample.labels[position]
    return Proposal(
        image=sample.name,
        annotation_id=label.id,
        position=position,
        type=error_type,
        score=score,
        xyxy=geometry.rounded(label.xyxy),
        category=label.category,
        suggestion=fix,
        loss=_NO_LOSS,
        reason=reason,
    )


def _add_label(sample: Sample, fix: Suggestion, reason: str) -> Proposal:
    return Proposal(
        image=sample.name,
        annotation_id=None,
        position=None,
        type="missing",
        score=UNMATCHED_SCORE,
        xyxy=fix.xyxy or geometry.NO_BOX,
        category=fix.category or "",
        suggestion=fix,
        loss=_NO_LOSS,
        reason=reason,
    )


def _as_report(name: str, dataset: Dataset, compared: Sequence[Sample], disagreements: Sequence[Proposal]) -> Report:
    """A ranked report on the first labelling, in which an image has the score of its worst disagreement."""
    worst_score: dict[str, float] = {}
    for proposal in disagreements:
        worst_score[proposal.image] = max(proposal.score, worst_score.get(proposal.image, 0))
    summary = Summary(
        format=dataset.format,
        images=len(dataset.samples),
        images_not_checked=len(dataset.samples) - len(compared),
        annotations=sum(len(sample.labels) for sample in dataset.samples),
        unchecked_classes=(),
    )
    report = Report(
        dataset=name,
        method="agreement",
        summary=summary,
        model=NO_MODEL,
        proposals=tuple(disagreements),
        findings=(),
        images=tuple(ImageScore(image=sample.name, score=worst_score.get(sample.name, 0)) for sample in compared),
    )
    return ranked(report, dataset)
