"""Finds wrong labels in object-detection datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxaudit_core.errors import BoxauditError, DatasetError, ImageError, ModelError, ServiceError

if TYPE_CHECKING:
    from boxaudit.auditing import audit, fit
    from boxaudit.client import Client
    from boxaudit.describing import describe
    from boxaudit.report import read_report

__all__ = [
    "BoxauditError",
    "Client",
    "DatasetError",
    "ImageError",
    "ModelError",
    "ServiceError",
    "audit",
    "describe",
    "fit",
    "read_report",
]

# Loaded on first use, which keeps `boxaudit --help` instant.
_HOMES = {"Client": "client", "audit": "auditing", "fit": "auditing", "describe": "describing", "read_report": "report"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxaudit' has no attribute {name!r}")
    return getattr(import_module(f"boxaudit.{_HOMES[name]}"), name)
