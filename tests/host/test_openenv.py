"""openenv's own kinds of env, and its own clients."""

import pytest
from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient

import rollout
from rollout import Pool
from tests.support import forks, hosted_envs
from tests.support.hosts import hosting
from tests.support.processes import Server, http_get, until

MODULE = "tests.support.hosted_openenv"


def served(spec):
    return hosting(spec, python=forks.python("server"))


@pytest.mark.parametrize("name", ["app", "OpenDice"])
async def test_a_one_slot_env_holds_many_with_its_schema_tasks_and_seeds(name):
    with served(f"{MODULE}:{name}") as host:
        async with Pool(host.url, size=8) as pool, pool.sessions(8) as envs:
            assert list((await pool.schema())["action"]["properties"]) == ["metadata", "do"]
            firsts = await pool.gather_resets(envs, [{"seed": 5}] * 4 + [{}] * 4)
            assert len({each.observation["seen"]["numpy"] for each in firsts}) == 5
            assert len({each.observation["seen"]["generator"] for each in firsts}) == 5
            unpaid = await envs[0].step({"do": "nan"})
            assert (unpaid.reward, unpaid.metadata) == (None, {"non_finite_reward": "nan"})
        cell = (await rollout.run(host.url, hosted_envs.draw, split="test")).cells[0]
        assert cell.outcomes == {"done": 6}


async def test_the_stock_client_gets_what_the_stock_server_sends():
    async def transcript(url):
        async with GenericEnvClient(base_url=url) as client:
            said = [await client.reset(seed=3, length=3), await client.step({"echo": ["é", 1.5]})]
            for bad in {"add": "x"}, {"fail": "it broke"}:
                with pytest.raises(RuntimeError) as error:
                    await client.step(bad)
                said.append(str(error.value))
            return [*said, (await client.state())["step_count"], http_get(f"{url}/schema")]

    with (
        Server("tests.support.task_env:plain") as stock,
        served("tests.support.task_env:plain") as host,
    ):
        assert await transcript(host.url) == await transcript(stock.url)


async def test_an_apps_start_up_handlers_run():
    with served(f"{MODULE}:with_start_up") as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            assert (await env.reset()).observation["seen"]["model"] == "loaded"


async def test_an_mcp_env_serves_both_clients_and_forks():
    send = {"type": "call_tool", "tool_name": "send", "arguments": {"word": "hi"}}
    with served("tests.support.mcp_envs:Office") as host:
        async with MCPToolClient(base_url=host.url) as client:
            await client.reset()
            assert [each.name for each in await client.list_tools()] == ["send", "lookup", "report"]
            assert await client.call_tool("send", word="it") == "sent it"
        await until(lambda: not host.workers())
        async with Pool(host.url, size=3) as pool, pool.session() as env:
            await env.reset()
            await env.step(send)
            async with env.fork(2) as twins:
                steps = await pool.gather_steps([env, *twins], [send] * 3)
        assert [each.reward for each in steps] == [1, 1, 1]
