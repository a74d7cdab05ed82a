"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from boxaudit_core.runtime.storage import write_atomically


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet which splits at semicolons finds no formula inside it.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    for row in (header, *rows):
        writer.writerow([_escape_formula(cell) if isinstance(cell, str) else cell for cell in row])
    write_atomically(file, text.getvalue().encode("utf-8-sig", errors="replace"))


def _escape_formula(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")):
        return f"'{cell}"
    return cell
