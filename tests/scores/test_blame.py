"""Who pays, with real stops, kills and blocked loops."""

import asyncio
import ctypes
import json
import os
import signal
import socket
import struct
import time
from collections import Counter
from contextlib import asynccontextmanager, suppress

import anyio
import pytest

from rollout import Pool, RetryPolicy, RolloutError, Timeouts, report, run
from rollout.testing import FaultRelay
from tests.support.chat_server import chat_server
from tests.support.history import collect_all, seeds
from tests.support.processes import Server, until, wait_until
from tests.support.runs import adding, rows, started
from tests.support.score_envs import APP
from tests.support.scripted import raw_server
from tests.support.sites import Network, tiny_env

pytestmark = pytest.mark.anyio

WIN = {"pay": 1, "done": True}


def results(episodes):
    return Counter((each.outcome, each.reward) for each in episodes)


def count(path):
    return len(path.read_text()) if path.exists() else 0


def test_a_stopped_client_costs_the_policy_nothing(url, tmp_path):
    touched = tmp_path / "steps"
    options = ["--policy", "tests.support.scorers:wait_for_step", "--episodes", 16, "--json"]
    options += ["--reset", json.dumps({"touch": str(touched)}), "--penalty", -1]
    with started("run", url, *options, "--step-timeout", 3) as process:
        wait_until(lambda: count(touched) == 16)
        process.send_signal(signal.SIGSTOP)
        time.sleep(3.5)  # the fault itself
        process.send_signal(signal.SIGCONT)
        printed = json.loads(process.communicate(timeout=60)[0])
    assert (printed["outcomes"], printed["mean_reward"]) == ({"done": 16}, 1)


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_a_frozen_server_costs_the_policy_nothing(transport):
    frozen = anyio.Event()

    async def policy(episode):
        if not frozen.is_set():
            os.kill(server.process.pid, signal.SIGSTOP)
            frozen.set()
        return WIN

    async def thaw():
        await frozen.wait()
        await anyio.sleep(3)
        os.kill(server.process.pid, signal.SIGCONT)

    with Server(APP) as server:
        size = 16 if transport == "ws" else 1
        pool = Pool(server.url, size=size, transport=transport, timeouts=Timeouts(step=2))
        async with pool, anyio.create_task_group() as tasks:
            tasks.start_soon(thaw)
            episodes = await collect_all(pool, seeds(size), policy, penalty=-1)
    assert results(episodes).keys() <= {("done", 1), ("lost", None)}
    assert transport == "http" or results(episodes) == {("done", 1): 16}


async def test_a_partition_costs_the_policy_nothing(url):
    async with (
        FaultRelay(url) as relay,
        Pool(relay.url, size=16, timeouts=Timeouts(step=2)) as pool,
    ):
        asked = set()

        async def policy(episode):
            asked.add(episode.task_index)
            if len(asked) == 16:
                relay.blackhole()
            await until(lambda: len(asked) == 16)
            return WIN

        episodes = await collect_all(pool, seeds(16), policy, penalty=-1)
        assert pool.stats().replays == 16
    assert results(episodes) == {("done", 1): 16}


async def test_a_step_that_hangs_on_a_live_server_pays_at_once(url, tmp_path):
    async def policy(episode):
        return {**WIN, "sleep": 10, "touch": str(tmp_path / "steps")}

    async with Pool(url, size=1, timeouts=Timeouts(step=8)) as pool:
        episodes = await collect_all(pool, seeds(1), policy, penalty=-1)
    assert (results(episodes), count(tmp_path / "steps")) == ({("timeout", -1): 1}, 1)


def blocking(seconds, everyone):
    """Task 0 blocks the server's loop, once the others have a step in flight."""
    asked = set()

    async def policy(episode):
        asked.add(episode.task_index)
        await until(lambda: len(asked) == everyone)
        if episode.task_index:
            return {**WIN, "sleep": 0.15}
        await anyio.sleep(0.05)
        return {**WIN, "sleep": seconds, "fault": "block"}

    return policy


