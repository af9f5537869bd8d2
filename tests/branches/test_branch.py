"""`rollout branch`: its figures against true ones, its policies, and what it refuses."""

import json
import shutil

import anyio
import pytest

import rollout
from rollout import Local, Players, Pool, Tree, UsageError, branch
from rollout.cli.branch import _bar
from rollout.episodes.figures import Success
from rollout.reports.episode_index import EpisodeIndex
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout_envs.builtin.guess import Guess
from tests.support import history, runs, trek
from tests.support.chat_server import chat_server, halving
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:unequal_group", "ignore:identical_tasks")

TREK = Local(trek.Trek, reuse=True)
FEW = {"concurrency": 2}


@pytest.fixture(scope="module")
def treks(tmp_path_factory):
    out = tmp_path_factory.mktemp("treks")

    async def play():
        await rollout.run(TREK, trek.reckless, tasks=[{"moves": 6}] * 4, out=out, **FEW)

    anyio.run(play)
    return out


@pytest.fixture
async def guesses(tmp_path):
    await rollout.run(policy="best", episodes=2, first_seed=1, max_steps=3, out=tmp_path)
    return tmp_path


def episode_in(directory, task):
    return next(to_episode(row) for row in read_rows(directory) if row.task_index == task)


def shown(directory, name):
    return EpisodeIndex([directory], Success(), None).episode(name)


@pytest.mark.parametrize("task", [0, 2, 3])
async def test_a_planted_bad_move_is_found_and_the_run_is_untouched(treks, task):
    before, stored = runs.stored(treks), episode_in(treks, task)
    result = await branch(treks, trek.hiker, env=TREK, task=task, **FEW)
    assert (result.ok, result.verdict, result.lost_at) == (True, "lost", trek.planted_step(stored))
    assert [each.step for each in result.points] == list(range(6))
    errors = [each.chance - trek.true_chance(stored, each.step) for each in result.points]
    assert abs(sum(errors)) / 6 < 0.1
    assert result.same_hidden_state is None and "hidden state" in result.notes[0]
    assert runs.stored(treks) == before
    [curve] = shown(treks, str(task))["curves"]
    assert (curve["lost_at"], curve["finding"]) == (result.lost_at, result.finding)


