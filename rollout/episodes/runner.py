"""A runner plays a job and returns its episode. This one does it in a pool, in this process."""

from collections.abc import AsyncIterator, Container, Mapping
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

import anyio

from rollout_transports.errors import (
    EnvError,
    EpisodeLost,
    PoolTimeout,
    ProtocolError,
    RolloutError,
    StepTimeout,
    marks_of,
)
from rollout_transports.host_connector import Deal, HostLink
from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult
from rollout_transports.wire.routes import IGNORED_ARGUMENT

from ..pool.context import PoolContext
from ..pool.pool import Pool
from ..pool.session import Session, fetch_from
from ..pool.twins import Member, Starts
from .episode import Episode, Job, Policy
from .fetching import fetch_files
from .files import Fetched
from .group import copy_task
from .loop import Env, EpisodeLoop
from .policy import require_policy
from .rules import FINISHED, Rules, error_text
from .score_fields import LOOKS, final_scores

_STATE_SECONDS = 5
_inside: ContextVar[PoolContext | None] = ContextVar("inside_an_episode_of", default=None)


class Runner(Protocol):
    async def play(self, job: Job) -> Episode:
        """Raises only what would fail every episode alike, such as a server that is gone."""


@dataclass(frozen=True)
class Player:
    """A policy and the rules that it plays under, from which a backend makes a runner."""

    policy: Policy
    rules: Rules
    first_task: Mapping[str, Any] = field(default_factory=dict)
    stays_here: bool = False
    """Whether the policy changes as it plays, so that no copy of it would do."""

    def __post_init__(self) -> None:
        require_policy(self.policy)


class _Twin:
    """A session whose reset is a fork of its group's."""

    def __init__(self, session: Session, member: Member) -> None:
        self._session, self._member = session, member

    async def reset(self, /, **arguments: Any) -> StepResult:
        return await self._member.begin(self._session.channel, arguments)

    async def step(self, action: Any) -> StepResult:
        return await self._session.step(action)


class PoolRunner:
    """One lease for each episode, and a restart from the reset if it is lost."""

    def __init__(self, pool: Pool, policy: Policy, rules: Rules) -> None:
        self._pool = pool
        self._context = pool.context
        self._loop = EpisodeLoop(policy, rules)
        self._restarts = rules.restarts
        self._reads, self._deal = rules.reads, rules.deal
        self._file_bytes = rules.file_bytes
        self._looks_left = LOOKS if rules.seeks_score and "state" not in rules.reads else 0
        self._score_keys: set[str] = set()
        self._env = rules.env
        self._excused = None if rules.seeds_given else f"{IGNORED_ARGUMENT} seed"
        self._moving = 0
        self._starts: Starts | None = None

    async def play(self, job: Job) -> Episode:
        if job.twins is None:
            return await self._play(job, None)
        self._starts = self._pool.starts
        with self._starts.member(job.twins, self) as member:
            return await self._play(job, member)

    async def take_turns(self, env: Env, episode: Episode) -> None:
        await self._loop.play(env, episode)

    def close(self) -> None:
        if self._starts is not None:
            self._starts.give_up(self)

    async def _play(self, job: Job, member: Member | None) -> Episode:
        attempts, redrawn = 1, False
        deal = self._deal(job)
        alone: Container[int] = ()
        usage: dict[str, int] = {}
        while True:
            episode = Episode(copy_task(job.task), job.task_index, job.sample, attempts)
            episode.meta, episode.usage, episode.env = copy_task(job.meta), usage, self._env
            episode.redrawn = redrawn
            ended = self._context.episodes_ended
            try:
                await self._attempt(episode, deal, alone, member)
            except PoolTimeout:
                # An episode that waits for its own policy's episodes is going nowhere.
                moving = (
                    self._moving
                    if _inside.get() is self._context
                    else self._context.episodes_moving
                )
                if moving or self._context.episodes_ended > ended:
                    continue  # the queue is long, but it is this pool's own and it moves
                raise
            except EnvError as error:  # the server could not build an env for the lease
                episode.outcome, episode.error = "env_error", error
            hopeless = not getattr(episode.error, "restartable", True)
            if member and member.begun:  # only a seed could give it the same start again
                hopeless, member = hopeless or not self._context.settings.seeded, None
            if episode.outcome != "lost" or hopeless or attempts > self._restarts:
                return episode
            attempts += 1
            redrawn = redrawn or bool(episode.steps or episode.last_decision)
            if "suspect" in marks_of(episode.error):  # it could not be replayed, so try it this way
                alone = range(2**62) if alone else {len(episode.steps) + 1}

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[Session]:
        async with self._pool.starts.place() as channel:
            yield Session(channel)

    async def _attempt(
        self, episode: Episode, deal: Deal, alone: Container[int], member: Member | None
    ) -> None:
        async with self._place() if member else self._pool.session() as session:
            session.channel.lease.find_causes(alone, deal)
            episode.reused_socket = session.channel.lease.is_reused
            self._context.episodes_moving += 1
            self._moving += 1
            outside = _inside.set(self._context)
            try:
                await self.take_turns(_Twin(session, member) if member else session, episode)
                episode.wire = session.channel.lease.wire
                if cautions := session.channel.lease.cautions(self._context.settings):
                    episode.cautions = {k: v for k, v in cautions.items() if k != self._excused}
                if self._reads and episode.outcome in FINISHED:
                    await self._read(session, episode)
                if (self._looks_left > 0 or self._score_keys) and episode.outcome in FINISHED:
                    await self._read_own_score(session, episode)
                if self._file_bytes and episode.outcome != "lost":
                    await self._read_files(session, episode)
            finally:
                _inside.reset(outside)
                self._moving -= 1
                self._context.episodes_moving -= 1
                self._context.episodes_ended += 1

    async def _read(self, session: Session, episode: Episode) -> None:
        for what in self._reads:
            try:
                read = await (session.state() if what == "state" else fetch_from(session, what))
                episode.readings[what] = to_json_value(read, attributes=True)
            except EpisodeLost as error:
                episode.outcome, episode.error, episode.bonus = "lost", error, None
                return
            except (EnvError, ProtocolError, StepTimeout, ValueError) as error:
                episode.score_errors[what] = error_text(error)

    async def _read_files(self, session: Session, episode: Episode) -> None:
        lease, settings = session.channel.lease, self._context.settings
        if not (isinstance(lease.slot.link, HostLink) if lease.slot else settings.hosted):
            return
        if episode.first is None:  # the process may still be that of the episode before
            episode.written = Fetched(problem="the episode's reset failed")
        else:
            most = settings.links.max_reply_bytes
            episode.written = await fetch_files(lease, self._file_bytes, most)

    async def _read_own_score(self, session: Session, episode: Episode) -> None:
        """Keep any final score that the state has. If the first has none, no more are read."""
        state: Any = None
        # The episode is whole, so nothing that goes wrong here may cost it anything.
        with anyio.move_on_after(_STATE_SECONDS), suppress(RolloutError, ValueError):
            state = to_json_value(await session.state(), attributes=True)
        fields = state if isinstance(state, dict) else {}
        if self._looks_left > 0:
            self._score_keys = {path.partition(".")[0] for path in final_scores(fields)}
            settled = self._score_keys or episode.outcome == "done" or not fields
            self._looks_left = 0 if settled else self._looks_left - 1
        if kept := {key: fields[key] for key in fields if key in self._score_keys}:
            episode.readings["state"] = kept
