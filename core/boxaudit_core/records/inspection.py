"""A query about one image's labels, its answer, and the backend that gives it.

Boxes are float pixels, xyxy, in the upright image (after its EXIF orientation is applied).
"The paper" is Schubert et al., "Identifying Label Errors in Object Detection Datasets by Loss Inspection".
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, get_args

from boxaudit_core import defaults
from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Box
from boxaudit_core.records.dataset import Finding, Label, LabelId

ErrorType = Literal["missing", "wrong_class", "misplaced", "spurious"]
Method = defaults.Method

ERROR_TYPES: tuple[ErrorType, ...] = get_args(ErrorType)
METHODS = defaults.METHODS
DEFAULT_METHOD = defaults.METHOD


@dataclass(frozen=True, slots=True)
class Loss:
    """The detector's loss on one box. A term that the detector lacks is None. With no detector, all are None.

    Attributes:
        total: The sum of the four terms.
        rpn_cls: The objectness loss of the region proposal network (the first stage).
        rpn_reg: The box regression loss of the region proposal network.
        roi_cls: The classification loss of the RoI head (the second stage).
        roi_reg: The box regression loss of the RoI head.
    """

    total: float | None
    rpn_cls: float | None
    rpn_reg: float | None
    roi_cls: float | None
    roi_reg: float | None


@dataclass(frozen=True, slots=True)
class Suggestion:
    """What a label should become.

    Attributes:
        category: The right class, or None if the label should be removed.
        xyxy: The right box, or None if the label should be removed.
        parts: If the label covers several objects, the box of each. `xyxy` is then the first of them.
    """

    category: str | None
    xyxy: Box | None
    parts: tuple[Box, ...] = ()


@dataclass(frozen=True, slots=True)
class Proposal:
    """One suspected label error.

    Attributes:
        image: The name of the image.
        annotation_id: The dataset's id of the suspect label, or its position if the format has no ids.
            None for a missing label.
        position: The label's index among its image's labels, since ids can repeat. None for a missing label.
        type: "missing", "wrong_class", "misplaced" or "spurious".
        score: Higher is more suspect. With the calibrated method, it is the probability that this is an error.
        xyxy: The label's box. For a missing label, the box of the detected object.
        category: The label's class. For a missing label, the class of the detected object.
        suggestion: The fix.
        loss: The detector's loss on this box.
        reason: An explanation for a reviewer, in English.
    """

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
    """Settings of the paper's methods. The defaults are the paper's values.

    Attributes:
        min_objectness: First-stage boxes with a lower objectness are dropped (the paper's s_epsilon).
        min_score: Second-stage boxes with a lower score are dropped (the paper's tau).
        match_iou: The IoU from which a detection matches a label (the paper's alpha).
        nms_iou: The IoU threshold of non-maximum suppression.
        max_proposals: The most first-stage boxes of one image that go on to the second stage.
    """

    min_objectness: float = defaults.MIN_OBJECTNESS
    min_score: float = defaults.MIN_DETECTION_SCORE
    match_iou: float = defaults.MATCH_IOU
    nms_iou: float = defaults.NMS_IOU
    max_proposals: int = defaults.MAX_PROPOSALS


PAPER_THRESHOLDS = Thresholds()


@dataclass(frozen=True, slots=True)
class Query:
    """One image and the labels to check on it.

    Attributes:
        image: The bytes of the image file.
        labels: All labels of the image.
        name: The name of the image. It helps to recognise near-duplicates of the training images.
        method: How to score the labels.
        thresholds: Settings of the paper's methods.
    """

    image: bytes
    labels: tuple[Label, ...]
    name: str = ""
    method: Method = DEFAULT_METHOD
    thresholds: Thresholds = PAPER_THRESHOLDS


@dataclass(frozen=True, slots=True)
class Inspection:
    """The answer to a query.

    Attributes:
        image: The name of the image.
        width: The width of the upright image, in pixels.
        height: The height of the upright image, in pixels.
        method: The method that was used. See `ModelInfo.method_for`.
        fold: The cross-validation fold whose head judged the image.
        proposals: The suspected errors, highest score first.
        findings: Faults in the labels that rules found, with no model.
        unchecked_classes: Classes among the labels that the model cannot check.
        seconds: The time that each stage took, for metrics. It lacks "features" if those were cached.
    """

    image: str
    width: int
    height: int
    method: Method
    fold: int
    proposals: tuple[Proposal, ...]
    findings: tuple[Finding, ...]
    unchecked_classes: tuple[str, ...]
    seconds: Mapping[str, float] = field(default_factory=dict, compare=False, repr=False)

    @property
    def calibrated(self) -> bool:
        """Whether the scores are probabilities."""
        return self.method == "calibrated"

    @property
    def score(self) -> float:
        """The probability that the image has an error; for other methods, its highest score."""
        scores = [proposal.score for proposal in self.proposals]
        if not self.calibrated:
            return max(scores, default=0)
        probability_of_no_error = math.prod(1 - score for score in scores)
        return round(1 - probability_of_no_error, 6)


@dataclass(frozen=True, slots=True)
class ClassQuality:
    """How well a model detects one class.

    Attributes:
        name: The name of the class.
        labels: How many labels of this class the model was fitted on.
        ap50: The out-of-fold average precision at an IoU of 0.5, or None if it was never measured.
        checked: Whether the model checks labels of this class.
    """

    name: str
    labels: int
    ap50: float | None
    checked: bool


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A description of a model.

    Attributes:
        detector: The kind of detector, such as "fitted" or "predictions". It is "none" if no model was used.
        classes: The classes that the model knows, and how well it detects each.
        folds: The number of cross-validation folds.
        images: How many images it was fitted on.
        seed: The random seed of the fit.
        warnings: Reasons to trust its results less, in English.
        calibrated: Whether it can give probabilities.
        error_rate: The estimated share of errors in the labels that it was fitted on. Its probabilities assume
            this rate. None if it is unknown.
        identity: A hash that changes whenever an answer could change. It is empty until the model is loaded.
    """

    detector: str
    classes: tuple[ClassQuality, ...]
    folds: int
    images: int
    seed: int
    warnings: tuple[str, ...]
    calibrated: bool = True
    error_rate: float | None = None
    identity: str = field(default="", compare=False)

    @property
    def needs_images(self) -> bool:
        """Whether the model reads pixels. One that replays recorded predictions does not."""
        return self.detector not in ("predictions", "none")

    def method_for(self, asked: Method) -> Method:
        """The method that will be used when that one is requested."""
        if asked == "calibrated" and not self.calibrated:
            return "uncalibrated"
        return asked


NO_MODEL = ModelInfo(detector="none", classes=(), folds=0, images=0, seed=0, warnings=(), calibrated=False)


class Backend(Protocol):
    """Anything that answers queries: the engine in this process, TorchServe, or a remote service."""

    def model(self) -> ModelInfo: ...

    def ready(self) -> bool: ...

    def inspect_batch(self, queries: Sequence[Query]) -> Sequence[Inspection | BoxauditError]:
        """Return one result for each query, in order. A failed query gives its error, and the others still run."""
