"""Finds wrong labels in object-detection datasets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

# For type checkers and editors, which cannot follow `__getattr__`. A test keeps this in step with `_EXPORTS`.
if TYPE_CHECKING:
    from boxaudit.auditing.audit import audit as audit
    from boxaudit.auditing.modelling import fit as fit
    from boxaudit.auditing.shards import merge as merge
    from boxaudit.checking.gate import check as check
    from boxaudit.checking.verdict import Check as Check
    from boxaudit.client import Client as Client
    from boxaudit.datasets.agreeing import agree as agree
    from boxaudit.datasets.applying import Applied as Applied
    from boxaudit.datasets.applying import apply as apply
    from boxaudit.datasets.describing import describe as describe
    from boxaudit.datasets.splitting import split as split
    from boxaudit.experiments.corrupting import corrupt as corrupt
    from boxaudit.experiments.evaluating import evaluate as evaluate
    from boxaudit.experiments.glyph_images import emnist_det as emnist_det
    from boxaudit.integrations.fiftyone import audit_fiftyone as audit_fiftyone
    from boxaudit.reports.report import read_report as read_report
    from boxaudit_core.errors import BoxauditError as BoxauditError
    from boxaudit_core.errors import DatasetError as DatasetError
    from boxaudit_core.errors import ImageError as ImageError
    from boxaudit_core.errors import ModelError as ModelError
    from boxaudit_core.errors import ServiceError as ServiceError
    from boxaudit_core.records import ClassQuality as ClassQuality
    from boxaudit_core.records import Finding as Finding
    from boxaudit_core.records import ImageScore as ImageScore
    from boxaudit_core.records import Inspection as Inspection
    from boxaudit_core.records import KnownError as KnownError
    from boxaudit_core.records import Loss as Loss
    from boxaudit_core.records import ModelInfo as ModelInfo
    from boxaudit_core.records import Proposal as Proposal
    from boxaudit_core.records import Report as Report
    from boxaudit_core.records import Run as Run
    from boxaudit_core.records import Suggestion as Suggestion
    from boxaudit_core.records import Summary as Summary
    from boxaudit_core.records import Thresholds as Thresholds
    from boxaudit_core.records import Truth as Truth
    from boxaudit_core.statistics.intervals import corrected_accuracy as corrected_accuracy
    from boxaudit_core.statistics.intervals import measured_accuracy as measured_accuracy
    from boxaudit_core.statistics.intervals import normal_margin as normal_margin
    from boxaudit_core.statistics.intervals import objects_needed as objects_needed
    from boxaudit_core.statistics.intervals import wilson_interval as wilson_interval

# The public names of each module. They are imported on first use, which keeps `boxaudit --help` instant.
_EXPORTS = {
    "boxaudit.auditing.audit": ["audit"],
    "boxaudit.auditing.modelling": ["fit"],
    "boxaudit.auditing.shards": ["merge"],
    "boxaudit.checking.gate": ["check"],
    "boxaudit.checking.verdict": ["Check"],
    "boxaudit.client": ["Client"],
    "boxaudit.datasets.agreeing": ["agree"],
    "boxaudit.datasets.applying": ["Applied", "apply"],
    "boxaudit.datasets.describing": ["describe"],
    "boxaudit.datasets.splitting": ["split"],
    "boxaudit.experiments.corrupting": ["corrupt"],
    "boxaudit.experiments.evaluating": ["evaluate"],
    "boxaudit.experiments.glyph_images": ["emnist_det"],
    "boxaudit.integrations.fiftyone": ["audit_fiftyone"],
    "boxaudit.reports.report": ["read_report"],
    "boxaudit_core.errors": ["BoxauditError", "DatasetError", "ImageError", "ModelError", "ServiceError"],
    "boxaudit_core.records": [
        "ClassQuality",
        "Finding",
        "ImageScore",
        "Inspection",
        "KnownError",
        "Loss",
        "ModelInfo",
        "Proposal",
        "Report",
        "Run",
        "Suggestion",
        "Summary",
        "Thresholds",
        "Truth",
    ],
    "boxaudit_core.statistics.intervals": [
        "corrected_accuracy",
        "measured_accuracy",
        "normal_margin",
        "objects_needed",
        "wilson_interval",
    ],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'boxaudit' has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
