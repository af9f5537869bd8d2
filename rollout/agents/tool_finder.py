"""Listing an env's tools, for checks, policies and trainers alike. No tool is called.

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
"""Gives a session that nobody else is using."""

_TRIES = 5
_MOST_PAGES = 1000
_GLANCE = 2  # seconds, for a server that may just ignore the question
_REFUSALS = (EnvError, LinkLost, ProtocolError)


async def find_tools(
    dial: Dial, adapter: Adapter, task: Mapping[str, Any], *, expected: bool
) -> list[Tool] | None:
    """`None` if the env lists none. Unless tools are `expected`, it is neither reset nor stepped.

    A step after a reset shows the most: a task's own tools, and those of the server's mode. But
    a server whose action is a subclass of `CallToolAction` refuses it, and answers only JSON-RPC.
    """
    listed, refusal = None, None
    if expected:
        try:
            listed = await _despite_cuts(dial, partial(_by_step, adapter, task))
        except _REFUSALS as error:
            refusal = error
    if not listed:
        with suppress(*_REFUSALS):
            listed = await _despite_cuts(dial, partial(_by_rpc, expected)) or listed
    if listed is None and refusal and isinstance(adapter, ToolsAdapter):
        raise refusal  # the user has said that there are tools
    return listed


@asynccontextmanager
async def dial_in(pool: Pool) -> AsyncIterator[tuple[Connector, Link]]:
    async with pool.session() as session:
        slot = session.channel.lease.slot
        assert slot is not None
        yield slot.host.connector, slot.link


async def _despite_cuts(
    dial: Dial, ask: Callable[[Connector, Link], Awaitable[list[Tool] | None]]
) -> list[Tool] | None:
    for _ in range(_TRIES - 1):
        with suppress(LinkLost):
            async with dial() as (connector, link):
                return await ask(connector, link)
    async with dial() as (connector, link):
        return await ask(connector, link)


async def _by_step(
    adapter: Adapter, task: Mapping[str, Any], connector: Connector, link: Link
) -> list[Tool] | None:
    reader = adapter if isinstance(adapter, ToolsAdapter) else ToolsAdapter()
    await link.request("reset", encode_reset(adapter, task))
    reply = await link.request("step", encode_action(reader, ListTools()))
    listed: list[Tool] | None = read_reply(reader, reply).observation.tools
    return listed


async def _by_rpc(expected: bool, connector: Connector, link: Link) -> list[Tool] | None:
    tools: list[Any] = []
    params: dict[str, Any] = {}
    for _ in range(_MOST_PAGES):
        request = encode({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": params})
        reply = None
        with anyio.move_on_after(connector.settings.connect_timeout if expected else _GLANCE):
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
