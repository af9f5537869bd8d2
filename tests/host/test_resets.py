"""Each reset gets a new process, which starts where that episode must."""

import json
import random

import psutil
import pytest
from websockets.asyncio.client import connect

import rollout
from rollout import Local, Pool
from rollout.testing import FaultRelay
from rollout_transports.concurrency import run_concurrently
from tests.support import hosted_envs, world_envs
from tests.support.hosts import hosting, is_running, lines_of, name_of
from tests.support.processes import until

COUNTER = f"local:{world_envs.__name__}:ClassCounter"


async def rewards_of(pool, tasks, policy=world_envs.submit, **options):
    async with rollout.collect(pool, policy, tasks, **options) as stream:
        groups = sorted([each async for each in stream], key=lambda it: it.episodes[0].task_index)
    return [each.rewards for each in groups]


def made(tmp_path, text, **options):
    (tmp_path / "made.py").write_text(text)
    return Local(f"{tmp_path}/made.py:Env", **options)


async def test_the_last_episodes_process_is_closed_and_gone(host, log):
    async with Pool(host.url, size=1) as pool, pool.session() as env:
        pids = [(await env.reset()).observation["pid"] for _ in range(5)]
        await until(lambda: not any(map(is_running, pids[:-1])))
        assert lines_of(log, "close")[-4:] == [f"close {pid}" for pid in pids[:-1]]
    assert len(set(pids)) == 5 and pool.stats().reconnects == 0


async def test_frames_that_follow_a_reset_at_once_reach_the_new_process(host):
    frames = [{"type": "reset"}, {"type": "step", "data": {}}] * 3
    async with connect(f"ws{host.url[4:]}/ws", proxy=None) as socket:
        for each in frames:
            await socket.send(json.dumps(each))
        seen = [json.loads(await socket.recv())["data"]["observation"] for _ in frames]
    assert [each.get("steps") for each in seen] == [None, 1] * 3
    assert len({each["pid"] for each in seen}) == 3


async def test_cuts_change_no_deal():
    with hosting(COUNTER) as host:
        async with FaultRelay(host.url, rate=0.15) as relay, Pool(relay.url, size=8) as pool:
            rewards = await rewards_of(pool, [{}] * 40, group_size=2)
            again = await rewards_of(pool, [{}] * 5)
    assert relay.injected.total() > 10
    assert (rewards, again) == ([[n, n] for n in range(40)], [[n] for n in range(5)])


async def test_jobs_that_share_a_host_are_counted_apart(tmp_path):
    text = """
import collections
class Env:
    counts = collections.Counter()
    def reset(self, level):
        self.counts[level] += 1
        self.problem = self.counts[level] - 1
        return {}
    def step(self, action): return {}, self.problem, True
"""
    jobs = [["easy"] * 6, ["hard"] * 6, ["easy", "hard"] * 3]
    async with Pool(made(tmp_path, text), size=3) as pool:
        dealt = await run_concurrently(
            rewards_of(pool, [{"level": it} for it in job]) for job in jobs
        )
    assert [[n for [n] in each] for each in dealt] == [[*range(6)]] * 2 + [[0, 0, 1, 1, 2, 2]]


async def test_with_reuse_one_process_plays_the_deals_that_follow_each_other(tmp_path):
    text = """
import os
class Env:
    resets = 0
    def reset(self):
        self.resets += 1
        return {"problem": self.resets - 1, "pid": os.getpid()}
    def step(self, action): return {}, 0, True
"""
    async with Pool(made(tmp_path, text), size=1, reuse=True) as pool, pool.session() as env:
        seen = [(await env.reset()).observation for _ in range(5)]
    assert seen == [{"problem": n, "pid": seen[0]["pid"]} for n in range(5)]


def env_with(tmp_path, init, reset, shown):
    return made(
        tmp_path,
        f"""
import os, random, socket, sqlite3, subprocess, threading, time
class Env:
    count = 0
    def __init__(self): {init}
    def reset(self):
        {reset}
        return {{"count": self.count}}
    def step(self, action): return {{}}, {shown}, True
""",
    )


