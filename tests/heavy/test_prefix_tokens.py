"""A model that is sent token ids, and goes on from stored steps."""

import pytest

from rollout import ModelPolicy, training_rows
from tests.support.chat_server import chat_server
from tests.support.families import FAMILIES, ids_of, tokenizer_of
from tests.support.prefixes import SCHEMA, adding_env, fickle, play_job, stored_prefix


def letter_by_letter(body):
    """Its ids are not those that its text would be given."""
    written = FAMILIES["qwen3"].write("Hm.", fickle(body), [])
    text, end, _ = written.partition("<|im_end|>")
    return [each for part in [*text, end] for each in ids_of(tokenizer_of("qwen3"), part)]


def model(server, family="qwen3", **options):
    given = {"schema": SCHEMA, "reprompts": 5, "seed": 1, "tokenizer": tokenizer_of(family)}
    return ModelPolicy("m", base_url=server.url, **given | options)


@pytest.mark.parametrize(
    "options", [{}, {"thinking": "strip"}, {"history": 2}, {"episode_tokens": 250}]
)
async def test_the_ids_are_those_it_would_have_had(options):
    async with adding_env() as env, chat_server(letter_by_letter, context=9000) as server:
        whole = await play_job(env.url, model(server, **options))
        asked = list(server.bodies)
        assert len(whole.steps) > 1
        for step in range(len(whole.steps)):
            server.bodies.clear()
            prefix = stored_prefix(whole, step)
            episode = await play_job(env.url, model(server, **options), prefix)
            assert server.bodies == asked[len(prefix.turns) :]
            assert training_rows(episode) == training_rows(whole)


async def test_another_tokenizer_is_given_none_of_the_stored_ids():
    async with adding_env() as env, chat_server(letter_by_letter, context=9000) as server:
        prefix = stored_prefix(await play_job(env.url, model(server)), 3)
        server.bodies.clear()
        await play_job(env.url, model(server, "gemma", reprompts=0), prefix)
    text = tokenizer_of("gemma").decode(server.bodies[0]["prompt"])
    assert all(f'{{"total": {step.observation["total"]}}}' in text for step in prefix.steps)
