import itertools
import warnings

import pytest

from rollout import Adapter, Episode, Group, Pool, UsageError, collect
from rollout.testing import FaultRelay
from rollout_envs.builtin.cue import ANSWERS
from tests.support.history import is_genuine, policy, seeds

pytestmark = pytest.mark.filterwarnings("error:members of one group")


def group_of(*rewards):
    outcomes = ["lost" if reward is None else "done" for reward in rewards]
    return Group(
        {}, [Episode({}, outcome=o, reward=r) for o, r in zip(outcomes, rewards, strict=True)]
    )


async def gather(pool, tasks, play=policy, **options):
    async with collect(pool, play, tasks, max_steps=3, **options) as groups:
        return [group async for group in groups]


def test_advantages_leave_unscored_members_out():
    group = group_of(1.0, None, 3.0)
    assert not group.complete
    assert group.advantages(scale=False) == [-1, None, 1]
    assert group.advantages() == pytest.approx([-(0.5**0.5), None, 0.5**0.5], abs=1e-3)


@pytest.mark.parametrize("rewards", [(0.1, 0.1, 0.1), (None, 2.0), (None, None)])
def test_a_group_without_contrast_has_no_advantage(rewards):
    group = group_of(*rewards)
    assert group.uniform
    assert group.advantages() == [None if reward is None else 0 for reward in rewards]


def test_a_penalty_or_an_env_without_rewards_leaves_a_group_complete():
    members = [Episode({}, outcome="timeout", reward=-1), Episode({}, outcome="done")]
    assert Group({}, members).complete


async def test_members_share_a_seed_even_if_the_task_has_none(openenv_url):
    async with Pool(openenv_url, size=8) as pool:
        groups = await gather(pool, [{"length": 2}] * 3, group_size=4)
    assert [group.task for group in groups] == [{"length": 2}] * 3
    drawn = [{each.task["seed"] for each in group.episodes} for group in groups]
    assert list(map(len, drawn)) == [1, 1, 1]
    assert len(set.union(*drawn)) == 3
    assert all(is_genuine(each) for group in groups for each in group.episodes)


async def test_differing_first_observations_warn_once(openenv_url):
    async with Pool(f"{openenv_url}/unseeded", size=4) as pool:
        with pytest.warns(UserWarning, match="'(chain|reward)'.*honour its seed") as caught:
            await gather(pool, seeds(3), group_size=2)
    assert len([each for each in caught if "one group" in str(each.message)]) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("path", "volatile"), [("clock", ()), ("unseeded", {"chain"})])
async def test_clocks_and_volatile_fields_may_differ(openenv_url, path, volatile):
    async def by_sample(episode):
        return {"add": episode.sample}  # so that only the starts are compared

    async with (
        Pool(f"{openenv_url}/{path}", size=2, adapter=Adapter(volatile=volatile)) as pool,
        collect(pool, by_sample, seeds(2), group_size=2) as groups,
    ):
        assert len([each async for each in groups]) == 2
    assert groups.doubts == []


@pytest.mark.parametrize("resume", ["replay", "off"])
async def test_the_cut_half_scores_like_the_intact_half(openenv_url, resume):
    async with FaultRelay(openenv_url) as relay, Pool(relay.url, size=1, resume=resume) as pool:

        async def cutting(episode):
            if episode.sample % 2 and len(episode.steps) == 1 and episode.attempts == 1:
                relay.plan("after")
            return await policy(episode)

        groups = await gather(pool, seeds(10), cutting, group_size=4)
    assert relay.injected["after"] == 20
    assert all(group.complete and group.advantages() == [0] * 4 for group in groups)
    assert len({group.rewards[0] for group in groups}) > 1


async def test_a_group_with_a_loss_arrives_marked(openenv_url):
    async with FaultRelay(openenv_url) as relay, Pool(relay.url, size=1, resume="off") as pool:

        async def cutting(episode):
            if episode.sample == 1:
                relay.plan("after")
            return {"add": episode.sample}

        [group] = await gather(pool, seeds(1), cutting, group_size=3, restarts=0)
    assert not group.complete
    assert [each is None for each in group.advantages()] == [False, True, False]


async def test_uniform_groups_can_be_dropped():
    async def sometimes_varied(episode):
        right = episode.task["seed"] % 2 and episode.sample
        return {"word": ANSWERS[episode.observation["cue"]] if right else "no"}

    async with Pool("builtin:cue", size=4) as pool:
        options = {"group_size": 2, "drop_uniform": True}
        groups = await gather(pool, seeds(6), sometimes_varied, **options)
        assert sorted(group.task["seed"] for group in groups) == [1, 3, 5]
        with (
            warnings.catch_warnings(action="error"),
            pytest.raises(UserWarning, match="100 groups"),
        ):
            await gather(pool, itertools.repeat({"seed": 0}), sometimes_varied, **options)
        with pytest.raises(UsageError, match="raise group_size"):
            await gather(pool, seeds(1), drop_uniform=True)
