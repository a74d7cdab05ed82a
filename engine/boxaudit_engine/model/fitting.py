"""From a dataset's own noisy labels to a model that can judge every one of its images."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.duplicates.fingerprints import Fingerprint, fingerprint_all
from boxaudit_core.errors import DatasetError, ImageError
from boxaudit_core.geometry import Array
from boxaudit_core.records import ClassQuality, Dataset, ModelInfo, Sample
from boxaudit_core.runtime.progress import QUIET, Progress
from boxaudit_engine.backbones.canvas import Canvas
from boxaudit_engine.backbones.spec import DEFAULT
from boxaudit_engine.cache import MAX_BYTES, DiskCache
from boxaudit_engine.detectors.kinds import KINDS
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.evidence import Detector, ImageRef
from boxaudit_engine.labelling import Example, Labelling
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.model import augmentation, folds
from boxaudit_engine.model.calibrating import Calibration, calibrate, error_rate
from boxaudit_engine.model.closer_look import with_closer_look
from boxaudit_engine.model.folder import identity
from boxaudit_engine.model.model import Model

# The least that a fit needs: usable labels, and images that have some.
MIN_LABELS = 50
MIN_IMAGES = 20
# A fit draws at most this many images, and fewer on a large canvas, so that their features fit the cache.
MAX_IMAGES = 1500
MAX_CELLS = 2_000_000
# The labels of more images, up to this many cells in all, are only added to the exemplar index.
MAX_EXEMPLAR_CELLS = 3_500_000
# In a sample, the nth image with no labels is drawn along with each class's (n times this)th image.
BACKGROUND_INTERVAL = 10
UNCALIBRATED = "Scores are uncalibrated: they rank the suspects, but are not probabilities."


def fit(dataset: Dataset, *, seed: int = 0, group_by: str | None = None, progress: Progress = QUIET) -> Model:
    """Fit a detector on the dataset's labels, and then a scorer on its out-of-fold outputs."""
    # Imported here, since it needs torch and the rest of this module does not.
    from boxaudit_engine.detectors.fitted.detector import FittedDetector

    samples, fingerprints, _ = fingerprint_all(dataset.samples, progress)
    used_classes = {label.category for sample in samples for label in sample.labels}
    classes = [name for name in dataset.classes if name in used_classes]
    images, labellings = _labelled_images(samples, [image.digest for image in fingerprints], classes)
    _require_enough(labellings, dataset)

    class_counts = _class_counts(labellings, len(classes))
    image_folds, warnings = folds.assign(fingerprints, class_counts, group_by, seed)
    warnings += augmentation.warnings(fingerprints, [image.content for image in images])
    examples = list(map(Example, images, labellings, image_folds.of_image.tolist()))
    canvas = _choose_canvas(examples)
    cells_per_image = np.mean([canvas.side_for(image.size_wh) ** 2 for image in images])
    training_rows = bounded_sample(class_counts, min(MAX_IMAGES, int(MAX_CELLS / cells_per_image)), seed)
    exemplar_rows = bounded_sample(class_counts, int(MAX_EXEMPLAR_CELLS / cells_per_image), seed)
    more_exemplars = [examples[index] for index in np.setdiff1d(exemplar_rows, training_rows)]
    examples = [examples[index] for index in training_rows]

    # The heads are cached until the scorer is fitted too, so that a fit that was stopped need not train them again.
    cache = DiskCache()
    training_data = [(example.image.digest, example.fold, example.labelling.digest()) for example in examples]
    checkpoint = identity(training_data, canvas, classes, seed)
    weights = cache.get(checkpoint, dict) if checkpoint in cache else None
    if weights:
        progress.say("Going on from a fit that was stopped: its heads are trained.")
        settings = {**asdict(canvas), "backbones": DEFAULT.to_json()}
        detector = FittedDetector.from_stored(settings, weights, classes, cache)
    else:
        detector = FittedDetector.fit(examples, canvas, len(classes), folds.FOLDS, seed, cache, progress)
        cache.put(checkpoint, detector.weights())
    calibration = calibrate(detector, examples, classes, seed, progress, more_exemplars=more_exemplars)
    detector = with_closer_look(detector, canvas, calibration.scorer, examples, seed, progress)
    rate = error_rate(detector, calibration, examples, progress)
    cache.drop(checkpoint)

    info = _info("fitted", calibration, rate, len(examples), seed, warnings)
    return Model(info, detector, image_folds, calibration.scorer)


def adopt(
    detector: OutsideDetector,
    dataset: Dataset | None,
    *,
    seed: int = 0,
    group_by: str | None = None,
    progress: Progress = QUIET,
) -> Model:
    """Fit a scorer for the user's own detector. With no dataset, or too small a one, the model is uncalibrated."""
    if dataset is None:
        return _uncalibrated(detector, f"{UNCALIBRATED} `boxaudit fit` calibrates them on a dataset.")
    fingerprints: list[Fingerprint] = []
    if KINDS[detector.kind].needs_images:
        samples, fingerprints, _ = fingerprint_all(dataset.samples, progress)
        digests = [image.digest for image in fingerprints]
    else:
        samples, digests = _identified_by_name(detector, dataset.samples)
    images, labellings = _labelled_images(samples, digests, dataset.classes)
    shortfall = _shortfall(labellings)
    if shortfall:
        return _uncalibrated(detector, f"{UNCALIBRATED} The dataset is too small: {shortfall}.")

    class_counts = _class_counts(labellings, len(dataset.classes))
    if fingerprints:
        image_folds, _ = folds.assign(fingerprints, class_counts, group_by, seed)
        fold_of_image = image_folds.of_image.tolist()
    else:
        image_folds = folds.NO_FOLDS
        fold_of_image = [folds.by_hash(digest) for digest in digests]
    examples = list(map(Example, images, labellings, fold_of_image))
    # The cache holds features in half precision, so it has room for twice the views' bytes. Fill three quarters.
    images_that_fit = MAX_BYTES * 3 // 2 // detector.view(images[0], 0).nbytes
    sample = bounded_sample(class_counts, min(MAX_IMAGES, images_that_fit), seed)
    examples = [examples[index] for index in sample]

    calibration = calibrate(detector, examples, dataset.classes, seed, progress, known=detector.classes.known)
    rate = error_rate(detector, calibration, examples, progress)
    info = _info(detector.kind, calibration, rate, len(examples), seed, detector.warnings)
    return Model(info, detector, image_folds, calibration.scorer)


