"""Which label each anchor and box answers to, and the four losses. Training and inspection share them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_engine.detectors.fitted.network import ANCHOR_SIZE, EDGE_UNIT, BoxOutputs, FeatureMaps, box_sizes
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED
from boxaudit_engine.evidence import Targets

# An anchor is positive within this share of a box's size from its centre, and ignored up to the second.
POSITIVE_RADIUS, IGNORED_RADIUS = 0.2, 0.33
MATCH_IOU = 0.5
BETA, EDGE_WEIGHT = 1 / 9, 0.5


@dataclass(frozen=True)
class TrainingTargets:
    """One image's labels on the canvas. `ignored` boxes are neither object nor background."""

    targets: Targets
    ignored: Array
    crowds: Array


def assign_anchors(anchors_xy: Array, targets: Targets) -> tuple[Array, Array]:
    """The assignment, and each target's nearest anchor, which is positive however small the target is."""
    assigned = np.full(len(anchors_xy), BACKGROUND)
    if not len(targets):
        return assigned, np.zeros(0, dtype=np.int64)
    radii = _radii(anchors_xy, targets.xyxy)
    least, nearest = radii.min(0), radii.argmin(1)
    assigned[least < IGNORED_RADIUS] = IGNORED
    positive = least < POSITIVE_RADIUS
    assigned[positive] = radii[:, positive].argmin(0)
    assigned[nearest] = np.arange(len(targets))
    return assigned, nearest


def ignored_anchors(anchors_xy: Array, lesson: TrainingTargets) -> Array:
    near = [_radii(anchors_xy, lesson.ignored) < IGNORED_RADIUS, _radii(anchors_xy, lesson.crowds) < 0.5]
    return np.count_nonzero(np.concatenate(near), axis=0) > 0


def _radii(points_xy: Array, xyxy: Array) -> Array:
    """(boxes, points): how far a point is from a box's centre, in box sizes."""
    centre, size = geometry.centres(xyxy).astype(np.float32), geometry.sizes(xyxy).astype(np.float32)
    across, down = (np.abs(points_xy[:, i] - centre[:, i, None]) / size[:, i, None] for i in (0, 1))
    return np.maximum(across, down)


class Matching(NamedTuple):
    assigned: Array
    nearest: Array
    overlap: Array


def assign_boxes(xyxy: Array, targets: Targets) -> Matching:
    nearest, overlap = geometry.best_match(geometry.iou(xyxy, targets.xyxy))
    return Matching(np.where(overlap >= MATCH_IOU, nearest, BACKGROUND), nearest, overlap)


def anchor_losses(scene: FeatureMaps, anchors: Array, assigned: Array, targets: Targets) -> tuple[Tensor, Tensor]:
    """Binary cross-entropy and smooth-L1 of the given anchors; `assigned` is theirs."""
    logits = scene.objectness_logits[anchors]
    tensor = logits.new_tensor
    cls = F.binary_cross_entropy_with_logits(logits, tensor(assigned >= 0), reduction="none")
    rows = np.flatnonzero(assigned >= 0)
    boxes = targets.xyxy[assigned[rows]]
    centre, size = tensor(geometry.centres(boxes)), tensor(geometry.sizes(boxes))
    wanted = torch.cat([(centre - scene.anchors_xy[anchors[rows]]) / size, (size / ANCHOR_SIZE).log()], dim=1)
    reg = torch.zeros_like(cls)
    reg[rows] = F.smooth_l1_loss(scene.anchor_deltas[anchors[rows]], wanted, beta=BETA, reduction="none").sum(1)
    return cls * tensor(assigned != IGNORED), reg


def edge_errors(outputs: BoxOutputs, xyxy: Tensor, assigned: Array, targets: Targets) -> Tensor:
    """(N, 4): how far each refined edge is from its target's, in EDGE_UNITs; 0 where there is none."""
    rows = np.flatnonzero(assigned >= 0)
    wanted = (xyxy.new_tensor(targets.xyxy[assigned[rows]]) - xyxy[rows]) / box_sizes(xyxy[rows]) / EDGE_UNIT
    errors = torch.zeros_like(outputs.edge_deltas)
    errors[rows] = outputs.edge_deltas[rows] - wanted
    return errors


def box_losses(outputs: BoxOutputs, assigned: Array, targets: Targets, errors: Tensor) -> tuple[Tensor, Tensor]:
    """Cross-entropy and smooth-L1 of each box."""
    classes = np.full(len(assigned), outputs.class_logits.shape[1] - 1)
    classes[assigned >= 0] = targets.classes[assigned[assigned >= 0]]
    cls = F.cross_entropy(outputs.class_logits, torch.from_numpy(classes).to(errors.device), reduction="none")
    reg = F.smooth_l1_loss(errors, torch.zeros_like(errors), beta=BETA, reduction="none").sum(1) * EDGE_WEIGHT
    return cls * cls.new_tensor(assigned != IGNORED), reg
