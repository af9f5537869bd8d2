"""Several addresses for one model: where a request goes, and what a failing replica costs."""

import asyncio
import gc
import json
import os
import signal
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest
from aiohttp import web

import rollout
from rollout import ConnectFailed, Judge, ModelPolicy, Pool, RetryPolicy, RolloutError, UsageError
from rollout.models import replicas as routing
from rollout.models.replica import ReplicaState
from tests.support.chat_server import chat_server, completion
from tests.support.model_play import fresh
from tests.support.processes import free_port, until
from tests.support.replica_app import replica, share_at_home

LEFT_FOR_LONG = RetryPolicy(backoff=600, max_backoff=600)
SOON = RetryPolicy(backoff=0.001, max_backoff=0.001, attempts=10**6)


@asynccontextmanager
async def fleet(count, **options):
    """An open policy and its servers. Each replies with its number, or with its `fault()`."""
    servers = []

    def answering(number):
        return lambda body: (servers[number].fault or (lambda: f'{{"from": {number}}}'))()

    async with AsyncExitStack() as stack:
        for number in range(count):
            serving = chat_server(answering(number), context=4096)
            servers.append(await stack.enter_async_context(serving))
            servers[-1].fault = None
        urls = [each.url for each in servers]
        with anyio.fail_after(60):
            yield (
                await stack.enter_async_context(ModelPolicy("m", base_url=urls, **options)),
                servers,
            )


async def ask(policy, episode):
    """The number of the replica that answered."""
    return (await policy(episode)).action["from"]


async def test_an_episode_stays_and_counts_between_its_turns_until_it_ends_or_is_dropped():
    async with fleet(3) as (policy, _):
        episodes = [fresh() for _ in range(9)]
        homes = [await ask(policy, each) for each in episodes]
        assert sorted(homes) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        assert [await ask(policy, each) for each in episodes] == homes
        for at, home in enumerate(homes):
            if home == 1:
                episodes[at].outcome = "done"
            elif home == 2:
                episodes[at] = None
        gc.collect()
        later = [fresh() for _ in range(6)]
        assert sorted([await ask(policy, each) for each in later]) == [1, 1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    ("fault", "redrawn"),
    [
        (lambda: None, True),  # the connection is reset
        (lambda: anyio.sleep(1.2), True),
        (lambda: web.Response(status=500), False),
        (lambda: web.Response(status=503), False),
        (lambda: web.Response(status=404), False),
        (lambda: web.Response(status=401), False),
        (lambda: web.Response(text="<html>"), True),
        (lambda: completion("", choice={"finish_reason": "abort"}, usage=None), False),
        (lambda: web.Response(status=429, headers={"Retry-After": "3600"}), False),
    ],
)
async def test_a_failing_replica_is_left_at_once_and_by_all(fault, redrawn):
    async with fleet(2, retry=LEFT_FOR_LONG, timeout=1) as (policy, servers):
        episodes = [fresh() for _ in range(4)]
        first, second = [each for each in episodes if await ask(policy, each) == 0]
        servers[0].fault = fault
        assert [await ask(policy, each) for each in (first, second, fresh())] == [1, 1, 1]
    assert (len(servers[0].bodies), first.redrawn, second.redrawn) == (3, redrawn, False)


@pytest.mark.parametrize(("status", "asked"), [(500, 3), (404, 3), (400, 1)])
async def test_a_request_that_no_replica_serves_moves_no_other_episode(status, asked):
    retry = RetryPolicy(attempts=1, backoff=600, max_backoff=600)
    async with fleet(3, retry=retry) as (policy, servers):
        episodes = [fresh() for _ in range(6)]
        homes = [await ask(policy, each) for each in episodes]
        for each in servers:
            each.fault = lambda: web.Response(status=status)
        with pytest.raises(RolloutError, match=f"HTTP {status}"):
            await policy(failed := fresh())
        for each in servers:
            each.fault = None
        assert [await ask(policy, each) for each in episodes] == homes
    assert failed.requests["sent"] == asked


async def test_a_wrong_replica_fails_no_request_while_the_right_one_is_busy():
    async with fleet(2, retry=SOON) as (policy, (wrong, right)):
        wrong.fault = lambda: web.Response(status=404)
        busy = {"status": 429, "headers": {"Retry-After": "0.02"}}
        right.fault = lambda: web.Response(**busy) if len(right.bodies) < 4 else '{"from": 1}'
        assert await ask(policy, fresh()) == 1


