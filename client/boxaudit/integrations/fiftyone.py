"""FiftyOne: audits a dataset or a view, and writes the results to its fields."""

import json
import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxaudit.auditing.audit import audit
from boxaudit.reports.report import worth_a_look
from boxaudit_core import geometry, images
from boxaudit_core.errors import DatasetError, ImageError
from boxaudit_core.geometry import Box, Size
from boxaudit_core.records import Proposal, Report
from boxaudit_core.runtime.storage import write_atomically


@dataclass(frozen=True)
class _Image:
    """What the audit needs of one FiftyOne sample."""

    sample_id: str
    # Its path below the folder that holds all the images.
    name: str
    size_wh: Size
    # None if it was never labelled. It is then left out of the audit, and not taken for background.
    detections: list[Any] | None


def audit_fiftyone(
    samples: Any, field: str = "ground_truth", *, out: str | Path, key: str = "boxaudit", **options: Any
) -> Report:
    """Audit a FiftyOne dataset, and write the results to it. Its classes and boxes are never changed.

    Each detection gets `KEY_score`, `KEY_type`, `KEY_reason`, `KEY_suggested_label` and `KEY_suggested_box`.
    Each sample gets `KEY_score`, and its missing objects as detections in `KEY_missing`.

    Args:
        samples: A FiftyOne dataset of images, or a view of one. A view only chooses the samples: all of their
            labels are audited, even those that it hides.
        field: The field of `Detections` to audit. A sample with nothing in it is not audited.
        out: The folder for the report, the fitted model, and a COCO copy of the labels.
        key: The prefix of the fields that are written.
        **options: Passed to `audit`.

    Returns:
        The report, as `audit` returns it.

    Raises:
        DatasetError: If there are no samples, they are not images, or `field` does not hold `Detections`.
        BoxauditError: For any reason that `audit` raises it.
    """
    import fiftyone as fo

    if samples.media_type != "image" or getattr(samples.get_field(field), "document_type", None) != fo.Detections:
        raise DatasetError(f"Wanted a dataset of images with a field {field!r} of Detections.")
    # A view may hide some of an image's labels, which would then look missing.
    samples = samples._root_dataset.select(samples.values("id"))
    if not len(samples):
        raise DatasetError("There are no samples to audit.")

    image_folder, dataset = _read_samples(samples, field)
    coco_file = Path(out, "fiftyone.json")
    coco_file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(coco_file, json.dumps(_as_coco(dataset)).encode())
    report = audit(coco_file, image_folder, out=out, **options)

    _write_detection_fields(samples, f"{field}.detections.{key}", dataset, report)
    _write_sample_fields(samples, key, dataset, report)
    return report


def _read_samples(samples: Any, field: str) -> tuple[Path, list[_Image]]:
    """Return the folder that holds all the images, and the images."""
    sample_ids, filepaths, field_values = samples.values(["id", "filepath", field])
    paths = [Path(filepath) for filepath in filepaths]
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    dataset = [
        _Image(
            sample_id=sample_id,
            name=path.relative_to(folder).as_posix(),
            size_wh=_image_size(path),
            detections=None if value is None else value.detections,
        )
        for sample_id, path, value in zip(sample_ids, paths, field_values, strict=True)
    ]
    return folder, dataset


def _image_size(path: Path) -> Size:
    try:
        return images.read_header(path).size_wh
    except ImageError:
        # Any size will do, since the audit reports the image as unreadable.
        return 1, 1


def _as_coco(dataset: list[_Image]) -> dict[str, Any]:
    """Build a COCO document with FiftyOne's own ids.

    `write_coco` is not used, because it rounds boxes and cannot write a detection that lacks its box or its class.
    Those have to reach the audit, which reports them.
    """
    image_records = []
    annotations = []
    classes = set()
    for image in dataset:
        if image.detections is None:
            continue
        image_records.append({"id": image.sample_id, "file_name": image.name})
        for detection in image.detections:
            has_box = len(detection.bounding_box or ()) == 4
            annotations.append(
                {
                    "id": detection.id,
                    "image_id": image.sample_id,
                    "category_id": detection.label,
                    "bbox": geometry.scaled(detection.bounding_box, image.size_wh) if has_box else None,
                    "iscrowd": 1 if detection.get_attribute_value("iscrowd", 0) else 0,
                }
            )
            if detection.label:
                classes.add(detection.label)
    categories = [{"id": name, "name": name} for name in sorted(classes)]
    return {"images": image_records, "annotations": annotations, "categories": categories}


def _write_detection_fields(samples: Any, path_prefix: str, dataset: list[_Image], report: Report) -> None:
    """Set every field of every detection, so that nothing remains of an earlier audit."""
    import fiftyone as fo

    field_types = {
        "score": fo.FloatField,
        "type": fo.StringField,
        "reason": fo.StringField,
        "suggested_label": fo.StringField,
        "suggested_box": fo.ListField,
    }
    proposal_by_id = {proposal.annotation_id: proposal for proposal in report.proposals}
    checked_images = {image.image for image in report.images}
    # By field, and then by detection id.
    values: dict[str, dict[str, Any]] = {name: {} for name in field_types}
    for image in dataset:
        for detection in image.detections or ():
            proposal = proposal_by_id.get(detection.id)
            if proposal:
                fields = _proposal_fields(proposal, image.size_wh)
            elif image.name in checked_images and detection.label not in report.summary.unchecked_classes:
                fields = {"score": 0.0}
            else:
                fields = {}
            for name in field_types:
                values[name][detection.id] = fields.get(name)

    for name, field_type in field_types.items():
        path = f"{path_prefix}_{name}"
        if not samples.has_field(path):
            samples._root_dataset.add_sample_field(path, field_type)
        samples.set_label_values(path, values[name])


def _proposal_fields(proposal: Proposal, size_wh: Size) -> dict[str, Any]:
    fix = proposal.suggestion
    return {
        "score": proposal.score,
        "type": proposal.type,
        "reason": proposal.reason,
        "suggested_label": fix.category,
        "suggested_box": _normalised_xywh(fix.xyxy, size_wh) if fix.xyxy else None,
    }


def _write_sample_fields(samples: Any, key: str, dataset: list[_Image], report: Report) -> None:
    import fiftyone as fo

    score_by_name = {image.image: image.score for image in report.images}
    scores = {image.sample_id: score_by_name.get(image.name) for image in dataset}
    samples.set_values(f"{key}_score", scores, key_field="id")

    size_by_name = {image.name: image.size_wh for image in dataset}
    missing_by_name = defaultdict(list)
    for proposal in worth_a_look(report):
        # A proposal that refers to no label is a missing object.
        if proposal.position is None:
            box = _normalised_xywh(proposal.xyxy, size_by_name[proposal.image])
            detection = fo.Detection(label=proposal.category, bounding_box=box, confidence=proposal.score)
            missing_by_name[proposal.image].append(detection)
    missing = {image.sample_id: fo.Detections(detections=missing_by_name[image.name]) for image in dataset}
    samples.set_values(f"{key}_missing", missing, key_field="id")


def _normalised_xywh(xyxy: Box, size_wh: Size) -> list[float]:
    """A box as FiftyOne stores it, in fractions of the image's width and height."""
    width, height = size_wh
    return list(geometry.to_xywh(geometry.scaled(xyxy, [1 / width, 1 / height])))
