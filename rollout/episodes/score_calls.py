"""Calling a score's function, which may block, hang, or need the main thread for a signal."""

import asyncio
import inspect
import math
import multiprocessing
import numbers
import os
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import anyio

from rollout_transports.errors import RolloutError
from rollout_transports.resources import cores

from .episode import Episode, Judged, add_counts, add_up_cost
from .files import IN_MEMORY, FetchedFiles, ScorerFiles
from .policy import PolicyTimeout, as_async, is_async, on_thread, timeout_suspended
from .rules import REWARD, StoredError, error_text
from .spending import current_charges

_SETS_A_HANDLER = signal.signal.__code__
_NOT_HOSTED = "none were kept when it was played, which needs an env on rollout's host"
_TIMERS = [getattr(signal, name) for name in ("alarm", "setitimer") if hasattr(signal, name)]
_being_scored = ContextVar[tuple[Episode, str] | None]("being_scored", default=None)


class NoScore(RolloutError):
    """A scorer found no number."""


def finite_number(value: Any) -> float:
    if type(value) is float and math.isfinite(value):
        return value
    value = value.item() if getattr(value, "shape", None) == () else value  # numpy and torch
    with suppress(OverflowError):
        if isinstance(value, numbers.Real) and math.isfinite(value):
            return float(value)
    raise NoScore(f"the score is {value!r:.100}, which is no finite number")


def note_verdict(episode: Episode, used: Judged, reason: str | None) -> None:
    """Keep what a judge used and wrote, with the score that is being worked out, if there is one.

    A scorer may have shown the judge a copy of its episode, or may ask several times.
    """
    episode, name = _being_scored.get() or (episode, REWARD)
    total = episode.costs.judges.setdefault(name, Judged())
    add_counts(total.usage, used.usage)
    total.cost = None if total.cost is None or used.cost is None else total.cost + used.cost
    if reason:
        episode.reasons[name] = "\n\n".join(filter(None, [episode.reasons.get(name), reason]))
    add_up_cost(episode)


class _NeedsMainThread(BaseException):
    """Ends a call that has tried to set a signal's handler, or an alarm."""


@contextmanager
def _unknown_without_files(episode: Episode) -> Iterator[None]:
    """Raise `NoScore` if the scorer read `episode.files` and they were incomplete."""
    episode.missed_files = False
    try:
        yield
    except Exception:
        if not episode.missed_files:
            raise
    if episode.missed_files:
        why = episode.written.problem if episode.written else _NOT_HOSTED
        raise NoScore(f"the score needs the episode's files, which are unknown: {why}")


class ScoreCalls:
    """Calls one function, within `timeout` seconds. Raises `NoScore` unless it gives a number.

    Only a main thread can set a signal's handler, and libraries that time themselves with an alarm
    often catch the error and answer 0. So calls are watched, and once one tries, each runs in a
    fork of this process, whose only thread is a main thread.
    """

    def __init__(self, name: str, function: Callable[[Episode], Any], timeout: float) -> None:
        self._name, self._function, self._timeout = name, function, timeout
        self._uses_signals = False
        self._unpacks_ahead = is_async(function)
        """Whether to unpack the files first, so that an async scorer does not block on that."""
        self._cores = anyio.CapacityLimiter(cores())  # more forks would trip the scorers' alarms
        self._bounded = as_async(self._call, timeout)

    async def __call__(self, episode: Episode) -> float:
        if (written := episode.written) is None:
            return await self._score(episode)
        copy = ScorerFiles(written)
        if self._unpacks_ahead and isinstance(written, FetchedFiles) and written.size > IN_MEMORY:
            await anyio.to_thread.run_sync(copy.folder)
        episode.written, copy.was_asked_for = copy, False
        try:
            return await self._score(episode)
        finally:
            episode.written = written
            self._unpacks_ahead = copy.was_asked_for and is_async(self._function)

    async def _score(self, episode: Episode) -> float:
        outer = _being_scored.set((episode, self._name))
        try:
            with _unknown_without_files(episode):
                return finite_number(await self._bounded(episode))
        except PolicyTimeout:
            raise NoScore(
                f"the scorer gave no score within {self._timeout:g} s; if it is just slow, raise "
                "--score-timeout (score_timeout=)"
            ) from None
        finally:
            _being_scored.reset(outer)

    async def _call(self, episode: Episode) -> Any:
        if not self._uses_signals:
            try:
                value = await self._in_this_process(episode)
                if not self._uses_signals:
                    return value
            except (Exception, _NeedsMainThread):
                if not self._uses_signals:
                    raise
        with timeout_suspended():
            await self._cores.acquire()
        try:
            return await self._in_a_fork(episode)
        finally:
            self._cores.release()

    async def _in_this_process(self, episode: Episode) -> Any:
        if is_async(self._function):
            value = self._function(episode)
        else:
            value = await on_thread(lambda: self._detect_signals(self._function, episode))
        if not inspect.isawaitable(value):
            return value
        on_main = threading.current_thread() is threading.main_thread()
        return await (value if on_main else self._detect_signals_async(value))

    def _detect_signals(self, function: Callable[[Any], Any], argument: Any) -> Any:
        def watch(frame: types.FrameType, event: str, called: Any) -> None:
            if frame.f_code is _SETS_A_HANDLER or (event == "c_call" and called in _TIMERS):
                self._uses_signals = True
                raise _NeedsMainThread

        before = sys.getprofile()
        sys.setprofile(watch)
        try:
            return function(argument)
        finally:
            sys.setprofile(before)

    @types.coroutine
    def _detect_signals_async(self, call: Awaitable[Any]) -> Generator[Any, Any, Any]:
        steps = call.__await__()
        resume: Callable[[Any], Any] = steps.send
        given = None
        while True:
            try:
                awaited = self._detect_signals(resume, given)
            except StopIteration as end:
                return end.value
            try:
                resume, given = steps.send, (yield awaited)
            except BaseException as error:
                resume, given = steps.throw, error

    async def _in_a_fork(self, episode: Episode) -> Any:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours:
            with theirs:
                if not (child := os.fork()):
                    self._score_in_child(episode, theirs)
            try:
                await anyio.wait_readable(ours.fileno())
                answer, used, reason, dollars = ours.recv()
            except EOFError:
                raise NoScore("the scorer's process died before it gave a score") from None
            finally:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        if used:
            note_verdict(episode, used, reason)
        if dollars and (charges := current_charges.get()):
            charges.charge(dollars)
        if isinstance(answer, str):
            raise StoredError(answer)
        return answer

    def _score_in_child(self, episode: Episode, parent: Connection) -> NoReturn:
        """Send the parent the score or the error's text, and what any judge used and wrote."""
        answer: float | str
        try:
            episode.costs.judges.pop(self._name, None)
            episode.reasons.pop(self._name, None)
            if charges := current_charges.get():
                charges.dollars = 0.0
                charges.admission.spending.detach()
            try:
                signal.set_wakeup_fd(-1)  # the descriptor belongs to the parent's event loop
                threading.Timer(self._timeout + 1, os._exit, [1]).start()  # if the parent dies
                with _unknown_without_files(episode):
                    value = self._function(episode)
                    if inspect.iscoroutine(value):
                        value = asyncio.run(value)
                answer = finite_number(value)
            except BaseException as error:
                answer = error_text(error)
            judged = episode.costs.judges.get(self._name), episode.reasons.get(self._name)
            parent.send((answer, *judged, charges and charges.dollars))
        finally:
            os._exit(0)
