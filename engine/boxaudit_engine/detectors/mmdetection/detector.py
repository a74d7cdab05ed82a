"""The MMDetection detector as a whole, opened from a config and a checkpoint or from a model folder."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from boxaudit_core import images
from boxaudit_core.errors import ModelError
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset
from boxaudit_engine.backbones import hardware
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.mmdetection.blueprint import Blueprint, build, class_names, read_config
from boxaudit_engine.detectors.mmdetection.checkpoint import read_checkpoint
from boxaudit_engine.detectors.mmdetection.view import FeatureMaps, MMDetectionView
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.evidence import ImageRef, Targets, View

# A narrower or smaller image is stretched to these limits first, or the pipeline could resize it to no pixels at all.
MAX_ASPECT_RATIO = 16
MIN_IMAGE_SIDE = 32
# The feature pyramid is cached in float16, whose largest value is 65,504.
MAX_FEATURE_MAGNITUDE = 6e4


class MMDetectionDetector(OutsideDetector):
    kind = "mmdetection"
    warnings: Sequence[str] = ()

    def __init__(
        self,
        blueprint: Blueprint,
        network: Any,
        classes: Sequence[str] | None,
        mapping: Mapping[str, str],
        cache: DiskCache | None,
    ) -> None:
        """`classes` are the dataset's, or None for the network's own. `mapping` is from the network's to those."""
        self._blueprint = blueprint
        self._mapping = dict(mapping)
        self._cache = cache
        self.network = network.to(hardware.device()).to(memory_format=torch.channels_last)
        self.classes = ClassMatch.of(blueprint["classes"], classes, mapping)
        self._resize = _build_resize(blueprint["resize"]) if blueprint["resize"] else None
        self.key = self._content_hash()

    @classmethod
    def open(
        cls,
        config: Path,
        checkpoint: Path,
        classes: Sequence[str] | None,
        mapping: Mapping[str, str],
        cache: DiskCache | None,
    ) -> "MMDetectionDetector":
        """Open a user's files, and try the model once, so that an unsupported one fails here and not in an audit."""
        blueprint = read_config(config)
        weights, checkpoint_classes = read_checkpoint(checkpoint)
        network = build(blueprint, weights)
        blueprint["classes"] = class_names(network, checkpoint_classes, blueprint["classes"])
        try:
            detector = cls(blueprint, network, classes, mapping, cache)
            detector.warm_up()
        except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError, KeyError) as error:
            raise ModelError(f"The model in {config} cannot give a loss for each box: {error}") from error
        return detector

    @classmethod
    def from_options(
        cls, config: str, checkpoint: Path, dataset: Dataset | None, mapping: Mapping[str, str]
    ) -> "MMDetectionDetector":
        if dataset is None:
            return cls.open(Path(config), checkpoint, None, mapping, cache=None)
        return cls.open(Path(config), checkpoint, dataset.classes, mapping, DiskCache())

    @classmethod
    def from_stored(
        cls, settings: Mapping[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
    ) -> "MMDetectionDetector":
        """Rebuild a detector from its `settings()` and `weights()`."""
        state = {key: torch.from_numpy(values) for key, values in weights.items()}
        network = build(settings["blueprint"], state)
        return cls(settings["blueprint"], network, classes, settings["class_map"], cache)

    def view(self, image_ref: ImageRef, fold: int) -> View:
        def compute() -> dict[str, Array]:
            return self._extract(self._decode(image_ref))

        arrays = self._cache.get(f"{image_ref.digest}-{self.key}", compute) if self._cache else compute()
        return MMDetectionView(self.network, self.classes, _feature_maps(arrays), image_ref.size_wh)

    def inputs(self, image: Image.Image) -> tuple[torch.Tensor, tuple[int, int]]:
        """The image as the model's test pipeline gives it, and its height and width before padding."""
        bgr = np.asarray(image)[..., ::-1]
        if self._resize:
            bgr = self._resize({"img": np.ascontiguousarray(bgr)})["img"]
        pixels = torch.from_numpy(bgr.transpose(2, 0, 1).copy())
        batch = self.network.data_preprocessor({"inputs": [pixels]})
        return batch["inputs"], bgr.shape[:2]

    def warm_up(self) -> None:
        """Compute both stages' losses for one label on a blank image."""
        image = Image.new("RGB", (128, 96))
        view = MMDetectionView(self.network, self.classes, _feature_maps(self._extract(image)), image.size)
        known_class = self.classes.index.max(keepdims=True)
        targets = Targets(np.array([[40.0, 30, 90, 70]]), known_class)
        view.first_stage_of(targets)
        view.second_stage(targets.xyxy, targets)

    def settings(self) -> dict[str, Any]:
        return {"blueprint": self._blueprint, "class_map": self._mapping}

    def weights(self) -> dict[str, Array]:
        return {key: values.cpu().contiguous().numpy() for key, values in self.network.state_dict().items()}

    def _content_hash(self) -> str:
        # Fed a tensor at a time, since the weights can take hundreds of megabytes.
        digest = hashlib.sha256(json.dumps([self._blueprint, hardware.precision()]).encode())
        for values in self.weights().values():
            digest.update(values.tobytes())
        return digest.hexdigest()[:24]

    def _decode(self, image_ref: ImageRef) -> Image.Image:
        scale = (self._blueprint["resize"] or {}).get("scale")
        longest_side = int(np.max(scale)) if scale else None
        return images.decode(image_ref.content, at_least=longest_side)

    def _extract(self, image: Image.Image) -> dict[str, Array]:
        """Run the backbone, the neck and the RPN. The result is what is cached, and `_feature_maps` reads it."""
        min_side = max(max(image.size) // MAX_ASPECT_RATIO, MIN_IMAGE_SIDE)
        image = image.resize((max(image.width, min_side), max(image.height, min_side)))
        inputs, canvas_hw = self.inputs(image)
        with hardware.reduced_precision():
            levels = self.network.extract_feat(inputs.contiguous(memory_format=torch.channels_last))
            scores, deltas = self.network.rpn_head(levels)

        parts = {
            "levels": [values.clamp(-MAX_FEATURE_MAGNITUDE, MAX_FEATURE_MAGNITUDE).half() for values in levels],
            "scores": [values.float() for values in scores],
            "deltas": [values.float() for values in deltas],
        }
        arrays = {"shapes": np.array([canvas_hw, inputs.shape[2:]])}
        for part, tensors in parts.items():
            for index, values in enumerate(tensors):
                arrays[f"{part}.{index}"] = values.contiguous().cpu().numpy()
        return arrays


def _build_resize(step: dict[str, Any]) -> Any:
    from mmdet.registry import TRANSFORMS

    # The transform insists on tuples, which JSON has turned into lists.
    options = {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()}
    return TRANSFORMS.build(options | {"type": "Resize"})


def _feature_maps(arrays: dict[str, Array]) -> FeatureMaps:
    def tensors(part: str) -> list[torch.Tensor]:
        count = sum(key.startswith(part) for key in arrays)
        return [torch.from_numpy(arrays[f"{part}.{index}"]).to(hardware.device()).float() for index in range(count)]

    canvas_hw, padded_hw = arrays["shapes"].tolist()
    return FeatureMaps(
        levels=tensors("levels"),
        scores=tensors("scores"),
        deltas=tensors("deltas"),
        canvas_hw=tuple(canvas_hw),
        padded_hw=tuple(padded_hw),
    )
