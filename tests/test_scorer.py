import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit.experiments import demo
from boxaudit_core import geometry
from boxaudit_core.duplicates import fingerprints
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import ERROR_TYPES, Label
from boxaudit_engine.inspector import Inspector
from boxaudit_engine.methods.calibrated import calibration
from boxaudit_engine.methods.calibrated.faults import Fault
from boxaudit_engine.methods.calibrated.synthetic_errors import SyntheticErrors, Table
from boxaudit_engine.model import augmentation
from boxaudit_engine.model.model import Model


def mixture(rng, rate):
    """Given rows of which `rate` are wrong, as many planted ones, and one feature that mostly tells them apart."""
    count = 4000
    wrong = np.append(rng.random(count) < rate, np.ones(count, dtype=bool))
    is_given = np.arange(2 * count) < count
    table = Table(
        features=np.column_stack([rng.normal(3.5 * wrong, 1), np.ones(2 * count)]),
        fault=(~is_given).astype(int),
        fold=rng.integers(3, size=2 * count),
        classes=np.zeros(2 * count, dtype=int),
        is_given=is_given,
        origin=np.where(is_given, np.arange(2 * count), -1),
        source=np.full(2 * count, -1),
    )
    return table, wrong


@pytest.mark.parametrize("rate", [0.0, 0.04, 0.2, 0.5])
def test_probabilities_follow_the_real_rate_of_errors(rate):
    table, wrong = mixture(np.random.default_rng(0), rate)
    columns = ["confidence", "class_share"]
    learned = calibration.learn(SyntheticErrors(table, table, columns, columns), folds=3, seed=0)
    for forest, _ in learned:
        given = [table.is_given & (table.fold == fold) for fold in range(3)]
        p = np.concatenate([forest.probabilities(table.features[rows], fold) for fold, rows in enumerate(given)])
        truth = np.concatenate([wrong[rows] for rows in given])
        assert p[:, 1].mean() == pytest.approx(rate, rel=0.2, abs=0.003)
        assert np.abs(p[:, 1] - truth).mean() < 0.07
        assert p.shape[1] in (2, len(Fault)) and not p[:, 2:].any()


def test_the_estimate_is_near_what_was_planted(shapes):
    report = shapes[1].report
    assert sum(report.estimated_errors.values()) == pytest.approx(shapes[1].planted, rel=0.3)
    assert sum(len(report.queue(type)) for type in ERROR_TYPES) == len(report.proposals)
    assert report.images[0].score > 0.9 and report.images[-1].score < 0.1


def test_a_second_box_on_an_object_is_one_error(inspector, clean):
    right = 0
    for query in clean:
        first = query.labels[0]
        doubled = replace(query, labels=(*query.labels, replace(first, id="copy", xyxy=tuple(np.add(first.xyxy, 3)))))
        flagged = [p for p in inspector.inspect(doubled).proposals if p.score > 0.3]
        right += [(p.type, p.reason[:12]) for p in flagged] == [("spurious", "A second box")]
    assert right >= len(clean) - 2


def test_one_box_around_two_objects_is_split(inspector, clean):
    tried = right = 0
    for query in clean:
        xyxy = geometry.stack(label.xyxy for label in query.labels)
        cover = geometry.area(xyxy)[:, None] / geometry.area(geometry.enclosing(xyxy[:, None], xyxy[None]))
        cover = np.triu(np.minimum(cover, cover.T), 1)
        pair = list(np.unravel_index(cover.argmax(), cover.shape))
        if cover.max() >= 0.2:
            merged = Label("both", query.labels[pair[0]].category, tuple(geometry.enclosing(*xyxy[pair])))
            others = [label for index, label in enumerate(query.labels) if index not in pair]
            proposals = inspector.inspect(replace(query, labels=(merged, *others))).proposals
            parts = geometry.stack(next(p for p in proposals if p.annotation_id == "both").suggestion.parts)
            tried += 1
            right += (geometry.iou(parts, xyxy[pair]) > 0.7).sum() // 2
    assert right >= max(tried - 2, 3)


def refitted(folder, change):
    """A small audit of shapes with correct labels, after `change` has edited the COCO file."""
    demo.make_dataset(folder, 36, seed=4, error_rate=0)
    coco = json.loads((folder / "labels.json").read_text())
    changed = change(coco)
    (folder / "labels.json").write_text(json.dumps(coco))
    return boxaudit.audit(folder, out=folder / "out"), changed


def test_a_clean_dataset_gives_a_short_list_and_an_unchecked_class_is_still_questioned(tmp_path):
    def add_rare_class(coco):
        coco["categories"].append({"id": 9, "name": "comet"})
        true_class = coco["categories"][coco["annotations"][0]["category_id"]]["name"]
        coco["annotations"][0]["category_id"] = 9
        return true_class

    report, true_class = refitted(tmp_path, add_rare_class)
    assert sum(proposal.score >= 0.3 for proposal in report.proposals) <= 3
    assert report.summary.unchecked_classes == ("comet",)
    (comet,) = [proposal for proposal in report.proposals[:5] if proposal.category == "comet"]
    assert (comet.type, comet.suggestion.category) == ("wrong_class", true_class)


def test_one_class_with_half_of_its_objects_unlabelled(tmp_path):
    def halve(coco):
        dropped = coco["annotations"][::2]
        coco["annotations"] = [kept | {"category_id": 0} for kept in coco["annotations"][1::2]]
        return {
            image["file_name"]: geometry.stack(
                geometry.from_xywh(one["bbox"]) for one in dropped if one["image_id"] == image["id"]
            )
            for image in coco["images"]
        }

    report, errors = refitted(tmp_path, halve)
    planted = sum(map(len, errors.values()))
    assert demo.count_found(report, errors) >= 0.9 * planted and not report.queue("wrong_class")
    assert report.estimated_errors["missing"] > 0.5 * planted


def test_augmented_exports_are_warned_of(shapes, tmp_path):
    paths = [sample.path for sample in read_dataset(shapes[0]).samples]

    def warned(files, names):
        prints = [fingerprints.fingerprint(name, file.read_bytes()) for name, file in zip(names, files, strict=True)]
        return " ".join(augmentation.warnings(prints, files))

    mosaics = [tmp_path / f"{number}.jpg" for number in range(10)]
    for number, file in enumerate(mosaics):
        mosaic = Image.new("RGB", (400, 400))
        for piece, corner in enumerate([(-80, -30), (176, -30), (-80, 226), (176, 226)]):
            mosaic.paste(Image.open(paths[4 * number + piece]), corner)
        mosaic.save(file)
    assert not warned(paths, map(str, paths))
    assert "mosaics" in warned(mosaics, map(str, mosaics))
    assert "copies of 30 originals" in warned(paths, [f"{i // 3}_jpg.rf.{i:x}.jpg" for i in range(len(paths))])


@pytest.mark.parametrize("shares", [(0.8, 0.15, 0.05), (1 / 3, 1 / 3, 1 / 3)])
def test_a_class_that_is_often_taken_for_one_other_is_not_taken_to_be_sound(shares):
    """Planting makes wrong labels of every class, and the real ones are all of one. Classes may be of equal size."""
    rng = np.random.default_rng(0)
    copies = 4
    classes = rng.choice(3, 6000, p=shares)
    real = (classes == 1) & (rng.random(6000) < 0.4)
    planted = np.append(np.zeros(6000, dtype=bool), rng.random(6000 * (copies - 1)) < 0.06)
    labelled = np.where(planted, rng.choice(3, len(planted), p=[0.1, 0.3, 0.6]), np.tile(classes, copies))
    agreement = np.where(planted | np.tile(real, copies), 0.05, 0.9) + np.tile(rng.normal(0, 0.03, 6000), copies)
    origin = np.tile(np.arange(6000), copies)
    columns = ["agreement", "class_share", "class_ap"]
    table = Table(
        features=np.column_stack([agreement, np.array(shares)[labelled], np.array([0.7, 0.8, 0.9])[labelled]]),
        fault=planted * Fault.WRONG_CLASS,
        fold=origin % 3,
        classes=labelled,
        is_given=np.arange(len(origin)) < 6000,
        origin=origin,
        source=np.where(planted, origin, -1),
    )
    learned, _ = calibration.learn(SyntheticErrors(table, table, columns, columns), 3, 0)
    chance = learned.forest.probabilities(table.features[:6000], 0)[:, Fault.WRONG_CLASS]
    assert np.median(chance[real]) > 0.25 and chance[~real].mean() < 0.01


