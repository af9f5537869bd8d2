"""Several players in one env: what each sees, is paid and is trained on."""

import json
import pickle
import statistics
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from aiohttp import ClientSession, web
from fastapi import FastAPI

import rollout
from rollout import (
    EndEpisode,
    Feeder,
    Group,
    Harness,
    Local,
    ModelPolicy,
    Players,
    Pool,
    ProtocolError,
    Tree,
    UsageError,
    batched,
    flatten,
    training_rows,
    view_of,
)
from rollout.agents.actions import ActionFormat
from rollout.agents.turn import mark_stale
from rollout.episodes import views
from rollout.episodes.episode import Turn, up_to
from rollout.episodes.progress import next_keeper
from rollout.episodes.stored_replies import changed_fields
from rollout.options import ModelOptions
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout_envs.adapters.adapter import Adapter
from rollout_transports.wire.replies import Reader
from rollout_transports.wire.shape import Wire
from tests.support import runs
from tests.support.by_hand import serving
from tests.support.chat_server import chat_server
from tests.support.games import MATCH, TURN, Nim, Take, any_number, one, perfect, with_tokens
from tests.support.gateways import gateway
from tests.support.hosts import hosting

pytestmark = pytest.mark.filterwarnings("ignore:identical_tasks", "ignore:unscored")


@asynccontextmanager
async def over_http():
    """A pool of one session, on a server with only `/reset` and `/step`. It starts quickly."""
    app, env = FastAPI(), Nim()

    @app.post("/reset")
    async def reset(task: dict):
        return {"observation": env.reset(**task)}

    @app.post("/step")
    async def step(action: Take):
        return dict(zip(("observation", "reward", "done"), env.step(action), strict=True))

    wire = {"action": "bare", "reset": "body", "session": "global"}
    async with serving(app) as url, Pool(url, size=1, transport="http", wire=wire) as pool:
        yield pool


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def pool():
    async with Pool(Local(Nim), size=4) as pool:
        yield pool


async def groups_of(pool, policy, *tasks, **options):
    async with rollout.collect(pool, policy, tasks or [{}], **options) as groups:
        return sorted([each async for each in groups], key=lambda g: g.episodes[0].task_index)


async def episode_of(pool, x=one, o=one, task=(), *, game=(), **options):
    players = Players({"x": x, "o": o}, **{"turn": TURN, **dict(game)})
    return (await groups_of(pool, players, dict(task), **options))[0].episodes[0]


@pytest.mark.parametrize(
    ("pays", "game", "loser"),
    [
        ("dict", {}, -1),
        ("list", {"seats": ["x", "o"]}, -1),
        ("winner", {}, 0),
        ("mover", {"paid_to": "mover"}, 0),
        ("mover", {"paid_to": "mover", "zero_sum": True}, -1),
        ("mover", {"paid_to": "all"}, 1),
        ("first", {"paid_to": "x", "zero_sum": True}, -1),
        ("next", {"paid_to": TURN, "zero_sum": True}, -1),
    ],
)
async def test_each_player_gets_its_own_reward_on_the_host_and_over_http(pool, pays, game, loser):
    players = Players({"x": one, "o": one}, turn=TURN, **game)
    tasks = [{"pays": pays, "stones": stones} for stones in (3, 4)]
    async with over_http() as other:
        for each in pool, other:
            odd, even = (group.episodes[0] for group in await groups_of(each, players, *tasks))
            assert (odd.rewards, even.rewards) == ({"x": 1, "o": loser}, {"x": loser, "o": 1})
            assert (odd.reward, even.reward) == (1, loser)
            assert [step.player for step in even.steps] == ["x", "o", "x", "o"]
            rows = {row.player: (row.reward, row.rewards[-1] or 0) for row in training_rows(even)}
            assert rows == {"x": (loser, loser), "o": (1, 1)}


