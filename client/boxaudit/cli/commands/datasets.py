"""`describe`, `split` and `agree`."""

from pathlib import Path
from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command, CommandWithNumbers, Numbers
from boxaudit_core import defaults


@click.command(cls=Command)
@options.dataset
@options.group_by
@click.option("--out", metavar="DIR", help="For a page, with pictures of the duplicates.")
@click.option("--audit", metavar="DIR", help="An audit of the dataset, to say where its errors lie.")
@options.with_default("--recall", defaults.RECALL, help="The recall that you expect to measure.")
@options.with_default("--margin", defaults.MARGIN, help="The margin that you want to measure it within.")
@options.with_default("--accuracy", defaults.ACCURACY, help="An accuracy to correct for wrong classes.")
@click.option(
    "--wrong-classes",
    metavar="SHARE",
    type=float,
    help="The share of labels with the wrong class.  [default: the audit's estimate]",
)
@options.as_json
def describe(as_json: bool, out: str | None, **settings: Any) -> None:
    """Count a dataset, check it by rules, and say how far its numbers can be trusted.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.cli import terminal
    from boxaudit.datasets import describing

    description = describing.describe(**settings, out=out, progress=True)
    if as_json:
        terminal.show_json(description)
        return
    terminal.show_description(description)
    if out:
        terminal.show([f"Page: {Path(out, 'description.html')}"])


@click.command(cls=CommandWithNumbers)
@options.dataset
@options.group_by
@click.option("--out", metavar="DIR", help="A new folder for the copy.  [default: only show the splits]")
@options.with_default(
    "--sizes",
    " ".join(map(str, defaults.SPLIT_SIZES)),
    metavar="N N [N]",
    type=Numbers(),
    help="Of train, val and perhaps test.",
)
@click.option("--group-field", metavar="NAME", help="Also keep images together that share this field's value.")
@options.labels_only
@options.seed
@options.as_json
def split(as_json: bool, out: str | None, **settings: Any) -> None:
    """Make splits that keep near-duplicates together and the classes balanced.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.cli import terminal
    from boxaudit.datasets import splitting

    splits = splitting.split(**settings, out=out, progress=True)
    if as_json:
        terminal.show_json(splits)
    else:
        terminal.show_splits(splits, out)


@click.command(cls=Command)
@click.argument("first", metavar="A")
@click.argument("second", metavar="B")
@click.option("--out", metavar="DIR", help="For the disagreements, which `review` opens.")
@options.reading
@options.as_json
def agree(as_json: bool, out: str | None, **settings: Any) -> None:
    """Compare two labellings of the same images.

    A and B are each a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.cli import terminal
    from boxaudit.datasets import agreeing

    agreement = agreeing.agree(**settings, out=out, progress=True)
    if as_json:
        terminal.show_json(agreement)
    else:
        terminal.show_agreement(agreement, out)
