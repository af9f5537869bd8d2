"""Episodes played on bare links, where no retry or replay can hide what the server does."""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio
from pydantic import ValidationError

from rollout_envs.adapter import Adapter
from rollout_transports.concurrency import uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.errors import (
    EnvError,
    EpisodeLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    UsageError,
)
from rollout_transports.link import Link
from rollout_transports.messages import Kind, StepResult, encode

from ..pool.settings import RetryPolicy, describe, retry

# The only retry: a slot that we have just given up takes the server a moment to free.
_WAIT_FOR_SLOT = RetryPolicy(deadline=3, max_backoff=0.5)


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
        self._task = task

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
        seed = self._task["seed"]
        if variant:
            seed = (seed if type(seed) is int else 1) + variant
        try:
            body = encode(self.adapter.reset_payload({**self._task, "seed": seed}))
        except Exception as error:  # an adapter is the user's code
            raise UsageError(f"the task cannot be sent ({error}); give JSON values") from error
        trial.run = Trace(trial.run.began)
        await self._send(trial, "reset", body)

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
        if isinstance(outcome, UsageError):  # how stateless HTTP refuses a second step
            run.over = self.stateless = True
            return
        if isinstance(outcome, StepResult):
            self.seconds[kind].append(monotonic() - started)
            run.latest = self._adapted(outcome)
            run.over = run.latest.done
        elif isinstance(outcome, EnvError) and kind == "step":
            run.over = trial.link.error is not None
        else:
            assert isinstance(outcome, RolloutError)
            raise outcome
        run.replies.append(outcome)
        run.times.append(monotonic())

    def _adapted(self, reply: StepResult) -> StepResult:
        try:
            result = self.adapter.result(copy.deepcopy(reply))
            fault = self.adapter.fault(result.observation)
        except Exception as error:  # an adapter is the user's code
            raise ProtocolError(
                f"a reply does not fit {type(self.adapter).__name__} ({reason(error)}); "
                "check the adapter"
            ) from error
        if fault:
            raise EpisodeLost(f"the env reported an infrastructure fault: {fault}; fix that first")
        return result


async def patiently(open_link: Callable[[], Awaitable[Link]]) -> Link:
    return await retry(_WAIT_FOR_SLOT, open_link, when=lambda error: isinstance(error, ServerFull))


def reason(error: Exception) -> str:
    return describe(error) if isinstance(error, ValidationError) else repr(error)[:500]
