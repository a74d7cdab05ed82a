"""Fits one head, an image a step, on labels that are known to be partly wrong."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_engine.backbones.features import CELL, Maps
from boxaudit_engine.detectors.fitted import objective
from boxaudit_engine.detectors.fitted.network import FeatureMaps, Head
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.detectors.fitted.optimiser import Optimiser
from boxaudit_engine.detectors.fitted.pseudo_labels import relabel
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.detectors.two_stage import BACKGROUND, IGNORED
from boxaudit_engine.evidence import Targets

# Few epochs, and fewer where images are crowded: with more, a head starts to learn the errors.
EPOCHS, MAX_OBJECTS_SEEN, MIN_STEPS, MAX_STEPS = 6, 30_000, 400, 4000
IMAGES_PER_UPDATE, WARM_UP = 4, 0.04
# The share of training after which the head corrects its own training labels.
RELABEL_AT = 0.5
# A step sees this share of each side of the image, within these bounds in cells, unless its object is larger.
WINDOW, MIN_WINDOW, MAX_WINDOW = 0.7, 12, 24
# An object that a window cuts is still one to find if this much of it shows, as at an image's edge.
MIN_VISIBLE = 0.2
PROPOSALS, RANDOM_BOXES, JITTERS_PER_LABEL, MAX_JITTERS = 24, 6, 6, 44
# The total weight of one object's positive anchors, against 1 for a background anchor.
OBJECT_WEIGHT = 8.0


def step_count(lessons: Sequence[TrainingTargets]) -> int:
    return int(np.clip(min(EPOCHS * len(lessons), MAX_OBJECTS_SEEN / _typical_objects(lessons)), MIN_STEPS, MAX_STEPS))


def _typical_objects(lessons: Sequence[TrainingTargets]) -> float:
    return max(float(np.mean([len(lesson.targets) for lesson in lessons])), 1)


def train(
    head: Head, maps_of: Callable[[int], Maps], given: Sequence[TrainingTargets], seed: Sequence[int]
) -> Iterator[None]:
    """Trains `head` in place, yielding after each step."""
    rng = np.random.default_rng(seed)
    optimiser = Optimiser(head)
    steps, lessons = step_count(given), given
    order = np.concatenate([rng.permutation(len(given)) for _ in range(math.ceil(steps / len(given)))])
    typical = _typical_objects(given)
    for step, image in enumerate(order[:steps].tolist()):
        if step == int(RELABEL_AT * steps):
            lessons = relabel((FittedView(head, maps_of(i)) for i in range(len(given))), given)
        maps, lesson = _window(maps_of(image), lessons[image], rng)
        scene = head.scene(maps, rng)
        loss = _first_stage_loss(scene, lesson, typical) + _second_stage_loss(head, scene, lesson, rng)
        loss.backward()
        if (step + 1) % IMAGES_PER_UPDATE == 0:
            optimiser.step(min((step + 1) / (WARM_UP * steps), 1, 1.5 * (1 - step / steps)))
        yield


def _window(maps: Maps, lesson: TrainingTargets, rng: np.random.Generator) -> tuple[Maps, TrainingTargets]:
    """A part of the image that holds one of its objects whole."""
    grid = np.array(maps["coarse"].shape[1::-1])
    boxes = lesson.targets.xyxy
    focus = boxes[rng.integers(len(boxes))] / CELL if len(boxes) else np.tile(rng.uniform(0, grid), 2)
    first, last = np.maximum(np.floor(focus[:2]) - 1, 0), np.minimum(np.ceil(focus[2:]) + 1, grid)
    size = np.minimum(np.maximum(last - first, np.clip(WINDOW * grid, MIN_WINDOW, MAX_WINDOW)), grid).astype(int)
    # Drawn past the edges and then pushed back in, so that the image's borders are seen as often as its middle.
    start = np.clip(rng.integers(last - size, first + 1), 0, grid - size)
    cut = {}
    for level, values in maps.items():
        (x1, y1), (x2, y2) = (corner * values.shape[1] // grid[0] for corner in (start, start + size))
        cut[level] = values[y1:y2, x1:x2]

    def within(xyxy: Array) -> tuple[Array, Array]:
        moved = geometry.clip(xyxy - np.tile(start * CELL, 2), tuple(size * CELL))
        return moved, geometry.area(moved) / geometry.area(xyxy)

    (boxes, seen), (ignored, ignored_seen), (crowds, crowds_seen) = map(within, (boxes, lesson.ignored, lesson.crowds))
    shown = seen > MIN_VISIBLE
    ignored = np.concatenate([ignored[ignored_seen > 0], boxes[(seen > 0) & ~shown]])
    return cut, TrainingTargets(Targets(boxes, lesson.targets.classes)[shown], ignored, crowds[crowds_seen > 0])


def _first_stage_loss(scene: FeatureMaps, lesson: TrainingTargets, typical_objects: float) -> Tensor:
    anchors_xy = scene.anchors_xy.cpu().numpy()
    assigned, _ = objective.assign_anchors(anchors_xy, lesson.targets)
    assigned[(assigned == BACKGROUND) & objective.ignored_anchors(anchors_xy, lesson)] = IGNORED
    cls, reg = objective.anchor_losses(scene, np.arange(len(assigned)), assigned, lesson.targets)
    weights, owners = np.ones(len(assigned)), assigned[assigned >= 0]
    weights[assigned >= 0] = OBJECT_WEIGHT / np.bincount(owners)[owners]
    objects = (typical_objects + len(lesson.targets)) / 2
    # Boxes count double here: it is the first stage's boxes that the second has to start from.
    return ((cls + 2 * reg) * cls.new_tensor(weights)).sum() / (OBJECT_WEIGHT * objects)


def _second_stage_loss(head: Head, scene: FeatureMaps, lesson: TrainingTargets, rng: np.random.Generator) -> Tensor:
    boxes = _training_boxes(scene, lesson, rng)
    xyxy = boxes.cpu().numpy()
    assigned, nearest, overlap = objective.assign_boxes(xyxy, lesson.targets)
    unsure = (geometry.iou(xyxy, lesson.ignored) > 0.4).any(1) | (geometry.inside(xyxy, lesson.crowds) > 0.5).any(1)
    assigned[(assigned == BACKGROUND) & unsure] = IGNORED
    # Boxes too far off to count as their object still learn the way to it: misplaced labels start there.
    moved = np.where((overlap >= 0.35) & (assigned != IGNORED), nearest, BACKGROUND)

    out = head.boxes(scene, boxes)
    errors = objective.edge_errors(out, boxes, moved, lesson.targets)
    cls, reg = objective.box_losses(out, assigned, lesson.targets, errors)
    fit = F.binary_cross_entropy_with_logits(out.fit_logits, cls.new_tensor(overlap), reduction="none")
    spread = (errors.detach().abs() * (-out.log_spread).exp() + out.log_spread).mean(1)
    near = cls.new_tensor(moved >= 0)
    return cls.mean() + ((reg + 6 * fit + 0.4 * spread) * near).mean()


def _training_boxes(scene: FeatureMaps, lesson: TrainingTargets, rng: np.random.Generator) -> Tensor:
    """The head's own proposals, the labels jittered a little or a lot, and boxes anywhere."""
    proposals, labels = scene.proposals(), lesson.targets.xyxy
    scores, best = scene.objectness_logits.detach().topk(min(400, len(proposals)))
    own = proposals[best[nms(proposals[best], scores, 0.6)[:PROPOSALS]]]
    count = min(JITTERS_PER_LABEL * len(labels), MAX_JITTERS)
    sources = labels[np.resize(rng.permutation(len(labels)), count)]
    noise = rng.normal(size=(count, 4)) * rng.uniform(0.03, 0.25, (count, 1))
    jittered = sources + noise * np.tile(geometry.sizes(sources), 2)
    centre = rng.uniform(0, scene.canvas_wh, (RANDOM_BOXES, 2))
    half = np.exp(rng.uniform(1.5, 4.5, (RANDOM_BOXES, 1)) + rng.normal(0, 0.3, (RANDOM_BOXES, 2)))
    made: Array = np.concatenate([jittered, np.hstack([centre - half, centre + half])])
    return torch.cat([own, scene.clip(own.new_tensor(made))])
