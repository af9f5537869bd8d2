"""Servers written by hand give the right score with no setting, or say what to set."""

import itertools
import json
import pickle
import sys

import pytest
from fastapi import FastAPI, Request, Response

import rollout
from rollout import Adapter, Command, Pool, ProtocolError, StepResult, UsageError, Wire
from rollout.adapters import Dialect
from tests.support import by_hand as servers
from tests.support.by_hand import (
    HARD,
    RIGHT,
    by_hand,
    covering,
    doubts,
    run,
    serving,
    socket_app,
)
from tests.support.processes import ROOT

OPTIONS = {
    "action": servers.ACTIONS,
    "reset": servers.RESETS,
    "session": servers.SESSIONS,
    "reply": servers.REPLIES,
}
EXTRAS = dict.fromkeys(["bare_reset", "health", "state", "schema"], (False, True))


def named(shape):
    return "-".join(str(value) for value in shape.values())


async def assert_plays(shape, **options):
    async with by_hand(**shape) as server:
        moves = ["right", "left", "right"]

        async def policy(episode):
            wavers = episode.task_index % 2
            return server.shape.play(moves[len(episode.steps)] if wavers else "right")

        cell = await run(server.url, policy, concurrency=4, **options)
    assert (cell.stopped, cell.outcomes) == (None, {"done": options.get("episodes", 4)})
    assert cell.mean_reward == 25
    return cell


@pytest.mark.parametrize("shape", covering(**OPTIONS, **EXTRAS), ids=named)
async def test_the_common_shapes_just_work(shape):
    assert not doubts(await assert_plays(shape))


@pytest.mark.slow
@pytest.mark.parametrize("session", servers.SESSIONS)
@pytest.mark.parametrize("action", servers.ACTIONS)
async def test_every_combination_works(action, session):
    extras = itertools.cycle(covering(**EXTRAS))
    for reset, reply in itertools.product(servers.RESETS, servers.REPLIES):
        shape = {"action": action, "session": session, "reset": reset, "reply": reply}
        assert not doubts(await assert_plays(shape | next(extras))), shape


@pytest.mark.parametrize("session", servers.SESSIONS)
@pytest.mark.parametrize("state", [False, True])
async def test_cuts_change_no_score(session, state):
    shape = {"action": "bare", "session": session, "state": state, "bare_reset": state}
    cell = await assert_plays(shape, chaos=0.1, episodes=12)
    assert "restarts" not in doubts(cell)  # since each was replayed


async def test_routes_under_a_prefix_are_found_from_either_address():
    async with by_hand(action="bare", prefix="/api/v1") as server:
        for url in (server.url, server.url.removesuffix("/api/v1")):
            assert (await run(url)).mean_reward == 30


async def test_cookies_go_back_and_may_name_the_session():
    async with by_hand(session="cookie") as server:
        assert (await run(server.url)).mean_reward == 30
        async with (
            Pool(server.url, size=2, transport="http", wire={"session": "cookie"}) as pool,
            pool.sessions(2) as envs,
        ):
            await pool.gather_resets(envs, [HARD, {}])
            assert [each.reward for each in await pool.gather_steps(envs, [RIGHT] * 2)] == [
                10,
                1,
            ]


@pytest.mark.parametrize("action", ["wrapped", "dict"])
async def test_an_action_that_is_wrapped_already_is_not_wrapped_again(action):
    async with by_hand(action=action) as server:
        assert (await run(server.url, {"action": RIGHT})).mean_reward == 30


async def test_nor_is_one_that_has_another_key_beside_it():
    async with by_hand(action="wrapped") as server:
        assert (await run(server.url, {"action": RIGHT, "why": "gold"})).mean_reward == 30


async def test_a_cookie_that_a_step_sets_goes_with_the_next():
    app = FastAPI()
    app.post("/reset")(lambda: {"observation": {}})

    @app.post("/step")
    def step(request: Request, response: Response):
        response.set_cookie("count", str(count := int(request.cookies.get("count", 0)) + 1))
        return {"observation": {}, "reward": count, "done": count == 3}

    async with serving(app) as url:
        assert (await run(url, wire={"action": "bare"})).mean_reward == 6