async def test_a_stopped_replica_is_left_long_before_the_timeout_and_a_slow_one_is_not(monkeypatch):
    async def answer(body):
        if len(slow.bodies) == 2:
            await until(lambda: len(slow.bodies) == 3)
        return '{"guess": 0}'

    monkeypatch.setattr(routing, "_SILENCE", 0.7)
    with replica(slots=4, latency=0) as stopped:
        async with (
            chat_server(answer) as slow,
            ModelPolicy("m", base_url=[slow.url, stopped.url]) as policy,
        ):
            for episode in (episodes := [fresh(), fresh()]):
                await policy(episode)
            os.kill(stopped.process.pid, signal.SIGSTOP)
            try:
                await asyncio.wait_for(asyncio.gather(*map(policy, episodes)), 60)
            finally:
                os.kill(stopped.process.pid, signal.SIGCONT)
    sent = sorted((each.requests["sent"], each.redrawn) for each in episodes)
    assert sent == [(2, False), (3, True)]


def test_choosing_a_replica_does_not_look_at_every_episode_each_time():
    class Counted:
        looks = 0

        @property
        def outcome(self):
            Counted.looks += 1

    state, episodes = ReplicaState(), [Counted() for _ in range(3000)]
    for each in episodes:
        state.load()
        state.episodes[id(each)] = each
    assert Counted.looks < 100 * len(episodes)


async def test_a_replica_that_hangs_past_the_callers_own_timeout_is_left_too():
    async with fleet(2, retry=LEFT_FOR_LONG) as (policy, servers):
        hung, released = servers[await ask(policy, episode := fresh())], anyio.Event()
        hung.fault = released.wait
        async with anyio.create_task_group() as group:
            group.start_soon(policy, episode)
            await until(lambda: len(hung.bodies) == 2)
            other = await ask(policy, kept := fresh())
            group.cancel_scope.cancel()
        episode.outcome = "policy_error"
        assert [await ask(policy, each) for each in (fresh(), kept)] == [other] * 2
        released.set()


async def test_a_replica_that_was_down_gets_one_episode_until_it_has_answered():
    async with fleet(2, retry=SOON) as (policy, servers), anyio.create_task_group() as group:
        down, released = servers[0], anyio.Event()
        down.fault = lambda: web.Response(status=500)
        kept = []
        while not down.bodies:
            kept.append(episode := fresh())
            await policy(episode)

        async def slowly():
            await released.wait()
            return '{"from": 0}'

        down.fault, trial = slowly, fresh()
        await until(lambda: policy.limits.state_of(down.url).is_due_a_try)
        group.start_soon(policy, trial)
        await until(lambda: len(down.bodies) == 2)
        kept += [fresh() for _ in range(5)]
        assert [await ask(policy, each) for each in kept[-5:]] == [1] * 5
        released.set()
        await until(lambda: trial.turns)
        kept += [fresh() for _ in range(3)]
        assert [await ask(policy, each) for each in kept[-3:]] == [0] * 3


async def test_replicas_that_refuse_or_hang_from_the_start_get_no_episode(monkeypatch):
    monkeypatch.setattr(routing, "_CHECK_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as hung:
        urls = [f"127.0.0.1:{port}" for port in (free_port(), hung.getsockname()[1])]
        async with (
            chat_server(lambda body: "{}") as server,
            ModelPolicy("m", base_url=[*urls, server.url], retry=SOON) as policy,
        ):
            for episode in (episodes := [fresh() for _ in range(4)]):
                await policy(episode)
    assert [(each.requests["sent"], each.redrawn) for each in episodes] == [(1, False)] * 4


async def test_with_every_replica_down_the_deadline_holds_and_one_that_returns_is_enough():
    retry = RetryPolicy(deadline=0.3, backoff=0.01, attempts=10**6)
    async with fleet(2, retry=retry) as (policy, servers):
        servers[0].fault = servers[1].fault = lambda: web.Response(status=502)
        with pytest.raises(ConnectFailed, match="HTTP 502"):
            await policy(episode := fresh())
        assert all(each.bodies for each in servers) and not episode.redrawn
        servers[1].fault = None
        assert await ask(policy, fresh()) == 1


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ({"id": "other"}, "'other'"),
        ({"root": "/models/other/"}, "'other'"),
        ({"max_model_len": 2048}, "2,048"),
        ({"owned_by": "vllm"}, "kind of server"),
    ],
)
async def test_a_replica_that_differs_stops_the_job_before_any_request(listed, words):
    async with fleet(3) as (policy, servers):
        servers[0].model, servers[2].model = {"root": "/elsewhere/m"}, listed
        with pytest.raises(UsageError, match=words) as caught:
            await policy(fresh())
    assert servers[2].url in str(caught.value) and not any(each.bodies for each in servers)


