import json
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit import extras
from boxaudit.cli.main import main
from boxaudit.experiments import demo
from boxaudit_core import geometry
from boxaudit_core.records import Label, Query
from boxaudit_engine.detectors.fitted import training
from boxaudit_engine.model import fitting
from conftest import without

HOSTILE = "<script>alert(1)</script>\x1b[2J\n::error::x"


def test_the_demo_finds_most_of_what_it_planted(shapes):
    assert shapes[1].planted > 30 and shapes[1].found >= 0.85 * shapes[1].planted


def test_a_report_is_ranked_and_reads_back(shapes):
    report = shapes[1].report
    assert boxaudit.read_report(shapes[1].folder) == report
    scores = [proposal.score for proposal in report.proposals]
    assert scores == sorted(scores, reverse=True)
    named = [(p.image, p.position) for p in report.proposals if p.type != "missing"]
    assert len(named) == len(set(named))
    for loss in (proposal.loss for proposal in report.proposals):
        assert loss.total == pytest.approx(loss.rpn_cls + loss.rpn_reg + loss.roi_cls + loss.roi_reg, abs=1e-3)


def with_error(query, kind):
    first, *rest = query.labels
    x1, y1, x2, y2 = first.xyxy
    if kind == "spurious":
        spots = geometry.stack((x, y, x + 40, y + 40) for x in range(0, 216, 8) for y in range(0, 216, 8))
        labelled = geometry.stack(label.xyxy for label in query.labels)
        free = spots[geometry.iou(spots, labelled).sum(1).argmin()]
        return replace(query, labels=(Label("ghost", "disc", tuple(free)), *query.labels))
    step = (x2 - x1) * (0.3 if x1 < 128 else -0.3)
    changed = {
        "missing": (),
        "wrong_class": (replace(first, category="star" if first.category != "star" else "disc"),),
        "misplaced": (replace(first, xyxy=(x1 + step, y1, x2 + step, y2)),),
    }
    return replace(query, labels=(*changed[kind], *rest))


@pytest.mark.parametrize("method", ["calibrated", "uncalibrated", "loss"])
@pytest.mark.parametrize("kind", ["missing", "wrong_class", "misplaced", "spurious"])
def test_each_error_comes_first_with_its_type_and_fix(inspector, clean, kind, method):
    right = 0
    for query in clean:
        top = inspector.inspect(replace(with_error(query, kind), method=method)).proposals[0]
        truth = query.labels[0]
        if top.type == kind == "spurious":
            right += top.annotation_id == "ghost" and top.suggestion.xyxy is None
        elif top.type == kind:
            overlap = geometry.paired_iou(np.array(top.suggestion.xyxy), np.array(truth.xyxy))
            right += top.suggestion.category == truth.category and overlap > 0.7
    assert right >= len(clean) - 2


@pytest.mark.parametrize("method", ["calibrated", "loss", "score"])
@pytest.mark.parametrize(
    ("change", "excused"),
    [
        ({"crowd": True}, True),
        ({"difficult": True, "category": "square"}, True),
        ({"category": "moon"}, True),
        ({"crowd": True, "category": ""}, True),
        ({"crowd": True, "mask": "[[0, 0, 256, 0, 256, 256, 0, 256]]"}, True),
        ({"crowd": True, "mask": '{"size": [256, 256], "counts": [65530, 6]}'}, False),
        ({"crowd": True, "category": "moon"}, False),
    ],
)
def test_crowds_difficult_labels_and_unknown_classes_are_never_flagged(inspector, clean, change, excused, method):
    first = clean[0].labels[0]
    proposals = inspector.inspect(replace(clean[0], labels=(replace(first, **change),), method=method)).proposals
    on_it = [p for p in proposals if geometry.paired_iou(np.array(p.xyxy), np.array(first.xyxy)) > 0.5]
    assert {p.type for p in proposals} == {"missing"} and bool(on_it) != excused


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (5, 900)])
def test_an_image_of_any_shape_is_inspected(inspector, size, tmp_path):
    Image.new("RGB", size).save(tmp_path / "a.png")
    inspection = inspector.inspect(Query((tmp_path / "a.png").read_bytes(), (Label(0, "disc", (0, 0, 1, 1)),)))
    assert (inspection.width, inspection.height) == size
    assert all(np.isfinite([p.score, p.loss.total]).all() for p in inspection.proposals)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("through", ["model", "url"])
