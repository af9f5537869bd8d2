import asyncio
import json
import os
import pickle
import shlex
import signal
import subprocess
import sys
from contextlib import suppress

import anyio
import click
import psutil
import pytest
from click.testing import CliRunner

from rollout import Command, ConnectFailed, Docker, Endpoint, Pool, Timeouts, UsageError
from rollout.cli.options import env_options
from tests.support.history import APP, origin
from tests.support.processes import ROOT, until, wait_until

SUPPORT = ROOT / "tests" / "support"
SECRET = "hush-4c1d9e"


def health(folder, *mode):
    return [sys.executable, str(SUPPORT / "health_server.py"), str(folder), "{port}", *mode]


def started(folder):
    return [int(path.stem) for path in folder.glob("*.started")]


def running(pids):
    def runs(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    return list(filter(runs, pids))


async def all_stopped(folder):
    assert started(folder)
    await until(lambda: not running(started(folder)))


@pytest.fixture
def docker(tmp_path, monkeypatch):
    """Puts the stand-in on the PATH, and returns a reader of its calls."""
    program = tmp_path / "docker"
    script = shlex.join([sys.executable, str(SUPPORT / "fake_docker.py")])
    program.write_text(f'#!/bin/sh\nexec {script} "$@"\n')
    program.chmod(0o755)
    images = {
        "history": [sys.executable, "-m", "uvicorn", "--factory", APP, "--port", "{port}"],
        "health": health(tmp_path),
        "unready": health(tmp_path, "unready"),
    }
    (tmp_path / "images.json").write_text(json.dumps(images))
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_DOCKER_STATE", str(tmp_path))
    return lambda: list(map(json.loads, (tmp_path / "calls.jsonl").read_text().splitlines()))


async def test_replicas_let_a_real_one_slot_server_run_in_parallel(docker, tmp_path):
    variables = {"SLOTS": "1", "INNER_PORT": "7860", "API_KEY": SECRET}
    image = Docker("history", port=7860, env=variables, replicas=2, run_args=["--gpus", "all"])
    async with Pool(image, size=2) as pool, pool.sessions(2) as envs:
        firsts = await pool.gather_resets(envs, [{"seed": 1}, {"seed": 2}])
        assert [each.observation["chain"] for each in firsts] == [origin(1), origin(2)]
        containers = [int(path.read_text()) for path in tmp_path.glob("*.pid")]
        assert [psutil.Process(pid).environ()["API_KEY"] for pid in containers] == [SECRET] * 2
    await until(lambda: not running(containers))
    runs = [" ".join(call) for call in docker() if call[0] == "run"]
    assert all("--publish 127.0.0.1:" in run and run.endswith("--gpus all history") for run in runs)
    assert len(runs) == 2 and SECRET not in str(docker())


@pytest.mark.parametrize("target", ["docker:health", Endpoint("docker:health", max_sessions=1)])
async def test_an_image_can_be_named_as_an_address(docker, tmp_path, target):
    async with Pool(target, size=1):
        assert len(running(started(tmp_path))) == 2
    await all_stopped(tmp_path)
    assert [call[0] for call in docker()] == ["run", "rm"]


async def test_dockers_own_complaint_is_shown(docker):
    with pytest.raises(ConnectFailed, match=r"(?s)docker:typo: .*code 125.*no such image typo"):
        await Pool("docker:typo", size=1).__aenter__()


async def test_the_wrong_container_port_times_out_with_a_hint(docker, tmp_path):
    pool = Pool(Docker("health", port=80), size=1, timeouts=Timeouts(startup=1))
    with pytest.raises(ConnectFailed, match=r"within 1 s.*0\.0\.0\.0:80, or name the container's"):
        await pool.__aenter__()
    await until(lambda: not running(started(tmp_path)))
    assert docker()[-1][0] == "rm"


async def test_a_missing_program_is_a_usage_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="no docker program"):
        await Pool("docker:health", size=1).__aenter__()
    with pytest.raises(UsageError, match=r"cannot run it.*uvicron"):
        await Pool(Command("uvicron app:app"), size=1).__aenter__()


async def test_a_command_gets_its_port_in_a_variable_too():
    script = f"exec {shlex.quote(sys.executable)} -m rollout serve guess --port `printenv PORT`"
    async with Pool(Command(["sh", "-c", script]), size=1) as pool, pool.session() as env:
        assert (await env.reset(seed=1)).observation["low"] == 1


async def test_everything_starts_side_by_side_and_may_be_stopped_from_another_task(tmp_path):
    command = Command(health(tmp_path), replicas=2, env={"PEERS": 8})  # each waits for all
    pool = Pool([command, command], size=1)
    await asyncio.create_task(pool.__aenter__())
    assert len(running(started(tmp_path))) == 8
    await asyncio.create_task(pool.__aexit__())
    await all_stopped(tmp_path)


async def test_a_failed_start_shows_the_tail_and_stops_the_others(tmp_path):
    peers = {"PEERS": 4}
    targets = [Command(health(tmp_path, mode), env=peers) for mode in ("", "crash")]
    with pytest.raises(ConnectFailed, match="exited with code 1") as caught:
        await Pool(targets, size=1).__aenter__()
    assert str(caught.value).endswith("line 4999\nno GPU found")
    assert len(str(caught.value).splitlines()) == 21
    await all_stopped(tmp_path)


async def test_the_tail_holds_no_secret(tmp_path):
    command = Command(health(tmp_path, "foreign"), env={"API_KEY": SECRET, "COLOUR": "magenta"})
    with pytest.raises(ConnectFailed, match=r"(?s)no /health.*loading with \*\*\* magenta"):
        await Pool(command, size=1).__aenter__()


