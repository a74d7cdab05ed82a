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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("images", type=Path)
    parser.add_argument("--backend", default="embedded")
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    pictures, salt = cycle([file.read_bytes() for file in images_below(options.images)[::10]]), count()
    replies, health, memory, lock = Counter(), [], [], threading.Lock()
    with (
        listening("serve", "--model", options.model, "--backend", options.backend) as url,
        httpx.Client(base_url=url, timeout=120, limits=httpx.Limits(max_connections=None)) as http,
    ):

        def send(_: object = None) -> None:
            """Bytes after a JPEG's end make it a new image."""
            try:
                image = next(pictures) + b"%d" % next(salt)
                reply = http.post("/v1/inspect", files={"image": image}, data={"annotations": LABELS})
                outcome = f"{reply.status_code}{' with Retry-After' * ('Retry-After' in reply.headers)}"
            except httpx.HTTPError as error:
                outcome = repr(error)
            with lock:
                replies[outcome] += 1

        with ThreadPoolExecutor(4) as pool:
            capacity = 60 / seconds(lambda: list(pool.map(send, range(60))))
        replies.clear()
        with ThreadPoolExecutor(200) as pool:
            start = time.monotonic()
            for sent in range(int(60 * options.minutes * 4 * capacity)):
                time.sleep(max(start + sent / (4 * capacity) - time.monotonic(), 0))
                pool.submit(send)
                if time.monotonic() - start > len(health):
                    health.append(seconds(lambda: http.get("/healthz").raise_for_status()))
                    memory.append(sum(one.memory_info().rss for one in psutil.Process().children(recursive=True)))
    print(f"{options.backend}: capacity {capacity:.1f} images a second; replies {dict(replies)}")
    print(f"/healthz: median {1000 * np.median(health):.0f} ms, slowest {1000 * max(health):.0f} ms")
    print("GB, peak of each tenth of the time:", *(f"{part.max() / 1e9:.2f}" for part in np.array_split(memory, 10)))


if __name__ == "__main__":
    main()