async def test_a_long_episode_is_tried_at_some_steps_and_then_between_them(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.runs.branching.MOST_POINTS", 4)

    async def once(episode):
        return {"move": "shortcut" if (episode.sample, len(episode.steps)) == (0, 16) else "climb"}

    await rollout.run(TREK, once, tasks=[{"moves": 40}], out=tmp_path)
    result = await branch(tmp_path, once, env=TREK, task=0, samples=6, **FEW)
    assert result.lost_at == 17 and len(result.points) < 10


def test_the_command_says_its_cost_first_and_marks_the_losing_step(treks):
    given = [treks, "local:tests.support.trek:Trek", "--reuse", "--concurrency", 2, "--task", 2]
    given += ["--policy", "tests.support.trek:hiker", "--samples", 8]
    done = runs.rollout("branch", *given, env={"COLUMNS": "80"})
    assert done.returncode == 0
    assert done.stderr.startswith("Playing 48 episodes, 8 from each of 6 steps, then at most 192")
    [marked] = [line.split() for line in done.stdout.splitlines() if "▶" in line]
    assert marked[:4] == ["▶", "5", "shortcut", "0%"] and "lost at step 5" in done.stdout
    one = json.loads(runs.rollout("branch", *given, "--step", 5, "--json").stdout)
    assert (one["ok"], one["verdict"], one["stored_in"]) == (True, None, None)
    assert one["points"][0]["interval"] == pytest.approx([0, 1 - 0.025 ** (1 / 8)])


async def test_the_stored_policy_and_rules_apply(guesses):
    result = await branch(guesses, task=0, step=1, samples=3, success_at=0)
    assert (result.policy, result.same_hidden_state, result.points[0].chance) == ("best", True, 1)
    lengths = []

    async def stubborn(episode):
        lengths.append(len(episode.steps))
        return {"guess": 1}

    result = await branch(guesses, stubborn, task=0, step=1, samples=1)
    assert lengths == [1, 2] and result.points[0].chance == 0


async def test_failed_episodes_are_unknown_and_widen_the_range(tmp_path):
    await rollout.run(policy="best", episodes=1, first_seed=1, out=tmp_path)

    async def flaky(episode):
        if episode.sample % 2:
            raise KeyError("down")
        return {"guess": (episode.observation["low"] + episode.observation["high"]) // 2}

    result = await branch(tmp_path, flaky, task=0, step=1, samples=8)
    [point] = result.points
    assert (point.successes, point.unknown, point.range) == (4, 4, (0.5, 1))
    assert point.interval == pytest.approx((0.157, 1), abs=0.001) and point.mean_range == (0.5, 1)
    assert not result.ok and "4 of 8 episodes are unknown" in result.problem
    assert "50-100%" in result.finding and "down" in result.errors["policy_error"]


async def test_the_stored_model_goes_on_with_its_chat_and_seeds_of_its_own(tmp_path):
    async with chat_server(halving) as server:
        model = {"model": "m", "base_url": server.url, "seed": 1, "system": "Be brief."}
        await rollout.run(policy=model, episodes=1, first_seed=1, out=tmp_path)
        stored = server.bodies.copy()
        server.bodies.clear()
        result = await branch(tmp_path, task=0, step=2, samples=3)
    assert result.points[0].chance == 1 and len(server.bodies) == 3 * len(stored[2:])
    assert server.bodies[0]["messages"] == stored[2]["messages"]
    assert len({body["seed"] for body in [*stored, *server.bodies]}) == len(stored + server.bodies)
    assert result.usage["completion"] == 3 * len(server.bodies)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": "os:abort"}, "code is never run because a file names it"),
        ({"score": {"function": "os:abort"}}, "give it as --score"),
        ({"env": ["local:os:abort"]}, "adding `local:os:abort`"),
        ({"model": "m", "template": "os:abort"}, "nothing is loaded because a file names it"),
        ({"policy": None, "model": "m", "harness": "os:abort"}, "adding `--harness os:abort`"),
    ],
)
async def test_nothing_is_run_or_sent_because_a_file_names_it(guesses, settings, message):
    manifest = json.loads((guesses / "run.json").read_text())
    manifest["cells"][0]["settings"] |= settings
    (guesses / "run.json").write_text(json.dumps(manifest))
    with pytest.raises(UsageError, match=message):
        await branch(guesses, task=0)


async def test_a_stored_model_off_this_machine_needs_its_address_again(tmp_path, monkeypatch):
    async with chat_server(halving) as server:
        await rollout.run(policy={"model": "m", "base_url": server.url}, episodes=1, out=tmp_path)
        monkeypatch.setattr("rollout_transports.address.Address.is_loopback", False)
        with pytest.raises(UsageError, match="give that as --base-url"):
            await branch(tmp_path, task=0)
    assert len(server.bodies) == 1


async def test_a_file_cannot_name_a_variable_to_send_as_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-0123456789abcdefghij")
    async with chat_server(halving) as server:
        await rollout.run(policy={"model": "m", "base_url": server.url}, episodes=1, out=tmp_path)
        manifest = json.loads((tmp_path / "run.json").read_text())
        manifest["cells"][0]["settings"]["api_key_env"] = "OTHER_KEY"
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        assert (await branch(tmp_path, task=0, step=0, samples=1)).ok
    assert not any("Authorization" in each for each in server.headers)


async def test_one_error_names_all_the_code_that_must_be_given_again(treks):
    words = "local:tests.support.trek:Trek --policy tests.support.trek:reckless"
    with pytest.raises(UsageError, match=f"adding `{words}`"):
        await branch(treks, task=0)


