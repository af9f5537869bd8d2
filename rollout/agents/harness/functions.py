"""Runs an agent that is a function, and stops it even if it ignores errors and cancellation."""

import asyncio
import contextvars
import ctypes
import functools
import inspect
import socket
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from rollout_transports.concurrency import uninterrupted

from ...episodes.policy import CannotPlay, is_async
from .context import AgentContext

_GRACE = 1.0  # seconds in which an agent can clean up after itself
_POLL = 0.005
_BLOCKING = (
    "an async agent used a blocking client, which would stop the event loop that must answer it; "
    "use an async client such as AsyncOpenAI, or make the agent a plain function"
)

_Ending: TypeAlias = tuple[Any, BaseException | None]
"""What the agent returned, or raised. A task or a future would treat some errors specially."""
_on_connect = contextvars.ContextVar[Callable[[Any, Any], None] | None]("on_connect", default=None)


async def run_function(agent: Callable[[AgentContext], Any], context: AgentContext) -> Any:
    """Return what the agent returns, or raise what it raises. Cancelling this ends the agent."""
    value, error = (agent(context), None) if is_async(agent) else await _on_thread(agent, context)
    if inspect.isawaitable(value):
        value, error = await _in_task(value, context)
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]  # a task group, such as an MCP client's, hides the cause
    if error is not None:
        raise error
    return value


async def _on_thread(agent: Callable[[AgentContext], Any], context: AgentContext) -> _Ending:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    endings: list[_Ending] = []
    lock = threading.Lock()  # keeps the thread alive, and so its id its own, while it is signalled

    def run() -> None:
        with suppress(SystemExit, RuntimeError):  # it was stopped late, or the loop has closed
            try:
                endings.append((agent(context), None))
            except BaseException as error:
                endings.append((None, error))
            with lock:
                loop.call_soon_threadsafe(ended.set)

    async def stop() -> None:
        for tenth in range(10):
            with lock:  # at first it may end by itself, since its steps and calls now fail
                if tenth >= 5 and thread.is_alive() and not endings:
                    _raise_in(thread)
            until = loop.time() + _GRACE / 10
            while thread.is_alive() and loop.time() < until:
                await asyncio.sleep(_POLL)

    # A daemon, or the interpreter would wait at its exit for a call that is blocked in C.
    variables = contextvars.copy_context()
    thread = threading.Thread(target=variables.run, args=[run], name="rollout-agent", daemon=True)
    thread.start()
    try:
        await ended.wait()
    finally:
        await uninterrupted(stop())
    return endings.pop()


def _raise_in(thread: threading.Thread) -> None:
    """Raise `SystemExit` in a thread, as soon as it next runs any Python."""
    ident = ctypes.c_ulong(thread.ident or 0)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(SystemExit))


async def _in_task(work: Awaitable[Any], context: AgentContext) -> _Ending:
    ending: asyncio.Future[_Ending] = asyncio.get_running_loop().create_future()
    proxy, loop_thread = urlsplit(context.base_url), threading.get_ident()

    def end(value: Any, error: BaseException | None) -> None:
        if not ending.done():
            ending.set_result((value, error))

    def refuse_to_block(client: socket.socket, address: Any) -> None:
        would_block = threading.get_ident() == loop_thread and client.gettimeout() != 0
        if would_block and address == (proxy.hostname, proxy.port):
            client.close()
            end(None, CannotPlay(_BLOCKING))
            raise asyncio.CancelledError  # a client would sleep and retry after any `Exception`

    async def run() -> None:
        _on_connect.set(refuse_to_block)
        try:
            end(await work, None)
        except BaseException as error:
            end(None, error)

    _watch_connections()
    task = asyncio.Task(run())
    try:
        return await ending
    finally:
        if not task.done():
            await uninterrupted(_stop_task(task))


async def _stop_task(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task], timeout=_GRACE)
    if not task.done():
        # It ignores cancellation. Once its coroutine is closed, the task ends when it next wakes.
        task.get_coro().close()
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        task.cancel()
        await asyncio.wait([task], timeout=_GRACE)


@functools.cache
def _watch_connections() -> None:
    """Have each `connect` of an async agent checked. Once the loop is blocked it is too late.

    An audit hook could do this too, but it would slow every `id` and `deepcopy` in the process.
    """
    connect = socket.socket.connect

    def checked_connect(client: socket.socket, address: Any, /) -> None:
        if check := _on_connect.get():
            check(client, address)
        connect(client, address)

    socket.socket.connect = checked_connect  # type: ignore[method-assign, assignment]
