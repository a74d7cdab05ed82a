"""The real facebook/detr-resnet-50, on copies of a public-domain portrait that matplotlib ships."""

import json

import numpy as np
import pytest
import torch
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import (
    AutoImageProcessor,
    AutoModelForObjectDetection,
    ConditionalDetrConfig,
    ConditionalDetrImageProcessor,
    ResNetConfig,
)

import boxaudit
from boxaudit.experiments import demo
from boxaudit_engine.detectors.pretrained import PretrainedDetector
from boxaudit_engine.evidence import ImageRef

DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def portraits(tmp_path_factory):
    """Two people an image. One is labelled as a dog, one has no label, and one is of a class that DETR lacks."""
    folder = tmp_path_factory.mktemp("portraits")
    rng = np.random.default_rng(0)
    portrait = Image.open(get_sample_data("grace_hopper.jpg"))
    annotations = []
    for number in range(30):
        image = Image.fromarray(rng.integers(90, 200, (12, 16, 3), dtype=np.uint8)).resize((400, 300))
        for left in (0, 200):
            width = int(rng.integers(110, 170))
            height = width * portrait.height // portrait.width
            x = left + int(rng.integers(200 - width))
            y = int(rng.integers(90))
            image.paste(portrait.resize((width, height)), (x, y))
            annotations.append({"image_id": number, "category_id": 0, "bbox": [x, y, width, height]})
        image.save(folder / f"{number * 10}.jpg")
    annotations[0]["category_id"] = 1
    annotations[4]["category_id"] = 2
    coco = {
        "images": [{"id": number, "file_name": f"{number * 10}.jpg"} for number in range(30)],
        "annotations": annotations[:-1],
        "categories": [{"id": id, "name": name} for id, name in enumerate(["Person", "dog", "admiral"])],
    }
    (folder / "labels.json").write_text(json.dumps(coco))
    return folder


@pytest.fixture(scope="module")
def small_detr(tmp_path_factory):
    """From a folder, at a size that keeps the tests short."""
    folder = tmp_path_factory.mktemp("detr")
    AutoModelForObjectDetection.from_pretrained(DETR).save_pretrained(folder)
    AutoImageProcessor.from_pretrained(DETR, size={"shortest_edge": 300, "longest_edge": 400}).save_pretrained(folder)
    return folder


def test_a_pretrained_detector_is_calibrated_and_then_audits(portraits, small_detr, tmp_path):
    report = boxaudit.audit(portraits, model=small_detr, out=tmp_path / "out")
    top = {(p.image, p.type, p.suggestion.category) for p in report.proposals[:4]}
    assert {("0.jpg", "wrong_class", "Person"), ("290.jpg", "missing", "Person")} <= top
    assert report.summary.unchecked_classes == ("admiral",)

    by_loss = boxaudit.audit(portraits, model=tmp_path / "out/model", method="loss", out=tmp_path / "loss")
    assert by_loss.proposals[0].image in ("0.jpg", "290.jpg")
    for loss in (proposal.loss for proposal in (*report.proposals, *by_loss.proposals)):
        assert (loss.rpn_cls, loss.rpn_reg) == (None, None)
        assert loss.total == pytest.approx(loss.roi_cls + loss.roi_reg, abs=1e-3)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (DETR, "none of the dataset's classes"),
        ("facebook/dinov2-small", "is a dinov2 model"),
        ("./absent", "not a model folder"),
    ],
)
def test_a_detector_that_cannot_serve_is_refused_with_the_reason(tmp_path, source, cause):
    demo.make_dataset(tmp_path, 2, seed=0)
    with pytest.raises(boxaudit.ModelError, match=cause):
        boxaudit.audit(tmp_path, model=source, out=tmp_path / "out")


def test_a_bare_detector_is_served_uncalibrated_and_still_ranks(portraits, small_detr, serve):
    coco = json.loads((portraits / "labels.json").read_text())
    labels = [
        {"id": n, "category": name, "bbox": coco["annotations"][n]["bbox"]} for n, name in enumerate(["Dog", "man"])
    ]
    with serve("--model", small_detr, "--map", "person=man") as (url, _), boxaudit.Client(url) as client:
        inspection = client.inspect(portraits / "0.jpg", labels)
        info = client.model()
    assert not inspection.calibrated and not info.calibrated and "uncalibrated" in info.warnings[0]
    top = next(proposal for proposal in inspection.proposals if proposal.annotation_id is not None)
    assert (top.annotation_id, top.type, top.suggestion.category, top.score > 0.8) == (0, "wrong_class", "man", True)


def test_a_detector_that_scores_each_class_apart_is_read_as_its_processor_reads_it(portraits, tmp_path):
    torch.manual_seed(0)
    backbone = ResNetConfig(embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    config = ConditionalDetrConfig(backbone_config=backbone, num_queries=5, id2label={0: "a", 1: "b"}, **sizes)
    model = AutoModelForObjectDetection.from_config(config).eval()
    processor = ConditionalDetrImageProcessor()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    outputs = model(**processor(images=Image.open(portraits / "0.jpg"), return_tensors="pt"))
    (theirs,) = processor.post_process_object_detection(outputs, 0, [(300, 400)], top_k=1)

    detector = PretrainedDetector(str(tmp_path), None, {}, None)
    found = detector.view(ImageRef("", portraits / "0.jpg", "", (400, 300)), 0).read(theirs["boxes"].detach().numpy())
    assert found.foreground == pytest.approx(theirs["scores"].tolist(), abs=0.01) and found.predicted_iou > 0.99
    assert found.classes == theirs["labels"].tolist()
    with pytest.raises(boxaudit.ModelError, match="changed since"):
        PretrainedDetector(str(tmp_path), None, {}, None, revision="another")
