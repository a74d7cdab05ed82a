"""What a dataset holds, what is wrong with it, and how far its numbers can be trusted. It needs no model."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from boxaudit.datasets.reading import DatasetFiles, require_unchanged
from boxaudit.reports.pages import render
from boxaudit.reports.report import read_report
from boxaudit.reports.trust import PAIRS_SHOWN, Suppose, assess, pair_pictures
from boxaudit_core import rules
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.records import codec
from boxaudit_core.records.schemas import FindingSchema
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.storage import write_atomically


def describe(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    audit: str | Path | None = None,
    recall: float = Suppose.recall,
    margin: float = Suppose.margin,
    accuracy: float = Suppose.accuracy,
    wrong_classes: float | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """With the folder of an `audit`, it also says where the errors lie. `out` gets the result, and a page of it."""
    read, report = DatasetFiles(dataset, images, format, names, split).read(), read_report(audit) if audit else None
    if audit:
        require_unchanged(Path(audit), read)
    duplicates = Duplicates(read, group_by, Progress(progress))
    classes = Counter(label.category for sample in read.samples for label in sample.labels)
    description = {
        "format": read.format,
        "images": len(read.samples),
        "annotations": classes.total(),
        "classes": {name: classes[name] for name in read.classes},
        "splits": dict(Counter(sample.split for sample in read.samples if sample.split)),
        "counts": read.counts,
        "near_duplicates": duplicates.groups(),
        "findings": list(map(codec.writer(FindingSchema()), [*rules.all_findings(read), *duplicates.unreadable])),
        **assess(
            read, duplicates if duplicates.samples else None, report, Suppose(recall, margin, accuracy, wrong_classes)
        ),
    }
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
        shown = {"name": Path(dataset).resolve().name, "pairs": pair_pictures(description, read), "most": PAIRS_SHOWN}
        page = render("description.html", trust=description, **shown)
        write_atomically(Path(out, "description.html"), page.encode(errors="replace"))
        write_atomically(Path(out, "description.json"), json.dumps(description).encode())
    return description
