"""A job that goes on from stored steps."""

import itertools
import json

import pytest

from rollout import Adapter, ModelPolicy
from rollout_envs.builtin.guess import GuessAction
from tests.support.chat_server import chat_server
from tests.support.model_play import calling, tool
from tests.support.prefixes import SCHEMA, adding_env, clock, fickle, play_job, stored_prefix


def model(server, **options):
    options = {"schema": SCHEMA, "reprompts": 5, "seed": 1, "max_tokens": 500} | options
    return ModelPolicy("m", base_url=server.url, **options)


def two_calls(body):
    calls = [("add", json.dumps({"add": len(body["messages"]) + n})) for n in (0, 1)]
    return calling(*calls, reasoning_content=f"thought {len(body['messages'])}")


async def add_one(episode):
    return {"add": 1}


@pytest.mark.parametrize(
    ("answer", "options"),
    [
        (fickle, {}),
        (fickle, {"history": 1, "system_role": "user", "system": "Add."}),
        (fickle, {"episode_tokens": 15}),
        (two_calls, {"tools": [tool("add")], "schema": None}),
    ],
)
async def test_a_model_goes_on_with_the_requests_it_would_have_made(answer, options):
    async with adding_env() as env, chat_server(answer) as server:
        whole = await play_job(env.url, model(server, **options))
        asked, sent = list(server.bodies), env.steps
        assert options or {"add": 0} in sent
        for step in range(len(whole.steps) + 1):
            server.bodies.clear()
            env.received.clear()
            prefix = stored_prefix(whole, step)
            episode = await play_job(env.url, model(server, **options), prefix)
            assert server.bodies == asked[len(prefix.turns) :]
            assert env.steps == sent
            assert episode.turns == whole.turns
            assert [(it.action, it.observation) for it in episode.steps] == [
                (it.action, it.observation) for it in whole.steps
            ]


async def test_the_chat_keeps_the_volatile_values_that_the_model_saw():
    adapter = Adapter(volatile={"clock"})
    async with adding_env(clock) as env, chat_server(lambda body: '{"add": 1}') as server:
        whole = await play_job(env.url, model(server), adapter=adapter)
        episode = await play_job(env.url, model(server), stored_prefix(whole, 3), adapter=adapter)
    assert server.bodies[6]["messages"][:-1] == server.bodies[3]["messages"][:-1]
    assert episode.steps[0].observation["clock"] > whole.steps[-1].observation["clock"]


async def test_a_secret_that_was_not_stored_is_in_the_chat_again(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", key := "sk-0123456789abcdef")
    async with adding_env(lambda: {"note": f"use {key}"}) as env, chat_server(fickle) as server:
        whole = await play_job(env.url, model(server, system=f"It is {key}."))
        asked, prefix = list(server.bodies), stored_prefix(whole, 4, [key])
        assert key not in repr([prefix, prefix.turns[-1].messages])
        await play_job(env.url, model(server, system=f"It is {key}."), prefix)
    assert server.bodies[len(asked) :] == asked[len(prefix.turns) :]


async def test_another_policy_gets_the_steps_under_its_own_prompt():
    async with adding_env() as env, chat_server(fickle) as server:
        whole = await play_job(env.url, model(server))
        server.bodies.clear()
        episode = await play_job(env.url, model(server, system="Other."), stored_prefix(whole, 5))
    system, *chat = server.bodies[0]["messages"]
    assert system["content"].startswith("Other.")
    assert [json.loads(each["content"]) for each in chat[1::2]] == [
        step.action for step in whole.steps[:5]
    ]
    assert episode.turns[0].messages == whole.turns[0].messages


async def test_a_reply_that_differs_loses_the_episode_or_starts_it_again():
    count = itertools.count()
    async with adding_env(lambda: {"luck": next(count) == 2}) as env:
        prefix = stored_prefix(await play_job(env.url, add_one), 4)
        lost = await play_job(env.url, add_one, prefix)
        env.received.clear()
        again = await play_job(env.url, add_one, prefix, needs=False)
    assert (lost.outcome, lost.error.step, lost.error.field) == ("lost", 3, "luck")
    assert "step 3 in 'luck', which was true and is false" in str(lost.error)
    assert [step.observation["total"] for step in again.steps] == [1, 2, 3, 4, 5, 6]
    assert (len(env.steps), again.attempts, again.redrawn) == (9, 1, False)


async def test_nothing_is_replayed_where_recovery_would_not():
    async def call(episode):
        seen.append(len(episode.steps))
        return {"tool_name": "add", "arguments": {"add": 1}}

    for resume, first in [(None, 0), ("off", 0), ("replay", 3)]:
        async with adding_env() as env:
            seen = []
            prefix = stored_prefix(await play_job(env.url, call), 3)
            seen.clear()
            await play_job(env.url, call, prefix, needs=False, resume=resume)
        assert (seen[0], len(env.steps)) == (first, 12)


async def test_a_models_actions_have_their_type_again():
    class Typed(Adapter):
        action_model = GuessAction

    async with chat_server(lambda body: '{"guess": 1}') as server:
        whole = await play_job("builtin:guess", model(server, schema=None), adapter=Typed())
        prefix = stored_prefix(whole, 2)
        episode = await play_job(
            "builtin:guess", model(server, schema=None), prefix, adapter=Typed()
        )
    assert episode.steps == whole.steps and type(episode.steps[0].action) is GuessAction
