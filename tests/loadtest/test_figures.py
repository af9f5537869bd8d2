"""The arithmetic: percentiles, merging, the search's order and thresholds."""

import math
import pickle
from statistics import median_low

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollout import Endpoint, UsageError
from rollout.loadtest.api import LoadTest
from rollout.loadtest.causes import Cause
from rollout.loadtest.generator import measure
from rollout.loadtest.measurement import Interval, Measurement, Timeline, bucketed
from rollout.loadtest.plan import Search
from rollout.loadtest.results import Capacity, latency_of
from rollout.loadtest.thresholds import Threshold
from rollout.loadtest.wording import capacity_lines
from tests.support.load_server import brittle, plan_for


@given(st.lists(st.floats(1e-5, 1e3), min_size=1, max_size=300), st.integers(0, 300))
def test_merged_percentiles_are_the_nearest_rank_within_half_a_percent(times, cut):
    first, second = Measurement(), Measurement()
    for index, seconds in enumerate(times):
        (first if index < cut else second).step.add(seconds)
    first.merge(pickle.loads(pickle.dumps(second)))
    found, ordered = latency_of(first.step), sorted(times)
    for share, value in [(0.5, found.p50), (0.95, found.p95), (0.99, found.p99), (1, found.max)]:
        assert value == pytest.approx(ordered[math.ceil(share * len(times)) - 1], rel=0.00501)


def test_a_timeline_stays_small_and_loses_no_count():
    long, short = Timeline(), Timeline()
    for second in range(20_000):
        long.add(second, Interval(steps=2, open=3, slowest=second))
    short.add(1, Interval(steps=5, open=4))
    short.merge(long)
    assert len(short.intervals) == len(long.intervals) <= 240
    assert sum(each.steps for each in short.intervals) == 40_005
    assert (short.intervals[0].open, short.intervals[-1].slowest) == (7, 19_999)


@given(st.lists(st.floats(1e-4, 1e3), min_size=1, max_size=99), st.integers(0, 99))
def test_the_median_of_joined_intervals_is_that_of_all_their_waits(waits, cut):
    first, second = (
        Interval(slowest=max(part, default=0), waits=bucketed(part))
        for part in (waits[:cut], waits[cut:])
    )
    assert first.joined(second).median == pytest.approx(median_low(waits), rel=0.0061)


def test_a_server_cannot_grow_the_counters_with_new_names():
    measured = Measurement()
    for number in range(10_000):
        measured.fail(Cause("env_error", "step", f"CODE_{number}"), "example")
        measured.count_worker({"pid": number + 1})
    assert (measured.failed, len(measured.failures), len(measured.workers)) == (10_000, 101, 4096)


@given(st.integers(0, 5000), st.integers(1, 100), st.integers(1, 4000), st.integers(0, 6000))
def test_a_search_finds_the_truth_whatever_it_is_hinted(truth, start, ceiling, hint):
    search, tried = Search(start, ceiling), []
    while search.next is not None:
        tried.append(search.next)
        search.record(search.next <= truth, slots=hint if search.next > truth else None)
    assert search.best == min(truth, ceiling)
    assert len(set(tried)) == len(tried) <= 27
    assert max(tried) <= ceiling


def level_of(**options):
    plan = plan_for("127.0.0.1:1", action={}, **options)
    rate = options.get("rate")
    return plan.level([Endpoint("127.0.0.1:1")], plan.scripts[0], options.get("sessions", 9), rate)


def test_a_rate_climbs_in_a_straight_line_during_the_ramp():
    times = [at for _, at in level_of(rate=100, ramp=4, duration=2).starts()]
    per_second = [sum(second <= at < second + 1 for at in times) for second in range(6)]
    assert per_second == pytest.approx([12.5, 37.5, 62.5, 87.5, 100, 100], abs=1)


@pytest.mark.parametrize("shape", [{"rate": 33, "duration": 2}, {"sessions": 10}, {"sessions": 2}])
def test_shares_make_up_their_level_exactly(shape):
    level = level_of(ramp=1, **shape)
    shares = pickle.loads(pickle.dumps(level.split(3)))
    assert sorted(start for share in shares for start in share.starts()) == list(level.starts())


async def test_shares_run_apart_merge_into_one_result():
    async def in_shares(level, measurement):
        async def one(share):
            await measure(share, part := Measurement())
            measurement.merge(pickle.loads(pickle.dumps(part)))

        async with anyio.create_task_group() as group:
            for share in level.split(3):
                group.start_soon(one, share)

    async with brittle(script={5: "error"}) as server:
        plan = plan_for(server.url, action={}, steps=1, sessions=10, burst=True)
        test = LoadTest(plan, measure=in_shares)
        await test.run()
    (level,) = test.result().levels
    assert (level.sessions, level.succeeded, level.env_errors, level.reset.count) == (10, 9, 1, 10)


@pytest.mark.parametrize(
    ("text", "meets", "misses"),
    [
        ("step.p99<250ms", 0.249, 0.25),
        (" Episode.P95 <= 1.5 s", 1.5, 1.51),
        ("error_rate<=1%", 1 / 100, 0.011),
        ("success_rate>=0.95", 19 / 20, 0.94),
        ("error_rate<=0", 0, 0.001),
        ("hosts>=2", 2, None),
    ],
)
def test_thresholds_read_as_people_write_them(text, meets, misses):
    threshold = Threshold.parse(text)
    assert threshold.breach(meets) is None
    assert threshold.breach(misses)


@pytest.mark.parametrize(
    "text",
    ["step.p99", "p99<1s", "step.p99<250", "error_rate<5", "error_rate<1", "hosts>=2%", ""],
)
def test_an_unclear_threshold_is_refused(text):
    with pytest.raises(UsageError, match="threshold"):
        Threshold.parse(text)


def test_a_search_says_what_bounded_it():
    searches = [Capacity("ws", "a", 64), Capacity("ws", "a", 7, True, "refusals", slots=9)]
    at_ceiling, uneven = capacity_lines(searches, {"max_sessions": 64})
    assert at_ceiling.endswith("up to the ceiling; --max-sessions raises it.")
    assert "Offered more, it held 9 at once" in uneven
