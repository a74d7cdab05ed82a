"""Stopwatches, and a running service."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def median_seconds(work: Callable[[object], object], items: Iterable[object]) -> float:
    return float(np.median([seconds(work, item) for item in items]))


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a whole boxaudit command."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "boxaudit", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    # Status 1 is a verdict on the dataset.
    if os.waitstatus_to_exitcode(status) not in (0, int(arguments[0] == "check")):
        sys.exit(f"boxaudit {arguments[0]} failed.")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


@contextmanager
def listening(*arguments: object) -> Iterator[str]:
    """The address that `serve` or `review` prints."""
    line = [sys.executable, "-m", "boxaudit", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(url[0] for said in process.stderr if (url := re.search(r"http://\S+", said)))
        finally:
            process.terminate()
