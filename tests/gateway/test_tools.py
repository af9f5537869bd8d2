"""MCP through the gateway: a call runs once, on the instance that has had the episode."""

import uuid

import pytest

from rollout.testing import FaultRelay
from tests.support.gateways import ask, gateway, socket_to
from tests.support.mcp_server import OFFICE_TOOLS, mcp_url, seen_by_server
from tests.support.processes import until

LIST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
SEND = {**LIST, "method": "tools/call", "params": {"name": "send", "arguments": {"word": "hi"}}}


@pytest.fixture
async def office():
    """The relay behind a gateway, a socket to it, and the words that its episode has sent."""
    box = uuid.uuid4().hex
    async with (
        FaultRelay(f"{mcp_url()}/mixed") as relay,
        gateway(relay.url) as (url, _),
        socket_to(url) as socket,
    ):
        await ask(socket, "reset", box=box)
        yield relay, socket, lambda: seen_by_server("sent").get(box)


async def test_the_stock_mcp_client_works():
    from tests.support.clients import MCPToolClient

    box = uuid.uuid4().hex
    async with gateway(f"{mcp_url()}/stock") as (url, pool):
        async with MCPToolClient(base_url=url) as client:
            assert {each.name for each in await client.list_tools()} == OFFICE_TOOLS
            await client.reset(box=box)
            assert await client.call_tool("send", word="hi") == "sent hi"
        await until(lambda: not pool.stats().leased)
    assert seen_by_server("sent")[box] == ["hi"]


async def test_a_listing_and_a_first_call_outlive_a_cut(office):
    relay, socket, sent = office
    relay.plan("after")
    assert len((await ask(socket, "mcp", **LIST))["result"]["tools"]) == 3
    relay.plan("after")
    await ask(socket, "state")
    assert "result" in await ask(socket, "mcp", **SEND)
    assert sent() == ["hi"]


async def test_a_call_whose_reply_is_lost_is_not_sent_again(office):
    relay, socket, sent = office
    relay.plan("after")
    assert "may or may not have run" in (await ask(socket, "mcp", **SEND))["message"]
    assert (await ask(socket, "mcp", **SEND))["code"] == "EPISODE_LOST"
    assert "result" in await ask(socket, "mcp", **LIST)
    assert (await ask(socket, "step", type="submit", answer="x"))["code"] == "EPISODE_LOST"
    assert sent() == ["hi"]


@pytest.mark.parametrize(
    ("kind", "data"),
    [("step", {"type": "submit", "answer": "x"}), ("step", {}), ("state", {}), ("mcp", SEND)],
)
async def test_no_other_instance_answers_after_a_call(office, kind, data):
    relay, socket, sent = office
    await ask(socket, "mcp", **SEND)
    relay.cut()
    await until(lambda: not relay.connections)
    assert (await ask(socket, kind, **data))["code"] == "EPISODE_LOST"
    assert sent() == ["hi"]


async def test_a_session_is_the_gateways_own(office):
    _, socket, _ = office
    made = await ask(socket, "mcp", **{**LIST, "method": "openenv/session/create"})
    closing = {**LIST, "method": "openenv/session/close", "params": made["result"]}
    assert "error" in await ask(socket, "mcp", **closing)
    url = "http://{}:{}".format(*socket.remote_address)
    for session_id in (made["result"]["session_id"], "unknown"):
        async with socket_to(url, f"?session_id={session_id}") as second:
            assert "SESSION_ERROR" in await second.recv()
