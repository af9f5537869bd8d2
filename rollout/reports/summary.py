"""Run directories to scores and comparisons."""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ..pages.units import counted
from ..runs.reader import read_manifest, read_rows
from . import estimates
from .results import CellScore, Comparison, Scores
from .tally import CellTally, TaskTally
from .wording import compact

_ALL_PAIRS_UP_TO = 12  # cells on one env; pairs grow as the square
_FEW_TASKS = 30


def summarise(
    directories: Iterable[Path], success_at: float, k: Collection[int]
) -> tuple[Scores, list[CellTally]]:
    """The scores, and the tally behind each of their cells."""
    envs: defaultdict[str, list[CellTally]] = defaultdict(list)
    distinct: dict[Path, Path] = {}
    for path in directories:
        distinct.setdefault(path.resolve(), path)
    for directory in distinct.values():
        for tally in _read(directory, success_at):
            envs[tally.cell.env].append(tally)

    result, behind = Scores(cells=[], comparisons=[], notes=[], success_at=success_at), []
    for env, tallies in envs.items():
        ranked = sorted(
            ((_score(tally, label, k), tally) for tally, label in _labelled(tallies)),
            key=lambda pair: math.inf if pair[0].mean is None else -pair[0].mean,
        )
        result.cells.extend(score for score, _ in ranked)
        behind += [tally for _, tally in ranked]
        scored = {score.label: tally for score, tally in ranked if score.scored}
        result.comparisons.extend(_compare(env, scored))
        result.notes.extend(f"{env}: {note}" for note in _cautions(list(scored.values()), k))
    result.notes[:0] = _gaps(result.cells)
    result.notes.extend(_left_apart(result.cells))
    return result, behind


def _read(directory: Path, success_at: float) -> Collection[CellTally]:
    cells = read_manifest(directory).cells
    tallies = {cell.id: CellTally(directory, cell, success_at) for cell in cells}
    for row in read_rows(directory):
        if row.cell in tallies:  # a sweep that is being extended may have more by now
            tallies[row.cell].add(row)
    return tallies.values()


def _labelled(tallies: list[CellTally]) -> Iterator[tuple[CellTally, str]]:
    """The policy and its parameters, then the directory and the id where those are not enough."""
    labels = [
        " ".join([cell.policy, *(f"{key}={compact(each)}" for key, each in cell.params.items())])
        for cell in (tally.cell for tally in tallies)
    ]
    for extras in ([each.directory for each in tallies], [each.cell.id for each in tallies]):
        uses = Counter(labels)
        labels = [
            f"{label} ({extra})" if uses[label] > 1 else label
            for label, extra in zip(labels, extras, strict=True)
        ]
    return zip(tallies, labels, strict=True)


def _score(tally: CellTally, label: str, ks: Collection[int]) -> CellScore:
    cell, tasks, scored = tally.cell, tally.tasks.values(), len(tally.rewards)
    mean = stderr = interval = None
    if scored:
        mean, stderr, interval = estimates.clustered_mean([(t.scored, t.total) for t in tasks])
        if stderr == 0 and mean in (0, 1) and min(tally.rewards) == max(tally.rewards):
            interval = estimates.clean_sweep_interval(mean, len(tasks))
    seconds = sorted(tally.seconds)
    return CellScore(
        directory=str(tally.directory),
        id=cell.id,
        env=cell.env,
        policy=cell.policy,
        params=cell.params,
        label=label,
        episodes=tally.outcomes.total(),
        owed=max(0, cell.episodes - tally.outcomes.total()),
        scored=scored,
        unscored=dict(tally.unscored.most_common()),
        outcomes=dict(tally.outcomes.most_common()),
        forfeited=tally.forfeited,
        restarted=tally.restarted,
        tasks=len(tasks),
        mean=mean,
        stderr=stderr,
        interval=interval,
        success_rate=tally.results["success"] / scored if scored else None,
        pass_at=_pass_rates(tally, ks),
        mean_steps=tally.steps / scored if scored else None,
        seconds_p50=estimates.quantile(seconds, 0.5) if scored else None,
        seconds_p95=estimates.quantile(seconds, 0.95) if scored else None,
        prompt_tokens=tally.tokens.get("prompt"),
        completion_tokens=tally.tokens.get("completion"),
    )


def _pass_rates(tally: CellTally, ks: Collection[int]) -> dict[int, float]:
    """Each is over the tasks that have k scored samples; fewer would bias it."""
    shapes = Counter((task.scored, task.successes) for task in tally.tasks.values())
    most = max((samples for samples, _ in shapes), default=0)
    usual = {most, *(2**power for power in range(most.bit_length()))}
    rates = {}
    for k in sorted(set(ks) or usual - {0}):
        if enough := {shape: tasks for shape, tasks in shapes.items() if shape[0] >= k}:
            passed = sum(tasks * estimates.pass_at(k, *shape) for shape, tasks in enough.items())
            rates[k] = passed / sum(enough.values())
    return rates


