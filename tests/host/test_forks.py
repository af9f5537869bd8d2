"""`Session.fork` and `same_start`."""

import anyio
import pytest

import rollout
from rollout import (
    Adapter,
    EpisodeLost,
    Feeder,
    Local,
    Pool,
    PoolTimeout,
    SyncPool,
    Timeouts,
    UsageError,
)
from rollout.testing import FaultRelay
from rollout_transports.concurrency import run_concurrently
from tests.support import history, hosted_envs, runs
from tests.support.hosts import DICE, ENVS, hosting, lines_of
from tests.support.processes import until

ANY_PID = Adapter(volatile=["pid"])


def secrets_of(episodes):
    return {each.steps[0].observation["secret"] for each in episodes}


async def test_clones_go_on_alike_and_apart(host):
    async with Pool(host.url, size=4) as pool, pool.session() as env:
        await env.reset()
        await env.step({})
        async with env.fork(2) as forks, forks[0].fork(1) as [grandchild]:
            assert pool.stats().leased == 4
            family = [env, *forks, grandchild]
            seen = [each.observation for each in await pool.gather_steps(family, [{}] * 4)]
            assert len({each.pop("pid") for each in seen}) == 4
            assert seen == [seen[0]] * 4
            await forks[0].step({})
            assert [(await each.state())["steps"] for each in family] == [2, 3, 2, 2]
            firsts = await pool.gather_resets(family)
            assert len({each.observation["global"] for each in firsts}) == 4
        await until(lambda: len(host.workers()) == 1)
        with pytest.raises(UsageError, match="given back"):
            await forks[0].step({})


async def test_a_clone_that_crashes_is_blamed_and_its_parent_goes_on(host):
    async with Pool(host.url, size=2) as pool, pool.session() as env:
        await env.reset()
        async with env.fork(1) as [fork]:
            with pytest.raises(rollout.EnvError, match="CRASHED"):
                await fork.step({"do": "segfault"})
        assert (await env.step({})).observation["steps"] == 1


def test_a_sync_session_forks_and_each_clone_reads_its_files_alone():
    with SyncPool(Local(hosted_envs.Reader), size=3) as pool, pool.session() as env:
        assert env.reset().observation == {"observation": "ready"}
        env.step({"action": 3})
        with env.fork(2) as forks:
            assert [e.step({"action": 4}).observation["text"] for e in (env, *forks)] == [
                "Envs"
            ] * 3


async def test_an_async_env_forks_with_its_tasks_and_runs_them_between_steps(log):
    async with (
        Pool(Local(hosted_envs.Ticking, shared=[log]), size=3) as pool,
        pool.session() as env,
    ):
        await env.reset()
        await until(lambda: len(lines_of(log, "tick")) > 3)
        async with env.fork(2) as forks:
            for _ in range(20):
                steps = await pool.gather_steps([env, *forks], [{}] * 3)
                assert len({each.observation["draw"] for each in steps}) == 1


@pytest.mark.parametrize(
    ("held", "by", "replays"),
    [("subprocess", None, 2), ("thread", None, 2), (None, "replay", 2), ("file", None, 0)],
)
async def test_what_cannot_be_cloned_is_replayed_with_the_same_draws(host, held, by, replays):
    async with Pool(host.url, size=3, adapter=ANY_PID) as pool, pool.session() as env:
        await env.reset(hold=held)
        await env.step({})
        async with env.fork(1, by=by) as [fork], fork.fork(1, by=by) as [grandchild]:
            family = [env, fork, grandchild]
            seen = [each.observation for each in await pool.gather_steps(family, [{}] * 3)]
        assert len({each.pop("pid") for each in seen}) == 3
        assert (seen, pool.stats().replays) == ([seen[0]] * 3, replays)


async def test_a_replay_that_differs_is_refused_and_the_parent_goes_on(host):
    async with Pool(host.url, size=2) as pool, pool.session() as env:
        await env.reset(hold="subprocess")
        with pytest.raises(EpisodeLost, match=r"made by replay, and the replay differed.*'pid'"):
            await env.fork(1).__aenter__()
        assert (await env.step({})).observation["steps"] == pool.stats().leased == 1


async def test_so_is_one_whose_files_differ(host):
    async with Pool(host.url, size=2, adapter=ANY_PID) as pool, pool.session() as env:
        await env.reset(hold="subprocess")
        await env.step({"do": "write_pid"})
        with pytest.raises(EpisodeLost, match=r"differed in the file 'pid.txt'"):
            await env.fork(1).__aenter__()


async def test_an_env_with_a_socket_is_replayed_only_when_that_is_asked_for(host):
    async with Pool(host.url, size=2, adapter=ANY_PID) as pool, pool.session() as env:
        await env.reset(hold="socket", seed=1)
        with pytest.raises(UsageError, match=r"the env has a socket.*act on the outside again"):
            await env.fork(1).__aenter__()
        async with env.fork(1, by="replay") as [fork]:
            assert (await fork.step({})).observation["steps"] == 1


async def test_parents_that_fill_the_pool_do_not_deadlock(host):
    all_in, peak = anyio.Event(), 0

    async def parent():
        nonlocal peak
        async with pool.session() as env:
            await env.reset()
            if pool.stats().leased == 4:
                all_in.set()
            await all_in.wait()
            async with env.fork(2) as forks:
                peak = max(peak, pool.stats().leased)
                return len(await pool.gather_steps(forks, [{}] * 2))

    async with Pool(host.url, size=4) as pool:
        assert await run_concurrently(parent() for _ in range(8)) == [2] * 8
        assert (peak, pool.stats().leased) == (6, 0)


