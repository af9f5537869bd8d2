"""The processes that are forked before their episodes are asked for."""

import socket

import psutil
import pytest

from rollout import Pool, RolloutError
from tests.support import machines
from tests.support.hosts import hosting, is_running, name_of
from tests.support.processes import until
from tests.support.worlds import slow_in_other_settings

ENV = """
import os, random, socket


class Env:
    def reset(self):
        return {"pid": os.getpid(), "draw": random.random(), "found": os.path.exists("mark")}

    def step(self, path: str):
        open("mark", "w").close()
        with socket.socket(socket.AF_UNIX) as client:
            return {"reached": client.connect_ex(path) == 0}, 0.0, True
"""
WRITES_ON_CLOSE = """

class Writer(Env):
    has_stepped = False

    def step(self, path: str):
        self.has_stepped = True
        return {}, 0.0, True

    def close(self):
        if self.has_stepped:
            os.system(f"cd {os.path.dirname(__file__)} && touch left.txt")
"""
HOLDS_A_LOCK = """
import fcntl

class Holder(Env):
    def step(self, path: str):
        fcntl.flock(os.open("lock", os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.slow_to_free = b"x" * 100_000_000
        return {"locked": True}, 0.0, True
"""


def serving(folder, setting=machines.AS_IS):
    (folder / "spare_env.py").write_text(ENV)
    return hosting("spare_env.py:Env", cwd=folder, python=machines.python(setting, folder))


async def spare_of(host):
    def spares():
        family = psutil.Process(host.process.pid).children(recursive=True)
        return [each for each in family if name_of(each) == "env-spare" and is_running(each)]

    await until(spares, 20)
    [spare] = spares()
    return spare


@slow_in_other_settings
async def test_each_episode_gets_a_new_world_that_was_forked_beforehand(open_path, setting):
    with serving(open_path, setting) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            seen = [(await env.reset()).observation for _ in range(3)]
            for _ in range(4):
                spare = await spare_of(host)
                seen.append((await env.reset()).observation)
                assert seen[-1]["pid"] == spare.pid
                await env.step({"action": "nowhere"})
            last = await spare_of(host)
        await until(lambda: not is_running(last), 20)  # no session is left to need it
    assert len({each["draw"] for each in seen}) == len(seen)
    assert not any(each["found"] for each in seen)


async def test_a_spare_that_dies_costs_no_episode(open_path):
    with serving(open_path) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            for _ in range(3):
                await env.reset()
            spare = await spare_of(host)
            spare.kill()
            await until(lambda: not psutil.pid_exists(spare.pid), 20)
            assert (await env.reset()).observation["pid"] != spare.pid
            assert pool.stats().reconnects == 0


async def test_a_spare_reaches_a_socket_that_is_younger_than_itself(open_path):
    with serving(open_path) as host, socket.socket(socket.AF_UNIX) as server:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            for _ in range(3):
                await env.reset()
            spare = await spare_of(host)
            server.bind(path := str(open_path / "late.sock"))
            server.listen()
            assert (await env.reset()).observation["pid"] == spare.pid
            assert (await env.step({"action": path})).observation == {"reached": True}


async def test_a_spares_copy_is_refused_once_an_episode_has_changed_the_original(open_path):
    (open_path / "spare_env.py").write_text(ENV + WRITES_ON_CLOSE)
    with hosting("spare_env.py:Writer", cwd=open_path, python=machines.python("denied")) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            for _ in range(3):
                await env.reset()
            await spare_of(host)
            await env.step({"action": ""})
            with pytest.raises(RolloutError, match=r"left\.txt"):
                await env.reset()


async def test_an_episode_finds_the_last_ones_lock_free(open_path):
    (open_path / "spare_env.py").write_text(ENV + HOLDS_A_LOCK)
    (open_path / "lock").touch()
    with hosting("spare_env.py:Holder", "--share", "lock", cwd=open_path) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            for _ in range(8):
                await env.reset()
                assert (await env.step({"action": ""})).observation == {"locked": True}
