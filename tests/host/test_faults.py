"""A crash or a hang ends one session alone, and nothing is left running."""

import json
import signal
import socket
from contextlib import closing
from http.client import HTTPConnection

import anyio
import psutil
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

import rollout
from rollout import AuthFailed, Endpoint, EnvError, Pool, Timeouts
from tests.support import hosted_envs, runs
from tests.support.hosts import DICE, ENVS, hosting, is_running, lines_of
from tests.support.processes import ROOT, until, wait_until


async def test_the_culprit_pays_and_its_neighbours_do_not(host, log):
    deeds = [("segfault", 0), ("exit", 0), ("exit", 1), ("sleep", 60), ("spin", 60), ("fail", 0)]

    async def policy(episode):
        if episode.task_index < len(deeds):
            return dict(zip(("do", "n"), deeds[episode.task_index], strict=True))
        return {"do": "sleep", "n": 0.1} if len(episode.steps) < 15 else {"do": "end"}

    async with (
        Pool(host.url, size=10, timeouts=Timeouts(step=2)) as pool,
        rollout.collect(pool, policy, [{}] * 10, penalty=-1) as groups,
    ):
        episodes = sorted([g.episodes[0] async for g in groups], key=lambda e: e.task_index)
    outcomes = ["env_error"] * 3 + ["timeout"] * 2 + ["env_error"] + ["done"] * 4
    assert [each.outcome for each in episodes] == outcomes
    assert [each.reward for each in episodes] == [-1] * 6 + [16] * 4
    assert len(lines_of(log, "step")) == 6 + 4 * 16
    await until(lambda: not host.workers())


async def test_a_kill_from_outside_is_a_loss_and_costs_no_penalty(host, log):
    async def policy(episode):
        return {"do": "sleep", "n": 60} if episode.attempts == 1 else {"do": "end"}

    async def kill():
        await until(lambda: lines_of(log, "step"))
        host.workers()[0].kill()

    async with Pool(host.url, size=1) as pool, anyio.create_task_group() as group:
        group.start_soon(kill)
        async with rollout.collect(pool, policy, [{}], penalty=-1) as groups:
            [[episode]] = [each.episodes async for each in groups]
    assert (episode.attempts, episode.reward) == (2, 1)


async def test_a_step_that_holds_the_interpreter_still_has_its_pings_answered(host):
    async with connect(f"ws{host.url[4:]}/ws", ping_interval=0.1, ping_timeout=1, proxy=None) as ws:
        for frame in {"type": "reset"}, {"type": "step", "data": {"do": "spin", "n": 2}}:
            await ws.send(json.dumps(frame))
            assert json.loads(await ws.recv())["type"] == "observation"


async def test_a_cancelled_step_is_killed_with_what_it_started(host, log):
    async with Pool(host.url, size=1) as pool, pool.session() as env:
        await env.reset()
        seen = (await env.step({"do": "spawn"})).observation
        with anyio.move_on_after(0.2):
            await env.step({"do": "sleep", "n": 600})
        await until(lambda: not (is_running(seen["pid"]) or is_running(seen["child"])))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
