"""Real vLLM, with a model whose own files would end a turn, and sample it, in another way."""

import json

import pytest

from rollout import training_rows
from tests.support.history import seeds
from tests.support.model_server import MODEL, model_folder, vllm_server
from tests.support.model_suite import AnyText, play, recording, tokenizer, turns_in

pytestmark = pytest.mark.timeout(900)

# As a base model has them: it ends on <|endoftext|>, and its template closes with <|im_end|>.
_CHANGES = {
    "config.json": {"eos_token_id": 0},
    "generation_config.json": {"eos_token_id": 0, "top_k": 1},
    "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
    "special_tokens_map.json": {"eos_token": "<|endoftext|>"},
}


@pytest.fixture(scope="module")
def base_url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    for file in model_folder().iterdir():
        if change := _CHANGES.get(file.name):
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | change))
        else:
            (folder / file.name).symlink_to(file)
    with vllm_server(folder) as url:
        yield url


class Brief(AnyText):
    def render(self, observation):
        return "Say hello."


async def test_no_sampled_turn_runs_past_its_end(openenv_url, base_url):
    options = {"adapter": Brief, "tokenizer": MODEL, "max_tokens": 24}
    async with recording(base_url) as proxy:
        episodes = await play(openenv_url, proxy.url, seeds(16, length=3), **options)
    sampled = [reply["choices"][0]["token_ids"] for _, reply in proxy.exchanges]
    trained = [ids for each in episodes for _, ids in turns_in(training_rows(each))]
    end = tokenizer().convert_tokens_to_ids("<|im_end|>")
    ended, past = (sum(end in ids[:stop] for ids in sampled) for stop in (None, -1))
    print(f"{len(sampled)} turns, {ended} reached their end, and {past} ran past it")
    assert (len(sampled), past) == (48, 0) and ended >= 10
    assert sorted(trained) == sorted(sampled)


async def test_the_models_own_top_k_is_not_applied(openenv_url, base_url):
    options = {"adapter": Brief, "tokenizer": MODEL, "max_tokens": 6}
    episodes = await play(openenv_url, base_url, seeds(8, length=1), **options)
    assert len({each.turns[0].text for each in episodes}) > 1  # with it, all would be the same
