"""A session's event loop goes on in a fork, and shares nothing with its parent's."""

import asyncio
import os
import select

import pytest

from rollout import SyncPool
from rollout_host.event_loop import LazyLoop
from tests.support.lives import forked


@pytest.fixture
def loop():
    made = LazyLoop()
    made.run(asyncio.sleep(0))
    yield made
    made.loop.close()
    asyncio.set_event_loop(None)


def pending_wakeups(loop):
    return len(select.select(loop.wakeup_descriptors, [], [], 0)[0])


def test_a_wakeup_in_a_fork_reaches_its_own_loop_and_not_the_parents(loop):
    def wake():
        loop.after_fork()
        loop.loop.call_soon_threadsafe(int)
        return pending_wakeups(loop)

    assert forked(wake) == 1
    assert pending_wakeups(loop) == 0


def test_a_forks_loop_runs_threads_and_passes_no_socket_to_a_subprocess(loop):
    def work():
        loop.after_fork()
        result = loop.run(asyncio.wait_for(asyncio.to_thread(abs, -7), 10))
        return result, [os.get_inheritable(each) for each in loop.wakeup_descriptors]

    assert forked(work) == (7, [False, False])


ROUNDING = """
import decimal

class Env:
    def reset(self):
        decimal.setcontext(decimal.Context(prec=3))
        return {}

    async def step(self, action: str):
        return {}, float(decimal.Decimal(1) / 3), True
"""


def test_an_async_step_sees_the_context_variables_that_a_sync_reset_set(tmp_path):
    (tmp_path / "rounding.py").write_text(ROUNDING)
    with SyncPool(f"local:{tmp_path}/rounding.py:Env", size=1) as pool, pool.session() as env:
        for _ in range(2):
            env.reset()
            assert env.step({"action": "x"}).reward == 0.333
