"""One image as an MMDetection R-CNN sees it. Every loss comes from the model's own assigner, coder and loss function.

Tensors are on the canvas (the resized image) and have the model's classes. Arrays are in the image's pixels and have
the dataset's classes. Unlike in training, anchors and RoIs are not sampled: each one gets its loss.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from boxaudit_core.geometry import Array, Size, iou, paired_iou, sizes
from boxaudit_engine.backbones.hardware import to_array
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.mmdetection.blueprint import box_heads, is_cascade
from boxaudit_engine.detectors.recent import RecentResults
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED, TwoStageView
from boxaudit_engine.evidence import FirstStage, RoIPredictions, SecondStage, Targets

# A proposal can become a detection from this objectness. It is high because an RPN trains on as many positive
# anchors as negative ones, which inflates its objectness.
MIN_OBJECTNESS = 0.25
# No edge is certain. Its spread is at least this share of the box's size.
MIN_SPREAD = 0.02
# A box is an object of classes that the dataset does not label above this total probability of them.
# Proposals with this IoU with such an object are left out.
UNLABELLED_CLASS_PROBABILITY = 0.5
UNLABELLED_CLASS_IOU = 0.3
# The least width and height of a box, in canvas pixels. One with no area is pooled as zeros and encoded as infinite.
MIN_BOX_SIDE = 0.01
# A finite logit whose probability is zero.
_MASKED_LOGIT = -1e4
# What a view keeps for each anchor (its box, deltas, proposal, assignment...) takes about this many times its box.
_ANCHOR_MEMORY_FACTOR = 8


@dataclass(frozen=True)
class FeatureMaps:
    """The feature pyramid, and the RPN's outputs for each level."""

    levels: Sequence[Tensor]
    scores: Sequence[Tensor]
    deltas: Sequence[Tensor]
    canvas_hw: tuple[int, int]
    padded_hw: tuple[int, int]


@dataclass(frozen=True)
class _StageOutputs:
    """One box head's outputs for some RoIs, and the features that were pooled for them."""

    head: Any
    rois: Tensor
    logits: Tensor
    deltas: Tensor
    pooled: Tensor

    @property
    def best_classes(self) -> Tensor:
        """Each RoI's likeliest class other than background."""
        return self.logits[:, :-1].argmax(1)


class _Inference(NamedTuple):
    """The second stage's result at test time. Its probabilities are of the model's classes."""

    probabilities: Array
    last_stage_input: Array
    refined: Array
    appearance: Array


