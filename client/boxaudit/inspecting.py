"""A whole dataset through one backend."""

from collections.abc import Sequence

from boxaudit_core import images, rules
from boxaudit_core.errors import BoxauditError, ImageError, ServiceError
from boxaudit_core.overlapping import overlapped
from boxaudit_core.progress import Progress
from boxaudit_core.records import (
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

# A second batch is read and sent while the first is being answered.
BATCH, BATCHES_AT_ONCE = 8, 2
Result = tuple[Sample, Inspection | BoxauditError]


def inspect_all(
    dataset: Dataset, name: str, backend: Backend, method: Method, thresholds: Thresholds, shown: Progress
) -> Report:
    model, findings = backend.model(), rules.all_findings(dataset)
    samples = [sample for sample in dataset.samples if (sample.path if model.needs_images else sample.size_wh)]
    if not any(sample.path for sample in samples):
        sized = {sample.name for sample in samples}
        findings = [found for found in findings if not (found.code == "image_missing" and found.image in sized)]

    def ask(batch: Sequence[Sample]) -> list[Result]:
        queries, unread = [], list[Result]()
        for sample in batch:
            try:
                image = images.read_bytes(sample.path) if sample.path and model.needs_images else b""
                queries.append((sample, Query(image, sample.labels, sample.name, method, thresholds)))
            except ImageError as error:
                unread.append((sample, error))
        answers = backend.inspect_batch([query for _, query in queries]) if queries else []
        return [*unread, *zip((sample for sample, _ in queries), answers, strict=True)]

    batches = [samples[start : start + BATCH] for start in range(0, len(samples), BATCH)]
    answered = overlapped(ask, batches, BATCHES_AT_ONCE if model.needs_images else 1)
    proposals, unchecked, scores = list[Proposal](), set[str](), list[ImageScore]()
    for sample, result in shown.over((one for batch in answered for one in batch), "Inspecting", len(samples)):
        if isinstance(result, Inspection):
            scores.append(ImageScore(sample.name, result.score))
            proposals += result.proposals
            unchecked.update(result.unchecked_classes)
        elif isinstance(result, ServiceError) and result.status not in (413, 422):
            raise ServiceError(f"The service failed on {sample.name}: {result}", result.status)
        else:
            unseen = "image_unreadable" if model.needs_images else "no_predictions"
            code = unseen if isinstance(result, ImageError) else "image_refused"
            findings.append(rules.finding(code, str(result), sample.name))
    proposals.sort(key=lambda proposal: -proposal.score)
    scores.sort(key=lambda image: -image.score)
    listed = len(dataset.samples) + dataset.counts.get("unreadable_label_files", 0)
    labels = sum(len(sample.labels) for sample in dataset.samples)
    summary = Summary(dataset.format, listed, listed - len(scores), labels, tuple(sorted(unchecked)))
    ranked = tuple(proposals), tuple(findings), tuple(scores)
    return Report(name, model.method_for(method), summary, model, *ranked, thresholds)
