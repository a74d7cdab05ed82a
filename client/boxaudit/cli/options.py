"""Each command's options."""

import os
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from boxaudit_core.records import DEFAULT_METHOD, METHODS, PAPER_THRESHOLDS

_DATASET = "a folder, a label file or a YOLO data.yaml"
_DETECTOR = "a transformers detector's name or folder, or an MMDetection config"
_THRESHOLDS = {
    "min_objectness": "proposals below this do not reach the second stage",
    "min_score": "boxes below this detection score are dropped",
    "match_iou": "a detection agrees with a label of its class from this overlap",
    "nms_iou": "for both suppressions",
    "max_proposals": "the most that reach the second stage",
}


def parser(commands: Mapping[str, Any]) -> ArgumentParser:
    """`commands` has the function that runs each. Its docstring is the command's help."""
    top = ArgumentParser(prog="boxaudit", description="Finds wrong labels in object-detection datasets.")
    choices = top.add_subparsers(required=True, metavar="COMMAND")
    for name, run in commands.items():
        command = choices.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        for add in _OPTIONS[name]:
            add(command)
    return top


class _Entry(Action):
    """Adds to a dictionary: under `const`, or else under what comes before the value's = sign."""

    def __call__(self, _: ArgumentParser, namespace: Namespace, value: Any, __: str | None = None) -> None:
        key = self.const
        if key is None:
            key, sign, value = value.partition("=")
            if not sign:
                raise ArgumentError(self, f"wanted {self.metavar}, got {key!r}")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {key: value})


def _dataset(to: ArgumentParser) -> None:
    to.add_argument("dataset", metavar="DATASET", help=_DATASET)
    _reading(to)


def _reading(to: ArgumentParser) -> None:
    to.add_argument("--images", metavar="DIR", help="the images, if they are not with the labels")
    to.add_argument(
        "--format", help="coco, yolo, voc, kitti, bdd100k, cvat, label-studio or labelme, if it has several"
    )
    to.add_argument("--names", metavar="FILE", help="YOLO class names: one a line, or YAML")
    to.add_argument("--split", help="read only this split, such as train, val or test")


def _groups(to: ArgumentParser) -> None:
    to.add_argument("--group-by", metavar="REGEX", help="images whose names give the same match are near-duplicates")


def _seed(to: ArgumentParser) -> None:
    to.add_argument("--seed", type=int, default=0, help="runs with one seed repeat (default: 0)")


def _policy(to: ArgumentParser) -> None:
    to.add_argument("--policy", metavar="FILE", type=Path, help="your labelling policy, in TOML")


def _json(to: ArgumentParser) -> None:
    to.add_argument("--json", action="store_true", dest="as_json", help="print everything, as JSON")


def _detector(to: ArgumentParser) -> None:
    to.add_argument("--checkpoint", metavar="FILE", type=Path, help="the weights for an MMDetection config")
    _class_map(to)


def _class_map(to: ArgumentParser) -> None:
    pairing = "a class that your detector names differently; may be repeated"
    to.add_argument("--map", metavar="THEIRS=OURS", action=_Entry, dest="class_map", help=pairing)


def _predictions(to: ArgumentParser) -> None:
    to.add_argument("--predictions", metavar="PATH", help="any model's: COCO results, or a folder of YOLO text")
    to.add_argument("--prediction-names", metavar="FILE", help="its classes by number, if they are not the dataset's")


def _thresholds(to: ArgumentParser) -> None:
    group = to.add_argument_group("thresholds of the paper's methods")
    for name, meaning in _THRESHOLDS.items():
        default, flag = getattr(PAPER_THRESHOLDS, name), f"--{name.replace('_', '-')}"
        told = f"{meaning} (default: {default:g})"
        group.add_argument(
            flag, metavar="N", type=type(default), action=_Entry, const=name, dest="thresholds", help=told
        )


def _audited(to: ArgumentParser) -> None:
    to.add_argument("audit", metavar="DIR", type=Path, help="an audit's folder")


def _moved(to: ArgumentParser) -> None:
    to.add_argument("--dataset", help="the audited dataset, if it has moved")
    to.add_argument("--images", metavar="DIR", help="its images, if they have moved")


def _demo(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="DIR", type=Path, default=Path("demo"), help="(default: demo)")


def _audit(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="DIR", required=True, help="for the report and a fitted model")
    to.add_argument("--model", help=f"a model folder, {_DETECTOR} (default: fit one)")
    to.add_argument("--url", help="a running boxaudit service")
    to.add_argument("--concurrency", metavar="N", type=_positive, default=2, help="batches at once (default: 2)")
    to.add_argument("--shard", metavar="I/N", help="audit only this part, from 0/N; needs a model folder or --url")
    to.add_argument("--refit", action="store_true", help="fit again, even if DIR/model could be reused")
    to.add_argument("--method", choices=METHODS, default=DEFAULT_METHOD, help="how to rank (default: %(default)s)")


