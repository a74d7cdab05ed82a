"""What the parts pass to each other. Boxes are float pixels, xyxy, in the EXIF-oriented image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, get_args

from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Box
from boxaudit_core.records.dataset import Finding, Label, LabelId

ErrorType = Literal["missing", "wrong_class", "misplaced", "spurious"]
Method = Literal["calibrated", "uncalibrated", "loss", "score", "entropy", "pd"]

ERROR_TYPES: tuple[ErrorType, ...] = get_args(ErrorType)
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHOD: Method = "calibrated"


@dataclass(frozen=True, slots=True)
class Loss:
    """The paper's four terms and their sum. A term that a detector lacks is None, and all are with no detector."""

    total: float | None
    rpn_cls: float | None
    rpn_reg: float | None
    roi_cls: float | None
    roi_reg: float | None


@dataclass(frozen=True, slots=True)
class Suggestion:
    """What the label should be: None and None where it should go.

    A box drawn around several objects has theirs in `parts`, and the first of them in `xyxy`.
    """

    category: str | None
    xyxy: Box | None
    parts: tuple[Box, ...] = ()


@dataclass(frozen=True, slots=True)
class Proposal:
    """One suspected error. `position` is the label's index among its image's labels."""

    image: str
    annotation_id: LabelId | None
    position: int | None
    type: ErrorType
    score: float
    xyxy: Box
    category: str
    suggestion: Suggestion
    loss: Loss
    reason: str


@dataclass(frozen=True, slots=True)
class Thresholds:
    """For the paper's methods, at the paper's values. In its terms: s_epsilon, tau and alpha, then the suppression."""

    min_objectness: float = 0.25
    min_score: float = 0.0
    match_iou: float = 0.3
    nms_iou: float = 0.5
    max_proposals: int = 1000


PAPER_THRESHOLDS = Thresholds()


@dataclass(frozen=True, slots=True)
class Query:
    """One encoded image and the labels to check on it."""

    image: bytes
    labels: tuple[Label, ...]
    name: str = ""
    method: Method = DEFAULT_METHOD
    thresholds: Thresholds = PAPER_THRESHOLDS


@dataclass(frozen=True, slots=True)
class Inspection:
    """The answer to a query. `fold` names the head that judged it."""

    image: str
    width: int
    height: int
    method: Method
    fold: int
    proposals: tuple[Proposal, ...]
    findings: tuple[Finding, ...]
    unchecked_classes: tuple[str, ...]
    # What each stage took, for metrics. It has no "features" if the image was remembered.
    seconds: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)

    @property
    def calibrated(self) -> bool:
        """Whether the scores are probabilities."""
        return self.method == "calibrated"

    @property
    def score(self) -> float:
        """The probability that the image has an error; for other methods, its highest score."""
        scores = [proposal.score for proposal in self.proposals]
        return round(1 - math.prod(1 - s for s in scores), 6) if self.calibrated else max(scores, default=0)


@dataclass(frozen=True, slots=True)
class ClassQuality:
    """How well a class is detected on images that the head did not train on. None if it was never measured."""

    name: str
    labels: int
    ap50: float | None
    checked: bool


@dataclass(frozen=True, slots=True)
class ModelInfo:
    detector: str
    classes: tuple[ClassQuality, ...]
    folds: int
    images: int
    seed: int
    warnings: tuple[str, ...]
    calibrated: bool = True
    # The share of errors in the labels that it was fitted on, which its probabilities assume.
    error_rate: float | None = None
    # Changes whenever an answer could. A model has one once it is loaded.
    identity: str = field(default="", compare=False)

    @property
    def needs_images(self) -> bool:
        return self.detector not in ("predictions", "none")

    def method_for(self, asked: Method) -> Method:
        return "uncalibrated" if asked == "calibrated" and not self.calibrated else asked


NO_MODEL = ModelInfo("none", (), 0, 0, 0, (), calibrated=False)


class Backend(Protocol):
    """Whatever answers queries: the engine in process, TorchServe, or a service."""

    def model(self) -> ModelInfo: ...

    def ready(self) -> bool: ...

    def inspect_batch(self, queries: Sequence[Query]) -> Sequence[Inspection | BoxauditError]:
        """One result for each query, in order. A query that fails leaves the others alone."""
