"""`check` itself: finds the batch, asks the model about it, and gives the verdict."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from boxaudit.auditing import backends
from boxaudit.auditing.runner import AuditRunner, excusing_absent_images
from boxaudit.checking import batch as batches
from boxaudit.checking import verdict
from boxaudit.checking.history import History
from boxaudit.checking.verdict import MAX_ERROR_RATE, Check
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import read_report, write_report
from boxaudit_core import rules
from boxaudit_core.corrections.decisions import FILE, Decision, not_rejected, read_decisions
from boxaudit_core.errors import BoxauditError, DatasetError, ModelError
from boxaudit_core.records import NO_MODEL, Backend, Dataset, Finding, Report, Summary
from boxaudit_core.runtime.progress import Progress


def check(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    model: str | Path | None = None,
    url: str | None = None,
    predictions: str | Path | None = None,
    prediction_names: str | Path | None = None,
    class_map: Mapping[str, str] | None = None,
    since: str | None = None,
    out: str | Path | None = None,
    max_error_rate: float = MAX_ERROR_RATE,
    decisions: str | Path | None = None,
    ignore: Sequence[str] = (),
    leakage: bool = False,
    policy: str | Path | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    progress: bool = False,
) -> Check:
    """Check the dataset, or what has changed in it `since` a git commit. It raises if it cannot run."""
    if not 0 <= max_error_rate <= 1:
        raise BoxauditError(f"The highest error rate is a share from 0 to 1, such as 0.05; got {max_error_rate}.")
    if unknown := sorted({*ignore} - {*rules.SEVERITIES}):
        raise BoxauditError(f"There is no rule {unknown[0]!r} to ignore. The rules: {', '.join(rules.SEVERITIES)}.")
    if sum(given is not None for given in (model, url, predictions)) > 1:
        raise BoxauditError("Give one of a model, a URL and predictions.")
    if out is not None and Path(out, "report.json").exists() and not read_report(out).batch:
        raise BoxauditError(f"{out} holds a whole audit, whose report this would replace. Choose another --out.")
    made, shown = _decisions(decisions, out, model), Progress(progress)
    images, names = (path and Path(path).resolve() for path in (images, names))
    files = DatasetFiles(Path(dataset).resolve(), images, format, names, split, group_by)
    whole = files.read(shown)
    history = None if since is None else History.since(since, Path(files.dataset))
    if not whole.samples:
        raise DatasetError("Nothing was checked: the dataset has no images.")
    with ExitStack() as stack:
        backend, report = None, None
        if url is not None or model is not None:
            backend = backends.existing(model, url, stack)
        elif predictions is not None:
            backend = backends.calibrated_on(whole, predictions, prediction_names, class_map, shown)
        batch = batches.changed(files, whole, history) if history else batches.whole(files, whole)
        own = batch.dataset
        if not any(sample.path for sample in whole.samples) and not (backend and backend.model().needs_images):
            own = excusing_absent_images(own)
        if backend:
            report = _report(own, backends.with_policy(backend, policy, whole.classes), files, made, shown)
    findings = [*report.findings, *verdict.swapped_classes(own, report)] if report else rules.all_findings(own)
    if leakage and own.samples:
        findings += batches.leaks(own, _with_images(whole), group_by)
    result = verdict.judge(own, _less(findings, ignore), report, max_error_rate)
    result = replace(result, notes=(*result.notes, *batch.notes))
    if out is not None:
        _write(report or _by_rules_alone(own, files), result, files, whole, Path(out))
    return result


def _decisions(given: str | Path | None, out: str | Path | None, model: str | Path | None) -> list[Decision]:
    """From the file that is named, from this check's own folder, and from the audit that the model lies in."""
    if given is not None and not Path(given).exists():
        raise BoxauditError(f"There is no file of decisions at {given}.")
    places = [Path(place) for place in (model and Path(model).resolve().parent, out, given) if place]
    made = (decision for place in places for decision in read_decisions(place if place.is_file() else place / FILE))
    return sorted(made, key=lambda decision: decision.at)


def _report(batch: Dataset, backend: Backend, files: DatasetFiles, made: Sequence[Decision], shown: Progress) -> Report:
    if not backend.model().calibrated:
        raise ModelError(
            "An error rate needs probabilities, and this model is uncalibrated. `boxaudit fit` gives them."
        )
    report = AuditRunner(backend).report(batch, Path(files.dataset).name, shown)
    if batch.samples and not report.images:
        cause = next((found.message for found in report.findings if found.severity == "error"), "")
        raise DatasetError(f"The model could check none of the {len(batch.samples):,} images. {cause}")
    return verdict.at_own_rate(replace(report, proposals=tuple(not_rejected(report.proposals, made))), batch)


def _with_images(dataset: Dataset) -> Dataset:
    if not any(sample.path for sample in dataset.samples):
        raise DatasetError("Leakage is found from the images, and none is here. Name their folder with --images.")
    return dataset


def _less(findings: Iterable[Finding], ignored: Sequence[str]) -> list[Finding]:
    return sorted(
        (found for found in findings if found.code not in ignored), key=lambda found: found.severity != "error"
    )


def _by_rules_alone(batch: Dataset, files: DatasetFiles) -> Report:
    summary = Summary(batch.format, len(batch.samples), 0, sum(len(sample.labels) for sample in batch.samples), ())
    return Report(Path(files.dataset).name, "rules", summary, NO_MODEL, (), (), ())


def _write(report: Report, result: Check, files: DatasetFiles, whole: Dataset, out: Path) -> None:
    said = (f"The check {'passed' if result.passed else 'did not pass'}.", *result.reasons, *result.notes)
    out.mkdir(parents=True, exist_ok=True)
    write_report(replace(report, findings=result.findings, batch=" ".join(said)), whole, out)
    files.note_in(out, whole)
