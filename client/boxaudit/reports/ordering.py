"""The order of a report."""

from dataclasses import replace

from boxaudit_core.records import Dataset, Report


def ranked(report: Report, dataset: Dataset) -> Report:
    """Sort proposals and images by falling score, and findings by image, with those about no image first.

    Ties go by the dataset's order, so that the report does not depend on how the work was divided.
    """
    index_of: dict[str | None, int] = {sample.name: index for index, sample in enumerate(dataset.samples)}
    proposals = sorted(report.proposals, key=lambda proposal: (-proposal.score, index_of[proposal.image]))
    findings = sorted(report.findings, key=lambda finding: index_of.get(finding.image, -1))
    images = sorted(report.images, key=lambda image: (-image.score, index_of[image.image]))
    return replace(report, proposals=tuple(proposals), findings=tuple(findings), images=tuple(images))
