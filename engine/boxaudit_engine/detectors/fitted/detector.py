"""The fitted detector as a whole: its features, its heads, and fitting them side by side."""

import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image

from boxaudit_core import geometry, images
from boxaudit_core.geometry import Array
from boxaudit_core.runtime import hashing
from boxaudit_core.runtime.parallel import parallel_map
from boxaudit_core.runtime.progress import Progress
from boxaudit_engine.backbones import features, hardware
from boxaudit_engine.backbones.features import Maps, Projection
from boxaudit_engine.cache import DiskCache
from boxaudit_engine.detectors.fitted import training
from boxaudit_engine.detectors.fitted.network import Head
from boxaudit_engine.detectors.fitted.objective import TrainingTargets
from boxaudit_engine.detectors.fitted.view import FittedView
from boxaudit_engine.evidence import ImageRef, Targets, View
from boxaudit_engine.labelling import Example
from boxaudit_engine.model.folds import FOLDS

PROJECTION_IMAGES, BATCHES_AT_ONCE = 24, 3


def canvas_side(examples: Sequence[Example]) -> int:
    shares = [geometry.area(e.labelling.targets.xyxy) / np.prod(e.subject.size_wh) for e in examples]
    pixels = np.median([np.prod(e.subject.size_wh) for e in examples])
    return features.choose_side(np.sqrt(np.concatenate(shares)), pixels**0.5)


class FittedDetector:
    def __init__(self, side: int, projection: Projection, heads: Sequence[Head], cache: DiskCache | None) -> None:
        self.side, self._projection, self._heads, self._cache = side, projection, heads, cache

    def view(self, subject: ImageRef, fold: int) -> View:
        return FittedView(self._heads[fold], self._maps(subject), subject.size_wh)

    def warm_up(self) -> None:
        raw = features.raw_maps([Image.new("RGB", (64, 48))], features.grid((4, 3), self.side))
        FittedView(self._heads[0], self._projection(*raw)).read(np.array([[8.0, 8, 40, 40]]))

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
        detector._extract([example.subject for example in examples], cache, progress)
        taught = [[example for example in examples if example.fold != fold] for fold in range(FOLDS)]
        lessons = [[detector._lesson(example) for example in own] for own in taught]
        runs = [detector._training(fold, taught[fold], lessons[fold], seed) for fold in range(FOLDS)]
        for _ in progress.over(_side_by_side(runs), f"Fitting {FOLDS} heads", sum(map(training.step_count, lessons))):
            pass
        return detector

    def _training(
        self, fold: int, examples: Sequence[Example], lessons: Sequence[TrainingTargets], seed: int
    ) -> Iterator[None]:
        return training.train(self._heads[fold], lambda i: self._maps(examples[i].subject), lessons, (seed, fold))

    def _lesson(self, example: Example) -> TrainingTargets:
        labels, size_wh = example.labelling, example.subject.size_wh
        zoom = np.tile(np.multiply(features.grid(size_wh, self.side), features.CELL) / size_wh, 2)
        targets = Targets(labels.targets.xyxy * zoom, labels.targets.classes)
        return TrainingTargets(targets, labels.exempt * zoom, labels.crowds.xyxy * zoom)

    def _extract(self, subjects: Sequence[ImageRef], cache: DiskCache, progress: Progress) -> None:
        """Into the cache, in batches of one shape. Some are decoded while another is in the networks."""
        by_grid, size = defaultdict(list), hardware.batch_size()
        for subject in (subject for subject in _distinct(subjects) if self._key(subject) not in cache):
            by_grid[features.grid(subject.size_wh, self.side)].append(subject)

        def store(batch: list[ImageRef]) -> list[ImageRef]:
            for subject, raw in zip(batch, _raw_maps(batch, self.side), strict=True):
                cache.put(self._key(subject), self._projection(raw))
            return batch

        batches = [own[start : start + size] for own in by_grid.values() for start in range(0, len(own), size)]
        done = (subject for batch in parallel_map(store, batches, BATCHES_AT_ONCE) for subject in batch)
        for _ in progress.over(done, "Extracting features", sum(map(len, batches))):
            pass

    def _maps(self, subject: ImageRef) -> Maps:
        def compute() -> Maps:
            return self._projection(*_raw_maps([subject], self.side))

        return self._cache.get(self._key(subject), compute) if self._cache else compute()

    def _key(self, subject: ImageRef) -> str:
        return f"{subject.digest}-{self.side}-{self._projection.digest[:24]}-{features.identity()}"


def _distinct(subjects: Iterable[ImageRef]) -> list[ImageRef]:
    return list({subject.digest: subject for subject in subjects}.values())


def _raw_maps(batch: Sequence[ImageRef], side: int) -> list[dict[str, torch.Tensor]]:
    grid_wh = features.grid(batch[0].size_wh, side)
    decoded = [images.decode(subject.content, at_least=max(grid_wh) * features.CELL) for subject in batch]
    return features.raw_maps(decoded, grid_wh)


def _projection(examples: Sequence[Example], side: int, cache: DiskCache, progress: Progress) -> Projection:
    """Fitted on images chosen by content alone, so that cached features outlast any edit to the labels."""
    subjects = _distinct(example.subject for example in examples)
    chosen = sorted(subjects, key=lambda subject: subject.digest)[:PROJECTION_IMAGES]

    def compute() -> dict[str, Array]:
        maps = (_raw_maps([subject], side)[0] for subject in progress.over(chosen, "Sampling features"))
        return Projection.fit(maps).weights

    key = hashing.digest(repr(([subject.digest for subject in chosen], side, features.identity())).encode())
    return Projection(cache.get(key, compute))


def _new_heads(classes: int, folds: int, seed: int) -> list[Head]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return [Head(classes).to(hardware.device()) for _ in range(folds)]


def _side_by_side(runs: Sequence[Iterator[None]]) -> Iterator[None]:
    """Each run on a thread of its own, which keeps cores busier than splitting such small operations."""
    threads, stop = hardware.cores(), threading.Event()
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
