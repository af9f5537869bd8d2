"""Step advantages, and means over trees, against values that can be computed."""

import statistics
from collections import defaultdict

import pytest

import rollout
from rollout import Decision, EndEpisode, Episode, Group, Local, Pool, Step, StepResult, Tree
from rollout.episodes.credit import give_credit
from tests.support.tree_envs import Cliff, climber, true_value


def leaf(sample, reward, branched_from=None, *, seen="abcd", outcome="done", weight=1.0):
    steps = [Step({}, {"at": each}, None, False) for each in seen[1:]]
    first = StepResult({"at": seen[0]}, None, False, {})
    episode = Episode({}, 0, sample, first=first, steps=steps, outcome=outcome, reward=reward)
    episode.branched_from, episode.weight = branched_from, weight
    return episode


def advantages(*group, by=None):
    give_credit(group, by)
    return [[step.advantage for step in each.steps] for each in group]


def test_a_step_has_the_mean_below_it_less_that_below_the_fork_before():
    group = leaf(0, 8), leaf(1, 4, (0, 2)), leaf(2, 3, (0, 1)), leaf(3, 1)
    assert advantages(*group) == [[1, 1, 2], [1, 1, -2], [1, -2, -2], [-3, -3, -3]]
    assert [each.trained_from for each in group] == [0, 2, 1, 0]


def test_a_lost_leaf_leaves_the_estimates_and_its_sibling_stands_in():
    group = leaf(0, None, outcome="lost"), leaf(1, 4, (0, 2)), leaf(2, 1), leaf(3, 3, (2, 2))
    assert advantages(*group) == [[None] * 3, [1, 1, 0], [-1, -1, -1], [-1, -1, 1]]
    assert [each.trained_from for each in group[1:]] == [0, 0, 2]


def test_roots_with_no_weight_stay_out_of_the_baseline_unless_no_other_has_a_score():
    group = leaf(0, 0, weight=2), leaf(1, 1, weight=0), leaf(2, 1), leaf(3, 1, (2, 2))
    assert [each[0] for each in advantages(*group)] == [-0.5, 0.5, 0.5, 0.5]
    assert Group({}, [leaf(0, None, outcome="lost", weight=2), leaf(1, 3, weight=0)]).mean == 3


def test_steps_of_a_leaf_that_was_lost_with_its_worker_are_not_trained_twice():
    group = leaf(0, 1), Episode({}, 0, 1, outcome="lost"), leaf(2, 0, (1, 2))
    give_credit(group)
    assert group[2].trained_from == 2


def test_rounding_is_no_advantage():
    assert advantages(leaf(0, 0.1), leaf(1, 0.1, (0, 1)), leaf(2, 0.1, (0, 1)))[0] == [0, 0, 0]


def test_equal_states_are_the_baseline_until_the_next_that_is_shared():
    group = leaf(0, 6, seen="abcx"), leaf(1, 2, seen="abdx"), leaf(2, 1, seen="aefx")
    assert advantages(*group, by="states") == [[3, 2, 2], [-1, -2, -2], [-2, -2, -2]]


async def play(policy=climber, *, tasks, **options):
    # One process plays on, and forks are replays, which makes thousands of episodes quick.
    pool = Pool(Local(Cliff, max_sessions=1), size=1, resume="replay", reuse=True)
    async with pool, rollout.collect(pool, policy, episodes=tasks, **options) as groups:
        return [group async for group in groups], groups.metrics()


@pytest.mark.parametrize("options", [{"tree": Tree([1, 2, 3], width=3)}, {"credit": "states"}])
async def test_step_advantages_converge_on_the_true_ones(options):
    groups, _ = await play(tasks=10, group_size=270, **options)
    errors = defaultdict(list)
    for episode in (each for group in groups for each in group.episodes):
        states = [tuple(each.observation.values()) for each in (episode.first, *episode.steps)]
        for at in range(episode.trained_from, len(episode.steps)):
            true = true_value(*states[at + 1]) - true_value(*states[at])
            # A fork's own mean includes this branch, which is one of three.
            errors[states[at : at + 2][0], states[at + 1]].append(
                episode.steps[at].advantage - true * (2 / 3 if at and "tree" in options else 1)
            )
    assert len(errors) == 12
    assert max(abs(statistics.fmean(each)) for each in errors.values()) < 0.04


@pytest.mark.parametrize("at", [[1, 2, 3], lambda episode: episode.observation["height"] > 0])
async def test_the_mean_of_trees_is_the_policys_though_good_episodes_have_more_leaves(at):
    groups, metrics = await play(tasks=500, group_size=8, tree=Tree(at))
    true = true_value(0, 0)
    assert statistics.fmean(each.mean for each in groups) == pytest.approx(true, abs=0.025)
    assert metrics["episodes/reward"] == pytest.approx(true, abs=0.025)
    assert statistics.fmean(each for group in groups for each in group.rewards) > true + 0.08


async def test_each_turn_is_trained_once_with_its_steps_advantage_and_so_is_a_forfeit():
    async def policy(episode):
        step = len(episode.steps)
        decision = Decision({"by": 1}, prompt_ids=[0, 1, 2] * step + [0], completion_ids=[1, 2])
        if episode.sample == 1:
            raise EndEpisode("no valid action", decision)
        return decision

    [group], _ = await play(policy, tasks=1, group_size=2, tree=Tree([2]))
    [trunk], [branch] = map(rollout.training_rows, group.episodes)
    assert trunk.mask == [1, 1, 0] * 3 + [1, 1] and branch.mask == [0] * 6 + [1, 1]
    assert trunk.advantages == [0] * 6 + [0.5, 0.5, 0, 0.5, 0.5]
    assert branch.advantages == [0] * 6 + [-0.5, -0.5]
