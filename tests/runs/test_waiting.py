"""Runs against servers that are slow, late or away, and terminals that go."""

import asyncio
import os
import re
import signal
import subprocess
import sys

import anyio
import click
import pytest

from rollout import Pool, RetryPolicy, Timeouts, report, run, sweep
from rollout.cli.main import main
from rollout.cli.options import env_options
from rollout.runs.planning import POLICY_KEYS
from rollout.runs.sweep_file import ENV_KEYS, TOP_KEYS, plan_sweep
from rollout_envs.builtin.guess import Guess
from rollout_envs.builtin.server import serve
from tests.support import history, runs
from tests.support.processes import ROOT, Server, free_port, http_get, until
from tests.support.scripted import scripted


def from_table(**keys):
    tables = {"envs": {"e": {"url": "127.0.0.1:1", **keys}}, "policies": {"random": {}}}
    return plan_sweep(tables).envs[0].settings


async def test_cells_that_wait_on_each_other_past_acquire_all_finish():
    async def slow(episode):
        await anyio.sleep(0.25)
        return {"guess": 1}

    async with serve(Guess, max_sessions=1) as url:
        env = {"url": url, "acquire_timeout": 0.2, "max_steps": 1, "episodes": 1}
        result = await sweep({"envs": {"g": env}, "policies": dict.fromkeys("abcdef", slow)})
    assert [(cell.finished, cell.stopped) for cell in result.cells] == [(1, None)] * 6


@pytest.mark.parametrize("policy", ["best", Guess.policies["best"]])
async def test_the_wait_for_a_late_server_is_named_and_can_be_raised(policy):
    port = free_port()
    tables = {"episodes": 3, "policies": {"p": {"policy": policy}}}

    def play(seconds):
        env = {"url": f"127.0.0.1:{port}", "first_contact": seconds, "retry_max_backoff": 0.05}
        return asyncio.create_task(sweep(tables | {"envs": {"g": env}}))

    patient = play(60)
    assert "--first-contact, first_contact in a sweep" in (await play(0.3)).cells[0].stopped
    async with serve(Guess, port=port):
        assert (await patient).ok


async def test_an_outage_is_given_with_its_whole_length():
    port, began = free_port(), anyio.Event()

    async def policy(episode):
        began.set()
        await until(lambda: gone)
        return {}

    gone, retry = False, RetryPolicy(deadline=1.6, max_backoff=0.05)
    async with scripted(port=port):
        running = asyncio.create_task(run(f"127.0.0.1:{port}", policy, episodes=1, retry=retry))
        await began.wait()
    gone, since = True, anyio.current_time()
    stopped = (await running).cells[0].stopped
    said = int(re.search(r"no answer for (\d+) s.*--retry-deadline", stopped)[1])
    assert 3 <= said <= anyio.current_time() - since + 0.5  # the recovery's wait, and the restart's


def test_every_setting_of_a_pool_has_a_key_and_a_flag():
    keys = {f"{name}_timeout": 7 for name in Timeouts.model_fields if name != "keepalive"}
    keys |= {f"retry_{name}": 7 for name in RetryPolicy.model_fields if name != "first_contact"}
    keys |= dict.fromkeys(["keepalive", "first_contact", "max_handshakes", "max_reply_bytes"], 7)
    from_file = from_table(**keys)
    from_flags = []
    command = click.command()(env_options(pooled=True)(from_flags.append))
    command(
        ["127.0.0.1:1", *(f"--{key.replace('_', '-')}=7" for key in keys)], standalone_mode=False
    )
    for env in (from_file, *from_flags):
        values = [*dict(env.timeouts).values(), *dict(env.retry).values()]
        assert {*values, env.options.max_handshakes, env.links.max_reply_bytes} == {7}


