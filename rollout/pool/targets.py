"""From what the user named to servers that can be dialled: starts, wakes and stops them."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeAlias

from rollout_envs.adapter import Adapter
from rollout_envs.embedded import find_env
from rollout_envs.registry import AdapterLike, find_adapter
from rollout_transports.auth import modal_headers
from rollout_transports.concurrency import side_by_side, uninterrupted
from rollout_transports.endpoint import Endpoint, address_of, derive, is_space
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker, container_at

from .settings import Timeouts

Target: TypeAlias = Endpoint | Docker | Command
Targets: TypeAlias = str | Target | Sequence[str | Target]


def parse_targets(targets: Targets) -> list[Target]:
    several = isinstance(targets, Sequence) and not isinstance(targets, str)
    listed: Any = targets if several else [targets]
    if not listed:
        raise UsageError("there is no endpoint; give at least one")
    return [_parse(each) for each in listed]


def _parse(given: str | Target) -> Target:
    target = given if isinstance(given, Target) else Endpoint(given)
    if isinstance(target, Endpoint) and target.url.startswith("docker:"):
        return container_at(target)
    return target


def adapter_for(targets: list[Target], adapter: AdapterLike) -> Adapter:
    """The adapter that was asked for, or else the builtin env's own, or else the generic one."""
    if adapter is None and targets[0].url.startswith("builtin:"):
        adapter = find_env(targets[0].url).adapter
    return find_adapter(adapter)


@asynccontextmanager
async def open_targets(
    targets: list[Target], adapter: Adapter, timeouts: Timeouts
) -> AsyncIterator[list[Endpoint]]:
    """Yield endpoints that have addresses. It may be left from another task than entered it."""
    stack = AsyncExitStack()
    try:
        opened = await side_by_side(_open(stack, _parse(each), timeouts) for each in targets)
        yield [_with_adapter_auth(each, adapter) for group in opened for each in group]
    finally:
        await uninterrupted(stack.aclose())


async def _open(stack: AsyncExitStack, target: Target, timeouts: Timeouts) -> list[Endpoint]:
    # These imports are late because aiohttp would double our import time.
    limits = {"timeout": timeouts.startup, "connect_timeout": timeouts.connect}
    if not isinstance(target, Endpoint):
        from rollout_transports.replicas import launch

        return await stack.enter_async_context(launch(target, **limits))
    if target.url.startswith("builtin:"):
        from rollout_envs.embedded.server import serve

        return [derive(target, url=await stack.enter_async_context(serve(find_env(target.url))))]
    if is_space(target):
        from rollout_transports.spaces import wake

        return [await wake(target, **limits)]
    return [target]


def _with_adapter_auth(endpoint: Endpoint, adapter: Adapter) -> Endpoint:
    if adapter.modal_auth and address_of(endpoint).keeps_secrets:
        return derive(endpoint, headers=modal_headers())
    return endpoint
