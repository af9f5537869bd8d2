"""A tool may act on the outside world, so its calls are replayed only on request."""

import uuid

import pytest

from rollout import Adapter, EpisodeLost, Pool, collect
from rollout.testing import FaultRelay
from tests.support.mcp_server import mcp_url, seen_by_server

SEND = {"type": "call_tool", "tool_name": "send", "arguments": {"word": "a"}}
LIST = {"type": "list_tools"}


class Harmless(Adapter):
    replayable = True


class Silent(Adapter):
    volatile = frozenset({"at"})


async def cut_after(actions, **options):
    """Whether the episode outlived the loss of its last reply, and how often `send` ran."""
    box, survived = uuid.uuid4().hex, True
    async with (
        FaultRelay(f"{mcp_url()}/stock") as relay,
        Pool(relay.url, size=1, **options) as pool,
        pool.session() as env,
    ):
        await env.reset(box=box)
        for action in actions[:-1]:
            await env.step(action)
        relay.plan("after")
        try:
            await env.step(actions[-1])
        except EpisodeLost as lost:
            assert "could call its tools twice" in str(lost) and "--resume" in str(lost)
            survived = False
    return survived, len(seen_by_server("sent").get(box, ()))


@pytest.mark.parametrize("adapter", [None, Silent(), "tests.support.clients:GenericEnvClient"])
@pytest.mark.parametrize(
    "actions", [[SEND], [SEND, LIST], [{"tool_name": "send", "arguments": {"word": "a"}}]]
)
async def test_a_call_is_not_made_again_unasked(adapter, actions):
    assert await cut_after(actions, adapter=adapter) == (False, 1)


@pytest.mark.parametrize(
    "options", [{"resume": "replay"}, {"adapter": Adapter(replayable=True)}, {"adapter": Harmless}]
)
async def test_calls_are_replayed_on_request(options):
    assert await cut_after([SEND, SEND], **options) == (True, 4)


async def test_an_episode_that_has_called_nothing_is_replayed():
    assert await cut_after([LIST, LIST]) == (True, 0)


async def test_a_function_policys_episode_starts_again_instead():
    async with FaultRelay(f"{mcp_url()}/stock") as relay, Pool(relay.url, size=1) as pool:

        async def policy(episode):
            if episode.attempts == 1:
                relay.plan("after")
            return SEND

        async with collect(pool, policy, [{}], max_steps=1) as groups:
            [episode] = (await anext(groups)).episodes
    assert (episode.attempts, episode.reward, pool.stats().replays) == (2, 1, 0)
