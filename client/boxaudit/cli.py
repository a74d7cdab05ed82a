"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxaudit_core.errors import BoxauditError
from boxaudit_core.records import DEFAULT_METHOD, METHODS


def main(argv: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    try:
        options.pop("run")(**options)
    except (BoxauditError, OSError) as error:
        from boxaudit_core.progress import printable

        print(f"boxaudit: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="boxaudit", description="Finds wrong labels in object-detection datasets.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Any, *parents: argparse.ArgumentParser) -> argparse.ArgumentParser:
        added = commands.add_parser(run.__name__.strip("_"), help=run.__doc__, description=run.__doc__, parents=parents)
        added.set_defaults(run=run)
        return added

    reading = argparse.ArgumentParser(add_help=False)
    reading.add_argument("dataset", metavar="DATASET", help="a folder, a COCO file or a YOLO data.yaml")
    reading.add_argument("--images", metavar="DIR", help="the images, if they are not with the labels")
    reading.add_argument("--format", help="coco, yolo or voc, if the folder holds several")
    reading.add_argument("--names", metavar="FILE", help="YOLO class names: one a line, or YAML")
    reading.add_argument("--split", help="read only this split, such as train, val or test")
    reading.add_argument(
        "--group-by", metavar="REGEX", help="images whose names give the same match are near-duplicates"
    )
    seeded = argparse.ArgumentParser(add_help=False)
    seeded.add_argument("--seed", type=int, default=0, help="runs with one seed repeat (default: 0)")

    ruled = argparse.ArgumentParser(add_help=False)
    ruled.add_argument("--policy", metavar="FILE", type=Path, help="your labelling policy, in TOML")

    demo = command(_demo, seeded)
    demo.add_argument("--out", metavar="DIR", type=Path, default=Path("demo"), help="(default: demo)")

    audit = command(_audit, reading, seeded, ruled)
    audit.add_argument("--out", metavar="DIR", required=True, help="for report.json, report.html and a fitted model")
    source = audit.add_mutually_exclusive_group()
    source.add_argument("--model", help="a model folder, or a transformers detector (default: fit one)")
    source.add_argument("--url", help="a running boxaudit service")
    audit.add_argument("--method", choices=METHODS, default=DEFAULT_METHOD, help="how to rank (default: %(default)s)")

    fit = command(_fit, reading, seeded)
    fit.add_argument("--out", metavar="MODEL", required=True, help="the model folder to write")
    fit.add_argument("--model", help="a transformers detector to calibrate, such as facebook/detr-resnet-50")

    command(_describe, reading).add_argument(
        "--json", action="store_true", dest="as_json", help="print everything, as JSON"
    )

    package = command(_package)
    package.add_argument("model", metavar="MODEL", type=Path, help="a model folder")
    package.add_argument("--out", metavar="DIR", type=Path, default=Path("model_store"), help="(default: model_store)")

    serve = command(_serve, ruled)
    served = serve.add_mutually_exclusive_group(required=True)
    served.add_argument("--model", type=Path, help="a model folder")
    served.add_argument(
        "--torchserve-dir", metavar="DIR", type=Path, help="use the TorchServe that is running in this folder"
    )
    serve.add_argument("--backend", choices=("embedded", "torchserve"), default="embedded", help="(default: embedded)")
    serve.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    serve.add_argument("--port", type=int, default=8000, help="(default: 8000; 0 takes a free one)")
    serve.add_argument("--no-auth", action="store_true", help="allow a --host that other machines can reach")
    return parser


def _demo(out: Path, seed: int) -> None:
    """Make a small dataset, plant errors in it, and find them."""
    from boxaudit import demo, terminal

    outcome = demo.run(out, seed)
    terminal.show_report(outcome.report, outcome.folder)
    print(f"\nFound {outcome.found} of the {outcome.planted} planted errors in the top {outcome.planted} proposals.")


def _audit(**options: Any) -> None:
    """Rank a dataset's likely label errors."""
    from boxaudit import auditing, terminal

    terminal.show_report(auditing.audit(**options, progress=True), Path(options["out"]))


def _fit(**options: Any) -> None:
    """Fit a model on a dataset's own labels."""
    from boxaudit import auditing, terminal

    terminal.show_model(auditing.fit(**options, progress=True), Path(options["out"]))


def _describe(as_json: bool, **options: Any) -> None:
    """Count what a dataset holds and check it by rules, with no model."""
    from boxaudit import describing, terminal

    description = describing.describe(**options, progress=True)
    if as_json:
        print(json.dumps(description, indent=1))
    else:
        terminal.show_description(description)


def _package(model: Path, out: Path) -> None:
    """Pack a model for TorchServe."""
    from boxaudit import extras

    extras.require("torchserve", "Packaging a model")
    from boxaudit_handlers.archive import package

    print(package(model, out))


def _serve(**options: Any) -> None:
    """Answer the REST API."""
    from boxaudit.serving import serve

    serve(**options)
