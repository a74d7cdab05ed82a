import numpy as np
import pytest

from boxaudit_core.records import ClassQuality
from boxaudit_engine.exemplars import index
from boxaudit_engine.exemplars.index import ExemplarIndex, Exemplars
from boxaudit_engine.model.quality import with_recognised_classes


def clusters(counts, seed=0, spread=0.15):
    """Labels of each class, scattered around a direction of its own."""
    rng = np.random.default_rng(seed)
    classes = np.repeat(np.arange(len(counts)), counts)
    appearance = np.eye(32)[classes] + rng.normal(0, spread, (len(classes), 32))
    appearance /= np.linalg.norm(appearance, axis=1, keepdims=True)
    return Exemplars(appearance.astype(np.float32), classes, np.arange(len(classes)) % 3)


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_is_recognised_beside_a_common_one(seed):
    built = ExemplarIndex.build(clusters([900, 60, 12], seed), classes=3, folds=3, seed=0)
    unseen = clusters([30, 30, 30], seed + 10)

    predicted = built.vote(unseen.appearance, fold=0).log_probabilities.argmax(1)

    for category in range(3):
        assert np.mean(predicted[unseen.classes == category] == category) >= 0.8


def test_a_box_is_never_compared_with_its_own_fold():
    labels = clusters([60, 60])
    relabelled = Exemplars(
        labels.appearance, np.where(labels.folds == 0, 1 - labels.classes, labels.classes), labels.folds
    )
    queries = labels.appearance[labels.folds == 0]

    before, after = (ExemplarIndex.build(one, 2, 3, seed=0).vote(queries, fold=0) for one in (labels, relabelled))

    np.testing.assert_allclose(before.log_probabilities, after.log_probabilities, atol=1e-4)
    assert before.similarity.max() < 0.99


def test_the_index_is_bounded_and_keeps_rare_classes_whole(monkeypatch):
    monkeypatch.setattr(index, "MAX_PER_CLASS", 100)
    labels = clusters([500, 300, 7])
    assert ExemplarIndex.build(labels, 4, 3, seed=0).class_counts.tolist() == [100, 100, 7, 0]

    monkeypatch.setattr(index, "MAX_EXEMPLARS", 67)
    assert ExemplarIndex.build(labels, 4, 3, seed=0).class_counts.tolist() == [30, 30, 7, 0]


def test_the_index_abstains_on_a_class_that_it_has_never_seen():
    built = ExemplarIndex.build(clusters([60, 60]), classes=3, folds=3, seed=0)
    votes = built.vote(clusters([2]).appearance, fold=0).abstaining(np.array([1, 2])).log_probabilities

    assert votes[0, 1] < votes[0, 0] - 3
    assert votes[1, 2] == votes[1, 0]


def test_no_boxes_and_no_exemplars_are_ordinary():
    labels = clusters([9])
    built = ExemplarIndex.build(Exemplars(labels.appearance, labels.classes, labels.folds * 0), 2, 3, seed=0)

    assert built.vote(labels.appearance[:0], fold=1).similarity.shape == (0, 2)
    assert not built.vote(labels.appearance, fold=0).similarity.any()


def test_a_class_is_checked_if_the_exemplars_can_tell_it_from_the_others():
    labels = clusters([300, 20, 3])
    # A fourth class that looks just like the first.
    classes = np.where((labels.classes == 0) & (np.arange(len(labels)) % 20 == 0), 3, labels.classes)
    built = ExemplarIndex.build(Exemplars(labels.appearance, classes, labels.folds), 4, 3, seed=0)
    undetected = [ClassQuality(name, 0, 0.0, False) for name in ("common", "rare", "too few", "lookalike")]

    checked = [one.name for one in with_recognised_classes(undetected, built) if one.checked]

    assert "rare" in checked and not {"too few", "lookalike"} & {*checked}
