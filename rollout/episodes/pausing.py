"""Keeps episodes away from the model while its weights change."""

import asyncio
import dataclasses
import math
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import ContextVar
from typing import Any

import anyio

from ..pool.context import PoolContext
from .episode import Decision, EndEpisode, Episode, Policy
from .policy import PolicyTimeout, timeout_suspended, unfinished_work
from .timing import waiting

_MAX_WAIT = 60.0  # seconds, for a call that has already timed out
_FIRST_ABORT_INTERVAL = 0.5
_call: ContextVar["Call | None"] = ContextVar("call_of_the_policy", default=None)


class Gate:
    """Blocks calls to a policy while it is closed, and marks each decision with its `version`."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.weights_id = secrets.token_hex(8)
        self._inside: set[asyncio.Task[Any]] = set()
        self._in_user_code: set[asyncio.Task[Any]] = set()  # some of those inside
        self._held: Counter[int] = Counter()  # the calls that wait, by the id of their episode
        self._to_cancel: set[asyncio.Task[Any]] = set()
        self._unfinished: set[Future[Any]] = set()
        self._open = asyncio.Event()
        self._empty = asyncio.Event()
        self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def open(self) -> None:
        self.weights_id = secrets.token_hex(8)
        self._open.set()

    async def close(self, abort: Callable[[], Awaitable[object]] | None = None) -> None:
        """Block new calls, and wait until none is running, not even one that has timed out.

        `abort` ends the running ones early. It is repeated, for a request that was on its way.
        """
        self._open.clear()
        interval = _FIRST_ABORT_INTERVAL if abort else math.inf
        while self._inside:
            self._empty.clear()
            if abort:
                await abort()
            with anyio.move_on_after(interval):
                await self._empty.wait()
            interval *= 2
        if unfinished := [asyncio.wrap_future(each) for each in list(self._unfinished)]:
            _, running = await asyncio.wait(unfinished, timeout=_MAX_WAIT)
            if running:
                raise PolicyTimeout(
                    f"a call of the policy timed out and is still running {_MAX_WAIT:g} s later, "
                    "so its weights cannot safely change; give what it waits for a timeout"
                )

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Cancel the task once it has left the policy, or `close` would miss its running thread."""
        if task in self._inside:
            self._to_cancel.add(task)
        else:
            task.cancel()

    def before(self, policy: Policy, pool: PoolContext, *, is_ours: bool) -> Policy:
        """Return the async `policy` wrapped so that each call passes through the gate.

        If the policy `is_ours`, a call that is only queued leaves the gate during a pause. A user's
        code cannot, since it may hold a lock that other calls are waiting for.
        """

        async def gated(episode: Episode) -> Decision:
            async with Call(self, episode, pool, is_ours=is_ours) as call:
                try:
                    choice = await policy(episode)
                except EndEpisode as end:
                    end.decision = end.decision and call.with_version(end.decision)
                    raise
            return call.with_version(choice if isinstance(choice, Decision) else Decision(choice))

        return gated


class Call:
    """One call through a gate: of the policy, or with `is_for_agent`, of an agent's model."""

    def __init__(
        self,
        gate: Gate,
        episode: Episode,
        pool: PoolContext,
        *,
        is_ours: bool,
        is_for_agent: bool = False,
    ) -> None:
        self.gate, self.episode, self.pool, self.is_ours = gate, episode, pool, is_ours
        self._has_begun = is_for_agent
        task = asyncio.current_task()
        assert task is not None
        self.task = task

    async def __aenter__(self) -> "Call":
        await self._enter()
        self._outer = _call.set(self), unfinished_work.set(self.gate._unfinished)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        _call.reset(self._outer[0])
        unfinished_work.reset(self._outer[1])
        await self._leave()

    @asynccontextmanager
    async def outside(self) -> AsyncIterator["Call"]:
        """Leave the gate for the block, and then continue under the version of that time."""
        is_cancelled = False
        await self._leave()
        try:
            yield self
        except asyncio.CancelledError:
            is_cancelled = True
            raise
        finally:
            if self.may_enter or not is_cancelled:
                await self._enter()

    async def wait_out_pause(self) -> None:
        """Leave the gate until the pause is over, and continue under the new version."""
        async with self.outside():
            pass

    def with_version(self, decision: Decision) -> Decision:
        """Return the decision with a policy version, if it has none yet."""
        if decision.policy_version is not None:
            return decision
        return dataclasses.replace(decision, policy_version=self.version)

    @property
    def may_enter(self) -> bool:
        # A user's code that a pause is waiting for may itself wait for a call that has begun.
        return self.gate.is_open or (self._has_begun and bool(self.gate._in_user_code))

    async def _enter(self) -> None:
        gate = self.gate
        while not self.may_enter:
            with self._held(), waiting(self.episode, "pause"), timeout_suspended():
                await gate._open.wait()
        self.version, self._turns_before = gate.version, len(self.episode.turns)
        self._has_begun = True
        gate._inside.add(self.task)
        if not self.is_ours:
            gate._in_user_code.add(self.task)

    async def _leave(self) -> None:
        gate = self.gate
        if self.task not in gate._inside:
            return
        for turn in self.episode.turns[self._turns_before :]:
            if turn.policy_version is None:
                turn.policy_version = self.version
        gate._inside.remove(self.task)
        gate._in_user_code.discard(self.task)
        if not gate._inside:
            gate._empty.set()
        if self.task in gate._to_cancel:
            gate._to_cancel.remove(self.task)
            self.task.cancel()
            await asyncio.sleep(0)  # deliver the cancellation before the action is sent

    @contextmanager
    def _held(self) -> Iterator[None]:
        """Count the episode, once, as not moving, so that a wait for its session can time out."""
        held, key = self.gate._held, id(self.episode)
        held[key] += 1
        self.pool.episodes_moving -= held[key] == 1
        try:
            yield
        finally:
            held[key] -= 1
            if not held[key]:
                del held[key]
                self.pool.episodes_moving += 1


class GatePass:
    """Makes a pause wait for an agent's calls of the model, and not for the agent itself."""

    def __init__(self, call: Call | None) -> None:
        self._call = call

    def outside(self) -> AbstractAsyncContextManager[object]:
        """Return a context for the policy's wait for its agent."""
        call = _own_call()
        return call.outside() if call else nullcontext()

    def inside(self) -> AbstractAsyncContextManager[object]:
        """Return a context for one call of the model, in any task. It waits during a pause."""
        call = self._call
        if call is None or asyncio.current_task() in call.gate._inside:
            return nullcontext()
        return Call(call.gate, call.episode, call.pool, is_ours=True, is_for_agent=True)


def gate_pass() -> GatePass:
    """Return a pass for the episode that the policy is called for. It may have no gate."""
    return GatePass(_call.get())


def current_call() -> Call | None:
    """Return the call that this task is making through a gate, if it can wait out a pause now."""
    call = _own_call()
    return call if call and call.is_ours and not call.gate._in_user_code else None


def outside_gate() -> AbstractAsyncContextManager[Call | None]:
    """Return a context for a wait that a pause need not wait for. The version may then be new."""
    call = _own_call()
    return call.outside() if call and call.is_ours else nullcontext()


def policy_version() -> int | None:
    """Return the version of the gate that this task is calling through, if there is one."""
    call = _call.get()
    return call.version if call else None


def weights_id() -> str | None:
    """Return a random name for that gate's weights. Unlike a version, it is never used again."""
    call = _call.get()
    return call.gate.weights_id if call else None


def _own_call() -> Call | None:
    call = _call.get()
    is_own = call and call.task is asyncio.current_task() and call.task in call.gate._inside
    return call if is_own else None
