"""The evidence about each label and each unlabelled detection, as named columns of numbers.

Planted and given labels pass through the same code, so the trees can learn only from what differs
in the evidence. Shapes: L labels, D detections, U detections that no label claims.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.geometry import Array, area, around, best_match, inside, iou, match_once, paired_iou, sizes
from boxaudit_engine.evidence import RoIPredictions, Targets, View

Columns = dict[str, Array]
CLAIM_IOU = 0.5
# Two labels are on one object if the model moves them to boxes that overlap this much.
TWIN_IOU = 0.7


@dataclass(frozen=True)
class ClassFacts:
    """For each class: its share of the labels, its AP, the share of its objects that seem to have no
    label, and the mean and deviation of its log size and log aspect."""

    share: Array
    ap: Array
    unlabelled: Array
    shape_mean: Array
    shape_deviation: Array

    @classmethod
    def unknown(cls, classes: int) -> "ClassFacts":
        nothing = np.zeros(classes)
        return cls(nothing, nothing, nothing, np.zeros((classes, 2)), np.ones((classes, 2)))

    def columns(self, xyxy: Array, classes: Array, size_wh: tuple[int, int]) -> Columns:
        own = shape(xyxy, size_wh)
        odd = (own - self.shape_mean[classes]) / self.shape_deviation[classes]
        return {
            "size": own[:, 0],
            "odd_size": odd[:, 0],
            "odd_aspect": np.abs(odd[:, 1]),
            "class_share": self.share[classes],
            "class_ap": self.ap[classes],
        }


def shape(xyxy: Array, size_wh: tuple[int, int]) -> Array:
    w, h = np.log(np.maximum(sizes(xyxy), 0.5)).T
    return np.column_stack([(w + h - np.log(np.prod(size_wh))) / 2, w - h])


@dataclass(frozen=True)
class BoxFeatures:
    labels: Columns
    unclaimed: Columns
    # The model's reading of each label as given, and of the object that the label leads it to.
    given: RoIPredictions
    settled: RoIPredictions
    # (U,) indices into the view's detections.
    detections: Array
    # (L,) another label on the same object, or -1.
    twin: Array
    # (L, 2) two detections that the label might be drawn around, or -1.
    pair: Array


def gather(view: View, targets: Targets, facts: ClassFacts) -> BoxFeatures:
    return _clues(view, targets, *_followed(view, targets.xyxy), facts)


def gather_all(view: View, labellings: Sequence[Targets], facts: ClassFacts) -> list[BoxFeatures]:
    """For several labellings of one image. A box that they share is read once."""
    boxes, rows = np.unique(Targets.joined(labellings).xyxy, axis=0, return_inverse=True)
    given, moved, settled = _followed(view, boxes)
    own_rows = np.split(rows.ravel(), np.cumsum([len(targets) for targets in labellings])[:-1])
    return [
        _clues(view, targets, given[own], moved[own], settled[own], facts)
        for targets, own in zip(labellings, own_rows, strict=True)
    ]


def _followed(view: View, xyxy: Array) -> tuple[RoIPredictions, RoIPredictions, RoIPredictions]:
    given = view.read(xyxy)
    return given, (moved := view.read(given.refined)), view.read(moved.refined)


def _clues(
    view: View,
    targets: Targets,
    given: RoIPredictions,
    moved: RoIPredictions,
    settled: RoIPredictions,
    facts: ClassFacts,
) -> BoxFeatures:
    found = view.detections
    overlap = iou(targets.xyxy, found.xyxy)
    # A label claims the likeliest object near it, and no more than one: a second in the same place may be missing.
    claim = match_once(overlap * (overlap >= CLAIM_IOU) * (0.2 + found.confidence), 1e-9)
    unclaimed = np.flatnonzero(~_claimed(claim, len(found))[:-1])
    neighbours, twin = _neighbour_columns(targets, settled)
    contents, pair = _content_columns(targets, found, claim)
    labels = {
        **_reading_columns(targets, given, moved, settled),
        **_detection_columns(targets, found, overlap, claim),
        **neighbours,
        **_likeness_columns(given, targets.classes, targets, settled),
        **contents,
        **facts.columns(targets.xyxy, targets.classes, view.size_wh),
        "objectness": view.objectness(targets.xyxy),
    }
    spare = found[unclaimed]
    others = _unclaimed_columns(found, unclaimed, targets, settled, overlap, claim) | {
        "objectness": view.objectness(spare.xyxy),
        **_likeness_columns(spare, spare.classes, targets, settled),
        **facts.columns(spare.xyxy, spare.classes, view.size_wh),
    }
    return BoxFeatures(labels, others, given, settled, unclaimed, twin, pair)


def _claimed(claim: Array, detections: int) -> Array:
    """For each detection, whether a label claims it. One more entry, for the index -1, is False."""
    return np.append(np.bincount(claim[claim >= 0], minlength=detections) > 0, False)


def _at(values: Array, index: Array) -> Array:
    """`values[index]`, and 0 where the index is -1."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]))])[index]