async def test_forks_count_against_the_size(host):
    async with Pool(host.url, size=3, timeouts=Timeouts(acquire=2)) as pool:
        async with pool.sessions(2) as [env, _]:
            with pytest.raises(UsageError, match="reset first"):
                await env.fork(1).__aenter__()
            await env.reset()
            with pytest.raises(UsageError, match="can never fit"):
                await env.fork(3).__aenter__()
            with pytest.raises(PoolTimeout):
                await env.fork(2).__aenter__()
        assert pool.stats().leased == 0


async def test_cancelling_a_fork_at_any_moment_leaks_nothing(host):
    async with Pool(host.url, size=4) as pool:
        for moment in range(12):
            async with pool.session() as env:
                await env.reset()
                with anyio.move_on_after(moment * 0.002):
                    async with env.fork(3):
                        await anyio.sleep_forever()
            assert pool.stats().leased == 0
        async with pool.sessions(4):
            pass
    await until(lambda: not host.workers())


@pytest.mark.parametrize("declared", [{"resume": "replay"}, {"adapter": Adapter(replayable=True)}])
async def test_elsewhere_a_fork_is_a_checked_replay(openenv_url, declared):
    async with Pool(openenv_url, size=3, **declared) as pool, pool.session() as env:
        await env.reset(seed=3)
        await env.step({"add": 2})
        async with env.fork(2) as forks:
            steps = await pool.gather_steps([env, *forks], [{"add": 1}] * 3)
    assert steps == [steps[0]] * 3 and steps[0].observation["total"] == 3


async def test_but_only_if_the_env_is_declared_seeded_and_is(openenv_url):
    async with Pool(openenv_url, size=2) as pool:
        with pytest.raises(UsageError, match="hidden state"):
            await history.collect_all(pool, [{}], group_size=2, same_start=True)
        async with pool.session() as env:
            await env.reset(seed=3)
            with pytest.raises(UsageError, match=r"hidden state.*--resume"):
                await env.fork(1).__aenter__()
    async with Pool(f"{openenv_url}/unseeded", size=2, resume="replay") as pool:
        async with pool.session() as env:
            await env.reset(seed=3)
            with pytest.raises(EpisodeLost, match="differed"):
                await env.fork(1).__aenter__()
        assert pool.stats().leased == 0


async def test_same_start_by_replay_needs_no_second_slot(openenv_url):
    async with Pool(f"{openenv_url}/slots1", size=4, resume="replay") as pool:
        episodes = await history.collect_all(pool, [{}] * 3, group_size=3, same_start=True)
    assert all(map(history.is_genuine, episodes))
    assert len({each.first.observation["chain"] for each in episodes}) == 3


@pytest.mark.parametrize(("size", "most", "group"), [(1, 9, 3), (4, 9, 9), (32, 2, 4), (32, 5, 2)])
async def test_a_group_shares_one_reset_whatever_the_limits_and_cuts(log, size, most, group):
    with hosting(DICE, "--max-sessions", most) as host:
        async with FaultRelay(host.url, rate=0.05) as relay, Pool(relay.url, size=size) as pool:
            async with rollout.collect(
                pool, hosted_envs.draw, [{}] * 8, group_size=group, same_start=True
            ) as stream:
                groups = [each async for each in stream]
            assert pool.stats().leased == 0
    assert [each.rewards for each in groups] == [[3] * group] * 8
    assert [len(secrets_of(each.episodes)) for each in groups] == [1] * 8
    assert len(lines_of(log, "reset")) == 8


async def test_a_killed_twin_is_lost_and_never_given_another_start(host):
    async def policy(episode):
        if episode.sample == 1 and episode.steps:
            pid = episode.observation["pid"]
            next(each for each in host.workers() if each.pid == pid).kill()
            await until(lambda: pid not in [each.pid for each in host.workers()])
        return await hosted_envs.draw(episode)

    async with (
        Pool(host.url, size=3) as pool,
        rollout.collect(pool, policy, [{}], group_size=3, same_start=True) as groups,
    ):
        [group] = [each async for each in groups]
    assert group.rewards == [3, None, 3]


async def test_a_feeder_has_it_too(host):
    async with (
        Pool(host.url, size=4) as pool,
        Feeder(
            pool, hosted_envs.draw, [{}] * 30, group_size=3, oversample=2, same_start=True
        ) as fed,
    ):
        for _ in range(4):
            assert [len(secrets_of(each.episodes)) for each in await fed.take(2)] == [1, 1]
            async with fed.updating():
                pass


def test_a_resume_plays_a_broken_start_again_whole(tmp_path):
    command = ("run", DICE, "--policy", f"{ENVS}:draw", "--episodes", 3, "--samples", 3)
    command += ("--concurrency", 1, "--out", tmp_path)
    assert runs.rollout(*command, "--same-start").returncode == 0
    file = tmp_path / "episodes.jsonl"
    file.write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:4]))
    kept = runs.rows(tmp_path)[:3]

    assert "same_start was true" in runs.rollout(*command).stderr
    assert "1 task(s) lack some samples" in runs.rollout(*command, "--same-start").stderr
    rows = runs.rows(tmp_path)
    starts = {(row["task_index"], row["steps"][0]["observation"]["secret"]) for row in rows}
    assert (len(rows), len(starts), rows[:3]) == (9, 3, kept)
