"""What the terminal, the pages and the spreadsheet show of a report: the top of each queue, ranges, and runs."""

import csv
import json
from collections import Counter
from dataclasses import replace

import pytest

from audits import proposal, report_with
from boxaudit import Run
from boxaudit.checking import outputs as check_outputs
from boxaudit.checking.verdict import judge
from boxaudit.cli import terminal
from boxaudit.cli.main import main
from boxaudit.datasets.reading import DatasetFiles
from boxaudit.reports.report import worth_a_look, write_report
from boxaudit.reports.runs import PICTURES_PER_RUN, RUNS_PICTURED, describe_run
from boxaudit.reports.shortlist import TOP_IN_SUMMARY, TOP_OF_QUEUE
from boxaudit.reports.trust import Assumptions, assess
from boxaudit.review.session import Session
from boxaudit_core.records import ERROR_TYPES
from test_audit import Page
from test_formats import coco, write

IMAGES = 30
# A class name that would be markup in a page, and a command in a terminal or a CI log.
MARKUP = "<script>x</script>\x1b[2J\n::error::"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Images with three cats and a dog each."""
    images = [{"id": id, "file_name": f"{id}.png"} for id in range(IMAGES)]
    annotations = [
        {"id": 4 * id + index, "image_id": id, "category_id": int(index == 3), "bbox": [50 * index, 20, 40, 40]}
        for id in range(IMAGES)
        for index in range(4)
    ]
    labels = coco(annotations, images)
    labels["categories"].append({"id": 1, "name": "dog"})
    files = {image["file_name"]: None for image in images}
    return write(tmp_path_factory.mktemp("data"), {**files, "labels.json": labels})


@pytest.fixture(scope="module")
def dataset(data):
    return DatasetFiles(data).read()


@pytest.fixture
def report(dataset):
    """Every image has a likely missing object, and an unlikely error of each other type."""
    samples = dataset.samples
    proposals = [proposal(sample, None, "cat", (0, 70, 20, 90), score=0.3) for sample in samples]
    proposals += [proposal(sample, 0, "dog", score=0.05) for sample in samples]
    proposals += [proposal(sample, 1, xyxy=(55, 25, 95, 65), score=0.02) for sample in samples]
    proposals += [proposal(sample, 2, score=0.002) for sample in samples]
    return report_with(dataset, proposals)


@pytest.fixture
def outputs(dataset, tmp_path, capsys):
    """Writes and prints a report, and gives the terminal's text and the page."""

    def present(report):
        write_report(report, dataset, tmp_path)
        terminal.show_report(report, tmp_path)
        return capsys.readouterr().out, Page((tmp_path / "report.html").read_text())

    return present


def test_every_output_shows_the_top_of_each_queue_whatever_its_scores(report, dataset, outputs, tmp_path):
    expected = dict.fromkeys(ERROR_TYPES, TOP_OF_QUEUE) | {"missing": IMAGES}
    assert Counter(suspect.type for suspect in worth_a_look(report)) == expected

    text, page = outputs(report)
    assert text.count(" 0.002  spurious") == text.count(" 0.30  missing") == TOP_IN_SUMMARY
    assert "under 0.3 is low" in text
    assert page.text.count("low: 0.002") == page.text.count("low: 0.05") == TOP_OF_QUEUE
    assert "low: 0.30" not in page.text

    rows = list(csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines()))
    assert Counter(row["type"] for row in rows) == expected
    ranks = [int(row["rank"]) - 1 for row in rows]
    assert [report.proposals[rank] for rank in ranks] == worth_a_look(report)
    assert Session(report, dataset, tmp_path / "decisions.jsonl", "tester").overview()["shortlist"] == ranks


def test_a_passing_check_lists_its_top_suspects_and_annotates_none(dataset):
    suspects = [proposal(sample, 0, MARKUP, score=0.04) for sample in dataset.samples[:10]]
    suspects.append(proposal(dataset.samples[0], 1, score=0.0002))
    check = judge(dataset, [], report_with(dataset, suspects), limit=0.05)
    assert check.passed and not check.proposals
    assert check.weak_proposals == (*suspects[:TOP_IN_SUMMARY], suspects[-1])

    lines = check_outputs.as_lines(check)
    assert lines[-1] == "Passed." and "probability <0.001" in "".join(lines)
    for summary in ("\n".join(lines), check_outputs.as_markdown(check)):
        assert summary.count("probability 0.04") == TOP_IN_SUMMARY and "\x1b" not in summary and "\n::" not in summary
    assert len(json.loads(json.dumps(check_outputs.as_json(check)))["weak_proposals"]) == TOP_IN_SUMMARY + 1
    assert not list(check_outputs.as_annotations(check))
    assert check_outputs.as_junit(check).count(b"<testcase") == 1


