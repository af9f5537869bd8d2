"""Against the real openenv server, where the truth is known."""

import os
import signal
from contextlib import contextmanager

import anyio
import pytest

from rollout import Timeouts, UsageError, load
from rollout.testing import FaultRelay
from tests.support.named_server import named_url
from tests.support.processes import Server, http_get, until, wait_until

ADD = {"add": 1}


async def emptied(url):
    await until(lambda: http_get(f"{url}/active") == b"0")
    return url


@pytest.fixture
async def slots37(openenv_url):
    return await emptied(f"{openenv_url}/slots37")


async def test_37_slots_are_a_capacity_of_37(slots37):
    result = await load(slots37, action=ADD, steps=2, find_capacity=True, duration=0.3)
    assert (result.capacity, result.gave_way, result.passed) == (37, "refusals", True)
    assert (result.searches[0].exact, result.slots) == (True, 37)
    assert {37, 38} <= {level.sessions for level in result.levels}
    for level in result.levels:
        assert level.failed == 0
        assert (level.refused > 0) == (level.sessions > 37) == (not level.passed)


async def test_the_excess_of_a_burst_is_refused_and_not_failed(slots37):
    (level,) = (await load(slots37, action=ADD, steps=1, sessions=50, burst=True)).levels
    assert (level.succeeded, level.refused, level.failed) == (37, 13, 0)
    assert (level.peak_sessions, level.success_rate, level.reset.count) == (37, 37 / 50, 37)


async def test_reconnecting_at_a_level_that_just_fits_is_never_refused(slots37):
    (level,) = (await load(slots37, action=ADD, steps=1, sessions=37, duration=3)).levels
    assert level.succeeded > 37
    assert (level.refused, level.own_refusals, level.failed) == (0, 0, 0)
    assert http_get(f"{slots37}/active") == b"0"


async def test_slots_held_by_our_timed_out_steps_are_not_the_servers_refusals(openenv_url):
    url = await emptied(f"{openenv_url}/slots3")
    slow = {"sleep": 2.5}
    result = await load(url, action=slow, sessions=3, duration=2, timeouts=Timeouts(step=1))
    (level,) = result.levels
    assert level.own_refusals > 0
    assert level.refused == 0
    assert level.timeouts == level.failed >= 3
    assert level.step.p50 >= 0.99  # a timeout counts with the time that it waited
    await emptied(url)


async def test_slots_drain_between_levels(openenv_url):
    url = await emptied(f"{openenv_url}/slots3")
    actions = [{"sleep": 2.5}, ADD]
    result = await load(url, action=actions, sessions=3, burst=True, timeouts=Timeouts(step=1))
    assert [(each.timeouts, each.refused, each.succeeded) for each in result.levels] == [
        (3, 0, 0),
        (0, 0, 3),
    ]


async def test_a_100_ms_step_measures_100_ms(openenv_url):
    result = await load(openenv_url, action={"sleep": 0.1}, sessions=2, steps=10, duration=1.5)
    assert result.levels[0].step.p50 == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(("close_code", "seen"), [(None, 1006), (1011, 1011)])
async def test_a_relay_that_cuts_5_percent_shows_that_share_as_drops(openenv_url, close_code, seen):
    faults = ["before", "after"]
    async with FaultRelay(openenv_url, rate=0.05, faults=faults, close_code=close_code) as relay:
        result = await load(relay.url, action=ADD, steps=9, sessions=250, burst=True, ramp=0.5)
    (level,) = result.levels
    assert level.failed / level.requests == pytest.approx(0.05, abs=0.015)
    assert level.close_codes == {str(seen): level.failed}
    assert (level.drops, level.timeouts, level.env_errors, level.refused) == (level.failed, 0, 0, 0)
    # The rest of the relay's cuts hit the goodbyes of episodes that had already succeeded.
    assert 0.8 * relay.injected.total() <= level.drops <= relay.injected.total()


async def test_env_errors_are_counted_by_code_and_phase(openenv_url):
    actions = [{"fail": "boom"}, {"unknown": 1}]
    result = await load(openenv_url, action=actions, sessions=2, burst=True)
    broken = await load(f"{openenv_url}/broken", action=ADD, sessions=2, burst=True)
    found = [level.failures[0] for level in result.levels + broken.levels]
    assert [(each.cause, each.code, each.phase, each.count) for each in found] == [
        ("env_error", "EXECUTION_ERROR", "step", 2),
        ("env_error", "VALIDATION_ERROR", "step", 2),
        ("env_error", "FACTORY_ERROR", "reset", 2),
    ]
    assert "boom" in found[0].example
    assert not result.passed


