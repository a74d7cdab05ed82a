"""One image as one head sees it: the bridge from tensors on the canvas to evidence in the image's pixels."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from boxaudit_core.geometry import Array, Size
from boxaudit_engine.backbones.features import Maps
from boxaudit_engine.backbones.hardware import to_array
from boxaudit_engine.detectors.fitted import objective
from boxaudit_engine.detectors.fitted.network import EDGE_UNIT, BoxOutputs, Head, refine
from boxaudit_engine.detectors.recent import Recent
from boxaudit_engine.detectors.two_stage import TwoStageView
from boxaudit_engine.evidence import RoIPredictions, SecondStage, Targets

MIN_OBJECTNESS = 0.05


class _Pass(NamedTuple):
    boxes: Tensor
    outputs: BoxOutputs
    readings: RoIPredictions


class FittedView(TwoStageView):
    @torch.no_grad()
    def __init__(self, head: Head, maps: Maps, size_wh: Size | None = None) -> None:
        """Without `size_wh`, boxes are on the canvas."""
        self._head, self._scene = head, (scene := head.scene(maps))
        self._zoom = np.tile(np.divide(scene.canvas_wh, size_wh or scene.canvas_wh), 2)
        self._passes = Recent[_Pass]()
        self.nbytes = scene.coarse.nbytes + scene.middle.nbytes + scene.fine.nbytes
        proposals, objectness = to_array(scene.proposals()) / self._zoom, to_array(scene.objectness_logits.sigmoid())
        super().__init__(size_wh or scene.canvas_wh, proposals, objectness, MIN_OBJECTNESS)

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._passes.get(xyxy, self._pass).readings

    def _settle(self, proposals: Array) -> RoIPredictions:
        return self.read(self.read(proposals).refined)

    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        return objective.assign_anchors(self._scene.anchors_xy.cpu().numpy(), self._zoomed(targets))

    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        cls, reg = objective.anchor_losses(self._scene, anchors, assigned, self._zoomed(targets))
        return to_array(cls), to_array(reg)

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Two passes, as in a cascade: the first only moves the boxes, and the second is scored."""
        (boxes, out, seen), targets = self._passes.get(self.read(xyxy).refined, self._pass), self._zoomed(targets)
        assigned = objective.assign_boxes(to_array(boxes), targets).assigned
        losses = objective.box_losses(out, assigned, targets, objective.edge_errors(out, boxes, assigned, targets))
        return SecondStage(seen.refined, seen.probabilities, assigned, *map(to_array, losses))

    @torch.no_grad()
    def _pass(self, xyxy: Array) -> _Pass:
        boxes = self._on_canvas(xyxy)
        out = self._head.boxes(self._scene, boxes)
        refined = to_array(self._scene.clip(refine(boxes, out.edge_deltas))) / self._zoom
        spread, appearance = to_array(out.log_spread.exp()) * EDGE_UNIT, normalize(out.content).cpu().numpy()
        probabilities, fit = to_array(out.class_logits.softmax(1)), to_array(out.fit_logits.sigmoid())
        return _Pass(boxes, out, RoIPredictions(xyxy, probabilities, refined, fit, spread, appearance))

    def _zoomed(self, targets: Targets) -> Targets:
        return Targets(to_array(self._on_canvas(targets.xyxy)), targets.classes)

    def _on_canvas(self, xyxy: Array) -> Tensor:
        return self._scene.clip(self._scene.anchors_xy.new_tensor(xyxy * self._zoom))