async def test_numbered_seats_take_a_list_by_their_numbers(pool):
    players = Players({1: one, 0: one}, turn=TURN)
    [group] = await groups_of(pool, players, {"pays": "list", "seats": [0, 1]})
    assert group.episodes[0].rewards == {0: 1, 1: -1}
    assert flatten(group.episodes[0], player=0).reward == 1


async def test_names_that_are_ints_stay_ints_in_play_and_when_stored(tmp_path):
    def by_number(view):
        return with_tokens(view, (1, 1)[view.player])

    def doubled(episode):
        return {name: 2 * episode.rewards[name] for name in (0, 1)}

    players = Players({0: by_number, 1: by_number}, turn=TURN)
    play = partial(rollout.run, Local(Nim), players, reset={"seats": [0, 1]}, out=tmp_path / "run")
    await play(episodes=1)
    [cell] = (await play(episodes=2)).cells
    assert cell.resumed == 1 and [each.wins for each in cell.players] == [2, 2, 0, 0]
    await rollout.rescore(tmp_path / "run", out=tmp_path / "doubled", score=doubled)
    for episode in map(to_episode, read_rows(tmp_path / "doubled")):
        assert episode.rewards == {0: 2, 1: -2}
        assert [step.player for step in episode.steps] == [0, 1, 0, 1, 0]
        assert [(row.player, row.reward) for row in training_rows(episode)] == [(0, 2), (1, -2)]


class PaysTheWinner(Nim):
    def step(self, action: Take):
        return dict(zip(("observation", "reward", "done"), super().step(action), strict=True))


async def test_a_run_goes_on_whichever_seat_is_paid_alone():
    tasks = [{"pays": "winner", "stones": stones} for stones in (3, 4)]
    players = Players({"x": one, "o": one}, turn=TURN)
    result = await rollout.run(Local(PaysTheWinner), players, tasks=tasks)
    assert not result.error and [each.wins for each in result.cells[0].players] == [1] * 4


async def test_a_zero_that_is_paid_to_one_player_is_no_reward_of_the_others(pool):
    episode = await episode_of(
        pool, task={"pays": "mover"}, game={"paid_to": "mover"}, score="mean"
    )
    assert episode.rewards == {"x": 1 / 3, "o": 0}


@pytest.mark.parametrize(
    ("task", "game", "message"),
    [
        ({"pays": "mover"}, {}, "pays one number.*paid_to='mover'"),
        ({"pays": "list"}, {}, "is a list.*seats="),
        ({"pays": "stranger"}, {}, "the seat 'z', which no player has"),
        ({"seats": ["x", "white"]}, {}, "the seat 'white', which no player has.* x, o"),
        ({}, {"turn": "observation.mover"}, "no 'mover'; it has turn, stones"),
        ({}, {"turn": lambda seen: seen["mover"]}, "turn= of Players raised KeyError"),
    ],
)
async def test_what_cannot_be_given_to_a_player_stops_the_job(pool, task, game, message):
    with pytest.raises(UsageError, match=message):
        await episode_of(pool, task=task, game=game)


@pytest.mark.parametrize("pays", ["dict", "list"])
async def test_rewards_by_player_with_no_players_stop_the_job(pool, pays):
    with pytest.raises(ProtocolError, match=r"--wire reward=.*rollout\.Players"):
        await groups_of(pool, one, {"pays": pays})


@pytest.mark.parametrize("pays", ["dict", "list"])
async def test_rewards_by_player_stop_a_bare_session(pool, pays):
    async with over_http() as other:
        for each in pool, other:
            async with each.session() as session:
                await session.reset(pays=pays, stones=1)
                with pytest.raises(ProtocolError, match=r"--wire reward=.*rollout\.Players"):
                    await session.step({"take": 1})


