"""`check` against real servers whose nature is known."""

import anyio
import pytest

from rollout import Adapter, CheckReport, InvalidAction, Pool, UsageError, check
from rollout.inspection.findings import settings_for
from rollout.pool.env_settings import EnvSettings
from rollout.testing import FaultRelay
from tests.support.codesensei import codesensei
from tests.support.history import active, policy
from tests.support.named_server import named_url
from tests.support.processes import free_port, until

ADD = [{"add": 1}, {"add": 2}]


async def checked(name, **options):
    """Also makes sure that no slot is left taken."""
    url = f"{named_url()}/{name}"
    report = await check(url, **{"actions": ADD, "max_sessions": 8, **options})
    await until(lambda: active(url) == 0, 20)
    return report


def verdicts(report):
    assert report.problem is None
    return report.honours_seed, report.isolated, report.clean_reset, report.replayable


async def test_a_seeded_env():
    report = await checked("seeded")
    assert verdicts(report) == (True, True, True, True)
    assert (report.volatile, report.random_fields, report.tools) == ([], [], [])
    assert (report.dialect, report.attach) == ("standard", True)
    assert (report.capacity, report.sessions_opened, report.settings) == (None, 8, {"size": 8})
    assert "add" in report.schema["action"]["properties"]
    assert set(report.latency) == {"connect", "reset", "step"}


async def test_a_nested_timestamp_is_volatile():
    report = await checked("clock")
    assert verdicts(report) == (True, True, True, True)
    assert report.volatile == report.settings["volatile"] == ["result.at"]


async def test_the_pool_replays_with_the_volatile_paths_that_were_found():
    report = await checked("clocks")
    assert verdicts(report) == (True, True, True, True)
    assert [path.removeprefix("result.") for path in report.volatile] == [
        "events.at",
        "execution_time",
        "info.deep.er.second",
        "session_id",
        "t",
    ]
    async with (
        FaultRelay(report.endpoint) as relay,
        Pool(relay.url, size=1, adapter=Adapter(volatile=report.volatile)) as pool,
        pool.session() as env,
    ):
        await env.reset(seed=5)
        await env.step({"add": 1})
        relay.plan("after")
        assert (await env.step({"add": 1})).observation["total"] == 2
        assert pool.stats().replays == 1


async def test_a_random_env():
    report = await checked("unseeded")
    assert verdicts(report) == (False, None, None, False)
    assert (report.volatile, report.random_fields) == ([], ["chain", "reward"])
    assert (report.attach, report.settings["resume"]) == (True, "off")
    assert "replayable = False" in report.notes["attach"]


class Once(Adapter):
    replayable = False


@pytest.mark.parametrize(
    ("adapter", "resume"),
    [(Once(), "attach"), (Once(replayable=True), "off"), (Adapter(replayable=False), "off")],
)
@pytest.mark.parametrize("replayable", [False, None])
def test_attach_is_advised_only_where_no_replay_can_follow(adapter, resume, replayable):
    report = CheckReport(endpoint="", attach=True, replayable=replayable)
    assert (
        settings_for(report, EnvSettings.of("127.0.0.1:1", adapter=adapter), None)["resume"]
        == resume
    )


async def test_a_client_that_knows_no_tools_does_not_allow_their_replay():
    from tests.support.clients import GenericEnvClient

    listing = [{"type": "list_tools"}]
    options = {"actions": listing, "steps": 1, "max_sessions": 1}
    report = await check(f"{named_url()}/tools", adapter=GenericEnvClient, **options)
    assert (report.replayable, report.settings["resume"]) == (False, "off")


async def test_a_ban_on_replay_outlasts_a_change_of_adapter():
    options = {"actions": [{"proposed_fix": "x"}], "steps": 1, "max_sessions": 1}
    async with codesensei() as server:
        report = await check(server.url, adapter=Adapter(replayable=False), **options)
    assert (report.replayable, report.settings["resume"]) == (False, "off")


async def test_a_coin_toss_in_the_steps_is_random():
    report = await checked("coin")
    assert verdicts(report) == (False, None, None, False)
    assert (report.volatile, report.random_fields) == ([], ["result.heads"])


async def test_random_state_named_like_a_clock_or_an_id_is_not_volatile():
    report = await checked("lookalikes")
    assert (report.replayable, report.volatile) == (False, ["result.at"])
    assert report.random_fields == ["result.duration", "result.task_id", "result.timestamp"]


async def test_a_timing_that_sets_the_reward_is_not_volatile():
    report = await checked("timed")
    assert (report.replayable, report.volatile) == (False, [])
    assert report.random_fields == ["result.elapsed", "reward"]


@pytest.mark.parametrize("name", ["shared", "shared_random", "global_generator", "counter"])
async def test_sessions_that_share_state(name):
    report = await checked(name)
    assert (report.isolated, report.replayable, report.volatile) == (False, False, [])
    assert report.settings["size"] == 1


