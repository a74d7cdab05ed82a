"""The settings of `check` in the nearest pyproject.toml, under [tool.boxaudit.check]."""

import tomllib
from pathlib import Path
from typing import Any

from marshmallow import Schema, ValidationError, fields

from boxaudit_core.errors import BoxauditError
from boxaudit_core.records.schemas import field_errors

# These are relative to the folder of pyproject.toml.
_PATH_SETTINGS = (
    "dataset",
    "images",
    "names",
    "model",
    "predictions",
    "prediction_names",
    "out",
    "decisions",
    "policy",
    "junit",
)
_TEXT_SETTINGS = ("url", "since", "format", "split", "group_by")
_FIELDS: dict[str, fields.Field[Any]] = {
    **{name: fields.String() for name in (*_PATH_SETTINGS, *_TEXT_SETTINGS)},
    "max_error_rate": fields.Float(),
    "leakage": fields.Boolean(),
    "ignore": fields.List(fields.String()),
}
# A check takes only one of these, so any of them on the command line overrides all three in the file.
_BACKEND_SETTINGS = ("model", "url", "predictions")


def with_settings(command_line: dict[str, Any]) -> dict[str, Any]:
    """Fill in from the file the options that are None on the command line."""
    overrides = {name: value for name, value in command_line.items() if value is not None}
    file = _nearest_pyproject()
    settings = {} if file is None else _read_settings(file)
    if any(name in overrides for name in _BACKEND_SETTINGS):
        settings = {name: value for name, value in settings.items() if name not in _BACKEND_SETTINGS}
    options = settings | overrides
    if "dataset" not in options:
        raise BoxauditError("Name the dataset, or set `dataset` under [tool.boxaudit.check] in pyproject.toml.")
    return options


def _nearest_pyproject() -> Path | None:
    for folder in (Path.cwd(), *Path.cwd().parents):
        file = folder / "pyproject.toml"
        if file.is_file():
            return file
    return None


def _read_settings(file: Path) -> dict[str, Any]:
    try:
        document = tomllib.loads(file.read_text(encoding="utf-8-sig"))
        table = document.get("tool", {}).get("boxaudit", {}).get("check", {})
        table = {name.replace("-", "_"): value for name, value in table.items()}
        settings = Schema.from_dict(_FIELDS)().load(table)
    except ValidationError as error:
        faults = " ".join(f"{name.replace('_', '-')}: {message}" for name, message in field_errors(error).items())
        raise BoxauditError(f"[tool.boxaudit.check] in {file} is wrong. {faults}") from error
    except (ValueError, AttributeError) as error:
        raise BoxauditError(f"{file} cannot be read as TOML: {error}.") from error
    return {name: file.parent / value if name in _PATH_SETTINGS else value for name, value in settings.items()}