async def test_rewards_by_player_reach_other_clients_and_fail_a_load_test_with_no_players():
    with hosting("tests.support.games:Nim") as host:
        async with ClientSession() as client, client.ws_connect(f"{host.url}/ws") as link:
            for kind, data in ("reset", {"stones": 1}), ("step", {"take": 1}):
                await link.send_json({"type": kind, "data": data})
                reply = await link.receive_json()
        assert reply["data"]["reward"] == {"x": 1, "o": -1}
        async with gateway(host.url) as (url, _), Pool(url, size=1) as pool:
            assert (await episode_of(pool)).rewards == {"x": 1, "o": -1}
        load = partial(rollout.load, host.url, sessions=1, burst=True, steps=5)
        [alone] = (await load(action={"take": 1})).levels
        [match] = (await load(policy=MATCH)).levels
        assert alone.failed and not alone.succeeded and match.succeeded and not match.failed


async def test_an_answer_in_place_of_a_move_has_the_price_of_the_models_forfeit():
    tools = [{"type": "function", "function": {"name": "take", "parameters": {}}}]
    spec = SimpleNamespace(adapter=Adapter(), tools=tools, other_actions=False)
    actions = ActionFormat(spec, ModelOptions(forfeit_reward=-3), native_tools=True)
    players = Players({"x": lambda view: actions.read(Turn(text="I pass")), "o": one}, turn=TURN)
    async with over_http() as pool:
        [group] = await groups_of(pool, players)
    assert group.episodes[0].rewards == {"x": -3, "o": 0}


async def test_an_opponent_with_no_tokens_is_named(pool):
    with pytest.raises(UsageError, match=r"player o is a fixed opponent.*train="):
        training_rows(await episode_of(pool, one, lambda view: {"take": 1}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"policies": {"x": one}}, "two or more"),
        ({"policies": {0: one, "0": one}}, "same name twice"),
        ({"policies": {"x": one, "o": "random"}}, "policy of o is a str"),
        ({"policies": {"x": one, "o": Harness(one, "m", base_url="http://127.0.0.1:1")}}, "Harn"),
        ({"turn": "turn"}, "observation.PATH"),
        ({"train": ["y"]}, "train names y; choose from the players x, o"),
        ({"train": []}, "names no player"),
        ({"train": 1.5}, "train is a list"),
        ({"seats": [0]}, "1 seats for 2 players"),
        ({"seats": "xo"}, "seats is a list"),
        ({"seats": ["x", 1]}, "both a player and a seat"),
        ({"paid_to": "y"}, "one of the seats x, o"),
        ({"zero_sum": True, "paid_to": "all"}, "contradict"),
    ],
)
def test_bad_arguments_are_refused_before_play(arguments, message):
    with pytest.raises(UsageError, match=message):
        Players(**{"policies": {"x": one, "o": one}, "turn": TURN, **arguments})


async def test_a_player_sees_only_its_own_turns_and_each_step_is_read_once(pool, monkeypatch):
    read, seen = [], []
    monkeypatch.setattr(views, "known_pay", lambda episode, step: read.append(step) or {})

    def model(batch):
        for view in batch:
            replies = [view.first, *view.steps]
            assert {each.observation["secret"] for each in replies} == {f"for {view.player} alone"}
            assert not any(each.metadata for each in replies)
            seen.append((view.player, len(view.steps)))
        return [{"take": 1}] * len(batch)

    both = batched(model, max_wait=0)
    episode = await episode_of(pool, both, both, {"stones": 30})
    assert seen == [(name, steps) for steps in range(15) for name in "xo"]
    assert len(read) == 29 and episode.views is None
    assert pickle.loads(pickle.dumps(episode)).rewards == {"x": -1, "o": 1}


