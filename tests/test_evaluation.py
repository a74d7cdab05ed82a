import gzip
import json
import struct
from collections import Counter
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

import boxaudit
from boxaudit.cli.main import main
from boxaudit.experiments.glyph_files import read_glyphs
from boxaudit_core import geometry
from boxaudit_core.formats import read_dataset
from boxaudit_core.noise import simulation
from boxaudit_core.records import PAPER_THRESHOLDS, Dataset, KnownError, Label, Sample, Thresholds, Truth
from boxaudit_core.statistics import ranking
from boxaudit_core.statistics.ranking import ScoredProposal
from boxaudit_engine.detectors.matched import MatchedView
from boxaudit_engine.evidence import Targets
from boxaudit_engine.methods import baselines, loss
from test_formats import coco, write


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), min_size=2, max_size=30), st.integers(0, 3))
def test_the_measures_are_scikit_learns_with_unproposed_errors_ranked_last(rows, unproposed):
    scores, hits = map(np.array, zip(*sorted([*rows, (3, True), (2, False)], reverse=True), strict=True))
    ours = ranking.Ranking(scores.astype(float), hits, hits.sum() + unproposed).measures(5)
    truth, values = np.append(hits, [1] * unproposed), np.append(scores, [-1] * unproposed)
    precision, recall, thresholds = precision_recall_curve(truth, values)
    f1 = (2 * precision * recall / np.maximum(precision + recall, 1e-12))[:-1][thresholds >= 0]
    assert (ours.auroc, ours.max_f1) == pytest.approx((roc_auc_score(truth, values), f1.max()))
    assert ours.ap == pytest.approx(average_precision_score(hits, -np.arange(len(hits))) * hits.sum() / truth.sum())


def test_an_error_is_credited_once_by_overlap_or_by_id():
    here = (0, 0, 10, 10)
    there = (50, 50, 60, 60)
    spurious = KnownError("spurious", "a", here, 1)
    missing = KnownError("missing", "a", there)
    truth = Truth((spurious, missing))
    proposals = [
        ScoredProposal("a", 2, here, 9),
        ScoredProposal("a", "1", here, 8),
        ScoredProposal("b", None, there, 7),
        ScoredProposal("a", None, (52, 52, 62, 62), 6),
        ScoredProposal("a", None, there, 5),
    ]
    assert ranking.match_proposals(proposals, truth, "overlap", 0.3).matches == [spurious, None, None, missing, None]
    assert ranking.match_proposals(proposals, truth, "id", 0.3).matches == [None, spurious, None, missing, None]
    stricter = ranking.match_proposals(proposals, truth, "id", 0.5)
    assert stricter.ranking("missing").hits.tolist() == [False, False, False, True]


def record(type, annotation_id, x, image="a", **fields):
    """An error or a proposal as JSON, with a box of 10 x 10 at `x`."""
    return {"type": type, "image": image, "annotation_id": annotation_id, "bbox": [x, 0, 10, 10], **fields}


def evaluate_by_id(folder, truth, proposals):
    write(folder, {"truth.json": truth, "report.json": {"method": "m", "proposals": proposals}})
    result = boxaudit.evaluate(folder / "report.json", folder / "truth.json", match="id")
    return result["methods"]["m"]["all"] | result["details"]["m"]


