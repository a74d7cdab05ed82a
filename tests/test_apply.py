import csv
import difflib
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import boxaudit
from audits import audit_with, proposal
from boxaudit.cli.main import main
from boxaudit.datasets.applying import CHANGES
from boxaudit_core import rules
from boxaudit_core.formats import read_dataset
from boxaudit_core.formats.text.json_text import JsonText
from test_formats import coco, write
from test_more_formats import bdd, cvat, cvat_image, labelme, result, task

DOG = "dög <&>"
LABELS = [("cat", (10, 20, 50, 60)), (DOG, (60, 10, 100, 50)), ("cat", (120, 30, 180, 90))]
IMAGES = {"a.png": None, "b.png": None}


def datasets():
    """In each format: three labels on one image and none on another, a record to a line, with unknown fields."""

    def each(make, between="\n"):
        return between.join(make(name, *box, i) for i, (name, box) in enumerate(LABELS))

    def in_json(document, make):
        records = each(lambda *label: json.dumps(make(*label) | {"own": 1}, ensure_ascii=False), ",\n")
        return "\ufeff" + json.dumps(document).replace('"HERE"', f"\n{records}\n").replace('"own": 1', '"own": 1.50')

    def xml(name):
        return name.replace("<&>", "&lt;&amp;&gt;")

    def cvat_box(name, a, b, c, d, _):
        return (
            f'<box label="{xml(name)}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"><attribute name="x">1</attribute></box>'
        )

    def track(name, a, b, c, d, i):
        box = f'<box frame="0" keyframe="0" outside="0" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{d}"/>'
        return f'<track id="{i}" label="{xml(name)}">{box}</track>'

    def voc_object(name, a, b, c, d, _):
        box = f"<xmin>{a}</xmin><ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax>"
        return f"<object><name>{xml(name)}</name><!-- own --><bndbox>{box}</bndbox></object>"

    def studio(name, a, b, c, d, i):
        return result(x=a / 2, y=b, width=(c - a) / 2, height=d - b, rectanglelabels=[name]) | {"id": f"r{i}"}

    def coco_record(name, a, b, c, d, i):
        return {"id": str(2**70 + i), "image_id": "7", "category_id": int(name == DOG), "bbox": [a, b, c - a, d - b]}

    def yolo_line(name, a, b, c, d, _):
        return f"{int(name == DOG)} {(a + c) / 400} {(b + d) / 200} {(c - a) / 200} {(d - b) / 100}"

    def bdd_record(name, a, b, c, d, i):
        return {"id": i, "category": name, "box2d": {"x1": a, "y1": b, "x2": c - 1, "y2": d - 1}}

    def shape(name, a, b, c, d, _):
        return {"label": name, "points": [[a, b], [c, d]], "shape_type": "rectangle"}

    listed = coco(images=[{"file_name": "a.png"}, {"id": 8, "file_name": "b.png"}]) | {"annotations": ["HERE"]}
    listed["categories"].append({"id": 1, "name": DOG})
    tasks = [task({"result": ["HERE"]}, image="a.png"), task({"result": []}, image="b.png")]
    label_files = {
        "coco": {"l.json": in_json(listed, coco_record)},
        "yolo": {"a.txt": "\ufeff" + each(yolo_line, "\r\n"), "classes.txt": f"cat\n{DOG}"},
        "voc": {"a.xml": f"<annotation>\n{each(voc_object)}\n</annotation>", "b.xml": "<annotation />"},
        "kitti": {
            "a.txt": each(lambda n, a, b, c, d, _: f"{n} 0 0 1 {a} {b} {c} {d} 1 1 1 1 1 1 1") + "\n",
            "b.txt": "",
        },
        "bdd100k": {"l.json": in_json([bdd(name="a.png") | {"labels": ["HERE"]}, {"name": "b.png"}], bdd_record)},
        "cvat": {"l.xml": cvat(cvat_image(f"\n{each(cvat_box)}\n", "a.png") + '\n<image name="b.png"/>')},
        "label-studio": {"l.json": in_json(tasks, studio)},
        "labelme": {"a.json": in_json(labelme() | {"shapes": ["HERE"]}, shape), "b.json": labelme() | {"shapes": []}},
    }
    video = {
        "frame_000000.png": None,
        "frame_000001.png": None,
        "l.xml": cvat(each(track), "<stop_frame>1</stop_frame>"),
    }
    folders = {name: IMAGES | files | {"README.md": "Mine."} for name, files in label_files.items()}
    return folders | {"cvat video": video}


