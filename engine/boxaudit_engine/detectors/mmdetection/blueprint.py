"""A user's config as plain data, which a model folder can hold, and the network that is built from that."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from boxaudit_core.errors import ModelError
from boxaudit_engine.detectors.mmdetection.compatibility import has_compiled_operations, prepare

# "model": the config's `model`. "resize": its test pipeline's Resize step, or None. "classes": their names, or None.
Blueprint = dict[str, Any]

_SUPPORTED_TYPES = {
    "model": ("FasterRCNN", "CascadeRCNN", "MaskRCNN"),
    "rpn_head": ("RPNHead",),
    "roi_head": ("StandardRoIHead", "CascadeRoIHead"),
}
_SUPPORTED_STEPS = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "Resize", "Pad", "PackDetInputs")
# Config keys that inference on boxes does not need: where to fetch initial weights, the mask branch, augmentation.
_DROPPED_KEYS = ("init_cfg", "pretrained", "_scope_", "mask_head", "mask_roi_extractor", "batch_augments")
# A type from one of these packages is stored under its name in MMDetection's registry.
_KNOWN_PACKAGES = ("mmdet.", "mmcv.", "mmengine.", "torch.nn.")
_REGISTRY_NAMES = {"BatchNorm2d": "BN", "SyncBatchNorm": "SyncBN", "GroupNorm": "GN"}
_NEEDS_COMPILED_OPERATIONS = re.compile("DCN|Deform|soft_nms|CARAFE|carafe|SAC")
# Buffers that are not learned, and that a checkpoint may lack.
_OPTIONAL_BUFFERS = ("num_batches_tracked", "relative_position_index")


def read_config(file: Path) -> Blueprint:
    """Read an MMDetection config. A config is Python, and this runs it, so only an operator may supply one."""
    prepare()
    from mmengine import Config

    try:
        config = _as_plain_data(Config.fromfile(file, import_custom_modules=False).to_dict())
    except Exception as error:
        raise ModelError(f"{file} cannot be read as an MMDetection config: {error}") from error
    if not isinstance(config.get("model"), dict):
        raise ModelError(f"{file} is not an MMDetection config: it has no `model`.")

    dataset = _test_dataset(config)
    pipeline = dataset.get("pipeline") or config.get("test_pipeline")
    _require_supported_model(config["model"])
    _require_supported_pipeline(pipeline, file)
    resize = next((step for step in pipeline if step["type"] == "Resize"), None)
    metainfo = dataset.get("metainfo") or config.get("metainfo") or {}
    return {"model": config["model"], "resize": resize, "classes": metainfo.get("classes")}


def build(blueprint: Blueprint, weights: Mapping[str, torch.Tensor] | None) -> Any:
    """Build the network for inference. If `weights` is None, it keeps its random ones."""
    prepare()
    from mmdet.registry import MODELS
    from mmengine import ConfigDict
    from mmengine.model import revert_sync_batchnorm

    _require_supported_model(blueprint["model"])
    try:
        with warnings.catch_warnings(action="ignore"):
            config = ConfigDict(_as_plain_data(blueprint["model"]))
            network = revert_sync_batchnorm(MODELS.build(config))
    except Exception as error:
        raise ModelError(f"MMDetection cannot build the model: {error}") from error
    for head in box_heads(network):
        if not head.with_reg or getattr(head.loss_cls, "use_sigmoid", False) or head.custom_activation:
            raise ModelError("Only box heads with a softmax over the classes and a box regression are supported.")
    if weights is not None:
        _load_weights(network, weights)
    network.eval()
    return network.requires_grad_(False)


def is_cascade(network: Any) -> bool:
    return hasattr(network.roi_head, "num_stages")


def box_heads(network: Any) -> list[Any]:
    """The box head of each stage."""
    heads = network.roi_head.bbox_head
    return list(heads) if is_cascade(network) else [heads]


def class_names(network: Any, *candidates: Any) -> list[str]:
    """The first candidate with a name for each class. Failing that, COCO's names as in MMDetection, or else numbers."""
    from mmdet.evaluation import get_classes

    count = box_heads(network)[0].num_classes
    for candidate in (*candidates, get_classes("coco")):
        names = [candidate] if isinstance(candidate, str) else candidate
        if names and len(names) == count:
            return [str(name) for name in names]
    return [str(index) for index in range(count)]


