"""The arithmetic of trust, leakage, `split` and `agree`."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import cohen_kappa_score, confusion_matrix

import boxaudit
from boxaudit.cli.main import main
from boxaudit.experiments import demo
from boxaudit.review.session import Session
from boxaudit_core.formats import read_dataset
from boxaudit_core.statistics import intervals
from boxaudit_core.statistics.splitting import stratified_group_split


def test_the_worked_values():
    assert boxaudit.measured_accuracy(0.90, 0.10, 3) == pytest.approx(0.815)
    assert boxaudit.measured_accuracy(0.95, 0.05, 2) == pytest.approx(0.905)
    assert boxaudit.corrected_accuracy(0.815, 0.10, 3) == pytest.approx(0.90)
    assert boxaudit.corrected_accuracy(0.95, 0.10, 3) is None
    assert round(boxaudit.normal_margin(0.8, 50), 3) == 0.111
    assert boxaudit.objects_needed(0.8, 0.05) == 246
    assert boxaudit.wilson_interval(0.8, 50) == pytest.approx((0.6696, 0.8876), abs=1e-4)


@pytest.mark.parametrize(
    ("images", "images_with_errors", "student_t"),
    [(20, 1, 12.706), (20, 2, 4.303), (20, 10, 2.228), (5, 5, 2.776)],
)
def test_an_error_rate_has_a_degree_of_freedom_for_each_image_with_errors(images, images_with_errors, student_t):
    # With so few errors in each image, the design effect is about 1, and only Student's t widens the interval.
    estimate = intervals.estimate([(100, 1)] * images_with_errors + [(100, 0)] * (images - images_with_errors))
    effective_labels = 100 * images * (1.96 / student_t) ** 2
    expected = intervals.wilson_interval(estimate.rate, effective_labels)
    assert (estimate.low, estimate.high) == pytest.approx(expected, rel=1e-3, abs=1e-5)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1).map(lambda pairs: [*pairs, (0, 1)]))
def test_kappa_is_scikit_learns(pairs):
    a, b = zip(*pairs, strict=True)
    assert intervals.kappa(confusion_matrix(a, b)) == pytest.approx(cohen_kappa_score(a, b))


@given(st.integers(0, 99))
def test_a_stratified_split_keeps_groups_whole_and_gives_each_part_its_share_of_every_class(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(150, size=300)
    counts = rng.poisson([3, 1, 0.2], (300, 3))
    parts = stratified_group_split(groups, counts, (70, 15, 15), seed)
    assert len({*zip(groups, parts, strict=True)}) == len({*groups})
    shares = np.array([counts[parts == part].sum(0) for part in range(3)]) / counts.sum(0)
    assert np.abs(shares - [[0.7], [0.15], [0.15]]).max() < 0.04


@pytest.fixture
def leaky(tmp_path):
    """COCO in two files, whose ids clash. Three of val's images come from train's, and one of those lost a label."""
    data = tmp_path / "data"
    demo.make_dataset(data / "train", 24, seed=1, error_rate=0)
    demo.make_dataset(data / "val", 8, seed=2, error_rate=0)
    train, val = (json.loads((data / split / "labels.json").read_text()) for split in ("train", "val"))
    for image in val["images"]:
        name = f"images/{'stuvwxyz'[image['id']]}.jpg"
        (data / "val" / image["file_name"]).rename(data / "val" / name)
        image["file_name"] = name

    def copy_to_val(image_id, name, edit_image, edit_box=list, labels_lost=0):
        edit_image(Image.open(data / f"train/images/shapes-{image_id:03}.jpg")).save(data / "val" / name)
        val["images"].append({"id": name, "file_name": name})
        labels = [label for label in train["annotations"] if label["image_id"] == image_id]
        for label in labels[labels_lost:]:
            val["annotations"].append(
                label | {"id": f"c{label['id']}", "image_id": name, "bbox": edit_box(label["bbox"])}
            )

    def halve_box(xywh):
        return [value / 2 for value in xywh]

    def turn_box(xywh):
        x, y, w, h = xywh
        return [y, 256 - x - w, h, w]

    copy_to_val(0, "images/<b>small.jpg", lambda image: image.reduce(2), halve_box)
    copy_to_val(1, "images/fewer.png", lambda image: image, labels_lost=1)
    copy_to_val(2, "images/turned.jpg", lambda image: image.rotate(90), turn_box)
    for image in train["images"]:
        image["batch"] = f"day {image['id'] // 3}"
    for split, document in (("train", train), ("val", val)):
        (data / split / "labels.json").write_text(json.dumps(document))
    return data


def test_describe_shows_leaks_and_copies_whose_labels_disagree(leaky, tmp_path, capsys):
    assert main(["describe", str(leaky), "--out", str(tmp_path / "out"), "--wrong-classes", "0.1"]) == 0
    output = capsys.readouterr().out
    description = json.loads((tmp_path / "out/description.json").read_text())
    assert {leak["splits"]["train"][0]: leak["splits"]["val"] for leak in description["leakage"]} == {
        "images/shapes-000.jpg": ["images/<b>small.jpg"],
        "images/shapes-001.jpg": ["images/fewer.png"],
        "images/shapes-002.jpg": ["images/turned.jpg"],
    }
    pair = ["images/fewer.png", "images/shapes-001.jpg"]
    assert description["conflicting_duplicates"] == [
        {"pair": pair, "other_class": 0, "only_first": 0, "only_second": 1}
    ]
    assert sum(cell["objects"] for cell in description["sample_size"]["cells"]) == description["annotations"]
    assert "3 groups span splits" in output and "246 objects" in output and "measures 0.813" in output
    page = (tmp_path / "out/description.html").read_text()
    assert page.count("<image ") == 14 and "<b>small" not in page


def content(dataset):
    """Each image's bytes with its labels."""
    samples = read_dataset(dataset).samples
    return Counter((s.path.read_bytes(), tuple((label.category, label.xyxy) for label in s.labels)) for s in samples)


