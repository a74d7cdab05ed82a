"""Trains the heads at the same time, a thread each. That keeps cores busier than splitting such small operations."""

import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from boxaudit_engine.backbones import hardware


def run_concurrently(runs: Sequence[Iterator[None]]) -> Iterator[None]:
    """Exhaust each run on a thread of its own, and yield whenever one of them has taken a step.

    If a run raises, or the caller stops iterating, the others stop after their current step.
    """
    cores = hardware.cores()
    stop = threading.Event()
    # None for each step taken, and a run's future when that run has ended.
    events: queue.SimpleQueue[Future[None] | None] = queue.SimpleQueue()

    def work(run: Iterator[None]) -> None:
        torch.set_num_threads(max(cores // len(runs), 1))
        for _ in run:
            if stop.is_set():
                return
            events.put(None)

    with ThreadPoolExecutor(len(runs)) as pool:
        for run in runs:
            pool.submit(work, run).add_done_callback(events.put)
        try:
            running = len(runs)
            while running:
                ended = events.get()
                if ended is None:
                    yield
                else:
                    ended.result()  # raises whatever the run raised
                    running -= 1
        finally:
            stop.set()
            torch.set_num_threads(cores)
