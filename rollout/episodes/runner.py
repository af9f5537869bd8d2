"""Runners, which play a job and return its episode, and the one that uses a local pool."""

import secrets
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
from rollout_transports.wire.routes import IGNORED_ARGUMENT

from ..pool.context import PoolContext
from ..pool.forks import require_forkable
from ..pool.pool import Pool
from ..pool.session import Session, fetch_episode_json
from .blame import blame_for
from .episode import Episode, Job, Policy, carry_over
from .file_download import fetch_files
from .files import FetchedFiles
from .group import copy_task
from .leaves import Leaf, Trees
from .loop import Env, EpisodeLoop
from .policy import require_policy
from .prefix import Replay, ReplayDiffered, may_replay
from .rules import FINISHED, Rules, error_text
from .score_fields import MAX_SCORE_SEARCHES, final_scores
from .spending import current_charges
from .timing import parts_of

_STATE_SECONDS = 5
_enclosing_pool: ContextVar[PoolContext | None] = ContextVar("inside_an_episode_of", default=None)
runner_id: ContextVar[str] = ContextVar("runner_of_the_episode")
"""A random name for the runner that is calling the policy. Each job has runners of its own."""


class Runner(Protocol):
    """Anything that plays jobs, in this process or elsewhere."""

    async def play(self, job: Job) -> Episode:
        """Play the job. Raise only what would fail every episode, such as a server that is gone."""


@dataclass(frozen=True)
class Player:
    """A policy and the rules that it plays under, from which a backend makes a runner."""

    policy: Policy
    rules: Rules
    first_task: Mapping[str, Any] = field(default_factory=dict)
    is_stateful: bool = False
    """Whether the policy changes as it plays, so that it cannot be copied to a worker."""

    def __post_init__(self) -> None:
        require_policy(self.policy)


