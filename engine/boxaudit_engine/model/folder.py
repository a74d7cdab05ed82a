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
from boxaudit_core.runtime.hashing import digest, digest_of
from boxaudit_core.runtime.storage import read_versioned

FORMAT_VERSION = 2
DESCRIPTION = "model.json"
WEIGHTS = "detector.safetensors"
SCORER = "scorer.json"
IMAGES = "images.json"
THUMBNAILS = "thumbnails.safetensors"
# Since format 2.
EXEMPLARS = "exemplars.safetensors"
FILES = (DESCRIPTION, WEIGHTS, SCORER, IMAGES, THUMBNAILS, EXEMPLARS)


def read_description(folder: Path) -> tuple[ModelInfo, dict[str, Any]]:
    """The model's summary, and the whole of model.json, which also holds the detector's settings."""
    if not (folder / DESCRIPTION).is_file():
        raise ModelError(f"{folder} is not a model folder: it has no {DESCRIPTION}. `boxaudit fit` makes one.")
    description = read_versioned(folder / DESCRIPTION, FORMAT_VERSION, ModelError)
    try:
        return ModelInfoSchema().load(description), description
    except ValidationError as error:
        raise ModelError(f"The model in {folder} is damaged: {error}") from error


def require_free(folder: Path) -> None:
    """Raise unless a model may be saved there. It may replace another model, but no other files."""
    if folder.is_file():
        raise ModelError(f"{folder} is a file; a model needs a folder.")
    if not folder.exists():
        return
    others = {file.name for file in folder.iterdir()} - {*FILES, ".DS_Store"}
    if others:
        raise ModelError(
            f"{folder} holds files that are no part of a model, such as {min(others)}. Choose another folder."
        )


def format_of(folder: Path) -> int:
    _, description = read_description(folder)
    return description["format_version"]


def model_files(folder: Path) -> list[Path]:
    """The files that a model of this one's format consists of."""
    has_exemplars = format_of(folder) >= 2
    return [folder / name for name in FILES if has_exemplars or name != EXEMPLARS]


def model_digest(folder: Path) -> str:
    return _digest(model_files(folder))


def identity(*inputs: object) -> str:
    """A cache key for something that this code computes from those inputs.

    It hashes the source files, since an install from git can change the code without changing its version.
    """
    return digest_of(inputs, _code_digest(), os.environ.get("BOXAUDIT_PRECISION", ""))


@cache
def _code_digest() -> str:
    packages = Path(boxaudit_core.__file__).parent, Path(__file__).parents[1]
    return _digest(file for package in packages for file in sorted(package.rglob("*.py")))


def _digest(files: Iterable[Path]) -> str:
    return digest("".join(digest(file.read_bytes()) for file in files).encode())
