"""An audit's report: as JSON, as CSV, and as one page with no script that can be mailed."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from boxaudit.reports.pages import render
from boxaudit.reports.pictures import picture
from boxaudit.reports.spreadsheet import write_csv
from boxaudit.reports.trust import PAIRS_SHOWN, Suppose, assess, pair_pictures
from boxaudit_core import geometry
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Box
from boxaudit_core.records import ERROR_TYPES, Dataset, Proposal, Report, codec
from boxaudit_core.records.schemas import REPORT_VERSION, ReportSchema
from boxaudit_core.runtime.gc import no_garbage_collection
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.storage import read_versioned, write_atomically

# Proposals less probable than this stay in report.json, and are not put before people.
MIN_SHOWN = 0.3
PICTURES_PER_TYPE, IMAGES_SHOWN, FINDINGS_SHOWN, CLASSES_SHOWN = 40, 15, 200, 12
BOX_COLUMNS = ("x", "y", "w", "h")


def report_file(path: str | Path) -> Path:
    """`path` is an audit's folder, or its report.json."""
    return Path(path, "report.json") if Path(path).is_dir() else Path(path)


@no_garbage_collection()
def read_report(path: str | Path) -> Report:
    """`path` is an audit's folder, or its report.json."""
    if not report_file(path).is_file():
        raise BoxauditError(f"There is no report in {path}. Name the folder that an audit was given as --out.")
    try:
        return codec.reader(ReportSchema())(read_versioned(report_file(path), REPORT_VERSION, BoxauditError))
    except (TypeError, ValueError) as error:
        raise BoxauditError(f"The report in {path} is damaged: {error}.") from error


@no_garbage_collection()
def write_report(report: Report, dataset: Dataset, out: Path, group_by: str | None = None) -> None:
    trust = None
    if not (report.shard or report.batch):
        # An audit that needed no image should not start to read them now.
        trust = assess(dataset, Duplicates(dataset, group_by) if report.model.needs_images else None, report, Suppose())
    plain = {"format_version": REPORT_VERSION, **codec.writer(ReportSchema())(report), "trust": trust}
    write_atomically(out / "report.json", json.dumps(plain).encode())
    shown = worth_a_look(report)
    write_atomically(out / "report.html", _page(report, shown, dataset, trust).encode(errors="replace"))
    header = ["rank", "score", "type", "image", "annotation_id", "category", *BOX_COLUMNS, "suggested_category"]
    header += [*(f"suggested_{column}" for column in BOX_COLUMNS), "loss", "reason"]
    write_csv(out / "report.csv", header, (_row(rank, proposal) for rank, proposal in enumerate(shown, 1)))


def box_cells(xyxy: Box | None) -> tuple[float | None, ...]:
    return (None,) * 4 if xyxy is None else geometry.rounded(geometry.to_xywh(xyxy))


def _row(rank: int, p: Proposal) -> tuple[object, ...]:
    given, fix = (p.category, *box_cells(p.xyxy)), (p.suggestion.category, *box_cells(p.suggestion.xyxy))
    return rank, p.score, p.type, p.image, p.annotation_id, *given, *fix, p.loss.total, p.reason


def _page(report: Report, shown: list[Proposal], dataset: Dataset, trust: dict[str, Any] | None) -> str:
    samples = {sample.name: sample for sample in dataset.samples}
    queues = {type: [rank for rank, proposal in enumerate(shown) if proposal.type == type] for type in ERROR_TYPES}
    ranks = sorted(rank for queue in queues.values() for rank in queue[:PICTURES_PER_TYPE])
    pictures = parallel_map(lambda rank: picture(shown[rank], samples[shown[rank].image]), ranks, 4)
    counts, edges = np.histogram(
        [proposal.score for proposal in shown], 7, (MIN_SHOWN, 1) if _bounded(report) else None
    )
    return render(
        "report.html",
        report=report,
        trust=trust,
        pairs=trust and pair_pictures(trust, dataset),
        most=PAIRS_SHOWN,
        caveats=caveats(report),
        queues=queues,
        min_shown=MIN_SHOWN if _bounded(report) else None,
        charts={
            "type": [(type.replace("_", " "), len(queue)) for type, queue in queues.items()],
            "score": [(f"{edges[i]:.1f} to {edges[i + 1]:.1f}", int(counts[i])) for i in reversed(range(len(counts)))],
            "class": Counter(proposal.category for proposal in shown).most_common(CLASSES_SHOWN),
        },
        cards=[(rank + 1, shown[rank], made) for rank, made in zip(ranks, pictures, strict=True)],
        images=[image for image in report.images[:IMAGES_SHOWN] if image.score >= MIN_SHOWN],
        findings=sorted(report.findings, key=lambda found: found.severity != "error")[:FINDINGS_SHOWN],
    )


def _bounded(report: Report) -> bool:
    return report.method in ("calibrated", "uncalibrated")


def worth_a_look(report: Report) -> list[Proposal]:
    return [proposal for proposal in report.proposals if not _bounded(report) or proposal.score >= MIN_SHOWN]


def caveats(report: Report) -> list[str]:
    """What the audit did not cover, and why its model might mislead."""
    summary, notes = report.summary, list(report.model.warnings)
    if summary.unchecked_classes:
        names = ", ".join(summary.unchecked_classes)
        notes.insert(0, f"Not checked, because the model does not know or cannot detect them: {names}.")
    if report.shard:
        notes.insert(0, "This is shard {}/{} of the dataset. `boxaudit merge` joins the shards.".format(*report.shard))
    if summary.images_not_checked:
        notes.insert(
            0, f"{summary.images_not_checked:,} of {summary.images:,} images could not be checked; see the findings."
        )
    return [report.batch, *notes] if report.batch else notes
