"""The one call behind every interface: an image and its labels in, ranked proposals out."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from boxaudit_core import geometry, images, rules
from boxaudit_core.errors import ImageError
from boxaudit_core.records import ANY_CLASS, Inspection, Label, ModelInfo, Query
from boxaudit_core.runtime import hashing
from boxaudit_engine.detectors.class_match import plain
from boxaudit_engine.detectors.recorded import RecordedDetector
from boxaudit_engine.evidence import ImageRef, View
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.methods.calibrated.scorer import Scorer
from boxaudit_engine.methods.explaining import explain
from boxaudit_engine.methods.suspects import PAPER_METHODS, Suspect, by_paper_method
from boxaudit_engine.model.model import Model

# Views that are kept make it quick to check an image again after an edit. A fitted one is 1 to 16 MB.
REMEMBERED_VIEWS, REMEMBERED_BYTES = 48, 400 * 2**20


class Inspector:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = [quality.name for quality in model.info.classes]
        self._checked = {q.name: index for index, q in enumerate(model.info.classes) if q.checked}
        # A detector that no dataset has lent its names is as loose about them as `fit` would have been.
        self._loosely = {} if model.info.calibrated else {plain(name): i for name, i in self._checked.items()}
        self._rules = Scorer.uncalibrated(len(self._names))
        self._views: OrderedDict[tuple[str, str], tuple[int, View]] = OrderedDict()
        # Two images at a time, so that one is decoded while the other is in the backbones. An edit waits for neither.
        self._lock, self._viewing = threading.Lock(), threading.Semaphore(2)

    @classmethod
    def load(cls, folder: str | Path) -> "Inspector":
        """Ready to serve: it answers its first query as quickly as any, and keeps nothing on disk."""
        model = Model.load(Path(folder))
        model.detector.warm_up()
        return cls(model)

    def model(self) -> ModelInfo:
        return self._model.info

    def ready(self) -> bool:
        return True

    def inspect(self, query: Query) -> Inspection:
        # Rounded as a request rounds them, so that every interface gives the same answer.
        query = replace(query, labels=tuple(replace(one, xyxy=geometry.rounded(one.xyxy)) for one in query.labels))
        method, classes = self._model.info.method_for(query.method), self._classes_of(query.labels)
        seconds: dict[str, float] = {}
        fold, view = self._view(query, seconds)
        started = time.perf_counter()
        with self._lock:
            usable, findings = rules.screen(query.labels, view.size_wh, query.name)
            labelling = Labelling.of(query.labels, usable, classes, view.size_wh)
            if method in PAPER_METHODS:
                suspects = by_paper_method(method, view, labelling.targets, query.thresholds)
            else:
                scorer = self._model.scorer if method == "calibrated" else self._rules
                suspects = scorer.suspects(view, labelling.targets, fold)
        suspects = sorted(self._standing(suspects, labelling), key=lambda suspect: -suspect.score)
        proposals = tuple(explain(suspect, query, labelling.positions, self._names) for suspect in suspects)
        unchecked = tuple(sorted({query.labels[i].category for i in usable} - {*classes, ANY_CLASS}))
        seconds["scoring"] = time.perf_counter() - started
        return Inspection(query.name, *view.size_wh, method, fold, proposals, tuple(findings), unchecked, seconds)

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | ImageError]:
        results: list[Inspection | ImageError] = []
        for query in queries:
            try:
                results.append(self.inspect(query))
            except ImageError as error:
                results.append(error)
        return results

    def _classes_of(self, labels: Sequence[Label]) -> dict[str, int]:
        names = {label.category for label in labels}
        indices = {name: self._checked.get(name, self._loosely.get(plain(name))) for name in names}
        return {name: index for name, index in indices.items() if index is not None}

    def _view(self, query: Query, seconds: dict[str, float]) -> tuple[int, View]:
        detector, started = self._model.detector, time.perf_counter()
        if isinstance(detector, RecordedDetector):
            subject = detector.subject(query.name)
        else:
            size_wh = images.read_header(query.image).size_wh
            subject = ImageRef(query.name, query.image, hashing.digest(query.image), size_wh)
        # By name too, since the name can decide the fold.
        if (known := self._views.get(key := (subject.digest, query.name))) is None:
            with self._viewing:
                fold = self._model.folds.judge_of(query.name, query.image, subject.digest)
                known = fold, detector.view(subject, fold)
            seconds["features"] = time.perf_counter() - started
        with self._lock:
            self._views[key] = known
            self._views.move_to_end(key)
            kept = self._views.values()
            while len(kept) > REMEMBERED_VIEWS or sum(view.nbytes for _, view in kept) > REMEMBERED_BYTES:
                self._views.popitem(last=False)
        return known

    def _standing(self, suspects: list[Suspect], labelling: Labelling) -> list[Suspect]:
        found = [s for s in suspects if s.target is None and self._names[s.seen] in self._checked]
        excused = labelling.excuses(geometry.stack(s.boxes[0] for s in found), np.array([s.seen for s in found]))
        return [*(suspect for suspect in suspects if suspect.target is not None), *compress(found, ~excused)]
