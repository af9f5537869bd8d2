"""Plays episodes on bare links, where no retry or replay can hide what the server does.

A script is a list of encoded actions. A variant is the task with a number added to its seed.
"""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import median
from time import monotonic
from types import SimpleNamespace
from typing import Any, Self

import anyio

from rollout_envs.adapters.payloads import encode_action, encode_reset, read_reply
from rollout_transports.backoff import Backoff
from rollout_transports.concurrency import uninterrupted
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import EnvError, RolloutError, ServerFull, Stateless, UsageError
from rollout_transports.host_connector import Deal, HostLink, new_series
from rollout_transports.link import Link
from rollout_transports.messages import Kind, StepResult

from ..episodes.episode import Episode, Policy
from ..episodes.group import copy_task
from ..episodes.loop import EpisodeLoop
from ..episodes.rules import Rules
from ..pool.env_settings import EnvSettings, connector_for

# The only retry: a server takes a moment to free the slot of a session that was just closed.
_WAIT_FOR_SLOT = Backoff(0.05, 0.5, deadline=3)


@dataclass
class Trace:
    """The replies of one episode, and the times at which they came on the monotonic clock."""

    began: float
    """When its session was requested."""
    replies: list[StepResult | EnvError] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    latest: StepResult | None = None
    """The last result, as the adapter gives it to a policy."""
    over: bool = False


class Probe:
    """Opens sessions on one endpoint, with one task and one set of settings. Use `async with`."""

    def __init__(self, endpoint: Endpoint, env: EnvSettings, task: Mapping[str, Any]) -> None:
        self.connector = connector_for(endpoint, env.links, deals=env.is_standard)
        self.env = env
        self.task, self.series = task, new_series()
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.stateless = False  # whether the server keeps no env between requests
        self.disk: str | None = None
        """How the server keeps an episode's files private, if it is rollout's host."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await uninterrupted(self.connector.aclose())

    def with_settings(self, **settings: Any) -> "Probe":
        """Return another probe that differs in these fields of `EnvSettings`."""
        return Probe(self.connector.endpoint, replace(self.env, **settings), self.task)

    def variant(self, number: int) -> dict[str, Any]:
        """Return the task with `number` added to its seed."""
        task = dict(self.task)
        if number:
            task["seed"] = (task["seed"] if type(task["seed"]) is int else 1) + number
        return task

    @property
    def saw_custom_frames(self) -> bool:
        """Whether the replies so far showed a WebSocket that is not OpenEnv's."""
        return self.connector.settings.dialect.saw_custom_frames

    @property
    def latency(self) -> dict[str, float]:
        return {kind: median(each) for kind, each in self.seconds.items()}

    @asynccontextmanager
    async def session(self, *, wait_for_slot: bool = True) -> AsyncIterator["ProbeSession"]:
        began = monotonic()
        link = await _WAIT_FOR_SLOT.retry(
            self._connect, when=lambda error: wait_for_slot and isinstance(error, ServerFull)
        )
        try:
            yield ProbeSession(self, link, Trace(began))
        finally:
            await uninterrupted(self.connector.close(link))

    async def play(self, variant: int, script: Sequence[bytes] = (), **options: Any) -> Trace:
        """Play one episode on a new session. The `options` are those of `ProbeSession.play`."""
        async with self.session() as session:
            return await session.play(variant, script, **options)

    async def _connect(self) -> Link:
        started = monotonic()
        link = await self.connector.open_proven()
        self.disk = link.disk if isinstance(link, HostLink) else None
        self.seconds["connect"].append(monotonic() - started)
        return link


@dataclass
class ProbeSession:
    """One open session, and the trace of the episode that is being played on it."""

    probe: Probe
    link: Link
    trace: Trace

    async def play(
        self,
        variant: int,
        script: Sequence[bytes] = (),
        *,
        pause: float = 0,
        deal: int | None = None,
        task: Mapping[str, Any] | None = None,
    ) -> Trace:
        """Reset with the variant, or with `task`, wait for `pause` seconds, and send the script.

        On rollout's host, an env that counts its resets gives problem `deal`, or else `variant`.
        """
        if isinstance(self.link, HostLink):
            self.link.deal = Deal(variant if deal is None else deal, self.probe.series)
        self.trace = Trace(self.trace.began)
        task = self.probe.variant(variant) if task is None else task
        await self._send("reset", encode_reset(self.probe.env.adapter, task))
        await anyio.sleep(pause)
        for body in script:
            await self.step(body)
        return self.trace

    async def record(self, policy: Policy, variant: int, steps: int, script: list[bytes]) -> Trace:
        """Play up to `steps` steps with the policy, and append its actions to `script`."""

        async def latest(**arguments: Any) -> StepResult:
            if isinstance(reply := self.trace.replies[-1], EnvError):
                raise reply
            assert self.trace.latest is not None
            return replace(self.trace.latest, done=self.trace.over)

        async def step(action: Any) -> StepResult:
            script.append(encode_action(self.probe.env.adapter, action))
            await self.step(script[-1])
            return await latest()

        await self.play(variant)
        episode = Episode(copy_task(self.probe.variant(variant)))
        loop = EpisodeLoop(policy, Rules(max_steps=steps))
        env: Any = SimpleNamespace(reset=latest, step=step)
        with suppress(EnvError):  # the trace has recorded the error
            if await loop.take_turns(env, episode, strict=True) == "policy_error":
                error = episode.error
                raise UsageError(f"the policy raised {error!r:.500}; fix it") from error
        return self.trace

    async def step(self, body: bytes) -> None:
        """Send an action, unless the episode is over."""
        if not self.trace.over:
            await self._send("step", body)

    async def state(self) -> dict[str, Any] | None:
        outcome, _ = await self.link.exchange("state")
        return outcome if isinstance(outcome, dict) else None

    async def _send(self, kind: Kind, body: bytes) -> None:
        trace, started = self.trace, monotonic()
        outcome, _ = await self.link.exchange(kind, body)
        if isinstance(outcome, Stateless):
            trace.over = self.probe.stateless = True
            return
        if isinstance(outcome, StepResult):
            self.probe.seconds[kind].append(monotonic() - started)
            trace.latest = read_reply(self.probe.env.adapter, copy.deepcopy(outcome))
            trace.over = trace.latest.done
        elif isinstance(outcome, EnvError) and kind == "step":
            trace.over = self.link.error is not None
        else:
            assert isinstance(outcome, RolloutError)
            raise outcome
        trace.replies.append(outcome)
        trace.times.append(monotonic())


def reversed_script(script: Sequence[bytes]) -> list[bytes]:
    """Return the distinct actions in reverse, so that one which reads precedes one which writes.

    The result is empty if there is only one distinct action.
    """
    different = list(dict.fromkeys(script))
    return different[::-1] if len(different) > 1 else []