class MMDetectionView(TwoStageView):
    def __init__(self, network: Any, classes: ClassMatch, features: FeatureMaps, size_wh: Size) -> None:
        self._network = network
        self._classes = classes
        self._features = features
        self._canvas_scale = np.tile(np.divide(features.canvas_hw[::-1], size_wh), 2)
        self._recent = RecentResults[RoIPredictions]()

        rpn = network.rpn_head
        self._anchors, self._valid_anchors = _anchors(rpn, features)
        self._anchor_logits = _by_anchor(features.scores, rpn.cls_out_channels)
        self._anchor_deltas = _by_anchor(features.deltas, 4)
        self.nbytes = sum(level.nbytes for level in features.levels) + _ANCHOR_MEMORY_FACTOR * self._anchors.nbytes

        logits = self._anchor_logits
        objectness = logits[:, 0].sigmoid() if rpn.use_sigmoid_cls else logits.softmax(1)[:, 0]
        proposals = rpn.bbox_coder.decode(self._anchors, self._anchor_deltas, max_shape=features.canvas_hw)
        # A proposal that lay wholly outside the image has been clipped to nothing.
        has_area = (proposals[:, 2:] > proposals[:, :2]).all(1)
        super().__init__(
            size_wh,
            proposals=self._in_pixels(proposals),
            objectness=to_array(objectness * has_area),
            min_objectness=MIN_OBJECTNESS,
        )

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._recent.get(xyxy, self._predict)

    def _predict(self, xyxy: Array) -> RoIPredictions:
        inference = self._infer(xyxy)
        refined = inference.refined
        # The model predicts no spread. An edge that the last stage still moves is one that it is unsure of.
        last_move = np.abs(refined - inference.last_stage_input) / np.tile(sizes(refined), 2)
        return RoIPredictions(
            xyxy=xyxy,
            probabilities=self._classes.translated(inference.probabilities),
            refined=refined,
            predicted_iou=paired_iou(xyxy, refined),
            spread=last_move + MIN_SPREAD,
            appearance=inference.appearance,
        )

    def _infer(self, xyxy: Array) -> _Inference:
        """As MMDetection predicts: the box is the last stage's, and the classes are from all stages' mean logits."""
        boxes = self._on_canvas(xyxy)
        stages = []
        for index in range(len(box_heads(self._network))):
            stage = self._run_stage(index, boxes)
            stages.append(stage)
            boxes = self._refine(stage, stage.best_classes)
        mean_logits = torch.stack([stage.logits for stage in stages]).mean(0)
        return _Inference(
            probabilities=to_array(mean_logits.softmax(1)),
            last_stage_input=self._in_pixels(stages[-1].rois),
            refined=self._in_pixels(boxes),
            appearance=normalize(stages[0].pooled.mean((2, 3))).cpu().numpy(),
        )

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        """Unless `min_objectness` is 0, this leaves out proposals on objects of classes that the dataset lacks."""
        proposals = super().first_stage(targets, min_objectness)
        dataset_has_every_class = (self._classes.index >= 0).all()
        if not min_objectness or dataset_has_every_class:
            return proposals
        overlap = iou(proposals.xyxy, self._objects_of_unlabelled_classes).max(1, initial=0)
        return proposals[overlap < UNLABELLED_CLASS_IOU]

    @cached_property
    def _objects_of_unlabelled_classes(self) -> Array:
        """Their boxes. They have a high loss, but they are not label errors."""
        inference = self._infer(self._proposals[self._post_nms_anchors])
        unlabelled_classes = self._classes.index < 0
        probability = inference.probabilities[:, :-1] @ unlabelled_classes
        return inference.refined[probability > UNLABELLED_CLASS_PROBABILITY]

    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        assigner = self._network.rpn_head.assigner
        valid = self._valid_anchors
        assigned = np.full(len(self._anchors), IGNORED)
        assigned[valid.cpu().numpy()] = self._assign(assigner, self._anchors[valid], targets)
        no_fallback_anchors = np.full(len(targets), -1)
        return assigned, no_fallback_anchors

    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        rpn = self._network.rpn_head
        # An RPN's class 0 is object, and its class 1 is background.
        labels = torch.from_numpy(assigned < 0).long().to(self._anchor_logits.device)
        cls_loss = _classification_loss(rpn, rpn.train_cfg, self._anchor_logits[anchors], labels, assigned)
        reg_loss = self._regression_loss(rpn, self._anchors[anchors], self._anchor_deltas[anchors], assigned, targets)
        return cls_loss, reg_loss

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Only the last stage's loss counts, without that stage's loss weight."""
        *_, last = self.stages(xyxy, targets)
        return last

    def stages(self, xyxy: Array, targets: Targets) -> Iterator[SecondStage]:
        """The boxes and their losses at each stage of the cascade, as in training."""
        boxes = self._on_canvas(xyxy)
        for index, (assigner, train_cfg) in enumerate(_assigners_and_configs(self._network)):
            stage = self._run_stage(index, boxes)
            assigned = self._assign(assigner, boxes, targets)
            labels, merged_logits = self._model_labels(stage.logits, assigned, targets)
            cls_loss = _classification_loss(stage.head, train_cfg, merged_logits, labels, assigned)
            reg_loss = self._regression_loss(stage.head, boxes, _deltas_for(stage, labels), assigned, targets)

            background = labels == stage.head.num_classes
            boxes = self._refine(stage, torch.where(background, stage.best_classes, labels))
            yield SecondStage(
                xyxy=self._in_pixels(boxes),
                probabilities=self._classes.translated(to_array(stage.logits.softmax(1))),
                match=np.where(assigned >= 0, assigned, BACKGROUND),
                cls_loss=cls_loss,
                reg_loss=reg_loss,
            )

    def _model_labels(self, logits: Tensor, assigned: Array, targets: Targets) -> tuple[Tensor, Tensor]:
        """Each RoI's label as one of the model's classes, and logits in which that class has all correct probability.

        Several of the model's classes can be correct for one RoI: all that map to its target's class, or for a
        background RoI, background and every class that the dataset lacks.
        """
        # Both are dataset classes, with -1 for background.
        class_of_roi = np.append(targets.classes, -1)[np.maximum(assigned, -1)]
        class_of_logit = np.append(self._classes.index, -1)
        correct = torch.from_numpy(class_of_roi[:, None] == class_of_logit).to(logits.device)

        correct_logits = logits.masked_fill(~correct, _MASKED_LOGIT)
        background_label = logits.shape[1] - 1
        labels = torch.where(correct[:, -1], background_label, correct_logits.argmax(1))
        total_correct = correct_logits.logsumexp(1, keepdim=True)
        merged_logits = logits.masked_fill(correct, _MASKED_LOGIT).scatter(1, labels[:, None], total_correct)
        return labels, merged_logits

    def _regression_loss(self, head: Any, priors: Tensor, deltas: Tensor, assigned: Array, targets: Targets) -> Array:
        """The head's box loss for each prior (an anchor or an RoI). It is 0 for those that are not positive."""
        loss = np.zeros(len(priors))
        positives = np.flatnonzero(assigned >= 0)
        if not len(positives):
            return loss
        predicted = deltas[positives]
        target = self._on_canvas(targets.xyxy[assigned[positives]])
        if head.reg_decoded_bbox:
            predicted = head.bbox_coder.decode(priors[positives], predicted)
        else:
            target = head.bbox_coder.encode(priors[positives], target)
        loss[positives] = _row_losses(head.loss_bbox, predicted, target)
        return loss

    def _assign(self, assigner: Any, priors: Tensor, targets: Targets) -> Array:
        from mmengine.structures import InstanceData

        boxes = self._on_canvas(targets.xyxy)
        ground_truth = InstanceData(bboxes=boxes, labels=boxes.new_zeros(len(boxes), dtype=torch.long))
        result = assigner.assign(InstanceData(priors=priors), ground_truth)
        # MMDetection counts targets from 1, with 0 for background and -1 for ignored.
        return result.gt_inds.cpu().numpy() - 1

    def _run_stage(self, index: int, rois: Tensor) -> _StageOutputs:
        count = len(rois)
        # Some heads cannot take an empty batch, so it gets one dummy row. A new first column is the image's index, 0.
        dummy_rows = 0 if count else 1
        batch = pad(rois, (1, 0, 0, dummy_rows))
        if is_cascade(self._network):
            outputs = self._network.roi_head._bbox_forward(index, self._features.levels, batch)
        else:
            outputs = self._network.roi_head._bbox_forward(self._features.levels, batch)
        return _StageOutputs(
            head=box_heads(self._network)[index],
            rois=rois,
            logits=outputs["cls_score"][:count],
            deltas=outputs["bbox_pred"][:count],
            pooled=outputs["bbox_feats"][:count],
        )

    def _refine(self, stage: _StageOutputs, classes: Tensor) -> Tensor:
        """Move each RoI by its deltas for the given class."""
        meta = {"img_shape": self._features.canvas_hw}
        return _with_area(stage.head.regress_by_class(stage.rois, classes, stage.deltas, meta))

    def _on_canvas(self, xyxy: Array) -> Tensor:
        return _with_area(self._anchors.new_tensor(xyxy * self._canvas_scale))

    def _in_pixels(self, boxes: Tensor) -> Array:
        return to_array(boxes) / self._canvas_scale


