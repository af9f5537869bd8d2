"""Starts a Ray instance that stays on loopback, or joins a cluster."""

import asyncio
import logging
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio

from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import ConnectFailed, UsageError

from .ray_shim import local_instance, on_loopback, quiet_stdout

_CONNECT_TIMEOUT = 10


def import_ray() -> Any:
    """Return the `ray` module, or raise `UsageError` if it is not installed."""
    try:
        import ray
    except ImportError:
        raise UsageError(
            "this needs Ray; in a clone of rollout, run pip install '.[ray]'"
        ) from None
    return ray


def host_and_port(address: str) -> tuple[str, int]:
    """Parse the address of a Ray head, or raise `UsageError`."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port and not parts.path and "@" not in address:
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(
        "a Ray address is the head's HOST:PORT, such as 10.0.0.5:6379, or auto "
        "(on the command line, put ENV or FILE before --ray)"
    )


@asynccontextmanager
async def connected(address: str | None) -> AsyncIterator[Any]:
    """Yield the `ray` module, connected. A connection that the program made is left as it is."""
    ray = import_ray()
    if ray.is_initialized():
        current = ray.get_runtime_context().gcs_address
        if address not in (None, "auto", current):
            raise UsageError(f"this process is already on Ray at {current}; leave out the address")
        yield ray
        return
    if address not in (None, "auto"):
        await _require_listening(address)
    # One thread from start to end: Linux ends Ray's processes with the thread that began them.
    with ThreadPoolExecutor(1, "rollout-ray") as thread, quiet_stdout():

        async def call(function: Any, *arguments: Any) -> None:
            await asyncio.wrap_future(thread.submit(function, *arguments))

        try:
            await call(_init, ray, address)
            yield ray
        finally:
            await uninterrupted(call(ray.shutdown))


async def _require_listening(address: str) -> None:
    """Raise `ConnectFailed` if nothing listens there. Ray itself would try for many minutes."""
    try:
        with anyio.fail_after(_CONNECT_TIMEOUT):
            await (await anyio.connect_tcp(*host_and_port(address))).aclose()
    except OSError:
        raise ConnectFailed(
            "no Ray head answers here; check the address, or leave it out for a local instance",
            endpoint=address,
        ) from None


def _init(ray: Any, address: str | None) -> None:
    options = {} if address else local_instance()
    try:
        with on_loopback():
            ray.init(address or "local", logging_level=logging.ERROR, **options)
    except Exception as error:
        raise ConnectFailed(
            f"cannot {'join' if address else 'start'} Ray ({type(error).__name__}: {error})",
            endpoint=address,
        ) from error
