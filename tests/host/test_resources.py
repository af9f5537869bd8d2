"""A container's limits are found in its own cgroup and those above it."""

import os

import pytest

from rollout_host import memory
from rollout_transports import resources
from tests.support.gateways import ask, socket_to
from tests.support.hosts import ENVS, hosting

GB = 2**30
V2 = "30 25 0:26 {root} {at} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 25 0:27 {root} {at}/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"
    "32 25 0:28 {root} {at}/memory ro - cgroup cgroup rw,memory\n"
    "33 25 0:29 / {at}/unified ro - cgroup2 cgroup2 rw\n"
)


def v2(folder, cores, most, used=GB):
    return {
        f"{folder}/cpu.max": f"{(cores and int(cores * 100000)) or 'max'} 100000\n",
        f"{folder}/memory.max": f"{most or 'max'}\n",
        f"{folder}/memory.current": f"{used}\n",
        f"{folder}/memory.stat": f"anon 5\ninactive_file {GB // 4}\n",
    }


def v1(folder, cores, most):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": f"{(cores and cores * 50000) or -1}\n",
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": "50000\n",
        f"memory/{folder}/memory.limit_in_bytes": f"{most or 9223372036854771712}\n",
        f"memory/{folder}/memory.usage_in_bytes": f"{GB}\n",
        f"memory/{folder}/memory.stat": f"inactive_file 1\ntotal_inactive_file {GB // 4}\n",
    }


@pytest.fixture
def large_machine(tmp_path, monkeypatch):
    """Lays out /proc and the cgroups of a machine with 64 cores and 512 GB."""

    def lay_out(mounts, root, path, files):
        listed = (
            f"0::{path}\n" if mounts == V2 else f"4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n"
        )
        files = {f"cgroup/{name}": text for name, text in files.items()} | {
            "proc/meminfo": f"MemTotal: {512 * 2**20} kB\nMemAvailable: {500 * 2**20} kB\n",
            "proc/self/cgroup": listed,
            "proc/self/mountinfo": mounts.format(root=root, at=tmp_path / "cgroup"),
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(resources, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    return lay_out


@pytest.mark.parametrize(
    "layout",
    [
        (V2, "/", "/", v2(".", 2, 2 * GB)),
        (V2, "/", "/jobs/ours", v2("jobs/ours", 1.5, 2 * GB) | v2("jobs/theirs", 1, GB)),
        (V2, "/", "/pod/ours", v2("pod", 2, 2 * GB) | v2("pod/ours", None, None)),
        (V2, "/", "/pod/ours", v2("pod", 2, 2 * GB) | v2("pod/ours", 8, 8 * GB)),
        (V1, "/docker/ab", "/docker/ab", v1(".", 2, 2 * GB)),
        (V1, "/docker/ab", "/docker/ab/ours", v1(".", None, None) | v1("ours", 2, 2 * GB)),
        (V1, "/", "/slurm/job", v1("slurm", 2, 2 * GB) | v1("slurm/job", None, None)),
    ],
)
def test_a_container_with_2_cores_and_2_gb(large_machine, layout):
    large_machine(*layout)
    assert (resources.cores(), memory.total()) == (2, 2 * GB)
    assert memory.spare() == GB + GB // 4 - 128 * 2**20


def test_without_limits_it_is_the_machine_and_the_affinity(large_machine, monkeypatch):
    large_machine(V2, "/", "/ours", v2("ours", None, None))
    assert (resources.cores(), memory.total()) == (64, 512 * GB)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 4, 5})
    assert resources.cores() == 3


def test_without_proc_memory_has_no_bound(large_machine):
    assert memory.total() == memory.spare() == float("inf")


async def test_a_host_admits_sessions_by_the_memory_of_its_cgroup(large_machine, tmp_path):
    large_machine(V2, "/", "/", v2(".", 2, 2 * GB))
    (tmp_path / "boxed.py").write_text(
        f"from {ENVS} import Dice\n"
        "from rollout_transports import resources\n"
        f"resources._PROC = resources.Path('{tmp_path}/proc')\n"
    )
    with hosting(f"{tmp_path}/boxed.py:Dice") as host:
        async with socket_to(host.url) as first, socket_to(host.url) as second:
            for each in first, second:
                assert "observation" in await ask(each, "reset")
            (tmp_path / "cgroup/memory.current").write_text(str(3 * GB))
            async with socket_to(host.url) as third:
                assert "CAPACITY_REACHED" in await third.recv()
