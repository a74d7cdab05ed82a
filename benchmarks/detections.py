"""A fitted model's plain detections, each from the head that did not train on the image."""

from pathlib import Path

from boxaudit_core import rules
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime import hashing
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import ImageRef, RoIPredictions
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.model.model import Model


def out_of_fold(folder: Path, dataset: Dataset) -> tuple[list[tuple[Sample, Labelling, RoIPredictions]], list[str]]:
    """Each image with its labels and detections, and the names of the classes."""
    model, images = Model.load(folder, DiskCache()), []
    classes = {known.name: index for index, known in enumerate(model.info.classes)}
    for sample in dataset.samples:
        data = sample.path.read_bytes()
        digest, usable = hashing.digest(data), rules.screen(sample.labels, sample.size_wh, sample.name)[0]
        fold = model.folds.fold_of(sample.name, data, digest)
        view = model.detector.view(ImageRef(sample.name, data, digest, sample.size_wh), fold)
        images.append((sample, Labelling.of(sample.labels, usable, classes, sample.size_wh), view.detections))
    return images, list(classes)
