"""Decides when an episode in play is worth a write, so that short ones make none."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, Literal, TypeAlias

from rollout_envs.adapters.adapter import Adapter, typed_action
from rollout_envs.adapters.tools import CallTool, is_tool_call
from rollout_transports.json_values import to_json_value

from ..episodes.episode import Decision, Episode, Job, add_counts
from ..episodes.progress import next_keeper
from ..episodes.rules import ANSWER, FINISHED, is_scorable
from ..episodes.runner import Runner
from ..pool.env_settings import EnvSettings
from ..store.unfinished import Lines, Point
from .policy_state import PolicyState

Form: TypeAlias = Literal["plain", "typed"]
"""Whether a function's actions are plain JSON, or instances of the adapter's model."""

_SHORT_STEPS = 8
_ENOUGH_TO_TELL = 8  # finished episodes
_SLOW_EPISODE = 1.0  # seconds in the policy
_SLOW_FUNCTION = 0.001  # seconds for each step
_FIRST_WRITES, _WRITES_PER_SECOND = 5000, 300


@dataclass
class Lengths:
    """What is known of how long a cell's episodes are, in steps and in time."""

    max_steps: int | None
    longest: int = 0
    finished: int = 0
    quickest_call: float = math.inf
    """The fewest seconds that a function has taken for an action."""
    writes: int = 0
    began: float = field(default_factory=monotonic)

    def note(self, steps: int, outcome: str | None) -> None:
        self.longest = max(self.longest, steps)
        self.finished += outcome in FINISHED

    @property
    def are_cheap_to_keep(self) -> bool:
        """Whether they are long, and steps come so slowly that writing each would not show."""
        if self.longest <= _SHORT_STEPS:
            return False
        return self.writes < _FIRST_WRITES + _WRITES_PER_SECOND * (monotonic() - self.began)

    @property
    def are_short(self) -> bool:
        if self.max_steps and self.max_steps <= _SHORT_STEPS:
            return True
        return self.finished >= _ENOUGH_TO_TELL and self.longest <= _SHORT_STEPS


@dataclass(eq=False)
class EpisodeKeeper:
    """The `Keeper` of one job. `state` is `None` if only models play.

    `write` is given a line and whether it is the file's first.
    """

    job: Job
    env: EnvSettings
    lengths: Lengths
    state: PolicyState | None
    write: Callable[[bytes, bool], None]
    is_second_try: bool
    """Whether the episode is redrawn unless it goes on from its prefix."""
    is_kept: bool = False
    written: Callable[[], Awaitable[None]] | None = None
    """Waits until the lines are on the disk, if `write` only sends them."""
    past_prefix: Callable[[Episode], None] = lambda episode: None
    """Called at each step, once the episode has gone past its prefix or has started again."""
    _episode: Episode | None = field(default=None, init=False)

    async def play(self, runner: Runner) -> Episode:
        outer = next_keeper.set(self)
        try:
            episode = await runner.play(self.job)
        finally:
            next_keeper.reset(outer)
        # Its score may take long. A worker keeps the end of an episode that it has played.
        is_whole = is_scorable(episode)
        if episode is self._episode and is_whole and self.note(episode, episode.last_decision):
            await self.save()
        return episode

    def note(self, episode: Episode, decided: Decision | None = None) -> bool:
        if episode is not self._episode:
            self._episode, self._is_given_up = episode, False
            self._lines: Lines | None = None
            self._point: Point | None = None
            self._saved: Point | None = None
            self._seconds = 0.0
        steps, turns, has_ended = len(episode.steps), len(episode.turns), bool(episode.outcome)
        if steps > self.lengths.longest:
            self.lengths.longest = steps
        if (prefix := self.job.prefix) and (episode.replay != "same" or steps > len(prefix.steps)):
            self.past_prefix(episode)
        if self.state and decided and not steps and self.lengths.finished < _ENOUGH_TO_TELL:
            self.state.has_changed()  # a function may clear its memory when it fails
        is_wanted = self.is_kept or turns or self._is_slow(episode)
        if self._is_given_up or not (is_wanted or self.lengths.are_cheap_to_keep):
            return False
        self._point = Point(steps, turns, decided, self._totals(episode), has_ended)
        is_new = turns > self._saved.turns if self._saved else steps or turns
        if not (decided or has_ended or is_new):
            return False  # the action that is stored would give this reply again
        if self.is_kept or _policy_seconds(episode) >= _SLOW_EPISODE:
            return True
        # An episode of one step is over before its policy is asked a second time.
        return not (self.lengths.are_short or has_ended or (decided and not steps))

    async def save(self) -> None:
        self.save_now()
        if self.written:
            await self.written()

    def save_now(self) -> None:
        """Write what was last noted, unless the episode could not go on from there."""
        episode = self._episode
        if not episode or self._is_given_up or not (point := self._point) or point is self._saved:
            return
        if not self._lines:
            self._lines, self._check = Lines(self.job, episode), FormCheck(self.job, self.env)
        form = self._check.up_to(episode, point.steps, point.decided, self.state, point.has_ended)
        self._saved, self._is_given_up = point, not form
        if form:
            self.is_kept = True
            self.lengths.writes += 1
            self.write(self._lines.up_to(point, resumable=form), self._lines.count == 1)

    def _is_slow(self, episode: Episode) -> bool:
        """Return whether a function takes so long that its actions are worth keeping."""
        lengths, spent = self.lengths, episode.clock.seconds.get("policy", 0.0)
        if 0 < (latest := episode.clock.on_thread or spent - self._seconds) < lengths.quickest_call:
            lengths.quickest_call = latest
        self._seconds = spent
        # On a busy machine any function seems slow, but not at every call.
        return _SLOW_FUNCTION <= lengths.quickest_call < math.inf or latest >= _SLOW_EPISODE

    def _totals(self, episode: Episode) -> dict[str, Any]:
        went_on = episode.replay == "same"
        usage, requests, cost = totals_with(self.job.prefix if went_on else None, episode)
        redrawn = episode.redrawn or (self.is_second_try and not went_on)
        return {"tokens": usage or None, "requests": requests, "cost": cost, "redrawn": redrawn}


