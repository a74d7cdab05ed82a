"""report.json, and report.html: one file, with no script, that can be mailed."""

import json
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from boxaudit.pictures import picture
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import ERROR_TYPES, Dataset, Proposal, Report
from boxaudit_core.schemas import REPORT_VERSION, ReportSchema
from boxaudit_core.storage import read_versioned, write_atomically

# Proposals less probable than this stay in report.json, and are not put before people.
MIN_SHOWN = 0.3
PICTURES_PER_TYPE, IMAGES_SHOWN, FINDINGS_SHOWN = 40, 15, 200


def read_report(path: str | Path) -> Report:
    """`path` is an audit's folder, or its report.json."""
    file = Path(path, "report.json") if Path(path).is_dir() else Path(path)
    return ReportSchema().load(read_versioned(file, REPORT_VERSION, BoxauditError))


def write_report(report: Report, dataset: Dataset, out: Path) -> None:
    write_atomically(out / "report.json", json.dumps(ReportSchema().dump(report)).encode())
    samples = {sample.name: sample for sample in dataset.samples}
    templates = Environment(loader=PackageLoader("boxaudit"), autoescape=True, undefined=StrictUndefined)
    shown = worth_a_look(report)
    queues = {type: [rank for rank, proposal in enumerate(shown) if proposal.type == type] for type in ERROR_TYPES}
    ranks = sorted(rank for queue in queues.values() for rank in queue[:PICTURES_PER_TYPE])
    page = templates.get_template("report.html").render(
        report=report,
        caveats=caveats(report),
        queues=queues,
        min_shown=MIN_SHOWN,
        cards=[(rank + 1, shown[rank], picture(shown[rank], samples[shown[rank].image])) for rank in ranks],
        images=[image for image in report.images[:IMAGES_SHOWN] if image.score >= MIN_SHOWN],
        findings=sorted(report.findings, key=lambda found: found.severity != "error")[:FINDINGS_SHOWN],
    )
    write_atomically(out / "report.html", page.encode(errors="replace"))


def worth_a_look(report: Report) -> list[Proposal]:
    return [proposal for proposal in report.proposals if report.method != "calibrated" or proposal.score >= MIN_SHOWN]


def caveats(report: Report) -> list[str]:
    """What the audit did not cover, and why its model might mislead."""
    summary, notes = report.summary, list(report.model.warnings)
    if summary.unchecked_classes:
        names = ", ".join(summary.unchecked_classes)
        notes.insert(0, f"Not checked, because the model does not know or cannot detect them: {names}.")
    if summary.images_not_checked:
        notes.insert(
            0, f"{summary.images_not_checked:,} of {summary.images:,} images could not be checked; see the findings."
        )
    return notes
