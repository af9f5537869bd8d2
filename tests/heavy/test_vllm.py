"""The model policy against real vLLM, whose venv is built once and kept."""

import asyncio
import itertools
import re

import aiohttp
import pytest
from openai import AsyncOpenAI

from rollout import Feeder, Harness, ModelPolicy, Pool, training_rows
from rollout.testing import FaultRelay
from tests.support.history import collect_all, is_genuine, seeds
from tests.support.model_server import MODEL, vllm_server
from tests.support.model_suite import (
    AnyText,
    ModelSuite,
    play,
    recording,
    tokenizer,
    turns_in,
    worst_logprob_error,
)
from tests.support.processes import http_get, until

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def base_url():
    with vllm_server() as url:
        yield url


class TestVllm(ModelSuite):
    pass


async def test_disable_any_whitespace_stops_a_reply_of_endless_spaces(base_url):
    [space] = tokenizer().encode(" ")
    options = {"structured": True, "max_tokens": 40, "extra_body": {"logit_bias": {str(space): 50}}}
    [episode] = await play("builtin:guess", base_url, seeds(1), max_steps=1, **options)
    assert len(episode.steps) == 1, episode.error


async def test_a_policy_plays_through_responses_as_through_chat(base_url):
    options = {"structured": True, "max_tokens": 40, "temperature": 0, "logprobs": True}
    [chat], [responses] = [
        await play("builtin:guess", base_url, seeds(1), max_steps=2, api=api, **options)
        for api in ("chat", "responses")
    ]
    assert len(responses.steps) == 2, responses.error
    for ours, usual in zip(responses.turns, chat.turns, strict=True):
        assert (ours.text, ours.usage["prompt"]) == (usual.text, usual.usage["prompt"])
        assert ours.logprobs == pytest.approx(usual.logprobs, abs=1e-3)


async def test_a_prefix_is_reused_within_a_version_and_never_across_versions(base_url):
    options = {"tokenizer": MODEL, "max_tokens": 1, "system": "Think of it. " * 80}
    policy, cached = ModelPolicy(MODEL, base_url=base_url, **options), []
    async with Pool("builtin:guess", size=1) as pool:
        for updates in 2, 1:  # the second feeder starts at version 0 again
            tasks = itertools.repeat({"seed": 1})
            async with Feeder(pool, policy, tasks, group_size=2, max_staleness=0) as feeder:
                for _ in range(updates):
                    [group] = await feeder.take(1)
                    cached.append([each.usage.get("cached", 0) > 0 for each in group.episodes])
                    async with feeder.updating():
                        pass
    assert list(map(sorted, cached)) == [[False, True]] * 3


async def test_a_reply_that_a_pause_aborts_goes_on_with_exact_tokens(openenv_url, base_url):
    root = base_url.removesuffix("/v1")

    def tokens_generated():
        metrics = http_get(f"{root}/metrics").decode()
        return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", metrics, re.M)[1])

    async def abort():
        for path in "/pause?mode=abort", "/resume":
            async with aiohttp.request("POST", root + path, raise_for_status=True):
                pass

    never_ends = {"logit_bias": {"0": -100, "2": -100}}
    options = {"tokenizer": MODEL, "max_tokens": 60, "extra_body": never_ends, "adapter": AnyText()}
    async with recording(base_url) as proxy, Pool(openenv_url, size=1) as pool:
        policy, before = ModelPolicy(MODEL, base_url=proxy.url, **options), tokens_generated()
        async with Feeder(pool, policy, seeds(1, length=1)) as feeder:
            taking = asyncio.create_task(feeder.take(1))
            await until(lambda: tokens_generated() > before)
            async with feeder.updating(abort=abort):
                pass
            [episode] = (await taking)[0].episodes
    first, second = (reply["choices"][0] for _, reply in proxy.exchanges)
    [turn] = episode.turns
    assert (first["finish_reason"], second["finish_reason"]) == ("abort", "length")
    assert first["token_ids"] and turn.completion_ids == first["token_ids"] + second["token_ids"]
    assert (len(turn.completion_ids), turn.policy_version, episode.redrawn) == (60, 0, False)
    assert worst_logprob_error(training_rows(episode)) < 1e-3


