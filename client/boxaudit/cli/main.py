"""The command line. Each command imports what it needs when it runs, so that --help is instant."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from boxaudit.cli.options import from_environment, parser
from boxaudit_core.errors import BoxauditError

if TYPE_CHECKING:
    from boxaudit_core.records import Report


def main(argv: Sequence[str] | None = None) -> int:
    commands: list[Any] = [_demo, _audit, _review, _apply, _fit, _merge, _check, _describe, _split, _agree]
    commands += [_serve, _package, _prefetch, _label_studio, _cvat, _corrupt, _evaluate, _emnist_det]
    words = list(sys.argv[1:] if argv is None else argv)
    if words == ["--version"]:
        from importlib.metadata import version

        print(f"boxaudit {version('boxaudit')}")
        return 0
    if not words:
        words = ["--help"]
    if words[0] == "serve":
        words[1:1] = from_environment(words)
    options = vars(parser({run.__name__[1:].replace("_", "-"): run for run in commands}).parse_args(words))
    try:
        return options.pop("run")(**options) or 0
    except (BoxauditError, OSError) as error:
        from boxaudit_core.runtime.progress import printable

        print(f"boxaudit: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _demo(out: Path, seed: int) -> None:
    """Make a small dataset, plant errors in it, and find them."""
    from boxaudit.cli import terminal
    from boxaudit.experiments import demo

    outcome = demo.run(out, seed)
    terminal.show_report(outcome.report, outcome.folder)
    print(f"\nFound {outcome.found} of the {outcome.planted} planted errors in the top {outcome.planted} proposals.")


def _audit(**options: Any) -> int:
    """Rank a dataset's likely label errors."""
    from boxaudit.auditing.audit import audit

    return _reported(audit(**options, progress=True), options["out"])


def _merge(**options: Any) -> int:
    """Join the reports of an audit's shards."""
    from boxaudit.auditing.shards import merge

    return _reported(merge(**options), options["out"])


def _reported(report: "Report", out: str) -> int:
    from boxaudit.cli import terminal

    terminal.show_report(report, Path(out))
    return int(report.summary.images_not_checked > 0)


def _review(**options: Any) -> None:
    """Accept or reject an audit's proposals in your browser."""
    from boxaudit.review.server import serve

    serve(**options)


def _apply(**options: Any) -> None:
    """Write the accepted fixes to a copy of the dataset."""
    from boxaudit.cli import terminal
    from boxaudit.datasets import applying

    terminal.show_changes(applying.apply(**options), None if options["dry_run"] else Path(options["out"]))


def _fit(**options: Any) -> None:
    """Fit a model on a dataset's own labels, or calibrate your detector on them."""
    from boxaudit.auditing import modelling
    from boxaudit.cli import terminal

    terminal.show_model(modelling.fit(**options, progress=True), Path(options["out"]))


def _describe(as_json: bool, **options: Any) -> None:
    """Count a dataset, check it by rules, and say how far its numbers can be trusted."""
    from boxaudit.cli import terminal
    from boxaudit.datasets import describing

    _show(describing.describe(**options, progress=True), as_json, terminal.show_description)
    if options["out"] and not as_json:
        terminal.show([f"Page: {Path(options['out'], 'description.html')}"])


def _split(as_json: bool, **options: Any) -> None:
    """Make splits that keep near-duplicates together and the classes balanced."""
    from boxaudit.cli import terminal
    from boxaudit.datasets import splitting

    _show(splitting.split(**options, progress=True), as_json, partial(terminal.show_splits, out=options["out"]))


def _agree(as_json: bool, **options: Any) -> None:
    """Compare two labellings of the same images."""
    from boxaudit.cli import terminal
    from boxaudit.datasets import agreeing

    _show(agreeing.agree(**options, progress=True), as_json, partial(terminal.show_agreement, out=options["out"]))


def _check(**options: Any) -> int:
    """Pass or fail a batch of labels, for CI."""
    from boxaudit.checking.command import run

    return run(**options)


def _label_studio(**options: Any) -> int:
    """Show suspect boxes on the tasks of a Label Studio project, as they are saved."""
    from boxaudit.integrations.label_studio import connect

    return connect(**options)


def _cvat(**options: Any) -> int:
    """Raise an issue in CVAT for each suspect box."""
    from boxaudit.integrations.cvat import connect

    return connect(**options)


def _corrupt(**options: Any) -> None:
    """Plant the paper's errors in a copy of a dataset's labels."""
    from boxaudit.cli import terminal
    from boxaudit.experiments import corrupting

    terminal.show_truth(corrupting.corrupt(**options, progress=True), Path(options["out"]))


def _evaluate(as_json: bool, **options: Any) -> None:
    """Measure reports against known errors, or against a review."""
    from boxaudit.cli import terminal
    from boxaudit.experiments import evaluating

    _show(evaluating.evaluate(**options), as_json, terminal.show_evaluation)


def _emnist_det(**options: Any) -> None:
    """Draw handwritten glyphs on photographs: a dataset with exact labels."""
    from boxaudit.experiments.glyph_images import emnist_det

    emnist_det(**options, progress=True)


def _package(**options: Any) -> None:
    """Pack a model for TorchServe."""
    from boxaudit.cli.serving import package

    print(package(**options))


def _prefetch(model: str | None) -> None:
    """Download pretrained weights now, for a machine that will have no network."""
    from boxaudit.cli.serving import prefetch

    prefetch(model)


def _serve(**options: Any) -> None:
    """Answer the REST API."""
    from boxaudit.cli.serving import serve

    serve(**options)


def _show(result: dict[str, Any], as_json: bool, as_text: Any) -> None:
    if as_json:
        print(json.dumps(result, indent=1))
    else:
        as_text(result)
