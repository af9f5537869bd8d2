"""What a run makes of the policy that it is given."""

import json
import subprocess
import sys
from functools import partial

import anyio
import pytest
from pydantic import BaseModel, Field

import rollout
from rollout import Adapter, ModelPolicy, UsageError, batched, report, run
from rollout_envs.builtin.cue import ANSWERS, Cue
from rollout_envs.builtin.guess import Guess
from rollout_envs.builtin.server import serve
from tests.support import history, runs
from tests.support.chat_server import chat_server, halving
from tests.support.processes import ROOT
from tests.support.released import Wrapper, halve, halve_all
from tests.support.runs import adding, rows


def lowest(episode):
    return {"guess": episode.observation["low"]}


def by(episodes, how):
    return halve_all(episodes) if how == "halve" else lowest_of_all(episodes)


def lowest_of_all(episodes):
    return [lowest(each) for each in episodes]


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (lambda: batched(halve_all), lambda: batched(lowest_of_all)),
        (lambda: Wrapper(halve), lambda: Wrapper(lowest)),
        (lambda: Wrapper(partial(halve)), lambda: Wrapper(partial(lowest))),
        (lambda: batched(partial(by, how="halve")), lambda: batched(partial(by, how="lowest"))),
        (lambda: batched(Each(halve)), lambda: batched(Each(lowest))),
    ],
)
async def test_an_object_is_known_by_what_it_wraps_and_not_by_its_state(good, bad, tmp_path):
    used = good()
    await run(policy=used, episodes=2, out=tmp_path)
    with pytest.raises(UsageError, match="its code has changed"):
        await run(policy=bad(), episodes=4, out=tmp_path)
    for episodes, policy in ((3, used), (4, good())):
        assert (await run(policy=policy, episodes=episodes, out=tmp_path)).stats.resets == 1


class Each:
    def __init__(self, function):
        self.function = function

    def __call__(self, episodes):
        return list(map(self.function, episodes))


async def test_a_model_policy_is_opened_and_told_of_the_env(tmp_path):
    def answer(body):
        return ANSWERS[body["messages"][-1]["content"]]

    async with chat_server(answer) as server:
        policy = ModelPolicy("m", base_url=server.url)
        result = await run("builtin:cue", policy, episodes=3)
        await run("builtin:cue", {"model": "m", "base_url": server.url}, episodes=1)
    assert (result.ok, result.cells[0].mean_reward) == (True, 1)
    assert server.bodies[0]["messages"][0] == server.bodies[-1]["messages"][0]


async def test_every_job_opens_a_model_policy():
    async with chat_server(halving) as server:
        policy = ModelPolicy("m", base_url=server.url)
        async with rollout.Pool("builtin:guess", size=2) as pool:
            [collected] = await history.collect_all(pool, [{"seed": 1}], policy)
            async with rollout.Feeder(pool, policy, [{"seed": 1}]) as feeder:
                [group] = await feeder.take(1)
        checked = await rollout.check("builtin:guess", policy=policy, max_sessions=1)
        loaded = await rollout.load("builtin:guess", policy=policy, burst=True)
    assert (collected.reward, group.rewards) == (1, [1])
    assert (checked.replayable, loaded.levels[0].succeeded) == (True, 1)
    assert all("guess" in body["messages"][0]["content"] for body in server.bodies)


@pytest.mark.parametrize(("env", "name"), [(Guess, "guess"), (Cue, "cue")])
@pytest.mark.parametrize("policy", ["best", "random"])
async def test_a_builtin_policy_plays_its_env_at_any_address(env, name, policy, tmp_path):
    await run(f"builtin:{name}", policy, episodes=5, out=tmp_path / "here")
    async with serve(env) as url:
        await run(url, policy, episodes=5, out=tmp_path / "there")
    assert rows(tmp_path / "there") == rows(tmp_path / "here")


async def test_random_draws_from_the_schema_of_any_other_env(openenv_url, tmp_path):
    class Bounded(BaseModel):
        add: int = Field(ge=3, le=5)

    class Typed(Adapter):
        action_model = Bounded

    for out in "ab":
        result = await run(openenv_url, "random", adapter=Typed, episodes=5, out=tmp_path / out)
    assert result.cells[0].outcomes == {"done": 5}
    assert {step["action"]["add"] for row in rows(tmp_path / "a") for step in row["steps"]} == {
        3,
        4,
        5,
    }
    assert rows(tmp_path / "a") == rows(tmp_path / "b")


@pytest.mark.parametrize(
    ("policy", "adapter", "said"),
    [("best", None, "plays only builtin envs"), ("random", "kernel", "gives code neither")],
)
async def test_a_policy_that_cannot_play_the_env_is_one_error(openenv_url, policy, adapter, said):
    [cell] = (await run(openenv_url, policy, adapter=adapter)).cells
    assert (cell.finished, said in cell.stopped) == (0, True)


