"""The model policy against real llama.cpp, whose `llama-server` must be on PATH."""

import pytest

from rollout import UsageError, training_rows
from tests.support.history import seeds
from tests.support.model_server import MODEL, llama_cpp_server
from tests.support.model_suite import (
    AnyText,
    ModelSuite,
    play,
    recording,
    tokenizer,
    turns_in,
    worst_logprob_error,
)

# Some of its tokens end within a character, and llama.cpp lists no logprob for those.
SPLIT = "ok 🎉 龘 done"


@pytest.fixture(scope="module")
def base_url():
    with llama_cpp_server() as url:
        yield url


class TestLlamaCpp(ModelSuite):
    pass


@pytest.fixture
def say(openenv_url, base_url):
    """Plays two turns in which a grammar forces the text."""

    async def say(text, **options):
        options |= {"adapter": AnyText, "extra_body": {"grammar": f'root ::= "{text}"'}}
        async with recording(base_url) as proxy:
            [episode] = await play(openenv_url, proxy.url, seeds(1, length=2), **options)
        assert [step.action["echo"] for step in episode.steps] == [text] * 2, episode.error
        return episode, proxy.exchanges

    return say


async def test_chat_mode_keeps_ids_that_are_whole(say):
    episode, _ = await say("ok done", logprobs=True, token_ids=True)
    for turn in episode.turns:
        assert tokenizer().decode(turn.completion_ids, skip_special_tokens=True) == "ok done"
        assert len(turn.completion_ids) == len(turn.logprobs) == turn.usage["completion"]


async def test_chat_mode_keeps_no_ids_if_some_are_left_out(say):
    episode, exchanges = await say(SPLIT, logprobs=True, token_ids=True)
    for turn, (_, reply) in zip(episode.turns, exchanges, strict=True):
        assert 0 < len(reply["choices"][0]["logprobs"]["content"]) < turn.usage["completion"]
        assert (turn.completion_ids, turn.logprobs) == (None, None)
    with pytest.raises(UsageError, match="no tokens"):
        training_rows(episode)


async def test_token_mode_keeps_every_id_and_no_logprob_out_of_place(say):
    episode, exchanges = await say(SPLIT, tokenizer=MODEL)
    rows = training_rows(episode)
    assert len(rows) == 1
    assert turns_in(rows) == [(sent["prompt"], reply["tokens"]) for sent, reply in exchanges]
    for (_, ids), (_, reply) in zip(turns_in(rows), exchanges, strict=True):
        assert len(reply["completion_probabilities"]) < len(ids) == reply["tokens_predicted"]
    assert all(row.logprobs is None for row in rows)


async def test_it_stops_at_a_token_that_begins_the_users_turn(openenv_url, base_url):
    opener = tokenizer().convert_tokens_to_ids("<|im_start|>")
    options = {"adapter": AnyText, "tokenizer": MODEL, "max_tokens": 8}
    options["extra_body"] = {"logit_bias": {str(opener): 100}}
    async with recording(base_url) as proxy:
        await play(openenv_url, proxy.url, seeds(1, length=2), **options)
    assert [reply["tokens"] for _, reply in proxy.exchanges] == [[opener]] * 2


async def test_token_mode_gives_exact_rows(openenv_url, base_url):
    options = {"adapter": AnyText, "tokenizer": MODEL, "temperature": 1, "max_tokens": 8}
    async with recording(base_url) as proxy:
        episodes = await play(openenv_url, proxy.url, seeds(4, length=3), **options)
    rows = [row for each in episodes for row in training_rows(each)]
    generated = [(sent["prompt"], reply["tokens"]) for sent, reply in proxy.exchanges]
    assert (len(rows), len(generated)) == (4, 4 * 3)
    assert sorted(turns_in(rows)) == sorted(generated)
    scored = [row for row in rows if row.logprobs]
    assert worst_logprob_error(scored) < 0.05  # its cache has 16 bits
