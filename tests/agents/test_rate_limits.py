"""Stated rate limits and a server's refusals, with a short minute, as the server sees them."""

import asyncio
import copy
import pickle
from time import monotonic

import anyio
import pytest
from aiohttp import web

import rollout
from rollout import ConnectFailed, Feeder, ModelPolicy, Pool, ProtocolError, RetryPolicy, UsageError
from rollout.cluster.shares import share_policy
from rollout.models import rates
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import QUICK, ask_together, fresh
from tests.support.processes import until

MINUTE = 0.2
GUESS = '{"guess": 0}'


@pytest.fixture(autouse=True)
def short_minute(monkeypatch):
    monkeypatch.setattr(rates, "_MINUTE", MINUTE)


def timing(seen, answer=lambda body: GUESS, tokens=lambda body: 1):
    def timed(body):
        seen.append((monotonic(), tokens(body)))
        return answer(body)

    return timed


def most_in_a_minute(seen):
    return max(sum(n for at, n in seen if start <= at <= start + MINUTE) for start, _ in seen)


async def test_retries_count_and_copies_on_several_loops_share_the_limit():
    seen = []

    def play(policy):
        async def ask():
            async with policy:
                await asyncio.gather(*(policy(fresh()) for _ in range(4)))

        asyncio.run(ask())

    flaky = timing(seen, lambda body: web.Response(status=500) if len(seen) in (1, 2, 7) else "{}")
    async with chat_server(flaky) as server:
        options = {"requests_per_minute": 5, "concurrency": 3, "retry": RetryPolicy(backoff=0.001)}
        policy = ModelPolicy("m", base_url=server.url, **options)
        copies = [policy, copy.copy(policy), pickle.loads(pickle.dumps(policy))]
        await asyncio.gather(*(asyncio.to_thread(play, each) for each in copies))
    assert len(seen) == 15 and most_in_a_minute(seen) <= 5


async def test_the_cells_of_a_sweep_share_the_limit_and_their_wait_is_no_timeout(monkeypatch):
    monkeypatch.setattr(rates, "_MINUTE", 1.1)
    async with chat_server(timing(seen := [])) as server:
        model = {"model": "m", "base_url": server.url, "requests_per_minute": 4}
        tables = {"envs": {"a": {"url": "builtin:guess"}}, "policies": {"m": model}}
        tables |= {"grid": {"temperature": [0, 1]}, "episodes": 3, "max_steps": 1}
        result = await rollout.sweep(tables | {"policy_timeout": 1})
    assert [cell.finished for cell in result.cells] == [3, 3]
    assert seen[4][0] - seen[0][0] > 1.1


def test_a_workers_jobs_share_its_concurrency_and_each_has_its_own_tokens():
    policy = ModelPolicy("m", base_url="127.0.0.1:1", concurrency=5, run_tokens=100)
    sent = [pickle.dumps(share_policy(policy, part, 2)) for part in (0, 1, 0)]
    first, second, later = (pickle.loads(each).limits for each in sent)
    first.budget.spent = 50
    assert (first.slots.size, second.slots.size) == (3, 2) and later.slots is first.slots
    assert (later.budget.limit, later.budget.spent) == (50, 0)


async def test_tokens_are_never_passed_even_if_each_byte_is_one():
    def size(body):
        return sum(len(each["content"].encode()) for each in body["messages"])

    async def costly(body):
        await anyio.sleep(0.01)
        return completion("{}", usage={"prompt_tokens": size(body), "completion_tokens": 300})

    seen = []
    async with chat_server(timing(seen, costly, lambda body: size(body) + 300)) as server:
        options = {"system": "é" * 200, "max_tokens": 300, "tokens_per_minute": 4000}
        await ask_together(server.url, 12, **options)
    assert sum(n for _, n in seen) > 8000 and most_in_a_minute(seen) <= 4000


@pytest.mark.parametrize(("provider", "sent"), [(None, 10), ("openai", 3)])
async def test_unused_tokens_are_free_again_where_the_provider_agrees(monkeypatch, provider, sent):
    monkeypatch.setattr(rates, "_MINUTE", 600)
    options = {"max_tokens": 1000, "tokens_per_minute": 4000, "provider": provider}
    async with (
        chat_server(lambda body: "{}") as server,
        ModelPolicy("m", base_url=server.url, **options) as policy,
        anyio.create_task_group() as group,
    ):
        for episode in (episodes := [fresh() for _ in range(10)]):
            group.start_soon(policy, episode)
        await until(lambda: sum(len(each.turns) for each in episodes) >= sent)
        await anyio.sleep(0.1)  # in which no other may be sent
        group.cancel_scope.cancel()
    assert len(server.bodies) == sent


async def test_a_request_that_is_larger_than_the_limit_says_so():
    async with chat_server(lambda body: "{}") as server:
        policy = ModelPolicy("m", base_url=server.url, system="word " * 999, tokens_per_minute=999)
        with pytest.raises(ProtocolError, match="do not fit in 999 tokens a minute"):
            async with policy:
                await policy(fresh())
    assert not server.bodies
    with pytest.raises(UsageError, match="max_tokens leaves no room"):
        ModelPolicy("m", base_url=server.url, max_tokens=999, tokens_per_minute=999)


