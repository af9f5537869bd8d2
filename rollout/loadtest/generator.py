"""Generates one level of load in this process."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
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
from .causes import Cause, cause_of, is_local_limit
from .level import Level
from .measurement import Measurement, Sampler
from .timed_episode import TimedEpisode

Measure: TypeAlias = Callable[[Level, Measurement], Awaitable[None]]
"""Runs a level and fills in the measurement as it goes, so a cancelled level keeps its figures."""

_RETRY_PAUSE = 0.1  # seconds; a server frees the slot of a broken link in about half of this
_MAX_SLOT_LINGER = 60  # seconds that a server may hold the slot of a link that went silent
_FAILURES_TO_GIVE_UP = 3
_STARTS_PER_YIELD = 256


@dataclass(frozen=True)
class SharedBarrier:
    """Links the barriers of a level that is split among processes.

    Each process sets its `complete`, and whoever split the level then sets every `released`.
    """

    complete: asyncio.Event
    released: asyncio.Event


class Barrier:
    """Holds this process's sessions open until the server has answered them all.

    Short episodes come and go so fast that 40 sessions could share 37 slots and never be refused.
    It holds nothing during a level's ramp, or in a level with an arrival rate.
    """

    def __init__(self, level: Level, started: float, shared: SharedBarrier | None = None) -> None:
        self._unanswered = set() if level.rate else set(level.session_numbers)
        shared = None if level.rate else shared
        self._complete = shared.complete if shared else asyncio.Event()
        self._released = shared.released if shared else self._complete
        self._active_from = started + (level.ramp if level.duration else 0)
        self._answer_timeout = level.script.link.connect_timeout
        self._last_answer = started + level.ramp
        self._deadline = started + level.ramp + level.grace / 2
        if shared:  # other processes must not wait until one of these sessions finishes
            asyncio.get_running_loop().call_later(
                self._active_from - monotonic(), self._release_if_all_answered
            )

    def mark_answered(self, session: int) -> None:
        """Note that the server has admitted or refused this session."""
        if session in self._unanswered:
            self._unanswered.remove(session)
            self._last_answer = max(self._last_answer, monotonic())
        if monotonic() >= self._active_from:
            self._release_if_all_answered()

    def release(self) -> None:
        self._complete.set()

    async def wait_before_closing(self, session: int) -> None:
        """Wait until every session has been answered, or until waiting has timed out."""
        if monotonic() < self._active_from:
            self._unanswered.add(session)  # it will connect again, and needs a new answer
            return
        while self._unanswered and not self._complete.is_set():
            # One session that hangs must not keep all the others idle.
            left = min(self._last_answer + self._answer_timeout, self._deadline) - monotonic()
            if left <= 0:
                break
            with anyio.move_on_after(left):
                await self._complete.wait()
        self.release()
        if not self._released.is_set():
            with anyio.move_on_after(self._deadline - monotonic()):
                await self._released.wait()

    def _release_if_all_answered(self) -> None:
        if not self._unanswered:
            self.release()


async def measure(
    level: Level, measurement: Measurement, shared: SharedBarrier | None = None
) -> None:
    """Generate the level, or one share of it, on the running loop, and fill in `measurement`."""
    max_open = _reserve_sessions(level)
    script, loop = level.script, None
    async with AsyncExitStack() as stack:
        connectors = [connector_for(each, script.link) for each in level.endpoints]
        for connector in connectors:
            stack.push_async_callback(lambda it: uninterrupted(it.aclose()), connector)
        if script.policy and script.steps:
            env = EnvInfo(script.adapter, partial(_fetch_schema, connectors[0]))
            policy = await stack.enter_async_context(opened(script.policy, env))
            loop = EpisodeLoop(policy, Rules(max_steps=script.steps))
        await _Generator(level, measurement, connectors, max_open, shared, loop).run()


async def _fetch_schema(connector: Connector) -> dict[str, Any] | None:
    """Return the server's schema, or `None` on a failure, which the level itself will count."""
    with anyio.move_on_after(connector.settings.connect_timeout), suppress(RolloutError):
        return await connector.schema()
    return None


def _reserve_sessions(level: Level) -> int:
    """Return how many sessions may be open. With a rate, the open-file limit may lower it."""
    sessions = len(level.session_numbers)
    while True:
        try:
            reserve_files(sessions * level.files_per_session)
            return sessions
        except UsageError:
            if level.rate is None or sessions == 1:
                raise
            sessions = sessions * 3 // 4