def _compare(env: str, ranked: dict[str, CellTally]) -> Iterator[Comparison]:
    pairs = itertools.combinations(ranked, 2)
    chosen = pairs if len(ranked) <= _ALL_PAIRS_UP_TO else itertools.islice(pairs, len(ranked) - 1)
    tests = []
    for a, b in chosen:
        if differences := _differences(ranked[a], ranked[b]):
            signs = Counter((each > 0) - (each < 0) for each in differences)
            tests.append((a, b, signs, *estimates.paired_test(differences)))
    # The leader was picked by looking at every cell, so the pairs left out count too.
    family = len(tests) if len(ranked) <= _ALL_PAIRS_UP_TO else math.comb(len(ranked), 2)
    adjusted = estimates.holm([p for *_, p in tests], family)
    for (a, b, signs, estimate, p), adjusted_p in zip(tests, adjusted, strict=True):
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
            better=None if adjusted_p >= 0.05 else a if estimate.mean > 0 else b,
        )


def _paired_tasks(a: CellTally, b: CellTally) -> list[dict[bytes, TaskTally]]:
    """On the seeds that the runs added, unless more tasks pair without them."""
    ways = [[a.tasks, b.tasks]]
    if a.cell.seeds_added or b.cell.seeds_added:
        ways.append([a.tasks_as_given(), b.tasks_as_given()])
    return max(ways, key=lambda pair: len(pair[0].keys() & pair[1].keys()))


def _differences(a: CellTally, b: CellTally) -> list[float]:
    one, other = _paired_tasks(a, b)
    means = (
        (ours.total / ours.scored, theirs.total / theirs.scored)
        for key, ours in one.items()
        if (theirs := other.get(key))
    )
    # The same rewards, summed in another order, are still a tie.
    return [0.0 if math.isclose(x, y, rel_tol=1e-12) else x - y for x, y in means]


def _gaps(cells: list[CellScore]) -> Iterator[str]:
    episodes = sum(cell.episodes for cell in cells)
    if owed := sum(cell.owed for cell in cells):
        yield (
            f"Incomplete: {owed:,} of {counted(episodes + owed, 'episode')} still missing. Quick "
            "episodes finish first, so the scores may move. Run the same command to resume."
        )
    if unscored := episodes - sum(cell.scored for cell in cells):
        yield (
            f"No reward for {unscored:,} of {counted(episodes, 'episode')}. The scores leave those "
            "out, and are biased if hard tasks fail more often."
        )


def _left_apart(cells: list[CellScore]) -> Iterator[str]:
    """One env under two addresses is two names, and the reader may have meant to compare them."""
    homes: defaultdict[str, set[str]] = defaultdict(set)
    for cell in cells:
        homes[cell.env].add(cell.directory)
    alone = {env: min(places) for env, places in homes.items() if len(places) == 1}
    if len(set(alone.values())) > 1:
        yield (
            f"Not compared, because their envs have different names: {', '.join(alone)}. If they "
            "are one env, repeat each run's command with the same --name, which replays nothing."
        )


def _cautions(scored: list[CellTally], ks: Collection[int]) -> Iterator[str]:
    if not scored:
        return
    if (fewest := min(len(tally.tasks) for tally in scored)) == 1:
        yield "a score from one task has no interval. Add tasks; more samples do not give one."
    elif fewest < _FEW_TASKS:
        yield f"with as few as {fewest} tasks, the intervals are rough."
    pairs = (_paired_tasks(scored[0], tally) for tally in scored[1:])
    if any(one.keys() != other.keys() for one, other in pairs):
        yield "the policies were not all scored on the same tasks. Only shared tasks are paired."
    if any(
        tally.cell.settings.get("env") != scored[0].cell.settings.get("env") for tally in scored
    ):
        yield "the runs give this name to different addresses. They are compared as one env."
    if any(tally.unseeded and tally.cell.samples > 1 for tally in scored):
        yield "some tasks have no seed, so on a random env their samples are different problems."
    if len(scored) > _ALL_PAIRS_UP_TO:
        yield f"with over {_ALL_PAIRS_UP_TO} policies, each is compared with the leader only."
    samples = max(task.scored for tally in scored for task in tally.tasks.values())
    if max(ks, default=0) > samples:
        yield f"pass@{max(ks)} needs that many samples of a task, and the most is {samples}."
