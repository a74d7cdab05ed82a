"""`demo`: a dataset of drawn shapes, with planted errors, audited from its files like any other."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from boxaudit import extras
from boxaudit.auditing.audit import audit
from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.noise import recipes
from boxaudit_core.records import Report

IMAGES, SIZE = 90, 256
# Each shape's corners, as distances from its centre at equal angles.
SHAPES = {"disc": [1.0] * 40, "triangle": [1.0] * 3, "square": [1.0] * 4, "star": [1.0, 0.45] * 5}
ERROR_RATE = 0.12


@dataclass(frozen=True)
class Outcome:
    report: Report
    folder: Path
    planted: int
    found: int


def run(out: Path, seed: int) -> Outcome:
    extras.require("engine", "The demo")
    errors = make_dataset(out / "shapes", IMAGES, seed)
    report = audit(out / "shapes", out=out / "shapes-audit", seed=seed, progress=True)
    return Outcome(report, out / "shapes-audit", sum(map(len, errors.values())), count_found(report, errors))


def count_found(report: Report, errors: dict[str, Array]) -> int:
    """How many errors the top proposals overlap, taking as many proposals as there are errors."""
    top = report.proposals[: sum(map(len, errors.values()))]
    overlaps = (
        geometry.iou(boxes, geometry.stack(p.xyxy for p in top if p.image == name)) for name, boxes in errors.items()
    )
    return sum(int((geometry.match_once(overlap, 0.3) >= 0).sum()) for overlap in overlaps)


def make_dataset(folder: Path, count: int, seed: int, error_rate: float = ERROR_RATE) -> dict[str, Array]:
    """Writes images and COCO labels, and returns the boxes of each image's errors."""
    rng = np.random.default_rng(abs(seed))
    (folder / "images").mkdir(parents=True, exist_ok=True)
    names = [f"images/shapes-{number:03}.jpg" for number in range(count)]
    drawn = [_draw(folder / name, rng) for name in names]
    all_boxes, all_classes = (np.concatenate(part) for part in zip(*drawn, strict=True))
    population = recipes.Population(all_boxes / SIZE, all_classes, np.ones((len(SHAPES),) * 2))
    rates = dict.fromkeys(recipes.PAPER_RECIPES, error_rate / 4)
    annotations: list[dict[str, Any]] = []
    errors = {}
    for image_id, (name, (boxes, classes)) in enumerate(zip(names, drawn, strict=True)):
        planted = recipes.plant(boxes, classes, (SIZE, SIZE), rates, population, rng)
        errors[name] = np.concatenate([planted.xyxy[planted.recipes != ""], boxes[planted.dropped]])
        for box, category in zip(planted.xyxy, planted.classes.tolist(), strict=True):
            bbox = geometry.rounded(geometry.to_xywh(geometry.rounded(box)))
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": category, "bbox": bbox})
    coco = {
        "images": [{"id": id, "file_name": name, "width": SIZE, "height": SIZE} for id, name in enumerate(names)],
        "annotations": annotations,
        "categories": [{"id": id, "name": name} for id, name in enumerate(SHAPES)],
    }
    (folder / "labels.json").write_text(json.dumps(coco))
    return errors


def _draw(file: Path, rng: np.random.Generator) -> tuple[Array, Array]:
    clouds = Image.fromarray(rng.integers(10, 120, (5, 5, 3), dtype=np.uint8))
    image = clouds.resize((2 * SIZE, 2 * SIZE), Image.Resampling.BICUBIC)
    boxes, classes = np.zeros((0, 4)), list[int]()
    for _ in range(12):
        category, radius = int(rng.integers(len(SHAPES))), rng.uniform(26, 36)
        reach = radius * np.array(list(SHAPES.values())[category])
        angles = np.linspace(0, 2 * np.pi, len(reach), endpoint=False) + rng.uniform(0, 2 * np.pi)
        corners = rng.uniform(radius, SIZE - radius, 2) + reach[:, None] * np.column_stack(
            [np.cos(angles), np.sin(angles)]
        )
        box = np.array([geometry.hull(corners.ravel().tolist())])
        if not geometry.iou(box, boxes).any():
            ImageDraw.Draw(image).polygon(
                (2 * corners).ravel().tolist(), fill=tuple(rng.integers(130, 256, 3).tolist())
            )
            boxes, classes = np.concatenate([boxes, box]), [*classes, category]
    image.reduce(2).save(file, quality=92)
    return boxes, np.array(classes)
