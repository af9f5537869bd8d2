"""A model's rate limits hold under Ray, or the run is refused."""

from time import monotonic

import pytest

import rollout
from rollout import ModelPolicy, RayCluster
from rollout.models import rates
from tests.support.chat_server import chat_server

pytestmark = pytest.mark.anyio


async def test_the_driver_counts_every_request_and_an_actor_sends_none(monkeypatch):
    monkeypatch.setattr(rates, "_MINUTE", 0.5)
    seen = []

    async def wrapped(episode):
        async with policy:
            return await policy(episode)

    async with (
        RayCluster(actors=2) as ray,
        chat_server(lambda body: seen.append(monotonic()) or '{"guess": 0}') as server,
    ):
        policy = ModelPolicy("m", base_url=server.url, requests_per_minute=3)
        for _ in range(2):
            result = await rollout.run("builtin:guess", policy, episodes=4, max_steps=1, ray=ray)
            assert result.cells[0].finished == 4
        result = await rollout.run("builtin:guess", wrapped, episodes=1, ray=ray)
    assert "actors cannot keep to requests_per_minute" in result.cells[0].stopped
    assert len(seen) == 8
    assert all(later - at > 0.5 for at, later in zip(seen, seen[3:], strict=False))