DATASETS = datasets()
NEW_BOX = (5, 70, 45, 95)
FIXES = {
    "relabel": (lambda a, b: proposal(a, 2, DOG), [*LABELS[:2], (DOG, LABELS[2][1])], []),
    "move": (lambda a, b: proposal(a, 1, xyxy=NEW_BOX), [LABELS[0], (DOG, NEW_BOX), LABELS[2]], []),
    "remove": (lambda a, b: proposal(a, 0), LABELS[1:], []),
    "add": (lambda a, b: proposal(a, None, DOG, NEW_BOX), [*LABELS, (DOG, NEW_BOX)], []),
    "add the first": (lambda a, b: proposal(b, None, "cat", NEW_BOX), LABELS, [("cat", NEW_BOX)]),
}


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file() and f.name != CHANGES}


def lost_lines(before, after):
    """The lines that were changed or removed. A comma or a BOM that moves to another line does not count."""
    old = [line.strip(b",\xef\xbb\xbf") for line in before.splitlines()]
    new = [line.strip(b",\xef\xbb\xbf") for line in after.splitlines()]
    diff = difflib.diff_bytes(difflib.unified_diff, old, new, n=0)
    return [line for line in diff if line.startswith(b"-") and not line.startswith(b"--")]


def labels_in(folder):
    dataset = read_dataset(folder)
    assert not rules.all_findings(dataset)
    return [[(one.category, tuple(round(v, 1) for v in one.xyxy)) for one in s.labels] for s in dataset.samples]


@pytest.mark.parametrize("format", DATASETS)
def test_applying_no_fixes_changes_nothing(tmp_path, format):
    audit_with(
        write(tmp_path / "data", DATASETS[format]), tmp_path / "audit", lambda samples: [proposal(samples[0], 0)]
    )
    assert boxaudit.apply(tmp_path / "audit", out=tmp_path / "fixed").changes == ()
    assert contents(tmp_path / "fixed") == contents(tmp_path / "data") and labels_in(tmp_path / "data") == [LABELS, []]


@pytest.mark.parametrize("fix", FIXES)
@pytest.mark.parametrize("format", DATASETS)
def test_applying_one_fix_changes_only_that_record(tmp_path, format, fix):
    make, *expected = FIXES[fix]
    data = write(tmp_path / "data", DATASETS[format])
    audit_with(data, tmp_path / "audit", lambda samples: [make(*samples)])
    before = contents(data)
    boxaudit.apply(tmp_path / "audit", out=tmp_path / "fixed", above=0.5)
    after = contents(tmp_path / "fixed")
    assert labels_in(tmp_path / "fixed") == expected and contents(data) == before
    (changed,) = (name for name in after if after[name] != before.get(name))
    assert len(lost_lines(before.get(changed, b""), after[changed])) <= (0 if fix == "add" else 1)
    if fix != "remove":
        assert after[changed].count(b"own") == before.get(changed, b"").count(b"own")


ACTIONS = ("keep", "remove", "relabel", "move", "split")


@given(st.sampled_from(list(DATASETS)), st.lists(st.sampled_from(ACTIONS), min_size=3, max_size=3), st.integers(0, 2))
def test_any_mix_of_fixes_reads_back(format, actions, added):
    def fixes(samples):
        for position, action in enumerate(actions):
            name, box = LABELS[position]
            other_name = "cat" if name == DOG else DOG
            x, y = box[:2]
            parts = (x, y, x + 9, y + 9), (x + 20, y + 20, x + 29, y + 29)
            if action == "keep":
                expected[0].append((name, box))
            elif action == "remove":
                yield proposal(samples[0], position)
            elif action == "relabel":
                expected[0].append((other_name, box))
                yield proposal(samples[0], position, other_name)
            elif action == "move":
                expected[0].append((name, parts[0]))
                yield proposal(samples[0], position, xyxy=parts[0])
            else:
                expected[0] += [(name, part) for part in parts]
                yield proposal(samples[0], position, xyxy=parts[0], parts=parts)
        for image in (0, 1):
            for number in range(added):
                box = (20 * number, 0, 20 * number + 8, 8)
                expected[image].append(("cat", box))
                yield proposal(samples[image], None, "cat", box)

    expected = [[], []]
    with tempfile.TemporaryDirectory() as folder:
        audit_with(write(Path(folder, "data"), DATASETS[format]), Path(folder, "audit"), fixes)
        boxaudit.apply(Path(folder, "audit"), out=Path(folder, "fixed"), above=0.5)
        if any(expected):
            assert list(map(sorted, labels_in(Path(folder, "fixed")))) == list(map(sorted, expected))


@given(st.lists(st.booleans(), max_size=5), st.integers(0, 2), st.sampled_from([None, 0, 2]))
def test_json_stays_json_whatever_is_removed_and_added(removed, added, indent):
    items = [{"é": [index, "],"]} for index in range(len(removed))]
    text = JsonText(json.dumps({"a": items, "b": {}}, indent=indent, ensure_ascii=False).encode())
    for index, gone in enumerate(removed):
        if gone:
            text.remove(("a", index))
    for index in range(added):
        text.append(("a",), index)
    text.set(("b", "new"), "é")
    kept = [item for item, gone in zip(items, removed, strict=True) if not gone]
    assert json.loads(text.result()) == {"a": [*kept, *range(added)], "b": {"new": "é"}}


