"""The frozen part: an image to three maps of pretrained features, reduced to what a dataset uses.

An image is resized, keeping its shape, to a canvas of about `side` x `side` cells of 16 px. Maps are
(height, width, channels), at strides 16 (coarse), 8 (middle) and 4 (fine).
"""

import hashlib
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Size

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

Maps = dict[str, Array]


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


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


def projection_key(digests: list[str], side: int) -> str:
    return hashlib.sha256(repr((digests, side, DINO, RESNET, DINO_LAYERS, CHANNELS)).encode()).hexdigest()


@cache
def pretrained() -> tuple[Any, Any]:
    # Imported here, because an audit whose features are cached needs none of it.
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torchvision.models import resnet18
    from transformers import Dinov2Model, logging

    def download(model: tuple[str, str], file: str) -> str:
        try:
            return hf_hub_download(model[0], file, revision=model[1])
        except Exception as error:
            raise ModelError(
                f"Could not get {model[0]} from huggingface.co: {error}. "
                "With no network, set HF_HOME to a copy of a Hugging Face cache that holds it."
            ) from error

    download(DINO, "config.json")
    folder = Path(download(DINO, "model.safetensors")).parent
    logging.disable_progress_bar()
    dino, resnet = Dinov2Model.from_pretrained(folder, use_safetensors=True), resnet18()
    resnet.load_state_dict(load_file(download(RESNET, "model.safetensors")))
    torch.backends.cudnn.deterministic = True
    return dino.eval().to(device()), resnet.eval().to(device(), memory_format=torch.channels_last)


@torch.inference_mode()
def raw_maps(image: Image.Image, grid_wh: Size) -> dict[str, torch.Tensor]:
    (dino, resnet), (w, h) = pretrained(), grid_wh

    def pixels(cell: int) -> torch.Tensor:
        resized = image.resize((w * cell, h * cell), Image.Resampling.BICUBIC, reducing_gap=3)
        return ((torch.from_numpy(np.array(resized)) / 255 - _MEAN) / _STD)[None].permute(0, 3, 1, 2).to(device())

    def tokens(tile: torch.Tensor) -> torch.Tensor:
        states = dino(tile, output_hidden_states=True).hidden_states
        layers = torch.cat([dino.layernorm(states[layer])[0, 1:] for layer in DINO_LAYERS], dim=1)
        return layers.view(tile.shape[2] // DINO_PATCH, tile.shape[3] // DINO_PATCH, -1)

    def cuts(cells: int) -> list[int]:
        return [DINO_PATCH * (cells * part // parts) for part in range(1, parts)]

    parts = math.ceil(math.sqrt(w * h / TILE_CELLS))
    rows = [row.tensor_split(cuts(w), 3) for row in pixels(DINO_PATCH).tensor_split(cuts(h), 2)]
    semantic = torch.cat([torch.cat([tokens(tile) for tile in row], dim=1) for row in rows])
    fine = resnet.layer1(resnet.maxpool(resnet.relu(resnet.bn1(resnet.conv1(pixels(CELL))))))
    middle = resnet.layer2(fine)
    fine, middle, coarse = (x[0].permute(1, 2, 0) for x in (fine, middle, resnet.layer3(middle)))
    return {"coarse": torch.cat([semantic, coarse], dim=2), "middle": middle, "fine": fine}


class Projection:
    """Each map's principal components on one dataset: a quarter of the bytes, and quicker to learn from."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights = weights
        self.digest = hashlib.sha256(b"".join(weights[key].tobytes() for key in sorted(weights))).hexdigest()

    @classmethod
    def fit(cls, samples: Iterable[dict[str, torch.Tensor]]) -> "Projection":
        rows: dict[str, list[torch.Tensor]] = {level: [] for level in CHANNELS}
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

    def __call__(self, raw: dict[str, torch.Tensor]) -> Maps:
        def project(level: str, x: torch.Tensor) -> Array:
            matrix, bias = (torch.from_numpy(self.weights[f"{level}.{part}"]).to(x) for part in ("matrix", "bias"))
            return (x @ matrix + bias).clamp(-100, 100).half().cpu().numpy()

        return {level: project(level, x) for level, x in raw.items()}
