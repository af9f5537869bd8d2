"""Plays jobs side by side and yields each episode as it ends."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self

from rollout_transports.concurrency import TaskOwner

from .budget import FailureBudget
from .episode import Episode
from .player import Job, Player

MAX_FAILURE_RATE = 0.8


@asynccontextmanager
async def stream(
    player: Player,
    jobs: Iterable[Job],
    *,
    max_failure_rate: float = MAX_FAILURE_RATE,
) -> AsyncIterator["EpisodeStream"]:
    episodes = EpisodeStream(player, player.pool.size, FailureBudget(max_failure_rate))
    episodes.start(jobs)
    try:
        yield episodes
    finally:
        await episodes.aclose()


class EpisodeStream:
    """At most `concurrency` episodes are in play or unread, so a slow reader holds it back."""

    def __init__(self, player: Player, concurrency: int, budget: FailureBudget) -> None:
        self._player = player
        self._budget = budget
        self._permits = asyncio.Semaphore(concurrency)
        self._finished: asyncio.Queue[Episode | BaseException | None] = asyncio.Queue()
        self._ended = False
        self._feeding = TaskOwner()
        self._playing = TaskOwner()

    def start(self, jobs: Iterable[Job]) -> None:
        self._feeding.spawn(self._feed(jobs))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Episode:
        item = None if self._ended else await self._finished.get()
        if isinstance(item, Episode):
            self._permits.release()
            return item
        self._ended = True
        self._finished.put_nowait(None)  # for any other reader
        raise item or StopAsyncIteration

    async def aclose(self) -> None:
        self._finished.put_nowait(None)
        try:
            await self._feeding.aclose()
        finally:
            await self._playing.aclose()

    async def _feed(self, jobs: Iterable[Job]) -> None:
        failure: Exception | None = None
        try:
            await self._permits.acquire()
            for job in jobs:
                self._playing.spawn(self._play(job))
                await self._permits.acquire()  # before the next job is drawn
        except Exception as error:  # from the user's iterable
            failure = error
        await self._playing.join()
        self._finished.put_nowait(failure)

    async def _play(self, job: Job) -> None:
        try:
            episode = await self._player.play(job)
            self._finished.put_nowait(episode)
            self._budget.spend(episode)
        except BaseException as error:
            task = asyncio.current_task()
            if task is not None and task.cancelling():
                raise
            self._finished.put_nowait(
                error
            )  # even a policy's own cancellation: no episode vanishes