async def test_an_env_that_raises_gives_no_verdict_until_that_has_a_price(tmp_path):
    async def clumsy(episode):
        return {} if episode.steps and episode.sample % 3 == 0 else {"move": "climb"}

    await rollout.run(TREK, clumsy, tasks=[{"moves": 2}], out=tmp_path)
    options = {"env": TREK, "task": 0, "samples": 8, **FEW}
    result = await branch(tmp_path, clumsy, **options)
    assert (result.verdict, result.suspects) == ("unknown", {}) and "--penalty" in result.problem
    [point, _] = shown(tmp_path, "0")["curves"][0]["points"]
    assert point["range"][0] < point["range"][1] and "●" not in _bar(result.points[0])
    result = await branch(tmp_path, clumsy, penalty=0, **options)
    assert (result.ok, result.lost_at) == (True, 2)


async def test_quitting_an_env_with_costs_is_no_success(tmp_path):
    async def quitter(episode):
        if episode.steps and episode.sample % 3 == 0:
            raise rollout.EndEpisode(decision=rollout.Decision(None))
        return {}

    env = Local(trek.Toll, reuse=True)
    await rollout.run(env, quitter, episodes=1, out=tmp_path)
    options = {"env": env, "task": 0, "samples": 2, "success_at": -2, **FEW}
    result = await branch(tmp_path, quitter, **options)
    assert result.verdict == "unknown" and "--forfeit-reward" in result.problem
    result = await branch(tmp_path, quitter, forfeit_reward=-9, **options)
    assert result.ok and result.verdict != "succeeded"


async def test_the_stated_cost_holds_under_a_new_score(guesses):
    options = ["--task", 0, "--samples", 1, "--success-at", 0, "--score", "max"]
    assert "then at most 12 more" in runs.rollout("branch", guesses, *options).stderr


async def test_a_forfeit_can_be_the_losing_step(tmp_path):
    async def quitter(episode):
        return {"guess": "no idea" if episode.steps else 50}

    await rollout.run(policy=quitter, episodes=1, first_seed=1, out=tmp_path)
    result = await branch(tmp_path, "best", task=0, samples=4)
    assert (result.steps, result.lost_at) == (1, 2) and "its last turn" in result.finding


async def test_bad_input_is_refused_before_the_policy_is_asked(guesses):
    for options, message in [
        ({"task": 0, "step": 3}, "step 3 is past the end.* keep at most 2"),
        ({"task": 7}, "has no task 7; its tasks go up to 1"),
        ({"task": 0, "sample": 1}, "has no sample 1"),
        ({"task": 0, "cell": "other"}, "no cell is called 'other'.* run"),
        ({"task": 0, "success": "solved"}, "no metric called 'solved'"),
        ({"task": 0, "resume": "off"}, "side effects.* --force"),
        ({"task": 0, "samples": 0}, "samples is 0"),
        ({}, "--task"),
    ]:
        with pytest.raises(UsageError, match=message):
            await branch(guesses, pytest.fail, **options)


async def test_hidden_state_that_shows_only_later_is_refused(tmp_path):
    await rollout.run(Local(trek.Coin), runs.adding, episodes=1, out=tmp_path)
    with pytest.raises(UsageError, match="the replay differed at step 2 in 'reward'"):
        await branch(tmp_path, pytest.fail, env=Local(trek.Coin), task=0, step=1)


async def test_the_runs_volatile_fields_hold_and_cut_links_cost_nothing(openenv_url, tmp_path):
    options = {"episodes": 1, "max_steps": 4, "volatile": ["result.at"], "out": tmp_path}
    await rollout.run(f"{openenv_url}/clock", history.policy, **options)
    result = await branch(tmp_path, history.policy, task=0, step=2, samples=20, chaos=0.05)
    assert result.ok and result.points[0].mean_reward == episode_in(tmp_path, 0).reward


