"""`review` and `apply`."""

from pathlib import Path
from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command

_audited_dataset = options.combine(click.argument("audit", metavar="DIR", type=Path), options.moved_dataset)


@click.command(cls=Command)
@_audited_dataset
@click.option("--reviewer", metavar="NAME", help="Recorded with each decision.  [default: your login name]")
@click.option("--port", default=0, help="On 127.0.0.1.  [default: a free one]")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def review(no_browser: bool, **settings: Any) -> None:
    """Accept or reject an audit's proposals in your browser.

    DIR is an audit's folder.
    """
    from boxaudit.review.server import serve

    serve(**settings, browser=not no_browser)


@click.command(cls=Command)
@_audited_dataset
@click.option("--out", metavar="FIXED", help="A new folder for the copy.")
@click.option("--dry-run", is_flag=True, help="Only list what would change.")
@click.option("--above", metavar="P", type=float, help="Also apply unreviewed proposals from this probability.")
@click.option("--repair", is_flag=True, help="Also clip overhanging boxes and remove exact duplicates.")
@click.option("--drop-masks", is_flag=True, help="Move a box even if its mask or polygon must go.")
@options.labels_only
def apply(**settings: Any) -> None:
    """Write the accepted fixes to a copy of the dataset.

    DIR is an audit's folder.
    """
    from boxaudit.cli import terminal
    from boxaudit.datasets import applying

    applied = applying.apply(**settings)
    fixed_copy = None if settings["dry_run"] else Path(settings["out"])
    terminal.show_changes(applied, fixed_copy)
