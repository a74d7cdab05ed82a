"""Offers a service four times what it can answer, and prints its replies and its memory over time."""

import argparse
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle
from pathlib import Path

import httpx
import numpy as np
import psutil

from boxaudit_core.formats.files import images_below
from timing import listening, seconds

LABELS = '[{"id": 1, "category": "fish", "bbox": [100, 100, 200, 150]}]'
OVERLOAD_FACTOR = 4
# Capacity is measured on this many requests, by few enough clients that none is refused.
CAPACITY_REQUESTS = 60
CAPACITY_CLIENTS = 4
OVERLOAD_CLIENTS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--backend", default="embedded")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    images = [file.read_bytes() for file in images_below(options.images)[::10]]
    with (
        listening("serve", "--model", options.model, "--backend", options.backend) as url,
        httpx.Client(base_url=url, timeout=120, limits=httpx.Limits(max_connections=None)) as http,
    ):
        load = LoadGenerator(http, images)
        capacity = load.measure_capacity()
        load.offer(OVERLOAD_FACTOR * capacity, duration_seconds=60 * options.minutes)

    print(f"{options.backend}: capacity {capacity:.1f} images a second; replies {dict(load.replies)}")
    health_ms = 1000 * np.array(load.health_seconds)
    print(f"/healthz: median {np.median(health_ms):.0f} ms, slowest {health_ms.max():.0f} ms")
    peaks = [f"{tenth.max() / 1e9:.2f}" for tenth in np.array_split(load.memory_bytes, 10)]
    print("GB, peak of each tenth of the time:", *peaks)


class LoadGenerator:
    """Sends new images to a service. It counts the replies, and samples health and memory once a second."""

    def __init__(self, http: httpx.Client, images: list[bytes]) -> None:
        self.replies: Counter[str] = Counter()
        self.health_seconds: list[float] = []
        self.memory_bytes: list[int] = []
        self._http = http
        self._images = cycle(images)
        self._request_numbers = count()
        self._replies_lock = threading.Lock()

    def measure_capacity(self) -> float:
        """In images a second."""
        start = time.perf_counter()
        with ThreadPoolExecutor(CAPACITY_CLIENTS) as pool:
            for _ in range(CAPACITY_REQUESTS):
                pool.submit(self._send)
        return CAPACITY_REQUESTS / (time.perf_counter() - start)

    def offer(self, images_per_second: float, duration_seconds: float) -> None:
        """Send at a steady rate, without waiting for replies."""
        self.replies.clear()
        with ThreadPoolExecutor(OVERLOAD_CLIENTS) as pool:
            start = time.monotonic()
            for number in range(int(duration_seconds * images_per_second)):
                due = start + number / images_per_second
                time.sleep(max(due - time.monotonic(), 0))
                pool.submit(self._send)
                if time.monotonic() - start > len(self.health_seconds):
                    self._sample_health_and_memory()

    def _send(self) -> None:
        # Bytes after a JPEG's end make it an image that no cache knows.
        image = next(self._images) + b"%d" % next(self._request_numbers)
        try:
            reply = self._http.post("/v1/inspect", files={"image": image}, data={"annotations": LABELS})
        except httpx.HTTPError as error:
            outcome = repr(error)
        else:
            outcome = str(reply.status_code)
            if "Retry-After" in reply.headers:
                outcome += " with Retry-After"
        with self._replies_lock:
            self.replies[outcome] += 1

    def _sample_health_and_memory(self) -> None:
        self.health_seconds.append(seconds(lambda: self._http.get("/healthz").raise_for_status()))
        service_processes = psutil.Process().children(recursive=True)
        self.memory_bytes.append(sum(process.memory_info().rss for process in service_processes))


if __name__ == "__main__":
    main()