async def test_nothing_outlives_the_host(host, log, how):
    async with Pool(host.url, size=3) as pool, pool.session() as env:
        await env.reset()
        async with env.fork(2) as forks:
            await forks[0].step({"do": "spawn"})
            family = psutil.Process(host.process.pid).children(recursive=True)
            episodes = [each.pid for each in host.workers()]
            host.process.send_signal(how)
            await until(
                lambda: host.process.poll() is not None and not any(map(is_running, family))
            )
    assert (len(family), len(episodes)) == (5, 3)
    if how != signal.SIGKILL:
        assert host.process.returncode == 0
        assert {f"close {pid}" for pid in episodes} <= set(lines_of(log, "close"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_run(log, how):
    policy = ("--policy", f"{ENVS}:hang", "--share", log)
    with runs.started("run", DICE, *policy, "--concurrency", 3, cwd=ROOT) as run:
        wait_until(lambda: len(lines_of(log, "step")) == 3)
        family = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
        wait_until(lambda: run.poll() is not None and not any(map(is_running, family)))


async def test_a_killed_host_is_started_again():
    async def policy(episode):
        if episode.attempts == 1:
            psutil.Process(episode.first.observation["pid"]).parent().parent().kill()
            await until(lambda: not is_running(episode.first.observation["pid"]))
        return {"do": "end"}

    cell = (await rollout.run(DICE, policy, episodes=1, penalty=-1)).cells[0]
    assert (cell.outcomes, cell.mean_reward) == ({"done": 1}, 1)


async def test_max_sessions_is_back_pressure():
    with hosting(DICE, "--max-sessions", 2) as host:
        result = await rollout.run(host.url, hosted_envs.draw, episodes=12, concurrency=8)
    assert result.cells[0].outcomes == {"done": 12}
    assert "2 of 8" in result.notes[0]


async def test_so_is_memory(tmp_path):
    (tmp_path / "tight.py").write_text(
        "import psutil\n"
        "from tests.support.hosts import name_of\n"
        "from rollout_host import memory\n"
        f"from {ENVS} import Dice\n"
        "names = lambda: list(map(name_of, psutil.Process().children(True)))\n"
        "memory.cost = lambda before: 2\n"
        "memory.spare = lambda: 7 - 2 * names().count('env-episode')\n"
    )
    most, playing = 0, set()

    async def policy(episode):
        nonlocal most
        (playing.add if len(episode.steps) < 2 else playing.remove)(episode.task_index)
        most = max(most, len(playing))
        return await hosted_envs.draw(episode)

    with hosting(f"{tmp_path}/tight.py:Dice") as host:
        result = await rollout.run(host.url, policy, episodes=24, concurrency=12)
    assert result.cells[0].outcomes == {"done": 24} and most <= 3
    assert result.stats.refusals


def test_this_machines_spare_memory_is_read():
    from rollout_host import memory

    assert 0 < memory.spare() < psutil.virtual_memory().total


async def test_output_and_one_traceback_reach_the_user(capfd):
    async with Pool(DICE, size=3) as pool, pool.sessions(3) as envs:
        await pool.gather_resets(envs)
        await envs[0].step({"do": "say"})
        await pool.gather_steps(envs, [{"do": "fail"}] * 3)
        await pool.gather_steps(envs, [{"n": "no number"}] * 3)
    printed = capfd.readouterr().err
    assert "the env says" in printed and "\x1b" not in printed
    assert (printed.count("Traceback"), printed.count("KeyError: 'no such thing'")) == (1, 1)


async def test_an_env_that_cannot_be_built_says_why():
    async with Pool(f"local:{ENVS}:Broken", size=1) as pool:
        with pytest.raises(EnvError, match=r"FACTORY_ERROR.*no licence"):
            async with pool.session():
                pass


async def test_a_token_and_a_foreign_origin():
    with hosting(DICE, "--token-env", "DOOR", env={"DOOR": "open-sesame"}) as host:
        with pytest.raises(AuthFailed):
            async with Pool(host.url, size=1) as pool, pool.session():
                pass
        async with Pool(Endpoint(host.url, token="open-sesame"), size=1) as pool:
            assert await pool.schema()
        token = {"Authorization": "Bearer open-sesame"}
        with pytest.raises(InvalidStatus, match="403"):
            await connect(
                f"ws{host.url[4:]}/ws",
                origin="http://a.example",
                additional_headers=token,
                proxy=None,
            )


async def test_bad_frames_get_errors_and_the_session_goes_on(host):
    frames = {
        "{": "INVALID_JSON",
        "[]": "INVALID_JSON",
        "[" * 100_000: "INVALID_JSON",
        '{"type":"jump"}': "UNKNOWN_TYPE",
        '{"type":"step"}': "VALIDATION_ERROR",
        '{"type":"step","data":{"n":"\\ud83d"}}': "VALIDATION_ERROR",
        '{"type":"get"}': "VALIDATION_ERROR",
    }
    async with connect(f"ws{host.url[4:]}/ws", proxy=None) as ws:
        for frame, code in frames.items():
            await ws.send(frame)
            assert json.loads(await ws.recv())["data"]["code"] == code
        await ws.send(['{"type":', '"reset"}'])
        assert json.loads(await ws.recv())["type"] == "observation"


async def test_a_request_over_the_limit_is_refused(host):
    async with Pool(host.url, size=1) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(rollout.ProtocolError, match="too big"):
            await env.step({"do": "x" * 16 * 2**20})


def test_bad_http_is_refused_and_holds_up_nobody(host):
    address = "127.0.0.1", int(host.url.rpartition(":")[2])
    asked = {
        b"nonsense\r\n\r\n": b"400",
        b"GET / HTTP/1.1\r\nX: " + b"x" * 70_000: b"431",
        b"POST /mcp HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999\r\n\r\n": b"413",
        b"POST /step HTTP/1.1\r\nHost: a\r\n\r\n": b"426",
    }
    with socket.create_connection(address) as idle, closing(HTTPConnection(*address)) as http:
        idle.sendall(b"GET /hea")
        for request, status in asked.items():
            with socket.create_connection(address, timeout=30) as link:
                link.sendall(request)
                assert link.recv(100).split()[1] == status
        http.request("GET", "/health")
        assert http.getresponse().status == 200
