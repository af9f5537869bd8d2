"""From what the user named to servers that can be dialled: starts, wakes and stops them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeAlias

from rollout_envs.adapter import Adapter
from rollout_envs.embedded import find_env
from rollout_envs.registry import find_adapter
from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint, address_of, derive
from rollout_transports.errors import UsageError

from .settings import Timeouts

Target: TypeAlias = Endpoint
Targets: TypeAlias = str | Target | Sequence[str | Target]


def parse_targets(targets: Targets) -> list[Target]:
    several = isinstance(targets, Sequence) and not isinstance(targets, str)
    listed: Any = targets if several else [targets]
    if not listed:
        raise UsageError("there is no endpoint; give at least one")
    return [each if isinstance(each, Target) else Endpoint(each) for each in listed]


def adapter_for(targets: list[Target], adapter: Adapter | type[Adapter] | str | None) -> Adapter:
    """The adapter that was asked for, or else the embedded env's own, or else the generic one."""
    if adapter is None and targets[0].url.startswith("builtin:"):
        adapter = find_env(targets[0].url).adapter
    return find_adapter(adapter)


@asynccontextmanager
async def open_targets(
    targets: list[Target], adapter: Adapter, timeouts: Timeouts
) -> AsyncIterator[list[Endpoint]]:
    """Yield endpoints that have addresses. It may be left from another task than entered it."""
    async with AsyncExitStack() as stack:
        endpoints: list[Endpoint] = []
        for target in targets:
            endpoints += await _open(stack, target, timeouts)
        yield [_with_adapter_auth(each, adapter) for each in endpoints]


async def _open(stack: AsyncExitStack, target: Target, timeouts: Timeouts) -> list[Endpoint]:
    if target.url.startswith("builtin:"):
        from rollout_envs.embedded.server import serve  # aiohttp would double our import time

        return [derive(target, url=await stack.enter_async_context(serve(find_env(target.url))))]
    return [target]


def _with_adapter_auth(endpoint: Endpoint, adapter: Adapter) -> Endpoint:
    if adapter.modal_auth and address_of(endpoint).keeps_secrets:
        return derive(endpoint, headers=modal_headers())
    return endpoint
