"""The statistics of `rollout branch`, on counts that are drawn from known curves."""

import pytest
from pytest import approx

from rollout.runs.branch_result import BranchResult
from rollout.runs.branch_verdict import give_verdict, steps_in_doubt
from rollout.runs.losing_step import lowest_chance
from rollout.store.curves import BranchPoint


def points(chances, episodes=100, unknown=(), gap=1):
    unknown = dict(unknown)
    return [
        BranchPoint(
            step=at * gap,
            episodes=episodes,
            successes=round(chance * (episodes - unknown.get(at, 0))),
            unknown=unknown.get(at, 0),
            chance=chance,
            range=(0, 1),
            interval=(0, 1),
            mean_reward=None,
            mean_range=None,
        )
        for at, chance in enumerate(chances)
    ]


def judged(found, has_succeeded=False):
    names = {"cell": "", "task_index": 0, "sample": 0, "policy": "", "success": ""}
    result = BranchResult(**names, steps=found[-1].step + 1, points=found)
    give_verdict(result, has_succeeded)
    return result


def verdict(found, has_succeeded=False):
    result = judged(found, has_succeeded)
    return result.verdict, result.lost_at


@pytest.mark.parametrize(
    ("chances", "expected"),
    [
        ([0.8, 0.8, 0.8, 0, 0], ("lost", 3)),
        ([0.3, 0.5, 0.7, 0.9], ("lost", 4)),
        ([0.9, 0.9, 0.15, 0.15, 0.15], ("lost", 2)),
        ([0.9, 0.1, 0.1, 0.9, 0, 0], ("lost", 4)),  # the first fall was made good
        ([0.9, 0.9, 0.6, 0.6, 0.35, 0.35, 0], ("lost", 6)),
        ([0.9 - 0.09 * step for step in range(10)], ("no_single_step", None)),
        ([0.02, 0.03, 0.01, 0.02], ("never_likely", None)),
    ],
)
def test_a_step_is_named_only_if_it_stands_out(chances, expected):
    assert verdict(points(chances)) == expected


def test_a_costly_step_is_told_although_a_later_one_lost_the_episode():
    chances = [0.9, 0.9, 0.15, 0.3, 0.5, 0]
    result = judged(points(chances))
    assert (result.lost_at, result.drops) == (5, [2, 5]) and "dropped at step 2" in result.finding
    assert judged(points(chances, unknown={2: 80})).drops == [5]
    assert {1, 2} <= {*steps_in_doubt(points([1, 1, 0.6, 0.6, 0], 16), False, is_first=False)}


def test_a_few_episodes_prove_nothing():
    assert verdict(points([1, 0, 1, 0, 0], episodes=1)) == ("no_single_step", None)


def test_a_verdict_must_hold_whatever_the_unknown_episodes_scored():
    cliff = [0.8, 0.8, 0, 0]
    assert verdict(points(cliff, unknown={2: 5})) == ("lost", 2)
    assert verdict(points(cliff, unknown={2: 80})) == ("unknown", None)
    assert verdict(points([0, 0, 0], unknown={1: 50})) == ("unknown", None)


def test_an_episode_that_broke_off_is_not_taken_to_end_in_a_miss():
    assert verdict(points([0.8] * 4), None) == ("no_single_step", None)


def test_more_episodes_go_to_the_likely_fall_until_it_is_clear():
    cliff = points([0.8, 0.8, 0, 0], 16)
    assert steps_in_doubt(cliff, False, is_first=True) == [1, 2]
    assert steps_in_doubt(points([0.8, 0.8, 0, 0]), False, is_first=False) == []
    assert steps_in_doubt(points([0.8, 0.8, 0, 0], gap=10), False, is_first=False) == [15]


def test_the_interval_is_the_exact_binomial_one():
    assert [lowest_chance(*each) for each in [(0, 9), (5, 10), (16, 16), (1, 1000)]] == approx(
        [0, 0.187086, 0.025 ** (1 / 16), 1 - 0.975**0.001], rel=1e-5
    )
