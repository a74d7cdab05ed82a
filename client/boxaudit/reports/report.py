"""An audit's report: as JSON, as CSV, and as one page with no script that can be mailed."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxaudit.reports.pages import render
from boxaudit.reports.pictures import PICTURE_THREADS, Picture, proposal_picture
from boxaudit.reports.runs import RUNS_PICTURED, run_cards
from boxaudit.reports.shortlist import LOW_SCORE, is_low, score_text, scores_run_from_0_to_1, shortlisted_ranks
from boxaudit.reports.spreadsheet import write_csv
from boxaudit.reports.trust import PAIRS_SHOWN, Assumptions, assess, pair_pictures
from boxaudit_core import geometry
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Box
from boxaudit_core.records import ERROR_TYPES, Dataset, ErrorType, Finding, Proposal, Report, codec
from boxaudit_core.records.schemas import REPORT_VERSION, ReportSchema
from boxaudit_core.runtime.gc import no_garbage_collection
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.storage import read_versioned, write_atomically

PICTURES_PER_TYPE = 40
IMAGES_SHOWN = 15
FINDINGS_SHOWN = 200
CLASSES_SHOWN = 12
# One bar for each tenth from LOW_SCORE to 1.
SCORE_BINS = 7

BOX_COLUMNS = ("x", "y", "w", "h")
_CSV_HEADER = (
    "rank",
    "score",
    "type",
    "image",
    "annotation_id",
    "category",
    *BOX_COLUMNS,
    "suggested_category",
    *(f"suggested_{column}" for column in BOX_COLUMNS),
    "loss",
    "reason",
)


def report_file(path: str | Path) -> Path:
    """The report.json of an audit, given either the audit's folder or that file."""
    return Path(path, "report.json") if Path(path).is_dir() else Path(path)


@no_garbage_collection()
def read_report(path: str | Path) -> Report:
    """Read the report of an audit.

    Args:
        path: The audit's folder, or its report.json.

    Returns:
        The report, with its proposals ranked from most to least suspect.

    Raises:
        BoxauditError: If the report is absent or damaged, or a later version of boxaudit wrote it.
    """
    file = report_file(path)
    if not file.is_file():
        raise BoxauditError(f"There is no report in {path}. Name the folder that an audit was given as --out.")
    try:
        document = read_versioned(file, REPORT_VERSION, BoxauditError)
        return codec.reader(ReportSchema())(document)
    except (TypeError, ValueError) as error:
        raise BoxauditError(f"The report in {path} is damaged: {error}.") from error


@no_garbage_collection()
def write_report(report: Report, dataset: Dataset, out: Path, group_by: str | None = None) -> None:
    """Write report.json, report.html and report.csv into the folder `out`."""
    trust = None
    if not report.shard and not report.batch:
        # Finding duplicates reads every image. An audit that needed no images should not start to read them now.
        duplicates = Duplicates(dataset, group_by) if report.model.needs_images else None
        trust = assess(dataset, duplicates, report, Assumptions())

    document = {"format_version": REPORT_VERSION, **codec.writer(ReportSchema())(report), "trust": trust}
    write_atomically(out / "report.json", json.dumps(document).encode())

    ranks = shortlisted_ranks(report)
    page = _render_page(report, ranks, dataset, trust)
    write_atomically(out / "report.html", page.encode(errors="replace"))

    rows = (_csv_row(rank + 1, report.proposals[rank]) for rank in ranks)
    write_csv(out / "report.csv", _CSV_HEADER, rows)


def worth_a_look(report: Report) -> list[Proposal]:
    """The proposals to show to people: the top of each queue, and all others that do not score low."""
    return [report.proposals[rank] for rank in shortlisted_ranks(report)]


