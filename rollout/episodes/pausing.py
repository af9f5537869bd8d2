"""Keeps episodes away from the model while its weights change."""

import asyncio
import dataclasses
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from ..pool.context import PoolContext
from .episode import Decision, EndEpisode, Episode, Policy
from .policy import PolicyTimeout, not_timed, unfinished_work

_MOST_WAIT = 60.0  # seconds, for a call that has already timed out
_call: ContextVar["Call | None"] = ContextVar("call_of_the_policy", default=None)


class Gate:
    """Stands before a policy. It can be closed, and marks each decision with its `version`."""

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
        """Returns when no call is in the policy, not even one that has timed out."""
        self._open.clear()
        while self._inside:
            self._empty.clear()
            await self._empty.wait()
        if unfinished := [asyncio.wrap_future(each) for each in list(self._unfinished)]:
            _, running = await asyncio.wait(unfinished, timeout=_MOST_WAIT)
            if running:
                raise PolicyTimeout(
                    f"a call of the policy timed out and is still running {_MOST_WAIT:g} s later, "
                    "so its weights cannot safely change; give what it waits for a timeout"
                )

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Once it is out of the policy, whose thread would otherwise run on unseen by `close`."""
        if task in self._inside:
            self._to_cancel.add(task)
        else:
            task.cancel()

    def before(self, policy: Policy, pool: PoolContext, *, is_ours: bool) -> Policy:
        """`policy` is async. A call of one that `is_ours` may step out while it is only queued.

        The user's code may hold a lock around such a call, for which others inside would wait.
        """

        async def gated(episode: Episode) -> Decision:
            call = Call(self, episode, pool)
            await call.enter()
            outer = _call.set(call if is_ours else None)
            outer_work = unfinished_work.set(self._unfinished)
            try:
                choice = await policy(episode)
            except EndEpisode as end:
                end.decision = end.decision and call.marked(end.decision)
                raise
            finally:
                _call.reset(outer)
                unfinished_work.reset(outer_work)
                await call.leave()
            return call.marked(choice if isinstance(choice, Decision) else Decision(choice))

        return gated


class Call:
    """One episode's way through the gate."""

    def __init__(self, gate: Gate, episode: Episode, pool: PoolContext) -> None:
        self.gate, self._episode, self._pool = gate, episode, pool
        task = asyncio.current_task()
        assert task is not None
        self.task = task

    async def enter(self) -> None:
        while not self.gate.is_open:
            self._pool.episodes_moving -= 1  # so that nobody waits for ever for its session
            try:
                await self.gate._open.wait()
            finally:
                self._pool.episodes_moving += 1
        self._version, self._earlier = self.gate.version, len(self._episode.turns)
        self.gate._inside.add(self.task)

    async def leave(self) -> None:
        gate = self.gate
        for turn in self._episode.turns[self._earlier :]:
            if turn.policy_version is None:
                turn.policy_version = self._version
        gate._inside.discard(self.task)
        if not gate._inside:
            gate._empty.set()
        if self.task in gate._to_cancel:
            gate._to_cancel.remove(self.task)
            self.task.cancel()
            await asyncio.sleep(0)  # so that it lands before the action is sent

    async def sit_out(self) -> None:
        """Wait outside until the pause is over, and go on under the new version."""
        await self.leave()
        with not_timed():
            await self.enter()

    def marked(self, decision: Decision) -> Decision:
        if decision.policy_version is not None:
            return decision
        return dataclasses.replace(decision, policy_version=self._version)


def current_call() -> Call | None:
    """The call that this task is making through a gate, if it may sit out a pause."""
    call = _call.get()
    return call if call and call.task is asyncio.current_task() else None
