"""Writes a dataset that boxaudit made as a new COCO file."""

import json
from collections.abc import Sequence
from pathlib import Path

from boxaudit_core import geometry
from boxaudit_core.formats.coco import as_number
from boxaudit_core.records import Dataset
from boxaudit_core.runtime.storage import write_atomically


def write_coco(dataset: Dataset, file: Path) -> None:
    """Images and classes keep the ids that they have, so that a model's COCO results still fit."""
    class_ids = {name: id for id, name in (dataset.class_ids or {}).items()}
    category_ids = dict(
        zip(dataset.classes, _own_or_new([class_ids.get(name) for name in dataset.classes]), strict=True)
    )
    image_ids = _own_or_new([sample.ids[0] if sample.ids else None for sample in dataset.samples])
    images, annotations = [], []
    for image_id, sample in zip(image_ids, dataset.samples, strict=True):
        width, height = sample.size_wh or (0, 0)
        images.append({"id": image_id, "file_name": sample.name, "width": width, "height": height})
        for label in sample.labels:
            bbox = geometry.rounded(geometry.to_xywh(geometry.rounded(label.xyxy)))
            record = {"id": label.id, "image_id": image_id, "category_id": category_ids[label.category], "bbox": bbox}
            flags = {"iscrowd": int(label.crowd)} | ({"ignore": 1} if label.difficult else {})
            mask = {"segmentation": json.loads(label.mask)} if label.mask else {}
            annotations.append({**record, "area": round(bbox[2] * bbox[3], 2), **flags, **mask})
    categories = [{"id": id, "name": name} for name, id in category_ids.items()]
    document = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    write_atomically(file, json.dumps(document).encode())


def _own_or_new(ids: Sequence[str | None]) -> Sequence[int | str]:
    if len({*ids} - {None}) < len(ids):
        return range(1, len(ids) + 1)
    return [as_number(id) for id in ids if id is not None]
