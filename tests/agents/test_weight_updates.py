"""What a change of weights does to a request: its cached prefix, and an aborted reply."""

import asyncio
import itertools
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

from rollout import ConnectFailed, Decision, Feeder, ModelPolicy, Pool, run
from rollout.agents.served_model import ServedSampler
from rollout.agents.token_model import SampleRequest
from rollout.episodes.pausing import Gate
from tests.support.chat_server import chat_server, completion, generated
from tests.support.model_play import QUICK, fresh, in_turn, play
from tests.support.processes import until

GUESS, END = '{"guess": 0}', 99


class IdsPolicy(ModelPolicy):
    """Asks for up to six tokens after the prompt [1, 2], with no tokenizer to load."""

    schema = None

    async def _open_player(self, server, tokenizer, stack):
        async def act(episode):
            request = SampleRequest(episode, [1, 2], 6, [END], self.schema)
            episode.turns.append(await ServedSampler(server, self.options, None).generate(request))
            return Decision({"guess": 0})

        return act


def aborted(*ids):
    reply = generated(list(ids), 100)
    reply["choices"][0]["finish_reason"] = "abort"
    return reply


async def sample(*replies, schema=None, **options):
    async with chat_server(in_turn(*replies), context=100) as server:
        policy = IdsPolicy("m", base_url=server.url, retry=QUICK, **options)
        policy.schema = schema
        async with policy:
            await policy(episode := fresh())
    return episode, server.bodies


async def test_an_aborted_reply_goes_on_from_its_tokens_with_what_is_left():
    episode, bodies = await sample(aborted(3, 4), aborted(), aborted(5), [6, 7, 8, 9], seed=1)
    [turn] = episode.turns
    assert [(each["prompt"], each["max_tokens"]) for each in bodies] == [
        ([1, 2], 6),
        *[([1, 2, 3, 4], 4)] * 2,
        ([1, 2, 3, 4, 5], 3),
    ]
    assert (turn.completion_ids, turn.logprobs) == ([3, 4, 5, 6, 7, 8], [-0.5] * 6)
    assert (turn.finish_reason, turn.usage) == ("length", {"prompt": 2, "completion": 6})
    assert len({each["seed"] for each in bodies}) == 3 and not episode.redrawn


@pytest.mark.parametrize("ids", [[3, END], [3] * 6])
async def test_a_reply_that_was_aborted_at_its_end_is_whole(ids):
    episode, bodies = await sample(aborted(*ids))
    assert (episode.turns[0].completion_ids, len(bodies)) == (ids, 1)


@pytest.mark.parametrize(
    "options", [{"schema": {"type": "object"}}, {"extra_body": {"presence_penalty": 1}}]
)
@pytest.mark.parametrize("written", [[3], []])
async def test_a_reply_that_cannot_go_on_is_sampled_again(options, written):
    episode, bodies = await sample(aborted(*written), [4, END], **options)
    assert bodies[0] == bodies[1]
    assert (episode.turns[0].completion_ids, episode.redrawn) == ([4, END], bool(written))


@pytest.mark.parametrize("written", [[], [3]])
async def test_aborts_that_gain_nothing_end(written):
    with pytest.raises(ConnectFailed, match="abort"):
        await sample(aborted(*written), schema={"type": "object"})


@pytest.mark.parametrize("with_ids", [True, False])
async def test_an_aborted_reply_waits_out_the_pause(with_ids):
    abort = asyncio.Event()

    async def answer(body):
        if abort.is_set():
            return [4, END] if with_ids else GUESS
        await abort.wait()
        return aborted(3) if with_ids else completion("So", choice={"finish_reason": "abort"})

    async with chat_server(answer, context=100) as server, Pool("builtin:guess", size=1) as pool:
        policy = (IdsPolicy if with_ids else ModelPolicy)("m", base_url=server.url, retry=QUICK)
        async with Feeder(pool, policy, [{"seed": 1}], max_steps=1) as feeder:
            taking = asyncio.create_task(feeder.take(1))
            await until(lambda: server.bodies)
            asyncio.get_running_loop().call_soon(abort.set)
            async with feeder.updating():
                await asyncio.sleep(0.05)
                assert len(server.bodies) == 1
            [episode] = (await taking)[0].episodes
    [turn] = episode.turns
    expected = ([3, 4, END], 0, False) if with_ids else (None, 1, True)
    assert (turn.completion_ids, turn.policy_version, episode.redrawn) == expected