def test_an_audit_goes_on_past_bad_input_and_keeps_text_as_text(model, embedded, through, tmp_path, capsys):
    demo.make_dataset(tmp_path, 5, seed=2, error_rate=0.5)
    coco = json.loads((tmp_path / "labels.json").read_text())
    truncated, absent, renamed = (tmp_path / image["file_name"] for image in coco["images"][:3])
    truncated.write_bytes(truncated.read_bytes()[:2000])
    absent.unlink()
    coco["images"][2]["file_name"] = renamed.rename(tmp_path / "<img src=x>\x1b[1m.jpg").name
    coco["annotations"][-1]["bbox"] = [1, "x"]
    coco["categories"][0]["name"] = HOSTILE
    (tmp_path / "labels.json").write_text(json.dumps(coco))

    backend = ["--model", str(model)] if through == "model" else ["--url", embedded]
    assert main(["audit", str(tmp_path), *backend, "--out", str(tmp_path / "out")]) == 1
    report = boxaudit.read_report(tmp_path / "out")
    output = capsys.readouterr().out
    assert sorted(finding.code for finding in report.findings) == ["image_missing", "image_unreadable", "malformed_box"]
    assert report.proposals and report.summary.unchecked_classes == (HOSTILE,)
    assert "2 of 5 images could not be checked" in output and "\x1b" not in output and "\n::" not in output
    page = Page((tmp_path / "out/report.html").read_text())
    assert "image" in page.tags and not {"script", "img"} & set(page.tags) and HOSTILE in page.text


def test_a_fit_repeats_for_its_seed_also_from_the_cache_and_after_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "MIN_STEPS", 200)
    demo.make_dataset(tmp_path / "data", 21, seed=3)

    def fitted(name, seed):
        boxaudit.fit(tmp_path / "data", out=tmp_path / name, seed=seed)
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    first = fitted("a", 5)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(fitting, "calibrate", Mock(side_effect=KeyboardInterrupt))
        fitted("a", 5)
    with monkeypatch.context() as patch:
        patch.setattr(training, "train", Mock(side_effect=AssertionError("trained again")))
        assert first == fitted("a", 5)
    assert first != fitted("b", 6)


def test_a_dataset_too_small_to_fit_on_is_told_what_to_use(tmp_path, capsys):
    demo.make_dataset(tmp_path, 4, seed=0)
    assert main(["audit", str(tmp_path), "--out", str(tmp_path / "out")]) == 2
    output = capsys.readouterr().err
    assert "too small" in output and "--model" in output


def test_a_model_never_replaces_a_folder_of_other_files(shapes, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(boxaudit.ModelError, match=r"notes\.txt"):
        boxaudit.fit(shapes[0], out=tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("model.json", '{"format_version": 99}', "Upgrade"),
        ("model.json", '{"format_version": 1}', "damaged"),
        ("detector.safetensors", "torn", "damaged"),
    ],
)
def test_a_model_that_cannot_be_loaded_says_why(shapes, model, tmp_path, file, content, cause):
    (shutil.copytree(model, tmp_path / "model") / file).write_text(content)
    with pytest.raises(boxaudit.ModelError, match=cause):
        boxaudit.audit(shapes[0], model=tmp_path / "model", out=tmp_path / "out")


def test_describe_and_help_work_without_the_engine(shapes):
    command = without("torch", "flask", "lightgbm")
    assert "audit" in subprocess.check_output([*command, "--help"], text=True, timeout=120)
    description = json.loads(subprocess.check_output([*command, "describe", shapes[0], "--json"], timeout=120))
    labels = len(json.loads((shapes[0] / "labels.json").read_text())["annotations"])
    assert [description[key] for key in ("format", "images", "annotations")] == ["coco", demo.IMAGES, labels]


def test_a_command_names_the_extra_that_it_lacks(model, monkeypatch, capsys):
    monkeypatch.setattr(extras, "find_spec", lambda module: None if module == "ts" else module)
    assert main(["package", str(model)]) == 2
    assert "pip install '.[torchserve]'" in capsys.readouterr().err
