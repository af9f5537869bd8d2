"""Telling clocks from random fields, on made-up runs of fast and of slow envs."""

import random
import uuid
from datetime import UTC, datetime
from email.utils import formatdate

import pytest

from rollout import StepResult
from rollout.inspection.probe import Trace
from rollout.inspection.variation import carried_over, find_volatile

EPOCH = 1.8e9
PACES = [0.001, 0.05, 1, 20]  # seconds for a reply


def runs_of(name, value, pace, draw):
    """`value` gets the server's time, the session's age, and a generator."""
    runs, now = [], 500.0
    for index in range(10 if pace < 1 else 4):
        runs.append(run := Trace(now))
        for step in range(6):
            now += pace * draw.uniform(0.5, 1) + 1.2 * (index == step == 1)
            run.replies.append(StepResult({name: value(EPOCH + now, now - run.began, draw)}))
            run.times.append(now := now + pace / 10)
    return runs


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", lambda now, age, draw: now + 7200),
        ("x", lambda now, age, draw: int(now)),
        ("x", lambda now, age, draw: str(now)),
        ("x", lambda now, age, draw: int(now * 1000)),
        ("x", lambda now, age, draw: round(now - EPOCH, 2)),
        ("x", lambda now, age, draw: datetime.fromtimestamp(now, UTC).isoformat()),
        ("x", lambda now, age, draw: datetime.fromtimestamp(now, UTC).strftime("%H:%M:%S")),
        ("x", lambda now, age, draw: formatdate(now)),
        ("elapsed", lambda now, age, draw: round(age, 1)),
        ("latencyMs", lambda now, age, draw: age * 900),
        ("request_id", lambda now, age, draw: str(uuid.UUID(int=draw.getrandbits(128)))),
    ],
)
def test_clocks_and_ids_are_volatile(name, value, pace):
    for seed in range(5):
        assert list(find_volatile(runs_of(name, value, pace, random.Random(seed)), [])) == [name]


@pytest.mark.parametrize("pace", PACES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("noise", lambda now, age, draw: draw.random()),
        ("noise", lambda now, age, draw: draw.getrandbits(31)),
        ("die", lambda now, age, draw: draw.randint(1, 6)),
        ("timestamp", lambda now, age, draw: EPOCH + draw.uniform(0, 3600)),
        ("date", lambda now, age, draw: f"2026-01-{draw.randint(10, 28)}"),
        ("duration", lambda now, age, draw: draw.randint(1, 6)),
        ("time_left", lambda now, age, draw: 60 - age),
        ("task_id", lambda now, age, draw: str(uuid.UUID(int=draw.getrandbits(128)))),
        ("pid", lambda now, age, draw: draw.choice([101, 102])),
        ("episode_id", lambda now, age, draw: draw.randint(1, 3)),
    ],
)
def test_random_state_is_neither_volatile_nor_shared(name, value, pace):
    for seed in range(20):
        runs = runs_of(name, value, pace, random.Random(seed))
        assert (find_volatile(runs, []), carried_over(runs, [name])) == ({}, [])


def test_an_id_that_the_policy_quotes_is_not_volatile():
    runs = runs_of("request_id", lambda now, age, draw: str(draw.random()), 1, random.Random(0))
    quoted = runs[0].replies[0].observation["request_id"].encode()
    assert find_volatile(runs, [b'{"reply_to": "%b"}' % quoted]) == {}
