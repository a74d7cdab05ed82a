"""Finds wrong classes that come together, and pools the evidence across them.

A tool's class stays selected for twenty images, or one annotator takes one class for another. Each such label may
be only mildly suspect, and together they are plain. For each pair of a labelled and a predicted class, this tests
whether some stretch of images in name order, some folder or some tag value has far more of that mistake than the
class as a whole. The labels of such a run are then scored again, at the run's own error rate.

It needs only a report's proposals and the dataset, so merged shards give what one audit does.

Shapes: N labels of one class, T images that have some, K other classes that they may be taken for.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset, ImageScore, Label, Proposal, Report, Run, Sample, Suggestion

# The share of wrong classes that a score is taken to assume, unless the scores add up to more.
MIN_BASE_RATE = 0.01
# The score of a label that has no proposal.
UNPROPOSED_SCORE = 0.0005
# No label counts for more than this likelihood ratio, so that one plain error does not make a run.
MAX_LIKELIHOOD_RATIO = 30.0
# The share of wrong labels in a stretch of images, and in a folder or a tag value.
STRETCH_ERROR_RATE = 0.9
GROUP_ERROR_RATE = 0.6
# The probability that a stretch starts at a given image, and that it ends there.
STRETCH_STARTS = 0.002
STRETCH_ENDS = 0.1
# The prior probability that a folder or a tag value is a run.
GROUP_PRIOR = 0.002
# A run needs this probability, and this many labels that are likelier wrong than right.
MIN_RUN_PROBABILITY = 0.5
MIN_RUN_LABELS = 3
# It also needs this share of the objects of the predicted class that it spans. Errors that are scattered among many
# right labels of that class did not come together, even where no right label of their own class lies between them.
MIN_RUN_SHARE = 0.3
EM_STEPS = 20


class _Label(NamedTuple):
    sample: Sample
    label: Label
    # The index of its proposal in the report, if it has one for a wrong class.
    rank: int | None
    # The index of its image in name order.
    order: int

    def groups(self) -> dict[str, str]:
        """Its folder, and the values of its tags, such as an annotator or a batch."""
        tags = {f"tag {name}": value for name, value in self.sample.tags + self.label.tags}
        return {"folder": self.sample.name.rpartition("/")[0] or ".", **tags}


class _Candidate(NamedTuple):
    """Some of one class's labels, which may be a run."""

    by: str
    value: str | None
    rows: Array
    # The index of the predicted class among the K.
    column: int
    # For each row, the probability that it is in the run.
    membership: Array
    error_rate: float


def pool_runs(report: Report, dataset: Dataset) -> Report:
    """The report with its runs, and with their proposals' scores raised. It is not sorted again."""
    if report.method != "calibrated":
        return report
    labels_by_class = _labels_by_class(report, dataset)
    label_count = sum(map(len, labels_by_class.values()))
    expected = math.fsum(proposal.score for proposal in report.queue("wrong_class"))
    base_rate = float(np.clip(expected / max(label_count, 1), MIN_BASE_RATE, 0.5))

    proposals = list(report.proposals)
    runs = []
    for category, labels in labels_by_class.items():
        evidence = _Evidence.of(labels, report.proposals, base_rate)
        if evidence.predicted_classes:
            runs += _adopt_runs(category, evidence, labels_by_class, proposals)
    if not runs:
        return report
    runs.sort(key=lambda run: (-run.labels, run.category, run.images))
    return replace(report, proposals=tuple(proposals), images=_image_scores(report, proposals), runs=tuple(runs))


