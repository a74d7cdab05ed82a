"""The result of an audit, and the known errors that it can be measured against."""

from dataclasses import dataclass
from typing import Literal

from boxaudit_core.geometry import Box
from boxaudit_core.records.dataset import Finding, LabelId
from boxaudit_core.records.inspection import (
    ERROR_TYPES,
    PAPER_THRESHOLDS,
    ErrorType,
    Method,
    ModelInfo,
    Proposal,
    Thresholds,
)


@dataclass(frozen=True, slots=True)
class ImageScore:
    image: str
    score: float


@dataclass(frozen=True, slots=True)
class Summary:
    format: str
    images: int
    images_not_checked: int
    annotations: int
    unchecked_classes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Report:
    dataset: str
    method: Method | Literal["agreement", "rules"]
    summary: Summary
    model: ModelInfo
    proposals: tuple[Proposal, ...]
    findings: tuple[Finding, ...]
    images: tuple[ImageScore, ...]
    thresholds: Thresholds = PAPER_THRESHOLDS
    # Which part of the dataset it covers, from 0, and of how many.
    shard: tuple[int, int] | None = None
    # If it covers only the batch of a check: the verdict, in words.
    batch: str | None = None

    def queue(self, type: ErrorType) -> tuple[Proposal, ...]:
        return tuple(proposal for proposal in self.proposals if proposal.type == type)

    @property
    def estimated_errors(self) -> dict[ErrorType, float] | None:
        """The model's estimate of the errors that it can see: for each type, the sum of the probabilities."""
        if self.method != "calibrated":
            return None
        return {type: round(sum(proposal.score for proposal in self.queue(type)), 1) for type in ERROR_TYPES}


@dataclass(frozen=True, slots=True)
class KnownError:
    """`xyxy` is the wrong label's box, or the object's where its label is missing."""

    type: ErrorType
    image: str
    xyxy: Box
    annotation_id: LabelId | None = None
    true_xyxy: Box | None = None
    true_category: str | None = None


@dataclass(frozen=True, slots=True)
class Truth:
    """Every error in a dataset of that many `labels`. With `images`: the missing labels of those images."""

    errors: tuple[KnownError, ...]
    labels: int | None = None
    images: tuple[str, ...] | None = None
    # If set, the labels were checked for this type of error alone.
    only: ErrorType | None = None
    # The ids of labels on which a proposal is neither a find nor a false alarm.
    ignore: tuple[LabelId, ...] | None = None
