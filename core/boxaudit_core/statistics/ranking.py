"""How well a ranking of proposals finds known errors. The protocol is that of Schubert et al., section 3.4.

Shapes: N is the number of proposals, which are sorted best first.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array, Box
from boxaudit_core.records import ERROR_TYPES, ErrorType, KnownError, LabelId, Truth

Matching = Literal["overlap", "id"]
# A truth that lists its images comes from a second labelling, so a proposal must be on that very object.
RELABELLED_IOU = 0.5
# A suggested box is right if it overlaps the true box this much.
RIGHT_FIX_IOU = 0.7
# The operating point at which recall and precision are given, for scores that are probabilities.
SCORE_THRESHOLD = 0.3
CALIBRATION_BINS = 10


class ScoredProposal(NamedTuple):
    """The parts of a proposal that are evaluated. Another tool's report may lack the optional ones."""

    image: str
    annotation_id: LabelId | None
    xyxy: Box
    score: float
    type: str | None = None
    suggested_category: str | None = None
    suggested_xyxy: Box | None = None


@dataclass(frozen=True)
class Measures:
    errors: int
    proposals: int
    auroc: float | None
    max_f1: float
    ap: float
    precision_at_k: float


@dataclass(frozen=True)
class TopMeasures:
    """Measures of the top proposals, taking as many as there are errors.

    The accuracies are shares of the hits among them. `fix_accuracy` is None if the truth lacks the right labels.
    """

    recall_by_type: dict[ErrorType, float]
    type_accuracy: float
    fix_accuracy: float | None


@dataclass(frozen=True)
class ProbabilityMeasures:
    """Measures that take each score as the probability of an error. The threshold is SCORE_THRESHOLD."""

    calibration_error: float
    estimated_over_actual: float
    recall_at_threshold: float
    precision_at_threshold: float


@dataclass(frozen=True)
class Ranking:
    """The proposals' `scores` (N,), which of them are `hits` (N,), and the number of `errors` to be found."""

    scores: Array
    hits: Array
    errors: int

    def measures(self, k: int, between_ties: bool = False) -> Measures:
        """A threshold cannot separate equal scores, so F1 is taken between them only with `between_ties`."""
        true_positives = self.hits.cumsum()
        ranks = np.arange(1, len(self.hits) + 1)
        precision = true_positives / ranks
        f1 = 2 * true_positives / (ranks + self.errors)
        if not between_ties:
            f1 = f1[self._threshold_indices]
        return Measures(
            errors=self.errors,
            proposals=len(ranks),
            auroc=self._auroc(),
            max_f1=float(f1.max(initial=0)),
            ap=float(precision[self.hits].sum() / self.errors),
            precision_at_k=float(self.hits[:k].sum() / k),
        )

    def probability_measures(self) -> ProbabilityMeasures | None:
        """None if there are no scores, or if they cannot be probabilities."""
        if not len(self.scores) or self.scores.min() < 0 or self.scores.max() > 1:
            return None
        # The long tail of scores near 0 is well calibrated for free, and would hide a gap at the top.
        top = 2 * self.errors
        flagged_hits = self.hits[self.scores >= SCORE_THRESHOLD]
        return ProbabilityMeasures(
            calibration_error=_expected_calibration_error(self.scores[:top], self.hits[:top]),
            estimated_over_actual=float(self.scores.sum() / self.errors),
            recall_at_threshold=float(flagged_hits.sum() / self.errors),
            precision_at_threshold=float(flagged_hits.sum() / max(len(flagged_hits), 1)),
        )

    def roc(self) -> tuple[Array, Array]:
        """The false and the true positive rate at each threshold.

        An error that nothing proposes ranks below every proposal, so the curve ends in a step up to (1, 1).
        """
        indices = self._threshold_indices
        false_positives = np.append(0, (~self.hits).cumsum()[indices])
        true_positives = np.append(0, self.hits.cumsum()[indices])
        false_positive_rate = false_positives / max(false_positives[-1], 1)
        true_positive_rate = true_positives / self.errors
        return np.append(false_positive_rate, 1), np.append(true_positive_rate, 1)

    def recall_and_precision(self) -> tuple[Array, Array]:
        indices = self._threshold_indices
        true_positives = self.hits.cumsum()[indices]
        return true_positives / self.errors, true_positives / (indices + 1)

    def _auroc(self) -> float | None:
        """None if there is no false alarm to rank the hits against."""
        if self.hits.all():
            return None
        false_positive_rate, true_positive_rate = self.roc()
        return float(np.trapezoid(true_positive_rate, false_positive_rate))

    @property
    def _threshold_indices(self) -> Array:
        """The index of the last proposal with each score."""
        return np.flatnonzero(np.diff(self.scores, append=-np.inf))


