"""Replies and actions that are not objects."""

import pytest

import rollout
from rollout import ProtocolError
from rollout_transports.wire.replies import Reader
from rollout_transports.wire.shape import Wire


def test_an_array_of_two_numbers_is_not_an_observation_and_its_info():
    with pytest.raises(ProtocolError):
        Reader(Wire()).read("reset", [-0.5, 0.0])


async def test_a_bare_action_under_another_key_is_a_forfeit(tmp_path):
    (tmp_path / "bare.py").write_text(
        "class Env:\n    def reset(self): return 0\n    def step(self, a: int): return 0, 1, True"
    )

    def policy(episode):
        return {"move" if episode.task["seed"] else "action": 3}

    [cell] = (await rollout.run(f"local:{tmp_path}/bare.py:Env", policy, episodes=2)).cells
    assert (cell.mean_reward, cell.outcomes) == (0.5, {"done": 1, "truncated": 1})
