"""A second audit does only what has changed, and never gives a stale answer."""

import json
import shutil

import pytest

import boxaudit
from boxaudit_core.records import codec
from boxaudit_core.records.schemas import ReportSchema
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.model import fitting


@pytest.fixture
def again(shapes, tmp_path, monkeypatch):
    """A copy of the demo and its audit, and a function that audits it and says which images were inspected."""
    shutil.copytree(shapes[0].parent, tmp_path, dirs_exist_ok=True)
    inspected = []
    real_inspect = Inspector.inspect

    def recording_inspect(self, query):
        inspected.append(query.name)
        return real_inspect(self, query)

    def refuse(*_, **__):
        raise InterruptedError("fitting again")

    monkeypatch.setattr(Inspector, "inspect", recording_inspect)
    monkeypatch.setattr(fitting, "fit", refuse)

    def audit(**options):
        inspected.clear()
        options.setdefault("out", tmp_path / "shapes-audit")
        report = boxaudit.audit(tmp_path / "shapes", **options)
        return report, sorted(inspected)

    return audit


def drop_labels(folder, count):
    coco = json.loads((folder / "shapes/labels.json").read_text())
    (folder / "shapes/labels.json").write_text(json.dumps(coco | {"annotations": coco["annotations"][count:]}))


def test_only_changed_images_are_inspected_and_the_report_is_that_of_a_whole_run(again, shapes, tmp_path, capsys):
    assert again() == (shapes[1].report, [])
    drop_labels(tmp_path, 1)
    shutil.copyfile(tmp_path / "shapes/images/shapes-009.jpg", tmp_path / "shapes/images/shapes-005.jpg")
    report, inspected = again(progress=True)
    assert inspected == ["images/shapes-000.jpg", "images/shapes-005.jpg"] and "--refit" in capsys.readouterr().err
    assert report == again(model=tmp_path / "shapes-audit/model", out=tmp_path / "whole")[0] != shapes[1].report


def test_other_settings_or_another_model_inspect_everything(again, tmp_path):
    assert len(again(thresholds={"nms_iou": 0.4})[1]) == 90
    with (tmp_path / "shapes-audit/model/scorer.json").open("a") as file:
        file.write(" ")
    assert len(again(thresholds={"nms_iou": 0.4}, model=tmp_path / "shapes-audit/model")[1]) == 90


@pytest.mark.parametrize(
    ("options", "dropped"), [({"refit": True}, 0), ({"seed": 1}, 0), ({"group_by": "x"}, 0), ({}, 60)]
)
def test_it_fits_again_when_asked_or_when_much_has_changed(again, tmp_path, options, dropped):
    drop_labels(tmp_path, dropped)
    with pytest.raises(InterruptedError):
        again(**options)


def test_the_codecs_writer_and_reader_agree_with_the_schema(shapes):
    report = shapes[1].report
    schema = ReportSchema()
    plain = json.loads(json.dumps(codec.writer(schema)(report)))
    assert plain == schema.dump(report) and codec.reader(schema)(plain) == schema.load(plain) == report
