"""The detector as a whole: from a config and a checkpoint, or from a model folder, to views."""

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
from boxaudit_engine.backbones import hardware
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.mmdetection.blueprint import Blueprint, build, class_names, read_config
from boxaudit_engine.detectors.mmdetection.checkpoint import read_checkpoint
from boxaudit_engine.detectors.mmdetection.view import FeatureMaps, MMDetectionView
from boxaudit_engine.evidence import ImageRef, Targets, View
from boxaudit_engine.methods.loss import label_losses

_PARTS = ("levels", "scores", "deltas")


class MMDetectionDetector:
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
        from mmdet.registry import TRANSFORMS

        self._blueprint, self._mapping, self._cache = blueprint, dict(mapping), cache
        self.network = network.to(hardware.device()).to(memory_format=torch.channels_last)
        self.classes = ClassMatch.of(blueprint["classes"], classes, mapping)
        self._resize = TRANSFORMS.build(_resizing(blueprint["resize"])) if blueprint["resize"] else None
        digest = hashlib.sha256(json.dumps([blueprint, hardware.precision()]).encode())
        for values in self.weights().values():
            digest.update(values.tobytes())
        self.key = digest.hexdigest()[:24]

    @classmethod
    def open(
        cls,
        config: Path,
        checkpoint: Path,
        classes: Sequence[str] | None,
        mapping: Mapping[str, str],
        cache: DiskCache | None,
    ) -> "MMDetectionDetector":
        blueprint, (weights, names) = read_config(config), read_checkpoint(checkpoint)
        network = build(blueprint, weights)
        blueprint["classes"] = class_names(network, names, blueprint["classes"])
        try:
            detector = cls(blueprint, network, classes, mapping, cache)
            detector.warm_up()
        except (RuntimeError, TypeError, ValueError, AssertionError, AttributeError, KeyError) as error:
            raise ModelError(f"The model in {config} cannot give a loss for each box: {error}") from error
        return detector

    @classmethod
    def from_weights(
        cls, weights: dict[str, Array], settings: dict[str, Any], classes: Sequence[str], cache: DiskCache | None
    ) -> "MMDetectionDetector":
        network = build(settings["blueprint"], {key: torch.from_numpy(values) for key, values in weights.items()})
        return cls(settings["blueprint"], network, classes, settings["class_map"], cache)

    def view(self, subject: ImageRef, fold: int) -> View:
        def compute() -> dict[str, Array]:
            scale = (self._blueprint["resize"] or {}).get("scale")
            return self._features(images.decode(subject.content, at_least=scale and int(np.max(scale))))

        features = self._cache.get(f"{subject.digest}-{self.key}", compute) if self._cache else compute()
        return MMDetectionView(self.network, self.classes, _scene(features), subject.size_wh)

    def inputs(self, image: Image.Image) -> tuple[torch.Tensor, tuple[int, int]]:
        """The image as the model's test pipeline gives it, and its height and width before padding."""
        bgr = np.asarray(image)[..., ::-1]
        if self._resize:
            bgr = self._resize({"img": np.ascontiguousarray(bgr)})["img"]
        pixels = torch.from_numpy(bgr.transpose(2, 0, 1).copy())
        return self.network.data_preprocessor({"inputs": [pixels]})["inputs"], bgr.shape[:2]

    def _features(self, image: Image.Image) -> dict[str, Array]:
        # So narrow an image would be resized to no pixels at all.
        inputs, canvas_hw = self.inputs(image.resize([max(side, max(image.size) // 16, 32) for side in image.size]))
        with hardware.reduced_precision():
            levels = self.network.extract_feat(inputs.contiguous(memory_format=torch.channels_last))
            scores, deltas = self.network.rpn_head(levels)
        features = {"shapes": np.array([canvas_hw, inputs.shape[2:]])}
        for part, tensors in zip(_PARTS, (levels, scores, deltas), strict=True):
            for index, values in enumerate(tensors):
                stored = values.clamp(-6e4, 6e4).half() if part == "levels" else values.float()
                features[f"{part}.{index}"] = stored.contiguous().cpu().numpy()
        return features

    def warm_up(self) -> None:
        scene = _scene(self._features(Image.new("RGB", (128, 96))))
        view = MMDetectionView(self.network, self.classes, scene, (128, 96))
        label_losses(view, Targets(np.array([[40.0, 30, 90, 70]]), self.classes.index.max(keepdims=True)))

    def settings(self) -> dict[str, Any]:
        return {"blueprint": self._blueprint, "class_map": self._mapping}

    def weights(self) -> dict[str, Array]:
        return {key: values.cpu().contiguous().numpy() for key, values in self.network.state_dict().items()}


def _resizing(step: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples, which the step insists on."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in step.items()} | {"type": "Resize"}


def _scene(features: dict[str, Array]) -> FeatureMaps:
    def tensors(part: str) -> list[torch.Tensor]:
        count = sum(key.startswith(part) for key in features)
        return [torch.from_numpy(features[f"{part}.{index}"]).to(hardware.device()).float() for index in range(count)]

    canvas_hw, padded_hw = map(tuple, features["shapes"].tolist())
    return FeatureMaps(tensors("levels"), tensors("scores"), tensors("deltas"), canvas_hw, padded_hw)
