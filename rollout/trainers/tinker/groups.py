"""The cookbook's groups and envs, over our episodes.

The cookbook calls the model itself, so each episode pauses at every turn until it is given tokens.
"""

import asyncio
import itertools
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import chz
from tinker import ModelInput
from tinker_cookbook.rl.rollout_limits import RolloutLimits
from tinker_cookbook.rl.types import Env, EnvGroupBuilder, StepResult

from rollout_transports.errors import RolloutError, UsageError

from ...agents.chat import Messages
from ...agents.token_model import SampleRequest
from ...agents.training_rows import turns_by_row
from ...episodes.episode import Episode, Turn
from ...episodes.rules import training_reward, why_failed
from ...episodes.stepwise import StepwiseEpisode
from ..connection import PromptJob
from ..player import Player
from .inputs import ChunkTokenizer

USE_MIN_VIABLE_GROUP = "give the trainer's Config rollout_error_tolerance=MinViableGroup()"
_TRANSITION = "transition"  # in a turn's `extra`: its place in the cookbook's trajectory


class EpisodeLeftOut(RolloutError):
    """Raised for an episode with no score, to keep it out of the loss and the baseline."""


@dataclass
class Batch:
    """What the groups of one batch share, and where they report when they end."""

    player: Player
    deals: Sequence[int]
    """For each group, the number of its task, unless its prompt carries one."""
    group_size: int
    strategy: Any
    step: int | None
    """The trainer's step, or `None` in an evaluation, which is not stored."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The cookbook averages over episodes, so all hold this one dict, which the last fills in."""
    _ended: int = 0

    def end_group(self, job: PromptJob | None, episodes: list[Episode]) -> None:
        """Store a group's episodes, and fill in the metrics after the last group."""
        connection = self.player.connection
        self._ended += 1
        if self._ended % len(self.deals) == 0:
            self.metrics.clear()
            self.metrics.update(connection.metrics())
        if job and episodes and self.step is not None:
            connection.store(job, episodes, self.step)


class TaskGroup(EnvGroupBuilder):
    """The episodes of one task. A strategy that retries makes more envs, and uses only some."""

    def __init__(self, batch: Batch, prompt: Messages, index: int) -> None:
        self._batch, self._prompt, self._index = batch, prompt, index
        self._player = batch.player
        self._begun: list[tuple[PromptJob, StepwiseEpisode[Any]]] = []

    async def make_envs(self) -> Sequence[Any]:
        self._player.check()
        return [_Env(self, self._player) for _ in range(self._batch.group_size)]

    async def compute_group_rewards(
        self, trajectory_group: list[Any], env_group: Sequence[Any]
    ) -> list[tuple[float, dict[str, float]]]:
        self._player.check()
        episodes = [env.stepwise.result for env in env_group]
        self._begun[0][0].env.settle(episodes)
        for trajectory, episode in zip(trajectory_group, episodes, strict=True):
            trajectory.transitions[:] = _as_played(trajectory.transitions, episode)
        return [(training_reward(each) or 0.0, self._batch.metrics) for each in episodes]

    def rollout_strategy(self) -> Any:
        return self._batch.strategy

    async def cleanup(self) -> None:
        await self._player.run(self._end())

    async def begin(self, env: "_Env") -> None:
        """Start the group's next episode in `env`, and play it up to its first turn."""
        batch, player, sample = self._batch, self._player, len(self._begun)
        if not sample:
            self._number = next(player.group_numbers)
        job = player.connection.job(
            self._prompt,
            {},
            group=self._number,
            sample=sample,
            group_size=batch.group_size,
            seed_key=(batch.step, self._index),
            deal=batch.deals[self._index],
            is_evaluation=batch.step is None,
        )
        if sample >= batch.group_size and job.env.rules.same_start:
            return  # a retry, which is too late to share the others' start
        self._begun.append((job, env.stepwise))
        await env.stepwise.start(player.play(job, env))

    async def _end(self) -> None:
        begun, self._begun = self._begun, []
        for _, stepwise in begun:
            await stepwise.aclose()
        ended = [stepwise.result for _, stepwise in begun if stepwise.result]
        self._batch.end_group(begun[0][0] if begun else None, ended)

    def __copy__(self) -> "TaskGroup":
        return TaskGroup(self._batch, self._prompt, self._index)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "these envs share one pool, so they cannot go to another process; leave out "
            "rollout_executor"
        )


