"""What must hold on every release. A subclass gives the `url` of a server with the history env."""

import pytest

from rollout import EnvError, Pool, StepTimeout, Timeouts, UsageError, collect
from rollout.testing import FaultRelay
from tests.support.history import advance, is_genuine, policy, seeds


class BasicSuite:
    transport = "ws"
    seeded = True

    def pool(self, url, size=1, **options):
        return Pool(url, size=size, transport=self.transport, **options)

    async def episodes(self, url, count):
        async with self.pool(url, 4) as pool, collect(pool, policy, seeds(count)) as groups:
            return [episode async for group in groups for episode in group.episodes]

    async def test_reset_step_state_and_done(self, url):
        async with self.pool(url) as pool, pool.session() as env:
            first = await env.reset(seed=7)
            assert (first.reward, first.done) == (None, False)
            chain = first.observation["chain"]
            for turn in range(1, 11):
                result, chain = await env.step({"add": turn}), advance(chain, turn)
                assert result.observation["chain"] == chain
                assert (result.reward, result.done) == (int(chain[0], 16), turn == 10)
            assert (await env.state())["step_count"] == 10
            with pytest.raises(UsageError, match="done"):
                await env.step({"add": 1})
            assert (await env.reset(seed=8)).observation["total"] == 0

    async def test_values_round_trip(self, url):
        value = {"big": 10**30, "text": "naïve 🎲\0", "nested": [None, True, 1.5]}
        async with self.pool(url) as pool, pool.session() as env:
            await env.reset()
            assert (await env.step({"echo": value})).observation["echo"] == value

    async def test_the_session_outlives_a_bad_action_and_an_exception(self, url):
        async with self.pool(url) as pool, pool.session() as env:
            await env.reset()
            for action in ({"no_such_field": 1}, {"add": 5, "fail": "boom"}):
                with pytest.raises(EnvError):
                    await env.step(action)
            assert (await env.step({"add": 1})).observation["total"] == 6

    async def test_a_late_reply_answers_nothing(self, url):
        async with self.pool(url, timeouts=Timeouts(step=2)) as pool, pool.session() as env:
            await env.reset()
            with pytest.raises(StepTimeout):
                await env.step({"add": 100, "sleep": 2.2})
            await env.reset()
            assert (await env.step({"add": 1})).observation["total"] == 1

    async def test_concurrent_episodes_do_not_mix(self, url):
        episodes = await self.episodes(url, 12)
        assert [(each.outcome, len(each.steps)) for each in episodes] == [("done", 10)] * 12
        assert all(is_genuine(each, seeded=self.seeded) for each in episodes)

    async def test_no_episode_is_wrong_under_cuts(self, url):
        async with FaultRelay(url, rate=0.04, seed=1) as relay:
            episodes = await self.episodes(relay.url, 30)
        done = [each for each in episodes if each.outcome == "done"]
        assert set(relay.injected) == {"before", "after", "idle"}
        assert len(episodes) == 30 and len(done) >= (30 if self.seeded else 25)
        assert all(is_genuine(each, seeded=self.seeded) for each in done)
        assert all((e.outcome, e.reward) == ("lost", None) for e in episodes if e not in done)
