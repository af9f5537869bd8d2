"""Keeps episodes away from the model while its weights change."""

import asyncio
import dataclasses
from typing import Any

from ..pool.context import PoolContext
from .episode import Decision, EndEpisode, Episode, Policy
from .policy import as_async


class PausablePolicy:
    """A policy that can be closed, and that marks each decision with the current `version`."""

    def __init__(self, policy: Policy, version: int, pool: PoolContext) -> None:
        self._pool = pool
        self.version = version
        self.policy = as_async(policy)
        self._inside: set[asyncio.Task[Any]] = set()
        self._to_cancel: set[asyncio.Task[Any]] = set()
        self._open = asyncio.Event()
        self._empty = asyncio.Event()
        self._open.set()

    @property
    def is_open(self) -> bool:
        return self._open.is_set()

    def open(self) -> None:
        self._open.set()

    async def close(self) -> None:
        """Returns when no call is in the policy."""
        self._open.clear()
        while self._inside:
            self._empty.clear()
            await self._empty.wait()

    def cancel(self, task: asyncio.Task[Any]) -> None:
        """Once it is out of the policy, whose thread would otherwise run on unseen by `close`."""
        if task in self._inside:
            self._to_cancel.add(task)
        else:
            task.cancel()

    async def __call__(self, episode: Episode) -> Decision:
        while not self.is_open:
            self._pool.episodes_moving -= 1  # so that nobody waits for ever for its session
            try:
                await self._open.wait()
            finally:
                self._pool.episodes_moving += 1
        version, task = self.version, asyncio.current_task()
        assert task is not None
        self._inside.add(task)
        earlier = len(episode.turns)
        try:
            choice = await self.policy(episode)
        except EndEpisode as end:
            end.decision = end.decision and _marked(end.decision, version)
            raise
        finally:
            for turn in episode.turns[earlier:]:
                turn.policy_version = (
                    version if turn.policy_version is None else turn.policy_version
                )
            self._inside.remove(task)
            if not self._inside:
                self._empty.set()
            if task in self._to_cancel:
                self._to_cancel.remove(task)
                task.cancel()
                await asyncio.sleep(0)  # so that it lands before the action is sent
        return _marked(choice if isinstance(choice, Decision) else Decision(choice), version)


def _marked(decision: Decision, version: int) -> Decision:
    if decision.policy_version is not None:
        return decision
    return dataclasses.replace(decision, policy_version=version)
