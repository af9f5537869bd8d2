"""Tasks, checks, think time, reuse and early stops, and the figures that a gate reads."""

import asyncio
from itertools import pairwise
from time import monotonic

import pytest
from aiohttp import web

from rollout import Endpoint, EnvError, Timeouts, load
from rollout.loadtest.api import LoadTest
from rollout.loadtest.causes import cause_of
from rollout.loadtest.wording import failure_totals
from tests.support.load_server import brittle, plan_for
from tests.support.processes import until
from tests.support.sites import Network, tiny_env

GO = {"go": 1}
BURST = {"action": GO, "burst": True}


def resets(server):
    return [each["data"] for each in server.requests if each["type"] == "reset"]


async def test_tasks_are_taken_in_turn_and_each_level_starts_over(tmp_path):
    (path := tmp_path / "tasks.jsonl").write_text('{"seed": 1}\n{"seed": 2, "mode": "own"}\n')
    async with brittle() as server:
        await load(server.url, tasks=path, task={"mode": "x"}, sessions=[3, 1], **BURST)
    seeds = [each["seed"] for each in resets(server)]
    assert (sorted(seeds[:3]), seeds[3:]) == ([1, 1, 2], [1])
    assert {each["mode"] for each in resets(server)} == {"x"}


async def test_a_policy_sees_the_task_that_was_sent_and_its_meta():
    seen = []

    async def policy(episode):
        seen.append((episode.task_index, episode.task, episode.meta))
        return GO

    tasks = [{"seed": 5, "answer": "a"}, {"seed": 6, "answer": "b"}]
    async with brittle() as server:
        options = {"steps": 1, "sessions": 3, "burst": True}
        await load(server.url, policy=policy, tasks=tasks, meta="answer", **options)
    first, second = (0, {"seed": 5}, {"answer": "a"}), (1, {"seed": 6}, {"answer": "b"})
    assert sorted(seen, key=str) == [first, first, second]


@pytest.mark.parametrize("player", [{"action": GO}, {"policy": lambda episode: GO}])
async def test_every_check_counts_each_episode_once_and_the_episode_plays_on(player):
    def small(reply):
        return reply.observation.get("n", 0) < 5

    bad, good = {"reward": -1.0, "observation": {"n": 9}}, {"reward": 0.0}
    async with brittle(script={1: bad, 2: bad, 3: good}) as server:
        result = await load(
            server.url,
            checks=[small, "paid=reward>=0", "sane=reward<100"],
            thresholds=["check_failure_rate.paid<1%", "check_failure_rate.sane<1%"],
            steps=3,
            burst=True,
            **player,
        )
    (level,) = result.levels
    assert [(each.name, each.episodes, each.failed) for each in level.checks] == [
        ("small", 1, 1),
        ("paid", 1, 1),
        ("sane", 1, 0),
    ]
    assert [(each.cause, each.code, each.count, each.example) for each in level.failures] == [
        ("check", "paid, small", 1, "reward>=0 (was -1)")
    ]
    assert (level.steps, level.succeeded, level.check_failure_rate) == (3, 0, 1)
    assert result.breaches == ["1 session: check_failure_rate.paid<1% (was 100%)"]


@pytest.mark.parametrize(
    ("check", "said"),
    [
        (lambda reply: reply.observation["gone"], "it raised KeyError: 'gone'"),
        (lambda reply: None, "it returned None"),
        (lambda reply: asyncio.sleep(0), "cannot be async"),
        ("observation.gone<1", "was None, which is not a number"),
    ],
)
async def test_a_check_that_cannot_say_yes_fails(check, said):
    async with brittle() as server:
        (failure,) = (await load(server.url, checks=check, **BURST)).levels[0].failures
    assert (failure.cause, failure.phase) == ("check", "reset")
    assert said in failure.example


async def test_a_check_that_saw_no_reply_meets_no_threshold():
    gate = {"checks": "reward>=0", "thresholds": "check_failure_rate<1%"}
    async with brittle() as server:
        result = await load(server.url, steps=0, **gate, **BURST)
    assert result.breaches == ["1 session: check_failure_rate<1% (not measured)"]


