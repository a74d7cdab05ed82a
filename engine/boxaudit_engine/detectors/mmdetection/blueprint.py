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

# {"model": MMDetection's own, "resize": its test pipeline's step or None, "classes": names or None}
Blueprint = dict[str, Any]

_SUPPORTED = {
    "model": ("FasterRCNN", "CascadeRCNN", "MaskRCNN"),
    "rpn_head": ("RPNHead",),
    "roi_head": ("StandardRoIHead", "CascadeRoIHead"),
}
# Where to fetch first weights from, and the parts that only draw masks.
_LEFT_OUT = ("init_cfg", "pretrained", "_scope_", "mask_head", "mask_roi_extractor", "batch_augments")
_PIPELINE = ("LoadImageFromFile", "LoadImageFromNDArray", "LoadAnnotations", "Resize", "Pad", "PackDetInputs")


def read_config(file: Path) -> Blueprint:
    """A config is Python, and this runs it. So only an operator may supply one."""
    prepare()
    from mmengine import Config

    try:
        config = _plain(Config.fromfile(file, import_custom_modules=False).to_dict())
    except Exception as error:
        raise ModelError(f"{file} cannot be read as an MMDetection config: {error}") from error
    if not isinstance(config.get("model"), dict):
        raise ModelError(f"{file} is no MMDetection config: it has no `model`.")
    dataset = (config.get("test_dataloader") or {}).get("dataset", {})
    while "dataset" in dataset:
        dataset = dataset["dataset"]
    pipeline = dataset.get("pipeline") or config.get("test_pipeline")
    _require_supported(config["model"])
    if not pipeline:
        raise ModelError(
            f"{file} has no test pipeline, so the size of the model's input is unknown. It must be a whole config "
            "for MMDetection 3."
        )
    if others := [step["type"] for step in pipeline if step["type"] not in _PIPELINE]:
        raise ModelError(f"The test pipeline's step {others[0]} is not supported; these are: {', '.join(_PIPELINE)}.")
    return {
        "model": config["model"],
        "resize": next((step for step in pipeline if step["type"] == "Resize"), None),
        "classes": (dataset.get("metainfo") or config.get("metainfo") or {}).get("classes"),
    }


def build(blueprint: Blueprint, weights: Mapping[str, torch.Tensor] | None) -> Any:
    """The network, for inference. With no weights, it has random ones."""
    prepare()
    from mmdet.registry import MODELS
    from mmengine import ConfigDict
    from mmengine.model import revert_sync_batchnorm

    _require_supported(blueprint["model"])
    try:
        with warnings.catch_warnings(action="ignore"):
            network = revert_sync_batchnorm(MODELS.build(ConfigDict(_plain(blueprint["model"]))))
    except Exception as error:
        raise ModelError(f"MMDetection cannot build the model: {error}") from error
    for head in box_heads(network):
        if not head.with_reg or getattr(head.loss_cls, "use_sigmoid", False) or head.custom_activation:
            raise ModelError("Only box heads with a softmax over the classes and a box regression are supported.")
    if weights is not None:
        _load_weights(network, weights)
    network.eval()
    return network.requires_grad_(False)


def box_heads(network: Any) -> list[Any]:
    heads = network.roi_head.bbox_head
    return list(heads) if hasattr(network.roi_head, "num_stages") else [heads]


def class_names(network: Any, *candidates: Any) -> list[str]:
    """The first list of the right length. Failing that COCO's, as MMDetection assumes, or else numbers."""
    from mmdet.evaluation import get_classes

    count = box_heads(network)[0].num_classes
    lists = ([names] if isinstance(names, str) else names for names in (*candidates, get_classes("coco"), range(count)))
    return next([str(name) for name in names] for names in lists if names and len(names) == count)


def _load_weights(network: Any, weights: Mapping[str, torch.Tensor]) -> None:
    own = network.state_dict()
    for key, values in own.items():
        if key not in weights and not key.endswith(("num_batches_tracked", "relative_position_index")):
            raise ModelError(f"The checkpoint does not fit the config: it has no {key}.")
        if key in weights and weights[key].shape != values.shape:
            shapes = f"{tuple(weights[key].shape)} where the config wants {tuple(values.shape)}"
            raise ModelError(f"The checkpoint does not fit the config: {key} is {shapes}.")
    # A deeper backbone's checkpoint has every key of a shallower one.
    if spare := [
        key for key in weights if key not in own and key.startswith(("backbone.", "neck.")) and "weight" in key
    ]:
        raise ModelError(f"The checkpoint does not fit the config, which has no place for {spare[0]}.")
    for key in own.keys() & weights.keys():
        own[key].copy_(weights[key])


def _plain(config: Any) -> Any:
    """As JSON would give it back, with each type by its short name."""
    if isinstance(config, dict):
        kept = {key: _plain(value) for key, value in config.items() if key not in _LEFT_OUT}
        if isinstance(kind := kept.get("type"), str) and kind.startswith(("mmdet.", "mmcv.", "mmengine.", "torch.nn.")):
            kept["type"] = {"BatchNorm2d": "BN", "SyncBatchNorm": "SyncBN", "GroupNorm": "GN"}.get(
                name := kind.rpartition(".")[2], name
            )
        return kept
    if isinstance(config, list | tuple | range):
        return [_plain(value) for value in config]
    return json.loads(json.dumps(config, default=str))


def _require_supported(model: dict[str, Any]) -> None:
    for part, kinds in _SUPPORTED.items():
        kind = ((model if part == "model" else model.get(part)) or {}).get("type")
        if kind not in kinds:
            raise ModelError(
                f"The config's {part} is {kind}, and labels can be injected only into these: {', '.join(kinds)}. "
                "For any other detector, give its results with --predictions."
            )
    if not model.get("train_cfg"):
        raise ModelError("The config has no train_cfg, whose assigners decide each box's loss.")
    for kind in _types(model):
        # MMDetection would import a dotted name, and call it.
        if not re.fullmatch(r"\w+", str(kind)):
            raise ModelError(f"The config uses {kind}, which is no part of MMDetection.")
        if not has_compiled_operations() and re.search("DCN|Deform|soft_nms|CARAFE|carafe|SAC", kind):
            raise ModelError(f"The config uses {kind}, which needs mmcv's compiled operations; mmcv-lite has none.")


def _types(config: Any) -> Iterator[Any]:
    if isinstance(config, dict) and "type" in config:
        yield config["type"]
    for value in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _types(value)
