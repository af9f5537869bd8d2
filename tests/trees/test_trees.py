"""`tree=`: the shape of a tree, its leaves' envs and chats, and what it does under faults."""

import asyncio
import os
import signal

import anyio
import pytest

import rollout
from rollout import Adapter, Decision, Feeder, Local, Pool, SyncFeeder, SyncPool, Tree, UsageError
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from tests.support import history
from tests.support.chat_server import chat_server
from tests.support.hosts import DICE
from tests.support.processes import until
from tests.support.tree_envs import Diary, diarist, is_a_true_diary

pytestmark = pytest.mark.filterwarnings("ignore:unequal_group", "ignore:identical_tasks")


async def groups_of(pool, policy=diarist, tasks=({},), **options):
    async with rollout.collect(pool, policy, list(tasks), **options) as groups:
        found = [group async for group in groups]
    assert (pool.stats().leased, pool.lender.queue.extra_leases, pool.starts.groups) == (0, 0, {})
    return found


def shape(group):
    return [each.branched_from for each in group.episodes]


async def guess_nothing(episode):
    return {"guess": 1}


async def adder(episode):
    return {"add": episode.sample}


@pytest.mark.parametrize(
    ("tree", "expected", "steps"),
    [
        (Tree([2, 4]), [None, (0, 4), (0, 2), (2, 4)], 14),
        (Tree([3], width=3), [None, (0, 3), (0, 3), None, (3, 3)], 21),
        (Tree([0]), [None, (0, 0), None], 18),
        (Tree([1, 2, 3]), [None, (0, 3), (0, 2), (0, 1)], 18),
        (Tree(lambda episode: len(episode.steps) in (2, 4)), [None, (0, 4), (0, 2), (2, 4)], 14),
        (Tree([9]), [None] * 4, 24),
    ],
)
async def test_shared_steps_are_played_and_decided_once(tree, expected, steps):
    calls = []

    async def policy(episode):
        calls.append(episode.sample)
        return await diarist(episode)

    async with Pool(Local(Diary), size=8) as pool:
        [group] = await groups_of(pool, policy, tree=tree, group_size=len(expected))
        assert (shape(group), len(calls), pool.stats().steps) == (expected, steps, steps)
    assert all(len(each.steps) == 6 and is_a_true_diary(each) for each in group.episodes)
    assert sum(each.weight for each in group.episodes) == len(expected)
    for leaf in filter(lambda each: each.branched_from, group.episodes):
        sample, step = leaf.branched_from
        assert leaf.steps[:step] == group.episodes[sample].steps[:step]
        assert leaf.steps[step].action["word"] == f"{leaf.sample}.{step}"


@pytest.mark.parametrize("same_start", [False, True])
@pytest.mark.parametrize(("size", "most"), [(1, None), (2, 2), (3, 3), (8, 2), (2, 1)])
async def test_a_tree_may_be_wider_than_its_pool_and_its_host(size, most, same_start):
    options = {"tree": Tree([1, 3], width=3), "group_size": 10, "same_start": same_start}
    async with Pool(Local(Diary, max_sessions=most), size=size) as pool:
        with anyio.fail_after(50):
            groups = await groups_of(pool, tasks=[{"length": 4}] * 2, **options)
    for group in groups:
        assert shape(group).count(None) == 2 and all(map(is_a_true_diary, group.episodes))
        secrets = {(each.files / "diary").read_text().split()[0] for each in group.episodes}
        assert len(secrets) == (1 if same_start else 2)


@pytest.mark.parametrize("child_from", [None, 5])
async def test_every_leaf_is_real_with_its_files_under_cuts(child_from):
    tasks = [{"child_from": child_from}] * 12  # with a subprocess, forks are replays
    async with Pool(Local(Diary), size=16, chaos=0.02) as pool:
        groups = await groups_of(pool, tasks=tasks, tree=Tree([2, 3, 5]), group_size=8)
        assert pool.stats().reconnects and bool(pool.stats().replays) == bool(child_from)
    leaves = [each for group in groups for each in group.episodes]
    assert [each.outcome for each in leaves] == ["done"] * 96 and all(map(is_a_true_diary, leaves))
    assert all(shape(group).count(None) == 1 for group in groups)


@pytest.mark.parametrize("path", ["", "/slots1", "/slots3"])
async def test_a_stock_server_branches_by_checked_replay(openenv_url, path):
    async with Pool(openenv_url + path, size=4, resume="replay", chaos=0.02) as pool:
        groups = await groups_of(pool, adder, history.seeds(4), tree=Tree([3, 6]), group_size=4)
    assert [shape(each) for each in groups] == [[None, (0, 6), (0, 3), (2, 6)]] * 4
    for each in (leaf for group in groups for leaf in group.episodes):
        assert each.outcome == "done" and history.is_genuine(each)


