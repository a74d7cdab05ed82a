"""`audit`: from a dataset and the options to a backend, and from its answers to a report."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from marshmallow import ValidationError

from boxaudit import modelling
from boxaudit.client import Client
from boxaudit.inspecting import inspect_all
from boxaudit.memory import Memory
from boxaudit.reading import DatasetFiles
from boxaudit.report import write_report
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.policy import Policy, WithPolicy
from boxaudit_core.progress import Progress
from boxaudit_core.records import DEFAULT_METHOD, METHODS, Backend, Dataset, Method, Report, Thresholds
from boxaudit_core.schemas import ThresholdsSchema, field_errors
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.sources import Source


def audit(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    model: str | Path | None = None,
    checkpoint: str | Path | None = None,
    predictions: str | Path | None = None,
    prediction_names: str | Path | None = None,
    class_map: Mapping[str, str] | None = None,
    url: str | None = None,
    refit: bool = False,
    method: Method = DEFAULT_METHOD,
    thresholds: Mapping[str, float] | None = None,
    policy: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Rank the dataset's likely label errors, and write the report into `out`.

    Unless `model` is a model folder or `url` is given, the model is `out`/model. That is fitted first, unless
    it was fitted on nearly these labels and `refit` is off.
    """
    if url is not None and (model is not None or predictions is not None):
        raise BoxauditError("Give a URL or a model, not both.")
    if method not in METHODS:
        raise BoxauditError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    source, limits = Source.named(model, checkpoint, predictions, prediction_names, class_map), _thresholds(thresholds)
    files, shown, out = DatasetFiles(dataset, images, format, names, split), Progress(progress), Path(out)
    read, house_rules = files.read(shown), None if policy is None else Policy.read(Path(policy))
    with ExitStack() as stack:
        backend: Backend
        if url is not None:
            backend = stack.enter_context(Client(url))
        else:
            if model is not None and source is None:
                folder = Path(model)
                loaded = modelling.load(folder)
            else:
                # Before a long fit, not after it.
                if predictions is None:
                    _require_images(read)
                if house_rules:
                    house_rules.require_classes(read.classes)
                recipe, folder = modelling.Recipe.of(source, read, group_by, seed), out / "model"
                loaded = recipe.fit_unless_kept(read, folder, Memory(out), refit, shown)
            backend = Inspector(loaded)
            if loaded.info.needs_images:
                backend = stack.enter_context(Memory(out).remembering(backend, folder))
        if backend.model().needs_images:
            _require_images(read)
        if house_rules:
            house_rules.require_classes([*read.classes, *(known.name for known in backend.model().classes)])
            backend = WithPolicy(backend, house_rules)
        out.mkdir(parents=True, exist_ok=True)
        report = inspect_all(read, Path(dataset).resolve().name, backend, method, limits, shown)
    write_report(report, read, out)
    files.note_in(out, read)
    return report


def _thresholds(given: Mapping[str, float] | None) -> Thresholds:
    try:
        return ThresholdsSchema().load(given or {})
    except ValidationError as error:
        raise BoxauditError(" ".join(f"{name}: {text}" for name, text in field_errors(error).items())) from error


def _require_images(dataset: Dataset) -> None:
    if not any(sample.path for sample in dataset.samples):
        raise DatasetError(
            f"None of the {len(dataset.samples)} images could be found. Name their folder with --images."
        )
