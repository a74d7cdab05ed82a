"""Options that several commands share, as decorators."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from boxaudit_core import defaults

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

DETECTOR_HELP = "a transformers detector's name or folder, or an MMDetection config"
POSITIVE_INT = click.IntRange(min=1)


def combine(*decorators: Decorator) -> Decorator:
    """Make one decorator that acts as these do when they are written one above the other."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


def with_default(flag: str, default: Any, **settings: Any) -> Decorator:
    """An option whose help shows its default. Its type is the default's, unless `settings` names another."""
    return click.option(flag, default=default, show_default=True, **settings)


def _parse_class_map(ctx: click.Context, param: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str] | None:
    class_map = {}
    for pair in pairs:
        detector_class, equals_sign, dataset_class = pair.partition("=")
        if not equals_sign:
            raise click.BadParameter(f"wanted THEIRS=OURS, got {pair!r}")
        class_map[detector_class] = dataset_class
    return class_map or None


reading = combine(
    click.option("--images", metavar="DIR", help="The images, if they are not with the labels."),
    click.option("--format", help="coco, yolo, voc, kitti, bdd100k, cvat, label-studio or labelme, if it has several."),
    click.option("--names", metavar="FILE", help="YOLO class names: one a line, or YAML."),
    click.option("--split", help="Read only this split, such as train, val or test."),
)

dataset = combine(click.argument("dataset"), reading)

moved_dataset = combine(
    click.option("--dataset", help="The audited dataset, if it has moved."),
    click.option("--images", metavar="DIR", help="Its images, if they have moved."),
)

group_by = click.option(
    "--group-by", metavar="REGEX", help="Images whose names give the same match are near-duplicates."
)

class_map = click.option(
    "--map",
    "class_map",
    metavar="THEIRS=OURS",
    multiple=True,
    callback=_parse_class_map,
    help="A class that your detector names differently; may be repeated.",
)

detector = combine(
    click.option("--checkpoint", metavar="FILE", type=Path, help="The weights for an MMDetection config."),
    class_map,
)

predictions = combine(
    click.option("--predictions", metavar="PATH", help="Any model's output: COCO results, or a folder of YOLO text."),
    click.option("--prediction-names", metavar="FILE", help="Its classes by number, if they are not the dataset's."),
)

url = click.option("--url", help="A running boxaudit service.")

model_and_decisions = combine(
    click.option("--model", help="A model folder."),
    url,
    click.option("--decisions", metavar="PATH", type=Path, help="A review's decisions, or its audit's folder."),
)

policy = click.option("--policy", metavar="FILE", type=Path, help="Your labelling policy, in TOML.")

labels_only = click.option("--labels-only", is_flag=True, help="Do not copy the images.")

seed = with_default("--seed", defaults.SEED, help="Runs with the same seed give the same result.")

as_json = click.option("--json", "as_json", is_flag=True, help="Print everything, as JSON.")
