"""From a dataset's own noisy labels to a model that can judge every one of its images."""

from collections.abc import Iterator, Sequence

import numpy as np

from boxaudit_core import rules
from boxaudit_core.duplicates import fingerprints
from boxaudit_core.errors import DatasetError
from boxaudit_core.geometry import Array
from boxaudit_core.records import ClassQuality, Dataset, ModelInfo, Sample
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_engine.cache import MAX_BYTES, DiskCache
from boxaudit_engine.detectors.recorded import RecordedDetector
from boxaudit_engine.evidence import Detector, ImageRef, OutsideDetector, View
from boxaudit_engine.labelling import Example, Labelling
from boxaudit_engine.methods.calibrated.calibration import learn
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.methods.calibrated.synthetic_errors import rehearse, sure_detections, survey
from boxaudit_engine.model import augmentation, folds
from boxaudit_engine.model.folder import identity
from boxaudit_engine.model.model import Model
from boxaudit_engine.model.quality import class_quality

MIN_IMAGES, MIN_LABELS = 20, 50
# Fitting draws at most this many images, and fewer if they are large, so that their features fit the cache.
MAX_IMAGES, MAX_CELLS = 1500, 2_000_000
UNCALIBRATED = "Scores are uncalibrated: they rank the suspects, but are not probabilities."