def caveats(report: Report) -> list[str]:
    """What the audit did not cover, and why its model might mislead."""
    summary = report.summary
    notes = []
    if report.batch:
        notes.append(report.batch)
    if summary.images_not_checked:
        notes.append(
            f"{summary.images_not_checked:,} of {summary.images:,} images could not be checked; see the findings."
        )
    if report.shard:
        index, count = report.shard
        notes.append(f"This is shard {index}/{count} of the dataset. `boxaudit merge` joins the shards.")
    if summary.unchecked_classes:
        names = ", ".join(summary.unchecked_classes)
        notes.append(
            f"Not checked, because the model does not know or cannot detect them: {names}. "
            "At most, it questions such a label if the object is plainly nothing, or of a checked class."
        )
    notes.extend(report.model.warnings)
    return notes


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def box_cells(xyxy: Box | None) -> tuple[float | None, ...]:
    """The cells of BOX_COLUMNS, which are empty if there is no box."""
    if xyxy is None:
        return (None,) * len(BOX_COLUMNS)
    return geometry.rounded(geometry.to_xywh(xyxy))


def _csv_row(rank: int, proposal: Proposal) -> tuple[object, ...]:
    return (
        rank,
        proposal.score,
        proposal.type,
        proposal.image,
        proposal.annotation_id,
        proposal.category,
        *box_cells(proposal.xyxy),
        proposal.suggestion.category,
        *box_cells(proposal.suggestion.xyxy),
        proposal.loss.total,
        proposal.reason,
    )


def _render_page(report: Report, ranks: list[int], dataset: Dataset, trust: dict[str, Any] | None) -> str:
    """`ranks` are the indices of the shortlisted proposals."""
    queues: dict[ErrorType, list[int]] = {error_type: [] for error_type in ERROR_TYPES}
    for rank in ranks:
        queues[report.proposals[rank].type].append(rank)

    return render(
        "report.html",
        report=report,
        trust=trust,
        pair_pictures=pair_pictures(trust, dataset) if trust else None,
        pairs_shown=PAIRS_SHOWN,
        caveats=caveats(report),
        queues=queues,
        low_score=LOW_SCORE if scores_run_from_0_to_1(report) else None,
        score_text=score_text,
        run_cards=run_cards(report, dataset),
        runs_pictured=RUNS_PICTURED,
        charts=_charts(report),
        cards=_cards(report.proposals, queues.values(), dataset),
        images=[image for image in report.images[:IMAGES_SHOWN] if image.score > 0],
        findings=errors_first(report.findings)[:FINDINGS_SHOWN],
    )


def _charts(report: Report) -> dict[str, list[tuple[str, int]]]:
    """By title, each chart's bars. They leave out low scores, of which even a sound dataset has many."""
    proposals = [proposal for proposal in report.proposals if not is_low(proposal.score, report)]
    if not proposals:
        return {}
    type_counts = Counter(proposal.type for proposal in proposals)
    return {
        "type": [(error_type.replace("_", " "), type_counts[error_type]) for error_type in ERROR_TYPES],
        "score": _score_histogram(proposals, (LOW_SCORE, 1) if scores_run_from_0_to_1(report) else None),
        "class": Counter(proposal.category for proposal in proposals).most_common(CLASSES_SHOWN),
    }


def _score_histogram(proposals: list[Proposal], score_range: tuple[float, float] | None) -> list[tuple[str, int]]:
    """The caption and count of each bar, highest scores first."""
    counts, edges = np.histogram([proposal.score for proposal in proposals], SCORE_BINS, score_range)
    return [(f"{edges[i]:.1f} to {edges[i + 1]:.1f}", int(counts[i])) for i in reversed(range(SCORE_BINS))]


def _cards(
    proposals: Sequence[Proposal], queues: Iterable[list[int]], dataset: Dataset
) -> list[tuple[int, Proposal, Picture | None]]:
    """The rank (from 1), proposal and picture of those at the top of each queue, in order of rank."""
    samples = {sample.name: sample for sample in dataset.samples}
    indices = []
    for queue in queues:
        indices += queue[:PICTURES_PER_TYPE]

    def card(index: int) -> tuple[int, Proposal, Picture | None]:
        proposal = proposals[index]
        return index + 1, proposal, proposal_picture(proposal, samples[proposal.image])

    return list(parallel_map(card, sorted(indices), PICTURE_THREADS))
