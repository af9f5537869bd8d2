"""Signs, in replies and in the state, that an env over HTTP is no longer in our episode."""

import re
from collections.abc import Mapping
from typing import Any

_COUNTER = re.compile(r"(current_|num_)?steps?(_(count|number|num|taken))?|time_?step")
_STATES_COUNT = "the state's step_count"
_ASKS_FOR_A_RESET = re.compile(
    r"\b(call|must|need to|please)\W+(\w+\W+){0,2}reset\b|\breset\W+(\w+\W+)?first"
    r"|\benv(ironment)? (is |was |has )?not (been )?(initiali[sz]ed|reset)\b"
    r"|no active (episode|env)",
    re.IGNORECASE,
)


def asks_for_a_reset(said: object) -> bool:
    """Whether an error says that the server has no episode, which is no fault of the action."""
    return isinstance(said, str) and bool(_ASKS_FOR_A_RESET.search(said[:2000]))


def counters(source: str, fields: Mapping[str, Any]) -> dict[str, int]:
    return {
        f"the {source}'s {name}": value
        for name, value in fields.items()
        if type(value) is int and _COUNTER.fullmatch(name)
    }


def shows_one_env(before: Mapping[str, Any], *after: Mapping[str, Any]) -> bool:
    """Whether a step left a trace in the state. It cannot where each request has a new env."""
    ids = [each.get("episode_id") for each in after]
    renamed = ids[0] == ids[1] != before.get("episode_id")
    used = bool(before.get("step_count"))
    return renamed or used or counters("state", after[0]) != counters("state", before)


class Habits:
    """How one server's step counts behave, learnt over its episodes."""

    def __init__(self) -> None:
        self.exact: set[str] = set()
        self.overshoot: set[str] = set()
        self.skip: set[str] = set()
        """Those that leave some steps out, such as invalid ones."""
        self.stuck: set[str] = set()
        """Those that stayed at 1 the last time. If they do so again, it is a habit."""
        self.steady_id: bool | None = None
        """Whether the state's `episode_id` is the same when it is read twice."""


class Witness:
    """Watches one episode. A restart starts the count of steps again, so the next shows 1."""

    def __init__(self, habits: Habits, counts: dict[str, int], episode_id: Any) -> None:
        self._habits = habits
        self._counts = counts
        self._others = {name for name, value in counts.items() if value and name != _STATES_COUNT}
        self._episode_id = episode_id
        self._sent = 0

    def objection(
        self, counts: dict[str, int], episode_id: Any, *, done: bool, wary: bool
    ) -> str | None:
        """After each step. `wary` says that a step of an earlier episode may still land."""
        self._sent += 1
        began_again = any(name.startswith("the state") and not n for name, n in counts.items())
        if done and began_again:  # some envs begin the next episode at once
            self._episode_id = episode_id
        if objection := self.objection_to_state(episode_id):
            return objection
        for name, now in counts.items():
            before, self._counts[name] = self._counts.get(name), now
            if name in self._others or (before is None and now != self._sent):
                self._others.add(name)
            elif self._is_odd(name, before or 0, now, done, wary):
                return f"{name} went from {before or 0} to {now} at step {self._sent}"
        return None

    def objection_to_state(self, episode_id: Any) -> str | None:
        """For a state that is read between steps, or for a score at the end."""
        return None if self._episode_id in (None, episode_id) else "the state's episode_id changed"

    def _is_odd(self, name: str, before: int, now: int, done: bool, wary: bool) -> bool:
        habits = self._habits
        if now < before:
            return now == 1 or (name == _STATES_COUNT and not done)
        if now > self._sent:
            if wary:
                return name in habits.exact - habits.overshoot
            habits.overshoot.add(name)
        elif now == before == 1 and name not in habits.skip | habits.stuck and not done:
            habits.stuck.add(name)
            return True
        elif now == before:
            habits.skip.add(name)
        elif now == self._sent:
            habits.exact.add(name)
            if now == 2:
                habits.stuck.discard(name)
        return False
