"""A client that names no task, before an env that deals its problems by counting resets."""

import pytest

from tests.support.gateways import ask, gateway, socket_to
from tests.support.hosts import hosting
from tests.support.processes import Server

APP = "tests.support.web_apps:counting_app"


@pytest.fixture(scope="module")
def stock_url():
    with Server(APP) as server:
        yield server.url


async def problems(url, episodes=3):
    from tests.support.clients import GenericEnvClient

    dealt = []
    async with GenericEnvClient(base_url=url) as client:
        for _ in range(episodes):
            dealt.append((await client.reset()).observation["problem"])
            await client.step({})
    return dealt


async def test_it_gets_the_problems_that_it_would_without_the_gateway(stock_url):
    async with gateway(stock_url, yield_after=None) as (url, _):
        assert await problems(url) == await problems(stock_url) == [0, 1, 2]


async def test_and_so_before_our_own_host():
    with hosting(APP) as host:
        async with gateway(host.url, yield_after=None) as (url, _):
            assert await problems(url) == [0, 1, 2]


async def test_it_keeps_its_env_from_a_client_that_waits(stock_url):
    """The wait is longer than a client that names its task may be idle."""
    with hosting(stock_url, "--max-sessions", 1, "--acquire-timeout", 2) as served:
        async with socket_to(served.url) as first, socket_to(served.url) as second:
            while "code" in await ask(first, "reset"):  # a busy machine dials slowly
                pass
            await ask(first, "step")
            assert (await ask(second, "reset"))["code"] == "CAPACITY_REACHED"
            assert (await ask(first, "reset"))["observation"]["problem"] == 1


async def test_a_client_that_names_its_task_gives_way(stock_url):
    async with (
        gateway(stock_url, size=1, yield_after=None) as (url, _),
        socket_to(url) as first,
        socket_to(url) as second,
    ):
        await ask(first, "reset", seed=1)
        await ask(first, "step")
        assert (await ask(second, "reset"))["observation"]["problem"] == 0
