"""Replies whose reward or ending is not plain to see."""

import json

import pytest

from rollout import RolloutError, Wire
from rollout_transports.dialects import HttpBodies, caution_of


@pytest.mark.parametrize(
    ("reward", "read"),
    [
        ({"value": 2, "cumulative": 9, "bonus": 1}, 2),
        ({"score": 0.5, "max_score": 1, "feedback": "fine"}, 0.5),
        ({"total": 3, "speed": 1, "accuracy": 2}, 3),
        ({"progress": 4, "message": ""}, 4),
        ({"value": None, "penalty": 1}, None),
        ({"value": 1, "score": 1}, 1),
        ({"step_reward": 1, "total_reward": 5}, "reward.total_reward = 5"),
        ({"total": 5, "immediate": 1}, "reward.immediate = 1"),
        ({"speed": 1, "accuracy": 2}, "reward=reward.speed or --wire reward=reward.accuracy"),
        ({"score": 5, "delta": 1}, "reward.delta = 1"),
        ({"feedback": "fine"}, "has no number"),
    ],
)
def test_the_number_in_a_rewards_object(reward, read):
    raw = json.dumps({"observation": {}, "reward": reward, "done": False}).encode()
    if isinstance(read, str):
        with pytest.raises(RolloutError, match=read):
            HttpBodies(Wire()).parse("step", raw)
    else:
        assert HttpBodies(Wire()).parse("step", raw).reward == read


@pytest.mark.parametrize(
    "reply", [[{"error": "no such task"}, 400], {"status": "error", "message": "no such task"}]
)
def test_a_reset_that_fails_with_a_200_is_no_observation(reply):
    with pytest.raises(RolloutError, match="no such task"):
        HttpBodies(Wire()).parse("reset", json.dumps(reply).encode())


def test_truncated_beside_done_alone_ends_nothing():
    raw = b'{"output": "...", "truncated": true, "reward": 1, "done": false}'
    assert not HttpBodies(Wire()).parse("step", raw).done


def test_rewards_from_two_places_are_a_caution():
    dialect = HttpBodies(Wire())
    for reward, total in [(None, 10), (20, 20)]:
        assert not caution_of(dialect)
        reply = {"observation": {"reward": total}, "reward": reward, "done": False}
        dialect.parse("step", json.dumps(reply).encode())
    assert "reward=observation.reward" in caution_of(dialect)