async def test_info_and_a_rewards_parts_are_kept():
    async with (
        by_hand(reply="parts") as server,
        Pool(server.url, size=1, transport="http") as pool,
        pool.session() as env,
    ):
        await env.reset(**HARD)
        parts = {"value": 10, "penalty": 0.5, "parts": {"move": 10}}
        assert (await env.step(RIGHT)).metadata == {"score": 10, "reward_parts": parts}


async def test_a_score_in_info_is_no_reward_and_can_be_used():
    async with by_hand(reply="unpaid") as server:
        unpaid, scored = await run(server.url), await run(server.url, score="metadata.score")
    assert unpaid.mean_reward is None
    assert (scored.mean_reward, doubts(scored)) == (30, {})


async def test_two_numbers_that_could_be_the_reward_stop_the_run_and_are_named():
    async with by_hand(reply="rivals") as server:
        cell = await run(server.url)
        assert cell.mean_reward is None
        assert "--wire reward=reward.value or --wire reward=reward.score" in cell.stopped
        assert (await run(server.url, wire=Wire(reward="reward.value"))).mean_reward == 30


async def test_a_second_reward_in_the_observation_stops_the_run():
    async with by_hand(reply="both") as server:
        assert "reward=observation.reward" in (await run(server.url)).stopped
        cell = await run(server.url, wire={"reward": "observation.reward"})
    assert (cell.mean_reward, doubts(cell)) == (30, {})


@pytest.mark.parametrize("openapi", [False, True])
@pytest.mark.parametrize("action", ["wrapped", "bare"])
async def test_an_untyped_step_stops_the_run_before_any_step(action, openapi):
    async with by_hand(action=f"raw_{action}", openapi=openapi) as server:
        cell = await run(server.url)
        assert not any(game.moves for game in server.games.values())
        stated = await run(server.url, wire=Wire(action=action, reset="body"))
    assert cell.mean_reward is None and "--wire action=bare" in cell.stopped
    assert (stated.mean_reward, doubts(stated)) == (30, {})


async def test_another_wire_does_not_resume_a_run(tmp_path):
    async with by_hand(action="bare") as server:
        await run(server.url, out=tmp_path)
        with pytest.raises(UsageError, match="wire was unset"):
            await run(server.url, out=tmp_path, episodes=8, wire={"action": "wrapped"})


async def test_an_argument_that_the_reset_lacks_is_a_doubt_but_our_own_seed_is_not():
    async with by_hand() as server:
        misnamed = await run(server.url, reset={"level": "hard"})
        seeded = await run(server.url, tasks=[{"seed": 1}], episodes=None)
    assert "'level' is not one that the server takes, which are: task" in str(doubts(misnamed))
    assert "'seed'" in doubts(seeded)["ignored_argument"]


async def test_an_action_of_unknown_fields_is_a_doubt():
    async with by_hand(action="bare") as server:
        cell = await run(server.url, {"direction": "right"})
    assert doubts(cell)["ignored_argument"].endswith("Use these: move")


async def test_a_refused_action_is_told_the_fields():
    async with (
        by_hand(action="required") as server,
        Pool(server.url, size=1, transport="http") as pool,
        pool.session() as env,
    ):
        await env.reset()
        with pytest.raises(rollout.EnvError, match="its action has: move"):
            await env.step({"direction": "right"})


@pytest.mark.parametrize("session", ["global", "body", "header"])
@pytest.mark.parametrize("action", ["bare", "wrapped", "query"])
async def test_a_model_gets_the_actions_schema_without_the_session(action, session):
    async with (
        by_hand(action=action, session=session) as server,
        Pool(server.url, size=1, transport="http") as pool,
    ):
        assert list((await pool.schema())["action"]["properties"]) == ["move"]


async def test_a_missing_state_is_not_asked_for_again():
    async with by_hand(state=False) as server:
        assert (await run(server.url)).mean_reward == 30
        assert server.paths.count("/state") == 2  # for signs of a restart, and for a final score
        cell = await run(server.url, score="state.step_count")
    assert "has no /state" in doubts(cell)["failures"]


async def test_a_grade_is_asked_of_the_episodes_own_session_which_is_then_closed():
    async with by_hand(session="body") as server:
        assert (await run(server.url, score="/grade#score")).mean_reward == 3
        assert set(server.closed) == server.games.keys() - {None}


async def test_what_is_no_env_stops_at_once():
    async with serving(FastAPI()) as url:
        assert "HTTP 404 for POST /reset" in (await run(url, transport="http")).stopped


