"""Calling a score's function, which may block, hang, or need the main thread for a signal."""

import asyncio
import inspect
import itertools
import math
import multiprocessing
import numbers
import os
import signal
import sys
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from contextvars import ContextVar
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import anyio

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.resources import cores

from .episode import Episode, Judged, add_counts, add_up_cost
from .files import IN_MEMORY, FetchedFiles, ScorerFiles
from .policy import EnvInfo, PolicyTimeout, as_async, is_async, on_thread, opened, timeout_suspended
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


def require_one_argument(function: Callable[..., Any], rule: str) -> None:
    """Raise `UsageError`, which states the `rule`, unless the function can take one argument."""
    try:
        with suppress(ValueError):  # compiled code may have no signature
            inspect.signature(function).bind(None)
    except TypeError as error:
        raise UsageError(f"{rule} ({error})") from None


def opened_scorer(
    function: Callable[[Any], Any], adapter: Adapter
) -> AbstractAsyncContextManager[Callable[[Any], Any]]:
    """Return a context that gives the function ready to score, with any judge connected."""

    async def no_schema() -> None:
        return None

    return opened(function, EnvInfo(adapter, no_schema))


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
def _unknown_without_files(episodes: Sequence[Episode]) -> Iterator[None]:
    """Raise `NoScore` if the scorer read an `episode.files` and they were incomplete."""
    for episode in episodes:
        episode.missed_files = False
    try:
        yield
    except Exception:
        if not any(each.missed_files for each in episodes):
            raise
    for episode in (each for each in episodes if each.missed_files):
        why = episode.written.problem if episode.written else _NOT_HOSTED
        raise NoScore(f"the score needs the episode's files, which are unknown: {why}")


class ScoreCalls:
    """Calls one function, within `timeout` seconds. Raises `NoScore` unless it gives a number.

    Only a main thread can set a signal's handler, and libraries that time themselves with an alarm
    often catch the error and answer 0. So calls are watched, and once one tries, each runs in a
    fork of this process, whose only thread is a main thread.
    """

    def __init__(self, name: str, function: Callable[[Any], Any], timeout: float) -> None:
        self._name, self._function, self._timeout = name, function, timeout
        self._uses_signals = False
        self._unpacks_ahead = is_async(function)
        """Whether to unpack the files first, so that an async scorer does not block on that."""
        self._cores = anyio.CapacityLimiter(cores())  # more forks would trip the scorers' alarms
        call: Callable[[Any], Any] = self._call
        self._bounded: Callable[[Any], Awaitable[list[float]]] = as_async(call, timeout)

    async def __call__(self, episode: Episode) -> Any:
        """Return the episode's score, which under `Players` may be a dict or a list of numbers."""
        return (await self.scores([episode]))[0]

    async def scores(self, episodes: Sequence[Episode]) -> list[float]:
        """Return a score for each, from one call. The first keeps what any judge used and wrote."""
        copies = [(it, it.written, ScorerFiles(it.written)) for it in episodes if it.written]
        try:
            for episode, written, copy in copies:
                is_large = isinstance(written, FetchedFiles) and written.size > IN_MEMORY
                if self._unpacks_ahead and is_large:
                    await anyio.to_thread.run_sync(copy.folder)
                episode.written, copy.was_asked_for = copy, False
            return await self._score(episodes)
        finally:
            for episode, written, copy in copies:
                episode.written = written
                self._unpacks_ahead = copy.was_asked_for and is_async(self._function)

    def _argument(self, episodes: Sequence[Episode]) -> Any:
        return episodes[0]

    def _numbers(self, value: Any, episodes: Sequence[Episode]) -> list[Any]:
        if episodes[0].seats and isinstance(value, Mapping):
            return [{key: finite_number(each) for key, each in value.items()}]
        if episodes[0].seats and isinstance(value, list | tuple):
            return [list(map(finite_number, value))]
        return [finite_number(value)]

    async def _score(self, episodes: Sequence[Episode]) -> list[float]:
        outer = _being_scored.set((episodes[0], self._name))
        try:
            with _unknown_without_files(episodes):
                return await self._bounded(episodes)
        except PolicyTimeout:
            raise NoScore(
                f"the scorer gave no score within {self._timeout:g} s; if it is just slow, raise "
                "--score-timeout (score_timeout=)"
            ) from None
        finally:
            _being_scored.reset(outer)

    async def _call(self, episodes: Sequence[Episode]) -> list[float]:
        if not self._uses_signals:
            try:
                value = await self._in_this_process(self._argument(episodes))
                if not self._uses_signals:
                    return self._numbers(value, episodes)
            except (Exception, _NeedsMainThread):
                if not self._uses_signals:
                    raise
        with timeout_suspended():
            await self._cores.acquire()
        try:
            return await self._in_a_fork(episodes)
        finally:
            self._cores.release()

    async def _in_this_process(self, argument: Any) -> Any:
        if is_async(self._function):
            value = self._function(argument)
        else:
            value = await on_thread(lambda: self._detect_signals(self._function, argument))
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

    async def _in_a_fork(self, episodes: Sequence[Episode]) -> list[float]:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with ours:
            with theirs:
                if not (child := os.fork()):
                    self._score_in_child(episodes, theirs)
            try:
                await anyio.wait_readable(ours.fileno())
                answer, used, reason, dollars = ours.recv()
            except EOFError:
                raise NoScore("the scorer's process died before it gave a score") from None
            finally:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
        if used:
            note_verdict(episodes[0], used, reason)
        if dollars and (charges := current_charges.get()):
            charges.charge(dollars)
        if isinstance(answer, str):
            raise StoredError(answer)
        return list(answer)

    def _score_in_child(self, episodes: Sequence[Episode], parent: Connection) -> NoReturn:
        """Send the parent the score or the error's text, and what any judge used and wrote."""
        answer: list[float] | str
        episode = episodes[0]
        try:
            episode.costs.judges.pop(self._name, None)
            episode.reasons.pop(self._name, None)
            if charges := current_charges.get():
                charges.dollars = 0.0
                charges.admission.spending.detach()
            try:
                signal.set_wakeup_fd(-1)  # the descriptor belongs to the parent's event loop
                threading.Timer(self._timeout + 1, os._exit, [1]).start()  # if the parent dies
                with _unknown_without_files(episodes):
                    value = self._function(self._argument(episodes))
                    if inspect.iscoroutine(value):
                        value = asyncio.run(value)
                answer = self._numbers(value, episodes)
            except BaseException as error:
                answer = error_text(error)
            judged = episode.costs.judges.get(self._name), episode.reasons.get(self._name)
            parent.send((answer, *judged, charges and charges.dollars))
        finally:
            os._exit(0)


class GroupCalls(ScoreCalls):
    """Calls a function of a group's episodes, which must give a number for each."""

    def _argument(self, episodes: Sequence[Episode]) -> Any:
        return tuple(episodes)  # if it could be sorted in place, scores would go to the wrong ones

    def _numbers(self, value: Any, episodes: Sequence[Episode]) -> list[Any]:
        count = len(episodes)
        is_ordered = not isinstance(value, str | bytes | Mapping | set | frozenset)
        try:
            scores = list(itertools.islice(iter(value), count + 1)) if is_ordered else []
        except TypeError:
            scores = []
        if len(scores) != count:
            raise NoScore(
                f"the scorer gave {value!r:.100} for {count:,} episode(s); return a list with one "
                "number for each episode that it is given, in their order"
            )
        return list(map(finite_number, scores))
