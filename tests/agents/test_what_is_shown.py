"""A model is told how to act, and is not shown what the env keeps beside an observation."""

import pytest

import rollout
from rollout import Adapter
from tests.support.chat_server import chat_server
from tests.support.model_play import play
from tests.support.scripted import scripted

UNTYPED = """
class Env:
    def reset(self, seed=None):
        return {observation}, {{"answer": 4242}}

    def step(self, action):
        return {observation}, 0.4242, False, False, {{"answer": 4242}}
"""


def untyped(folder, observation):
    (file := folder / "untyped_env.py").write_text(UNTYPED.format(observation=observation))
    return f"local:{file}:Env"


async def test_an_env_with_no_action_schema_stops_the_run_before_the_model_plays(tmp_path):
    async with chat_server(lambda body: "{}") as model, scripted() as served:
        for env in served.url, untyped(tmp_path, '"text"'):
            policy = {"model": "m", "base_url": model.url}
            [cell] = (await rollout.run(env, policy, episodes=2)).cells
            assert "no schema" in cell.stopped and "--system" in cell.stopped
    assert not model.bodies and not served.steps


class Told(Adapter):
    def instructions(self, schema=None):
        return "Reply with {}."


@pytest.mark.parametrize(
    "told",
    [{"system": "Reply with {}."}, {"template": "{{ turn }}: reply with {}."}, {"adapter": Told()}],
)
async def test_the_users_own_instructions_stand_in_for_a_schema(told):
    async with scripted() as served:
        episode, _ = await play(lambda body: "{}", served.url, playing={"max_steps": 1}, **told)
    assert len(episode.steps) == 1


@pytest.mark.parametrize("observation", ['"text"', '""', "{}", '{"board": None}'])
async def test_neither_a_gym_envs_info_nor_its_reward_reaches_the_prompt(tmp_path, observation):
    env, playing = untyped(tmp_path, observation), {"max_steps": 2}
    episode, bodies = await play(lambda body: "{}", env, playing=playing, system="Reply with {}.")
    assert episode.steps[0].metadata["answer"] == 4242 and len(bodies) == 2
    assert "4242" not in str(bodies)