@pytest.mark.filterwarnings("ignore:lost")
async def test_a_branch_whose_replay_differs_is_lost_alone(openenv_url):
    async with Pool(f"{openenv_url}/unseeded", size=4, resume="replay") as pool:
        [group] = await groups_of(pool, adder, tree=Tree([3]), group_size=4)
    assert [each.outcome for each in group.episodes] == ["done", "lost"] * 2
    assert group.mean == (group.rewards[0] + group.rewards[2]) / 2
    assert {step.advantage for step in group.episodes[1].steps} == {None}


async def test_an_env_that_cannot_fork_is_refused_before_its_reset(openenv_url):
    async with Pool(openenv_url, size=2) as pool:
        with pytest.raises(UsageError, match="cannot clone a session"):
            await groups_of(pool, adder, tree=Tree([3]), group_size=2)
        assert pool.stats().resets == 0


async def test_a_fork_that_is_not_safe_is_an_error_only_if_none_ever_was():
    async def policy(episode):
        return {}

    options = {"tree": Tree([1]), "group_size": 2, "max_steps": 2}
    async with Pool(DICE, size=2, adapter=Adapter(volatile=["pid"])) as pool:
        with pytest.raises(UsageError, match="cannot fork: the env has a socket"):
            await groups_of(pool, policy, [{"hold": "socket"}], **options)
        with pytest.warns(UserWarning, match="not forked, so those leaves start from the root"):
            groups = await groups_of(pool, policy, [{}, {"hold": "socket"}], **options)
    assert list(map(shape, groups)) == [[None, (0, 1)], [None, None]]


@pytest.mark.filterwarnings("ignore:env_error", "ignore:lost", "ignore:policy_error")
@pytest.mark.parametrize("how", ["killed", "raises"])
async def test_a_sibling_trains_the_steps_that_it_shares_with_a_failed_leaf(how):
    async def policy(episode):
        step = len(episode.steps)
        if (episode.sample, step) == (0, 2):
            if how == "raises":
                raise KeyError("bug")
            os.kill(episode.observation["pid"], signal.SIGKILL)
        return Decision({}, prompt_ids=[0, 1] * step + [0], completion_ids=[1])

    async with Pool(DICE, size=4, adapter=Adapter(volatile=["pid"])) as pool:
        [group] = await groups_of(pool, policy, tree=Tree([1], 3), group_size=3, max_steps=3)
    assert [each.outcome == "truncated" for each in group.episodes] == [False, True, True]
    masks = [rollout.flatten(each).mask[::2] for each in group.episodes]
    assert not any(masks[0]) and masks[1:] == [[1, 1, 1], [0, 1, 1]]


async def test_a_branch_goes_on_with_its_parents_chat_and_pays_only_for_its_own_turns(tmp_path):
    replies = iter(range(100))

    def answer(body):
        return f'Reply {next(replies)}: {{"word": "sky"}}'

    options = {"tree": Tree([2]), "group_size": 2, "out": tmp_path}
    async with chat_server(answer) as server, Pool(Local(Diary), size=2) as pool:
        price = {"input": 1e6, "output": 0}
        model = rollout.ModelPolicy("m", base_url=server.url, instructions="Write.", price=price)
        [group] = await groups_of(pool, model, [{"length": 4}], **options)
    stored = list(map(to_episode, read_rows(tmp_path)))
    for trunk, branch in (group.episodes, stored):
        assert (trunk.cost, branch.cost, len(server.bodies)) == (40, 20, 6)
        assert branch.turns[2].messages == trunk.turns[2].messages
        assert branch.turns[3].messages[-2]["content"] == branch.turns[2].text
        assert (branch.branched_from, branch.trained_from) == ((0, 2), 2)
    for one, other in zip(group.episodes, stored, strict=True):
        assert [each.advantage for each in one.steps] == [each.advantage for each in other.steps]


async def test_entropy_forks_before_the_turn_that_the_model_was_unsure_of():
    async def policy(episode):
        is_unsure = len(episode.steps) == episode.task["seed"] % 4 + 1
        return Decision(await diarist(episode), logprobs=[-2.0 if is_unsure else -0.01])

    async with Pool(Local(Diary), size=4) as pool:
        groups = await groups_of(pool, policy, history.seeds(8), tree=Tree("entropy"), group_size=2)
        with pytest.raises(UsageError, match="needs each turn's logprobs"):
            await groups_of(pool, tree=Tree("entropy"), group_size=2)
    for group in groups:
        assert shape(group) == [None, (0, group.task["seed"] % 4 + 1)]
        assert all(map(is_a_true_diary, group.episodes))


