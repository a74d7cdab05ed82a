"""Audit folders with given proposals, for the tests of what comes after an audit."""

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import write_report
from boxaudit_core.records import ImageScore, Loss, ModelInfo, Proposal, Report, Suggestion, Summary


def proposal(sample, position, category=None, xyxy=None, parts=(), score=0.9):
    """Propose to give the label at `position` this class or box, or with neither, to remove it.

    If `position` is None, propose a new label.
    """
    label = None if position is None else sample.labels[position]
    if label is None:
        error_type = "missing"
    elif category:
        error_type = "wrong_class"
        xyxy = xyxy or label.xyxy
    elif xyxy:
        error_type = "misplaced"
        category = label.category
    else:
        error_type = "spurious"
    return Proposal(
        image=sample.name,
        annotation_id=label.id if label else None,
        position=position,
        type=error_type,
        score=score,
        xyxy=label.xyxy if label else xyxy,
        category=label.category if label else category,
        suggestion=Suggestion(category=category, xyxy=xyxy, parts=parts),
        loss=Loss(total=1, rpn_cls=None, rpn_reg=None, roi_cls=1, roi_reg=0),
        reason=f"Why {category}.",
    )


def report_with(dataset, proposals):
    """A calibrated report that checked every image, with the proposals in the order given."""
    summary = Summary(
        format=dataset.format,
        images=len(dataset.samples),
        images_not_checked=0,
        annotations=sum(len(sample.labels) for sample in dataset.samples),
        unchecked_classes=(),
    )
    all_right = {sample.name: 1.0 for sample in dataset.samples}
    for suspect in proposals:
        all_right[suspect.image] *= 1 - suspect.score
    return Report(
        dataset="data",
        method="calibrated",
        summary=summary,
        model=ModelInfo(detector="fitted", classes=(), folds=3, images=0, seed=0, warnings=()),
        proposals=tuple(proposals),
        findings=(),
        images=tuple(ImageScore(name, round(1 - probability, 6)) for name, probability in all_right.items()),
    )


def audit_with(data, out, make_proposals):
    """Write an audit of `data` into `out`, with the proposals of `make_proposals(samples)`. Return the dataset."""
    files = DatasetFiles(data)
    dataset = files.read()
    report = report_with(dataset, list(make_proposals(dataset.samples)))
    out.mkdir(exist_ok=True)
    write_report(report, dataset, out)
    files.write_note(out, dataset)
    return dataset
