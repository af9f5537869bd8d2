"""Costs, their bound and times hold when Ray's actors play."""

import re

import pytest

from rollout import RayCluster
from tests.support.billing import CALL, billing, counts, play

pytestmark = pytest.mark.anyio


async def test_actors_report_cost_and_time_and_share_one_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("rollout.runs.driver.SHORTEST_RUN", 0)
    async with RayCluster(actors=2) as ray, billing(latency=0.1) as server:
        for judges in 0, 1:  # without a function to score them, episodes come back as rows
            result = await play(server.model(), score=server.judge() if judges else None, ray=ray)
            assert result.cost == result.spent == pytest.approx(4 * (2 + judges) * CALL)
            assert result.cells[0].usage == counts(8)
            for episode in result.played:
                assert 0.2 < episode.timing["model"] < episode.seconds
            assert re.search(r"\bmodel \d+%", result.cells[0].limited_by)
        server.bodies.clear()
        for calls, finished in (10, 3), (19, 6):
            model = server.model(max_cost=calls * CALL)
            result = await play(model, 40, score=server.judge(), ray=ray, out=tmp_path)
            assert (result.cells[0].finished, len(server.bodies)) == (finished, 3 * finished)
            assert result.cost == pytest.approx(3 * finished * CALL)
            assert all(episode.timing["model"] > 0.2 for episode in result.played)
