"""Each group of features, as a function from boxes and the detector's outputs to named columns.

Shapes: L labels, D detections, U unmatched detections, C classes. `match` is (L,): each label's detection, or -1.
`refined` holds the second stage's outputs on each label after two steps of box regression. The column names are
stored in models, and some use older words: "settled" for refined, "fit" for predicted IoU, and "claim" for match.
"""

from collections.abc import Sequence

import numpy as np

from boxaudit_core.geometry import Array, area, best_match, enclosing, ioa, iou, paired_iou, sizes
from boxaudit_engine.evidence import RoIPredictions, Targets
from boxaudit_engine.exemplars.index import Votes, log_softmax

Columns = dict[str, Array]

# Two labels are on one object if box regression takes them to boxes that overlap this much.
TWIN_IOU = 0.7
# Below this overlap, a detection is elsewhere in the image, and below the second a label is.
ELSEWHERE_IOU = 0.3
OTHER_OBJECT_IOU = 0.2
# A label with less foreground probability than this is no example of its class.
MIN_EXAMPLE_FOREGROUND = 0.1
# A box holds another if this share of the other's area is in it.
HELD_SHARE = 0.7
# A box within another counts as part of it only from this IoU. A far smaller one may be an object behind it.
PART_IOU = 0.05
# The weight of the detector's log-probabilities against 1 for the exemplars', and their floor.
HEAD_WEIGHT = 0.3
MIN_HEAD_PROBABILITY = 1e-4
# Labels of one class pool their margins with the weight exp((cosine similarity - 1) / temperature).
POOLING_TEMPERATURE = 0.3


def matrix(columns: Columns, names: Sequence[str]) -> Array:
    """(rows, names)."""
    return np.array([columns[name] for name in names], dtype=np.float32).T


def is_matched(match: Array, detections: int) -> Array:
    """(D,) whether a label is matched to each detection."""
    return np.bincount(match[match >= 0], minlength=detections) > 0


def regression(
    targets: Targets, as_labelled: RoIPredictions, halfway: RoIPredictions, refined: RoIPredictions
) -> Columns:
    """What the second stage sees in each label, and how far box regression moves it."""
    final = refined.refined
    offsets = np.abs(targets.xyxy - final) / np.tile(sizes(final), 2)
    z_scores = offsets / refined.spread
    return {
        "agreement": _class_probability(as_labelled, targets.classes),
        "settled_agreement": _class_probability(refined, targets.classes),
        "top_agreement": _class_probability(refined, refined.classes),
        "foreground": as_labelled.foreground,
        "moved_foreground": halfway.foreground,
        "settled_foreground": refined.foreground,
        "fit": as_labelled.predicted_iou,
        "settled_fit": refined.predicted_iou,
        "fit_gain": refined.predicted_iou - as_labelled.predicted_iou,
        "moved_iou": paired_iou(targets.xyxy, as_labelled.refined),
        "settled_iou": paired_iou(targets.xyxy, final),
        "steadiness": paired_iou(halfway.xyxy, final),
        "growth": np.log(area(final) / np.maximum(area(targets.xyxy), 1e-6)),
        "largest_offset": offsets.max(1),
        "second_offset": np.sort(offsets, axis=1)[:, 2],
        "largest_surprise": z_scores.max(1),
        "mean_surprise": z_scores.mean(1),
        "spread": refined.spread.mean(1),
        "given_spread": as_labelled.spread.mean(1),
    }


def nearby_detections(targets: Targets, detections: RoIPredictions, match: Array) -> Columns:
    """How well the detector's ordinary output supports each label."""
    overlap = iou(targets.xyxy, detections.xyxy)
    nearest, support = best_match(overlap * detections.confidence)
    class_mass = detections.probabilities[:, :-1] * detections.confidence[:, None] ** 2
    mass_elsewhere = (overlap < ELSEWHERE_IOU) @ class_mass
    return {
        "claim_iou": paired_iou(targets.xyxy, _take(detections.xyxy, match)),
        "claim_confidence": _take(detections.confidence, match),
        "support": support,
        "nearest_iou": paired_iou(targets.xyxy, _take(detections.xyxy, nearest)),
        "nearest_is_anothers": (_take(is_matched(match, len(detections)), nearest) > 0) & (nearest != match),
        # Of what the detector sees in the rest of the image, the share that is of this class.
        "scene_agreement": _of_class(mass_elsewhere, targets.classes) / (mass_elsewhere.sum(1) + 0.1),
        "scene_objects": mass_elsewhere.sum(1),
    }


