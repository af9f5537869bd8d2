"""What a plain object's `reset` and `step` return, read as Gymnasium means it."""

import pytest

import rollout
from rollout import Pool, ProtocolError, StepResult
from rollout.testing import FaultRelay
from tests.support import hosted_envs
from tests.support.gateways import ask, gateway, socket_to
from tests.support.hosts import ENVS, hosting

IN_PLACE = f"local:{ENVS}:InPlace"
TRICKY = {"observation": 1, "reward": 5, "done": True, "info": {"a": 1}}


@pytest.fixture(scope="module")
def scripted():
    with hosting(f"{ENVS}:Scripted") as host:
        yield host.url


@pytest.mark.parametrize(
    ("returned", "observation", "metadata"),
    [
        (["text", {"answer": 7}], {"observation": "text"}, {"answer": 7}),
        ([[1, 2], {"answer": 7}], {"observation": [1, 2]}, {"answer": 7}),
        ([None, {"answer": 7}], {"observation": None}, {"answer": 7}),
        ([{"q": "?"}, {"answer": 7}], {"q": "?"}, {"answer": 7}),
        ([TRICKY, {}], TRICKY, {}),
        ([14, 404], {"observation": [14, 404]}, {}),
        ({"task": "sort", "state": {"at": 1}}, {"task": "sort", "state": {"at": 1}}, {}),
        ({"observation": "text", "info": {"answer": 7}}, {"observation": "text"}, {"answer": 7}),
    ],
)
async def test_a_reset(scripted, returned, observation, metadata):
    async with Pool(scripted, size=1) as pool, pool.session() as env:
        assert await env.reset(returns=returned) == StepResult(observation, None, False, metadata)


@pytest.mark.parametrize(
    ("returned", "result"),
    [
        (
            ["text", 1, False, False, {"answer": 7}],
            StepResult({"observation": "text"}, 1, False, {"answer": 7}),
        ),
        ([{}, 1, False, True, {}], StepResult({}, 1, True, truncated=True)),
        ([{}, 1, True, False, {}], StepResult({}, 1, True)),
        ([{}, 1, True, True, {}], StepResult({}, 1, True)),
        ([TRICKY, None, False, False, {}], StepResult(TRICKY)),
        ({"text": "hi", "reward": 0.5, "done": False}, StepResult({"text": "hi"}, 0.5)),
    ],
)
async def test_a_step_directly_and_through_the_gateway(scripted, returned, result):
    async with gateway(scripted) as (before_it, _):
        for url in scripted, before_it:
            async with Pool(url, size=1) as pool, pool.session() as env:
                await env.reset(returns="ready")
                assert await env.step({"returns": returned}) == result


async def test_a_reply_of_another_form_than_the_first_is_an_error(scripted):
    async with Pool(scripted, size=1) as pool, pool.session() as env:
        await env.reset(returns="ready")
        await env.step({"returns": {"observation": {}, "reward": 1, "done": False}})
        with pytest.raises(ProtocolError):
            await env.step({"returns": {"obs": {}, "score": 1, "finished": True}})


async def test_a_gateway_that_rewrites_a_frame_keeps_truncated(scripted):
    async with gateway(scripted, wire={"reset": "body"}) as (url, _), socket_to(url) as socket:
        await ask(socket, "reset", returns="ready")
        said = await ask(socket, "step", returns=[{}, 1, False, True, {}])
    assert said == {"observation": {}, "reward": 1, "done": True, "truncated": True}


@pytest.mark.filterwarnings("ignore:identical_tasks")
async def test_an_array_changed_in_place_gives_copies_and_a_replay_ends_truncated_too():
    with hosting(IN_PLACE) as host:
        async with (
            FaultRelay(host.url, rate=0.1) as relay,
            Pool(relay.url, size=4, resume="replay") as pool,
            rollout.collect(pool, hosted_envs.draw, [{"seed": n} for n in range(24)]) as groups,
        ):
            episodes = [group.episodes[0] async for group in groups]
            assert pool.stats().replays
    for episode in episodes:
        replies, cells = [episode.first, *episode.steps], [[n, n] for n in range(4)]
        assert [each.observation["board"]["cells"] for each in replies] == cells
        assert [each.metadata["cells"] for each in replies] == cells
        assert (episode.outcome, episode.reward) == ("truncated", 3)


async def test_a_run_shows_the_form_that_was_learned(scripted):
    async def policy(episode):
        return {"returns": {"text": "hi", "reward": {"value": 0.5}, "done": True}}

    async with (
        Pool(scripted, size=1) as pool,
        rollout.collect(pool, policy, [{"returns": "ready"}] * 2) as groups,
    ):
        episodes = [group.episodes[0] async for group in groups]
    assert [(each.reward, each.wire["reward"]) for each in episodes] == [(0.5, "reward.value")] * 2
