"""Computes a finished episode's reward and metrics. That needs no session."""

import copy
import inspect
import math
import statistics
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, Self, TypeAlias

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.registry import load_object
from rollout_transports.errors import UsageError
from rollout_transports.json_values import to_json_value
from rollout_transports.wire.replies import BAD_REWARD, require_one_reward

from ..options import ScoreOptions
from ..pool.pool import Pool
from .episode import Episode, Name
from .game import by_player, listed, paid_by, shares_of
from .policy import CannotPlay, as_episode_error
from .rules import (
    ABSENT,
    ANSWER,
    REWARD,
    StoredError,
    bonus_of,
    error_text,
    has_cost,
    is_forfeit,
    is_scorable,
    is_unpriced_forfeit,
)
from .score_calls import NoScore, ScoreCalls, finite_number, opened_scorer, require_one_argument
from .timing import parts_of

Score: TypeAlias = str | Callable[[Episode], Any]

_STEP_RULES: dict[str, Callable[[Sequence[float]], float]] = {
    "sum": sum,
    "last": lambda rewards: rewards[-1],
    "mean": statistics.fmean,
    "max": max,
}
_FORMS = (
    "use sum, last, mean, max, observation.PATH, metadata.PATH, state.PATH, /grade#PATH, or a "
    "function of the episode, as module:function"
)
# Thresholds and `score_errors` give these names another meaning.
_RESERVED_NAMES = (REWARD, "mean", "state", "success_rate", "failure_rate")


class _FieldAbsent(NoScore):
    """A truncated episode lacks the score's field, which an env may send only at the end."""


@dataclass(frozen=True)
class Scorer:
    """A parsed score: a rule over the steps' rewards, a `path` into JSON, or a `function`."""

    source: str
    path: tuple[str, ...] = ()
    function: Callable[[Episode], Any] | None = None

    @classmethod
    def parse(cls, spec: Score) -> Self:
        """Parse a score as the user gave it, or raise `UsageError`."""
        if isinstance(spec, str):
            source, dot, path = spec.partition("#" if spec.startswith("/") else ".")
            is_field = source in ("observation", "metadata", "state") and dot and ":" not in path
            if spec in _STEP_RULES or spec.startswith("/") or (is_field and path):
                return cls(source, tuple(path.split(".")) if path else ())
            if ":" not in spec:
                raise UsageError(f"cannot read the score {spec[:100]!r}; {_FORMS}")
            spec = load_object(spec)
        if not callable(spec):
            raise UsageError(f"a score is not a {type(spec).__name__}; {_FORMS}")
        require_one_argument(spec, "a score's function takes only the episode")
        return cls("function", function=spec)

    @property
    def reads(self) -> str | None:
        """What must be read from the env as the episode ends: "state", a URL path, or nothing."""
        return self.source if self.source == "state" or self.source.startswith("/") else None

    def value(self, episode: Episode) -> Any:
        """Return the raw value, or `None` if the env gave no reward. `Scoring` checks its type.

        Under `Players`, a rule over the steps gives a dict by player.
        """
        if self.source not in _STEP_RULES:
            return self._field(episode)
        rewards = [step.reward for step in episode.steps if step.reward is not None]
        if len(rewards) < len(episode.steps):
            for number, step in enumerate(episode.steps, 1):
                if BAD_REWARD in step.metadata:
                    raise NoScore(f"the reward of step {number} was {step.metadata[BAD_REWARD]}")
        rule = _STEP_RULES[self.source]
        if not episode.game:
            return rule(rewards) if rewards else None
        paid = list(filter(None, (paid_by(episode, step) for step in episode.steps)))
        own = {name: [each[name] for each in paid if name in each] for name in episode.seats}
        return {name: rule(each or [0.0]) for name, each in own.items()} if paid else None

    def _field(self, episode: Episode) -> Any:
        if self.reads and self.source not in episode.readings:
            raise NoScore(episode.score_errors.get(self.source, f"{self.source} was not read"))
        if self.reads:
            value = episode.readings[self.source]
        else:
            last = episode.steps[-1] if episode.steps else episode.first
            value = to_json_value(getattr(last, self.source), attributes=True)
        for key in self.path:
            try:
                value = value[int(key) if isinstance(value, list) else key]
            except (LookupError, TypeError, ValueError):
                has = ", ".join(map(str, value)) if isinstance(value, dict) else "no fields"
                kind = _FieldAbsent if episode.outcome == "truncated" else NoScore
                raise kind(f"{self.source} has no {key!r}; it has {has[:300]}") from None
        return value