def _highest(matrix: Array) -> Array:
    return matrix.max(1, initial=0)


def _agreement(readings: RoIPredictions, classes: Array) -> Array:
    """The probability of the class, given that there is an object."""
    objects = readings.probabilities[:, :-1]
    return objects[np.arange(len(classes)), classes] / np.maximum(objects.sum(1), 1e-12)


def _reading_columns(
    targets: Targets, given: RoIPredictions, moved: RoIPredictions, settled: RoIPredictions
) -> Columns:
    offsets = np.abs(targets.xyxy - settled.refined) / np.tile(sizes(settled.refined), 2)
    surprise = offsets / settled.spread
    return {
        "agreement": _agreement(given, targets.classes),
        "settled_agreement": _agreement(settled, targets.classes),
        "top_agreement": _agreement(settled, settled.classes),
        "foreground": given.foreground,
        "moved_foreground": moved.foreground,
        "settled_foreground": settled.foreground,
        "fit": given.predicted_iou,
        "settled_fit": settled.predicted_iou,
        "fit_gain": settled.predicted_iou - given.predicted_iou,
        "moved_iou": paired_iou(targets.xyxy, given.refined),
        "settled_iou": paired_iou(targets.xyxy, settled.refined),
        "steadiness": paired_iou(moved.xyxy, settled.refined),
        "growth": np.log(area(settled.refined) / np.maximum(area(targets.xyxy), 1e-6)),
        "largest_offset": offsets.max(1),
        "second_offset": np.sort(offsets, axis=1)[:, 2],
        "largest_surprise": surprise.max(1),
        "mean_surprise": surprise.mean(1),
        "spread": settled.spread.mean(1),
        "given_spread": given.spread.mean(1),
    }


def _detection_columns(targets: Targets, found: RoIPredictions, overlap: Array, claim: Array) -> Columns:
    nearest, support = best_match(overlap * found.confidence)
    rows, mass = np.arange(len(targets)), found.probabilities[:, :-1] * found.confidence[:, None] ** 2
    elsewhere = (overlap < 0.3) @ mass
    return {
        "claim_iou": paired_iou(targets.xyxy, _at(found.xyxy, claim)),
        "claim_confidence": _at(found.confidence, claim),
        "support": support,
        "nearest_iou": paired_iou(targets.xyxy, _at(found.xyxy, nearest)),
        "nearest_is_anothers": _claimed(claim, len(found))[nearest] & (nearest != claim),
        # Of what the model sees in the rest of the image, the share that is of this class.
        "scene_agreement": elsewhere[rows, targets.classes] / (elsewhere.sum(1) + 0.1),
        "scene_objects": elsewhere.sum(1),
    }


def _neighbour_columns(targets: Targets, settled: RoIPredictions) -> tuple[Columns, Array]:
    others = ~np.eye(len(targets), dtype=bool)
    overlap = iou(targets.xyxy, targets.xyxy) * others
    twin, shared = best_match(iou(settled.refined, settled.refined) * others)
    own = paired_iou(targets.xyxy, settled.refined) * (0.5 + _agreement(settled, targets.classes))
    columns = {
        "label_iou": _highest(overlap),
        "same_class_iou": _highest(overlap * (targets.classes[:, None] == targets.classes)),
        "holds_label": _highest(inside(targets.xyxy, targets.xyxy).T * others),
        "twin_iou": shared,
        "twin_lead": np.where(shared >= TWIN_IOU, _at(own, twin) - own, -1),
        "taken_iou": _highest(iou(settled.refined, targets.xyxy) * others),
    }
    return columns, np.where(shared >= TWIN_IOU, twin, -1)


