"""KITTI, BDD100K, CVAT, Label Studio and LabelMe, and crowds' masks."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_masks

from boxaudit_core.formats import read_dataset
from boxaudit_core.geometry import masks
from test_formats import BOX, boxes, codes, write

KITTI = "cat 0.00 0 -1.5 10 20 50 60 1.5 1.6 3.9 1 2 30 0.5"
CVAT_BOX = 'xtl="10" ytl="20" xbr="50" ybr="60"'
PERCENT = {"x": 5, "y": 20, "width": 20, "height": 40}


def bdd(*labels, name="a.jpg"):
    cat = {"id": "0", "category": "cat", "box2d": {"x1": 10, "y1": 20, "x2": 49, "y2": 59}}
    return {"name": name, "labels": [cat | label for label in labels or [{}]]}


def cvat(inner, meta=""):
    head = '<?xml version="1.0" encoding="utf-8"?>'
    return f"{head}\n<annotations>\n  <meta><task>{meta}</task></meta>\n  {inner}\n</annotations>"


def cvat_image(shapes=f'<box label="cat" {CVAT_BOX}/>', name="a.jpg"):
    return f'<image id="0" name="{name}" width="200" height="100">{shapes}</image>'


def result(type="rectanglelabels", **value):
    value = PERCENT | ({type: ["cat"]} if "labels" in type else {}) | value
    return {"id": "r", "from_name": "label", "to_name": "image", "type": type, "value": value}


def task(*annotations, image="/data/upload/3/0a1b2c3d-a.jpg"):
    return {"data": {"image": image}, "annotations": [{"result": [result()]} | one for one in annotations or [{}]]}


def labelme(*shapes):
    cat = {"label": "cat", "points": [[10, 20], [50, 60]], "shape_type": "rectangle"}
    return {
        "imagePath": "..\\a.jpg",
        "shapes": [cat | shape for shape in shapes or [{}]],
        "imageWidth": 200,
        "imageHeight": 100,
    }


CAMERAS = {f"{split}/image_{n}/a.png": None for split in ("training", "testing") for n in (2, 3)}
TURNED = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60" rotation="90"/>'
SAME_AS_CLEAN = {
    "kitti": CAMERAS | {"training/label_2/a.txt": KITTI, "training/calib/a.txt": "P0:" + " 1.0e+02" * 12},
    "kitti, a score, BOM, CRLF": {"a.png": None, "a.txt": f"\ufeff{KITTI} 0.9\r\n\r\n"},
    "bdd100k": {"images/100k/val/a.jpg": None, "labels/det_val.json": [bdd()]},
    "bdd100k, frames": {"a.jpg": None, "l.json": {"frames": [bdd()], "config": {}}},
    "bdd100k, a file an image": {"a.jpg": None, "a.json": {"name": "a", "frames": [{"objects": bdd()["labels"]}]}},
    "cvat": {"images/a.jpg": None, "annotations.xml": cvat(cvat_image())},
    "cvat, rotation": {"a.jpg": None, "l.xml": cvat(cvat_image(TURNED))},
    "cvat, a track": {
        "images/frame_000004.PNG": None,
        "l.xml": cvat(f'<track label="cat"><box frame="4" {CVAT_BOX}/><box frame="5" outside="1" {CVAT_BOX}/></track>'),
    },
    "label-studio": {"a.jpg": None, "export.json": [task()]},
    "label-studio, stored name": {"0a1b2c3d-a.jpg": None, "export.json": [task()]},
    "label-studio, local file": {"x/é a.jpg": None, "l.json": [task(image="/data/local-files/?d=x/%C3%A9%20a.jpg")]},
    "label-studio, bucket": {"a.jpg": None, "l.json": [task(image="https://bucket.example/a.jpg?signature=1")]},
    "label-studio, negative height": {"a.jpg": None, "l.json": [task({"result": [result(y=60, height=-40)]})]},
    "label-studio, rotated in pixels": {"a.jpg": None, "l.json": [task({"result": [result(x=25, rotation=90)]})]},
    "label-studio, separate tags": {
        "a.jpg": None,
        "l.json": [task({"result": [result("rectangle"), result("labels")]})],
    },
    "label-studio, several annotations": {
        "a.jpg": None,
        "l.json": [task({"updated_at": "2"}, {"updated_at": "1", "result": []}, {"was_cancelled": True, "result": []})],
    },
    "labelme": {"a.jpg": None, "a.json": labelme(), "settings.json": {"a": 1}},
    "labelme, drawn backwards": {"a.jpg": None, "a.json": labelme({"points": [[50, 20], [10, 60]]})},
    "labelme, polygon": {
        "a.jpg": None,
        "a.json": labelme({"points": [[10, 20], [50, 30], [20, 60]], "shape_type": None}),
    },
    "labelme, circle": {"a.jpg": None, "other.json": labelme({"points": [[30, 40], [30, 60]], "shape_type": "circle"})},
}


@pytest.mark.parametrize("case", SAME_AS_CLEAN)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, case):
    dataset = read_dataset(write(tmp_path, SAME_AS_CLEAN[case]))
    assert (dataset.format, boxes(dataset), codes(dataset)) == (case.split(",")[0], [("cat", BOX)], [])
    assert dataset.samples[0].path.is_file()


@pytest.mark.parametrize(
    ("files", "findings", "counts"),
    [
        ({"l.json": [bdd({"category": None})]}, [("unknown_class", "[0].labels[0]")], {}),
        ({"a.txt": f"{KITTI}\ncat 1 2 3"}, [("malformed_box", "line 2")], {}),
        (
            {"l.json": [bdd({}, {"box2d": None}, {"box2d": {"x1": 1}})]},
            [("malformed_box", "[0].labels[2]")],
            {"other_shapes": 1},
        ),
        (
            {"l.xml": cvat(cvat_image('<polygon/><tag/><box label="cat"/>'))},
            [("malformed_box", "image 1, box 1")],
            {"other_shapes": 2},
        ),
        (
            {"a.json": labelme({"shape_type": "line"}, {"points": []})},
            [("malformed_box", "shapes[1]")],
            {"other_shapes": 1},
        ),
        (
            {"a.json": labelme(), "b.jpg": None, "b.json": "{"},
            [("unreadable_labels", None)],
            {"unreadable_label_files": 1},
        ),
        (
            {
                "l.json": [
                    task({"result": [result("polygonlabels"), result(x=None)]}),
                    task({"was_cancelled": True}),
                    {},
                ]
            },
            [("malformed_record", "[2]"), ("malformed_box", "[0].annotations[0].result[1]")],
            {"other_shapes": 1, "tasks_not_labelled": 1},
        ),
    ],
)
def test_every_record_is_a_box_a_finding_or_counted(tmp_path, files, findings, counts):
    dataset = read_dataset(write(tmp_path, {"a.jpg": None} | files))
    assert (codes(dataset), dataset.counts) == (findings, counts)


def test_kitti_has_names_with_spaces_ignored_regions_and_splits(tmp_path):
    lines = KITTI.replace("cat", "traffic light 2") + " 0.5\n" + KITTI.replace("cat", "DontCare")
    dataset = read_dataset(write(tmp_path, CAMERAS | {"training/label_2/a.txt": lines}))
    (sample,) = dataset.samples
    assert (sample.name, sample.split, dataset.classes) == ("training/image_2/a.png", "train", ("traffic light 2",))
    assert [(label.category, label.crowd) for label in sample.labels] == [("traffic light 2", False), ("", True)]


def test_an_empty_annotation_is_background_and_subsets_may_repeat_names(tmp_path):
    studio = read_dataset(write(tmp_path / "s", {"a.jpg": None, "l.json": [task({"result": []}), task()]}))
    assert [len(sample.labels) for sample in studio.samples] == [0, 1] and len({s.name for s in studio.samples}) == 2
    both = "".join(cvat_image().replace("<image", f'<image subset="{name}"') for name in ("Train", "Validation"))
    files = {"images/Train/a.jpg": None, "images/Validation/a.jpg": None, "l.xml": cvat(both)}
    samples = read_dataset(write(tmp_path / "c", files)).samples
    assert [(s.split, s.path.parent.name) for s in samples] == [("train", "Train"), ("val", "Validation")]


@given(st.integers(0, 2**32 - 1))
def test_a_mask_covers_what_pycocotools_draws(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.uniform(0, [160, 120], (5, 2)).ravel().tolist()
    (code,) = coco_masks.frPyObjects([polygon], 120, 160)
    corners = rng.integers([96, 56], size=(6, 2))
    xyxy = np.hstack([corners, corners + 64]).astype(float)
    pixels = coco_masks.decode(code)
    sampled = [pixels[y + 4 : y + 64 : 8, x + 4 : x + 64 : 8].mean() for x, y in corners]
    packed = json.dumps(code | {"counts": code["counts"].decode()})
    assert masks.share_inside(xyxy, packed, (160, 120)).tolist() == sampled
    assert masks.share_inside(xyxy + 0.5, json.dumps([polygon]), (160, 120)) == pytest.approx(sampled, abs=0.1)
    assert masks.share_inside(xyxy, packed, (120, 160)) is None
