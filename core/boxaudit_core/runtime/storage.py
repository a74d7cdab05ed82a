"""Atomic writes of files and folders, and reading of the versioned JSON files that boxaudit wrote."""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from boxaudit_core.errors import BoxauditError


def write_atomically(file: Path, data: bytes) -> None:
    draft = _hidden_sibling(file)
    try:
        draft.write_bytes(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def require_empty(folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise BoxauditError(f"{folder} is there already and is not an empty folder. Choose another with --out.")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder to fill, and on success rename it to `folder`, which must be absent or empty."""
    require_empty(folder)
    with _draft_beside(folder) as draft:
        yield draft
        draft.replace(folder.resolve())


@contextmanager
def replacing_folder(folder: Path) -> Iterator[Path]:
    """Like `new_folder`, but whatever `folder` held is deleted once the draft is in its place."""
    folder = folder.resolve()
    old = _hidden_sibling(folder)
    with _draft_beside(folder) as draft:
        yield draft
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    shutil.rmtree(old, ignore_errors=True)


@contextmanager
def _draft_beside(folder: Path) -> Iterator[Path]:
    draft = _hidden_sibling(folder.resolve())
    try:
        draft.mkdir(parents=True)
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _hidden_sibling(path: Path) -> Path:
    """An unused name on the same file system, so that a rename from it is atomic."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def read_versioned(file: Path, newest: int, error: type[BoxauditError]) -> dict[str, Any]:
    """Read a JSON object. Raise `error` if that fails, or if its format_version is absent or above `newest`."""
    try:
        document = json.loads(file.read_bytes())
    except (OSError, ValueError) as cause:
        raise error(f"{file} cannot be read: {cause}.") from cause
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise error(f"{file} was not written by boxaudit: it has no format_version.")
    if version > newest:
        raise error(f"{file} has format version {version}; this boxaudit reads up to {newest}. Upgrade it.")
    return document
