"""`audit`, `fit` and `merge`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command
from boxaudit_core import defaults

if TYPE_CHECKING:
    from boxaudit_core.records import Report

# The default and the help of each field of `Thresholds`.
_THRESHOLDS = {
    "min_objectness": (defaults.MIN_OBJECTNESS, "proposals below this do not reach the second stage"),
    "min_score": (defaults.MIN_DETECTION_SCORE, "boxes below this detection score are dropped"),
    "match_iou": (defaults.MATCH_IOU, "a detection agrees with a label of its class from this IoU"),
    "nms_iou": (defaults.NMS_IOU, "the IoU of non-maximum suppression, in both stages"),
    "max_proposals": (defaults.MAX_PROPOSALS, "the most proposals that reach the second stage"),
}


def _threshold_option(name: str) -> options.Decorator:
    """Its value is None unless it is given, because `audit()` takes only the thresholds that the user sets."""
    default, meaning = _THRESHOLDS[name]
    return click.option(
        "--" + name.replace("_", "-"),
        metavar="N",
        type=type(default),
        help=f"For the paper's methods: {meaning}.  [default: {default:g}]",
    )


@click.command(cls=Command)
@options.dataset
@options.group_by
@click.option("--out", metavar="DIR", required=True, help="For the report and a fitted model.")
@click.option("--model", help=f"A model folder, {options.DETECTOR_HELP}.  [default: fit one]")
@options.url
@options.with_default(
    "--concurrency", defaults.CONCURRENCY, metavar="N", type=options.POSITIVE_INT, help="Batches at once."
)
@click.option("--shard", metavar="I/N", help="Audit only this part, from 0/N; needs a model folder or --url.")
@click.option("--refit", is_flag=True, help="Fit again, even if DIR/model could be reused.")
@options.with_default("--method", defaults.METHOD, type=click.Choice(defaults.METHODS), help="How to rank.")
@options.detector
@options.predictions
@options.seed
@options.policy
@options.combine(*map(_threshold_option, _THRESHOLDS))
def audit(out: str, **settings: Any) -> int:
    """Rank a dataset's likely label errors.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.auditing.audit import audit

    thresholds = {}
    for name in _THRESHOLDS:
        value = settings.pop(name)
        if value is not None:
            thresholds[name] = value
    report = audit(**settings, out=out, thresholds=thresholds or None, progress=True)
    return _finish(report, Path(out))


@click.command(cls=Command)
@options.dataset
@options.group_by
@click.option("--out", metavar="MODEL", required=True, help="The model folder to write.")
@click.option("--model", help=f"A detector to calibrate: {options.DETECTOR_HELP}.")
@options.detector
@options.predictions
@options.seed
def fit(out: str, **settings: Any) -> None:
    """Fit a model on a dataset's own labels, or calibrate your detector on them.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.auditing import modelling
    from boxaudit.cli import terminal

    model = modelling.fit(**settings, out=out, progress=True)
    terminal.show_model(model, Path(out))


@click.command(cls=Command)
@click.argument("shards", metavar="DIR...", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="For the whole report.")
@options.moved_dataset
def merge(out: str, **settings: Any) -> int:
    """Join the reports of an audit's shards.

    Each DIR is a shard's folder, or the folder that holds them.
    """
    from boxaudit.auditing.shards import merge

    report = merge(**settings, out=out)
    return _finish(report, Path(out))


def _finish(report: "Report", out: Path) -> int:
    """Print a summary and return the exit status, which is 1 if any image could not be checked."""
    from boxaudit.cli import terminal

    terminal.show_report(report, out)
    return 1 if report.summary.images_not_checked else 0
