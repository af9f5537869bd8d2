"""`--strict` and `--threshold`, which turn a doubt or a missed bound into exit 1."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..episodes.doubts import Doubt
from ..episodes.figures import MAX_UNKNOWN, Figures, Range
from .flags import Options, gathered, option

_SHARES = ("success_rate", "failure_rate")


class Gated(NamedTuple):
    """What a gate reads of one cell."""

    name: str
    figures: Figures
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

    def breaches(self, cells: Sequence[Gated]) -> list[str]:
        return [
            f"{cell.name}: {breach}" if len(cells) > 1 else breach
            for cell in cells
            for breach in self._breaches(cell)
        ]

    def _breaches(self, cell: Gated) -> Iterator[str]:
        if cell.missing and (self.strict or self.bounds):
            yield f"{cell.missing:,} episodes are still missing"
        if self.strict:
            yield from (f"the score is in doubt: {doubt.kind}" for doubt in cell.doubts)
        ranges = cell.figures.ranges()
        for bound in self.bounds:
            if bound.metric in ranges and (breach := _breach(bound, ranges[bound.metric])):
                yield f"missed {breach}"


def _breach(bound: Bound, span: Range | None) -> str | None:
    """A bound must hold at the unfavourable end of its figure's range."""
    if span is None:
        return bound.breach(None)
    low, high = (round(end, 12) for end in span)  # a mean of ten 0.8s is not a hair under 0.8
    if low < high and (bound.breach(low) or bound.breach(high)):
        return f"{bound.text} (was between {bound.show(low)} and {bound.show(high)})"
    return bound.breach(low)


def _bound(text: str) -> Bound:
    if not (bound := Bound.read(text)) or bound.unit not in ("", "%"):
        raise UsageError(
            f"cannot read the threshold {text[:100]!r}; write one like 'mean>=0.8', "
            "'success_rate>=90%', 'failure_rate<1%' or 'METRIC>0.5', in quotes"
        )
    if bound.metric in _SHARES and not 0 <= bound.limit <= 1:
        raise UsageError(f"the threshold {bound.text!r} needs a share; write it like 5% or 0.05")
    return bound


def _gate(strict: bool, threshold: tuple[str, ...]) -> Gate:
    return Gate(strict, [_bound(each) for each in threshold])


gate_options = gathered(
    "gate",
    _gate,
    option("--strict", "Exit 1 if a score is in doubt."),
    option(
        "--threshold BOUND", "Exit 1 unless it holds, like 'mean>=0.8'. Repeatable.", multiple=True
    ),
)


def max_unknown_option(default: float | None = MAX_UNKNOWN) -> Options:
    meaning = f"Exit 1 if more of a cell's episodes are unknown.  [default: {MAX_UNKNOWN}]"
    return option("--max-unknown SHARE", meaning, default=default)
