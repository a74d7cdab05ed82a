import json
import tempfile
from pathlib import Path

import globox
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from boxaudit_core import rules
from boxaudit_core.errors import DatasetError
from boxaudit_core.formats import read_dataset

BOX = (10, 20, 50, 60)
YOLO_LINE = "0 0.15 0.4 0.2 0.4"


def write(folder, files):
    """A value of None makes a 200 x 100 image."""
    for name, content in files.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (200, 100)).save(file, "PNG")
        else:
            file.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return folder


def coco(annotations=({},), images=({},)):
    return {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 200, "height": 100} | image for image in images],
        "annotations": [{"id": 1, "image_id": 7, "category_id": 0, "bbox": [10, 20, 40, 40]} | a for a in annotations],
        "categories": [{"id": 0, "name": "cat"}],
    }


def voc(inner="", xmin="10", filename="a.jpg"):
    box = f"<bndbox><xmin>{xmin}</xmin><ymin>20</ymin><xmax>50</xmax><ymax>60</ymax></bndbox>"
    return f"<annotation><filename>{filename}</filename><object><name>cat</name>{inner}{box}</object></annotation>"


def boxes(dataset):
    return [(one.category, tuple(round(v, 3) for v in one.xyxy)) for s in dataset.samples for one in s.labels]


def codes(dataset):
    return [(found.code, found.place) for found in rules.all_findings(dataset)]


PART = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
YOLO = {"train/images/a.jpg": None, "train/labels/a.txt": YOLO_LINE}
SAME_AS_CLEAN = {
    "coco": {"a.jpg": None, "l.json": coco()},
    "coco, ids of mixed types": {"a.jpg": None, "l.json": coco([{"image_id": "7", "category_id": 0.0}])},
    "coco, polygon": {"a.jpg": None, "l.json": coco([{"bbox": [], "segmentation": [[10, 20, 50, 30, 30, 60]]}])},
    "coco, BOM": {"a.jpg": None, "l.json": "\ufeff" + json.dumps(coco())},
    "coco, backslashes and case": {"im/é 猫.JPG": None, "l.json": coco(images=[{"file_name": "C:\\im\\é 猫.jpg"}])},
    "coco, beside other JSON": {"val2017/a.jpg": None, "annotations/val2017.json": coco(), "meta.json": {"a": 1}},
    "voc": {"JPEGImages/a.jpg": None, "Annotations/a.xml": voc()},
    "voc, parts and floats": {"a.jpg": None, "a.xml": voc(PART, xmin=" 10.0000001 ")},
    "voc, wrong filename": {"a.png": None, "a.xml": voc(filename="other")},
    "voc, beside masks": {"JPEGImages/a.jpg": None, "SegmentationClass/a.png": None, "Annotations/a.xml": voc()},
    "voc, with macOS litter": {"a.jpg": None, "a.xml": voc(), "._a.xml": "\0", "__MACOSX/a.jpg": "\0"},
    "yolo, foreign paths": YOLO | {"any.yml": "train: /Users/x/set/train/images\nnames: [cat]"},
    "yolo, Windows paths": YOLO | {"data.yaml": "path: C:\\set\ntrain: train\\images\ntest:\nnames: [cat]"},
    "yolo, ../ paths and a mapping": YOLO | {"data.yaml": "train: ../train/images\nnames:\n  0: cat"},
    "yolo, a list of images": YOLO | {"data.yaml": "train: t.txt\nnames: [cat]", "t.txt": "./train/images/a.jpg"},
    "yolo, classes.txt, BOM, CRLF": {"a.jpg": None, "a.txt": f"\ufeff{YOLO_LINE}\r\n\r\n", "classes.txt": "cat\r\n"},
    "yolo, obj.names": {"pictures/a.jpg": None, "obj/a.txt": YOLO_LINE, "obj.names": "cat"},
    "yolo, dots in a name": {"pictures/a.b.jpg": None, "obj/a.b.txt": YOLO_LINE, "obj.names": "cat"},
    "yolo, polygon": {"a.jpg": None, "a.txt": "0 .05 .2 .25 .2 .15 .6", "classes.txt": "cat"},
    "yolo, keypoints": {"a.jpg": None, "a.txt": f"{YOLO_LINE} .9 .9 2", "d.yaml": "kpt_shape: [1, 3]\nnames: [cat]"},
}