def _test_dataset(config: dict[str, Any]) -> dict[str, Any]:
    """The test dataset's config, from inside any wrappers such as RepeatDataset."""
    dataloader = config.get("test_dataloader") or {}
    dataset = dataloader.get("dataset", {})
    while "dataset" in dataset:
        dataset = dataset["dataset"]
    return dataset


def _load_weights(network: Any, weights: Mapping[str, torch.Tensor]) -> None:
    state = network.state_dict()
    for key, values in state.items():
        if key not in weights and not key.endswith(_OPTIONAL_BUFFERS):
            raise ModelError(f"The checkpoint does not fit the config: it has no {key}.")
        if key in weights and weights[key].shape != values.shape:
            shapes = f"{tuple(weights[key].shape)} where the config wants {tuple(values.shape)}"
            raise ModelError(f"The checkpoint does not fit the config: {key} is {shapes}.")
    # A deeper backbone's checkpoint has every key of a shallower one, so extra keys are an error too.
    for key in weights:
        if key not in state and key.startswith(("backbone.", "neck.")) and "weight" in key:
            raise ModelError(f"The checkpoint does not fit the config, which has no place for {key}.")
    for key in state.keys() & weights.keys():
        state[key].copy_(weights[key])


def _as_plain_data(config: Any) -> Any:
    """The config as JSON would give it back, without the dropped keys, and with each type under its registry name."""
    if isinstance(config, dict):
        plain = {key: _as_plain_data(value) for key, value in config.items() if key not in _DROPPED_KEYS}
        type_name = plain.get("type")
        if isinstance(type_name, str) and type_name.startswith(_KNOWN_PACKAGES):
            class_name = type_name.rpartition(".")[2]
            plain["type"] = _REGISTRY_NAMES.get(class_name, class_name)
        return plain
    if isinstance(config, list | tuple | range):
        return [_as_plain_data(value) for value in config]
    return json.loads(json.dumps(config, default=str))


def _require_supported_pipeline(pipeline: list[dict[str, Any]] | None, file: Path) -> None:
    if not pipeline:
        raise ModelError(
            f"{file} has no test pipeline, so the size of the model's input is unknown. It must be a whole config "
            "for MMDetection 3."
        )
    for step in pipeline:
        if step["type"] not in _SUPPORTED_STEPS:
            raise ModelError(
                f"The test pipeline's step {step['type']} is not supported; these are: {', '.join(_SUPPORTED_STEPS)}."
            )


def _require_supported_model(model: dict[str, Any]) -> None:
    for part, supported in _SUPPORTED_TYPES.items():
        part_config = model if part == "model" else model.get(part)
        type_name = (part_config or {}).get("type")
        if type_name not in supported:
            raise ModelError(
                f"The config's {part} is {type_name}, and labels can be injected only into these: "
                f"{', '.join(supported)}. For any other detector, give its results with --predictions."
            )
    if not model.get("train_cfg"):
        raise ModelError("The config has no train_cfg, whose assigners decide each box's loss.")
    for type_name in _type_names(model):
        # MMDetection would import a dotted name, and call it.
        if not re.fullmatch(r"\w+", str(type_name)):
            raise ModelError(f"The config uses {type_name}, which is no part of MMDetection.")
        if not has_compiled_operations() and _NEEDS_COMPILED_OPERATIONS.search(type_name):
            raise ModelError(
                f"The config uses {type_name}, which needs mmcv's compiled operations; mmcv-lite has none."
            )


def _type_names(config: Any) -> Iterator[Any]:
    """The value of every "type" key, at any depth."""
    if isinstance(config, dict):
        if "type" in config:
            yield config["type"]
        for value in config.values():
            yield from _type_names(value)
    elif isinstance(config, list):
        for value in config:
            yield from _type_names(value)
