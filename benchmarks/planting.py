"""Errors of the kinds that people make, written as COCO labels with the truth beside them."""

import json
from pathlib import Path

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.noise import recipes
from boxaudit_core.records import Dataset

RECIPES = ("lookalike", "side", "double", "merge")


def plant_human_errors(dataset: Dataset, rate: float, seed: int, out: Path) -> None:
    """A class is taken for the one nearest it in size, and only the smallest third of objects are left out."""
    rng, names = np.random.default_rng(seed), list(dataset.classes)
    boxes = [geometry.stack(label.xyxy for label in sample.labels) for sample in dataset.samples]
    classes = [np.array([names.index(label.category) for label in s.labels], dtype=int) for s in dataset.samples]
    areas, all_classes = geometry.area(np.concatenate(boxes)), np.concatenate(classes)
    typical = np.array([np.log(np.median(areas[all_classes == index])) for index in range(len(names))])
    nearest = (np.abs(typical[:, None] - typical) + 99 * np.eye(len(names))).argmin(1)
    population = recipes.Population(np.zeros((0, 4)), np.zeros(0), np.eye(len(names))[nearest])
    share, small = rate / (len(RECIPES) + 1), np.quantile(areas, 1 / 3)

    def xywh(box: np.ndarray) -> list[float]:
        return list(geometry.to_xywh(geometry.rounded(box)))

    annotations, errors = [], []
    for sample, xyxy, kinds in zip(dataset.samples, boxes, classes, strict=True):
        left_out = (geometry.area(xyxy) <= small) & (rng.random(len(xyxy)) < 3 * share)
        wrong = [("missing", None, xyxy[i], xyxy[i], kinds[i]) for i in np.flatnonzero(left_out)]
        xyxy, kinds = xyxy[~left_out], kinds[~left_out]
        planted = recipes.plant(xyxy, kinds, sample.size_wh, dict.fromkeys(RECIPES, share), population, rng)
        for i in rng.permutation(len(planted.xyxy)):
            id, source = len(annotations), planted.source[i]
            annotations.append(
                {
                    "id": id,
                    "image_id": sample.name,
                    "category_id": int(planted.classes[i]),
                    "bbox": xywh(planted.xyxy[i]),
                }
            )
            if recipe := planted.recipes[i]:
                wrong.append((recipes.TYPE_OF[recipe], id, planted.xyxy[i], xyxy[source], kinds[source]))
        errors += [
            {"type": kind, "image": sample.name, "annotation_id": id, "bbox": xywh(box)}
            | {"true_bbox": xywh(true_box), "true_category": names[true_class]}
            for kind, id, box, true_box, true_class in wrong
        ]
    images = [{"id": sample.name, "file_name": sample.name} for sample in dataset.samples]
    categories = [{"id": id, "name": name} for id, name in enumerate(names)]
    (out / "noisy.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    (out / "truth.json").write_text(json.dumps({"errors": errors}))
