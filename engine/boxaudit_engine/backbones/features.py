"""The frozen part: an image to three maps of pretrained features, reduced to what a dataset uses.

An image is resized, keeping its shape, to a canvas of about `side` x `side` cells of 16 px. Maps are
(height, width, channels), at strides 16 (coarse), 8 (middle) and 4 (fine).
"""

import hashlib
import math
import threading
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array, Size
from boxaudit_engine.backbones.hardware import precision
from boxaudit_engine.backbones.runtime import Network, frozen

CELL = 16
DINO = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
RESNET = "timm/resnet18.a1_in1k", "491b427b45c94c7fb0e78b5474cc919aff584bbf"
DINO_PATCH = 14
DINO_LAYERS = (8, 12)
CHANNELS = {"coarse": 320, "middle": 64, "fine": 24}
SIDES = (16, 20, 24, 28, 32)
# The canvas is the smallest on which nine objects in ten are this many cells wide.
CELLS_PER_OBJECT = 2.5
# Larger canvases are slow, so they are for when most objects would be lost, and the images have the pixels.
LARGE_SIDES, MIN_CELLS_PER_OBJECT = (48, 64), 1.25
# Attention takes time by the square of its cells, so DINOv2 sees a large canvas in tiles.
TILE_CELLS = 1200
_MEAN, _STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
# Raise this when the networks below change, since their converted forms and their maps are kept on disk.
_VERSION = 1
_LOADING = threading.Lock()

Maps = dict[str, Array]


def choose_side(relative_sizes: Array, image_side: float) -> int:
    """`relative_sizes` holds, for each object, the root of its share of its image's area."""
    small, typical = np.quantile(relative_sizes, [0.1, 0.5])
    side = next((side for side in SIDES if small * side >= CELLS_PER_OBJECT), SIDES[-1])
    for larger in LARGE_SIDES:
        if typical * side < MIN_CELLS_PER_OBJECT and image_side > 1.2 * side * CELL:
            side = larger
    return side


def grid(size_wh: Size, side: int) -> Size:
    stretch = min(max((size_wh[0] / size_wh[1]) ** 0.5, 1 / 4), 4)
    return round(side * stretch), round(side / stretch)


def identity() -> str:
    """Changes whenever the maps would."""
    return hashlib.sha256(repr((_VERSION, DINO, RESNET, DINO_LAYERS, CHANNELS, precision())).encode()).hexdigest()[:12]


def _download(model: tuple[str, str], file: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model[0], file, revision=model[1])
    except Exception as error:
        raise ModelError(
            f"Could not get {model[0]} from huggingface.co: {error}. "
            "With no network, set HF_HOME to a copy of a Hugging Face cache that holds it."
        ) from error


def _normalised(pixels: Tensor) -> Tensor:
    return ((pixels.float() / 255 - _MEAN.to(pixels.device)) / _STD.to(pixels.device)).permute(0, 3, 1, 2)


class Semantic(nn.Module):
    """DINOv2's patch tokens from two layers."""

    def __init__(self) -> None:
        # Imported here, because it takes seconds, and the converted network needs none of it.
        from transformers import Dinov2Model, logging

        super().__init__()
        logging.disable_progress_bar()
        _download(DINO, "config.json")
        dino = Dinov2Model.from_pretrained(Path(_download(DINO, "model.safetensors")).parent, use_safetensors=True)
        self.embeddings, self.layers, self.norm = dino.embeddings, dino.encoder.layer, dino.layernorm

    def forward(self, pixels: Tensor) -> list[Tensor]:
        states = [self.embeddings(_normalised(pixels))]
        for layer in self.layers:
            states.append(layer(states[-1]))
        return [torch.cat([self.norm(states[layer])[:, 1:] for layer in DINO_LAYERS], dim=2)]