def as_yolo(coco, folder):
    dataset = read_dataset(coco)
    for sample in dataset.samples:
        for kind in ("images", "labels"):
            (folder / sample.split / kind).mkdir(parents=True, exist_ok=True)
        # The same names in both splits.
        name = len(list((folder / sample.split / "images").iterdir())) * 10
        shutil.copyfile(sample.path, folder / sample.split / f"images/{name}{sample.path.suffix}")
        lines = []
        for label in sample.labels:
            lines.append(f"{dataset.classes.index(label.category)} 0.5 {label.xyxy[1] / 300:.4f} 0.1 0.01")
        (folder / sample.split / f"labels/{name}.txt").write_text("\n".join(lines))
    (folder / "data.yaml").write_text("train: train/images\nval: val/images\nnames: [no, '007', é, d]\n")
    return folder


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_split_leaves_no_leak_and_loses_nothing(leaky, tmp_path, format):
    data = leaky if format == "coco" else as_yolo(leaky, tmp_path / "yolo")
    split = boxaudit.split(data, out=tmp_path / "new", sizes=(60, 20, 20))
    description = boxaudit.describe(tmp_path / "new")
    assert (description["format"], description["leakage"], description["findings"]) == (format, [], [])
    assert description["splits"] == {name: len(images) for name, images in split["images"].items()}
    assert 18 <= description["splits"]["train"] <= 24 and content(tmp_path / "new") == content(data)


def test_split_keeps_a_named_field_together_and_in_the_copy(leaky, tmp_path):
    boxaudit.split(leaky, out=tmp_path / "new", group_field="batch")
    places = {(dict(s.tags)["batch"], s.split) for s in read_dataset(tmp_path / "new").samples if s.tags}
    assert len(places) == 8
    with pytest.raises(boxaudit.DatasetError, match="They have: batch"):
        boxaudit.split(leaky, group_field="bach")
    with pytest.raises(boxaudit.DatasetError, match="cannot fill"):
        boxaudit.split(leaky, group_by="images")


def test_slices_find_the_annotator_who_errs(embedded, tmp_path):
    demo.make_dataset(tmp_path / "data", 20, seed=4, error_rate=0)
    coco = json.loads((tmp_path / "data/labels.json").read_text())
    for label in coco["annotations"]:
        label["attributes"] = {"annotator": "ab"[label["image_id"] % 2]}
        if label["image_id"] % 2 and label["category_id"] == 0:
            label["category_id"] = 3
    (tmp_path / "data/labels.json").write_text(json.dumps(coco))
    boxaudit.audit(tmp_path / "data", url=embedded, out=tmp_path / "out")
    description = boxaudit.describe(tmp_path / "data", audit=tmp_path / "out")
    worst, best = (row for row in description["slices"] if row["by"] == "tag annotator")
    assert worst["value"] == "b" and worst["low"] > best["rate"] and description["class_noise"]["wrong_classes"] > 0.05
    assert (description["confusions"][0]["labelled"], description["confusions"][0]["seen"]) == ("star", "disc")
    assert json.loads((tmp_path / "out/report.json").read_text())["trust"]["slices"] == description["slices"]
    assert "By tag annotator" in (tmp_path / "out/report.html").read_text()