@pytest.mark.parametrize("case", SAME_AS_CLEAN)
def test_files_as_people_save_them_read_as_the_clean_one(tmp_path, case):
    dataset = read_dataset(write(tmp_path, SAME_AS_CLEAN[case]))
    assert (dataset.format, boxes(dataset), codes(dataset)) == (case.split(",")[0], [("cat", BOX)], [])
    assert dataset.samples[0].path.is_file()


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (coco([{"bbox": [10, 20, -5, 5]}]), ("negative_size", "annotations[0]")),
        (coco([{"bbox": [10, 20, 0, 5]}]), ("no_area", "annotations[0]")),
        (coco([{"bbox": [float("nan"), 20, 5, 5]}]), ("malformed_box", "annotations[0]")),
        (coco([{"bbox": [1, 2, 3]}]), ("malformed_box", "annotations[0]")),
        (coco([{"bbox": "1234"}]), ("malformed_box", "annotations[0]")),
        (coco([{"bbox": [300, 20, 5, 5]}]), ("outside_image", "annotations[0]")),
        (coco([{"bbox": [190, 20, 30, 5]}]), ("partly_outside", "annotations[0]")),
        (coco([{}, {"id": 2}]), ("duplicate_label", "annotations[1]")),
        (coco([{}, {"bbox": [1, 1, 5, 5]}]), ("duplicate_id", "annotations[1]")),
        (coco([{"image_id": 8}]), ("unknown_image", "annotations[0]")),
        (coco([{"category_id": 8}]), ("unknown_class", "annotations[0]")),
        (coco(images=[{"width": -1}]), ("size_mismatch", None)),
        (coco(images=[{"file_name": "b.jpg"}]), ("image_missing", None)),
        (f"{YOLO_LINE}\n\n0 .5 .5", ("malformed_box", "line 3")),
        (f"{YOLO_LINE}\n0 .5 nan .1 .1", ("malformed_box", "line 2")),
        (f"{YOLO_LINE}\n1 .5 .5 .1 .1", ("unknown_class", "line 2")),
        (f"{YOLO_LINE}\n0 50 50 10 10", ("pixel_values", "line 2")),
        (voc(xmin="ten"), ("malformed_box", "object 1")),
        (voc()[:-5], ("unreadable_labels", None)),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_a_bad_label_is_a_finding_with_its_place(tmp_path, labels, expected):
    name = "l.json" if isinstance(labels, dict) else "a.xml" if labels.startswith("<") else "a.txt"
    assert codes(read_dataset(write(tmp_path, {"a.jpg": None, name: labels, "classes.txt": "cat"}))) == [expected]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.jpg": None}, "Found no labels"),
        ({"a.jpg": None, "a.xml": voc(), "l.json": coco()}, "several formats.*--format"),
        ({"a.jpg": None, "l.json": json.dumps(coco())[:-9]}, "not valid JSON.*line 1"),
        ({"a.jpg": None, "l.json": coco(), "old.json": coco()}, "both label a.jpg"),
        ({"l.json": coco(images=[{}, {"file_name": "b.jpg"}])}, "id 7 is used for both"),
        ({"a.jpg": None, "a.txt": "0 30 40 40 40"}, "pixel values"),
        ({"images/a.jpg": None, "labels/b.txt": YOLO_LINE}, "looked for .*labels/a.txt"),
        ({"a.txt": YOLO_LINE}, "--images"),
    ],
)
def test_an_unreadable_dataset_names_its_cause(tmp_path, files, cause):
    with pytest.raises(DatasetError, match=cause):
        read_dataset(write(tmp_path, files))


def test_coco_splits_may_repeat_names_and_ids(tmp_path):
    files = {f"{split}/{name}": v for split in ("train", "valid") for name, v in (("a.jpg", None), ("l.json", coco()))}
    dataset = read_dataset(write(tmp_path, files | {"train/unlisted.jpg": None}))
    assert [(s.split, s.path.parent.name) for s in dataset.samples] == [("train", "train"), ("val", "valid")]
    assert len({s.name for s in dataset.samples}) == 2 and dataset.counts == {"unlisted_images": 1}
    assert read_dataset(tmp_path, split="val").samples == dataset.samples[1:]


