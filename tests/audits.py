"""Audit folders with given proposals, for the tests of what comes after an audit."""

from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import write_report
from boxaudit_core.records import Loss, ModelInfo, Proposal, Report, Suggestion, Summary


def proposal(sample, position, category=None, xyxy=None, parts=(), score=0.9):
    """Of the type that the fix implies. With neither class nor box, it removes the label."""
    if position is None:
        about, type = (None, None, "missing", score, xyxy, category), None
    else:
        label = sample.labels[position]
        type = "wrong_class" if category else "misplaced" if xyxy else "spurious"
        about = label.id, position, type, score, label.xyxy, label.category
        category, xyxy = (None, None) if type == "spurious" else (category or label.category, xyxy or label.xyxy)
    return Proposal(
        sample.name, *about, Suggestion(category, xyxy, parts), Loss(1, None, None, 1, 0), f"Why {category}."
    )


def audit_with(data, out, make_proposals):
    files = DatasetFiles(data)
    dataset = files.read()
    summary, model = Summary(dataset.format, len(dataset.samples), 0, 0, ()), ModelInfo("fitted", (), 3, 0, 0, ())
    out.mkdir(exist_ok=True)
    report = Report("data", "calibrated", summary, model, tuple(make_proposals(dataset.samples)), (), ())
    write_report(report, dataset, out)
    files.note_in(out, dataset)
    return dataset
