"""A policy's forked workers inherit our descriptors, and must keep nothing alive with them."""

import multiprocessing
import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from rollout import Pool, Timeouts
from tests.support.processes import wait_until
from tests.transports.test_launchers import health, running, started

CLIENT = """
import multiprocessing, os, sys, time
from concurrent.futures import ProcessPoolExecutor
from rollout import Command, SyncPool
with SyncPool(Command(sys.argv[1:]), size=1):
    workers = ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
    print(workers.submit(os.getpid).result(), flush=True)
    time.sleep(60)
"""


def test_a_server_dies_with_a_client_whose_worker_lives_on(tmp_path):
    command = [sys.executable, "-c", CLIENT, *health(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as client:
        try:
            worker = int(client.stdout.readline())
            assert len(running(started(tmp_path))) == 2
            client.kill()
            wait_until(lambda: not running(started(tmp_path)), 20)
            assert running([worker])
        finally:
            os.killpg(client.pid, signal.SIGKILL)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
async def test_an_aborted_link_frees_its_slot_though_a_worker_holds_the_socket(openenv_url):
    pool = Pool(f"{openenv_url}/slots1", size=1, timeouts=Timeouts(acquire=15))
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as workers:
        async with pool:
            async with pool.session() as env:
                await env.reset(seed=1)
                workers.submit(os.getpid).result()
                env.channel.lease.slot.link.abort()
            async with pool.session() as env:
                assert (await env.reset(seed=2)).observation["turn"] == 0
