"""Collection, runs, sweeps and load on real Ray with two nodes, against a real OpenEnv server."""

import importlib
import itertools
import json
import re
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import anyio
import psutil
import pytest
import ray

import rollout
from rollout import Endpoint, Pool, RayCluster, Timeouts, UsageError
from rollout.cluster.actors import Actors
from rollout.episodes.rules import error_text
from rollout.models import rates
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout.testing import FaultRelay
from tests.heavy import quiz
from tests.support import (
    by_hand,
    history,
    hosted_envs,
    plain_agent,
    runs,
    tree_envs,
    world_envs,
    writing_envs,
)
from tests.support.billing import CALL, billing, counts, play
from tests.support.chat_server import chat_server, halving
from tests.support.history import collect_all, is_genuine, seeds, transcripts
from tests.support.hosts import DICE
from tests.support.load_server import brittle
from tests.support.mcp_server import mcp_url, working
from tests.support.prefixes import SCHEMA, adding_env, fickle, play_job, stored_prefix
from tests.support.processes import Server, free_port, until, wait_until
from tests.support.ray_nodes import mortal, places, slow, two_nodes

MORTAL = "tests.support.ray_nodes:mortal"


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def nodes():
    with two_nodes() as started, pytest.MonkeyPatch.context() as patch:
        for name, value in started.env.items():
            patch.setenv(name, value)
        yield started


@pytest.fixture(scope="module")
async def cluster(nodes):
    async with RayCluster(nodes.address) as joined:
        yield joined


@pytest.fixture(scope="module")
def quiz_url():
    with Server(quiz.APP) as server:
        yield server.url


