"""Many requests at once, and which retries count as second tries."""

import anyio
import pytest
from aiohttp import web

import rollout
from rollout import ModelPolicy, RetryPolicy, StepTimeout
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import QUICK, ask_together, fresh
from tests.support.processes import until


@pytest.mark.parametrize(
    ("failure", "redrawn"),
    [
        (lambda: anyio.sleep(1), True),
        (lambda: None, True),  # the connection breaks
        (lambda: web.Response(status=504), True),
        (lambda: completion("So far", choice={"finish_reason": "abort"}), True),
        (lambda: completion("So far", choice={"error": {"code": 502}}, usage=None), True),
        (lambda: completion("", choice={"error": {"code": 502}}), True),  # after hidden reasoning
        (lambda: completion("", choice={"finish_reason": None}), True),
        *[(lambda n=n: web.Response(status=n), False) for n in (429, 500, 502, 503)],
    ],
)
async def test_a_retry_is_a_redraw_if_the_replys_length_may_have_caused_it(failure, redrawn):
    failures = iter([failure])
    async with chat_server(lambda body: next(failures, lambda: "{}")()) as server:
        [episode] = await ask_together(server.url, 1, timeout=0.5, retry=QUICK)
    assert (len(episode.turns), episode.redrawn) == (1, redrawn)


async def test_a_cut_with_no_usage_is_taken_to_be_at_max_tokens():
    cut = completion("{}", choice={"finish_reason": "length"}, usage=None)
    async with chat_server(lambda body: cut, context=4096) as server:
        [episode] = await ask_together(server.url, 1, max_tokens=50)
    assert episode.turns[0].finish_reason == "length"


async def test_a_model_gets_as_many_requests_as_there_are_episodes_in_play():
    async def once_all_are_here(body):
        await until(lambda: len(server.bodies) == 128)
        return '{"guess": 50}'

    async with chat_server(once_all_are_here) as server:
        policy = {"model": "m", "base_url": server.url}
        result = await rollout.run(policy=policy, episodes=128, concurrency=128, max_steps=1)
    assert (result.cells[0].finished, len(server.bodies)) == (128, 128)


async def test_a_wait_in_the_servers_queue_is_no_timeout():
    one_at_a_time = anyio.Lock()

    async def queued(body):
        async with one_at_a_time:
            await anyio.sleep(0.04)
        return "{}"

    async with chat_server(queued) as server:
        episodes = await ask_together(server.url, 50, timeout=1)
    assert len(server.bodies) == 50 and not any(each.redrawn for each in episodes)


async def test_a_request_that_hangs_times_out_while_others_are_answered():
    released = anyio.Event()

    async def keep_asking():
        await until(lambda: server.bodies)
        while True:
            await policy(fresh())

    options = {"timeout": 1, "retry": RetryPolicy(attempts=1)}
    async with (
        chat_server(lambda body: "{}" if server.bodies[1:] else released.wait()) as server,
        ModelPolicy("m", base_url=server.url, **options) as policy,
        anyio.create_task_group() as group,
    ):
        group.start_soon(keep_asking)
        with anyio.fail_after(60), pytest.raises(StepTimeout):
            await policy(fresh())
        released.set()
        group.cancel_scope.cancel()


async def test_a_server_that_refuses_all_but_a_few_at_once_serves_every_request():
    slots = anyio.Semaphore(2)

    async def limited(body):
        if not slots.value:
            return web.Response(status=429)
        async with slots:
            await anyio.sleep(0.08)
        return "{}"

    # They take twice as long as the deadline.
    retry = RetryPolicy(deadline=1, backoff=0.05, max_backoff=0.2)
    async with chat_server(limited) as server:
        episodes = await ask_together(server.url, 50, retry=retry)
    assert all(len(each.turns) == 1 and not each.redrawn for each in episodes)
