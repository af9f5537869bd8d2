"""An episode's time adds up, and the summary names what limited the run."""

import random
import re
import time

import aiohttp
import anyio
import pytest

import rollout
from rollout.episodes.episode import Episode
from rollout.episodes.timing import Latency
from rollout.runs.bottleneck import Bottleneck, LoopLag, Sessions
from tests.support.billing import billing, idle, play
from tests.support.processes import Server

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def any_length_of_run(monkeypatch):
    monkeypatch.setattr("rollout.runs.driver.SHORTEST_RUN", 0)


@pytest.fixture(autouse=True)
def quiet_machine(monkeypatch, request):
    """Other processes delay the event loop too, and the line would rightly say so."""
    if "event_loop" not in request.node.name:
        monkeypatch.setattr(LoopLag, "watch", lambda self: anyio.sleep_forever())


def limit(result):
    return result.cells[0].limited_by.partition(" (")[0]


def waits(seconds):
    async def policy(episode):
        return {"wait_seconds": seconds}

    return policy


async def test_each_part_is_timed_and_they_add_up_to_the_whole():
    async def slow_policy(episode):
        await anyio.sleep(0.1)
        return {"wait_seconds": 0.05}

    async def slow_score(episode):
        await anyio.sleep(0.3)
        return 1

    began = time.monotonic()
    [episode] = (await play(slow_policy, 1, score=slow_score)).played
    timing, wall = episode.timing, time.monotonic() - began
    for part, least in {"model": 0.2, "env": 0.1, "scoring": 0.3, "waiting": 0}.items():
        assert timing[part] > 0.98 * least
    assert timing["model"] + timing["env"] >= 0.98 * episode.seconds
    assert sum(timing.values()) < wall


async def test_calls_at_once_are_timed_once_and_wait_only_while_none_is_in_flight():
    async def agent(context):
        import openai

        async with openai.AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            ask = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
            async with anyio.create_task_group() as calls:
                for _ in range(6):
                    calls.start_soon(lambda: client.chat.completions.create(**ask))
        await context.step({})

    async with billing(latency=0.1) as server:
        priced = {"price": {"input": 1, "output": 1}, "max_cost": 1, "concurrency": 2}
        result = await play(rollout.Harness(agent, "m", base_url=server.url, **priced), 1, 1)
    [episode] = result.played
    assert episode.timing["model"] > 0.3
    assert episode.timing["model"] + episode.timing["env"] > 0.8 * episode.seconds
    assert episode.timing["model"] < episode.seconds
    assert result.spent == episode.cost == pytest.approx(6 * 66e-6)


async def test_a_saturated_model(tmp_path):
    async with billing(latency=0.08, slots=2) as server:
        result = await play(server.model(), 24, concurrency=16, out=tmp_path)
    assert limit(result) == "the model"
    assert "slowed as the calls in flight rose to 16" in result.cells[0].limited_by
    assert rollout.report(tmp_path).cells[0].limited_by == result.cells[0].limited_by


async def test_a_low_concurrency_in_front_of_a_model_with_room():
    async with billing(latency=0.6) as server:
        result = await play(server.model(), 9, 1, concurrency=4)
    assert limit(result) == "the pool's size"
    assert result.cells[0].limited_by.endswith("raise --concurrency")


@pytest.mark.slow
async def test_a_server_with_few_slots():
    with Server("tests.support.load_env:eight_slots") as env:
        async with billing(latency=0.2) as server:
            result = await play(server.model(), 32, env=env.url, concurrency=32, max_steps=1)
    assert limit(result) == "the pool's size"
    assert "more slots" in result.cells[0].limited_by


async def test_a_slow_env():
    assert limit(await play(waits(0.3), 8, concurrency=4)) == "the env"


async def test_a_slow_judge():
    async with billing(latency=0.1, slots=2) as server:
        assert limit(await play(idle, 16, score=server.judge(), concurrency=4)) == "the scorer"


async def test_a_judge_that_takes_most_of_each_episode_but_keeps_up_is_not_blamed():
    async with billing(latency=0.3) as server:
        result = await play(waits(0.1), 12, 1, score=server.judge(), concurrency=1)
    assert result.cells[0].timing["scoring"] > result.cells[0].timing["env"]
    assert limit(result) == "the env"


async def test_a_stated_concurrency():
    async with billing(latency=0.05) as server:
        result = await play(server.model(concurrency=1), 8, 1)
    assert limit(result) == "the model's stated concurrency"
    assert result.cells[0].timing["waiting"] > result.cells[0].timing["model"]


async def test_a_stated_rate_limit(monkeypatch):
    monkeypatch.setattr("rollout.models.rates._MINUTE", 0.4)
    async with billing() as server:
        result = await play(server.model(requests_per_minute=4), 12, 1, concurrency=4)
    assert limit(result) == "the model's stated rate limit"


async def test_a_slow_function_is_called_the_policy():
    result = await play(lambda episode: time.sleep(0.1) or {}, 8, concurrency=4)
    assert result.cells[0].limited_by.startswith("the policy (policy ")


async def test_an_agents_own_work_is_not_counted_as_the_models():
    async def agent(context):
        ask = {"model": "m", "messages": [{"role": "user", "content": "Hi."}]}
        key = {"Authorization": f"Bearer {context.api_key}"}
        async with aiohttp.ClientSession(headers=key) as client:
            await client.post(f"{context.base_url}/chat/completions", json=ask)
        await anyio.sleep(1)
        await context.step({})

    async with billing(latency=0.2) as server:
        result = await play(rollout.Harness(agent, "m", base_url=server.url), 2, 1)
    shares = r"the policy \(policy \d+%.*, model \d+%.*\): speed it up"
    assert re.fullmatch(shares, result.cells[0].limited_by)


async def test_a_short_run_has_no_line(monkeypatch):
    monkeypatch.setattr("rollout.runs.driver.SHORTEST_RUN", 600)
    assert (await play(idle)).cells[0].limited_by is None


async def test_a_blocked_event_loop_is_not_taken_for_a_slow_env():
    async def blocks(episode):
        time.sleep(0.01)
        return {}

    assert limit(await play(blocks, 16, 4, concurrency=16)) == "this process"


async def test_one_call_at_a_time_cannot_tell_the_model_from_the_pool():
    async with billing(latency=0.1) as server:
        result = await play(server.model(), 4, 1, concurrency=1)
    assert limit(result) == "the model or the pool's size"


@pytest.mark.parametrize(
    ("slowdown", "light_calls", "allowed"),
    [
        (1, 200, {"the pool's size"}),
        (2, 200, {"the model"}),
        (1, 2, {"the pool's size", "the model or the pool's size"}),
        (2, 2, {"the model", "the model or the pool's size"}),
    ],
)
def test_replies_of_any_length_do_not_lead_to_a_guess(slowdown, light_calls, allowed):
    chance, right = random.Random(0), 0
    for _ in range(40):
        bottleneck, episode = Bottleneck(), Episode({}, requests={"sent": 1})
        for load in [8] * light_calls + [16] * 200:
            tokens = round(chance.lognormvariate(5, 1)) + 1
            seconds = tokens * chance.lognormvariate(-4, 0.5) * (slowdown if load == 16 else 1)
            episode.clock.latencies.append(Latency(seconds, load, load, tokens))
        episode.clock.seconds["request"] = 100
        bottleneck.add(episode)
        right += bottleneck.line(Sessions(16, False, True, 0)).partition(" (")[0] in allowed
    assert right >= 39
