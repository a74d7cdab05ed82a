"""`evaluate`: reports against known errors, or against what a reviewer decided."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from boxaudit.experiments import charts
from boxaudit.experiments.truth_files import read_truth
from boxaudit.reports.report import read_report, report_file
from boxaudit_core import defaults, geometry
from boxaudit_core.corrections import decisions
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.files import read_json
from boxaudit_core.records import ERROR_TYPES, PAPER_THRESHOLDS, ErrorType, Truth
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_core.statistics import ranking
from boxaudit_core.statistics.ranking import MatchedProposals, ScoredProposal


@dataclass(frozen=True)
class _ReportFile:
    """A report from any tool. `document` is its JSON."""

    path: Path
    document: dict[str, Any]
    proposals: list[ScoredProposal]


def evaluate(
    reports: str | Path | Sequence[str | Path],
    truth: str | Path | None = None,
    *,
    match: ranking.Matching = defaults.MATCHING,
    iou: float = PAPER_THRESHOLDS.match_iou,
    top: int | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Measure how well each report finds known errors, or give the precision of its reviewed top.

    Args:
        reports: One or more audit folders or report files. With a truth, any JSON file will do whose
            `proposals` have an `image`, a `bbox` and a `score`.
        truth: The known errors: a truth.json as `corrupt` writes it, or its folder. Without one, the
            decisions of each report's review are used.
        match: How a proposal finds an error. With "overlap", as in the paper, their boxes must overlap. With
            "id", it must name the wrong label, and only a proposal that names none is matched by overlap.
        iou: The least IoU that counts as an overlap.
        top: The k of precision at k. By default 100, or 200 for a review.
        out: A folder for evaluation.json and, with a truth, the ROC and precision-recall plots.

    Returns:
        With a truth, `methods[name][type]` holds AUROC, max F1, AP and precision at k, where `type` is "all" or
        a type of error. `details[name]` holds recall by type, how often the type and the fix are right, and how
        well the scores are calibrated. With no truth, `reviewed[path]` holds `k`, `precision` and the number of
        `errors` of each type.

    Raises:
        BoxauditError: If an option is out of range, a file cannot be read, a report and the truth share no
            image, or there is neither a truth nor a review.
    """
    if isinstance(reports, str | Path):
        reports = [reports]
    paths = [Path(report) for report in reports]
    if match not in get_args(ranking.Matching) or not 0 < iou <= 1 or (top is not None and top < 1):
        raise BoxauditError(
            f"Wanted overlap or id, an IoU in (0, 1] and a top of 1 or more; got {match}, {iou}, {top}."
        )

    result: dict[str, Any]
    plots: dict[str, str] = {}
    if truth is None:
        result = {"reviewed": {str(path): _reviewed_precision(path, top or defaults.REVIEWED_TOP) for path in paths}}
    else:
        result, plots = _evaluate_against(read_truth(Path(truth)), paths, match, iou, top or defaults.TOP)

    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        files = {**plots, "evaluation.json": json.dumps(result, indent=1)}
        for name, text in files.items():
            write_atomically(Path(out, name), text.encode(errors="replace"))
    return result


