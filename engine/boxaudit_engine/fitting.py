"""From a dataset's own noisy labels to a model that can judge every one of its images."""

from collections.abc import Iterator, Sequence

import numpy as np

from boxaudit_core import rules
from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array
from boxaudit_core.groups import fingerprint_all
from boxaudit_core.progress import QUIET, Progress
from boxaudit_core.records import ClassQuality, Dataset, ModelInfo
from boxaudit_engine import augmentation, folds
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted.detector import FittedDetector, canvas_side
from boxaudit_engine.detectors.pretrained import PretrainedDetector
from boxaudit_engine.evidence import Detector, View
from boxaudit_engine.labelling import Example, Labelling
from boxaudit_engine.model import Model
from boxaudit_engine.quality import class_quality
from boxaudit_engine.scorer.calibration import learn
from boxaudit_engine.scorer.rehearsal import rehearse, sure_detections, survey
from boxaudit_engine.scorer.scorer import Scorer

MIN_IMAGES, MIN_LABELS = 20, 50
# Fitting draws at most this many images, and fewer if they are large, so that their features fit the cache.
MAX_IMAGES, MAX_CELLS = 1500, 2_000_000


def fit(
    dataset: Dataset,
    *,
    source: str | None = None,
    seed: int = 0,
    group_by: str | None = None,
    progress: Progress = QUIET,
) -> Model:
    """With `source`, a pretrained detector's name or folder, only the scorer is fitted."""
    pretrained = PretrainedDetector(source, dataset.classes, DiskCache()) if source else None
    samples, prints, _ = fingerprint_all(dataset.samples, progress)
    used = set(dataset.classes) if source else {label.category for sample in samples for label in sample.labels}
    classes = {name: index for index, name in enumerate(name for name in dataset.classes if name in used)}
    sized = [(sample, sample.path, sample.size_wh) for sample in samples if sample.path and sample.size_wh]
    labellings = [
        Labelling.of(sample.labels, rules.screen(sample.labels, size_wh, sample.name)[0], classes, size_wh)
        for sample, _, size_wh in sized
    ]
    _require_enough(labellings, len(dataset.samples))
    counts = np.array([np.bincount(labels.targets.classes, minlength=len(classes)) for labels in labellings])
    assigned, warnings = folds.assign(prints, counts, group_by, seed)
    examples = [
        Example(path, seen.digest, size_wh, labelling, fold)
        for (_, path, size_wh), seen, labelling, fold in zip(
            sized, prints, labellings, assigned.of_image.tolist(), strict=True
        )
    ]
    warnings += augmentation.warnings(prints, [example.path for example in examples])
    detector: Detector
    if pretrained:
        examples, detector = [examples[index] for index in bounded_sample(counts, MAX_IMAGES, seed)], pretrained
    else:
        side = canvas_side(examples)
        examples = [examples[index] for index in bounded_sample(counts, min(MAX_IMAGES, MAX_CELLS // side**2), seed)]
        detector = FittedDetector.fit(examples, side, len(classes), seed, DiskCache(), progress)
    quality, scorer = calibrate(
        detector, examples, list(classes), pretrained.known if pretrained else None, seed, progress
    )
    info = ModelInfo("transformers" if source else "fitted", quality, folds.FOLDS, len(examples), seed, tuple(warnings))
    return Model(info, detector, assigned, scorer)


def calibrate(
    detector: Detector,
    examples: Sequence[Example],
    classes: Sequence[str],
    known: Array | None,
    seed: int,
    progress: Progress,
) -> tuple[tuple[ClassQuality, ...], Scorer]:
    """Each image is seen here as an audit sees it: by the head that did not train on it."""

    def views(doing: str) -> Iterator[tuple[View, Example]]:
        return ((detector.view(e.path, e.digest, e.size_wh, e.fold), e) for e in progress.over(examples, doing))

    seen, sure = [], []
    for view, example in views("Measuring quality"):
        seen.append((view.detections, example.labelling.targets))
        sure.append(sure_detections(view))
    quality = class_quality(seen, classes, known=known)
    checked = np.flatnonzero([one.checked for one in quality])
    if not len(checked):
        raise DatasetError(
            "The detector finds no class where its labels are. They may not lie on their objects (other "
            "images, other units), or be too few. `boxaudit describe` runs the checks that need no model."
        )
    population, facts = survey([(e.labelling.targets, e.size_wh) for e in examples], sure, quality)
    images = ((view, e.labelling.judging(checked), e.fold) for view, e in views("Calibrating"))
    return quality, Scorer(facts, *learn(rehearse(images, len(examples), population, facts, seed), folds.FOLDS, seed))


def bounded_sample(class_counts: Array, limit: int, seed: int) -> Array:
    """Up to `limit` images. Classes take turns to draw one of theirs, so that rare ones are kept."""
    order = np.random.default_rng(seed).permutation(len(class_counts))
    present = class_counts[order] > 0
    turn = np.where(present, present.cumsum(0), len(order)).min(1)
    # Images with no labels get a turn too, but seldom: they teach little.
    empty = ~present.any(1)
    turn[empty] = 10 * np.arange(1, empty.sum() + 1)
    return np.sort(order[np.argsort(turn, kind="stable")[:limit]])


def _require_enough(labellings: Sequence[Labelling], listed: int) -> None:
    images, labels = (sum(len(one.targets) > 0 for one in labellings), sum(len(one.targets) for one in labellings))
    if images >= MIN_IMAGES and labels >= MIN_LABELS:
        return
    if len(labellings) < listed / 2:
        raise DatasetError(
            f"Only {len(labellings)} of {listed} images could be found and read. "
            "Name their folder with --images; `boxaudit describe` lists what is wrong with each."
        )
    raise DatasetError(
        f"The dataset is too small to fit on: it has {labels} usable labels on {images} images, and fitting needs "
        f"{MIN_LABELS} on {MIN_IMAGES}. Use --model with a model that `boxaudit fit` made from a larger dataset "
        "of these classes, or `boxaudit describe` for the checks that need no model."
    )
