"""What users stored with an earlier release still opens, and gives what it gave then. See stored/README.md."""

import json
import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

import boxaudit
from boxaudit.cli.main import main
from boxaudit.datasets.reading import audited_dataset
from boxaudit.review.session import Session
from boxaudit_core.errors import DatasetError
from boxaudit_core.records.schemas import ReportSchema

STORED = Path(__file__).with_name("stored")
# Another processor rounds differently, which can move a weak proposal across a threshold.
MIN_COMPARED_SCORE = 0.1


@pytest.fixture
def stored(tmp_path):
    with ZipFile(STORED / "format-1.zip") as archive:
        archive.extractall(tmp_path)
    return tmp_path


def same_proposal(then, now):
    return (
        (then.image, then.annotation_id, then.type) == (now.image, now.annotation_id, now.type)
        and then.suggestion.category == now.suggestion.category
        and then.xyxy == pytest.approx(now.xyxy, abs=0.1)
        and then.suggestion.xyxy == pytest.approx(now.suggestion.xyxy, abs=0.1)
        and then.score == pytest.approx(now.score, abs=0.03)
        and then.loss.total == pytest.approx(now.loss.total, abs=0.03)
    )


@pytest.mark.parametrize(
    ("dataset", "model", "method", "audit"),
    [
        ("shapes", "audit/model", "calibrated", "audit"),
        ("shapes", "audit/model", "loss", "loss-audit"),
        ("unseen", "audit/model", "calibrated", "unseen-audit"),
        ("shapes", "predictions-audit/model", "calibrated", "predictions-audit"),
    ],
)
def test_a_stored_model_gives_the_proposals_that_it_gave(stored, dataset, model, method, audit):
    # In a process of its own, since a process keeps the precision that it first ran the backbones in.
    command = [sys.executable, "-m", "boxaudit", "audit", dataset, "--model", model, "--method", method, "--out", "now"]
    subprocess.run(command, cwd=stored, env=os.environ | {"BOXAUDIT_PRECISION": "fp32"}, check=True, timeout=300)
    then = boxaudit.read_report(stored / audit)
    now = boxaudit.read_report(stored / "now")

    assert now.model == then.model
    for one, other in ((then, now), (now, then)):
        compared = [proposal for proposal in one.proposals if proposal.score >= MIN_COMPARED_SCORE]
        assert compared
        for proposal in compared:
            assert any(same_proposal(proposal, candidate) for candidate in other.proposals), proposal


def test_an_audit_into_the_folder_of_a_stored_model_fits_anew_and_says_why(stored, capsys):
    predictions = [
        {"image_id": label["image_id"], "category_id": label["category_id"], "bbox": label["bbox"], "score": 0.9}
        for label in json.loads((stored / "fixed/labels.json").read_text())["annotations"]
    ]
    (stored / "predictions.json").write_text(json.dumps(predictions))
    decisions = (stored / "audit/decisions.jsonl").read_bytes()

    boxaudit.audit(stored / "shapes", predictions=stored / "predictions.json", out=stored / "audit", progress=True)

    assert "is from an earlier release" in capsys.readouterr().err
    assert json.loads((stored / "audit/model/model.json").read_text())["format_version"] == 2
    assert (stored / "audit/decisions.jsonl").read_bytes() == decisions


def test_a_stored_model_can_be_packaged(stored):
    assert main(["package", str(stored / "audit/model"), "--out", str(stored / "store")]) == 0

    with ZipFile(stored / "store/boxaudit.mar") as archive:
        for file in (stored / "audit/model").iterdir():
            assert archive.read(file.name) == file.read_bytes()


def test_stored_decisions_show_the_same_verdicts(stored):
    audit = stored / "audit"
    _, dataset = audited_dataset(audit)
    overview = Session(boxaudit.read_report(audit), dataset, audit / "decisions.jsonl", "tester").overview()

    shown = json.loads(json.dumps({key: overview[key] for key in ("verdicts", "tally")}))
    assert shown == json.loads((stored / "review.json").read_text())


def test_stored_decisions_give_the_same_fixed_copy(stored):
    boxaudit.apply(stored / "audit", out=stored / "now")

    for name in ("labels.json", "boxaudit-changes.csv"):
        assert (stored / "now" / name).read_bytes() == (stored / "fixed" / name).read_bytes()


def test_a_stored_dataset_note_still_notices_an_edit(stored):
    file = stored / "shapes/labels.json"
    coco = json.loads(file.read_text())
    coco["annotations"][0]["bbox"][0] += 1
    file.write_text(json.dumps(coco))

    with pytest.raises(DatasetError, match="changed since the audit, on 1 of the images"):
        boxaudit.apply(stored / "audit", out=stored / "now")


@pytest.mark.parametrize("name", [STORED / "report-1.json", "audit/report.json"], ids=["0.1.0", "0.2.0"])
def test_a_stored_report_opens_whole(stored, name):
    then = json.loads((stored / name).read_text())
    now = ReportSchema().dump(boxaudit.read_report(stored / name))

    then.pop("trust", None)  # worked out from the dataset whenever a report is written
    assert now.pop("model").items() >= then.pop("model").items()
    assert {"format_version": 1, **now}.items() >= then.items()
