"""Compares runs of one episode, and decides whether a field that differs is a clock or an id.

Calling random state volatile would let a wrong replay pass, so each such field needs evidence.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from email.utils import parsedate_to_datetime
from itertools import islice, pairwise, zip_longest
from typing import Any, TypeAlias

from rollout_transports.errors import EnvError
from rollout_transports.messages import StepResult

from ..pool.journal import differences, digests
from .probe import Trace

StepField: TypeAlias = tuple[int, str]
"""The number of a step, with 0 for the reset, and the path of a field in its reply."""

_ABSENT = object()
_PER_SECOND = (1, 10**3, 10**6, 10**9)
_UNITS = {"ms": 10**3, "millis": 10**3, "milliseconds": 10**3, "us": 10**6, "ns": 10**9}
_WORK = "execution|exec|wall|cpu|step|response|processing|run|compute|eval|server|test|compile"
_DURATION_NAME = re.compile(
    rf"(^|_)(elapsed|duration|latency|took|runtime|timings?|({_WORK})_?time|time_taken)(_|$)"
    rf"|^time(_[mun]?s|_sec(ond)?s)?$|(^|_)({_WORK})_([mun]?s|sec(ond)?s)$"
)
_ID_NAME = re.compile(
    r"(^|_)(session|episode|request|trace|span|run|instance|env|sandbox|correlation)"
    r"_(id|uuid|hash)$"
)
_ROUNDING = 0.05  # seconds, for a duration that is given in tenths
_MAX_VALUES = 2000  # compared in one field, which may be an image
_MIN_RUNS_FOR_TREND = 6  # fewer small random numbers could line up by chance


@dataclass(frozen=True)
class _Sample:
    """One field's value at one step of one run."""

    value: Any
    run: Trace
    step: int

    @property
    def span(self) -> tuple[float, float]:
        """The times between which the server must have produced the value."""
        return self.run.began, self.run.times[self.step]

    @property
    def age(self) -> float:
        return self.run.times[self.step] - self.run.began


def mismatches(one: Trace, other: Trace, volatile: Collection[str]) -> set[StepField]:
    """Return where the pool would refuse one run as a replay of the other."""
    found: set[StepField] = set()
    for step, (ours, theirs) in enumerate(zip_longest(one.replies, other.replies)):
        if ours is None or theirs is None:
            return found | {(step - 1, "done")}
        paths = differences(digests(ours, volatile), digests(theirs, volatile))
        found |= {(step, path) for path in paths}
    return found


def varying(runs: Sequence[Trace], volatile: Collection[str]) -> set[StepField]:
    """Return where any of the runs differs from the first."""
    return {each for run in runs[1:] for each in mismatches(runs[0], run, volatile)}


def paths_of(fields: Collection[StepField]) -> list[str]:
    return sorted({path for _, path in fields})


def find_volatile(runs: Sequence[Trace], script: Sequence[bytes]) -> dict[str, str]:
    """Return the paths that differ harmlessly between runs, as "clock", "duration" or "id"."""
    sent = b"".join(script).decode()
    found = {
        path: kind
        for path, samples in _differing_values(runs).items()
        if (kind := _harmless_kind(path, samples)) and not _is_acted_on(samples, sent)
    }
    rest = set(paths_of(varying(runs, found)))
    outcomes = rest & {"reward", "done"}
    if outcomes:  # an env that rewards speed looks like this, so its times are not harmless
        suspects = ("duration",) if rest - outcomes else ("duration", "clock")
        found = {path: kind for path, kind in found.items() if kind not in suspects}
    return found


def carried_over(runs: Sequence[Trace], among: Collection[str]) -> list[str]:
    """Return the fields, in or under those named, that change by a fixed amount each session."""
    return sorted(
        path
        for path, steps in changes(runs).items()
        if any(f"{path}.".startswith(f"{each}.") for each in among)
        and len(steps) + 1 >= _MIN_RUNS_FOR_TREND
        and len(set(steps)) == 1
        and 0 not in steps
    )


def changes(runs: Sequence[Trace]) -> dict[str, list[float]]:
    """Return, for each field that differs, how its number or length changes from run to run."""
    found = {}
    for path, samples in _differing_values(runs).items():
        first = min(each.step for each in samples)
        sizes: defaultdict[int, list[Any]] = defaultdict(list)
        for each in samples:
            if each.step == first and each.value is not _ABSENT:
                sizes[id(each.run)].append(each.value)
        trend = [_size(values) for values in sizes.values()]
        found[path] = [round(after - before, 6) for before, after in pairwise(trend)]
    return found


