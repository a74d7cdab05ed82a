"""Writes a dataset as a new COCO file. It holds only what the records hold; `coco.patch` edits a user's own file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxaudit_core import geometry
from boxaudit_core.formats.ids import as_number
from boxaudit_core.records import Dataset, Label
from boxaudit_core.runtime.storage import write_atomically


def write_coco(dataset: Dataset, file: Path) -> None:
    """Images and classes keep the ids that they have, so that a model's COCO results still fit."""
    id_of_class = {name: id for id, name in (dataset.class_ids or {}).items()}
    class_ids = _existing_or_new_ids([id_of_class.get(name) for name in dataset.classes])
    category_ids = dict(zip(dataset.classes, class_ids, strict=True))
    image_ids = _existing_or_new_ids([sample.ids[0] if sample.ids else None for sample in dataset.samples])

    images = []
    annotations = []
    for image_id, sample in zip(image_ids, dataset.samples, strict=True):
        width, height = sample.size_wh or (0, 0)
        images.append({"id": image_id, "file_name": sample.name, "width": width, "height": height})
        for label in sample.labels:
            annotations.append(_annotation(label, image_id, category_ids[label.category]))
    categories = [{"id": id, "name": name} for name, id in category_ids.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_atomically(file, json.dumps(document).encode())


def _annotation(label: Label, image_id: int | str, category_id: int | str) -> dict[str, Any]:
    x, y, w, h = geometry.rounded(geometry.to_xywh(geometry.rounded(label.xyxy)))
    record = {
        "id": label.id,
        "image_id": image_id,
        "category_id": category_id,
        "bbox": [x, y, w, h],
        "area": round(w * h, 2),
        "iscrowd": int(label.crowd),
    }
    if label.difficult:
        record["ignore"] = 1
    if label.mask:
        record["segmentation"] = json.loads(label.mask)
    return record


def _existing_or_new_ids(ids: Sequence[str | None]) -> Sequence[int | str]:
    """The ids, unless one is missing or repeated. Then all are numbered from 1."""
    present = [id for id in ids if id is not None]
    if len(set(present)) < len(ids):
        return range(1, len(ids) + 1)
    return [as_number(id) for id in present]
