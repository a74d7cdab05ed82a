"""Assigns anchors and RoIs to targets, and computes the four losses. Training and inspection share them.

Shapes: A anchors, N RoIs, T targets. An assignment holds a target's index, or BACKGROUND, or IGNORED.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_engine.detectors.fitted.network import ANCHOR_SIZE, EDGE_UNIT, FeatureMaps, RoIOutputs, edge_scales
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED
from boxaudit_engine.evidence import Targets

# Centre sampling. An anchor is positive within POSITIVE_RADIUS of a box's centre, and ignored from there out to
# IGNORED_RADIUS. Radii are shares of the box's width or height, so CROWD_RADIUS covers a whole crowd.
POSITIVE_RADIUS = 0.2
IGNORED_RADIUS = 0.33
CROWD_RADIUS = 0.5
# An RoI is positive from this IoU with a target.
POSITIVE_IOU = 0.5
# The error at which the smooth L1 loss turns from quadratic to linear, as in Faster R-CNN's RPN.
SMOOTH_L1_BETA = 1 / 9
# The weight of the second stage's regression loss, against 1 for its classification loss.
ROI_REGRESSION_WEIGHT = 0.5


@dataclass(frozen=True)
class TrainingTargets:
    """One image's labels on the canvas. `ignored` and `crowds` are xyxy boxes of neither object nor background."""

    targets: Targets
    ignored: Array
    crowds: Array


class RoIMatches(NamedTuple):
    """For each RoI: its assignment, and the target that it overlaps most, however little, with that IoU."""

    assigned: Array
    best_target: Array
    best_iou: Array


def assign_anchors(anchors_xy: Array, targets: Targets) -> tuple[Array, Array]:
    """The (A,) assignment, and the (T,) anchors nearest the targets, which are positive however small a target is."""
    assigned = np.full(len(anchors_xy), BACKGROUND)
    if not len(targets):
        return assigned, np.zeros(0, dtype=np.int64)
    radii = _radii(anchors_xy, targets.xyxy)
    smallest_radius = radii.min(0)
    assigned[smallest_radius < IGNORED_RADIUS] = IGNORED
    positive = smallest_radius < POSITIVE_RADIUS
    assigned[positive] = radii[:, positive].argmin(0)
    nearest_anchors = radii.argmin(1)
    assigned[nearest_anchors] = np.arange(len(targets))
    return assigned, nearest_anchors


def ignored_anchors(anchors_xy: Array, labels: TrainingTargets) -> Array:
    """(A,): whether each anchor is near the centre of an ignored box, or inside a crowd."""
    on_ignored_box = (_radii(anchors_xy, labels.ignored) < IGNORED_RADIUS).any(0)
    in_crowd = (_radii(anchors_xy, labels.crowds) < CROWD_RADIUS).any(0)
    return np.logical_or(on_ignored_box, in_crowd)


def _radii(points_xy: Array, xyxy: Array) -> Array:
    """(boxes, points): the Chebyshev distance from each box's centre to each point, in units of the box's size."""
    centre = geometry.centres(xyxy).astype(np.float32)
    size = geometry.sizes(xyxy).astype(np.float32)
    x_distance = np.abs(points_xy[:, 0] - centre[:, 0, None]) / size[:, 0, None]
    y_distance = np.abs(points_xy[:, 1] - centre[:, 1, None]) / size[:, 1, None]
    return np.maximum(x_distance, y_distance)


def match_rois(rois: Array, targets: Targets) -> RoIMatches:
    best_target, best_iou = geometry.best_match(geometry.iou(rois, targets.xyxy))
    assigned = np.where(best_iou >= POSITIVE_IOU, best_target, BACKGROUND)
    return RoIMatches(assigned, best_target, best_iou)


def anchor_losses(features: FeatureMaps, anchors: Array, assigned: Array, targets: Targets) -> tuple[Tensor, Tensor]:
    """The binary cross-entropy and the smooth L1 loss of some anchors.

    `anchors` holds their indices, and `assigned` the assignment of those anchors alone.
    """
    logits = features.objectness_logits[anchors]
    cls_loss = F.binary_cross_entropy_with_logits(logits, logits.new_tensor(assigned >= 0), reduction="none")

    positives = np.flatnonzero(assigned >= 0)
    positive_anchors = anchors[positives]
    target_boxes = targets.xyxy[assigned[positives]]
    centre = logits.new_tensor(geometry.centres(target_boxes))
    size = logits.new_tensor(geometry.sizes(target_boxes))
    target_offsets = (centre - features.anchors_xy[positive_anchors]) / size
    target_deltas = torch.cat([target_offsets, (size / ANCHOR_SIZE).log()], dim=1)

    reg_loss = torch.zeros_like(cls_loss)
    reg_loss[positives] = _smooth_l1(features.anchor_deltas[positive_anchors], target_deltas)
    return cls_loss * logits.new_tensor(assigned != IGNORED), reg_loss


def edge_errors(outputs: RoIOutputs, rois: Tensor, assigned: Array, targets: Targets) -> Tensor:
    """(N, 4): how far each refined edge is from its target's, in EDGE_UNITs. It is 0 for an RoI with no target."""
    positives = np.flatnonzero(assigned >= 0)
    target_boxes = rois.new_tensor(targets.xyxy[assigned[positives]])
    target_deltas = (target_boxes - rois[positives]) / edge_scales(rois[positives]) / EDGE_UNIT
    errors = torch.zeros_like(outputs.edge_deltas)
    errors[positives] = outputs.edge_deltas[positives] - target_deltas
    return errors


def roi_losses(outputs: RoIOutputs, assigned: Array, targets: Targets, errors: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy of each RoI, and the smooth L1 loss of its `edge_errors`."""
    background_class = outputs.class_logits.shape[1] - 1
    positive = assigned >= 0
    classes = np.full(len(assigned), background_class)
    classes[positive] = targets.classes[assigned[positive]]
    cls_loss = F.cross_entropy(outputs.class_logits, torch.from_numpy(classes).to(errors.device), reduction="none")
    reg_loss = _smooth_l1(errors, torch.zeros_like(errors)) * ROI_REGRESSION_WEIGHT
    return cls_loss * cls_loss.new_tensor(assigned != IGNORED), reg_loss


def _smooth_l1(predicted: Tensor, target: Tensor) -> Tensor:
    """Summed over each row's four coordinates."""
    return F.smooth_l1_loss(predicted, target, beta=SMOOTH_L1_BETA, reduction="none").sum(1)
