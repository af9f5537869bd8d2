"""Signs, in ids and in a count of steps, that an env over HTTP is no longer in our episode."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

Parts: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The fields of the `state`, and of a reply's `observation` and `metadata`, under those names."""

_COUNTER = re.compile(r"(current_|num_)?steps?(_(count|number|num|taken))?|time_?step")
_STANDARD = "state.step_count"


def propose_counter(parts: Parts) -> str | None:
    """The path of a field that is named like a count of steps. One that reads 1 comes first."""
    named = {
        f"{part}.{name}": value
        for part, fields in parts.items()
        for name, value in fields.items()
        if type(value) is int and _COUNTER.fullmatch(name)
    }
    return min(named, key=lambda path: (named[path] != 1, path != _STANDARD), default=None)


def shows_one_env(before: Mapping[str, Any], *after: Mapping[str, Any]) -> bool:
    """Whether a step left a trace in a stock server's state, which it cannot in a new env."""
    ids = [each.get("episode_id") for each in after]
    renamed = ids[0] == ids[1] != before.get("episode_id")
    return renamed or bool(before.get("step_count") or after[0].get("step_count"))


class StepCounter:
    """One server's count of steps, and how it has behaved over the episodes so far."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._part, _, self._name = path.partition(".")
        self._is_exact = self._overshoots = False
        self._skips = False  # whether it leaves some steps out, such as invalid ones
        self._stuck = False  # whether it stayed at 1 the last time; a second time, it is its way

    def read(self, parts: Parts) -> int | None:
        value = parts.get(self._part, {}).get(self._name)
        return value if type(value) is int else None

    def is_odd(self, before: int, now: int, sent: int, *, done: bool, wary: bool) -> bool:
        """A restart starts the count again. `wary` says that an abandoned step may still land."""
        if now < before:
            return now == 1 or (self.path == _STANDARD and not done)
        if now > sent:
            if wary:
                return self._is_exact and not self._overshoots
            self._overshoots = True
        elif now == before == 1 and not (self._skips or self._stuck or done):
            self._stuck = True
            return True
        elif now == before:
            self._skips = True
        elif now == sent:
            self._is_exact, self._stuck = True, self._stuck and now != 2
        return False


class EpisodeWatch:
    """Follows one episode's id and count of steps, from what they were after its reset."""

    def __init__(self, start: Parts, episode_id: Any) -> None:
        self._start, self._episode_id = start, episode_id
        self._sent = 0
        self._count: int | None = None

    def objection(
        self, counter: StepCounter | None, parts: Parts, episode_id: Any, *, done: bool, wary: bool
    ) -> str | None:
        """After each step, why it seems to have run in another episode."""
        self._sent += 1
        now = counter.read(parts) if counter else None
        if done and now == 0:  # some envs begin the next episode at once
            self._episode_id = episode_id
        if (objection := self.objection_to_state(episode_id)) or counter is None or now is None:
            return objection
        first = counter.read(self._start)
        if first and counter.path != _STANDARD:  # it counts something else than this episode
            return None
        before, self._count = (first or 0) if self._count is None else self._count, now
        if counter.is_odd(before, now, self._sent, done=done, wary=wary):
            return f"{counter.path} went from {before} to {now} at step {self._sent}"
        return None

    def objection_to_state(self, episode_id: Any) -> str | None:
        """For a state that is read between steps, or for a score at the end."""
        return None if self._episode_id in (None, episode_id) else "the state's episode_id changed"
