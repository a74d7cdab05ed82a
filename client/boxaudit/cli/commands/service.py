"""`serve`, `package` and `prefetch`."""

from pathlib import Path
from typing import Any

import click

from boxaudit.cli import options
from boxaudit.cli.parsing import Command, CommandWithEnvironment


@click.command(
    cls=CommandWithEnvironment,
    epilog="Each option is also read from the environment: --api-key-file from BOXAUDIT_API_KEY_FILE, and so on.",
)
@click.option("--model", help=f"A model folder, {options.DETECTOR_HELP}.")
@click.option("--torchserve-dir", metavar="DIR", type=Path, help="Use the TorchServe that runs in this folder.")
@options.with_default(
    "--backend", "embedded", type=click.Choice(["embedded", "torchserve"]), help="Where the model runs."
)
@options.with_default("--host", "127.0.0.1", help="The address to listen on.")
@options.with_default("--port", 8000, help="0 takes a free one.")
@click.option("--api-key-file", metavar="FILE", type=Path, help="Keys, one a line; or set BOXAUDIT_API_KEY.")
@click.option("--no-auth", is_flag=True, help="Let other machines call it with no key.")
@click.option("--cors-origin", metavar="ORIGIN", multiple=True, help="Let this site's pages call it; may be repeated.")
@options.with_default("--queue", 32, metavar="N", type=options.POSITIVE_INT, help="Single requests held at once.")
@options.with_default("--batch-queue", 8, metavar="N", type=options.POSITIVE_INT, help="Batches held at once.")
@options.detector
@options.policy
def serve(**settings: Any) -> None:
    """Answer the REST API."""
    from boxaudit.cli import serving

    serving.serve(**settings)


@click.command(cls=Command)
@click.argument("model")
@options.with_default("--out", "model_store", metavar="DIR", type=Path, help="For the archive.")
@options.detector
def package(**settings: Any) -> None:
    """Pack a model for TorchServe.

    MODEL is a model folder, a transformers detector's name or folder, or an MMDetection config.
    """
    from boxaudit.cli import serving

    print(serving.package(**settings))


@click.command(cls=Command)
@click.argument("model", required=False)
def prefetch(model: str | None) -> None:
    """Download pretrained weights now, for a machine that will have no network.

    MODEL is a model folder or name. Without it, this downloads what `fit` needs.
    """
    from boxaudit.cli import serving

    serving.prefetch(model)
