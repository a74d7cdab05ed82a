"""The command line: its parsing and exit statuses, and the commands that other tests reach only through Python."""

import inspect
import json
import os
import re
import subprocess
import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit.cli.main import cli, main
from boxaudit_core.errors import BoxauditError
from boxaudit_core.formats import read_dataset

CLASSES = ["cat", "dog", "bird"]
IMAGES = 100
LABELS_PER_IMAGE = 4
LABELS = IMAGES * LABELS_PER_IMAGE


def run(*args):
    return main([str(arg) for arg in args])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A COCO dataset of unlike images, with a box in each quarter of each."""
    folder = tmp_path_factory.mktemp("data")
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    for image_id in range(IMAGES):
        name = f"{image_id}.jpg"
        pixels = rng.integers(0, 256, (12, 12, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((200, 200)).save(folder / name)
        images.append({"id": image_id, "file_name": name, "width": 200, "height": 200})
        for x, y in [(0, 0), (100, 0), (0, 100), (100, 100)]:
            bbox = rng.integers([x + 5, y + 5, 40, 40], [x + 25, y + 25, 70, 70]).tolist()
            category_id = int(rng.integers(len(CLASSES)))
            annotations.append({"id": len(annotations), "image_id": image_id, "category_id": category_id, "bbox": bbox})
    categories = [{"id": id, "name": name} for id, name in enumerate(CLASSES)]
    labels = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(labels))
    return folder


def read_labels(data):
    return json.loads((data / "labels.json").read_text())


def test_corrupt_plants_the_errors_that_it_reports(data, tmp_path, capsys):
    assert run("corrupt", data, "--out", tmp_path / "a", "--gamma", 0.1) == 0
    assert "Planted 10 missing, 10 wrong_class, 10 misplaced, 10 spurious." in capsys.readouterr().out
    errors = json.loads((tmp_path / "a/truth.json").read_text())["errors"]
    assert Counter(error["type"] for error in errors) == dict.fromkeys(
        ["missing", "wrong_class", "misplaced", "spurious"], 10
    )

    assert run("corrupt", data, "--out", tmp_path / "b", "--gamma", 0.1) == 0
    assert run("corrupt", data, "--out", tmp_path / "c", "--gamma", 0.1, "--seed", 1) == 0
    first, same_seed, other_seed = [read_dataset(tmp_path / name / "noisy.json", data).samples for name in "abc"]
    assert first == same_seed != other_seed


def test_fit_calibrates_predictions_into_a_model_that_finds_planted_errors(data, tmp_path, capsys):
    rng = np.random.default_rng(0)
    predictions = []
    for label in read_labels(data)["annotations"]:
        bbox = rng.normal(label["bbox"], 1).tolist()
        predictions.append(label | {"bbox": bbox, "score": rng.uniform(0.6, 0.99)})
    results = tmp_path / "results.json"
    results.write_text(json.dumps(predictions))
    assert run("corrupt", data, "--out", tmp_path / "trial") == 0
    noisy = tmp_path / "trial/noisy.json"

    assert run("fit", noisy, "--predictions", results, "--out", tmp_path / "model") == 0
    output = capsys.readouterr().out
    assert f"Fitted on {IMAGES} images." in output
    assert re.findall(r"^ +\d\.\d\d +\d+  (\w+)$", output, re.MULTILINE) == CLASSES

    assert run("audit", noisy, "--model", tmp_path / "model", "--out", tmp_path / "audit") == 0
    capsys.readouterr()
    assert run("evaluate", tmp_path / "audit", "--truth", tmp_path / "trial/truth.json", "--json") == 0
    assert json.loads(capsys.readouterr().out)["methods"]["calibrated"]["all"]["ap"] > 0.85


def test_split_writes_a_copy_with_every_label(data, tmp_path, capsys):
    assert run("split", data, "--sizes", 60, 20, 20, "--out", tmp_path / "new") == 0
    assert f"Copy: {tmp_path / 'new'}" in capsys.readouterr().out
    samples = read_dataset(tmp_path / "new").samples
    assert Counter(sample.split for sample in samples) == pytest.approx({"train": 60, "val": 20, "test": 20}, abs=3)
    assert sum(len(sample.labels) for sample in samples) == LABELS


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], {"train": 70, "val": 15, "test": 15}),
        (["--sizes", 0.8, 0.2], {"train": 80, "val": 20}),
        (["--sizes", 1, 1, 1, "--sizes", 1, 1], {"train": 50, "val": 50}),
    ],
)
def test_split_takes_two_or_three_sizes(data, capsys, options, expected):
    assert run("split", data, *options, "--json") == 0
    images = json.loads(capsys.readouterr().out)["images"]
    assert {split: len(names) for split, names in images.items()} == pytest.approx(expected, abs=3)


def test_agree_counts_the_differences_and_writes_them_for_review(data, tmp_path, capsys):
    labels = read_labels(data)
    relabelled, moved, dropped = labels["annotations"][:3]
    relabelled["category_id"] = (relabelled["category_id"] + 1) % len(CLASSES)
    moved["bbox"][0] += 15
    labels["annotations"].remove(dropped)
    second = tmp_path / "second.json"
    second.write_text(json.dumps(labels))

    assert run("agree", data, second, "--out", tmp_path / "out") == 0
    output = capsys.readouterr().out
    assert f"Boxes: {LABELS - 1} paired, 1 only in A, 0 only in B." in output
    assert "Disagreements: 3." in output
    proposals = boxaudit.read_report(tmp_path / "out").proposals
    assert [(p.type, p.annotation_id) for p in proposals] == [("wrong_class", 0), ("spurious", 2), ("misplaced", 1)]

    assert run("agree", data, second, "--json") == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "out/agreement.json").read_text())


@pytest.mark.parametrize("args", [[], ["-h"], ["--help"]])
def test_help_lists_every_command(capsys, args):
    assert main(args) == 0
    listing = capsys.readouterr().out.partition("Commands:")[2]
    assert re.findall(r"^  (\S+)", listing, re.MULTILINE) == list(cli.commands)
    assert "..." not in listing


def test_help_tells_the_defaults(capsys):
    assert run("split", "-h") == 0
    assert "[default: 70 15 15]" in " ".join(capsys.readouterr().out.split())


def test_no_help_imports_a_slow_library():
    script = """
