"""What a dataset holds, what is wrong with it, and how far its numbers can be trusted. It needs no model."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from boxaudit.datasets.reading import DatasetFiles, require_unchanged
from boxaudit.reports.pages import render
from boxaudit.reports.report import FINDINGS_SHOWN, read_report
from boxaudit.reports.trust import PAIRS_SHOWN, Assumptions, assess, pair_pictures
from boxaudit_core import defaults, rules
from boxaudit_core.duplicates.leakage import Duplicates
from boxaudit_core.records import Dataset, codec
from boxaudit_core.records.schemas import FindingSchema
from boxaudit_core.runtime.progress import Progress
from boxaudit_core.runtime.storage import write_atomically


def describe(
    dataset: str | Path,
    images: str | Path | None = None,
    *,
    out: str | Path | None = None,
    audit: str | Path | None = None,
    recall: float = defaults.RECALL,
    margin: float = defaults.MARGIN,
    accuracy: float = defaults.ACCURACY,
    wrong_classes: float | None = None,
    format: str | None = None,
    names: str | Path | None = None,
    split: str | None = None,
    group_by: str | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Count a dataset, check it by rules, and say how far its numbers can be trusted.

    Args:
        dataset: A folder, a label file or a YOLO data.yaml.
        images: The folder of the images, if they are not with the labels.
        out: A folder for description.json and description.html, which has pictures of the duplicates.
        audit: The folder of an audit of this dataset. With it, the result also says where the errors lie.
        recall: The recall that you expect to measure on the dataset, for the sample sizes.
        margin: The margin that you want to measure that recall within, at 95 % confidence.
        accuracy: A classification accuracy, to show what wrong classes do to it.
        wrong_classes: The share of labels with the wrong class. The default is the audit's estimate.
        format: The dataset's format, if the folder holds several.
        names: A file of YOLO class names: one a line, or YAML.
        split: Read only this split, such as "train".
        group_by: A regular expression. Images whose names give the same match count as near-duplicates.
        progress: Whether to show progress on standard error.

    Returns:
        The content of description.json. `format`, `images`, `annotations`, `classes`, `splits` and `counts` say what
        the dataset holds. `findings`, `near_duplicates`, `leakage` and `conflicting_duplicates` say what is wrong with
        it. `sample_size`, `class_noise`, `slices` and `confusions` say how far to trust it. An entry is None if it
        needs images or an audit that are not there.

    Raises:
        DatasetError: If the dataset cannot be read, or its labels have changed since the audit.
        BoxauditError: If `audit` holds no audit, or an argument is not valid.
    """
    data = DatasetFiles(dataset=dataset, images=images, format=format, names=names, split=split).read()
    report = None
    if audit:
        report = read_report(audit)
        require_unchanged(Path(audit), data)

    duplicates = Duplicates(data, group_by, Progress(progress))
    description = _count_contents(data)
    description["near_duplicates"] = duplicates.groups()
    finding_to_json = codec.writer(FindingSchema())
    findings = [*rules.all_findings(data), *duplicates.unreadable]
    description["findings"] = [finding_to_json(finding) for finding in findings]

    assumptions = Assumptions(recall=recall, margin=margin, accuracy=accuracy, wrong_classes=wrong_classes)
    has_images = bool(duplicates.samples)
    description |= assess(data, duplicates if has_images else None, report, assumptions)

    if out is not None:
        _write_description(description, data, name=Path(dataset).resolve().name, out=Path(out))
    return description


def _count_contents(dataset: Dataset) -> dict[str, Any]:
    labels_per_class = Counter(label.category for sample in dataset.samples for label in sample.labels)
    images_per_split = Counter(sample.split for sample in dataset.samples if sample.split)
    return {
        "format": dataset.format,
        "images": len(dataset.samples),
        "annotations": labels_per_class.total(),
        "classes": {name: labels_per_class[name] for name in dataset.classes},
        "splits": dict(images_per_split),
        "counts": dataset.counts,
    }


def _write_description(description: dict[str, Any], dataset: Dataset, name: str, out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    page = render(
        "description.html",
        name=name,
        trust=description,
        pair_pictures=pair_pictures(description, dataset),
        pairs_shown=PAIRS_SHOWN,
        findings_shown=FINDINGS_SHOWN,
    )
    write_atomically(out / "description.html", page.encode(errors="replace"))
    write_atomically(out / "description.json", json.dumps(description).encode())
