"""One head: a neck, a dense first stage with one anchor a cell, and a second stage on pooled RoIs.

Shapes: A anchors (stride-8 cells, row by row), N RoIs, C classes. Maps are (height, width, channels).
Boxes are xyxy on the canvas, and a box's four edges come in that order: left, top, right, bottom.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxaudit_engine.backbones.canvas import CELL
from boxaudit_engine.backbones.projection import Maps
from boxaudit_engine.backbones.spec import LEVELS

MIDDLE_STRIDE = CELL // 2
FINE_STRIDE = CELL // 4

# Channels: of the neck at the coarse and the middle stride, of the maps that RoIs are pooled from,
# of the network that reads one edge, and of the layers that read a whole RoI.
COARSE_WIDTH = 96
NECK_WIDTH = 64
POOLED_WIDTH = 40
EDGE_WIDTH = 96
ROI_WIDTH = 256
# The share of the coarse map's values that is dropped in training.
DROPOUT = 0.3

# The side of the one square anchor, in pixels.
ANCHOR_SIZE = 40.0
# The log of a proposal's size over its anchor's is held in this range: from 2 to about 2,200 pixels.
LOG_SCALE_RANGE = (-3, 4)
# Objectness starts at about 0.05. Most anchors are background, and this prior saves learning that first.
OBJECTNESS_PRIOR_LOGIT = -3

# An RoI's outline: a grid of OUTLINE_POINTS x OUTLINE_POINTS samples, each reduced to OUTLINE_CHANNELS numbers.
OUTLINE_POINTS = 10
OUTLINE_CHANNELS = 6
# The grid is this many times the RoI's size, so that an object's edge is in view when the RoI has missed it.
OUTLINE_EXTENT = 1.4
# An RoI's appearance: the mean of a smaller grid on the coarse map, which stays clear of the RoI's border.
APPEARANCE_POINTS = 3
APPEARANCE_EXTENT = 0.75

# An edge delta of 1 moves an edge by EDGE_UNIT of its box's width or height.
# One pass moves it by MAX_EDGE_MOVE of that at most.
EDGE_UNIT = 0.1
MAX_EDGE_MOVE = 0.8
# An edge delta is a weighted sum of two estimates: one from the whole RoI, and one from the edge network.
ROI_DELTA_GAIN = 0.3
EDGE_DELTA_GAIN = 2


@dataclass(frozen=True)
class FeatureMaps:
    """One image after the neck and the first stage."""

    coarse: Tensor
    middle: Tensor
    fine: Tensor
    # (A, 2): the anchors' centres.
    anchors_xy: Tensor
    # (A,)
    objectness_logits: Tensor
    # (A, 4): the offset of the centre as a share of the proposal's size, and the log of that size over ANCHOR_SIZE.
    anchor_deltas: Tensor

    @property
    def canvas_wh(self) -> tuple[int, int]:
        return self.coarse.shape[1] * CELL, self.coarse.shape[0] * CELL

    def proposals(self) -> Tensor:
        """(A, 4): each anchor's decoded box."""
        deltas = self.anchor_deltas.detach()
        size = ANCHOR_SIZE * deltas[:, 2:].clamp(*LOG_SCALE_RANGE).exp()
        centre = self.anchors_xy + deltas[:, :2] * size
        return self.clip(torch.cat([centre - size / 2, centre + size / 2], dim=1))

    def clip(self, xyxy: Tensor) -> Tensor:
        """Clip boxes to the canvas, leaving each at least one pixel wide and high."""
        limit = xyxy.new_tensor(self.canvas_wh)
        top_left = torch.minimum(xyxy[:, :2].clamp(min=0), limit - 1)
        bottom_right = torch.minimum(torch.maximum(xyxy[:, 2:], top_left + 1), limit)
        return torch.cat([top_left, bottom_right], dim=1)


class RoIOutputs(NamedTuple):
    """What the second stage puts out."""

    # (N, C + 1), with background last.
    class_logits: Tensor
    # (N, 4), in EDGE_UNITs.
    edge_deltas: Tensor
    # (N,): the logit of the IoU that the RoI is predicted to have with its object.
    iou_logits: Tensor
    # (N, 4): the log of each refined edge's expected error, in EDGE_UNITs.
    log_spread: Tensor
    # (N, coarse channels)
    appearance: Tensor


def edge_scales(xyxy: Tensor) -> Tensor:
    """(N, 4): width, height, width, height. Each edge's moves are measured against these."""
    return (xyxy[:, 2:] - xyxy[:, :2]).repeat(1, 2)


def refine(xyxy: Tensor, edge_deltas: Tensor) -> Tensor:
    moves = (edge_deltas.detach() * EDGE_UNIT).clamp(-MAX_EDGE_MOVE, MAX_EDGE_MOVE)
    return xyxy + moves * edge_scales(xyxy)


