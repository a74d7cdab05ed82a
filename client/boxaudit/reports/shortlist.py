"""Chooses the proposals that people are shown.

A score is only as good as the model's idea of an error, and a kind that it did not foresee scores low even when it
ranks first. So no threshold hides the top of a queue.
"""

from collections import Counter

from boxaudit_core.records import ERROR_TYPES, ErrorType, Proposal, Report

# This many proposals of each error type are shown whatever their scores.
TOP_OF_QUEUE = 20
# Further down a queue, proposals under this score are only in report.json.
LOW_SCORE = 0.3
# A summary in a terminal or a log has room for this many of each error type.
TOP_IN_SUMMARY = 3


def shortlisted_ranks(report: Report) -> list[int]:
    """The indices in `report.proposals` of the top of each queue, and of all others that do not score low."""
    ranks = []
    place_in_queue: Counter[ErrorType] = Counter()
    for rank, proposal in enumerate(report.proposals):
        place_in_queue[proposal.type] += 1
        if place_in_queue[proposal.type] <= TOP_OF_QUEUE or not is_low(proposal.score, report):
            ranks.append(rank)
    return ranks


def summary_proposals(report: Report) -> list[Proposal]:
    """The first few shortlisted proposals of each queue, one queue after another."""
    shortlist = [report.proposals[rank] for rank in shortlisted_ranks(report)]
    proposals = []
    for error_type in ERROR_TYPES:
        queue = [proposal for proposal in shortlist if proposal.type == error_type]
        proposals += queue[:TOP_IN_SUMMARY]
    return proposals


def scores_run_from_0_to_1(report: Report) -> bool:
    return report.method in ("calibrated", "uncalibrated")


def is_low(score: float, report: Report) -> bool:
    """No score is low if the report's scores have no fixed scale."""
    return score < LOW_SCORE and scores_run_from_0_to_1(report)


def score_text(score: float) -> str:
    """A score with two decimals, or with more where a small one would look like zero."""
    if 0 < score < 0.001:
        return "<0.001"
    return f"{score:.3f}" if 0 < score < 0.01 else f"{score:.2f}"
