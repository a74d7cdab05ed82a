"""Where torch runs, and at what precision."""

import os
from functools import cache

import numpy as np
import torch

from boxaudit_core.errors import BoxauditError
from boxaudit_core.geometry import Array

_PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_GPU_BATCH_SIZE = 16


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@cache
def cores() -> int:
    """The number of threads that torch started with, which follows OMP_NUM_THREADS."""
    return torch.get_num_threads()


def batch_size() -> int:
    """How many images go through the backbones at once. A CPU gains nothing from batches."""
    return _GPU_BATCH_SIZE if torch.cuda.is_available() else 1


def precision() -> str:
    """The backbones' precision: BOXAUDIT_PRECISION if set, or else 16 bits if the processor supports them natively."""
    chosen = os.environ.get("BOXAUDIT_PRECISION")
    if chosen:
        if chosen not in _PRECISIONS:
            raise BoxauditError(f"BOXAUDIT_PRECISION must be one of {', '.join(_PRECISIONS)}; got {chosen!r}.")
        return chosen
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def reduced_precision() -> torch.autocast:
    return torch.autocast(device().type, _PRECISIONS[precision()], enabled=precision() != "fp32")


def to_array(values: torch.Tensor) -> Array:
    return values.cpu().numpy().astype(np.float64)
