"""`check` itself: finds the batch, asks the model about it, and gives the verdict."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from boxaudit.auditing.backends import BackendSpec, with_policy
from boxaudit.auditing.runner import AuditRunner, excuse_absent_images, has_images
from boxaudit.checking import verdict
from boxaudit.checking.batch import changed_batch, leakage_findings, whole_batch
from boxaudit.checking.history import History
from boxaudit.checking.verdict import Check
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import read_report, write_report
from boxaudit_core import defaults, rules
from boxaudit_core.corrections.decisions import FILE, Decision, not_rejected, read_decisions
from boxaudit_core.errors import BoxauditError, DatasetError, ModelError
from boxaudit_core.records import NO_MODEL, Backend, Dataset, Finding, Report, Summary
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.model import fitting
from boxaudit_engine.model.detector_spec import DetectorSpec
from boxaudit_engine.model.model import Model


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
    max_error_rate: float = defaults.MAX_ERROR_RATE,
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
    """Pass or fail a batch of labels. With no model, URL or predictions, only the rules run.

    Args:
        dataset: A folder, a label file or a YOLO data.yaml.
        images: The folder of images, if they are not with the labels.
        model: A model folder. Its model must be calibrated.
        url: A running boxaudit service, in place of `model`.
        predictions: Any detector's predictions, in place of `model`: COCO results, or a folder of YOLO text files.
            They are calibrated on the whole dataset.
        prediction_names: A file of the predictions' class names by number, if they are not the dataset's.
        class_map: The dataset's name for each class that the predictions name differently.
        since: A git commit or branch. The batch is what has changed since this branch left it. By default, the
            batch is the whole dataset.
        out: A folder for a report on the batch, which `boxaudit review` opens.
        max_error_rate: The batch fails if its share of wrong labels is surely above this.
        decisions: A review's decisions, or its audit's folder. Proposals that were rejected there do not count.
            The decisions in `out`, and those beside the model folder, are always read.
        ignore: The codes of rules to leave out, such as "no_label_file".
        leakage: Also fail if an image of the batch has a near-duplicate in another split. This reads every image.
        policy: A labelling policy in TOML. Proposals that are not errors by its rules do not count.
        format: The format to read, such as "coco" or "yolo", if the dataset has several.
        names: A file of YOLO class names: one a line, or YAML.
        split: Read only this split, such as "train".
        group_by: A regular expression. Images whose names give the same match count as near-duplicates.
        progress: Show progress on standard error.

    Returns:
        The verdict, with its reasons, the estimated error rate, the findings and the likely proposals.

    Raises:
        DatasetError: The dataset cannot be read, or none of its images can be checked.
        ModelError: The model cannot be loaded, or is uncalibrated.
        ServiceError: The service cannot be reached, or failed.
        BoxauditError: An option is wrong, or git cannot tell what has changed.
    """
    _require_valid_limits(max_error_rate, ignore)
    backend_options = [option for option in (model, url, predictions) if option is not None]
    if len(backend_options) > 1:
        raise BoxauditError("Give one of a model, a URL and predictions.")
    if out is not None and Path(out, "report.json").exists() and not read_report(out).batch:
        raise BoxauditError(f"{out} holds a whole audit, whose report this would replace. Choose another --out.")

    past_decisions = _gather_decisions(decisions, out, model)
    display = Progress(progress)
    files = DatasetFiles(
        dataset=Path(dataset).resolve(),
        images=Path(images).resolve() if images else images,
        format=format,
        names=Path(names).resolve() if names else names,
        split=split,
        group_by=group_by,
    )
    whole = files.read(display)
    history = None if since is None else History.since(since, Path(files.dataset))
    if not whole.samples:
        raise DatasetError("Nothing was checked: the dataset has no images.")

    def calibrate(detector: DetectorSpec | None) -> Model:
        assert detector is not None
        return fitting.adopt(detector.open(whole), whole, progress=display)

    with ExitStack() as stack:
        backend = None
        if predictions is not None:
            spec = BackendSpec.named(predictions=predictions, prediction_names=prediction_names, class_map=class_map)
            backend = spec.open(stack, fit=calibrate)
        elif backend_options:
            backend = BackendSpec.named(url=url, model=model).open(stack)

        batch = whole_batch(files, whole) if history is None else changed_batch(files, whole, history)
        to_check = batch.dataset
        if not has_images(whole) and (backend is None or not backend.model().needs_images):
            to_check = excuse_absent_images(to_check)

        report = None
        if backend is not None:
            backend = with_policy(backend, policy, whole.classes)
            report = _audit_batch(to_check, backend, files, past_decisions, display)

    findings = _all_findings(to_check, report)
    if leakage and to_check.samples:
        if not has_images(whole):
            raise DatasetError("Leakage is found from the images, and none is here. Name their folder with --images.")
        findings += leakage_findings(to_check, whole, group_by)
    result = verdict.judge(to_check, _errors_first(findings, ignore), report, max_error_rate)
    result = replace(result, notes=(*result.notes, *batch.notes))
    if out is not None:
        _write_report(report or _rules_only_report(to_check, files), result, files, whole, Path(out))
    return result


def _require_valid_limits(max_error_rate: float, ignore: Sequence[str]) -> None:
    if not 0 <= max_error_rate <= 1:
        raise BoxauditError(f"The highest error rate is a share from 0 to 1, such as 0.05; got {max_error_rate}.")
    unknown = sorted(set(ignore) - set(rules.SEVERITIES))
    if unknown:
        raise BoxauditError(f"There is no rule {unknown[0]!r} to ignore. The rules: {', '.join(rules.SEVERITIES)}.")


def _gather_decisions(path: str | Path | None, out: str | Path | None, model: str | Path | None) -> list[Decision]:
    """Read the decisions of the audit that holds the model, of this check's folder, and at `path`. Oldest first."""
    if path is not None and not Path(path).exists():
        raise BoxauditError(f"There is no file of decisions at {path}.")
    audit_folder = Path(model).resolve().parent if model else None
    decisions: list[Decision] = []
    for location in (audit_folder, out, path):
        if location:
            file = Path(location) if Path(location).is_file() else Path(location, FILE)
            decisions += read_decisions(file)
    return sorted(decisions, key=lambda decision: decision.at)


