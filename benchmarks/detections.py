"""A fitted model's plain detections, each from the head that did not train on the image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from boxaudit_core import rules
from boxaudit_core.records import Dataset, Sample
from boxaudit_core.runtime import hashing
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import ImageRef, RoIPredictions
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.model.model import Model
from boxaudit_engine.model.quality import class_quality


@dataclass(frozen=True)
class ImageDetections:
    sample: Sample
    labelling: Labelling
    predictions: RoIPredictions


@dataclass(frozen=True)
class Detections:
    """The class indices of the labels and of the predictions point into `classes`."""

    images: list[ImageDetections]
    classes: list[str]


def out_of_fold(model_folder: Path, dataset: Dataset) -> Detections:
    model = Model.load(model_folder, DiskCache())
    class_indices = {quality.name: index for index, quality in enumerate(model.info.classes)}
    images = []
    for sample in dataset.samples:
        data = sample.path.read_bytes()
        digest = hashing.digest(data)
        fold = model.folds.fold_of(sample.name, data, digest)
        view = model.detector.view(ImageRef(sample.name, data, digest, sample.size_wh), fold)
        usable, _ = rules.screen(sample.labels, sample.size_wh, sample.name)
        labelling = Labelling.of(sample.labels, usable, class_indices, sample.size_wh)
        images.append(ImageDetections(sample, labelling, view.detections))
    return Detections(images, list(class_indices))


def mean_ap(detections: Detections, min_iou: float) -> float:
    """The detector's mAP against the images' labels."""
    pairs = [(image.predictions, image.labelling.targets) for image in detections.images]
    # Despite its name, `ap50` is the AP at whichever IoU was asked for.
    return float(np.mean([quality.ap50 for quality in class_quality(pairs, detections.classes, min_iou)]))