async def test_a_server_that_ignores_sigterm_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(Command, "grace", 0.2)
    async with Pool(Command(health(tmp_path, "stubborn")), size=1):
        pass
    await all_stopped(tmp_path)


async def test_a_server_that_died_meanwhile_is_reported(tmp_path, logs):
    async with Pool(Command(health(tmp_path)), size=1):
        (server,) = [p for p in psutil.Process().children() if p.pid in started(tmp_path)]
        server.kill()
        await until(lambda: not running([server.pid]))
    assert "server_had_exited" in logs.text and "loading with" in logs.text
    await all_stopped(tmp_path)


async def test_a_slow_start_is_reported_once_and_can_be_cancelled(tmp_path, logs):
    before = set(psutil.Process().children())
    async with anyio.create_task_group() as group:
        group.start_soon(Pool(Command(health(tmp_path, "unready"), replicas=2), size=1).__aenter__)
        await until(lambda: "waiting_for_server" in logs.text and len(started(tmp_path)) == 4)
        group.cancel_scope.cancel()
    assert logs.text.count("waiting_for_server") == 1
    assert set(psutil.Process().children()) <= before
    await all_stopped(tmp_path)


@pytest.mark.parametrize(
    ("kind", "how"),
    [("docker", signal.SIGINT), ("docker", signal.SIGKILL), ("command", signal.SIGKILL)],
)
def test_nothing_outlives_the_program(docker, tmp_path, kind, how):
    (tmp_path / "mine.py").write_text("def act(episode):\n    return {}\n")
    target = ["--command", shlex.join(health(tmp_path, "unready"))]
    command = [sys.executable, "-m", "rollout", "run", "--policy", "mine:act"]
    command += ["docker:unready"] if kind == "docker" else target
    with subprocess.Popen(command, cwd=tmp_path, process_group=0) as program:
        try:
            wait_until(lambda: len(started(tmp_path)) == 2 or program.poll() is not None)
        finally:
            os.killpg(program.pid, how)
    assert program.returncode == (130 if how == signal.SIGINT else -how)
    wait_until(lambda: not running(started(tmp_path)))


def test_launchers_are_picklable_and_show_no_secret():
    command = Command(f"/bin/serve --key {SECRET}", env={"KEY": SECRET}, token=SECRET)
    for launcher in (command, Docker("docker:acme/echo:1", env={"KEY": SECRET})):
        assert pickle.loads(pickle.dumps(launcher)).url == launcher.url
        assert SECRET not in repr(launcher) + repr(Pool(launcher, size=1))
    assert command.url.startswith("command:serve-")
    assert command.url == Command(["serve", "--key", SECRET]).url != Command("serve other").url


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: Command(""), "start with a program"),
        (lambda: Command(f"KEY={SECRET} serve"), "start with a program"),
        (lambda: Command("serve 'app"), "quotes"),
        (lambda: Command("serve", replicas=0), "replicas"),
        (lambda: Command("serve", env={f"KEY={SECRET}": ""}), "bad name"),
        (lambda: Command("serve", env={"KEY": None}), "is None"),
        (lambda: Docker("echo", port=70000), "port"),
        (lambda: Docker("echo", env={"DOCKER_HOST": "elsewhere"}), "run_args"),
    ],
)
def test_bad_arguments_are_refused(make, said):
    with pytest.raises(UsageError, match=said) as caught:
        make()
    assert SECRET not in str(caught.value)


def parsed(*arguments):
    found = []
    command = click.command()(env_options()(found.append))
    CliRunner().invoke(command, arguments, catch_exceptions=False)
    return found[0]


async def test_the_flags_reach_docker(docker, tmp_path, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)
    flags = "--replicas 2 --container-port 81 --env-var INNER_PORT=81 --env-var API_KEY"
    options = parsed("docker:health", *flags.split(), "--docker-arg=--gpus=all")
    async with Pool(options.targets, size=1):
        await until(lambda: len(started(tmp_path)) == 4)
        seen = [psutil.Process(pid).environ()["API_KEY"] for pid in started(tmp_path)]
    assert seen == [SECRET] * 4 and "--gpus=all" in docker()[0]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("127.0.0.1:1 --replicas 2", "--replicas needs docker:IMAGE or --command"),
        ("--command serve --container-port 80", "--container-port needs docker:IMAGE"),
        ("--command python app.py", "in quotes"),
        ("docker:echo --env-var NOT_SET_ANYWHERE", "unset"),
    ],
)
def test_flags_that_do_not_fit_are_refused(arguments, said):
    with pytest.raises(UsageError, match=said):
        parsed(*arguments.split())


@pytest.mark.parametrize("option", [["--api-key", SECRET], [f"--token={SECRET}"]])
async def test_the_tail_holds_no_secret_from_the_arguments(option):
    command = Command([sys.executable, "-c", "import sys; sys.exit(str(sys.argv))", *option])
    with pytest.raises(ConnectFailed, match=r"\*\*\*") as caught:
        await Pool(command, size=1).__aenter__()
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("kind", ["docker", "command"])
def test_a_launcher_is_refused_on_windows(docker, tmp_path, monkeypatch, kind):
    monkeypatch.delattr(os, "killpg")
    monkeypatch.delattr(os, "fork")
    with pytest.raises(UsageError, match=r"Windows.*start the server yourself"):
        Pool("docker:health" if kind == "docker" else Command(health(tmp_path)), size=1)