@dataclass(frozen=True)
class _Evidence:
    """What the proposals say of the labels of one class, which are in the order of their images' names."""

    labels: Sequence[_Label]
    predicted_classes: list[str]
    # (N, K): how much likelier each label's evidence is if it is of each predicted class than if it is right.
    likelihood_ratios: Array
    # (K,) the share of the whole class that seems to be of each predicted class.
    usual_rates: Array
    # (N,) the index of each label's image among the T.
    images: Array

    @classmethod
    def of(cls, labels: Sequence[_Label], proposals: Sequence[Proposal], base_rate: float) -> "_Evidence":
        scores = np.array([UNPROPOSED_SCORE if item.rank is None else proposals[item.rank].score for item in labels])
        predicted = np.array(
            [None if item.rank is None else proposals[item.rank].suggestion.category for item in labels]
        )
        scores = np.clip(scores, UNPROPOSED_SCORE, 1 - 1e-6)
        ratios = scores / (1 - scores) * (1 - base_rate) / base_rate

        names, counts = np.unique(predicted[ratios > 1].astype(str), return_counts=True)
        predicted_classes = names[counts >= 2].tolist()
        is_predicted = predicted[:, None] == np.array(predicted_classes, dtype=object)
        # A label that looks like a third class is no evidence for this one, and is against it if that is plain.
        if_third_class = np.minimum(ratios, 1) * (1 - scores)
        likelihood_ratios = np.where(is_predicted, ratios[:, None], if_third_class[:, None])
        # Expectation maximisation, since the scores assumed the base rate and this class may be far worse.
        usual_rates = (scores[:, None] * is_predicted).mean(0)
        for _ in range(EM_STEPS):
            usual_rates = _posterior(likelihood_ratios, usual_rates).mean(0)

        starts_image = [True, *(a.sample is not b.sample for a, b in pairwise(labels))]
        return cls(labels, predicted_classes, likelihood_ratios, usual_rates, np.cumsum(starts_image) - 1)

    def log_bayes_factors(self, rows: Array, error_rate: float) -> Array:
        """(images, K): the evidence in each image of those rows, for that error rate against the usual one."""
        ratios = np.minimum(self.likelihood_ratios[rows], MAX_LIKELIHOOD_RATIO)
        usual = np.minimum(self.usual_rates, error_rate)
        by_label = np.log((error_rate * ratios + 1 - error_rate) / (usual * ratios + 1 - usual))
        _, starts, counts = np.unique(self.images[rows], return_index=True, return_counts=True)
        # The labels of one image look alike, so n of them count as only the root of n independent ones.
        return np.add.reduceat(by_label, starts) / np.sqrt(counts)[:, None]


def _posterior(likelihood_ratios: Array, error_rate: Array | float) -> Array:
    """The probability that each label is wrong, where that share of them are."""
    wrong = error_rate * likelihood_ratios
    return wrong / (wrong + 1 - error_rate)


def _labels_by_class(report: Report, dataset: Dataset) -> dict[str, list[_Label]]:
    checked_images = {image.image for image in report.images}
    rank_of = {
        (proposal.image, proposal.position): rank
        for rank, proposal in enumerate(report.proposals)
        if proposal.type == "wrong_class"
    }
    labels = defaultdict(list)
    for order, sample in enumerate(sorted(dataset.samples, key=lambda sample: natural_order(sample.name))):
        if sample.name in checked_images:
            for position, label in enumerate(sample.labels):
                if not (label.crowd or label.difficult or label.fault):
                    rank = rank_of.get((sample.name, position))
                    labels[label.category].append(_Label(sample, label, rank, order))
    return labels


