"""Generates one level of load in this process."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeAlias

import anyio

from rollout_transports.concurrency import TaskOwner, uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.errors import InvalidAction, RolloutError, ServerFull, UsageError
from rollout_transports.open_files import reserve_files

from ..episodes.loop import EpisodeLoop
from ..episodes.policy import EnvInfo, opened
from ..episodes.rules import Rules
from ..pool.env_settings import connector_for
from .barrier import Barrier, SharedBarrier
from .causes import Cause, cause_of, is_our_limit
from .level import Level
from .measurement import Measurement
from .sampler import Sampler
from .timed_episode import TimedEpisode

Measure: TypeAlias = Callable[[Level, Measurement], Awaitable[None]]
"""Runs a level and fills in the measurement as it goes, so a cancelled level keeps its figures."""

_PAUSE = 0.1  # a server takes about half of this to notice a broken link and free its slot
_LONGEST_LINGER = 60  # how long it may take when the link went silent
_HOPELESS_AFTER = 3
_MOST_AT_ONCE = 256


async def measure(
    level: Level, measurement: Measurement, shared: SharedBarrier | None = None
) -> None:
    """The `Measure` that generates the level, or one share of it, on the running loop."""
    room = _reserve(level)
    script, loop = level.script, None
    async with AsyncExitStack() as stack:
        connectors = [connector_for(each, script.link) for each in level.endpoints]
        for connector in connectors:
            stack.push_async_callback(_close, connector)
        if script.policy and script.steps:
            env = EnvInfo(script.adapter, partial(_schema, connectors[0]))
            policy = await stack.enter_async_context(opened(script.policy, env))
            loop = EpisodeLoop(policy, Rules(max_steps=script.steps))
        await _Generator(level, measurement, connectors, room, shared, loop).run()


async def _schema(connector: Connector) -> dict[str, Any] | None:
    """A server that does not answer is for the level to count."""
    with anyio.move_on_after(connector.settings.connect_timeout), suppress(RolloutError):
        return await connector.schema()
    return None


async def _close(connector: Connector) -> None:
    await uninterrupted(connector.aclose())


def _reserve(level: Level) -> int:
    """How many sessions may be open. Arrivals make do with what the open-file limit allows."""
    room = len(level.own_sessions)
    while True:
        try:
            reserve_files(room * level.files_per_session)
            return room
        except UsageError:
            if level.rate is None or room == 1:
                raise
            room = room * 3 // 4


class _Generator:
    def __init__(
        self,
        level: Level,
        measurement: Measurement,
        connectors: list[Connector],
        room: int,
        shared: SharedBarrier | None,
        loop: EpisodeLoop | None,
    ) -> None:
        self._level = level
        self._measurement = measurement
        self._connectors = connectors
        self._room = room
        self._loop = loop
        self._tasks = TaskOwner()
        self._playing: set[TimedEpisode] = set()
        self._kept: dict[int, TimedEpisode] = {}
        """By session, the last episode, whose socket the next one takes over."""
        self._episodes = 0
        self._error: Exception | None = None
        self._abandoned_at = -math.inf
        self._started = monotonic()
        self._barrier = Barrier(level, self._started, shared)
        self._scope = anyio.move_on_after(level.end + level.grace)

    async def run(self) -> None:
        with Sampler(self._measurement):
            try:
                with self._scope:
                    await self._start_all()
                    await self._tasks.join()
                for episode in self._playing:
                    episode.fail(
                        Cause("unfinished", episode.phase),
                        f"still running {self._level.grace:g} s after the level's end; "
                        "if the episodes are just long, raise the grace or take fewer steps",
                    )
            finally:
                self._measurement.abandoned += len(self._playing) + len(self._kept)
                await self._tasks.aclose()
        if self._error is not None:
            raise self._error

    async def _start_all(self) -> None:
        for started, (number, offset) in enumerate(self._level.starts(), 1):
            planned = self._started + offset
            if planned > monotonic():
                await asyncio.sleep(planned - monotonic())
            elif started % _MOST_AT_ONCE == 0:  # however far behind, let the others run
                await asyncio.sleep(0)
            if self._measurement.stopped:
                self._barrier.release()
                return
            if self._level.rate is None:
                self._tasks.spawn(self._guarded(self._session, number, monotonic()))
            elif self._room:
                self._room -= 1
                self._tasks.spawn(self._guarded(self._arrival, number, planned))
            else:
                self._measurement.not_started += 1
        if self._level.rate is not None:  # the last arrival's share of the time counts too
            await asyncio.sleep(min(self._left(), self._level.parts / self._level.rate))

    async def _guarded(
        self, work: Callable[[int, float], Awaitable[None]], number: int, planned: float
    ) -> None:
        try:
            await work(number, planned)
        except Exception as error:
            self._error = self._error or error
            self._scope.cancel()

    async def _arrival(self, number: int, planned: float) -> None:
        await self._episode(number, planned)
        self._room += 1

    async def _session(self, number: int, planned: float) -> None:
        while True:
            pause = await self._episode(number, planned)
            if pause and not self._measurement.stopped:
                await asyncio.sleep(min(pause, self._left()))
            if not self._level.duration or self._left() <= 0 or self._measurement.stopped:
                break
            planned = monotonic()
        self._barrier.answer(number)
        if number in self._kept:
            await self._leave(self._kept.pop(number))

    async def _episode(self, number: int, planned: float) -> float:
        """Play and count one episode. Returns the pause that its session should take."""
        index = self._episodes * self._level.parts + self._level.part
        self._episodes += 1
        episode = TimedEpisode(self._level.script, self._measurement, planned, index)
        if number in self._kept:
            episode.follow(self._kept.pop(number))
        self._playing.add(episode)
        pause = 0.0
        try:
            await episode.begin(self._connectors[number % len(self._connectors)])
            self._barrier.answer(number)
            await episode.play(self._loop)
            episode.finish()
        except RolloutError as error:
            self._barrier.answer(number)
            pause = self._count(episode, error)
        self._playing.discard(episode)
        if episode.admitted and not pause:
            await self._barrier.before_leaving(number)
        if self._level.script.reuse_sockets and not pause:
            self._kept[number] = episode
        else:
            await self._leave(episode)
        return pause

    async def _leave(self, episode: TimedEpisode) -> None:
        if not await episode.leave():
            self._measurement.abandoned += 1
            self._abandoned_at = monotonic()

    def _count(self, episode: TimedEpisode, error: RolloutError) -> float:
        measured = self._measurement
        if isinstance(error, UsageError) and not isinstance(error, InvalidAction):
            # What a link refuses in mid-episode is a second step over stateless HTTP.
            fix = ", or --steps 1" if episode.phase == "step" else ""
            raise UsageError(error.message + fix, endpoint=error.endpoint)
        if isinstance(error, ServerFull) and self._in_our_own_way(error):
            measured.own_refusals += 1
            return _PAUSE
        if isinstance(error, ServerFull):
            measured.refused += 1
        elif is_our_limit(error):
            measured.not_started += 1
        else:
            episode.fail(cause_of(error, episode.phase), str(error))
            if error.status == 429:
                measured.stopped = "rate_limited"
            elif not measured.stopped and self._nobody_is_there():
                measured.stopped = "unreachable"
        if episode.admitted:
            return _PAUSE
        # Sitting out about one episode keeps a session that is turned away from counting many
        # times for each time that an admitted one does.
        if measured.episode.count:
            return max(measured.episode.avg, _PAUSE / 5)
        return max(monotonic() - self._started, _PAUSE)

    def _in_our_own_way(self, refusal: ServerFull) -> bool:
        """Whether the level fits, and the slot is held by a session of ours that broke off."""
        level, held = self._level, self._measurement.peak
        fits = held >= len(level.own_sessions) or (refusal.capacity or 0) >= level.sessions
        lingering = monotonic() - self._abandoned_at < _LONGEST_LINGER
        return level.rate is None and level.duration > 0 and fits and lingering

    def _nobody_is_there(self) -> bool:
        """Whether every try so far has failed as it would at a wrong address or without a token."""
        measured = self._measurement
        if measured.connect.count or len(self._playing) > 1 or measured.failed < _HOPELESS_AFTER:
            return False
        return all(
            cause.kind != "timeout" and (cause.status or 0) < 500 for cause in measured.failures
        )

    def _left(self) -> float:
        return self._started + self._level.end - monotonic()