def test_labels_of_a_lost_image_do_not_land_on_its_namesake(tmp_path):
    labels = coco(images=[{"file_name": "val/a.jpg"}, {"id": 8, "file_name": "train/a.jpg"}])
    dataset = read_dataset(write(tmp_path, {"train/a.jpg": None, "l.json": labels}))
    assert [sample.path for sample in dataset.samples] == [None, tmp_path / "train/a.jpg"]


def test_yolo_counts_empty_and_absent_label_files_apart(tmp_path):
    files = {"a.jpg": None, "a.txt": YOLO_LINE, "b.jpg": None, "b.txt": "", "c.jpg": None, "lost.txt": YOLO_LINE}
    dataset = read_dataset(write(tmp_path, files))
    assert dataset.counts == {"empty_label_files": 1, "images_without_label_file": 1}
    assert codes(dataset) == [("image_missing", None)]


@pytest.mark.parametrize(("declared", "expected"), [((100, 200), BOX), ((200, 100), (40, 10, 80, 50))])
def test_the_declared_size_decides_which_way_up_the_labels_are(tmp_path, declared, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg", exif=exif)
    dataset = read_dataset(write(tmp_path, {"l.json": coco(images=[{"width": declared[0], "height": declared[1]}])}))
    assert (dataset.samples[0].size_wh, boxes(dataset)) == ((100, 200), [("cat", expected)])


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=6,
)
FIELDS = ["id", "image_id", "category_id", "bbox", "segmentation", "iscrowd"]


@given(st.lists(st.dictionaries(st.sampled_from(FIELDS), json_values, max_size=2), min_size=1, max_size=5))
def test_every_coco_record_ends_as_a_usable_box_or_an_error(changes):
    with tempfile.TemporaryDirectory() as folder:
        dataset = read_dataset(write(Path(folder), {"a.jpg": None, "l.json": coco(changes)}))
    (sample,) = dataset.samples
    usable, _ = rules.screen(sample.labels, sample.size_wh, sample.name)
    assert len(usable) + sum(found.severity == "error" for found in rules.all_findings(dataset)) == len(changes)


def test_readers_agree_with_what_another_library_writes(shapes, tmp_path):
    original = read_dataset(shapes[0])
    annotations = list(globox.AnnotationSet.from_coco(shapes[0] / "labels.json"))
    for annotation in annotations:
        annotation._image_id = Path(annotation.image_id).name
    annotations = globox.AnnotationSet(annotations)
    annotations.save_pascal_voc(tmp_path / "voc")
    annotations.save_yolo_v5(tmp_path / "yolo", label_to_id={name: i for i, name in enumerate(original.classes)})
    (tmp_path / "yolo/classes.txt").write_text("\n".join(original.classes))
    for format in ("voc", "yolo"):
        dataset = read_dataset(tmp_path / format, shapes[0])
        assert dataset.format == format
        assert boxes(dataset) == [(name, pytest.approx(box, abs=0.01)) for name, box in boxes(original)]


@pytest.mark.parametrize("layout", ["one file", "a file for each clip"])
def test_frames_that_share_their_names_go_to_their_own_clip(tmp_path, layout):
    clips = [f"{split}/{clip}" for split in ("train", "val") for clip in ("1", "2", "x")]
    frames = [f"{clip}/img/{frame}.jpg" for clip in clips for frame in (1, 2)]
    if layout == "one file":
        listed = [{"id": id, "file_name": f"D:/export/{frame}"} for id, frame in enumerate(frames)]
        labels = {"labels.json": coco([{"image_id": 0}], listed)}
    else:
        listed = [{"id": 7, "file_name": "1.jpg"}, {"id": 8, "file_name": "2.jpg"}]
        labels = {f"{clip}/boxes/labels.json": coco(images=listed) for clip in clips}
    dataset = read_dataset(write(tmp_path, labels | dict.fromkeys(frames)))
    assert [sample.path for sample in dataset.samples] == [tmp_path / frame for frame in frames]
