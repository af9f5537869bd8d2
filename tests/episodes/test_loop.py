"""What the one episode loop promises to every job that uses it."""

import asyncio
import random
import sys
import traceback
from typing import Literal

import pytest
from pydantic import BaseModel, Field

import rollout
from rollout import Decision, Episode, Feeder, Pool, StepResult, SyncFeeder, SyncPool, batched
from rollout.episodes.loop import EpisodeLoop
from rollout.episodes.named_policies import Unbounded, action_sampler
from rollout.episodes.rules import Rules
from rollout.testing import FaultRelay
from tests.support.history import collect_all
from tests.support.processes import until


async def test_restarts_and_siblings_get_the_task_as_it_was_given(openenv_url):
    seen, task = [], {"seed": 1, "length": 2, "plan": [{"moves": [3, 2, 1]}]}

    async def popping(episode):
        if not episode.steps:
            seen.append(list(episode.task["plan"][0]["moves"]))
        elif episode.attempts == 1:
            relay.plan("after")
        return {"add": episode.task["plan"][0]["moves"].pop()}

    async with FaultRelay(openenv_url) as relay, Pool(relay.url, size=1, resume="off") as pool:
        await collect_all(pool, [task], popping, group_size=2)
        async with Feeder(pool, popping, [task], group_size=2) as feeder:
            [group] = await feeder.take(1)
    assert seen == [[3, 2, 1]] * 8
    assert group.task["plan"] == task["plan"] == [{"moves": [3, 2, 1]}]


async def test_a_policy_sees_its_decisions_in_every_job():
    async def counting(episode):
        turn = episode.steps[-1].decision.info["turn"] + 1 if episode.steps else 1
        return Decision({"wait_seconds": 0}, info={"turn": turn})

    checked = await rollout.check("builtin:wait", policy=counting, steps=3, max_sessions=1)
    loaded = await rollout.load("builtin:wait", policy=counting, steps=3, burst=True)
    assert "of 3 steps agreed" in checked.notes["replayable"]
    assert (loaded.levels[0].succeeded, loaded.levels[0].steps) == (1, 3)


@pytest.mark.parametrize("error", [SystemExit(0), asyncio.CancelledError()])
@pytest.mark.parametrize("kind", ["async", "plain", "bounded", "batched"])
async def test_whatever_a_policy_raises_fails_only_its_episode(kind, error):
    def plain(episode):
        raise error

    async def awaited(episode):
        raise error

    policy = {"async": awaited, "batched": batched(plain)}.get(kind, plain)
    options = {"policy_timeout": 60} if kind == "bounded" else {}
    async with Pool("builtin:wait", size=2) as pool:
        episodes = await collect_all(pool, [{}] * 3, policy, **options)
    assert [(each.outcome, each.reward) for each in episodes] == [("policy_error", None)] * 3


@pytest.mark.parametrize(
    ("base", "outcome", "reward"),
    [(rollout.EnvError, "env_error", -1), (rollout.EpisodeLost, "lost", None)],
)
async def test_a_subclass_of_an_error_counts_as_its_base(base, outcome, reward):
    class Env:
        async def reset(self):
            return StepResult({})

        async def step(self, action):
            raise type("Special", (base,), {})("no")

    await EpisodeLoop(lambda episode: {}, Rules(penalty=-1)).play(Env(), episode := Episode({}))
    assert (episode.outcome, episode.reward) == (outcome, reward)


async def test_a_failed_update_leaves_the_version_and_the_feeder_going():
    async with Pool("builtin:wait", size=1) as pool:  # noqa: SIM117
        async with Feeder(pool, lambda episode: {}, [{"steps": 1}], version=4) as feeder:
            with pytest.raises(OSError):
                async with feeder.updating():
                    raise OSError
            assert (feeder.version, len(await feeder.take(1))) == (4, 1)


def test_a_failed_update_leaves_a_synchronous_version():
    with SyncPool("builtin:wait", size=1) as pool, SyncFeeder(pool, dict, []) as feeder:
        with pytest.raises(SystemExit), feeder.updating():
            sys.exit()
        assert (feeder.version, feeder.take(1)) == (0, [])


def test_a_traceback_names_an_error_as_users_import_it():
    kinds = [each for each in map(rollout.__getattr__, rollout.__all__) if isinstance(each, type)]
    errors = [kind("x") for kind in kinds if issubclass(kind, Exception)]
    assert len(errors) == 12
    for error in errors:
        assert traceback.format_exception(error) == [f"rollout.{type(error).__name__}: x\n"]


class Point(BaseModel):
    x: float = Field(gt=-1, lt=1)
    n: int = Field(gt=0, lt=3)


class Move(BaseModel):
    kind: Literal["move"] = "move"
    side: Literal["left", "right"] = "left"
    to: list[Point] = Field(min_length=1, max_length=3)
    fast: bool | None = None
    note: str = "none"


def test_drawn_actions_fit_their_schema_and_cover_it():
    draw, generator = action_sampler(Move.model_json_schema()), random.Random(0)
    moves = [Move.model_validate(draw(generator)) for _ in range(200)]
    assert {(each.side, each.fast, len(each.to), each.note) for each in moves} == {
        (side, fast, count, "none")
        for side in ("left", "right")
        for fast in (False, True)
        for count in (1, 2, 3)
    }
    assert {point.n for each in moves for point in each.to} == {1, 2}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"x": {"type": "string"}}, "required": ["x"]},
        {"properties": {"x": {"type": "integer", "minimum": 0}}},
        {"properties": {"kind": {"const": "a"}, "x": {"type": "number"}}},
        {"properties": {"x": {"type": "integer", "minimum": 2, "maximum": 1}}, "required": ["x"]},
        {"properties": {"x": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"$ref": "#/$defs/x"}}},
    ],
)
def test_no_range_is_made_up(schema):
    with pytest.raises(Unbounded, match="x"):
        action_sampler(schema)


async def test_no_episode_vanishes_whatever_ends_its_task():
    class Odd(BaseException):
        pass

    async def raising(episode):
        raise Odd

    async def cancelling(episode):
        asyncio.current_task().cancel()
        await asyncio.sleep(0)

    async with Pool("builtin:wait", size=2) as pool:
        for policy, error in ((raising, Odd), (cancelling, RuntimeError)):
            with pytest.raises(error):
                await collect_all(pool, [{}], policy)
            async with Feeder(pool, policy, [{}]) as feeder:
                with pytest.raises(error):
                    await feeder.take(1)
            assert (await rollout.run("builtin:wait", policy, episodes=2)).cells[0].stopped


async def test_nobody_waits_for_ever_on_episodes_that_cannot_move():
    async def nesting(episode):
        await collect_all(pool, [{"steps": 1}], lambda episode: {})

    async with Pool("builtin:wait", size=1, timeouts=rollout.Timeouts(acquire=1)) as pool:
        [outer] = await collect_all(pool, [{}], nesting)
        assert isinstance(outer.error, rollout.PoolTimeout)
        async with Feeder(pool, lambda episode: {}, [{"steps": 1}, {}]) as feeder:
            await feeder.take(1)
            await until(lambda: pool.stats().steps > 1)
            async with feeder.updating():
                with pytest.raises(rollout.PoolTimeout):
                    await collect_all(pool, [{"steps": 1}], lambda episode: {})
