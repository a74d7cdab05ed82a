import pytest

import boxaudit
from boxaudit_core.corrections.policy import Policy
from boxaudit_core.records import Inspection, Loss, Proposal, Suggestion

POLICY = """
min_size = 10
tolerance_iou = 0.6

[classes.disc]
min_size = 30
mute = ["spurious"]
"""


def write_policy(folder, text):
    file = folder / "policy.toml"
    file.write_text(text, encoding="utf-8-sig")
    return file


@pytest.mark.parametrize(
    ("type", "category", "suggestion", "kept"),
    [
        ("missing", "star", (0, 0, 20, 5), True),
        ("missing", "disc", (0, 0, 20, 5), False),
        ("wrong_class", "disc", (0, 0, 20, 5), True),
        ("spurious", "star", None, True),
        ("spurious", "disc", None, False),
        ("misplaced", "disc", (0, 0, 13, 5), False),
        ("misplaced", "disc", (0, 0, 11, 5), True),
    ],
)
def test_a_class_has_its_own_rules_over_the_general_ones(tmp_path, type, category, suggestion, kept):
    proposal = Proposal(
        image="a",
        annotation_id=1,
        position=0,
        type=type,
        score=0.9,
        xyxy=(0, 0, 20, 5),
        category=category,
        suggestion=Suggestion(category, suggestion),
        loss=Loss(0, 0, 0, 0, 0),
        reason="",
    )
    unfiltered = Inspection(
        image="a",
        width=9,
        height=9,
        method="calibrated",
        fold=0,
        proposals=(proposal,),
        findings=(),
        unchecked_classes=(),
    )
    inspection = Policy.read(write_policy(tmp_path, POLICY)).applied(unfiltered)
    assert inspection.score == (0.9 if kept else 0)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("min_sise = 3", "min_sise: Unknown field"),
        ("[classes.disc]\nmute = ['absent']", r"classes.disc.mute\[0\]"),
        ("[classes.dics]\nmin_size = 3", "do not exist: dics"),
        ("min_size: 3", "TOML"),
    ],
)
def test_a_wrong_policy_is_refused_before_any_fitting(shapes, tmp_path, text, cause):
    with pytest.raises(boxaudit.BoxauditError, match=cause):
        boxaudit.audit(shapes[0], policy=write_policy(tmp_path, text), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_audit_and_a_service_keep_to_a_policy_alike(shapes, model, serve, tmp_path):
    policy = write_policy(tmp_path, "mute = ['missing']")
    report = boxaudit.audit(shapes[0], model=model, policy=policy, out=tmp_path / "a")
    assert report.proposals == tuple(p for p in shapes[1].report.proposals if p.type != "missing")
    assert report.estimated_errors["missing"] == 0 < shapes[1].report.estimated_errors["missing"]
    with serve("--model", model, "--policy", policy) as (url, _):
        assert boxaudit.audit(shapes[0], url=url, out=tmp_path / "b") == report
