"""`RolloutLoop` in trl's own async loop, which samples from real vLLM."""

from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from tests.support.history import seeds
from tests.support.model_server import CONTEXT, MODEL, vllm_server
from tests.support.trl_async import by_async_loop

pytestmark = pytest.mark.timeout(900)


def test_a_turn_is_shortened_to_fit_the_context_and_never_runs_past_its_end(tmp_path):
    tokenizer, seen = AutoTokenizer.from_pretrained(MODEL), []
    options = {"instructions": " a" * (CONTEXT - 60), "max_steps": 1, "on_episode": seen.append}
    with vllm_server() as url:
        served = SimpleNamespace(url=url.removesuffix("/v1"), model=MODEL, tokenizer=tokenizer)
        by_async_loop("builtin:cue", tmp_path, seeds(2), None, 1, (), served=served, **options)
    assert [(each.error, len(each.turns)) for each in seen] == [(None, 1)] * 8
    for [turn] in (each.turns for each in seen):
        assert tokenizer.eos_token_id not in turn.completion_ids[:-1]
        fills = len(turn.prompt_ids) + len(turn.completion_ids) == CONTEXT
        assert turn.finish_reason == "stop" or (fills and turn.finish_reason == "length")
