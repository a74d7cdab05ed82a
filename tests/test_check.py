"""`check`, in real git repositories."""

import json
import re
import shutil
import socket
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit.cli.main import main
from boxaudit.experiments import demo
from boxaudit.integrations.adviser import rejection
from boxaudit_core.corrections.decisions import record_decision
from boxaudit_core.statistics import intervals
from conftest import without

HOSTILE = "a,b:%0A\n::error::x | [link](http://x) <b> @all"


def git(*arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, timeout=120)


def commit():
    git("add", "--all")
    git("commit", "--message", "labels")


@pytest.fixture
def repository(tmp_path, monkeypatch):
    folder = tmp_path / "repository"
    folder.mkdir()
    monkeypatch.chdir(folder)
    git("init", "--initial-branch", "main")
    return folder


def picture(file, shade=0):
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(shade).integers(256, size=(60, 80), dtype=np.uint8)).save(file)


@pytest.fixture
def yolo(repository):
    (repository / "data/train/labels").mkdir(parents=True)
    (repository / "data/data.yaml").write_text("train: train/images\nval: val/images\nnames: [cat, dog]\n")
    for shade, name in enumerate(("train/images/a", "train/images/b", "train/images/background", "val/images/v")):
        picture(repository / f"data/{name}.png", shade)
    (repository / "data/train/labels/a.txt").write_text("0 0.5 0.5 0.2 0.2\n1 0.2 0.2 0.1 0.1\n")
    (repository / "data/train/labels/b.txt").write_text("1 0.5 0.5 0.2 0.2\n1 0.5 0.5 0 0\n")
    commit()
    return repository / "data"


@pytest.fixture
def coco(repository):
    demo.make_dataset(repository / "data", 6, seed=5, error_rate=0)
    commit()
    return repository / "data/labels.json"


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document, indent=1))


def outcome(result):
    images = [sample.name for sample in result.batch.samples]
    codes = [finding.code for finding in result.findings]
    return result.status, images, codes


A = "train/images/a.png"
NEW = "train/images/new é.png"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, ("passed", [], [])),
        ({"train/labels/a.txt": "1 0.2 0.2 0.1 0.1\r\n0 0.50 0.5 0.2 0.2"}, ("passed", [], [])),
        ({"train/labels/a.txt": "0 0.5 0.5 0.2 0.3\n"}, ("passed", [A], [])),
        ({"train/labels/a.txt": "7 0.5 0.5 0.2 0.3\n"}, ("failed", [A], ["unknown_class"])),
        ({"train/labels/a.txt": None}, ("failed", [A], ["no_label_file"])),
        ({A: 9}, ("passed", [A], [])),
        ({A: None}, ("failed", ["train/labels/a.txt"], ["image_missing"])),
        ({A: None, "train/labels/a.txt": None}, ("passed", [], [])),
        ({NEW: 9}, ("failed", [NEW], ["no_label_file"])),
        ({NEW: 9, "train/labels/new é.txt": ""}, ("passed", [NEW], [])),
    ],
)
@pytest.mark.parametrize("committed", [False, True])
def test_only_what_changed_is_checked(yolo, files, expected, committed):
    for name, content in files.items():
        if isinstance(content, int):
            picture(yolo / name, content)
        elif content is None:
            (yolo / name).unlink()
        else:
            (yolo / name).write_text(content)
    if committed and files:
        commit()
    assert outcome(boxaudit.check("data", since="HEAD~1" if committed and files else "HEAD")) == expected


def test_without_since_old_faults_count_and_a_rule_can_be_ignored(yolo):
    assert {finding.code for finding in boxaudit.check(yolo).findings} == {"no_area", "no_label_file"}
    assert boxaudit.check(yolo, ignore=["no_area", "no_label_file"]).passed


