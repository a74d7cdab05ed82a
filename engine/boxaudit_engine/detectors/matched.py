"""A view for detectors that cannot be asked about a box: each box is matched to one of their outputs instead.

Shapes: Q outputs, N boxes, C classes.
"""

from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array, Size, best_match, iou, nms, sizes
from boxaudit_engine.detectors.recent import RecentResults
from boxaudit_engine.evidence import FirstStage, RoIPredictions, SecondStage, Targets

# A box takes on its output's classes and appearance with a weight that rises linearly with their IoU,
# from MIN_MATCH_WEIGHT at NEAR_IOU to 1 at MATCH_IOU. The least weight is above 0 so that classes keep their order.
NEAR_IOU = 0.15
MATCH_IOU = 0.5
MIN_MATCH_WEIGHT = 1e-3
# Matching prefers confident outputs. This is added to each one's foreground probability, so that a faint output
# on the box can still win over a confident one that barely touches it.
FOREGROUND_SMOOTHING = 0.05

# An output is a detection if it has this foreground probability, and survives NMS.
MIN_FOREGROUND = 0.02
DETECTION_NMS_IOU = 0.6

# Outputs above this IoU with a refined box are taken to be on the same object.
SAME_OBJECT_IOU = 0.3
# No edge is certain. Its spread is at least this many pixels, plus this share of the box's size.
MIN_SPREAD_PIXELS = 1
MIN_SPREAD_SHARE = 0.02
_EPSILON = 1e-9


class MatchedView:
    closer = None

    def __init__(self, size_wh: Size, xyxy: Array, probabilities: Array, appearance: Array) -> None:
        """Take the detector's outputs, of which there must be at least one. `probabilities` is (Q, C + 1)."""
        self.size_wh = size_wh
        self._xyxy = xyxy
        self._probabilities = probabilities
        self._appearance = appearance
        self._foreground = 1 - probabilities[:, -1]
        self._recent = RecentResults[RoIPredictions]()
        # Doubled, to allow for the cached predictions.
        self.nbytes = 2 * (xyxy.nbytes + probabilities.nbytes + appearance.nbytes)

    @cached_property
    def detections(self) -> RoIPredictions:
        outputs = np.flatnonzero(self._foreground >= MIN_FOREGROUND)
        candidates = self._predictions(self._xyxy[outputs], outputs, overlap=np.ones(len(outputs)))
        return candidates[nms(candidates.xyxy, candidates.confidence, DETECTION_NMS_IOU)]

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._recent.get(xyxy, self._match)

    def objectness(self, xyxy: Array) -> Array:
        return (iou(xyxy, self._xyxy) ** 2 * self._foreground).sum(1)

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        no_loss = np.full(len(self._xyxy), np.nan)
        outputs = FirstStage(xyxy=self._xyxy, objectness=self._foreground, cls_loss=no_loss, reg_loss=no_loss)
        return outputs[self._foreground >= min_objectness]

    def first_stage_of(self, targets: Targets) -> FirstStage:
        no_loss = np.full(len(targets), np.nan)
        objectness = self.objectness(targets.xyxy)
        return FirstStage(xyxy=targets.xyxy, objectness=objectness, cls_loss=no_loss, reg_loss=no_loss)

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """The losses are cross-entropy, and the L1 distance to the matched label's edges as shares of its size."""
        predictions = self.read(xyxy)
        best_target, best_iou = best_match(iou(predictions.refined, targets.xyxy))
        match = np.where(best_iou >= MATCH_IOU, best_target, -1)
        matched = match >= 0

        classes = np.full(len(predictions), -1)  # background is the last column
        classes[matched] = targets.classes[match[matched]]
        class_probability = predictions.probabilities[np.arange(len(predictions)), classes]
        cls_loss = -np.log(np.maximum(class_probability, _EPSILON))

        target_boxes = targets.xyxy[match[matched]]
        edge_errors = np.abs(predictions.refined[matched] - target_boxes) / np.tile(sizes(target_boxes), 2)
        reg_loss = np.zeros(len(predictions))
        reg_loss[matched] = edge_errors.sum(1)
        return SecondStage(
            xyxy=predictions.refined,
            probabilities=predictions.probabilities,
            match=match,
            cls_loss=cls_loss,
            reg_loss=reg_loss,
        )

    def _match(self, xyxy: Array) -> RoIPredictions:
        overlaps = iou(xyxy, self._xyxy)
        outputs = (overlaps**2 * (FOREGROUND_SMOOTHING + self._foreground)).argmax(1)
        return self._predictions(xyxy, outputs, overlap=overlaps[np.arange(len(xyxy)), outputs])

    def _predictions(self, xyxy: Array, outputs: Array, overlap: Array) -> RoIPredictions:
        """For N boxes, given the index of each one's matched output and its IoU with that output."""
        weight = np.clip((overlap - NEAR_IOU) / (MATCH_IOU - NEAR_IOU), MIN_MATCH_WEIGHT, 1)[:, None]
        probabilities = self._probabilities[outputs] * weight
        probabilities[:, -1:] += 1 - weight
        refined = np.where(overlap[:, None] > NEAR_IOU, self._xyxy[outputs], xyxy)
        return RoIPredictions(
            xyxy=xyxy,
            probabilities=probabilities,
            refined=refined,
            predicted_iou=overlap,
            spread=self._spread(refined),
            appearance=self._appearance[outputs] * weight,
        )

    def _spread(self, refined: Array) -> Array:
        """(N, 4): how far the outputs on each box's object disagree about its edges, as shares of its size."""
        votes = np.maximum(iou(refined, self._xyxy) - SAME_OBJECT_IOU, 0) * self._foreground + _EPSILON
        distances = np.abs(refined[:, None] - self._xyxy)
        mean_distance = np.einsum("nq,nqe->ne", votes, distances) / votes.sum(1, keepdims=True)
        edge_scales = np.tile(np.maximum(sizes(refined), 1), 2)
        return (mean_distance + MIN_SPREAD_PIXELS) / edge_scales + MIN_SPREAD_SHARE
