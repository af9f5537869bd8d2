"""Holds a result to the user's `strict` and `thresholds`."""

from collections.abc import Collection, Iterator, Mapping

from rollout_transports.errors import UsageError

from ..episodes.bounds import Bound
from ..episodes.figures import Range
from ..options import GateOptions
from .cell_figures import CellFigures

_SHARES = ("success_rate", "failure_rate")


class Gate:
    """Finds the thresholds that cells miss, and under `strict` their doubts."""

    def __init__(self, options: GateOptions) -> None:
        self.max_unknown, self._strict = options.max_unknown, options.strict
        self._bounds = [_parse_threshold(each) for each in options.thresholds]

    def require_known(self, metrics: Collection[str]) -> None:
        """Raise `UsageError` unless each threshold names a standard figure or one of `metrics`."""
        known = ["mean", *_SHARES, *sorted(metrics)]
        for bound in self._bounds:
            if bound.metric not in known:
                raise UsageError(f"no figure is called {bound.metric}; use {', '.join(known)}")

    def breaches(self, cells: Mapping[str, CellFigures]) -> list[str]:
        """Return a message for each requirement that a cell fails. `cells` are by name."""
        return [
            f"{name}: {breach}" if len(cells) > 1 else breach
            for name, cell in cells.items()
            for breach in self._breaches(cell)
        ]

    def _breaches(self, cell: CellFigures) -> Iterator[str]:
        if cell.missing and (self._strict or self._bounds):
            yield f"{cell.missing:,} episodes are still missing"
        if self._strict:
            yield from (f"the score is in doubt: {doubt.kind}" for doubt in cell.doubts)
        ranges = cell.ranges() if self._bounds else {}
        for bound in self._bounds:
            if bound.metric in ranges and (breach := _breach(bound, ranges[bound.metric])):
                yield f"missed {breach}"


def _breach(bound: Bound, span: Range | None) -> str | None:
    """Say how a figure misses the bound, which must hold at both ends of its range."""
    if span is None:
        return bound.breach(None)
    low, high = (round(end, 12) for end in span)  # a mean of ten 0.8s is not a hair under 0.8
    if low < high and (bound.breach(low) or bound.breach(high)):
        return f"{bound.text} (was between {bound.show(low)} and {bound.show(high)})"
    return bound.breach(low)


def _parse_threshold(text: str) -> Bound:
    if not (bound := Bound.read(text)) or bound.unit not in ("", "%"):
        raise UsageError(
            f"cannot read the threshold {text[:100]!r}; write one like 'mean>=0.8', "
            "'success_rate>=90%', 'failure_rate<1%' or 'METRIC>0.5', in quotes"
        )
    if bound.metric in _SHARES and not 0 <= bound.limit <= 1:
        raise UsageError(f"the threshold {bound.text!r} needs a share; write it like 5% or 0.05")
    return bound
