"""A whole dataset through one backend, and the report of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from boxaudit.client import BATCH, CONCURRENCY
from boxaudit.reports.ordering import ranked
from boxaudit_core import images, rules
from boxaudit_core.errors import BoxauditError, ImageError, ModelChanged, ServiceError
from boxaudit_core.records import (
    DEFAULT_METHOD,
    PAPER_THRESHOLDS,
    Backend,
    Dataset,
    ImageScore,
    Inspection,
    Method,
    Proposal,
    Query,
    Report,
    Sample,
    Summary,
    Thresholds,
)
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import QUIET, Progress

Result = tuple[Sample, Inspection | BoxauditError]


@dataclass(frozen=True)
class AuditRunner:
    """A later batch is read and sent while an earlier one is being answered, up to `concurrency`."""

    backend: Backend
    method: Method = DEFAULT_METHOD
    thresholds: Thresholds = PAPER_THRESHOLDS
    concurrency: int = CONCURRENCY

    def report(self, dataset: Dataset, name: str, shown: Progress = QUIET) -> Report:
        model, findings = self.backend.model(), rules.all_findings(dataset)
        samples = [sample for sample in dataset.samples if (sample.path if model.needs_images else sample.size_wh)]
        batches = [samples[start : start + BATCH] for start in range(0, len(samples), BATCH)]
        at_once = self.concurrency if model.needs_images else 1
        answered = parallel_map(lambda batch: self._ask(batch, model.needs_images), batches, at_once)
        proposals, unchecked, scores = list[Proposal](), set[str](), list[ImageScore]()
        for sample, result in shown.over((one for batch in answered for one in batch), "Inspecting", len(samples)):
            if isinstance(result, Inspection):
                scores.append(ImageScore(sample.name, result.score))
                proposals += result.proposals
                unchecked.update(result.unchecked_classes)
            elif isinstance(result, ServiceError) and result.status not in (413, 422, 500):
                raise ServiceError(f"The service failed on {sample.name}: {result}", result.status)
            else:
                unseen = "image_unreadable" if model.needs_images else "no_predictions"
                code = unseen if isinstance(result, ImageError) else "image_refused"
                findings.append(rules.finding(code, str(result), sample.name))
        if self.backend.model().identity != model.identity:
            raise ModelChanged("The service's model changed part of the way through. Run this again.")
        listed = len(dataset.samples) + dataset.counts.get("unreadable_label_files", 0)
        labels = sum(len(sample.labels) for sample in dataset.samples)
        summary = Summary(dataset.format, listed, listed - len(scores), labels, tuple(sorted(unchecked)))
        found = tuple(proposals), tuple(findings), tuple(scores)
        return ranked(Report(name, model.method_for(self.method), summary, model, *found, self.thresholds), dataset)

    def _ask(self, batch: Sequence[Sample], with_images: bool) -> list[Result]:
        queries, unread = [], list[Result]()
        for sample in batch:
            try:
                image = images.read_bytes(sample.path) if sample.path and with_images else b""
                queries.append((sample, Query(image, sample.labels, sample.name, self.method, self.thresholds)))
            except ImageError as error:
                unread.append((sample, error))
        answers = self.backend.inspect_batch([query for _, query in queries])
        return [*unread, *zip((sample for sample, _ in queries), answers, strict=True)]


def excusing_absent_images(dataset: Dataset) -> Dataset:
    """Labels that come with no images at all are no fault, where the work needs only their declared sizes."""
    if any(sample.path for sample in dataset.samples):
        return dataset
    sized = {sample.name for sample in dataset.samples if sample.size_wh}
    kept = (found for found in dataset.findings if not (found.code == "image_missing" and found.image in sized))
    return replace(dataset, findings=tuple(kept))
