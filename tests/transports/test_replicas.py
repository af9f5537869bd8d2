"""Launched replicas that die, or are slow to start."""

import asyncio
import json
import os
import pickle
import shlex
import signal
import sys
from collections import Counter

import psutil
import pytest

from rollout import Command, ConnectFailed, Docker, Pool, RetryPolicy
from rollout_transports import replicas
from rollout_transports.backoff import Backoff
from rollout_transports.events import StartupWait
from tests.support.history import collect_all, seeds
from tests.support.processes import until
from tests.support.runs import rollout
from tests.transports.test_launchers import SUPPORT, docker, running  # noqa: F401


def argv(folder):
    return [sys.executable, str(SUPPORT / "mortal_server.py"), str(folder), "{port}"]


def mortal(folder, lives="serve", transport="ws", **options):
    return Command(argv(folder), env={"LIVES": lives, "TRANSPORT": transport}, **options)


def pids(folder):
    return [int(path.read_text()) for path in sorted(folder.glob("*.life"))]


def lives(pool):
    return [each.lifecycle for each in pool.context.endpoints]


@pytest.fixture(autouse=True)
def quick_and_tidy(monkeypatch, tmp_path):
    monkeypatch.setattr(replicas, "_RESTART", Backoff(0.01, 0.02))
    monkeypatch.setattr(replicas, "_MAX_EARLY_DEATHS", 3)
    yield
    assert not running(pids(tmp_path))


async def test_an_episode_goes_on_in_a_restarted_container(docker, tmp_path, logs):  # noqa: F811
    (tmp_path / "images.json").write_text(json.dumps({"mortal": argv(tmp_path)}))
    async with Pool(Docker("mortal"), size=1) as pool, pool.session() as env:
        await env.reset(seed=7)
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        assert (await env.step({})).observation == {"seed": 7, "total": 1}
    await until(lambda: not running(pids(tmp_path)))
    calls = docker()
    assert [call[0] for call in calls] == ["run", "rm", "run", "rm"]
    assert calls[0][-2] == calls[2][-2]  # the published port
    assert "server_had_exited" in logs.text and "code=247" in logs.text and "loading" in logs.text


async def test_over_http_an_episode_never_goes_on_in_an_env_that_was_not_reset(tmp_path):
    pool = Pool(
        mortal(tmp_path, transport="http"), size=1, transport="http", wire={"action": "wrapped"}
    )
    async with pool, pool.session() as env:
        await env.reset(seed=7)
        await env.step({})
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        await until(lambda: len(pids(tmp_path)) == 2 and lives(pool)[0].is_up)
        assert (await env.step({})).observation == {"seed": 7, "total": 2}


@pytest.mark.parametrize("count", [1, 2])
async def test_each_fatal_action_is_convicted_and_its_neighbours_are_not(tmp_path, count):
    async def policy(episode):
        return {"exit": episode.task["seed"] % 4 == 1, "sleep": 0.02}

    async with Pool(mortal(tmp_path, replicas=count), size=4) as pool:
        episodes = await collect_all(pool, seeds(8), policy, penalty=-1)
    assert Counter((each.outcome, each.reward) for each in episodes) == {
        ("done", 2): 6,
        ("env_error", -1): 2,
    }
    assert {e.task["seed"]: e.error.code for e in episodes if e.error} == dict.fromkeys(
        [1, 5], "CRASHED"
    )


async def test_a_death_counts_even_if_the_next_server_already_answers(tmp_path):
    async with Pool(mortal(tmp_path), size=1) as pool, pool.session() as env:
        slot = env.channel.lease.slot
        assert not await slot.server_has_died()
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        await until(lambda: len(pids(tmp_path)) == 2 and lives(pool)[0].is_up)
        assert await slot.server_has_died()