def test_every_setting_that_a_message_names_exists():
    source = "".join(
        path.read_text()
        for folder in ("rollout", "envs", "transports")
        for path in (ROOT / folder).rglob("*.py")
    )
    named = set(re.findall(r'how_to_set\(\s*"(\w+)"', source))
    flags = {flag for each in main.get_command(None, "run").params for flag in each.opts}
    assert len(named) >= 6
    assert {f"--{key.replace('_', '-')}" for key in named} <= flags
    assert named <= {*ENV_KEYS, *TOP_KEYS, *POLICY_KEYS}


async def test_a_factory_that_fails_twice_costs_no_episode():
    with Server("tests.support.flaky_env:app") as server:
        async with Pool(server.url, size=1, reuse=False) as pool:
            episodes = await history.collect_all(pool, history.seeds(10))
        assert http_get(f"{server.url}/failures") == b"2"
    assert [(each.outcome, each.attempts) for each in episodes] == [("done", 1)] * 10


async def test_one_env_at_two_addresses_is_compared_once_it_has_one_name(tmp_path):
    async with serve(Guess) as url:
        places = {"best": url, "random": url.replace("127.0.0.1", "localhost")}
        for name in (None, "game"):
            for policy, address in places.items():
                result = await run(address, policy, episodes=30, out=tmp_path / policy, name=name)
            scores = report(*(tmp_path / policy for policy in places))
            apart = [note for note in scores.notes if "--name" in note and "localhost" in note]
            assert (len(apart), len(scores.comparisons)) == ((0, 1) if name else (1, 0))
        assert (await run(url, "best", episodes=30, out=tmp_path / "best")).cells[0].env == "game"
    assert (result.stats.resets, scores.comparisons[0].env) == (0, "game")


def test_a_run_in_which_most_fail_says_so(tmp_path):
    (tmp_path / "mine.py").write_text("def act(e):\n    return {'guess': 1 // (e.task_index == 0)}")
    done = runs.rollout("run", "--policy", "mine:act", "--episodes", 10, cwd=tmp_path)
    assert (done.returncode, "9 of 10 episodes are unknown" in done.stderr) == (1, True)


def test_a_run_goes_on_when_nobody_reads_stderr(tmp_path):
    (tmp_path / "mine.py").write_text("def act(e):\n    print('hm' * 99)\n    return {'guess': 1}")
    reading, writing = os.pipe()
    os.close(reading)
    command = [
        sys.executable,
        "-m",
        "rollout",
        "-v",
        "run",
        "--policy",
        "mine:act",
        "--chaos",
        "0.05",
    ]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=writing, text=True)
    os.close(writing)
    assert (done.returncode, "100 done" in done.stdout) == (0, True)


@pytest.mark.parametrize("module", ["click", "pydantic", "websockets", "aiohttp"])
def test_ctrl_c_while_the_command_loads_exits_130(module):
    program = (
        "import os, runpy, sys\n"
        f"hook = lambda event, what: what[:1] == ({module!r},) and event == 'import' "
        f"and os.kill(os.getpid(), {int(signal.SIGINT)})\n"
        "sys.addaudithook(hook); sys.argv[1:] = ['run']\n"
        "runpy.run_module('rollout', run_name='__main__')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False)


@pytest.mark.slow
def test_progress_names_the_task_that_holds_the_run_up():
    arguments = ["run", "builtin:wait", "--policy", "tests.support.runs:blocked", "--episodes", 3]
    with runs.started(*arguments, "--policy-timeout", 18, env={"HOLD_FROM": "2"}) as process:
        stderr = process.communicate(timeout=100)[1]
    assert re.search(r"2/3 .*task 2 has run for 1\d s", stderr)
    assert "no action within 18 s" in stderr


async def test_the_error_names_the_bound_that_ended_the_wait():
    retry = RetryPolicy(attempts=2, first_contact=60)
    [cell] = (await run(f"127.0.0.1:{free_port()}", "best", retry=retry)).cells
    assert "--retry-attempts" in cell.stopped
    asked = from_table(first_contact=600).retry
    assert min(asked.deadline, asked.attempts * asked.max_backoff / 2) >= 600
