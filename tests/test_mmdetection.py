"""Real MMDetection models: its own configs with random weights, and one that its runner trains here."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import boxaudit
from boxaudit.cli.main import main
from boxaudit.experiments import demo
from boxaudit_core.formats import read_dataset
from boxaudit_core.protocol import QuerySchema
from boxaudit_core.records import METHODS, Query
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.mmdetection import blueprint
from boxaudit_engine.detectors.mmdetection.checkpoint import read_checkpoint
from boxaudit_engine.detectors.mmdetection.detector import MMDetectionDetector
from boxaudit_engine.detectors.mmdetection.view import FeatureMaps, MMDetectionView
from boxaudit_engine.detectors.two_stage import IGNORED
from boxaudit_engine.evidence import ImageRef, Targets
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.methods import loss

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"
CASCADE = "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py"
FASTER = "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py"
SMALL = """
model = _base_.model
model.backbone.update(depth=18, base_channels=8)
model.neck.in_channels = [8, 16, 32, 64]
test_dataloader = _base_.test_dataloader
test_dataloader.dataset.pipeline = [dict(type="Resize", scale=(160, 128), keep_ratio=True)]
"""
LABELS = Targets(np.array([[10.0, 12, 60, 70], [70, 20, 140, 110], [100, 4, 130, 30]]), np.array([3, 0, 17]))
PIXELS = np.random.default_rng(0).integers(256, size=(120, 150, 3), dtype=np.uint8)


def config_file(folder, base, changes=""):
    (folder / "config.py").write_text(f'_base_ = "mmdet::{base}"\n{changes}')
    return folder / "config.py"


def random_detector(config, classes=None, mapping=None):
    torch.manual_seed(0)
    plan = blueprint.read_config(config)
    network = blueprint.build(plan, None)
    plan["classes"] = blueprint.class_names(network)
    return MMDetectionDetector(plan, network, classes, mapping or {}, None)


def view_and_inputs(detector):
    """In full precision, of an image that is its own canvas."""
    network = detector.network
    inputs, canvas_hw = detector.inputs(Image.fromarray(PIXELS))
    levels = network.extract_feat(inputs)
    features = FeatureMaps(levels, *network.rpn_head(levels), canvas_hw, tuple(inputs.shape[2:]))
    return MMDetectionView(network, detector.classes, features, canvas_hw[::-1]), inputs, canvas_hw


def sample_for(inputs, canvas_hw):
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    shapes = {"img_shape": canvas_hw, "ori_shape": canvas_hw, "pad_shape": tuple(inputs.shape[2:])}
    sample = DetDataSample(metainfo=shapes | {"scale_factor": (1.0, 1.0)})
    sample.gt_instances = InstanceData(bboxes=torch.tensor(LABELS.xyxy).float(), labels=torch.tensor(LABELS.classes))
    return sample


GIOU = """
model.roi_head.bbox_head.update(reg_decoded_bbox=True, loss_bbox=dict(type="GIoULoss", loss_weight=10.0))
model.train_cfg.rcnn.pos_weight = 2
"""


@pytest.mark.parametrize(
    ("base", "changes"), [(CASCADE, ""), (FASTER, ""), (FASTER, GIOU)], ids=["cascade", "faster", "giou"]
)
def test_our_terms_reduce_to_mmdetections_own_training_loss(tmp_path, base, changes):
    detector = random_detector(config_file(tmp_path, base, SMALL + changes))
    from mmdet.models.task_modules import RandomSampler
    from mmengine.structures import InstanceData

    view, inputs, canvas_hw = view_and_inputs(detector)
    network = detector.network
    rpn = network.rpn_head
    roi = network.roi_head
    sample = sample_for(inputs, canvas_hw)
    cascade = base == CASCADE
    # Its samplers would draw some of the boxes at random. This one has room for all.
    rpn.sampler = RandomSampler(10**7, 0.5, add_gt_as_proposals=False)
    roi.bbox_sampler = [rpn.sampler] * 3 if cascade else rpn.sampler
    theirs = network.loss(inputs, [sample])
    assigned, _ = view.assign_anchors(LABELS)
    cls, reg = view.anchor_losses(np.arange(len(assigned)), assigned, LABELS)
    trained = (assigned != IGNORED).sum()
    assert (assigned >= 0).any() and trained < len(assigned)
    assert cls.sum() / trained == pytest.approx(sum(theirs["loss_rpn_cls"]).item(), rel=1e-4)
    assert reg.sum() / trained == pytest.approx(sum(theirs["loss_rpn_bbox"]).item(), rel=1e-4)

    boxes = np.clip(np.tile(LABELS.xyxy, (20, 1)) + np.random.default_rng(0).normal(0, 5, (60, 4)), 0, None)
    theirs = roi.loss(network.extract_feat(inputs), [InstanceData(bboxes=torch.tensor(boxes).float())], [sample])
    weights = {f"s{i}.": weight for i, weight in enumerate(roi.stage_loss_weights)} if cascade else {"": 1}
    for (prefix, weight), stage in zip(weights.items(), view.stages(boxes, LABELS), strict=True):
        assert 0 < (stage.match >= 0).sum() < len(boxes)
        assert weight * stage.cls_loss.mean() == pytest.approx(theirs[f"{prefix}loss_cls"].item(), rel=1e-4)
        assert weight * stage.reg_loss.mean() == pytest.approx(theirs[f"{prefix}loss_bbox"].item(), rel=1e-4)
    assert view.second_stage(boxes, LABELS).cls_loss.tolist() == stage.cls_loss.tolist()


def test_a_reading_is_mmdetections_own_prediction(tmp_path):
    detector = random_detector(config_file(tmp_path, CASCADE, SMALL))
    from mmengine.structures import InstanceData

    view, inputs, canvas_hw = view_and_inputs(detector)
    network = detector.network
    rois = InstanceData(bboxes=torch.tensor(LABELS.xyxy).float())
    metas = [sample_for(inputs, canvas_hw).metainfo]
    (theirs,) = network.roi_head.predict_bbox(network.extract_feat(inputs), metas, [rois], None)
    ours = view.read(LABELS.xyxy)
    np.testing.assert_allclose(ours.refined, theirs.bboxes, atol=1e-3)
    np.testing.assert_allclose(ours.probabilities, theirs.scores, atol=1e-5)


def test_merged_classes_share_their_probability_and_the_rest_are_background(tmp_path):
    config = config_file(tmp_path, FASTER, SMALL)
    unmerged = view_and_inputs(random_detector(config))[0].read(LABELS.xyxy[:2]).probabilities
    view = view_and_inputs(random_detector(config, ["vehicle"], {"car": "vehicle", "Truck": "vehicle"}))[0]
    stage = view.second_stage(LABELS.xyxy[:2], Targets(LABELS.xyxy[:1], np.array([0])))
    vehicle = unmerged[:, [2, 7]].sum(1)  # COCO's car and truck
    assert stage.cls_loss == pytest.approx(-np.log([vehicle[0], 1 - vehicle[1]]), rel=1e-3)


@pytest.mark.parametrize(
    "base",
    [
        "resnest/cascade-rcnn_s50_fpn_syncbn-backbone+head_ms-range-1x_coco.py",
        "swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py",
    ],
)
def test_the_papers_backbones_load_from_a_checkpoint_and_give_every_term(tmp_path, base):
    config = config_file(tmp_path, base, SMALL[SMALL.index("test_dataloader") :])
    torch.save({"state_dict": random_detector(config).network.state_dict()}, tmp_path / "weights.pth")
    detector = MMDetectionDetector.open(config, tmp_path / "weights.pth", None, {}, None)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    terms = loss.label_losses(detector.view(ImageRef("a", tmp_path / "a.png", "0", (150, 120)), 0), LABELS).terms
    assert detector.classes.ours[0] == "person" and terms.shape == (3, 4) and np.isfinite(terms).all()


@pytest.mark.parametrize(
    ("base", "changes", "cause"),
    [
        ("retinanet/retinanet_r50_fpn_1x_coco.py", "", "RetinaNet.*--predictions"),
        ("dcn/faster-rcnn_r50-dconv-c3-c5_fpn_1x_coco.py", "", "DCN"),
        ("faster_rcnn/faster-rcnn_r50_fpn_soft-nms_1x_coco.py", "", "soft_nms"),
        (FASTER, "model = dict(neck=dict(type='os.getcwd'))", "os.getcwd, which is no part"),
        (FASTER, "model = dict(train_cfg=None)", "train_cfg"),
        (FASTER, "1 +", "cannot be read"),
        (FASTER, SMALL, "does not fit the config: it has no backbone"),
    ],
)
def test_an_unsupported_model_is_refused_at_load_with_the_reason(tmp_path, base, changes, cause):
    torch.save({"state_dict": {}}, tmp_path / "weights.pth")
    with pytest.raises(boxaudit.ModelError, match=cause):
        MMDetectionDetector.open(config_file(tmp_path, base, changes), tmp_path / "weights.pth", None, {}, None)


@pytest.mark.parametrize(("function", "loads"), [(shutil.copytree, True), (os.mkdir, False)])
def test_a_checkpoints_pickled_code_never_runs(tmp_path, function, loads):
    class Trap:
        def __reduce__(self):
            return function, (str(BENCHMARKS), str(tmp_path / "ran"))[not loads :]

    torch.save(
        {"state_dict": {"module.w": torch.ones(1)}, "meta": {"CLASSES": ("a",), "x": Trap()}}, tmp_path / "c.pth"
    )
    if loads:
        assert read_checkpoint(tmp_path / "c.pth") == ({"w": torch.ones(1)}, ["a"])
    else:
        with pytest.raises(boxaudit.ModelError, match="without running code"):
            read_checkpoint(tmp_path / "c.pth")
    assert not (tmp_path / "ran").exists()


def test_classes_are_matched_by_name_or_by_the_map():
    match = ClassMatch.of(
        ["Traffic_Light", "car", "truck", "dog"], ["vehicle", "traffic light", "x"], {"CAR": "vehicle"}
    )
    assert (match.index.tolist(), match.known.tolist()) == ([1, 0, -1, -1], [True, True, False])
    for mapping, cause in (({"cat": "x"}, "detector lacks"), ({"car": "y"}, "dataset lacks"), ({}, "--map")):
        with pytest.raises(boxaudit.ModelError, match=cause):
            ClassMatch.of(["car"], ["x"], mapping)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A few steps of MMDetection's runner: a real training checkpoint, though not yet a good detector."""
    folder = tmp_path_factory.mktemp("trained")
    demo.make_dataset(folder / "data", 12, seed=4, error_rate=0)
    coco = json.loads((folder / "data/labels.json").read_text())
    coco["annotations"] = [one | {"area": one["bbox"][2] * one["bbox"][3]} for one in coco["annotations"]]
    (folder / "data/labels.json").write_text(json.dumps(coco))
    command = [sys.executable, BENCHMARKS / "training.py", folder / "data/labels.json", folder / "data", folder]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=600)
    return folder, [str(folder / "config.py"), "--checkpoint", str(folder / "epoch_1.pth"), "--map", "disc=Circle"]


