"""Sends a whole dataset through one backend, and gathers the answers into a report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from boxaudit.client import BATCH_SIZE
from boxaudit.reports.ordering import ranked
from boxaudit_core import defaults, images, rules
from boxaudit_core.errors import BoxauditError, ImageError, ModelChanged, ServiceError
from boxaudit_core.records import (
    DEFAULT_METHOD,
    PAPER_THRESHOLDS,
    Backend,
    Dataset,
    Finding,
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

SampleResult = tuple[Sample, Inspection | BoxauditError]
# These concern one query: it was too large, was invalid, or made the model fail. Any other stops the audit.
_PER_IMAGE_STATUSES = (413, 422, 500)


@dataclass(frozen=True)
class AuditRunner:
    backend: Backend
    method: Method = DEFAULT_METHOD
    thresholds: Thresholds = PAPER_THRESHOLDS
    # Batches in flight at once, so that one is read and sent while an earlier one is being answered.
    concurrency: int = defaults.CONCURRENCY

    def run(self, dataset: Dataset, name: str, progress: Progress = QUIET) -> Report:
        """Inspect every image, and run the rules. `name` is what the report calls the dataset."""
        model = self.backend.model()
        findings = rules.all_findings(dataset)
        if model.needs_images:
            samples = [sample for sample in dataset.samples if sample.path]
        else:
            samples = [sample for sample in dataset.samples if sample.size_wh]

        proposals: list[Proposal] = []
        image_scores: list[ImageScore] = []
        unchecked_classes: set[str] = set()
        results = self._inspect_all(samples, model.needs_images)
        for sample, result in progress.over(results, "Inspecting", len(samples)):
            if isinstance(result, Inspection):
                image_scores.append(ImageScore(sample.name, result.score))
                proposals += result.proposals
                unchecked_classes.update(result.unchecked_classes)
            elif isinstance(result, ServiceError) and result.status not in _PER_IMAGE_STATUSES:
                raise ServiceError(f"The service failed on {sample.name}: {result}", result.status)
            else:
                findings.append(_failure_finding(sample, result, model.needs_images))
        if self.backend.model().identity != model.identity:
            raise ModelChanged("The service's model changed part of the way through. Run this again.")

        report = Report(
            dataset=name,
            method=model.method_for(self.method),
            summary=_summarise(dataset, len(image_scores), unchecked_classes),
            model=model,
            proposals=tuple(proposals),
            findings=tuple(findings),
            images=tuple(image_scores),
            thresholds=self.thresholds,
        )
        return ranked(report, dataset)

    def _inspect_all(self, samples: Sequence[Sample], needs_images: bool) -> Iterator[SampleResult]:
        batches = [samples[start : start + BATCH_SIZE] for start in range(0, len(samples), BATCH_SIZE)]
        # With no images to read, there is nothing for a second thread to overlap.
        concurrency = self.concurrency if needs_images else 1
        inspect = partial(self._inspect_batch, needs_images=needs_images)
        return chain.from_iterable(parallel_map(inspect, batches, concurrency))

    def _inspect_batch(self, batch: Sequence[Sample], needs_images: bool) -> list[SampleResult]:
        unreadable: list[SampleResult] = []
        readable: list[Sample] = []
        queries: list[Query] = []
        for sample in batch:
            try:
                image = images.read_bytes(sample.path) if sample.path and needs_images else b""
            except ImageError as error:
                unreadable.append((sample, error))
                continue
            readable.append(sample)
            queries.append(Query(image, sample.labels, sample.name, method=self.method, thresholds=self.thresholds))
        results = self.backend.inspect_batch(queries)
        return [*unreadable, *zip(readable, results, strict=True)]


def _failure_finding(sample: Sample, error: BoxauditError, needs_images: bool) -> Finding:
    if not isinstance(error, ImageError):
        code = "image_refused"
    elif needs_images:
        code = "image_unreadable"
    else:
        code = "no_predictions"
    return rules.finding(code, str(error), sample.name)


def _summarise(dataset: Dataset, images_checked: int, unchecked_classes: set[str]) -> Summary:
    # A label file that could not be read stands for an image that was not checked.
    image_count = len(dataset.samples) + dataset.counts.get("unreadable_label_files", 0)
    return Summary(
        format=dataset.format,
        images=image_count,
        images_not_checked=image_count - images_checked,
        annotations=sum(len(sample.labels) for sample in dataset.samples),
        unchecked_classes=tuple(sorted(unchecked_classes)),
    )


def has_images(dataset: Dataset) -> bool:
    """Whether at least one image file was found."""
    return any(sample.path for sample in dataset.samples)


def excuse_absent_images(dataset: Dataset) -> Dataset:
    """If the labels came with no images at all, drop the `image_missing` finding of each whose size is declared.

    This is for work that needs only the sizes.
    """
    if has_images(dataset):
        return dataset
    sized_images = {sample.name for sample in dataset.samples if sample.size_wh}
    findings = [
        finding for finding in dataset.findings if finding.code != "image_missing" or finding.image not in sized_images
    ]
    return replace(dataset, findings=tuple(findings))