def _as_played(transitions: Sequence[Any], episode: Episode) -> list[Any]:
    """Return the transitions of the episode's turns, with the tokens that the agent was given.

    A call that was cancelled has no turn. The cookbook joins only neighbours into a row, so they
    are put row after row.
    """
    played = []
    for turn in itertools.chain.from_iterable(turns_by_row(episode)):
        made, kept = transitions[turn.extra[_TRANSITION]], len(turn.completion_ids or ())
        scores = made.ac.maybe_logprobs and made.ac.maybe_logprobs[:kept]
        action = replace(made.ac, tokens=made.ac.tokens[:kept], maybe_logprobs=scores)
        played.append(replace(made, ac=action, episode_done=False))
    return [*played[:-1], replace(played[-1], episode_done=True, metrics=transitions[-1].metrics)]


class _Env(Env):
    """One episode. The cookbook sees an `Env`, and the agent sees its `Sampler`."""

    def __init__(self, group: TaskGroup, player: Player) -> None:
        self._group, self._player, self._stop = group, player, player.tokenizer.stop_ids
        self.stepwise = StepwiseEpisode[tuple[ModelInput, int]]()
        self._transitions = itertools.count()
        # Read at every turn. A fixed limit would let the cookbook end the episode, unscored.
        self.rollout_limits = SimpleNamespace(**chz.asdict(RolloutLimits()))

    async def initial_observation(self) -> tuple[Any, list[int]]:
        if task := asyncio.current_task():
            task.add_done_callback(self._free_if_dropped)
        await self._player.run(self._group.begin(self))
        if self.stepwise.result or not hasattr(self.stepwise, "question"):
            self._leave_out()
        return self._next_prompt(), self._stop

    async def step(self, action: list[int], *, extra: Mapping[str, Any] | None = None) -> Any:
        turn = Turn(completion_ids=list(action), finish_reason=(extra or {}).get("stop_reason"))
        turn.extra[_TRANSITION] = next(self._transitions)
        await self._player.run(self.stepwise.answer(turn))
        if (episode := self.stepwise.result) is None:
            return StepResult(0.0, False, self._next_prompt(), self._stop)
        if training_reward(episode) is None or not turns_by_row(episode):
            self._leave_out()
        return StepResult(0.0, True, ModelInput.empty(), self._stop)

    async def context_size(self) -> float:
        return math.inf  # the service does not say, so the option context_tokens does

    async def generate(self, request: SampleRequest) -> Turn:
        tokenizer = cast(ChunkTokenizer, self._player.tokenizer)
        question = tokenizer.model_input(request), int(request.max_tokens)
        turn: Turn = await self.stepwise.ask(question)
        return turn

    def _next_prompt(self) -> Any:
        prompt, self.rollout_limits.max_turn_tokens = self.stepwise.question
        return prompt

    def _leave_out(self) -> NoReturn:
        why = "under same_start it cannot be played again"
        if (episode := self.stepwise.result) and training_reward(episode) is not None:
            why = "the model had no turn in it"
        elif episode:
            why = why_failed(episode) or "the env was done at its reset"
        raise EpisodeLeftOut(
            f"an episode has no score: {why}. If this stops the training, {USE_MIN_VIABLE_GROUP}"
        )

    def _free_if_dropped(self, task: object) -> None:
        """Free the session of an episode that the cookbook dropped, which its group may need."""
        if self.stepwise.result is None:
            with suppress(RuntimeError):  # the pool has closed
                self._player.connection.loop.call_soon_threadsafe(self._abandon)

    def _abandon(self) -> None:
        self._closing = asyncio.create_task(self.stepwise.aclose())
