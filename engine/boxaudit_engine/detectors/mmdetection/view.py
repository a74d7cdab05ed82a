"""One image as an MMDetection R-CNN sees it. Every loss comes from the model's own assigner, coder and function.

Tensors are on the canvas, the resized image, and have the model's own classes. Nothing is sampled.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from boxaudit_core.geometry import Array, Size, iou, paired_iou, sizes
from boxaudit_engine.backbones.hardware import to_array
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.mmdetection.blueprint import box_heads
from boxaudit_engine.detectors.recent import Recent
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED, TwoStageView
from boxaudit_engine.evidence import FirstStage, RoIPredictions, SecondStage, Targets

# The first stage trains on as many objects as backgrounds, so its objectness runs high.
MIN_OBJECTNESS = 0.25
_IMPOSSIBLE = -1e4


@dataclass(frozen=True)
class FeatureMaps:
    """The feature pyramid, and the first stage's outputs for each level."""

    levels: Sequence[Tensor]
    scores: Sequence[Tensor]
    deltas: Sequence[Tensor]
    canvas_hw: tuple[int, int]
    padded_hw: tuple[int, int]


@dataclass(frozen=True)
class _Stage:
    head: Any
    boxes: Tensor
    logits: Tensor
    deltas: Tensor
    pooled: Tensor


