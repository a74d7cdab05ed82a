"""Works on a few items at once, so that reading and decoding one overlaps with computing on another."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def parallel_map(work: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[R]:
    """Results come in order, and few are held. `Executor.map` would run ahead without bound."""
    if at_once == 1:
        yield from map(work, items)
        return
    pool, pending = ThreadPoolExecutor(at_once), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > at_once:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
