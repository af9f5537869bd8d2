"""What a client is answered, with and without cuts behind the gateway."""

import asyncio
import json

import pytest

from rollout import Pool, RetryPolicy, Timeouts
from rollout.testing import FaultRelay
from rollout_envs.adapters.adapter import Adapter
from tests.support.by_hand import HARD, RIGHT, by_hand, serving, socket_app
from tests.support.gateways import (
    ask,
    assert_closes_on_a_huge_frame,
    gateway,
    send,
    socket_to,
    stock_verdicts,
)
from tests.support.history import advance, collect_all, is_genuine, origin
from tests.support.processes import free_port, until


async def test_the_stock_client_finishes_every_episode_through_cuts(openenv_url):
    async with FaultRelay(openenv_url, rate=0.02) as relay, gateway(relay.url) as (url, pool):
        assert await stock_verdicts(url, 200) == {"right": 200}
    assert pool.stats().replays > 20


async def test_an_env_that_ignores_its_seed_loses_episodes_and_gives_no_wrong_one(openenv_url):
    async with (
        FaultRelay(f"{openenv_url}/unseeded", rate=0.1) as relay,
        gateway(relay.url) as (url, _),
    ):
        assert (await stock_verdicts(url, 24, seeded=False)).keys() == {"right", "failed"}


async def test_steps_are_refused_from_a_loss_until_the_next_reset(openenv_url):
    async with (
        FaultRelay(f"{openenv_url}/unseeded") as relay,
        gateway(relay.url) as (url, pool),
        socket_to(url) as socket,
    ):
        assert "reset first" in (await ask(socket, "step"))["message"]
        await ask(socket, "reset")
        relay.plan("after")
        lost = await ask(socket, "step")
        assert (lost["code"], lost["field"], pool.stats().leased) == ("EPISODE_LOST", "chain", 0)
        assert {(await ask(socket, kind))["code"] for kind in ("step", "state")} == {"EPISODE_LOST"}
        await ask(socket, "reset", length=1)
        assert (await ask(socket, "step"))["done"]
        assert "is done" in (await ask(socket, "step"))["message"]


async def test_attach_keeps_an_unseeded_episode(openenv_url):
    async with (
        FaultRelay(f"{openenv_url}/unseeded") as relay,
        gateway(relay.url, resume="attach") as (url, _),
        socket_to(url) as socket,
    ):
        first = await ask(socket, "reset")
        relay.plan("before")
        await ask(socket, "state")
        chain = (await ask(socket, "step", add=1))["observation"]["chain"]
    assert chain == advance(first["observation"]["chain"], 1)


async def test_replies_and_errors_are_the_envs_own(openenv_url):
    async def transcript(url):
        steps = [{"echo": [10**40, "é\0"]}, {"add": "x"}, {"fail": "oops"}, {}, {"poison": True}]
        async with socket_to(url) as socket:
            await send(socket, "reset", seed=1)
            for step in steps:
                await send(socket, "step", **step)
            frames = [await socket.recv() for _ in range(len(steps) + 1)]
        return [each if "observation" in each else json.loads(each) for each in frames]

    async with gateway(openenv_url) as (url, _):
        assert await transcript(url) == await transcript(openenv_url)


async def test_a_whole_reward_stays_whole_and_an_odd_frame_is_made_standard():
    odd = {"label": "result", "reply": "parts"}
    for options, wire, kind in (({}, None, int), (odd, {"action": "wrapped"}, float)):
        async with (
            serving(socket_app(**options)) as upstream,
            gateway(upstream, wire=wire) as (url, _),
            socket_to(url) as socket,
        ):
            await ask(socket, "reset", **HARD)
            await send(socket, "step", **RIGHT)
            frame = json.loads(await socket.recv())
        reward = frame["data"]["reward"]
        assert (frame["type"], reward, type(reward)) == ("observation", 10, kind)


async def test_a_server_with_frames_of_its_own_needs_its_action_stated():
    async with (
        serving(socket_app(label="result", reply="parts")) as upstream,
        gateway(upstream) as (url, _),
        socket_to(url) as socket,
    ):
        await ask(socket, "reset", **HARD)
        await send(socket, "step", **RIGHT)
        assert json.loads(await socket.recv())["data"]["code"] == "WRONG_WIRE"


async def test_a_server_written_by_hand_gets_the_standard_protocol():
    from tests.support.clients import GenericEnvClient

    async with (
        by_hand(action="bare", reply="gym") as server,
        gateway(server.url, transport="http") as (url, _),
        GenericEnvClient(base_url=url) as client,
    ):
        await client.reset(**HARD)
        results = [await client.step(RIGHT) for _ in range(3)]
    assert [(each.reward, each.done) for each in results] == [(10, False), (10, False), (10, True)]