def roi_pool(values: Tensor, stride: int, xyxy: Tensor, points: int, extent: float) -> Tensor:
    """Sample a map bilinearly on a grid over each RoI, as RoIAlign does with one sample a bin.

    It is written as one `embedding_bag`, whose gradient is several times quicker on a CPU than RoIAlign's.

    Args:
        values: The map, whose cells are `stride` pixels apart.
        points: The number of samples along each side of the grid.
        extent: The size of the grid, as a multiple of the RoI's.

    Returns:
        (N, points * points, channels). Samples that fall off the map are zero.
    """
    height, width, channels = values.shape
    offsets = ((torch.arange(points, device=xyxy.device) + 0.5) / points - 0.5) * extent
    centre = (xyxy[:, :2] + xyxy[:, 2:]) / 2
    size = xyxy[:, 2:] - xyxy[:, :2]
    # (N, xy, points), in cells, with cell centres at whole numbers.
    position = (centre[:, :, None] + size[:, :, None] * offsets) / stride - 0.5

    # (N, xy, points, 2): along each axis, the cell on either side of a sample, and its weight.
    cell = torch.stack([position.floor(), position.floor() + 1], dim=3)
    last_cell = xyxy.new_tensor([width - 1, height - 1])[:, None, None]
    on_map = (cell >= 0) & (cell <= last_cell)
    axis_weight = (1 - (cell - position[..., None]).abs()) * on_map
    cell = torch.minimum(cell.clamp(min=0), last_cell).long()

    # (N, points, points, 2, 2): the four cells around each sample.
    flat_index = cell[:, 1, :, None, :, None] * width + cell[:, 0, None, :, None, :]
    weight = axis_weight[:, 1, :, None, :, None] * axis_weight[:, 0, None, :, None, :]
    sampled = F.embedding_bag(
        flat_index.reshape(-1, 4), values.reshape(-1, channels), per_sample_weights=weight.reshape(-1, 4), mode="sum"
    )
    return sampled.view(len(xyxy), points * points, channels)


