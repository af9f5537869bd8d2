"""The model policy against a real model, served by `transformers serve`."""

import pytest

from rollout import ModelPolicy, Pool, ProtocolError, collect
from tests.support.model_server import MODEL, model_server


@pytest.fixture(scope="module")
def base_url():
    with model_server() as url:
        yield url


async def play(base_url, **options):
    async with Pool("builtin:guess", size=1) as pool:
        policy = await ModelPolicy.for_pool(pool, MODEL, base_url=base_url, **options)
        async with policy, collect(pool, policy, [{"seed": 1}], max_steps=2) as groups:
            return (await anext(groups)).episodes[0]


async def test_a_real_model_is_scored_whatever_it_says(base_url):
    episode = await play(base_url, temperature=0, max_tokens=12, seed=1, logprobs=True)
    assert episode.outcome in ("done", "truncated")
    assert episode.reward in (0, 1)
    decision = episode.steps[0].decision if episode.steps else episode.last_decision
    assert decision.info["text"]
    assert decision.info["usage"]["prompt"] > 50
    assert 0 < decision.info["usage"]["completion"] <= 12


async def test_an_option_that_the_server_lacks_is_explained_and_not_scored(base_url):
    episode = await play(base_url, max_tokens=1, token_ids=True)
    assert (episode.outcome, episode.reward) == ("policy_error", None)
    assert isinstance(episode.error, ProtocolError)
    assert "return_token_ids" in str(episode.error)
