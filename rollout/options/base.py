"""How an option is declared, checked and taken from a function's keywords."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator, ValidationError
from pydantic_core import ErrorDetails, PydanticCustomError

from rollout_transports.errors import UsageError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Usage:
    """Where and how an option is offered. These are the extra arguments of `option`."""

    metavar: str = ""
    """What stands for the flag's value in `--help`. Numbers, switches and choices need none."""
    flag: str | bool = True
    """The flag's name, if that is not the field's with dashes. False if only Python has it."""
    affects_results: bool = True
    """Whether a run stores the value, and refuses to resume with another."""
    needs_pool: bool = False
    """Whether `load` and `check`, which use no pool, lack it."""


def option(default: Any, help: str, metavar: str = "", *, secret: bool = False, **use: Any) -> Any:
    """Declare a field of an `Options` model. A `secret` is left out of the model's repr."""
    field = Field(default, description=help, repr=not secret)
    field.metadata.append(Usage(metavar, **use))
    return field


@dataclass(frozen=True)
class NumberRange:
    """Checks a number, in the same way whether it came from Python, a flag or a file."""

    kind: type[int] | type[float]
    least: float
    most: float
    metavar: str
    wanted: str
    """What the error tells the user to give."""

    def __call__(self, value: Any) -> Any:
        number = value.item() if getattr(value, "ndim", None) == 0 else value  # NumPy's or torch's
        is_number = isinstance(number, Real) and (self.kind is float or number % 1 == 0)
        if is_number and not isinstance(number, bool) and self.least <= number <= self.most:
            return self.kind(number)
        context = {"value": repr(value)[:40], "wanted": self.wanted}
        raise PydanticCustomError("number", "is {value}; use {wanted}", context)


def whole(least: int, most: int = 2**63 - 1) -> PlainValidator:
    """Return the check for a whole number within these bounds."""
    bounds = f"{least} or more" if most == 2**63 - 1 else f"from {least} to {most:,}"
    return PlainValidator(NumberRange(int, least, most, "N", f"a whole number, {bounds}"))


def real(least: float, most: float, metavar: str, wanted: str) -> PlainValidator:
    """Return the check for a number within these bounds."""
    return PlainValidator(NumberRange(float, least, most, metavar, wanted))


ABOVE_ZERO = math.ulp(0)
FINITE = math.nextafter(math.inf, 0)

Count = Annotated[int, whole(1)]
Whole = Annotated[int, whole(0)]
Integer = Annotated[int, PlainValidator(NumberRange(int, -FINITE, FINITE, "N", "a whole number"))]
Seconds = Annotated[float, real(ABOVE_ZERO, math.inf, "S", "seconds, more than 0")]
Pause = Annotated[float, real(0, math.inf, "S", "seconds, 0 or more")]
Share = Annotated[float, real(0, 1, "SHARE", "a share from 0 to 1")]
Reward = Annotated[float, real(-FINITE, FINITE, "R", "a finite number")]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]
"""Several strings, or one alone. Its flag can be repeated."""
Table = dict[str, Any]


class Options(BaseModel, frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True):
    """A frozen, checked set of keyword arguments. A bad one raises `UsageError`.

    `None` stands for the default of an option that is off or empty by default.
    """

    def __init__(self, /, **values: Any) -> None:
        require_known(values, fields := type(self).model_fields)
        for name in [name for name, value in values.items() if value is None]:
            values[name] = None if fields[name].default else fields[name].default
        try:
            super().__init__(**values)
        except ValidationError as error:
            first_of_each = {each["loc"][:1]: each for each in reversed(error.errors())}
            raise UsageError("; ".join(map(_explain, reversed(first_of_each.values())))) from None

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Build the model from the keywords that are its fields, and remove those from the dict."""
        return cls(**{name: keywords.pop(name) for name in cls.model_fields if name in keywords})

    @classmethod
    def usage(cls, name: str) -> Usage:
        """Return how the option with this name is offered."""
        found = (each for each in cls.model_fields[name].metadata if isinstance(each, Usage))
        return next(found, Usage(flag=False, affects_results=False))

    def given(self) -> dict[str, Any]:
        """Return the options that were set explicitly."""
        return {name: value for name, value in self if name in self.model_fields_set}

    def replace(self, /, **changes: Any) -> Self:
        """Return a checked copy with these options changed."""
        return type(self)(**self.given() | changes)

    def changed(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        fields = type(self).model_fields
        return {name: value for name, value in self if value != fields[name].default}

    def decisive(self) -> dict[str, Any]:
        """Return the changed options that affect results, as a run stores them."""
        changed = self.changed().items()
        return {k: _stored_form(value) for k, value in changed if self.usage(k).affects_results}


def _stored_form(value: Any) -> Any:
    """Return the name of a tokenizer or a function, and any other value as it is."""
    if isinstance(value, PathLike) or hasattr(value, "name_or_path"):
        return str(getattr(value, "name_or_path", value))
    if callable(value):
        named = value if hasattr(value, "__qualname__") else type(value)
        return f"{named.__module__}:{named.__qualname__}"
    return value


def _explain(error: ErrorDetails) -> str:
    name, message = "".join(map(str, error["loc"][:1])), error["msg"].removeprefix("Value error, ")
    if error["type"] == "number":
        return f"{name} {message}"
    return f"{name}: {message}" if name and not message.startswith(name) else message


def require_known(names: Iterable[str], known: Collection[str], noun: str = "option ") -> None:
    """Raise `UsageError` for the first name that is not `known`, and suggest the nearest one."""
    for name in names:
        if name not in known:
            name = str(name)[:100]
            close = difflib.get_close_matches(name, known, n=1, cutoff=0.7)
            fix = (
                f"did you mean {close[0]}?" if close else f"use one of: {', '.join(sorted(known))}"
            )
            raise UsageError(f"unknown {noun}{name} ({fix})")


def split_keywords(keywords: Mapping[str, Any], *models: type[Options]) -> list[Any]:
    """Build each of the `models` from a job's keywords. A shared name goes to the first.

    Raises `UsageError` for a bad value, or a keyword that none of them has.
    """
    require_known(keywords, [name for model in models for name in model.model_fields])
    left = dict(keywords)
    return [model.take(left) for model in models]


def accepts(*models: type[Options], without: Collection[str] = ()) -> Callable[[F], F]:
    """Show the fields of the `models` before a function's `**options`, as in `help()`."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        *named, options = signature.parameters.values()
        shown = {each.name: each for each in named}
        for model in models:
            for name, field in model.model_fields.items():
                if name not in shown and name not in without:
                    kind = inspect.Parameter.KEYWORD_ONLY
                    shown[name] = inspect.Parameter(name, kind, default=field.default)
        vars(function)["__signature__"] = signature.replace(parameters=[*shown.values(), options])
        return function

    return decorate


def require_counts(**counts: int | None) -> None:
    """Raise `UsageError` unless each argument is `None` or a whole number, 1 or more."""
    for name, count in counts.items():
        if count is not None and not (hasattr(count, "__index__") and count >= 1):
            raise UsageError(f"{name} is {count!r}; use a whole number, 1 or more")
