"""Where the command line is parsed or listed differently from click's own way."""

import os
import re
from itertools import pairwise, takewhile
from typing import Any

import click

_OPTION_PATTERN = re.compile(r"--|-[A-Za-z]")


class Group(click.Group):
    """Lists its commands in the order given, not alphabetically."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


class Command(click.Command):
    """The class of every boxaudit command."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """The whole first line of the help, which click would cut short."""
        return (self.help or "").partition("\n")[0]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # click takes any word as a value. With an empty variable, `--out $OUT --dry-run` would then write files.
        flags_with_values = [option.opts[0] for option in _options_of(self) if not option.is_flag]
        for word, next_word in pairwise(args):
            if word == "--":
                break
            if word in flags_with_values and _OPTION_PATTERN.match(next_word):
                ctx.fail(f"Option '{word}' requires an argument.")
        return super().parse_args(ctx, args)


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """Several numbers after one flag, as in `--sizes 70 15 15`. The command must be a `CommandWithNumbers`."""

    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[float]:
        return [click.FLOAT.convert(word, param, ctx) for word in value.split(" ")]


class CommandWithNumbers(Command):
    """click has no option with a variable number of values, so this joins those of a `Numbers` option into one."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        flags = [option.opts[0] for option in _options_of(self) if isinstance(option.type, Numbers)]
        joined = list(args)
        # From the right, so that joining does not move the words that are still to come.
        for index in reversed(range(len(args))):
            if args[index] in flags:
                start = index + 1
                numbers = list(takewhile(_is_number, args[start:]))
                if numbers:
                    joined[start : start + len(numbers)] = [" ".join(numbers)]
        return super().parse_args(ctx, joined)


class CommandWithEnvironment(Command):
    """Reads an option that is not on the command line from a variable: --batch-queue from BOXAUDIT_BATCH_QUEUE."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        values = {}
        for option in _options_of(self):
            variable = "BOXAUDIT_" + option.opts[0].removeprefix("--").replace("-", "_").upper()
            text = os.environ.get(variable)
            # Kubernetes sets BOXAUDIT_PORT to a tcp:// address wherever a Service is called boxaudit.
            if option.name and text and not text.startswith("tcp://"):
                values[option.name] = _parse_variable(option, text)
        ctx.default_map = values
        return super().parse_args(ctx, args)


def _parse_variable(option: click.Option, text: str) -> bool | str | list[str]:
    if option.is_flag:
        return text.lower() in ("1", "true", "yes")
    if option.multiple:
        return [item.strip() for item in text.split(",")]
    return text.strip()


def _options_of(command: click.Command) -> list[click.Option]:
    return [param for param in command.params if isinstance(param, click.Option)]


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