async def test_an_adapter_still_says_what_is_volatile_and_what_is_a_fault(openenv_url):
    class Clock(Adapter):
        volatile = frozenset({"result.at"})

        def fault(self, observation):
            return observation["echo"]

    async with (
        FaultRelay(f"{openenv_url}/clock") as relay,
        gateway(relay.url, adapter=Clock) as (url, _),
        socket_to(url) as socket,
    ):
        await ask(socket, "reset", seed=1)
        relay.plan("after")
        assert (await ask(socket, "step"))["observation"]["chain"] == advance(origin(1), 0)
        assert (await ask(socket, "step", echo="no GPU"))["code"] == "EPISODE_LOST"


@pytest.mark.parametrize("later", [{}, {"split": None}])
async def test_a_reset_that_may_lean_on_an_earlier_one_is_refused_on_a_new_env(openenv_url, later):
    async with (
        FaultRelay(openenv_url) as relay,
        gateway(relay.url) as (url, _),
        socket_to(url) as socket,
    ):
        await ask(socket, "reset", seed=1, split="test")
        assert "observation" in await ask(socket, "reset")
        relay.plan("before")
        assert "never given split" in (await ask(socket, "reset", **later))["message"]
        assert (await ask(socket, "step"))["code"] == "EPISODE_LOST"


async def test_a_timeout_ends_the_episode(openenv_url):
    async with (
        gateway(openenv_url, timeouts=Timeouts(step=0.4)) as (url, _),
        socket_to(url) as socket,
    ):
        while "code" in await ask(socket, "reset"):  # a busy machine may be that slow too
            pass
        assert (await ask(socket, "step", sleep=2))["code"] in ("STEP_KILLED", "EPISODE_LOST")
        assert (await ask(socket, "step"))["code"] == "EPISODE_LOST"


async def test_a_server_that_is_down_is_an_error_frame():
    async with (
        gateway(f"127.0.0.1:{free_port()}", retry=RetryPolicy(attempts=1)) as (url, _),
        socket_to(url) as socket,
    ):
        assert (await ask(socket, "reset"))["code"] == "FACTORY_ERROR"


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ("[]", "INVALID_JSON"),
        ('{"type":"step","data":{"echo":' + "[" * 300 + "]" * 300 + "}}", "INVALID_JSON"),
        ('{"type":["dance"]}', "UNKNOWN_TYPE"),
        ('{"type":"step"}', "VALIDATION_ERROR"),
        ('{"type":"reset","seed":2}', "VALIDATION_ERROR"),
        ('{"type":"step","data":{"echo":NaN}}', "VALIDATION_ERROR"),
        ('{"type":"mcp","data":{"id":NaN}}', "EXECUTION_ERROR"),
    ],
    ids=lambda text: text[:30],
)
async def test_a_bad_frame_leaves_the_episode_as_it_was(openenv_url, frame, code):
    async with gateway(openenv_url) as (url, _), socket_to(url) as socket:
        await ask(socket, "reset", seed=1)
        await socket.send(frame)
        assert json.loads(await socket.recv())["data"]["code"] == code
        assert (await ask(socket, "step"))["observation"]["chain"] == advance(origin(1), 0)


async def test_a_frame_over_the_limit_closes_the_socket_and_frees_its_slot(openenv_url):
    async with gateway(openenv_url) as (url, pool):
        await asyncio.to_thread(assert_closes_on_a_huge_frame, url)
        await until(lambda: not pool.stats().leased)


async def test_our_client_pays_no_penalty_for_a_silence_behind_the_gateway(openenv_url):
    async with (
        FaultRelay(openenv_url) as relay,
        gateway(relay.url, timeouts=Timeouts(keepalive=2)) as (url, _),
        Pool(url, size=1, timeouts=Timeouts(step=0.5)) as pool,
    ):

        async def policy(episode):
            if len(episode.steps) == 1 and not relay.injected:
                relay.plan("blackhole")
            return {"add": 1}

        [episode] = await collect_all(pool, [{"seed": 1}], policy, penalty=-5)
    assert relay.injected == {"blackhole": 1}
    assert episode.outcome == "done" and is_genuine(episode)


async def test_a_silent_link_to_the_gateway_is_noticed_with_no_keepalive(openenv_url):
    async with (
        gateway(openenv_url) as (url, _),
        FaultRelay(url) as relay,
        Pool(relay.url, size=1, timeouts=Timeouts(step=1, keepalive=None)) as pool,
    ):
        relay.plan(None, None, "blackhole")
        [episode] = await collect_all(pool, [{"seed": 1}], penalty=-5)
    assert relay.injected == {"blackhole": 1} and episode.outcome == "done"