async def test_one_model_in_both_seats_has_a_chat_for_each(pool, tmp_path):
    replies = iter(['{"take": 1}', '{"take": 7}', "no move", *['{"take": 1}'] * 4])
    async with chat_server(lambda body: next(replies)) as server:
        price = {"input": 1e6, "output": 0}
        model = ModelPolicy("m", base_url=server.url, reprompts=2, seed=1, price=price)
        episode = await episode_of(pool, model, model, out=tmp_path)
    chats = [json.dumps(body["messages"]) for body in server.bodies]
    assert ["for x" in each for each in chats] == [True, False, False, False, True, False, True]
    assert all(("for x" in each) != ("for o" in each) for each in chats)
    assert "refused the action" in chats[2] and "refused the action" in chats[5]
    assert len({body["seed"] for body in server.bodies}) == 7
    assert [turn.step for turn in episode.turns] == [0, 1, 1, 1, 2, 3, 4]
    assert (episode.usage["prompt"], episode.requests["sent"], episode.cost) == (70, 7, 70)
    [stored] = map(to_episode, read_rows(tmp_path))
    for each in episode, stored:
        own = [list(turn.messages) for turn in view_of(each, "o").turns]
        assert own == [server.bodies[at]["messages"] for at in (1, 2, 3, 5)]


async def test_a_players_max_cost_bounds_the_job(pool):
    async with chat_server(lambda body: '{"take": 1}') as server:
        model = ModelPolicy("m", base_url=server.url, price={"input": 1e5, "output": 0}, max_cost=7)
        with pytest.raises(UsageError, match="max_cost"):
            await groups_of(pool, Players({"x": one, "o": model}, turn=TURN), *[{}] * 9)
    assert 0 < len(server.bodies) <= 7


def resigns(view):
    raise EndEpisode("I am lost")


@pytest.mark.parametrize(
    ("second", "options", "rewards"),
    [
        (lambda view: {"take": 7}, {"forfeit_reward": -2}, {"x": 0, "o": -2}),
        (resigns, {"forfeit_reward": -2, "unfinished_reward": -1}, {"x": 0, "o": -3}),
        (lambda view: {"take": 99}, {"penalty": -5}, {"x": 0, "o": -5}),
        (lambda view: {"take": 99}, {}, {"x": None, "o": None}),
        (one, {"max_steps": 2, "unfinished_reward": -1}, {"x": -1, "o": -1}),
    ],
)
async def test_a_forfeit_or_a_penalty_falls_on_who_caused_it(pool, second, options, rewards):
    episode = await episode_of(pool, one, second, game={"train": "x"}, **options)
    assert episode.rewards == rewards
    assert [row.reward for row in training_rows(episode)] == [rewards["x"]]


async def test_quitting_a_lost_game_is_no_better_than_losing_it(pool):
    def loser(view):
        return resigns(view) if view.sample and view.steps else one(view)

    [group] = await groups_of(pool, Players({"x": one, "o": loser}, turn=TURN), group_size=2)
    assert [each.rewards["o"] for each in group.episodes] == [-1, 0]
    assert group.advantages(player="o") == [0, 0]
    assert [flatten(each, player="o").reward for each in group.episodes] == [-1, -1]


async def test_in_a_zero_sum_game_the_other_player_gains_what_a_forfeit_costs(pool):
    game = {"zero_sum": True}
    priced = await episode_of(pool, one, resigns, game=game, forfeit_reward=-1)
    penalised = await episode_of(pool, one, lambda view: {"take": 99}, game=game, penalty=-1)
    assert priced.rewards == penalised.rewards == {"x": 1, "o": -1}
    players = Players(
        {"x": one, "o": lambda v: (resigns if v.task_index else one)(v)}, turn=TURN, **game
    )
    async with over_http() as in_order:
        _, unpriced = await groups_of(in_order, players, {}, {})
    assert [row.reward for row in training_rows(unpriced.episodes[0])] == [1]


async def test_scores_by_player(pool):
    def double(episode):
        return {name: 2 * each for name, each in episode.rewards.items()}

    metrics = {"length": lambda episode: len(episode.steps), "last": "last"}
    episode = await episode_of(pool, game={"train": "o"}, score=double, metrics=metrics)
    assert (episode.rewards, episode.reward) == ({"x": 2, "o": -2}, -2)
    assert episode.metrics == {"length": 5, "last": -1}
    episode = await episode_of(pool, task={"pays": "mover"}, score=lambda _: {"x": 3, "o": 4})
    assert episode.rewards == {"x": 3, "o": 4}
    episode = await episode_of(pool, score=lambda _: {"x": 3})
    assert episode.rewards == {"x": None, "o": None} and "player o" in str(episode.error)
    with pytest.raises(UsageError, match="the score is one value"):
        await episode_of(pool, score=lambda _: 1)


