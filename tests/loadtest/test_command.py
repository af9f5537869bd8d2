import csv
import json
import signal
import subprocess
import sys

import anyio
import pytest

from tests.support import forks
from tests.support.load_server import brittle
from tests.support.processes import until

LOAD = ["-m", "rollout", "load"]
GO = ["--action", '{"go": 1}']


async def run(*arguments, files=None, cwd=None):
    limited = ["sh", "-c", f'ulimit {files} && exec "$@"', "sh", sys.executable]
    python = limited if files else forks.python()
    done = await anyio.run_process([*python, *LOAD, *map(str, arguments)], check=False, cwd=cwd)
    assert b"Traceback" not in done.stderr
    return done.returncode, done.stdout.decode(), " ".join(done.stderr.decode().split())


async def test_json_csv_and_page_agree(tmp_path):
    table, page = tmp_path / "new" / "load.csv", tmp_path / "load.html"
    async with brittle(5, script={2: "drop"}) as server:
        options = ["--sessions", "1, 8", "--burst", "--json", "--csv", table, "--html", page]
        code, out, _ = await run(server.url, *GO, *options)
    result = json.loads(out)
    counts = ["sessions", "succeeded", "refused", "failed"]
    assert (code, result["capacity"]) == (1, None)
    assert result["breaches"] == ["1 session: no episode succeeded"]
    assert [[level[key] for key in counts] for level in result["levels"]] == [
        [1, 0, 0, 1],
        [8, 5, 3, 0],
    ]
    with table.open() as file:
        first, second = csv.DictReader(file)
    assert ([second[key] for key in counts], first["close_1006"]) == (["8", "5", "3", "0"], "1")
    for phase in ("connect", "reset", "step", "episode"):
        timed = result["levels"][1][phase]
        assert 0 < timed["p50"] <= timed["p95"] <= timed["p99"] == float(second[f"{phase}_p99"])
    assert "dropped 1006" in page.read_text()


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        (["--sessions=8"], 0, "3 of 8 episodes (37.5%) did not succeed"),
        (["--sessions=5", "--threshold", "error_rate<1%"], 0, "All thresholds were met"),
        (["--sessions=8", "--threshold", "error_rate<1%"], 1, "error_rate<1% (was 37.5%)"),
        (["--threshold", "step.p99<0.001ms"], 1, "Not met: 1 session: step.p99<0.001ms"),
        (["--expect-hosts=2"], 1, "hosts>=2 (not measured)"),
        (["--find-capacity"], 0, "Capacity: 5 sessions. Above that, the server refused sessions."),
    ],
)
async def test_thresholds_set_the_exit_code(options, code, said):
    async with brittle(5) as server:
        found, out, _ = await run(server.url, *GO, "--burst", *options)
    assert found == code
    assert said in out


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
async def test_ctrl_c_reports_what_was_measured(tmp_path, how):
    async with brittle() as server:
        options = ["--sessions=4", "--duration=600", "--json", f"--html={tmp_path / 'page.html'}"]
        command = [sys.executable, *LOAD, server.url, *GO, *options]
        async with await anyio.open_process(command, stderr=subprocess.DEVNULL) as process:
            await until(lambda: server.connections > 21)
            process.send_signal(how)
            result = json.loads(b"".join([chunk async for chunk in process.stdout]))
        await until(lambda: server.open == 0)
    (level,) = result["levels"]
    assert (process.returncode, result["interrupted"], level["stopped"]) == (
        130,
        True,
        "interrupted",
    )
    assert level["succeeded"] >= 16
    assert level["failed"] == 0
    assert "Interrupted" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--sessions", "1,000"], "write 1000"),
        (["--sessions", "many"], "like 8,16,32"),
        (["--think", "1-2"], "a range like 0.5..2"),
        (["--action", "{go: 1}"], "--action is not JSON"),
        (["--csv", f"{__file__}/load.csv"], "not a writable folder"),
        (["--csv", "same", "--html", "same"], "the same file"),
    ],
)
async def test_bad_usage_sends_nothing(tmp_path, options, complaint):
    async with brittle() as server:
        code, out, err = await run(server.url, *GO, *options, cwd=tmp_path)
    assert (code, out, server.connections) == (2, "", 0)
    assert complaint in err


async def test_a_gate_on_a_file_of_tasks_and_a_check_of_ones_own(tmp_path):
    (tmp_path / "tasks.csv").write_text("seed,answer\n1,a\n2,b\n")
    (tmp_path / "mine.py").write_text(
        "print('hi')\ndef unpaid(reply):\n    return not reply.reward\n"
    )
    options = ["--tasks=tasks.csv", "--meta=answer", "--think=0..0.01", "--steps=1", "--sessions=4"]
    options += ["--check=mine:unpaid", "--threshold=check_failure_rate.unpaid<10%", "--burst"]
    async with brittle(script={1: {"reward": 1.0}}) as server:
        code, out, _ = await run(server.url, *GO, *options, "--json", "--csv=out.csv", cwd=tmp_path)
    breach = "4 sessions: check_failure_rate.unpaid<10% (was 25.0%)"
    assert (code, json.loads(out)["breaches"]) == (1, [breach])
    resets = [each["data"] for each in server.requests if each["type"] == "reset"]
    assert sorted(resets, key=str) == [{"seed": 1}] * 2 + [{"seed": 2}] * 2
    with (tmp_path / "out.csv").open() as file:
        assert next(csv.DictReader(file))["check_unpaid_failed"] == "1"


async def test_the_open_file_limit_is_raised_or_explained():
    async with brittle() as server:
        burst = [server.url, *GO, "--steps=1", "--burst", "--json"]
        raised = await run(*burst, "--sessions=150", files="-Sn 100")
        fixed = await run(*burst, "--sessions=1,150", files="-n 100")
        search = await run(*burst, "--find-capacity", files="-n 100")
    assert json.loads(raised[1])["levels"][0]["succeeded"] == 150
    assert (fixed[0], "ulimit" in fixed[2]) == (2, True)
    assert [json.loads(search[1])[key] for key in ("capacity", "gave_way")] == [32, "generator"]


async def test_a_servers_words_cannot_drive_the_terminal():
    async with brittle(0, "error", host="\x1b[2J[red]boo") as server:
        _, out, _ = await run(server.url, *GO, "--burst")
    assert "\x1b" not in out
    assert "[red]boo" in out


async def test_what_a_policy_prints_stays_out_of_the_json(tmp_path):
    (tmp_path / "loud.py").write_text("def act(episode):\n    print('thinking')\n    return {}\n")
    options = ["--policy", "loud:act", "--sessions", 1, "--burst", "--json"]
    code, out, err = await run("builtin:wait", *options, cwd=tmp_path)
    assert (code, json.loads(out)["levels"][0]["succeeded"], "thinking" in err) == (0, 1, True)


BOTH_WAYS = """
from fastapi import FastAPI
from tests.support.load_env import app as openenv_app

app = FastAPI()
app.router.routes += [each for each in openenv_app().routes if each.path == "/ws"]
app.post("/reset")(lambda: {"observation": {"hostname": "own routes"}})
app.post("/step")(lambda: {"observation": {}, "reward": 0, "done": True})
"""


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_a_local_envs_host_is_given_the_transport(tmp_path, transport):
    (tmp_path / "app.py").write_text(BOTH_WAYS)
    options = ["--burst", "--steps=0", "--json", "--transport", transport]
    code, out, _ = await run(tmp_path / "app.py:app", *options)
    assert (code, "own routes" in out) == (0, transport == "http")