async def test_samples_of_a_task_with_no_seed_are_one_problem(openenv_url, tmp_path):
    tasks = [{"length": 2}, {"length": 2}, {"length": 1}, {"length": 1, "seed": 5}]
    await run(openenv_url, adding, tasks=tasks, samples=4, out=tmp_path / "a")
    await run(openenv_url, history.policy, tasks=tasks, samples=2, out=tmp_path / "b")
    await run(openenv_url, partial(adding, add=2), tasks=tasks, out=tmp_path / "once")

    def problems(name):
        return {
            (r["task_index"], r["first"]["observation"]["chain"]) for r in rows(tmp_path / name)
        }

    assert len(problems("a")) == len({chain for _, chain in problems("a")}) == 4
    assert problems("a") == problems("b")
    assert (3, history.origin(5)) in problems("a")
    assert [row["task"] for row in rows(tmp_path / "once")] == tasks
    assert report(tmp_path / "a", tmp_path / "b").comparisons[0].tasks == 4
    assert report(tmp_path / "a", tmp_path / "once").comparisons[0].tasks == 3
    await run(openenv_url, adding, tasks=tasks[::-1], samples=2, out=tmp_path / "reversed")
    assert report(tmp_path / "b", tmp_path / "reversed").comparisons[0].tasks == 3


async def test_raising_the_samples_of_unseeded_tasks_says_what_they_are(tmp_path):
    await run(tasks=[{}], out=tmp_path)
    with pytest.warns(UserWarning, match="different problems"):
        await run(tasks=[{}], samples=2, out=tmp_path)
    assert [row["task"] for row in rows(tmp_path)] == [{}, {}]
    assert any("different problems" in note for note in report(tmp_path).notes)


async def test_a_policy_that_hangs_fails_its_own_episode(openenv_url):
    async def hanging(episode):
        await anyio.sleep(3600 if episode.task_index == 2 else 0)
        return {"add": 1}

    [cell] = (await run(openenv_url, hanging, episodes=5, policy_timeout=2, penalty=-1)).cells
    assert (cell.outcomes, cell.scored) == ({"done": 4, "policy_error": 1}, 4)
    assert "no action within 2 s" in cell.errors["policy_error"]


@pytest.mark.parametrize(
    "policy", ["stuck", "rollout.batched(lambda episodes: [stuck(each) for each in episodes])"]
)
def test_the_interpreter_exits_although_a_policy_never_returns(policy):
    program = (
        "import asyncio, threading, rollout\n"
        "def stuck(episode): threading.Event().wait()\n"
        f"result = asyncio.run(rollout.run(policy={policy}, episodes=2, policy_timeout=0.2))\n"
        "print(dict(result.cells[0].outcomes))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, timeout=100)
    assert printed.strip() == b"{'policy_error': 2}"


def test_a_policy_that_exits_is_a_policy_error(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sys\ndef act(episode):\n"
        "    return sys.exit(0) if episode.task_index == 17 else {'guess': 1}\n"
    )
    done = runs.rollout("run", "--policy", "mine:act", "--episodes", 50, "--json", cwd=tmp_path)
    summary = json.loads(done.stdout)
    assert summary["outcomes"] == {"done": 49, "policy_error": 1}
    assert "SystemExit(0) (mine.py:3)" in summary["errors"]["policy_error"]


@pytest.mark.parametrize(
    "command", [["run"], ["check", "builtin:guess"], ["load", "builtin:guess", "--burst"]]
)
def test_verbose_shows_the_first_traceback_of_a_policy(command):
    with runs.started("-v", *command, "--policy", "tests.support.runs:broken") as process:
        stderr = process.communicate(timeout=100)[1]
    assert (stderr.count("Traceback"), "in broken" in stderr, "\x1b" in stderr) == (1, True, False)


async def test_a_function_that_an_object_picks_up_as_it_plays_is_state(tmp_path):
    class Lazy(Wrapper):
        async def __call__(self, episode):
            self.loaded, self.mode = lowest, self.__call__
            return self.function(episode)

    used = Lazy(halve)
    for episodes, policy in enumerate([used, used, Lazy(halve)], 1):
        assert (await run(policy=policy, episodes=episodes, out=tmp_path)).stats.resets == 1


async def test_two_prompts_never_share_a_directory(tmp_path):
    async with chat_server(halving) as server:
        async with ModelPolicy("m", base_url=server.url) as policy:
            await run(policy=policy, episodes=1, out=tmp_path)
        with pytest.raises(UsageError, match="prompt was unset"):
            await run(policy=policy, episodes=2, out=tmp_path)


async def test_the_wait_for_a_models_limit_is_no_policy_timeout():
    async def slowly(body):
        await anyio.sleep(0.1)
        return halving(body)

    async with chat_server(slowly) as server:
        model = {"model": "m", "base_url": server.url, "concurrency": 1}
        result = await run(policy=model, episodes=24, max_steps=1, policy_timeout=2)
    assert (result.cells[0].failed, result.cells[0].finished) == (0, 24)
