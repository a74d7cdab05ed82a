"""The fitted detector as a whole: frozen features, and one head for each fold."""

from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch

from boxaudit_core.geometry import Array
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones import hardware
from boxaudit_engine.backbones.canvas import CELL, Canvas, Tile
from boxaudit_engine.backbones.projection import Maps, Projection
from boxaudit_engine.backbones.spec import DEFAULT, FORMAT_1, BackboneSpec
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted import training
from boxaudit_engine.detectors.fitted.concurrency import run_concurrently
from boxaudit_engine.detectors.fitted.features import FeatureExtractor
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.detectors.fitted.sampling import crop_labels
from boxaudit_engine.detectors.fitted.view import CloserView, FittedView
from boxaudit_engine.evidence import Detector, ImageRef, Targets, View
from boxaudit_engine.labelling import Example

# Stored weights are named "heads.<fold>.<parameter>" and "closer_heads.<fold>.<parameter>". All others are the
# projection's.
_HEADS = "heads."
_CLOSER_HEADS = "closer_heads."


class _Scale(NamedTuple):
    """The features on one canvas, and the head of each fold that reads them."""

    extractor: FeatureExtractor
    heads: Sequence[Head]


class _TrainingTile(NamedTuple):
    extractor: FeatureExtractor
    image_ref: ImageRef
    tile: Tile
    labels: TrainingTargets


