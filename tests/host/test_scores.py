"""Envs that score one way on their own server must score so on the host."""

import pytest

import rollout
from rollout import Pool, PoolTimeout, Timeouts, UsageError
from rollout_transports.concurrency import run_concurrently
from tests.support import runs
from tests.support.hosts import DICE, ENVS, hosting
from tests.support.processes import until

APP = """
import os, random, sqlite3, tempfile
from fastapi import BackgroundTasks, FastAPI
app, kept = FastAPI(), {}
def result(paid): return {"observation": {}, "reward": float(paid), "done": True}
"""


async def cell_of(tmp_path, text, action=None, **options):
    async def policy(episode):
        return episode.observation if action is None else action

    (tmp_path / "made.py").write_text(text)
    options = {"episodes": 16, "concurrency": 8, "penalty": -1, **options}
    return (await rollout.run(f"local:{tmp_path}/made.py:app", policy, **options)).cells[0]


async def test_a_database_that_the_import_opened_is_each_episodes_own(tmp_path):
    text = f"""
import sqlite3
db = sqlite3.connect({str(tmp_path / "db")!r}, isolation_level=None)
db.execute("create table t (x)")
class app:
    def reset(self): return {{}}
    def step(self, action):
        db.execute("insert into t values (1)")
        return {{}}, db.execute("select count(*) from t").fetchone()[0], True
"""
    cell = await cell_of(tmp_path, text)
    assert (cell.outcomes, cell.mean_reward) == ({"done": 16}, 1)


def test_a_folder_is_never_mistaken_for_the_one_that_the_user_is_in(tmp_path):
    for name, worth in ("a", 1), ("b", 2):
        (tmp_path / name / "server").mkdir(parents=True)
        (tmp_path / name / "server/app.py").write_text(
            "class app:\n def reset(self): return {}\n"
            f" def step(self, a): return {{}}, {worth}, True"
        )
    (tmp_path / "a/server/__init__.py").touch()
    done = runs.rollout("run", "../b", "--policy", f"{ENVS}:draw", "--json", cwd=tmp_path / "a")
    assert '"mean_reward": 2.0' in done.stdout, done.stderr


async def test_a_step_does_not_pay_for_its_neighbours_cpu(tmp_path):
    text = """
import os, time
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
class app:
    def reset(self): return {}
    def step(self, action):
        until = time.process_time() + 0.15
        while time.process_time() < until: pass
        return {}, 1, True
"""
    cell = await cell_of(tmp_path, text, concurrency=16, timeouts=Timeouts(step=1))
    assert (cell.outcomes, cell.mean_reward) == ({"done": 16}, 1)


async def test_sync_routes_keep_their_thread_and_a_late_error_spoils_no_step(tmp_path):
    text = f"""{APP}
@app.post("/reset")
def reset():
    kept["db"] = sqlite3.connect(":memory:")
    return {{"observation": {{}}}}
@app.post("/step")
def step(later: BackgroundTasks):
    later.add_task(lambda: 1 / 0)
    return result(kept["db"].execute("select 1").fetchone()[0])
"""
    assert (await cell_of(tmp_path, text, wire={"action": "bare"})).mean_reward == 1


async def test_start_up_goes_alike_in_every_session_and_resets_do_not(tmp_path):
    (tmp_path / "made.py").write_text(f"""{APP}
random.seed(42)
app.router.on_startup.append(lambda: kept.update(order=random.random()))
app.post("/reset")(lambda: kept | {{"drawn": random.random()}})
app.post("/step")(lambda: result(1))
""")
    app = f"local:{tmp_path}/made.py:app"
    async with Pool(app, size=4, wire={"action": "bare"}) as pool, pool.sessions(3) as envs:
        seen = [each.observation for each in await pool.gather_resets(envs)]
        async with envs[0].fork(1) as [fork]:
            assert (await fork.step({})).reward == (await envs[0].step({})).reward == 1
    assert {each["order"] for each in seen} == {0.6394267984578837}
    assert len({each["drawn"] for each in seen}) == 3


@pytest.mark.parametrize(
    ("space", "hint", "sent", "test"),
    [
        ("SimpleNamespace(n=2, shape=())", "", 1, "action == 1"),
        ("SimpleNamespace(shape=(2,), dtype='f4')", "", [1, 2], "action.dtype == 'f4'"),
        ("None", ": np.ndarray", [1, 2], "action.sum() == 3"),
        ("None", ": int | str", 1, "action == 1"),
    ],
)
async def test_an_action_comes_as_the_step_expects_it(tmp_path, space, hint, sent, test):
    text = f"""
import numpy as np
from types import SimpleNamespace
class app:
    action_space = {space}
    def reset(self): return 14, 10, False
    def step(self, action{hint}): return np.zeros(2), np.float32({test}), np.True_, False, {{}}
"""
    assert (await cell_of(tmp_path, text, {"action": sent}, episodes=2)).mean_reward == 1


async def test_a_reply_that_is_not_json_costs_no_penalty(tmp_path):
    text = "class app:\n def reset(self): return {}\n"
    text += " def step(self, a): return {}, 1, True, {'it': object()}"
    cell = await cell_of(tmp_path, text, episodes=2)
    assert cell.mean_reward is None and "it holds a object" in cell.errors["env_error"]


async def test_leaving_in_mid_group_frees_its_start(host):
    async def policy(episode):
        raise rollout.EndEpisode

    async with Pool(host.url, size=2, reuse=False) as pool:
        for _ in range(3):
            async with rollout.collect(pool, policy, [{}], group_size=8, same_start=True):
                before = pool.stats().resets
                await until(lambda before=before: pool.stats().resets > before)
        await until(lambda: pool.stats().open <= 2)


async def test_parents_that_fill_the_host_too_are_told_at_once():
    async def parent(env):
        async with env.fork(1):
            pass

    with hosting(DICE, "--max-sessions", 3) as host:
        async with Pool(host.url, size=3) as pool, pool.sessions(3) as envs:
            await pool.gather_resets(envs)
            with pytest.raises(PoolTimeout, match="none can fit"):
                await run_concurrently(map(parent, envs))


async def test_a_host_has_no_http_to_compare():
    with pytest.raises(UsageError, match="only WebSocket"):
        await rollout.load(DICE, action={}, transport=["ws", "http"])
