"""Replies whose reward or ending is not plain to see."""

import json
import math

import pytest

from rollout import ProtocolError, RolloutError, Wire
from rollout_transports.dialects import Dialect, HttpBodies
from rollout_transports.errors import WrongWire
from rollout_transports.messages import encode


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
    ("rewards", "named"),
    [
        ([{"speed": 1, "accuracy": 2}], "reward=reward.speed or --wire reward=reward.accuracy"),
        ([{"x": 0, "o": 0}, {"x": 1, "o": -1}], "reward.x = 1, reward.o = -1"),
        ([0, {"x": 1, "o": -1}], "reward.x = 1, reward.o = -1"),
        ([{"x": 1}, {"o": 1}], "no reward.x"),
        ([[None, None], [1, -1]], "reward.0 = 1, reward.1 = -1"),
    ],
)
def test_parts_that_may_be_the_players_are_kept_and_are_no_one_reward(rewards, named):
    result = read(*map(paid, rewards))
    assert (result.reward, result.metadata["reward_parts"]) == (None, rewards[-1])
    assert named in result.metadata["several_rewards"]


def test_a_stated_part_is_the_reward_whatever_the_others_are():
    assert read(paid({"speed": 1, "accuracy": math.nan}), reward="reward.speed").reward == 1
    assert read(paid({"speed": 1}), reward="info.score").reward is None
    assert "non_finite_reward" in read(paid([1, math.nan])).metadata


@pytest.mark.parametrize(
    "reply", [[{"error": "no such task"}, 400], {"status": "error", "message": "no such task"}]
)
def test_a_reset_that_fails_with_a_200_is_no_observation(reply):
    with pytest.raises(RolloutError, match="no such task"):
        HttpBodies(Wire()).parse("reset", json.dumps(reply).encode())


def test_truncated_beside_done_alone_ends_nothing():
    raw = b'{"output": "...", "truncated": true, "reward": 1, "done": false}'
    assert not HttpBodies(Wire()).parse("step", raw).done


def read(*replies, kind="step", **wire):
    dialect = HttpBodies(Wire(**wire))
    return [dialect.parse(kind, json.dumps(each).encode()) for each in replies][-1]


def paid(reward, /, **observation):
    return {"observation": observation, "reward": reward, "done": False}


@pytest.mark.parametrize(
    ("first", "later", "named"),
    [
        (paid(None, reward=10), paid(20, reward=30), "reward=observation.reward"),
        (paid(1, reward=1), paid(None, reward=2), "reward=observation.reward"),
        (paid({"value": 1, "total": 1}), paid({"value": 1, "total": 2}), "reward=reward.total"),
    ],
)
def test_rewards_that_agree_at_first_stop_the_run_when_they_part(first, later, named):
    with pytest.raises(WrongWire, match=named):
        read(first, later)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (paid({"value": 1}), paid({"score": 5})),
        (paid({"value": 1}), paid(5)),
        (paid(1), paid({"value": 5})),
        (paid(1), {"state": {}, "reward": 1, "done": False}),
        (paid(1), {"observation": {}, "reward": 1, "is_done": True}),
        ({"x": 1, "reward": 1, "done": False}, paid(1)),
    ],
)
def test_a_later_reply_of_another_shape_is_refused(first, later):
    assert read(later).reward  # though it could have been the first
    with pytest.raises(ProtocolError):
        read(first, later)


def test_the_rewards_place_is_fixed_by_the_first_step_that_is_paid():
    assert read(paid(None), paid({"value": 2, "penalty": 1})).reward == 2
    assert read(paid({"value": 2}), paid(None)).reward is None


def test_the_second_item_of_a_gym_reset_is_metadata():
    first = read(["text", {"answer": 7}], kind="reset")
    assert (first.observation, first.metadata) == ({"observation": "text"}, {"answer": 7})


@pytest.mark.parametrize("beside", ["task", "message", "task_id"])
def test_a_reset_is_shown_whole_if_its_state_is_only_a_part(beside):
    reply = {beside: "Reach the door", "state": {"x": 0}}
    assert read(reply, kind="reset").observation == reply
    assert read({"state": {"x": 0}, "info": {}}, kind="reset").observation == {"x": 0}


@pytest.mark.parametrize("kind", ["reset", "step"])
@pytest.mark.parametrize("reward", [1, None, {"value": 1}])
@pytest.mark.parametrize("inside", [False, True])
def test_a_flat_replys_observation_has_no_reward_and_no_info(kind, reward, inside):
    flat = {"text": "go", "reward": reward, "done": False, "info": {"answer": 7}}
    result = read({"result": flat} if inside else flat, kind=kind)
    assert (result.observation, result.metadata["answer"]) == ({"text": "go"}, 7)


def test_nor_has_it_a_reward_that_is_stated_under_another_name():
    result = read({"text": "go", "points": 3, "done": True}, reward="points")
    assert (result.observation, result.reward) == ({"text": "go"}, 3)


@pytest.mark.parametrize(
    ("reply", "truncated"),
    [
        ([{}, 1, False, True, {}], True),
        ([{}, 1, True, True, {}], False),
        ({"obs": {}, "reward": 1, "terminated": False, "truncated": True}, True),
        ({"x": 1, "reward": 1, "terminated": False, "truncated": True}, True),
        ({"observation": {}, "reward": 1, "done": True, "truncated": True}, True),
        ({"observation": {}, "done": True, "terminated": True, "truncated": False}, False),
    ],
)
def test_truncated_means_what_gymnasium_says(reply, truncated):
    result = read(reply)
    assert (result.done, result.truncated) == (True, truncated)


def test_a_gym_tuples_observation_is_not_looked_into():
    result = read([{"reward": 5, "done": True}, None, False, False, {}])
    assert (result.observation, result.reward, result.done) == (
        {"reward": 5, "done": True},
        None,
        False,
    )


def test_a_standard_frame_may_be_truncated_and_may_not_change_its_shape():
    dialect, data = Dialect(), paid(1.0) | {"done": True, "truncated": True}
    assert dialect.parse("step", encode({"type": "observation", "data": data})).truncated
    with pytest.raises(ProtocolError, match="needs an 'observation'"):
        dialect.parse("step", encode({"type": "observation", "data": {"x": 1, "done": True}}))


@pytest.mark.parametrize("reward", [{"x": 1, "o": -1}, [1, -1]])
def test_a_stock_servers_frame_may_pay_by_player(reward):
    result = Dialect().parse("step", encode({"type": "observation", "data": paid(reward, turn=0)}))
    assert (result.reward, result.metadata["reward_parts"]) == (None, reward)
