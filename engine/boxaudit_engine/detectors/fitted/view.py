"""One image as one head sees it: the bridge from tensors on the canvas to evidence in the image's pixels."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from boxaudit_core.geometry import Array, iou, nms, paired_iou
from boxaudit_core.records import Size
from boxaudit_engine.detectors.fitted import objective
from boxaudit_engine.detectors.fitted.backbone import Maps
from boxaudit_engine.detectors.fitted.network import EDGE_UNIT, Head, refine
from boxaudit_engine.evidence import FirstStage, Readings, SecondStage, Targets

MIN_OBJECTNESS, MIN_FOREGROUND = 0.05, 0.02
MAX_PROPOSALS = 2000
PROPOSAL_NMS, DETECTION_NMS = 0.7, 0.5


def _array(values: Tensor) -> Array:
    return values.cpu().numpy().astype(np.float64)


class FittedView:
    @torch.no_grad()
    def __init__(self, head: Head, maps: Maps, size_wh: Size | None = None) -> None:
        """Without `size_wh`, boxes are on the canvas."""
        self._head, self._scene = head, head.scene(maps)
        self.size_wh = size_wh or self._scene.canvas_wh
        self._zoom = np.tile(np.divide(self._scene.canvas_wh, self.size_wh), 2)
        self._anchors_xy = self._scene.anchors_xy.cpu().numpy()
        self._proposals = _array(self._scene.proposals()) / self._zoom
        self._objectness = _array(self._scene.objectness_logits.sigmoid())

    @cached_property
    def detections(self) -> Readings:
        found = self.read(self.read(self._proposals[self._likely]).refined)
        found = found[found.foreground >= MIN_FOREGROUND]
        return self.read(found.refined[nms(found.refined, found.confidence, DETECTION_NMS)])

    @torch.no_grad()
    def read(self, xyxy: Array) -> Readings:
        boxes = self._on_canvas(xyxy)
        out = self._head.boxes(self._scene, boxes)
        refined = _array(self._scene.clip(refine(boxes, out.edge_deltas))) / self._zoom
        spread = _array(out.log_spread.exp()) * EDGE_UNIT
        probabilities, fit = _array(out.class_logits.softmax(1)), _array(out.fit_logits.sigmoid())
        return Readings(xyxy, probabilities, refined, fit, spread, normalize(out.content).cpu().numpy())

    def objectness(self, xyxy: Array) -> Array:
        anchors = self._likely
        return (iou(xyxy, self._proposals[anchors]) ** 2 * self._objectness[anchors]).max(1, initial=0)

    @cached_property
    def _likely(self) -> Array:
        anchors = self._anchors_from(MIN_OBJECTNESS)
        return anchors[nms(self._proposals[anchors], self._objectness[anchors], PROPOSAL_NMS)]

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        targets, anchors = self._zoomed(targets), self._anchors_from(min_objectness)
        assigned, _ = objective.assign_anchors(self._anchors_xy, targets)
        losses = objective.anchor_losses(self._scene, anchors, assigned[anchors], targets)
        return FirstStage(self._proposals[anchors], self._objectness[anchors], *map(_array, losses))

    def first_stage_of(self, targets: Targets) -> FirstStage:
        zoomed = self._zoomed(targets)
        assigned, best = objective.assign_anchors(self._anchors_xy, zoomed)
        positive = np.flatnonzero(assigned >= 0)
        positive = positive[np.argsort(paired_iou(self._proposals[positive], targets.xyxy[assigned[positive]]))]
        best[assigned[positive]] = positive  # the last write, which is the highest overlap, stands
        losses = objective.anchor_losses(self._scene, best, np.arange(len(targets)), zoomed)
        return FirstStage(targets.xyxy, self._objectness[best], *map(_array, losses))

    @torch.no_grad()
    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Two passes, as in a cascade: the first only moves the boxes, and the second is scored."""
        boxes, targets = self._on_canvas(self.read(xyxy).refined), self._zoomed(targets)
        out = self._head.boxes(self._scene, boxes)
        assigned, _ = objective.assign_boxes(_array(boxes), targets)
        losses = objective.box_losses(out, assigned, targets, objective.edge_errors(out, boxes, assigned, targets))
        final = _array(self._scene.clip(refine(boxes, out.edge_deltas))) / self._zoom
        return SecondStage(final, _array(out.class_logits.softmax(1)), assigned, *map(_array, losses))

    def _anchors_from(self, objectness: float) -> Array:
        best = np.argsort(-self._objectness, kind="stable")[:MAX_PROPOSALS]
        return best[self._objectness[best] >= objectness]

    def _zoomed(self, targets: Targets) -> Targets:
        return Targets(_array(self._on_canvas(targets.xyxy)), targets.classes)

    def _on_canvas(self, xyxy: Array) -> Tensor:
        return self._scene.clip(self._scene.anchors_xy.new_tensor(xyxy * self._zoom))