def fit(dataset: Dataset, *, seed: int = 0, group_by: str | None = None, progress: Progress = QUIET) -> Model:
    """Fits a detector, and then its scorer."""
    from boxaudit_engine.detectors.fitted.detector import FittedDetector, canvas_side

    samples, prints, _ = fingerprints.fingerprint_all(dataset.samples, progress)
    used = {label.category for sample in samples for label in sample.labels}
    classes = [name for name in dataset.classes if name in used]
    subjects, labellings = _labelled(samples, [seen.digest for seen in prints], classes)
    if lack := _lack(labellings):
        _require_images(len(samples), dataset)
        raise DatasetError(
            f"The dataset is too small to fit on: {lack}. Bring a detector with --model or --predictions, such as "
            "--model facebook/detr-resnet-50 for everyday objects, or use `boxaudit describe` for the rule checks."
        )
    counts = _class_counts(labellings, len(classes))
    assigned, warnings = folds.assign(prints, counts, group_by, seed)
    warnings += augmentation.warnings(prints, [subject.content for subject in subjects])
    examples = list(map(Example, subjects, labellings, assigned.of_image.tolist()))
    side = canvas_side(examples)
    examples = [examples[index] for index in bounded_sample(counts, min(MAX_IMAGES, MAX_CELLS // side**2), seed)]
    # The heads are kept until they have their scorer, so that a fit that was stopped need not train them again.
    taught = [(e.subject.digest, e.fold, e.labelling.digest()) for e in examples]
    cache, key = DiskCache(), identity(taught, side, classes, seed)
    if key in cache and (weights := cache.get(key, dict)):
        progress.say("Going on from a fit that was stopped: its heads are trained.")
        detector = FittedDetector.from_weights(weights, side, len(classes), folds.FOLDS, cache)
    else:
        detector = FittedDetector.fit(examples, side, len(classes), seed, cache, progress)
        cache.put(key, detector.weights())
    quality, scorer, error_rate = calibrate(detector, examples, classes, None, seed, progress)
    cache.drop(key)
    info = ModelInfo("fitted", quality, folds.FOLDS, len(examples), seed, tuple(warnings), error_rate=error_rate)
    return Model(info, detector, assigned, scorer)


def adopt(
    detector: OutsideDetector,
    dataset: Dataset | None,
    *,
    seed: int = 0,
    group_by: str | None = None,
    progress: Progress = QUIET,
) -> Model:
    """Fits a scorer for the user's own detector. With no dataset, or too small a one, it stays uncalibrated."""
    if dataset is None:
        return _uncalibrated(detector, f"{UNCALIBRATED} `boxaudit fit` calibrates them on a dataset.")
    if isinstance(detector, RecordedDetector):
        samples, prints = (
            [sample for sample in dataset.samples if detector.covers(sample.name)],
            list[fingerprints.Fingerprint](),
        )
        digests = [detector.subject(sample.name).digest for sample in samples]
    else:
        samples, prints, _ = fingerprints.fingerprint_all(dataset.samples, progress)
        digests = [seen.digest for seen in prints]
    subjects, labellings = _labelled(samples, digests, dataset.classes)
    if lack := _lack(labellings):
        return _uncalibrated(detector, f"{UNCALIBRATED} The dataset is too small: {lack}.")
    counts, assigned = _class_counts(labellings, len(dataset.classes)), folds.NO_FOLDS
    if prints:
        assigned, _ = folds.assign(prints, counts, group_by, seed)
    of_image = assigned.of_image.tolist() if prints else map(folds.by_hash, digests)
    examples = list(map(Example, subjects, labellings, of_image))
    # The cache holds features in half precision.
    room = MAX_BYTES * 3 // 2 // detector.view(subjects[0], 0).nbytes
    examples = [examples[index] for index in bounded_sample(counts, min(MAX_IMAGES, room), seed)]
    quality, scorer, rate = calibrate(detector, examples, dataset.classes, detector.classes.known, seed, progress)
    info = ModelInfo(
        detector.kind, quality, folds.FOLDS, len(examples), seed, tuple(detector.warnings), error_rate=rate
    )
    return Model(info, detector, assigned, scorer)


def _uncalibrated(detector: OutsideDetector, warning: str) -> Model:
    known = zip(detector.classes.ours, detector.classes.known.tolist(), strict=True)
    classes = tuple(ClassQuality(name, 0, None, checked) for name, checked in known)
    info = ModelInfo(detector.kind, classes, folds.FOLDS, 0, 0, (*detector.warnings, warning), calibrated=False)
    return Model(info, detector, folds.NO_FOLDS, Scorer.uncalibrated(len(classes)))


def _labelled(
    samples: Sequence[Sample], digests: Sequence[str], classes: Sequence[str]
) -> tuple[list[ImageRef], list[Labelling]]:
    index, subjects, labellings = {name: i for i, name in enumerate(classes)}, [], []
    for sample, digest in zip(samples, digests, strict=True):
        if size_wh := sample.size_wh:
            subjects.append(ImageRef(sample.name, sample.path or b"", digest, size_wh))
            labellings.append(Labelling.of(sample.labels, rules.screen(sample.labels, size_wh, "")[0], index, size_wh))
    return subjects, labellings


def _class_counts(labellings: Sequence[Labelling], classes: int) -> Array:
    return np.array([np.bincount(labels.targets.classes, minlength=classes) for labels in labellings])


def calibrate(
    detector: Detector,
    examples: Sequence[Example],
    classes: Sequence[str],
    known: Array | None,
    seed: int,
    progress: Progress,
) -> tuple[tuple[ClassQuality, ...], Scorer, float]:
    """The classes' quality, the scorer and the labels' error rate.

    Each image is seen here as an audit sees it: by the head that did not train on it.
    """

    def views(doing: str) -> Iterator[tuple[View, Example]]:
        return ((detector.view(e.subject, e.fold), e) for e in progress.over(examples, doing))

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
    population, facts = survey([(e.labelling.targets, e.subject.size_wh) for e in examples], sure, quality)
    images = ((view, e.labelling.judging(checked), e.fold) for view, e in views("Calibrating"))
    labels, unclaimed, error_rate = learn(rehearse(images, len(examples), population, facts, seed), folds.FOLDS, seed)
    return quality, Scorer(facts, labels, unclaimed), error_rate


def bounded_sample(class_counts: Array, limit: int, seed: int) -> Array:
    """Up to `limit` images. Classes take turns to draw one of theirs, so that rare ones are kept."""
    order = np.random.default_rng(seed).permutation(len(class_counts))
    present = class_counts[order] > 0
    turn = np.where(present, present.cumsum(0), len(order)).min(1)
    # Images with no labels get a turn too, but seldom: they teach little.
    empty = ~present.any(1)
    turn[empty] = 10 * np.arange(1, empty.sum() + 1)
    return np.sort(order[np.argsort(turn, kind="stable")[:limit]])


def _lack(labellings: Sequence[Labelling]) -> str | None:
    images, labels = (sum(len(one.targets) > 0 for one in labellings), sum(len(one.targets) for one in labellings))
    if images >= MIN_IMAGES and labels >= MIN_LABELS:
        return None
    return f"it has {labels} usable labels on {images} images, and fitting needs {MIN_LABELS} on {MIN_IMAGES}"


def _require_images(readable: int, dataset: Dataset) -> None:
    if readable < len(dataset.samples) / 2:
        raise DatasetError(
            f"Only {readable} of {len(dataset.samples)} images could be found and read. "
            "Name their folder with --images; `boxaudit describe` lists what is wrong with each."
        )