COUNT = "self.count += 1"


@pytest.mark.parametrize(
    ("init", "reset", "shown"),
    [
        ("self.it = random.random()", COUNT, "self.it"),
        ("self.it = int.from_bytes(os.urandom(6))", COUNT, "self.it"),
        ("self.it = random.Random(random.random())", "pass", "self.it.random()"),
        (
            "self.left = [*range(8)]",
            "self.it = self.left.pop(random.randrange(len(self.left)))",
            "self.it",
        ),
        (
            "self.db = sqlite3.connect(':memory:'); self.db.execute('select random()')",
            "pass",
            "self.db.execute('select random()').fetchone()[0]",
        ),
    ],
)
async def test_no_two_tasks_get_the_same_draw(tmp_path, init, reset, shown):
    async with Pool(env_with(tmp_path, init, reset, shown), size=2) as pool, pool.session() as env:
        rewards = [await env.reset() and (await env.step({})).reward for _ in range(8)]
    assert len(set(rewards)) == 8


async def test_deals_share_a_constructor_whose_draws_each_reset_replaces(tmp_path):
    init, reset = (
        "self.it, self.pid = random.random(), os.getpid()",
        f"self.it = random.random(); {COUNT}",
    )
    async with Pool(env_with(tmp_path, init, reset, "self.pid"), size=1) as pool:
        assert len({pid for [pid] in await rewards_of(pool, [{}] * 6)}) == 1


async def test_a_constructor_that_picks_a_port_runs_for_each_episode(tmp_path):
    init = "socket.create_server(('127.0.0.1', 0)).close(); self.pid = os.getpid()"
    async with Pool(
        env_with(tmp_path, init, "pass", "int(self.pid == os.getpid())"), size=2
    ) as pool:
        assert await rewards_of(pool, [{}] * 4) == [[1]] * 4


async def test_a_replay_that_is_seeded_from_the_clock_is_refused(tmp_path):
    reset = "self.held = subprocess.Popen(['sleep', '600']); random.Random(time.time())"
    async with Pool(env_with(tmp_path, "pass", reset, 0), size=2) as pool, pool.session() as env:
        await env.reset()
        with pytest.raises(rollout.EpisodeLost, match="another seed"):
            await env.fork(1).__aenter__()


async def test_a_client_that_leaves_a_long_catch_up_holds_up_nobody(tmp_path):
    env_with(tmp_path, "pass", f"time.sleep(0.02); {COUNT}", 0)
    with hosting(f"{tmp_path}/made.py:Env") as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            await env.reset()
            async with connect(f"ws{host.url[4:]}/ws", proxy=None, ping_interval=None) as socket:
                await socket.send('{"type":"reset","deal":900000}')
                await until(lambda: len(host.workers()) == 2)
                socket.transport.abort()
            assert (await env.reset()).observation == {"count": 2}


@pytest.mark.slow
async def test_an_env_whose_second_reset_waits_for_a_step_still_plays(tmp_path):
    reset = "self.lock.acquire()"
    env = env_with(tmp_path, "self.lock = threading.Lock()", reset, "self.lock.release() or 1")
    async with Pool(env, size=2) as pool:
        assert await rewards_of(pool, [{}] * 4) == [[1]] * 4


async def test_a_killed_template_is_made_again():
    with hosting(COUNTER) as host:
        async with Pool(host.url, size=1) as pool, pool.session() as env:
            problems = [(await env.reset()).observation["problem"] for _ in range(3)]
            family = psutil.Process(host.process.pid).children(recursive=True)
            templates = [each for each in family if name_of(each) == "env-template"]
            for each in templates:
                each.kill()
            await until(lambda: not any(map(is_running, templates)))
            assert (await env.step({})).reward == 2
            problems += [(await env.reset()).observation["problem"] for _ in range(3)]
    assert (len(templates), problems) == (2, list(range(6)))


