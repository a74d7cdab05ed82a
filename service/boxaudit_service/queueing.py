"""A bounded queue in front of the backend. Single images and batches have a lane each, so neither waits for the other.

A few fixed threads do the work, since torch keeps buffers for every thread that calls it.
"""

import contextvars
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from werkzeug.exceptions import ServiceUnavailable

from boxaudit_core.errors import BoxauditError, ServiceError
from boxaudit_core.protocol import MAX_BODY_BYTES
from boxaudit_core.records import Backend, Inspection, Query
from boxaudit_service.metrics import Metrics

# One image is decoded while another is in the network.
AT_ONCE = 2
MAX_HELD_BYTES = 2 * MAX_BODY_BYTES
logger = logging.getLogger(__name__)


class Lane:
    def __init__(self, name: str, places: int, backend: Backend, metrics: Metrics) -> None:
        self._places, self._backend, self._metrics = places, backend, metrics
        self._workers = ThreadPoolExecutor(AT_ONCE, name)
        self._lock, self._held = threading.Lock(), list[int]()
        metrics.queue_depth.labels(name).set_function(lambda: len(self._held))

    @contextmanager
    def place(self, body_bytes: int) -> Iterator[None]:
        """Taken before a body is parsed, so that a refusal costs nothing and memory has a bound."""
        with self._lock:
            if len(self._held) >= self._places or sum(self._held) + body_bytes > MAX_HELD_BYTES:
                raise ServiceUnavailable("The queue is full. Try again after the time in Retry-After.")
            self._held.append(body_bytes)
        try:
            yield
        finally:
            with self._lock:
                self._held.remove(body_bytes)

    def inspect(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        since = time.perf_counter()
        # The context carries the request's id into the log.
        turns = [self._workers.submit(contextvars.copy_context().run, self._one, query, since) for query in queries]
        return [turn.result() for turn in turns]

    def _one(self, query: Query, since: float) -> Inspection | BoxauditError:
        self._metrics.stage_seconds.labels("queue").observe(time.perf_counter() - since)
        try:
            (result,) = self._backend.inspect_batch([query])
        except Exception:
            logger.exception("An inspection failed.")
            return ServiceError("The inspection failed; see the service's log.", 500)
        if isinstance(result, Inspection):
            self._metrics.count(result)
        return result
