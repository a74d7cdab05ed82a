"""The fitted detector as a whole: frozen features, and one head for each fold."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones import canvas, hardware
from boxaudit_engine.backbones.projection import Maps, Projection
from boxaudit_engine.backbones.spec import DEFAULT, FORMAT_1, BackboneSpec
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted import training
from boxaudit_engine.detectors.fitted.concurrency import run_concurrently
from boxaudit_engine.detectors.fitted.features import FeatureExtractor
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.evidence import Detector, ImageRef, Targets, View
from boxaudit_engine.labelling import Example

# Stored weights are named "heads.<fold>.<parameter>". All others are the projection's.
_HEADS_PREFIX = "heads."


def canvas_side(examples: Sequence[Example]) -> int:
    """The side of the canvas, in cells, that suits the sizes of these images and their objects."""
    image_areas = []
    area_shares = []
    for example in examples:
        image_area = np.prod(example.image.size_wh)
        image_areas.append(image_area)
        area_shares.append(geometry.area(example.labelling.targets.xyxy) / image_area)
    relative_sizes = np.sqrt(np.concatenate(area_shares))
    return canvas.choose_side(relative_sizes, image_side=np.median(image_areas) ** 0.5)


class FittedDetector(Detector):
    """The head of fold k trains on every fold but k, so that it can judge the images of fold k."""

    def __init__(self, extractor: FeatureExtractor, heads: Sequence[Head]) -> None:
        self._extractor = extractor
        self._heads = heads

    @classmethod
    def fit(
        cls,
        examples: Sequence[Example],
        side: int,
        classes: int,
        folds: int,
        seed: int,
        cache: DiskCache,
        progress: Progress,
        backbones: BackboneSpec = DEFAULT,
    ) -> "FittedDetector":
        """Extract the examples' features on a canvas of `side` cells, and train a head for each of `folds` folds."""
        image_refs = [example.image for example in examples]
        extractor = FeatureExtractor.fit(backbones, side, image_refs, cache, progress)
        heads = _new_heads(backbones, classes, folds, seed)

        runs = []
        total_steps = 0
        for fold, head in enumerate(heads):
            training_set = [example for example in examples if example.fold != fold]
            labels = [_training_targets(extractor, example) for example in training_set]
            runs.append(_training_run(head, extractor, training_set, labels, seed=(seed, fold)))
            total_steps += training.step_count(labels)
        for _ in progress.over(run_concurrently(runs), f"Fitting {folds} heads", total_steps):
            pass
        return cls(extractor, heads)

    @classmethod
    def from_stored(
        cls, settings: Mapping[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
    ) -> "FittedDetector":
        """Rebuild a detector from its `settings()` and `weights()`.

        If the settings give the number of "folds", as a model.json does, the weights must hold that many heads.
        """
        backbones = BackboneSpec.from_json(settings["backbones"]) if "backbones" in settings else FORMAT_1

        head_state = {}
        projection_weights = {}
        for key, values in weights.items():
            if key.startswith(_HEADS_PREFIX):
                head_state[key.removeprefix(_HEADS_PREFIX)] = torch.from_numpy(values)
            else:
                projection_weights[key] = values
        projection = Projection(projection_weights)
        projection.require_fits(backbones)

        stored_folds = {key.partition(".")[0] for key in head_state}
        heads = _new_heads(backbones, len(classes), settings.get("folds", len(stored_folds)), seed=0)
        torch.nn.ModuleList(heads).load_state_dict(head_state)
        return cls(FeatureExtractor(backbones, settings["side"], projection, cache), heads)

    def view(self, image_ref: ImageRef, fold: int) -> View:
        return FittedView(self._heads[fold], self._extractor.maps(image_ref), image_ref.size_wh)

    def warm_up(self) -> None:
        view = FittedView(self._heads[0], self._extractor.blank_maps())
        any_box = np.array([[8.0, 8, 40, 40]])
        view.read(any_box)

    def settings(self) -> dict[str, Any]:
        return {"side": self._extractor.side, "backbones": self._extractor.spec.to_json()}

    def weights(self) -> dict[str, Array]:
        head_state = torch.nn.ModuleList(self._heads).state_dict(prefix=_HEADS_PREFIX)
        head_weights = {key: values.cpu().contiguous().numpy() for key, values in head_state.items()}
        return self._extractor.projection.weights | head_weights


def _new_heads(backbones: BackboneSpec, classes: int, folds: int, seed: int) -> list[Head]:
    """Heads with seeded random weights. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [Head(classes, backbones.channels).to(hardware.device()) for _ in range(folds)]


def _training_targets(extractor: FeatureExtractor, example: Example) -> TrainingTargets:
    labelling = example.labelling
    scale = extractor.canvas_scale(example.image.size_wh)
    return TrainingTargets(
        targets=Targets(labelling.targets.xyxy * scale, labelling.targets.classes),
        ignored=labelling.exempt * scale,
        crowds=labelling.crowds.xyxy * scale,
    )


def _training_run(
    head: Head,
    extractor: FeatureExtractor,
    examples: Sequence[Example],
    labels: Sequence[TrainingTargets],
    seed: Sequence[int],
) -> Iterator[None]:
    def maps_of(index: int) -> Maps:
        return extractor.maps(examples[index].image)

    return training.train(head, maps_of, labels, seed)
