"""Turns the statistics of run directories into a report's scores, comparisons and notes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from rollout_transports.errors import UsageError

from ..episodes.figures import Success
from ..episodes.group_scoring import OWN_SCORE
from ..episodes.tally import total_cost
from ..options.jobs import MAX_UNKNOWN
from ..pages.units import counted
from ..runs.cell_figures import find_doubts
from ..runs.intervals import estimate_of
from ..store.reader import read_spent
from . import estimates
from .cell_statistics import CellStatistics, RunReader, StatisticsByLabel
from .comparisons import ALL_PAIRS_UP_TO, compare, paired_means, scored_differently
from .results import CellScore, Curve, Scores
from .wording import compact, spent_beyond

_FEW_TASKS = 30


def distinct(directories: Iterable[Path]) -> list[Path]:
    """Return the directories without repeats, however each is spelled."""
    found: dict[Path, Path] = {}
    for path in directories:
        found.setdefault(path.resolve(), path)
    return list(found.values())


def summarise(
    readers: Iterable[RunReader],
    success: Success,
    k: Collection[int],
    by: str | None,
    max_unknown: float = MAX_UNKNOWN,
) -> tuple[Scores, StatisticsByLabel]:
    """Return the scores, and the statistics behind each of their cells."""
    envs: defaultdict[str, list[CellStatistics]] = defaultdict(list)
    everything = [stats for reader in readers for stats in reader.cells.values()]
    _require_names(everything, success, by)
    find_doubts(everything)
    for stats in everything:
        for each in (stats, *stats.parts.values()):
            each.tasks = each.reward.by_key()
        envs[stats.cell.env].append(stats)

    by_label: StatisticsByLabel = {}
    result = Scores(
        cells=[], comparisons=[], notes=[], success_at=success.at, success=success.metric, by=by
    )
    for env, statistics in envs.items():
        by_rank = sorted(_labelled(statistics), key=lambda pair: -_rank(pair[0]))
        ranked = [(_score(stats, label, k, max_unknown), stats) for stats, label in by_rank]
        result.cells.extend(score for score, _ in ranked)
        result.parts.extend(
            replace(_score(stats.parts[value], score.label, k, max_unknown), part=value)
            for score, stats in ranked
            for value in sorted(stats.parts, key=_natural_order)
        )
        result.notes.extend(
            f"{env}: {score.label} has no {name} for {counted(count, 'episode')}. "
            f"The first: {stats.first_score_errors[name]:.300}"
            for score, stats in ranked
            for name, count in stats.score_errors.items()
            if name in stats.metric_names
        )
        by_label |= {(env, score.label): stats for score, stats in ranked}
        scored = {score.label: stats for score, stats in ranked if score.ranked}
        result.comparisons.extend(compare(env, scored))
        result.notes.extend(
            f"{env}: {note}" for note in _comparison_notes(list(scored.values()), k)
        )
    result.curves.extend(
        Curve(
            directory=str(each.directory),
            env=each.cell.env,
            over=each.curve.over,
            points=points,
            metric=each.curve.metric,
        )
        for each in by_label.values()
        if each.curve and (points := each.curve.points())
    )
    if result.curves:
        result.notes.append(
            "A training job's mean is over all its versions. Judge it by its curve."
        )
    result.notes.extend(
        f"{env}: the rewards come from group_score, which compares a group's episodes, so their "
        f"mean may stay the same as the policy learns, and is not ranked. The curve, and by "
        f"default a success, go by {OWN_SCORE}, the reward without group_score."
        for env in dict.fromkeys(each.cell.env for each in everything if each.is_relative)
    )
    result.notes[:0] = _missing_note(result.cells)
    result.notes.extend(_uncompared_note(result.cells))
    result.notes.extend(_spending_notes(everything))
    return replace(result, cost=total_cost(everything)), by_label


def _rank(stats: CellStatistics) -> float:
    """Return the low end of the cell's mean, or minus infinity if it is not to be ranked."""
    is_ranked = stats.tasks and not (stats.only_forfeits or stats.is_relative)
    span = stats.reward.range() if is_ranked else None
    return span[0] if span else -math.inf


