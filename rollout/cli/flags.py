"""Declares options as `--help` shows them, and gathers several into one argument."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

from rollout_transports.errors import UsageError

COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)
PAUSE = click.FloatRange(min=0)
SHARE = click.FloatRange(0, 1)

_TYPES = {
    "N": COUNT,
    "MB": COUNT,
    "S": SECONDS,
    "R": float,
    "SHARE": SHARE,
    "DIR": click.Path(path_type=Path),
    "PEM": click.Path(exists=True, dir_okay=False),
}

Command: TypeAlias = Callable[..., None]
Options: TypeAlias = Callable[[Command], Command]


def option(usage: str, help: str, *names: str, **more: Any) -> Options:
    """`usage` is a switch such as `--strict`, or a flag and its value: `--samples N`.

    The value is a choice such as `[ws|http]`, a JSON object, one of `_TYPES`, or else text.
    `names` and `more` go to `click.option`.
    """
    flag, _, value = usage.partition(" ")
    implied: dict[str, Any] = {"metavar": value, "type": _TYPES.get(value)}
    if not value:
        implied = {"is_flag": True}
    elif "|" in value:
        implied = {"type": click.Choice(value.strip("[]").split("|"))}
    elif value == "JSON":
        implied["callback"] = lambda _context, _option, text: text and json_object(text, flag)
    return click.option(flag, *names, help=help, **(implied | more))


def together(*options: Options) -> Options:
    def decorate(command: Command) -> Command:
        for each in reversed(options):
            command = each(command)
        return command

    return decorate


def gathered(name: str, make: Callable[..., Any], *options: Options) -> Options:
    """The command gets one argument, `name`, which `make` builds from the options' values."""
    keys = [str(each.name) for each in parameters_of(together(*options))]

    def gather(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(*arguments: Any, **given: Any) -> None:
            given[name] = make(**{key: given.pop(key) for key in keys})
            command(*arguments, **given)

        return wrapper

    return together(*options, gather)


def parameters_of(options: Options) -> list[click.Parameter]:
    return click.command()(options(lambda: None)).params


def json_object(text: str, flag: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} is not JSON ({error}); quote it like '{{\"key\": 1}}'") from None
    if not isinstance(value, dict):
        raise UsageError(f"{flag} must be a JSON object, like '{{\"key\": 1}}'")
    return value
