"""`demo`: a dataset of drawn shapes, with planted errors, audited from its files like any other."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from boxaudit import extras
from boxaudit.auditing.audit import audit
from boxaudit_core import geometry
from boxaudit_core.formats.coco_writer import write_coco
from boxaudit_core.geometry import Array
from boxaudit_core.noise import recipes
from boxaudit_core.records import PAPER_THRESHOLDS, Dataset, Label, Report, Sample

IMAGES = 90
# The side of an image, in pixels.
SIZE = 256
# Each shape's corners, as distances from its centre at equal angles.
SHAPES = {"disc": [1.0] * 40, "triangle": [1.0] * 3, "square": [1.0] * 4, "star": [1.0, 0.45] * 5}
ERROR_RATE = 0.12

_CLASSES = tuple(SHAPES)
# This many shapes are tried on each image. One that would overlap another is left out.
_TRIES = 12
_RADIUS_RANGE = (26, 36)
# Images are drawn this many times too large and then shrunk, which smooths the edges.
_SUPERSAMPLING = 2


@dataclass(frozen=True)
class Outcome:
    """The audit and its folder, how many errors were `planted`, and how many of them it `found`."""

    report: Report
    folder: Path
    planted: int
    found: int


def run(out: Path, seed: int) -> Outcome:
    extras.require("engine", "The demo")
    dataset_folder = out / "shapes"
    audit_folder = out / "shapes-audit"
    errors = make_dataset(dataset_folder, IMAGES, seed)
    report = audit(dataset_folder, out=audit_folder, seed=seed, progress=True)
    return Outcome(report, audit_folder, planted=_count_errors(errors), found=count_found(report, errors))


def count_found(report: Report, errors: dict[str, Array]) -> int:
    """How many errors the top proposals overlap, taking as many proposals as there are errors."""
    top = report.proposals[: _count_errors(errors)]
    hits = 0
    for image, error_boxes in errors.items():
        proposed_boxes = geometry.stack(proposal.xyxy for proposal in top if proposal.image == image)
        matches = geometry.greedy_match(geometry.iou(error_boxes, proposed_boxes), PAPER_THRESHOLDS.match_iou)
        hits += int((matches >= 0).sum())
    return hits


def make_dataset(folder: Path, images: int, seed: int, error_rate: float = ERROR_RATE) -> dict[str, Array]:
    """Write that many images, and their COCO labels with errors. Returns the boxes (N, 4) of each image's errors."""
    rng = np.random.default_rng(abs(seed))
    (folder / "images").mkdir(parents=True, exist_ok=True)
    names = [f"images/shapes-{number:03}.jpg" for number in range(images)]
    true_labels = [_draw_image(folder / name, rng) for name in names]

    population = recipes.Population(
        np.concatenate([boxes for boxes, _ in true_labels]) / SIZE,
        np.concatenate([classes for _, classes in true_labels]),
        np.ones((len(_CLASSES), len(_CLASSES))),  # any class may be taken for any other
    )
    rates = dict.fromkeys(recipes.PAPER_RECIPES, error_rate / len(recipes.PAPER_RECIPES))
    label_ids = count()
    samples = []
    errors = {}
    for image_id, (name, (boxes, classes)) in enumerate(zip(names, true_labels, strict=True)):
        planted = recipes.plant(boxes, classes, (SIZE, SIZE), rates, population, rng)
        errors[name] = np.concatenate([planted.xyxy[planted.recipes != ""], boxes[planted.dropped]])
        labels = tuple(
            Label(next(label_ids), _CLASSES[class_index], geometry.rounded(box))
            for box, class_index in zip(planted.xyxy, planted.classes, strict=True)
        )
        samples.append(Sample(name=name, path=folder / name, size_wh=(SIZE, SIZE), labels=labels, ids=(str(image_id),)))

    class_ids = {str(index): name for index, name in enumerate(_CLASSES)}
    dataset = Dataset(
        format="coco", classes=_CLASSES, samples=tuple(samples), findings=(), counts={}, class_ids=class_ids
    )
    write_coco(dataset, folder / "labels.json")
    return errors


def _count_errors(errors: dict[str, Array]) -> int:
    return sum(len(boxes) for boxes in errors.values())


def _draw_image(file: Path, rng: np.random.Generator) -> tuple[Array, Array]:
    """Save an image of bright shapes on a dark, cloudy background. Returns their boxes (N, 4) and classes (N,)."""
    background = Image.fromarray(rng.integers(10, 120, (5, 5, 3), dtype=np.uint8))
    image = background.resize((_SUPERSAMPLING * SIZE, _SUPERSAMPLING * SIZE), Image.Resampling.BICUBIC)
    boxes = np.zeros((0, 4))
    classes = []
    for _ in range(_TRIES):
        class_index = int(rng.integers(len(_CLASSES)))
        corners = _random_corners(_CLASSES[class_index], rng)
        box = np.array([geometry.hull(corners.ravel().tolist())])
        if geometry.iou(box, boxes).any():
            continue
        colour = tuple(rng.integers(130, 256, 3).tolist())
        ImageDraw.Draw(image).polygon((_SUPERSAMPLING * corners).ravel().tolist(), fill=colour)
        boxes = np.concatenate([boxes, box])
        classes.append(class_index)
    image.reduce(_SUPERSAMPLING).save(file, quality=92)
    return boxes, np.array(classes)


def _random_corners(shape: str, rng: np.random.Generator) -> Array:
    """The shape's corners (N, 2), at a random size, rotation and place inside the image."""
    radius = rng.uniform(*_RADIUS_RANGE)
    distances = radius * np.array(SHAPES[shape])
    rotation = rng.uniform(0, 2 * np.pi)
    angles = np.linspace(0, 2 * np.pi, len(distances), endpoint=False) + rotation
    centre = rng.uniform(radius, SIZE - radius, 2)
    return centre + distances[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