class Local(nn.Module):
    """ResNet-18's maps at strides 16, 8 and 4."""

    def __init__(self) -> None:
        from safetensors.torch import load_file
        from torchvision.models import resnet18

        super().__init__()
        resnet = resnet18()
        resnet.load_state_dict(load_file(_download(RESNET, "model.safetensors")))
        self.fine = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1)
        self.middle, self.coarse = resnet.layer2, resnet.layer3

    def forward(self, pixels: Tensor) -> list[Tensor]:
        middle = self.middle(fine := self.fine(_normalised(pixels)))
        return [values.permute(0, 2, 3, 1) for values in (self.coarse(middle), middle, fine)]


def pretrained() -> tuple[Network, Network]:
    with _LOADING:
        return _networks()


@cache
def _networks() -> tuple[Network, Network]:
    semantic = frozen(f"{_VERSION} {DINO} {DINO_LAYERS}", Semantic, (4 * DINO_PATCH, 6 * DINO_PATCH))
    return semantic, frozen(f"{_VERSION} {RESNET}", Local, (4 * CELL, 6 * CELL))


def raw_maps(images: Sequence[Image.Image], grid_wh: Size) -> list[dict[str, Tensor]]:
    """Of each image of a batch."""
    (semantic, local), (w, h) = pretrained(), grid_wh

    def pixels(cell: int) -> Array:
        resized = (one.resize((w * cell, h * cell), Image.Resampling.BICUBIC, reducing_gap=3) for one in images)
        return np.stack([np.asarray(one) for one in resized])

    def tokens(tile: Array) -> Tensor:
        return semantic(np.ascontiguousarray(tile))[0].unflatten(1, (tile.shape[1] // DINO_PATCH, -1))

    def cuts(cells: int) -> list[int]:
        return [DINO_PATCH * (cells * part // parts) for part in range(1, parts)]

    parts, (coarse, middle, fine) = math.ceil(math.sqrt(w * h / TILE_CELLS)), local(pixels(CELL))
    rows = [np.split(row, cuts(w), 2) for row in np.split(pixels(DINO_PATCH), cuts(h), 1)]
    patches = torch.cat([torch.cat([tokens(tile) for tile in row], dim=2) for row in rows], dim=1)
    levels = zip(torch.cat([patches, coarse], dim=3), middle, fine, strict=True)
    return [dict(zip(CHANNELS, maps, strict=True)) for maps in levels]


class Projection:
    """Each map's principal components on one dataset: a quarter of the bytes, and quicker to learn from."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights = weights
        self.digest = hashlib.sha256(b"".join(weights[key].tobytes() for key in sorted(weights))).hexdigest()

    @classmethod
    def fit(cls, samples: Iterable[dict[str, Tensor]]) -> "Projection":
        rows: dict[str, list[Tensor]] = {level: [] for level in CHANNELS}
        for maps in samples:
            for level, values in maps.items():
                cells = values.flatten(0, 1)
                rows[level].append(cells[:: len(cells) // 1500 | 1].cpu().clone())
        weights: dict[str, Array] = {}
        for level, channels in CHANNELS.items():
            x = torch.cat(rows[level])
            mean, std = x.mean(0), x.std(0)
            std = std + 0.1 * std.mean() + 1e-6
            x = (x - mean) / std
            variance, axes = torch.linalg.eigh((x.T @ x).double() / len(x))
            variance, axes = variance[-channels:].clamp(min=1e-6), axes[:, -channels:]
            # Half-way to white: weak components are raised, but not to the level of strong ones.
            matrix = (axes * variance**-0.25 / variance.sqrt().mean().sqrt()).float() / std[:, None]
            weights |= {f"{level}.matrix": matrix.contiguous().numpy(), f"{level}.bias": (-mean @ matrix).numpy()}
        return cls(weights)

    def __call__(self, raw: dict[str, Tensor]) -> Maps:
        def project(level: str, x: Tensor) -> Array:
            matrix, bias = (torch.from_numpy(self.weights[f"{level}.{part}"]).to(x) for part in ("matrix", "bias"))
            return (x @ matrix + bias).clamp(-100, 100).half().cpu().numpy()

        return {level: project(level, x) for level, x in raw.items()}