@pytest.mark.parametrize("held", ["pass", "self.held = subprocess.Popen(['sleep', '600'])"])
async def test_a_reset_that_crashes_costs_only_its_own_task(tmp_path, held):
    text = f"""
import os, subprocess
class Env:
    resets = 0
    def __init__(self): {held}
    def reset(self, crash):
        if crash: os._exit(7)
        self.resets += 1
        return {{}}
    def step(self, action): return {{}}, self.resets - 1, True
"""
    async with Pool(made(tmp_path, text), size=3) as pool:
        rewards = await rewards_of(pool, [{"crash": n == 2} for n in range(6)])
    assert rewards == [[0], [1], [None], [3], [4], [5]]


async def test_a_fixed_generator_that_only_steps_use_differs_between_tasks(tmp_path):
    text = """
import random
class Env:
    noise = random.Random(42)
    def reset(self): return {}
    def step(self, action): return {}, self.noise.random(), True
"""
    async with Pool(made(tmp_path, text), size=4) as pool:
        first, again = [await rewards_of(pool, [{}] * 12) for _ in range(2)]
    assert first == again and first[0] == [random.Random(42).random()]
    assert len({reward for [reward] in first}) == 12


async def test_a_later_reset_may_leave_out_what_an_earlier_one_set_up(tmp_path):
    text = """
class Env:
    rows = None
    def reset(self, rows=None, seed=None):
        self.rows = iter(rows) if rows else self.rows
        return {"row": self.rows and next(self.rows)}
    def step(self, action): return {}, 0, True
"""
    async with Pool(made(tmp_path, text), size=1) as pool:
        async with pool.session() as env:
            seen = [await env.reset(rows=list("abcd")), *[await env.reset() for _ in range(3)]]
        async with pool.session() as env:
            seen.append(await env.reset())
    assert [each.observation["row"] for each in seen] == [*"abcd", None]


async def test_a_constructor_that_had_to_fill_a_cache_is_shared_afterwards(tmp_path, log):
    text = f"""
import os, subprocess
from {hosted_envs.__name__} import note
class Env:
    def __init__(self):
        note("built")
        if not os.path.exists(cache := {str(tmp_path / "cache/data")!r}):
            subprocess.run(["touch", cache])
    def reset(self): return {{}}
    def step(self, action): return {{}}, 1, True
"""
    (tmp_path / "cache").mkdir()
    async with Pool(made(tmp_path, text, shared=[log, tmp_path / "cache"]), size=1) as pool:
        assert await rewards_of(pool, [{}] * 6) == [[1]] * 6
    assert lines_of(log, "built") == ["built"] * 2


@pytest.mark.parametrize("init", ["pass", "random.random()"])
@pytest.mark.parametrize(("mode", "is_imported_ahead"), [("pass", 1), ("os.environ['M'] = 'x'", 0)])
async def test_a_package_that_the_reset_imports(tmp_path, init, mode, is_imported_ahead):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/heavy.py").write_text(
        "import os, time\nMODE, until = os.environ.get('M'), time.process_time() + 0.05\n"
        "PID = os.getpid()\nwhile time.process_time() < until: pass"
    )
    text = f"""
import os, random, sys
sys.path.append({str(tmp_path / "site-packages")!r})
class Env:
    def __init__(self): {init}
    def reset(self):
        {mode}
        import heavy
        assert heavy.MODE == os.environ.get("M")
        return {{}}
    def step(self, action): return {{}}, float(sys.modules["heavy"].PID != os.getpid()), True
"""
    async with Pool(made(tmp_path, text), size=2) as pool:
        assert await rewards_of(pool, [{}] * 4) == [[is_imported_ahead]] * 4


@pytest.mark.parametrize("extra", [{"deal": -1}, {"deal": "1"}, {"deal": True}, {"entropy": 1}])
async def test_a_bad_number_or_recording_gets_an_error(host, extra):
    async with connect(f"ws{host.url[4:]}/ws", proxy=None) as socket:
        for frame, kind in (extra, "error"), ({"deal": 10**30}, "observation"):
            await socket.send(json.dumps({"type": "reset"} | frame))
            assert json.loads(await socket.recv())["type"] == kind
