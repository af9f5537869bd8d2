"""Paired comparisons of an env's cells, and the doubts that withhold a verdict."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Iterator

from . import estimates
from .results import Comparison
from .tally import CellTally, TaskTally

ALL_PAIRS_UP_TO = 12  # cells on one env; pairs grow as the square

_ALWAYS = ("identical_tasks", "shared_state", "no_steps")
_BY_THEIR_REACH = ("failures", "unrewarded", "restarts")


def compare(env: str, ranked: dict[str, CellTally]) -> Iterator[Comparison]:
    pairs = itertools.combinations(ranked, 2)
    chosen = pairs if len(ranked) <= ALL_PAIRS_UP_TO else itertools.islice(pairs, len(ranked) - 1)
    tests = []
    for a, b in chosen:
        if differences := _differences(ranked[a], ranked[b]):
            signs = Counter((each > 0) - (each < 0) for each in differences)
            tests.append((a, b, signs, *estimates.paired_test(differences)))
    # The leader was picked by looking at every cell, so the pairs left out count too.
    family = len(tests) if len(ranked) <= ALL_PAIRS_UP_TO else math.comb(len(ranked), 2)
    adjusted = estimates.holm([p for *_, p in tests], family)
    for (a, b, signs, estimate, p), adjusted_p in zip(tests, adjusted, strict=True):
        winner = None if adjusted_p >= 0.05 else a if estimate.mean > 0 else b
        withheld = _withheld({a: ranked[a], b: ranked[b]}, winner, abs(estimate.mean))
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


def paired_tasks(a: CellTally, b: CellTally) -> list[dict[bytes, TaskTally]]:
    """On the seeds that the runs added, unless more tasks pair without them."""
    ways = [[a.tasks, b.tasks]]
    if a.cell.seeds_added or b.cell.seeds_added:
        ways.append([a.tasks_as_given(), b.tasks_as_given()])
    return max(ways, key=lambda pair: len(pair[0].keys() & pair[1].keys()))


def is_a_tie(one: float, other: float) -> bool:
    """The same rewards, summed in another order, are still one."""
    return math.isclose(one, other, rel_tol=1e-12)


def _differences(a: CellTally, b: CellTally) -> list[float]:
    one, other = paired_tasks(a, b)
    means = (
        (ours.total / ours.scored, theirs.total / theirs.scored)
        for key, ours in one.items()
        if (theirs := other.get(key))
    )
    return [0.0 if is_a_tie(x, y) else x - y for x, y in means]


def _withheld(pair: dict[str, CellTally], winner: str | None, difference: float) -> str | None:
    if any(tally.curve for tally in pair.values()):
        return "a training job's episodes are of many versions; evaluate its last one"
    if len({tally.rule for tally in pair.values()}) > 1:
        return "they were scored by different rules; `rollout rescore` gives them the same"
    paid = any(kind == "penalised" for tally in pair.values() for kind, _ in tally.causes)
    if paid and operator.ne(*(tally.cell.settings.get("penalty") for tally in pair.values())):
        return "they were played with different penalties"
    doubted = [(label, doubt.kind) for label, tally in pair.items() for doubt in tally.doubts]
    reach = sum(pair[label].reach[kind] for label, kind in doubted if kind in _BY_THEIR_REACH)
    for label, kind in doubted:
        if kind in _ALWAYS:
            return f"{kind} in {label}"
        if kind == "forfeits" and label == winner:
            return f"forfeits in {label} may be why it is ahead"
        if kind in _BY_THEIR_REACH and winner and difference <= reach:
            return f"{kind} in {label} could account for the difference"
    return None
