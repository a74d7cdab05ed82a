"""Progress on standard error, and text made safe for a terminal or a CI log."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def printable(text: str) -> str:
    """One line, in which no escape code or CI command from a class or file name can act."""
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return escaped.replace("##[", "## [").replace("##vso[", "## vso[")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclass(frozen=True, slots=True)
class Progress:
    shown: bool = False

    def over(self, items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
        # A log keeps every redraw, so it gets few.
        interval = 0.2 if sys.stderr.isatty() else 30
        return tqdm(items, doing, total, disable=not self.shown, mininterval=interval, maxinterval=max(interval, 10))

    def say(self, message: str) -> None:
        if self.shown:
            print(printable(message), file=sys.stderr)


QUIET = Progress()