async def test_a_counter_that_is_declared_volatile_is_not_shared_state():
    report = await checked("counter", adapter=Adapter(volatile={"result.*"}))
    assert verdicts(report) == (True, True, True, True)


async def test_a_reset_that_keeps_something():
    report = await checked("dirty")
    assert verdicts(report) == (True, True, False, True)
    assert "total" in report.notes["clean_reset"]
    assert report.settings["reuse"] is False


async def test_an_env_that_ignores_the_seed_can_still_be_replayed():
    assert verdicts(await checked("fixed")) == (False, True, True, True)


async def test_five_slots():
    report = await checked("slots5", actions=(), policy=policy)
    assert verdicts(report) == (True, True, True, True)
    assert (report.capacity, report.settings) == (5, {"size": 5})


async def test_slots_that_others_hold_still_count():
    async with Pool(f"{named_url()}/slots5", size=2) as pool, pool.sessions(2):
        report = await check(f"{named_url()}/slots5", actions=ADD)
    assert (report.capacity, report.sessions_opened) == (5, 3)


async def test_one_slot():
    report = await checked("slots1")
    assert verdicts(report) == (True, None, True, True)
    assert (report.capacity, report.attach) == (1, True)


async def test_with_no_step_it_does_not_guess():
    assert verdicts(await checked("seeded", actions=())) == (True, None, None, None)
    assert verdicts(await checked("fixed", actions=())) == (None, None, None, None)


async def test_actions_that_the_env_refuses_prove_nothing():
    report = await checked("coin", actions=[{"subtract": 1}])
    assert report.replayable is None
    assert "VALIDATION_ERROR" in report.problem


async def test_a_declared_field_that_is_no_clock_is_pointed_out():
    report = await checked("coin", adapter=Adapter(volatile={"result.heads"}))
    assert report.replayable
    assert "not seen to be a clock or an id: result.heads" in report.notes["volatile"]


async def test_tools_are_listed_and_make_replay_unsafe():
    report = await check(f"{named_url()}/tools", max_sessions=2)
    assert (sorted(report.tools), report.replayable) == (["explode", "push"], False)
    assert report.settings["adapter"] == "tools"


async def test_tools_are_never_replayed_unasked():
    async def call(episode):
        assert type(episode.observation) is dict
        return {"type": "call_tool", "tool_name": "push", "arguments": {"word": "a"}}

    url, options = f"{named_url()}/tools", {"steps": 1, "max_sessions": 1}
    report = await check(url, policy=call, **options)
    assert (report.replayable, report.settings) == (False, {"size": 1, "resume": "off"})
    assert (await check(url, policy=call, adapter=Adapter(replayable=True), **options)).replayable


@pytest.mark.parametrize("transport", ["ws", "http"])
async def test_the_codesensei_dialect_is_recognised(transport):
    async with codesensei() as server:
        report = await check(server.url, actions=[{"proposed_fix": "x"}], transport=transport)
    assert verdicts(report) == (False, True, True, True)
    assert (report.dialect, report.settings["adapter"]) == ("codesensei", "codesensei")


async def test_stateless_http_is_pointed_out():
    options = {"adapter": "benchmark", "transport": "http", "actions": [{"wait_seconds": 0}]}
    report = await check(f"{named_url()}/benchmark", **options)
    assert report.problem is None
    assert "one step only" in report.notes["dialect"]


async def test_servers_that_cannot_be_checked_say_why():
    absent = await check(f"127.0.0.1:{free_port()}")
    assert (absent.reachable, absent.replayable, absent.settings) == (False, None, {})
    assert "cannot connect" in absent.problem
    assert "FACTORY_ERROR" in (await check(f"{named_url()}/broken")).problem
    async with Pool(f"{named_url()}/slots1", size=1) as pool, pool.session():
        full = await check(f"{named_url()}/slots1")
    assert (full.reachable, full.capacity) == (True, 1)
    assert "is full" in full.problem


async def test_a_dropped_link_is_reported_and_not_retried():
    async with FaultRelay(f"{named_url()}/seeded") as relay:
        relay.plan(*[None] * 14, "after")
        report = await check(relay.url, actions=ADD)
        assert relay.requests == 15
    assert (report.problem is not None, report.replayable) == (True, None)


async def test_cancelling_leaves_no_slot_taken():
    url = f"{named_url()}/slots5"
    async with FaultRelay(url, delay=0.05) as relay, anyio.create_task_group() as group:
        group.start_soon(check, relay.url)
        await until(lambda: relay.connections >= 4)
        group.cancel_scope.cancel()
    await until(lambda: active(url) == 0, 20)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"actions": {"add": 1}}, UsageError),
        ({"actions": ADD, "policy": policy}, UsageError),
        ({"steps": 0}, UsageError),
        ({"task": 5}, UsageError),
        ({"actions": [5]}, InvalidAction),
        ({"policy": lambda episode: 1 / 0}, UsageError),
    ],
)
async def test_bad_arguments_raise(options, error):
    with pytest.raises(error):
        await check("builtin:guess", **options)
