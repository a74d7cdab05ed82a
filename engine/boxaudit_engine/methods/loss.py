"""The instance-wise loss of Schubert et al., "Identifying Label Errors in Object Detection Datasets
by Loss Inspection", section 3.3: each box is scored by the loss that training would give it."""

from dataclasses import dataclass, replace

import numpy as np

from boxaudit_core.geometry import Array, iou, nms
from boxaudit_core.records import PAPER_THRESHOLDS, Thresholds
from boxaudit_engine.evidence import FirstStage, Rows, SecondStage, Targets, View


@dataclass(frozen=True)
class BoxLosses(Rows):
    """Refined boxes, each with its class probabilities and the four terms of its loss."""

    xyxy: Array
    probabilities: Array
    # The target that the box was injected as, or else matched to, or -1.
    target: Array
    # Columns: rpn_cls, rpn_reg, roi_cls, roi_reg.
    terms: Array

    @property
    def total(self) -> Array:
        return np.nansum(self.terms, axis=1)

    def scoring_at_least(self, min_score: float) -> "BoxLosses":
        """The boxes whose highest class probability reaches `min_score`, the paper's tau."""
        return self[self.probabilities[:, :-1].max(1) >= min_score]


def inspect_losses(view: View, targets: Targets, thresholds: Thresholds = PAPER_THRESHOLDS) -> BoxLosses:
    """The proposals and the injected labels that survive suppression by loss, highest loss first."""
    # First stage: of overlapping region proposals, keep the one with the highest loss.
    proposals = view.first_stage(targets, thresholds.min_objectness)
    rpn_loss = np.nan_to_num(proposals.cls_loss + proposals.reg_loss)
    kept = nms(proposals.xyxy, rpn_loss, thresholds.nms_iou)
    proposals = proposals[kept[: thresholds.max_proposals]]

    # Second stage: the labels join the proposals, so that a label on nothing gets a loss too.
    boxes = proposal_losses(view, targets, proposals) + label_losses(view, targets)
    boxes = boxes.scoring_at_least(thresholds.min_score)
    return boxes[nms(boxes.xyxy, boxes.total, thresholds.nms_iou)]


def label_losses(view: View, targets: Targets) -> BoxLosses:
    """The loss of each label, injected as a region proposal."""
    losses = proposal_losses(view, targets, view.first_stage_of(targets))
    return replace(losses, target=np.arange(len(targets)))


def detection_losses(view: View, targets: Targets, chosen: Array) -> Array:
    """(N, 4) loss terms for the view's detections at the indices `chosen`.

    A detection's first-stage terms are those of the region proposal that most likely led to it.
    """
    if not len(chosen):
        return np.zeros((0, 4))
    detections = view.detections.xyxy
    proposals = view.first_stage(targets, 0)
    support = iou(detections[chosen], proposals.xyxy) ** 2 * proposals.objectness
    # The second stage runs on every detection, since the view caches that batch from one edit to the next.
    second = view.second_stage(detections, targets)
    return _terms(proposals[support.argmax(1)], second[chosen])


def proposal_losses(view: View, targets: Targets, first: FirstStage) -> BoxLosses:
    second = view.second_stage(first.xyxy, targets)
    return BoxLosses(second.xyxy, second.probabilities, second.match, _terms(first, second))


def _terms(first: FirstStage, second: SecondStage) -> Array:
    return np.column_stack([first.cls_loss, first.reg_loss, second.cls_loss, second.reg_loss])