async def test_an_action_that_blocks_the_server_pays_alone():
    with Server(APP) as server:
        async with Pool(f"{server.url}/blocking", size=16, timeouts=Timeouts(step=2)) as pool:
            # The block ends long after the timeout, since a busy client accepts a late reply.
            episodes = await collect_all(pool, seeds(16), blocking(6, 16), penalty=-1)
    assert results(episodes) == {("done", 1): 15, ("timeout", -1): 1}
    assert [each.task_index for each in episodes if each.reward == -1] == [0]


async def test_a_block_just_before_the_deadline_is_not_the_slow_neighbours_fault():
    async def policy(episode):
        if episode.task_index:
            return {**WIN, "sleep": 5}
        await anyio.sleep(4.7)  # past the third of their four pings
        return {**WIN, "sleep": 3, "fault": "block"}

    with Server(APP) as server:
        async with Pool(f"{server.url}/blocking", size=2, timeouts=Timeouts(step=6)) as pool:
            episodes = await collect_all(pool, seeds(2), policy, penalty=-1)
    assert results(episodes) == {("done", 1): 2}


async def test_a_block_that_outlasts_the_keepalive_loses_nothing():
    timeouts = Timeouts(step=20, keepalive=1)
    with Server(APP) as server:
        async with Pool(f"{server.url}/blocking", size=12, timeouts=timeouts) as pool:
            episodes = await collect_all(pool, seeds(12), blocking(2.5, 12))
    assert results(episodes) == {("done", 1): 12}


@asynccontextmanager
async def supervised():
    """A server that is started again whenever it dies."""

    async def revive():
        while True:
            await until(lambda: server.process.poll() is not None, 600)
            server.deaths += 1
            await anyio.to_thread.run_sync(server.start)

    with Server(APP) as server:
        server.deaths = 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(revive)
            yield server
            tasks.cancel_scope.cancel()


@pytest.mark.parametrize(
    ("tasks", "fatal"), [(40, {7}), pytest.param(200, {7, 9, 88, 130, 199}, marks=pytest.mark.slow)]
)
async def test_fatal_actions_cost_their_neighbours_nothing(tasks, fatal, tmp_path):
    async def policy(episode):
        if episode.task_index in fatal and episode.steps:
            return {"fault": "exit"}
        return {"pay": 1, "sleep": 0.01, "done": len(episode.steps) == 2}

    async with supervised() as server:
        [cell] = (await run(server.url, policy, episodes=tasks, penalty=-1, out=tmp_path)).cells
    assert cell.outcomes == {"done": tasks - len(fatal), "env_error": len(fatal)}
    assert {row["task_index"] for row in rows(tmp_path) if row["reward"] != 3} == fatal
    assert server.deaths <= 2 * len(fatal)


