"""The processes that are forked before their episodes are asked for."""

import socket

import psutil

from rollout import Pool
from tests.support import machines
from tests.support.hosts import hosting, is_running, name_of
from tests.support.processes import until
from tests.support.worlds import slow_in_other_settings

ENV = """
import os, random, socket


class Env:
    def reset(self):
        found = os.path.exists("mark")
        open("mark", "w").close()
        return {"pid": os.getpid(), "draw": random.random(), "found": found}

    def step(self, path: str):
        with socket.socket(socket.AF_UNIX) as client:
            return {"reached": client.connect_ex(path) == 0}, 0.0, True
"""


def serving(folder, setting=machines.AS_IS):
    (folder / "spare_env.py").write_text(ENV)
    return hosting("spare_env.py:Env", cwd=folder, python=machines.python(setting, folder))


async def spare_of(host):
    def spares():
        family = psutil.Process(host.process.pid).children(recursive=True)
        return [each for each in family if name_of(each) == "env-spare" and is_running(each)]

    await until(spares, 60)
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
            last = await spare_of(host)
    assert len({each["draw"] for each in seen}) == len(seen)
    assert not any(each["found"] for each in seen)
    await until(lambda: not is_running(last), 20)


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
