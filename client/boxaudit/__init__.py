"""Finds wrong labels in object-detection datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxaudit_core.errors import BoxauditError, DatasetError, ImageError, ModelError, ServiceError

if TYPE_CHECKING:
    from boxaudit.applying import apply
    from boxaudit.auditing import audit
    from boxaudit.client import Client
    from boxaudit.corrupting import corrupt
    from boxaudit.describing import describe
    from boxaudit.evaluating import evaluate
    from boxaudit.glyph_images import emnist_det
    from boxaudit.modelling import fit
    from boxaudit.report import read_report

__all__ = [
    "BoxauditError",
    "Client",
    "DatasetError",
    "ImageError",
    "ModelError",
    "ServiceError",
    "apply",
    "audit",
    "corrupt",
    "describe",
    "emnist_det",
    "evaluate",
    "fit",
    "read_report",
]

# Loaded on first use, which keeps `boxaudit --help` instant.
_HOMES = {
    "Client": "client",
    "apply": "applying",
    "audit": "auditing",
    "corrupt": "corrupting",
    "describe": "describing",
    "emnist_det": "glyph_images",
    "evaluate": "evaluating",
    "fit": "modelling",
    "read_report": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxaudit' has no attribute {name!r}")
    return getattr(import_module(f"boxaudit.{_HOMES[name]}"), name)