def test_a_reordered_class_list_fails_unless_the_labels_follow_it(yolo):
    (yolo / "data.yaml").write_text((yolo / "data.yaml").read_text().replace("cat, dog", "dog, cat"))
    assert "classes_reordered" in outcome(boxaudit.check(yolo, since="HEAD"))[2]
    for file in (yolo / "train/labels").iterdir():
        file.write_text(re.sub(r"(?m)^[01]", lambda number: str(1 - int(number[0])), file.read_text()))
    assert outcome(boxaudit.check(yolo, since="HEAD")) == ("passed", [], [])


def test_changes_are_found_inside_one_coco_file(coco):
    def change(document):
        document["annotations"][0]["bbox"][0] += 4
        document["annotations"] = [label | {"id": label["id"] + 100} for label in reversed(document["annotations"])]

    edit(coco, change)
    assert outcome(boxaudit.check(coco, since="main")) == ("passed", ["images/shapes-000.jpg"], [])
    picture(coco.parent / "more/unlisted.png")
    assert outcome(boxaudit.check(coco, since="main"))[2] == ["no_label_file"]


def test_what_others_added_to_the_base_branch_is_no_part_of_the_batch(yolo):
    git("branch", "batch")
    (yolo / "train/labels/b.txt").write_text("")
    commit()
    git("checkout", "batch")
    assert outcome(boxaudit.check(yolo, since="main")) == ("passed", [], [])


def test_leakage_fails_it_when_asked(yolo):
    shutil.copyfile(yolo / A, yolo / "val/images/copy.png")
    (yolo / "val/labels").mkdir()
    (yolo / "val/labels/copy.txt").write_text("")
    assert boxaudit.check(yolo, since="HEAD").passed
    assert outcome(boxaudit.check(yolo, since="HEAD", leakage=True))[::2] == ("failed", ["leakage"])


