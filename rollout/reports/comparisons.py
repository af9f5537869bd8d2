"""Paired comparisons of an env's cells, and the doubts that withhold a verdict."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator

from ..episodes.figures import KeyOf
from ..options.jobs import MAX_UNKNOWN
from ..runs.code_sources import scorers_differ
from . import estimates
from .cell_statistics import CellStatistics
from .results import Comparison

ALL_PAIRS_UP_TO = 12  # cells on one env; pairs grow as the square

_BLOCKING_DOUBTS = ("identical_tasks", "shared_state", "no_steps", "ignored_tasks")


def compare(env: str, ranked: dict[str, CellStatistics]) -> Iterator[Comparison]:
    """Yield the comparisons of an env's cells, which are given by label with the best first."""
    pairs = itertools.combinations(ranked, 2)
    chosen = pairs if len(ranked) <= ALL_PAIRS_UP_TO else itertools.islice(pairs, len(ranked) - 1)
    tests, at_worst = [], []
    for a, b in chosen:
        if differences := _differences(ranked[a], ranked[b]):
            signs = Counter((each > 0) - (each < 0) for each in differences)
            estimate, p = estimates.paired_test(differences)
            tests.append((a, b, signs, estimate, p))
            ahead, behind = (ranked[a], ranked[b]) if estimate.mean > 0 else (ranked[b], ranked[a])
            unknown = ahead.reward.unknown or behind.reward.unknown
            at_worst.append(_p_at_worst(ahead, behind) if unknown else p)
    # The leader was picked by looking at every cell, so the pairs left out count too.
    family = len(tests) if len(ranked) <= ALL_PAIRS_UP_TO else math.comb(len(ranked), 2)
    adjusted = estimates.holm([p for *_, p in tests], family)
    for (a, b, signs, estimate, p), adjusted_p, worst_p in zip(
        tests, adjusted, estimates.holm(at_worst, family), strict=True
    ):
        winner = None if adjusted_p >= 0.05 else a if estimate.mean > 0 else b
        withheld = _why_no_verdict(
            {a: ranked[a], b: ranked[b]}, winner, wins_at_worst=worst_p < 0.05
        )
        yield Comparison(
            env=env,
            a=a,
            b=b,
            tasks=signs.total(),
            difference=estimate.mean,
            stderr=estimate.stderr,
            interval=estimate.interval,
            wins=signs[1],
            ties=signs[0],
            losses=signs[-1],
            p_value=p,
            adjusted_p_value=adjusted_p,
            better=None if withheld else winner,
            withheld=withheld,
        )


def pairing(a: CellStatistics, b: CellStatistics) -> list[KeyOf | None]:
    """Return each cell's key for its tasks: without added seeds, if more tasks pair that way."""
    without = {*map(a.unseeded_key, a.tasks)} & {*map(b.unseeded_key, b.tasks)}
    return (
        [a.unseeded_key, b.unseeded_key]
        if len(without) > len(a.tasks.keys() & b.tasks)
        else [None] * 2
    )


def paired_means(a: CellStatistics, b: CellStatistics) -> dict[Hashable, tuple[float, float]]:
    """Return both cells' means on each task that both were scored on."""
    one, other = (
        stats.reward.by_key(key_of) if key_of else stats.tasks
        for stats, key_of in zip((a, b), pairing(a, b), strict=True)
    )
    return {
        key: (ours.mean, theirs.mean) for key, ours in one.items() if (theirs := other.get(key))
    }


def scored_differently(one: CellStatistics, other: CellStatistics) -> bool:
    return one.cell.reward_rule != other.cell.reward_rule or scorers_differ(one.cell, other.cell)


def is_a_tie(one: float, other: float) -> bool:
    """Return whether two means are equal, but for the order in which they were summed."""
    return math.isclose(one, other, rel_tol=1e-12)


def _differences(a: CellStatistics, b: CellStatistics) -> list[float]:
    return [0.0 if is_a_tie(x, y) else x - y for x, y in paired_means(a, b).values()]


def _p_at_worst(ahead: CellStatistics, behind: CellStatistics) -> float:
    """Return the p-value of the lead if every unknown episode of either cell went against it."""
    ours, theirs = (
        stats.reward.ranges(key_of)
        for stats, key_of in zip((ahead, behind), pairing(ahead, behind), strict=True)
    )
    estimate, p = estimates.paired_test([ours[k][0] - theirs[k][1] for k in ours.keys() & theirs])
    return p if estimate.mean > 0 else 1.0


def _why_no_verdict(
    pair: dict[str, CellStatistics], winner: str | None, *, wins_at_worst: bool
) -> str | None:
    """Return why no verdict can be given, or `None`.

    `wins_at_worst` says whether the winner still wins at the unfavourable end of both ranges.
    """
    if any(stats.curve for stats in pair.values()):
        return "a training job's episodes are of many versions; evaluate its last one"
    if scored_differently(*pair.values()):
        return "they were scored by different rules; `rollout rescore` gives them the same"
    paid = any(stats.penalised for stats in pair.values())
    if paid and operator.ne(*(stats.cell.settings.get("penalty") for stats in pair.values())):
        return "they were played with different penalties"
    doubted = [(label, doubt.kind) for label, it in pair.items() for doubt in it.doubts]
    for label, kind in doubted:
        if kind in _BLOCKING_DOUBTS:
            return f"{kind} in {label}"
        if kind == "forfeits" and label == winner:
            return f"forfeits in {label} may be why it is ahead"
    unknown = {label: each.reward.unknown for label, each in pair.items()}
    most = max(unknown, key=unknown.__getitem__)
    many = unknown[most] > MAX_UNKNOWN * pair[most].episodes
    if unknown[most] and not wins_at_worst and (winner or many):
        return f"the unknown episodes of {most} could change it"
    return None