def _evaluate_against(
    truth: Truth, paths: Sequence[Path], match: ranking.Matching, iou: float, top: int
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the figures, and the SVG plots by file name."""
    reports = [_read_report_file(path, truth) for path in paths]
    matched_by_name = {
        name: ranking.match_proposals(report.proposals, truth, match, iou)
        for name, report in zip(_display_names(reports), reports, strict=True)
    }

    # None stands for all types together.
    present_types = {error.type for error in truth.errors}
    types: list[ErrorType | None] = [None, *(type for type in ERROR_TYPES if type in present_types)]
    between_ties = match == "id"
    methods = {}
    for name, matched in matched_by_name.items():
        methods[name] = {type or "all": asdict(matched.ranking(type).measures(top, between_ties)) for type in types}
    label_count = truth.labels or reports[0].document.get("summary", {}).get("annotations")
    if label_count and truth.images is None:
        methods["naive"] = {type or "all": asdict(ranking.naive(truth, label_count, type)) for type in types}

    details = {name: _details(matched) for name, matched in matched_by_name.items()}
    result = {"match": match, "iou": iou, "k": top, "methods": methods, "details": details}
    return result, _plots(matched_by_name)


def _display_names(reports: Sequence[_ReportFile]) -> list[str]:
    """The reports' methods, or their paths if the methods do not tell them apart."""
    methods = [str(report.document.get("method") or report.path) for report in reports]
    if len(set(methods)) == len(methods) and "naive" not in methods:
        return methods
    return [str(report.path) for report in reports]


def _details(matched: MatchedProposals) -> dict[str, Any]:
    details = asdict(matched.top_measures())
    probability_measures = matched.ranking().probability_measures()
    if probability_measures is None:
        return details | {field.name: None for field in fields(ranking.ProbabilityMeasures)}
    return details | asdict(probability_measures)


def _plots(matched_by_name: Mapping[str, MatchedProposals]) -> dict[str, str]:
    roc_curves = {}
    precision_recall_curves = {}
    for name, matched in matched_by_name.items():
        overall = matched.ranking()
        roc_curves[name] = overall.roc()
        precision_recall_curves[name] = overall.recall_and_precision()
    return {
        "roc.svg": charts.curves(roc_curves, "False positive rate", "Recall"),
        "precision-recall.svg": charts.curves(precision_recall_curves, "Recall", "Precision"),
    }


def _read_report_file(path: Path, truth: Truth) -> _ReportFile:
    document = read_json(report_file(path))
    try:
        proposals = [_scored_proposal(record) for record in document["proposals"]]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BoxauditError(f"{path} needs `proposals`, each with an image, a bbox and a score.") from error

    # Images that are named differently in the two files would otherwise give a silent AP of 0.
    truth_images = {error.image for error in truth.errors}.union(truth.images or ())
    if proposals and truth_images.isdisjoint(proposal.image for proposal in proposals):
        raise BoxauditError(
            f"{path} and the truth share no image: one has {proposals[0].image}, the other {truth.errors[0].image}."
        )
    return _ReportFile(path, document, proposals)


def _scored_proposal(record: dict[str, Any]) -> ScoredProposal:
    if not isinstance(record["score"], int | float):
        raise TypeError("The score is not a number.")
    suggestion = record.get("suggestion")
    if not isinstance(suggestion, dict):
        suggestion = {}
    suggested_bbox = suggestion.get("bbox")
    return ScoredProposal(
        image=record["image"],
        annotation_id=record.get("annotation_id"),
        xyxy=geometry.from_xywh(record["bbox"]),
        score=record["score"],
        type=record.get("type"),
        suggested_category=suggestion.get("category"),
        suggested_xyxy=geometry.from_xywh(suggested_bbox) if suggested_bbox else None,
    )


def _reviewed_precision(path: Path, top: int) -> dict[str, Any]:
    """The paper's section 3.5. A proposal of which the reviewer was unsure counts as no error."""
    proposals = read_report(path).proposals[:top]
    decisions_file = report_file(path).with_name(decisions.FILE)
    decision_by_rank = decisions.decided(proposals, decisions.read_decisions(decisions_file))

    # Precision at k needs a decision on each of the top k, so k stops at the first proposal with none.
    undecided_ranks = [rank for rank in range(len(proposals)) if rank not in decision_by_rank]
    k = min(undecided_ranks, default=len(proposals))
    if not k:
        raise BoxauditError(f"The top of {path} has not been reviewed. Run `boxaudit review`, or give --truth.")
    accepted = Counter(proposals[rank].type for rank in range(k) if decision_by_rank[rank].verdict == "accept")
    return {"k": k, "precision": accepted.total() / k, "errors": {type: accepted[type] for type in ERROR_TYPES}}