async def test_a_failed_check_does_not_quote_our_token():
    async with brittle(host="echoed-secret") as server:
        guarded = Endpoint(server.url, token="echoed-secret")
        result = await load(guarded, checks=lambda reply: False, **BURST)
    assert "'hostname': '***'" in result.levels[0].failures[0].example


async def test_each_think_time_is_drawn_from_the_range():
    times = []

    def note(reply):
        times.append(monotonic())
        return True

    async with brittle() as server:
        result = await load(server.url, think=(0.01, 0.06), steps=30, checks=note, **BURST)
    pauses = [after - before for before, after in pairwise(times)]
    assert 0.009 < min(pauses) < 0.04 < max(pauses)
    assert (result.settings["think"], result.settings["think_max"]) == (0.01, 0.06)


async def test_a_reused_socket_is_replaced_only_after_a_failure():
    async with brittle(script={7: "drop"}) as server:
        options = {"sessions": 3, "steps": 2, "duration": 1.5}
        (level,) = (await load(server.url, action=GO, reuse_sockets=True, **options)).levels
        await until(lambda: server.open == 0)
    assert (server.connections, level.connect.count, level.drops) == (1 + 4, 4, 1)
    assert level.succeeded == len(resets(server)) - 1 > 4
    assert level.peak_sessions == 3


async def test_reused_sockets_give_their_slots_back_and_find_the_same_capacity():
    async with brittle(3) as server:
        options = {"find_capacity": True, "duration": 0.2, "reuse_sockets": True}
        result = await load(server.url, action=GO, **options)
        assert (result.capacity, result.slots, server.open) == (3, 3, 0)


async def test_reused_sockets_do_not_hide_the_sessions_that_never_got_in():
    async with brittle(8) as server:
        options = {"sessions": 10, "steps": 1, "duration": 0.5, "thresholds": "success_rate>=90%"}
        (level,) = (await load(server.url, action=GO, reuse_sockets=True, **options)).levels
    assert level.success_rate <= 0.8 and not level.passed


async def test_cancelling_leaves_no_reused_socket_or_watcher():
    options = {"reuse_sockets": True, "stop_early": True, "thresholds": "error_rate<1%"}
    async with brittle() as server:
        before = asyncio.all_tasks()
        test = asyncio.create_task(load(server.url, action=GO, sessions=4, duration=600, **options))
        await until(lambda: server.steps > 100)
        test.cancel()
        with pytest.raises(asyncio.CancelledError):
            await test
        await until(lambda: server.open == 0 and asyncio.all_tasks() == before)


@pytest.mark.parametrize("shape", [{"sessions": [20, 30]}, {"rate": [200, 300]}])
@pytest.mark.parametrize("threshold", ["error_rate<1%", "reset.p50<0.001ms"])
async def test_a_missed_threshold_stops_the_level_and_the_grid(shape, threshold):
    async with brittle(0, "error") as server:
        options = {"thresholds": threshold, "stop_early": True, "duration": 600}
        result = await load(server.url, action=GO, **options, **shape)
    (level,) = result.levels
    assert (level.stopped, result.passed, result.interrupted) == ("threshold", False, False)
    assert level.breaches[0].startswith(f"{threshold} (was ")


async def test_a_stopped_level_fails_though_its_last_episodes_mend_the_figure():
    async def mending(level, measured):
        for _ in range(100):
            measured.step.add(2)
        await until(lambda: measured.stopped)
        measured.step.add(0.1, weight=1000)
        measured.succeeded = 1

    options = {"thresholds": "step.mean<1s", "stop_early": True}
    test = LoadTest(plan_for("127.0.0.1:1", action=GO, **options), measure=mending)
    await test.run()
    assert test.result().breaches == [
        "1 session: step.mean<1s (was 2 s) when the level was stopped"
    ]


