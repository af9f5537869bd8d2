"""The open envs of a trainer: their pools, scoring and metrics, and the record of episodes."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, replace
from typing import Any, Self

from rollout_transports.errors import UsageError
from rollout_transports.loop_thread import LoopThread

from ..agents.action_spec import ActionSpec
from ..agents.harness.launcher import AgentLauncher
from ..collection.record import Record
from ..collection.training_env import TrainingEnv
from ..episodes.credit import give_credit
from ..episodes.episode import Episode, Job
from ..episodes.group import with_seed
from ..episodes.rules import REWARD, ended_by_env
from ..options import GroupOptions, ModelOptions, PlayOptions
from ..options.base import Count, option
from ..pool.context import PoolStats, sum_stats
from ..pool.pool import Pool
from ..pool.shared_starts import StartGroup
from .prompts import DEAL, ENV, Prompt, carried_by, task_in


class BridgeOptions(GroupOptions, frozen=True):
    """The options of a trainer's bridge, besides those of the env, of play and of the model."""

    size: Count = option(256, "The most sessions in one process.")
    task: Callable[[Any], Mapping[str, Any]] = option(task_in, "Maps a prompt to reset arguments.")


@dataclass(frozen=True, repr=False)  # a pool's arguments may hold secrets
class ConnectionSettings:
    """All that a `Connection` is made from. It pickles, so that a worker can make its own."""

    envs: Mapping[str, tuple[Callable[[], Pool], PlayOptions]]
    """A function that makes each env's pool, and its options, by name. A lone env's is empty."""
    model: ModelOptions
    bridge: BridgeOptions
    harness: Callable[[ActionSpec], AgentLauncher] | None
    """Makes an env's launcher, if the user's own agent plays."""


class TrainerEnv(TrainingEnv):
    """One env under a language-model trainer, where ending on an answer may be a way to quit."""

    def __init__(self, pool: Pool, options: PlayOptions, groups: GroupOptions, name: str) -> None:
        super().__init__(pool, options, groups, name)
        self.evaluation_rules = self.rules.replace(tree=None)
        """An evaluation is never forked, so that its episodes count alike in a trainer's means."""
        self.ends_episodes = False
        """Whether the env has been seen to end an episode itself."""
        self.has_tools = True
        """Whether the model calls the env's own tools, and so is expected to end on an answer."""
        has_function = self.scoring.scorers[REWARD].function is not None
        self.answers_are_scored = has_function or self.scores_groups
        """Whether a function of the user's has a say in the reward, and so can judge an answer."""

    def count(self, job: Job, episode: Episode) -> None:
        """Add a scored episode to the metrics. Raises `TooManyFailures` if training should stop."""
        self.note_ending(episode)
        self.meter.add(episode)
        self.observe(job, episode)
        self.budget.spend(episode)

    def note_ending(self, episode: Episode) -> None:
        """Learn from a scored episode what `has_quit` needs to know."""
        is_done = bool(episode.steps) and episode.outcome == "done"
        self.ends_episodes |= is_done and ended_by_env(episode)
        self.steps_cost |= episode.steps_cost

    def is_scored_in_group(self, job: Job) -> bool:
        """Return whether `group_score` applies. Ranks show no progress, so not to an evaluation."""
        return self.scores_groups and not job.is_evaluation

    async def score_and_count(self, jobs: Sequence[Job], group: Sequence[Episode]) -> None:
        """Apply any `group_score`, and count the episodes that `Player.play` left for it."""
        if jobs and self.is_scored_in_group(jobs[0]):
            await self.score_group(group)
            for job, episode in zip(jobs, group, strict=True):
                self.count(job, episode)

    async def finish_group(self, jobs: Sequence[Job], group: Sequence[Episode]) -> None:
        """Set the rewards and advantages of a group that `Player.play` has played."""
        await self.score_and_count(jobs, group)
        self.settle(group)
        if len(group) > 1:
            self.give_credit(group)

    def give_credit_for(self, group: Sequence[Episode], scores: Sequence[float | None]) -> None:
        """Do as `give_credit`, with the scores that a trainer's own reward functions add up to."""
        give_credit(group, self._credit, self.pool.adapter.volatile, scores)

    def has_quit(self, episode: Episode) -> bool:
        """Also count an answer as quitting, unless this env's episodes are meant to end on one."""
        if episode.outcome != "done" or ended_by_env(episode):
            return super().has_quit(episode)
        if self.has_tools:
            is_meant = self.answers_are_scored or not self.ends_episodes
        else:
            is_meant = self.answers_are_scored and not self.ends_episodes
        return self.steps_cost and episode.bonus is None and not is_meant


