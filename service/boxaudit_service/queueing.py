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

# With two, one image is decoded while another is in the neural network.
WORKER_THREADS = 2
MAX_HELD_BYTES = 2 * MAX_BODY_BYTES
logger = logging.getLogger(__name__)


class Lane:
    """One queue, which holds at most `capacity` requests, and the threads that work on it."""

    def __init__(self, name: str, capacity: int, backend: Backend, metrics: Metrics) -> None:
        self._capacity = capacity
        self._backend = backend
        self._metrics = metrics
        self._workers = ThreadPoolExecutor(WORKER_THREADS, thread_name_prefix=name)
        self._lock = threading.Lock()
        # In bytes, for each request that is waiting or being answered.
        self._body_sizes: list[int] = []
        metrics.queue_depth.labels(name).set_function(lambda: len(self._body_sizes))

    @contextmanager
    def reserve(self, body_bytes: int) -> Iterator[None]:
        """Hold a place in the queue, or raise 503 if it is full.

        Call it before parsing the body, so that a refusal costs nothing and memory stays bounded.
        """
        with self._lock:
            too_many = len(self._body_sizes) >= self._capacity
            too_large = sum(self._body_sizes) + body_bytes > MAX_HELD_BYTES
            if too_many or too_large:
                raise ServiceUnavailable("The queue is full. Try again after the time in Retry-After.")
            self._body_sizes.append(body_bytes)
        try:
            yield
        finally:
            with self._lock:
                self._body_sizes.remove(body_bytes)

    def inspect(self, queries: Sequence[Query]) -> list[Inspection | BoxauditError]:
        queued_at = time.perf_counter()
        futures = []
        for query in queries:
            # The context carries the request's id into the worker's log lines.
            context = contextvars.copy_context()
            futures.append(self._workers.submit(context.run, self._inspect_one, query, queued_at))
        return [future.result() for future in futures]

    def _inspect_one(self, query: Query, queued_at: float) -> Inspection | BoxauditError:
        self._metrics.stage_seconds.labels("queue").observe(time.perf_counter() - queued_at)
        try:
            (result,) = self._backend.inspect_batch([query])
        except Exception:
            logger.exception("An inspection failed.")
            return ServiceError("The inspection failed; see the service's log.", 500)
        if isinstance(result, Inspection):
            self._metrics.record(result)
        return result