@pytest.mark.parametrize(
    ("lag", "threshold", "gave_way"),
    [
        (0.3, "step.p99<250ms", "generator"),
        (0.3, "episode.p99<2.5s", "generator"),
        (0.06, "step.p99<250ms", "latency"),
        (0.06, "episode.p99<2.5s", "latency"),
        (0.03, "step.p99<390ms", "latency"),
    ],
)
async def test_a_search_does_not_blame_the_server_for_our_own_queue(lag, threshold, gave_way):
    async def slow_above_two(level, measured):
        measured.succeeded = 1
        measured.step.add(step := 0.4 if level.sessions > 2 else 0.001)
        measured.episode.add(10 * step)
        measured.loop_lag.add(lag)

    plan = plan_for("127.0.0.1:1", action=GO, find_capacity=True, thresholds=threshold)
    test = LoadTest(plan, measure=slow_above_two)
    await test.run()
    (search,) = test.result().searches
    assert (search.sessions, search.gave_way, search.exact) == (2, gave_way, gave_way == "latency")


async def test_quick_refusals_do_not_stop_a_level_whose_episodes_are_long():
    options = {"thresholds": "error_rate<60%", "stop_early": True, "duration": 1.2}
    async with brittle(120) as server:
        result = await load(server.url, action=GO, sessions=130, steps=1, think=2, **options)
    assert (result.levels[0].stopped, result.levels[0].succeeded) == (None, 120)


async def test_in_a_search_an_early_stop_ends_only_its_level():
    async with brittle(2, "slow") as server:
        options = {"thresholds": "step.max<500ms", "stop_early": True, "duration": 2.2}
        result = await load(
            server.url, action=GO, steps=1, sessions=2, find_capacity=True, **options
        )
    assert [each.sessions for each in result.levels] == [2, 4, 3]
    assert (result.capacity, result.gave_way, result.passed) == (2, "latency", True)


@pytest.mark.parametrize(("timeout", "failed"), [(60, 0), (0.8, 8)])
async def test_the_timeline_holds_the_replies_and_failures_of_its_last_moment(timeout, failed):
    options = {"steps": 1, "sessions": 8, "burst": True, "timeouts": Timeouts(step=timeout)}
    result = await load("builtin:wait", action={"wait_seconds": 2 if failed else 1}, **options)
    (level,) = result.levels
    last = level.timeline[-1]
    assert sum(each.failed for each in level.timeline) == level.failed == failed
    assert max(each.slowest for each in level.timeline) == pytest.approx(level.step.max, rel=0.01)
    assert max(each.median for each in level.timeline) > 0.79
    assert last.seconds >= 0.125
    assert last.start + last.seconds == pytest.approx(level.seconds)


async def test_env_errors_that_quote_different_statuses_are_different_causes():
    errors = [OSError(f"the judge said HTTP {status}") for status in (429, 500, 500)]
    async with brittle(script=dict(enumerate(errors, 1))) as server:
        result = await load(server.url, steps=1, sessions=4, **BURST)
    assert [(name, count) for name, _, count, _ in failure_totals(result.levels)] == [
        ("env error EXECUTION_ERROR, quoting HTTP 500", 2),
        ("env error EXECUTION_ERROR, quoting HTTP 429", 1),
    ]
    assert (result.levels[0].http_statuses, result.levels[0].stopped) == ({}, None)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("HTTP Error 503: Service Unavailable", 503),
        ("Error code: 429 - {'error': 'slow down'}", 429),
        ("Server error '500 Internal Server Error' for url", 500),
        ("429 Client Error: Too Many Requests for url", 429),
        ("502, message='Bad Gateway'", 502),
        ("status_code=404", 404),
        ("index 500 is out of range", None),
        ("HTTP 5000", None),
    ],
)
def test_a_quoted_status_is_found_as_http_clients_word_it(message, status):
    error = EnvError("", code="EXECUTION_ERROR", details={"message": message})
    assert cause_of(error, "step").upstream_status == status


async def test_over_http_a_429_is_counted_beside_a_500_and_is_not_sent_again(tmp_path):
    statuses = [429, 500, 500]

    async def handle(request):
        if request.path == "/step" and statuses:
            return web.Response(status=statuses.pop())
        return await tiny_env(request)

    async with Network(tmp_path) as network:
        site = await network.site(handle)
        (level,) = (await load(site.url, transport="http", sessions=4, **BURST)).levels
    assert (level.http_statuses, level.succeeded) == ({"500": 2, "429": 1}, 1)
    assert level.stopped == "rate_limited"