def test_the_details_by_hand(tmp_path):
    errors = [
        record("wrong_class", 1, 0, true_bbox=[0, 0, 10, 10], true_category="cat"),
        record("misplaced", 2, 20, true_bbox=[24, 0, 10, 10], true_category="cat"),
        record("spurious", 3, 40),
        record("missing", None, 60, true_bbox=[60, 0, 10, 10], true_category="cat"),
    ]
    proposals = [
        record("wrong_class", 1, 0, score=0.95, suggestion={"category": "cat", "bbox": None}),  # right type and fix
        record("spurious", 9, 80, score=0.91),  # a false alarm
        record("misplaced", 2, 20, score=0.65, suggestion={"category": "cat", "bbox": [22, 0, 10, 10]}),  # IoU 2/3
        record("wrong_class", 3, 40, score=0.3),  # the wrong type
        record("missing", None, 61, score=0.15),  # a hit, but not in the top four
        *(record("spurious", 10 + n, 80, score=0.01) for n in range(5)),  # the last two are not in the top eight
    ]
    figures = evaluate_by_id(tmp_path, {"errors": errors}, proposals)
    assert figures.pop("recall_by_type") == {"missing": 0, "wrong_class": 1, "misplaced": 1, "spurious": 1}
    expected = {
        "ap": (1 + 2 / 3 + 3 / 4 + 4 / 5) / 4,
        "max_f1": 8 / 9,
        "precision_at_k": 0.04,
        "type_accuracy": 2 / 3,
        "fix_accuracy": 1 / 3,
        "calibration_error": (0.86 + 0.35 + 0.7 + 0.85 + 0.03) / 8,
        "estimated_over_actual": 3.01 / 4,
        "recall_at_threshold": 3 / 4,
        "precision_at_threshold": 3 / 4,
    }
    assert {key: figures[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("scores", [[], [7.5]])
def test_a_detail_that_cannot_be_known_is_none(tmp_path, scores):
    error = record("missing", None, 0)
    figures = evaluate_by_id(tmp_path, {"errors": [error]}, [error | {"score": score} for score in scores])
    assert figures["ap"] == len(scores)
    assert figures["fix_accuracy"] is figures["calibration_error"] is figures["recall_at_threshold"] is None


def test_a_truth_of_one_type_leaves_out_other_types_and_ignored_labels(tmp_path):
    truth = {"errors": [record("wrong_class", 1, 0)], "only": "wrong_class", "ignore": [2]}
    proposals = [
        record("spurious", 1, 0, score=0.9),
        record("wrong_class", "2", 20, score=0.8),
        record(None, 3, 40, score=0.7),
        record("wrong_class", 1, 0, score=0.6),
    ]
    figures = evaluate_by_id(tmp_path, truth, proposals)
    assert (figures["proposals"], figures["ap"]) == (2, 0.5)
    with pytest.raises(boxaudit.BoxauditError, match="`only` must be one of"):
        evaluate_by_id(tmp_path, truth | {"only": "flip"}, proposals)


def test_a_truth_of_some_images_takes_only_their_missing_labels_at_a_higher_iou(tmp_path):
    truth = {"errors": [record("missing", None, 0)], "images": ["a", "b"]}
    false_alarm = record("missing", None, 0, image="b", score=0.7)
    proposals = [
        record("missing", None, 0, image="unchecked", score=0.9),
        record("misplaced", 1, 0, score=0.8),
        false_alarm,
        record("missing", None, 4, score=0.6),  # IoU 3/7
        record("missing", None, 3, score=0.5),  # IoU 7/13
    ]
    figures = evaluate_by_id(tmp_path, truth, proposals)
    assert (figures["proposals"], figures["ap"]) == (3, pytest.approx(1 / 3))
    assert evaluate_by_id(tmp_path, truth, [false_alarm])["ap"] == 0


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 0.04, 0.2, 0.58, 1]))
def test_the_simulation_is_the_papers(seed, gamma):
    boxes = [(10.0 + 30 * i, 5.0, 30.0 + 30 * i + i, 45.0) for i in range(10)]
    labels = tuple(Label(i, "abc"[i % 3], box) for i, box in enumerate(boxes))
    samples = tuple(
        Sample(str(n), None, (400, 100), (*labels, Label(99, "a", (0, 0, 9, 9), crowd=True))) for n in range(20)
    )
    made = simulation.simulate(Dataset("coco", ("a", "b", "c"), samples, (), {}), gamma, seed)
    each = round(gamma * 100) // 2
    noisy = {(s.name, one.id): one for s in made.noisy.samples for one in s.labels}
    assert set(Counter(error.type for error in made.errors).values()) <= {each} and len(made.errors) == 4 * each
    assert len(noisy) == 220 and sum(label.crowd for label in noisy.values()) == 20
    assert len({(e.image, e.true_xyxy) for e in made.errors if e.true_xyxy}) == 3 * each
    for error in made.errors:
        label = noisy.get((error.image, error.annotation_id))
        assert (label is None) == (error.type == "missing")
        if error.type == "wrong_class":
            assert label.xyxy == error.true_xyxy and label.category != error.true_category
        elif error.type == "misplaced":
            assert 0.398 <= geometry.paired_iou(np.array(label.xyxy), np.array(error.true_xyxy)) <= 0.702
        elif error.type == "spurious":
            assert label.category == labels[boxes.index(label.xyxy)].category


def test_corrupt_repeats_for_its_seed_and_never_overwrites_its_input(tmp_path):
    labels = coco([{"id": i, "bbox": [4 * i, 9, 30, 30]} for i in range(40)], [{}, {"id": 8, "file_name": "b.jpg"}])
    write(tmp_path, {"l.json": labels})
    truths = [boxaudit.corrupt(tmp_path / "l.json", out=tmp_path / "out", seed=seed) for seed in (1, 1, 2)]
    assert truths[0] == truths[1] != truths[2]
    with pytest.raises(boxaudit.BoxauditError, match="write over"):
        boxaudit.corrupt(tmp_path / "out/noisy.json", out=tmp_path / "out")


