import random
import warnings
from dataclasses import replace

import pytest

from rollout import Adapter, Decision, EndEpisode, Pool, collect, report, run, sweep
from tests.support.chat_server import chat_server
from tests.support.history import seeds

pytestmark = pytest.mark.anyio


def kinds(cell):
    return [doubt.kind for doubt in cell.doubts]


def paying(amount):
    async def policy(episode):
        return {"pay": amount, "done": True}

    return policy


async def stepping(episode):
    return {}


async def doubted(out, env, policy, **options):
    """The run's own cell, once its report has been seen to agree."""
    [cell] = (await run(env, policy, out=out, **options)).cells
    assert kinds(report(out).cells[0]) == kinds(cell)
    return cell


async def compared(out, env, episodes=40, **policies):
    await sweep({"envs": {"e": env}, "policies": policies, "episodes": episodes}, out=out)
    return report(out)


async def test_copies_of_one_question_get_no_verdict(url, tmp_path):
    result = await compared(tmp_path / "a", f"{url}/onequestion", good=paying(1), bad=paying(0))
    assert [kinds(cell) for cell in result.cells] == [["identical_tasks"]] * 2
    [pair] = result.comparisons
    assert (pair.better, pair.withheld) == (None, "identical_tasks in good")

    result = await compared(tmp_path / "b", url, good=paying(1), bad=paying(0))
    assert (result.comparisons[0].better, result.comparisons[0].withheld) == ("good", None)


@pytest.mark.parametrize(
    ("column", "expected"), [("index", ["identical_tasks"]), ("task_index", [])]
)
async def test_an_argument_by_another_name(url, tmp_path, column, expected):
    tasks = [{column: index} for index in range(12)]
    assert kinds(await doubted(tmp_path, f"{url}/onequestion", paying(1), tasks=tasks)) == expected


async def test_copies_are_seen_although_no_action_repeats(url, tmp_path):
    async def policy(episode):
        return {"pay": 1, "done": True, "guess": episode.task_index}

    cell = await doubted(tmp_path, f"{url}/onequestion", policy, episodes=10)
    assert kinds(cell) == ["identical_tasks"]


async def test_refusing_to_play_is_not_called_better(url, tmp_path):
    async def solving(episode):
        done = len(episode.steps) == 12 + episode.task_index % 5
        return {"pay": 1 if done else -0.1, "done": done}

    async def refusing(episode):
        raise EndEpisode("no action", Decision(None), reward=0)

    result = await compared(tmp_path, url, solving=solving, refusing=refusing)
    assert [(cell.label, kinds(cell)) for cell in result.cells] == [
        ("solving", []),
        ("refusing", ["forfeits"]),
    ]
    assert result.comparisons == []


async def test_a_model_that_is_never_usable_is_quoted(url, tmp_path):
    async with chat_server(lambda body: "I would rather not.") as model:
        cell = await doubted(tmp_path, url, {"model": "m", "base_url": model.url}, episodes=2)
    assert (cell.forfeited, kinds(cell)) == (2, ["forfeits"])
    assert "2 of 2" in cell.doubts[0].message
    assert "I would rather not." in cell.doubts[0].message


async def test_unpaid_episodes_score_0_with_no_doubt(url, tmp_path):
    async def policy(episode):
        return {"pay": None if episode.task_index % 4 else 1, "done": True}

    cell = await doubted(tmp_path, url, policy, episodes=20)
    assert (cell.mean_reward, cell.doubts) == (0.25, [])


async def test_done_at_the_reset(url, tmp_path):
    assert "no_steps" in kinds(await doubted(tmp_path, f"{url}/keyless", stepping, episodes=10))


async def test_restarts_that_favour_short_episodes(url, tmp_path):
    cell = await doubted(tmp_path, f"{url}/fated", stepping, episodes=80, chaos=0.02)
    assert "restarts" in kinds(cell)


@pytest.mark.parametrize("path", ["shared", "unwiped"])
async def test_state_that_is_shared_or_outlives_a_reset(url, tmp_path, path):
    cell = await doubted(tmp_path, f"{url}/{path}", stepping, episodes=40, concurrency=8)
    assert cell.mean_reward != 3
    assert "shared_state" in kinds(cell)
    again = await doubted(tmp_path, f"{url}/{path}", stepping, episodes=40, concurrency=8)
    assert (again.resumed, "shared_state" in kinds(again)) == (40, True)


@pytest.mark.parametrize(("path", "found"), [("shared", ["shared_state"]), ("blackjack", [])])
async def test_training_without_groups_finds_a_shared_env_too(url, path, found):
    with warnings.catch_warnings(record=True, action="always") as caught:
        async with Pool(f"{url}/{path}", size=3) as pool:
            async with collect(pool, stepping, seeds(60)) as groups:
                assert len([each async for each in groups]) == 60
            assert (pool.stats().resets, pool.stats().leased) == (60, 0)
    assert kinds(groups) == found
    assert [str(each.message).partition(":")[0] for each in caught] == found


