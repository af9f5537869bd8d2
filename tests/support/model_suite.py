"""What the model policy must do on every real server that takes token ids."""

import json
from contextlib import asynccontextmanager
from functools import cache, partial
from types import SimpleNamespace

import aiohttp
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer
from transformers import AutoModelForCausalLM, AutoTokenizer

from rollout import Adapter, ModelPolicy, Pool
from tests.support.history import collect_all, seeds
from tests.support.model_server import CONTEXT, MODEL

in_both_modes = pytest.mark.parametrize("mode", [{}, {"tokenizer": MODEL}], ids=["chat", "tokens"])


class AnyText(Adapter):
    """For the history env. Whatever a model says is an action, so sampling needs no constraint."""

    def instructions(self, schema=None):
        return "Say something."

    def render(self, observation):
        return f"Room {observation['chain'][:4]}"

    def parse(self, text):
        return {"add": sum(text.encode()), "echo": text}


def filler(turn, words, at):
    """A template whose turn `at` is longer by so many tokens."""
    return "Go" + " on" * (words if turn == at else 0)


async def play(env, base_url, tasks, *, adapter=None, max_steps=7, **options):
    async with Pool(env, size=len(tasks), adapter=adapter) as pool:
        policy = ModelPolicy(MODEL, base_url=base_url, seed=1, concurrency=len(tasks), **options)
        return await collect_all(pool, tasks, policy, max_steps=max_steps)


@asynccontextmanager
async def recording(base_url):
    """A proxy that keeps the JSON of each request and reply, apart from the code under test."""
    proxy = SimpleNamespace(exchanges=[], url=None)

    async def forward(request):
        sent, url = await request.read(), base_url.removesuffix("/v1") + request.path
        headers = {"Content-Type": "application/json"}
        async with aiohttp.request(request.method, url, data=sent, headers=headers) as reply:
            body = await reply.read()
        if sent:
            proxy.exchanges.append((json.loads(sent), json.loads(body)))
        return web.Response(status=reply.status, body=body, headers=headers)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    async with TestServer(app, host="127.0.0.1") as running:
        proxy.url = f"http://127.0.0.1:{running.port}/v1"
        yield proxy


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@cache
def _model():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")


def turns_in(rows):
    """The context and the tokens of each turn, by the rows' own spans and masks."""
    turns = []
    for row in rows:
        ids = row.completion_ids
        assert row.mask == [any(a <= at < b for a, b in row.spans) for at in range(len(ids))]
        turns += [(row.prompt_ids + ids[:start], ids[start:end]) for start, end in row.spans]
    return turns


def worst_logprob_error(rows):
    """Against a forward pass over each row, as a trainer makes it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on a busy machine, several are far slower
    try:
        return torch.cat([_logprob_errors(row) for row in rows]).abs().max().item()
    finally:
        torch.set_num_threads(threads)


@torch.inference_mode()
def _logprob_errors(row):
    ids = torch.tensor(row.prompt_ids + row.completion_ids)
    written = torch.tensor(row.mask).nonzero()[:, 0]
    at = written + len(row.prompt_ids)
    scores = _model()(ids[None], logits_to_keep=at - 1).logits[0].log_softmax(-1)
    return scores[range(len(at)), ids[at]] - torch.tensor(row.logprobs)[written]


class ModelSuite:
    """A subclass has a `base_url` fixture, with a context of `CONTEXT` tokens."""

    @in_both_modes
    @pytest.mark.parametrize("words", [CONTEXT, 200 * CONTEXT])  # vLLM words these two apart
    async def test_a_full_context_is_a_forfeit(self, openenv_url, base_url, mode, words):
        template = partial(filler, words=words, at=3)
        options = {"template": template, "max_tokens": 4, "forfeit_reward": -100, **mode}
        [episode] = await play(openenv_url, base_url, seeds(1), adapter=AnyText, **options)
        assert (episode.outcome, len(episode.steps)) == ("truncated", 2), episode.error
        assert episode.last_decision.info["finish_reason"] == "context"
        assert episode.reward == sum(step.reward for step in episode.steps) - 100

    @in_both_modes
    async def test_a_context_that_fills_within_a_reply_is_a_forfeit(
        self, openenv_url, base_url, mode
    ):
        options = {"template": partial(filler, words=CONTEXT - 24, at=1), "adapter": AnyText}
        never_ends = {"logit_bias": dict.fromkeys(map(str, tokenizer().all_special_ids), -100)}
        options |= {"extra_body": never_ends, "forfeit_reward": -100, **mode}
        [episode] = await play(openenv_url, base_url, seeds(1), **options)
        assert (episode.outcome, len(episode.steps)) == ("truncated", 1), episode.error
        [turn] = episode.turns
        assert turn.finish_reason == "length"
        assert turn.usage["prompt"] + turn.usage["completion"] == CONTEXT
        assert episode.reward == episode.steps[0].reward - 100

    @in_both_modes
    async def test_structured_replies_never_forfeit(self, base_url, mode):
        options = {"structured": True, "temperature": 1, "max_tokens": 40, **mode}
        episodes = await play("builtin:guess", base_url, seeds(2), **options)
        assert [each.outcome for each in episodes] == ["done"] * 2, [e.error for e in episodes]
        assert all(len(each.turns) == len(each.steps) for each in episodes)
