"""The cookbook's groups and envs, over our episodes.

The cookbook calls the model itself, so each episode pauses at every turn until it is given tokens.
"""

import asyncio
import inspect
import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NoReturn, cast

import chz
from tinker import ModelInput
from tinker_cookbook.completers import TokensWithLogprobs
from tinker_cookbook.exceptions import AllTrajectoriesFailedError
from tinker_cookbook.rl.rollout_limits import RolloutLimits
from tinker_cookbook.rl.types import (
    Env,
    EnvGroupBuilder,
    InitialObservationOverflow,
    StepResult,
    Transition,
)

from rollout_transports.errors import RolloutError, UsageError

from ...agents.chat import Messages
from ...agents.token_model import SampleRequest
from ...agents.training_rows import advantage_of, turns_by_row
from ...episodes.episode import Episode, Turn
from ...episodes.rules import REWARD, is_left_out, training_reward, why_failed
from ...episodes.stepwise import StepwiseEpisode
from ..connection import PromptJob
from ..player import Player
from .inputs import ChunkTokenizer
from .step_credit import ADVANTAGE

USE_MIN_VIABLE_GROUP = "give the trainer's Config rollout_error_tolerance=MinViableGroup()"
_TRANSITION = "transition"  # in a turn's `extra`: its place among its trajectory's, or its tree's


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
        self._begun: list[_Env] = []
        self._is_counted = self._is_finished = False
        self.is_tree = bool(self._player.connection.settings.bridge.tree) and batch.step is not None
        self.transitions: list[Any] = []
        """All those of a tree, since the cookbook discards those of a leaf that fails."""

    async def make_envs(self) -> Sequence[Any]:
        self._player.check()
        return [_Env(self, self._player) for _ in range(self._batch.group_size)]

    async def compute_group_rewards(
        self, trajectory_group: list[Any], env_group: Sequence[Any]
    ) -> list[tuple[float, dict[str, float]]]:
        self._player.check()
        await self._player.run(self._finish(env_group))
        pairs = zip(trajectory_group, (env.result for env in env_group), strict=True)
        if not (scored := [pair for pair in pairs if not is_left_out(pair[1])]):
            why = why_failed(env_group[0].result)
            raise AllTrajectoriesFailedError(f"a group is left out, since it has no scores: {why}")
        # The cookbook goes on with this list, so what `group_score` left unscored leaves it.
        trajectory_group[:], episodes = map(list, zip(*scored, strict=True))
        credits_steps = self._begun[0].job.env.credits_steps and self._batch.step is not None
        rewards = [training_reward(each) or 0.0 for each in episodes]
        weights = [each.weight for each in episodes]
        for trajectory, episode in scored:
            made = self.transitions if self.is_tree else trajectory.transitions
            played = _as_played(made, episode, credits_steps) or trajectory.transitions
            metrics = dict(trajectory.transitions[-1].metrics)
            if self.is_tree and any(weights):  # the cookbook's own mean counts all leaves alike
                metrics["reward/total"] = statistics.fmean(rewards, weights)
            last = replace(played[-1], episode_done=True, metrics=metrics)
            trajectory.transitions[:] = [*played[:-1], last]
        return [(each, self._batch.metrics) for each in rewards]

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
        if sample >= batch.group_size:  # a retry, which is too late to share a start or a fork
            if job.env.rules.same_start:
                return
            job = replace(job, job=replace(job.job, start_group=None))
        env.job = job
        self._begun.append(env)
        await env.stepwise.start(player.play(job, env))

    async def _finish(self, kept: Sequence["_Env"]) -> None:
        """Set the rewards and advantages, now that the cookbook has `kept` these episodes."""
        self._is_counted = True
        if self.is_tree:
            await self._mark_lost([env for env in self._begun if env not in kept])
        ended = [env for env in self._begun if env.result]
        episodes = [env.result for env in ended if env.result]
        await ended[0].job.env.finish_group([env.job.job for env in ended], episodes)
        self._is_finished = True

    async def _mark_lost(self, dropped: Sequence["_Env"]) -> None:
        """Keep the leaves that the cookbook gave up in their tree, which others forked from."""
        for env in dropped:
            await env.stepwise.aclose()
        for env in dropped:
            episode = env.result or env.so_far
            if episode is None or (env.result and is_left_out(episode)):
                continue
            episode.outcome, episode.reward = "policy_error", None
            episode.error = EpisodeLeftOut("the cookbook gave it up, at an error or a time limit")
            if not (env.result or env.job.env.is_scored_in_group(env.job.job)):
                env.job.env.count(env.job.job, episode)
            env.stepwise.result = episode

    async def _end(self) -> None:
        begun, self._begun = self._begun, []
        is_counted, is_finished = self._is_counted, self._is_finished
        self._is_counted, self._is_finished, self.transitions = False, False, []
        for env in begun:
            await env.stepwise.aclose()
        ended = [(env.job, env.result) for env in begun if env.result]
        for job, episode in ended:
            if is_finished or not job.env.is_scored_in_group(job.job):
                break
            if not is_left_out(episode):  # its own score is not of a kind with the record's others
                episode.reward = None
                episode.score_errors[REWARD] = "its group was dropped before it had a group_score"
            elif not is_counted:
                job.env.count(job.job, episode)
        self._batch.end_group(begun[0].job if begun else None, [each for _, each in ended])

    def __copy__(self) -> "TaskGroup":
        return TaskGroup(self._batch, self._prompt, self._index)

    def __reduce__(self) -> NoReturn:
        raise UsageError(
            "these envs share one pool, so they cannot go to another process; leave out "
            "rollout_executor"
        )