def natural_order(name: str) -> str:
    """A sort key under which frame9 comes before frame10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _stretches(evidence: _Evidence) -> Iterator[_Candidate]:
    """Stretches of neighbouring images, by a hidden Markov model whose two states are sound and stuck."""
    all_rows = np.arange(len(evidence.labels))
    posterior = _forward_backward(evidence.log_bayes_factors(all_rows, STRETCH_ERROR_RATE))
    for column, by_image in enumerate(posterior.T):
        edges = np.flatnonzero(np.diff(by_image >= MIN_RUN_PROBABILITY, prepend=False, append=False))
        for start, end in np.searchsorted(evidence.images, edges).reshape(-1, 2):
            rows = all_rows[start:end]
            yield _Candidate("order", None, rows, column, by_image[evidence.images[rows]], STRETCH_ERROR_RATE)


def _forward_backward(log_bayes_factors: Array) -> Array:
    """(T, K): the probability that each image is in a stretch. Each column is a chain of its own.

    With two states, each message is one number: the odds of stuck against sound.
    """
    factors = np.exp(np.clip(log_bayes_factors, -50, 50))
    forward = np.zeros_like(factors)
    odds = np.zeros(factors.shape[1])
    for image, factor in enumerate(factors):
        odds = factor * (odds * (1 - STRETCH_ENDS) + STRETCH_STARTS) / (odds * STRETCH_ENDS + 1 - STRETCH_STARTS)
        forward[image] = odds

    backward = np.ones_like(factors)
    for image in range(len(factors) - 2, -1, -1):
        ahead = backward[image + 1] * factors[image + 1]
        backward[image] = (ahead * (1 - STRETCH_ENDS) + STRETCH_ENDS) / (ahead * STRETCH_STARTS + 1 - STRETCH_STARTS)
    return 1 - 1 / (1 + forward * backward)


def _groups(evidence: _Evidence) -> Iterator[_Candidate]:
    """Folders and tag values, each by its Bayes factor."""
    rows_of = defaultdict(list)
    for row, item in enumerate(evidence.labels):
        for group in item.groups().items():
            rows_of[group].append(row)

    prior_log_odds = math.log(GROUP_PRIOR / (1 - GROUP_PRIOR))
    for (by, value), members in rows_of.items():
        if not MIN_RUN_LABELS <= len(members) < len(evidence.labels):
            continue
        rows = np.array(members)
        log_odds = prior_log_odds + evidence.log_bayes_factors(rows, GROUP_ERROR_RATE).sum(0)
        probabilities = np.exp(-np.logaddexp(0, -log_odds))
        for column in np.flatnonzero(probabilities >= MIN_RUN_PROBABILITY).tolist():
            yield _Candidate(by, value, rows, column, np.full(len(rows), probabilities[column]), GROUP_ERROR_RATE)


def _adopt_runs(
    category: str, evidence: _Evidence, labels_by_class: dict[str, list[_Label]], proposals: list[Proposal]
) -> list[Run]:
    """Name the runs of one class, and raise their scores in `proposals`. A label is in at most one run."""
    candidates = []
    for candidate in (*_groups(evidence), *_stretches(evidence)):
        ratios = evidence.likelihood_ratios[candidate.rows, candidate.column]
        candidates.append((candidate, candidate.membership * _posterior(ratios, candidate.error_rate)))
    # The one that explains the most errors comes first.
    candidates.sort(key=lambda item: -np.count_nonzero(item[1] >= 0.5))

    runs = []
    is_taken = np.zeros(len(evidence.labels), dtype=bool)
    for candidate, scores in candidates:
        likely_wrong = candidate.rows[(scores >= 0.5) & ~is_taken[candidate.rows]].tolist()
        if len(likely_wrong) < MIN_RUN_LABELS:
            continue
        predicted = evidence.predicted_classes[candidate.column]
        labelled_rightly = _count_spanned(labels_by_class.get(predicted, []), candidate, evidence)
        if len(likely_wrong) < MIN_RUN_SHARE * (len(likely_wrong) + labelled_rightly):
            continue
        run = Run(
            category=category,
            predicted=predicted,
            by=candidate.by,
            value=candidate.value,
            images=tuple(dict.fromkeys(evidence.labels[row].sample.name for row in likely_wrong)),
            labels=len(likely_wrong),
        )
        runs.append(run)
        for row, score in zip(candidate.rows.tolist(), scores.tolist(), strict=True):
            rank = evidence.labels[row].rank
            if rank is not None and not is_taken[row]:
                proposals[rank] = _in_run(proposals[rank], run, score)
        is_taken[likely_wrong] = True
    return runs


def _count_spanned(labels: Sequence[_Label], candidate: _Candidate, evidence: _Evidence) -> int:
    """How many of these labels, of another class, lie in the candidate's stretch, folder or tag value."""
    if candidate.by != "order":
        return sum(item.groups().get(candidate.by) == candidate.value for item in labels)
    first = evidence.labels[candidate.rows[0]].order
    last = evidence.labels[candidate.rows[-1]].order
    return sum(first <= item.order <= last for item in labels)


def _in_run(proposal: Proposal, run: Run, score: float) -> Proposal:
    """The proposal with the run's score and class, unless it was surer of its own."""
    if score <= proposal.score:
        return proposal
    return replace(
        proposal,
        score=round(score, 6),
        suggestion=Suggestion(run.predicted, proposal.xyxy),
        reason=f"Labelled {run.category}, in a run of {run.labels:,} such labels that look like {run.predicted}.",
    )


def _image_scores(report: Report, proposals: Sequence[Proposal]) -> tuple[ImageScore, ...]:
    """Each image's probability of having an error, as `Inspection.score` gives it."""
    all_right: dict[str, float] = defaultdict(lambda: 1.0)
    for proposal in proposals:
        all_right[proposal.image] *= 1 - proposal.score
    return tuple(ImageScore(image.image, round(1 - all_right[image.image], 6)) for image in report.images)
