"""One head: a neck, a dense first stage with one anchor a cell, and a second stage on pooled boxes.

Shapes: A anchors (stride-8 cells, row by row), N boxes, C classes. Boxes are xyxy on the canvas.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from boxaudit_engine.backbones.features import CELL, CHANNELS, Maps

STRIDE = CELL // 2
ANCHOR_SIZE = 40.0
WIDTH, COARSE_WIDTH, POOLED_WIDTH, EDGE_WIDTH, HIDDEN = 64, 96, 40, 96, 256
# Each box is sampled on POOL x POOL points, and each point is reduced to a few numbers: its outline.
POOL, OUTLINE_CHANNELS = 10, 6
DROPOUT = 0.3
# A box is pooled with a margin, so that an object's edge is in view when the box has missed it.
CONTEXT = 1.4
# An edge moves by this share of the box's size for each unit that the second stage puts out.
EDGE_UNIT = 0.1


@dataclass(frozen=True)
class FeatureMaps:
    """One image after the neck and the first stage."""

    coarse: Tensor
    middle: Tensor
    fine: Tensor
    anchors_xy: Tensor
    objectness_logits: Tensor
    anchor_deltas: Tensor

    @property
    def canvas_wh(self) -> tuple[int, int]:
        return self.coarse.shape[1] * CELL, self.coarse.shape[0] * CELL

    def proposals(self) -> Tensor:
        deltas = self.anchor_deltas.detach()
        size = ANCHOR_SIZE * deltas[:, 2:].clamp(-3, 4).exp()
        centre = self.anchors_xy + deltas[:, :2] * size
        return self.clip(torch.cat([centre - size / 2, centre + size / 2], dim=1))

    def clip(self, xyxy: Tensor) -> Tensor:
        """Onto the canvas, and at least one pixel wide and high."""
        limit = xyxy.new_tensor(self.canvas_wh)
        start = torch.minimum(xyxy[:, :2].clamp(min=0), limit - 1)
        return torch.cat([start, torch.minimum(torch.maximum(xyxy[:, 2:], start + 1), limit)], dim=1)


class BoxOutputs(NamedTuple):
    class_logits: Tensor
    edge_deltas: Tensor
    fit_logits: Tensor
    log_spread: Tensor
    content: Tensor


def box_sizes(xyxy: Tensor) -> Tensor:
    """Width, height, width, height: the scale of each of a box's four edges."""
    return (xyxy[:, 2:] - xyxy[:, :2]).repeat(1, 2)


def refine(xyxy: Tensor, edge_deltas: Tensor) -> Tensor:
    return xyxy + (edge_deltas.detach() * EDGE_UNIT).clamp(-0.8, 0.8) * box_sizes(xyxy)


def pool(values: Tensor, stride: int, xyxy: Tensor, points: int, context: float) -> Tensor:
    """(N, points * points, channels), sampled bilinearly on a grid over each box. Zero off the map.

    As one `embedding_bag`, whose gradient is several times quicker on a CPU than RoIAlign's.
    """
    height, width, channels = values.shape
    steps = ((torch.arange(points, device=xyxy.device) + 0.5) / points - 0.5) * context
    centre, size = (xyxy[:, :2] + xyxy[:, 2:]) / 2, xyxy[:, 2:] - xyxy[:, :2]
    at = (centre[:, :, None] + size[:, :, None] * steps) / stride - 0.5
    cell = torch.stack([at.floor(), at.floor() + 1], dim=3)
    last = xyxy.new_tensor([width - 1, height - 1])[:, None, None]
    weight = (1 - (cell - at[..., None]).abs()) * ((cell >= 0) & (cell <= last))
    cell = torch.minimum(cell.clamp(min=0), last).long()
    index = cell[:, 1, :, None, :, None] * width + cell[:, 0, None, :, None, :]
    weights = weight[:, 1, :, None, :, None] * weight[:, 0, None, :, None, :]
    sampled = F.embedding_bag(
        index.reshape(-1, 4), values.reshape(-1, channels), per_sample_weights=weights.reshape(-1, 4), mode="sum"
    )
    return sampled.view(len(xyxy), points * points, channels)


