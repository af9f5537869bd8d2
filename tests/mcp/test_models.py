"""A model is offered an MCP env's tools whatever the adapter, and other envs are left alone."""

import json

import anyio
import pytest

from rollout import Adapter, EnvError, ModelPolicy, Pool, UsageError, check, collect
from rollout.adapters import ToolsAdapter
from rollout.agents.action_spec import fetch_action_spec
from rollout.episodes.policy import EnvInfo
from rollout.testing import FaultRelay
from tests.support.chat_server import chat_server
from tests.support.mcp_server import OFFICE_TOOLS, calling, mcp_url, seen_by_server, working
from tests.support.runs import rollout
from tests.support.scripted import scripted

CLIENTS = "tests.support.clients"


async def play(path, answer, *, task=None, pool=None, **options):
    """The episode, and the requests that the model got."""
    async with (
        chat_server(answer) as server,
        Pool(f"{mcp_url()}/{path}", size=1, **(pool or {})) as opened,
    ):
        policy = ModelPolicy("m", base_url=server.url, api_key_env=None, **options)
        async with collect(opened, policy, [task or {"seed": 1}], max_steps=3) as groups:
            [episode] = (await anext(groups)).episodes
    return episode, server.bodies


def names_in(body):
    return {tool["function"]["name"] for tool in body.get("tools", ())}


@pytest.mark.parametrize("path", ["stock", "subclass", "bare"])
@pytest.mark.parametrize(
    ("adapter", "observed"),
    [
        (None, "dict"),
        ("tools", "ToolsObservation"),
        (f"{CLIENTS}:MCPToolClient", "CallToolObservation"),
        (f"{CLIENTS}:ToolClient", "Reply"),
        (f"{CLIENTS}:GenericEnvClient", "dict"),
    ],
)
async def test_the_chat_is_the_same_with_any_adapter_and_types_are_kept(path, adapter, observed):
    episode, bodies = await play(path, working, pool={"adapter": adapter})
    assert (episode.outcome, episode.reward) == ("done", 2)
    assert {type(step.observation).__name__ for step in episode.steps} == {observed}
    _, first, _, sent, _, failed = (each["content"] for each in bodies[-1]["messages"])
    assert (json.loads(first)["brief"], sent) == ("Do the work.", "sent hi")
    assert failed.startswith("Error: ") and "refused the connection" in failed
    [report] = [each for each in bodies[0]["tools"] if each["function"]["name"] == "report"]
    assert '"maximum": 500' in json.dumps(report)


async def test_for_pool_leaves_the_pools_adapter_as_it_was():
    async with chat_server(working) as server, Pool(f"{mcp_url()}/subclass", size=1) as pool:
        policy = await ModelPolicy.for_pool(pool, "m", base_url=server.url, api_key_env=None)
        async with policy, collect(pool, policy, [{}]) as groups:
            assert (await anext(groups)).episodes[0].reward == 2
    assert type(pool.adapter) is Adapter


async def test_the_run_command_needs_no_adapter():
    async with chat_server(working) as server:
        flags = ["--model", "m", "--base-url", server.url, "--episodes", 2, "--json"]
        done = await anyio.to_thread.run_sync(rollout, "run", f"{mcp_url()}/subclass", *flags)
    assert json.loads(done.stdout)["mean_reward"] == 2


async def test_tools_in_the_prompt_are_read_back_from_text():
    call = '{"name": "send", "arguments": {"word": "x"}}'
    episode, bodies = await play("subclass", lambda body: call, native_tools=False)
    assert "Hand in the findings." in bodies[0]["messages"][0]["content"]
    assert (episode.reward, bodies[1]["messages"][-1]["content"]) == (3, "sent x")


async def test_tools_that_show_only_after_a_reset_are_those_of_the_task():
    async with chat_server(lambda body: calling("search_shop", {})) as server:
        url, task = f"{mcp_url()}/proxy", {"scenario": "shop"}
        async with Pool(url, size=1) as pool:
            policy = await ModelPolicy.for_pool(pool, "m", base_url=server.url, task=task)
            async with policy, collect(pool, policy, [task]) as groups:
                [episode] = (await anext(groups)).episodes
            spec = await fetch_action_spec(
                EnvInfo(pool.adapter, pool.schema, pool), pool.adapter, task
            )
    assert (names_in(server.bodies[0]), episode.reward) == ({"search_shop"}, 1)
    assert "found it" in spec.adapter.render(episode.observation)
    assert (await check(url, task=task, max_sessions=1)).tools == ["search_shop"]