async def test_without_a_websocket_the_error_gives_the_flag():
    async with by_hand() as server:
        assert "--transport http" in (await run(server.url, transport="ws")).stopped
        assert "/reset" not in server.paths


async def test_a_launched_server_needs_no_health():
    serve = "python -m uvicorn --factory tests.support.by_hand:bare_app --port {port}"
    command = Command(serve.replace("python", sys.executable, 1), cwd=ROOT)
    assert (await run(command)).mean_reward == 30


@pytest.mark.parametrize("label", ["observation", "step_result"])
@pytest.mark.parametrize("reply", ["standard", "inside", "flat", "parts", "gym"])
async def test_a_websocket_with_its_own_labels_and_replies(label, reply):
    async with serving(socket_app(label=label, reply=reply)) as url:
        wire = None if label == "observation" else {"action": "wrapped"}
        cell = await run(url, wire=wire, chaos=0.1, metrics={"info": "metadata.score"})
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 4})
    assert not doubts(cell)


@pytest.mark.parametrize(
    ("key", "wire"), [(None, {"action": "bare"}), ("act", {"action_key": "act"})]
)
async def test_flat_frames_stop_the_run_until_they_are_stated(key, wire):
    async with serving(socket_app(flat=True, key=key)) as url:
        assert "--wire action=bare" in (await run(url)).stopped
        cell = await run(url, transport="ws", wire=wire)
    assert (cell.mean_reward, doubts(cell)) == (30, {})


async def test_a_websocket_on_one_env_plays_one_episode_at_a_time():
    async with serving(socket_app(shared=True)) as url:
        cell = await run(url, transport="ws", wire={"session": "global"}, episodes=16)
    assert (cell.mean_reward, cell.outcomes) == (30, {"done": 16})


class Bare(Adapter):
    wire = Wire(action="bare", reset="body", reward="reward.score")


class Doubled(Dialect):
    wire = Wire(action="bare")

    def frame(self, kind, body):
        return b'{"type": "%b", %b' % (kind.encode(), body[1:] if body != b"{}" else b'"": 0}')

    def parse(self, kind, raw):
        reply = json.loads(raw)
        if kind == "state":
            return reply
        return StepResult(reply["observation"], 2.0 * (reply["reward"] or 0), reply["done"])


class Own(Adapter):
    dialect = Doubled()


async def test_an_adapter_carries_a_wire_which_a_job_may_override():
    async with by_hand(action="raw_bare", reply="rivals") as server:
        cell = await run(server.url, adapter=Bare, wire={"reward": "reward.value"})
    assert (cell.mean_reward, doubts(cell)) == (30, {})


async def test_an_adapter_carries_a_dialect_for_either_transport():
    async with (
        by_hand(action="raw_bare") as server,
        serving(socket_app(flat=True, key=None)) as url,
    ):
        assert (await run(server.url, adapter=Own)).mean_reward == 60
        assert (await run(url, adapter=Own, transport="ws")).mean_reward == 60


async def test_a_stated_path_that_is_not_there_is_named():
    async with by_hand() as server:
        pool = Pool(server.url, size=1, transport="http", wire={"done": "finished"})
        async with pool, pool.session() as env:
            await env.reset()
            with pytest.raises(ProtocolError, match="has no finished, only observation, reward"):
                await env.step(RIGHT)


@pytest.mark.parametrize(
    ("wire", "said"),
    [
        ({"action": "bar"}, "use bare, wrapped or query"),
        ({"acton": "bare"}, "no key 'acton'"),
        ({"action": "bare", "action_key": "a"}, "leave action_key out"),
        ({"step_route": "http://elsewhere/step"}, "a path"),
        ({"step_route": "/../step"}, "a path"),
        ({"reward": 3}, "dotted path"),
        ({"session": "env_id"}, "--transport http"),
        ("bare", "a Wire or a dict"),
    ],
)
def test_a_bad_wire_is_refused(wire, said):
    with pytest.raises(UsageError, match=said):
        Pool("127.0.0.1:1", size=1, transport="ws", wire=wire)


def test_a_wire_pickles_and_shows_only_what_is_stated():
    assert repr(pickle.loads(pickle.dumps(Wire(action="bare")))) == "Wire(action='bare')"