class MatchedProposals:
    """Proposals, best first, each with the error that it found, or None if it is a false alarm."""

    def __init__(self, proposals: Sequence[ScoredProposal], matches: Sequence[KnownError | None], truth: Truth) -> None:
        self.proposals = proposals
        self.matches = matches
        self.truth = truth
        self._scores = np.array([proposal.score for proposal in proposals], dtype=np.float64)
        # In both of these, "" stands for no type.
        self._proposed_types = np.array([proposal.type or "" for proposal in proposals], dtype=str)
        self._matched_types = np.array([error.type if error else "" for error in matches], dtype=str)

    def ranking(self, type: ErrorType | None = None) -> Ranking:
        """The whole ranking, or that for one type as in the paper's Table 5.

        One type's hits are ranked among the false alarms that could be taken for that type.
        """
        false_alarms = self._matched_types == ""
        if type is None:
            return Ranking(self._scores, ~false_alarms, len(self.truth.errors))
        hits = self._matched_types == type
        kept = hits | (false_alarms & self._could_be_taken_for(type))
        errors = sum(error.type == type for error in self.truth.errors)
        return Ranking(self._scores[kept], hits[kept], errors)

    def top_measures(self) -> TopMeasures:
        errors = self.truth.errors
        top = zip(self.proposals[: len(errors)], self.matches[: len(errors)], strict=True)
        hits = [(proposal, error) for proposal, error in top if error is not None]

        totals = Counter(error.type for error in errors)
        recalled = Counter(error.type for _, error in hits)
        recall_by_type = {type: recalled[type] / totals[type] for type in ERROR_TYPES if totals[type]}

        type_accuracy = _share([proposal.type == error.type for proposal, error in hits])
        fix_accuracy = None
        if all(map(_has_known_fix, errors)):
            fix_accuracy = _share([_is_right_fix(proposal, error) for proposal, error in hits])
        return TopMeasures(recall_by_type, type_accuracy, fix_accuracy)

    def _could_be_taken_for(self, type: ErrorType) -> Array:
        """A mask (N,) of the proposals that look like this type of error.

        Under a shift the model agrees with the label's class and place. Under a drop or a flip it does not.
        """
        if type == "spurious":
            return np.ones(len(self.proposals), dtype=bool)
        model_agrees = self._proposed_types == "misplaced"
        if type == "misplaced":
            return model_agrees | (self._proposed_types == "")
        return ~model_agrees


def match_proposals(
    proposals: Sequence[ScoredProposal], truth: Truth, matching: Matching, min_iou: float
) -> MatchedProposals:
    """Credit each error once, to the best proposal on it. Proposals that the truth does not cover are left out."""
    if truth.images is not None:
        min_iou = max(min_iou, RELABELLED_IOU)
    proposals = _best_first(_covered_by(truth, proposals))

    errors_by_image = defaultdict(list)
    for error in truth.errors:
        errors_by_image[error.image].append(error)
    ranks_by_image = defaultdict(list)
    for rank, proposal in enumerate(proposals):
        ranks_by_image[proposal.image].append(rank)

    matches: list[KnownError | None] = [None] * len(proposals)
    for image, errors in errors_by_image.items():
        ranks = ranks_by_image[image]
        image_proposals = [proposals[rank] for rank in ranks]
        for row, error in _match_in_image(image_proposals, errors, matching, min_iou).items():
            matches[ranks[row]] = error
    return MatchedProposals(proposals, matches, truth)


