"""What the views of all two-stage detectors share: anchors, their proposals, and the detections that follow.

An assignment holds, for each anchor or box, a target's index, or BACKGROUND, or IGNORED.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array, Size, iou, nms, paired_iou
from boxaudit_engine.evidence import FirstStage, RoIPredictions, Targets

BACKGROUND, IGNORED = -1, -2
MAX_PROPOSALS, MIN_FOREGROUND = 2000, 0.02
PROPOSAL_NMS, DETECTION_NMS = 0.7, 0.5


class TwoStageView(ABC):
    def __init__(self, size_wh: Size, proposals: Array, objectness: Array, min_objectness: float) -> None:
        """Each anchor's proposal and objectness. Those from `min_objectness` can become detections."""
        self.size_wh, self._proposals, self._objectness = size_wh, proposals, objectness
        self._min_objectness = min_objectness
        self._last: tuple[Targets, tuple[Array, Array]] | None = None

    @abstractmethod
    def read(self, xyxy: Array) -> RoIPredictions: ...

    @abstractmethod
    def assign_anchors(self, targets: Targets) -> tuple[Array, Array]:
        """The assignment, and for each target an anchor to answer for it if none is assigned to it, or -1."""

    @abstractmethod
    def anchor_losses(self, anchors: Array, assigned: Array, targets: Targets) -> tuple[Array, Array]:
        """The classification and regression loss of the given anchors; `assigned` is theirs."""

    def _settle(self, proposals: Array) -> RoIPredictions:
        """The reading on which a proposal stands or falls as a detection."""
        return self.read(proposals)

    @cached_property
    def detections(self) -> RoIPredictions:
        found = self._settle(self._proposals[self._likely])
        found = found[found.foreground >= MIN_FOREGROUND]
        return self.read(found.refined[nms(found.refined, found.confidence, DETECTION_NMS)])

    def objectness(self, xyxy: Array) -> Array:
        anchors = self._likely
        return (iou(xyxy, self._proposals[anchors]) ** 2 * self._objectness[anchors]).max(1, initial=0)

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        anchors, (assigned, _) = self._anchors_from(min_objectness), self._assignment(targets)
        losses = self.anchor_losses(anchors, assigned[anchors], targets)
        return FirstStage(self._proposals[anchors], self._objectness[anchors], *losses)

    def first_stage_of(self, targets: Targets) -> FirstStage:
        assigned, fallback = self._assignment(targets)
        positive, best = np.flatnonzero(assigned >= 0), fallback.copy()
        positive = positive[np.argsort(paired_iou(self._proposals[positive], targets.xyxy[assigned[positive]]))]
        best[assigned[positive]] = positive  # the last write, which is the highest overlap, stands
        losses = self.anchor_losses(best, np.where(best >= 0, np.arange(len(targets)), IGNORED), targets)
        return FirstStage(targets.xyxy, self._objectness[best] * (best >= 0), *losses)

    def _assignment(self, targets: Targets) -> tuple[Array, Array]:
        if self._last is None or self._last[0] is not targets:
            self._last = targets, self.assign_anchors(targets)
        return self._last[1]

    @cached_property
    def _likely(self) -> Array:
        anchors = self._anchors_from(self._min_objectness)
        return anchors[nms(self._proposals[anchors], self._objectness[anchors], PROPOSAL_NMS)]

    def _anchors_from(self, objectness: float) -> Array:
        return self._strongest[self._objectness[self._strongest] >= objectness]

    @cached_property
    def _strongest(self) -> Array:
        best = np.argpartition(-self._objectness, min(MAX_PROPOSALS, len(self._objectness)) - 1)[:MAX_PROPOSALS]
        return best[np.lexsort((best, -self._objectness[best]))]