def test_scores_with_no_fixed_scale_are_all_shown_and_give_no_total(report, outputs):
    report = replace(report, method="loss")
    assert worth_a_look(report) == list(report.proposals)
    text, page = outputs(report)
    assert "There may be" not in text + page.text and "is low" not in text and "low: 0." not in page.text


def test_a_report_with_no_proposals_does_not_say_that_all_is_well(dataset, outputs):
    report = report_with(dataset, [])
    _, most = report.error_ranges["all"]
    assert most > 0
    text, page = outputs(report)
    for output in (text, page.text):
        assert f"There may be 0 to {most} errors" in output
        assert "No reviewer has confirmed" in output and "random sample" in output
        assert "does not show that the labels are right" in output


def test_the_models_rates_and_accuracies_are_given_as_ranges(report, data, dataset, outputs, tmp_path, capsys):
    _, page = outputs(report)
    trust = json.loads((tmp_path / "report.json").read_text())["trust"]
    noise = trust["class_noise"]
    for key in ("wrong_classes", "measured_if_true", "true_if_measured"):
        low, high = noise[f"{key}_range"]
        assert 0 <= low < noise[key] < high <= 1
    for row in trust["slices"]:
        low, high = row["rate_range"]
        assert 0 <= low <= round(row["low"], 4) and round(row["high"], 4) <= high <= 1
    (confusion,) = trust["confusions"]
    fewest, most = confusion["count_range"]
    assert fewest < confusion["count"] < most

    DatasetFiles(data).write_note(tmp_path, dataset)
    assert main(["describe", str(data), "--audit", str(tmp_path)]) == 0
    for output in (capsys.readouterr().out, page.text):
        assert "{:.3f} to {:.3f}".format(*noise["measured_if_true_range"]) in output
        assert f"{fewest} to {most}" in output and "No reviewer has confirmed" in output


def test_a_share_of_wrong_classes_that_the_user_gives_stays_one_figure(data, tmp_path, capsys):
    assert main(["describe", str(data), "--wrong-classes", "0.1", "--out", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "With 10.0% wrong classes, a true accuracy of 0.9 measures 0.820;" in text and "confirmed" not in text
    assert "measures 0.820." in (tmp_path / "description.html").read_text()


def test_suspects_of_an_unchecked_class_leave_the_share_of_wrong_classes_a_share(dataset):
    cats = [proposal(sample, position, "dog", score=0.99) for sample in dataset.samples for position in range(3)]
    report = report_with(dataset, cats)
    report = replace(report, summary=replace(report.summary, unchecked_classes=("cat",)))
    noise = assess(dataset, None, report, Assumptions())["class_noise"]
    assert noise["wrong_classes"] == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(
    ("by", "value", "images", "where"),
    [
        ("order", None, ("7.jpg", "8.jpg", "10.jpg"), "3 images from 7.jpg to 10.jpg"),
        ("order", None, ("7.jpg",), "the image 7.jpg"),
        ("folder", "day/2", ("day/2/a.jpg", "day/2/b.jpg"), "2 images in the folder day/2"),
        ("folder", ".", ("a.jpg", "b.jpg"), "2 images in the top folder"),
        ("tag annotator", "kim", ("a.jpg",), "1 image where annotator is kim"),
    ],
)
def test_a_run_is_named_by_what_its_images_share(by, value, images, where):
    run = Run("tea", "coffee", by, value, images, labels=1200)
    assert describe_run(run) == f"1,200 labels of tea look like coffee, in {where}."


def test_runs_are_shown_with_crops_and_their_text_stays_text(dataset, outputs):
    samples = dataset.samples[:10]
    plain = report_with(dataset, [proposal(sample, 0, MARKUP) for sample in samples])
    run = Run("cat", MARKUP, f"tag {MARKUP}", MARKUP, tuple(sample.name for sample in samples), labels=10)
    _, page_without_runs = outputs(plain)
    text, page = outputs(replace(plain, runs=(run,) * 12))

    assert text.count("10 labels of cat look like") == terminal.MAX_RUNS and "and 2 more" in text
    assert "\x1b" not in text and "\n::" not in text
    assert page.text.count(describe_run(run)) == 12 and "script" not in page.tags
    assert page.tags.count("image") - page_without_runs.tags.count("image") == RUNS_PICTURED * PICTURES_PER_RUN
    assert page.tags.count("li") == 12 * len(samples)