def _anchors(rpn: Any, features: FeatureMaps) -> tuple[Tensor, Tensor]:
    """The anchors of all levels, and whether each is far enough inside the image for training to use it."""
    from mmdet.models.task_modules import anchor_inside_flags

    grids = [scores.shape[-2:] for scores in features.scores]
    metas = [{"pad_shape": features.padded_hw}]
    (anchors_by_level,), (flags_by_level,) = rpn.get_anchors(grids, metas, features.levels[0].device)
    anchors = torch.cat(anchors_by_level)
    valid = anchor_inside_flags(anchors, torch.cat(flags_by_level), features.canvas_hw, rpn.train_cfg["allowed_border"])
    return anchors, valid


def _by_anchor(levels: Sequence[Tensor], columns: int) -> Tensor:
    """An RPN output of all levels as (anchors, columns), in the order of `_anchors`."""
    return torch.cat([level[0].permute(1, 2, 0).reshape(-1, columns) for level in levels])


def _assigners_and_configs(network: Any) -> list[tuple[Any, Any]]:
    """The assigner and the `train_cfg` of each stage."""
    roi_head = network.roi_head
    if is_cascade(network):
        return list(zip(roi_head.bbox_assigner, roi_head.train_cfg, strict=True))
    return [(roi_head.bbox_assigner, roi_head.train_cfg)]


def _deltas_for(stage: _StageOutputs, labels: Tensor) -> Tensor:
    """(RoIs, 4): each RoI's deltas for its label. Background has none, and gets the last class's, which go unused."""
    if stage.head.reg_class_agnostic:
        return stage.deltas
    classes = labels.clamp(max=stage.head.num_classes - 1)
    return stage.deltas.unflatten(1, (-1, 4))[torch.arange(len(labels)), classes]


def _classification_loss(head: Any, train_cfg: Any, logits: Tensor, labels: Tensor, assigned: Array) -> Array:
    if not len(logits):
        return np.zeros(0)
    loss = _row_losses(head.loss_cls, logits, labels)
    if train_cfg["pos_weight"] > 0:
        loss[assigned >= 0] *= train_cfg["pos_weight"]
    return loss * (assigned != IGNORED)


def _row_losses(loss_function: Any, predicted: Tensor, target: Tensor) -> Array:
    """One of MMDetection's losses, unreduced, and then summed within each row."""
    losses = loss_function(predicted, target, reduction_override="none")
    return to_array(losses.view(len(predicted), -1).sum(1))


def _with_area(boxes: Tensor) -> Tensor:
    bottom_right = torch.maximum(boxes[:, 2:], boxes[:, :2] + MIN_BOX_SIDE)
    return torch.cat([boxes[:, :2], bottom_right], dim=1)
