"""What the parts pass to each other. Boxes are float pixels, xyxy, in the EXIF-oriented image."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, get_args

from boxaudit_core.errors import BoxauditError

Box = tuple[float, float, float, float]
Size = tuple[int, int]
LabelId = int | str
# Whatever else the files say of an image or a label, such as its annotator: pairs of a name and a value.
Tags = tuple[tuple[str, str], ...]
Severity = Literal["error", "warning", "info"]
ErrorType = Literal["missing", "wrong_class", "misplaced", "spurious"]
Method = Literal["calibrated", "uncalibrated", "loss", "score", "entropy", "pd"]

ERROR_TYPES: tuple[ErrorType, ...] = get_args(ErrorType)
METHODS: tuple[Method, ...] = get_args(Method)
DEFAULT_METHOD: Method = "calibrated"
# A crowd of this class is a region in which nothing needs a label.
ANY_CLASS = ""


@dataclass(slots=True, unsafe_hash=True)
class Label:
    """Never changed once it is read. It is not frozen only because that makes it five times as slow to make."""

    id: LabelId
    category: str
    xyxy: Box
    crowd: bool = False
    difficult: bool = False
    file: str | None = None
    place: str | None = None
    # Rule code and message for a record that its reader could not make a box of.
    fault: tuple[str, str] | None = None
    # Whether the box comes with, or from, a mask, a polygon or a rotation.
    shaped: bool = False
    # A crowd's COCO segmentation, as JSON.
    mask: str | None = None
    tags: Tags = field(default=(), compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Sample:
    """One image of a dataset with its labels. `path` is None if the image cannot be opened."""

    name: str
    path: Path | None
    size_wh: Size | None
    labels: tuple[Label, ...]
    split: str | None = None
    # What the label files call it, in a format that numbers its images.
    ids: tuple[str, ...] = ()
    # Where a new label would go.
    file: str | None = None
    place: str | None = None
    # The EXIF orientation by which its labels were turned when they were read.
    turned: int = 1
    tags: Tags = ()


@dataclass(frozen=True, slots=True)
class Finding:
    """A fault that a rule found, with no model."""

    code: str
    severity: Severity
    message: str
    image: str | None = None
    annotation_id: LabelId | None = None
    file: str | None = None
    place: str | None = None


@dataclass(frozen=True, slots=True)
class Dataset:
    """`findings` are about files and images; `rules.screen` adds those about labels."""

    format: str
    classes: tuple[str, ...]
    samples: tuple[Sample, ...]
    findings: tuple[Finding, ...]
    counts: dict[str, int]
    # Each class by its id or number in the files, where they agree on that.
    class_ids: dict[str, str] | None = None
    # The folder that label files are named from.
    root: Path = Path()
    # How many numbers follow the box on a YOLO line.
    keypoint_values: int = 0
    # Images among the others of which no label file says anything.
    unlabelled: tuple[Path, ...] = ()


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
class ImageScore:
    image: str
    score: float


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


class Backend(Protocol):
    """Whatever answers queries: the engine in process, TorchServe, or a service."""

    def model(self) -> ModelInfo: ...

    def ready(self) -> bool: ...

    def inspect_batch(self, queries: Sequence[Query]) -> Sequence[Inspection | BoxauditError]:
        """One result for each query, in order. A query that fails leaves the others alone."""