def naive(truth: Truth, labels: int, type: ErrorType | None = None) -> Measures:
    """What to expect from one look at every label and every dropped one, in a random order."""
    errors = sum(type in (None, error.type) for error in truth.errors)
    wrong_labels = sum(error.type != "missing" for error in truth.errors)
    right_labels = max(labels - wrong_labels - len(truth.ignore or ()), 0)
    precision = errors / (errors + right_labels)
    return Measures(
        errors=errors,
        proposals=errors + right_labels,
        auroc=0.5,
        max_f1=2 * precision / (1 + precision),
        ap=precision,
        precision_at_k=precision,
    )


def _covered_by(truth: Truth, proposals: Sequence[ScoredProposal]) -> Sequence[ScoredProposal]:
    """The proposals that the truth can call right or wrong."""
    if truth.images is not None:
        checked_images = set(truth.images)
        proposals = [p for p in proposals if p.image in checked_images and p.annotation_id is None]
    if truth.only is not None:
        proposals = [p for p in proposals if p.type in (None, truth.only)]
    if truth.ignore:
        ignored_ids = set(map(str, truth.ignore))
        proposals = [p for p in proposals if p.annotation_id is None or str(p.annotation_id) not in ignored_ids]
    return proposals


def _best_first(proposals: Sequence[ScoredProposal]) -> list[ScoredProposal]:
    """Equal scores are put in a seeded random order, so that a report gains nothing by how it orders them."""
    scores = np.array([proposal.score for proposal in proposals], dtype=np.float64)
    tie_breakers = np.random.default_rng(0).random(len(scores))
    order = np.lexsort((tie_breakers, -scores))
    return [proposals[index] for index in order.tolist()]


def _match_in_image(
    proposals: Sequence[ScoredProposal], errors: Sequence[KnownError], matching: Matching, min_iou: float
) -> dict[int, KnownError]:
    """Match greedily, in the order of the proposals. Returns the error of each hit, by the hit's index."""
    overlap = geometry.iou(geometry.stack(p.xyxy for p in proposals), geometry.stack(e.xyxy for e in errors))
    eligible = overlap >= min_iou
    if matching == "id":
        error_ids = [str(error.annotation_id) for error in errors]
        for row, proposal in enumerate(proposals):
            if proposal.annotation_id is not None:
                eligible[row] = [error_id == str(proposal.annotation_id) for error_id in error_ids]

    matches = {}
    for row in np.flatnonzero(eligible.any(1)).tolist():
        # A better proposal may have taken this one's errors by now.
        if eligible[row].any():
            column = int(np.where(eligible[row], overlap[row], -1).argmax())
            matches[row] = errors[column]
            eligible[:, column] = False
    return matches


def _has_known_fix(error: KnownError) -> bool:
    return error.type == "spurious" or (error.true_xyxy is not None and error.true_category is not None)


def _is_right_fix(proposal: ScoredProposal, error: KnownError) -> bool:
    if error.type == "spurious":
        return proposal.type == "spurious"
    if proposal.suggested_category != error.true_category:
        return False
    fixed_xyxy = proposal.suggested_xyxy or proposal.xyxy
    return bool(geometry.paired_iou(np.array(fixed_xyxy), np.array(error.true_xyxy)) >= RIGHT_FIX_IOU)


def _share(outcomes: Sequence[bool]) -> float:
    return sum(outcomes) / max(len(outcomes), 1)


def _expected_calibration_error(scores: Array, hits: Array) -> float:
    """The gap between the mean score and the hit rate in bins of equal width, weighted by the proposals in each."""
    bins = np.minimum((scores * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    summed_gaps = np.bincount(bins, weights=scores - hits)
    return float(np.abs(summed_gaps).sum() / len(scores))
