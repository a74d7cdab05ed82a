"""Takes the weights and class names out of a checkpoint, and runs none of its pickled code."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from boxaudit_core.errors import ModelError


class _Inert:
    """Replaces every class or function that a checkpoint names, and does nothing. Most belong to training logs."""

    def __new__(cls, *_: Any) -> "_Inert":
        return super().__new__(cls)

    def __setstate__(self, _: Any) -> None: ...


def read_checkpoint(file: Path) -> tuple[dict[str, torch.Tensor], list[str] | None]:
    """The checkpoint's weights, and its class names if it has them."""
    try:
        content = load_file(file) if file.suffix == ".safetensors" else _unpickled(file)
    except (OSError, RuntimeError, ValueError, EOFError, LookupError, pickle.UnpicklingError, SafetensorError) as error:
        # Only the cause is passed on, because the rest of torch's message advises loading the file unsafely.
        details = str(error).rpartition("WeightsUnpickler error:")[2]
        cause = details.strip().partition("\n")[0]
        raise ModelError(f"{file} cannot be read as a checkpoint without running code from it: {cause}") from error
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise ModelError(f"{file} holds no state_dict.")
    # Distributed training puts "module." before every key.
    weights = {key.removeprefix("module."): value for key, value in state.items() if isinstance(value, torch.Tensor)}
    return weights, _class_names(content.get("meta"))


def _class_names(meta: Any) -> list[str] | None:
    """Versions of MMDetection keep them in different places."""
    match meta:
        case {"dataset_meta": {"classes": [*names]}} | {"dataset_meta": {"CLASSES": [*names]}} | {"CLASSES": [*names]}:
            return [str(name) for name in names]
    return None


def _unpickled(file: Path) -> Any:
    unsafe_names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
    with torch.serialization.safe_globals([(_Inert, name) for name in unsafe_names]):
        return torch.load(file, map_location="cpu", weights_only=True)
