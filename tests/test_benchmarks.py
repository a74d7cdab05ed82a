import importlib
import json
import subprocess
from pathlib import Path

import pytest

import boxaudit
from boxaudit.experiments.truth_files import read_truth
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import ERROR_TYPES, KnownError, Label, Sample


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def sample(*labels):
    return Sample(name="a.jpg", path=None, size_wh=(100, 100), labels=labels)


def test_a_source_is_checked_out_at_its_commit_with_only_its_files(script, tmp_path):
    build_data = script("build_data")
    origin = tmp_path / "origin"
    (origin / "labels").mkdir(parents=True)

    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=origin, text=True, timeout=60).strip()

    git("init")
    for text in ("first", "second"):
        for name in ("labels/wanted.txt", "labels/excluded.txt", "other.txt"):
            (origin / name).write_text(text)
        git("add", "--all")
        git("commit", "--message", text)
    source = build_data.Source(origin.as_uri(), git("rev-parse", "HEAD^"), ("/labels/*", "!/labels/excluded.*"))
    folder = build_data.check_out(source, tmp_path)
    assert {file.name: file.read_text() for file in folder.rglob("*.txt")} == {"wanted.txt": "first"}


def test_a_later_labelling_gives_the_missing_labels_and_the_wrong_classes(script):
    build_data = script("build_data")
    earlier = sample(Label(1, "cat", (0, 0, 10, 10)), Label(2, "cat", (20, 0, 30, 10)))
    later = sample(
        Label(1, "cat", (1, 1, 11, 11)),
        Label(2, "dog", (20, 0, 30, 10)),
        Label(3, "dog", (90, 90, 105, 100)),
        Label(4, "dog", (50, 50, 50, 60)),
    )
    truth = build_data.truth_of_added_labels([(earlier, later)], min_iou=0.3)
    clipped = (90, 90, 100, 100)
    assert truth.errors == (KnownError("missing", "a.jpg", clipped, true_xyxy=clipped, true_category="dog"),)
    assert truth.images == ("a.jpg",)
    assert [(e.annotation_id, e.true_category) for e in build_data.changed_classes(earlier, later)] == [(2, "dog")]


def test_human_errors_are_where_their_truth_says(script, tmp_path):
    script("synthetic").labels_and_results(tmp_path, images=400, with_results=False)
    script("planting").plant_human_errors(read_dataset(tmp_path / "labels.json"), 0.2, 0, tmp_path)
    errors = read_truth(tmp_path).errors
    labels = {(s.name, label.id): label for s in read_dataset(tmp_path / "noisy.json").samples for label in s.labels}
    assert {error.type for error in errors} == set(ERROR_TYPES)
    for error in errors:
        if error.type != "missing":
            label = labels[error.image, error.annotation_id]
            assert label.xyxy == pytest.approx(error.xyxy)
            assert (label.category != error.true_category) == (error.type == "wrong_class")

    proposals = [error | {"score": 1} for error in json.loads((tmp_path / "truth.json").read_text())["errors"]]
    (tmp_path / "perfect.json").write_text(json.dumps({"method": "perfect", "proposals": proposals}))
    assert boxaudit.evaluate(tmp_path / "perfect.json", tmp_path, match="id")["methods"]["perfect"]["all"]["ap"] == 1
