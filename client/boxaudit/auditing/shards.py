"""An audit in parts: each shard's share of a dataset, and `merge`, which joins their reports."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from boxaudit.datasets.reading import audited_dataset, audited_label_digests
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import read_report, write_report
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import Dataset, Report
from boxaudit_core.statistics.runs import pool_runs

# An error message lists at most this many shards.
_MAX_LISTED_SHARDS = 20


def parse_shard(text: str) -> tuple[int, int]:
    """Parse "I/N" into the shard's index and the number of shards."""
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise BoxauditError(f"A shard is I/N, where I counts from 0 to N - 1, as in 0/4 to 3/4; got {text!r}.")
    return int(match[1]), int(match[2])


def take_shard(dataset: Dataset, index: int, count: int) -> Dataset:
    """Every `count`th image from `index`. Findings and counts that concern no image go to the first shard."""
    shard_of: dict[str | None, int] = {sample.name: position % count for position, sample in enumerate(dataset.samples)}
    return replace(
        dataset,
        samples=dataset.samples[index::count],
        findings=tuple(finding for finding in dataset.findings if shard_of.get(finding.image, 0) == index),
        counts=dataset.counts if index == 0 else {},
    )


def merge(
    shards: Sequence[str | Path],
    *,
    out: str | Path,
    dataset: str | Path | None = None,
    images: str | Path | None = None,
) -> Report:
    """Join the reports of an audit's shards into the report that an undivided audit would have given.

    Args:
        shards: Each shard's folder, or the folder that holds them.
        out: The folder for the whole report.
        dataset: The audited dataset, if it has moved.
        images: Its images, if they have moved.

    Returns:
        The whole report.

    Raises:
        DatasetError: The dataset cannot be found, or its labels have changed since the audit.
        BoxauditError: A shard is missing, is there twice, or belongs to another audit.
    """
    out = Path(out)
    folders = [folder for path in shards for folder in _shard_folders(Path(path), out)]
    parts = [read_report(folder) for folder in folders]
    _require_one_whole_audit(parts, folders)
    files, whole = audited_dataset(folders[0], dataset, images)
    out.mkdir(parents=True, exist_ok=True)
    report = ranked(pool_runs(ranked(_concatenate(parts), whole), whole), whole)
    write_report(report, whole, out, files.group_by)
    files.write_note(out, whole)
    return report


def _shard_folders(folder: Path, out: Path) -> list[Path]:
    """The subfolders that hold a report, apart from `out`. If there are none, the folder is itself a shard's."""
    subfolders = [file.parent for file in sorted(folder.glob("*/report.json"))]
    subfolders = [subfolder for subfolder in subfolders if subfolder.resolve() != out.resolve()]
    if subfolders:
        return subfolders
    if folder.resolve() == out.resolve():
        raise BoxauditError(f"The merged report would replace the shard in {out}. Choose another --out.")
    return [folder]


def _concatenate(parts: Sequence[Report]) -> Report:
    unchecked_classes = {name for part in parts for name in part.summary.unchecked_classes}
    summary = replace(
        parts[0].summary,
        images=sum(part.summary.images for part in parts),
        images_not_checked=sum(part.summary.images_not_checked for part in parts),
        annotations=sum(part.summary.annotations for part in parts),
        unchecked_classes=tuple(sorted(unchecked_classes)),
    )
    return replace(
        parts[0],
        summary=summary,
        shard=None,
        proposals=tuple(proposal for part in parts for proposal in part.proposals),
        findings=tuple(finding for part in parts for finding in part.findings),
        images=tuple(image for part in parts for image in part.images),
    )


def _require_one_whole_audit(parts: Sequence[Report], folders: Sequence[Path]) -> None:
    expected = _shared_settings(parts[0], folders[0])
    copies: Counter[int] = Counter()
    for part, folder in zip(parts, folders, strict=True):
        if part.shard is None:
            raise BoxauditError(f"{folder} holds a whole audit, not a shard.")
        for setting, value in _shared_settings(part, folder).items():
            if value != expected[setting]:
                raise BoxauditError(f"{folders[0]} and {folder} are not of one audit: they differ in the {setting}.")
        index, count = part.shard
        copies[index] += 1

    faults = []
    for index in range(count):
        if copies[index] == 0:
            faults.append(f"{index}/{count} is missing")
        elif copies[index] > 1:
            faults.append(f"{index}/{count} is there twice")
    if faults:
        raise BoxauditError(f"Nothing was merged, since shard {', '.join(faults[:_MAX_LISTED_SHARDS])}.")


def _shared_settings(part: Report, folder: Path) -> dict[str, object]:
    """What all the shards of one audit have in common, under the names that an error message uses."""
    return {
        "labels": audited_label_digests(folder),
        "model or policy": part.model.identity,
        "method": (part.method, part.thresholds),
        "number of shards": part.shard[1] if part.shard else None,
    }
