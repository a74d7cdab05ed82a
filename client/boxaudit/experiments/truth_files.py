"""Reads and writes truth.json, the list of a dataset's known errors."""

import json
from pathlib import Path

from marshmallow import ValidationError

from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats.files import read_json
from boxaudit_core.records import ERROR_TYPES, Truth, codec
from boxaudit_core.records.schemas import TruthSchema
from boxaudit_core.runtime.storage import write_atomically


def write_truth(truth: Truth, file: Path) -> None:
    write_atomically(file, json.dumps(TruthSchema().dump(truth)).encode())


def read_truth(path: Path) -> Truth:
    """Read a truth file, or the truth.json in a folder. It must list at least one error."""
    file = path / "truth.json" if path.is_dir() else path
    try:
        truth = codec.reader(TruthSchema())(read_json(file))
    except (TypeError, ValueError, ValidationError) as error:
        raise BoxauditError(f"{path} is no truth file, as `boxaudit corrupt` writes one: {error}.") from error
    if not truth.errors:
        raise BoxauditError(f"{path} lists no errors, so there is nothing to find.")
    if truth.only not in (None, *ERROR_TYPES):
        raise BoxauditError(f"In {path}, `only` must be one of {', '.join(ERROR_TYPES)}; got {truth.only!r}.")
    return truth
