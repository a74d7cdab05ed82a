"""The fitted detector as a whole: its features, its heads, and fitting them side by side."""

import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from boxaudit_core import geometry, images
from boxaudit_core.geometry import Array
from boxaudit_core.progress import Progress
from boxaudit_core.records import Size
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted import backbone, training
from boxaudit_engine.detectors.fitted.backbone import Maps, Projection
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.detectors.fitted.objective import Lesson
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.evidence import Targets, View
from boxaudit_engine.folds import FOLDS
from boxaudit_engine.labelling import Example

PROJECTION_IMAGES = 24


def canvas_side(examples: Sequence[Example]) -> int:
    shares = [geometry.area(e.labelling.targets.xyxy) / np.prod(e.size_wh) for e in examples]
    pixels = np.median([np.prod(e.size_wh) for e in examples])
    return backbone.choose_side(np.sqrt(np.concatenate(shares)), pixels**0.5)


class FittedDetector:
    def __init__(self, side: int, projection: Projection, heads: Sequence[Head], cache: DiskCache | None) -> None:
        self.side, self._projection, self._heads, self._cache = side, projection, heads, cache

    def view(self, image: Path | bytes, digest: str, size_wh: Size, fold: int) -> View:
        return FittedView(self._heads[fold], self._maps(image, digest, size_wh), size_wh)

    def warm_up(self) -> None:
        backbone.pretrained()

    def settings(self) -> dict[str, Any]:
        return {"side": self.side}

    def weights(self) -> dict[str, Array]:
        heads = torch.nn.ModuleList(self._heads).state_dict(prefix="heads.")
        return self._projection.weights | {key: value.cpu().contiguous().numpy() for key, value in heads.items()}

    @classmethod
    def from_weights(
        cls, weights: dict[str, Array], side: int, classes: int, folds: int, cache: DiskCache | None
    ) -> "FittedDetector":
        heads = _new_heads(classes, folds, 0)
        state = {key[6:]: torch.from_numpy(value) for key, value in weights.items() if key.startswith("heads.")}
        torch.nn.ModuleList(heads).load_state_dict(state)
        return cls(side, Projection({k: v for k, v in weights.items() if not k.startswith("heads.")}), heads, cache)

    @classmethod
    def fit(
        cls, examples: Sequence[Example], side: int, classes: int, seed: int, cache: DiskCache, progress: Progress
    ) -> "FittedDetector":
        detector = cls(side, _projection(examples, side, cache, progress), _new_heads(classes, FOLDS, seed), cache)
        for example in progress.over(examples, "Extracting features"):
            detector._maps(example.path, example.digest, example.size_wh)
        taught = [[example for example in examples if example.fold != fold] for fold in range(FOLDS)]
        runs = [detector._training(fold, taught[fold], seed) for fold in range(FOLDS)]
        total = sum(training.step_count([detector._lesson(example) for example in own]) for own in taught)
        for _ in progress.over(_side_by_side(runs), f"Fitting {FOLDS} heads", total):
            pass
        return detector

    def _training(self, fold: int, examples: Sequence[Example], seed: int) -> Iterator[None]:
        def maps_of(index: int) -> Maps:
            return self._maps(examples[index].path, examples[index].digest, examples[index].size_wh)

        return training.train(self._heads[fold], maps_of, [self._lesson(e) for e in examples], (seed, fold))

    def _lesson(self, example: Example) -> Lesson:
        zoom = np.tile(np.multiply(backbone.grid(example.size_wh, self.side), backbone.CELL) / example.size_wh, 2)
        labels = example.labelling
        targets = Targets(labels.targets.xyxy * zoom, labels.targets.classes)
        return Lesson(targets, labels.exempt * zoom, labels.crowds.xyxy * zoom)

    def _maps(self, image: Path | bytes, digest: str, size_wh: Size) -> Maps:
        def compute() -> Maps:
            return self._projection(_raw_maps(image, size_wh, self.side))

        key = f"{digest}-{self.side}-{self._projection.digest[:24]}"
        return self._cache.get(key, compute) if self._cache else compute()


def _raw_maps(image: Path | bytes, size_wh: Size, side: int) -> dict[str, torch.Tensor]:
    grid_wh = backbone.grid(size_wh, side)
    return backbone.raw_maps(images.decode(image, at_least=max(grid_wh) * backbone.CELL), grid_wh)


def _projection(examples: Sequence[Example], side: int, cache: DiskCache, progress: Progress) -> Projection:
    """Fitted on images chosen by content alone, so that cached features outlast any edit to the labels."""
    chosen = sorted(examples, key=lambda example: example.digest)[:PROJECTION_IMAGES]

    def compute() -> dict[str, Array]:
        return Projection.fit(
            _raw_maps(e.path, e.size_wh, side) for e in progress.over(chosen, "Sampling features")
        ).weights

    return Projection(cache.get(backbone.projection_key([e.digest for e in chosen], side), compute))


def _new_heads(classes: int, folds: int, seed: int) -> list[Head]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [Head(classes).to(backbone.device()) for _ in range(folds)]


def _side_by_side(runs: Sequence[Iterator[None]]) -> Iterator[None]:
    """Each run on a thread of its own, which keeps cores busier than splitting such small operations."""
    threads, stop = torch.get_num_threads(), threading.Event()
    events: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()

    def work(run: Iterator[None]) -> None:
        torch.set_num_threads(max(threads // len(runs), 1))
        for _ in run:
            if stop.is_set():
                return
            events.put(None)

    with ThreadPoolExecutor(len(runs)) as pool:
        for run in runs:
            pool.submit(work, run).add_done_callback(lambda done: events.put(done.result))
        try:
            for _ in runs:
                while (outcome := events.get()) is None:
                    yield
                outcome()
        finally:
            stop.set()
            torch.set_num_threads(threads)
