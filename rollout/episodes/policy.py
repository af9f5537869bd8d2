"""Opening and calling a policy, which is the user's code: it may block, hang or raise anything."""

import asyncio
import contextvars
import inspect
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    contextmanager,
    nullcontext,
)
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import anyio

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.errors import RolloutError, UsageError, how_to_set

from ..pool.pool import Pool
from .episode import Episode, Policy

_timer = contextvars.ContextVar["PolicyTimer | None"]("policy_timer", default=None)
unfinished_work = contextvars.ContextVar[set[Future[Any]] | None]("unfinished_work", default=None)
"""The set in which `track_work` records work that may outlive the policy's current call."""


class CannotPlay(UsageError):
    """Raised by a policy that would fail every episode alike. It stops the whole job."""


class PolicyTimeout(RolloutError):
    """The policy did not answer within `policy_timeout`."""


@dataclass
class EnvInfo:
    """What a policy may ask of the env before it plays. Load tests and checks have no `pool`."""

    adapter: Adapter
    fetch_schema: Callable[[], Awaitable[dict[str, Any] | None]]
    pool: Pool | None = None
    _answers: tuple[dict[str, Any] | RolloutError | None, ...] = ()
    _asking: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def schema(self) -> dict[str, Any] | None:
        """Return the env's schema. The server is asked only once, for all the policies."""
        async with self._asking:
            try:
                self._answers = self._answers or (await self.fetch_schema(),)
            except RolloutError as error:
                self._answers = (error,)
        if isinstance(answer := self._answers[0], RolloutError):
            raise answer
        return answer


class NeedsOpening(ABC):
    """A policy that must learn about the env, or hold connections, in order to play."""

    @abstractmethod
    def open_for(
        self, env: EnvInfo, task: Mapping[str, Any]
    ) -> AbstractAsyncContextManager[Policy]:
        """Return a context that gives the policy, ready to play this env."""


def opened(
    policy: Policy, env: EnvInfo, task: Mapping[str, Any] | None = None
) -> AbstractAsyncContextManager[Policy]:
    """Return a context that gives the policy ready to play.

    `task` is for an env that shows its tools only after a reset.
    """
    if isinstance(policy, NeedsOpening):
        return policy.open_for(env, task or {})
    return nullcontext(policy)


def require_policy(policy: object) -> None:
    if not callable(policy):
        raise UsageError(f"a policy is a function of the episode, not {type(policy).__name__}")


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def as_async(policy: Policy, timeout: float | None = None) -> Callable[[Episode], Awaitable[Any]]:
    """Return the policy as an async function, which raises `PolicyTimeout` after `timeout`."""
    require_policy(policy)
    threads = anyio.CapacityLimiter(math.inf)  # the number of episodes in play bounds them

    def timed(episode: Episode) -> tuple[Any, float]:
        began = monotonic()
        return policy(episode), monotonic() - began

    async def off_the_loop(episode: Episode) -> Any:
        choice, seconds = await on_thread(lambda: timed(episode), threads)
        if inspect.isawaitable(choice):
            return await choice
        if isinstance(episode, Episode):  # a group's score is given a list
            episode.clock.on_thread = seconds
        return choice

    call = policy if is_async(policy) else off_the_loop

    async def bounded(episode: Episode) -> Any:
        with anyio.move_on_after(timeout) as scope, PolicyTimer().controlling(scope):
            return await call(episode)
        setting = how_to_set("policy_timeout", "policy_timeout=")
        raise PolicyTimeout(f"no action within {timeout:g} s; if it is just slow, raise {setting}")

    return call if timeout is None else bounded


class PolicyTimer:
    """Keeps `policy_timeout` from running for as long as any task is in `timeout_suspended`."""

    def __init__(self) -> None:
        self._scope: anyio.CancelScope | None = None
        self._waits, self._left = 0, math.inf

    @contextmanager
    def controlling(self, scope: anyio.CancelScope) -> Iterator[None]:
        """Control the scope's deadline, for the block and for the tasks that are started in it."""
        self._scope, before = scope, _timer.set(self)
        if self._waits:
            self._stop()
        try:
            yield
        finally:
            if self._waits:
                self._resume()
            self._scope = None
            _timer.reset(before)

    def taking_over(self) -> AbstractContextManager[None]:
        """Control the current call's timeout, for a policy whose waits may outlast one call."""
        current = _timer.get()
        return self.controlling(current._scope) if current and current._scope else nullcontext()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self._waits += 1
        if self._waits == 1:
            self._stop()
        try:
            yield
        finally:
            self._waits -= 1
            if not self._waits:
                self._resume()

    def _stop(self) -> None:
        if scope := self._scope:
            self._left, scope.deadline = scope.deadline - anyio.current_time(), math.inf

    def _resume(self) -> None:
        if scope := self._scope:
            scope.deadline = anyio.current_time() + self._left


@contextmanager
def timeout_suspended() -> Iterator[None]:
    """Stop the clock of `policy_timeout`, for a wait in one of rollout's own queues."""
    with timer.suspended() if (timer := _timer.get()) else nullcontext():
        yield


async def on_thread(call: Callable[[], Any], limiter: anyio.CapacityLimiter | None = None) -> Any:
    """Run `call` on a thread. Cancelling abandons the thread, since nothing can stop one."""
    if _timer.get() is None:
        return await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    result: Future[tuple[Any, BaseException | None]] = track_work()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result((call(), None))
        except BaseException as error:
            result.set_result((None, error))

    # A daemon, or the interpreter would wait at its exit for the very call that timed out.
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=[run], name="rollout-policy", daemon=True).start()
    value, error = await asyncio.wrap_future(result)
    if error is not None:
        raise error
    return value


def track_work() -> Future[Any]:
    """Return a future that stands for work in the model. A feeder's pause waits for it."""
    work: Future[Any] = Future()
    if (unfinished := unfinished_work.get()) is not None:
        unfinished.add(work)
        work.add_done_callback(unfinished.discard)
    return work


def as_episode_error(error: BaseException) -> Exception:
    """Return what a policy raised as one episode's error, or raise it if it must stop the job."""
    if isinstance(error, Exception) and not isinstance(error, CannotPlay):
        return error
    task = asyncio.current_task() if isinstance(error, asyncio.CancelledError) else None
    if not (isinstance(error, SystemExit) or (task and not task.cancelling())):
        raise error
    failure = RuntimeError(repr(error)).with_traceback(error.__traceback__)
    failure.__cause__ = error
    return failure
