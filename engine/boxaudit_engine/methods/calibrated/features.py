"""The evidence about each label and each unmatched detection of one image, as named columns of numbers.

Synthetic and given labels pass through the same code, so the trees can learn only from what differs in the evidence.
Stored trees ask for their columns by name, so a column's name and meaning never change.

Shapes: L labels, D detections, U detections that no label is matched to, C classes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from boxaudit_core.geometry import Array, greedy_match, iou
from boxaudit_engine.evidence import RoIPredictions, Targets, View
from boxaudit_engine.exemplars.index import ExemplarIndex, Votes
from boxaudit_engine.methods.calibrated import columns
from boxaudit_engine.methods.calibrated.class_statistics import ClassStatistics
from boxaudit_engine.methods.calibrated.columns import Columns

# A label can be matched to a detection from this overlap.
MATCH_IOU = 0.5


@dataclass(frozen=True)
class Unmatched:
    """The detections of one view that no label is matched to."""

    # (U,) indices into the view's detections.
    indices: Array
    detections: RoIPredictions
    columns: Columns
    # (U, C) from the detector and the exemplars together, given that there is an object.
    class_probabilities: Array


@dataclass(frozen=True)
class BoxFeatures:
    labels: Columns
    # The second stage's outputs on each label as it was drawn, and after two steps of box regression.
    as_labelled: RoIPredictions
    refined: RoIPredictions
    # (L, C) from the detector and the exemplars together, given that there is an object.
    class_probabilities: Array
    # (L,) another label on the same object, or -1.
    twin: Array
    # (L, 2) two detections that the label might be drawn around, or -1.
    pair: Array
    unmatched: Unmatched


@dataclass(frozen=True)
class _Trajectories:
    """Where box regression takes each label: the outputs on the label, after one step, and after two."""

    as_labelled: RoIPredictions
    halfway: RoIPredictions
    refined: RoIPredictions
    votes: Votes | None

    def __getitem__(self, rows: Array) -> "_Trajectories":
        votes = None if self.votes is None else self.votes[rows]
        return _Trajectories(self.as_labelled[rows], self.halfway[rows], self.refined[rows], votes)


class FeatureExtractor:
    """Extracts features from one view, for any labels."""

    def __init__(self, view: View, fold: int, statistics: ClassStatistics, exemplars: ExemplarIndex | None) -> None:
        self._view = view
        self._fold = fold
        self._statistics = statistics
        self._exemplars = exemplars
        self._detection_votes: Votes | None = self._vote(view.detections)

    def extract(self, targets: Targets) -> BoxFeatures:
        return self._features(targets, self._follow(targets.xyxy))

    def extract_many(self, labellings: Sequence[Targets]) -> list[BoxFeatures]:
        """For several labellings of the image. A box that they share goes through the detector once."""
        boxes, rows = np.unique(Targets.joined(labellings).xyxy, axis=0, return_inverse=True)
        trajectories = self._follow(boxes)
        ends = np.cumsum([len(targets) for targets in labellings])
        return [
            self._features(targets, trajectories[own_rows])
            for targets, own_rows in zip(labellings, np.split(rows.ravel(), ends[:-1]), strict=True)
        ]

    def unmatched(self, targets: Targets, refined: RoIPredictions) -> Unmatched:
        """The detections that these labels leave unmatched. `refined` is where box regression takes the labels."""
        return self._unmatched(targets, refined, self._match(targets))

    def _follow(self, xyxy: Array) -> _Trajectories:
        as_labelled = self._view.read(xyxy)
        halfway = self._view.read(as_labelled.refined)
        refined = self._view.read(halfway.refined)
        return _Trajectories(as_labelled, halfway, refined, self._vote(as_labelled))

    def _vote(self, boxes: RoIPredictions) -> Votes | None:
        return self._exemplars.vote(boxes.appearance, self._fold) if self._exemplars else None

    def _match(self, targets: Targets) -> Array:
        """(L,) each label's detection, or -1. A label takes only one: a second object in its place may be missing."""
        detections = self._view.detections
        overlap = iou(targets.xyxy, detections.xyxy)
        return greedy_match(overlap * (overlap >= MATCH_IOU) * (0.2 + detections.confidence), 1e-9)

    def _features(self, targets: Targets, trajectories: _Trajectories) -> BoxFeatures:
        view = self._view
        as_labelled = trajectories.as_labelled
        refined = trajectories.refined
        match = self._match(targets)
        neighbour_columns, twin = columns.neighbouring_labels(targets, refined)
        content_columns, pair = columns.objects_within(targets, view.detections, match)
        label_columns = {
            **columns.regression(targets, as_labelled, trajectories.halfway, refined),
            **columns.nearby_detections(targets, view.detections, match),
            **neighbour_columns,
            **columns.similarity_within_image(as_labelled, targets.classes, targets, refined),
            **content_columns,
            **self._statistics.columns(targets.xyxy, targets.classes, view.size_wh),
            "objectness": view.objectness(targets.xyxy),
        }
        head_probabilities = (as_labelled.probabilities + refined.probabilities)[:, :-1]
        votes = None if trajectories.votes is None else trajectories.votes.abstaining(targets.classes)
        class_probabilities = columns.combined_class_probabilities(head_probabilities, votes)
        label_columns |= columns.class_margins(class_probabilities, targets.classes, as_labelled.appearance)
        if votes is not None:
            label_columns |= columns.exemplar_votes(votes, targets.classes)
        return BoxFeatures(
            labels=label_columns,
            as_labelled=as_labelled,
            refined=refined,
            class_probabilities=class_probabilities,
            twin=twin,
            pair=pair,
            unmatched=self._unmatched(targets, refined, match),
        )

    def _unmatched(self, targets: Targets, refined: RoIPredictions, match: Array) -> Unmatched:
        view = self._view
        indices = np.flatnonzero(~columns.is_matched(match, len(view.detections)))
        detections = view.detections[indices]
        votes = None if self._detection_votes is None else self._detection_votes[indices].abstaining(detections.classes)
        unmatched_columns = {
            **columns.unmatched_detections(view.detections, indices, targets, refined, match),
            "objectness": view.objectness(detections.xyxy),
            **columns.similarity_within_image(detections, detections.classes, targets, refined),
            **self._statistics.columns(detections.xyxy, detections.classes, view.size_wh),
        }
        if votes is not None:
            unmatched_columns |= columns.exemplar_votes(votes, detections.classes)
        class_probabilities = columns.combined_class_probabilities(detections.probabilities[:, :-1], votes)
        return Unmatched(indices, detections, unmatched_columns, class_probabilities)
