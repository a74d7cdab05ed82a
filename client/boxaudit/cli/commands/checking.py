"""`check`."""

from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command
from boxaudit_core import defaults


@click.command(
    cls=Command,
    epilog="Exits 0 for passed, 1 for failed, 2 for could not check. Reads [tool.boxaudit.check] in pyproject.toml.",
)
@click.argument("dataset", required=False)
@click.option("--since", metavar="GIT_REF", help="Check only what has changed since this commit or branch.")
@click.option(
    "--max-error-rate",
    metavar="SHARE",
    type=float,
    help=f"Fail if the error rate is surely above this.  [default: {defaults.MAX_ERROR_RATE}]",
)
@click.option("--leakage", is_flag=True, help="Fail on near-duplicates across splits.")
@click.option("--ignore", metavar="RULE", multiple=True, help="Leave this rule out; may be repeated.")
@click.option("--out", metavar="DIR", help="For a report to send back.")
@click.option("--junit", metavar="FILE", help="Write JUnit XML.")
@click.option("--github", is_flag=True, help="Write GitHub annotations and a step summary.")
@options.reading
@options.group_by
@options.model_and_decisions
@options.predictions
@options.class_map
@options.policy
@options.as_json
def check(leakage: bool, ignore: tuple[str, ...], **settings: Any) -> int:
    """Pass or fail a batch of labels, for CI.

    DATASET is a folder, a label file or a YOLO data.yaml.
    """
    from boxaudit.checking.command import run

    # An option that is not given must be None, or it would override the setting in pyproject.toml.
    return run(**settings, leakage=leakage or None, ignore=list(ignore) or None)