def test_a_training_checkpoint_audits_and_answers_through_flask_and_torchserve(trained, serve, tmp_path, capsys):
    folder, options = trained
    (tmp_path / "labels.json").write_text((folder / "data/labels.json").read_text().replace('"disc"', '"Circle"'))
    dataset = [str(tmp_path / "labels.json"), "--images", str(folder / "data")]
    assert main(["audit", *dataset, "--model", *options, "--max-proposals", "20", "--out", str(tmp_path / "out")]) == 0
    report = boxaudit.read_report(tmp_path / "out")
    assert "uncalibrated" in capsys.readouterr().out and report.method == "uncalibrated"
    assert report.estimated_errors is None and not report.summary.unchecked_classes

    sample = read_dataset(tmp_path / "labels.json", folder / "data").samples[0]
    inspector = Inspector.load(tmp_path / "out/model")
    queries = [Query(sample.path.read_bytes(), sample.labels, sample.name, method) for method in METHODS]
    expected = [inspector.inspect(query) for query in queries]
    assert all(one.proposals and not one.calibrated for one in expected)
    with serve("--model", *options, "--backend", "torchserve") as (url, _), boxaudit.Client(url) as client:
        assert client.inspect_batch(queries) == expected and not client.model().calibrated
        annotations = QuerySchema().dump(queries[0])["annotations"]
        loosely = [one | {"category": one["category"].upper()} for one in annotations]
        assert not client.inspect(queries[0].image, loosely).unchecked_classes