class Scoring:
    """A job's parsed score and metrics, which it applies to each finished episode."""

    def __init__(self, adapter: Adapter, options: ScoreOptions) -> None:
        score, metrics = options.score, options.metrics
        self._timeout, self.missing_reward = options.score_timeout, options.missing_reward
        for name in metrics:
            if not (isinstance(name, str) and name.isidentifier()) or name in _RESERVED_NAMES:
                raise UsageError(
                    f"a metric cannot be called {name!r}; use letters, digits and _, and none of "
                    f"{', '.join(_RESERVED_NAMES)}"
                )
        self.specs = {REWARD: _adapter_score(adapter) if score is None else score, **metrics}
        self.scorers = {name: Scorer.parse(spec) for name, spec in self.specs.items()}
        self.reads = tuple(dict.fromkeys(filter(None, (s.reads for s in self.scorers.values()))))
        self.functions = [each.function for each in self.scorers.values() if each.function]
        self.is_slow = bool(self.functions)
        self._steps_cost = False
        self._lowest = math.inf
        """The lowest score that any player has had."""
        self._calls: dict[str, ScoreCalls] = {}

    @property
    def reads_a_url(self) -> bool:
        return any(each != "state" for each in self.reads)

    def require_fit(self, pool: Pool) -> None:
        """Raise `UsageError` if a score that is read from a URL could be another session's."""
        env = pool.context.settings
        alone = env.hosted or env.size == 1 or all(t.max_sessions == 1 for t in env.targets)
        if self.reads_a_url and not alone:
            raise UsageError(
                "a score that is read from a URL could be another session's; give the pool size=1, "
                "or each Endpoint max_sessions=1"
            )

    @asynccontextmanager
    async def opened(self, adapter: Adapter) -> AsyncIterator[Self]:
        """Give a copy that is ready to score, with the connections of any judge open."""
        ready = copy.copy(self)
        ready._calls = {}
        async with AsyncExitStack() as stack:
            for name, each in self.scorers.items():
                if each.function:
                    opening = opened_scorer(each.function, adapter)
                    function = await stack.enter_async_context(opening)
                    ready._calls[name] = ScoreCalls(name, function, self._timeout)
            yield ready

    async def apply(self, episode: Episode) -> None:
        """Score a finished episode. If `is_slow`, this may wait and needs an `opened` copy.

        Raises `WrongWire` or `CannotPlay` if it cannot be known whose a reward or a score is.
        """
        if not episode.game:
            for step in episode.steps:
                if step.reward is None:
                    require_one_reward(step)
        elif (path := episode.wire.get("reward", "").rpartition("."))[2] in episode.seats.values():
            # The link took the first seat that was paid alone for the place of the reward.
            episode.wire = episode.wire | {"reward": path[0] or path[2]}
        if not is_scorable(episode):
            if episode.game and not episode.rewards:
                self._share_penalty(episode)
            return
        began = monotonic()
        for name, scorer in self.scorers.items():
            if episode.score_errors:  # from an earlier scoring
                episode.score_errors.pop(name, None)
                episode.score_errors.pop(name + ABSENT, None)
            try:
                value = await self._value(name, scorer, episode)
                if episode.game:
                    value = _share_score(episode, name, value)
                elif name == REWARD and (episode.bonus is not None or is_forfeit(episode)):
                    value = finite_number((value or 0) + (episode.bonus or 0))
            except BaseException as error:
                episode.score_errors[name] = _describe_error(as_episode_error(error), episode)
                value = None
                if name == REWARD and episode.game:
                    episode.rewards = dict.fromkeys(episode.seats)
            if name == REWARD:
                episode.reward = value
            else:
                episode.metrics[name] = value
        if REWARD in episode.score_errors and episode.error is None:
            episode.error = StoredError(episode.score_errors[REWARD])
        self._steps_cost = episode.steps_cost = self._steps_cost or has_cost(episode)
        if episode.game:
            self._price_quitting(episode)
        if self.is_slow:
            episode.clock.add("scoring", monotonic() - began)
            episode.timing = parts_of(episode.clock.seconds)

    def _share_penalty(self, episode: Episode) -> None:
        """Give any penalty to the player who caused it. One with no share keeps its score."""
        penalty, scorer, scores = episode.reward, self.scorers[REWARD], dict.fromkeys(episode.seats)
        if penalty is not None and scorer.source in _STEP_RULES:
            with suppress(NoScore):
                scores = scorer.value(episode) or dict.fromkeys(episode.seats, 0.0)
        if penalty is not None and episode.last_decision:
            scores |= shares_of(episode, episode.last_decision.player, penalty)
        _set_scores(episode, scores)

    def _price_quitting(self, episode: Episode) -> None:
        """Train a player that forfeits at no price on the lowest score yet, if a game can cost."""
        scores = [each for each in episode.rewards.values() if each is not None]
        self._lowest = min([self._lowest, *scores])
        last = episode.last_decision
        if last and scores and episode.steps_cost and is_unpriced_forfeit(episode):
            episode.rewards_in_group = shares_of(episode, last.player, self._lowest)

    async def _value(self, name: str, scorer: Scorer, episode: Episode) -> Any:
        if scorer.function:
            if ANSWER in episode.score_errors:  # which a function may read
                raise NoScore(episode.score_errors[ANSWER])
            if name == REWARD:  # so that a function can start from the sum
                _start_from_sum(episode)
            return await self._calls[name](episode)
        try:
            value = scorer.value(episode)
        except _FieldAbsent as error:
            value, episode.score_errors[name + ABSENT] = None, str(error)
        if value is None:
            value = self.missing_reward if name == REWARD or scorer.source in _STEP_RULES else None
            is_shared = episode.game and value is not None
            return dict.fromkeys(episode.seats, value) if is_shared else value
        return value if episode.game else finite_number(value)


