"""Whatever a server says of itself or replies, only a result or a typed error comes out."""

import json
import random
from contextlib import suppress

import pytest

from rollout import RolloutError, Wire
from rollout_transports.dialects import HttpBodies, StatedFrames, caution_of
from rollout_transports.wire.openapi import Api
from rollout_transports.wire.routes import Routes
from tests.support import by_hand as servers
from tests.support.by_hand import ByHand, Shape, reply_in

ODD = [None, True, 7, 10**400, "", "..", "a\r\nb", "\U0001f600", [], [[]], [{}], {}, {"": {}}]
ODD.append({"$ref": "#/components/schemas/Step"})


def damaged(value, draw, rate):
    if draw.random() < rate:
        return draw.choice(ODD)
    if isinstance(value, dict):
        kept = (key for key in value if draw.random() > rate)
        return {key: damaged(value[key], draw, rate) for key in kept}
    return [damaged(each, draw, rate) for each in value] if isinstance(value, list) else value


@pytest.mark.parametrize("session", servers.SESSIONS)
def test_a_damaged_description(session):
    draw, built = random.Random(1), 0
    for action in servers.ACTIONS:
        document = ByHand(Shape(action=action, session=session)).app().openapi()
        for _ in range(60):
            routes = Routes(Wire(), Api(damaged(document, draw, 0.04)))
            json.dumps([routes.action_schema(), list(routes.cautions({"a": 1}, stateless=False))])
            with suppress(RolloutError):
                _, proposed = routes.reset_request({"task": draw.choice(ODD), "seed": 1})
                ticket = routes.ticket(proposed, [{"env_id": draw.choice(ODD)}])
                step = routes.step_request(b'{"action": {"move": 1}}', ticket)
                assert step.path.startswith("/step") and "/.." not in step.path
                assert "\n" not in f"{step.query}{list(step.headers.values())}".replace("\\n", "\n")
                built += 1
    assert built > 50


@pytest.mark.parametrize("form", servers.REPLIES)
def test_a_damaged_reply(form):
    draw, read = random.Random(1), 0
    for _ in range(500):
        reply = damaged(reply_in(form, {"moves": []}, 1.5, False), draw, 0.1)
        wire = draw.choice([Wire(), Wire(reward="reward.0", observation="observation", done="2")])
        with suppress(RolloutError):
            dialect = draw.choice([HttpBodies, StatedFrames])(wire)
            result = dialect.parse(draw.choice(["reset", "step"]), json.dumps(reply).encode())
            kinds = [type(each) for each in (result.observation, result.done, result.metadata)]
            assert kinds == [dict, bool, dict] and isinstance(result.reward, float | None)
            read += 1
    assert read > 20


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
