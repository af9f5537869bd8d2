"""A harness and a model's replicas in every job: flags, sweeps, names, resumes and signals."""

import json
import shlex
import signal
import sys
from functools import partial
from pathlib import Path

import anyio
import click
import pytest

import rollout
from rollout import Harness, ModelPolicy, UsageError, run, sweep
from rollout.cli.flags import flags_of
from rollout.options import ModelOptions
from tests.support import history, plain_agent, runs
from tests.support.agent_runs import started_in
from tests.support.chat_server import chat_server, halving
from tests.support.plain_agent import play
from tests.support.processes import wait_until

NOWHERE = "http://127.0.0.1:1/v1"
MODEL = {"model": "m", "base_url": NOWHERE}
FLAGS = ["--model", "m", "--base-url", NOWHERE]
PYTHON = shlex.join([sys.executable, "-S"])

AGENT = Path(plain_agent.__file__).read_text(encoding="utf-8")


async def halve(context):
    while not context.done:
        await context.step(
            {"guess": (context.observation["low"] + context.observation["high"]) // 2}
        )


async def command(*arguments, **options):
    """The command, while this loop serves its model."""
    return await anyio.to_thread.run_sync(partial(runs.rollout, *arguments, **options))


def settings_in(directory):
    return json.loads((directory / "run.json").read_text())["cells"][0]["settings"]


async def test_flags_play_resume_replay_and_rescore_an_agent_in_a_file(tmp_path):
    (file := tmp_path / "agents/mine.py").parent.mkdir()
    file.write_text(AGENT)
    here = partial(command, cwd=tmp_path)
    async with chat_server(halving) as one, chat_server(halving) as two:
        flags = ["run", "--harness", "agents/mine.py:play", "--model", "m", "--out", "a", "--json"]
        flags += ["--base-url", one.url, "--base-url", two.url, "--price", "input=1e6, output=0"]
        result = json.loads((await here(*flags, "--episodes", 4)).stdout)
        assert (result["policy"], result["mean_reward"]) == ("m under agents/mine.py:play", 1)
        assert one.bodies and two.bodies
        assert result["cost"] == 10 * (asked := len(one.bodies) + len(two.bodies))
        assert (await here("replay", "a", "--out", "b")).returncode == 0
        assert (await here("rescore", "a", "--score", "last", "--out", "c")).returncode == 0
        assert len(one.bodies) + len(two.bodies) == asked
        for kept in ("b", "c"):
            for key in ("answer", "turns", "messages"):
                was, now = ([row[key] for row in runs.rows(tmp_path / it)] for it in ("a", kept))
                assert was == now
        file.write_text(AGENT.replace("Guess.", "Think."))
        assert "its code has changed" in (await here(*flags, "--episodes", 5)).stderr
        file.write_text(f"# A comment.\n{AGENT}")
        assert json.loads((await here(*flags, "--episodes", 5)).stdout)["resumed"] == 4


async def test_a_score_that_needs_a_missing_answer_is_still_unknown_later(tmp_path, monkeypatch):
    async def lingering(context):
        await halve(context)
        await anyio.sleep_forever()

    monkeypatch.setattr("rollout.agents.harness.attempt.SECONDS_AFTER_THE_END", 0.1)
    await run("builtin:guess", Harness(lingering, **MODEL), episodes=1, out=tmp_path / "a")
    (tmp_path / "mine.py").write_text("def score(episode):\n    return episode.answer == 'x'\n")
    for job in ("replay", "rescore"):
        await command(job, "a", "--score", "mine:score", "--out", job, cwd=tmp_path)
        [row] = runs.rows(tmp_path / job)
        assert row["reward"] is None and "before it gave its answer" in row["error"]


async def test_a_sweep_compares_agents_and_models():
    async with chat_server(halving) as server:
        served = {"base_url": [server.url], "harness": play}
        tables = {
            "episodes": 1,
            "envs": {"g": "builtin:guess"},
            "policies": {name: {"model": name, **served} for name in "ab"} | {"best": {}},
            "grid": {"args": {"note": ["x", "y"]}},
        }
        result = await sweep(tables)
    assert result.ok and len(result.cells) == 5
    asked = {(body["model"], body["messages"][0]["content"]) for body in server.bodies}
    assert asked == {(model, note) for model in "ab" for note in "xy"}


def test_a_grid_of_commands_finds_them_beside_the_sweep_file(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.sh").write_text(f"echo {name}")
    (tmp_path / "s.toml").write_text(
        f'episodes = 1\nenvs.g = "builtin:guess"\ngrid.harness_command = ["sh a.sh", "sh b.sh"]\n'
        f'[policies.m]\nmodel = "m"\nbase_url = "{NOWHERE}"\n'
    )
    arguments = ["sweep", tmp_path / "s.toml", "--out", out := tmp_path / "out"]
    assert 'g/m/harness_command="sh b.sh"' in runs.rollout(*arguments, "--dry-run").stdout
    assert not out.exists()
    runs.rollout(*arguments)
    assert [row["answer"] for row in runs.rows(out)] == ["a", "b"]


async def test_every_job_takes_a_harness(tmp_path):
    async with chat_server(halving) as server:
        harness = Harness(play, "m", base_url=server.url)
        async with rollout.Pool("builtin:guess", size=2) as pool:
            [collected] = await history.collect_all(pool, [{"seed": 1}], harness)
        tables = {"envs": {"g": "builtin:guess"}, "policies": {"h": harness}, "episodes": 1}
        swept = await sweep(tables)
        checked = await rollout.check("builtin:guess", policy=harness, max_sessions=2)
        asked = len(server.bodies)
        loaded = await rollout.load(
            "builtin:guess", policy=harness, sessions=2, burst=True, steps=2
        )
    assert (collected.reward, collected.answer, swept.cells[0].mean_reward) == (1, "Guess.", 1)
    assert checked.problem is None and loaded.passed and len(server.bodies) > asked


async def test_an_object_and_a_table_are_one_run_and_another_agent_is_not(tmp_path):
    await run(policy=Harness(halve, **MODEL), episodes=1, out=tmp_path)
    result = await run(policy={"harness": f"{__name__}:halve", **MODEL}, episodes=2, out=tmp_path)
    assert (result.ok, result.cells[0].resumed) == (True, 1)
    for other in (Harness(play, **MODEL), Harness("true", **MODEL), MODEL):
        with pytest.raises(UsageError, match="harness was"):
            await run(policy=other, episodes=3, out=tmp_path, moved=True, accept_changes=True)


@pytest.mark.parametrize(
    ("line", "edited"),
    [
        (f"{PYTHON} agent.py --log=log.txt", "agent.py"),
        (f"{PYTHON} agent.py", "helper.py"),
        (f"{PYTHON} -m agent", "agent.py"),
        (f"{PYTHON} -m package", "package/__main__.py"),
        ("sh agent.sh", "agent.sh"),
        ("./agent", "agent"),
    ],
)
async def test_a_resume_notices_an_edit_of_a_commands_script(line, edited, tmp_path):
    (tmp_path / "package").mkdir()
    files = dict.fromkeys(["helper.py", "package/__main__.py"], "print(111)")
    files |= dict.fromkeys(["agent", "agent.sh"], "#!/bin/sh\necho 111")
    files["agent.py"] = "if __name__ == '__main__':\n    import helper\n    print(111)"
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "agent").chmod(0o755)
    (log := tmp_path / "log.txt").touch()
    again = partial(run, policy=Harness(line, relative_to=tmp_path, **MODEL), out=tmp_path / "out")
    await again(episodes=1)
    log.write_text("A file that is no script may change.")
    assert (await again(episodes=1)).cells[0].resumed == 1
    (tmp_path / edited).write_text(files[edited].replace("111", "222"))
    with pytest.raises(UsageError, match=f"code has changed .*{edited.split('/')[-1]}"):
        await again(episodes=2)


def test_a_commands_secret_is_neither_shown_nor_stored_and_may_be_replaced(tmp_path):
    (tmp_path / "a.sh").write_text('echo "$@" >&2; [ -e "$1" ] && echo "$@"')

    def play_with(key, stop, *more):
        line = f"sh a.sh {tmp_path}/mended --api-key {key} --stop-token {stop}"
        flags = ["--harness-command", line, *FLAGS, "--episodes", 1, "--out", "out", *more]
        done = runs.rollout("run", *flags, cwd=tmp_path)
        stored = [each.read_text() for each in (tmp_path / "out").iterdir() if each.is_file()]
        assert "hunter" not in "".join([done.stdout, done.stderr, *stored])
        return done.stderr, runs.rows(tmp_path / "out")[0]["outcome"]

    assert play_with("hunter111", "END")[1] == "policy_error"
    assert "--api-key '***'" in settings_in(tmp_path / "out")["harness_command"]
    (tmp_path / "mended").touch()
    assert play_with("hunter222", "END", "--retry-failed")[1] == "truncated"
    assert "cannot resume" not in play_with("hunter333", "END")[0]
    assert "masked_arguments was" in play_with("hunter333", "STOP")[0]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_agent_outlives_the_command(how, tmp_path):
    line = f"sh -c 'setsid sleep 600 & echo >> {tmp_path}/began; sleep 600'"
    flags = ["--harness-command", line, *FLAGS, "--episodes", 2, "--out", tmp_path / "out"]
    (tmp_path / "began").touch()
    with runs.started("run", *flags, env={"TMPDIR": str(tmp_path)}) as process:
        wait_until(lambda: (tmp_path / "began").stat().st_size == 2)
        assert len(started_in(tmp_path)) > 4
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    wait_until(lambda: not started_in(tmp_path))
    assert runs.rows(tmp_path / "out") == []


@pytest.mark.parametrize(
    "make",
    [
        lambda urls: {"model": "m", "base_url": urls},
        lambda urls: ModelPolicy("m", base_url=urls),
        lambda urls: Harness(play, "m", base_url=urls),
    ],
)
async def test_replicas_may_be_reordered_and_with_moved_added_or_removed(make, tmp_path):
    async def resumed(urls, episodes, **more):
        result = await run(policy=make(urls), episodes=episodes, out=tmp_path, **more)
        return result.ok and result.cells[0].resumed == episodes - 1

    async with chat_server(halving) as one, chat_server(halving) as two:
        assert await resumed(one.url, 1) and await resumed([one.url], 2)
        with pytest.raises(UsageError, match="add --moved"):
            await resumed([one.url, two.url], 3)
        assert await resumed([one.url, two.url], 3, moved=True)
        assert await resumed([two.url, one.url], 4)
        assert await resumed([two.url], 5, moved=True)
        with pytest.raises(UsageError, match="cannot resume"):
            await run(policy=ModelPolicy("other", base_url=two.url), out=tmp_path, moved=True)


@pytest.mark.parametrize(
    ("table", "grid", "message"),
    [
        ({"harness": halve}, {}, "a harness needs the model"),
        ({"harness": halve, "harness_command": "a", **MODEL}, {}, "choose one"),
        ({"harness": halve, "policy": "best", **MODEL}, {}, "takes the place of a policy"),
        ({"harness": "python agent.py", **MODEL}, {}, "give a program as --harness-command"),
        ({"harness": "nowhere.py:play", **MODEL}, {}, "cannot load"),
        ({"harness": lambda: None, **MODEL}, {}, "cannot be called with a context"),
        ({"harness": Harness(halve, **MODEL), **MODEL}, {}, "as the policy"),
        ({"harness_command": "", **MODEL}, {}, "starts with a program"),
        ({"harness_command": "a", "args": {"b": 1}, **MODEL}, {}, "args are for a function"),
        ({"agent_timeout": 1, **MODEL}, {}, "a harness's setting"),
        (MODEL, {"base_url": [NOWHERE]}, "list its replicas"),
        (MODEL, {"harness_command": ["a --api-key b"]}, "pass it in a variable"),
        ({"policy": "best"}, {"harness": ["a:b"]}, "no policy takes grid.harness"),
    ],
)
async def test_a_wrong_combination_is_explained(table, grid, message):
    with pytest.raises(UsageError, match=message):
        await sweep({"envs": {"g": "builtin:guess"}, "policies": {"p": table}, "grid": grid})


def test_only_a_model_has_a_prompt_to_show():
    done = runs.rollout("run", "--harness-command", "true", *FLAGS, "--show-prompt")
    assert done.returncode == 2 and "writes its own prompts" in done.stderr


def test_a_price_is_pairs_or_json():
    def read(text):
        seen = []
        flags = flags_of(ModelOptions, "given")(lambda given: seen.append(given["price"]))
        click.command()(flags)(["--price", text], standalone_mode=False)
        return seen[0]

    assert read("input=1.5,output=2") == read('{"input": 1.5, "output": 2}')
    for bad in ("1.5", "input=1,5,output=2", "input=$1", "input=1,input=2"):
        with pytest.raises(UsageError, match=r"write --price input=1\.25"):
            read(bad)


async def test_a_judge_takes_replicas_a_price_and_limits_from_its_flag():
    async with chat_server(lambda body: '{"score": 1}') as one:
        judge = {"model": "j", "base_url": [one.url, NOWHERE], "rubric": "Be fair.", "api": "chat"}
        judge |= {"price": {"input": 1e5, "output": 0}, "max_cost": 1000}
        judge |= {"requests_per_minute": 6000, "tokens_per_minute": 10**7}
        done = await command("run", "--episodes", 3, "--score", json.dumps(judge), "--json")
    assert json.loads(done.stdout)["cost"] == pytest.approx(3) and len(one.bodies) == 3