class FittedDetector(Detector):
    """The head of fold k trains on every fold but k, so that it can judge the images of fold k."""

    def __init__(self, extractor: FeatureExtractor, heads: Sequence[Head], closer: _Scale | None = None) -> None:
        """With `closer`, each image is also seen on a larger canvas."""
        self._extractor = extractor
        self._heads = heads
        self._closer = closer

    @classmethod
    def fit(
        cls,
        examples: Sequence[Example],
        canvas: Canvas,
        classes: int,
        folds: int,
        seed: int,
        cache: DiskCache,
        progress: Progress,
        backbones: BackboneSpec = DEFAULT,
    ) -> "FittedDetector":
        """Extract the examples' features, and train a head for each of `folds` folds."""
        extractor = FeatureExtractor.fit(backbones, canvas, [example.image for example in examples], cache, progress)
        heads = _new_heads(backbones, classes, folds, seed)
        training_sets = [[example for example in examples if example.fold != fold] for fold in range(folds)]
        _train_heads(heads, [extractor], training_sets, seed, progress)
        return cls(extractor, heads)

    @classmethod
    def from_stored(
        cls, settings: Mapping[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
    ) -> "FittedDetector":
        """Rebuild a detector from its `settings()` and `weights()`.

        If the settings give the number of "folds", as a model.json does, the weights must hold that many heads.
        """
        backbones = BackboneSpec.from_json(settings["backbones"]) if "backbones" in settings else FORMAT_1
        projection = Projection({key: weights[key] for key in weights if not key.startswith((_HEADS, _CLOSER_HEADS))})
        projection.require_fits(backbones)
        extractor = FeatureExtractor(backbones, Canvas.from_settings(settings), projection, cache)

        def load_heads(prefix: str) -> list[Head]:
            keys = [key for key in weights if key.startswith(prefix)]
            state = {key.removeprefix(prefix): torch.from_numpy(weights[key]) for key in keys}
            stored_folds = {key.partition(".")[0] for key in state}
            heads = _new_heads(backbones, len(classes), settings.get("folds", len(stored_folds)), seed=0)
            torch.nn.ModuleList(heads).load_state_dict(state)
            return heads

        closer = None
        if settings.get("closer_side"):
            closer = _Scale(replace(extractor, canvas=Canvas(settings["closer_side"])), load_heads(_CLOSER_HEADS))
        return cls(extractor, load_heads(_HEADS), closer)

    def looking_closer(self, canvas: Canvas) -> "FittedDetector":
        """A detector whose heads, as they are, also see each image on that canvas."""
        closer = _Scale(replace(self._extractor, canvas=canvas), self._heads)
        return FittedDetector(self._extractor, self._heads, closer)

    def with_tuned_closer_heads(
        self, canvas: Canvas, training_sets: Sequence[Sequence[Example]], seed: int, progress: Progress
    ) -> "FittedDetector":
        """A detector that sees that canvas through copies of its heads, each fine-tuned on its own training set."""
        closer = _Scale(replace(self._extractor, canvas=canvas), deepcopy(self._heads))
        # The usual canvas is trained on too, since only there are labelled objects as small as those now sought.
        _train_heads(closer.heads, [self._extractor, closer.extractor], training_sets, seed, progress, fine_tuning=True)
        return FittedDetector(self._extractor, self._heads, closer)

    def view(self, image_ref: ImageRef, fold: int) -> View:
        closer = None
        if self._closer is not None:
            closer = CloserView(self._closer.heads[fold], self._closer.extractor.maps(image_ref), image_ref.size_wh)
        return FittedView(self._heads[fold], self._extractor.maps(image_ref), image_ref.size_wh, closer)

    def warm_up(self) -> None:
        view = FittedView(self._heads[0], self._extractor.blank_maps())
        any_box = np.array([[8.0, 8, 40, 40]])
        view.read(any_box)

    def settings(self) -> dict[str, Any]:
        return {
            **asdict(self._extractor.canvas),
            "closer_side": None if self._closer is None else self._closer.extractor.canvas.side,
            "backbones": self._extractor.spec.to_json(),
        }

    def weights(self) -> dict[str, Array]:
        state = torch.nn.ModuleList(self._heads).state_dict(prefix=_HEADS)
        if self._closer is not None:
            state |= torch.nn.ModuleList(self._closer.heads).state_dict(prefix=_CLOSER_HEADS)
        head_weights = {key: values.cpu().contiguous().numpy() for key, values in state.items()}
        return self._extractor.projection.weights | head_weights


def _new_heads(backbones: BackboneSpec, classes: int, folds: int, seed: int) -> list[Head]:
    """Heads with seeded random weights. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [Head(classes, backbones.channels).to(hardware.device()) for _ in range(folds)]


def _train_heads(
    heads: Sequence[Head],
    extractors: Sequence[FeatureExtractor],
    training_sets: Sequence[Sequence[Example]],
    seed: int,
    progress: Progress,
    fine_tuning: bool = False,
) -> None:
    """Train each head in place on its training set, as seen on every extractor's canvas."""

    def run(fold: int, tiles: Sequence[_TrainingTile]) -> Iterator[None]:
        def maps_of(index: int) -> Maps:
            extractor, image_ref, tile, _ = tiles[index]
            return extractor.tile_maps(image_ref, tile)

        return training.train(heads[fold], maps_of, [tile.labels for tile in tiles], (seed, fold), fine_tuning)

    runs = []
    total_steps = 0
    for fold, examples in enumerate(training_sets):
        tiles = [tile for pair in product(extractors, examples) for tile in _training_tiles(*pair)]
        runs.append(run(fold, tiles))
        total_steps += training.step_count([tile.labels for tile in tiles], fine_tuning)
    step = f"{'Fine-tuning' if fine_tuning else 'Fitting'} {len(heads)} heads"
    for _ in progress.over(run_concurrently(runs), step, total_steps):
        pass


def _training_tiles(extractor: FeatureExtractor, example: Example) -> list[_TrainingTile]:
    canvas = extractor.canvas
    labelling = example.labelling
    scale = canvas.scale(example.image.size_wh)
    labels = TrainingTargets(
        targets=Targets(labelling.targets.xyxy * scale, labelling.targets.classes),
        ignored=labelling.exempt * scale,
        crowds=labelling.crowds.xyxy * scale,
    )
    tiles = canvas.tiles(example.image.size_wh)
    if len(tiles) == 1:
        return [_TrainingTile(extractor, example.image, tiles[0], labels)]
    training_tiles = []
    for tile in tiles:
        in_tile = crop_labels(labels, np.multiply(tile.outer[:2], CELL), np.multiply(tile.grid_wh, CELL))
        training_tiles.append(_TrainingTile(extractor, example.image, tile, in_tile))
    return training_tiles
