"""Says which extra a command lacks, before any work is done."""

from importlib.util import find_spec

from boxaudit_core.errors import BoxauditError
from boxaudit_engine.detectors.kinds import kind_named

_ENGINE = ("torch", "torchvision", "transformers", "openvino")
_SERVICE = (*_ENGINE, "flask", "waitress", "apispec", "prometheus_client")
_MODULES = {
    "engine": _ENGINE,
    "mmdetection": (*_ENGINE, "mmdet", "mmengine", "mmcv"),
    "service": _SERVICE,
    "torchserve": (*_SERVICE, "ts", "model_archiver"),
}


def require(extra: str, purpose: str) -> None:
    """Raise unless the pip extra is installed. `purpose` starts the message, as in "Serving"."""
    lacking = [module for module in _MODULES[extra] if find_spec(module) is None]
    if lacking:
        raise BoxauditError(
            f"{purpose} needs the `{extra}` extra ({lacking[0]} is not installed). "
            f"Install boxaudit again with it; in a checkout: pip install '.[{extra}]'"
        )


def require_detector(kind: str) -> None:
    extra = kind_named(kind).extra
    if extra:
        require(extra, "Fitting or running this model")