async def test_an_episode_that_is_done_early_takes_no_more_steps(openenv_url):
    result = await load(openenv_url, action=ADD, task={"length": 3}, steps=10, burst=True)
    assert (result.levels[0].succeeded, result.levels[0].steps) == (1, 3)


async def test_websocket_and_http_run_side_by_side(openenv_url):
    actions = [ADD, {"fail": "boom"}]
    result = await load(
        openenv_url, action=actions, transport=["ws", "http"], sessions=4, burst=True
    )
    assert [(each.transport, each.steps, each.http_statuses) for each in result.levels] == [
        ("ws", 4, {}),
        ("http", 4, {}),
        ("ws", 0, {}),
        ("http", 0, {"500": 4}),
    ]


async def test_stateless_http_cannot_be_given_longer_episodes(openenv_url):
    with pytest.raises(UsageError, match=r"past one step.*--steps 1"):
        await load(openenv_url, action=ADD, transport="http", steps=2, sessions=4, duration=60)


@pytest.mark.parametrize(
    ("adapter", "action"),
    [
        ("benchmark", None),
        ("code_fixer", None),
        ("tools", None),
        ("kernel", {"code": "pass"}),
        ("math", {"answer": "4"}),
    ],
)
async def test_every_adapter_works(adapter, action):
    url = f"{named_url()}/{adapter}"
    result = await load(url, adapter=adapter, action=action, steps=2, sessions=3, burst=True)
    assert result.levels[0].succeeded == 3
    assert result.levels[0].steps >= 3


async def test_an_infrastructure_fault_is_a_failure():
    action = {"code": "break the GPU"}
    result = await load(f"{named_url()}/kernel", adapter="kernel", action=action, burst=True)
    assert [each.cause for each in result.levels[0].failures] == ["env_fault"]


@contextmanager
def served_twice(app):
    options = ["--workers", "2", "--timeout-worker-healthcheck", "120"]
    with Server(f"tests.support.load_env:{app}", *options) as server:
        server.pids = set()

        def both_are_up():
            server.pids.add(http_get(f"{server.url}/pid"))
            return len(server.pids) == 2

        wait_until(both_are_up, 180)
        yield server


@pytest.fixture(scope="module")
def two_workers():
    with served_twice("app") as server:
        yield server


async def test_two_workers_of_8_slots_hold_16():
    with served_twice("eight_slots") as server:
        options = {"find_capacity": True, "duration": 0.3, "thresholds": "slots>=16"}
        result = await load(server.url, adapter="benchmark", steps=1, **options)
    assert (result.slots, result.gave_way, result.passed) == (16, "refusals", True)
    assert 8 <= result.capacity <= 16


async def test_two_workers_show_as_two(two_workers):
    result = await load(
        two_workers.url,
        adapter="benchmark",
        steps=1,
        sessions=32,
        duration=2,
        thresholds=["workers>=2", "hosts>=2"],
    )
    (level,) = result.levels
    assert (result.workers, result.hosts) == (2, 1)
    assert {each.pid.encode() for each in level.workers} == two_workers.pids
    assert sum(each.episodes for each in level.workers) == level.succeeded
    assert result.breaches == ["hosts>=2 (was 1)"]


async def test_a_stall_of_2_s_shows_in_the_open_loop_p99(two_workers):
    async def stall():
        await anyio.sleep(1)
        os.killpg(two_workers.process.pid, signal.SIGSTOP)
        try:
            await anyio.sleep(2)
        finally:
            os.killpg(two_workers.process.pid, signal.SIGCONT)

    async with anyio.create_task_group() as group:
        group.start_soon(stall)
        result = await load(two_workers.url, adapter="benchmark", steps=1, rate=20, duration=5)
    (level,) = result.levels
    assert (level.succeeded, level.not_started) == (100, 0)  # arrivals went on through the stall
    assert level.episode.p99 > 1.8
    assert level.episode.p90 > 1.3  # everyone who came meanwhile waited, not just one request
    assert max(each.slowest for each in level.timeline) > 1.8