@dataclass(frozen=True)
class PromptJob:
    """An episode that a trainer asks for: the job, its env, and the dataset's prompt for it."""

    env: TrainerEnv
    job: Job
    prompt: Prompt


class Connection:
    """A bridge's envs and its record. Use it inside `opened`, or call `open_on_thread`."""

    def __init__(self, settings: ConnectionSettings) -> None:
        self.settings, self.record = settings, Record(settings.bridge.out, settings.bridge.keep)
        # Envs of a mix that were given one pool share one here too.
        self._pools = {make: make() for make, _ in settings.envs.values()}
        self.envs = {
            name: TrainerEnv(self._pools[make], options, settings.bridge, name)
            for name, (make, options) in settings.envs.items()
        }
        self._warned: set[str] = set()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        self.loop = asyncio.get_running_loop()
        self.closing = AsyncExitStack()  # a player adds what it opens
        async with self.closing as stack:
            stack.enter_context(closing(self.record))
            for pool in self._pools.values():
                await stack.enter_async_context(pool)
            for env in self.envs.values():
                await stack.enter_async_context(env.scoring_opened())
            yield

    def open_on_thread(self) -> Self:
        """Open the connection on a new `thread`, until that thread is closed."""
        self.thread = LoopThread.holding(self.opened())
        return self

    def job(
        self,
        prompt: Prompt,
        row: Mapping[str, Any],
        *,
        group: int,
        sample: int,
        group_size: int,
        seed_key: Sequence[object],
        task: Mapping[str, Any] | None = None,
        batch_id: str = "",
        **fields: Any,
    ) -> PromptJob:
        """Return the job for one sample of a dataset's row. `fields` are set on the `Job`.

        The `task` is by default the prompt's, with the row's `seed` and `meta` columns. One with no
        seed gets it from `seed_key`. `batch_id` is needed if each batch numbers its groups from 0.
        """
        env = self._env_for(prompt, row)
        if task is None:
            names = ("seed", *env.rules.meta)
            columns = {name: row[name] for name in names if row.get(name) is not None}
            task = columns | dict(self.settings.bridge.task(prompt))
        rules = env.evaluation_rules if fields.get("is_evaluation") else env.rules
        is_forked = rules.shares_starts and group_size > 1
        start_group = StartGroup(group_size, f"{batch_id}{group}") if is_forked else None
        job = rules.job(with_seed(task, *seed_key, prompt), group, sample, start_group)
        if deal := carried_by(prompt, DEAL):
            fields["deal"] = int(deal)
        return PromptJob(env, replace(job, **fields), prompt)

    def set_version(self, version: int) -> None:
        """Tell the record which weights play next, so that it sets aside what a resume undid."""
        for env in self.envs.values():
            self.record.note_version(env.cell, version)

    def store(self, member: PromptJob, group: Sequence[Episode], version: int) -> None:
        """Add a group that has ended to the record, given the job of any of its members."""
        self.record.add(member.env.cell, member.job, group, version)

    def note_reward_functions(self, present: bool) -> None:
        """Say whether the trainer has reward functions of its own, which can judge an answer."""
        for env in self.envs.values():
            env.answers_are_scored |= present

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=1)

    def metrics(self, suffix: str = "") -> dict[str, float]:
        """Return the metrics since the last call. In a mix, each env's are under its name."""
        return {
            f"{name}/{key}" if name else key: value
            for name, env in self.envs.items()
            for key, value in env.metrics(suffix=suffix).items()
        }

    def stats(self) -> PoolStats:
        """Return the sum of the pools' counts."""
        return sum_stats(*(pool.stats() for pool in self._pools.values()))

    def _env_for(self, prompt: Prompt, row: Mapping[str, Any]) -> TrainerEnv:
        name = carried_by(prompt, ENV) or ("" if "" in self.envs else row.get(ENV) or "")
        if name in self.envs:
            return self.envs[name]
        if "" in self.envs:
            raise UsageError("the dataset was made from a Mix; give that Mix in place of the env")
        raise UsageError(
            f"a row of the dataset names {name or 'no env'}, and the Mix has "
            f"{', '.join(self.envs)}; make it with dataset(mix), or give it an env column"
        )
