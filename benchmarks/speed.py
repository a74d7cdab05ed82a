"""Prints the speed table of docs/benchmarks.md. Run it on an idle machine, with an empty work folder.

Each part runs in a process of its own, and keeps its rows in the work folder.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import speed_at_scale
import speed_of_models

# Each part takes the parsed options, and yields rows of the table.
PARTS = {
    "baseline": speed_of_models.baseline,
    "audits": speed_of_models.audits,
    "inspections": speed_of_models.inspections,
    "predictions": speed_at_scale.predictions,
    "reading": speed_at_scale.reading,
    "growth": speed_at_scale.growth,
    "memory": speed_of_models.memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path, help="a COCO file")
    parser.add_argument("images", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/speed"))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="later ones need earlier ones")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    os.environ["BOXAUDIT_CACHE"] = str(options.work / "cache")
    print("| Work | Measured | Ratio |\n|---|---|---|")
    for part in options.parts:
        rows_file = options.work / f"{part}.md"
        if not rows_file.exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rows_file.write_text(pool.submit(_markdown_rows, part, options).result())
        print(rows_file.read_text(), end="", flush=True)


def _markdown_rows(part: str, options: argparse.Namespace) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in PARTS[part](options))


if __name__ == "__main__":
    main()
