import asyncio
import pickle
import sys
from collections import Counter
from contextlib import asynccontextmanager, nullcontext

import anyio
import pytest

from rollout import UsageError, run, sweep
from rollout.episodes.backend import Backend, Cluster
from rollout.pool.pool import Pool
from rollout.runs.sweep_file import plan_sweep
from rollout.store.reader import read_manifest
from rollout.store.rows import to_episode, to_row
from tests.support import history
from tests.support.chat_server import chat_server, halving
from tests.support.processes import ROOT, free_port, until
from tests.support.runs import adding, broken, rows

CLEAN = """episodes = 3

[envs."jeu à deviner"]
url = "builtin:guess"
tasks = "tâches.jsonl"

[policies.best]

[policies."無作為"]
policy = "random"
"""
GUESS = '[envs.g]\nurl = "builtin:guess"\n'
BEST = "[policies.best]\n"


def means(result):
    return {cell.id: cell.mean_reward for cell in result.cells}


async def test_every_policy_gets_the_same_tasks_and_the_grid_points_that_concern_it(
    openenv_url, tmp_path
):
    tables = {
        "episodes": 3,
        "samples": 2,
        "envs": {"wide": openenv_url, "narrow": {"url": f"{openenv_url}/slots3", "first_seed": 7}},
        "policies": {"chain": history.policy, "fixed": {"policy": adding, "envs": ["wide"]}},
        "grid": {"reset": {"length": [2]}, "args.add": [1, 5]},
    }
    result = await sweep(tables, out=tmp_path)
    seeds = {
        "wide/chain/reset.length=2": (0, 1, 2),
        "wide/fixed/args.add=1,reset.length=2": (0, 1, 2),
        "wide/fixed/args.add=5,reset.length=2": (0, 1, 2),
        "narrow/chain/reset.length=2": (7, 8, 9),
    }
    assert [cell.id for cell in result.cells] == list(seeds)
    for cell, expected in seeds.items():
        own = [row for row in rows(tmp_path) if row["cell"] == cell]
        assert [row["task"] for row in own] == [
            {"seed": seed, "length": 2} for seed in expected for _ in range(2)
        ]
        if "add=5" in cell:
            assert {row["steps"][-1]["observation"]["total"] for row in own} == {10}


async def test_a_slow_cell_holds_only_its_share_until_the_others_are_done():
    waiting, most_while_shared, quick_left, go = 0, 0, 40, anyio.Event()

    async def slow(episode):
        nonlocal waiting
        waiting += 1
        await go.wait()
        return {"guess": 1}

    async def quick(episode):
        nonlocal most_while_shared, quick_left
        quick_left -= 1
        if quick_left >= 4:  # some of its episodes have yet to start
            most_while_shared = max(most_while_shared, waiting)
        return {"guess": 1}

    tables = {"episodes": 40, "max_steps": 1, "concurrency": 8, "envs": {"g": "builtin:guess"}}
    async with anyio.create_task_group() as group:
        group.start_soon(sweep, tables | {"policies": {"slow": slow, "quick": quick}})
        await until(lambda: (quick_left, waiting) == (0, 8))
        go.set()
    assert most_while_shared == 4


async def test_a_broken_cell_or_env_stops_alone():
    async def cancelling(episode):
        raise asyncio.CancelledError

    envs = {"up": "builtin:guess", "down": f"127.0.0.1:{free_port()}"}
    envs["dead"] = {"command": [sys.executable, "-c", "raise SystemExit('no GPU')"]}
    policies = {"best": "best", "broken": broken, "cancelling": cancelling}
    result = await sweep({"episodes": 200, "concurrency": 9, "envs": envs, "policies": policies})
    cells = {cell.id: cell for cell in result.cells}
    assert (cells["up/best"].outcomes, cells["up/best"].ok) == ({"done": 200}, True)
    assert "50 policy_error" in cells["up/broken"].stopped
    assert cells["up/broken"].finished < 60
    assert "CancelledError" in cells["up/cancelling"].stopped
    assert "cannot connect" in cells["down/best"].stopped
    assert "no GPU" in cells["dead/best"].stopped
    assert not result.ok


