"""cleanlab's ObjectLab on our detector's predictions, at several settings, of which the best counts."""

from collections.abc import Iterator

import numpy as np
from cleanlab.internal.object_detection_utils import assert_valid_inputs
from cleanlab.object_detection import rank

from boxaudit_core.geometry import rounded, to_xywh

# (high, low) probability thresholds. The first pair is cleanlab's default.
THRESHOLDS = [(0.95, 0.5), (0.8, 0.5), (0.6, 0.3), (0.4, 0.2), (0.2, 0.1)]


def objectlab_variants(images: list, classes: list[str]) -> Iterator[list[dict]]:
    """Proposals for each pair of thresholds and each way of merging cleanlab's three scores."""
    labels, predictions, boxes = [], [], []
    for _, labelling, found in images:
        rows = np.column_stack([found.xyxy, found.probabilities[:, :-1].max(1)])[found.foreground > 0.1]
        by_class = np.empty(len(classes), dtype=object)
        for index in range(len(classes)):
            by_class[index] = rows[found.classes[found.foreground > 0.1] == index]
        labels.append({"bboxes": labelling.targets.xyxy, "labels": labelling.targets.classes})
        predictions.append(by_class)
        boxes.append(np.concatenate(list(by_class))[:, :4])
    assert_valid_inputs(labels=labels, predictions=predictions)
    # What each of the three functions would otherwise work out again, at the default alpha.
    shared = {"auxiliary_inputs": rank._get_valid_inputs_for_compute_scores(rank.ALPHA, labels, predictions)}
    for high, low in THRESHOLDS:
        overlooked = rank.compute_overlooked_box_scores(**shared, high_probability_threshold=high)
        swapped = rank.compute_swap_box_scores(**shared, high_probability_threshold=high)
        misplaced = rank.compute_badloc_box_scores(**shared, low_probability_threshold=low)
        # The scores are on different scales, and the one for overlooked objects can swamp the others.
        for weight in (1, 0.5, 0.25):
            proposals = []
            for (sample, labelling, _), found, *scores in zip(
                images, boxes, overlooked, swapped, misplaced, strict=True
            ):
                for box, quality in zip(found, scores[0], strict=True):
                    if not np.isnan(quality):
                        proposals.append(_proposal(sample.name, None, box, weight * (1 - quality)))
                for position, quality in zip(labelling.positions, np.minimum(*scores[1:]), strict=True):
                    label = sample.labels[position]
                    proposals.append(_proposal(sample.name, label.id, label.xyxy, 1 - quality))
            yield proposals


def _proposal(image: str, annotation_id: object, xyxy: tuple, score: float) -> dict:
    return {"image": image, "annotation_id": annotation_id, "bbox": to_xywh(rounded(xyxy)), "score": float(score)}
