"""`check` proves that actions and arguments arrive, and its settings run as they stand."""

import json
import shlex

import pytest
from fastapi import FastAPI, Request

from rollout import Adapter, check
from tests.support.by_hand import HARD, LEFT, RIGHT, Game, by_hand, doubts, run, serving, socket_app
from tests.support.processes import Server
from tests.support.runs import rollout


async def checked(url, transport=None, **options):
    options = {"actions": [RIGHT], "task": HARD, "steps": 3, "max_sessions": 2, **options}
    return await check(url, transport=transport, **options)


async def assert_settings_run(url, report):
    settings = dict(report.settings)
    settings["adapter"] = Adapter(volatile=settings.pop("volatile", ()))
    cell = await run(url, concurrency=settings.pop("size"), **settings)
    assert (report.problem, cell.mean_reward, doubts(cell)) == (None, 30, {})
    assert (report.actions_arrive, report.arguments_arrive) == (True, {"task": True})


@pytest.mark.parametrize(
    ("shape", "wire"),
    [
        ({"action": "bare", "reset": "query", "session": "body"}, None),
        ({"action": "raw_bare"}, {"action": "bare"}),
        ({"action": "raw_wrapped"}, {"action": "wrapped"}),
        ({"action": "raw_bare", "reset": "raw_query"}, {"action": "bare", "reset": "query"}),
        ({"action": "required", "openapi": False}, {"action": "bare", "reset": "body"}),
        (
            {"action": "query", "reset": "query", "openapi": False},
            {"action": "query", "reset": "query"},
        ),
    ],
)
async def test_the_shape_that_works_is_found(shape, wire):
    async with by_hand(**shape) as server:
        report = await checked(server.url, actions=[RIGHT] if wire else [RIGHT, LEFT])
        assert report.settings.get("wire") == wire
        await assert_settings_run(server.url, report)


@pytest.mark.parametrize("key", [None, "action", "data"])
async def test_flat_frames_are_found(key):
    async with serving(socket_app(flat=True, key=key)) as url:
        await assert_settings_run(url, await checked(url, "ws"))


async def test_a_step_that_must_name_its_task_stops_a_run_and_is_found():
    app, games = FastAPI(), {"easy": Game()}

    @app.post("/reset")
    async def reset(request: Request):
        task = (await request.json()).get("task", "easy")
        games[task] = Game(task)
        return games[task].observe()

    @app.post("/step")
    async def step(request: Request):
        game = games[(body := await request.json()).get("task", "easy")]
        reward, done = game.step(body.get("move"))
        return {"observation": game.observe(), "reward": reward, "done": done}

    async with serving(app) as url:
        cell = await run(url, wire={"action": "bare", "reset": "body"})
        assert "--wire session=task" in cell.stopped
        await assert_settings_run(url, await checked(url))


async def test_a_wire_that_was_stated_wrongly_is_corrected():
    async with by_hand(action="bare") as server:
        await assert_settings_run(server.url, await checked(server.url, wire={"action": "wrapped"}))


async def test_a_server_that_ignores_every_shape_fails_the_check(monkeypatch):
    step = Game.step
    monkeypatch.setattr(Game, "step", lambda game, move: step(game, "left"))
    async with by_hand(action="raw_bare") as server:
        report = await checked(server.url)
    assert report.actions_arrive is False and "ignore its actions" in report.problem


async def test_a_random_field_is_no_proof(monkeypatch):
    noise, step = iter(range(10**6)), Game.step
    monkeypatch.setattr(Game, "step", lambda game, move: (next(noise), step(game, "left")[1]))
    async with by_hand(action="raw_bare") as server:
        assert (await checked(server.url)).actions_arrive is None


async def test_an_argument_of_another_name_is_shown_not_to_arrive():
    async with by_hand() as server:
        report = await checked(server.url, task={"task": "hard", "level": 3})
    assert report.arguments_arrive == {"task": True, "level": False}
    assert "the server takes task" in report.notes["arguments_arrive"]


async def test_no_action_is_made_up_for_a_server_that_declares_its_step():
    moves = set()

    async def note(move):
        moves.add(move)

    async with by_hand(action="bare") as server:
        server.before_step = note
        report = await checked(server.url)
    assert (moves, report.actions_arrive) == ({"right"}, None)


def test_the_printed_flags_run(tmp_path):
    (tmp_path / "moves.py").write_text("def right(episode):\n    return {'move': 'right'}\n")
    with Server("tests.support.by_hand:silent_app", health="/openapi.json") as server:
        task = [server.url, "--reset", json.dumps(HARD)]
        shown = rollout("check", *task, "--action", json.dumps(RIGHT))
        flags = shlex.split(shown.stdout.splitlines()[-1])
        policy = ["--policy", "moves:right", "--episodes", 2, "--strict", "--json"]
        played = rollout("run", *task, *flags, *policy, cwd=tmp_path)
    assert "Actions arrive" in shown.stdout and "wire={'action': 'bare'" in shown.stdout
    assert played.returncode == 0 and '"mean_reward": 30' in played.stdout