def bounded_sample(class_counts: Array, limit: int, seed: int) -> Array:
    """The indices of up to `limit` images. Classes take turns to draw one of theirs, so that rare ones are kept."""
    order = np.random.default_rng(seed).permutation(len(class_counts))
    has_class = class_counts[order] > 0
    # An image's turn is the earliest at which one of its classes draws it.
    turn = np.where(has_class, has_class.cumsum(0), len(order)).min(1)
    is_background = ~has_class.any(1)
    turn[is_background] = BACKGROUND_INTERVAL * np.arange(1, is_background.sum() + 1)
    drawn = np.argsort(turn, kind="stable")[:limit]
    return np.sort(order[drawn])


def _choose_canvas(examples: Sequence[Example]) -> Canvas:
    targets = [example.labelling.targets for example in examples]
    object_areas = np.concatenate([geometry.area(image_targets.xyxy) for image_targets in targets])
    image_areas = np.repeat([np.prod(example.image.size_wh) for example in examples], list(map(len, targets)))
    return Canvas.choose(np.sqrt(object_areas), np.sqrt(image_areas))


def _info(
    kind: str, calibration: Calibration, rate: float, images: int, seed: int, warnings: Sequence[str]
) -> ModelInfo:
    return ModelInfo(
        detector=kind,
        classes=calibration.quality,
        folds=folds.FOLDS,
        images=images,
        seed=seed,
        warnings=tuple(warnings),
        error_rate=rate,
    )


def _uncalibrated(detector: OutsideDetector, warning: str) -> Model:
    classes = tuple(
        ClassQuality(name, labels=0, ap50=None, checked=known)
        for name, known in zip(detector.classes.ours, detector.classes.known.tolist(), strict=True)
    )
    info = ModelInfo(
        detector=detector.kind,
        classes=classes,
        folds=folds.FOLDS,
        images=0,
        seed=0,
        warnings=(*detector.warnings, warning),
        calibrated=False,
    )
    return Model(info, detector, folds.NO_FOLDS, Scorer.uncalibrated(len(classes)))


def _identified_by_name(detector: Detector, samples: Sequence[Sample]) -> tuple[list[Sample], list[str]]:
    """The samples that a detector which needs no images can run on, and their digests."""
    covered = []
    digests = []
    for sample in samples:
        with suppress(ImageError):
            digests.append(detector.identify(sample.name, b"").digest)
            covered.append(sample)
    return covered, digests


def _labelled_images(
    samples: Sequence[Sample], digests: Sequence[str], classes: Sequence[str]
) -> tuple[list[ImageRef], list[Labelling]]:
    class_index = {name: index for index, name in enumerate(classes)}
    images = []
    labellings = []
    for sample, digest in zip(samples, digests, strict=True):
        if sample.size_wh:
            usable, _ = rules.screen(sample.labels, sample.size_wh, sample.name)
            images.append(ImageRef(sample.name, sample.path or b"", digest, sample.size_wh))
            labellings.append(Labelling.of(sample.labels, usable, class_index, sample.size_wh))
    return images, labellings


def _class_counts(labellings: Sequence[Labelling], classes: int) -> Array:
    """(images, classes)."""
    return np.array([np.bincount(labelling.targets.classes, minlength=classes) for labelling in labellings])


def _shortfall(labellings: Sequence[Labelling]) -> str | None:
    """Why these labels are too few to fit on, or None if they are enough."""
    labels = sum(len(labelling.targets) for labelling in labellings)
    images = sum(len(labelling.targets) > 0 for labelling in labellings)
    if images >= MIN_IMAGES and labels >= MIN_LABELS:
        return None
    return f"it has {labels} usable labels on {images} images, and fitting needs {MIN_LABELS} on {MIN_IMAGES}"


def _require_enough(labellings: Sequence[Labelling], dataset: Dataset) -> None:
    """`labellings` has an entry for each image that could be read."""
    shortfall = _shortfall(labellings)
    if not shortfall:
        return
    if len(labellings) < len(dataset.samples) / 2:
        raise DatasetError(
            f"Only {len(labellings)} of {len(dataset.samples)} images could be found and read. "
            "Name their folder with --images; `boxaudit describe` lists what is wrong with each."
        )
    raise DatasetError(
        f"The dataset is too small to fit on: {shortfall}. Bring a detector with --model or --predictions, such as "
        "--model facebook/detr-resnet-50 for everyday objects, or use `boxaudit describe` for the rule checks."
    )
