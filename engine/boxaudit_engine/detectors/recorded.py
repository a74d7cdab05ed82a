"""A detector made of predictions that were read from a file. It finds an image by name, and never opens it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.errors import ImageError, ModelError
from boxaudit_core.formats.predictions import Predictions, read_predictions
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset
from boxaudit_core.runtime import hashing
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.matched import MatchedView
from boxaudit_engine.detectors.outside import OutsideDetector
from boxaudit_engine.evidence import ImageRef, View

# Weaker predictions are dropped.
MIN_SCORE = 0.01
# A box's class scores are scaled to sum to at most this, so that background keeps a finite loss.
MAX_SCORE = 0.999
# Models list one box once for each class that it might be. Boxes that overlap this much are merged.
SAME_BOX_IOU = 0.85
# If more of the labelled images than this share have no prediction, the model was not run on them.
MAX_EMPTY_SHARE = 0.1

# The class numbering is checked on this many images, by the predictions of this score that have this IoU with a
# label. With fewer such pairs than the minimum, nothing is concluded.
_NUMBERING_IMAGES = 500
_NUMBERING_SCORE = 0.5
_NUMBERING_IOU = 0.7
_NUMBERING_MIN_PAIRS = 10


class RecordedDetector(OutsideDetector):
    kind = "predictions"
    key = ""

    def __init__(self, images: Sequence[str], arrays: dict[str, Array], classes: ClassMatch, strays: int = 0) -> None:
        """Image i has the size `sizes[i]`, and the rows `starts[i]:starts[i + 1]` of `xyxy`, `scores` and `classes`.

        Those are the keys of `arrays`. `strays` counts the predictions that were on no image of the dataset.
        """
        self._image_index = {name: index for index, name in enumerate(images)}
        self._arrays = arrays
        self.classes = classes
        self.warnings = [f"{strays:,} predictions are on images that the dataset lacks."] if strays else []

    @classmethod
    def from_options(
        cls, location: str, names_file: Path | None, dataset: Dataset | None, mapping: Mapping[str, str]
    ) -> "RecordedDetector":
        if dataset is None:
            raise ModelError("Predictions belong to a dataset. `boxaudit fit --predictions` makes a model of them.")
        predictions = read_predictions(Path(location), dataset, names_file)
        match = ClassMatch.of(predictions.names, dataset.classes, mapping)
        _require_same_numbering(predictions, match, dataset)
        covered = _covered_images(predictions, dataset)
        samples = [dataset.samples[index] for index in covered]

        classes = match.index[predictions.classes]
        rows = np.flatnonzero((predictions.scores >= MIN_SCORE) & (classes >= 0) & np.isin(predictions.images, covered))
        # By image, and within an image the best first.
        rows = rows[np.lexsort((-predictions.scores[rows], predictions.images[rows]))]
        arrays: dict[str, Array] = {
            "sizes": np.array([sample.size_wh for sample in samples], dtype=np.int64).reshape(-1, 2),
            "starts": np.searchsorted(predictions.images[rows], [*covered, len(dataset.samples)]),
            "xyxy": predictions.xyxy[rows].astype(np.float32),
            "scores": predictions.scores[rows].astype(np.float32),
            "classes": classes[rows].astype(np.int32),
        }
        return cls([sample.name for sample in samples], arrays, match, predictions.strays)

    @classmethod
    def from_stored(
        cls, settings: dict[str, Any], weights: dict[str, Array], classes: Sequence[str], cache: DiskCache | None
    ) -> "RecordedDetector":
        images = json.loads(weights["images"].tobytes())
        return cls(images, weights, ClassMatch.of(classes, classes, {}))

    def identify(self, name: str, image: bytes) -> ImageRef:
        if name not in self._image_index:
            raise ImageError("The predictions do not cover this image.")
        width, height = self._arrays["sizes"][self._image_index[name]].tolist()
        return ImageRef(name, b"", hashing.digest(name.encode(errors="replace")), (width, height))

    def view(self, image_ref: ImageRef, fold: int) -> View:
        xyxy, scores, classes = self._predictions_on(image_ref)
        # Rows are best first, so each is merged into the best row that has the same box.
        first_same_box, _ = geometry.best_match(geometry.iou(xyxy, xyxy) >= SAME_BOX_IOU)
        kept_rows, output_of_row = np.unique(first_same_box, return_inverse=True)
        # One more output, an empty one, so that an image with no predictions still has something to match.
        boxes = np.concatenate([xyxy[kept_rows], np.zeros((1, 4))])

        probabilities = np.zeros((len(boxes), len(self.classes.ours) + 1))
        np.maximum.at(probabilities, (output_of_row, classes), scores)
        probabilities /= np.maximum(probabilities.sum(1, keepdims=True) / MAX_SCORE, 1)
        probabilities[:, -1] = 1 - probabilities.sum(1)
        return MatchedView(image_ref.size_wh, boxes, probabilities, appearance=np.zeros((len(boxes), 1)))

    def settings(self) -> dict[str, Any]:
        return {}

    def weights(self) -> dict[str, Array]:
        names = json.dumps(list(self._image_index)).encode()
        return self._arrays | {"images": np.frombuffer(names, np.uint8)}

    def _predictions_on(self, image: ImageRef) -> tuple[Array, Array, Array]:
        """The boxes, scores and classes of the predictions that lie on the image."""
        index = self._image_index[image.name]
        rows = slice(*self._arrays["starts"][index : index + 2])
        xyxy = geometry.clip(self._arrays["xyxy"][rows].astype(np.float64), image.size_wh)
        on_image = geometry.area(xyxy) > 0
        return xyxy[on_image], self._arrays["scores"][rows][on_image], self._arrays["classes"][rows][on_image]


def _covered_images(predictions: Predictions, dataset: Dataset) -> list[int]:
    """The indices of the images that the model was run on. A file does not list those where it found nothing."""
    has_predictions = np.bincount(predictions.images, minlength=len(dataset.samples)) > 0
    has_labels = np.array([bool(sample.labels) for sample in dataset.samples])
    ran_on_all = (has_labels & ~has_predictions).sum() <= MAX_EMPTY_SHARE * has_labels.sum()
    return [
        index
        for index, sample in enumerate(dataset.samples)
        if sample.size_wh and (ran_on_all or has_predictions[index])
    ]


def _require_same_numbering(predictions: Predictions, match: ClassMatch, dataset: Dataset) -> None:
    """Predictions carry only class numbers. If the model numbers them another way, every label would look wrong."""
    confusion = _confusion(predictions, dataset)
    matched_name = [match.ours[index] if index >= 0 else None for index in match.index]
    # For each predicted class, the label that it most often lies on. The commonest pair is written last.
    usual_name = {predicted: labelled for (predicted, labelled), _ in reversed(confusion.most_common())}

    agree_as_matched = sum(
        count for (predicted, labelled), count in confusion.items() if labelled == matched_name[predicted]
    )
    agree_at_best = sum(confusion[pair] for pair in usual_name.items())
    mismatches = [
        f"{predictions.names[predicted]!r} on {labelled!r}"
        for predicted, labelled in usual_name.items()
        if matched_name[predicted] not in (None, labelled)
    ]
    if agree_at_best >= _NUMBERING_MIN_PAIRS and agree_as_matched < agree_at_best / 2 and mismatches:
        raise ModelError(
            f"The predictions seem to number their classes differently: they put {', '.join(mismatches[:5])}. "
            "List the model's classes by number with --prediction-names, or pair them with --map THEIRS=OURS."
        )


def _confusion(predictions: Predictions, dataset: Dataset) -> Counter[tuple[int, str]]:
    """How often a confident prediction of each class number lies on a label of each class name."""
    first_images = np.unique(predictions.images)[:_NUMBERING_IMAGES]
    confident = np.flatnonzero((predictions.scores >= _NUMBERING_SCORE) & np.isin(predictions.images, first_images))
    confusion: Counter[tuple[int, str]] = Counter()
    for image in np.unique(predictions.images[confident]).tolist():
        rows = confident[predictions.images[confident] == image]
        labels = dataset.samples[image].labels
        label_boxes = geometry.stack(label.xyxy for label in labels)
        overlap = np.nan_to_num(geometry.iou(predictions.xyxy[rows], label_boxes))
        for row, label in zip(*np.nonzero(overlap >= _NUMBERING_IOU), strict=True):
            confusion[int(predictions.classes[rows[row]]), labels[label].category] += 1
    return confusion
