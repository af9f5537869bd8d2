"""Lists an env's tools, for checks, policies and trainers alike. No tool is called.

It uses bare links, since the pool's adapter may have no way to send a listing or to read one.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import anyio
from pydantic import ValidationError

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.payloads import encode_action, encode_reset, read_reply
from rollout_envs.adapters.tools import ListTools, Tool, ToolsAdapter
from rollout_transports.connector import Connector
from rollout_transports.errors import EnvError, LinkLost, ProtocolError
from rollout_transports.link import Link
from rollout_transports.messages import encode

from ..episodes.policy import CannotPlay
from ..pool.pool import Pool

Dial: TypeAlias = Callable[[], AbstractAsyncContextManager[tuple[Connector, Link]]]
"""Opens a session that nobody else is using."""

_TRIES = 5
_MOST_PAGES = 1000
_SHORT_WAIT = 2  # seconds, for a server that may just ignore the question
_REFUSALS = (EnvError, LinkLost, ProtocolError)


async def find_tools(
    dial: Dial, adapter: Adapter, task: Mapping[str, Any], *, expected: bool
) -> list[Tool] | None:
    """Return the env's tools, or `None`. Unless tools are `expected`, it is not reset or stepped.

    A `list_tools` step after a reset is tried first, since it also shows a task's own tools. A
    server whose action is a subclass of `CallToolAction` refuses that, and answers only JSON-RPC.
    """
    listed, refusal = None, None
    if expected:
        try:
            listed = await _with_retries(dial, partial(_list_by_step, adapter, task))
        except _REFUSALS as error:
            refusal = error
    if not listed:
        with suppress(*_REFUSALS):
            listed = await _with_retries(dial, partial(_list_by_rpc, expected)) or listed
    if listed is None and refusal and isinstance(adapter, ToolsAdapter):
        raise refusal  # the user has said that there are tools
    return listed


async def find_pool_tools(
    pool: Pool, task: Mapping[str, Any], *, expected: bool
) -> list[Tool] | None:
    """Call `find_tools` with sessions leased from a pool."""

    @asynccontextmanager
    async def dial() -> AsyncIterator[tuple[Connector, Link]]:
        async with pool.session() as session:
            slot = session.channel.lease.slot
            assert slot is not None
            yield slot.server.connector, slot.link

    return await find_tools(dial, pool.adapter, task, expected=expected)


async def _with_retries(
    dial: Dial, ask: Callable[[Connector, Link], Awaitable[list[Tool] | None]]
) -> list[Tool] | None:
    """Ask in a new session each time that the link drops."""
    for _ in range(_TRIES - 1):
        with suppress(LinkLost):
            async with dial() as (connector, link):
                return await ask(connector, link)
    async with dial() as (connector, link):
        return await ask(connector, link)


async def _list_by_step(
    adapter: Adapter, task: Mapping[str, Any], connector: Connector, link: Link
) -> list[Tool] | None:
    reader = adapter if isinstance(adapter, ToolsAdapter) else ToolsAdapter()
    await link.request("reset", encode_reset(adapter, task))
    reply = await link.request("step", encode_action(reader, ListTools()))
    listed: list[Tool] | None = read_reply(reader, reply).observation.tools
    return listed


async def _list_by_rpc(expected: bool, connector: Connector, link: Link) -> list[Tool] | None:
    tools: list[Any] = []
    params: dict[str, Any] = {}
    for _ in range(_MOST_PAGES):
        request = encode({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": params})
        reply = None
        with anyio.move_on_after(connector.settings.connect_timeout if expected else _SHORT_WAIT):
            if connector.settings.transport == "ws":
                reply = await link.request("mcp", request)
            else:
                reply = await connector.http.fetch_json("/mcp", request)
        match reply:
            case {"result": {"tools": list(page), "nextCursor": str(cursor)}} if cursor:
                tools, params = tools + page, {"cursor": cursor}
                continue
            case {"result": {"tools": list(page)}}:
                with suppress(ValidationError):
                    return list(map(Tool.model_validate, tools + page))
        return None
    raise CannotPlay("the env's list of tools has no last page; check its nextCursor")
