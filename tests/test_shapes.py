"""The polygons, rotations, masks and other shapes that readers keep beside the boxes."""

from dataclasses import replace

import pytest
from PIL import Image

from boxaudit_core.formats import read_dataset
from boxaudit_core.records import Label, LineLocator, Mask, Outline, UnknownShape
from test_formats import BOX, coco, codes, voc, write
from test_more_formats import CVAT_BOX, TURNED, bdd, cvat, cvat_image, labelme, result, task

TRIANGLE = [10, 20, 50, 30, 30, 60]
TRIANGLE_POINTS = [[10, 20], [50, 30], [30, 60]]
VOC_POLYGON = "<polygon><x1>10</x1><y1>20</y1><x2>50</x2><y2>30</y2><x3>30</x3><y3>60</y3></polygon>"
CORNERS = [10, 20, 50, 20, 50, 60, 10, 60]
QUARTER_TURNED_CORNERS = [50, 20, 50, 60, 10, 60, 10, 20]


def only_sample(folder, files):
    dataset = read_dataset(write(folder, {"a.jpg": None} | files))
    assert codes(dataset) == []
    (sample,) = dataset.samples
    return sample


def in_cvat(shape):
    return {"l.xml": cvat(cvat_image(shape))}


def in_label_studio(*results):
    return {"l.json": [task({"result": list(results)})]}


LABEL_OUTLINES = {
    "coco": ({"l.json": coco([{"segmentation": [TRIANGLE]}])}, "polygon", TRIANGLE),
    "yolo": ({"a.txt": "0 .05 .2 .25 .3 .15 .6"}, "polygon", TRIANGLE),
    "voc": ({"a.xml": voc(VOC_POLYGON)}, "polygon", TRIANGLE),
    "bdd100k": ({"l.json": [bdd({"poly2d": [{"vertices": TRIANGLE_POINTS, "closed": True}]})]}, "polygon", TRIANGLE),
    "cvat": (in_cvat(TURNED), "rotated_box", QUARTER_TURNED_CORNERS),
    "label-studio": (in_label_studio(result(x=25, rotation=90)), "rotated_box", QUARTER_TURNED_CORNERS),
    "labelme": ({"a.json": labelme({"points": TRIANGLE_POINTS, "shape_type": "polygon"})}, "polygon", TRIANGLE),
    "labelme, circle": (
        {"a.json": labelme({"points": [[30, 40], [30, 60]], "shape_type": "circle"})},
        "ellipse",
        CORNERS,
    ),
}


@pytest.mark.parametrize("case", LABEL_OUTLINES)
def test_a_label_keeps_its_outline_in_pixels(tmp_path, case):
    files, kind, points = LABEL_OUTLINES[case]
    (label,) = only_sample(tmp_path, files).labels
    assert label.shaped and label.xyxy == pytest.approx(BOX)
    assert (label.shape.kind, label.shape.parts) == (kind, [pytest.approx(points)])


OTHER_OUTLINES = {
    "cvat, polygon": (in_cvat('<polygon label="cat" points="10,20;50,30;30,60"/>'), "polygon", TRIANGLE),
    "cvat, ellipse": (in_cvat('<ellipse label="cat" cx="30" cy="40" rx="20" ry="20"/>'), "ellipse", CORNERS),
    "cvat, skeleton": (in_cvat('<skeleton label="cat"><points points="10,20"/></skeleton>'), "points", [10, 20]),
    "label-studio, polygon": (
        in_label_studio(result("polygonlabels", points=[[5, 20], [25, 30], [15, 60]])),
        "polygon",
        TRIANGLE,
    ),
    "label-studio, ellipse": (
        in_label_studio(result("ellipselabels", x=15, y=40, radiusX=10, radiusY=20, rotation=90)),
        "ellipse",
        QUARTER_TURNED_CORNERS,
    ),
    "label-studio, separate tags": (in_label_studio(result("keypoint"), result("labels")), "points", [10, 20]),
    "labelme, line": ({"a.json": labelme({"shape_type": "line"})}, "polyline", list(BOX)),
    "bdd100k, lane": (
        {"l.json": [bdd({"box2d": None, "poly2d": [{"vertices": TRIANGLE_POINTS, "closed": False}]})]},
        "polyline",
        TRIANGLE,
    ),
}


@pytest.mark.parametrize("case", OTHER_OUTLINES)
def test_a_shape_that_gives_no_box_is_kept_and_is_no_label(tmp_path, case):
    files, kind, points = OTHER_OUTLINES[case]
    sample = only_sample(tmp_path, files)
    (other,) = sample.other_shapes
    assert sample.labels == ()
    assert (other.category, other.shape.kind, other.shape.parts) == ("cat", kind, [pytest.approx(points)])


def test_a_videos_other_shapes_go_to_their_frames(tmp_path):
    points = '<points frame="1" points="10,20"/><points frame="0" outside="1" points="10,20"/>'
    tracks = f'<track label="cat"><box frame="0" {CVAT_BOX}/></track><track label="nose">{points}</track>'
    files = {"frame_000000.png": None, "frame_000001.png": None, "l.xml": cvat(tracks, "<stop_frame>1</stop_frame>")}
    first, second = read_dataset(write(tmp_path, files)).samples
    assert (first.place, first.labels[0].place, first.other_shapes) == ("frame 0", "track 1, box 1", ())
    assert [(other.category, str(other.locator)) for other in second.other_shapes] == [("nose", "track 2, points 1")]


def test_masks_and_malformed_shapes_are_kept_as_written(tmp_path):
    run_lengths = {"size": [100, 200], "counts": [20000]}
    (label,) = only_sample(tmp_path / "mask", {"l.json": coco([{"segmentation": run_lengths}])}).labels
    assert label.shape == Mask("coco", run_lengths)
    (label,) = only_sample(tmp_path / "text", {"l.json": coco([{"segmentation": "?"}])}).labels
    assert label.shape == UnknownShape("?")
    (other,) = only_sample(tmp_path / "cvat", in_cvat('<polygon points="1;2"/>')).other_shapes
    assert isinstance(other.shape, UnknownShape)


def test_an_outline_is_turned_with_its_box(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (200, 100)).save(tmp_path / "a.jpg", exif=exif)
    labels = coco([{"segmentation": [TRIANGLE]}, {"id": 2, "segmentation": [["?"]]}])
    turned, malformed = read_dataset(write(tmp_path, {"l.json": labels})).samples[0].labels
    assert (turned.xyxy, turned.shape) == ((40, 10, 80, 50), Outline("polygon", [[80, 10, 70, 50, 40, 30]]))
    assert isinstance(malformed.shape, UnknownShape)


def test_labels_compare_by_having_a_shape_and_not_by_its_geometry():
    label = Label(1, "cat", BOX, locator=LineLocator(3), shape=Outline("polygon", [TRIANGLE]))
    assert len({label, replace(label, shape=Mask("coco", {}), tags=(("by", "a"),))}) == 1
    assert label != replace(label, shape=None)
    assert label != replace(label, locator=LineLocator(4))
