"""One image as one head sees it. This converts between tensors on the canvas and arrays in the image's pixels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from boxaudit_core.geometry import Array, Size
from boxaudit_engine.backbones.hardware import to_array
from boxaudit_engine.backbones.projection import Maps
from boxaudit_engine.detectors.fitted import objective
from boxaudit_engine.detectors.fitted.network import EDGE_UNIT, Head, RoIOutputs, refine
from boxaudit_engine.detectors.recent import RecentResults
from boxaudit_engine.detectors.two_stage import TwoStageView
from boxaudit_engine.evidence import RoIPredictions, SecondStage, Targets, View

# A very large canvas may hold more objects, so it gets a proposal for each of this many anchors.
ANCHORS_PER_PROPOSAL = 16


class _RoIPass(NamedTuple):
    """One run of the second stage. `rois` and `outputs` are on the canvas, and `predictions` in the image's pixels."""

    rois: Tensor
    outputs: RoIOutputs
    predictions: RoIPredictions


class FittedView(TwoStageView):
    # A proposal can become a detection from this objectness.
    min_objectness = 0.05

    @torch.no_grad()
    def __init__(self, head: Head, maps: Maps, size_wh: Size | None = None, closer: View | None = None) -> None:
        """`size_wh` is the image's size. Without it, all boxes are on the canvas."""
        features = head.first_stage(maps)
        size_wh = size_wh or features.canvas_wh
        self._head = head
        self._features = features
        self._canvas_scale = np.tile(np.divide(features.canvas_wh, size_wh), 2)
        self._passes = RecentResults[_RoIPass]()
        self.nbytes = features.coarse.nbytes + features.middle.nbytes + features.fine.nbytes
        self.nbytes += closer.nbytes if closer else 0
        self.closer = closer
        self.pre_nms_proposals = max(self.pre_nms_proposals, len(features.anchors_xy) // ANCHORS_PER_PROPOSAL)
        super().__init__(
            size_wh,
            proposals=self._in_pixels(features.proposals()),
            objectness=to_array(features.objectness_logits.sigmoid()),
            min_objectness=self.min_objectness,
        )

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._passes.get(xyxy, self._run_second_stage).predictions

    def _score_proposals(self, proposals: Array) -> RoIPredictions:
        refined = self.read(proposals).refined
        return self.read(refined)

    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        return objective.assign_anchors(self._features.anchors_xy.cpu().numpy(), self._targets_on_canvas(targets))

    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        targets = self._targets_on_canvas(targets)
        cls_loss, reg_loss = objective.anchor_losses(self._features, anchors, assigned, targets)
        return to_array(cls_loss), to_array(reg_loss)

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Two passes, as in a cascade: the first only refines the boxes, and the second is scored."""
        refined = self.read(xyxy).refined
        rois, outputs, predictions = self._passes.get(refined, self._run_second_stage)
        targets = self._targets_on_canvas(targets)
        assigned = objective.match_rois(to_array(rois), targets).assigned
        errors = objective.edge_errors(outputs, rois, assigned, targets)
        cls_loss, reg_loss = objective.roi_losses(outputs, assigned, targets, errors)
        return SecondStage(
            xyxy=predictions.refined,
            probabilities=predictions.probabilities,
            match=assigned,
            cls_loss=to_array(cls_loss),
            reg_loss=to_array(reg_loss),
        )

    @torch.no_grad()
    def _run_second_stage(self, xyxy: Array) -> _RoIPass:
        rois = self._on_canvas(xyxy)
        outputs = self._head.second_stage(self._features, rois)
        refined = self._features.clip(refine(rois, outputs.edge_deltas))
        predictions = RoIPredictions(
            xyxy=xyxy,
            probabilities=to_array(outputs.class_logits.softmax(1)),
            refined=self._in_pixels(refined),
            predicted_iou=to_array(outputs.iou_logits.sigmoid()),
            spread=to_array(outputs.log_spread.exp()) * EDGE_UNIT,
            appearance=normalize(outputs.appearance).cpu().numpy(),
        )
        return _RoIPass(rois, outputs, predictions)

    def _targets_on_canvas(self, targets: Targets) -> Targets:
        return Targets(to_array(self._on_canvas(targets.xyxy)), targets.classes)

    def _on_canvas(self, xyxy: Array) -> Tensor:
        boxes = self._features.anchors_xy.new_tensor(xyxy * self._canvas_scale)
        return self._features.clip(boxes)

    def _in_pixels(self, boxes: Tensor) -> Array:
        return to_array(boxes) / self._canvas_scale


class CloserView(FittedView):
    """The view on a larger canvas than the head trained on. It keeps fainter detections, for the exemplars to judge."""

    min_objectness = 0.01
    min_foreground = 0.002
