"""Keeps episodes away from the model while its weights change."""

import asyncio
import dataclasses
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from ..pool.context import PoolContext
from .episode import Decision, EndEpisode, Episode, Policy
from .policy import PolicyTimeout, timeout_suspended, unfinished_work

_MAX_WAIT = 60.0  # seconds, for a call that has already timed out
_call: ContextVar["Call | None"] = ContextVar("call_of_the_policy", default=None)


class Gate:
    """Blocks calls to a policy while it is closed, and marks each decision with its `version`."""

    def __init__(self, version: int) -> None:
        self.version = version
        self._inside: set[asyncio.Task[Any]] = set()
        self._to_cancel: set[asyncio.Task[Any]] = set()
        self._unfinished: set[Future[Any]] = set()
        self._open = asyncio.Event()
        self._empty = asyncio.Event()
        self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def open(self) -> None:
        self._open.set()

    async def close(self) -> None:
        """Block new calls, and wait until none is running, not even one that has timed out."""
        self._open.clear()
        while self._inside:
            self._empty.clear()
            await self._empty.wait()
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
            call = Call(self, episode, pool)
            await call.enter()
            outer = _call.set(call if is_ours else None)
            outer_work = unfinished_work.set(self._unfinished)
            try:
                choice = await policy(episode)
            except EndEpisode as end:
                end.decision = end.decision and call.with_version(end.decision)
                raise
            finally:
                _call.reset(outer)
                unfinished_work.reset(outer_work)
                await call.leave()
            return call.with_version(choice if isinstance(choice, Decision) else Decision(choice))

        return gated


class Call:
    """One call of the policy through a gate."""

    def __init__(self, gate: Gate, episode: Episode, pool: PoolContext) -> None:
        self.gate, self._episode, self._pool = gate, episode, pool
        task = asyncio.current_task()
        assert task is not None
        self.task = task

    async def enter(self) -> None:
        while not self.gate.is_open:
            self._pool.episodes_moving -= 1  # so that a wait for its session can time out
            try:
                await self.gate._open.wait()
            finally:
                self._pool.episodes_moving += 1
        self._version, self._turns_before = self.gate.version, len(self._episode.turns)
        self.gate._inside.add(self.task)

    async def leave(self) -> None:
        gate = self.gate
        for turn in self._episode.turns[self._turns_before :]:
            if turn.policy_version is None:
                turn.policy_version = self._version
        gate._inside.discard(self.task)
        if not gate._inside:
            gate._empty.set()
        if self.task in gate._to_cancel:
            gate._to_cancel.remove(self.task)
            self.task.cancel()
            await asyncio.sleep(0)  # deliver the cancellation before the action is sent

    async def wait_out_pause(self) -> None:
        """Leave the gate until the pause is over, and continue under the new version."""
        await self.leave()
        with timeout_suspended():
            await self.enter()

    def with_version(self, decision: Decision) -> Decision:
        """Return the decision with a policy version, if it has none yet."""
        if decision.policy_version is not None:
            return decision
        return dataclasses.replace(decision, policy_version=self._version)


def current_call() -> Call | None:
    """Return the call that this task is making through a gate, if it may leave during a pause."""
    call = _call.get()
    return call if call and call.task is asyncio.current_task() else None