def test_evaluate_compares_reports_and_plots_them_with_names_as_text(tmp_path, capsys):
    error = {"type": "missing", "image": "a", "bbox": [0, 0, 9, 9]}
    hit, miss = error | {"score": 1}, error | {"bbox": [50, 0, 9, 9], "score": 0.5}
    reports = {"a.json": {"method": "<b>&", "proposals": [hit, miss]}, "b.json": {"method": "x", "proposals": [miss]}}
    write(tmp_path, reports | {"truth.json": {"errors": [error], "labels": 9}})
    paths = [str(tmp_path / name) for name in reports]
    assert main(["evaluate", *paths, "--truth", str(tmp_path / "truth.json"), "--out", str(tmp_path)]) == 0
    figures = json.loads((tmp_path / "evaluation.json").read_text())["methods"]
    assert [(f["all"]["auroc"], f["all"]["ap"]) for f in figures.values()] == [(1, 1), (0, 0), (0.5, 0.1)]
    assert "| missing     | naive " in capsys.readouterr().out
    for plot in ("roc.svg", "precision-recall.svg"):
        assert "<b>&" in "".join(ElementTree.parse(tmp_path / plot).getroot().itertext())


def test_the_baselines_and_thresholds_by_hand():
    xyxy = np.array([[0.0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10]])
    p = np.array([[0.9, 0.05, 0.05], [0.1, 0.7, 0.2], [0.4, 0.2, 0.4], [0.15, 0.05, 0.8]])
    view, labels = MatchedView((99, 99), xyxy, p, np.zeros((4, 1))), Targets(xyxy[:2], np.array([0, 0]))

    def scores(method):
        boxes, values = method(view, labels, PAPER_THRESHOLDS)
        return dict(zip(boxes.xyxy[:, 0].tolist(), values.tolist(), strict=True))

    assert scores(baselines.by_detection_score) == pytest.approx({20: 0.7, 40: 0.4, 0: 0})
    assert scores(baselines.by_entropy) == pytest.approx({20 * i: -(p[i] * np.log(p[i])).sum() for i in range(3)})
    assert scores(baselines.by_probability_differential) == pytest.approx({20: 0.8, 0: 0.075})
    kept = (loss.inspect_losses(view, labels, Thresholds(*given)) for given in ((), (0.1,), (0.1, 0.5)))
    assert [len(boxes) for boxes in kept] == [3, 4, 2]


INK = np.zeros((10, 28, 28), np.uint8)
INK[:, 4:24, 10:18] = 255
CLASSES = np.arange(10, dtype=np.uint8)


def idx(values):
    return bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape) + values.tobytes()


def test_glyph_files_of_every_kind_read_alike(tmp_path):
    (tmp_path / "t-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(INK)))
    (tmp_path / "t-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(CLASSES)))
    flat = INK.reshape(10, -1)
    np.savetxt(tmp_path / "last.csv.gz", np.column_stack([flat, CLASSES]), "%d", ",")
    np.savetxt(tmp_path / "first.csv", np.column_stack([CLASSES, flat]), "%d", ",", header="label,pixel0", comments="")
    np.savetxt(
        tmp_path / "emnist-x-test.csv", np.column_stack([CLASSES, INK.transpose(0, 2, 1).reshape(10, -1)]), "%d", ","
    )
    np.savez(tmp_path / "on-white.npz", images=1 - INK / 255, labels=CLASSES)
    for name in ("t-images-idx3-ubyte.gz", "last.csv.gz", "first.csv", "emnist-x-test.csv", "on-white.npz"):
        glyphs = read_glyphs(tmp_path / name)
        assert (glyphs.ink == INK).all() and "".join(glyphs.names) == "0123456789"
    with pytest.raises(boxaudit.DatasetError, match="one label for each"):
        read_glyphs(tmp_path / "t-labels-idx1-ubyte.gz")


def test_drawn_glyphs_fill_their_boxes_and_no_split_shares_one(tmp_path):
    np.savez(tmp_path / "glyphs.npz", images=INK, labels=CLASSES)
    (tmp_path / "photos").mkdir()
    for shade in (20, 230):
        Image.new("L", (500, 400), shade).save(tmp_path / f"photos/{shade}.png")
    boxaudit.emnist_det(tmp_path / "glyphs.npz", tmp_path / "photos", out=tmp_path / "out", train=12, test=6)
    train, test = (read_dataset(tmp_path / "out", split=split).samples for split in ("train", "test"))
    assert not {one.category for s in train for one in s.labels} & {one.category for s in test for one in s.labels}
    for sample in (*train, *test):
        pixels, boxes = np.asarray(Image.open(sample.path), float), geometry.stack(one.xyxy for one in sample.labels)
        inked = np.abs(pixels - np.median(pixels)).max(2) > 25
        assert 1 <= len(boxes) <= 8 and all(20 <= side <= 100 for side in geometry.sizes(boxes).max(1))
        assert all(inked[y1:y2, x1:x2].mean() > 0.8 for x1, y1, x2, y2 in boxes.astype(int))
        assert inked.sum() < 1.25 * geometry.area(boxes).sum()