class FormCheck:
    """Checks, as an episode grows, that what is stored of it is all that is needed to go on."""

    def __init__(self, job: Job, env: EnvSettings) -> None:
        self._job, self._adapter, self._checked = job, env.adapter, 0
        self._may_call_tools = env.replays_exactly(job.task)
        self._forms: set[Form | None] = set()

    def up_to(
        self,
        episode: Episode,
        steps: int,
        decided: Decision | None,
        state: PolicyState | None,
        has_ended: bool,
    ) -> Form | None:
        """Return the form of the actions so far, or `None` if the episode must start again."""
        made = [(it.action, it.decision) for it in episode.steps[self._checked : steps]]
        made += [(decided.action, decided)] if decided and decided.action is not None else []
        self._checked = steps
        for action, decision in made:
            stored = to_json_value(action)
            if is_tool_call(stored) and not self._may_call_tools:
                return None
            if state:
                self._forms.add(self._form_of(action, stored, decision))
        if ANSWER in episode.score_errors or len(self._forms) > 1:
            return None
        if state and not has_ended:
            given = self._job.task, self._job.meta
            if state.has_changed() or not _equal((episode.task, episode.meta), given):
                return None
        return next(iter(self._forms), "plain")

    def _form_of(self, action: Any, stored: Any, decision: Decision | None) -> Form | None:
        if decision and not _equal(decision.info, to_json_value(decision.info)):
            return None
        if _equal(action, stored):
            return "plain"
        return "typed" if _equal(action, typed(self._adapter, stored)) else None


def typed(adapter: Adapter, action: Any) -> Any:
    """Return a stored action as a `CallTool` or as the adapter's model, if it is one."""
    with suppress(ValueError):
        if is_tool_call(action):
            return CallTool.model_validate(action)
        return typed_action(adapter, action) if isinstance(action, dict) else action
    return action


def totals_with(
    earlier: Episode | None, episode: Episode
) -> tuple[dict[str, int], dict[str, int], float | None]:
    """Return the usage, the requests and the model's cost of an episode and its earlier part."""
    usage, requests, cost = dict(episode.usage), dict(episode.requests), episode.costs.model
    if earlier and earlier.requests:
        add_counts(usage, earlier.usage)
        add_counts(requests, earlier.requests)
        cost = None if cost is None or earlier.costs.model is None else cost + earlier.costs.model
    return usage, requests, cost


def _equal(one: Any, other: Any) -> bool:
    with suppress(Exception):  # an array, or any object of the user's
        return bool(one == other)
    return False


def _policy_seconds(episode: Episode) -> float:
    return episode.clock.seconds.get("policy", 0.0) + episode.clock.seconds.get("request", 0.0)