def labelling(folder, name, boxes):
    Image.new("RGB", (300, 100)).save(folder / "cone.png")
    labels = [{"id": n, "image_id": 0, "category_id": c, "bbox": box} for n, (c, box) in enumerate(boxes)]
    classes = [{"id": name, "name": name} for name in ("cone", "post")]
    document = {"images": [{"id": 0, "file_name": "cone.png"}], "annotations": labels, "categories": classes}
    (folder / name).write_text(json.dumps(document))
    return folder / name


def test_two_careful_boxes_support_no_threshold_above_their_overlap(tmp_path):
    a = labelling(tmp_path, "a.json", [("cone", [10, 10, 40, 40])])
    b = labelling(tmp_path, "b.json", [("cone", [12, 11, 41, 41])])
    agreement = boxaudit.agree(a, b)
    assert (round(agreement["iou"]["median"], 2), agreement["strictest_iou"], agreement["disagreements"]) == (
        0.82,
        0.8,
        0,
    )


def test_accepting_every_disagreement_in_review_gives_the_second_labelling(tmp_path):
    def at(x, w=20):
        return [x, 10, w, 20]

    a = labelling(
        tmp_path, "a.json", [("cone", at(0)), ("post", at(40)), ("cone", at(80)), ("cone", at(120)), ("post", at(160))]
    )
    b = labelling(
        tmp_path,
        "b.json",
        [("cone", at(0)), ("post", at(40)), ("post", at(80)), ("cone", at(120, 35)), ("post", at(220))],
    )
    agreement = boxaudit.agree(a, b, out=tmp_path / "out")
    assert (agreement["class_agreement"], agreement["kappa"], agreement["boxes_only_in"]) == (0.75, 0.5, [1, 1])
    session = Session(boxaudit.read_report(tmp_path / "out"), read_dataset(a), tmp_path / "out/decisions.jsonl", "me")
    for rank in range(agreement["disagreements"]):
        session.decide({"verdict": "accept", "rank": rank, "image": 0, "fix": session.proposal(rank)["fix"]})
    boxaudit.apply(tmp_path / "out", out=tmp_path / "fixed")
    after = boxaudit.agree(tmp_path / "fixed", b)
    assert (after["paired_boxes"], after["disagreements"], after["iou"]["p10"]) == (5, 0, 1)


BOX2D = {"category": "cone", "box2d": {"x1": 1, "y1": 1, "x2": 9, "y2": 9}, "attributes": {"by": "a"}}
RESULT = {"from_name": "f", "type": "rectanglelabels", "value": {"x": 1, "y": 1, "width": 9, "height": 9}}
VOC = "<annotation><weather>fog</weather><object><name>cone</name>{}</object></annotation>"
CVAT = '<annotations><image name="i.png"><tag label="t">{}</tag><box label="cone" {}>{}</box></image></annotations>'
SHAPE = {"label": "cone", "points": [[1, 1], [9, 9]], "flags": {"by": "a"}}


@pytest.mark.parametrize(
    ("file", "text", "who"),
    [
        ("l.json", json.dumps([{"name": "i.png", "attributes": {"weather": "fog"}, "labels": [BOX2D]}]), "by"),
        ("i.json", json.dumps({"imagePath": "i.png", "weather": "fog", "shapes": [SHAPE]}), "by"),
        ("i.xml", VOC.format("<attributes><attribute><name>by</name><value>a</value></attribute></attributes>"), "by"),
        (
            "l.xml",
            CVAT.format(
                '<attribute name="weather">fog</attribute>',
                'xtl="1" ytl="1" xbr="9" ybr="9"',
                '<attribute name="by">a</attribute>',
            ),
            "by",
        ),
        (
            "l.json",
            json.dumps(
                [
                    {
                        "data": {"image": "i.png", "weather": "fog"},
                        "annotations": [{"completed_by": {"email": "a"}, "result": [RESULT]}],
                    }
                ]
            ),
            "annotator",
        ),
    ],
)
def test_tags_are_read_from_every_format_that_has_them(tmp_path, file, text, who):
    Image.new("RGB", (20, 20)).save(tmp_path / "i.png")
    (tmp_path / file).write_text(text)
    (sample,) = read_dataset(tmp_path).samples
    assert {*sample.tags, *sample.labels[0].tags} >= {("weather", "fog"), (who, "a")}
