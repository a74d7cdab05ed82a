"""Finds wrong labels in object-detection datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from boxaudit_core.errors import BoxauditError, DatasetError, ImageError, ModelError, ServiceError

if TYPE_CHECKING:
    from boxaudit.auditing.audit import audit
    from boxaudit.auditing.modelling import fit
    from boxaudit.auditing.shards import merge
    from boxaudit.checking.gate import check
    from boxaudit.client import Client
    from boxaudit.datasets.agreeing import agree
    from boxaudit.datasets.applying import apply
    from boxaudit.datasets.describing import describe
    from boxaudit.datasets.splitting import split
    from boxaudit.experiments.corrupting import corrupt
    from boxaudit.experiments.evaluating import evaluate
    from boxaudit.experiments.glyph_images import emnist_det
    from boxaudit.integrations.fiftyone import audit_fiftyone
    from boxaudit.reports.report import read_report
    from boxaudit_core.statistics.intervals import (
        corrected_accuracy,
        measured_accuracy,
        normal_margin,
        objects_needed,
        wilson_interval,
    )

__all__ = [
    "BoxauditError",
    "Client",
    "DatasetError",
    "ImageError",
    "ModelError",
    "ServiceError",
    "agree",
    "apply",
    "audit",
    "audit_fiftyone",
    "check",
    "corrected_accuracy",
    "corrupt",
    "describe",
    "emnist_det",
    "evaluate",
    "fit",
    "measured_accuracy",
    "merge",
    "normal_margin",
    "objects_needed",
    "read_report",
    "split",
    "wilson_interval",
]

# Loaded on first use, which keeps `boxaudit --help` instant.
_HOMES = {
    "Client": "boxaudit.client",
    "agree": "boxaudit.datasets.agreeing",
    "apply": "boxaudit.datasets.applying",
    "audit": "boxaudit.auditing.audit",
    "audit_fiftyone": "boxaudit.integrations.fiftyone",
    "check": "boxaudit.checking.gate",
    "corrected_accuracy": "boxaudit_core.statistics.intervals",
    "corrupt": "boxaudit.experiments.corrupting",
    "describe": "boxaudit.datasets.describing",
    "emnist_det": "boxaudit.experiments.glyph_images",
    "evaluate": "boxaudit.experiments.evaluating",
    "fit": "boxaudit.auditing.modelling",
    "measured_accuracy": "boxaudit_core.statistics.intervals",
    "merge": "boxaudit.auditing.shards",
    "normal_margin": "boxaudit_core.statistics.intervals",
    "objects_needed": "boxaudit_core.statistics.intervals",
    "read_report": "boxaudit.reports.report",
    "split": "boxaudit.datasets.splitting",
    "wilson_interval": "boxaudit_core.statistics.intervals",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'boxaudit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