def neighbouring_labels(targets: Targets, refined: RoIPredictions) -> tuple[Columns, Array]:
    """How each label overlaps the others. Also (L,) its twin: another label on the same object, or -1."""
    is_other = ~np.eye(len(targets), dtype=bool)
    same_class = targets.classes[:, None] == targets.classes
    overlap = iou(targets.xyxy, targets.xyxy) * is_other
    within = ioa(targets.xyxy, targets.xyxy) * is_other
    twin, twin_iou = best_match(iou(refined.refined, refined.refined) * is_other)
    has_twin = twin_iou >= TWIN_IOU
    # Of two labels on one object, the better one is nearer to it and more likely of its class.
    merit = paired_iou(targets.xyxy, refined.refined) * (0.5 + _class_probability(refined, targets.classes))
    columns = {
        "label_iou": _row_max(overlap),
        "same_class_iou": _row_max(overlap * same_class),
        "holds_label": _row_max(within.T),
        # The IoU with a larger label of its class that it lies in.
        "nested_iou": _row_max(overlap * same_class * (within > 0.9) * (within > within.T)),
        "twin_iou": twin_iou,
        "twin_lead": np.where(has_twin, _take(merit, twin) - merit, -1),
        "taken_iou": _row_max(iou(refined.refined, targets.xyxy) * is_other),
    }
    return columns, np.where(has_twin, twin, -1)


def similarity_within_image(
    boxes: RoIPredictions, classes: Array, targets: Targets, refined: RoIPredictions
) -> Columns:
    """How much each box looks like the labelled objects elsewhere in its image."""
    is_other_object = iou(boxes.xyxy, targets.xyxy) < OTHER_OBJECT_IOU
    is_example = refined.foreground > MIN_EXAMPLE_FOREGROUND
    similarity = (boxes.appearance @ refined.appearance.T) * is_other_object * is_example
    same_class = classes[:, None] == targets.classes
    most_similar, own_class_similarity = best_match(similarity * same_class)
    area_ratio = np.maximum(area(boxes.xyxy), 1) / np.maximum(_take(area(targets.xyxy), most_similar), 1)
    return {
        "like_own_class": own_class_similarity,
        "like_other_class": _row_max(similarity * ~same_class),
        "size_to_likest": np.where(own_class_similarity > 0, np.log(area_ratio), np.nan),
    }


def objects_within(targets: Targets, detections: RoIPredictions, match: Array) -> tuple[Columns, Array]:
    """Signs of one box around two objects. Also (L, 2) the two detections whose joint box fits the label best."""
    is_free = ~is_matched(match, len(detections)) | (np.arange(len(detections)) == match[:, None])
    is_large_enough = iou(targets.xyxy, detections.xyxy) > 0.1
    is_held = (ioa(detections.xyxy, targets.xyxy).T > HELD_SHARE) & is_large_enough & is_free

    pair = np.full((len(targets), 2), -1)
    pair_iou = np.zeros(len(targets))
    pair_confidence = np.zeros(len(targets))
    for row in np.flatnonzero(is_held.sum(1) >= 2):
        members = np.flatnonzero(is_held[row])
        boxes = detections.xyxy[members]
        confidence = detections.confidence[members]
        joint_iou = paired_iou(enclosing(boxes[:, None], boxes[None]), targets.xyxy[row])
        within = ioa(boxes, boxes)
        are_distinct = np.maximum(within, within.T) < HELD_SHARE
        lower_confidence = np.minimum(confidence[:, None], confidence) * are_distinct
        best = np.unravel_index((joint_iou**3 * lower_confidence).argmax(), joint_iou.shape)
        if lower_confidence[best]:
            pair[row] = members[list(best)]
            pair_iou[row] = joint_iou[best]
            pair_confidence[row] = lower_confidence[best]
    return {"pair_iou": pair_iou, "pair_confidence": pair_confidence}, pair


