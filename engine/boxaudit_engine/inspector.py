"""The one call behind every interface: an image and its labels in, ranked proposals out."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from boxaudit_core import geometry, rules
from boxaudit_core.errors import ImageError
from boxaudit_core.records import ANY_CLASS, Inspection, Label, Method, ModelInfo, Query
from boxaudit_engine.detectors.class_match import normalised_name
from boxaudit_engine.evidence import View
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.methods.calibrated.scorer import Scorer, judged_classes
from boxaudit_engine.methods.explaining import explain
from boxaudit_engine.methods.paper import PAPER_METHODS, by_paper_method
from boxaudit_engine.methods.suspects import Suspect
from boxaudit_engine.model.model import Model

# Recent views are cached, which makes it quick to check an image again after an edit. A fitted one is 1 to 16 MB.
MAX_CACHED_VIEWS = 48
MAX_CACHED_BYTES = 400 * 2**20
# Two new images at a time, so that one is decoded while the other is in the backbones.
CONCURRENT_VIEWS = 2


class Inspector:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._class_names = [quality.name for quality in model.info.classes]
        self._checked = {quality.name: index for index, quality in enumerate(model.info.classes) if quality.checked}
        # The default method also looks at the labels of unchecked classes, for what is plainly something else.
        judged = np.flatnonzero(judged_classes(model.info.classes, model.scorer.exemplars)).tolist()
        self._judged = {self._class_names[index]: index for index in judged}
        # Without a fit, the class names are the detector's own, so they are matched ignoring case and punctuation.
        self._checked_by_normalised_name: dict[str, int] = {}
        if not model.info.calibrated:
            self._checked_by_normalised_name = {normalised_name(name): index for name, index in self._checked.items()}
        self._uncalibrated_scorer = Scorer.uncalibrated(len(self._class_names))
        self._views: OrderedDict[tuple[str, str], tuple[int, View]] = OrderedDict()
        # The lock guards the cache and the views' own state. An edit needs only that, and never waits for a backbone.
        self._lock = threading.Lock()
        self._view_slots = threading.Semaphore(CONCURRENT_VIEWS)

    @classmethod
    def load(cls, folder: str | Path) -> "Inspector":
        """Load a model for serving: warmed up, so that the first query is not slow, and with no cache on disk."""
        model = Model.load(Path(folder))
        model.detector.warm_up()
        return cls(model)

    def model(self) -> ModelInfo:
        return self._model.info

    def ready(self) -> bool:
        return True

    def inspect(self, query: Query) -> Inspection:
        # Boxes are rounded as a request rounds them, so that every interface gives the same answer.
        labels = tuple(replace(label, xyxy=geometry.rounded(label.xyxy)) for label in query.labels)
        query = replace(query, labels=labels)
        method = self._model.info.method_for(query.method)
        seconds: dict[str, float] = {}
        fold, view = self._view(query, seconds)

        started = time.perf_counter()
        checked = self._checked_classes_of(labels)
        classes = self._judged if method == "calibrated" else checked
        usable, findings = rules.screen(labels, view.size_wh, query.name)
        labelling = Labelling.of(labels, usable, classes, view.size_wh)
        with self._lock:
            suspects = self._suspects(method, view, labelling, query, fold)
        suspects = sorted(self._without_excused(suspects, labelling), key=lambda suspect: -suspect.score)
        proposals = tuple(explain(suspect, query, labelling.positions, self._class_names) for suspect in suspects)
        unchecked = {labels[position].category for position in usable} - {*checked, ANY_CLASS}
        seconds["scoring"] = time.perf_counter() - started

        return Inspection(
            image=query.name,
            width=view.size_wh[0],
            height=view.size_wh[1],
            method=method,
            fold=fold,
            proposals=proposals,
            findings=tuple(findings),
            unchecked_classes=tuple(sorted(unchecked)),
            seconds=seconds,
        )

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | ImageError]:
        results: list[Inspection | ImageError] = []
        for query in queries:
            try:
                results.append(self.inspect(query))
            except ImageError as error:
                results.append(error)
        return results

    def _checked_classes_of(self, labels: Sequence[Label]) -> dict[str, int]:
        """The model's index for each of the labels' classes that it can check."""
        classes = {}
        for name in {label.category for label in labels}:
            index = self._checked.get(name, self._checked_by_normalised_name.get(normalised_name(name)))
            if index is not None:
                classes[name] = index
        return classes

    def _view(self, query: Query, seconds: dict[str, float]) -> tuple[int, View]:
        """The image's fold and its view. If the view was not cached, the time to make it goes into `seconds`."""
        started = time.perf_counter()
        image = self._model.detector.identify(query.name, query.image)
        # The name is part of the key, since it can decide the fold.
        key = image.digest, query.name
        entry = self._views.get(key)
        if entry is None:
            with self._view_slots:
                fold = self._model.folds.fold_of(query.name, query.image, image.digest)
                entry = fold, self._model.detector.view(image, fold)
            seconds["features"] = time.perf_counter() - started
        with self._lock:
            self._views[key] = entry
            self._views.move_to_end(key)
            while len(self._views) > MAX_CACHED_VIEWS or self._cached_bytes() > MAX_CACHED_BYTES:
                self._views.popitem(last=False)
        return entry

    def _cached_bytes(self) -> int:
        return sum(view.nbytes for _, view in self._views.values())

    def _suspects(self, method: Method, view: View, labelling: Labelling, query: Query, fold: int) -> list[Suspect]:
        if method in PAPER_METHODS:
            return by_paper_method(method, view, labelling.targets, query.thresholds)
        scorer = self._model.scorer if method == "calibrated" else self._uncalibrated_scorer
        return scorer.suspects(view, labelling.targets, fold)

    def _without_excused(self, suspects: list[Suspect], labelling: Labelling) -> list[Suspect]:
        """Drop the unlabelled objects that are of an unchecked class, in a crowd, or under an exempt label."""
        about_labels = [
            suspect for suspect in suspects if suspect.target is not None and self._can_tell(suspect, labelling)
        ]
        missing = [
            suspect
            for suspect in suspects
            if suspect.target is None and self._class_names[suspect.predicted_class] in self._checked
        ]
        xyxy = geometry.stack(suspect.boxes[0] for suspect in missing)
        classes = np.array([suspect.predicted_class for suspect in missing])
        return [*about_labels, *compress(missing, ~labelling.excuses(xyxy, classes))]

    def _can_tell(self, suspect: Suspect, labelling: Labelling) -> bool:
        """Of a label of an unchecked class, the model can only tell that it is on nothing, or on a checked class."""
        labelled_class = self._class_names[labelling.targets.classes[suspect.target]]
        if labelled_class in self._checked or suspect.type == "spurious":
            return True
        return suspect.type == "wrong_class" and self._class_names[suspect.predicted_class] in self._checked