def _review(to: ArgumentParser) -> None:
    to.add_argument("--reviewer", metavar="NAME", help="recorded with each decision (default: your login name)")
    to.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: a free one)")
    to.add_argument("--no-browser", action="store_false", dest="browser", help="only print the address")


def _apply(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="FIXED", help="a new folder for the copy")
    to.add_argument("--dry-run", action="store_true", help="only list what would change")
    to.add_argument("--above", metavar="P", type=float, help="also apply unreviewed proposals from this probability")
    to.add_argument("--repair", action="store_true", help="also clip overhanging boxes and remove exact duplicates")
    to.add_argument("--drop-masks", action="store_true", help="move a box even if its mask or polygon must go")
    to.add_argument("--labels-only", action="store_true", help="do not copy the images")


def _fit(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="MODEL", required=True, help="the model folder to write")
    to.add_argument("--model", help=f"to calibrate: {_DETECTOR}")


def _corrupt(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="DIR", required=True, help="for noisy.json and truth.json")
    to.add_argument("--gamma", type=float, default=0.2, help="the share of labels to corrupt (default: 0.2)")


def _evaluate(to: ArgumentParser) -> None:
    to.add_argument("reports", metavar="REPORT", nargs="+", help="an audit's folder, or a report.json")
    to.add_argument("--truth", metavar="FILE", help="the known errors (default: use the review's decisions)")
    to.add_argument("--match", choices=("overlap", "id"), default="overlap", help="(default: overlap, as the paper)")
    to.add_argument("--iou", type=float, default=PAPER_THRESHOLDS.match_iou, help="for a find (default: %(default)s)")
    to.add_argument("--top", metavar="K", type=int, help="for precision at k (default: 100; for a review, 200)")
    to.add_argument("--out", metavar="DIR", help="for the figures as JSON, and the ROC and precision-recall plots")


def _emnist_det(to: ArgumentParser) -> None:
    to.add_argument("glyphs", metavar="GLYPHS", help="an IDX file of images with its labels beside it, CSV or NPZ")
    to.add_argument("backgrounds", metavar="BACKGROUNDS", help="a folder of photographs")
    to.add_argument("--out", metavar="DIR", required=True, help="a new folder")
    to.add_argument("--train", metavar="N", type=int, default=20_000, help="images (default: %(default)s)")
    to.add_argument("--test", metavar="N", type=int, default=2_000, help="images (default: %(default)s)")


def _package(to: ArgumentParser) -> None:
    to.add_argument("model", metavar="MODEL", help=f"a model folder, {_DETECTOR}")
    to.add_argument("--out", metavar="DIR", type=Path, default=Path("model_store"), help="(default: model_store)")


def _check(to: ArgumentParser) -> None:
    to.epilog = (
        "Exits 0 for passed, 1 for failed, 2 for could not check. Reads [tool.boxaudit.check] in pyproject.toml."
    )
    to.add_argument("dataset", metavar="DATASET", nargs="?", help=_DATASET)
    to.add_argument("--since", metavar="GIT_REF", help="check only what has changed since this commit or branch")
    to.add_argument("--max-error-rate", metavar="SHARE", type=float, help="fail if it is surely above (default: 0.05)")
    to.add_argument("--leakage", action="store_true", default=None, help="fail on near-duplicates across splits")
    to.add_argument("--ignore", metavar="RULE", action="append", help="leave this rule out; may be repeated")
    to.add_argument("--out", metavar="DIR", help="for a report to send back")
    to.add_argument("--junit", metavar="FILE", help="write JUnit XML")
    to.add_argument("--github", action="store_true", help="write GitHub annotations and a step summary")


def _asked(to: ArgumentParser) -> None:
    to.add_argument("--model", help="a model folder")
    to.add_argument("--url", help="a running boxaudit service")
    to.add_argument("--decisions", metavar="PATH", type=Path, help="a review's decisions, or its audit's folder")


def _tool(to: ArgumentParser) -> None:
    to.add_argument("host", metavar="HOST", help="its address, such as http://localhost:8080")
    to.add_argument("--min-score", metavar="P", type=float, default=0.5, help="show proposals from this (default: 0.5)")


def _label_studio(to: ArgumentParser) -> None:
    to.epilog = "Set LABEL_STUDIO_API_KEY to your access token."
    to.add_argument("--project", metavar="ID", type=int, required=True, help="the number in its address")
    to.add_argument("--images", metavar="DIR", type=Path, help="a copy of the images, if it does not serve them itself")
    to.add_argument("--once", action="store_true", help="check every task, and stop")


def _cvat(to: ArgumentParser) -> None:
    to.epilog = "Set CVAT_ACCESS_TOKEN to your personal access token, and for --listen, CVAT_WEBHOOK_SECRET."
    for scope in ("project", "task", "job"):
        to.add_argument(f"--{scope}", metavar="ID", type=int, help=f"check this {scope}")
    to.add_argument("--listen", metavar="[HOST:]PORT", help="go on to check each job when it is handed in, by webhook")