class PoolRunner:
    """Leases a session for each episode, and restarts an episode from its reset if it is lost."""

    def __init__(self, pool: Pool, policy: Policy, rules: Rules) -> None:
        self._pool, self._id = pool, secrets.token_hex(8)
        self._context = pool.context
        self._loop = EpisodeLoop(policy, rules)
        self._rules = rules
        seeks_score = rules.seeks_score and "state" not in rules.reads
        self._searches_left = MAX_SCORE_SEARCHES if seeks_score else 0
        self._score_keys: set[str] = set()
        self._ignored_caution = None if rules.seeds_given else f"{IGNORED_ARGUMENT} seed"
        self._in_progress = 0
        self._trees = Trees(pool, rules)

    async def play(self, job: Job) -> Episode:
        if job.start_group is None:
            return await self._play(job, None)
        with self._trees.leaf(job.start_group) as leaf:
            return await self._play(job, leaf)

    async def take_turns(self, env: Env, episode: Episode) -> None:
        """Play the episode on its session. A subclass may play it another way."""
        await self._loop.play(env, episode)

    def close(self) -> None:
        self._trees.close()

    async def _play(self, job: Job, leaf: Leaf | None) -> Episode:
        attempts, redrawn = 1, False
        deal = self._rules.deal(job)
        isolated_steps: Container[int] = ()
        earlier: Episode | None = None
        prefix, has_differed = job.prefix, False
        if prefix and not job.needs_prefix:
            prefix = prefix if not leaf and may_replay(self._context.settings, prefix) else None
        while True:
            episode = Episode(copy_task(job.task), job.task_index, job.sample, attempts)
            episode.meta, episode.env = copy_task(job.meta), self._rules.env
            episode.redrawn, episode.costs.charges = redrawn, current_charges.get()
            if earlier:
                carry_over(earlier, episode)
            earlier, episode.replay = episode, "differed" if has_differed else None
            episode.clock.switch("session")
            if leaf:
                await leaf.wait_for_branch(episode)
            ended = self._context.episodes_ended
            try:
                await self._attempt(episode, deal, isolated_steps, leaf, prefix, job.needs_prefix)
            except PoolTimeout:
                # If a policy started this episode, the outer episodes wait for it: skip those.
                moving = (
                    self._in_progress
                    if _enclosing_pool.get() is self._context
                    else self._context.episodes_moving
                )
                if moving or self._context.episodes_ended > ended:
                    continue  # this pool's own episodes hold the sessions, and are progressing
                raise
            except EnvError as error:  # the server could not build an env for the lease
                episode.outcome, episode.error = "env_error", error
            finally:
                if leaf:  # also if it is cancelled, since Tinker keeps such a leaf in its tree
                    episode.weight = leaf.weight
            if isinstance(episode.error, ReplayDiffered) and not job.needs_prefix:
                prefix, has_differed = None, True
                continue
            final = not getattr(episode.error, "restartable", True)
            final = final or (leaf is not None and not leaf.may_restart)
            if episode.outcome != "lost" or final or attempts > self._rules.restarts:
                episode.clock.switch(None)
                episode.timing = parts_of(episode.clock.seconds)
                return episode
            attempts += 1
            if len(episode.steps) > len(prefix.steps if prefix else ()) or episode.last_decision:
                redrawn, prefix = True, prefix if job.needs_prefix else None
            # The step may have crashed the env. Send it while no other step is in flight, and if
            # that happens again, send every step that way.
            if "suspect" in marks_of(episode.error):
                isolated_steps = range(2**62) if isolated_steps else {len(episode.steps) + 1}

    @asynccontextmanager
    async def _session_for(self, leaf: Leaf, episode: Episode) -> AsyncIterator[Session]:
        if leaf.needs_slot:
            async with self._pool.session() as leaf.session:
                if self._rules.tree:
                    is_seeded = self._context.settings.replays_exactly(episode.task)
                    require_forkable(leaf.session.channel, is_seeded)
                yield leaf.session
        else:
            async with self._pool.starts.place(goes_first=leaf.is_branch) as channel:
                leaf.session = Session(channel)
                yield leaf.session

    async def _begin_branch(self, leaf: Leaf, episode: Episode) -> bool:
        """Put the leaf's session at its fork. If that fails, its episode is lost."""
        try:
            await leaf.begin_branch(leaf.session.channel)
        except RolloutError as error:
            if isinstance(error, PoolTimeout) or blame_for(error) is None:
                raise
            episode.outcome, episode.error = "lost", error
        return episode.outcome is None

    async def _replay(
        self, env: Env, session: Session, episode: Episode, prefix: Episode, is_needed: bool
    ) -> None:
        """Take the episode to the end of its prefix, or give it the outcome of a failure."""
        try:
            await Replay(prefix, episode, self._context.settings.adapter).run(env, session)
        except RolloutError as error:
            if (blame := blame_for(error)) is None:
                raise
            # A reset that differs is a new start. To reset again would favour the likelier starts.
            if is_needed or episode.first is None:
                episode.outcome, episode.error = blame.outcome, error

    async def _attempt(
        self,
        episode: Episode,
        deal: Deal,
        isolated_steps: Container[int],
        leaf: Leaf | None,
        prefix: Episode | None,
        needs_prefix: bool,
    ) -> None:
        async with self._session_for(leaf, episode) if leaf else self._pool.session() as session:
            episode.clock.switch("env")
            session.channel.lease.diagnose_failures(isolated_steps, deal)
            session.channel.takes_several_rewards = True  # `Scoring` knows if there are players
            if leaf and leaf.is_branch and not await self._begin_branch(leaf, episode):
                return
            episode.reused_socket = session.channel.lease.is_reused
            self._context.episodes_moving += 1
            self._in_progress += 1
            outer_pool = _enclosing_pool.set(self._context)
            outer_runner = runner_id.set(self._id)
            try:
                if prefix and episode.first is None:
                    await self._replay(leaf or session, session, episode, prefix, needs_prefix)
                if episode.outcome is None:
                    await self.take_turns(leaf or session, episode)
                episode.wire = session.channel.lease.wire
                if cautions := session.channel.lease.cautions(self._context.settings):
                    episode.cautions = {
                        k: v for k, v in cautions.items() if k != self._ignored_caution
                    }
                if self._rules.reads and episode.outcome in FINISHED:
                    await self._read_for_scores(session, episode)
                if (self._searches_left > 0 or self._score_keys) and episode.outcome in FINISHED:
                    await self._read_own_score(session, episode)
                if self._rules.file_bytes and episode.outcome != "lost":
                    await self._read_files(session, episode)
            finally:
                _enclosing_pool.reset(outer_pool)
                runner_id.reset(outer_runner)
                self._in_progress -= 1
                self._context.episodes_moving -= 1
                self._context.episodes_ended += 1

    async def _read_for_scores(self, session: Session, episode: Episode) -> None:
        for what in self._rules.reads:
            try:
                read = await (
                    session.state() if what == "state" else fetch_episode_json(session, what)
                )
                episode.readings[what] = to_json_value(read, attributes=True, keep_nan=True)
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
            episode.written = FetchedFiles(problem="the episode's reset failed")
        else:
            most = settings.links.max_reply_bytes
            episode.written = await fetch_files(lease, self._rules.file_bytes, most)

    async def _read_own_score(self, session: Session, episode: Episode) -> None:
        """Keep any final score in the env's state. Stop asking once it is clear there is none."""
        state: Any = None
        # The episode is whole, so nothing that goes wrong here may cost it anything.
        with anyio.move_on_after(_STATE_SECONDS), suppress(RolloutError, ValueError):
            state = to_json_value(await session.state(), attributes=True)
        fields = state if isinstance(state, dict) else {}
        if self._searches_left > 0:
            self._score_keys = {path.partition(".")[0] for path in final_scores(fields)}
            settled = self._score_keys or episode.outcome == "done" or not fields
            self._searches_left = 0 if settled else self._searches_left - 1
        if kept := {key: fields[key] for key in fields if key in self._score_keys}:
            episode.readings["state"] = kept