@dataclass(eq=False)
class _Generator:
    """Starts a level's sessions or arrivals on schedule, and counts how each episode ends."""

    _level: Level
    _measurement: Measurement
    _connectors: list[Connector]
    _free_sessions: int
    _shared: SharedBarrier | None
    _loop: EpisodeLoop | None

    def __post_init__(self) -> None:
        self._tasks = TaskOwner()
        self._playing: set[TimedEpisode] = set()
        self._reusable: dict[int, TimedEpisode] = {}
        """Each session's last episode, if the next one will reuse its socket."""
        self._episodes_started = 0
        self._error: Exception | None = None
        self._last_abandoned = -math.inf
        self._started = monotonic()
        self._barrier = Barrier(self._level, self._started, self._shared)
        self._scope = anyio.move_on_after(self._level.end + self._level.grace)

    async def run(self) -> None:
        with Sampler(self._measurement):
            try:
                with self._scope:
                    await self._start_all()
                    await self._tasks.join()
                for episode in self._playing:
                    episode.count_failure(
                        Cause("unfinished", episode.phase),
                        f"still running {self._level.grace:g} s after the level's end; "
                        "if the episodes are just long, raise the grace or take fewer steps",
                    )
            finally:
                self._measurement.abandoned += len(self._playing) + len(self._reusable)
                await self._tasks.aclose()
        if self._error is not None:
            raise self._error

    async def _start_all(self) -> None:
        for started, (number, offset) in enumerate(self._level.starts(), 1):
            planned = self._started + offset
            if planned > monotonic():
                await asyncio.sleep(planned - monotonic())
            elif started % _STARTS_PER_YIELD == 0:  # let other tasks run, however late
                await asyncio.sleep(0)
            if self._measurement.stopped:
                self._barrier.release()
                return
            if self._level.rate is None:
                self._tasks.spawn(self._play(number, monotonic()))
            elif self._free_sessions:
                self._free_sessions -= 1
                self._tasks.spawn(self._play(number, planned))
            else:
                self._measurement.not_started += 1
        if self._level.rate is not None:  # the last arrival's share of the time counts too
            await asyncio.sleep(min(self._seconds_left(), self._level.parts / self._level.rate))

    async def _play(self, number: int, planned: float) -> None:
        """Play one session or one arrival. An unexpected error ends the whole level."""
        try:
            if self._level.rate is None:
                await self._play_session(number, planned)
            else:
                await self._play_episode(number, planned)
                self._free_sessions += 1
        except Exception as error:
            self._error = self._error or error
            self._scope.cancel()

    async def _play_session(self, number: int, planned: float) -> None:
        while True:
            pause = await self._play_episode(number, planned)
            if pause and not self._measurement.stopped:
                await asyncio.sleep(min(pause, self._seconds_left()))
            if not self._level.duration or self._seconds_left() <= 0 or self._measurement.stopped:
                break
            planned = monotonic()
        self._barrier.mark_answered(number)
        if number in self._reusable:
            await self._close(self._reusable.pop(number))

    async def _play_episode(self, number: int, planned: float) -> float:
        """Play and count one episode. Return how long its session should pause before the next."""
        index = self._episodes_started * self._level.parts + self._level.part
        self._episodes_started += 1
        episode = TimedEpisode(self._level.script, self._measurement, planned, index)
        if number in self._reusable:
            episode.reuse_link_of(self._reusable.pop(number))
        self._playing.add(episode)
        pause = 0.0
        try:
            await episode.start(self._connectors[number % len(self._connectors)])
            self._barrier.mark_answered(number)
            await episode.play(self._loop)
            episode.count_finished()
        except RolloutError as error:
            self._barrier.mark_answered(number)
            pause = self._count_error(episode, error)
        self._playing.discard(episode)
        if episode.admitted and not pause:
            await self._barrier.wait_before_closing(number)
        if self._level.script.reuse_sockets and not pause:
            self._reusable[number] = episode
        else:
            await self._close(episode)
        return pause

    async def _close(self, episode: TimedEpisode) -> None:
        if not await episode.close():
            self._measurement.abandoned += 1
            self._last_abandoned = monotonic()

    def _count_error(self, episode: TimedEpisode, error: RolloutError) -> float:
        """Count a refusal or a failure. Return how long the episode's session should pause."""
        measured = self._measurement
        if isinstance(error, UsageError) and not isinstance(error, InvalidAction):
            # In mid-episode, this error means a second step over stateless HTTP.
            fix = ", or --steps 1" if episode.phase == "step" else ""
            raise UsageError(error.message + fix, endpoint=error.endpoint)
        if isinstance(error, ServerFull) and self._is_own_refusal(error):
            measured.own_refusals += 1
            return _RETRY_PAUSE
        if isinstance(error, ServerFull):
            measured.refused += 1
        elif is_local_limit(error):
            measured.not_started += 1
        else:
            episode.count_failure(cause_of(error, episode.phase), str(error))
            if error.status == 429:
                measured.stopped = "rate_limited"
            elif not measured.stopped and self._looks_unreachable():
                measured.stopped = "unreachable"
        if episode.admitted:
            return _RETRY_PAUSE
        # A refused session waits for about one episode. Otherwise it would be counted many times
        # for each time that an admitted one is.
        if measured.episode.count:
            return max(measured.episode.avg, _RETRY_PAUSE / 5)
        return max(monotonic() - self._started, _RETRY_PAUSE)

    def _is_own_refusal(self, refusal: ServerFull) -> bool:
        """Return whether the level fits, and one of the test's broken sessions holds the slot."""
        level, held = self._level, self._measurement.peak
        fits = held >= len(level.session_numbers) or (refusal.capacity or 0) >= level.sessions
        lingering = monotonic() - self._last_abandoned < _MAX_SLOT_LINGER
        return level.rate is None and level.duration > 0 and fits and lingering

    def _looks_unreachable(self) -> bool:
        """Return whether every try has failed as it would at a wrong address or with no token."""
        measured = self._measurement
        is_early = len(self._playing) > 1 or measured.failed < _FAILURES_TO_GIVE_UP
        if measured.connect.count or is_early:
            return False
        return all(
            cause.kind != "timeout" and (cause.status or 0) < 500 for cause in measured.failures
        )

    def _seconds_left(self) -> float:
        return self._started + self._level.end - monotonic()
