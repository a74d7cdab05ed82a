"""Wrong classes that come together: which are named as a run, and what that does to their scores."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import boxaudit
from audits import proposal, report_with
from boxaudit import Run
from boxaudit.reports.ordering import ranked
from boxaudit.reports.report import write_report
from boxaudit_core.records import Dataset, Label, Sample, codec
from boxaudit_core.records.schemas import ReportSchema
from boxaudit_core.statistics.runs import pool_runs
from test_formats import write

IMAGES = 120
# Too low to stand out alone, and well above the score of a sound label.
MILD = 0.1
SEEDS = st.integers(0, 2**32 - 1)


def image(name, labels=3, tags=(), label_tags=()):
    """An image whose labels are all tea."""
    boxes = [(10 * index, 0, 10 * index + 8, 8) for index in range(labels)]
    teas = tuple(Label(index, "tea", box, tags=label_tags) for index, box in enumerate(boxes))
    return Sample(name, None, (10 * labels, 10), teas, tags=tags)


def frames():
    # The numbers are not padded, so frame10 comes before frame9 in the alphabet.
    return [image(f"frame{number}.jpg") for number in range(IMAGES)]


def dataset_of(samples):
    return Dataset("coco", ("tea", "coffee", "cocoa"), tuple(samples), (), {})


def suspects(samples, score, predicted="coffee"):
    """A proposal of another class for every label of the samples."""
    return [
        proposal(sample, position, predicted, score=score)
        for sample in samples
        for position in range(len(sample.labels))
    ]


def scattered(samples, rng, rate, lowest_score=0.001):
    """Suspects of two other classes, drawn independently of each other."""
    return [
        proposal(sample, position, str(rng.choice(["coffee", "cocoa"])), score=round(rng.uniform(lowest_score, 1), 6))
        for sample in samples
        for position in range(len(sample.labels))
        if rng.random() < rate
    ]


def pooled(samples, proposals):
    """The report before and after its runs are pooled. Their proposals are in the same order."""
    dataset = dataset_of(samples)
    report = report_with(dataset, proposals)
    return report, pool_runs(report, dataset)


def names(samples):
    return tuple(sample.name for sample in samples)


def test_a_stretch_of_mildly_suspect_labels_is_named_and_raised():
    samples = frames()
    stretch = samples[6:14]
    elsewhere = proposal(samples[70], 0, "coffee", score=MILD)
    other_type = proposal(samples[8], None, "tea", (0, 0, 5, 5), score=MILD)
    before, after = pooled(samples, [elsewhere, other_type, *suspects(stretch, MILD)])

    assert after.runs == (Run("tea", "coffee", "order", None, names(stretch), labels=24),)
    assert after.proposals[:2] == (elsewhere, other_type)
    for raised in after.proposals[2:]:
        assert raised.score > 0.8 and raised.suggestion.category == "coffee" and "run of 24" in raised.reason
    for old, new in zip(before.images, after.images, strict=True):
        assert new.score > 0.99 if new.image in names(stretch) else new == old


def test_two_stretches_are_two_runs_with_the_larger_first():
    samples = frames()
    _, after = pooled(samples, suspects(samples[10:15], 0.2, "cocoa") + suspects(samples[60:68], 0.2))
    assert [(run.predicted, run.images) for run in after.runs] == [
        ("coffee", names(samples[60:68])),
        ("cocoa", names(samples[10:15])),
    ]


def test_a_lone_certain_error_is_no_run_and_does_not_raise_its_neighbours():
    samples = frames()
    certain = [proposal(samples[number], 0, "coffee", score=0.999999) for number in (20, 90)]
    neighbours = suspects([samples[19], samples[21]], 0.005)
    before, after = pooled(samples, certain + neighbours)
    assert after == before


@given(seed=SEEDS, rate=st.floats(0.005, 0.1))
def test_scattered_errors_are_no_run(seed, rate):
    samples = [image(f"{number % 4}/{number}.jpg", tags=(("annotator", str(number % 5)),)) for number in range(IMAGES)]
    before, after = pooled(samples, scattered(samples, np.random.default_rng(seed), rate, lowest_score=0.5))
    assert after == before


@pytest.mark.parametrize("score", [0.02, MILD, 0.3, 0.6, 0.99])
def test_a_class_that_is_suspect_throughout_is_no_run(score):
    samples = frames()
    before, after = pooled(samples, suspects(samples, score))
    assert after == before


@pytest.mark.parametrize("score", [MILD, 0.3, 0.6, 0.99])
def test_a_small_class_that_is_suspect_throughout_is_no_run(score):
    teas = frames()[:20]
    cocoas = []
    for number in range(400):
        sample = image(f"other{number}.jpg")
        cocoas.append(replace(sample, labels=tuple(replace(label, category="cocoa") for label in sample.labels)))
    before, after = pooled(teas + cocoas, suspects(teas, score))
    assert after == before


def test_a_folder_is_named():
    samples = [image(f"{folder}/{number}.jpg") for folder in "abcdefgh" for number in range(15)]
    # Every other image, so that no stretch explains as many.
    wrong = samples[15:30:2]
    _, after = pooled(samples, suspects(wrong, 0.3))
    assert after.runs == (Run("tea", "coffee", "folder", "b", names(wrong), labels=24),)
    assert min(raised.score for raised in after.proposals) > 0.8


@pytest.mark.parametrize("tagged", ["tags", "label_tags"])
def test_an_annotator_is_named(tagged):
    annotators = [(("annotator", f"no. {number % 10}"),) for number in range(IMAGES)]
    samples = [image(f"{number}.jpg", **{tagged: tags}) for number, tags in enumerate(annotators)]
    wrong = samples[3::10]
    _, after = pooled(samples, suspects(wrong, MILD))
    assert after.runs == (Run("tea", "coffee", "tag annotator", "no. 3", names(wrong), labels=36),)
    assert min(raised.score for raised in after.proposals) > 0.8


def test_one_image_of_many_labels_is_a_run():
    samples = frames()
    samples[50] = image(samples[50].name, labels=30)
    _, after = pooled(samples, suspects([samples[50]], 0.2))
    assert after.runs == (Run("tea", "coffee", "order", None, (samples[50].name,), labels=30),)
    assert min(raised.score for raised in after.proposals) > 0.8


def test_scores_that_are_not_probabilities_are_left_alone():
    dataset = dataset_of(frames())
    report = replace(report_with(dataset, suspects(dataset.samples[6:14], MILD)), method="uncalibrated")
    assert pool_runs(report, dataset) == report


def stretch_among_scattered(samples, rng):
    """Suspects of all strengths in ten neighbouring images, and a few elsewhere."""
    start = int(rng.integers(len(samples) - 10))
    stretch = suspects(samples[start : start + 10], MILD)
    stretch = [replace(suspect, score=round(rng.uniform(0.02, 1), 6)) for suspect in stretch]
    return stretch + scattered(samples[:start] + samples[start + 10 :], rng, rate=0.03)


@given(seed=SEEDS)
def test_scores_never_fall_and_stay_probabilities(seed):
    samples = frames()
    before, after = pooled(samples, stretch_among_scattered(samples, np.random.default_rng(seed)))
    assert after.runs
    for old, new in zip(before.proposals + before.images, after.proposals + after.images, strict=True):
        assert old.image == new.image and old.score <= new.score <= 1


@given(seed=SEEDS)
def test_the_order_of_the_samples_and_the_proposals_does_not_matter(seed):
    rng = np.random.default_rng(seed)
    samples = frames()
    proposals = stretch_among_scattered(samples, rng)
    _, in_order = pooled(samples, proposals)
    rng.shuffle(samples)
    rng.shuffle(proposals)
    _, shuffled = pooled(samples, proposals)
    assert shuffled.runs == in_order.runs
    assert set(shuffled.proposals) == set(in_order.proposals)


def test_runs_and_ranges_survive_json(tmp_path):
    samples = [image(f"{number}.jpg", tags=(("batch", str(number % 10)),)) for number in range(IMAGES)]
    _, report = pooled(samples, suspects(samples[3::10], 0.2) + suspects(samples[54:62], 0.2, "cocoa"))
    report = ranked(report, dataset_of(samples))
    assert {run.by for run in report.runs} == {"order", "tag batch"}
    write_report(report, dataset_of(samples), tmp_path)
    document = json.loads((tmp_path / "report.json").read_text())

    assert codec.writer(ReportSchema())(report) == ReportSchema().dump(report)
    assert document["error_ranges"] == {name: list(ends) for name, ends in report.error_ranges.items()}
    assert boxaudit.read_report(tmp_path) == report
    assert ReportSchema().load(document).runs == report.runs

    del document["runs"], document["error_ranges"]
    write(tmp_path, {"report.json": document})
    assert boxaudit.read_report(tmp_path) == replace(report, runs=())


def labels_and_predictions(stuck_images):
    """COCO labels in which `stuck_images` hold dogs that are labelled as cats, and a good detector's results."""
    rng = np.random.default_rng(0)
    images = [{"id": id, "file_name": f"{id}.jpg", "width": 640, "height": 480} for id in range(IMAGES)]
    annotations = []
    results = []
    for image_id in range(IMAGES):
        for cell in rng.permutation(12)[:5].tolist():
            bbox = np.array([cell % 4 * 160, cell // 4 * 160, 0, 0]) + rng.uniform([5, 5, 40, 40], [40, 40, 110, 110])
            is_stuck = image_id in stuck_images
            true_class = 1 if is_stuck else int(rng.integers(3))
            label = {"image_id": image_id, "category_id": 0 if is_stuck else true_class, "bbox": bbox.tolist()}
            annotations.append(label | {"id": len(annotations)})
            detection = {"category_id": true_class, "bbox": rng.normal(bbox, 2).tolist(), "score": rng.uniform(0.6, 1)}
            results.append(label | detection)
    categories = [{"id": id, "name": name} for id, name in enumerate(["cat", "dog", "bird"])]
    return {"images": images, "annotations": annotations, "categories": categories}, results


def test_merged_shards_give_the_report_of_one_audit_when_a_run_spans_them(tmp_path):
    stuck_images = range(40, 46)
    labels, results = labels_and_predictions(stuck_images)
    data = write(tmp_path / "data", {"labels.json": labels})
    write(tmp_path, {"results.json": results})
    model = tmp_path / "model"
    boxaudit.fit(data, predictions=tmp_path / "results.json", out=model)

    whole = boxaudit.audit(data, model=model, out=tmp_path / "whole")
    assert whole.runs == (Run("cat", "dog", "order", None, tuple(f"{id}.jpg" for id in stuck_images), labels=30),)
    shards = [tmp_path / f"shard{index}" for index in range(3)]
    for index, folder in enumerate(shards):
        assert not boxaudit.audit(data, model=model, shard=f"{index}/3", out=folder).runs

    for name, order in (("forwards", shards), ("backwards", shards[::-1])):
        boxaudit.merge(order, out=tmp_path / name)
        for file in ("report.json", "report.html", "report.csv"):
            assert (tmp_path / name / file).read_bytes() == (tmp_path / "whole" / file).read_bytes(), file
