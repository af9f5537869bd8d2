import signal
import subprocess
import sys
import threading
import time

import pytest

from rollout import EnvError, SyncPool, UsageError
from rollout.testing import FaultRelay
from tests.support.doc_pages import served
from tests.support.history import APP, active, advance, origin, seeds
from tests.support.processes import Server, wait_until


def test_batches_recover_and_nothing_is_left(openenv_url):
    threads = set(threading.enumerate())
    url = f"{openenv_url}/slots3"
    with FaultRelay(url) as relay, SyncPool(relay.url, size=3) as pool:
        with pool.sessions(3) as envs:
            pool.gather_resets(envs, seeds(3))
            relay.cut(1011)
            results = pool.gather_steps(envs, ({"add": 1} for _ in envs))
            with pytest.raises(EnvError):
                envs[0].step({"fail": "boom"})
            assert envs[1].state()["step_count"] == 1
        assert (pool.stats().replays, pool.stats().leased) == (3, 0)
    assert [each.observation["chain"] for each in results] == [
        advance(origin(i), 1) for i in range(3)
    ]
    assert (active(url), set(threading.enumerate()) - threads) == (0, set())
    with pytest.raises(UsageError, match="closed"):
        pool.session().__enter__()


def test_blocking_past_the_servers_ping_timeout_loses_nothing():
    with (
        Server(APP, "--ws-ping-interval", "0.5", "--ws-ping-timeout", "1") as server,
        SyncPool(server.url, size=1, resume="off") as pool,
        pool.session() as env,
    ):
        env.reset(seed=1)
        time.sleep(4)  # as a trainer does while it generates
        assert env.step({"add": 1}).observation["chain"] == advance(origin(1), 1)
        assert pool.stats().reconnects == 0


async def test_it_works_under_a_running_loop_as_in_jupyter():
    with SyncPool("builtin:guess", size=1) as pool, pool.session() as env:
        assert env.reset(seed=1).observation["turns_left"] == 7


def test_ctrl_c_stops_a_call_and_the_session_can_be_reset():
    def interrupt():
        wait_until(lambda: relay.requests == 3)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            served("wait") as url,
            FaultRelay(url) as relay,
            SyncPool(relay.url, size=1) as pool,
            pool.session() as env,
        ):
            env.reset()
            threading.Thread(target=interrupt).start()
            with pytest.raises(KeyboardInterrupt):
                env.step({"wait_seconds": 600})
            assert env.reset().observation["step_count"] == 0
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_pool_that_is_never_closed_does_not_hang_exit(openenv_url):
    program = f"""
import rollout
lease = rollout.SyncPool("{openenv_url}/slots1", size=1).session()
print(lease.__enter__().reset(seed=1).observation["chain"])
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert (done.stdout.strip(), done.stderr, done.returncode) == (origin(1), "", 0)
    assert active(f"{openenv_url}/slots1") == 0
