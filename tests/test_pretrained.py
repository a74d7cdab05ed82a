"""The real facebook/detr-resnet-50, on copies of a public-domain portrait that matplotlib ships."""

import json

import numpy as np
import pytest
from matplotlib.cbook import get_sample_data
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import boxaudit
from boxaudit import demo

DETR = "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def portraits(tmp_path_factory):
    """Two people an image. One is labelled as a dog, one has no label, and one is of a class that DETR lacks."""
    folder, rng = tmp_path_factory.mktemp("portraits"), np.random.default_rng(0)
    portrait, annotations = Image.open(get_sample_data("grace_hopper.jpg")), []
    for number in range(30):
        image = Image.fromarray(rng.integers(90, 200, (12, 16, 3), dtype=np.uint8)).resize((400, 300))
        for left in (0, 200):
            width = int(rng.integers(110, 170))
            x, y, height = left + int(rng.integers(200 - width)), int(rng.integers(90)), width * 600 // 512
            image.paste(portrait.resize((width, height)), (x, y))
            annotations.append({"image_id": number, "category_id": 0, "bbox": [x, y, width, height]})
        image.save(folder / f"{number * 10}.jpg")
    annotations[0]["category_id"], annotations[4]["category_id"] = 1, 2
    coco = {
        "images": [{"id": number, "file_name": f"{number * 10}.jpg"} for number in range(30)],
        "annotations": annotations[:-1],
        "categories": [{"id": id, "name": name} for id, name in enumerate(["Person", "dog", "admiral"])],
    }
    (folder / "labels.json").write_text(json.dumps(coco))
    return folder


def test_a_pretrained_detector_is_calibrated_and_then_audits(portraits, tmp_path):
    # From a folder, at a size that keeps the test short.
    AutoModelForObjectDetection.from_pretrained(DETR).save_pretrained(tmp_path / "detr")
    size = {"shortest_edge": 300, "longest_edge": 400}
    AutoImageProcessor.from_pretrained(DETR, size=size).save_pretrained(tmp_path / "detr")

    report = boxaudit.audit(portraits, model=tmp_path / "detr", out=tmp_path / "out")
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
