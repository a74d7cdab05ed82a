"""`demo`, `corrupt`, `evaluate` and `emnist-det`."""

from pathlib import Path
from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command
from boxaudit_core import defaults


@click.command(cls=Command)
@options.with_default("--out", "demo", metavar="DIR", type=Path, help="For the dataset and its audit.")
@options.seed
def demo(out: Path, seed: int) -> None:
    """Make a small dataset, plant errors in it, and find them."""
    from boxaudit.cli import terminal
    from boxaudit.experiments import demo

    outcome = demo.run(out, seed)
    terminal.show_report(outcome.report, outcome.folder)
    print(f"\nFound {outcome.found} of the {outcome.planted} planted errors in the top {outcome.planted} proposals.")


@click.command(cls=Command)
@options.dataset
@click.option("--out", metavar="DIR", required=True, help="For noisy.json and truth.json.")
@options.with_default("--gamma", defaults.GAMMA, help="The share of labels to corrupt.")
@options.seed
def corrupt(out: str, **settings: Any) -> None:
    """Plant the paper's errors in a copy of a dataset's labels.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.cli import terminal
    from boxaudit.experiments import corrupting

    truth = corrupting.corrupt(**settings, out=out, progress=True)
    terminal.show_truth(truth, Path(out))


@click.command(cls=Command)
@click.argument("reports", metavar="REPORT...", nargs=-1, required=True)
@click.option("--truth", metavar="FILE", help="The known errors.  [default: use the review's decisions]")
@options.with_default(
    "--match",
    defaults.MATCHING,
    type=click.Choice(["overlap", "id"]),
    help="How proposals are matched to errors. The paper uses overlap.",
)
@options.with_default("--iou", defaults.MATCH_IOU, help="A proposal finds an error from this IoU.")
@click.option(
    "--top",
    metavar="K",
    type=int,
    help=f"For precision at k.  [default: {defaults.TOP}; for a review, {defaults.REVIEWED_TOP}]",
)
@click.option("--out", metavar="DIR", help="For the figures as JSON, and the ROC and precision-recall plots.")
@options.as_json
def evaluate(as_json: bool, **settings: Any) -> None:
    """Measure reports against known errors, or against a review.

    Each REPORT is an audit's folder, or a report.json.
    """
    from boxaudit.cli import terminal
    from boxaudit.experiments import evaluating

    evaluation = evaluating.evaluate(**settings)
    if as_json:
        terminal.show_json(evaluation)
    else:
        terminal.show_evaluation(evaluation)


@click.command("emnist-det", cls=Command)
@click.argument("glyphs")
@click.argument("backgrounds")
@click.option("--out", metavar="DIR", required=True, help="A new folder.")
@options.with_default("--train", defaults.TRAIN_IMAGES, metavar="N", help="Images in the training split.")
@options.with_default("--test", defaults.TEST_IMAGES, metavar="N", help="Images in the test split.")
@options.seed
def emnist_det(**settings: Any) -> None:
    """Draw handwritten glyphs on photographs: a dataset with exact labels.

    GLYPHS is an IDX file of images with its labels beside it, a CSV or an NPZ. BACKGROUNDS is a folder of photographs.
    """
    from boxaudit.experiments.glyph_images import emnist_det

    emnist_det(**settings, progress=True)
