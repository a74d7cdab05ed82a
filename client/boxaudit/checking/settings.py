"""The settings of `check` in the nearest pyproject.toml, under [tool.boxaudit.check]."""

import tomllib
from pathlib import Path
from typing import Any

from marshmallow import Schema, ValidationError, fields

from boxaudit_core.errors import BoxauditError
from boxaudit_core.records.schemas import field_errors

_PATHS = (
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
_SOURCES = ("model", "url", "predictions")
_FIELDS: dict[str, fields.Field[Any]] = {
    **{name: fields.String() for name in (*_PATHS, "url", "since", "format", "split", "group_by")},
    "max_error_rate": fields.Float(),
    "leakage": fields.Boolean(),
    "ignore": fields.List(fields.String()),
}


def with_settings(given: dict[str, Any]) -> dict[str, Any]:
    """The command line's options, of which None is one not given, over the file's."""
    given, settings = {name: value for name, value in given.items() if value is not None}, _read()
    if given.keys() & _SOURCES:
        settings = {name: value for name, value in settings.items() if name not in _SOURCES}
    if "dataset" not in (options := settings | given):
        raise BoxauditError("Name the dataset, or set `dataset` under [tool.boxaudit.check] in pyproject.toml.")
    return options


def _read() -> dict[str, Any]:
    files = (folder / "pyproject.toml" for folder in (Path.cwd(), *Path.cwd().parents))
    if (file := next((file for file in files if file.is_file()), None)) is None:
        return {}
    try:
        table = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {}).get("boxaudit", {}).get("check", {})
        settings = Schema.from_dict(_FIELDS)().load({name.replace("-", "_"): value for name, value in table.items()})
    except ValidationError as error:
        faults = " ".join(f"{name.replace('_', '-')}: {text}" for name, text in field_errors(error).items())
        raise BoxauditError(f"[tool.boxaudit.check] in {file} is wrong. {faults}") from error
    except (ValueError, AttributeError) as error:
        raise BoxauditError(f"{file} cannot be read as TOML: {error}.") from error
    return {name: file.parent / value if name in _PATHS else value for name, value in settings.items()}
