"""Progress on standard error, and text made safe for a terminal or a CI log."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def printable(text: str) -> str:
    """Escape text to one line, so that a class or file name cannot inject a terminal code or a CI command."""
    escaped = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    # GitHub Actions and Azure Pipelines read these as the start of a command.
    return escaped.replace("##[", "## [").replace("##vso[", "## vso[")


def counted(count: int, noun: str) -> str:
    """A count with its noun, such as "1 image" or "1,200 images"."""
    plural_ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{plural_ending}"


@dataclass(frozen=True, slots=True)
class Progress:
    """Writes progress bars and messages to standard error, if `shown` is true."""

    shown: bool = False

    def over(self, items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
        """Iterate over the items with a progress bar, which has `doing` as its caption."""
        # A log file keeps every redraw of the bar, so redraw it rarely there.
        redraw_seconds = 0.2 if sys.stderr.isatty() else 30
        return tqdm(
            items,
            desc=doing,
            total=total,
            disable=not self.shown,
            mininterval=redraw_seconds,
            maxinterval=max(redraw_seconds, 10),
        )

    def say(self, message: str) -> None:
        if self.shown:
            print(printable(message), file=sys.stderr)


QUIET = Progress()