class MMDetectionView(TwoStageView):
    def __init__(self, network: Any, classes: ClassMatch, scene: FeatureMaps, size_wh: Size) -> None:
        from mmdet.models.task_modules import anchor_inside_flags

        self._network, self._classes, self._scene = network, classes, scene
        self._zoom = np.tile(np.divide(scene.canvas_hw[::-1], size_wh), 2)
        rpn, grids = network.rpn_head, [scores.shape[-2:] for scores in scene.scores]
        (anchors,), (valid,) = rpn.get_anchors(grids, [{"pad_shape": scene.padded_hw}], scene.levels[0].device)
        self._anchors = torch.cat(anchors)
        self._trained = anchor_inside_flags(
            self._anchors, torch.cat(valid), scene.canvas_hw, rpn.train_cfg["allowed_border"]
        )
        self._logits, self._deltas = (
            torch.cat([level[0].permute(1, 2, 0).reshape(-1, width) for level in outputs])
            for outputs, width in ((scene.scores, rpn.cls_out_channels), (scene.deltas, 4))
        )
        self._readings = Recent[RoIPredictions]()
        self.nbytes = sum(level.nbytes for level in scene.levels) + 8 * self._anchors.nbytes
        objectness = self._logits[:, 0].sigmoid() if rpn.use_sigmoid_cls else self._logits.softmax(1)[:, 0]
        proposals = rpn.bbox_coder.decode(self._anchors, self._deltas, max_shape=scene.canvas_hw)
        on_image = (proposals[:, 2:] > proposals[:, :2]).all(1)
        super().__init__(size_wh, self._in_pixels(proposals), to_array(objectness * on_image), MIN_OBJECTNESS)

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._readings.get(xyxy, self._read)

    def _read(self, xyxy: Array) -> RoIPredictions:
        """As the model predicts: the last stage's box, and the classes by the mean of all stages' logits."""
        probabilities, boxes, appearance = self._predict(xyxy)
        # A box that the last stage still moves is one that the model is unsure of.
        refined, spread = boxes[-1], np.abs(boxes[-1] - boxes[-2]) / np.tile(sizes(boxes[-1]), 2) + 0.02
        ours = self._classes.translated(probabilities)
        return RoIPredictions(xyxy, ours, refined, paired_iou(xyxy, refined), spread, appearance)

    def _predict(self, xyxy: Array) -> tuple[Array, list[Array], Array]:
        boxes, stages = [self._on_canvas(xyxy)], []
        for index in range(len(box_heads(self._network))):
            stages.append(stage := self._stage(index, boxes[-1]))
            boxes.append(self._moved(stage, stage.logits[:, :-1].argmax(1)))
        probabilities = torch.stack([stage.logits for stage in stages]).mean(0).softmax(1)
        appearance = normalize(stages[0].pooled.mean((2, 3))).cpu().numpy()
        return to_array(probabilities), [self._in_pixels(each) for each in boxes], appearance

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        proposals = super().first_stage(targets, min_objectness)
        if not min_objectness or (self._classes.index >= 0).all():
            return proposals
        return proposals[iou(proposals.xyxy, self._strangers).max(1, initial=0) < 0.3]

    @cached_property
    def _strangers(self) -> Array:
        """Objects of classes that the dataset does not label. Their loss is high, and no error."""
        probabilities, boxes, _ = self._predict(self._proposals[self._likely])
        return boxes[-1][probabilities[:, :-1] @ (self._classes.index < 0) > 0.5]

    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        assigned = np.full(len(self._anchors), IGNORED)
        assigned[self._trained.cpu().numpy()] = self._assign(
            self._network.rpn_head.assigner, self._anchors[self._trained], targets
        )
        return assigned, np.full(len(targets), -1)

    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        rpn = self._network.rpn_head
        labels = torch.from_numpy(assigned < 0).long().to(self._logits.device)
        outputs = self._anchors[anchors], self._logits[anchors], self._deltas[anchors]
        return self._losses(rpn, rpn.train_cfg, *outputs, labels, assigned, targets)

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Only the last stage's loss counts, unweighted."""
        *_, last = self.stages(xyxy, targets)
        return last

    def stages(self, xyxy: Array, targets: Targets) -> Iterator[SecondStage]:
        """The boxes on their way through the cascade, as in training."""
        roi, boxes = self._network.roi_head, self._on_canvas(xyxy)
        cascade = hasattr(roi, "num_stages")
        rules = zip(roi.bbox_assigner, roi.train_cfg, strict=True) if cascade else [(roi.bbox_assigner, roi.train_cfg)]
        for index, (assigner, settings) in enumerate(rules):
            stage, assigned = self._stage(index, boxes), self._assign(assigner, boxes, targets)
            positive, (labels, logits) = assigned >= 0, self._in_their_terms(stage.logits, assigned, targets)
            deltas = stage.deltas
            if not stage.head.reg_class_agnostic:
                own = labels.clamp(max=stage.head.num_classes - 1)
                deltas = deltas.unflatten(1, (-1, 4))[torch.arange(len(boxes)), own]
            losses = self._losses(stage.head, settings, boxes, logits, deltas, labels, assigned, targets)
            background = labels == stage.head.num_classes
            boxes = self._moved(stage, torch.where(background, stage.logits[:, :-1].argmax(1), labels))
            probabilities = self._classes.translated(to_array(stage.logits.softmax(1)))
            yield SecondStage(self._in_pixels(boxes), probabilities, np.where(positive, assigned, BACKGROUND), *losses)

    def _in_their_terms(self, logits: Tensor, assigned: Array, targets: Targets) -> tuple[Tensor, Tensor]:
        """Each box's label as a class of the model, and the logits with all that is right for it pooled there.

        Several of the model's classes can be one of ours, and those that we lack are background.
        """
        ours = np.append(targets.classes, -1)[np.maximum(assigned, -1)]
        right = torch.from_numpy(ours[:, None] == np.append(self._classes.index, -1)).to(logits.device)
        alike = logits.masked_fill(~right, _IMPOSSIBLE)
        labels = torch.where(right[:, -1], logits.shape[1] - 1, alike.argmax(1))
        pooled = alike.logsumexp(1, keepdim=True)
        return labels, logits.masked_fill(right, _IMPOSSIBLE).scatter(1, labels[:, None], pooled)

    def _losses(
        self,
        head: Any,
        settings: Any,
        priors: Tensor,
        logits: Tensor,
        deltas: Tensor,
        labels: Tensor,
        assigned: Array,
        targets: Targets,
    ) -> tuple[Array, Array]:
        cls, reg, rows = np.zeros(len(priors)), np.zeros(len(priors)), np.flatnonzero(assigned >= 0)
        if len(priors):
            cls = to_array(head.loss_cls(logits, labels, reduction_override="none").view(len(priors), -1).sum(1))
            cls[rows] *= settings["pos_weight"] if settings["pos_weight"] > 0 else 1
        if len(rows):
            predicted, wanted = deltas[rows], self._on_canvas(targets.xyxy[assigned[rows]])
            if head.reg_decoded_bbox:
                predicted = head.bbox_coder.decode(priors[rows], predicted)
            else:
                wanted = head.bbox_coder.encode(priors[rows], wanted)
            reg[rows] = to_array(
                head.loss_bbox(predicted, wanted, reduction_override="none").view(len(rows), -1).sum(1)
            )
        return cls * (assigned != IGNORED), reg

    def _assign(self, assigner: Any, priors: Tensor, targets: Targets) -> Array:
        from mmengine.structures import InstanceData

        boxes = self._on_canvas(targets.xyxy)
        given = InstanceData(bboxes=boxes, labels=boxes.new_zeros(len(boxes), dtype=torch.long))
        # MMDetection counts targets from 1, with 0 for background and -1 for ignored.
        return assigner.assign(InstanceData(priors=priors), given).gt_inds.cpu().numpy() - 1

    def _stage(self, index: int, boxes: Tensor) -> _Stage:
        roi = self._network.roi_head
        stage = (index,) if hasattr(roi, "num_stages") else ()
        # Some heads cannot take an empty batch.
        rois = pad(boxes, (1, 0, 0, int(not len(boxes))))
        out = roi._bbox_forward(*stage, self._scene.levels, rois)
        outputs = (out[name][: len(boxes)] for name in ("cls_score", "bbox_pred", "bbox_feats"))
        return _Stage(box_heads(self._network)[index], boxes, *outputs)

    def _moved(self, stage: _Stage, classes: Tensor) -> Tensor:
        meta = {"img_shape": self._scene.canvas_hw}
        return self._with_area(stage.head.regress_by_class(stage.boxes, classes, stage.deltas, meta))

    def _on_canvas(self, xyxy: Array) -> Tensor:
        return self._with_area(self._anchors.new_tensor(xyxy * self._zoom))

    def _in_pixels(self, boxes: Tensor) -> Array:
        return to_array(boxes) / self._zoom

    @staticmethod
    def _with_area(boxes: Tensor) -> Tensor:
        """A box that was clipped to nothing would be pooled as zeros, and encoded as infinite."""
        return torch.cat([boxes[:, :2], torch.maximum(boxes[:, 2:], boxes[:, :2] + 0.01)], dim=1)