async def test_a_models_limit_holds_across_its_cells_and_only_models_get_its_grid():
    busy, seen = 0, Counter()

    async def answer(body):
        nonlocal busy
        busy += 1
        seen[busy] += 1
        await anyio.sleep(0.005)
        busy -= 1
        return halving(body)

    async with chat_server(answer) as server:
        model = {"model": "m", "base_url": server.url, "concurrency": 2}
        tables = {"episodes": 4, "envs": {"a": "builtin:guess", "b": "builtin:guess"}}
        tables |= {"policies": {"m": model, "best": "best"}, "grid": {"temperature": [0, 0.7]}}
        result = await sweep(tables)
    names = ["m/temperature=0", "m/temperature=0.7", "best"]
    assert means(result) == {f"{env}/{name}": 1 for env in "ab" for name in names}
    assert {body["temperature"] for body in server.bodies} == {0, 0.7}
    assert max(seen) == 2


async def test_cells_can_be_added_and_left_out_but_not_changed(tmp_path):
    def tables(**policies):
        return {"episodes": 5, "envs": {"g": "builtin:guess"}, "policies": policies}

    await sweep(tables(a="best"), out=tmp_path)
    assert (await sweep(tables(b="random"), out=tmp_path)).stats.resets == 5
    assert {cell.id for cell in read_manifest(tmp_path).cells} == {"g/a", "g/b"}
    assert (await sweep(tables(a="best", b="random"), out=tmp_path)).stats.resets == 0
    with pytest.raises(UsageError, match=r'\(g/a\): policy was "best"'):
        await sweep(tables(a="random"), out=tmp_path)
    with pytest.raises(UsageError, match="holds a sweep"):
        await run(out=tmp_path)


async def test_a_dry_run_counts_what_is_missing_and_writes_nothing(tmp_path):
    tables = {"episodes": 5, "envs": {"g": "builtin:guess"}, "policies": {"best": {}}}
    [cell] = (await sweep(tables, out=tmp_path / "out", dry_run=True)).cells
    assert (cell.planned, cell.finished, list(tmp_path.iterdir())) == (5, 0, [])
    await sweep(tables, out=tmp_path)
    [cell] = (await sweep(tables | {"samples": 3}, out=tmp_path, dry_run=True)).cells
    assert (cell.planned, cell.finished, len(rows(tmp_path))) == (15, 5, 5)