async def test_named_players_take_the_seats_in_turn_and_an_opponent_gives_no_rows(pool):
    groups = await groups_of(pool, MATCH, *[{"stones": 7}] * 2, group_size=2)
    assert [[each.seats["good"] for each in g.episodes] for g in groups] == [["x"] * 2, ["o"] * 2]
    for group in groups:
        assert group.mean == 1 and group.uniform and group.advantages() == [0, 0]
        assert [row.player for row in training_rows(group.episodes[0])] == ["good"]


@pytest.mark.parametrize("options", [{}, {"credit": "states"}, {"tree": Tree([1, 2])}])
async def test_each_player_has_its_own_baseline(pool, options):
    def lopsided(episode):
        return {"x": episode.rewards["x"], "o": 10 + 3 * episode.rewards["o"]}

    players = Players({"x": any_number, "o": any_number}, turn=TURN)
    [group] = await groups_of(pool, players, {"stones": 7}, group_size=8, score=lopsided, **options)
    assert not group.uniform
    ours = group.advantages(player="x", scale=False)
    assert group.advantages(player="o", scale=False) == pytest.approx([-3 * it for it in ours])
    assert ours[0] == pytest.approx(group.episodes[0].reward - group.mean)
    trained = []
    for episode, whole in zip(group.episodes, ours, strict=True):
        # As x would have it, since o's score is -3 times x's and a constant.
        as_x = [step.advantage / (1 if step.player == "x" else -3) for step in episode.steps]
        if "tree" in options:
            assert sum(as_x[:3]) == pytest.approx(whole)
        else:
            assert as_x[0] == pytest.approx(whole)
            assert options or as_x == pytest.approx([whole] * len(as_x))
        for row in training_rows(episode):
            fresh = episode.steps[episode.trained_from :]
            own = [step.advantage for step in fresh if step.player == row.player]
            assert [it for it, mask in zip(row.advantages, row.mask, strict=True) if mask] == own
            assert row.prompt_ids + row.completion_ids[:-1] == list(
                view_of(episode, row.player).steps[-1].decision.prompt_ids
            )
            trained += own
    played = sum(len(e.steps) - (e.branched_from or (0, 0))[1] for e in group.episodes)
    assert len(trained) == played
    for call in group.advantages, lambda: flatten(group.episodes[0]):
        with pytest.raises(UsageError, match="player=NAME"):
            call()
    with pytest.raises(UsageError, match="no player 'z'; its players are x, o"):
        group.advantages(player="z")


async def test_a_group_is_uniform_only_if_it_is_for_each_trained_player(pool):
    def score(episode):
        return {"x": 1, "o": episode.sample}

    for train, is_uniform in ("x", True), (None, False):
        players = Players({"x": one, "o": one}, turn=TURN, train=train)
        [group] = await groups_of(pool, players, group_size=2, score=score)
        assert Group(group.task, group.episodes).uniform == is_uniform


async def test_a_feeders_pause_waits_for_each_player_and_old_turns_are_masked(pool):
    entered, release = anyio.Event(), anyio.Event()

    async def slow(view):
        entered.set()
        await release.wait()
        return with_tokens(view, 1)

    players = Players({"x": batched(lambda views: map(one, views)), "o": slow}, turn=TURN)
    async with Feeder(pool, players, [{}], max_staleness=1) as feeder:
        async with anyio.create_task_group() as tasks:
            taken = []

            async def take():
                taken.extend(await feeder.take(1))

            async def update():
                async with feeder.updating():
                    assert release.is_set()

            tasks.start_soon(take)
            await entered.wait()
            tasks.start_soon(update)
            await anyio.wait_all_tasks_blocked()
            release.set()
        [episode] = taken[0].episodes
    assert [step.decision.policy_version for step in episode.steps] == [0, 0, 1, 1, 1]
    mark_stale(episode, 1)
    assert {row.player: sum(row.mask) for row in training_rows(episode)} == {"x": 2, "o": 1}


