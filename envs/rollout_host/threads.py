"""Runs an env's `anyio.to_thread` calls, such as FastAPI's sync handlers, on the host's threads.

A process cannot be cloned while it has a second thread, and anyio has no way to end its idle ones.
"""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import anyio
from anyio import from_thread, lowlevel, to_thread

_idle: list[ThreadPoolExecutor] = []
_token: contextvars.ContextVar[lowlevel.EventLoopToken] = contextvars.ContextVar("token")
_cancelled: contextvars.ContextVar[asyncio.Event] = contextvars.ContextVar("cancelled")


def replace_anyio_threads() -> None:
    """Patch anyio's thread functions. Call this before the env can import them by name."""
    vars(to_thread).update(run_sync=_run_sync)
    vars(from_thread).update(
        run=partial(_call_back, from_thread.run),
        run_sync=partial(_call_back, from_thread.run_sync),
        check_cancelled=_check_cancelled,
    )


def end_idle_threads() -> None:
    while _idle:
        _idle.pop().shutdown()


async def _run_sync(
    func: Callable[..., Any],
    *args: Any,
    abandon_on_cancel: bool = False,
    cancellable: bool = False,
    limiter: anyio.CapacityLimiter | None = None,
) -> Any:
    async with limiter or to_thread.current_default_thread_limiter():
        context, cancelled = contextvars.copy_context(), asyncio.Event()
        context.run(_token.set, lowlevel.current_token())
        context.run(_cancelled.set, cancelled)
        # One call after another gets the same thread, which a SQLite connection requires.
        thread = _idle.pop() if _idle else ThreadPoolExecutor(1, "handler")
        call = asyncio.wrap_future(thread.submit(context.run, func, *args))
        call.add_done_callback(lambda _: _idle.append(thread))
        try:
            return await asyncio.shield(call)
        except asyncio.CancelledError:
            cancelled.set()
            if not (abandon_on_cancel or cancellable):
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([call])
            raise


def _call_back(run: Callable[..., Any], *args: Any, token: Any = None) -> Any:
    return run(*args, token=token or _token.get(None))


def _check_cancelled() -> None:
    if _cancelled.get().is_set():
        raise asyncio.CancelledError
