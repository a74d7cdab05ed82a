"""Large made-up inputs for timing: COCO labels with a model's results, and no images."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset, Label, Sample

SIZE_WH = (640, 480)
CLASSES = tuple(f"class {index}" for index in range(80))
LABELS_PER_IMAGE = 7


def labels_and_results(folder: Path, images: int, with_results: bool = True) -> None:
    """Write labels.json, and results.json with a detection near each label and two faint false ones for each."""
    rng = np.random.default_rng(0)
    label_count = LABELS_PER_IMAGE * images
    image_ids = np.sort(rng.integers(images, size=label_count))
    # A few classes are common and most are rare, as in COCO.
    class_ids = rng.zipf(1.3, label_count) % len(CLASSES)
    xywh = _random_boxes(label_count, rng)
    folder.mkdir(parents=True, exist_ok=True)
    write_coco(_dataset(images, image_ids, class_ids, xywh), folder / "labels.json")
    if with_results:
        (folder / "results.json").write_text(json.dumps(_results(image_ids, class_ids, xywh, rng)))


def repeated(dataset: Dataset, times: int) -> Dataset:
    """That many copies of the dataset. Copy n has its images in the folder n, and "n-" before its label ids."""
    samples = []
    for copy in range(times):
        for sample in dataset.samples:
            labels = tuple(replace(label, id=f"{copy}-{label.id}") for label in sample.labels)
            samples.append(replace(sample, name=f"{copy}/{sample.name}", labels=labels, ids=()))
    return replace(dataset, samples=tuple(samples))


def _random_boxes(count: int, rng: np.random.Generator) -> Array:
    """Nearly square boxes (N, 4) in xywh inside the image, with sides that are log-uniform from about 15 to 245 px."""
    log_sides = rng.uniform(2.7, 5.5, (count, 1)) + rng.normal(0, 0.2, (count, 2))
    sizes = np.exp(log_sides).clip(8, 400)
    corners = rng.uniform(0, SIZE_WH - sizes)
    return np.hstack([corners, sizes])


def _dataset(images: int, image_ids: Array, class_ids: Array, xywh: Array) -> Dataset:
    labels_by_image: list[list[Label]] = [[] for _ in range(images)]
    rows = zip(image_ids.tolist(), class_ids.tolist(), xywh.round(2).tolist(), strict=True)
    for label_id, (image_id, class_id, box) in enumerate(rows):
        labels_by_image[image_id].append(Label(label_id, CLASSES[class_id], geometry.from_xywh(box)))
    samples = tuple(
        Sample(name=f"{image_id:012}.jpg", path=None, size_wh=SIZE_WH, labels=tuple(labels), ids=(str(image_id),))
        for image_id, labels in enumerate(labels_by_image)
    )
    names_by_id = {str(index): name for index, name in enumerate(CLASSES)}
    return Dataset(format="coco", classes=CLASSES, samples=samples, findings=(), counts={}, class_ids=names_by_id)


def _results(image_ids: Array, class_ids: Array, xywh: Array, rng: np.random.Generator) -> list[dict[str, object]]:
    true_count = len(xywh)
    false_count = 2 * true_count
    jittered = xywh + rng.normal(0, 0.04, xywh.shape) * np.tile(xywh[:, 2:], 2)
    columns = {
        "image_id": np.tile(image_ids, 3),
        "category_id": np.concatenate([class_ids, rng.integers(len(CLASSES), size=false_count)]),
        "bbox": np.concatenate([jittered, _random_boxes(false_count, rng)]),
        "score": np.concatenate([rng.beta(3, 1, true_count), 0.05 + 0.9 * rng.beta(1, 9, false_count)]),
    }
    rows = zip(*(column.round(2).tolist() for column in columns.values()), strict=True)
    return [dict(zip(columns, row, strict=True)) for row in rows]