def applied(tmp_path, labels, make, **options):
    audit_with(write(tmp_path / "data", {"a.jpg": None, "l.json": labels}), tmp_path / "audit", lambda s: make(s[0]))
    outcome = boxaudit.apply(tmp_path / "audit", out=tmp_path / "fixed", above=0.5, **options)
    return json.loads((tmp_path / "fixed/l.json").read_text())["annotations"], outcome


def test_of_two_labels_with_one_id_only_the_right_one_changes(tmp_path):
    after, _ = applied(tmp_path, coco([{}, {"bbox": [90, 9, 9, 9]}]), lambda a: [proposal(a, 1, xyxy=NEW_BOX)])
    assert [(one["id"], one["bbox"]) for one in after] == [(1, [10, 20, 40, 40]), (1, [5, 70, 40, 25])]


@pytest.mark.parametrize("drop", [False, True])
def test_a_box_is_never_left_at_odds_with_its_mask(tmp_path, drop):
    triangle = [[10, 20, 50, 30, 30, 60]]
    square = [[10, 20, 50, 20, 50, 60, 10, 60]]
    labels = coco([{"segmentation": triangle, "area": 7}, {"id": 2, "bbox": [9, 9, 9, 9], "segmentation": square}])
    after, outcome = applied(
        tmp_path, labels, lambda a: [proposal(a, i, xyxy=NEW_BOX) for i in (0, 1)], drop_masks=drop
    )
    assert after[0] == labels["annotations"][0] | (
        {"bbox": [5, 70, 40, 25], "area": 1000, "segmentation": []} if drop else {}
    )
    assert after[1]["segmentation"] == [[5, 70, 45, 70, 45, 95, 5, 95]]
    assert "mask" in (outcome.notes[0] if drop else outcome.changes[0].held)


def test_repairs_clip_boxes_and_remove_exact_duplicates(tmp_path):
    labels = coco([{}, {"id": 2}, {"id": 3, "bbox": [190, -9, 30, 30]}, {"id": 4, "bbox": [1, 1, 0, 0]}])
    after, _ = applied(tmp_path, labels, lambda a: [], repair=True)
    assert [(one["id"], one["bbox"]) for one in after] == [
        (1, [10, 20, 40, 40]),
        (3, [190, 0, 10, 21]),
        (4, [1, 1, 0, 0]),
    ]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_a_fix_is_written_the_way_up_that_the_file_has_its_labels(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.new("RGB", (200, 100)).save(write(tmp_path / "data", {"l.json": coco()}) / "a.jpg", exif=exif)
    audit_with(tmp_path / "data", tmp_path / "audit", lambda s: [proposal(s[0], 0, xyxy=(5, 120, 45, 190))])
    boxaudit.apply(tmp_path / "audit", out=tmp_path / "fixed", above=0.5)
    assert read_dataset(tmp_path / "fixed").samples[0].labels[0].xyxy == (5, 120, 45, 190)


def test_apply_refuses_what_could_lose_data_and_a_dry_run_writes_nothing(tmp_path, capsys):
    data = write(tmp_path / "data", DATASETS["yolo"])
    audit = tmp_path / "audit"
    audit_with(data, audit, lambda samples: [proposal(samples[0], 0), proposal(samples[0], 1, score=0.4)])
    before = contents(tmp_path)
    assert main(["apply", str(audit), "--above", "0.5", "--dry-run", "--out", str(tmp_path / "fixed")]) == 0
    assert "Would change 1 label in 1 file" in capsys.readouterr().out
    for out, cause in (
        (data, "inside the dataset"),
        (data / "x", "inside the dataset"),
        (audit, "not an empty folder"),
    ):
        with pytest.raises(boxaudit.BoxauditError, match=cause):
            boxaudit.apply(audit, out=out, above=0.5)
    assert contents(tmp_path) == before
    (data / "a.txt").write_text("0 .5 .5 .1 .1")
    with pytest.raises(boxaudit.DatasetError, match=r"changed since the audit.*a\.png"):
        boxaudit.apply(audit, out=tmp_path / "fixed", above=0.5)


def test_spreadsheets_get_text_as_text_and_no_private_path(tmp_path):
    labels = coco() | {"categories": [{"id": 0, "name": "=1+1"}]}
    applied(tmp_path, labels, lambda a: [replace(proposal(a, 0), reason=" @SUM(1);-2")])
    for file in (tmp_path / "audit/report.csv", tmp_path / "fixed" / CHANGES):
        _, row = csv.reader(file.read_text("utf-8-sig").splitlines())
        assert "'=1+1" in row and not any(cell.strip().startswith(("=", "@")) or str(tmp_path) in cell for cell in row)
