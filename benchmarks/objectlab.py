"""cleanlab's ObjectLab on our detector's predictions, at several settings, of which the best counts.

Its three scores are qualities: one near 0 marks an error. Ours run the other way, so a proposal gets 1 - quality.
"""

from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import numpy as np
from cleanlab.internal.object_detection_utils import assert_valid_inputs
from cleanlab.object_detection import rank

from boxaudit_core import geometry
from boxaudit_core.geometry import Array
from boxaudit_core.records import ErrorType, LabelId
from detections import Detections, ImageDetections

# (high, low) probability thresholds. The first pair is cleanlab's default.
THRESHOLDS = [(0.95, 0.5), (0.8, 0.5), (0.6, 0.3), (0.4, 0.2), (0.2, 0.1)]
# The three scores are on different scales, and the one for overlooked objects can swamp the others.
OVERLOOKED_WEIGHTS = (1, 0.5, 0.25)
# No threshold is below this, so fainter predictions would only cost time.
MIN_FOREGROUND = 0.1

# A proposal as it is in a report's JSON.
Proposal = dict[str, Any]


def objectlab_variants(detections: Detections, only: ErrorType | None = None) -> dict[str, list[Proposal]]:
    """The proposals of each setting, by the setting's name.

    With `only`, they come from cleanlab's score for that type of error alone, so that its other scores cannot
    hold it back. Otherwise the three scores are merged, in several ways.
    """
    variants = {}
    with patch.object(rank, "_get_overlap_matrix", _cached(rank._get_overlap_matrix)):
        objectlab = _ObjectLab(detections)
        for high, low in THRESHOLDS:
            name = f"high {high}, low {low}"
            if only == "missing":
                variants[name] = objectlab.overlooked(high)
            elif only == "wrong_class":
                variants[name] = objectlab.swapped(high)
            elif only == "misplaced":
                variants[name] = objectlab.badly_located(low)
            else:
                overlooked = objectlab.overlooked(high)
                pairs = zip(objectlab.swapped(high), objectlab.badly_located(low), strict=True)
                on_labels = [max(pair, key=lambda proposal: proposal["score"]) for pair in pairs]
                for weight in OVERLOOKED_WEIGHTS:
                    weighted = [proposal | {"score": weight * proposal["score"]} for proposal in overlooked]
                    variants[f"{name}, weight {weight}"] = weighted + on_labels
    return variants


class _ObjectLab:
    """cleanlab's three scores on one dataset, as proposals of the matching type."""

    def __init__(self, detections: Detections) -> None:
        self._images = detections.images
        targets = [image.labelling.targets for image in self._images]
        labels = [{"bboxes": target.xyxy, "labels": target.classes} for target in targets]
        predictions = [_predictions_by_class(image, len(detections.classes)) for image in self._images]
        assert_valid_inputs(labels=labels, predictions=predictions)
        # What each score would otherwise work out again, at the default alpha.
        self._inputs = rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)

    def overlooked(self, high: float) -> list[Proposal]:
        qualities = rank.compute_overlooked_box_scores(auxiliary_inputs=self._inputs, high_probability_threshold=high)
        proposals = []
        for image, inputs, image_qualities in zip(self._images, self._inputs, qualities, strict=True):
            for box, quality in zip(inputs["pred_bboxes"], image_qualities, strict=True):
                # NaN marks a prediction that is too faint, or that overlaps a label.
                if not np.isnan(quality):
                    proposals.append(_proposal("missing", image.sample.name, None, box, quality))
        return proposals

    def swapped(self, high: float) -> list[Proposal]:
        qualities = rank.compute_swap_box_scores(auxiliary_inputs=self._inputs, high_probability_threshold=high)
        return self._on_labels("wrong_class", qualities)

    def badly_located(self, low: float) -> list[Proposal]:
        qualities = rank.compute_badloc_box_scores(auxiliary_inputs=self._inputs, low_probability_threshold=low)
        return self._on_labels("misplaced", qualities)

    def _on_labels(self, type: ErrorType, qualities: list[Array]) -> list[Proposal]:
        """One proposal for each label. `qualities` has an array for each image."""
        proposals = []
        for image, image_qualities in zip(self._images, qualities, strict=True):
            for position, quality in zip(image.labelling.positions, image_qualities, strict=True):
                label = image.sample.labels[position]
                proposals.append(_proposal(type, image.sample.name, label.id, label.xyxy, quality))
        return proposals


def _predictions_by_class(image: ImageDetections, class_count: int) -> Array:
    """cleanlab's layout: for each class, an array (N, 5) of xyxy and probability."""
    predictions = image.predictions
    # The last probability is the background's.
    rows = np.column_stack([predictions.xyxy, predictions.probabilities[:, :-1].max(1)])
    is_foreground = predictions.foreground > MIN_FOREGROUND
    by_class = np.empty(class_count, dtype=object)
    for index in range(class_count):
        by_class[index] = rows[is_foreground & (predictions.classes == index)]
    return by_class


def _cached(overlap_matrix: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """cleanlab works out each image's IoUs in Python loops, and again for every score and threshold."""
    matrices = {}

    def cached_overlap_matrix(first: Array, second: Array) -> Array:
        key = (first.tobytes(), second.tobytes())
        if key not in matrices:
            matrices[key] = overlap_matrix(first, second)
        return matrices[key]

    return cached_overlap_matrix


def _proposal(type: ErrorType, image: str, annotation_id: LabelId | None, xyxy: Array, quality: float) -> Proposal:
    bbox = geometry.to_xywh(geometry.rounded(xyxy))
    return {"type": type, "image": image, "annotation_id": annotation_id, "bbox": bbox, "score": float(1 - quality)}
