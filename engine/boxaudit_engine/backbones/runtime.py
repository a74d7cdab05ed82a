"""Runs a frozen network: through torch on a GPU, and through OpenVINO on a CPU, converted once and kept on disk."""

import shutil
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from boxaudit_core.geometry import Array
from boxaudit_core.runtime.hashing import digest
from boxaudit_core.runtime.storage import replacing_folder
from boxaudit_engine.backbones import hardware
from boxaudit_engine.cache import cache_home

# Takes 8-bit images as (batch, height, width, 3), of any size.
Network = Callable[[Array], list[Tensor]]

_OPENVINO_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_NETWORK_FILE = "network.xml"


def frozen(key: str, make: Callable[[], nn.Module], example_hw: tuple[int, int]) -> Network:
    """A module, ready for inference on this machine.

    Args:
        key: Names the converted network on disk. It must change whenever what `make` returns would.
        make: Builds the module. It is not called if the converted network is on disk.
        example_hw: The size of the image that the module is traced with.
    """
    if hardware.device().type == "cuda":
        return through_torch(make())
    return _through_openvino(key, make, example_hw)


def through_torch(module: nn.Module) -> Network:
    torch.backends.cudnn.deterministic = True
    module = module.eval().to(hardware.device())

    @torch.inference_mode()
    def run(pixels: Array) -> list[Tensor]:
        with hardware.reduced_precision():
            outputs = module(torch.from_numpy(pixels).to(hardware.device()))
            return [values.float() for values in outputs]

    return run


def _through_openvino(key: str, make: Callable[[], nn.Module], example_hw: tuple[int, int]) -> Network:
    openvino = _openvino()
    name = digest(f"{key} {openvino.__version__}".encode())[:24]
    folder = cache_home() / "networks" / name
    core = openvino.Core()
    # The files may be deleted or replaced while the network is in use, so they are read into memory.
    core.set_property({"ENABLE_MMAP": False})
    try:
        model = core.read_model(folder / _NETWORK_FILE)
    except RuntimeError:
        model = _convert(core, make, example_hw, folder)

    settings = {
        "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[hardware.precision()],
        "INFERENCE_NUM_THREADS": hardware.cores(),
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    lock = threading.Lock()

    def run(pixels: Array) -> list[Tensor]:
        with lock:
            outputs_by_image = [request.infer(image[None]).to_tuple() for image in pixels]
        batched = []
        for output in zip(*outputs_by_image, strict=True):
            batched.append(torch.cat([torch.from_numpy(values) for values in output]))
        return batched

    return run


def _convert(core: Any, make: Callable[[], nn.Module], example_hw: tuple[int, int], folder: Path) -> Any:
    """The module as an OpenVINO model that takes one image of any size. A copy is kept in `folder`."""
    openvino = _openvino()
    example = torch.zeros(1, *example_hw, 3, dtype=torch.uint8)
    with warnings.catch_warnings(action="ignore"), torch.no_grad(), TemporaryDirectory() as scratch:
        converted = openvino.convert_model(make().eval(), example_input=example, input=[[1, -1, -1, 3]])
        file = Path(scratch, _NETWORK_FILE)
        openvino.save_model(converted, file, compress_to_fp16=False)
        # Read back, since a network that has been saved differs in its last digits from one that has not.
        model = core.read_model(file)
        # If it cannot be kept, as on a read-only disk, it is converted again at the next start.
        with suppress(OSError), replacing_folder(folder) as draft:
            shutil.copytree(scratch, draft, dirs_exist_ok=True)
    return model


@cache
def _openvino() -> Any:
    # Importing OpenVINO sends telemetry to Intel, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
