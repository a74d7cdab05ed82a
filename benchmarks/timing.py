"""Stopwatches, and a running service."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class Row(NamedTuple):
    """A row of the speed table: what was timed, the figure, and how it compares with something else."""

    work: str
    measured: str
    ratio: str = ""


class Usage(NamedTuple):
    seconds: float
    peak_gigabytes: float


def seconds(work: Callable[..., object], *arguments: object, **options: object) -> float:
    start = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - start


def median_seconds(work: Callable[[Any], object], items: Iterable[object]) -> float:
    return float(np.median([seconds(work, item) for item in items]))


def run_command(*arguments: object) -> Usage:
    """Run a whole boxaudit command, start-up included."""
    start = time.perf_counter()
    process = subprocess.Popen(_command_line(*arguments), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    # For `check`, exit code 1 is a verdict on the dataset.
    allowed_codes = (0, 1) if arguments[0] == "check" else (0,)
    if os.waitstatus_to_exitcode(status) not in allowed_codes:
        sys.exit(f"boxaudit {arguments[0]} failed.")
    # Linux gives the peak in kibibytes.
    return Usage(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)


@contextmanager
def listening(*arguments: object) -> Iterator[str]:
    """Run `serve` or `review` on a free port, and yield its URL."""
    command_line = _command_line(*arguments, "--port", 0)
    with subprocess.Popen(command_line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield _first_url(process.stderr)
        finally:
            process.terminate()


def _command_line(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "boxaudit", *map(str, arguments)]


def _first_url(lines: Iterable[str]) -> str:
    for line in lines:
        url = re.search(r"http://\S+", line)
        if url:
            return url[0]
    sys.exit("boxaudit stopped before it printed its URL.")
