"""What a dataset holds and what is wrong with it, with no model."""

from collections import Counter
from pathlib import Path
from typing import Any

from boxaudit_core import groups, rules
from boxaudit_core.formats import read_dataset
from boxaudit_core.progress import Progress
from boxaudit_core.schemas import FindingSchema


def describe(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    read = read_dataset(dataset, images, format=format, names=names, split=split)
    _, prints, unreadable = groups.fingerprint_all(read.samples, Progress(progress))
    members: dict[int, list[str]] = {}
    for image, group in zip(prints, groups.Index(prints, group_by).groups().tolist(), strict=True):
        members.setdefault(group, []).append(image.name)
    classes = Counter(label.category for sample in read.samples for label in sample.labels)
    return {
        "format": read.format,
        "images": len(read.samples),
        "annotations": classes.total(),
        "classes": {name: classes[name] for name in read.classes},
        "splits": dict(Counter(sample.split for sample in read.samples if sample.split)),
        "counts": read.counts,
        "near_duplicates": [group for group in members.values() if len(group) > 1],
        "findings": FindingSchema(many=True).dump([*rules.all_findings(read), *unreadable]),
    }
