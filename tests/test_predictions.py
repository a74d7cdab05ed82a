"""Predictions from a file, made here from the true labels with some noise. No image and no torch is needed."""

import json
import subprocess

import numpy as np
import pytest

import boxaudit
from boxaudit_core.formats import read_dataset
from boxaudit_core.formats.predictions import read_predictions
from conftest import without
from test_formats import YOLO_LINE, coco, write

NAMES = ["cat", "dog", "bird"]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """clean.json, its corrupted copy, and a good model's results.json."""
    folder = tmp_path_factory.mktemp("world")
    rng = np.random.default_rng(0)
    images = [{"id": 10 * i, "file_name": f"{i}.jpg", "width": 640, "height": 480} for i in range(1, 121)]
    annotations = []
    results = []
    for image in images:
        for cell in rng.permutation(12)[:5].tolist():
            bbox = np.array([cell % 4 * 160, cell // 4 * 160, 0, 0]) + rng.uniform([5, 5, 40, 40], [40, 40, 110, 110])
            record = {"image_id": image["id"], "category_id": 5 + int(rng.integers(3))}
            annotations.append(record | {"id": len(annotations), "bbox": bbox.tolist()})
            detection = record | {"bbox": (bbox + rng.normal(0, 2, 4)).tolist(), "score": rng.uniform(0.6, 0.99)}
            results += [detection, detection | {"category_id": 5 + int(rng.integers(3)), "score": rng.uniform(0, 0.1)}]
        results.append(record | {"bbox": rng.uniform(20, 200, 4).tolist(), "score": rng.uniform(0, 0.4)})
    categories = [{"id": 5 + i, "name": name} for i, name in enumerate(NAMES)]
    write(folder, {"clean.json": {"images": images, "annotations": annotations, "categories": categories}})
    boxaudit.corrupt(folder / "clean.json", out=folder / "noisy")
    return write(folder, {"results.json": results})


@pytest.fixture(scope="module")
def audited(world):
    command = without("torch", "openvino", "flask")
    audit = ["audit", "noisy/noisy.json", "--predictions", "results.json", "--out", "out"]
    evaluate = ["evaluate", "out", "--truth", "noisy/truth.json", "--out", "figures"]
    for arguments in (audit, evaluate):
        subprocess.run([*command, *arguments], cwd=world, check=True, timeout=300)
    return boxaudit.read_report(world / "out")


def test_an_audit_and_its_evaluation_need_no_torch_and_no_images(world, audited):
    assert json.loads((world / "figures/evaluation.json").read_text())["methods"]["calibrated"]["all"]["ap"] > 0.9
    assert not audited.findings and not audited.summary.images_not_checked
    assert sum(audited.estimated_errors.values()) == pytest.approx(120, rel=0.2)
    assert {(p.loss.rpn_cls, p.loss.rpn_reg) for p in audited.proposals} == {(None, None)}


@pytest.mark.parametrize(("method", "least"), [("uncalibrated", 0.85), ("loss", 0.6), ("score", 0.45), ("pd", 0.4)])
def test_the_model_folder_holds_the_predictions_for_every_method(world, audited, tmp_path, method, least):
    boxaudit.audit(world / "noisy/noisy.json", model=world / "out/model", method=method, out=tmp_path)
    figures = boxaudit.evaluate(tmp_path, world / "noisy/truth.json")["methods"]
    assert figures[method]["all"]["ap"] > least > figures["naive"]["all"]["ap"]
    assert method != "pd" or figures[method]["missing"]["max_f1"] < 0.1


def test_images_that_the_model_was_not_run_on_are_unchecked_and_not_flagged(world, tmp_path):
    results = json.loads((world / "results.json").read_text())
    write(tmp_path, {"r.json": [result for result in results if result["image_id"] <= 100]})
    report = boxaudit.audit(world / "clean.json", predictions=tmp_path / "r.json", out=tmp_path)
    assert report.summary.images_not_checked == 110
    assert {finding.code for finding in report.findings} == {"no_predictions"}
    assert report.method == "uncalibrated" and max(p.score for p in report.proposals) < 0.3


def test_classes_that_are_numbered_another_way_are_noticed_and_can_be_paired(world, tmp_path):
    results = json.loads((world / "results.json").read_text())[:110]
    write(tmp_path, {"r.json": [result | {"category_id": result["category_id"] + 1} for result in results]})
    options = {"predictions": tmp_path / "r.json", "out": tmp_path / "out"}
    with pytest.raises(boxaudit.ModelError, match="number their classes differently"):
        boxaudit.audit(world / "clean.json", **options)
    report = boxaudit.audit(world / "clean.json", class_map={"dog": "cat", "bird": "dog", "8": "bird"}, **options)
    assert max(p.score for p in report.proposals) < 0.3 and not report.summary.unchecked_classes


RESULT = {"image_id": 7, "category_id": 0, "bbox": [10, 20, 40, 40], "score": 0.5}
AS_COCO = {"a.jpg": None, "l.json": coco()}
AS_YOLO = {"a.jpg": None, "a.txt": YOLO_LINE, "classes.txt": "cat"}


@pytest.mark.parametrize(
    ("dataset", "files"),
    [
        (AS_COCO, {"p": [RESULT | {"image_id": "7"}]}),
        (AS_COCO, {"p": "\ufeff" + json.dumps([RESULT | {"image_id": 99, "file_name": "x\\A.jpg"}])}),
        (AS_COCO, {"p": coco([RESULT | {"image_id": 1}], [{"id": 1}])}),
        (AS_COCO, {"p/labels/a.txt": f"{YOLO_LINE} 0.5\r\n\r\n"}),
        (AS_YOLO, {"p": [RESULT | {"image_id": "a"}]}),
        (AS_YOLO, {"p/a.txt": "1 .05 .2 .25 .2 .15 .6 .5", "p/classes.txt": "dog\ncat"}),
        ({"0007.jpg": None, "0007.txt": YOLO_LINE, "classes.txt": "cat"}, {"p": [RESULT]}),
    ],
)
def test_predictions_as_tools_write_them_read_alike(tmp_path, dataset, files):
    predictions = read_predictions(write(tmp_path, files) / "p", read_dataset(write(tmp_path / "data", dataset)))
    assert [predictions.names[index] for index in predictions.classes] == ["cat"]
    assert predictions.images.tolist() == [0]
    assert predictions.scores.tolist() == [0.5]
    assert predictions.xyxy.tolist() == [pytest.approx([10, 20, 50, 60])]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"p": [RESULT | {"image_id": 8}]}, "None of the 1 predictions"),
        ({"p": [RESULT | {"score": 50}]}, "score from 0 to 1"),
        ({"p": [RESULT | {"bbox": [1, 2, 3]}]}, "does not hold COCO results"),
        ({"p": coco()}, "there is no 'score'"),
        ({"p/a.txt": YOLO_LINE}, "line 1.*save_conf"),
    ],
)
def test_bad_predictions_name_their_cause(tmp_path, files, cause):
    with pytest.raises(boxaudit.DatasetError, match=cause):
        read_predictions(write(tmp_path, files) / "p", read_dataset(write(tmp_path / "data", AS_COCO)))
