"""Lets MMDetection run on mmcv-lite, which needs no compiler, and on a setuptools with no pkg_resources."""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torchvision
from torch import Tensor

from boxaudit_core.errors import ModelError

# mmcv's number for RoIAlign's pool_mode="max".
_MAX_POOLING = 0


@cache
def prepare() -> None:
    """Call this before importing anything from `mmdet`."""
    try:
        import mmcv  # noqa: F401
        from mmengine.config import config
    except ImportError as error:
        raise ModelError(
            f"MMDetection cannot be imported: {error}. Its OpenCV needs libGL and glib; "
            "on Debian or Ubuntu: apt-get install libgl1 libglib2.0-0"
        ) from error
    if find_spec("mmcv._ext") is None:
        sys.modules["mmcv._ext"] = _TorchvisionOperations("mmcv._ext")
    # mmengine resolves a `mmdet::` reference with these two functions, and its own versions need pkg_resources.
    config.is_installed = lambda package: find_spec(package) is not None
    config.get_installed_path = lambda package: str(Path(getattr(find_spec(package), "origin", "")).parent)
    from mmdet.utils import register_all_modules

    register_all_modules()


def has_compiled_operations() -> bool:
    return not isinstance(sys.modules.get("mmcv._ext"), _TorchvisionOperations)


class _TorchvisionOperations(ModuleType):
    """Replaces mmcv's compiled module. It has the two operations that an R-CNN needs: NMS and RoIAlign."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.__spec__ = ModuleSpec(name, None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_: Any, **__: Any) -> None:
            raise ModelError(f"The model needs mmcv's compiled operation {name}, which mmcv-lite lacks.")

        return absent

    @staticmethod
    def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
        return torchvision.ops.nms(boxes + boxes.new_tensor([0, 0, offset, offset]), scores, iou_threshold)

    @staticmethod
    def roi_align_forward(input: Tensor, rois: Tensor, output: Tensor, *_: Tensor, **options: Any) -> None:
        if options["pool_mode"] == _MAX_POOLING:
            raise ModelError("RoIAlign with pool_mode='max' needs mmcv's compiled operations, which mmcv-lite lacks.")
        pooled = torchvision.ops.roi_align(
            input,
            rois,
            output_size=output.shape[2:],
            spatial_scale=options["spatial_scale"],
            sampling_ratio=options["sampling_ratio"],
            aligned=options["aligned"],
        )
        output.copy_(pooled)
