"""`label-studio` and `cvat`."""

from pathlib import Path
from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command
from boxaudit_core import defaults

_annotation_tool = options.combine(
    click.argument("host"),
    options.with_default(
        "--min-score", defaults.MIN_PROPOSAL_SCORE, metavar="P", help="Show proposals from this score."
    ),
    options.model_and_decisions,
    options.policy,
)


@click.command("label-studio", cls=Command, epilog="Set LABEL_STUDIO_API_KEY to your access token.")
@click.option("--project", metavar="ID", type=int, required=True, help="The number in the project's address.")
@click.option("--images", metavar="DIR", type=Path, help="A copy of the images, if Label Studio does not serve them.")
@click.option("--once", is_flag=True, help="Check every task, and stop.")
@_annotation_tool
def label_studio(**settings: Any) -> int:
    """Show suspect boxes on the tasks of a Label Studio project, as they are saved.

    HOST is Label Studio's address, such as http://localhost:8080.
    """
    from boxaudit.integrations.label_studio import connect

    return connect(**settings)


@click.command(
    cls=Command, epilog="Set CVAT_ACCESS_TOKEN to your personal access token, and for --listen, CVAT_WEBHOOK_SECRET."
)
@click.option("--project", metavar="ID", type=int, help="Check this project.")
@click.option("--task", metavar="ID", type=int, help="Check this task.")
@click.option("--job", metavar="ID", type=int, help="Check this job.")
@click.option("--listen", metavar="[HOST:]PORT", help="Go on to check each job when it is handed in, by webhook.")
@_annotation_tool
def cvat(**settings: Any) -> int:
    """Raise an issue in CVAT for each suspect box.

    HOST is CVAT's address, such as http://localhost:8080.
    """
    from boxaudit.integrations.cvat import connect

    return connect(**settings)
