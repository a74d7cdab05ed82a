"""What one training step sees: a random crop of an image's maps, and a sample of RoIs in that crop."""

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import nms

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_engine.backbones.canvas import CELL
from boxaudit_engine.backbones.projection import Maps
from boxaudit_engine.detectors.fitted.network import FeatureMaps
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.evidence import Targets

# A crop has this share of each side of the canvas, within these bounds in cells, unless its object needs more.
CROP_SHARE = 0.7
MIN_CROP_CELLS = 12
MAX_CROP_CELLS = 24
# The cells that a crop keeps on each side of its object.
CROP_MARGIN_CELLS = 1
# An object that a crop cuts stays a target if more than this share of it is visible, as at an image's edge.
MIN_VISIBLE = 0.2

# RoIs from the first stage: the proposals of highest objectness, before and after NMS.
PRE_NMS_PROPOSALS = 400
POST_NMS_PROPOSALS = 24
PROPOSAL_NMS_IOU = 0.6
# RoIs from the labels. Each gets Gaussian noise on its edges, whose standard deviation is a share of its size
# drawn from this range.
JITTERS_PER_LABEL = 6
MAX_JITTERS = 44
JITTER_STD_RANGE = (0.03, 0.25)
# RoIs anywhere. The log of half the side is drawn from this range, which gives sides of 9 to 180 pixels.
# Noise on the log of the width and of the height then varies the aspect ratio.
RANDOM_BOXES = 6
RANDOM_LOG_HALF_SIDE_RANGE = (1.5, 4.5)
RANDOM_LOG_SIDE_STD = 0.3


def random_crop(maps: Maps, labels: TrainingTargets, rng: np.random.Generator) -> tuple[Maps, TrainingTargets]:
    """A part of the image that holds one of its objects whole, and the labels in that part's coordinates."""
    grid_height, grid_width = maps["coarse"].shape[:2]
    origin_xy, size_wh = _choose_crop(np.array([grid_width, grid_height]), labels.targets.xyxy, rng)

    cropped_maps = {}
    for level, values in maps.items():
        per_cell = values.shape[1] // grid_width
        x1, y1 = origin_xy * per_cell
        x2, y2 = (origin_xy + size_wh) * per_cell
        cropped_maps[level] = values[y1:y2, x1:x2]
    return cropped_maps, crop_labels(labels, origin_xy * CELL, size_wh * CELL)


def _choose_crop(grid_wh: Array, boxes: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """The origin and size, in cells, of a crop around one of the boxes, or around a point if there are none."""
    if len(boxes):
        focus = boxes[rng.integers(len(boxes))] / CELL
    else:
        point_xy = rng.uniform(0, grid_wh)
        focus = np.tile(point_xy, 2)
    focus_start = np.maximum(np.floor(focus[:2]) - CROP_MARGIN_CELLS, 0)
    focus_end = np.minimum(np.ceil(focus[2:]) + CROP_MARGIN_CELLS, grid_wh)

    size_wh = np.clip(CROP_SHARE * grid_wh, MIN_CROP_CELLS, MAX_CROP_CELLS)
    size_wh = np.maximum(focus_end - focus_start, size_wh)
    size_wh = np.minimum(size_wh, grid_wh).astype(int)
    # Drawn past the edges and then pushed back in, so that the image's borders are seen as often as its middle.
    origin_xy = rng.integers(focus_end - size_wh, focus_start + 1)
    return np.clip(origin_xy, 0, grid_wh - size_wh), size_wh


def crop_labels(labels: TrainingTargets, origin_xy: Array, size_wh: Array) -> TrainingTargets:
    """The labels in a crop's coordinates. Its origin and size are in canvas pixels."""

    def crop(xyxy: Array) -> tuple[Array, Array]:
        """The boxes in the crop's coordinates, and the visible share of each."""
        clipped = geometry.clip(xyxy - np.tile(origin_xy, 2), tuple(size_wh))
        return clipped, geometry.area(clipped) / geometry.area(xyxy)

    boxes, visible = crop(labels.targets.xyxy)
    ignored, ignored_visible = crop(labels.ignored)
    crowds, crowds_visible = crop(labels.crowds)
    kept = visible > MIN_VISIBLE
    slivers = boxes[(visible > 0) & ~kept]
    return TrainingTargets(
        targets=Targets(boxes, labels.targets.classes)[kept],
        ignored=np.concatenate([ignored[ignored_visible > 0], slivers]),
        crowds=crowds[crowds_visible > 0],
    )


def sample_rois(features: FeatureMaps, targets: Targets, rng: np.random.Generator) -> Tensor:
    """(N, 4): the head's own proposals, the labels jittered a little or a lot, and boxes anywhere."""
    proposals = _best_proposals(features)
    jittered = _jittered_labels(targets.xyxy, rng)
    anywhere = _random_boxes(features.canvas_wh, rng)
    generated = proposals.new_tensor(np.concatenate([jittered, anywhere]))
    return torch.cat([proposals, features.clip(generated)])


def _best_proposals(features: FeatureMaps) -> Tensor:
    proposals = features.proposals()
    scores, anchors = features.objectness_logits.detach().topk(min(PRE_NMS_PROPOSALS, len(proposals)))
    proposals = proposals[anchors]
    kept = nms(proposals, scores, PROPOSAL_NMS_IOU)
    return proposals[kept[:POST_NMS_PROPOSALS]]


def _jittered_labels(xyxy: Array, rng: np.random.Generator) -> Array:
    count = min(JITTERS_PER_LABEL * len(xyxy), MAX_JITTERS)
    # Cycling through a permutation gives every label the same number of copies, give or take one.
    copies = xyxy[np.resize(rng.permutation(len(xyxy)), count)]
    noise = rng.normal(size=(count, 4))
    noise_std = rng.uniform(*JITTER_STD_RANGE, size=(count, 1))
    return copies + noise * noise_std * np.tile(geometry.sizes(copies), 2)


def _random_boxes(canvas_wh: tuple[int, int], rng: np.random.Generator) -> Array:
    centre = rng.uniform(0, canvas_wh, size=(RANDOM_BOXES, 2))
    log_half_side = rng.uniform(*RANDOM_LOG_HALF_SIDE_RANGE, size=(RANDOM_BOXES, 1))
    log_stretch = rng.normal(0, RANDOM_LOG_SIDE_STD, size=(RANDOM_BOXES, 2))
    half_size = np.exp(log_half_side + log_stretch)
    return np.hstack([centre - half_size, centre + half_size])