def _likeness_columns(boxes: RoIPredictions, classes: Array, targets: Targets, labelled: RoIPredictions) -> Columns:
    """How much each box looks like the labelled objects elsewhere in its image."""
    apart = iou(boxes.xyxy, targets.xyxy) < 0.2
    likeness = (boxes.appearance @ labelled.appearance.T) * apart * (labelled.foreground > 0.1)
    same = classes[:, None] == targets.classes
    nearest, like_own = best_match(likeness * same)
    ratio = np.log(np.maximum(area(boxes.xyxy), 1) / np.maximum(_at(area(targets.xyxy), nearest), 1))
    return {
        "like_own_class": like_own,
        "like_other_class": _highest(likeness * ~same),
        "size_to_likest": np.where(like_own > 0, ratio, np.nan),
    }


def _content_columns(targets: Targets, found: RoIPredictions, claim: Array) -> tuple[Columns, Array]:
    """The two objects within each label whose joint box it fits best, leaving out those that others claim."""
    held = (inside(found.xyxy, targets.xyxy).T > 0.7) & (iou(targets.xyxy, found.xyxy) > 0.1)
    held &= ~_claimed(claim, len(found))[:-1] | (np.arange(len(found)) == claim[:, None])
    pair, values = np.full((len(targets), 2), -1), np.zeros((len(targets), 2))
    for row in np.flatnonzero(held.sum(1) >= 2):
        members = np.flatnonzero(held[row])
        boxes, confidence = found.xyxy[members], found.confidence[members]
        fit = paired_iou(around(boxes[:, None], boxes[None]), targets.xyxy[row])
        within = inside(boxes, boxes)
        weaker = np.minimum(confidence[:, None], confidence) * (np.maximum(within, within.T) < 0.7)
        best = np.unravel_index((fit**3 * weaker).argmax(), fit.shape)
        if weaker[best]:
            pair[row], values[row] = members[list(best)], (fit[best], weaker[best])
    return {"pair_iou": values[:, 0], "pair_confidence": values[:, 1]}, pair


def _unclaimed_columns(
    found: RoIPredictions, unclaimed: Array, targets: Targets, settled: RoIPredictions, overlap: Array, claim: Array
) -> Columns:
    spare, to_labels = found[unclaimed], overlap.T[unclaimed]
    stronger = found.confidence > spare.confidence[:, None]
    within = inside(spare.xyxy, targets.xyxy)
    # How badly each label fits the object that it claims. One that fits badly may be meant for this one.
    loose = 1 - paired_iou(targets.xyxy, _at(found.xyxy, claim))
    return {
        "confidence": spare.confidence,
        "foreground": spare.foreground,
        "fit": spare.predicted_iou,
        "top_agreement": _agreement(spare, spare.classes),
        "spread": spare.spread.mean(1),
        "steadiness": paired_iou(spare.xyxy, spare.refined),
        "label_iou": _highest(to_labels),
        "settled_iou": _highest(iou(spare.xyxy, settled.refined)),
        "loose_iou": _highest(to_labels * loose),
        "within_loose": _highest(within * loose * (to_labels > 0.1)),
        "within_label": _highest(within * (to_labels > 0.05)),
        "holds_labels": (inside(targets.xyxy, spare.xyxy).T * (to_labels > 0.05)).sum(1),
        "stronger_iou": _highest(iou(spare.xyxy, found.xyxy) * stronger),
        "within_stronger": _highest(inside(spare.xyxy, found.xyxy) * stronger),
        "holds_stronger": _highest(inside(found.xyxy, spare.xyxy).T * stronger),
    }


def apartness(unclaimed: Columns) -> Array:
    """1 for a detection that is an object of its own, and 0 for one that repeats, or is part of, another."""
    taken = np.max([unclaimed[name] for name in ("label_iou", "settled_iou", "stronger_iou")], axis=0)
    part = np.maximum(unclaimed["within_label"], unclaimed["within_stronger"])
    return np.clip((0.55 - taken) / 0.3, 0, 1) * np.clip((1 - part) / 0.3, 0, 1)
