"""An audit in parts: each shard's share of a dataset, and `merge`, which joins their reports."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from boxaudit.datasets.reading import audited_dataset, noted_labels
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import read_report, write_report
from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import Dataset, Report


def parse_shard(text: str) -> tuple[int, int]:
    given = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not given or int(given[1]) >= int(given[2]):
        raise BoxauditError(f"A shard is I/N, where I counts from 0 to N - 1, as in 0/4 to 3/4; got {text!r}.")
    return int(given[1]), int(given[2])


def share_of(dataset: Dataset, index: int, count: int) -> Dataset:
    """Every Nth image. What concerns no image goes to the first shard."""
    owner: dict[str | None, int] = {sample.name: at % count for at, sample in enumerate(dataset.samples)}
    findings = tuple(found for found in dataset.findings if owner.get(found.image, 0) == index)
    return replace(
        dataset, samples=dataset.samples[index::count], findings=findings, counts={} if index else dataset.counts
    )


def merge(
    shards: Sequence[str | Path],
    *,
    out: str | Path,
    dataset: str | Path | None = None,
    images: str | Path | None = None,
) -> Report:
    """Write the report that one audit would have given into `out`. Name each shard's folder, or the one above them."""
    folders = [folder for given in shards for folder in _audits_in(Path(given), Path(out))]
    parts = [read_report(folder) for folder in folders]
    _require_whole(parts, folders)
    files, read = audited_dataset(folders[0], dataset, images)
    summary = replace(
        parts[0].summary,
        images=sum(part.summary.images for part in parts),
        images_not_checked=sum(part.summary.images_not_checked for part in parts),
        annotations=sum(part.summary.annotations for part in parts),
        unchecked_classes=tuple(sorted({name for part in parts for name in part.summary.unchecked_classes})),
    )
    whole = replace(
        parts[0],
        summary=summary,
        shard=None,
        proposals=tuple(one for part in parts for one in part.proposals),
        findings=tuple(one for part in parts for one in part.findings),
        images=tuple(one for part in parts for one in part.images),
    )
    Path(out).mkdir(parents=True, exist_ok=True)
    write_report(report := ranked(whole, read), read, Path(out), files.group_by)
    files.note_in(Path(out), read)
    return report


def _audits_in(folder: Path, out: Path) -> list[Path]:
    below = [file.parent for file in sorted(folder.glob("*/report.json")) if file.parent.resolve() != out.resolve()]
    if below:
        return below
    if folder.resolve() == out.resolve():
        raise BoxauditError(f"The merged report would replace the shard in {out}. Choose another --out.")
    return [folder]


def _require_whole(parts: Sequence[Report], folders: Sequence[Path]) -> None:
    def audit(part: Report, folder: Path) -> dict[str, object]:
        settings = {"method": (part.method, part.thresholds), "number of shards": part.shard and part.shard[1]}
        return {"labels": noted_labels(folder), "model or policy": part.model.identity, **settings}

    first, seen = audit(parts[0], folders[0]), Counter[int]()
    for part, folder in zip(parts, folders, strict=True):
        if part.shard is None:
            raise BoxauditError(f"{folder} holds a whole audit, not a shard.")
        if differing := [what for what, value in audit(part, folder).items() if value != first[what]]:
            raise BoxauditError(f"{folders[0]} and {folder} are not of one audit: they differ in the {differing[0]}.")
        seen[part.shard[0]] += 1
        count = part.shard[1]
    if wrong := [f"{i}/{count} is {'there twice' if seen[i] else 'missing'}" for i in range(count) if seen[i] != 1]:
        raise BoxauditError(f"Nothing was merged, since shard {', '.join(wrong[:20])}.")
