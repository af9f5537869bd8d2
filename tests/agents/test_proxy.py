"""The proxy's addresses and keys, and the env as MCP tools, with a scripted episode behind them."""

import asyncio
import io
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest
from mcp import ClientSession, McpError
from mcp.client.streamable_http import streamable_http_client

from rollout import Turn
from rollout.adapters import CallTool
from rollout.agents.harness import proxy as proxy_module
from rollout.agents.harness.mcp import ToolResult
from rollout.agents.harness.proxy import Proxy
from tests.support.processes import until

CHAT = {"model": "m", "max_tokens": 5, "messages": [{"role": "user", "content": "Hello"}]}
GUESS = {"type": "object", "properties": {"guess": {"type": "integer"}}, "required": ["guess"]}
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAAB"


@dataclass
class Scripted:
    model: str = "m"
    tools: list | None = None
    action_schema: dict | None = None
    calls: list = field(default_factory=list)
    actions: list = field(default_factory=list)
    refusals: list = field(default_factory=list)

    def note_refusal(self, failure):
        self.refusals.append(failure)

    async def answer(self, call):
        self.calls.append(call)
        return Turn(text=f"reply {len(self.calls)}", finish_reason="stop")

    async def act(self, action):
        self.actions.append(action)
        return ToolResult("seen", [f"data:image/png;base64,{PIXEL}"])


def tool(name):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": GUESS}}


@pytest.fixture
async def proxy():
    async with Proxy() as opened:
        yield opened


async def post(url, key=None, body=CHAT, headers=(), **more):
    headers = dict(headers) | ({"Authorization": f"Bearer {key}"} if key else {})
    sent = more or {"json": body}
    async with aiohttp.ClientSession() as http, http.post(url, headers=headers, **sent) as reply:
        return reply.status, await reply.text()


@pytest.mark.parametrize("path", ["chat/completions", "responses", "v1/messages"])
async def test_an_address_takes_only_its_own_episodes_key(proxy, path):
    first, second = Scripted(), Scripted()
    body = {"model": "m", "input": "Hello"} if path == "responses" else CHAT
    with proxy.serving(first) as one, proxy.serving(second) as other:
        url = f"{one.base_url}/{path}"
        for key in (other.api_key, None, "sk-é", one.api_key[:-1]):
            status, text = await post(url, key, body)
            assert status == 401 and one.api_key not in text
        assert not first.calls and len(first.refusals) == 4
        assert (await post(url, one.api_key, body))[0] == 200
        assert (await post(url, None, body, {"x-api-key": one.api_key}))[0] == 200
    assert (await post(url, one.api_key, body))[0] == 401
    assert (len(first.calls), len(second.calls)) == (2, 0)


async def test_an_mcp_url_takes_only_its_own_episodes_key(proxy):
    first = Scripted()
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "step"}}
    with proxy.serving(first) as one, proxy.serving(Scripted()) as other:
        assert (await post(one.mcp_url.replace(one.api_key, other.api_key), body=call))[0] == 404
        assert (await post(one.mcp_url, body=call))[0] == 200
    assert (await post(one.mcp_url, body=call))[0] == 404
    assert first.actions == [{}]


async def test_it_listens_on_loopback_until_it_is_closed_and_refuses_other_origins():
    def listening():
        found = psutil.Process().net_connections()
        return [each.laddr.ip for each in found if each.laddr.port == port]

    async with Proxy() as proxy:
        with proxy.serving(Scripted()) as at:
            port = urlsplit(at.base_url).port
            assert listening() == ["127.0.0.1"]
            page = {"Origin": "https://example.com"}
            assert (await post(f"{at.base_url}/chat/completions", at.api_key, CHAT, page))[0] == 403
            assert at.api_key not in repr(at)
    assert not listening()


async def test_bad_requests_name_their_cause_and_reach_no_model(monkeypatch):
    monkeypatch.setattr(proxy_module, "MAX_REQUEST_BYTES", 2**20)
    episode = Scripted()
    async with Proxy() as proxy:
        with proxy.serving(episode) as at:
            url = f"{at.base_url}/chat/completions"
            for data, status, cause in [
                (b"{", 400, "not JSON"),
                (b"[" * 100_000, 400, "nested too deeply"),
                (io.BytesIO(b" " * 2**21), 413, "over 1 MiB"),
            ]:
                got, text = await post(url, at.api_key, data=data)
                assert got == status and cause in text
            status, text = await post(f"{at.base_url}/embeddings", at.api_key)
            assert status == 404 and "/v1/chat/completions" in text
            assert (await post(f"{at.base_url}/messages/count_tokens", at.api_key))[0] == 404
    assert not episode.calls and len(episode.refusals) == 4


async def test_a_client_that_hangs_up_cancels_its_call(proxy):
    seen = []

    class Slow(Scripted):
        async def answer(self, call):
            seen.append("began")
            try:
                await asyncio.Event().wait()
            finally:
                seen.append("ended")

    with proxy.serving(Slow()) as at:
        asking = asyncio.create_task(post(f"{at.base_url}/chat/completions", at.api_key))
        await until(lambda: seen)
        asking.cancel()
        await until(lambda: seen == ["began", "ended"])


@pytest.mark.parametrize(
    ("episode", "names", "call", "action"),
    [
        (Scripted(action_schema=GUESS), ["step"], ("step", {"guess": 3}), {"guess": 3}),
        (Scripted(), ["step"], ("step", {"action": 3}), {"action": 3}),
        (
            Scripted(action_schema={"anyOf": [GUESS, {"type": "string"}]}),
            ["step"],
            ("step", {"action": {"guess": 3}}),
            {"guess": 3},
        ),
        (
            Scripted(tools=[tool("step")]),
            ["step"],
            ("step", {"guess": 3}),
            CallTool(tool_name="step", arguments={"guess": 3}),
        ),
        (
            Scripted(tools=[tool("step")], action_schema=GUESS),
            ["step", "env_step"],
            ("env_step", {"guess": 3}),
            {"guess": 3},
        ),
    ],
)
async def test_the_official_mcp_client_lists_and_calls_tools(proxy, episode, names, call, action):
    with proxy.serving(episode) as at:
        async with (
            streamable_http_client(at.mcp_url) as (reader, writer, _),
            ClientSession(reader, writer) as session,
        ):
            await session.initialize()
            listed = (await session.list_tools()).tools
            result = await session.call_tool(*call)
            with pytest.raises(McpError, match="only tools"):
                await session.list_prompts()
    assert [each.name for each in listed] == names
    assert all(each.inputSchema["type"] == "object" for each in listed)
    assert episode.actions == [action]
    text, image = result.content
    assert (text.text, image.mimeType, image.data) == ("seen", "image/png", PIXEL)


@pytest.mark.parametrize(
    "request_body",
    [
        [],
        {"id": 1},
        {"id": 1, "method": "tools/call"},
        {"id": 1, "method": "tools/call", "params": [1]},
        {"id": 1, "method": "tools/call", "params": {"name": "step", "arguments": [1]}},
        {"id": 1, "method": "tools/call", "params": {"name": "other"}},
    ],
)
async def test_a_malformed_mcp_request_makes_no_step(proxy, request_body):
    episode = Scripted(action_schema=GUESS)
    with proxy.serving(episode) as at:
        status, text = await post(at.mcp_url, body=request_body)
    assert status == 200 and '"error"' in text and not episode.actions
