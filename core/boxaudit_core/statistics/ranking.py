"""How well a ranking of proposals finds known errors. The protocol is that of Schubert et al., section 3.4."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.records import ErrorType, LabelId, Truth

Matching = Literal["overlap", "id"]
# A truth that lists only missing labels comes from a second labelling, so a find must be that very object.
RELABELLED_IOU = 0.5


class Guess(NamedTuple):
    """As much of a proposal as is judged."""

    image: str
    annotation_id: LabelId | None
    xyxy: Sequence[float]
    score: float
    type: str | None


@dataclass(frozen=True)
class Measures:
    errors: int
    proposals: int
    auroc: float | None
    max_f1: float
    ap: float
    precision_at_k: float


@dataclass(frozen=True)
class Ranking:
    """Proposals, best first. `hits` says which found one of the `errors`."""

    scores: Array
    hits: Array
    errors: int

    def measures(self, k: int, between_ties: bool = False) -> Measures:
        """A threshold cannot part equal scores, so F1 is taken between them only with `between_ties`."""
        found, rank = self.hits.cumsum(), np.arange(1, len(self.hits) + 1)
        f1 = (2 * found / (rank + self.errors))[slice(None) if between_ties else self._thresholds]
        false_rate, true_rate = self.roc()
        return Measures(
            errors=self.errors,
            proposals=len(rank),
            auroc=None if self.hits.all() else float(np.trapezoid(true_rate, false_rate)),
            max_f1=float(f1.max(initial=0)),
            ap=float((found / rank)[self.hits].sum() / self.errors),
            precision_at_k=float(self.hits[:k].sum() / k),
        )

    def roc(self) -> tuple[Array, Array]:
        """An error that nothing proposes ranks below every proposal, so the curve ends in a step."""
        false, true = (np.append(0, kind.cumsum()[self._thresholds]) for kind in (~self.hits, self.hits))
        return np.append(false / max(false[-1], 1), 1), np.append(true / self.errors, 1)

    def recall_and_precision(self) -> tuple[Array, Array]:
        found = self.hits.cumsum()[self._thresholds]
        return found / self.errors, found / (self._thresholds + 1)

    @property
    def _thresholds(self) -> Array:
        """The last place of each score."""
        return np.flatnonzero(np.diff(self.scores, append=-np.inf))


@dataclass(frozen=True)
class Judged:
    """For each proposal, best first: its score, its type, and the type of the error that it found, or ''."""

    scores: Array
    claimed: Array
    found: Array
    truth: Truth

    def ranking(self, type: ErrorType | None = None) -> Ranking:
        """For one type, as in the paper's Table 5: its finds, among the false alarms that could be taken for it."""
        if type is None:
            return Ranking(self.scores, self.found != "", len(self.truth.errors))
        # The model agrees with the label's class and place under a shift, and does not under a drop or a flip.
        alike = (type == "spurious") | (self.claimed == "") | ((self.claimed == "misplaced") == (type == "misplaced"))
        kept = (self.found == type) | ((self.found == "") & alike)
        return Ranking(self.scores[kept], self.found[kept] == type, sum(e.type == type for e in self.truth.errors))


def judge(guesses: Sequence[Guess], truth: Truth, matching: Matching, min_iou: float) -> Judged:
    """Each error is credited once, to the best proposal on it. Equal scores are put in a seeded random order."""
    if truth.images is not None:
        checked, min_iou = set(truth.images), max(min_iou, RELABELLED_IOU)
        guesses = [guess for guess in guesses if guess.image in checked and guess.annotation_id is None]
    scores = np.array([guess.score for guess in guesses], dtype=np.float64)
    order = np.lexsort((np.random.default_rng(0).random(len(scores)), -scores))
    guesses, errors_of, ranks_of = [guesses[index] for index in order.tolist()], defaultdict(list), defaultdict(list)
    for error in truth.errors:
        errors_of[error.image].append(error)
    for rank, guess in enumerate(guesses):
        ranks_of[guess.image].append(rank)
    found = np.full(len(guesses), "", dtype="U16")
    for image, errors in errors_of.items():
        own = [guesses[rank] for rank in ranks_of[image]]
        overlap = geometry.iou(np.reshape([g.xyxy for g in own], (-1, 4)), geometry.stack(e.xyxy for e in errors))
        fits = overlap >= min_iou
        if matching == "id":
            ids = [str(error.annotation_id) for error in errors]
            for row, guess in enumerate(own):
                if guess.annotation_id is not None:
                    fits[row] = [id == str(guess.annotation_id) for id in ids]
        for row in np.flatnonzero(fits.any(1)).tolist():
            if fits[row].any():
                column = np.where(fits[row], overlap[row], -1).argmax()
                found[ranks_of[image][row]], fits[:, column] = errors[column].type, False
    return Judged(scores[order], np.array([guess.type or "" for guess in guesses], dtype=str), found, truth)


def naive(truth: Truth, labels: int, type: ErrorType | None = None) -> Measures:
    """What to expect from one look at every label and every dropped one, in a random order."""
    errors = sum(type in (None, error.type) for error in truth.errors)
    looks = errors + max(labels - sum(error.type != "missing" for error in truth.errors), 0)
    share = errors / looks
    return Measures(errors, looks, 0.5, 2 * share / (1 + share), share, share)
