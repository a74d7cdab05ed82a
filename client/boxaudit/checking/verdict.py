"""Decides from a batch's findings and proposals whether it passed, failed, or could not be checked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from boxaudit.reports.shortlist import summary_proposals
from boxaudit_core import defaults, rules
from boxaudit_core.records import Dataset, Finding, Proposal, Report
from boxaudit_core.statistics import intervals
from boxaudit_core.statistics.slices import judged_counts

# However small the batch, fewer errors than this never fail it.
MIN_ERRORS = 3
# An error rate is well over the limit if it is more than twice the limit, and more than this much above it.
WELL_OVER_MARGIN = 0.02
# Proposals with at least this probability are shown.
LIKELY_SCORE = 0.5
# A class is said to be swapped if the model takes most of its labels, and at least this many, for one other class.
MIN_SWAPPED = 10

Status = Literal["passed", "failed", "error"]
EXIT_CODES: dict[Status, int] = {"passed": 0, "failed": 1, "error": 2}


@dataclass(frozen=True)
class Check:
    """The result of `check`.

    Attributes:
        status: "passed", "failed", or "error" if the batch could not be checked.
        reasons: Why it did not pass.
        notes: Remarks that do not affect the status.
        images: How many images the batch has.
        labels: How many labels the batch has.
        error_rate: The estimated share of wrong labels, with its 95% interval. None with no model, or no labels.
        max_error_rate: The limit that the rate was compared with.
        too_small: Whether the batch is too small to tell if its rate is under the limit.
        findings: What the rules found, with the errors first.
        proposals: The suspected errors that have a probability of at least 0.5.
        batch: The part of the dataset that was checked.
        weak_proposals: Those among the first three of each error type that have a probability under 0.5.
    """

    status: Status
    reasons: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    images: int = 0
    labels: int = 0
    error_rate: intervals.Estimate | None = None
    max_error_rate: float = defaults.MAX_ERROR_RATE
    too_small: bool = False
    findings: tuple[Finding, ...] = ()
    proposals: tuple[Proposal, ...] = ()
    batch: Dataset | None = None
    weak_proposals: tuple[Proposal, ...] = ()

    @property
    def passed(self) -> bool:
        return self.status == "passed"


@dataclass
class _Remarks:
    """The sentences of a verdict, by their effect on it."""

    # Why the labels fail.
    failures: list[str] = field(default_factory=list)
    # Why the check cannot vouch for the labels.
    doubts: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def status(self) -> Status:
        if self.failures:
            return "failed"
        return "error" if self.doubts else "passed"

    def add_gap(self, message: str, unchecked: int, total: int) -> None:
        """Something went unchecked. That stops a pass only if it is most of the batch."""
        if unchecked > total / 2:
            self.doubts.append(message)
        else:
            self.notes.append(message)


def judge(batch: Dataset, findings: Sequence[Finding], report: Report | None, limit: float) -> Check:
    """Give the verdict. `report` is None with no model, and must otherwise have been through `adjust_to_batch_rate`."""
    remarks = _Remarks()
    error_counts = Counter(finding.code for finding in findings if finding.severity == "error")
    if error_counts:
        listed = ", ".join(f"{count:,} {code}" for code, count in error_counts.most_common())
        remarks.failures.append(f"Broken labels or files: {listed}.")

    estimate = None
    too_small = False
    proposals: tuple[Proposal, ...] = ()
    weak_proposals: tuple[Proposal, ...] = ()
    if report is not None and batch.samples:
        _remark_on_coverage(remarks, batch, report)
        estimate = _estimate_error_rate(batch, report)
        if estimate is not None and estimate.low > limit and estimate.errors >= MIN_ERRORS:
            remarks.failures.append(f"The error rate is over the limit of {limit:.1%}.")
        elif estimate is None or estimate.high > max(2 * limit, limit + WELL_OVER_MARGIN):
            # The rate could be fine, and it could be well over the limit.
            too_small = True
            remarks.notes.append(f"The batch is too small to tell whether its error rate is under {limit:.1%}.")
        elif estimate.rate > limit:
            remarks.notes.append(f"The error rate may be over the limit of {limit:.1%}, but not surely.")
        proposals = tuple(proposal for proposal in report.proposals if proposal.score >= LIKELY_SCORE)
        weak_proposals = tuple(proposal for proposal in summary_proposals(report) if proposal.score < LIKELY_SCORE)

    return Check(
        status=remarks.status(),
        reasons=(*remarks.failures, *remarks.doubts),
        notes=tuple(remarks.notes),
        images=len(batch.samples),
        labels=sum(len(sample.labels) for sample in batch.samples),
        error_rate=estimate,
        max_error_rate=limit,
        too_small=too_small,
        findings=tuple(findings),
        proposals=proposals,
        batch=batch,
        weak_proposals=weak_proposals,
    )


def _remark_on_coverage(remarks: _Remarks, batch: Dataset, report: Report) -> None:
    """Say which labels and images the model did not check."""
    summary = report.summary
    labels = [label for sample in batch.samples for label in sample.labels]
    unchecked_labels = sum(label.category in summary.unchecked_classes for label in labels)
    if unchecked_labels:
        classes = ", ".join(summary.unchecked_classes)
        message = f"The model cannot check {unchecked_labels:,} of the {len(labels):,} labels: {classes}."
        remarks.add_gap(message, unchecked_labels, len(labels))
    if summary.images_not_checked:
        message = f"The model could not check {summary.images_not_checked:,} of the {summary.images:,} images."
        remarks.add_gap(message, summary.images_not_checked, summary.images)


def _estimate_error_rate(batch: Dataset, report: Report) -> intervals.Estimate | None:
    """Each proposal counts as its probability of an error.

    A missing label, or one of an unchecked class, is not among the judged labels, so it adds as much to them too.
    """
    labels = {image: float(count) for image, count in judged_counts(report, batch).items()}
    errors = dict.fromkeys(labels, 0.0)
    for proposal in report.proposals:
        errors[proposal.image] += proposal.score
        if proposal.position is None or proposal.category in report.summary.unchecked_classes:
            labels[proposal.image] += proposal.score
    return intervals.estimate([(labels[image], errors[image]) for image in labels])


def adjust_to_batch_rate(report: Report, batch: Dataset) -> Report:
    """Correct the proposals' probabilities for prior shift.

    They assume the error rate of the labels that the model was fitted on, but this batch may be better or worse.
    """
    if not report.proposals or report.model.error_rate is None:
        return report
    label_count = sum(judged_counts(report, batch).values())
    scores = [proposal.score for proposal in report.proposals]
    is_missing = [proposal.position is None for proposal in report.proposals]
    adjusted = (
        intervals.adjust_for_prior_shift(scores, is_missing, label_count, report.model.error_rate).round(6).tolist()
    )
    proposals = [replace(proposal, score=score) for proposal, score in zip(report.proposals, adjusted, strict=True)]
    return replace(report, proposals=tuple(proposals))


def swapped_class_findings(batch: Dataset, report: Report) -> Iterator[Finding]:
    """Yield a finding for each class that the model mostly takes for one other, as a reordered class list causes."""
    label_counts = Counter(label.category for sample in batch.samples for label in sample.labels)
    likely = [proposal for proposal in report.queue("wrong_class") if proposal.score >= LIKELY_SCORE]
    confusions = Counter((proposal.category, proposal.suggestion.category) for proposal in likely)
    for (labelled, predicted), count in confusions.items():
        total = label_counts[labelled]
        if count >= MIN_SWAPPED and count > total / 2:
            message = f"The model takes {count:,} of the {total:,} {labelled} labels for {predicted}."
            yield rules.finding("classes_reordered", f"{message} Was the class list in another order?")
