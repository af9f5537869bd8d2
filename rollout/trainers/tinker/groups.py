"""Groups and envs as the cookbook knows them. It generates, so each episode waits for it."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NoReturn

import chz
from tinker import ModelInput
from tinker_cookbook.rl.rollout_limits import RolloutLimits
from tinker_cookbook.rl.types import Env, EnvGroupBuilder, StepResult

from rollout_transports.errors import RolloutError, UsageError

from ...agents.chat import Messages
from ...episodes.driven import Driven
from ...episodes.episode import Episode, Job, Turn
from ...episodes.rules import training_reward, why_failed
from ..player import PromptingThread

FIX = "give the trainer's Config rollout_error_tolerance=MinViableGroup()"


class EpisodeLeftOut(RolloutError):
    """Raising is the cookbook's one way to keep an episode out of the loss and the baseline."""


class Batch:
    """`first` is the index of its first task.

    `step` is `None` in an evaluation, which has no record.
    """

    def __init__(
        self,
        prompting: PromptingThread,
        prompts: list[Messages],
        first: int,
        size: int,
        step: int | None,
        strategy: Any,
    ) -> None:
        self.prompting, self.size, self.step, self.strategy = prompting, size, step, strategy
        self.first = first
        self.groups = [_Group(self, prompt, at) for at, prompt in enumerate(prompts)]
        # The cookbook averages over episodes, so all hold this one dict, which the last fills in.
        self.figures: dict[str, float] = {}
        self._ended = 0
        if step is not None:
            connection = prompting.connection
            connection.thread.call(connection.record.go_on_from, connection.cell, step)

    def end(self, job: Job | None, episodes: list[Episode]) -> None:
        connection = self.prompting.connection
        self._ended += 1
        if self._ended % len(self.groups) == 0:
            self.figures.clear()
            self.figures.update(connection.metrics())
        if job and episodes and self.step is not None:
            connection.record.add(connection.cell, job, episodes, self.step)


class _Group(EnvGroupBuilder):
    """It may be played again. A strategy that retries takes more envs, and uses only some."""

    def __init__(self, batch: Batch, prompt: Messages, place: int) -> None:
        self._batch, self._prompt, self._place = batch, prompt, place
        self._prompting = batch.prompting
        self._begun: list[tuple[Job, Driven[Any]]] = []

    async def make_envs(self) -> Sequence[Any]:
        self._prompting.check()
        return [_Env(self, self._prompting) for _ in range(self._batch.size)]

    async def compute_group_rewards(
        self, trajectory_group: list[Any], env_group: Sequence[Any]
    ) -> list[tuple[float, dict[str, float]]]:
        self._prompting.check()
        episodes = [env.driven.result for env in env_group]
        self._prompting.connection.settle(episodes)
        return [(training_reward(each) or 0.0, self._batch.figures) for each in episodes]

    def rollout_strategy(self) -> Any:
        return self._batch.strategy

    async def cleanup(self) -> None:
        await self._prompting.run(self._end())

    async def begin(self, env: "_Env") -> None:
        batch, prompting, sample = self._batch, self._prompting, len(self._begun)
        if not sample:
            self._number = next(prompting.group_numbers)
        if sample >= batch.size and prompting.connection.rules.same_start:
            return  # a retry, which is too late to share the others' start
        key = batch.step, self._place
        job = prompting.job(self._prompt, {}, self._number, sample, batch.size, *key)
        job = replace(job, deal=batch.first + self._place, is_evaluation=batch.step is None)
        self._begun.append((job, env.driven))
        await env.driven.start(prompting.play(job, self._prompt, env))

    async def _end(self) -> None:
        begun, self._begun = self._begun, []
        for _, driven in begun:
            await driven.aclose()
        ended = [driven.result for _, driven in begun if driven.result]
        self._batch.end(begun[0][0] if begun else None, ended)

    def __copy__(self) -> "_Group":
        return _Group(self._batch, self._prompt, self._place)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "these envs share one pool, so they cannot go to another process; leave out "
            "rollout_executor"
        )


class _Env(Env):
    """To the cookbook an env, and to the agent its sampler."""

    def __init__(self, group: _Group, prompting: PromptingThread) -> None:
        self._group, self._prompting, self._stop = group, prompting, prompting.tokens.stop_ids
        self.driven = Driven[list[int]]()
        # Read at every turn. A fixed limit would let the cookbook end the episode, unscored.
        self.rollout_limits = SimpleNamespace(**chz.asdict(RolloutLimits()))

    async def initial_observation(self) -> tuple[Any, list[int]]:
        if task := asyncio.current_task():
            task.add_done_callback(self._let_go)
        await self._prompting.run(self._group.begin(self))
        if self.driven.result or not self.rollout_limits.max_turn_tokens:
            self._leave_out()
        return ModelInput.from_ints(self.driven.question), self._stop

    async def step(self, action: list[int], *, extra: Mapping[str, Any] | None = None) -> Any:
        turn = Turn(completion_ids=list(action), finish_reason=(extra or {}).get("stop_reason"))
        await self._prompting.run(self.driven.answer(turn))
        if (episode := self.driven.result) is None:
            shown = ModelInput.from_ints(self.driven.question)
            return StepResult(0.0, False, shown, self._stop)
        if training_reward(episode) is None:
            self._leave_out()
        return StepResult(0.0, True, ModelInput.empty(), self._stop)

    async def context_size(self) -> float:
        return self._prompting.context_size

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
        self.rollout_limits.max_turn_tokens = int(room)
        turn: Turn = await self.driven.ask(prompt)
        return turn

    def _leave_out(self) -> NoReturn:
        why = "under same_start it cannot be played again"
        if episode := self.driven.result:
            why = why_failed(episode) or "the env was done at its reset"
        raise EpisodeLeftOut(f"an episode has no score: {why}. If this stops the training, {FIX}")

    def _let_go(self, task: object) -> None:
        """After a timeout or a sampling error, or it would hold a slot that its group waits for."""
        if self.driven.result is None:
            with suppress(RuntimeError):  # the pool has closed
                self._prompting.loop.call_soon_threadsafe(self._abandon)

    def _abandon(self) -> None:
        self._closing = asyncio.create_task(self.driven.aclose())