class Head(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.coarse_in = nn.Linear(CHANNELS["coarse"], COARSE_WIDTH)
        self.coarse_mix = nn.Conv2d(COARSE_WIDTH, COARSE_WIDTH, 3, padding=1)
        # Four outputs for each coarse cell, since a patch's token knows what lies in each of its corners.
        self.coarse_up = nn.Linear(COARSE_WIDTH, 4 * WIDTH)
        self.middle_in = nn.Linear(CHANNELS["middle"], WIDTH)
        self.middle_mix = nn.Conv2d(WIDTH, WIDTH, 3, padding=1)
        self.dense = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 5))
        self.to_pool = nn.Linear(WIDTH, POOLED_WIDTH)

        outline, content = POOL * POOL * OUTLINE_CHANNELS, CHANNELS["coarse"] + 2
        self.fine_in = nn.Linear(CHANNELS["fine"], POOLED_WIDTH)
        self.query = nn.Linear(POOLED_WIDTH, 2 * POOLED_WIDTH)
        self.to_outline = nn.Linear(POOLED_WIDTH, OUTLINE_CHANNELS)
        self.edge = nn.Sequential(
            nn.Linear(outline, EDGE_WIDTH), nn.ReLU(), nn.Linear(EDGE_WIDTH, EDGE_WIDTH), nn.ReLU()
        )
        self.edge_out = nn.Linear(EDGE_WIDTH, 2)
        self.outline_in = nn.Linear(outline, HIDDEN)
        self.edge_in = nn.Linear(EDGE_WIDTH, HIDDEN)
        self.content_in = nn.Linear(content, HIDDEN)
        self.box_mix = nn.Sequential(nn.LayerNorm(HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN), nn.ReLU())
        self.box_out = nn.Linear(HIDDEN, 4 + 1 + 4)
        self.class_out = nn.Linear(HIDDEN, classes + 1)
        self.content_out = nn.Linear(content, classes + 1)
        self.to(memory_format=torch.channels_last)

    def scene(self, maps: Maps, dropout: np.random.Generator | None = None) -> FeatureMaps:
        device = self.box_out.weight.device
        coarse, middle, fine = (torch.from_numpy(maps[level]).to(device).float() for level in CHANNELS)
        if dropout:
            kept = dropout.integers(256, size=coarse.shape, dtype=np.uint8) >= 256 * DROPOUT
            coarse = coarse * torch.from_numpy(kept).to(device) / (1 - DROPOUT)
        h, w, _ = coarse.shape
        x = _residual(self.coarse_mix, self.coarse_in(coarse))
        x = self.coarse_up(x).view(h, w, 2, 2, WIDTH).transpose(1, 2).reshape(2 * h, 2 * w, WIDTH)
        x = _residual(self.middle_mix, x + self.middle_in(middle))
        dense = self.dense(x).view(-1, 5)
        anchors = torch.cartesian_prod(torch.arange(2 * h), torch.arange(2 * w)).flip(1).to(device)
        # Most cells are background, and starting from that spares the first steps.
        return FeatureMaps(coarse, self.to_pool(x), fine, (anchors + 0.5) * STRIDE, dense[:, 0] - 3, dense[:, 1:])

    def boxes(self, scene: FeatureMaps, xyxy: Tensor) -> BoxOutputs:
        outline = self._outline(scene, xyxy)
        # One small network reads all four edges, each turned to the left, and so gets four times the examples.
        turned = outline.transpose(1, 2)
        edges = self.edge(torch.stack([outline, turned, outline.flip(2), turned.flip(2)], dim=1).flatten(2))
        inwards, log_spread = self.edge_out(edges).unbind(2)

        size = (box_sizes(xyxy)[:, :2] / ANCHOR_SIZE).log()
        content = torch.cat([pool(scene.coarse, CELL, xyxy, 3, 0.75).mean(1), size], dim=1)
        whole = self.box_mix(
            self.content_in(content) + self.outline_in(outline.flatten(1)) + self.edge_in(edges.mean(1))
        )
        out = self.box_out(whole)
        deltas = 0.3 * out[:, :4] + inwards * inwards.new_tensor([2, 2, -2, -2])
        return BoxOutputs(
            self.class_out(whole) + self.content_out(content),
            deltas,
            out[:, 4],
            out[:, 5:] + log_spread,
            content[:, :-2],
        )

    def _outline(self, scene: FeatureMaps, xyxy: Tensor) -> Tensor:
        """(N, POOL, POOL, OUTLINE_CHANNELS): each point around a box, compared with what is in the box's middle."""
        fine = self.fine_in(pool(scene.fine, STRIDE // 2, xyxy, POOL, CONTEXT))
        points = (pool(scene.middle, STRIDE, xyxy, POOL, CONTEXT) + fine).unflatten(1, (POOL, POOL))
        middle = slice(POOL // 3, -(POOL // 3))
        gain, shift = self.query(points[:, middle, middle].mean((1, 2), keepdim=True)).chunk(2, dim=3)
        return self.to_outline(F.relu(torch.addcmul(shift, points, 1 + gain)))


def _residual(conv: nn.Conv2d, x: Tensor) -> Tensor:
    mixed = conv(F.relu(x)[None].permute(0, 3, 1, 2))[0].permute(1, 2, 0)
    return F.relu(F.layer_norm(x + mixed, x.shape[-1:]))