async def test_an_action_beside_the_tools_can_still_be_taken():
    episode, [body] = await play("mixed", lambda body: '{"type": "submit", "answer": "42"}')
    assert (names_in(body), episode.reward) == (OFFICE_TOOLS, 5)
    assert '"submit"' in body["messages"][0]["content"]


@pytest.mark.parametrize("path", ["stock", "subclass"])
async def test_tools_are_listed_over_http(path):
    answer = calling("report", {"findings": []})
    episode, [body] = await play(path, lambda body: answer, pool={"transport": "http"})
    assert (names_in(body), episode.reward) == (OFFICE_TOOLS, 1)


async def test_a_listing_outlasts_cuts():
    async with FaultRelay(f"{mcp_url()}/subclass") as relay, Pool(relay.url, size=1) as pool:
        schema = await pool.schema()

        async def known():
            return schema

        relay.plan(None, None, "after", None, None, None, "before")
        spec = await fetch_action_spec(EnvInfo(pool.adapter, known, pool), pool.adapter, {})
    assert (len(spec.tools), relay.injected.total()) == (3, 2)


@pytest.mark.parametrize("has_a_last_page", [True, False])
async def test_every_page_of_tools_is_listed(has_a_last_page):
    async def bare():
        return {"action": {"properties": {"metadata": {}}}}

    async def script(socket, request):
        page = int(request["params"].get("cursor", 0))
        result = {"tools": [{"name": f"t{page}", "inputSchema": {"required": ["a"]}}]}
        result |= {} if has_a_last_page and page == 2 else {"nextCursor": str(page + 1)}
        await socket.send(json.dumps({"type": "mcp", "data": {"result": result}}))

    async with scripted(script) as server, Pool(server.url, size=1) as pool:
        fetching = fetch_action_spec(EnvInfo(pool.adapter, bare, pool), pool.adapter, {})
        if not has_a_last_page:
            with pytest.raises(UsageError, match="no last page"):
                await fetching
            return
        tools = [each["function"] for each in (await fetching).tools]
    assert [each["name"] for each in tools] == ["t0", "t1", "t2"]
    assert tools[2]["parameters"]["required"] == ["a"]


class Terse(Adapter):
    def parse(self, text):
        return {"tool_name": "send", "arguments": {"word": text}}


async def test_an_adapter_with_its_own_words_is_left_alone():
    episode, bodies = await play("stock", lambda body: "yo", pool={"adapter": Terse()})
    assert (episode.reward, names_in(bodies[0])) == (3, set())
    assert json.loads(bodies[1]["messages"][-1]["content"])["tool_name"] == "send"


@pytest.mark.parametrize(
    ("path", "action"),
    [("plain", {"steps": 1}), ("bare_plain", {}), ("uncallable", {"answer": "42"})],
)
async def test_an_env_whose_steps_call_no_tools_is_played_as_ever(path, action):
    before = len(seen_by_server("steps"))
    episode, bodies = await play(path, lambda body: json.dumps(action))
    assert episode.reward > 0 and not names_in(bodies[0])
    assert len(seen_by_server("steps")) - before == (0 if path == "uncallable" else 3)


async def test_the_tools_adapter_on_an_env_without_tools_is_an_error():
    async with Pool(f"{mcp_url()}/plain", size=1, adapter=ToolsAdapter()) as pool:
        with pytest.raises(EnvError, match="VALIDATION_ERROR"):
            await ModelPolicy.for_pool(pool, "m", base_url="http://127.0.0.1:1")


@pytest.mark.parametrize("schema", [None, {"action": {"type": "object", "properties": {}}}])
async def test_a_server_written_by_hand_is_sent_nothing(schema):
    async def known():
        return schema

    async with scripted() as server, Pool(server.url, size=1) as pool:
        spec = await fetch_action_spec(EnvInfo(pool.adapter, known, pool), pool.adapter, {})
        assert (spec.tools, server.received) == (None, [])
        await check(server.url, actions=[{"go": 1}], max_sessions=1, steps=1)
    assert "mcp" not in {each["type"] for each in server.received}


@pytest.mark.parametrize("hangs_up", [False, True])
async def test_a_question_that_gets_no_answer_costs_no_long_wait(hangs_up):
    async def bare():
        return {"action": {"properties": {"metadata": {}}}}

    async def script(socket, data):
        if hangs_up:
            await socket.close()

    async with scripted(script) as server, Pool(server.url, size=1) as pool:
        with anyio.fail_after(30):  # the step timeout is 120 s
            spec = await fetch_action_spec(EnvInfo(pool.adapter, bare, pool), pool.adapter, {})
        assert (spec.tools, server.steps) == (None, [])
        async with pool.session() as env:
            assert (await env.reset(seed=1)).observation == {"seed": 1}
