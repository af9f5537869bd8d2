"""What can be shown without starting Ray. The rest is in tests/heavy."""

import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollout
from rollout import Endpoint, RayCluster, UsageError
from rollout.cluster.shares import divide_pool
from rollout.pool.targets import as_targets
from tests.support import runs


@given(
    size=st.integers(1, 200),
    caps=st.lists(st.none() | st.integers(1, 40), min_size=1, max_size=6),
    most=st.integers(1, 20),
)
def test_shares_add_up_and_each_can_be_filled(size, caps, most):
    endpoints = [Endpoint(f"127.0.0.1:{n + 1}", max_sessions=cap) for n, cap in enumerate(caps)]
    shares = divide_pool(size, as_targets(endpoints), most)

    sizes, dealt = [share.size for share in shares], Counter()
    assert sum(sizes) == min(size, sum(cap or size for cap in caps))
    assert len(shares) <= most
    assert min(sizes) >= max(1, max(sizes) - 1)
    for share in shares:
        assert share.size <= sum(each.max_sessions or size for each in share.targets)
        dealt.update({each.label: each.endpoint.max_sessions or 0 for each in share.targets})
    assert [dealt[each.url] or None for each in endpoints] == caps


async def test_a_missing_extra_is_named_before_anything_is_written(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r"\.\[ray\]"):
        await rollout.run(out=tmp_path / "run", ray=RayCluster())
    with pytest.raises(UsageError, match=r"\.\[ray\]"):
        await rollout.load("builtin:guess", ray=RayCluster())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("given", [True, "127.0.0.1:6379"])
async def test_ray_must_be_a_cluster(given):
    for call in (rollout.run, rollout.load):
        with pytest.raises(UsageError, match=r"give rollout\.RayCluster"):
            await call("builtin:guess", ray=given)


@pytest.mark.parametrize(
    "address", ["", "localhost", "ray://127.0.0.1:10001", "127.0.0.1:x", "builtin:guess", 6379]
)
def test_a_bad_address_is_refused(address):
    with pytest.raises(UsageError, match="Ray address"):
        RayCluster(address)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--ray-actors", 2], "needs --ray"), (["--ray", "builtin:guess"], "before --ray")],
)
def test_misplaced_flags_are_explained(arguments, words):
    done = runs.rollout("run", *arguments)
    assert done.returncode == 2
    assert words in " ".join(done.stderr.split())