async def test_random_forks_are_spread_over_the_episode():
    async with Pool(Local(Diary), size=4) as pool:
        groups = await groups_of(pool, tasks=[{"length": 3}] * 50, tree=Tree(), group_size=2)
    assert {shape(group)[1] for group in groups} - {None} == {(0, 0), (0, 1), (0, 2)}


async def test_a_tree_that_is_cancelled_or_put_back_frees_its_forks():
    hangs = True

    async def policy(episode):
        if hangs and len(episode.steps) == 3:
            await asyncio.Event().wait()
        return await diarist(episode)

    options = {"tree": Tree([1, 2, 4]), "group_size": 8}
    async with Pool(Local(Diary), size=1) as pool:
        queue = pool.lender.queue
        async with rollout.collect(pool, policy, [{}], **options):
            await until(lambda: queue.extra_leases == 2)
        assert (queue.leased, queue.extra_leases) == (0, 0)
        hangs = False
        async with Feeder(pool, policy, [{}] * 3, max_staleness=0, **options) as feeder:
            with pytest.raises(TimeoutError):
                await feeder.take(1, timeout=0)
            await until(lambda: queue.extra_leases)
            async with feeder.updating():
                pass
            groups = await feeder.take(3)
            assert feeder.put_back == 1 and (queue.leased, queue.extra_leases) == (0, 0)
    assert all(is_a_true_diary(each) for group in groups for each in group.episodes)


async def test_a_feeders_roots_leave_a_small_host_room_to_clone():
    options = {"tree": Tree([2]), "group_size": 4}
    async with Pool(Local(Diary, max_sessions=2), size=2) as pool:
        async with Feeder(pool, diarist, [{}] * 2, **options) as feeder:
            groups = await feeder.take(2)
        assert pool.stats().replays == 0
    assert list(map(shape, groups)) == [[None, (0, 2), None, (2, 2)]] * 2


async def test_a_function_that_always_forks_is_given_two_roots():
    async with Pool("builtin:guess", size=1) as pool:
        options = {"tree": Tree(lambda episode: True), "group_size": 4, "max_steps": 3}
        groups = await groups_of(pool, guess_nothing, history.seeds(2), **options)
    assert [shape(each).count(None) for each in groups] == [1, 2]


async def test_a_tree_that_never_forks_is_warned_of():
    async with Pool("builtin:guess", size=4) as pool:
        with pytest.warns(UserWarning, match="no episode has forked in 3 groups"):
            await groups_of(pool, guess_nothing, history.seeds(3), tree=Tree([99]), group_size=2)


def test_a_sync_feeder_plays_trees():
    options = {"tree": Tree([2]), "group_size": 4}
    with (
        SyncPool(Local(Diary), size=4) as pool,
        SyncFeeder(pool, diarist, [{}], **options) as feeder,
    ):
        [group] = feeder.take(1)
    assert shape(group) == [None, (0, 2), None, (2, 2)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"at": []}, "at is a list of how many steps"),
        ({"at": 3}, "at is a list of how many steps"),
        ({"at": "best"}, "'random', 'entropy'"),
        ({"at": [-1]}, "at is -1; use whole numbers of steps"),
        ({"at": [1.5]}, "at is 1.5"),
        ({"at": [2, 2]}, "a step twice"),
        ({"width": 1}, "width is 1"),
    ],
)
def test_a_bad_tree_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Tree(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 1}, "raise group_size"),
        ({"max_steps": 3}, "forks after 3 steps, but max_steps"),
        ({"credit": "states"}, "leave out credit or tree"),
        ({"tree": [3]}, "tree"),
        ({"tree": Tree(lambda episode: 1 / 0)}, "at= raised ZeroDivisionError"),
        (
            {"policy": rollout.Harness(lambda context: None, "m", base_url="http://127.0.0.1:9")},
            "cannot fork a Harness",
        ),
    ],
)
async def test_options_that_do_not_suit_a_tree_are_refused(options, message):
    async with Pool("builtin:cue", size=2) as pool:
        with pytest.raises(UsageError, match=message):
            await groups_of(pool, **{"tree": Tree([3]), "group_size": 2} | options)
        assert pool.stats().steps == 0