def beyond_loopback(pid):
    """The sockets of a process and its descendants that are not confined to this machine."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    hosts, commands = set(), []
    for process in family:
        try:
            commands.append(" ".join(process.cmdline()))
            for each in process.net_connections("inet"):
                hosts |= {end.ip for end in (each.laddr, each.raddr) if end}
        except psutil.NoSuchProcess:
            continue
    assert any("raylet" in each for each in commands)
    assert not any("dashboard.py" in each for each in commands)  # it asks metadata addresses
    return hosts - {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def grid(url, notes, **args):
    return {
        "episodes": 24,
        "samples": 2,
        "concurrency": 6,
        "envs": {"one": {"url": url}, "tight": {"url": f"{url}/slots8", "max_sessions": 3}},
        "policies": {
            "history": {"policy": MORTAL, "args": {"notes": str(notes), **args}},
            "adding": {"policy": "tests.support.runs:adding"},
        },
    }


async def test_the_cluster_is_two_nodes_on_loopback(nodes, cluster):
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
    assert beyond_loopback(nodes.pid) == set()


@pytest.mark.parametrize("killed", [False, True])
async def test_a_sweep_gives_the_rows_of_one_process(cluster, openenv_url, tmp_path, killed):
    tables = grid(openenv_url, tmp_path, **({"at": 10} if killed else {}))
    alone = await rollout.sweep(tables, out=tmp_path / "alone")
    spread = await rollout.sweep(tables, out=tmp_path / "spread", ray=cluster)

    rows = runs.rows(tmp_path / "spread")
    redrawn = sum(row.pop("redrawn", False) for row in rows)
    assert (spread.ok, redrawn > 0) == (not killed, killed)
    assert sum(cell.unknown for cell in spread.cells) == redrawn
    assert len(rows) == 4 * 24 * 2
    assert rows == runs.rows(tmp_path / "alone")
    manifests = [json.loads((tmp_path / n / "run.json").read_text()) for n in ("alone", "spread")]
    for manifest in manifests:  # without what depends on the clock
        del manifest["started"]
        for cell in manifest["cells"]:
            del cell["limited_by"]
    assert manifests[0] == manifests[1]
    used_nodes, pids = places(tmp_path)
    assert len(used_nodes) == 2
    assert ((tmp_path / "killed").exists(), len(pids)) == (killed, 3 if killed else 2)
    assert spread.stats.steps >= alone.stats.steps
    assert killed or spread.stats.steps == alone.stats.steps


async def test_groups_come_whole_and_once_though_an_actor_dies(cluster, openenv_url, tmp_path):
    policy = partial(mortal, notes=tmp_path, at=7)
    async with Pool(openenv_url, size=10) as pool:
        alone = await collect_all(pool, seeds(20), group_size=4)
    async with (
        Pool(openenv_url, size=10) as pool,
        rollout.collect(pool, policy, seeds(20), group_size=4, ray=cluster) as stream,
    ):
        groups = [group async for group in stream]
        assert (pool.stats().open, pool.stats().steps >= 800) == (0, True)

    assert len(places(tmp_path)[1]) == 3
    assert sorted(group.task["seed"] for group in groups) == list(range(20))
    assert all([each.sample for each in group.episodes] == [0, 1, 2, 3] for group in groups)
    episodes = [each for group in groups for each in group.episodes]
    assert all(map(is_genuine, episodes))
    assert transcripts(episodes) == transcripts(alone)


async def test_a_feeder_keeps_its_policy_here_under_cuts_and_an_actors_death(cluster, openenv_url):
    weights, killed = threading.Lock(), []  # which could not be sent to an actor

    async def policy(episode):
        assert not weights.locked()
        if episode.task_index == 9 and len(episode.steps) == 2 and not killed:
            killed.append(ray.kill(cluster._actors._handles[0], no_restart=False))
        return rollout.Decision(await history.policy(episode), info={"version": feeder.version})

    groups = []
    async with (
        FaultRelay(openenv_url, rate=0.02, seed=1) as relay,
        Pool(relay.url, size=10, resume="off") as pool,
        rollout.Feeder(pool, policy, seeds(20), group_size=2, ray=cluster, restarts=20) as feeder,
    ):
        while taken := await feeder.take(4):
            groups += taken
            async with feeder.updating():
                with weights:
                    await anyio.sleep(0.01)
        assert (pool.stats().open, pool.stats().lost > 0) == (0, True)

    assert sorted(group.task["seed"] for group in groups) == list(range(20))
    episodes = [each for group in groups for each in group.episodes]
    assert all(each.outcome == "done" and is_genuine(each) for each in episodes)
    assert killed and any(each.attempts > 1 for each in episodes)
    decisions = [step.decision for each in episodes for step in each.steps]
    assert all(each.policy_version == each.info["version"] for each in decisions)
    assert len({each.policy_version for each in decisions}) > 2


async def test_a_mixed_feeder_on_ray_scores_as_one_here_and_frees_its_slots(cluster, quiz_url):
    async def played(ray):
        async with Pool(f"{quiz_url}/marked", size=4) as one, Pool("builtin:cue", size=2) as cue:
            envs = {
                "quiz": (one, seeds(10), 1, {"score": "state.tally.spare", "penalty": -1}),
                "cue": (cue, itertools.repeat({"seed": 1}), 1),
            }

            async def policy(episode):
                return {"word": "sky"} if episode.env == "cue" else await quiz.mixed(episode)

            mix = rollout.Mix(envs)
            async with rollout.Feeder(mix, policy, ray=ray, max_staleness=0) as feeder:
                episodes = [group.episodes[0] for group in await feeder.take(20)]
        return sorted((e.env, e.task_index, e.outcome, e.reward, len(e.steps)) for e in episodes)

    assert await played(cluster) == await played(None)


async def test_an_env_or_a_replica_that_is_down_at_first_stops_no_other(cluster, openenv_url):
    down = f"{openenv_url}/no/such/env"
    async with Pool(down, size=2) as dead, Pool(openenv_url, size=2) as live:
        mix = rollout.Mix({"dead": (dead, seeds(4), 1), "live": (live, seeds(8), 1)})
        async with rollout.Feeder(mix, history.policy, ray=cluster) as feeder:
            assert [group.episodes[0].env for group in await feeder.take(4)] == ["live"] * 4

    replicas = [f"127.0.0.1:{free_port()}", openenv_url]
    async with Pool(replicas, size=4) as pool:
        episodes = await collect_all(pool, seeds(8), ray=cluster)
    assert Counter(each.outcome for each in episodes) == {"done": 8}


# With the rewards of the first five tasks, which `quiz.mixed` plays in its five ways.
SCORES = [
    pytest.param({"score": "max"}, [1, 1, 1, 0.6, 0.35], id="rule"),
    pytest.param({"score": "state.tally.spare"}, [2, 1, 0, 0, 1.75], id="state"),
    pytest.param({"score": quiz.weighted}, [2, 3, 4, 0, -0.25], id="function"),
    pytest.param({"score": quiz.typed, "adapter": quiz.Typed}, [2, 3, 4, 0, -0.25], id="typed"),
]
# None is a function, so that a rule or a path is tried on the rows that actors then send.
METRICS = {"total": "sum", "won": "observation.won", "absent": "state.absent"}


@pytest.mark.parametrize(("options", "rewards"), SCORES)
async def test_a_run_scores_as_one_process_does(cluster, quiz_url, tmp_path, options, rewards):
    options = {"tasks": quiz.weighted_tasks(10), "metrics": METRICS, "meta": ["weight"], **options}
    run = partial(rollout.run, f"{quiz_url}/marked", quiz.mixed, concurrency=4, **options)
    [alone] = (await run(out=tmp_path / "alone")).cells
    [spread] = (await run(out=tmp_path / "spread", ray=cluster)).cells

    rows = runs.rows(tmp_path / "spread")
    assert rows == runs.rows(tmp_path / "alone")
    assert [row["reward"] for row in rows[:5]] == pytest.approx(rewards)
    assert rows[1]["metrics"] == {"total": 1.6, "won": 1, "absent": None}
    assert "state has no 'absent'" in rows[1]["score_errors"]["absent"]
    assert (rows[1]["meta"], rows[1]["first"]["observation"]["given"]) == ({"weight": 3}, ["level"])
    assert spread.mean_reward == pytest.approx(alone.mean_reward)
    assert spread.doubts == alone.doubts


async def test_each_env_of_a_sweep_keeps_its_own_score(cluster, quiz_url, tmp_path):
    envs = {each.id: {"url": f"{quiz_url}/marked", **each.values[0]} for each in SCORES}
    envs["unpaid"] = {"url": f"{quiz_url}/win_only", "missing_reward": -1}
    tables = {
        "tasks": quiz.weighted_tasks(5),
        "concurrency": 4,
        "metrics": METRICS | {"tries": "tests.heavy.quiz:tries"},
        "meta": ["weight"],
        "envs": envs,
        "policies": {"mixed": {"policy": "tests.heavy.quiz:mixed"}},
    }
    await rollout.sweep(tables, out=tmp_path / "alone")
    await rollout.sweep(tables, out=tmp_path / "spread", ray=cluster)

    rows = runs.rows(tmp_path / "spread")
    assert rows == runs.rows(tmp_path / "alone")
    expected = {each.id: each.values[1] for each in SCORES} | {"unpaid": [1, 1, 1, -1, -1.25]}
    in_order = [reward for name in sorted(expected) for reward in expected[name]]
    assert [row["reward"] for row in rows] == pytest.approx(in_order)


@pytest.mark.filterwarnings("ignore:unscored", "ignore:failures")
@pytest.mark.parametrize(("options", "rewards"), SCORES)
async def test_collect_scores_as_one_process_does(cluster, quiz_url, options, rewards):
    async def played(**where):
        scoring = {"score": options["score"], "metrics": METRICS, "meta": ["weight"]}
        async with Pool(f"{quiz_url}/marked", size=4, adapter=options.get("adapter")) as pool:
            tasks = quiz.weighted_tasks(10)
            episodes = await collect_all(pool, tasks, quiz.mixed, group_size=2, **scoring, **where)
        episodes.sort(key=lambda each: (each.task_index, each.sample))
        return [replace(each, seconds=0, error=repr(each.error)) for each in episodes]

    spread = await played(ray=cluster)
    assert spread == await played()
    assert [each.reward for each in spread[:10:2]] == pytest.approx(rewards)


async def test_a_server_with_one_env_is_played_by_one_actor(cluster):
    with Server("tests.support.by_hand:bare_app", health="/openapi.json") as server:
        cell = await by_hand.run(
            server.url, ray=cluster, episodes=40, reset={"task": "hard", "x": 1}
        )
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 40})
    assert list(by_hand.doubts(cell)) == ["ignored_argument"]


async def test_actors_share_each_endpoints_ceiling(cluster, openenv_url):
    endpoints = [Endpoint(f"{openenv_url}/slots{n}", max_sessions=n) for n in (1, 3, 5)]
    async with Pool(endpoints, size=32) as pool:
        episodes = await collect_all(pool, seeds(45), slow, ray=cluster)
        assert pool.stats().refusals == 0
    assert Counter(each.outcome for each in episodes) == {"done": 45}
    assert len({each.steps[0].decision.info["pid"] for each in episodes}) == 2


@pytest.mark.parametrize("acquire", [300, 1])
async def test_no_actor_starves_on_a_one_slot_server(cluster, openenv_url, acquire):
    async with Pool(f"{openenv_url}/slots1", size=4, timeouts=Timeouts(acquire=acquire)) as pool:
        with anyio.fail_after(100):
            episodes = await collect_all(pool, seeds(16), slow, ray=cluster)
    assert Counter(each.outcome for each in episodes) == {"done": 16}


async def test_leaving_early_frees_every_slot(cluster, openenv_url):
    url = f"{openenv_url}/slots37"

    async def stuck(episode):
        await anyio.sleep(3600 if episode.task_index else 0)
        return {"add": 1}

    async with (
        Pool(url, size=8) as pool,
        rollout.collect(pool, stuck, seeds(100), ray=cluster) as groups,
    ):
        assert (await anext(groups)).task == {"seed": 0}
        await until(lambda: history.active(url) == 8)
    await until(lambda: history.active(url) == 0)


@pytest.mark.filterwarnings("ignore:policy_error")
async def test_errors_cross_as_they_would_arise_here(cluster, openenv_url):
    class Awkward(Exception):
        def __init__(self, one, two):
            super().__init__(f"{one} and {two}")

    async def failing(episode):
        raise Awkward(1, 2) if episode.task_index else KeyError("plain")

    lock = threading.Lock()
    async with Pool(openenv_url, size=1) as pool:
        plain, awkward = await collect_all(pool, seeds(2), failing, ray=cluster)
        with pytest.raises(UsageError, match="must pickle"):
            await collect_all(pool, seeds(2), lambda episode: lock, ray=cluster)
    assert (plain.outcome, plain.reward, type(plain.error)) == ("policy_error", None, KeyError)
    assert re.fullmatch(r"KeyError: 'plain' \(test_ray.py:\d+\)", error_text(plain.error))
    assert re.fullmatch(r"Awkward: 1 and 2 \(test_ray.py:\d+\)", error_text(awkward.error))

    async with Pool(f"127.0.0.1:{free_port()}", size=2) as pool:
        with pytest.raises(rollout.ConnectFailed):
            await collect_all(pool, seeds(2), ray=cluster)


async def test_a_policy_that_always_kills_its_actor_stops_the_run(cluster, openenv_url, tmp_path):
    policy = partial(mortal, notes=tmp_path, at=3, always=True)
    out = tmp_path / "run"
    result = await rollout.run(openenv_url, policy, episodes=6, concurrency=1, out=out, ray=cluster)
    assert "died 4 times" in result.cells[0].stopped
    assert [row["task_index"] for row in runs.rows(out)] == [0, 1, 2]


async def test_a_node_without_the_policys_files_is_sent_them(cluster, tmp_path, monkeypatch):
    (folder := tmp_path / "sent").mkdir()
    (folder / "middle.py").write_text("def of(seen): return (seen['low'] + seen['high']) // 2")
    (folder / "agent.py").write_text(
        "import threading\nfrom . import middle\nLOCK = threading.Lock()\n"
        "def play(episode):\n    with LOCK: return {'guess': middle.of(episode.observation)}"
    )
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("sent.agent")
    sys.path.remove(str(tmp_path))
    result = await rollout.run("builtin:guess", "sent.agent:play", episodes=8, ray=cluster)
    assert (result.ok, result.cells[0].mean_reward) == (True, 1)


@pytest.mark.parametrize("asked", ["here", "in the actors"])
async def test_a_model_is_offered_an_mcp_envs_tools(cluster, asked):
    async with chat_server(working) as server, Pool(f"{mcp_url()}/subclass", size=2) as pool:
        policy = rollout.ModelPolicy("m", base_url=server.url)
        if asked == "here":
            policy = await rollout.ModelPolicy.for_pool(pool, "m", base_url=server.url)
        episodes = await collect_all(pool, seeds(4), policy, ray=cluster)
    assert {(each.reward, type(each.observation)) for each in episodes} == {(2, dict)}


@pytest.mark.parametrize("way", ["sweep", "collect"])
async def test_a_models_key_and_limit_reach_the_actors(nodes, cluster, tmp_path, monkeypatch, way):
    monkeypatch.setenv("SET_AFTER_RAY_STARTED", key := "sk-for-the-actors-only")
    asking = Counter()

    async def answer(body):
        asking["now"] += 1
        asking["most"] = max(asking["most"], asking["now"])
        await anyio.sleep(0.05)
        asking["now"] -= 1
        return halving(body)

    async with chat_server(answer) as server:
        model = {"base_url": server.url, "api_key_env": "SET_AFTER_RAY_STARTED", "concurrency": 3}
        if way == "sweep":
            envs = {name: {"url": "builtin:guess"} for name in "ab"}
            tables = {"episodes": 8, "envs": envs, "policies": {"m": {"model": "m", **model}}}
            result = await rollout.sweep(tables, out=tmp_path, ray=cluster)
            rewards = {cell.mean_reward for cell in result.cells}
        else:
            async with (
                Pool("builtin:guess", size=8) as pool,
                await rollout.ModelPolicy.for_pool(pool, "m", **model) as policy,
            ):
                rewards = {e.reward for e in await collect_all(pool, seeds(8), policy, ray=cluster)}

    assert (rewards, asking["most"]) == ({1}, 3)
    assert {each["Authorization"] for each in server.headers} == {f"Bearer {key}"}
    files = [each for top in (tmp_path, nodes.files) for each in Path(top).rglob("*")]
    assert any(each.name == "gcs_server.out" for each in files)
    assert not [each for each in files if each.is_file() and key.encode() in each.read_bytes()]


@pytest.mark.parametrize("bound", [{}, {"max_cost": 1000}], ids=["in the actors", "in the driver"])
async def test_a_harness_plays_on_replicas(cluster, bound, tmp_path):
    (script := tmp_path / "agent.sh").write_text("echo $ROLLOUT_MODEL")
    async with chat_server(halving) as one, chat_server(halving) as two:
        model = {"model": "m", "base_url": [one.url, two.url], **bound}
        model["price"] = {"input": 1e5, "output": 0}
        agents = {"f": {"harness": plain_agent.play}, "c": {"harness_command": ["sh", str(script)]}}
        policies = {name: model | agent for name, agent in agents.items()}
        tables = {"episodes": 8, "envs": {"g": "builtin:guess"}, "policies": policies}
        result = await rollout.sweep(tables, out=tmp_path / "out", ray=cluster)
    rows = runs.rows(tmp_path / "out")
    assert [row["answer"] for row in rows] == ["m"] * 8 + ["Guess."] * 8
    assert one.bodies and two.bodies
    asked = len(one.bodies) + len(two.bodies)
    assert sum(len(row.get("turns", ())) for row in rows) == asked
    assert (result.cells[0].mean_reward, result.cells[0].cost) == (1, pytest.approx(asked))


async def test_the_driver_keeps_the_rate_limits_and_an_actor_refuses_them(cluster, monkeypatch):
    monkeypatch.setattr(rates, "_MINUTE", 0.5)
    seen = []

    async def wrapped(episode):
        async with policy:
            return await policy(episode)

    async with (
        chat_server(lambda body: seen.append(time.monotonic()) or '{"guess": 0}') as server,
    ):
        policy = rollout.ModelPolicy("m", base_url=server.url, requests_per_minute=3)
        for _ in range(2):
            result = await rollout.run(
                "builtin:guess", policy, episodes=4, max_steps=1, ray=cluster
            )
            assert result.cells[0].finished == 4
        result = await rollout.run("builtin:guess", wrapped, episodes=1, ray=cluster)
    assert "actors cannot keep to requests_per_minute" in result.cells[0].stopped
    assert len(seen) == 8
    assert all(later - at > 0.5 for at, later in zip(seen, seen[3:], strict=False))


async def test_actors_report_cost_and_time_and_share_one_bound(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.runs.driver.SHORTEST_RUN", 0)
    run = partial(play, ray=cluster)
    async with billing(latency=0.1) as server:
        for judges in 0, 1:  # without a function to score them, episodes come back as rows
            result = await run(server.model(), score=server.judge() if judges else None)
            assert result.cost == result.spent == pytest.approx(4 * (2 + judges) * CALL)
            assert result.cells[0].usage == counts(8)
            for episode in result.played:
                assert 0.2 < episode.timing["model"] < episode.seconds
            assert re.search(r"\bmodel \d+%", result.cells[0].limited_by)
        server.bodies.clear()
        for calls, finished in (10, 3), (19, 6):
            model = server.model(max_cost=calls * CALL)
            result = await run(model, 40, score=server.judge(), out=tmp_path)
            assert (result.cells[0].finished, len(server.bodies)) == (finished, 3 * finished)
            assert result.cost == pytest.approx(3 * finished * CALL)
            assert all(episode.timing["model"] > 0.2 for episode in result.played)


async def test_a_server_that_we_start_is_shared_on_one_machine_only(cluster, monkeypatch, tmp_path):
    command = rollout.Command(
        [sys.executable, "-m", "rollout", "serve", "guess", "--port", "{port}"]
    )
    result = await rollout.run(command, "best", episodes=8, chaos=0.1, ray=cluster)
    assert (result.ok, result.cells[0].mean_reward) == (True, 1)

    monkeypatch.setattr(Actors, "on_one_machine", False)
    with pytest.raises(UsageError, match="give its URL"):
        await rollout.run(command, "best", out=tmp_path / "run", ray=cluster)
    with pytest.raises(UsageError, match="give its URL"):
        await rollout.load("builtin:guess", ray=cluster)
    assert not (tmp_path / "run").exists()


async def test_load_merges_the_histograms(cluster):
    # One step in 60 is slow, in whichever actor it falls.
    async with brittle(script={17: "slow"}) as server:
        options = {"action": {}, "steps": 5, "sessions": 12, "burst": True}
        [level] = (await rollout.load(server.url, **options, ray=cluster)).levels
    assert (level.succeeded, level.failed, level.peak_sessions) == (12, 0, 12)
    assert (level.connect.count, level.reset.count, level.step.count) == (12, 12, server.steps)
    assert level.steps == sum(each.steps for each in level.timeline) == 60
    assert level.step.p50 < 0.99 < level.step.max


async def test_load_at_a_rate_makes_each_arrival_once(cluster):
    async with brittle() as server:
        result = await rollout.load(server.url, action={}, rate=20, duration=2, ray=cluster)
    assert result.levels[0].succeeded == server.connections - 1 == 40


async def test_the_sessions_of_all_actors_overlap(cluster, openenv_url):
    options = {"action": {"add": 1}, "steps": 1, "sessions": 40, "burst": True, "repeat": 3}
    result = await rollout.load(f"{openenv_url}/slots37", **options, ray=cluster)
    assert [(each.succeeded, each.refused) for each in result.levels] == [(37, 3)] * 3


async def test_a_level_is_measured_again_if_a_generator_dies(cluster, openenv_url, tmp_path):
    policy = partial(mortal, notes=tmp_path, at=0)
    options = {"policy": policy, "steps": 5, "sessions": 8, "burst": True}
    result = await rollout.load(openenv_url, **options, ray=cluster)
    [level] = result.levels
    assert (tmp_path / "killed").exists()
    assert (level.succeeded, level.failed, level.step.count, level.peak_sessions) == (8, 0, 40, 8)
    assert any("measured again" in each for each in result.warnings)


def test_the_command_joins_a_cluster_and_keeps_stdout_for_results(nodes, openenv_url, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tests.support.ray_nodes import mortal\n"
        "async def play(episode):\n"
        "    print('thinking')\n"
        "    return await mortal(episode, notes='.', at=5)\n"
    )
    arguments = ["run", openenv_url, "--policy", "mine:play", "--episodes", 40, "--json"]
    done = runs.rollout(*arguments, "--concurrency", 4, "--ray", nodes.address, cwd=tmp_path)
    printed = json.loads(done.stdout)
    assert (done.returncode, printed["outcomes"]["done"], printed["unknown"] > 0) == (1, 40, True)
    assert (tmp_path / "killed").exists()
    assert {"actor", "died", "thinking"} <= set(done.stderr.split())


def test_a_local_instance_stays_on_loopback_and_ends_on_ctrl_c(nodes, openenv_url, tmp_path):
    arguments = ["run", openenv_url, "--policy", "tests.support.runs:held", "--out", tmp_path]
    env = {"HOLD_FROM": "5"}
    with runs.started(*arguments, "--ray", "--ray-actors", 2, env=env) as process:
        wait_until(lambda: runs.stored(tmp_path).count(b"\n") == 5, 240)
        assert beyond_loopback(process.pid) == set()
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=100)
    assert (process.returncode, "Traceback" in stderr) == (130, False)

    def running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_until(lambda: not any(map(running, family)))


def test_a_wrong_address_fails_at_once(nodes):
    done = runs.rollout("run", "--ray", f"127.0.0.1:{free_port()}")
    assert (done.returncode, "no Ray head answers" in done.stderr) == (1, True)


async def test_collection_outlives_a_whole_node(nodes, cluster, openenv_url):
    """Last, since it leaves one node."""
    episodes = []
    async with (
        Pool(openenv_url, size=4) as pool,
        rollout.collect(pool, slow, seeds(40), ray=cluster) as groups,
    ):
        async for group in groups:
            episodes += group.episodes
            if len(episodes) == 8:
                nodes.drop_second()
    assert sum(node["Alive"] for node in ray.nodes()) == 1
    assert sorted(each.task["seed"] for each in episodes) == list(range(40))
    assert all(is_genuine(each) and each.outcome == "done" for each in episodes)
    assert len({each.steps[0].decision.info["pid"] for each in episodes}) == 3


async def test_each_actor_hosts_its_own_share_and_a_group_starts_alike(cluster):
    async with (
        Pool(DICE, size=8) as pool,
        rollout.collect(
            pool, hosted_envs.draw, [{}] * 12, group_size=3, same_start=True, ray=cluster
        ) as stream,
    ):
        groups = [[each.steps[-1].observation for each in g.episodes] async for g in stream]
    assert [len({seen["secret"] for seen in group}) for group in groups] == [1] * 12
    assert len({seen["host"] for group in groups for seen in group}) > 1
    assert pool.stats().resets == 12


@pytest.mark.filterwarnings("ignore:unequal_group", "ignore:identical_tasks")
async def test_a_tree_forks_in_its_actor_whether_or_not_the_policy_is_there(cluster):
    options = {"group_size": 4, "tree": rollout.Tree([2, 4]), "ray": cluster}
    async with Pool(rollout.Local(tree_envs.Diary), size=4) as pool:
        async with rollout.collect(pool, tree_envs.diarist, [{}] * 2, **options) as stream:
            groups = [group async for group in stream]
        async with rollout.Feeder(pool, tree_envs.diarist, [{}] * 2, **options) as feeder:
            groups += await feeder.take(2)
    for group in groups:
        assert sum(each.branched_from is None for each in group.episodes) == 1
        assert all(tree_envs.is_a_true_diary(each) and each.weight == 1 for each in group.episodes)
    assert (len(groups), pool.stats().steps) == (4, 4 * 14)


@pytest.mark.parametrize("limits", [{}, {"requests_per_minute": 10**6}])  # in the driver
async def test_a_prefix_is_replayed_in_an_actor(cluster, limits):
    async with adding_env() as env, chat_server(fickle) as server:
        model = rollout.ModelPolicy("m", base_url=server.url, schema=SCHEMA, reprompts=5, **limits)
        whole = await play_job(env.url, model)
        asked, prefix = list(server.bodies), stored_prefix(whole, 3)
        episode = await play_job(env.url, model, prefix, ray=cluster)
        assert server.bodies[len(asked) :] == asked[len(prefix.turns) :]
        assert episode.steps == whole.steps
        prefix.steps[1] = replace(prefix.steps[1], reward=5.0)
        lost = await play_job(env.url, model, prefix, ray=cluster)
    assert lost.outcome == "lost" and "step 2 in 'reward'" in str(lost.error)


async def test_an_actors_episodes_go_on_after_a_stop(cluster, tmp_path):
    async with adding_env() as env, chat_server(fickle) as server:
        model = rollout.ModelPolicy("m", base_url=server.url, schema=SCHEMA, reprompts=9, seed=1)
        run = partial(rollout.run, env.url, model, episodes=4, max_steps=50, reuse=False)
        await run(out=tmp_path / "whole")
        needed = len(server.bodies)
        async with anyio.create_task_group() as group:
            group.start_soon(partial(run, out=tmp_path / "stopped", ray=cluster))
            await until(lambda: len(server.bodies) >= needed + 40)
            group.cancel_scope.cancel()
        [cell] = (await run(out=tmp_path / "stopped", ray=cluster)).cells
    assert cell.continued and len(server.bodies) <= 2 * needed + 8
    whole, stopped = (runs.rows(tmp_path / name) for name in ("whole", "stopped"))
    assert [(it["steps"], it["tokens"]) for it in whole] == [
        (it["steps"], it["tokens"]) for it in stopped
    ]
    assert not (tmp_path / "stopped" / "unfinished").exists()


async def test_an_episodes_files_reach_the_driver(cluster, tmp_path):
    env, answer = "local:tests.support.writing_envs:Writer", writing_envs.answer
    action = {"shell": "echo 7 > answer.txt; head -c 500000 /dev/urandom > data"}
    options = {"tasks": [{"action": action}] * 4, "meta": ["action"], "ray": cluster}
    for name, score in ("scored", answer), ("plain", None):
        await rollout.run(env, writing_envs.as_told, score=score, out=tmp_path / name, **options)
        rows = list(read_rows(tmp_path / name))
        assert [row.reward for row in rows] == [7 if score else 1] * 4
        assert [answer(to_episode(row)) for row in rows] == [7] * 4
    async with (
        Pool(env, size=2) as pool,
        rollout.Feeder(pool, writing_envs.as_told, score=answer, **options) as feeder,
    ):
        groups = await feeder.take(2)
    assert {answer(each) for group in groups for each in group.episodes} == {7}


async def test_every_actors_host_deals_a_task_the_same_problem(cluster, tmp_path):
    env = "local:tests.support.world_envs:ClassCounter"
    await rollout.run(env, world_envs.submit, episodes=8, samples=2, out=tmp_path, ray=cluster)
    assert [row["reward"] for row in runs.rows(tmp_path)] == sorted([*range(8)] * 2)