async def sample_under_cuts(openenv_url, base_url, count, **options):
    async with FaultRelay(openenv_url, rate=0.15, seed=1) as relay, recording(base_url) as proxy:
        options |= {"adapter": AnyText, "temperature": 1, "max_tokens": 8}
        episodes = await play(relay.url, proxy.url, seeds(count, length=7), **options)
    assert relay.injected.total() >= count / 4
    assert [(each.outcome, len(each.steps)) for each in episodes] == [("done", 7)] * count
    assert all(map(is_genuine, episodes))
    return [row for each in episodes for row in training_rows(each)], proxy.exchanges


async def test_token_mode_gives_one_exact_row_for_each_episode(openenv_url, base_url):
    rows, exchanges = await sample_under_cuts(openenv_url, base_url, 20, tokenizer=MODEL)
    choices = [reply["choices"][0] for _, reply in exchanges]
    generated = [(each["prompt_token_ids"], each["token_ids"]) for each in choices]
    assert (len(rows), len(generated)) == (20, 20 * 7)
    assert sorted(turns_in(rows)) == sorted(generated)
    assert {each["finish_reason"] for each in choices} == {"stop", "length"}
    assert worst_logprob_error(rows) < 1e-3


async def test_chat_mode_gives_exact_rows(openenv_url, base_url):
    options = {"token_ids": True, "logprobs": True}
    rows, exchanges = await sample_under_cuts(openenv_url, base_url, 4, **options)
    generated = [(it["prompt_token_ids"], it["choices"][0]["token_ids"]) for _, it in exchanges]
    assert len(generated) == 4 * 7
    assert sorted(turns_in(rows)) == sorted(generated)
    assert worst_logprob_error(rows) < 1e-3


async def forgetful_agent(context):
    """Plays four steps. It makes a side call before the second, and then forgets the start."""

    async def ask(messages):
        reply = await client.chat.completions.create(
            model=context.model, messages=messages, temperature=1, max_tokens=8, stop=[","]
        )
        return reply.choices[0].message.content or ""

    chat = [{"role": "system", "content": "Say something."}]
    async with AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
        for number in range(4):
            if number == 1:
                summary = await ask([{"role": "user", "content": "Say that you saw two rooms."}])
            if number == 2:
                chat = [{"role": "system", "content": f"Say more. So far: {summary}"}]
            chat.append({"role": "user", "content": f"Room {context.observation['chain'][:4]}"})
            chat.append({"role": "assistant", "content": (text := await ask(chat)).strip()})
            await context.step({"add": sum(text.encode())})


async def test_a_harness_has_the_servers_ids_and_logprobs_in_its_rows(openenv_url, base_url):
    async with recording(base_url) as proxy, Pool(openenv_url, size=4) as pool:
        harness = Harness(forgetful_agent, MODEL, base_url=proxy.url, tokenizer=MODEL, seed=1)
        episodes = await collect_all(pool, seeds(4, length=4), harness)
    assert [(each.outcome, is_genuine(each)) for each in episodes] == [("done", True)] * 4
    by_episode = list(map(training_rows, episodes))
    assert [[len(row.spans) for row in each] for each in by_episode] == [[2, 1, 2]] * 4
    rows = [row for each in by_episode for row in each]
    logprobs = [row.logprobs[start:end] for row in rows for start, end in row.spans]
    choices = [reply["choices"][0] for _, reply in proxy.exchanges]
    assert sorted(zip(turns_in(rows), logprobs, strict=True)) == sorted(
        ((each["prompt_token_ids"], each["token_ids"]), each["logprobs"]["token_logprobs"])
        for each in choices
    )