async def test_a_replica_that_comes_back_with_another_model_is_left_out():
    async with fleet(2, retry=SOON) as (policy, servers):
        changed = servers[await ask(policy, episode := fresh())]
        changed.fault, changed.model = lambda: web.Response(status=502), {"id": "other"}
        await policy(episode)
        changed.fault = None
        for _ in range(3):
            await until(lambda: policy.limits.state_of(changed.url).is_due_a_try)
            await policy(fresh())
    assert len(changed.bodies) == 2


async def test_killing_a_replica_loses_no_episode_and_redraws_only_those_in_flight():
    with replica(slots=4, latency=0.02) as kept, replica(slots=4, latency=0.02) as killed:
        policy, episodes = ModelPolicy("m", base_url=[kept.url, killed.url]), []
        async with (
            Pool("builtin:guess", size=8) as pool,
            rollout.collect(pool, policy, [{"seed": n} for n in range(40)], max_steps=3) as groups,
        ):
            async for group in groups:
                episodes += group.episodes
                if len(episodes) == 12:
                    assert share_at_home(episodes) == 1
                    killed.stop()
    assert [(len(each.steps), each.attempts) for each in episodes] == [(3, 1)] * 40
    assert len({each.turns[0].text for each in episodes}) == 2
    assert sum(each.redrawn for each in episodes) <= 8


async def test_an_idle_connection_that_has_just_been_closed_is_no_redraw():
    body, may_close, closed = json.dumps(completion("{}")), threading.Event(), threading.Event()

    def serve():
        for _ in range(2):
            with listening.accept()[0] as connection:
                received = b""
                while not received.endswith(b"}"):
                    received += connection.recv(65536)
                reply = f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}"
                connection.sendall(reply.encode())
                may_close.wait(60)
            closed.set()

    with socket.create_server(("127.0.0.1", 0)) as listening:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        async with ModelPolicy("m", base_url=f"127.0.0.1:{listening.getsockname()[1]}") as policy:
            await policy(episode := fresh())
            may_close.set()
            closed.wait(60)  # with the event loop blocked, so that it does not see the close
            await policy(episode)
        thread.join(60)
    assert (episode.requests["sent"], episode.redrawn) == (2, False)


async def test_each_address_gets_the_key_only_if_it_would_alone(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", key := "sk-test-0123456789")
    async with fleet(2) as (_, servers):
        monkeypatch.setenv("OPENAI_BASE_URL", servers[0].url)
        episodes = [fresh(), fresh()]
        async with ModelPolicy("m", base_url=[each.url for each in servers]) as policy:
            assert {await ask(policy, each) for each in episodes} == {0, 1}
    assert [each.headers[0].get("Authorization") for each in servers] == [f"Bearer {key}", None]


async def test_a_judge_passes_over_a_dead_replica():
    async with chat_server(lambda body: '{"score": 1}') as server:
        judge = Judge("m", base_url=[f"127.0.0.1:{free_port()}", server.url], rubric="Good?")
        assert await judge(fresh()) == 1


@pytest.mark.parametrize(
    ("urls", "words"),
    [
        ([], "0 addresses"),
        (["127.0.0.1:1", "http://127.0.0.1:1/v1/"], "twice"),
        (["127.0.0.1:1", 2], "not int"),
        (["127.0.0.1:1", "https://api.openai.com/v1"], "different providers"),
    ],
)
def test_a_bad_list_is_refused(urls, words):
    """Only constructs the policies, which connects to nothing."""
    with pytest.raises(UsageError, match=words):
        ModelPolicy("m", base_url=urls)


@pytest.mark.filterwarnings("ignore:identical_tasks")
async def test_a_branch_goes_to_the_replica_that_has_cached_its_shared_turns():
    options = {"tree": rollout.Tree([1], width=4), "group_size": 4, "max_steps": 2}
    async with (
        fleet(3, instructions="Play.") as (policy, _),
        Pool("local:tests.support.fuzz.host:Quiet", size=4) as pool,
        rollout.collect(pool, policy, [{}], **options) as groups,
    ):
        [group] = [each async for each in groups]
    turns = [turn.text for each in group.episodes for turn in each.turns]
    assert len(turns) == 8 and len(set(turns)) == 1
