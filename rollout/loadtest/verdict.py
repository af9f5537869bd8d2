"""Judges levels against the thresholds, and a whole test from its levels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..pages.units import counted, duration, percent
from .load_result import LoadResult
from .plan import MAX_TASKS_IN_MEMORY, LoadPlan
from .results import Bottleneck, Capacity, LevelResult
from .thresholds import LATENCY_METRICS
from .wording import level_names

_BY_CAUSE: dict[str, Bottleneck] = {
    "timeout": "latency",
    "unfinished": "latency",
    "dropped": "drops",
}


def judge_level(plan: LoadPlan, level: LevelResult, stopped_for: Sequence[str]) -> LevelResult:
    """Return the level with its verdict. `stopped_for` are the breaches that ended it early."""
    found = [each.breach(each.figure(level)) for each in plan.level_thresholds]
    breaches = [each for each in found if each]
    if level.stopped == "threshold" and not breaches:  # its last episodes improved the figures
        breaches = [f"{each} when the level was stopped" for each in stopped_for]
    if plan.searches and level.refused:
        # 38 sessions on 37 slots succeed 97% of the time, yet the server does not hold 38.
        breaches.append(f"no refusals (were {level.refused:,})")
    if level.stopped == "rate_limited":
        breaches.append("no HTTP 429")
    if not (level.succeeded or breaches or level.stopped == "interrupted"):
        breaches.append("no episode succeeded")
    return replace(level, breaches=breaches, passed=not breaches and not level.stopped)


def find_bottleneck(plan: LoadPlan, level: LevelResult) -> Bottleneck:
    """Return the main reason why a level of a capacity search failed."""
    if level.stopped == "rate_limited":
        return "rate_limit"
    too_slow = all(each.startswith(tuple(LATENCY_METRICS)) for each in level.breaches)
    if too_slow and level.succeeded:
        return "generator" if _lag_explains_breaches(plan, level) else "latency"
    counts = Counter[Bottleneck]({"refusals": level.refused, "generator": level.not_started})
    for failure in level.failures:
        counts[_BY_CAUSE.get(failure.cause, "errors")] += failure.count
    if level.refused and all(each.startswith("no refusals") for each in level.breaches):
        return "refusals"
    return counts.most_common(1)[0][0]


def _lag_explains_breaches(plan: LoadPlan, level: LevelResult) -> bool:
    """Return whether the generator was busy, and its loop lag covers every missed latency."""
    lag = level.generator.loop_lag.max or 0
    for each in plan.level_thresholds:
        waits = plan.scripts[0].steps + 2 if each.metric.startswith("episode") else 1
        figure = each.figure(level)
        if each.breach(figure) and (figure is None or each.breach(figure - waits * lag)):
            return False
    return level.generator.saturated


def judge_test(
    plan: LoadPlan,
    levels: list[LevelResult],
    searches: list[Capacity],
    warnings: list[str],
    interrupted: bool,
) -> LoadResult:
    """Return the whole test's result, from the levels that have been judged so far."""
    workers = {(worker.host, worker.pid) for level in levels for worker in level.workers}
    least = min(searches, key=lambda search: search.sessions, default=None)
    slots = [search.slots for search in searches if search.slots is not None]
    totals = {
        "hosts": len({host for host, _ in workers if host}) or None,
        "workers": sum(pid is not None for _, pid in workers) or None,
        "capacity": least.sessions if least else None,
        "slots": min(slots) if slots and len(slots) == len(searches) else None,
    }
    names = level_names(levels)
    breaches = [
        f"{name}: {breach}"
        for name, level in zip(names, levels, strict=True)
        for breach in level.breaches
        if not plan.searches  # a search is expected to have failing levels
    ]
    breaches += filter(None, (each.breach(totals[each.metric]) for each in plan.test_thresholds))
    if totals["capacity"] == 0 and not interrupted:
        breaches.append("no level met the thresholds")
    script = plan.scripts[0]
    return LoadResult(
        endpoints=[target.label for target in plan.env.targets],
        settings={
            "steps": script.steps,
            "think": script.think[0],
            "think_max": script.think[1],
            "tasks": len(script.resets),
            "checks": [check.name for check in script.checks],
            "reuse_sockets": script.reuse_sockets,
            "stop_early": plan.options.stop_early,
            "duration": plan.duration,
            "ramp": plan.options.ramp,
            "burst": plan.options.burst,
            "max_sessions": plan.ceiling,
            "thresholds": [each.text for each in plan.level_thresholds + plan.test_thresholds],
        },
        gave_way=least.gave_way if least else None,
        searches=searches,
        levels=levels,
        passed=not breaches and not interrupted,
        breaches=breaches,
        warnings=[*warnings, *_warnings(plan, dict(zip(names, levels, strict=True)))],
        interrupted=interrupted,
        **totals,
    )


def _warnings(plan: LoadPlan, levels: dict[str, LevelResult]) -> list[str]:
    warnings = []
    if plan.in_process:
        warnings.append(
            "A builtin env shares the generator's process. For figures that mean something, "
            "start it with `rollout serve`."
        )
    if len(plan.scripts[0].resets) == MAX_TASKS_IN_MEMORY:
        warnings.append(f"No more than the first {MAX_TASKS_IN_MEMORY:,} tasks are played.")
    if busy := [name for name, level in levels.items() if level.generator.saturated]:
        load = levels[busy[0]].generator
        more = f" and {counted(len(busy) - 1, 'more level')}" if len(busy) > 1 else ""
        warnings.append(
            f"The generator was the bottleneck at {busy[0]} (CPU {percent(min(load.cpu, 1))}, loop "
            f"lag p95 {duration(load.loop_lag.p95)}){more}, so the server may be faster than "
            "shown. Add a ramp or think time, or use an idler machine."
        )
    if missed := sum(level.not_started for level in levels.values()):
        warnings.append(
            f"{counted(missed, 'episode')} could not start: the ceiling of {plan.ceiling:,} open "
            "sessions was reached (--max-sessions), or this machine ran out of files (ulimit -n) "
            "or ports."
        )
    stops = {level.stopped for level in levels.values()}
    if "rate_limited" in stops:
        warnings.append("The server answered HTTP 429, so the test ended there.")
    if "unreachable" in stops:
        warnings.append("No connection could be opened, so the test ended there.")
    any_failed = any(level.breaches for level in levels.values())
    if plan.options.stop_early and not plan.searches and any_failed:
        warnings.append("A level failed, so the test ended there (--stop-early).")
    return warnings
