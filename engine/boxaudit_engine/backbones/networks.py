"""The two pretrained networks, and the raw feature maps that they make of an image.

Shapes: B images. Pixels are (B, height, width, 3) in 8 bits. A map is (height, width, channels).
"""

import math
import threading
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array, Size
from boxaudit_engine.backbones.canvas import CELL
from boxaudit_engine.backbones.runtime import Network, frozen
from boxaudit_engine.backbones.spec import DEFAULT, LEVELS, BackboneSpec, HubWeights

# One image's maps by level, before the projection.
RawMaps = dict[str, Tensor]

# The side of a DINOv2 patch in pixels. DINOv2 gets its own resize of the image, with one patch to a cell.
PATCH = 14
_IMAGENET_MEAN = torch.tensor([0.485, 0.456, 0.406])
_IMAGENET_STD = torch.tensor([0.229, 0.224, 0.225])
# Pillow first shrinks a large image by a whole factor, to no less than this many times the final size. That is
# faster than one bicubic step, and looks the same.
_REDUCING_GAP = 3
_LOADING = threading.Lock()


class DinoBackbone(nn.Module):
    """DINOv2's patch tokens from the spec's layers, concatenated: (B, patches, channels)."""

    def __init__(self, spec: BackboneSpec) -> None:
        # Imported here, because it takes seconds, and the converted network needs none of it.
        from transformers import Dinov2Model, logging

        super().__init__()
        logging.disable_progress_bar()
        _download(spec.dinov2, "config.json")
        folder = _download(spec.dinov2, "model.safetensors").parent
        dino = Dinov2Model.from_pretrained(folder, use_safetensors=True)
        self.embeddings = dino.embeddings
        self.layers = dino.encoder.layer
        self.norm = dino.layernorm
        self.output_layers = spec.dinov2_layers

    def forward(self, pixels: Tensor) -> list[Tensor]:
        states = [self.embeddings(_normalised(pixels))]
        for layer in self.layers:
            states.append(layer(states[-1]))
        # The first token is the class token, which belongs to no patch.
        patch_tokens = [self.norm(states[index])[:, 1:] for index in self.output_layers]
        return [torch.cat(patch_tokens, dim=2)]


class ResNetBackbone(nn.Module):
    """ResNet-18's maps at strides 16, 8 and 4, each (B, height, width, channels)."""

    def __init__(self, spec: BackboneSpec) -> None:
        from safetensors.torch import load_file
        from torchvision.models import resnet18

        super().__init__()
        resnet = resnet18()
        resnet.load_state_dict(load_file(_download(spec.resnet, "model.safetensors")))
        self.fine = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1)
        self.middle = resnet.layer2
        self.coarse = resnet.layer3

    def forward(self, pixels: Tensor) -> list[Tensor]:
        fine = self.fine(_normalised(pixels))
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        return [values.permute(0, 2, 3, 1) for values in (coarse, middle, fine)]


def prefetch() -> None:
    """Download and convert the default backbones, so that a later run needs no network."""
    load(DEFAULT)


def load(spec: BackboneSpec) -> tuple[Network, Network]:
    """The spec's DINOv2 and ResNet, ready to run. They are loaded once, however many threads ask."""
    with _LOADING:
        return _load_once(spec)


def raw_maps(spec: BackboneSpec, images: Sequence[Image.Image], grid_wh: Size) -> list[RawMaps]:
    """The maps of each image of a batch, on a canvas of `grid_wh` cells."""
    dino, resnet = load(spec)
    coarse, middle, fine = resnet(_resized(images, grid_wh, CELL))
    tokens = _tiled_tokens(dino, _resized(images, grid_wh, PATCH), grid_wh, spec.tile_cells)
    coarse = torch.cat([tokens, coarse], dim=3)
    return [dict(zip(LEVELS, maps, strict=True)) for maps in zip(coarse, middle, fine, strict=True)]


@cache
def _load_once(spec: BackboneSpec) -> tuple[Network, Network]:
    # The examples are only for tracing, so any small size will do.
    dino = frozen(
        key=f"{spec.version} {tuple(spec.dinov2)} {spec.dinov2_layers}",
        make=partial(DinoBackbone, spec),
        example_hw=(4 * PATCH, 6 * PATCH),
    )
    resnet = frozen(
        key=f"{spec.version} {tuple(spec.resnet)}",
        make=partial(ResNetBackbone, spec),
        example_hw=(4 * CELL, 6 * CELL),
    )
    return dino, resnet


def _resized(images: Sequence[Image.Image], grid_wh: Size, cell_pixels: int) -> Array:
    size_wh = (grid_wh[0] * cell_pixels, grid_wh[1] * cell_pixels)
    resized = [image.resize(size_wh, Image.Resampling.BICUBIC, reducing_gap=_REDUCING_GAP) for image in images]
    return np.stack([np.asarray(image) for image in resized])


def _tiled_tokens(dino: Network, pixels: Array, grid_wh: Size, tile_cells: int) -> Tensor:
    """DINOv2's tokens as (B, height, width, channels), computed in tiles of about `tile_cells` cells or fewer."""
    width, height = grid_wh
    tiles_per_side = math.ceil(math.sqrt(width * height / tile_cells))
    rows = []
    for strip in np.split(pixels, _tile_borders(height, tiles_per_side), axis=1):
        row = []
        for tile in np.split(strip, _tile_borders(width, tiles_per_side), axis=2):
            (tokens,) = dino(np.ascontiguousarray(tile))
            row.append(tokens.unflatten(1, (tile.shape[1] // PATCH, -1)))
        rows.append(torch.cat(row, dim=2))
    return torch.cat(rows, dim=1)


def _tile_borders(cells: int, tiles: int) -> list[int]:
    """The pixels at which to cut a side into nearly equal tiles of whole patches."""
    return [PATCH * (cells * index // tiles) for index in range(1, tiles)]


def _normalised(pixels: Tensor) -> Tensor:
    """(B, 3, height, width), standardised as in pretraining."""
    mean = _IMAGENET_MEAN.to(pixels.device)
    std = _IMAGENET_STD.to(pixels.device)
    return ((pixels.float() / 255 - mean) / std).permute(0, 3, 1, 2)


def _download(weights: HubWeights, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(weights.repository, file, revision=weights.revision))
    except Exception as error:
        raise ModelError(
            f"Could not get {weights.repository} from huggingface.co: {error}. "
            "With no network, set HF_HOME to a copy of a Hugging Face cache that holds it."
        ) from error
