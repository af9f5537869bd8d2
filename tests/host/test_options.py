"""The host's options as keywords, flags and sweep keys, and its fixed hash seed."""

import json

import click
import psutil
import pytest

import rollout as library
from rollout import Local, Pool, UsageError
from rollout.cli.options import env_parameters, env_settings
from rollout.runs.sweep_file import plan_sweep
from tests.support import machines
from tests.support.hosts import hosting
from tests.support.processes import http_get
from tests.support.runs import rollout, rows
from tests.support.worlds import world

WORDS = """
class Env:
    def reset(self):
        return {"order": list({f"word{each}" for each in range(30)})}

    def step(self, action):
        return {}, 1.0, True
"""


@pytest.fixture
def spec(tmp_path, monkeypatch):
    """An env in a folder below the user's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    (tmp_path / "env").mkdir()
    (tmp_path / "env/words.py").write_text(WORDS)
    return "local:env/words.py:Env"


def from_flags(spec, *words):
    command = click.Command("run", params=env_parameters(pooled=True))
    return env_settings((spec,), command.make_context("run", list(words)).params)


async def first_of(target):
    async with Pool(target, size=1) as pool, pool.session() as session:
        return (await session.reset()).observation


def test_a_shared_path_is_found_here_and_then_in_the_envs_folder(spec, tmp_path):
    for name in ("both", "env/both", "env/cache"):
        (tmp_path / name).touch()
    expected = (str(tmp_path / "both"), str(tmp_path / "env/cache"))
    assert Local(spec, shared=["both", "cache"]).settings.shared == expected
    assert Local("./env", shared="cache").settings.shared == expected[1:]
    assert Local(spec, shared=tmp_path / "both").settings.shared == expected[:1]
    [target] = from_flags(spec, "--share", "both", "--share", "cache", "--max-disk", "7").targets
    assert (target._host.shared, target._host.max_disk) == (expected, 7)


def test_a_sweep_files_shared_path_is_relative_to_the_file(spec, tmp_path):
    (tmp_path / "env/log").touch()
    table = '[envs.e]\nurl = "local:words.py:Env"\nshared = "log"\nmax_disk = 3\n[policies.random]'
    (tmp_path / "env/sweep.toml").write_text(table)
    [target] = plan_sweep(tmp_path / "env/sweep.toml").envs[0].settings.targets
    assert (target._host.shared, target._host.max_disk) == ((str(tmp_path / "env/log"),), 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": ["absent"]}, "cannot share absent, since there is no .*absent and no .*env/"),
        ({"shared": [""]}, "give the path of a file"),
        ({"shared": 3}, "give the path of a file"),
        ({"max_disk": 0}, "max_disk is 0"),
    ],
)
def test_bad_options_are_refused(spec, options, message):
    with pytest.raises(UsageError, match=message):
        Local(spec, **options)


@pytest.mark.parametrize("command", ["run", "check", "load", "serve"])
def test_a_shared_path_that_is_missing_stops_a_command(spec, tmp_path, command):
    result = rollout(command, spec, "--share", "absent", cwd=tmp_path)
    assert result.returncode == 2
    assert "cannot share absent" in result.stderr


def test_the_hosts_options_need_a_local_env():
    with pytest.raises(UsageError, match="--share needs a local env"):
        from_flags("builtin:guess", "--share", ".")
    with pytest.raises(UsageError, match="--max-disk needs a local env"):
        from_flags("builtin:guess", "--max-disk", "1")


def test_reuse_has_three_values(spec):
    given = [from_flags(spec, *words).options.reuse for words in ([], ["--reuse"], ["--no-reuse"])]
    assert given == [None, True, False]


async def test_a_pools_host_orders_a_set_alike_in_every_run(spec):
    assert await first_of(spec) == await first_of(spec)


async def test_the_users_hash_seed_is_kept(spec, monkeypatch):
    usual = await first_of(spec)
    given = await first_of(Local(spec, env={"PYTHONHASHSEED": "5"}))
    monkeypatch.setenv("PYTHONHASHSEED", "5")
    assert await first_of(spec) == given
    assert given["order"] != usual["order"]


@pytest.mark.parametrize("given", [{}, {"PYTHONHASHSEED": "5"}])
async def test_a_served_host_has_the_same_seed_and_keeps_its_pid(spec, tmp_path, given):
    flags = [f"--env-var={name}={value}" for name, value in given.items()]
    with hosting(spec, *flags, cwd=tmp_path) as host:
        assert await first_of(host.url) == await first_of(Local(spec, env=given))
        sockets = psutil.Process(host.process.pid).net_connections()
        assert int(host.url.rpartition(":")[2]) in {each.laddr.port for each in sockets}


async def test_only_what_decides_rewards_stops_a_resume(spec, tmp_path):
    (tmp_path / "log").touch()
    options = {"policy": lambda episode: {}, "out": tmp_path / "run"}
    await library.run(Local(spec), episodes=1, **options)
    changed = Local(spec, shared="log", max_disk=9)
    await library.run(changed, episodes=2, reuse=False, **options)
    [cell] = json.loads((tmp_path / "run/run.json").read_text())["cells"]
    assert len(rows(tmp_path / "run")) == 2
    assert "env_vars" not in cell["settings"]
    with pytest.raises(UsageError, match="reuse was unset"):
        await library.run(Local(spec, reuse=True), episodes=3, **options)

    options |= {"penalty": -1, "out": tmp_path / "penalised"}
    await library.run(Local(spec), episodes=1, **options)
    with pytest.raises(UsageError, match="max_disk was unset and is now 9"):
        await library.run(changed, episodes=2, **options)


@pytest.mark.parametrize("setting", [machines.AS_IS, machines.DENIED])
def test_copies_are_mentioned_and_overlays_are_not(open_path, setting):
    with world(open_path, "Global", setting) as made:
        ran = made.run("add_up", 1, at_once=1)
        with made.serve() as host:
            http_get(f"{host.url}/health")  # which it answers once it has said all
            host.process.terminate()
            served = host.process.stderr.read()
    for said in ran.stderr, served:
        assert ("a copy of the env's folder" in said) is not machines.has_namespaces(setting)


def test_a_runs_last_resets_find_a_counting_envs_starts_distinct(open_path):
    with world(open_path, "ClassCounter") as made:
        cell = json.loads(made.run("submit", 12, "--json", at_once=4).stdout)
    assert (cell["distinct_starts"], cell["doubts"]) == (12, [])


def test_a_counting_env_that_ignores_listed_tasks_is_doubted(open_path):
    (open_path / "tasks.jsonl").write_text("".join(f'{{"seed": {n * 7}}}\n' for n in range(8)))
    with world(open_path, "ClassCounter") as made:
        ran = made.run("submit", 8, "--tasks", "tasks.jsonl", "--json", at_once=4)
    cell = json.loads(ran.stdout)
    assert [each["kind"] for each in cell["doubts"]] == ["ignored_tasks"]


@pytest.mark.parametrize(("reuse", "totals"), [(None, [1, 1]), (False, [1, 1]), (True, [1, 2])])
async def test_only_reuse_lets_an_episode_see_the_last(open_path, reuse, totals):
    seen = []
    with world(open_path, "RelativeFile") as made:
        async with Pool(made.folder, size=1, reuse=reuse) as pool:
            for _ in totals:
                async with pool.session() as session:
                    await session.reset()
                    seen.append((await session.step({"add": 1})).observation["total"])
    assert seen == totals