def test_what_cannot_be_checked_never_passes(yolo, repository, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert main(["check", "data", "--since", "HEAD", "--url", url, "--junit", "j.xml"]) == 2
    assert ElementTree.parse("j.xml").find("*/*/error") is not None and "Cannot reach" in capsys.readouterr().err
    assert main(["check", "data", "--since", "no-such-branch"]) == 2 and "shallow" in capsys.readouterr().err

    picture(yolo / "extra/images/x.png")
    (yolo / "extra/labels").mkdir()
    (yolo / "extra/labels/x.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    assert main(["check", "data", "--since", "HEAD"]) == 2 and "Nothing was checked" in capsys.readouterr().err

    (repository / ".gitignore").write_text("*.txt\n")
    git("rm", "--cached", "data/train/labels/a.txt")
    assert main(["check", "data", "--since", "HEAD"]) == 2 and "git does not see" in capsys.readouterr().err


def test_settings_come_from_pyproject_and_it_needs_no_torch(yolo, repository):
    (repository / "pyproject.toml").write_text('[tool.boxaudit.check]\ndataset = "data"\nignore = ["no_label_file"]\n')
    command = [*without("torch", "flask"), "check", "--json"]
    run = subprocess.run(command, cwd=yolo, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1 and [finding["code"] for finding in json.loads(run.stdout)["findings"]] == ["no_area"]
    (repository / "pyproject.toml").write_text("[tool.boxaudit.check]\nmax-eror-rate = 0.1\n")
    assert main(["check", "data"]) == 2


def test_it_works_as_a_hook_from_the_first_commit_on(repository):
    demo.make_dataset(repository / "data", 2, seed=5, error_rate=0)
    hook = repository / ".git/hooks/pre-commit"
    hook.write_text(f"#!/bin/sh\n{sys.executable} -m boxaudit check data --since HEAD")
    hook.chmod(0o755)
    commit()
    edit(repository / "data/labels.json", lambda document: document["annotations"][0].update(bbox=[1, 1, 0, 0]))
    with pytest.raises(subprocess.CalledProcessError) as refused:
        git("commit", "--all", "--message", "broken")
    assert b"1 no_area" in refused.value.stderr


def test_text_stays_text_in_every_output(coco, repository, monkeypatch, capsys):
    def change(document):
        (coco.parent / document["images"][0]["file_name"]).unlink()
        document["images"][0]["file_name"] = HOSTILE
        document["annotations"] += [
            document["annotations"][0] | {"id": n, "bbox": [1, 1, 0, 0]} for n in range(99, 130)
        ]

    edit(coco, change)
    summary = repository / "summary.md"
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    assert main(["check", "data", "--github", "--junit", "junit.xml", "--out", "report"]) == 1
    commands = [line for line in capsys.readouterr().out.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == 10
    assert all(re.match(r"::error (file=data/labels.json,)?title=[\w ]+::", c) for c in commands)
    assert "%250A" in commands[1] and not re.search(r"<b>|\[link|@all|://", summary.read_text())
    names = [case.get("name") for case in ElementTree.parse("junit.xml").iter("testcase")]
    assert len(names) == len(set(names)) == 33
    page = (repository / "report/report.html").read_text()
    assert "did not pass" in page and "<b> @all" not in page


def batch(folder, images, error_rate):
    demo.make_dataset(folder, images, seed=11, error_rate=error_rate)
    return folder


def test_a_clean_batch_passes_and_a_bad_one_fails_until_its_proposals_are_rejected(embedded, model, tmp_path):
    clean = boxaudit.check(batch(tmp_path / "clean", 25, 0), url=embedded)
    assert clean.passed and not clean.too_small and clean.error_rate.rate < 0.02
    bad = boxaudit.check(batch(tmp_path / "bad", 25, 0.3), url=embedded, out=tmp_path / "out")
    assert bad.status == "failed" and bad.error_rate.low < 0.3 < bad.error_rate.high
    assert boxaudit.check(tmp_path / "bad", model=model).error_rate == bad.error_rate
    for proposal in bad.proposals:
        record_decision(tmp_path / "out/decisions.jsonl", rejection(proposal, "reviewer"))
    again = boxaudit.check(tmp_path / "bad", url=embedded, decisions=tmp_path / "out")
    assert again.passed and not again.proposals


def test_one_doubtful_box_does_not_fail_a_batch(embedded, tmp_path):
    edit(batch(tmp_path, 1, 0) / "labels.json", lambda document: document["annotations"].pop())
    result = boxaudit.check(tmp_path, url=embedded)
    assert result.passed and result.too_small and [proposal.type for proposal in result.proposals] == ["missing"]


def test_classes_that_are_swapped_or_unknown_to_the_model_are_caught(embedded, tmp_path):
    def named(*names):
        categories = [{"id": id, "name": name} for id, name in enumerate(names)]
        edit(tmp_path / "labels.json", lambda document: document.update(categories=categories))
        return boxaudit.check(tmp_path, url=embedded)

    batch(tmp_path, 15, 0)
    assert outcome(named("triangle", "disc", "square", "star"))[::2] == ("failed", ["classes_reordered"] * 2)
    assert named("disc", "a", "b", "c").status == "error"


@pytest.mark.parametrize(("assumed", "real"), [(0.01, 0.2), (0.2, 0.02), (0.1, 0.1)])
def test_a_batchs_rate_does_not_depend_on_the_rate_that_the_model_assumed(assumed, real):
    rng = np.random.default_rng(0)
    wrong = rng.random(20_000) < real
    odds = np.exp(3 * rng.normal(3 * wrong) - 4.5) * assumed / (1 - assumed)
    moved = intervals.adjust_for_prior_shift(odds / (1 + odds), np.zeros(len(odds)), len(odds), assumed)
    assert moved.mean() == pytest.approx(real, abs=0.006)


def test_one_sure_error_does_not_turn_a_few_slight_doubts_into_errors():
    assert intervals.adjust_for_prior_shift([0.99, 0.05, 0.05, 0.05], [False] * 4, 4, 0.01).sum() < 2


def test_labels_with_no_images_at_all_are_checked_by_their_declared_sizes(coco):
    shutil.rmtree(coco.parent / "images")
    commit()
    edit(coco, lambda document: document["annotations"][0].update(bbox=[900, 900, 5, 5]))
    assert outcome(boxaudit.check(coco, since="HEAD")) == ("failed", ["images/shapes-000.jpg"], ["outside_image"])
