"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from boxaudit_core.runtime.storage import write_atomically


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    # Text is always quoted, so that a spreadsheet which splits at semicolons finds no formula inside it.
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerows([_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in (header, *rows))
    write_atomically(file, text.getvalue().encode("utf-8-sig", errors="replace"))


def _as_text(cell: str) -> str:
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
