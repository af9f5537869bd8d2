"""What is refused before anything is sent. A `LoadPlan` does no I/O, so nothing here is dialled."""

import math

import anyio
import pytest

from rollout import UsageError, load
from tests.support.load_server import plan_for

HERE = "127.0.0.1:1"
ELSEWHERE = ["https://env.invalid", "owner/space", [HERE, "https://env.invalid"]]


@pytest.mark.parametrize("endpoints", ELSEWHERE)
@pytest.mark.parametrize("shape", [{"sessions": [8, 65]}, {"rate": 65}])
def test_a_host_that_is_not_loopback_has_a_modest_ceiling(endpoints, shape):
    with pytest.raises(UsageError, match=r"not on this machine.* 64 .*--max-sessions"):
        plan_for(endpoints, action={}, **shape)
    assert plan_for(endpoints, action={}, max_sessions=65, **shape).ceiling == 65
    assert plan_for(endpoints, action={}, find_capacity=True).ceiling == 64


@pytest.mark.parametrize("endpoint", [HERE, "localhost:1", "[::1]:1", "builtin:wait", "docker:env"])
def test_this_machine_has_a_high_ceiling(endpoint):
    assert plan_for(endpoint, action={}, sessions=10_000).ceiling == 16_384


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"sessions": 0}, "sessions"),
        ({"sessions": 20_000}, "ceiling is 16,384"),
        ({"rate": math.nan}, "rate"),
        ({"duration": math.inf}, "duration"),
        ({"duration": 10**6}, "86400"),
        ({"think": -1}, "think"),
        ({"think": (2, 1)}, "least first"),
        ({"think": (1, 2, 3)}, "think"),
        ({"reuse_sockets": True, "rate": 5}, "no socket to reuse"),
        ({"reuse_sockets": True, "burst": True}, "no socket to reuse"),
        ({"stop_early": True, "thresholds": "hosts>=2"}, "needs a threshold on each level"),
        ({"thresholds": "step.p99<5"}, "end it in ms or s"),
        ({"thresholds": "error_rate<5"}, "write it like 5%"),
        ({"meta": "seed", "tasks": [{"seed": 1}]}, "never its seed"),
        ({"thresholds": "slots>=5"}, "--find-capacity"),
        ({"thresholds": "check_failure_rate<1%"}, "add --check CHECK"),
        ({"thresholds": "check_failure_rate.b<1%", "checks": "a=reward>0"}, "--check b=CHECK"),
        ({"checks": "reward==1"}, "cannot read the check"),
        ({"checks": "no_such_module:f"}, "cannot load"),
        ({"checks": [lambda reply: 1, lambda reply: 2]}, "two checks are named"),
        ({"checks": anyio.sleep}, "cannot be async"),
        ({"tasks": []}, "holds no task"),
        ({"tasks": "no-such-file.jsonl"}, "no-such-file.jsonl"),
        ({"meta": "answer"}, "give --tasks"),
        ({"rate": 5, "sessions": 5}, "choose one"),
        ({"rate": 5, "find_capacity": True}, "choose one"),
        ({"burst": True, "duration": 5}, "leave out the duration"),
        ({"find_capacity": True, "sessions": [1, 2]}, "only the first"),
        ({"thresholds": "capacity>=5"}, "--find-capacity"),
        ({"repeat": 5000}, "5,000 levels"),
        ({"policy": "best"}, "choose one"),
        ({"action": None}, "--action JSON"),
        ({"action": None, "policy": 5}, "function of the episode"),
        ({"action": {"x": {1}}}, "action cannot be sent"),
        ({"action": {"wait": 1}, "adapter": "benchmark"}, "wait: Extra inputs"),
        ({"task": [1]}, "task cannot be sent"),
    ],
)
def test_bad_settings_name_their_cause(options, complaint):
    with pytest.raises(UsageError, match=complaint):
        plan_for(HERE, **{"action": {}, **options})


@pytest.mark.parametrize("transport", ["grpc", ["ws", "grpc"], [], 5])
async def test_a_bad_transport_is_refused(transport):
    with pytest.raises(UsageError, match="transport"):
        await load(HERE, action={}, transport=transport)