class Head(nn.Module):
    """Stored models load their weights by the names of these layers, so the names cannot change."""

    def __init__(self, classes: int, channels: Mapping[str, int]) -> None:
        """`channels` gives the number of channels in each level's projected map."""
        super().__init__()
        # The neck. Each coarse cell gives four middle cells, since a patch's token knows what lies in its corners.
        self.coarse_in = nn.Linear(channels["coarse"], COARSE_WIDTH)
        self.coarse_mix = nn.Conv2d(COARSE_WIDTH, COARSE_WIDTH, 3, padding=1)
        self.coarse_up = nn.Linear(COARSE_WIDTH, 4 * NECK_WIDTH)
        self.middle_in = nn.Linear(channels["middle"], NECK_WIDTH)
        self.middle_mix = nn.Conv2d(NECK_WIDTH, NECK_WIDTH, 3, padding=1)

        # The first stage: an objectness logit and four deltas for each anchor.
        self.dense = nn.Sequential(nn.Linear(NECK_WIDTH, NECK_WIDTH), nn.ReLU(), nn.Linear(NECK_WIDTH, 1 + 4))

        # An RoI's outline.
        self.to_pool = nn.Linear(NECK_WIDTH, POOLED_WIDTH)
        self.fine_in = nn.Linear(channels["fine"], POOLED_WIDTH)
        self.query = nn.Linear(POOLED_WIDTH, 2 * POOLED_WIDTH)
        self.to_outline = nn.Linear(POOLED_WIDTH, OUTLINE_CHANNELS)

        # The edge network: how far inwards one edge should move, and the log of its spread.
        outline_size = OUTLINE_POINTS * OUTLINE_POINTS * OUTLINE_CHANNELS
        self.edge = nn.Sequential(
            nn.Linear(outline_size, EDGE_WIDTH), nn.ReLU(), nn.Linear(EDGE_WIDTH, EDGE_WIDTH), nn.ReLU()
        )
        self.edge_out = nn.Linear(EDGE_WIDTH, 2)

        # The whole RoI. Its content is its appearance, and the logs of its width and height.
        content_size = channels["coarse"] + 2
        self.outline_in = nn.Linear(outline_size, ROI_WIDTH)
        self.edge_in = nn.Linear(EDGE_WIDTH, ROI_WIDTH)
        self.content_in = nn.Linear(content_size, ROI_WIDTH)
        self.box_mix = nn.Sequential(nn.LayerNorm(ROI_WIDTH), nn.ReLU(), nn.Linear(ROI_WIDTH, ROI_WIDTH), nn.ReLU())
        # Four edge deltas, the predicted IoU's logit, and four log spreads.
        self.box_out = nn.Linear(ROI_WIDTH, 4 + 1 + 4)
        self.class_out = nn.Linear(ROI_WIDTH, classes + 1)
        self.content_out = nn.Linear(content_size, classes + 1)
        self.to(memory_format=torch.channels_last)

    def first_stage(self, maps: Maps, dropout_rng: np.random.Generator | None = None) -> FeatureMaps:
        """Run the neck and the first stage on one image. Dropout is applied only if it is given a generator."""
        device = self.box_out.weight.device
        coarse, middle, fine = (torch.from_numpy(maps[level]).to(device).float() for level in LEVELS)
        if dropout_rng is not None:
            coarse = _dropout(coarse, dropout_rng)
        neck = self._neck(coarse, middle)
        outputs = self.dense(neck).view(-1, 1 + 4)
        return FeatureMaps(
            coarse=coarse,
            middle=self.to_pool(neck),
            fine=fine,
            anchors_xy=_anchor_centres(neck),
            objectness_logits=outputs[:, 0] + OBJECTNESS_PRIOR_LOGIT,
            anchor_deltas=outputs[:, 1:],
        )

    def second_stage(self, features: FeatureMaps, rois: Tensor) -> RoIOutputs:
        """Classify and refine the (N, 4) RoIs."""
        outline = self._outline(features, rois)
        edges = self._edge_features(outline)
        inward_moves, edge_log_spread = self.edge_out(edges).unbind(2)

        appearance = roi_pool(features.coarse, CELL, rois, APPEARANCE_POINTS, APPEARANCE_EXTENT).mean(1)
        log_size = (edge_scales(rois)[:, :2] / ANCHOR_SIZE).log()
        content = torch.cat([appearance, log_size], dim=1)
        hidden = self.content_in(content) + self.outline_in(outline.flatten(1)) + self.edge_in(edges.mean(1))
        hidden = self.box_mix(hidden)
        outputs = self.box_out(hidden)

        # Inwards is towards larger coordinates for the left and top edges, and towards smaller ones for the others.
        gains = inward_moves.new_tensor([EDGE_DELTA_GAIN, EDGE_DELTA_GAIN, -EDGE_DELTA_GAIN, -EDGE_DELTA_GAIN])
        edge_deltas = ROI_DELTA_GAIN * outputs[:, :4] + inward_moves * gains
        return RoIOutputs(
            class_logits=self.class_out(hidden) + self.content_out(content),
            edge_deltas=edge_deltas,
            iou_logits=outputs[:, 4],
            log_spread=outputs[:, 5:] + edge_log_spread,
            appearance=content[:, :-2],
        )

    def _neck(self, coarse: Tensor, middle: Tensor) -> Tensor:
        """Upsample the coarse map by a pixel shuffle, and merge it with the middle map."""
        height, width, _ = coarse.shape
        x = _residual_block(self.coarse_mix, self.coarse_in(coarse))
        x = self.coarse_up(x).view(height, width, 2, 2, NECK_WIDTH)
        x = x.transpose(1, 2).reshape(2 * height, 2 * width, NECK_WIDTH)
        return _residual_block(self.middle_mix, x + self.middle_in(middle))

    def _outline(self, features: FeatureMaps, rois: Tensor) -> Tensor:
        """(N, OUTLINE_POINTS, OUTLINE_POINTS, OUTLINE_CHANNELS): samples in and around each RoI.

        The RoI's centre scales and shifts every sample (FiLM), so a sample can tell whether it is on the same object.
        """
        fine = self.fine_in(roi_pool(features.fine, FINE_STRIDE, rois, OUTLINE_POINTS, OUTLINE_EXTENT))
        middle = roi_pool(features.middle, MIDDLE_STRIDE, rois, OUTLINE_POINTS, OUTLINE_EXTENT)
        samples = (middle + fine).unflatten(1, (OUTLINE_POINTS, OUTLINE_POINTS))

        margin = OUTLINE_POINTS // 3
        centre = samples[:, margin:-margin, margin:-margin].mean((1, 2), keepdim=True)
        gain, shift = self.query(centre).chunk(2, dim=3)
        modulated = torch.addcmul(shift, samples, 1 + gain)
        return self.to_outline(F.relu(modulated))

    def _edge_features(self, outline: Tensor) -> Tensor:
        """(N, 4, EDGE_WIDTH). One network reads all four edges, and so gets four times the examples.

        For each edge, the outline is transposed or flipped so that the edge is on the left.
        """
        transposed = outline.transpose(1, 2)
        by_edge = torch.stack([outline, transposed, outline.flip(2), transposed.flip(2)], dim=1)
        return self.edge(by_edge.flatten(2))


def _dropout(values: Tensor, rng: np.random.Generator) -> Tensor:
    """Dropout from the caller's generator. Heads train on threads, which would share torch's global one."""
    random_bytes = rng.integers(256, size=values.shape, dtype=np.uint8)
    kept = torch.from_numpy(random_bytes >= 256 * DROPOUT).to(values.device)
    return values * kept / (1 - DROPOUT)


def _anchor_centres(neck: Tensor) -> Tensor:
    height, width, _ = neck.shape
    cells_yx = torch.cartesian_prod(torch.arange(height), torch.arange(width))
    cells_xy = cells_yx.flip(1).to(neck.device)
    return (cells_xy + 0.5) * MIDDLE_STRIDE


def _residual_block(conv: nn.Conv2d, x: Tensor) -> Tensor:
    channels_first = F.relu(x)[None].permute(0, 3, 1, 2)
    residual = conv(channels_first)[0].permute(1, 2, 0)
    return F.relu(F.layer_norm(x + residual, x.shape[-1:]))
