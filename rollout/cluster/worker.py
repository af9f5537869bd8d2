"""The object that runs in each Ray actor, and the pickling of what is sent to and from it."""

import asyncio
import pickle
import sys
from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import RolloutError, UsageError

from ..models.rates import Rates
from .connection import import_ray
from .program import Program

ServiceFactory: TypeAlias = Callable[[], AbstractAsyncContextManager[Any]]
"""A function that opens a service in an actor. A service is any object with async methods."""


class NotOpen(Exception):
    """The actor has been restarted since the service was opened."""


def pack(value: Any) -> bytes:
    """Pickle a value for another process. Raise `UsageError` if it cannot be pickled."""
    try:
        packed: bytes = import_ray().cloudpickle.dumps(value)
    except Exception as error:
        raise UsageError(
            f"something cannot be sent between Ray actors ({error}); policies, adapters, tasks and "
            "decisions must pickle, so make clients and locks inside the policy's module"
        ) from error
    return packed


def unpack(packed: bytes) -> Any:
    """Load what `pack` made. Raise `UsageError` if this process cannot."""
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise UsageError(
            f"something sent between Ray actors cannot be loaded ({type(error).__name__}: {error})"
            "; install the same packages on every node"
        ) from error


def portable(error: BaseException) -> Exception:
    """Return the error if it survives pickling, and otherwise a `RolloutError` with its text."""
    try:
        if isinstance(error, Exception) and str(unpack(pack(error))) == str(error):
            return error
    except UsageError:
        pass
    return RolloutError(f"{type(error).__name__}: {error}")


@dataclass
class _Service:
    opening: asyncio.Task[Any] | None = None
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    tasks: TaskOwner = field(default_factory=TaskOwner)


class Worker:
    """Holds services open in an actor, and passes calls to them.

    Ray would store a constructor's arguments and log exceptions, and either may hold a secret. So a
    worker takes no arguments and returns its errors, and a restarted one must be given its work
    again.
    """

    def __init__(self) -> None:
        self._services: dict[str, _Service] = {}
        Rates.is_in_actor = True
        sys.stdout = sys.stderr  # Ray passes both on, and our stdout is for results

    async def ready(self) -> None:
        pass

    async def open(self, key: str, program: Program, factory: bytes) -> bytes:
        service = self._services.setdefault(key, _Service())

        async def enter() -> Any:
            program.install()
            return await service.stack.enter_async_context(unpack(factory)())

        async def wait() -> None:
            service.opening = service.opening or service.tasks.spawn(enter())
            await service.opening

        return await _pack_outcome(wait())

    async def call(self, key: str, method: str, arguments: bytes) -> bytes:
        async def work() -> Any:
            service = self._services.get(key)
            if service is None or service.opening is None:
                raise NotOpen
            bound = getattr(await service.opening, method)
            return await service.tasks.spawn(bound(*unpack(arguments)))

        return await _pack_outcome(work())

    async def close(self, key: str) -> None:
        if service := self._services.pop(key, None):
            await service.tasks.aclose()
            await service.stack.aclose()


async def _pack_outcome(work: Coroutine[Any, Any, Any]) -> bytes:
    try:
        return pack((await work, None))
    except (Exception, asyncio.CancelledError) as error:
        return pack((None, portable(error)))