def unmatched_detections(
    detections: RoIPredictions, indices: Array, targets: Targets, refined: RoIPredictions, match: Array
) -> Columns:
    """How sure the detector is of each detection at `indices`, and how it overlaps labels and stronger detections."""
    unmatched = detections[indices]
    label_iou = iou(unmatched.xyxy, targets.xyxy)
    within_label = ioa(unmatched.xyxy, targets.xyxy)
    is_stronger = detections.confidence > unmatched.confidence[:, None]
    # How badly each label fits its own detection. One that fits badly may have been meant for this one.
    looseness = 1 - paired_iou(targets.xyxy, _take(detections.xyxy, match))
    return {
        "confidence": unmatched.confidence,
        "foreground": unmatched.foreground,
        "fit": unmatched.predicted_iou,
        "top_agreement": _class_probability(unmatched, unmatched.classes),
        "spread": unmatched.spread.mean(1),
        "steadiness": paired_iou(unmatched.xyxy, unmatched.refined),
        "label_iou": _row_max(label_iou),
        "settled_iou": _row_max(iou(unmatched.xyxy, refined.refined)),
        "loose_iou": _row_max(label_iou * looseness),
        "within_loose": _row_max(within_label * looseness * (label_iou > 0.1)),
        "within_label": _row_max(within_label * (label_iou > PART_IOU)),
        "holds_labels": (ioa(targets.xyxy, unmatched.xyxy).T * (label_iou > PART_IOU)).sum(1),
        "stronger_iou": _row_max(iou(unmatched.xyxy, detections.xyxy) * is_stronger),
        "within_stronger": _row_max(ioa(unmatched.xyxy, detections.xyxy) * is_stronger),
        "holds_stronger": _row_max(ioa(detections.xyxy, unmatched.xyxy).T * is_stronger),
    }


def exemplar_votes(votes: Votes, classes: Array) -> Columns:
    """How the labels of other images support each box's class, and whether it looks like anything labelled."""
    return {
        "exemplar_agreement": _of_class(votes.log_probabilities, classes),
        "exemplar_top": votes.log_probabilities.max(1),
        "exemplar_similarity": _of_class(votes.similarity, classes),
        "exemplar_nearest": votes.similarity.max(1),
    }


def combined_class_probabilities(head_probabilities: Array, votes: Votes | None) -> Array:
    """(boxes, C), given that there is an object: the detector's opinion, with the exemplars' if there are any."""
    head = head_probabilities / np.maximum(head_probabilities.sum(1, keepdims=True), 1e-300)
    if votes is None:
        return head
    return np.exp(log_softmax(votes.log_probabilities + HEAD_WEIGHT * np.log(head + MIN_HEAD_PROBABILITY)))


def class_margins(class_probabilities: Array, classes: Array, appearance: Array) -> Columns:
    """The log-odds of the likeliest other class against each label's own.

    A tool's class stays stuck for a whole image, so the margin is also pooled over the labels of the same class
    that look alike.
    """
    log_probabilities = np.log(np.maximum(class_probabilities, 1e-12))
    weights = np.exp((appearance @ appearance.T - 1) / POOLING_TEMPERATURE) * (classes[:, None] == classes)
    pooled = weights @ log_probabilities / weights.sum(1, keepdims=True)

    def margin(logits: Array) -> Array:
        is_own = np.arange(logits.shape[1]) == classes[:, None]
        return np.where(is_own, np.log(1e-12), logits).max(1) - _of_class(logits, classes)

    return {"class_margin": margin(log_probabilities), "pooled_class_margin": margin(pooled)}


def apartness(unmatched: Columns) -> Array:
    """1 for a detection that is an object of its own, and 0 for one that repeats, or is part of, another."""
    within = np.maximum(unmatched["within_label"], unmatched["within_stronger"])
    return np.clip((0.55 - _highest_overlap(unmatched)) / 0.3, 0, 1) * np.clip((1 - within) / 0.3, 0, 1)


def apartness_of_small(unmatched: Columns) -> Array:
    """`apartness` for a closer look, where a small object within a large one's box is usually behind it.

    A box around a labelled object is not what is sought there, and counts for little.
    """
    return np.clip((0.45 - _highest_overlap(unmatched)) / 0.3, 0, 1) * np.where(unmatched["holds_labels"] > 0.5, 0.3, 1)


def _highest_overlap(unmatched: Columns) -> Array:
    """With a label, with a label's refined box, or with a stronger detection."""
    return np.max([unmatched[name] for name in ("label_iou", "settled_iou", "stronger_iou")], axis=0)


def _class_probability(predictions: RoIPredictions, classes: Array) -> Array:
    """The probability of each box's class, given that there is an object."""
    objects = predictions.probabilities[:, :-1]
    return _of_class(objects, classes) / np.maximum(objects.sum(1), 1e-12)


def _of_class(by_class: Array, classes: Array) -> Array:
    return by_class[np.arange(len(classes)), classes]


def _take(values: Array, index: Array) -> Array:
    """`values[index]`, and 0 where the index is -1."""
    return np.concatenate([values, np.zeros((1, *values.shape[1:]))])[index]


def _row_max(values: Array) -> Array:
    return values.max(1, initial=0)
