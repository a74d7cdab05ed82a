"""The result of an audit, and the known errors that it can be measured against."""

import math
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

# Until reviewers confirm it, a number of errors is known only to within this factor of the model's estimate. People
# also make errors that no model sees, such as a whole class under another's name, in up to this share of the labels.
ESTIMATE_FACTOR = 3
UNSEEN_SHARE = 0.05


@dataclass(frozen=True, slots=True)
class ImageScore:
    """How suspect one image is.

    Attributes:
        image: The name of the image.
        score: With the calibrated method, the probability that the image has an error. Otherwise the highest
            score of its proposals.
    """

    image: str
    score: float


@dataclass(frozen=True, slots=True)
class Summary:
    """What an audit covered.

    Attributes:
        format: The format of the label files, such as "coco".
        images: The number of images, checked or not.
        images_not_checked: How many of them could not be checked.
        annotations: The number of labels.
        unchecked_classes: Classes among the labels that the model cannot check.
    """

    format: str
    images: int
    images_not_checked: int
    annotations: int
    unchecked_classes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Run:
    """Labels that seem to have been given the same wrong class together.

    Attributes:
        category: The class that they are labelled as.
        predicted: The class that they look like.
        by: What they have in common: "order" for neighbouring images by name, "folder", or "tag NAME".
        value: The folder, or the tag's value. None for "order".
        images: The images that have such a label, in the order of their names.
        labels: How many such labels there are.
    """

    category: str
    predicted: str
    by: str
    value: str | None
    images: tuple[str, ...]
    labels: int


@dataclass(frozen=True, slots=True)
class Report:
    """The result of an audit, as stored in report.json.

    Attributes:
        dataset: The name of the dataset.
        method: How the labels were scored. It is "agreement" for a comparison of two labellings, and "rules" for
            a check with no model.
        summary: What the audit covered.
        model: The model that judged the labels.
        proposals: The suspected errors, highest score first.
        findings: Faults in files, images and labels that rules found, with no model.
        images: Every checked image, most suspect first.
        thresholds: The settings of the paper's methods.
        shard: If the report covers one shard only: its index, from 0, and the number of shards.
        batch: If the report covers only the batch of a `check`: the verdict, in English.
        runs: Wrong classes that come together, largest first. A shard has none until it is merged.
    """

    dataset: str
    method: Method | Literal["agreement", "rules"]
    summary: Summary
    model: ModelInfo
    proposals: tuple[Proposal, ...]
    findings: tuple[Finding, ...]
    images: tuple[ImageScore, ...]
    thresholds: Thresholds = PAPER_THRESHOLDS
    shard: tuple[int, int] | None = None
    batch: str | None = None
    runs: tuple[Run, ...] = ()

    def queue(self, type: ErrorType) -> tuple[Proposal, ...]:
        """The proposals of one error type, highest score first."""
        return tuple(proposal for proposal in self.proposals if proposal.type == type)

    @property
    def estimated_errors(self) -> dict[ErrorType, float] | None:
        """The expected number of errors of each type: the sum of the proposals' probabilities.

        It counts only errors that the model can see. None unless the method is "calibrated".
        """
        if self.method != "calibrated":
            return None
        return {type: round(sum(proposal.score for proposal in self.queue(type)), 1) for type in ERROR_TYPES}

    @property
    def error_ranges(self) -> dict[str, tuple[int, int]] | None:
        """For each type and for "all", the least and the most errors that the dataset plausibly has.

        None unless the method is "calibrated".
        """
        estimates = self.estimated_errors
        if estimates is None:
            return None
        labels = self.summary.annotations
        ranges = {"all": error_range(sum(estimates.values()), labels)}
        for type, estimate in estimates.items():
            low, high = error_range(estimate, labels)
            ranges[type] = low, high if type == "missing" else min(high, labels)
        return ranges


def error_range(estimate: float, labels: float) -> tuple[int, int]:
    """The plausible numbers of errors among that many labels, where the model's probabilities sum to `estimate`."""
    return math.floor(estimate / ESTIMATE_FACTOR), math.ceil(estimate * ESTIMATE_FACTOR + UNSEEN_SHARE * labels)


@dataclass(frozen=True, slots=True)
class KnownError:
    """A label error that is known for certain, for example because it was planted.

    Attributes:
        type: The kind of error.
        image: The name of the image.
        xyxy: The wrong label's box. For a missing label, the object's box.
        annotation_id: The wrong label's id. None for a missing label.
        true_xyxy: The right box, if there is one and it is known.
        true_category: The right class, if there is one and it is known.
    """

    type: ErrorType
    image: str
    xyxy: Box
    annotation_id: LabelId | None = None
    true_xyxy: Box | None = None
    true_category: str | None = None


@dataclass(frozen=True, slots=True)
class Truth:
    """The ground truth that a report is evaluated against.

    Attributes:
        errors: Every error in the dataset, unless `images` is given.
        labels: The number of labels in the dataset, if it is known.
        images: If given, `errors` lists only the missing labels, and only those of these images.
    """

    errors: tuple[KnownError, ...]
    labels: int | None = None
    images: tuple[str, ...] | None = None
    # If set, the labels were checked for this type of error alone.
    only: ErrorType | None = None
    # The ids of labels on which a proposal is neither a find nor a false alarm.
    ignore: tuple[LabelId, ...] | None = None
