"""What is usual for each class of a dataset, to tell an odd label by. Shapes: C classes, N boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.geometry import Array, Size, iou, sizes
from boxaudit_core.records import ClassQuality
from boxaudit_engine.evidence import RoIPredictions, Targets, View
from boxaudit_engine.labelling import MIN_CLASS_LABELS

# A detection is confident if both stages give it this much.
CONFIDENT = 0.5
# A detection and a label that overlap this much are on one object.
SAME_OBJECT_IOU = 0.3
# Shares are taken over this many more objects than there are, so that a few objects prove nothing.
PRIOR_OBJECTS = 10.0
MIN_UNLABELLED = 0.002
# Added to the deviation of log size and log aspect, for a class whose boxes are all alike.
MIN_SHAPE_DEVIATION = 0.05


@dataclass(frozen=True)
class ClassStatistics:
    """The fields' names are the keys in scorer.json."""

    # (C,) each class's share of the labels.
    share: Array
    # (C,) the detector's AP50, out of fold.
    ap: Array
    # (C,) the share of the class's objects that seem to have no label.
    unlabelled: Array
    # (C, 2) the median and the standard deviation of `log_shape`.
    shape_mean: Array
    shape_deviation: Array

    @classmethod
    def unknown(cls, classes: int) -> "ClassStatistics":
        zeros = np.zeros(classes)
        return cls(zeros, zeros, zeros, np.zeros((classes, 2)), np.ones((classes, 2)))

    @classmethod
    def measure(
        cls,
        labels: Sequence[tuple[Targets, Size]],
        confident: Sequence[RoIPredictions],
        quality: Sequence[ClassQuality],
    ) -> "ClassStatistics":
        """From each image's labels and size, and its confident detections."""
        classes = np.concatenate([targets.classes for targets, _ in labels])
        shapes = np.concatenate([log_shape(targets.xyxy, size_wh) for targets, size_wh in labels])
        shapes_by_class = [
            shapes[classes == index] if class_.labels >= MIN_CLASS_LABELS else shapes
            for index, class_ in enumerate(quality)
        ]
        return cls(
            share=np.bincount(classes, minlength=len(quality)) / len(classes),
            ap=np.array([class_.ap50 for class_ in quality]),
            unlabelled=_unlabelled_share([targets for targets, _ in labels], confident, len(quality)),
            shape_mean=np.array([np.median(class_shapes, axis=0) for class_shapes in shapes_by_class]),
            shape_deviation=np.array([class_shapes.std(0) + MIN_SHAPE_DEVIATION for class_shapes in shapes_by_class]),
        )

    def columns(self, xyxy: Array, classes: Array, size_wh: Size) -> dict[str, Array]:
        """Features of boxes: how unusual each is for its class, and how common and well detected that class is."""
        shape = log_shape(xyxy, size_wh)
        z_scores = (shape - self.shape_mean[classes]) / self.shape_deviation[classes]
        return {
            "size": shape[:, 0],
            "odd_size": z_scores[:, 0],
            "odd_aspect": np.abs(z_scores[:, 1]),
            "class_share": self.share[classes],
            "class_ap": self.ap[classes],
        }


def log_shape(xyxy: Array, size_wh: Size) -> Array:
    """(N, 2): the log of each box's size relative to its image, and the log of its aspect ratio."""
    log_w, log_h = np.log(np.maximum(sizes(xyxy), 0.5)).T
    return np.column_stack([(log_w + log_h - np.log(np.prod(size_wh))) / 2, log_w - log_h])


def confident_detections(view: View) -> RoIPredictions:
    """Those that both stages believe in. The second stage alone is often sure of a leaf or a reflection."""
    detections = view.detections
    return detections[np.minimum(detections.confidence, view.objectness(detections.xyxy)) >= CONFIDENT]


def _unlabelled_share(labels: Sequence[Targets], confident: Sequence[RoIPredictions], classes: int) -> Array:
    """By class, the share of confident detections with no label, beyond what the detector's own faults explain.

    The detector is assumed to see things that are not there as often as it fails to see labelled ones.
    """
    detection_has_label: list[Array] = []
    label_has_detection: list[Array] = []
    for targets, detections in zip(labels, confident, strict=True):
        same_object = iou(detections.xyxy, targets.xyxy) >= SAME_OBJECT_IOU
        detection_has_label.append(np.any(same_object, axis=1))
        label_has_detection.append(np.any(same_object, axis=0))

    def unmatched_share(boxes: Sequence[Targets | RoIPredictions], is_matched: Sequence[Array]) -> Array:
        box_classes = np.concatenate([image.classes for image in boxes])
        unmatched = np.bincount(box_classes, ~np.concatenate(is_matched), classes)
        return unmatched / (np.bincount(box_classes, minlength=classes) + PRIOR_OBJECTS)

    excess = unmatched_share(confident, detection_has_label) - unmatched_share(labels, label_has_detection)
    return np.maximum(excess, MIN_UNLABELLED)
