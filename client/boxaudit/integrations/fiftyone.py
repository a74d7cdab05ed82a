"""FiftyOne: audits a dataset or a view, and puts the result on it."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from boxaudit.auditing.audit import audit
from boxaudit.reports.report import worth_a_look
from boxaudit_core import geometry, images
from boxaudit_core.errors import DatasetError, ImageError
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Proposal, Report, Suggestion
from boxaudit_core.runtime.storage import write_atomically


def audit_fiftyone(
    samples: Any, field: str = "ground_truth", *, out: str | Path, key: str = "boxaudit", **options: Any
) -> Report:
    """Audit the detections in `field`. `options` are those of `audit`.

    Each detection gets `KEY_score`, `KEY_type`, `KEY_reason` and a suggestion. Each sample gets `KEY_score`, and
    its missing objects in the field `KEY_missing`. Classes and boxes are never changed.
    """
    import fiftyone as fo

    if samples.media_type != "image" or getattr(samples.get_field(field), "document_type", None) != fo.Detections:
        raise DatasetError(f"Wanted a dataset of images with a field {field!r} of Detections.")
    # A view may hide some of an image's labels, which would then look missing.
    samples = samples._root_dataset.select(samples.values("id"))
    if not len(samples):
        raise DatasetError("There are no samples to audit.")
    ids, paths, labels = samples.values(["id", "filepath", field])
    sizes = {id: _size(Path(path)) for id, path in zip(ids, paths, strict=True)}
    folder = Path(os.path.commonpath([Path(path).parent for path in paths]))
    names = {id: Path(path).relative_to(folder).as_posix() for id, path in zip(ids, paths, strict=True)}
    # A sample with nothing in the field was never labelled, and is no background.
    labelled = {id: own.detections for id, own in zip(ids, labels, strict=True) if own is not None}
    Path(out).mkdir(parents=True, exist_ok=True)
    write_atomically(Path(out, "fiftyone.json"), json.dumps(_coco(labelled, names, sizes)).encode())
    report = audit(Path(out, "fiftyone.json"), folder, out=out, **options)

    size_of, scores = {names[id]: size for id, size in sizes.items()}, {one.image: one.score for one in report.images}
    about, missing = {p.annotation_id: p for p in report.proposals}, defaultdict(list)
    for p in worth_a_look(report):
        if p.position is None:
            box = _fractions(p.xyxy, size_of[p.image])
            missing[p.image].append(fo.Detection(label=p.category, bounding_box=box, confidence=p.score))
    values: dict[str, dict[str, Any]] = defaultdict(dict)
    for id, detection in ((id, detection) for id, own in labelled.items() for detection in own):
        checked = names[id] in scores and detection.label not in report.summary.unchecked_classes
        for name, value in _values(about.get(detection.id), checked, sizes[id]):
            values[name][detection.id] = value
    for name, kind in {
        "score": fo.FloatField,
        "type": fo.StringField,
        "reason": fo.StringField,
        "suggested_label": fo.StringField,
        "suggested_box": fo.ListField,
    }.items():
        if not samples.has_field(path := f"{field}.detections.{key}_{name}"):
            samples._root_dataset.add_sample_field(path, kind)
        samples.set_label_values(path, values[name])
    samples.set_values(f"{key}_score", {id: scores.get(names[id]) for id in ids}, key_field="id")
    samples.set_values(
        f"{key}_missing", {id: fo.Detections(detections=missing[names[id]]) for id in ids}, key_field="id"
    )
    return report


def _values(proposal: Proposal | None, checked: bool, size_wh: Size) -> Iterator[tuple[str, Any]]:
    """Every one is set, so that nothing stays from an earlier audit."""
    fix = proposal.suggestion if proposal else Suggestion(None, None)
    yield "score", proposal.score if proposal else 0.0 if checked else None
    yield "type", proposal and proposal.type
    yield "reason", proposal and proposal.reason
    yield "suggested_label", fix.category
    yield "suggested_box", fix.xyxy and _fractions(fix.xyxy, size_wh)


def _coco(labelled: dict[str, list[Any]], names: dict[str, str], sizes: dict[str, Size]) -> dict[str, Any]:
    annotations = [
        {
            "id": one.id,
            "image_id": id,
            "category_id": one.label,
            "bbox": geometry.scaled(one.bounding_box, sizes[id]) if len(one.bounding_box or ()) == 4 else None,
            "iscrowd": int(bool(one.get_attribute_value("iscrowd", 0))),
        }
        for id, own in labelled.items()
        for one in own
    ]
    classes = sorted({one.label for own in labelled.values() for one in own if one.label})
    return {
        "images": [{"id": id, "file_name": names[id]} for id in labelled],
        "annotations": annotations,
        "categories": [{"id": name, "name": name} for name in classes],
    }


def _size(image: Path) -> Size:
    try:
        return images.read_header(image).size_wh
    except ImageError:
        return 1, 1  # the audit reports it


def _fractions(xyxy: Box, size_wh: Size) -> list[float]:
    return list(geometry.to_xywh(geometry.scaled(xyxy, [1 / side for side in size_wh])))
