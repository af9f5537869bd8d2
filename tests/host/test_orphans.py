"""No process that an env starts outlives its episode or the host."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from rollout_host import process_tree
from tests.support.hosts import is_running
from tests.support.processes import wait_until

# It starts three processes that leave its process group, and prints their ids.
PROGRAM = """
import os, subprocess, sys, time
from rollout_host import process_tree
from rollout_host.cleanup import CleanupProcess

def daemon():
    reading, writing = os.pipe()
    if not (between := os.fork()):
        os.setsid()
        if not os.fork():
            os.write(writing, b"%d" % os.getpid())
            time.sleep(60)
        os._exit(0)
    os.waitpid(between, 0)
    return int(os.read(reading, 32))

cleaner = CleanupProcess(sys.argv[1]) if sys.argv[1] else None
assert process_tree.children() == []
process_tree.adopt()
bare = subprocess.Popen(["/bin/sleep", "60"], start_new_session=True, env={})
shell = subprocess.check_output("setsid sleep 60 >/dev/null & echo $!", shell=True)
strays = [bare.pid, int(shell), daemon()]
assert sorted(process_tree.children()) == sorted(strays)
print(*strays, flush=True)
exec(input())
print("done", flush=True)
input()
"""


@contextmanager
def with_strays(scratch=""):
    command = [sys.executable, "-c", PROGRAM, scratch]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True, start_new_session=True) as process:
        strays = [psutil.Process(int(each)) for each in process.stdout.readline().split()]
        try:
            assert [is_running(each) for each in strays] == [True] * 3
            yield process, strays
            wait_until(lambda: not any(map(is_running, strays)))
        finally:
            for each in process, *strays:
                with suppress(psutil.NoSuchProcess):
                    each.kill()


def run_in(process, statement):
    print(statement, file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "kept").mkdir(0o500)
    locked = tmp_path / "scratch" / "locked"
    (locked / "inner").mkdir(parents=True)
    (locked / "link").symlink_to(tmp_path / "kept")
    locked.chmod(0)
    yield locked.parent
    assert (tmp_path / "kept").stat().st_mode & 0o777 == 0o500


def test_a_tree_is_killed_with_those_that_left_its_group():
    with with_strays() as (process, _):
        process_tree.kill_tree(process.pid)
        assert process.wait() == -signal.SIGKILL


def test_a_process_kills_its_descendants_and_lives_on():
    with with_strays() as (process, _):
        run_in(process, "process_tree.kill_descendants()")


def test_the_cleanup_process_cleans_up_after_sigkill_and_spares_other_hosts(scratch, tmp_path):
    with with_strays(tmp_path / "other") as (other, spared):
        with with_strays(scratch) as (process, _):
            os.killpg(process.pid, signal.SIGKILL)
            wait_until(lambda: not scratch.exists())
        assert all(map(is_running, [other.pid, *spared]))
        other.kill()


def test_closing_the_cleanup_process_waits_for_it_and_spares_the_master(scratch):
    with with_strays(scratch) as (process, _):
        run_in(process, "cleaner.close()")
        assert not scratch.exists()