async def test_a_run_stores_and_rescores_each_player_and_resumes_only_with_the_same(tmp_path):
    out, env = tmp_path / "run", "local:tests.support.games:Nim"
    play = "run", env, "--policy", "tests.support.games:MATCH", "--out", out, "--episodes", 2
    done = await anyio.to_thread.run_sync(lambda: runs.rollout(*map(str, play)))
    assert done.returncode == 0, done.stderr
    stored = [to_episode(row) for row in read_rows(out)]
    assert statistics.fmean(each.rewards["poor"] for each in stored) == -1
    assert [row.player for each in stored for row in training_rows(each)] == ["good"] * 2
    await rollout.rescore(out, out=tmp_path / "mean", score="mean")
    assert [row.rewards["poor"] for row in read_rows(tmp_path / "mean")] == [
        -1 / len(each.steps) for each in stored
    ]
    assert (await rollout.run(env, MATCH, out=out, episodes=3)).cells[0].resumed == 2
    other = Players({"good": perfect, "poor": perfect}, turn=TURN, seats=["x", "o"], train="good")
    with pytest.raises(UsageError, match="cannot resume"):
        await rollout.run(env, other, out=out, episodes=3)


async def test_a_failed_game_goes_on_with_each_players_chat_and_no_call_is_paid_twice(tmp_path):
    def answer(body):
        return web.Response(status=400) if len(server.bodies) == 9 else '{"take": 1}'

    async with chat_server(answer) as server:
        model = ModelPolicy("m", base_url=server.url)
        play = partial(rollout.run, Local(Nim), Players({"x": model, "o": model}, turn=TURN))
        await play(episodes=2, concurrency=1, out=tmp_path)
        assert [row.rewards["o"] for row in read_rows(tmp_path)] == [-1, None]
        await play(episodes=2, out=tmp_path, retry_failed=True)
    assert [row.rewards for row in read_rows(tmp_path)] == [{"x": 1, "o": -1}] * 2
    assert len(server.bodies) == 11 and server.bodies[9] == server.bodies[8]


async def test_other_players_can_go_on_from_the_steps_of_an_episode(pool):
    so_far = up_to(await episode_of(pool, task={"stones": 8}), 3)
    decision = await MATCH(so_far)
    assert [step.player for step in so_far.steps] == ["good", "poor", "good"]
    assert (decision.player, decision.prompt_ids) == ("poor", [7, 101, 5])


def test_a_replay_does_not_differ_by_the_seat_that_was_paid_first():
    def last_of(*seats):
        reader = Reader(Wire())
        replies = ({"observation": {}, "reward": {seat: 1}, "done": False} for seat in seats)
        return asdict([reader.read("step", each) for each in replies][-1])

    assert not list(changed_fields(last_of("x", "o"), last_of("o"), ()))
    assert list(changed_fields(last_of("x", "o"), last_of("x"), ()))


async def test_a_players_failed_try_is_kept_before_it_is_asked_again(pool):
    replies, kept = iter(["no move", '{"take": 1}']), []
    keeper = SimpleNamespace(note=lambda episode, decided=None: kept.append(len(episode.turns)))
    async with chat_server(lambda body: next(replies)) as server:
        model = ModelPolicy("m", base_url=server.url, reprompts=1)
        outer = next_keeper.set(keeper)
        episode = await episode_of(pool, model, one, {"stones": 1})
        next_keeper.reset(outer)
    assert kept == [0, 1, 2] and [bool(turn.error) for turn in episode.turns] == [True, False]