def _describe(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="DIR", help="for a page, with pictures of the duplicates")
    to.add_argument("--audit", metavar="DIR", help="an audit of it, to say where its errors lie")
    to.add_argument("--recall", type=float, default=0.8, help="that you expect to measure (default: 0.8)")
    to.add_argument("--margin", type=float, default=0.05, help="to measure it within (default: 0.05)")
    to.add_argument("--accuracy", type=float, default=0.9, help="to correct for wrong classes (default: 0.9)")
    to.add_argument(
        "--wrong-classes", metavar="SHARE", type=float, help="of the labels (default: the audit's estimate)"
    )


def _split(to: ArgumentParser) -> None:
    to.add_argument("--out", metavar="DIR", help="a new folder for the copy (default: only show the splits)")
    sizes = "of train, val and perhaps test (default: 70 15 15)"
    to.add_argument("--sizes", metavar="N", type=float, nargs="+", default=(70, 15, 15), help=sizes)
    to.add_argument("--group-field", metavar="NAME", help="also keep images together that share this field's value")
    to.add_argument("--labels-only", action="store_true", help="do not copy the images")


def _agree(to: ArgumentParser) -> None:
    to.add_argument("first", metavar="A", help=_DATASET)
    to.add_argument("second", metavar="B", help="another labelling of its images")
    to.add_argument("--out", metavar="DIR", help="for the disagreements, which `review` opens")


def _merge(to: ArgumentParser) -> None:
    to.add_argument("shards", metavar="DIR", nargs="+", help="each shard's folder, or the folder that holds them")
    to.add_argument("--out", metavar="DIR", required=True, help="for the whole report")


def _prefetch(to: ArgumentParser) -> None:
    to.add_argument("model", metavar="MODEL", nargs="?", help="a model folder or name (default: what `fit` needs)")


def _serve(to: ArgumentParser) -> None:
    to.epilog = "Each option is also read from the environment: --api-key-file from BOXAUDIT_API_KEY_FILE, and so on."
    to.add_argument("--model", help=f"a model folder, {_DETECTOR}")
    to.add_argument("--torchserve-dir", metavar="DIR", type=Path, help="use the TorchServe that runs in this folder")
    to.add_argument("--backend", choices=("embedded", "torchserve"), default="embedded", help="(default: embedded)")
    to.add_argument("--host", default="127.0.0.1", help="(default: 127.0.0.1)")
    to.add_argument("--port", type=int, default=8000, help="(default: 8000; 0 takes a free one)")
    to.add_argument("--api-key-file", metavar="FILE", type=Path, help="keys, one a line; or set BOXAUDIT_API_KEY")
    to.add_argument("--no-auth", action="store_true", help="let other machines call it with no key")
    to.add_argument(
        "--cors-origin", metavar="ORIGIN", action="append", help="let this site's pages call it; may be repeated"
    )
    to.add_argument(
        "--queue", metavar="N", type=_positive, default=32, help="single requests held at once (default: 32)"
    )
    to.add_argument("--batch-queue", metavar="N", type=_positive, default=8, help="batches held at once (default: 8)")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"wanted a whole number from 1, got {text!r}")
    return int(text)


def from_environment(given: Sequence[str]) -> list[str]:
    """The options of `serve` that variables set, and that are not among those given."""
    serve, options = ArgumentParser(add_help=False), []
    for add in _OPTIONS["serve"]:
        add(serve)
    for action in serve._actions:
        flag = action.option_strings[0]
        value = os.environ.get(f"BOXAUDIT_{flag[2:].replace('-', '_').upper()}")
        # Kubernetes sets BOXAUDIT_PORT to an address wherever a Service is called boxaudit.
        if not value or value.startswith("tcp://") or any(word.partition("=")[0] == flag for word in given):
            continue
        if action.nargs == 0:
            options += [flag] * (value.lower() in ("1", "true", "yes"))
        else:
            options += [f"{flag}={one.strip()}" for one in (value.split(",") if flag in _REPEATED else [value])]
    return options


_REPEATED = ("--cors-origin", "--map")
_OPTIONS = {
    "demo": (_demo, _seed),
    "audit": (_dataset, _groups, _audit, _detector, _predictions, _seed, _policy, _thresholds),
    "review": (_audited, _moved, _review),
    "apply": (_audited, _moved, _apply),
    "fit": (_dataset, _groups, _fit, _detector, _predictions, _seed),
    "merge": (_merge, _moved),
    "check": (_check, _reading, _groups, _asked, _predictions, _class_map, _policy, _json),
    "label-studio": (_tool, _label_studio, _asked, _policy),
    "cvat": (_tool, _cvat, _asked, _policy),
    "describe": (_dataset, _groups, _describe, _json),
    "split": (_dataset, _groups, _split, _seed, _json),
    "agree": (_agree, _reading, _json),
    "corrupt": (_dataset, _corrupt, _seed),
    "evaluate": (_evaluate, _json),
    "emnist-det": (_emnist_det, _seed),
    "package": (_package, _detector),
    "prefetch": (_prefetch,),
    "serve": (_serve, _detector, _policy),
}
