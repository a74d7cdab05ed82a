"""From a batch's findings and proposals to passed, failed, or could not tell."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from boxaudit_core import rules
from boxaudit_core.records import Dataset, Finding, Proposal, Report
from boxaudit_core.statistics import intervals
from boxaudit_core.statistics.slices import judged_counts

MAX_ERROR_RATE = 0.05
# However small the batch, fewer errors than this never fail it.
MIN_ERRORS = 3
# Proposals from this probability are shown.
SHOWN_FROM = 0.5
# A class is said to be swapped if the model takes most of its labels, and at least this many, for one other class.
MIN_SWAPPED = 10
Status = Literal["passed", "failed", "error"]
EXIT_CODES: dict[Status, int] = {"passed": 0, "failed": 1, "error": 2}


@dataclass(frozen=True)
class Check:
    """`reasons` say why it did not pass."""

    status: Status
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    images: int = 0
    labels: int = 0
    error_rate: intervals.Estimate | None = None
    max_error_rate: float = MAX_ERROR_RATE
    too_small: bool = False
    findings: tuple[Finding, ...] = ()
    proposals: tuple[Proposal, ...] = ()
    batch: Dataset | None = None

    @property
    def passed(self) -> bool:
        return self.status == "passed"


def judge(batch: Dataset, findings: Sequence[Finding], report: Report | None, limit: float) -> Check:
    """`report` is None with no model. Its scores must be at this batch's own rate."""
    labels = [label for sample in batch.samples for label in sample.labels]
    check = Check("passed", (), (), len(batch.samples), len(labels), None, limit, batch=batch)
    failures, doubts, notes = list[str](), list[str](), list[str]()
    if broken := Counter(found.code for found in findings if found.severity == "error"):
        failures.append(f"Broken labels or files: {', '.join(f'{n:,} {code}' for code, n in broken.most_common())}.")
    if report and batch.samples:
        unchecked = report.summary.unchecked_classes
        if skipped := sum(label.category in unchecked for label in labels):
            told = f"The model cannot check {skipped:,} of the {len(labels):,} labels: {', '.join(unchecked)}."
            (doubts if skipped > len(labels) / 2 else notes).append(told)
        if unseen := report.summary.images_not_checked:
            told = f"The model could not check {unseen:,} of the {report.summary.images:,} images."
            (doubts if unseen > report.summary.images / 2 else notes).append(told)
        rate = intervals.estimate(_counts(batch, report))
        over = rate is not None and rate.low > limit and rate.errors >= MIN_ERRORS
        if rate and over:
            failures.append(f"The error rate is over the limit of {limit:.1%}.")
        # It could be fine, and it could be well over the limit.
        if too_small := not over and (rate is None or rate.high > max(2 * limit, limit + 0.02)):
            notes.append(f"The batch is too small to tell whether its error rate is under {limit:.1%}.")
        elif rate and not over and rate.rate > limit:
            notes.append(f"The error rate may be over the limit of {limit:.1%}, but not surely.")
        shown = tuple(proposal for proposal in report.proposals if proposal.score >= SHOWN_FROM)
        check = replace(check, error_rate=rate, too_small=too_small, proposals=shown)
    status: Status = "failed" if failures else "error" if doubts else "passed"
    return replace(check, status=status, reasons=(*failures, *doubts), notes=tuple(notes), findings=tuple(findings))


def at_own_rate(report: Report, batch: Dataset) -> Report:
    """With this batch's probabilities: it may be better or worse than the labels that the model was fitted on."""
    if not report.proposals or report.model.error_rate is None:
        return report
    labels = sum(judged_counts(report, batch).values())
    scores, missing = zip(*((p.score, p.position is None) for p in report.proposals), strict=True)
    moved = intervals.at_own_rate(scores, missing, labels, report.model.error_rate).round(6).tolist()
    return replace(report, proposals=tuple(replace(p, score=s) for p, s in zip(report.proposals, moved, strict=True)))


def swapped_classes(batch: Dataset, report: Report) -> Iterator[Finding]:
    """What labelling with the class list in another order does."""
    labels = Counter(label.category for sample in batch.samples for label in sample.labels)
    seen = Counter((p.category, p.suggestion.category) for p in report.queue("wrong_class") if p.score >= SHOWN_FROM)
    for (given, other), count in seen.items():
        if count >= MIN_SWAPPED and count > labels[given] / 2:
            told = f"The model takes {count:,} of the {labels[given]:,} {given} labels for {other}."
            yield rules.finding("classes_reordered", f"{told} Was the class list in another order?")


def _counts(batch: Dataset, report: Report) -> list[list[float]]:
    counts = {name: [float(labels), 0.0] for name, labels in judged_counts(report, batch).items()}
    for proposal in report.proposals:
        counts[proposal.image][0] += proposal.score * (proposal.position is None)
        counts[proposal.image][1] += proposal.score
    return list(counts.values())
