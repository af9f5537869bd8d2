"""Detects, from episode ids and step counts, that an env over HTTP has left our episode."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

Parts: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The fields of the `state`, and of a reply's `observation` and `metadata`, under those names."""

_COUNTER_NAME = re.compile(r"(current_|num_)?steps?(_(count|number|num|taken))?|time_?step")
_STANDARD_COUNTER = "state.step_count"


def propose_counter(parts: Parts) -> str | None:
    """Return the path of a field that is named like a step count, preferring one that reads 1."""
    named = {
        f"{part}.{name}": value
        for part, fields in parts.items()
        for name, value in fields.items()
        if type(value) is int and _COUNTER_NAME.fullmatch(name)
    }
    return min(named, key=lambda path: (named[path] != 1, path != _STANDARD_COUNTER), default=None)


def shows_one_env(before: Mapping[str, Any], *after: Mapping[str, Any]) -> bool:
    """Return whether a step left a trace in the server's state, which needs a lasting env."""
    ids = [each.get("episode_id") for each in after]
    renamed = ids[0] == ids[1] != before.get("episode_id")
    return renamed or bool(before.get("step_count") or after[0].get("step_count"))


class StepCounter:
    """The field in which a server counts steps, and how it has behaved in the episodes so far."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._part, _, self._name = path.partition(".")
        self._is_exact = self._overshoots = False
        self._skips = False  # whether it leaves some steps out, such as invalid ones
        self._stuck = False  # whether it once stayed at 1; if that recurs, it is normal

    def read(self, parts: Parts) -> int | None:
        value = parts.get(self._part, {}).get(self._name)
        return value if type(value) is int else None

    def shows_break(self, before: int, now: int, sent: int, *, done: bool, late: bool) -> bool:
        """Return whether the count, after `sent` steps, shows a restart or a step not ours.

        `late` means that an abandoned step may still land.
        """
        if now < before:
            return now == 1 or (self.path == _STANDARD_COUNTER and not done)
        if now > sent:
            if late:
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

    def check_step(
        self, counter: StepCounter | None, parts: Parts, episode_id: Any, *, done: bool, late: bool
    ) -> str | None:
        """Return why the latest step seems to have run in another episode, or `None`."""
        self._sent += 1
        now = counter.read(parts) if counter else None
        if done and now == 0:  # some envs begin the next episode at once
            self._episode_id = episode_id
        if (problem := self.check_episode_id(episode_id)) or counter is None or now is None:
            return problem
        first = counter.read(self._start)
        if first and counter.path != _STANDARD_COUNTER:  # it does not count from the reset
            return None
        before, self._count = (first or 0) if self._count is None else self._count, now
        if counter.shows_break(before, now, self._sent, done=done, late=late):
            return f"{counter.path} went from {before} to {now} at step {self._sent}"
        return None

    def check_episode_id(self, episode_id: Any) -> str | None:
        """Return why a state with this id belongs to another episode, or `None`."""
        return None if self._episode_id in (None, episode_id) else "the state's episode_id changed"