async def test_a_rank_cannot_prove_that_its_step_was_alone(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    async with supervised() as server, Pool(server.url, size=1) as pool:
        episodes = await collect_all(pool, seeds(1), lambda episode: {"fault": "exit"}, penalty=-1)
    assert results(episodes) == {("lost", None): 1}


@pytest.mark.parametrize(
    ("action", "outcome", "reward"),
    [({"fault": "observation"}, "env_error", None), ({"guess": "ten"}, "truncated", -5)],
)
async def test_a_model_forfeits_only_for_its_own_action(url, tmp_path, action, outcome, reward):
    async with chat_server(lambda body: json.dumps(action)) as model:
        policy = {"model": "m", "base_url": model.url, "forfeit_reward": -5}
        await run(url, policy, episodes=1, out=tmp_path)
    assert [(row["outcome"], row["reward"]) for row in rows(tmp_path)] == [(outcome, reward)]


async def test_a_custom_validators_refusal_points_to_the_penalty(url, tmp_path):
    async def policy(episode):
        return {"guess": -1}

    [cell] = (await run(url, policy, episodes=3, out=tmp_path)).cells
    assert (cell.ok, [doubt.kind for doubt in cell.doubts]) == (False, ["failures"])
    assert "--penalty" in report(tmp_path).cells[0].problem
    assert (await run(url, policy, episodes=3, penalty=-1)).cells[0].mean_reward == -1


@asynccontextmanager
async def idle_proxy(url, seconds):
    """Closes a connection whose server has been silent for so long."""

    async def pipe(reader, writer, limit):
        with suppress(TimeoutError, OSError):
            while data := await asyncio.wait_for(reader.read(65536), limit):
                writer.write(data)
        writer.close()

    async def accept(reader, writer):
        back, forth = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        await asyncio.gather(pipe(reader, forth, None), pipe(back, writer, seconds))

    async with await asyncio.start_server(accept, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_proxys_idle_limit_is_named(url):
    async def policy(episode):
        return {**WIN, "sleep": 5}

    async with idle_proxy(url, 3) as proxy, Pool(proxy, size=1) as pool:
        [episode] = await collect_all(pool, seeds(1), policy, penalty=-1)
    assert (episode.outcome, episode.reward) == ("lost", None)
    assert "proxy's idle limit" in str(episode.error)


async def test_a_proxys_rate_limit_is_named():
    async with raw_server(b"HTTP/1.1 429 Too Many Requests\r\nContent-Length: 0\r\n\r\n") as proxy:
        with pytest.raises(RolloutError, match=r"429.*limit"):
            async with Pool(proxy, size=1, retry=RetryPolicy(attempts=2)) as pool, pool.session():
                pass


@pytest.mark.slow
async def test_a_socket_is_not_used_again_after_a_long_gap():
    async def policy(episode):
        if episode.task_index == 0:
            await anyio.sleep(11)  # past two of the server's looks for idle sessions
        return WIN

    with Server("tests.support.score_envs:impatient") as server:
        async with Pool(server.url, size=1) as pool:
            episodes = await collect_all(pool, seeds(5), policy)
    assert [each.first.observation["closed"] for each in episodes] == [False] * 5
    assert [each.reused_socket for each in episodes] == [False, False, True, True, True]


@pytest.mark.parametrize(
    ("names", "again"),
    [(["penalised"], [1, 2]), ([1], [1]), (["2.0", "0"], [2]), ("env_error", [1, 2])],
)
async def test_a_penalised_episode_is_retried_by_name(url, tmp_path, names, again):
    broken, asked = {1, 2}, []

    async def policy(episode):
        asked.append(episode.task_index)
        return {"fault": "raise"} if episode.task_index in broken else WIN

    options = {"episodes": 4, "penalty": -1, "out": tmp_path, "accept_changes": True}
    await run(url, policy, **options)
    broken.clear()
    asked.clear()
    await run(url, policy, retry_failed=True, **options)
    [cell] = (await run(url, policy, retry_episodes=names, **options)).cells
    assert (sorted(asked), cell.penalised) == (again, 2 - len(again))


async def test_a_connection_that_the_network_forgot_is_not_a_hung_step(tmp_path):
    """The server stays up and answers /health. Only the step's own packets are dropped."""
    drop_all = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
    attach_filter, program = 26, struct.pack("HL", 1, ctypes.addressof(drop_all))
    steps = 0

    async def env(request):
        nonlocal steps
        steps += request.path == "/step"
        if request.path == "/step" and steps == 1:
            ours = request.transport.get_extra_info("socket")
            ours.setsockopt(socket.SOL_SOCKET, attach_filter, program)
            await anyio.sleep_forever()
        return await tiny_env(request)

    async with Network(tmp_path) as network:
        site = await network.site(env)
        timeouts = Timeouts(step=8, keepalive=2)
        async with Pool(site.url, size=1, transport="http", timeouts=timeouts) as pool:
            [episode] = await collect_all(pool, [{}], adding, penalty=-5)
    assert (episode.outcome, episode.reward, steps) == ("done", 1, 2)
