"""Runs a frozen network: through OpenVINO on a CPU, converted once and kept, and through torch on a GPU."""

import hashlib
import shutil
import sys
import threading
import uuid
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
from boxaudit_engine.backbones import hardware
from boxaudit_engine.cache import cache_home

# Takes 8-bit images as (batch, height, width, 3), of any size.
Network = Callable[[Array], list[Tensor]]
_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}


def frozen(key: str, make: Callable[[], nn.Module], example_hw: tuple[int, int]) -> Network:
    """`key` must change whenever what `make` returns would."""
    return through_torch(make()) if hardware.device().type == "cuda" else _through_openvino(key, make, example_hw)


def through_torch(module: nn.Module) -> Network:
    torch.backends.cudnn.deterministic = True
    module = module.eval().to(hardware.device())

    @torch.inference_mode()
    def run(pixels: Array) -> list[Tensor]:
        with hardware.reduced_precision():
            return [values.float() for values in module(torch.from_numpy(pixels).to(hardware.device()))]

    return run


def _through_openvino(key: str, make: Callable[[], nn.Module], example_hw: tuple[int, int]) -> Network:
    openvino = _openvino()
    name = hashlib.sha256(f"{key} {openvino.__version__}".encode()).hexdigest()[:24]
    core, folder = openvino.Core(), cache_home() / "networks" / name
    core.set_property({"ENABLE_MMAP": False})
    try:
        model = core.read_model(folder / "network.xml")
    except RuntimeError:
        example = torch.zeros(1, *example_hw, 3, dtype=torch.uint8)
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), TemporaryDirectory() as scratch:
            converted = openvino.convert_model(make().eval(), example_input=example, input=[[1, -1, -1, 3]])
            openvino.save_model(converted, Path(scratch, "network.xml"), compress_to_fp16=False)
            # Read back, since a network that has been saved differs in its last digits from one that has not.
            model = core.read_model(Path(scratch, "network.xml"))
            _keep(Path(scratch), folder)
    settings = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[hardware.precision()],
        "INFERENCE_NUM_THREADS": hardware.cores(),
        "ENABLE_CPU_PINNING": False,
    }
    request, lock = core.compile_model(model, "CPU", settings).create_infer_request(), threading.Lock()

    def run(pixels: Array) -> list[Tensor]:
        with lock:
            outputs = [request.infer(image[None]).to_tuple() for image in pixels]
        return [torch.cat([torch.from_numpy(one) for one in own]) for own in zip(*outputs, strict=True)]

    return run


def _keep(files: Path, folder: Path) -> None:
    """If it cannot be kept, as on a read-only disk, it is converted again at the next start."""
    draft = folder.with_name(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        shutil.copytree(files, draft)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    shutil.rmtree(draft, ignore_errors=True)


@cache
def _openvino() -> Any:
    # Importing it reports to Intel, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino
