import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import boxaudit
from boxaudit.experiments import demo
from boxaudit.reports.report import worth_a_look
from boxaudit_core import geometry
from boxaudit_core.duplicates import fingerprints
from boxaudit_core.formats import read_dataset
from boxaudit_core.records import ERROR_TYPES, Label
from boxaudit_engine.backbones import canvas, networks
from boxaudit_engine.backbones.spec import DEFAULT
from boxaudit_engine.methods.calibrated import calibration
from boxaudit_engine.methods.calibrated.synthetic_errors import FAULTS, SyntheticErrors, Table
from boxaudit_engine.model import augmentation


def mixture(rng, rate):
    """Given rows of which `rate` are wrong, as many planted ones, and one clue that mostly tells them apart."""
    count = 4000
    wrong = np.append(rng.random(count) < rate, np.ones(count, dtype=bool))
    clues = np.column_stack([rng.normal(3.5 * wrong, 1), np.ones(2 * count)])
    given = np.arange(2 * count) < count
    origin = np.where(given, np.arange(2 * count), -1)
    return Table(clues, (~given).astype(int), rng.integers(3, size=2 * count), origin, origin * 0 - 1, given), wrong


@pytest.mark.parametrize("rate", [0.0, 0.04, 0.2, 0.5])
def test_probabilities_follow_the_real_rate_of_errors(rate):
    table, wrong = mixture(np.random.default_rng(0), rate)
    columns = ["confidence", "class_share"]
    *forests, _ = calibration.learn(SyntheticErrors(table, table, columns, columns), folds=3, seed=0)
    for forest in forests:
        given = [table.given & (table.fold == fold) for fold in range(3)]
        p = np.concatenate([forest.probabilities(table.clues[rows], fold) for fold, rows in enumerate(given)])
        truth = np.concatenate([wrong[rows] for rows in given])
        assert p[:, 1].mean() == pytest.approx(rate, rel=0.2, abs=0.003)
        assert np.abs(p[:, 1] - truth).mean() < 0.07
        assert p.shape[1] in (2, len(FAULTS)) and not p[:, 2:].any()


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
        cover = geometry.area(xyxy)[:, None] / geometry.area(geometry.around(xyxy[:, None], xyxy[None]))
        cover = np.triu(np.minimum(cover, cover.T), 1)
        pair = list(np.unravel_index(cover.argmax(), cover.shape))
        if cover.max() >= 0.2:
            merged = Label("both", query.labels[pair[0]].category, tuple(geometry.around(*xyxy[pair])))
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


def test_a_clean_dataset_gives_a_short_list_and_a_rare_class_goes_unchecked(tmp_path):
    def add_rare_class(coco):
        coco["categories"].append({"id": 9, "name": "comet"})
        coco["annotations"][0]["category_id"] = 9

    report, _ = refitted(tmp_path, add_rare_class)
    assert len(worth_a_look(report)) <= 3 and report.summary.unchecked_classes == ("comet",)
    assert all(proposal.category != "comet" for proposal in report.proposals)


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


@pytest.mark.parametrize(
    ("object_px", "image_px", "side"), [(90, 500, 16), (36, 600, 32), (12, 500, 32), (60, 2000, 48), (25, 4000, 64)]
)
def test_small_objects_in_large_images_get_a_larger_canvas(object_px, image_px, side):
    assert canvas.choose_side(np.full(9, object_px / image_px), image_px) == side


def test_tiles_of_a_large_canvas_are_put_back_in_place():
    image = Image.new("RGB", (800, 560), "grey")
    image.paste("red", (640, 64, 720, 144))
    semantic = networks.raw_maps(DEFAULT, [image], (50, 35))[0]["coarse"][..., :768]
    whole = networks.raw_maps(DEFAULT, [image.crop((400, 0, 800, 272))], (25, 17))[0]["coarse"][..., :768]
    assert semantic.shape[:2] == (35, 50)
    assert (semantic[:17, 25:] - whole).abs().mean() < 0.1 * (semantic[:17, :25] - whole).abs().mean()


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


def test_a_class_that_is_often_taken_for_one_other_is_not_taken_to_be_sound():
    """Planting makes wrong labels of every class, and the real ones are all of one."""
    rng = np.random.default_rng(0)
    rounds = 3
    wrong_class = FAULTS.index("wrong_class")
    classes = rng.choice(3, 6000, p=[0.8, 0.15, 0.05])
    real = (classes == 1) & (rng.random(6000) < 0.4)
    planted = np.append(np.zeros(6000, dtype=bool), rng.random(6000 * rounds) < 0.06)
    labelled = np.where(planted, rng.choice(3, len(planted), p=[0.1, 0.3, 0.6]), np.tile(classes, rounds + 1))
    agreement = np.where(planted | np.tile(real, rounds + 1), 0.05, 0.9) + np.tile(
        rng.normal(0, 0.03, 6000), rounds + 1
    )
    origin = np.tile(np.arange(6000), rounds + 1)
    columns = ["agreement", "class_share"]
    clues = np.column_stack([agreement, np.array([0.8, 0.15, 0.05])[labelled]])
    table = Table(
        clues, planted * wrong_class, origin % 3, origin, np.where(planted, origin, -1), np.arange(len(origin)) < 6000
    )
    forest, *_ = calibration.learn(SyntheticErrors(table, replace(table, fault=planted * 1), columns, columns), 3, 0)
    chance = forest.probabilities(clues[:6000], 0)[:, wrong_class]
    assert np.median(chance[real]) > 0.25 and chance[~real].mean() < 0.01
