"""Load shapes, searches and manners, against servers that give way on demand."""

import asyncio
import time

import anyio
import pytest

from rollout import Decision, EndEpisode, Endpoint, Timeouts, load
from tests.support.codesensei import codesensei
from tests.support.load_server import brittle
from tests.support.processes import free_port, until
from tests.support.sites import Network, answering, tiny_env

GO = {"go": 1}


async def test_a_grid_runs_every_load_action_and_repetition():
    seen = []
    async with brittle() as server:
        result = await load(
            server.url,
            action=[{"a": 1}, {"a": 2}],
            task={"seed": 7},
            sessions=[1, 3],
            repeat=2,
            steps=2,
            burst=True,
            on_level=seen.append,
        )
    assert [(each.sessions, each.action, each.repetition, each.steps) for each in seen] == [
        (sessions, f'{{"a":{a}}}', repetition, 2 * sessions)
        for sessions in (1, 3)
        for a in (1, 2)
        for repetition in (1, 2)
    ]
    assert result.levels == seen
    assert server.requests[:2] == [
        {"type": "reset", "data": {"seed": 7}},
        {"type": "step", "data": {"a": 1}},
    ]
    assert (server.connections, server.steps, result.capacity) == (1 + 16, 32, None)


async def test_the_counts_are_the_servers_own():
    async with brittle() as server:
        (level,) = (await load(server.url, action=GO, sessions=5, steps=3, duration=0.6)).levels
    assert level.succeeded == level.episode.count == server.connections - 1 > 5
    assert level.steps == level.step.count == server.steps == 3 * level.succeeded
    assert level.requests == len(server.requests)
    assert sum(each.steps for each in level.timeline) == level.steps
    assert (level.peak_sessions, server.open) == (5, 0)


async def test_a_ramp_adds_sessions_gradually_and_ends_with_all_at_once():
    async with brittle() as server:
        result = await load(server.url, action=GO, sessions=20, steps=1, ramp=2, duration=0.2)
    (level,) = result.levels
    assert level.timeline[0].open <= 4
    assert level.peak_sessions == 20


async def test_arrivals_past_the_ceiling_could_not_start():
    async with brittle(0, "slow") as server:
        result = await load(server.url, action=GO, steps=1, rate=40, duration=0.5, max_sessions=5)
    (level,) = result.levels
    assert (level.sessions, level.rate) == (None, 40)
    assert (level.succeeded, level.not_started, level.failed, level.error_rate) == (5, 15, 0, 0.75)
    assert any("15 episodes could not start" in each for each in result.warnings)


async def test_a_late_generator_times_from_the_planned_start_and_says_so():
    async def blocking(episode):
        if episode.task_index == 0:
            time.sleep(1)
        return GO

    async with brittle() as server:
        result = await load(server.url, policy=blocking, steps=1, rate=20, duration=1)
    (level,) = result.levels
    assert level.succeeded == 20
    assert level.episode.p50 > 0.4
    assert level.generator.loop_lag.max > 0.9
    assert level.generator.saturated
    assert any("generator was the bottleneck" in each for each in result.warnings)


async def test_think_time_finds_an_idle_timeout():
    async with brittle(idle=1) as server:
        brief = await load(server.url, action=GO, steps=2, think=0.01, burst=True)
        long = await load(server.url, action=GO, steps=2, think=2, burst=True)
    assert brief.levels[0].succeeded == 1
    assert long.levels[0].close_codes == {"1011": 1}


async def test_a_policy_sees_its_episode_and_its_errors_are_its_own():
    def policy(episode):
        if episode.task_index == 0:
            raise KeyError("oops")
        if len(episode.steps) == 2:
            raise EndEpisode
        return Decision({"turn": len(episode.steps)})

    async with brittle() as server:
        (level,) = (await load(server.url, policy=policy, sessions=2, burst=True)).levels
    assert (level.succeeded, level.action) == (1, "policy")
    assert [(each.cause, each.count) for each in level.failures] == [("policy_error", 1)]
    steps = [each["data"] for each in server.requests if each["type"] == "step"]
    assert steps == [{"turn": 0}, {"turn": 1}]


@pytest.mark.parametrize(
    ("then", "gave_way"),
    [
        ("refuse", "refusals"),
        ("slow", "latency"),
        ("error", "errors"),
        ("drop", "drops"),
        (503, "errors"),
    ],
)
async def test_a_search_says_what_gave_way(then, gave_way):
    async with brittle(5, then) as server:
        result = await load(
            server.url,
            action=GO,
            steps=1,
            find_capacity=True,
            burst=True,
            thresholds="step.max<500ms",
            drain=0,
        )
    assert (result.capacity, result.gave_way, result.searches[0].exact) == (5, gave_way, True)


async def test_a_search_stops_at_the_ceiling():
    async with brittle() as server:
        capped = Endpoint(server.url, max_sessions=6)
        result = await load(
            capped, action=GO, find_capacity=True, burst=True, thresholds="capacity>=10"
        )
    assert [each.sessions for each in result.levels] == [1, 2, 4, 6]
    assert (result.capacity, result.gave_way, result.searches[0].exact) == (6, None, False)
    assert result.breaches == ["capacity>=10 (was 6)"]


