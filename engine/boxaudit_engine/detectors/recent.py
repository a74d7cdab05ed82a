"""Caches a view's last few results, since the methods ask about the same boxes several times."""

from collections.abc import Callable
from typing import Generic, TypeVar

from boxaudit_core.geometry import Array

T = TypeVar("T")
MAX_RESULTS = 8


class RecentResults(Generic[T]):
    """A least-recently-used cache whose key is a whole batch of boxes.

    The last digits of a box's result depend on the batch that it was computed in. Caching box by box would
    make a result depend on what was asked before.
    """

    def __init__(self) -> None:
        # In order of use, oldest first.
        self._results: dict[bytes, T] = {}

    def get(self, xyxy: Array, compute: Callable[[Array], T]) -> T:
        key = xyxy.tobytes()
        result = self._results.pop(key) if key in self._results else compute(xyxy)
        self._results[key] = result
        if len(self._results) > MAX_RESULTS:
            oldest = next(iter(self._results))
            del self._results[oldest]
        return result