def _require_names(statistics: list[CellStatistics], success: Success, by: str | None) -> None:
    """Raise `UsageError` if no cell has the metric for success, or the column `by`."""
    metrics = {name for stats in statistics for name in stats.metrics}
    if success.metric is not None and success.metric not in metrics:
        has = f"use {', '.join(sorted(metrics))}" if metrics else "there are none"
        raise UsageError(
            f"no metric is called {success.metric[:100]!r}; {has}. `rollout rescore` can add one"
        )
    columns = {name for stats in statistics for name in stats.columns}
    if by is not None and by not in columns and any(stats.episodes for stats in statistics):
        has = ", ".join(sorted(columns))[:300] or "none"
        raise UsageError(f"no task has the column {by[:100]!r}; they have {has}")


def _labelled(statistics: list[CellStatistics]) -> Iterator[tuple[CellStatistics, str]]:
    """Label each cell by its policy and parameters, and by directory and id where needed."""
    labels = [
        " ".join([cell.policy, *(f"{key}={compact(each)}" for key, each in cell.params.items())])
        for cell in (stats.cell for stats in statistics)
    ]
    for extras in ([each.directory for each in statistics], [each.cell.id for each in statistics]):
        uses = Counter(labels)
        labels = [
            f"{label} ({extra})" if uses[label] > 1 else label
            for label, extra in zip(labels, extras, strict=True)
        ]
    return zip(statistics, labels, strict=True)


def _score(stats: CellStatistics, label: str, ks: Collection[int], max_unknown: float) -> CellScore:
    cell, tasks = stats.cell, stats.tasks.values()
    rewards, seconds = stats.scored("reward"), sorted(stats.scored("seconds"))
    mean = stderr = interval = None
    if rewards:
        is_unanimous = min(rewards) == max(rewards) and stats.players.may_be_binary
        mean, stderr, interval = estimate_of(tasks, is_unanimous=is_unanimous)
    has_success = stats.has_success
    owed, problem = stats.missing, stats.why_not_ok(max_unknown)
    return CellScore(
        directory=str(stats.directory),
        id=cell.id,
        env=cell.env,
        policy=cell.policy,
        params=cell.params,
        label=label,
        episodes=stats.episodes,
        owed=owed,
        scored=stats.reward.scored,
        unscored=dict(stats.unscored.most_common()),
        outcomes=dict(stats.outcomes.most_common()),
        forfeited=stats.forfeited,
        restarted=stats.restarted,
        tasks=len(tasks),
        mean=mean,
        stderr=stderr,
        interval=interval,
        success_rate=stats.success.value if has_success else None,
        pass_at=_pass_rates(stats, ks) if has_success else {},
        mean_steps=fmean(stats.scored("steps"), stats.scored("weight")) if rewards else None,
        seconds_p50=estimates.quantile(seconds, 0.5) if seconds else None,
        seconds_p95=estimates.quantile(seconds, 0.95) if seconds else None,
        prompt_tokens=stats.usage.get("prompt"),
        completion_tokens=stats.usage.get("completion"),
        metrics=stats.metric_means(),
        doubts=stats.doubts,
        tool_errors=stats.tool_errors,
        mean_range=stats.reward.range(owed),
        success_range=stats.success.range(owed) if has_success else None,
        metric_ranges={name: each.range(owed) for name, each in stats.metrics.items()},
        unknown=stats.reward.unknown,
        ok=problem is None,
        problem=problem,
        ranked=_rank(stats) > -math.inf,
        own_scores=stats.own_scores(),
        null_rewards=stats.null_rewards,
        distinct_starts=stats.finder.replies.distinct_starts,
        score=cell.settings.get("score", "sum"),
        wire=cell.wire,
        cost=stats.cost,
        usage=dict(stats.usage) or None,
        judge_usage=stats.total("judge_usage"),
        requests=stats.total("requests"),
        timing=stats.total("timing"),
        limited_by=cell.limited_by,
        known_cost=stats.known_cost,
        unpriced=stats.unpriced,
        players=stats.player_scores(),
        player=stats.players.headline,
    )


def _natural_order(value: str) -> tuple[float, str]:
    """Return a sort key that puts numbers first, by size, and then words."""
    return float(value) if re.fullmatch(r"-?\d+(\.\d+)?", value) else math.inf, value