@pytest.mark.parametrize("shape", [{"find_capacity": True}, {"sessions": [1, 2, 4, 8, 16]}])
async def test_429_ends_the_climb(shape):
    async with brittle(5, 429) as server:
        result = await load(server.url, action=GO, burst=True, **shape)
    assert [each.sessions for each in result.levels] == [1, 2, 4, 8]
    assert result.levels[-1].http_statuses == {"429": 3}
    assert server.connections == 1 + 15
    if "find_capacity" in shape:
        assert (result.capacity, result.gave_way) == (4, "rate_limit")
    else:
        assert result.breaches == ["8 sessions: no HTTP 429"]


async def test_a_slot_that_lingers_after_a_drop_is_not_a_refusal():
    async with brittle(2, linger=0.5, script={3: "drop"}) as server:
        (level,) = (await load(server.url, action=GO, steps=1, sessions=2, duration=1.5)).levels
    assert (level.drops, level.refused) == (1, 0)
    assert level.own_refusals > 0


async def test_a_rivals_slots_are_real_refusals():
    async with brittle(4) as server:
        server.open = 2
        (level,) = (await load(server.url, action=GO, sessions=4, duration=0.5)).levels
    assert (level.peak_sessions, level.own_refusals) == (2, 0)
    assert level.refused >= 2


async def test_slots_that_never_drain_are_waited_for_only_so_long():
    async with brittle(1, linger=600, script={1: "drop"}) as server:
        result = await load(server.url, action=GO, burst=True, repeat=2, drain=0.6)
    assert result.levels[1].refused == 1
    assert any("still taken" in each for each in result.warnings)


async def test_a_server_that_hangs_cannot_hold_the_test_past_its_grace():
    async with brittle(0, "hang") as server:
        result = await load(server.url, action=GO, sessions=3, duration=0.2, grace=1.5)
        await until(lambda: server.open == 0)
    (level,) = result.levels
    assert [(each.cause, each.phase, each.count) for each in level.failures] == [
        ("unfinished", "step", 3)
    ]
    assert not result.passed


async def test_a_handshake_that_never_ends_is_a_timeout(tmp_path):
    async with Network(tmp_path) as network:
        site = await network.site(lambda request: anyio.sleep_forever())
        result = await load(site.url, action=GO, burst=True, timeouts=Timeouts(connect=0.2))
    assert [(each.cause, each.phase) for each in result.levels[0].failures] == [
        ("timeout", "connect")
    ]


async def test_an_address_with_no_server_ends_the_test_at_once():
    result = await load(f"127.0.0.1:{free_port()}", action=GO, sessions=[2, 4], duration=600)
    (level,) = result.levels
    assert (level.stopped, level.failures[0].cause, result.passed) == (
        "unreachable",
        "unreachable",
        False,
    )


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_credentials_are_sent_over_tls_and_never_reported(tmp_path, transport):
    async def guarded(request):
        allowed = request.headers.get("Authorization") == "Bearer right-secret"
        return await (tiny_env if allowed else answering(401, str(request.headers)))(request)

    async with Network(tmp_path) as network:
        site = await network.site(guarded, tls=True)
        right, wrong = [
            await load(
                Endpoint(site.url, token=token, ca_file=network.ca_file),
                action=GO,
                transport=transport,
                burst=True,
            )
            for token in ("right-secret", "wrong-secret")
        ]
    assert right.levels[0].succeeded == 1
    assert wrong.levels[0].http_statuses == {"401": 1}
    assert "-secret" not in f"{right.to_dict()}{wrong.to_dict()}"


async def test_the_codesensei_dialect_carries_whole_episodes_over_both_transports():
    async with codesensei() as server:
        result = await load(
            server.url,
            adapter="codesensei",
            action={"proposed_fix": "pass"},
            transport=["ws", "http"],
            sessions=2,
            burst=True,
        )
    assert [(each.succeeded, each.steps) for each in result.levels] == [(2, 12), (2, 12)]


async def test_replicas_share_the_sessions_and_show_as_hosts():
    async with brittle(host="a") as a, brittle(host="b") as b:
        result = await load(
            [a.url, b.url], action=GO, sessions=6, burst=True, thresholds="hosts>=2"
        )
    assert (a.connections, b.connections, result.hosts, result.passed) == (1 + 3, 3, 2, True)


@pytest.mark.parametrize("shape", [{"sessions": 8}, {"rate": 200}])
@pytest.mark.parametrize("after", [0, 1, 5, 40])
async def test_cancelling_leaves_no_socket_or_task(shape, after):
    async with brittle() as server:
        before = asyncio.all_tasks()
        test = asyncio.create_task(load(server.url, action=GO, duration=600, **shape))
        await until(lambda: server.connections > after)
        test.cancel()
        with pytest.raises(asyncio.CancelledError):
            await test
        await until(lambda: server.open == 0 and asyncio.all_tasks() == before)


async def test_a_ramped_burst_is_still_one_episode_a_session():
    async with brittle(5) as server:
        (level,) = (await load(server.url, action=GO, sessions=20, burst=True, ramp=1)).levels
    assert level.succeeded + level.refused == 20
