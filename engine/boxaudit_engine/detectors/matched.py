"""A view for detectors that cannot be asked about a box: each box is matched to their outputs instead.

Shapes: Q outputs, C classes.
"""

from functools import cached_property

import numpy as np

from boxaudit_core.geometry import Array, Size, best_match, iou, nms, sizes
from boxaudit_engine.detectors.recent import Recent
from boxaudit_engine.evidence import FirstStage, RoIPredictions, SecondStage, Targets

# An output speaks for a box in full from the second overlap, and not at all below the first.
NEAR_IOU, MATCH_IOU = 0.15, 0.5
MIN_FOREGROUND, DETECTION_NMS = 0.02, 0.6


class MatchedView:
    def __init__(self, size_wh: Size, xyxy: Array, probabilities: Array, appearance: Array) -> None:
        """`probabilities` is (Q, C + 1), and Q is at least 1."""
        self.size_wh, self._xyxy, self._probabilities, self._appearance = size_wh, xyxy, probabilities, appearance
        self._foreground = 1 - probabilities[:, -1]
        self._readings = Recent[RoIPredictions]()
        self.nbytes = 2 * (xyxy.nbytes + probabilities.nbytes + appearance.nbytes)

    @cached_property
    def detections(self) -> RoIPredictions:
        outputs = np.flatnonzero(self._foreground >= MIN_FOREGROUND)
        found = self._reading(self._xyxy[outputs], outputs, np.ones(len(outputs)))
        return found[nms(found.xyxy, found.confidence, DETECTION_NMS)]

    def read(self, xyxy: Array) -> RoIPredictions:
        return self._readings.get(xyxy, self._read)

    def _read(self, xyxy: Array) -> RoIPredictions:
        overlap = iou(xyxy, self._xyxy)
        output = (overlap**2 * (0.05 + self._foreground)).argmax(1)
        return self._reading(xyxy, output, overlap[np.arange(len(xyxy)), output])

    def _reading(self, xyxy: Array, output: Array, overlap: Array) -> RoIPredictions:
        say = np.clip((overlap - NEAR_IOU) / (MATCH_IOU - NEAR_IOU), 1e-3, 1)[:, None]
        probabilities = self._probabilities[output] * say
        probabilities[:, -1:] += 1 - say
        refined = np.where(overlap[:, None] > NEAR_IOU, self._xyxy[output], xyxy)
        # How far the outputs on one object disagree about its edges, and a pixel that none can be sure of.
        votes = np.maximum(iou(refined, self._xyxy) - 0.3, 0) * self._foreground + 1e-9
        apart = np.einsum("nq,nqe->ne", votes, np.abs(refined[:, None] - self._xyxy)) / votes.sum(1, keepdims=True)
        spread = (apart + 1) / np.tile(np.maximum(sizes(refined), 1), 2) + 0.02
        return RoIPredictions(xyxy, probabilities, refined, overlap, spread, self._appearance[output] * say)

    def objectness(self, xyxy: Array) -> Array:
        return (iou(xyxy, self._xyxy) ** 2 * self._foreground).sum(1)

    def first_stage(self, targets: Targets, min_objectness: float) -> FirstStage:
        absent = np.full(len(self._xyxy), np.nan)
        return FirstStage(self._xyxy, self._foreground, absent, absent)[self._foreground >= min_objectness]

    def first_stage_of(self, targets: Targets) -> FirstStage:
        absent = np.full(len(targets), np.nan)
        return FirstStage(targets.xyxy, self.objectness(targets.xyxy), absent, absent)

    def second_stage(self, xyxy: Array, targets: Targets) -> SecondStage:
        """Cross-entropy, and the L1 distance to the matched label's edges as shares of its size."""
        seen = self.read(xyxy)
        match, overlap = best_match(iou(seen.refined, targets.xyxy))
        match = np.where(overlap >= MATCH_IOU, match, -1)
        chance = seen.probabilities[np.arange(len(seen)), np.append(targets.classes, -1)[match]]
        reg, wanted = np.zeros(len(seen)), targets.xyxy[match[match >= 0]]
        reg[match >= 0] = (np.abs(seen.refined[match >= 0] - wanted) / np.tile(sizes(wanted), 2)).sum(1)
        return SecondStage(seen.refined, seen.probabilities, match, -np.log(np.maximum(chance, 1e-9)), reg)
