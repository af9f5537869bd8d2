"""Declares flags, by hand or from a model of options, and lays out `--help` and `--help-all`."""

import functools
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args, get_origin

import click

from rollout_transports.errors import UsageError

from ..options import Options
from ..options.base import Count, NumberRange, Pause, Reward, Seconds

Callback: TypeAlias = Callable[..., None]
Decorator: TypeAlias = Callable[[Callback], Callback]

_PAIR = re.compile(r"'?[A-Z]+(=|:(?= )) ?[A-Z]+'?")


def _parts(annotation: Any) -> Iterator[Any]:
    """Yield a type and all that is nested in it, with the function of each validator."""
    yield getattr(annotation, "func", annotation)
    for each in get_args(annotation):
        yield from _parts(each)


class _Number(click.ParamType):  # type: ignore[type-arg,unused-ignore]
    name = "number"

    def __init__(self, allowed: NumberRange) -> None:
        self._allowed = allowed

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._allowed(self._allowed.kind(value))
        except ValueError:
            self.fail(f"it is {value}; use {self._allowed.wanted}", param, ctx)


COUNT, PAUSE, _SECONDS, _REWARD = (
    _Number(get_args(each)[1].func) for each in (Count, Pause, Seconds, Reward)
)
_TYPES = {
    "N": COUNT,
    "S": _SECONDS,
    "R": _REWARD,
    "DIR": click.Path(path_type=Path),
    "PEM": click.Path(exists=True, dir_okay=False),
}


class Flag(click.Option):
    """An option that knows its heading in `--help-all`."""

    def __init__(self, *arguments: Any, heading: str = "Options", **more: Any) -> None:
        super().__init__(*arguments, **more)
        self.heading = heading


def option(usage: str, help: str, *names: str, **more: Any) -> Decorator:
    """Declare a switch such as `--strict`, or a flag and its value such as `--samples N`.

    The value's name sets its type: a choice such as `[ws|http]`, `JSON` for an object, a pair such
    as `KEY=VALUE` for a dict, `PRICES`, one of `_TYPES`, or else text. `names` and `more` go to
    click.
    """
    flag, _, value = usage.partition(" ")
    implied: dict[str, Any] = {"metavar": value, "type": _TYPES.get(value)}
    if not value:
        implied = {"is_flag": True}
    elif "|" in value:
        implied = {"type": click.Choice(value.strip("[]").split("|"))}
    elif value == "JSON":
        implied["callback"] = lambda _context, _option, given: _read_json(given, flag)
    elif value == "SPEC":
        implied["callback"] = lambda _context, _option, text: text and _read_score(text)
    elif value == "PRICES":
        implied["callback"] = lambda _context, _option, text: text and _read_prices(text, flag)
    elif pair := _PAIR.fullmatch(value):
        implied["multiple"] = True
        implied["callback"] = lambda _context, _option, texts: _read_pairs(texts, pair[1], usage)
    return click.option(flag, *names, cls=Flag, help=help, **(implied | more))


def json_object(text: str, flag: str) -> dict[str, Any]:
    """Parse a flag's value as a JSON object, or raise `UsageError`."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{flag} is not JSON ({error}); quote it like '{{\"key\": 1}}'") from None
    if not isinstance(value, dict):
        raise UsageError(f"{flag} must be a JSON object, like '{{\"key\": 1}}'")
    return value


def _read_json(given: str | tuple[str, ...] | None, flag: str) -> Any:
    if isinstance(given, tuple):
        return tuple(json_object(each, flag) for each in given)
    return json_object(given, flag) if given else None


def _read_score(text: str) -> Any:
    return json_object(text, "a judge") if text.lstrip().startswith("{") else text


def _read_prices(text: str, flag: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return json_object(text, flag)
    usage = f"{flag} input=1.25,cached=0.125,output=10"
    try:
        return {kind: float(it) for kind, it in _read_pairs(text.split(","), "=", usage).items()}
    except (UsageError, ValueError):
        raise UsageError(f"{flag} has one number for each kind of token; write {usage}") from None


def _read_pairs(texts: Sequence[str], separator: str, usage: str) -> dict[str, Any]:
    pairs: dict[str, Any] = {}
    for name, found, value in (map(str.strip, each.partition(separator)) for each in texts):
        if not found:
            raise UsageError(f"a {separator!r} is missing; write {usage}")
        if name in pairs:
            raise UsageError(f"give each {usage.split()[0]} a name of its own")
        pairs[name] = _read_score(value) if usage.endswith("SPEC") else value
    return pairs


def flag_for(model: type[Options], name: str) -> str:
    """Return the flag that sets an option, with its dashes, or "" if it has none."""
    flag = model.usage(name).flag
    return "--" + (name.replace("_", "-") if flag is True else flag) if flag else ""


def _declare(model: type[Options], name: str, heading: str) -> Iterator[Decorator]:
    """Yield the flags for one field. They have no defaults, so that the model's stand."""
    field, flag, value = model.model_fields[name], flag_for(model, name), model.usage(name).metavar
    parts = [part for each in (field.annotation, *field.metadata) for part in _parts(each)]
    more: dict[str, Any] = {"heading": heading}
    help, default = field.description or "", field.default
    if number := next((each for each in parts if isinstance(each, NumberRange)), None):
        value, more["type"] = value or number.metavar, _Number(number)
    elif choices := next((get_args(each) for each in parts if get_origin(each) is Literal), None):
        value = f"[{'|'.join(choices)}]"
    elif not value and bool not in parts:
        raise TypeError(f"the option {name} needs a metavar, or a type such as Count or Seconds")
    elif not value and default is not False:
        flag, more["default"] = f"{flag}/--no-{flag[2:]}", None
    if default == () or _PAIR.fullmatch(value):
        help, more["multiple"] = f"{help} Repeatable.", True
    if default:
        shown = "on" if default is True else f"{default:g}" if type(default) is float else default
        help += f"  [default: {shown}]"
    yield option(f"{flag} {value}".strip(), help, **more)
    if number and default and type(None) in parts:
        yield option(f"--no-{flag[2:]}", f"Turn {flag[2:]} off.", heading=heading)


