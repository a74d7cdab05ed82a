"""`audit`: read a dataset, have a backend inspect every image, and write the report."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from marshmallow import ValidationError

from boxaudit.auditing import modelling, shards
from boxaudit.auditing.backends import BackendSpec, with_policy
from boxaudit.auditing.cache import FitRecord, InspectionCache
from boxaudit.auditing.runner import AuditRunner, excuse_absent_images, has_images
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import write_report
from boxaudit_core import defaults
from boxaudit_core.corrections.policy import Policy
from boxaudit_core.errors import BoxauditError, DatasetError
from boxaudit_core.records import DEFAULT_METHOD, METHODS, Dataset, Method, Report, Thresholds
from boxaudit_core.records.schemas import ThresholdsSchema, field_errors
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.statistics.runs import pool_runs
from boxaudit_engine.model.detector_spec import DetectorSpec
from boxaudit_engine.model.model import Model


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
    concurrency: int = defaults.CONCURRENCY,
    shard: str | None = None,
    refit: bool = False,
    method: Method = DEFAULT_METHOD,
    thresholds: Mapping[str, float] | None = None,
    policy: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = defaults.SEED,
    progress: bool = False,
) -> Report:
    """Rank a dataset's likely label errors, and write the report.

    Without a model folder or a URL, a model is first fitted into `out`/model. A later audit into the same folder
    reuses that model while the labels are nearly the same, and inspects only the images that have changed.

    Args:
        dataset: A folder, a label file or a YOLO data.yaml.
        images: The folder of images, if they are not with the labels.
        out: The folder for the report, and for the model if one is fitted.
        model: A model folder, or a detector to calibrate on the dataset: a transformers detector's name or folder,
            or an MMDetection config. By default, a detector is fitted on the dataset's own labels.
        checkpoint: The weights for an MMDetection config.
        predictions: Any detector's predictions, in place of `model`: COCO results, or a folder of YOLO text files.
        prediction_names: A file of the predictions' class names by number, if they are not the dataset's.
        class_map: The dataset's name for each class that the detector or the predictions name differently.
        url: A running boxaudit service, in place of `model`.
        concurrency: How many batches of images are in flight at once.
        shard: "I/N", to audit only part I of N, counting from 0. It needs a model folder or a URL. See `merge`.
        refit: Fit again, even if `out`/model could be reused.
        method: How to score labels: "calibrated" gives probabilities, "uncalibrated" only ranks, "loss" is the
            paper's method, and "score", "entropy" and "pd" are its baselines.
        thresholds: Values for fields of `Thresholds`, which the paper's methods use.
        policy: A labelling policy in TOML. Proposals that are not errors by its rules are left out.
        format: The format to read, such as "coco" or "yolo", if the dataset has several.
        names: A file of YOLO class names: one a line, or YAML.
        split: Read only this split, such as "train".
        group_by: A regular expression. Images whose names give the same match count as near-duplicates.
        seed: The seed for fitting. Runs with the same seed repeat.
        progress: Show progress on standard error.

    Returns:
        The report, with the most suspect labels first.

    Raises:
        DatasetError: The dataset cannot be read, has none of its images, or cannot be fitted on.
        ModelError: The model, the detector or the predictions cannot be used.
        ServiceError: The service cannot be reached, or failed.
        BoxauditError: An option or the policy is wrong, or an extra is not installed.
    """
    if url is not None and (model is not None or predictions is not None):
        raise BoxauditError("Give a URL or a model, not both.")
    if method not in METHODS:
        raise BoxauditError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    spec = BackendSpec.named(
        url=url,
        model=model,
        checkpoint=checkpoint,
        predictions=predictions,
        prediction_names=prediction_names,
        class_map=class_map,
    )
    valid_thresholds = _parse_thresholds(thresholds)
    part = None if shard is None else shards.parse_shard(shard)
    if part is not None and spec.url is None and spec.folder is None:
        raise BoxauditError("Shards must share a model. Make one with `boxaudit fit` and give it, or give a URL.")
    if concurrency < 1:
        raise BoxauditError(f"The concurrency must be at least 1; got {concurrency}.")

    folder = Path(out)
    display = Progress(progress)
    files = DatasetFiles(dataset, images, format=format, names=names, split=split, group_by=group_by)
    whole = files.read(display)
    labelling_policy = None if policy is None else Policy.read(Path(policy))

    def fit_or_reuse(detector: DetectorSpec | None) -> Model:
        # A fit takes long, so refuse now what would be refused after it.
        if detector is None or detector.needs_images:
            _require_images(whole)
        if labelling_policy is not None:
            labelling_policy.require_classes(whole.classes)
        settings = modelling.FitSettings.of(detector, whole, group_by, seed)
        return settings.fit_or_reuse(whole, folder / "model", FitRecord(folder), refit=refit, progress=display)

    with ExitStack() as stack:
        backend = spec.open(stack, fit=fit_or_reuse, single_pass=True)
        model_info = backend.model()
        if model_info.needs_images:
            _require_images(whole)
            if model_info.identity:
                backend = stack.enter_context(InspectionCache(folder).wrap(backend))
        backend = with_policy(backend, policy, whole.classes)
        folder.mkdir(parents=True, exist_ok=True)

        to_audit = excuse_absent_images(whole)
        if part is not None:
            to_audit = shards.take_shard(to_audit, *part)
        runner = AuditRunner(backend, method, valid_thresholds, concurrency)
        report = runner.run(to_audit, Path(dataset).resolve().name, display)

    # A run may span shards, so theirs are found when they are merged.
    report = ranked(pool_runs(report, whole), whole) if part is None else replace(report, shard=part)
    write_report(report, whole, folder, group_by)
    files.write_note(folder, whole)
    return report


def _parse_thresholds(values: Mapping[str, float] | None) -> Thresholds:
    try:
        return ThresholdsSchema().load(values or {})
    except ValidationError as error:
        faults = [f"{name}: {message}" for name, message in field_errors(error).items()]
        raise BoxauditError(" ".join(faults)) from error


def _require_images(dataset: Dataset) -> None:
    if not has_images(dataset):
        raise DatasetError(
            f"None of the {len(dataset.samples)} images could be found. Name their folder with --images."
        )