def _as_played(transitions: Sequence[Any], episode: Episode, credits_steps: bool) -> list[Any]:
    """Return the transitions that the episode trains on, with the tokens that the agent was given.

    A call that was cancelled has no turn. The cookbook joins only neighbours into a row, so they
    are put row after row.
    """
    played = []
    for turn in itertools.chain.from_iterable(turns_by_row(episode)):
        if turn.step < episode.trained_from:
            continue
        made, kept = transitions[turn.extra[_TRANSITION]], len(turn.completion_ids or ())
        scores = made.ac.maybe_logprobs and made.ac.maybe_logprobs[:kept]
        action = replace(made.ac, tokens=made.ac.tokens[:kept], maybe_logprobs=scores)
        logs = {ADVANTAGE: advantage_of(turn, episode) or 0.0} if credits_steps else {}
        played.append(replace(made, ac=action, episode_done=False, logs=logs))
    return played


def _sample_of(tokens: list[int]) -> Any:
    """Return the sample that has these tokens. The cookbook hands an env nothing else of it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for each in frame.f_locals.values():
            if isinstance(each, TokensWithLogprobs) and each.tokens is tokens:
                return each
    raise UsageError(
        "a tree needs each turn's logprobs, and this rollout loop hides them; use the cookbook's "
        "own, or give credit='states' in place of the tree"
    )


class _Env(Env):
    """One episode. The cookbook sees an `Env`, and the agent sees its `Sampler`."""

    job: PromptJob

    def __init__(self, group: TaskGroup, player: Player) -> None:
        self._group, self._player, self._stop = group, player, player.tokenizer.stop_ids
        self.stepwise = StepwiseEpisode[tuple[ModelInput, int]]()
        self.so_far: Episode | None = None
        """The episode while it is being played, from its first turn on."""
        self._transitions = itertools.count()
        # Read at every turn. A fixed limit would let the cookbook end the episode, unscored.
        self.rollout_limits = SimpleNamespace(**chz.asdict(RolloutLimits()))

    @property
    def result(self) -> Episode | None:
        return self.stepwise.result

    async def initial_observation(self) -> Any:
        if task := asyncio.current_task():
            task.add_done_callback(self._free_if_dropped)
        await self._player.run(self._group.begin(self))
        if self.result and self.result.turns and not is_left_out(self.result):
            # A branch that had no room for a turn of its own. Its score counts like any other.
            return InitialObservationOverflow(0.0)
        if self.result or not hasattr(self.stepwise, "question"):
            self._leave_out()
        return self._next_prompt(), self._stop

    async def step(self, action: list[int], *, extra: Mapping[str, Any] | None = None) -> Any:
        turn = Turn(completion_ids=list(action), finish_reason=(extra or {}).get("stop_reason"))
        if self._group.is_tree:
            sample, made = _sample_of(action), self._group.transitions
            turn.logprobs, turn.extra[_TRANSITION] = sample.maybe_logprobs, len(made)
            made.append(Transition(self.stepwise.question[0], sample, 0.0, False))
        else:
            turn.extra[_TRANSITION] = next(self._transitions)
        await self._player.run(self.stepwise.answer(turn))
        if (episode := self.result) is None:
            return StepResult(0.0, False, self._next_prompt(), self._stop)
        if training_reward(episode) is None or not turns_by_row(episode):
            self._leave_out()
        return StepResult(0.0, True, ModelInput.empty(), self._stop)

    async def context_size(self) -> float:
        return math.inf  # the service does not say, so the option context_tokens does

    async def generate(self, request: SampleRequest) -> Turn:
        self.so_far = request.episode
        tokenizer = cast(ChunkTokenizer, self._player.tokenizer)
        question = tokenizer.model_input(request), int(request.max_tokens)
        turn: Turn = await self.stepwise.ask(question)
        return turn

    def _next_prompt(self) -> Any:
        prompt, self.rollout_limits.max_turn_tokens = self.stepwise.question
        return prompt

    def _leave_out(self) -> NoReturn:
        why = "under same_start it cannot be played again"
        if (episode := self.result) and training_reward(episode) is not None:
            why = "the model had no turn in it"
        elif episode:
            why = why_failed(episode) or "the env was done at its reset"
        raise EpisodeLeftOut(
            f"an episode has no score: {why}. If this stops the training, {USE_MIN_VIABLE_GROUP}"
        )

    def _free_if_dropped(self, task: object) -> None:
        """Free the session of an episode that the cookbook dropped, which its group may need."""
        if self.result is None:
            with suppress(RuntimeError):  # the pool has closed
                self._player.connection.loop.call_soon_threadsafe(self._abandon)

    def _abandon(self) -> None:
        self._closing = asyncio.create_task(self.stepwise.aclose())