async def test_a_pause_does_not_wait_for_the_rate_and_the_wait_is_counted(monkeypatch):
    monkeypatch.setattr(rates, "_MINUTE", 600)
    async with chat_server(lambda body: GUESS) as server, Pool("builtin:guess", size=2) as pool:
        policy = ModelPolicy("m", base_url=server.url, requests_per_minute=1)
        async with Feeder(pool, policy, [{"seed": 1}], max_steps=2) as feeder:
            taking = asyncio.create_task(feeder.take(1))
            await until(lambda: policy.limits.rates._queue.held and server.bodies)
            await anyio.sleep(0.05)
            with anyio.fail_after(60):
                async with feeder.updating():
                    monkeypatch.setattr(rates, "_MINUTE", 0)
                    await until(lambda: not policy.limits.rates._queue.held)
                    assert len(server.bodies) == 1
            [episode] = (await taking)[0].episodes
    assert [turn.policy_version for turn in episode.turns] == [0, 1]
    assert episode.timing["waiting"] >= 0.05


@pytest.mark.parametrize(("slots", "count"), [(4, 100), (100, 400)])
async def test_concurrency_settles_at_what_the_server_takes(slots, count):
    inside, loads = set(), []

    async def limited(body):
        if len(inside) >= slots:
            return web.Response(status=429)
        inside.add(mine := object())
        loads.append(len(inside))
        await until(lambda: len(loads) >= slots)
        await anyio.sleep(0.01)
        inside.remove(mine)
        return "{}"

    async with chat_server(limited) as server:
        episodes = await ask_together(server.url, count, retry=RetryPolicy(backoff=0.01))
    refused_again = sum(max(each.requests["rate_limited"] - 1, 0) for each in episodes)
    assert max(loads) == slots and len(loads) == count and refused_again < count / 4


async def test_concurrency_grows_again_once_the_server_takes_more():
    inside, most = set(), [2, 0]  # allowed, and seen

    async def limited(body):
        if len(inside) >= most[0]:
            return web.Response(status=429)
        inside.add(mine := object())
        most[1] = max(most[1], len(inside))
        await anyio.sleep(0.02 if most[0] == 2 else 0.05)
        inside.remove(mine)
        return "{}"

    async def keep_asking():
        while True:
            episodes.append(episode := fresh())
            await policy(episode)

    async with (
        chat_server(limited) as server,
        ModelPolicy("m", base_url=server.url, retry=RetryPolicy(backoff=0.01)) as policy,
        anyio.create_task_group() as group,
    ):
        episodes = []
        for _ in range(20):
            group.start_soon(keep_asking)
        await until(lambda: sum(len(each.turns) for each in episodes) >= 8)
        assert any(each.requests.get("rate_limited") for each in episodes)
        most[0] = 20
        await until(lambda: most[1] > 10)
        group.cancel_scope.cancel()


async def test_a_refusal_now_and_then_does_not_lower_the_concurrency():
    async def answer(body):
        if len(server.bodies) in range(20, 340, 20):
            return web.Response(status=429)
        await anyio.sleep(0.02)
        return "{}"

    async def keep_asking():
        while len(server.bodies) < 400:
            await policy(fresh())

    async with (
        chat_server(answer) as server,
        ModelPolicy("m", base_url=server.url, retry=RetryPolicy(backoff=0.001)) as policy,
    ):
        await asyncio.gather(*(keep_asking() for _ in range(16)))
    assert policy.limits.state_of(server.url).congestion.slots.size >= 16


async def test_retry_after_holds_back_every_request_and_one_goes_first_afterwards():
    async def answer(body):
        if len(seen) == 1:
            return web.Response(status=429, headers={"Retry-After": "0.3"})
        if len(seen) == 2:
            await anyio.sleep(0.2)
            assert len(seen) == 2
        return "{}"

    async with (
        chat_server(timing(seen := [], answer)) as server,
        ModelPolicy("m", base_url=server.url, retry=QUICK) as policy,
        anyio.create_task_group() as group,
    ):
        group.start_soon(policy, first := fresh())
        await until(lambda: first.requests.get("rate_limited"))
        for _ in range(20):
            group.start_soon(policy, fresh())
    assert len(seen) == 22 and seen[1][0] - seen[0][0] >= 0.3


async def test_a_server_that_refuses_everything_fails_all_by_the_deadline_with_few_requests():
    retry = RetryPolicy(deadline=0.5, backoff=0.05, attempts=10**6)
    async with (
        chat_server(lambda body: web.Response(status=429)) as server,
        ModelPolicy("m", base_url=server.url, retry=retry) as policy,
    ):
        asking = (policy(fresh()) for _ in range(50))
        errors = await asyncio.wait_for(asyncio.gather(*asking, return_exceptions=True), 60)
    assert {(type(each), each.status) for each in errors} == {(ConnectFailed, 429)}
    assert len(server.bodies) < 75


@pytest.mark.parametrize("attempts", [1, 2, 3])
async def test_other_requests_refusals_do_not_use_up_the_tries_of_one_that_was_never_sent(attempts):
    retry = RetryPolicy(attempts=attempts, backoff=0.02, max_backoff=0.02)
    async with (
        chat_server(lambda body: web.Response(status=503)) as server,
        ModelPolicy("m", base_url=server.url, retry=retry, concurrency=1) as policy,
    ):
        episodes = [fresh() for _ in range(20)]
        await asyncio.gather(*map(policy, episodes), return_exceptions=True)
    assert all(1 <= each.requests.get("sent", 0) <= attempts for each in episodes)
