"""What is left when a host ends, and what bad input does to the episodes beside it."""

import signal

import psutil
import pytest

from rollout import Pool
from tests.support import runs
from tests.support.hosts import is_running
from tests.support.processes import until, wait_until
from tests.support.world_envs import numbers_of
from tests.support.worlds import POLICIES, slow_in_other_settings, world


@slow_in_other_settings
async def test_children_in_sessions_of_their_own_end_with_their_episode(open_path, setting):
    with world(open_path, "Troublemaker", setting) as made, made.serve() as host:
        async with Pool(host.url, size=2) as pool, pool.sessions(2) as [env, neighbour]:
            await pool.gather_resets([env, neighbour])
            steps = await pool.gather_steps([env, neighbour], [{"spawn": True}] * 2)
            ended, going_on = (each.observation["children"] for each in steps)
            await env.reset()
            await until(lambda: not any(map(is_running, ended)), 20)
            assert all(map(is_running, going_on))
        await until(lambda: not any(map(is_running, going_on)), 20)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@slow_in_other_settings
async def test_a_killed_host_leaves_no_process_and_no_file(open_path, setting, how):
    with world(open_path, "Troublemaker", setting) as made, made.serve() as host:
        async with Pool(host.url, size=3) as pool, pool.sessions(2) as envs:
            await pool.gather_resets(envs)
            await pool.gather_steps(envs, [{"add": 1}] * 2)
            async with envs[0].fork(1) as forks:
                steps = await pool.gather_steps([*envs, *forks], [{"spawn": True}] * 3)
                processes = psutil.Process(host.process.pid).children(recursive=True)
                processes += [pid for each in steps for pid in each.observation["children"]]
                host.process.send_signal(how)
                await until(lambda: not any(map(is_running, processes)), 20)


@slow_in_other_settings
def test_a_killed_run_leaves_no_process_and_no_file(open_path, setting):
    with world(open_path, "LiveSubprocess", setting) as made:
        command = ("run", "./env", "--policy", f"{POLICIES}:add_up", "--episodes", 100_000)
        command += ("--concurrency", 4, "--out", made.out)
        with runs.started(*command, cwd=open_path, env=made.variables, python=made.python) as run:
            wait_until(lambda: runs.stored(made.out).count(b"\n") > 4)
            processes = psutil.Process(run.pid).children(recursive=True)
            run.kill()
            wait_until(lambda: not any(map(is_running, processes)), 20)


@slow_in_other_settings
def test_an_episode_that_fills_its_disk_fails_alone(open_path, setting):
    with world(open_path, "Troublemaker", setting) as made:
        ran = made.run("every_third_fills", 9, "--max-disk", 4, at_once=6)
        rows = runs.rows(made.out)
    meant = [sum(numbers_of(index)) if index % 3 else None for index in range(9)]
    assert [row["reward"] for row in rows] == meant
    assert all("--max-disk" in str(row["error"]) for row in rows[::3])
    assert ran.returncode == 1


@pytest.mark.parametrize("command", ["run", "serve"])
def test_a_shared_path_that_is_missing_is_named_and_not_made(open_path, command):
    with world(open_path, "Logging") as made:
        flags = ("--policy", f"{POLICIES}:add_up") if command == "run" else ("--port", 0)
        ran = made.command(command, "./env", *flags, "--share", "env/cache")
    assert ran.returncode == 2 and "cannot share env/cache" in ran.stderr