def _audit_batch(
    batch: Dataset, backend: Backend, files: DatasetFiles, decisions: Sequence[Decision], progress: Progress
) -> Report:
    """Inspect the batch, drop the proposals that were rejected, and rescale the rest to its own error rate."""
    if not backend.model().calibrated:
        raise ModelError(
            "An error rate needs probabilities, and this model is uncalibrated. `boxaudit fit` gives them."
        )
    report = AuditRunner(backend).run(batch, Path(files.dataset).name, progress)
    if batch.samples and not report.images:
        errors = [finding.message for finding in report.findings if finding.severity == "error"]
        cause = errors[0] if errors else ""
        raise DatasetError(f"The model could check none of the {len(batch.samples):,} images. {cause}")
    report = replace(report, proposals=tuple(not_rejected(report.proposals, decisions)))
    return verdict.adjust_to_batch_rate(report, batch)


def _all_findings(batch: Dataset, report: Report | None) -> list[Finding]:
    if report is None:
        return rules.all_findings(batch)
    return [*report.findings, *verdict.swapped_class_findings(batch, report)]


def _errors_first(findings: Iterable[Finding], ignored_codes: Sequence[str]) -> list[Finding]:
    """The findings that are not ignored, with the errors before the rest."""
    kept = [finding for finding in findings if finding.code not in ignored_codes]
    return sorted(kept, key=lambda finding: finding.severity != "error")


def _rules_only_report(batch: Dataset, files: DatasetFiles) -> Report:
    summary = Summary(
        format=batch.format,
        images=len(batch.samples),
        images_not_checked=0,
        annotations=sum(len(sample.labels) for sample in batch.samples),
        unchecked_classes=(),
    )
    return Report(
        dataset=Path(files.dataset).name,
        method="rules",
        summary=summary,
        model=NO_MODEL,
        proposals=(),
        findings=(),
        images=(),
    )


def _write_report(report: Report, result: Check, files: DatasetFiles, whole: Dataset, out: Path) -> None:
    headline = "The check passed." if result.passed else "The check did not pass."
    verdict_text = " ".join([headline, *result.reasons, *result.notes])
    out.mkdir(parents=True, exist_ok=True)
    write_report(replace(report, findings=result.findings, batch=verdict_text), whole, out)
    files.write_note(out, whole)
