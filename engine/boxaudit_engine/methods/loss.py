"""The instance-wise loss of Schubert et al., "Identifying Label Errors in Object Detection Datasets
by Loss Inspection", section 3.3: each box is scored by the loss that training would give it."""

from dataclasses import dataclass, replace

import numpy as np

from boxaudit_core.geometry import Array, iou, nms
from boxaudit_core.records import PAPER_THRESHOLDS, Thresholds
from boxaudit_engine.evidence import FirstStage, Rows, SecondStage, Targets, View


@dataclass(frozen=True)
class BoxLosses(Rows):
    xyxy: Array
    probabilities: Array
    # The target that the box was injected as, or else matched to, or -1.
    target: Array
    # Columns: rpn_cls, rpn_reg, roi_cls, roi_reg.
    terms: Array

    @property
    def total(self) -> Array:
        return np.nansum(self.terms, axis=1)

    def from_score(self, detection_score: float) -> "BoxLosses":
        return self[self.probabilities[:, :-1].max(1) >= detection_score]


def inspect_losses(view: View, targets: Targets, thresholds: Thresholds = PAPER_THRESHOLDS) -> BoxLosses:
    """The proposals and the injected labels that survive suppression by loss, highest loss first."""
    proposals = view.first_stage(targets, thresholds.min_objectness)
    kept = nms(proposals.xyxy, np.nan_to_num(proposals.cls_loss + proposals.reg_loss), thresholds.nms_iou)
    boxes = proposal_losses(view, targets, proposals[kept[: thresholds.max_proposals]]) + label_losses(view, targets)
    boxes = boxes.from_score(thresholds.min_score)
    return boxes[nms(boxes.xyxy, boxes.total, thresholds.nms_iou)]


def label_losses(view: View, targets: Targets) -> BoxLosses:
    """Each label, injected as a proposal."""
    return replace(proposal_losses(view, targets, view.first_stage_of(targets)), target=np.arange(len(targets)))


def detection_losses(view: View, targets: Targets, chosen: Array) -> Array:
    """The terms of the chosen detections. The first two are those of the proposal that most likely led to each."""
    if not len(chosen):
        return np.zeros((0, 4))
    proposals, found = view.first_stage(targets, 0), view.detections.xyxy
    first = proposals[(iou(found[chosen], proposals.xyxy) ** 2 * proposals.objectness).argmax(1)]
    # All of them, which the view remembers from one edit to the next.
    return _terms(first, view.second_stage(found, targets)[chosen])


def proposal_losses(view: View, targets: Targets, first: FirstStage) -> BoxLosses:
    second = view.second_stage(first.xyxy, targets)
    return BoxLosses(second.xyxy, second.probabilities, second.match, _terms(first, second))


def _terms(first: FirstStage, second: SecondStage) -> Array:
    return np.column_stack([first.cls_loss, first.reg_loss, second.cls_loss, second.reg_loss])