@pytest.mark.parametrize(
    ("life", "said"),
    [("serve fail", "no GPU found"), ("brief", "out of memory"), ("fragile", "the reset crashed")],
)
async def test_a_server_that_keeps_dying_ends_the_run_and_nobody_pays(tmp_path, life, said):
    async def policy(episode):
        if life == "serve fail":
            os.kill(pids(tmp_path)[0], signal.SIGKILL)
        return {"sleep": 30}

    (tmp_path / "go").touch()
    async with Pool(mortal(tmp_path, life), size=1) as pool:
        with pytest.raises(ConnectFailed, match=f"(?s)died 3 times in a row.*code 3.*{said}"):
            await collect_all(pool, seeds(1), policy, penalty=-1)
    assert len(pids(tmp_path)) <= 4


async def test_a_restart_outlasts_the_retry_deadline_and_may_be_cancelled(tmp_path):
    before = set(psutil.Process().children())
    retry = RetryPolicy(deadline=0.2, first_contact=0.2)
    async with Pool(mortal(tmp_path, "serve gated"), size=1, retry=retry) as pool:
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        await until(lambda: len(pids(tmp_path)) == 2)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(pool.session().__aenter__(), 0.5)
    assert set(psutil.Process().children()) <= before


async def test_a_slow_replica_holds_up_no_other_and_joins(tmp_path, logs):
    command = mortal(tmp_path, "gated serve", replicas=2, max_sessions=1)
    async with Pool(command, size=2, retry=RetryPolicy(first_contact=0)) as pool:
        assert [each.is_up for each in lives(pool)] == [True, False]
        assert await pool.schema()
        episodes = await collect_all(pool, seeds(4), lambda episode: {})
        assert [each.outcome for each in episodes] == ["done"] * 4
        (tmp_path / "go").touch()
        async with pool.sessions(2):
            pass
    assert "endpoint_down" not in logs.text


async def test_a_replica_that_fails_after_the_pool_began_is_reported(tmp_path, logs):
    async with Pool(mortal(tmp_path, "fail serve", replicas=2), size=2) as pool:
        (tmp_path / "go").touch()
        await until(lambda: "server_given_up" in logs.text)
        episodes = await collect_all(pool, seeds(4), lambda episode: {})
        with pytest.raises(ConnectFailed, match="no GPU found"):
            await pool.lender.endpoints_to_share()
    assert [each.outcome for each in episodes] == ["done"] * 4
    assert logs.text.count("no GPU found") == 1 and len(pids(tmp_path)) == 2


async def test_other_processes_get_endpoints_once_all_are_up(tmp_path):
    async with Pool(mortal(tmp_path, "gated serve", replicas=2), size=2) as pool:
        sharing = asyncio.create_task(pool.lender.endpoints_to_share())
        (tmp_path / "go").touch()
        sent = pickle.loads(pickle.dumps(await sharing))
        assert [each.is_up for each in lives(pool)] == [True, True]
    assert all(each.lifecycle.is_up for each in sent)


async def test_a_restart_that_hangs_ends_at_the_startup_timeout(tmp_path, monkeypatch):
    async with Pool(mortal(tmp_path, "serve gated"), size=1) as pool:
        monkeypatch.setattr(
            replicas, "_startup_wait", lambda *_, **__: StartupWait("waiting", "it", 0.2)
        )
        os.kill(pids(tmp_path)[0], signal.SIGKILL)
        with pytest.raises(ConnectFailed, match=r"not ready within 0\.2 s"):
            await pool.session().__aenter__()


def test_load_needs_every_replica(tmp_path):
    (tmp_path / "go").touch()
    options = ["--env-var", "LIVES=serve fail", "--replicas", 2, "--action", "{}"]
    ended = rollout("load", "--command", shlex.join(argv(tmp_path)), *options)
    assert ended.returncode and "no GPU found" in ended.stderr


@pytest.mark.parametrize("command", [["check"], ["load", "--sessions", 1, "--duration", 1]])
def test_no_restart_hides_a_death_from_a_measurement(tmp_path, command):
    options = ["--env-var", "LIVES=fragile serve", "--action", "{}"]
    ended = rollout(*command, "--command", shlex.join(argv(tmp_path)), *options)
    assert "the reset crashed" in ended.stderr and len(pids(tmp_path)) == 1
    assert ended.returncode
