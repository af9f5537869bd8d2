"""Doubts and counts that rest on comparing replies, whatever their fields are called."""

import pytest

from rollout import Episode, Pool, Step, StepResult, collect, report, run
from rollout.episodes.episode import Job
from rollout.episodes.reply_comparison import ReplyComparison
from tests.scores.test_doubts import doubted, kinds, paying, stepping
from tests.support.history import seeds
from tests.support.score_envs import LABELS

pytestmark = pytest.mark.anyio


def starts_in(directory):
    [cell] = report(directory).cells
    return cell.distinct_starts


async def wording_anew(episode):
    return {"pay": 1, "done": True, "guess": episode.task_index * 100 + episode.sample}


@pytest.mark.parametrize("samples", [1, 3])
async def test_a_count_of_cards_is_no_shared_state(url, tmp_path, samples):
    options = {"episodes": 40, "samples": samples, "concurrency": 8}
    assert kinds(await doubted(tmp_path, f"{url}/blackjack", stepping, **options)) == []


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("label", LABELS)
async def test_24_seeds_deal_4_problems_whatever_labels_them(url, tmp_path, label, samples):
    options = {"episodes": 24, "samples": samples, "reset": {"label": label}}
    assert kinds(await doubted(tmp_path, f"{url}/alerts", paying(1), **options)) == []
    assert starts_in(tmp_path) == 4


@pytest.mark.parametrize("label", LABELS)
async def test_a_number_that_the_seed_decides_is_no_id(url, tmp_path, label):
    reset = {"problem": "own", "label": label}
    assert not kinds(await doubted(tmp_path, f"{url}/alerts", paying(1), episodes=24, reset=reset))
    assert starts_in(tmp_path) == 24


async def test_a_lone_random_number_may_be_an_id_or_the_problem(url, tmp_path):
    reset = {"problem": "any number"}
    assert not kinds(await doubted(tmp_path, f"{url}/alerts", paying(1), episodes=24, reset=reset))
    assert starts_in(tmp_path) is None


def test_starts_are_counted_past_the_sample():
    replies = ReplyComparison(())
    for index in range(12_000):
        episode = Episode({}, first=StepResult({"question": f"number {index % 7001}"}))
        if index % 2:
            replies.add(Job({"seed": index}, index), episode, grouped=False)
        else:
            replies.add_start(Job({"seed": index}, index), episode)
    assert replies.distinct_starts == 7001


@pytest.mark.parametrize("label", ["uuid", "short", "number"])
async def test_a_random_id_warns_no_trainer(url, label):
    tasks = [{**task, "label": label} for task in seeds(6)]
    async with (
        Pool(f"{url}/alerts", size=4) as pool,
        collect(pool, paying(1), tasks, group_size=4) as groups,
    ):
        assert len([each async for each in groups]) == 6
    assert kinds(groups) == []


@pytest.mark.parametrize("label", ["none", "uuid", "short"])
@pytest.mark.parametrize("problem", ["any of four", "any text", "any number"])
async def test_members_with_different_problems_are_found(url, tmp_path, problem, label):
    options = {"episodes": 6, "samples": 4, "reset": {"problem": problem, "label": label}}
    cell = await doubted(tmp_path, f"{url}/alerts", wording_anew, **options)
    assert kinds(cell) == ["unequal_group"]
    assert "alerts.source.text" in cell.doubts[0].message


@pytest.mark.parametrize("label", ["uuid", "short", "clock"])
async def test_a_label_does_not_hide_copies_of_one_task(url, tmp_path, label):
    tasks = [{"index": index, "label": label} for index in range(12)]
    cell = await doubted(tmp_path, f"{url}/alerts", wording_anew, tasks=tasks)
    assert (kinds(cell), starts_in(tmp_path)) == (["identical_tasks"], 1)


@pytest.mark.parametrize("problem", ["any of four", "any text", "any number"])
async def test_an_env_that_draws_its_own_tasks_is_found(url, tmp_path, problem):
    (tasks := tmp_path / "tasks.csv").write_text("question\n" + "\n".join(map(str, range(40))))
    options = {"tasks": tasks, "reset": {"problem": problem}}
    # Four problems may come alike in the few resets, in one run of 1,000.
    found = [
        kinds(await doubted(tmp_path / name, f"{url}/alerts", paying(1), **options))
        for name in "ab"
    ]
    assert ["ignored_tasks"] in found


async def test_tasks_that_choose_only_a_level_are_not_ignored(url, tmp_path):
    tasks = [{"level": level, "problem": "any text"} for level in ["easy", "hard"] * 10]
    assert kinds(await doubted(tmp_path, f"{url}/alerts", paying(1), tasks=tasks)) == []


async def test_a_count_of_resets_is_found_on_one_socket(url, tmp_path):
    cell = await doubted(tmp_path, f"{url}/counting", paying(1), episodes=8, concurrency=1)
    assert kinds(cell) == ["shared_state"]


async def test_the_trial_takes_no_step(url, tmp_path):
    async def policy(episode):
        return {"touch": str(tmp_path / "steps"), "pay": episode.task_index, "done": True}

    await run(f"{url}/alerts", policy, tasks=seeds(10), reset={"problem": "any text"})
    assert (tmp_path / "steps").read_text() == "x" * 10


def test_a_clock_that_ticks_after_the_first_sockets_is_no_shared_state():
    replies = ReplyComparison(())
    for index in range(24):
        first = StepResult({"question": f"number {index}", "at": 1_800_000_000 + index // 8})
        episode = Episode({"seed": index}, index, first=first)
        episode.reused_socket = index >= 8
        replies.add(Job(episode.task, index), episode, grouped=False)
    assert replies.doubts(())["shared_state"] is None


@pytest.mark.parametrize(
    ("values", "doubted"), [([0.012, 0.013], False), ([3, 5], True), (["low", "high"], True)]
)
def test_a_steps_timing_is_no_other_problem_but_its_answer_is(values, doubted):
    replies = ReplyComparison(())
    for sample, value in enumerate(values):
        steps = [Step({"guess": 1}, {"x": value}, 0, True)]
        episode = Episode({}, sample=sample, first=StepResult({"x": None}), steps=steps)
        replies.add(Job({}, 0, sample), episode, grouped=True)
    assert bool(replies.doubts(())["unequal_group"]) is doubted
