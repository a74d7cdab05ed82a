"""The four terms against values worked out by hand, on a head whose outputs are set by hand."""

import math

import numpy as np
import pytest
import torch
from torchvision.ops import roi_align

from boxaudit_engine.backbones.spec import DEFAULT
from boxaudit_engine.detectors.fitted.network import ROI_DELTA_GAIN, Head, roi_pool
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.evidence import FirstStage, SecondStage, Targets
from boxaudit_engine.methods import loss


def test_an_injected_label_gets_all_four_terms():
    head = Head(classes=2, channels=DEFAULT.channels).requires_grad_(False)
    for parameter in head.parameters():
        parameter.zero_()
    # Every anchor proposes a 40 px square on itself with logit -3. Every box gets the same three
    # class logits, and has its right edge moved out by a tenth of its width.
    head.class_out.bias[:] = torch.tensor([0.7, 0.2, 0.1]).log()
    head.box_out.bias[2] = 1 / ROI_DELTA_GAIN
    cells = {"coarse": 8, "middle": 16, "fine": 32}
    maps = {level: np.zeros((side, side, DEFAULT.channels[level]), np.float16) for level, side in cells.items()}
    view = FittedView(head, maps)

    # Centred on the anchor at (60, 60), 50 px wide and 40 high.
    boxes = loss.label_losses(view, Targets(np.array([[35.0, 40, 85, 80]]), np.array([1])))

    def smooth_l1(error):
        return abs(error) - 1 / 18

    rpn = [math.log(1 + math.exp(3)), smooth_l1(math.log(50 / 40))]
    # The first pass widens the box to 55 px; the second wants 5.5 more where it should take 5 off.
    roi = [-math.log(0.2), smooth_l1((5.5 + 5) / 55 * 10) / 2]
    assert boxes.terms.tolist() == [pytest.approx(rpn + roi, abs=1e-4)]


class Scripted:
    """Two overlapping proposals, of which the less confident has the higher loss, and a faint one."""

    def first_stage(self, targets, min_objectness):
        xyxy = np.array([[0.0, 0, 10, 10], [1, 0, 11, 10], [50, 50, 60, 60]])
        proposals = FirstStage(xyxy, np.array([0.9, 0.3, 0.2]), np.array([1.0, 2, 9]), np.zeros(3))
        return proposals[proposals.objectness >= min_objectness]

    def first_stage_of(self, targets):
        return FirstStage(targets.xyxy, np.zeros(2), np.array([0.1, 0.2]), np.array([0.0, 0.5]))

    def second_stage(self, xyxy, targets):
        ones = np.ones(len(xyxy))
        return SecondStage(xyxy, np.zeros((len(xyxy), 2)), -ones.astype(int), ones, ones / 2)


def test_both_suppressions_keep_the_highest_loss():
    labels = Targets(np.array([[80.0, 80, 90, 90], [81, 80, 91, 90]]), np.zeros(2, dtype=int))
    boxes = loss.inspect_losses(Scripted(), labels)
    assert (boxes.xyxy[:, 0].tolist(), boxes.target.tolist()) == ([1, 81], [-1, 1])
    assert boxes.total.tolist() == pytest.approx([3.5, 2.2])


def test_pooling_is_roi_align():
    values = torch.randn(20, 30, 3, generator=torch.Generator().manual_seed(0))
    xyxy = torch.tensor([[20.0, 30, 95, 71], [101.5, 12.25, 110, 140]])
    expected = roi_align(values.permute(2, 0, 1)[None], [xyxy], 7, 1 / 8, sampling_ratio=1, aligned=True)
    torch.testing.assert_close(roi_pool(values, 8, xyxy, 7, 1.0), expected.flatten(2).transpose(1, 2))