import sys
from boxaudit.cli.main import cli, main
assert main(["--help"]) == 0
for name in cli.commands:
    assert main([name, "--help"]) == 0
slow = {"httpx", "marshmallow", "numpy", "torch"} & sys.modules.keys()
assert not slow, slow
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


def test_version(capsys):
    assert run("--version") == 0
    assert capsys.readouterr().out == f"boxaudit {version('boxaudit')}\n"


@pytest.mark.parametrize("name", ["audit", "fit", "describe", "corrupt", "evaluate", "emnist-det"])
def test_a_command_has_the_defaults_of_its_function(name):
    parameters = inspect.signature(getattr(boxaudit, name.replace("-", "_"))).parameters
    options = [option for option in cli.commands[name].params if getattr(option, "show_default", False)]
    assert options
    for option in options:
        assert option.default == parameters[option.name].default, option.name


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("inspect", "inspect"),
        ("audit data", "--out"),
        ("audit data --out out --method guess", "guess"),
        ("audit data --out out --concurrency 0", "--concurrency"),
        ("audit data --out out --map cat", "THEIRS=OURS"),
        ("apply audit --out --dry-run", "'--out' requires an argument"),
        ("merge --out out", "DIR"),
        ("split data --sizes many", "many"),
        ("split data --sizes 70 -30", "two or three sizes"),
    ],
)
def test_bad_usage_exits_2(capsys, command, complaint):
    assert main(command.split()) == 2
    output = capsys.readouterr()
    assert complaint in output.err
    assert not output.out


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (BoxauditError("Bad\n\x1b[2Jname."), 2, "boxaudit: Bad\\n\\x1b[2Jname.\n"),
        (BrokenPipeError(32, "Broken pipe"), 2, "boxaudit: [Errno 32] Broken pipe\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_an_error_or_an_interruption_never_looks_like_a_failed_check(monkeypatch, capsys, error, status, message):
    def fail(**_):
        raise error

    monkeypatch.setattr("boxaudit.datasets.describing.describe", fail)
    assert run("describe", "data") == status
    assert capsys.readouterr().err == message


def test_check_exits_0_or_1_and_takes_what_is_not_given_from_pyproject(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run("check", "--", data) == 0

    labels = read_labels(data)
    labels["annotations"][0]["bbox"] = [500, 500, 10, 10]
    Path("bad.json").write_text(json.dumps(labels))
    assert run("check", "bad.json", "--images", data) == 1

    (code,) = {finding["code"] for finding in boxaudit.describe("bad.json", data)["findings"]}
    Path("pyproject.toml").write_text(f'[tool.boxaudit.check]\ndataset = "bad.json"\nignore = ["{code}"]')
    assert run("check", "--images", data) == 0


@pytest.fixture
def serve_settings(monkeypatch):
    """Gives what `serve` would be started with, for some arguments and BOXAUDIT_ variables."""
    settings = {}
    monkeypatch.setattr("boxaudit.cli.serving.serve", settings.update)

    def parse(*args, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("BOXAUDIT_")}
        environment |= {f"BOXAUDIT_{name}": value for name, value in variables.items()}
        monkeypatch.setattr(os, "environ", environment)
        assert run("serve", *args) == 0
        return settings

    return parse


@pytest.mark.parametrize(
    ("args", "variables", "expected"),
    [
        ([], {}, {"host": "127.0.0.1", "port": 8000, "backend": "embedded", "no_auth": False}),
        ([], {"BATCH_QUEUE": "3", "API_KEY_FILE": "keys "}, {"batch_queue": 3, "api_key_file": Path("keys")}),
        (
            [],
            {"CORS_ORIGIN": "a, b", "MAP": "x=y, p=q"},
            {"cors_origin": ("a", "b"), "class_map": {"x": "y", "p": "q"}},
        ),
        ([], {"NO_AUTH": "Yes"}, {"no_auth": True}),
        ([], {"NO_AUTH": "on"}, {"no_auth": False}),
        ([], {"HOST": "", "PORT": "tcp://boxaudit:8000"}, {"host": "127.0.0.1", "port": 8000}),
        (["--queue=5"], {"QUEUE": "not a number"}, {"queue": 5}),
        (["--cors-origin", "c"], {"CORS_ORIGIN": "a,b"}, {"cors_origin": ("c",)}),
    ],
)
def test_serve_reads_variables_and_an_option_wins(serve_settings, args, variables, expected):
    settings = serve_settings(*args, **variables)
    assert {name: settings[name] for name in expected} == expected


def test_a_bad_variable_stops_serve_and_no_other_command(data, monkeypatch, capsys):
    monkeypatch.setenv("BOXAUDIT_QUEUE", "0")
    monkeypatch.setenv("BOXAUDIT_MODEL", "absent")
    assert run("serve") == 2
    assert "--queue" in capsys.readouterr().err
    assert run("check", data) == 0
