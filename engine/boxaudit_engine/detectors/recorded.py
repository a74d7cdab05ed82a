"""A detector that is only its predictions, read from a file. It finds an image by name, and never opens it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from boxaudit_core import geometry
from boxaudit_core.errors import ImageError, ModelError
from boxaudit_core.formats.predictions import Predictions
from boxaudit_core.geometry import Array
from boxaudit_core.records import Dataset
from boxaudit_core.runtime import hashing
from boxaudit_engine.detectors.class_match import ClassMatch
from boxaudit_engine.detectors.matched import MatchedView
from boxaudit_engine.evidence import ImageRef, View

MIN_SCORE, MAX_SCORE = 0.01, 0.999
# Models list one box once for each class that it might be. Boxes that overlap this much are one.
SAME_BOX = 0.85
# If more of the labelled images than this have no prediction, the model was not run on them.
MAX_EMPTY_SHARE = 0.1
# Classes are compared on this many images, for predictions of this score.
_CHECKED_IMAGES, _SURE = 500, 0.5


class RecordedDetector:
    kind, key = "predictions", ""

    def __init__(self, images: Sequence[str], arrays: dict[str, Array], classes: ClassMatch, strays: int = 0) -> None:
        """Image i has the rows from `starts[i]` to `starts[i + 1]` of `xyxy`, `scores` and `classes`."""
        self._index, self._arrays, self.classes = {name: i for i, name in enumerate(images)}, arrays, classes
        self.warnings: Sequence[str] = (
            [f"{strays:,} predictions are on images that the dataset lacks."] if strays else []
        )

    @classmethod
    def of(cls, found: Predictions, dataset: Dataset, mapping: Mapping[str, str]) -> "RecordedDetector":
        match = ClassMatch.of(found.names, dataset.classes, mapping)
        _require_like_classes(found, match, dataset)
        seen = np.bincount(found.images, minlength=len(dataset.samples)) > 0
        labelled = np.array([bool(sample.labels) for sample in dataset.samples])
        whole = (labelled & ~seen).sum() <= MAX_EMPTY_SHARE * labelled.sum()
        covered = [i for i, sample in enumerate(dataset.samples) if sample.size_wh and (whole or seen[i])]
        rows = np.flatnonzero((found.scores >= MIN_SCORE) & (match.index[found.classes] >= 0))
        rows = rows[np.isin(found.images[rows], covered)]
        rows = rows[np.lexsort((-found.scores[rows], found.images[rows]))]
        arrays: dict[str, Array] = {
            "sizes": np.array([dataset.samples[i].size_wh for i in covered], dtype=np.int64).reshape(-1, 2),
            "starts": np.searchsorted(found.images[rows], [*covered, len(dataset.samples)]),
            "xyxy": found.xyxy[rows].astype(np.float32),
            "scores": found.scores[rows].astype(np.float32),
            "classes": match.index[found.classes[rows]].astype(np.int32),
        }
        return cls([dataset.samples[i].name for i in covered], arrays, match, found.strays)

    @classmethod
    def from_weights(cls, weights: dict[str, Array], classes: Sequence[str]) -> "RecordedDetector":
        return cls(json.loads(weights["images"].tobytes()), weights, ClassMatch.of(classes, classes, {}))

    def covers(self, name: str) -> bool:
        return name in self._index

    def subject(self, name: str) -> ImageRef:
        if not self.covers(name):
            raise ImageError("The predictions do not cover this image.")
        size_wh = tuple(self._arrays["sizes"][self._index[name]].tolist())
        return ImageRef(name, b"", hashing.digest(name.encode(errors="replace")), size_wh)

    def view(self, subject: ImageRef, fold: int) -> View:
        index = self._index[subject.name]
        own = slice(*self._arrays["starts"][index : index + 2])
        xyxy = geometry.clip(self._arrays["xyxy"][own].astype(np.float64), subject.size_wh)
        on_image = geometry.area(xyxy) > 0
        xyxy, scores, classes = xyxy[on_image], *(self._arrays[name][own][on_image] for name in ("scores", "classes"))
        # Rows are best first, so each joins the best that it is the same box as.
        leaders, output = np.unique(geometry.best_match(geometry.iou(xyxy, xyxy) >= SAME_BOX)[0], return_inverse=True)
        # The last output is empty, for the image in which nothing was found.
        probabilities = np.zeros((len(leaders) + 1, len(self.classes.ours) + 1))
        np.maximum.at(probabilities, (output, classes), scores)
        probabilities /= np.maximum(probabilities.sum(1, keepdims=True) / MAX_SCORE, 1)
        probabilities[:, -1] = 1 - probabilities.sum(1)
        boxes = np.concatenate([xyxy[leaders], np.zeros((1, 4))])
        return MatchedView(subject.size_wh, boxes, probabilities, np.zeros((len(boxes), 1)))

    def warm_up(self) -> None:
        """There is nothing to load."""

    def settings(self) -> dict[str, Any]:
        return {}

    def weights(self) -> dict[str, Array]:
        return self._arrays | {"images": np.frombuffer(json.dumps(list(self._index)).encode(), np.uint8)}


def _require_like_classes(found: Predictions, match: ClassMatch, dataset: Dataset) -> None:
    """Predictions carry only numbers. If the model counts its classes another way, every label would look wrong."""
    sure = np.flatnonzero((found.scores >= _SURE) & np.isin(found.images, np.unique(found.images)[:_CHECKED_IMAGES]))
    pairs: Counter[tuple[int, str]] = Counter()
    for image in np.unique(found.images[sure]).tolist():
        rows, labels = sure[found.images[sure] == image], dataset.samples[image].labels
        overlap = np.nan_to_num(geometry.iou(found.xyxy[rows], geometry.stack(label.xyxy for label in labels)))
        for row, label in zip(*np.nonzero(overlap >= 0.7), strict=True):
            pairs[int(found.classes[rows[row]]), labels[label].category] += 1
    usual = {theirs: ours for (theirs, ours), _ in reversed(pairs.most_common())}
    as_matched = sum(n for (theirs, ours), n in pairs.items() if ours == (*match.ours, None)[match.index[theirs]])
    at_best = sum(pairs[pair] for pair in usual.items())
    mistaken = {t: ours for t, ours in usual.items() if match.index[t] >= 0 and match.ours[match.index[t]] != ours}
    if at_best >= 10 and as_matched < at_best / 2 and mistaken:
        examples = ", ".join(f"{found.names[theirs]!r} on {ours!r}" for theirs, ours in list(mistaken.items())[:5])
        raise ModelError(
            f"The predictions seem to number their classes differently: they put {examples}. "
            "List the model's classes by number with --prediction-names, or pair them with --map THEIRS=OURS."
        )
