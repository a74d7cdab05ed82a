"""Trains one head, on a crop of one image a step, from labels that are known to be partly wrong."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_engine.backbones.projection import Maps
from boxaudit_engine.detectors.fitted import objective
from boxaudit_engine.detectors.fitted.network import FeatureMaps, Head
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.detectors.fitted.optimiser import Optimiser
from boxaudit_engine.detectors.fitted.pseudo_labels import pseudo_label
from boxaudit_engine.detectors.fitted.sampling import random_crop, sample_rois
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED

# Training is short, and shorter where images are crowded: with more steps, a head starts to learn the errors.
EPOCHS = 6
MAX_OBJECTS_SEEN = 30_000
MIN_STEPS = 400
MAX_STEPS = 4000
FINE_TUNING_SHARE = 0.5
# Gradients are accumulated over this many steps.
STEPS_PER_UPDATE = 4
# The learning rate rises linearly over this share of the steps. It then holds, and at the end falls linearly to
# zero: with this slope, over the last two thirds.
WARM_UP_SHARE = 0.04
DECAY_SLOPE = 1.5
# The share of the steps after which the head trains on its own pseudo-labels.
PSEUDO_LABELS_FROM = 0.5

# The total loss weight of one object's positive anchors, against 1 for a background anchor.
OBJECT_WEIGHT = 8.0
# Loss weights, against 1 for each stage's classification loss. The first stage's regression counts double,
# because the second stage has to start from its boxes.
ANCHOR_REGRESSION_WEIGHT = 2
PREDICTED_IOU_WEIGHT = 6
SPREAD_WEIGHT = 0.4

# A background RoI is ignored above this IoU with an ignored box, or with more than this share of it inside a crowd.
IGNORED_IOU = 0.4
CROWD_INSIDE = 0.5
# From this IoU an RoI learns to regress to its target, even if it is classified as background.
# Misplaced labels are that far off, and the head must be able to refine them.
REGRESSION_IOU = 0.35


def step_count(labels_by_image: Sequence[TrainingTargets], fine_tuning: bool = False) -> int:
    steps = min(EPOCHS * len(labels_by_image), MAX_OBJECTS_SEEN / _mean_object_count(labels_by_image))
    steps = np.clip(steps, MIN_STEPS, MAX_STEPS)
    return int(steps * FINE_TUNING_SHARE if fine_tuning else steps)


def train(
    head: Head,
    maps_of: Callable[[int], Maps],
    labels_by_image: Sequence[TrainingTargets],
    seed: Sequence[int],
    fine_tuning: bool = False,
) -> Iterator[None]:
    """Train `head` in place, yielding after each step. `maps_of` takes an index into `labels_by_image`.

    With `fine_tuning`, training is shorter, and the labels are taken to be pseudo-labelled already.
    """
    rng = np.random.default_rng(seed)
    optimiser = Optimiser(head)
    image_count = len(labels_by_image)
    steps = step_count(labels_by_image, fine_tuning)
    mean_objects = _mean_object_count(labels_by_image)

    for step, image in enumerate(_image_order(image_count, steps, rng)):
        if step == int(PSEUDO_LABELS_FROM * steps) and not fine_tuning:
            views = (FittedView(head, maps_of(index)) for index in range(image_count))
            labels_by_image = pseudo_label(views, labels_by_image)

        maps, labels = random_crop(maps_of(image), labels_by_image[image], rng)
        features = head.first_stage(maps, dropout_rng=rng)
        loss = _first_stage_loss(features, labels, mean_objects) + _second_stage_loss(head, features, labels, rng)
        loss.backward()
        if (step + 1) % STEPS_PER_UPDATE == 0:
            optimiser.step(_learning_rate_factor(step, steps))
        yield


def _mean_object_count(labels_by_image: Sequence[TrainingTargets]) -> float:
    """The mean number of objects in an image, but at least 1."""
    counts = [len(labels.targets) for labels in labels_by_image]
    return max(float(np.mean(counts)), 1)


def _image_order(image_count: int, steps: int, rng: np.random.Generator) -> list[int]:
    """The image of each step, shuffled anew for each epoch."""
    epochs = [rng.permutation(image_count) for _ in range(math.ceil(steps / image_count))]
    return np.concatenate(epochs)[:steps].tolist()


def _learning_rate_factor(step: int, steps: int) -> float:
    warm_up = (step + 1) / (WARM_UP_SHARE * steps)
    decay = DECAY_SLOPE * (1 - step / steps)
    return min(warm_up, 1, decay)


def _first_stage_loss(features: FeatureMaps, labels: TrainingTargets, mean_objects: float) -> Tensor:
    anchors_xy = features.anchors_xy.cpu().numpy()
    assigned, _ = objective.assign_anchors(anchors_xy, labels.targets)
    assigned[(assigned == BACKGROUND) & objective.ignored_anchors(anchors_xy, labels)] = IGNORED
    all_anchors = np.arange(len(assigned))
    cls_loss, reg_loss = objective.anchor_losses(features, all_anchors, assigned, labels.targets)

    # An object's weight is shared among its positive anchors, so that small objects count as much as large ones.
    positive = assigned >= 0
    anchors_per_target = np.bincount(assigned[positive])
    weights = np.ones(len(assigned))
    weights[positive] = OBJECT_WEIGHT / anchors_per_target[assigned[positive]]
    total = ((cls_loss + ANCHOR_REGRESSION_WEIGHT * reg_loss) * cls_loss.new_tensor(weights)).sum()

    # Averaging with the dataset's mean keeps a crop with few objects, or none, from getting an outsize loss.
    object_count = (mean_objects + len(labels.targets)) / 2
    return total / (OBJECT_WEIGHT * object_count)


def _second_stage_loss(head: Head, features: FeatureMaps, labels: TrainingTargets, rng: np.random.Generator) -> Tensor:
    rois = sample_rois(features, labels.targets, rng)
    xyxy = rois.cpu().numpy()
    assigned, best_target, best_iou = objective.match_rois(xyxy, labels.targets)
    assigned[(assigned == BACKGROUND) & _in_ignored_region(xyxy, labels)] = IGNORED
    regressed = (best_iou >= REGRESSION_IOU) & (assigned != IGNORED)
    regression_targets = np.where(regressed, best_target, BACKGROUND)

    outputs = head.second_stage(features, rois)
    errors = objective.edge_errors(outputs, rois, regression_targets, labels.targets)
    cls_loss, reg_loss = objective.roi_losses(outputs, assigned, labels.targets, errors)
    iou_loss = F.binary_cross_entropy_with_logits(outputs.iou_logits, rois.new_tensor(best_iou), reduction="none")
    # The negative log-likelihood of the errors under a Laplace distribution whose scale is the spread.
    spread_loss = (errors.detach().abs() * (-outputs.log_spread).exp() + outputs.log_spread).mean(1)

    localisation_loss = reg_loss + PREDICTED_IOU_WEIGHT * iou_loss + SPREAD_WEIGHT * spread_loss
    return cls_loss.mean() + (localisation_loss * rois.new_tensor(regressed)).mean()


def _in_ignored_region(xyxy: Array, labels: TrainingTargets) -> Array:
    on_ignored_box = (geometry.iou(xyxy, labels.ignored) > IGNORED_IOU).any(1)
    in_crowd = (geometry.ioa(xyxy, labels.crowds) > CROWD_INSIDE).any(1)
    return np.logical_or(on_ignored_box, in_crowd)