def _size(values: list[Any]) -> float:
    if len(values) != 1:
        return len(values)
    if isinstance(values[0], str):
        return len(values[0])
    return values[0] if _is_number(values[0]) else 0


def _differing_values(runs: Sequence[Trace]) -> dict[str, list[_Sample]]:
    """Return, for each path, its values at the steps where the runs disagree about it."""
    found: defaultdict[str, list[_Sample]] = defaultdict(list)
    for step, replies in enumerate(zip(*(run.replies for run in runs), strict=False)):
        tables = [_values_by_path(reply) for reply in replies]
        for path in {path for table in tables for path in table}:
            columns = [table.get(path, []) for table in tables]
            for items in zip_longest(*columns, fillvalue=_ABSENT):
                if any(item != items[0] for item in items):
                    found[path] += map(_Sample, items, runs, [step] * len(runs))
    return found


def _values_by_path(reply: StepResult | EnvError) -> dict[str, list[Any]]:
    table: defaultdict[str, list[Any]] = defaultdict(list)
    if isinstance(reply, StepResult):
        for name, field in {"metadata": reply.metadata, **reply.observation}.items():
            for path, value in islice(_leaves({name: field}, ""), _MAX_VALUES):
                table[path].append(value)
    return table


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    elif isinstance(value, dict):
        for key, item in value.items():
            if key and key != "*" and "." not in key:  # no path can name those keys
                yield from _leaves(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def _harmless_kind(path: str, samples: list[_Sample]) -> str | None:
    dotted = re.sub(r"(?<=[a-z])(?=[A-Z])|[- ]", "_", path).lower()
    name, leaf = dotted.replace(".", "_"), dotted.rpartition(".")[2]
    if any(each.value is _ABSENT or each.value is None for each in samples):
        return None
    if _is_clock(samples):
        return "clock"
    if (_DURATION_NAME.search(leaf) or "timing" in name) and _is_duration(leaf, samples):
        return "duration"
    return "id" if _ID_NAME.search(name) and _is_unique(samples) else None


def _is_acted_on(samples: list[_Sample], sent: str) -> bool:
    return any(len(text) >= 6 and text in sent for text in {str(each.value) for each in samples})


def _is_clock(samples: list[_Sample]) -> bool:
    """Return whether the values followed the local clock, through the pause in one of the runs."""
    values = [each.value for each in samples]
    if all(isinstance(value, str) for value in values):
        return _keeps_time([_parse_timestamp(value) for value in values], samples, tick=1)
    if not all(map(_is_number, values)):
        return False
    for unit in _PER_SECOND:
        seconds = [value / unit for value in values]
        since_1970 = 1e9 < seconds[0] < 1e10
        # Small whole numbers are counters, which a slow env could advance once a second.
        counts = unit == 1 and all(value == int(value) for value in values)
        if (since_1970 or not counts) and _keeps_time(seconds, samples, 1 if since_1970 else 0.1):
            return True
    return False


def _keeps_time(seconds: list[float], samples: list[_Sample], tick: float) -> bool:
    """Return whether one offset, such as a skew between hosts, puts each value inside its span."""
    if not all(map(math.isfinite, seconds)):
        return False
    pairs = list(zip(seconds, samples, strict=True))
    lowest = max(value - each.span[1] for value, each in pairs)
    highest = min(value - each.span[0] for value, each in pairs)
    return lowest <= highest + tick + 0.01


def _parse_timestamp(text: str) -> float:
    readers = (
        float,
        lambda text: datetime.fromisoformat(text).timestamp(),
        lambda text: datetime.combine(date(2000, 1, 1), time.fromisoformat(text)).timestamp(),
        lambda text: parsedate_to_datetime(text).timestamp(),
    )
    for read in readers:
        with suppress(ValueError, OverflowError, OSError):
            seconds = float(read(text))
            return seconds if seconds > 1e8 else math.nan
    return math.nan


def _is_duration(name: str, samples: list[_Sample]) -> bool:
    """Return whether each value is a time that its session could have measured."""
    unit = _UNITS.get(name.rpartition("_")[2], 1)
    if not all(_is_number(each.value) for each in samples):
        return False
    if unit == 1 and all(each.value == int(each.value) for each in samples):
        # Whole seconds could be a number of turns, unless they are exactly the check's pause.
        return all(0 <= each.age - each.value < 1 for each in samples)
    return all(0 <= each.value / unit <= each.age + _ROUNDING for each in samples)


def _is_unique(samples: list[_Sample]) -> bool:
    """Return whether no two runs share a value. Ids that repeat come from a set, as tasks do."""
    owners = {(repr(each.value), id(each.run)) for each in samples}
    return len(owners) == len({value for value, _ in owners})


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30