def declare_flags(
    model: type[Options], heading: str = "Options", *, without: Collection[str] = ()
) -> Decorator:
    """Declare a flag for each of a model's options. `given_options` reads their values back."""
    names = [name for name in model.model_fields if flag_for(model, name) and name not in without]
    return together(*(each for name in names for each in _declare(model, name, heading)))


def given_options(model: type[Options], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a model's options that were given, from the values that click parsed."""
    given: dict[str, Any] = {}
    for name, field in model.model_fields.items():
        key = flag_for(model, name)[2:].replace("-", "_")
        value = values.get(key)
        if values.get(f"no_{key}"):
            given[name] = None
        elif value not in (None, (), {}) and not (value is False and field.default is False):
            given[name] = value
    return given


def flags_of(
    model: type[Options], argument: str, heading: str = "Options", *, without: Collection[str] = ()
) -> Decorator:
    """Give a command a model's flags, and as `argument` a dict of the options that were given."""
    flags = declare_flags(model, heading, without=without)
    return gathered(argument, lambda **values: given_options(model, values), flags)


def together(*decorators: Decorator) -> Decorator:
    """Combine several decorators, keeping their order in the help."""
    return lambda command: functools.reduce(lambda f, each: each(f), decorators[::-1], command)


def gathered(argument: str, make: Callable[..., Any], *flags: Decorator) -> Decorator:
    """Give a command one `argument`, which `make` builds from the values of these flags."""
    keys = [str(each.name) for each in parameters_of(together(*flags))]

    def gather(command: Callback) -> Callback:
        @functools.wraps(command)
        def wrapper(*arguments: Any, **given: Any) -> None:
            made = make(**{key: given.pop(key) for key in keys})
            command(*arguments, **given, **{argument: made})

        return wrapper

    return together(*flags, gather)


def parameters_of(flags: Decorator) -> list[click.Parameter]:
    """Return the parameters that a decorator declares."""
    return click.command()(flags(lambda: None)).params


def flag_of(parameter: click.Parameter) -> str:
    """Return a parameter's longest flag, without its dashes."""
    return max(parameter.opts, key=len).removeprefix("--")


class Command(click.Command):
    """A command whose `--help` shows the `common` flags, and `--help-all` every one.

    Without `common`, both show them all. `heading` overrides the headings of the flags.
    """

    def __init__(
        self,
        *arguments: Any,
        common: Sequence[str] = (),
        heading: Callable[[click.Parameter], str] | None = None,
        **more: Any,
    ) -> None:
        super().__init__(*arguments, **more)
        self._common = common
        self._heading = heading or (lambda each: getattr(each, "heading", "Options"))
        help, eager = "Show every option and exit.", {"is_eager": True, "expose_value": False}
        self.params += parameters_of(option("--help-all", help, callback=_show_all, **eager))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = {flag_of(e): e for e in self.get_params(ctx) if isinstance(e, click.Option)}
        brief = self._common and not ctx.meta.get("help all")
        sections: dict[str, list[Any]] = {"Options": []}
        for name in [*self._common, "help-all", "help"] if brief else flags:
            if (each := flags.get(name)) and (row := each.get_help_record(ctx)):
                sections.setdefault("Options" if brief else self._heading(each), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


def _show_all(ctx: click.Context, _option: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta["help all"] = True
        click.echo(ctx.get_help())
        ctx.exit()
