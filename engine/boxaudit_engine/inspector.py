"""The one call behind every interface: an image and its labels in, ranked proposals out."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from boxaudit_core import geometry, groups, images, rules
from boxaudit_core.errors import ImageError
from boxaudit_core.records import Inspection, ModelInfo, Query
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.evidence import View
from boxaudit_engine.explaining import explain
from boxaudit_engine.labelling import Labelling
from boxaudit_engine.model import Model
from boxaudit_engine.suspects import Suspect, by_loss

# From 1 to 16 MB each. They make it quick to check an image again after an edit.
REMEMBERED_VIEWS = 48


class Inspector:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._names = [quality.name for quality in model.info.classes]
        self._checked = {q.name: index for index, q in enumerate(model.info.classes) if q.checked}
        self._views: OrderedDict[tuple[str, int], View] = OrderedDict()
        self._lock = threading.Lock()

    @classmethod
    def load(cls, folder: str | Path, cache: DiskCache | None = None) -> "Inspector":
        model = Model.load(Path(folder), cache)
        if cache is None:
            model.detector.warm_up()
        return cls(model)

    def model(self) -> ModelInfo:
        return self._model.info

    def ready(self) -> bool:
        return True

    def inspect(self, query: Query) -> Inspection:
        # Rounded as a request rounds them, so that every interface gives the same answer.
        query = replace(query, labels=tuple(replace(one, xyxy=geometry.rounded(one.xyxy)) for one in query.labels))
        with self._lock:
            fold, view = self._view(query)
            usable, findings = rules.screen(query.labels, view.size_wh, query.name)
            labelling = Labelling.of(query.labels, usable, self._checked, view.size_wh)
            if query.method == "loss":
                suspects = by_loss(view, labelling.targets)
            else:
                suspects = self._model.scorer.suspects(view, labelling.targets, fold)
        suspects = sorted((s for s in suspects if self._stands(s, labelling)), key=lambda suspect: -suspect.score)
        proposals = tuple(explain(suspect, query, labelling.positions, self._names) for suspect in suspects)
        unchecked = tuple(sorted({query.labels[i].category for i in usable} - self._checked.keys()))
        return Inspection(query.name, *view.size_wh, query.method, fold, proposals, tuple(findings), unchecked)

    def inspect_batch(self, queries: Sequence[Query]) -> list[Inspection | ImageError]:
        results: list[Inspection | ImageError] = []
        for query in queries:
            try:
                results.append(self.inspect(query))
            except ImageError as error:
                results.append(error)
        return results

    def _view(self, query: Query) -> tuple[int, View]:
        digest = groups.digest(query.image)
        fold = self._model.folds.judge_of(query.name, query.image, digest)
        view = self._views.pop((digest, fold), None) or self._model.detector.view(
            query.image, digest, images.read_header(query.image).size_wh, fold
        )
        self._views[digest, fold] = view
        if len(self._views) > REMEMBERED_VIEWS:
            self._views.popitem(last=False)
        return fold, view

    def _stands(self, suspect: Suspect, labelling: Labelling) -> bool:
        if suspect.target is not None:
            return True
        excused = labelling.excuses(suspect.boxes, np.array([suspect.seen]))[0]
        return self._names[suspect.seen] in self._checked and not excused
