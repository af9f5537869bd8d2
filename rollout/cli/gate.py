"""`--strict` and `--threshold`, which turn a doubt or a missed bound into exit 1."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..episodes.doubts import Doubt
from .terminal import show_error

_SHARES = ("success_rate", "failure_rate")


@dataclass(frozen=True, kw_only=True)
class Figures:
    """What a gate reads of one cell."""

    name: str
    mean: float | None
    success_rate: float | None
    failure_rate: float | None
    metrics: dict[str, float | None]
    doubts: list[Doubt]
    missing: int


@dataclass(frozen=True)
class Gate:
    strict: bool
    bounds: list[Bound]

    def require_known(self, metrics: Collection[str]) -> None:
        known = ["mean", *_SHARES, *sorted(metrics)]
        for bound in self.bounds:
            if bound.metric not in known:
                raise UsageError(f"no figure is called {bound.metric}; use {', '.join(known)}")

    def breaches(self, cells: Sequence[Figures]) -> list[str]:
        return [
            f"{cell.name}: {breach}" if len(cells) > 1 else breach
            for cell in cells
            for breach in self._breaches(cell)
        ]

    def _breaches(self, cell: Figures) -> Iterator[str]:
        if cell.missing and (self.strict or self.bounds):
            yield f"{cell.missing:,} episodes are still missing"
        if self.strict:
            yield from (f"the score is in doubt: {doubt.kind}" for doubt in cell.doubts)
        figures = {name: getattr(cell, name) for name in ("mean", *_SHARES)} | cell.metrics
        for bound in self.bounds:
            # Rounded, so that a mean of ten 0.8s is not a hair under 0.8.
            value = figures.get(bound.metric)
            if bound.metric in figures and (breach := bound.breach(value and round(value, 12))):
                yield f"missed {breach}"


def show_breaches(breaches: list[str]) -> None:
    for each in breaches:
        show_error(each)


def gate_options(command: Callable[..., Any]) -> Callable[..., Any]:
    @click.option("--strict", is_flag=True, help="Exit 1 if a score is in doubt.")
    @click.option(
        "--threshold",
        "thresholds",
        metavar="BOUND",
        multiple=True,
        help="Exit 1 unless it holds, like 'mean>=0.8'. Repeatable.",
    )
    @functools.wraps(command)
    def with_gate(*args: Any, strict: bool, thresholds: tuple[str, ...], **rest: Any) -> Any:
        return command(*args, gate=Gate(strict, [_bound(each) for each in thresholds]), **rest)

    return with_gate


def _bound(text: str) -> Bound:
    if not (bound := Bound.read(text)) or bound.unit not in ("", "%"):
        raise UsageError(
            f"cannot read the threshold {text[:100]!r}; write one like 'mean>=0.8', "
            "'success_rate>=90%', 'failure_rate<1%' or 'METRIC>0.5', in quotes"
        )
    if bound.metric in _SHARES and not 0 <= bound.limit <= 1:
        raise UsageError(f"the threshold {bound.text!r} needs a share; write it like 5% or 0.05")
    return bound