class Silent:
    """Trees that see no error in anything."""

    def __init__(self, faults):
        self.faults = faults

    def predict(self, features, fold):
        return np.eye(self.faults)[np.zeros(len(features["objectness"]), dtype=int)]


@pytest.fixture(scope="module")
def with_silent_trees(model):
    loaded = Model.load(model)
    return Inspector(replace(loaded, scorer=replace(loaded.scorer, labels=Silent(len(Fault)), unmatched=Silent(2))))


def changed(labels, error):
    """The labels with an error made of the first."""
    first, *others = labels
    x1, y1, x2, y2 = first.xyxy
    if error == "missing":
        return tuple(others)
    if error == "wrong_class":
        return replace(first, category="star" if first.category == "disc" else "disc"), *others
    if error == "misplaced":
        return replace(first, xyxy=(x1 + 0.3 * (x2 - x1), y1, x2 + 0.3 * (x2 - x1), y2)), *others
    nested = x1, y1, x1 + 0.7 * (x2 - x1), y1 + 0.7 * (y2 - y1)
    return first, *others, replace(first, id="nested", xyxy=nested)


@pytest.mark.parametrize("error", ERROR_TYPES)
def test_plain_evidence_comes_first_even_if_the_trees_see_nothing(with_silent_trees, clean, error):
    found = 0
    for query in clean:
        proposals = with_silent_trees.inspect(replace(query, labels=changed(query.labels, error))).proposals
        overlap = geometry.paired_iou(np.array(proposals[0].xyxy), np.array(query.labels[0].xyxy))
        found += proposals[0].type == error and overlap > 0.3
    assert found >= len(clean) - 1


def test_an_image_whose_labels_all_have_one_class_is_caught_in_a_single_request(inspector, clean):
    scores = []
    for query in clean:
        stuck = tuple(replace(label, category="disc") for label in query.labels)
        proposals = inspector.inspect(replace(query, labels=stuck)).proposals
        by_id = {p.annotation_id: p for p in proposals if p.type == "wrong_class"}
        for label in query.labels:
            if label.category != "disc":
                assert by_id[label.id].suggestion.category == label.category
                scores.append(by_id[label.id].score)
    assert np.median(scores) > 0.8


def test_one_object_gives_one_proposal(shapes):
    for image in shapes[1].report.images:
        proposals = [p for p in shapes[1].report.proposals if p.image == image.image]
        missing = geometry.stack(p.xyxy for p in proposals if p.type == "missing")
        fixes = geometry.stack(p.suggestion.xyxy for p in proposals if p.type == "misplaced")
        assert np.triu(geometry.iou(missing, missing), 1).max(initial=0) < 0.51
        assert geometry.iou(missing, fixes).max(initial=0) < 0.51


def test_a_closer_look_finds_objects_far_smaller_than_the_labelled_ones(tmp_path):
    demo.make_dataset(tmp_path, 36, seed=4, error_rate=0)
    left_out = {}
    for sample in read_dataset(tmp_path).samples:
        # A shrunken copy of one object goes where no label is.
        image = Image.open(sample.path)
        labelled = geometry.stack(label.xyxy for label in sample.labels)
        spots = geometry.stack((x, y, x + 32, y + 32) for x in range(8, 224, 8) for y in range(8, 224, 8))
        spot = spots[geometry.iou(spots, labelled + np.array([-6, -6, 6, 6])).max(1).argmin()]
        image.paste(image.crop(tuple(labelled[0])).resize((32, 32)), tuple(spot[:2].astype(int)))
        image.save(sample.path, quality=92)
        left_out[sample.name] = spot[None]

    report = boxaudit.audit(tmp_path, out=tmp_path / "out")
    assert json.loads((tmp_path / "out/model/model.json").read_text())["closer_side"] == 32
    assert demo.count_found(report, left_out) >= 0.7 * len(left_out)


def test_no_closer_look_is_taken_where_it_finds_nothing(model):
    assert json.loads((model / "model.json").read_text())["closer_side"] is None
