"""`split` on every format."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit.datasets.splitting import ASSIGNMENTS
from boxaudit_core import rules
from boxaudit_core.formats import FORMATS, read_dataset
from test_formats import boxes, write
from test_more_formats import cvat, cvat_image, labelme, result, task

CLASSES = ("cat", "dög")
STEMS = list("abcdefgh")
# The first image is background, and no two others have the same boxes.
LABELS = {
    stem: [(CLASSES[0], (10 + number, 20, 50, 60)), (CLASSES[1], (100, 10 + number, 160, 90))] if number else []
    for number, stem in enumerate(STEMS)
}


def as_coco(stems=STEMS):
    images = []
    annotations = []
    for image_id, stem in enumerate(stems):
        images.append({"id": image_id, "file_name": f"{stem}.png", "width": 200, "height": 100})
        for name, (x1, y1, x2, y2) in LABELS[stem]:
            ids = {"id": len(annotations), "image_id": image_id, "category_id": CLASSES.index(name)}
            annotations.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1], "annotator": "a"})
    categories = [{"id": id, "name": name} for id, name in enumerate(CLASSES)]
    return {"labels.json": {"images": images, "annotations": annotations, "categories": categories}}


def as_yolo():
    def line(name, x1, y1, x2, y2):
        return f"{CLASSES.index(name)} {(x1 + x2) / 400} {(y1 + y2) / 200} {(x2 - x1) / 200} {(y2 - y1) / 100}\n"

    files = {f"{stem}.txt": "".join(line(name, *box) for name, box in LABELS[stem]) for stem in STEMS if LABELS[stem]}
    return files | {"classes.txt": "\n".join(CLASSES)}


def as_voc():
    def objects(stem):
        box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        return "".join(f"<object><name>{name}</name>{box.format(*xyxy)}</object>" for name, xyxy in LABELS[stem])

    return {f"{stem}.xml": f"<annotation>{objects(stem)}</annotation>" for stem in STEMS}


def as_kitti():
    line = "{} 0 0 1 {} {} {} {} 1 1 1 1 1 1 1\n"
    return {f"{stem}.txt": "".join(line.format(name, *box) for name, box in LABELS[stem]) for stem in STEMS}


def as_bdd100k():
    def record(name, x1, y1, x2, y2):
        return {"category": name, "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}

    frames = [{"name": f"{stem}.png", "labels": [record(name, *box) for name, box in LABELS[stem]]} for stem in STEMS]
    return {"labels.json": frames}


def cvat_box(attribute, xyxy):
    return '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(attribute, *xyxy)


def as_cvat():
    def image(stem):
        return cvat_image("".join(cvat_box(f'label="{name}"', box) for name, box in LABELS[stem]), f"{stem}.png")

    return {"labels.xml": cvat("".join(map(image, STEMS)))}


def as_label_studio():
    def region(name, x1, y1, x2, y2):
        return result(x=x1 / 2, y=y1, width=(x2 - x1) / 2, height=y2 - y1, rectanglelabels=[name]) | {"id": name}

    def annotation(stem):
        return {"result": [region(name, *box) for name, box in LABELS[stem]]}

    return {"labels.json": [task(annotation(stem), image=f"{stem}.png") for stem in STEMS]}


def as_labelme():
    def shapes(stem):
        return [{"label": name, "points": [box[:2], box[2:]], "shape_type": "rectangle"} for name, box in LABELS[stem]]

    return {f"{stem}.json": labelme() | {"shapes": shapes(stem)} for stem in STEMS}


# For each format, the label files and the format of the copy.
CASES = {
    "coco": (as_coco(), "coco"),
    "yolo": (as_yolo(), "yolo"),
    "voc": (as_voc(), "voc"),
    "kitti": (as_kitti(), "kitti"),
    "labelme": (as_labelme(), "labelme"),
    "bdd100k": (as_bdd100k(), "coco"),
    "cvat": (as_cvat(), "coco"),
    "label-studio": (as_label_studio(), "coco"),
}


def write_noise(file, seed):
    """An image that is a near-duplicate of none with another seed."""
    pixels = np.random.default_rng(seed).integers(256, size=(10, 20, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((200, 100)).save(file)


def write_dataset(folder, label_files):
    write(folder, label_files)
    for seed, stem in enumerate(STEMS):
        write_noise(folder / f"{stem}.png", seed)
    return folder


def labels_by_stem(dataset):
    return {
        sample.path.stem: [(label.category, tuple(round(value, 2) for value in label.xyxy)) for label in sample.labels]
        for sample in dataset.samples
    }


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_every_format_has_a_case():
    assert set(FORMATS) == set(CASES)


@pytest.mark.parametrize("format", CASES)
def test_the_copy_reads_back_with_every_image_and_box(tmp_path, format):
    label_files, copy_format = CASES[format]
    data = write_dataset(tmp_path / "data", label_files)
    assert read_dataset(data).format == format
    before = contents(data)

    outcome = boxaudit.split(data, out=tmp_path / "new", sizes=(2, 1, 1))

    copy = read_dataset(tmp_path / "new")
    assert (copy.format, copy.classes, rules.all_findings(copy)) == (copy_format, CLASSES, [])
    assert len(copy.samples) == len(STEMS) and labels_by_stem(copy) == LABELS
    assert all(sample.path.read_bytes() == before[data / sample.path.name] for sample in copy.samples)
    assert contents(data) == before
    assert any("in COCO format" in note for note in outcome["notes"]) == (copy_format != format)

    rows = list(csv.DictReader((tmp_path / "new" / ASSIGNMENTS).read_text("utf-8-sig").splitlines()))
    assert {row["new_name"]: row["split"] for row in rows} == {s.path.name: s.split for s in copy.samples}
    assert list(outcome["images"]) == ["train", "val", "test"]
    for split, names in outcome["images"].items():
        assert names and names == [row["image"] for row in rows if row["split"] == split]


@pytest.mark.parametrize("format", CASES)
def test_a_copy_of_the_labels_only_fits_the_original_images(tmp_path, format):
    data = write_dataset(tmp_path / "data", CASES[format][0])
    boxaudit.split(data, out=tmp_path / "new", sizes=(1, 1), labels_only=True)
    assert not list((tmp_path / "new").rglob("*.png"))
    assert labels_by_stem(read_dataset(tmp_path / "new", data)) == LABELS


def test_coco_files_whose_ids_clash_are_renumbered_and_keep_their_fields(tmp_path):
    files = {"train.json": as_coco(STEMS[:4])["labels.json"], "val.json": as_coco(STEMS[4:])["labels.json"]}
    boxaudit.split(write_dataset(tmp_path / "data", files), out=tmp_path / "new", sizes=(3, 1))
    copy = read_dataset(tmp_path / "new")
    assert (labels_by_stem(copy), rules.all_findings(copy)) == (LABELS, [])
    annotations = json.loads((tmp_path / "new/train/annotations.json").read_text())["annotations"]
    assert {record["annotator"] for record in annotations} == {"a"}


def test_images_whose_names_clash_are_numbered(tmp_path):
    data = write_dataset(tmp_path / "data", as_voc())
    (data / "other").mkdir()
    for suffix in (".png", ".xml"):
        (data / f"{STEMS[2]}{suffix}").rename(data / f"other/{STEMS[1]}{suffix}")
    boxaudit.split(data, out=tmp_path / "new", sizes=(1, 1))
    labels = labels_by_stem(read_dataset(tmp_path / "new"))
    assert (labels[STEMS[1]], labels[f"{STEMS[1]}~2"]) == (LABELS[STEMS[1]], LABELS[STEMS[2]])


def test_cvat_videos_lose_no_frame_and_a_single_one_cannot_be_split(tmp_path):
    track = cvat_box('frame="0"', (10, 20, 50, 60)) + cvat_box('frame="1"', (20, 20, 60, 60))
    for number, video in enumerate(("cat", "dog")):
        folder = write(tmp_path / "data" / video, {"labels.xml": cvat(f'<track label="{video}">{track}</track>')})
        for frame in (0, 1):
            write_noise(folder / f"frame_{frame:06}.png", seed=2 * number + frame)
    boxaudit.split(tmp_path / "data", out=tmp_path / "new", sizes=(1, 1))
    copy = read_dataset(tmp_path / "new")
    assert (copy.format, rules.all_findings(copy)) == ("coco", [])
    assert len(copy.samples) == 4
    assert sorted(boxes(copy)) == sorted(boxes(read_dataset(tmp_path / "data")))
    with pytest.raises(boxaudit.DatasetError, match="cannot fill 2 splits"):
        boxaudit.split(tmp_path / "data/cat", sizes=(1, 1))
