"""Episodes played on bare links, where no retry or replay can hide what the server does."""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any

import anyio

from rollout_envs.adapter import Adapter
from rollout_envs.payloads import encode_action, encode_reset, read_reply
from rollout_transports.backoff import Backoff
from rollout_transports.concurrency import uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.dialects import has_own_frames
from rollout_transports.errors import (
    EnvError,
    RolloutError,
    ServerFull,
    Stateless,
    UsageError,
)
from rollout_transports.link import Link
from rollout_transports.messages import Kind, StepResult

from ..episodes.episode import Episode, Policy
from ..episodes.group import copy_task
from ..episodes.loop import EpisodeLoop
from ..episodes.rules import Rules

# The only retry: a slot that we have just given up takes the server a moment to free.
_WAIT_FOR_SLOT = Backoff(0.05, 0.5, deadline=3)


@dataclass
class Trace:
    """The replies of one episode, and when they came, on the monotonic clock."""

    began: float
    """When its session was asked for."""
    replies: list[StepResult | EnvError] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    latest: StepResult | None = None
    """The last result, as the adapter gives it to a policy."""
    over: bool = False


@dataclass
class Trial:
    """One session, and the episode that is being played on it."""

    link: Link
    run: Trace


class Probe:
    def __init__(self, connector: Connector, adapter: Adapter, task: Mapping[str, Any]) -> None:
        self.connector = connector
        self.adapter = adapter
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.stateless = False
        self.task = task

    @property
    def has_own_frames(self) -> bool:
        """Whether the replies so far showed a WebSocket that is not OpenEnv's."""
        return has_own_frames(self.connector.settings.dialect)

    @asynccontextmanager
    async def session(self, *, patient: bool = True) -> AsyncIterator[Trial]:
        began = monotonic()
        link = await (patiently(self._admit) if patient else self._admit())
        try:
            yield Trial(link, Trace(began))
        finally:
            await uninterrupted(self.connector.close(link))

    async def play(self, variant: int, script: list[bytes], *, pause: float = 0) -> Trace:
        """One episode on a session of its own. `pause` is a wait after the reset."""
        async with self.session() as trial:
            return await self.play_on(trial, variant, script, pause=pause)

    async def play_on(
        self, trial: Trial, variant: int, script: list[bytes], *, pause: float = 0
    ) -> Trace:
        await self.reset(trial, variant)
        await anyio.sleep(pause)
        for body in script:
            await self.step(trial, body)
        return trial.run

    async def reset(self, trial: Trial, variant: int) -> None:
        """Start the task. Variant 0 has the task's own seed, and each other one another."""
        seed = self.task["seed"]
        if variant:
            seed = (seed if type(seed) is int else 1) + variant
        await self.start(trial, {**self.task, "seed": seed})

    async def start(self, trial: Trial, task: Mapping[str, Any]) -> None:
        trial.run = Trace(trial.run.began)
        await self._send(trial, "reset", encode_reset(self.adapter, task))

    async def step(self, trial: Trial, body: bytes) -> None:
        """Does nothing once the episode is over."""
        if not trial.run.over:
            await self._send(trial, "step", body)

    async def state(self, trial: Trial) -> dict[str, Any] | None:
        outcome, _ = await trial.link.exchange("state")
        return outcome if isinstance(outcome, dict) else None

    async def _admit(self) -> Link:
        started = monotonic()
        link = await self.connector.open()
        try:
            await self.connector.prove(link)
        except BaseException:
            link.abort()
            raise
        self.seconds["connect"].append(monotonic() - started)
        return link

    async def _send(self, trial: Trial, kind: Kind, body: bytes) -> None:
        run, started = trial.run, monotonic()
        outcome, _ = await trial.link.exchange(kind, body)
        if isinstance(outcome, Stateless):
            run.over = self.stateless = True
            return
        if isinstance(outcome, StepResult):
            self.seconds[kind].append(monotonic() - started)
            run.latest = read_reply(self.adapter, copy.deepcopy(outcome))
            run.over = run.latest.done
        elif isinstance(outcome, EnvError) and kind == "step":
            run.over = trial.link.error is not None
        else:
            assert isinstance(outcome, RolloutError)
            raise outcome
        run.replies.append(outcome)
        run.times.append(monotonic())


class Recording:
    """A trial as the episode loop sees it. `script` is what the policy has sent."""

    def __init__(self, probe: Probe, trial: Trial) -> None:
        self.script: list[bytes] = []
        self._probe = probe
        self._trial = trial

    async def follow(self, policy: Policy, steps: int) -> None:
        """Let the policy choose the actions that every later run sends."""
        episode = Episode(copy_task(self._probe.task))
        loop = EpisodeLoop(policy, Rules(max_steps=steps))
        with suppress(EnvError):  # the trace has it
            if await loop.take_turns(self, episode, strict=True) == "policy_error":
                error = episode.error
                raise UsageError(f"the policy raised {error!r:.500}; fix it") from error

    async def reset(self, /, **arguments: Any) -> StepResult:
        return self._latest()

    async def step(self, action: Any) -> StepResult:
        self.script.append(encode_action(self._probe.adapter, action))
        await self._probe.step(self._trial, self.script[-1])
        return self._latest()

    def _latest(self) -> StepResult:
        run = self._trial.run
        if isinstance(run.replies[-1], EnvError):
            raise run.replies[-1]
        assert run.latest is not None
        return replace(run.latest, done=run.over)


def script_of(actions: Sequence[Any], adapter: Adapter, steps: int) -> list[bytes]:
    """The actions in turn, round and round until there are `steps` of them."""
    bodies = [encode_action(adapter, action) for action in actions]
    count = max(steps, len(bodies)) if bodies else 0
    return [bodies[index % len(bodies)] for index in range(count)]


async def patiently(open_link: Callable[[], Awaitable[Link]]) -> Link:
    return await _WAIT_FOR_SLOT.retry(open_link, when=lambda error: isinstance(error, ServerFull))