async def test_a_group_with_different_secrets_warns_once(url):
    async def policy(episode):
        return {"guess": 4}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        async with (
            Pool(f"{url}/unseeded", size=8) as pool,
            collect(pool, policy, seeds(10), group_size=8) as groups,
        ):
            assert len([each async for each in groups]) == 10
    assert kinds(groups) == ["unequal_group"]
    assert ["unequal_group" in str(each.message) for each in caught] == [True]


async def test_failures_withhold_only_a_verdict_that_they_could_turn(url, tmp_path):
    def failing(tasks, pay):
        async def policy(episode):
            assert episode.task_index >= tasks
            return {"pay": pay, "done": True}

        return policy

    result = await compared(tmp_path / "a", url, picky=failing(30, 1), steady=paying(0.7))
    assert (result.cells[1].mean, kinds(result.cells[1])) == (1, ["failures"])
    assert "the unknown episodes of picky" in result.comparisons[0].withheld
    result = await compared(tmp_path / "b", url, picky=failing(3, 1), steady=paying(0))
    assert (kinds(result.cells[0]), result.comparisons[0].better) == (["failures"], "picky")


async def test_a_metric_that_often_fails_is_doubted(url, tmp_path):
    metrics = {"odd": lambda episode: 1 / (episode.task_index % 2)}
    cell = await doubted(tmp_path, url, paying(1), episodes=6, metrics=metrics)
    assert "odd failed on 3 of 6" in cell.doubts[0].message


async def test_a_metric_does_not_drop_the_losses(url, tmp_path):
    async def policy(episode):
        return {"pay": None if episode.task_index % 4 else 1, "done": True}

    options = {"episodes": 8, "metrics": {"won": "sum"}}
    cell = await doubted(tmp_path / "a", url, policy, missing_reward=0, **options)
    assert (cell.metrics, cell.doubts) == ({"won": 0.25}, [])
    cell = await doubted(tmp_path / "b", url, policy, score="observation.turn", **options)
    assert (cell.metrics, cell.doubts) == ({"won": 0.25}, [])


async def test_a_field_that_is_never_found_is_not_a_clean_zero(url, tmp_path):
    options = {"score": "observation.tpyo", "missing_reward": 0, "max_steps": 2, "episodes": 3}
    cell = await doubted(tmp_path, url, stepping, **options)
    assert "has no 'tpyo'" in cell.doubts[0].message


async def test_tasks_sorted_by_kind_are_no_shared_state(url, tmp_path):
    tasks = [{"seed": seed, "kind": "easy" if seed < 4 else "hard"} for seed in range(40)]
    assert kinds(await doubted(tmp_path, url, paying(1), tasks=tasks, concurrency=4)) == []


async def test_a_reply_that_cannot_be_compared_stops_nothing(url):
    class Linked(Adapter):
        def result(self, result):
            tree = {frozenset([1]): 1}
            tree["parent"] = tree
            return replace(result, observation=tree)

    [cell] = (await run(url, paying(1), adapter=Linked(), episodes=8, samples=2)).cells
    assert (cell.outcomes, cell.doubts) == ({"done": 16}, [])


async def test_a_resume_doubts_the_stored_episodes_too(url, tmp_path):
    await run(f"{url}/onequestion", paying(1), episodes=5, out=tmp_path)
    cell = await doubted(tmp_path, f"{url}/onequestion", paying(1), episodes=8)
    assert kinds(cell) == ["identical_tasks"]


@pytest.mark.slow
async def test_healthy_runs_are_seldom_doubted(url):
    def guessing(chance):
        async def policy(episode):
            return {
                "guess": chance.randrange(8),
                "pay": chance.random(),
                "done": chance.random() < 0.4,
            }

        return policy

    async def constant(episode):
        return {"guess": 3, "pay": 1, "done": True}

    raised = []
    for number in range(200):
        chance = random.Random(number)
        env = chance.choice([url, f"{url}/three", f"{url}/secret", "builtin:guess"])
        builtin = env.startswith("builtin")
        policy = chance.choice(["best", "random"] if builtin else [guessing(chance), constant])
        options = {
            "episodes": chance.choice([1, 2, 3, 5, 8, 13, 20, 40, 100]),
            "samples": chance.choice([1, 1, 2, 4]),
            "concurrency": chance.choice([1, 2, 8, 32]),
        }
        [cell] = (await run(env, policy, first_seed=number * 100, **options)).cells
        assert cell.ok
        if cell.doubts:
            raised.append((env, policy, options, cell.doubts))
    print(f"{len(raised)} of 200 were doubted")
    assert len(raised) <= 2, "\n".join(map(str, raised))
