"""The command line's entry point: the list of commands, and the exit statuses."""

import sys
from collections.abc import Sequence

import click

from boxaudit.cli.commands import auditing, checking, datasets, experiments, integrations, reviewing, service
from boxaudit.cli.parsing import Group
from boxaudit_core.errors import BoxauditError

# Status 1 is kept for a command's own verdict: a failed check, or images that could not be checked.
EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

# In the order that --help lists them.
_COMMANDS = [
    experiments.demo,
    auditing.audit,
    reviewing.review,
    reviewing.apply,
    auditing.fit,
    auditing.merge,
    checking.check,
    datasets.describe,
    datasets.split,
    datasets.agree,
    service.serve,
    service.package,
    service.prefetch,
    integrations.label_studio,
    integrations.cvat,
    experiments.corrupt,
    experiments.evaluate,
    experiments.emnist_det,
]


@click.group(cls=Group, commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="boxaudit", message="boxaudit %(version)s")
def cli() -> None:
    """Finds wrong labels in object-detection datasets."""


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    args = list(sys.argv[1:] if argv is None else argv)
    try:
        # Calling `cli()` would turn Ctrl-C and a broken pipe into status 1, which means a failed check.
        with cli.make_context("boxaudit", args or ["--help"]) as context:
            return cli.invoke(context) or 0
    except click.exceptions.Exit as stop:  # after --help or --version
        return stop.exit_code
    except click.ClickException as error:
        error.show()
        return EXIT_ERROR
    except (BoxauditError, OSError) as error:
        from boxaudit_core.runtime.progress import printable

        print(f"boxaudit: {printable(str(error))}", file=sys.stderr)
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
