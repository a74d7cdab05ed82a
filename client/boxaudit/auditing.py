"""`fit` and `audit`: a whole dataset through one backend, into a report."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from boxaudit import extras
from boxaudit.client import Client
from boxaudit.report import write_report
from boxaudit_core import images as image_files
from boxaudit_core import rules
from boxaudit_core.errors import BoxauditError, DatasetError, ImageError, ServiceError
from boxaudit_core.formats import read_dataset
from boxaudit_core.policy import Policy, WithPolicy
from boxaudit_core.progress import Progress
from boxaudit_core.records import (
    DEFAULT_METHOD,
    METHODS,
    Backend,
    Dataset,
    ImageScore,
    Inspection,
    Method,
    ModelInfo,
    Proposal,
    Query,
    Report,
    Sample,
    Summary,
)
from boxaudit_engine.model_folder import detector_source, require_free

BATCH = 8


def fit(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    model: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> ModelInfo:
    """Fit a model on the dataset's own labels, into the folder `out`.

    With `model`, a `transformers` detector's name or folder, that detector is calibrated on them instead.
    """
    if model is not None and not detector_source(model):
        raise BoxauditError(f"{model} is fitted already. Give a `transformers` detector, or no model.")
    shown, source = Progress(progress), None if model is None else str(model)
    return _fit(_read(dataset, images, format, names, split, shown), source, Path(out), group_by, seed, shown)


def audit(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path,
    model: str | Path | None = None,
    url: str | None = None,
    method: Method = DEFAULT_METHOD,
    policy: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Report:
    """Rank the dataset's likely label errors, and write report.json and report.html into `out`.

    Unless `model` is a model folder or `url` is given, a model is first fitted into `out`/model.
    """
    if model is not None and url is not None:
        raise BoxauditError("Give a model or a URL, not both.")
    if method not in METHODS:
        raise BoxauditError(f"Unknown method {method!r}; choose from {', '.join(METHODS)}.")
    shown, out = Progress(progress), Path(out)
    source = None if model is None else detector_source(model)
    read = _read(dataset, images, format, names, split, shown)
    if not any(sample.path for sample in read.samples):
        raise DatasetError(f"None of the {len(read.samples)} images could be found. Name their folder with --images.")
    house_rules = None if policy is None else Policy.read(Path(policy))
    if house_rules and (model is None or source) and url is None:
        house_rules.require_classes(read.classes)  # before a long fit, not after it
    out.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        backend: Backend
        if url is not None:
            backend = stack.enter_context(Client(url))
        else:
            if model is None or source:
                _fit(read, source, model := out / "model", group_by, seed, shown)
            backend = _in_process(Path(model))
        if house_rules:
            house_rules.require_classes([*read.classes, *(known.name for known in backend.model().classes)])
            backend = WithPolicy(backend, house_rules)
        report = _inspect_all(read, Path(dataset).resolve().name, backend, method, shown)
    write_report(report, read, out)
    return report


def _read(
    path: str | Path,
    images: str | Path | None,
    format: str | None,
    names: str | Path | None,
    split: str | None,
    shown: Progress,
) -> Dataset:
    dataset = read_dataset(path, images, format=format, names=names, split=split)
    labels = sum(len(sample.labels) for sample in dataset.samples)
    counts = {"images": len(dataset.samples), "labels": labels, "classes": len(dataset.classes), **dataset.counts}
    shown.say(
        f"Read as {dataset.format}: " + ", ".join(f"{n:,} {what.replace('_', ' ')}" for what, n in counts.items())
    )
    return dataset


def _fit(
    dataset: Dataset, source: str | None, out: Path, group_by: str | None, seed: int, shown: Progress
) -> ModelInfo:
    extras.require("engine", "Fitting a model")
    require_free(out)
    if not 0 <= seed < 2**32:
        raise BoxauditError(f"The seed must be from 0 to {2**32 - 1}, got {seed}.")
    out.parent.mkdir(parents=True, exist_ok=True)
    from boxaudit_engine import fitting

    model = fitting.fit(dataset, source=source, seed=seed, group_by=group_by, progress=shown)
    model.save(out)
    return model.info


def _in_process(model: Path) -> Backend:
    extras.require("engine", "Running a model in process")
    from boxaudit_engine.cache import DiskCache
    from boxaudit_engine.inspector import Inspector

    return Inspector.load(model, DiskCache())


def _inspect_all(dataset: Dataset, name: str, backend: Backend, method: Method, shown: Progress) -> Report:
    model, findings = backend.model(), rules.all_findings(dataset)
    samples = [sample for sample in dataset.samples if sample.path]
    proposals: list[Proposal] = []
    unchecked: set[str] = set()
    scores: list[ImageScore] = []
    for sample, result in shown.over(_results(samples, backend, method), "Inspecting", len(samples)):
        if isinstance(result, Inspection):
            scores.append(ImageScore(sample.name, result.score))
            proposals += result.proposals
            unchecked.update(result.unchecked_classes)
        elif isinstance(result, ServiceError) and result.status not in (413, 422):
            raise ServiceError(f"The service failed on {sample.name}: {result}", result.status)
        else:
            code = "image_unreadable" if isinstance(result, ImageError) else "image_refused"
            findings.append(rules.finding(code, str(result), sample.name))
    proposals.sort(key=lambda proposal: -proposal.score)
    scores.sort(key=lambda image: -image.score)
    images = len(dataset.samples) + dataset.counts.get("unreadable_label_files", 0)
    labels = sum(len(sample.labels) for sample in dataset.samples)
    summary = Summary(dataset.format, images, images - len(scores), labels, tuple(sorted(unchecked)))
    return Report(name, method, summary, model, tuple(proposals), tuple(findings), tuple(scores))


def _results(
    samples: Sequence[Sample], backend: Backend, method: Method
) -> Iterator[tuple[Sample, Inspection | BoxauditError]]:
    for start in range(0, len(samples), BATCH):
        batch: list[tuple[Sample, Query]] = []
        for sample in samples[start : start + BATCH]:
            try:
                if sample.path:
                    batch.append(
                        (sample, Query(image_files.read_bytes(sample.path), sample.labels, sample.name, method))
                    )
            except ImageError as error:
                yield sample, error
        if batch:
            yield from zip((sample for sample, _ in batch), backend.inspect_batch([q for _, q in batch]), strict=True)