def _pass_rates(stats: CellStatistics, ks: Collection[int]) -> dict[int, float]:
    """Return each pass@k, over the tasks that have k scored samples. Fewer would bias it.

    Leaves of one root are not independent, so only the roots are samples. pass@1 can use them all.
    """
    shapes = Counter((it.count, int(it.total)) for it in stats.independent.by_key().values())
    most = max((samples for samples, _ in shapes), default=0)
    usual = {most, *(2**power for power in range(most.bit_length()))}
    rates = {}
    for k in sorted(set(ks) or usual - {0}):
        if enough := {shape: tasks for shape, tasks in shapes.items() if shape[0] >= k}:
            passed = sum(tasks * estimates.pass_at(k, *shape) for shape, tasks in enough.items())
            rates[k] = passed / sum(enough.values())
    if 1 in rates and stats.independent.scored < stats.success.scored:
        rates[1] = fmean(each.mean for each in stats.success.by_key().values())
    return rates


def _missing_note(cells: list[CellScore]) -> Iterator[str]:
    episodes = sum(cell.episodes for cell in cells)
    if owed := sum(cell.owed for cell in cells):
        yield (
            f"Incomplete: {owed:,} of {counted(episodes + owed, 'episode')} still missing. Quick "
            "episodes finish first, so the scores may move. Run the same command to resume."
        )


def _spending_notes(statistics: list[CellStatistics]) -> Iterator[str]:
    """Yield a note for each directory that has spent more than its episodes show."""
    shown: defaultdict[Path, float] = defaultdict(float)
    for stats in statistics:
        shown[stats.directory] += float(stats.costs.total)
    for directory, cost in shown.items():
        if note := spent_beyond(cost, read_spent(directory)):
            yield f"{directory}: {note}"


def _uncompared_note(cells: list[CellScore]) -> Iterator[str]:
    """Yield a note if runs were not compared, since one env at two addresses has two names."""
    directories: defaultdict[str, set[str]] = defaultdict(set)
    for cell in cells:
        directories[cell.env].add(cell.directory)
    alone = {env: min(places) for env, places in directories.items() if len(places) == 1}
    if len(set(alone.values())) > 1:
        yield (
            f"Not compared, because their envs have different names: {', '.join(alone)}. If they "
            "are one env, repeat each run's command with the same --name, which replays nothing."
        )


def _comparison_notes(scored: list[CellStatistics], ks: Collection[int]) -> Iterator[str]:
    """Yield the notes on how far one env's cells can be compared."""
    if not scored:
        return
    if (fewest := min(len(stats.tasks) for stats in scored)) == 1:
        yield "a score from one task has no interval. Add tasks; more samples do not give one."
    elif fewest < _FEW_TASKS:
        yield f"with as few as {fewest} tasks, the intervals are rough."
    first = scored[0]
    if any(
        len(paired_means(first, it)) < max(len(first.tasks), len(it.tasks)) for it in scored[1:]
    ):
        yield "the policies were not all scored on the same tasks. Only shared tasks are paired."
    if any(stats.cell.settings.get("env") != first.cell.settings.get("env") for stats in scored):
        yield "the runs give this name to different addresses. They are compared as one env."
    if any(scored_differently(first, stats) for stats in scored[1:]):
        yield "the runs were scored by different rules, so their order means nothing."
    if any(stats.unseeded and stats.cell.samples > 1 for stats in scored):
        yield "some tasks have no seed, so on a random env their samples are different problems."
    if len(scored) > ALL_PAIRS_UP_TO:
        yield f"with over {ALL_PAIRS_UP_TO} policies, each is compared with the leader only."
    sampled = (task for it in scored for task in it.independent.by_key().values())
    trees = any(it.independent.scored < it.success.scored for it in scored)
    counted_tasks = sampled if trees else (task for it in scored for task in it.tasks.values())
    if max(ks, default=0) > (samples := max((task.count for task in counted_tasks), default=0)):
        why = " In a tree, only the roots are independent samples." * trees
        yield f"pass@{max(ks)} needs that many samples of a task, and the most is {samples}.{why}"
