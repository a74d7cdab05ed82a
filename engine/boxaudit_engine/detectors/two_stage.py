"""What the views of all two-stage detectors share: anchors, their proposals, and the detections that follow.

Shapes: A anchors, T targets. An assignment holds, for each anchor or RoI, a target's index, BACKGROUND or IGNORED.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array, Size, iou, nms, paired_iou
from boxaudit_engine.evidence import FirstStage, RoIPredictions, Targets, View

BACKGROUND = -1
IGNORED = -2

PROPOSAL_NMS_IOU = 0.7
DETECTION_NMS_IOU = 0.5


class TwoStageView(ABC):
    closer: View | None = None
    # Only this many proposals, those of highest objectness, are ever looked at.
    pre_nms_proposals = 2000
    # A proposal becomes a detection if the second stage gives it this foreground probability, and it survives NMS.
    min_foreground = 0.02

    def __init__(self, size_wh: Size, proposals: Array, objectness: Array, min_objectness: float) -> None:
        """Take the first stage's outputs.

        Args:
            size_wh: The image's size.
            proposals: (A, 4): each anchor's box, in the image's pixels.
            objectness: (A,): each anchor's probability of being an object.
            min_objectness: The objectness from which a proposal can become a detection.
        """
        self.size_wh = size_wh
        self._proposals = proposals
        self._objectness = objectness
        self._min_objectness = min_objectness
        self._last_assignment: tuple[Targets, tuple[Array, Array]] | None = None

    @abstractmethod
    def read(self, xyxy: Array) -> RoIPredictions: ...

    @abstractmethod
    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        """The (A,) assignment, and (T,) fallback anchors for targets that get no positive one: -1 for none."""

    @abstractmethod
    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        """The classification and regression loss of some anchors.

        `anchors` holds their indices, and `assigned` the assignment of those anchors alone.
        """

    def _score_proposals(self, proposals: Array) -> RoIPredictions:
        """The predictions that decide which proposals become detections."""
        return self.read(proposals)

    @cached_property
    def detections(self) -> RoIPredictions:
        candidates = self._score_proposals(self._proposals[self._post_nms_anchors])
        candidates = candidates[candidates.foreground >= self.min_foreground]
        kept = nms(candidates.refined, candidates.confidence, DETECTION_NMS_IOU)
        return self.read(candidates.refined[kept])

    def objectness(self, xyxy: Array) -> Array:
        anchors = self._post_nms_anchors
        votes = iou(xyxy, self._proposals[anchors]) ** 2 * self._objectness[anchors]
        return votes.max(1, initial=0)

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        anchors = self._anchors_with_objectness(min_objectness)
        assigned, _ = self._assignment(targets)
        cls_loss, reg_loss = self.anchor_losses(anchors, assigned[anchors], targets)
        return FirstStage(
            xyxy=self._proposals[anchors], objectness=self._objectness[anchors], cls_loss=cls_loss, reg_loss=reg_loss
        )

    def first_stage_of(self, targets: Targets) -> FirstStage:
        anchors = self._best_anchors(targets)
        has_anchor = anchors >= 0
        assigned = np.where(has_anchor, np.arange(len(targets)), IGNORED)
        cls_loss, reg_loss = self.anchor_losses(anchors, assigned, targets)
        objectness = np.where(has_anchor, self._objectness[anchors], 0)
        return FirstStage(xyxy=targets.xyxy, objectness=objectness, cls_loss=cls_loss, reg_loss=reg_loss)

    def _best_anchors(self, targets: Targets) -> Array:
        """(T,): each target's positive anchor whose proposal overlaps it most, or else its fallback anchor."""
        assigned, fallback_anchors = self._assignment(targets)
        positives = np.flatnonzero(assigned >= 0)
        overlaps = paired_iou(self._proposals[positives], targets.xyxy[assigned[positives]])
        positives = positives[np.argsort(overlaps)]
        best_anchors = fallback_anchors.copy()
        # Where a target is written several times the last write stands, and that has the highest overlap.
        best_anchors[assigned[positives]] = positives
        return best_anchors

    def _assignment(self, targets: Targets) -> tuple[Array, Array]:
        """`assign_anchors`, cached for the last targets."""
        if self._last_assignment is None or self._last_assignment[0] is not targets:
            self._last_assignment = (targets, self.assign_anchors(targets))
        return self._last_assignment[1]

    @cached_property
    def _post_nms_anchors(self) -> Array:
        """The anchors whose proposals go on to the second stage."""
        anchors = self._anchors_with_objectness(self._min_objectness)
        kept = nms(self._proposals[anchors], self._objectness[anchors], PROPOSAL_NMS_IOU)
        return anchors[kept]

    def _anchors_with_objectness(self, min_objectness: float) -> Array:
        anchors = self._pre_nms_anchors
        return anchors[self._objectness[anchors] >= min_objectness]

    @cached_property
    def _pre_nms_anchors(self) -> Array:
        """The anchors of highest objectness, best first. Ties are in order of index."""
        count = min(self.pre_nms_proposals, len(self._objectness))
        anchors = np.argpartition(-self._objectness, count - 1)[:count]
        return anchors[np.lexsort((anchors, -self._objectness[anchors]))]
