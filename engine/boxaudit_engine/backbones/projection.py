"""Reduces raw feature maps to their principal components on one dataset, with partial PCA whitening.

The projected maps take a quarter of the bytes, and the heads learn from them sooner.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_core.runtime.hashing import digest
from boxaudit_engine.backbones.networks import RawMaps
from boxaudit_engine.backbones.spec import LEVELS, BackboneSpec

# One image's projected maps by level, each (height, width, channels) in float16.
Maps = dict[str, Array]

# About this many cells of each map go into the PCA.
CELLS_PER_MAP = 1500
# This share of the mean standard deviation is added to each channel's, so that a nearly constant one is not blown up.
STD_SMOOTHING = 0.1
# Full whitening scales a component by its variance to the power -0.5. Half of that raises the weak components,
# but not to the level of the strong ones.
WHITENING_POWER = -0.25
# Projected values have a variance of 1 on average, so this cuts only extreme outliers, and keeps them in float16.
MAX_MAGNITUDE = 100
_EPSILON = 1e-6


class Projection:
    """An affine map for each level. `weights` holds "<level>.matrix" and "<level>.bias"."""

    def __init__(self, weights: dict[str, Array]) -> None:
        self.weights = weights
        self.digest = digest(b"".join(weights[key].tobytes() for key in sorted(weights)))

    @classmethod
    def fit(cls, spec: BackboneSpec, samples: Iterable[RawMaps]) -> "Projection":
        cells_by_level: dict[str, list[Tensor]] = {level: [] for level in LEVELS}
        for maps in samples:
            for level, values in maps.items():
                cells_by_level[level].append(_sample_cells(values))

        weights: dict[str, Array] = {}
        for level, channels in spec.channels.items():
            matrix, bias = _fit_pca(torch.cat(cells_by_level[level]), channels)
            weights[f"{level}.matrix"] = matrix.contiguous().numpy()
            weights[f"{level}.bias"] = bias.numpy()
        return cls(weights)

    def require_fits(self, spec: BackboneSpec) -> None:
        """Raise ModelError if the weights were fitted on maps of other sizes than the spec's."""
        for level in LEVELS:
            shape = self.weights[f"{level}.matrix"].shape
            expected = (spec.raw_channels[level], spec.channels[level])
            if shape != expected:
                raise ModelError(
                    f"The model is damaged: its {level} projection is {shape}, but its backbones need {expected}."
                )

    def __call__(self, raw: RawMaps) -> Maps:
        return {level: self._project(level, values) for level, values in raw.items()}

    def _project(self, level: str, values: Tensor) -> Array:
        matrix = torch.from_numpy(self.weights[f"{level}.matrix"]).to(values)
        bias = torch.from_numpy(self.weights[f"{level}.bias"]).to(values)
        projected = (values @ matrix + bias).clamp(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        return projected.half().cpu().numpy()


def _sample_cells(values: Tensor) -> Tensor:
    """Evenly spaced cells of a map, as (cells, channels)."""
    cells = values.flatten(0, 1)
    # An odd step is at least 1, and is less likely than an even one to hit the same columns in every row.
    step = (len(cells) // CELLS_PER_MAP) | 1
    # A copy, so that the whole map can be freed.
    return cells[::step].cpu().clone()


def _fit_pca(cells: Tensor, components: int) -> tuple[Tensor, Tensor]:
    """The matrix and bias that standardise `cells`, project them on their strongest components, and whiten those."""
    mean = cells.mean(0)
    std = cells.std(0)
    std = std + STD_SMOOTHING * std.mean() + _EPSILON
    standardised = (cells - mean) / std

    covariance = (standardised.T @ standardised).double() / len(standardised)
    variance, axes = torch.linalg.eigh(covariance)  # weakest first
    variance = variance[-components:].clamp(min=_EPSILON)
    axes = axes[:, -components:]

    whitened = axes * variance**WHITENING_POWER
    # Each component's variance is now the root of what it was. This scales their mean to 1.
    whitened = whitened / variance.sqrt().mean().sqrt()
    matrix = whitened.float() / std[:, None]
    return matrix, -mean @ matrix