async def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path):
    (tmp_path / "tâches.jsonl").write_text('{"seed": 4}\n{"seed": 9}\n')
    (tmp_path / "clean.toml").write_bytes(CLEAN.encode())
    (tmp_path / "saved.toml").write_bytes(("\ufeff" + CLEAN.replace("\n", "\r\n\r\n")).encode())
    for name in ("clean", "saved"):
        await sweep(tmp_path / f"{name}.toml", out=tmp_path / name)
    assert rows(tmp_path / "saved") == rows(tmp_path / "clean")
    assert Counter(row["cell"] for row in rows(tmp_path / "saved")) == {
        "jeu à deviner/best": 2,
        "jeu à deviner/無作為": 2,
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sampels = 2\n" + GUESS + BEST, r"unknown key sampels \(did you mean samples"),
        (GUESS + 'adaptor = "x"\n' + BEST, r"envs.g.adaptor \(did you mean adapter"),
        (GUESS + BEST + "temprature = 1\n", r"policies.best.temprature \(did you mean temperat"),
        (GUESS + BEST + "samples = 2\n", "policies.best.samples .*top of the file"),
        (GUESS + "[policy.best]\n", "did you mean policies"),
        (GUESS + BEST + "[grid]\nmax_step = [1]\n", r"grid.max_step \(did you mean max_steps"),
        (GUESS + BEST + "[grid]\nmax_steps = 1\n", "grid.max_steps is a list"),
        (GUESS + BEST + "[grid]\nmax_steps = [0]\n", "grid: max_steps"),
        (GUESS + BEST + "[grid]\nmax_steps = [1, 1]\n", "repeated value"),
        (GUESS + BEST + "[grid]\nargs.depth = [1]\n", "no policy takes grid.args.depth"),
        (GUESS + BEST + "[grid]\n" + "".join(f"reset.k{n}=[1,2]\n" for n in range(60)), "1,000"),
        (GUESS + "\nsamples = \n" + BEST, "not TOML.*line 4"),
        ('samples = "2"\n' + GUESS + BEST, "samples is '2'; use a whole number"),
        (GUESS, r"\[policies.NAME\]"),
        ('[[envs]]\nurl = "builtin:guess"\n' + BEST, r"\[envs.NAME\]"),
        ("[envs.g]\n" + BEST, "envs.g: give either a url or a command"),
        (GUESS + "replicas = 2\n" + BEST, "envs.g: replicas needs"),
        (GUESS + 'tasks = "nowhere"\n' + BEST, "envs.g: cannot read .*nowhere"),
        (GUESS + "reset.at = 1979-05-27\n" + BEST, "envs.g: reset cannot be sent"),
        (GUESS + 'token_env = "hf_secret"\n' + BEST, "envs.g: a variable that token_env names is"),
        (GUESS + "[policies.bets]\n", "policies.bets: no policy is named"),
        (GUESS + BEST + 'envs = ["h"]\n', "policies.best: no env is named h"),
        (GUESS + BEST + "args.depth = 2\n", "policies.best: best cannot be called"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: "" if "\n" in value or len(value) > 99 else value,
)
async def test_a_mistake_is_named_with_its_file_and_key_before_any_episode(text, message, tmp_path):
    (path := tmp_path / "sweep.toml").write_text(text)
    with pytest.raises(UsageError, match=f"sweep.toml.*{message}"):
        await sweep(path, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_an_env_table_says_all_that_the_command_line_can(monkeypatch):
    monkeypatch.setenv("TOKEN", "t0ken")
    monkeypatch.setenv("KEY", "k3y")
    remote = {"url": ["127.0.0.1:1", "127.0.0.1:2"], "adapter": "benchmark", "volatile": "at"}
    remote |= {"token_env": "TOKEN", "header_env": {"X-Key": "KEY"}, "headers": {"X-Team": "a"}}
    remote |= {"transport": "http", "resume": "off", "step_timeout": 5, "keepalive": False}
    boxed = {"url": "docker:img", "replicas": 3, "env_vars": ["A=1", "KEY"], "container_port": 80}
    plan = plan_sweep({"envs": {"remote": remote, "boxed": boxed}, "policies": {"p": adding}})
    first, second = (part.settings for part in plan.envs)
    sent = {
        name.lower(): value for name, value in first.targets[1].endpoint.request_headers().items()
    }
    assert sent == {"authorization": "Bearer t0ken", "x-key": "k3y", "x-team": "a"}
    assert {"at", "pid"} <= first.adapter.volatile
    assert (first.transport, first.options.resume) == ("http", "off")
    assert (first.timeouts.step, first.timeouts.keepalive) == (5, None)
    docker = second.targets[0]._launcher
    assert (docker.replicas, docker._port, docker._env) == (
        3,
        80,
        {"A": "1", "KEY": "k3y"},
    )


async def test_a_command_is_started_and_its_variables_are_held_to(tmp_path):
    def tables(level):
        command = [sys.executable, "-m", "rollout", "serve", "guess", "--port", "{port}"]
        env = {"command": command, "env_vars": [f"LEVEL={level}"]}
        return {"episodes": 3, "envs": {"own": env}, "policies": {"best": "best"}}

    assert means(await sweep(tables("easy"), out=tmp_path)) == {"own/best": 1}
    assert "easy" not in (tmp_path / "run.json").read_text()
    with pytest.raises(UsageError, match=r"env_vars was .*LEVEL"):
        await sweep(tables("hard"), out=tmp_path)


async def test_all_that_crosses_to_another_process_can_be_pickled():
    def sent(value):
        return pickle.loads(pickle.dumps(value))

    class Elsewhere(Backend, Cluster):
        def open_backend(self):
            return nullcontext(self)

        @asynccontextmanager
        async def runners(self, pool, players, plain):
            async with (
                Pool.from_settings(sent(pool.context.settings)) as own,
                super().runners(own, sent(players)) as [self.runner],
            ):
                yield [self]

        async def play(self, job):
            return to_episode(sent(to_row("", job, await self.runner.play(sent(job)))))

    tables = {"episodes": 5, "envs": {"g": "builtin:guess"}, "policies": {"best": {}}}
    assert means(await sweep(tables, ray=Elsewhere())) == {"g/best": 1}


async def test_the_example_needs_no_model_and_no_network(tmp_path):
    scores = means(await sweep(ROOT / "examples/sweep.toml", out=tmp_path))
    assert scores["guess/halving/max_steps=7"] == 1 > scores["guess/random/max_steps=7"]
