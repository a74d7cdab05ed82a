"""The order of a report."""

from dataclasses import replace

from boxaudit_core.records import (
    Dataset,
    Report,
)


def ranked(report: Report, dataset: Dataset) -> Report:
    """Ties go by the dataset's order, so that the report does not depend on how the work was divided."""
    order: dict[str | None, int] = {sample.name: index for index, sample in enumerate(dataset.samples)}
    return replace(
        report,
        proposals=tuple(sorted(report.proposals, key=lambda proposal: (-proposal.score, order[proposal.image]))),
        findings=tuple(sorted(report.findings, key=lambda found: order.get(found.image, -1))),
        images=tuple(sorted(report.images, key=lambda image: (-image.score, order[image.image]))),
    )
