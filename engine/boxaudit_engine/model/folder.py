"""The files of a model folder: JSON and safetensors, and nothing that can run. This needs no torch."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from marshmallow import ValidationError

import boxaudit_core
from boxaudit_core.errors import ModelError
from boxaudit_core.records import ModelInfo
from boxaudit_core.records.schemas import ModelInfoSchema
from boxaudit_core.runtime.hashing import digest
from boxaudit_core.runtime.storage import read_versioned

FORMAT_VERSION = 1
DESCRIPTION, WEIGHTS, SCORER = "model.json", "detector.safetensors", "scorer.json"
IMAGES, THUMBNAILS = "images.json", "thumbnails.safetensors"
FILES = (DESCRIPTION, WEIGHTS, SCORER, IMAGES, THUMBNAILS)


def read_description(folder: Path) -> tuple[ModelInfo, dict[str, Any]]:
    if not (folder / DESCRIPTION).is_file():
        raise ModelError(f"{folder} is not a model folder: it has no {DESCRIPTION}. `boxaudit fit` makes one.")
    description = read_versioned(folder / DESCRIPTION, FORMAT_VERSION, ModelError)
    try:
        return ModelInfoSchema().load(description), description
    except ValidationError as error:
        raise ModelError(f"The model in {folder} is damaged: {error}") from error


def require_free(folder: Path) -> None:
    """A model may replace another model, but nothing else."""
    if folder.is_file():
        raise ModelError(f"{folder} is a file; a model needs a folder.")
    if folder.exists() and (others := {f.name for f in folder.iterdir()} - {*FILES, ".DS_Store"}):
        raise ModelError(
            f"{folder} holds files that are no part of a model, such as {min(others)}. Choose another folder."
        )


def model_digest(folder: Path) -> str:
    return _digest(folder / name for name in FILES)


def identity(*facts: object) -> str:
    """Of something computed from those facts. An install from git changes the code, but not its version."""
    return digest(ascii((facts, _code_digest(), os.environ.get("BOXAUDIT_PRECISION", ""))).encode())


@cache
def _code_digest() -> str:
    packages = Path(boxaudit_core.__file__).parent, Path(__file__).parent
    return _digest(file for package in packages for file in sorted(package.rglob("*.py")))


def _digest(files: Iterable[Path]) -> str:
    return digest("".join(digest(file.read_bytes()) for file in files).encode())
