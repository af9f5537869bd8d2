"""Starts a Ray instance that stays on loopback, or joins a cluster."""

import asyncio
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import anyio

from rollout_transports.concurrency import uninterrupted
from rollout_transports.errors import ConnectFailed, UsageError
from rollout_transports.events import log

_CONNECT_TIMEOUT = 10


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise UsageError("this needs Ray; run pip install 'openenv-rollout[ray]'") from None
    return ray


def host_and_port(address: str) -> tuple[str, int]:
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


@contextmanager
def on_loopback() -> Iterator[None]:
    """Within this, Ray takes 127.0.0.1 as its address and starts nothing that calls out.

    Ray has no options for these. It finds its address by connecting towards a public one, even
    when told to use 127.0.0.1. And its API server, which runs with the dashboard and usage
    reporting both off, still asks the clouds' metadata addresses where it is.
    """
    inherited = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    before = {name: os.environ[name] for name in inherited if name in os.environ}
    # If a later Ray renames either, `patch` raises rather than let it call out.
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server"),
    ):
        os.environ.update(inherited)
        try:
            yield
        finally:
            for name in inherited:
                del os.environ[name]
            os.environ.update(before)


def local_node() -> dict[str, Any]:
    """Stating that there is no TPU keeps Ray from asking a metadata address about one."""
    return {"include_dashboard": False, "resources": {"TPU": 0}}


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
        await _knock(address)
    printing = patch("ray._private.worker.print_worker_logs", _show)
    # One thread from start to end: Linux ends Ray's processes with the thread that began them.
    with ThreadPoolExecutor(1, "rollout-ray") as thread, printing:

        async def call(function: Any, *arguments: Any) -> None:
            await asyncio.wrap_future(thread.submit(function, *arguments))

        try:
            await call(_init, ray, address)
            yield ray
        finally:
            await uninterrupted(call(ray.shutdown))


def _show(batch: dict[str, Any], *_: object) -> None:
    """In place of Ray's own printing, which puts its notices on stdout, among our results."""
    for line in batch["lines"]:
        if batch.get("pid") in ("raylet", "autoscaler"):
            log().info("ray", says=line)
        else:
            print(line, file=sys.stderr)


async def _knock(address: str) -> None:
    """Ray would try a wrong address for many minutes."""
    try:
        with anyio.fail_after(_CONNECT_TIMEOUT):
            await (await anyio.connect_tcp(*host_and_port(address))).aclose()
    except OSError:
        raise ConnectFailed(
            "no Ray head answers here; check the address, or leave it out for a local instance",
            endpoint=address,
        ) from None


def _init(ray: Any, address: str | None) -> None:
    # Under `uv run`, the hook would copy the current directory for the workers.
    options = {} if address else {**local_node(), "_skip_env_hook": True}
    try:
        with on_loopback():
            ray.init(address or "local", logging_level=logging.ERROR, **options)
    except Exception as error:
        raise ConnectFailed(
            f"cannot {'join' if address else 'start'} Ray ({type(error).__name__}: {error})",
            endpoint=address,
        ) from error
