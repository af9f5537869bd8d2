"""Scores the episodes of a group against each other, once each has a score of its own."""

from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.registry import load_object
from rollout_transports.errors import UsageError

from .episode import Episode
from .policy import as_episode_error
from .rules import ANSWER, FINISHED, REWARD, StoredError, error_text, has_cost, is_left_out
from .score_calls import GroupCalls, finite_number, opened_scorer, require_one_argument
from .timing import parts_of

GROUP_SCORE = "group_score"
"""The name under which a group's judge has its reply and its cost, on the first episode shown."""
OWN_SCORE = "own_score"
"""The metric that keeps the reward that an episode would have had without a group score."""
NO_PLAYERS = (
    "group_score gives an episode one score, but under Players each player has its own; leave out "
    "group_score"
)
_FORMS = "use a function of a group's episodes, its MODULE:FUNCTION name, or a Judge"


class GroupScoring:
    """A job's parsed `group_score`. `metrics` are the names of the job's metrics."""

    def __init__(self, spec: Any, timeout: float, metrics: Collection[str]) -> None:
        if isinstance(spec, str) and ":" not in spec:
            raise UsageError(f"cannot read the group_score {spec[:100]!r}; {_FORMS}")
        function = load_object(spec) if isinstance(spec, str) else spec
        if not callable(function):
            raise UsageError(f"group_score has the type {type(function).__name__}; {_FORMS}")
        require_one_argument(function, "group_score's function takes only the episodes")
        for name in filter(metrics.__contains__, (GROUP_SCORE, OWN_SCORE)):
            raise UsageError(f"group_score uses the name {name}; give that metric another")
        self.function: Callable[..., Any] = function
        self._timeout = timeout

    @asynccontextmanager
    async def opened(self, adapter: Adapter) -> AsyncIterator[None]:
        """Keep the scorer ready for the block, with the connections of any judge open."""
        async with opened_scorer(self.function, adapter) as function:
            self._calls = GroupCalls(GROUP_SCORE, function, self._timeout)
            yield

    async def apply(self, group: Sequence[Episode]) -> None:
        """Replace each reward by the group's score. One that broke off keeps any penalty."""
        if any(each.seats for each in group):
            raise UsageError(NO_PLAYERS)
        shown = []
        for episode in group:
            if is_left_out(episode):
                continue
            own = episode.metrics[OWN_SCORE] = episode.reward or 0.0
            if episode.outcome in FINISHED and ANSWER in episode.score_errors:
                _leave_unscored(episode, episode.score_errors[ANSWER])
            elif episode.outcome in FINISHED:
                episode.reward = own - (episode.bonus or 0)  # a price is added once, at the end
                shown.append(episode)
        if shown:
            await self._score(shown)

    async def _score(self, shown: list[Episode]) -> None:
        began = monotonic()
        try:
            for episode, score in zip(shown, await self._calls.scores(shown), strict=True):
                episode.reward = finite_number(score + (episode.bonus or 0))
                episode.steps_cost |= has_cost(episode)
        except BaseException as error:
            why = f"its group has no score: {error_text(as_episode_error(error))}"
            for episode in shown:
                _leave_unscored(episode, why)
        for episode in shown:
            episode.clock.add("scoring", monotonic() - began)
            episode.timing = parts_of(episode.clock.seconds)


def _leave_unscored(episode: Episode, why: str) -> None:
    episode.reward, episode.score_errors[REWARD] = None, why
    episode.error = episode.error or StoredError(why)
