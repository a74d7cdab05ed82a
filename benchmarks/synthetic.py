"""Large made-up inputs for timing: COCO labels with a model's results, and no images."""

import json
from pathlib import Path

import numpy as np

SIZE_WH, CLASSES = (640, 480), 80


def labels_and_results(folder: Path, images: int, with_results: bool = True) -> None:
    """labels.json has seven labels an image on average. results.json has most, and as many faint boxes again twice."""
    rng, count = np.random.default_rng(0), 7 * images
    image_ids, classes = np.sort(rng.integers(images, size=count)), rng.zipf(1.3, count) % CLASSES

    def boxes(count: int) -> np.ndarray:
        sizes = np.exp(rng.uniform(2.7, 5.5, (count, 1)) + rng.normal(0, 0.2, (count, 2))).clip(8, 400)
        return np.hstack([rng.uniform(0, SIZE_WH - sizes), sizes])

    def records(**columns: np.ndarray) -> list[dict]:
        rows = zip(*(values.round(2).tolist() for values in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    xywh, (width, height) = boxes(count), SIZE_WH
    coco = {
        "info": {},
        "images": [{"id": i, "file_name": f"{i:012}.jpg", "width": width, "height": height} for i in range(images)],
        "annotations": records(
            id=np.arange(count),
            image_id=image_ids,
            category_id=classes,
            bbox=xywh,
            area=xywh[:, 2] * xywh[:, 3],
            iscrowd=np.zeros(count, dtype=int),
        ),
        "categories": [{"id": id, "name": f"class {id}"} for id in range(CLASSES)],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "labels.json").write_text(json.dumps(coco))
    if with_results:
        found = xywh + rng.normal(0, 0.04, xywh.shape) * np.tile(xywh[:, 2:], 2)
        results = records(
            image_id=np.tile(image_ids, 3),
            category_id=np.concatenate([classes, rng.integers(CLASSES, size=2 * count)]),
            bbox=np.concatenate([found, boxes(2 * count)]),
            score=np.concatenate([rng.beta(3, 1, count), 0.05 + 0.9 * rng.beta(1, 9, 2 * count)]),
        )
        (folder / "results.json").write_text(json.dumps(results))
