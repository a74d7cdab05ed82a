"""`audit`: from a dataset and the options to a backend, and from its answers to a report."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from marshmallow import ValidationError

from boxaudit.auditing import backends, modelling, shards
from boxaudit.auditing.cache import InspectionCache
from boxaudit.auditing.runner import AuditRunner, excusing_absent_images
from boxaudit.client import CONCURRENCY, Client
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import write_report
from boxaudit_core.corrections.policy import Policy
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.records import DEFAULT_METHOD, METHODS, Backend, Dataset, Method, Report, Thresholds
from boxaudit_core.records.schemas import ThresholdsSchema, field_errors
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.detectors.kinds import DetectorSpec
from boxaudit_engine.inspector import Inspector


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
    concurrency: int = CONCURRENCY,
    shard: str | None = None,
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
    source, limits = (
        DetectorSpec.named(model, checkpoint, predictions, prediction_names, class_map),
        _thresholds(thresholds),
    )
    part = None if shard is None else shards.parse_shard(shard)
    if part and url is None and (model is None or source is not None):
        raise BoxauditError("Shards must share a model. Make one with `boxaudit fit` and give it, or give a URL.")
    if concurrency < 1:
        raise BoxauditError(f"The concurrency must be at least 1; got {concurrency}.")
    files, shown, out = DatasetFiles(dataset, images, format, names, split, group_by), Progress(progress), Path(out)
    read, house_rules = files.read(shown), None if policy is None else Policy.read(Path(policy))
    with ExitStack() as stack:
        backend: Backend
        if url is not None:
            backend = stack.enter_context(Client(url))
        elif model is not None and source is None:
            backend = Inspector(modelling.load(Path(model)))
        else:
            # Before a long fit, not after it.
            if predictions is None:
                _require_images(read)
            if house_rules:
                house_rules.require_classes(read.classes)
            recipe = modelling.FitSettings.of(source, read, group_by, seed)
            backend = Inspector(recipe.fit_unless_kept(read, out / "model", InspectionCache(out), refit, shown))
        if (info := backend.model()).needs_images:
            _require_images(read)
            backend = stack.enter_context(InspectionCache(out).remembering(backend)) if info.identity else backend
        backend = backends.with_policy(backend, policy, read.classes)
        out.mkdir(parents=True, exist_ok=True)
        own = shards.share_of(excusing_absent_images(read), *part or (0, 1))
        report = AuditRunner(backend, method, limits, concurrency).report(own, Path(dataset).resolve().name, shown)
    report = replace(report, shard=part)
    write_report(report, read, out, group_by)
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
