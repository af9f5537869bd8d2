"""An env that would play wrongly in a pack stops the run, and one that would not is let be."""

import re
import shutil

import pytest

import rollout
from rollout import Local, Pool, UsageError
from rollout.pool.channel import run_one
from rollout_transports.errors import WrongWire
from tests.support import machines, packed_envs, runs
from tests.support.packed_envs import nothing

ENVS, OPENENV = "local:tests.support.packed_envs", "local:tests.support.packed_openenv"


@pytest.fixture
def folder(open_path):
    shutil.copy(packed_envs.__file__, open_path)
    return open_path


def run_in(folder, name, *flags, **options):
    flags += ("--policy", "packed_envs:nothing", "--episodes", 6, "--out", folder / "out")
    return runs.rollout("run", f"local:packed_envs:{name}", *flags, cwd=folder, **options)


@pytest.mark.parametrize(
    ("spec", "why"),
    [
        (f"{OPENENV}:OneAtATime", "SUPPORTS_CONCURRENT_SESSIONS"),
        (f"{ENVS}:own_routes", "routes of its own"),
        (f"{ENVS}:ONE_OBJECT", "one object"),
        (f"{ENVS}:CountsUnseen", "counting its resets"),
        (f"{ENVS}:InGlobal", "packed_envs.STATE,"),
        (f"{ENVS}:InClass", "packed_envs.InClass.moves,"),
        (f"{ENVS}:InThread", "packed_envs.PER_THREAD.secret,"),
        (f"{ENVS}:InEnviron", "os.environ.ANSWER,"),
        (f"{ENVS}:ChangesDirectory", "working directory"),
        (f"{ENVS}:FillsItsLog", "fill the disk"),
    ],
)
async def test_it_is_refused_with_the_reason(spec, why, monkeypatch):
    monkeypatch.setattr("rollout.pool.env_settings.cores", lambda: 1)
    env = Local(spec, max_disk=1)
    [cell] = (await rollout.run(env, nothing, episodes=8, concurrency=4, pack=True)).cells
    assert re.search(f"cannot be packed, since .*{why}.*leave out --pack", cell.stopped)


async def test_caches_logs_and_unread_counts_may_be_shared(monkeypatch):
    monkeypatch.setattr("rollout.pool.env_settings.cores", lambda: 1)
    result = await rollout.run(f"{ENVS}:Considerate", nothing, episodes=12, pack=True)
    assert result.cells[0].mean_reward == 1


async def test_a_count_that_shows_in_no_reply_is_dealt_by_default_hosting():
    result = await rollout.run(f"{ENVS}:CountsUnseen", nothing, episodes=3)
    assert result.cells[0].mean_reward == 2


async def test_a_route_of_the_app_cannot_score_a_packed_episode():
    async with Pool(f"{ENVS}:Quiet", size=1, pack=True) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(WrongWire, match=r"cannot be packed.*route"):
            await run_one("get", env.channel, {"path": "/grader"})


@pytest.mark.parametrize("setting", [machines.AS_IS, machines.DENIED])
def test_the_command_stops_with_one_message_and_then_runs_unpacked(folder, setting):
    python = machines.python(setting, folder)
    ran = run_in(folder, "LeavesAFile", "--pack", python=python)
    assert ran.returncode == 1
    assert (ran.stdout + ran.stderr).count("cannot be packed, since it writes 'answer.txt'") == 1
    assert not runs.stored(folder / "out")
    assert run_in(folder, "LeavesAFile", python=python).returncode == 0
    assert [row["reward"] for row in runs.rows(folder / "out")] == [1] * 6


def test_it_is_a_key_of_a_sweep(folder):
    (folder / "sweep.toml").write_text(
        'episodes = 2\n[envs.one]\nurl = "local:packed_envs:ONE_OBJECT"\npack = true\n'
        '[policies.none]\npolicy = "packed_envs:nothing"\n'
    )
    ran = runs.rollout("sweep", "sweep.toml", "--out", folder / "out", cwd=folder)
    assert ran.returncode and "cannot be packed" in ran.stdout + ran.stderr


def test_only_a_pool_of_a_local_env_packs():
    with pytest.raises(UsageError, match="needs a local env"):
        Pool("http://127.0.0.1:9", size=1, pack=True)
    ran = runs.rollout("serve", f"{ENVS}:Quiet", "--pack")
    assert ran.returncode == 2 and "No such option" in ran.stderr


async def test_a_score_from_a_url_is_refused_before_anything_is_played():
    with pytest.raises(UsageError, match=r"cannot be scored by a URL.*leave out --pack"):
        await rollout.run(f"{ENVS}:Vault", nothing, episodes=1, pack=True, score="/grader#score")