async def test_a_request_that_queued_beside_a_users_policy_holds_no_slot_through_a_pause():
    gate, pool, released = Gate(0), SimpleNamespace(episodes_moving=0), asyncio.Event()

    async def wait(given):
        await released.wait()
        return GUESS

    async def answer_after_the_user(body):
        await calls[0]
        return GUESS

    async with (
        chat_server(answer_after_the_user) as server,
        ModelPolicy("m", base_url=server.url, concurrency=1, provider="openai") as policy,
    ):
        ours, theirs = (gate.before(e, pool, is_ours=e is policy) for e in (policy, wait))
        calls = [asyncio.create_task(each(fresh())) for each in (theirs, ours, ours)]
        await until(lambda: server.bodies)
        asyncio.get_running_loop().call_soon(released.set)
        await gate.close()
        await asyncio.wait_for(policy(fresh()), 20)  # an evaluation between updates
        gate.open()
        await asyncio.gather(*calls)
    assert len(server.bodies) == 3


async def bodies_by_version(owner, **options):
    """The requests of an episode of two turns, under each of versions 0, 1 and then 0 again."""
    async with (
        chat_server(lambda body: GUESS, context=100) as s,
        Pool("builtin:guess", size=1) as pool,
    ):
        s.model, by_version = {"owned_by": owner}, []
        policy = ModelPolicy("m", base_url=s.url, **options)
        for updates in 2, 1:
            tasks = itertools.repeat({"seed": 1})
            async with Feeder(pool, policy, tasks, max_steps=2, max_staleness=0) as feeder:
                for _ in range(updates):
                    await feeder.take(1)
                    async with feeder.updating():
                        by_version.append(s.bodies[:])
                        s.bodies.clear()
    return by_version


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
async def test_each_set_of_weights_has_a_salt_of_its_own_even_if_versions_repeat(owner):
    by_version = await bodies_by_version(owner, extra_body={"cache_salt": "mine"})
    salts = [{body["cache_salt"] for body in bodies} for bodies in by_version]
    assert list(map(len, salts)) == [1, 1, 1] and len(set.union(*salts)) == 3
    assert all(each.startswith("mine") for each in set.union(*salts))


@pytest.mark.parametrize(
    ("owner", "options", "added"),
    [
        ("llamacpp", {}, {"cache_prompt": False}),
        ("x", {}, {}),
        ("vllm", {"provider": "openai"}, {}),
    ],
)
async def test_other_servers_get_only_what_they_know(owner, options, added):
    [[body, *_], *_] = await bodies_by_version(owner, **options)
    assert body == {"model": "m", "messages": body["messages"], **added}


@pytest.mark.parametrize("given", ["closed", "open", "wrapped"])
async def test_each_job_without_a_feeder_has_a_salt_of_its_own(given):
    async def wrapper(episode):
        return await policy(episode)

    async with chat_server(lambda body: GUESS) as server, AsyncExitStack() as stack:
        policy = ModelPolicy("m", base_url=server.url, provider="vllm")
        if given != "closed":
            await stack.enter_async_context(policy)
        player = wrapper if given == "wrapped" else policy
        for _ in range(2):
            await run("builtin:guess", player, episodes=1, max_steps=2)
    first, second, third, fourth = (body["cache_salt"] for body in server.bodies)
    assert first == second != third == fourth


@pytest.mark.parametrize("provider", [None, "llamacpp"])
async def test_without_a_feeder_nothing_is_added_for_other_servers(provider):
    _, [body] = await play(in_turn(GUESS), provider=provider, playing={"max_steps": 1})
    assert body.keys() == {"model", "messages"}
