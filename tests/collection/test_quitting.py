"""Once steps cost, a forfeit with no price gets no better a training row than a played episode."""

import asyncio

import pytest

import rollout
from rollout import Decision, EndEpisode, Feeder, Mix, Pool
from rollout.episodes.episode import Episode, Job, Step
from rollout.trainers.bridge import Bridge
from rollout.trainers.connection import Connection
from rollout_transports.messages import StepResult


async def quitting(episode):
    """The samples that the task names give no action."""
    context = [1] * (2 * len(episode.steps) + 1)
    decision = Decision({"word": "sky"}, prompt_ids=context, completion_ids=[1])
    if episode.sample in episode.meta["quits"]:
        raise EndEpisode("no valid action", decision)
    return decision


def costly(episode):
    return -len(episode.steps) - episode.sample * bool(episode.steps)


async def groups_for(*quits, **options):
    tasks = [{"seed": seed, "quits": each} for seed, each in enumerate(quits)]
    options = {"group_size": 3, "score": costly, "meta": ["quits"], **options}
    async with (
        Pool("builtin:cue", size=1) as pool,
        rollout.collect(pool, quitting, tasks, **options) as groups,
    ):
        return [group async for group in groups], groups.metrics()


def rewards_in_rows(group):
    flat = [rollout.flatten(each).reward for each in group.episodes]
    assert flat == [row.reward for each in group.episodes for row in rollout.training_rows(each)]
    return flat


async def test_a_forfeits_rows_have_its_groups_lowest_reward():
    [group], metrics = await groups_for([0])
    assert (group.rewards, rewards_in_rows(group)) == ([0, -4, -5], [-5, -4, -5])
    assert group.advantages(scale=False) == pytest.approx([-1 / 3, 2 / 3, -1 / 3])
    assert metrics["episodes/reward"] == -3


async def test_a_group_of_forfeits_has_the_lowest_reward_of_the_job():
    [_, group], _ = await groups_for([], [0, 1, 2])
    assert (rewards_in_rows(group), group.advantages()) == ([-5] * 3, [0] * 3)


async def test_a_priced_forfeit_keeps_its_price():
    [group], _ = await groups_for([0], forfeit_reward=0)
    assert rewards_in_rows(group) == [0, -4, -5]


async def test_a_reward_that_the_user_changes_afterwards_is_used():
    [group], _ = await groups_for([0])
    group.episodes[1].reward = -9
    assert rollout.flatten(group.episodes[1]).reward == -9
    assert group.advantages()[0] == min(group.advantages())


async def test_rows_that_differ_by_rounding_are_equal():
    [group], _ = await groups_for([], score=lambda episode: 0.3 if episode.sample else 0.1 + 0.2)
    assert len(set(rewards_in_rows(group))) == 1


async def test_an_env_of_a_mix_has_its_own_score_timeout():
    async def hanging(episode):
        await asyncio.Event().wait()

    async with Pool("builtin:cue", size=1) as pool:
        options = {"score": hanging, "score_timeout": 0.05}
        mix = Mix({"cue": (pool, [{"quits": []}], 1, options)})
        async with Feeder(mix, quitting, meta=["quits"]) as feeder:
            with pytest.warns(UserWarning, match="score_timeout"):
                [group] = await feeder.take(1)
    assert group.advantages() == [None]


@pytest.mark.parametrize(
    ("has_tools", "score", "env_ends", "quits"),
    [
        (True, None, False, False),
        (True, None, True, True),
        (True, costly, True, False),
        (False, None, False, True),
        (False, costly, False, False),
        (False, costly, True, True),
    ],
)
def test_an_answer_is_quitting_unless_episodes_are_meant_to_end_so(
    has_tools, score, env_ends, quits
):
    [env] = Connection(Bridge("builtin:cue", score=score).settings).envs.values()
    env.has_tools = has_tools
    steps = [Step({}, {}, -1.0, env_ends)]
    other = Episode({}, first=StepResult({}), steps=steps, outcome="done", reward=-1.0)
    other.steps_cost = True
    env.count(Job({}), other)
    answered = Episode({}, first=StepResult({}), outcome="done", answer="42")
    assert env.has_quit(answered) == quits
