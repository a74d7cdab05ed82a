"""From the options of a command to whatever answers its queries."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path

from boxaudit.auditing import modelling
from boxaudit.client import Client
from boxaudit_core.corrections.policy import Policy, WithPolicy
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import Backend, Dataset
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.detectors.kinds import DetectorSpec
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model import fitting


def existing(model: str | Path | None, url: str | None, stack: ExitStack) -> Backend:
    """A service or a model, with nothing fitted."""
    if url is not None and model is None:
        return stack.enter_context(Client(url))
    if model is not None and url is None:
        return modelling.bare_or_fitted(model, None, None)
    raise BoxauditError("Give either --model or --url.")


def calibrated_on(
    dataset: Dataset,
    predictions: str | Path,
    names: str | Path | None,
    mapping: Mapping[str, str] | None,
    shown: Progress,
) -> Backend:
    source = DetectorSpec("predictions", str(predictions), Path(names) if names else None, mapping or {})
    return Inspector(fitting.adopt(source.open(dataset), dataset, progress=shown))


def with_policy(backend: Backend, policy: str | Path | None, classes: Iterable[str] = ()) -> Backend:
    """The policy may name the model's classes, and those."""
    if policy is None:
        return backend
    rules = Policy.read(Path(policy))
    rules.require_classes([*classes, *(known.name for known in backend.model().classes)])
    return WithPolicy(backend, rules)
