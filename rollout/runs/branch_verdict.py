"""Chooses where a curve needs more episodes, and says what the curve shows."""

import math
from collections.abc import Sequence
from itertools import takewhile

from ..options.jobs import MAX_UNKNOWN
from ..pages.units import counted
from ..store.curves import BranchPoint
from .branch_result import BranchResult
from .losing_step import SURE, Count, Fit, fit

_SETTLED = 0.99  # above `SURE`, so that the search does not stop at the first lucky count
_SUSPECT = 0.05
_POSSIBLE = 0.2
_BATCHES_FOR_A_DROP = 4  # or a drop that is only just large would take all the episodes


def steps_in_doubt(
    points: Sequence[BranchPoint], has_succeeded: bool | None, *, is_first: bool
) -> list[int]:
    """Return the steps to play more episodes from, which are none if the answer is clear.

    The first round always plays more at the likeliest fall, so that none rests on one sample.
    """
    if has_succeeded or not any(each.chance is not None for each in points):
        return []
    found, steps = _fit(points, has_succeeded, 0, 0), list[int]()
    for index in [each for each, share in found.worst.items() if share >= 1 - _SETTLED][:2]:
        before, after = points[index].step, _step_after(points, index)
        if after - before > 1:
            steps.append((before + after) // 2)
        elif is_first or max(found.unlikely, *found.losing.values()) < _SETTLED:
            steps += [each.step for each in points[index : index + 2]]
    enough = _BATCHES_FOR_A_DROP * min(each.episodes for each in points)
    for index, share in found.drops.items():
        if _POSSIBLE <= share < _SETTLED and _is_one_step(points, index):
            steps += [each.step for each in points[index : index + 2] if each.episodes < enough]
    return [] if found.unlikely >= _SETTLED and not is_first else list(dict.fromkeys(steps))


def give_verdict(result: BranchResult, has_succeeded: bool | None) -> None:
    """Set the result's verdict, which must hold whatever the unknown episodes would have scored."""
    points = result.points
    found = _fit(points, has_succeeded, 0, 0)

    def against(index: int) -> Fit:
        return _fit(points, has_succeeded, index + 1, len(points))

    index, share = next(iter(found.losing.items()), (0, 0.0))
    step = _step_after(points, index)
    is_lost = share >= SURE and _is_one_step(points, index)
    unknown = sum(each.unknown for each in points)
    if has_succeeded:
        result.verdict, result.finding = "succeeded", "The episode succeeded, so no step lost it."
    elif is_lost and against(index).losing.get(index, 0) >= SURE:
        change = f"fell {_change(points, index)}"
        if index + 1 == len(points):
            change = f"was {chance_of(points[index])} before it"
        where = "its last turn, which made no step" if step > result.steps else f"step {step}"
        result.verdict, result.lost_at = "lost", step
        result.finding = f"The episode was lost at {where}: the chance of success {change}."
    elif found.unlikely >= SURE and against(-1).unlikely >= SURE:
        won = sum(each.successes for each in points)
        result.verdict = "never_likely"
        result.finding = (
            f"This policy succeeded in {won:,} of {counted(result.episodes, 'episode')}, which is "
            "too few to show where the episode was lost. Try a stronger policy."
        )
    elif unknown and (is_lost or found.unlikely >= SURE or unknown > MAX_UNKNOWN * result.episodes):
        result.verdict = "unknown"
        result.finding = "It is not known where it was lost, since too many episodes are unknown."
    else:
        result.verdict, result.finding = "no_single_step", "No single step stands out."
        if hopeless := list(takewhile(lambda each: not each.range[1], reversed(points))):
            kept = counted(hopeless[-1].step, "step")
            result.finding += f" No episode that kept {kept} or more succeeded."
    if result.verdict in ("lost", "no_single_step"):
        result.suspects = {
            _step_after(points, at): share
            for at, share in found.worst.items()
            if share >= _SUSPECT and _is_one_step(points, at)
        }
    if result.verdict == "no_single_step" and (listed := list(map(str, result.suspects))[:3]):
        result.finding += f" The most harm was probably done by step {' or '.join(listed)}."
    likely = [at for at, share in found.drops.items() if share >= SURE and _is_one_step(points, at)]
    drops = {
        _step_after(points, at): _change(points, at)
        for at in sorted(likely)
        if not unknown or against(at).drops.get(at, 0) >= SURE
    }
    result.drops = list(drops)
    if others := [f"step {at} ({it})" for at, it in drops.items() if at != result.lost_at]:
        also = "also " * (result.lost_at is not None)
        result.finding += f" The chance {also}dropped at {', and at '.join(others)}."


def _change(points: Sequence[BranchPoint], index: int) -> str:
    after = chance_of(points[index + 1]) if index + 1 < len(points) else "a miss"
    return f"from {chance_of(points[index])} to {after}"


def chance_in_words(point: BranchPoint) -> str:
    """Return the chance of success from one step as a sentence."""
    start = f"After {counted(point.step, 'step')}" if point.step else "From the reset"
    interval = f"95% interval {percent_span(point.interval)}"
    unknown = f", and {point.unknown:,} unknown" * bool(point.unknown)
    return (
        f"{start}, the chance of success is {chance_of(point)} ({interval}; "
        f"{point.successes:,} of {point.episodes:,} succeeded{unknown})."
    )


def chance_of(point: BranchPoint) -> str:
    """Format a point's chance, or its range if any episode is unknown."""
    return percent_span(point.range) if point.unknown else _percent(point.chance)


def percent_span(span: tuple[float, float]) -> str:
    """Format a range of shares in whole percent, rounded outwards."""
    low, high = (round(100 * each, 6) for each in span)
    return f"{math.floor(low)}-{math.ceil(high)}%"


def _percent(share: float | None) -> str:
    """Format a share in whole percent, which reads 0% or 100% only if it is exactly that."""
    if share is None:
        return "unknown"
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 else f"{share:.0%}"


def _fit(points: Sequence[BranchPoint], has_succeeded: bool | None, start: int, end: int) -> Fit:
    """Fit the points, with unknown episodes as misses before `start`, then successes to `end`."""
    counts = []
    for index, each in enumerate(points):
        misses = each.episodes - each.successes - each.unknown
        won = each.successes + each.unknown * (start <= index < end)
        counts.append(Count(won, misses + each.unknown * (index < start)))
    return fit(counts, ends_in_miss=has_succeeded is False)


def _step_after(points: Sequence[BranchPoint], index: int) -> int:
    return points[index + 1].step if index + 1 < len(points) else points[index].step + 1


def _is_one_step(points: Sequence[BranchPoint], index: int) -> bool:
    return _step_after(points, index) == points[index].step + 1