def _start_from_sum(episode: Episode) -> None:
    total = None
    with suppress(NoScore, CannotPlay):
        total = Scorer("sum").value(episode)
    if episode.game:
        _set_scores(episode, total or dict.fromkeys(episode.seats))
    else:
        episode.reward = total


def _share_score(episode: Episode, name: str, value: Any) -> float | None:
    """Return the first trained player's part of a score. Of the reward, give each its own."""
    assert episode.game is not None
    if name != REWARD and not isinstance(value, Mapping | list | tuple):
        return None if value is None else finite_number(value)
    scores: dict[Name, float | None] = dict.fromkeys(episode.seats)
    if value is not None:
        given = by_player(episode, value, "the score" if name == REWARD else f"the metric {name}")
        if missing := scores.keys() - given.keys():
            raise NoScore(f"the score has no value for the player {listed(sorted(missing))}")
        scores = {player: finite_number(given[player]) for player in scores}
    if name != REWARD:
        return scores[episode.game.trained[0]]
    if episode.bonus is not None or is_forfeit(episode):
        for player, score in scores.items():
            scores[player] = finite_number((score or 0) + (bonus_of(episode, player) or 0))
    _set_scores(episode, scores)
    return episode.reward


def _set_scores(episode: Episode, scores: dict[Name, float | None]) -> None:
    assert episode.game is not None
    episode.rewards, episode.reward = scores, scores[episode.game.trained[0]]


def is_made_of_steps(spec: object) -> bool:
    """Return whether a score is a rule over the steps' rewards."""
    return isinstance(spec, str) and spec in _STEP_RULES


def _adapter_score(adapter: Adapter) -> Score:
    """Return the adapter's own score. A `score` method that takes no `episode` is not one."""
    declared = adapter.score
    if callable(declared):
        return declared if "episode" in inspect.signature(declared).parameters else "sum"
    return declared if isinstance(declared, str) else "sum"


def _describe_error(error: BaseException, episode: Episode) -> str:
    """Describe a scorer's error, with a hint if it looked in `meta` for a column of the task."""
    key = error.args[0] if isinstance(error, KeyError) and error.args else None
    sent = isinstance(key, str) and key in episode.task
    return error_text(error) + "; it is in episode.task, as it was not named as meta" * sent
