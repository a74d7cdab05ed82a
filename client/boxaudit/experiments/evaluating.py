"""`evaluate`: reports against known errors, or against what a reviewer decided."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, get_args

from marshmallow import ValidationError

from boxaudit.experiments import charts
from boxaudit.reports.report import read_report, report_file
from boxaudit_core import geometry
from boxaudit_core.corrections import decisions
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.files import read_json
from boxaudit_core.records import ERROR_TYPES, PAPER_THRESHOLDS, Truth, codec
from boxaudit_core.records.schemas import TruthSchema
from boxaudit_core.runtime.storage import write_atomically
from boxaudit_core.statistics import ranking

TOP, REVIEWED_TOP = 100, 200


def evaluate(
    reports: str | Path | Sequence[str | Path],
    truth: str | Path | None = None,
    *,
    match: ranking.Matching = "overlap",
    iou: float = PAPER_THRESHOLDS.match_iou,
    top: int | None = None,
    out: str | Path | None = None,
) -> dict[str, Any]:
    """Measure each report against `truth`; with `out`, write the figures and plots there.

    With no truth, give the precision of each report's reviewed top.
    """
    paths = [Path(reports)] if isinstance(reports, str | Path) else [Path(report) for report in reports]
    if match not in get_args(ranking.Matching) or not 0 < iou <= 1 or (top is not None and top < 1):
        raise BoxauditError(
            f"Wanted overlap or id, an IoU in (0, 1] and a top of 1 or more; got {match}, {iou}, {top}."
        )
    files: dict[str, str] = {}
    if truth is None:
        result: dict[str, Any] = {"reviewed": {str(path): _reviewed(path, top or REVIEWED_TOP) for path in paths}}
    else:
        result, files = _against(_read_truth(Path(truth)), paths, match, iou, top or TOP)
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        for name, text in {**files, "evaluation.json": json.dumps(result, indent=1)}.items():
            write_atomically(Path(out, name), text.encode(errors="replace"))
    return result


def _against(
    truth: Truth, paths: Sequence[Path], match: ranking.Matching, iou: float, top: int
) -> tuple[dict[str, Any], dict[str, str]]:
    documents = [_read_guesses(path, truth) for path in paths]
    methods = [str(document.get("method") or path) for path, (document, _) in zip(paths, documents, strict=True)]
    names = methods if len(set(methods)) == len(methods) and "naive" not in methods else list(map(str, paths))
    judged = {name: ranking.judge(own, truth, match, iou) for name, (_, own) in zip(names, documents, strict=True)}
    types = [None, *(type for type in ERROR_TYPES if any(error.type == type for error in truth.errors))]
    table = {
        name: {type or "all": asdict(one.ranking(type).measures(top, between_ties=match == "id")) for type in types}
        for name, one in judged.items()
    }
    labels = truth.labels or documents[0][0].get("summary", {}).get("annotations")
    if labels and truth.images is None:
        table["naive"] = {type or "all": asdict(ranking.naive(truth, labels, type)) for type in types}
    rankings = {name: one.ranking() for name, one in judged.items()}
    plots = {
        "roc.svg": charts.curves({n: r.roc() for n, r in rankings.items()}, "False positive rate", "Recall"),
        "precision-recall.svg": charts.curves(
            {n: r.recall_and_precision() for n, r in rankings.items()}, "Recall", "Precision"
        ),
    }
    return {"match": match, "iou": iou, "k": top, "methods": table}, plots


def _read_truth(file: Path) -> Truth:
    try:
        truth = codec.reader(TruthSchema())(read_json(file / "truth.json" if file.is_dir() else file))
    except (TypeError, ValueError, ValidationError) as error:
        raise BoxauditError(f"{file} is no truth file, as `boxaudit corrupt` writes one: {error}.") from error
    if not truth.errors:
        raise BoxauditError(f"{file} lists no errors, so there is nothing to find.")
    return truth


def _read_guesses(path: Path, truth: Truth) -> tuple[dict[str, Any], list[ranking.Guess]]:
    """Any tool's report will do, if its proposals have an image, a bbox and a score."""
    document = read_json(report_file(path))
    try:
        guesses = [
            ranking.Guess(p["image"], p.get("annotation_id"), geometry.from_xywh(p["bbox"]), +p["score"], p.get("type"))
            for p in document["proposals"]
        ]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BoxauditError(f"{path} needs `proposals`, each with an image, a bbox and a score.") from error
    if guesses and not {guess.image for guess in guesses} & {error.image for error in truth.errors}:
        raise BoxauditError(
            f"{path} and the truth share no image: one has {guesses[0].image}, the other {truth.errors[0].image}."
        )
    return document, guesses


def _reviewed(path: Path, top: int) -> dict[str, Any]:
    """The paper's section 3.5: an unsure proposal counts as no error."""
    proposals = read_report(path).proposals[:top]
    verdicts = decisions.decided(proposals, decisions.read_decisions(report_file(path).with_name(decisions.FILE)))
    # Only an unbroken run from the top is a precision at k.
    k = next((rank for rank in range(len(proposals)) if rank not in verdicts), len(proposals))
    if not k:
        raise BoxauditError(f"The top of {path} has not been reviewed. Run `boxaudit review`, or give --truth.")
    errors = Counter(proposals[rank].type for rank in range(k) if verdicts[rank].verdict == "accept")
    return {"k": k, "precision": errors.total() / k, "errors": {type: errors[type] for type in ERROR_TYPES}}