async def test_a_directory_of_an_earlier_release_works(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/released/default", tmp_path / "old")
    result = await branch(old, "best", task=0, step=0, samples=2)
    assert result.points[0].chance == 1


async def test_a_leaf_of_a_ranked_training_group_goes_by_its_own_score(tmp_path):
    options = {"group_size": 4, "tree": Tree([1, 2]), "out": tmp_path}
    options["group_score"] = lambda episodes: [-each.sample for each in episodes]
    async with (
        Pool("builtin:guess", size=4) as pool,
        rollout.collect(pool, Guess.policies["best"], [{"seed": 1}], **options) as groups,
    ):
        assert len([group async for group in groups]) == 1
    result = await branch(tmp_path, "best", task=0, sample=3, samples=1)
    assert result.verdict == "succeeded" and {each.chance for each in result.points} == {1}
    leaf = shown(tmp_path, "0.3")
    assert [each["from"] for each in leaf["tree"]] == [None, (0, 2), (0, 1), (2, 2)]
    assert [leaf["sections"][step]["advantage"] for step in (1, 2, 3)] == [0, -1, -0.5]


async def test_a_game_goes_on_with_its_players(tmp_path):
    def players(first):
        rules = {"seats": [0, 1], "paid_to": "mover", "zero_sum": True}
        return Players({"ann": first, "bob": trek.perfect}, turn="observation.to_move", **rules)

    env = Local(trek.Nim, reuse=True)
    await rollout.run(env, players(trek.timid), episodes=1, out=tmp_path)
    with pytest.raises(UsageError, match="a game of the players ann, bob"):
        await branch(tmp_path, trek.perfect, env=env, task=0)
    result = await branch(tmp_path, players(trek.perfect), env=env, task=0, samples=4, **FEW)
    assert result.lost_at == 3 and result.success.endswith("for the player ann")
    game = shown(tmp_path, "0")
    assert game["players"] == "ann in seat 0: reward -1\nbob in seat 1: reward 1"
    assert [each.get("player") for each in game["sections"].values()][:3] == [None, "ann", "bob"]


async def test_a_curve_is_shown_only_with_the_episode_that_it_is_of(guesses):
    (guesses / "branches.jsonl").write_text('{"cell": "ru')  # as a kill would leave it
    for policy in ("best", "random", "best"):
        await branch(guesses, policy, task=0, samples=1)
    assert [each["policy"] for each in shown(guesses, "0")["curves"]] == ["best", "random"]
    (guesses / "episodes.jsonl").unlink()
    await rollout.run(policy="random", episodes=1, out=guesses)
    assert "curves" not in shown(guesses, "0")


async def test_a_cell_is_chosen_and_a_secret_is_given_again_and_not_stored(tmp_path):
    secret = {"api_key": "sk-0123456789abcdefghij"}
    plan = {"envs": {"guess": {"url": "builtin:guess"}}, "policies": {"best": {}, "random": {}}}
    await rollout.sweep(plan | {"episodes": 1, "reset": secret}, out=tmp_path)
    with pytest.raises(UsageError, match=r"several cells.* guess/best, guess/random"):
        await branch(tmp_path, task=0)
    with pytest.raises(UsageError, match="api_key held a secret"):
        await branch(tmp_path, task=0, cell="best")
    result = await branch(tmp_path, task=0, cell="best", reset=secret, samples=1)
    assert (result.cell, result.verdict) == ("guess/best", "succeeded")
    assert secret["api_key"] not in result.stored_in.read_text()


async def test_a_policy_that_keeps_failing_stops_play_and_stores_no_curve(guesses):
    result = await branch(guesses, runs.broken, task=0, samples=100)
    assert "of the last 50 episodes failed" in result.problem and result.episodes < 100
    assert (result.verdict, result.stored_in) == (None, None)
    assert {each.interval for each in result.points} == {(0, 1)}


class Doubling(rollout.Adapter):
    def score(self, episode):
        return 2 * episode.reward


async def test_an_adapters_own_score_need_not_be_named_again(tmp_path):
    await rollout.run(policy="best", episodes=1, adapter=Doubling(), penalty=-1, out=tmp_path)
    with pytest.raises(UsageError, match="played through Doubling"):
        await branch(tmp_path, task=0)
    more = {"adapter": Doubling(), "timeouts": rollout.Timeouts(step=30)}
    result = await branch(tmp_path, task=0, step=0, samples=1, **more)
    assert result.points[0].mean_reward == 2
