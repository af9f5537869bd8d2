"""Tokens, requests and dollars are counted once, or are said to be unknown."""

import asyncio
import copy
import csv
import dataclasses
import itertools
import json
import pickle
import shutil
import signal
from functools import partial

import anyio
import pytest
from aiohttp import web

import rollout
from rollout import UsageError
from tests.support import runs
from tests.support.billing import CALL, PRICE, USAGE, billing, counts, idle, play, reply
from tests.support.chat_server import chat_server, completion
from tests.support.history import collect_all
from tests.support.processes import ROOT, until
from tests.support.runs import rows
from tests.support.scripted import observation, scripted

pytestmark = pytest.mark.anyio
approx = partial(pytest.approx, rel=1e-9)
QUICKLY = {"deadline": 30, "backoff": 0.01}


@pytest.mark.parametrize(
    ("price", "message"),
    [
        (3, "such as"),
        ({}, "has no input"),
        ({"input": 1}, "has no output"),
        ({"input": 1, "output": 2, "prompt": 1}, "unknown key 'prompt'"),
        *(({"input": 1, "output": it}, "price of output is") for it in (-1, "2", True, None)),
        ({"input": 1, "output": 2, "cached": float("nan")}, "price of cached is nan"),
    ],
)
def test_a_bad_price_is_refused(price, message):
    with pytest.raises(UsageError, match=message):
        rollout.ModelPolicy("m", base_url="http://127.0.0.1:9/v1", price=price)


def test_cached_tokens_cost_as_input_by_default_and_a_bound_needs_a_price():
    make = partial(rollout.ModelPolicy, "m", base_url="http://127.0.0.1:9/v1")
    assert make(price={"input": 2, "output": 0}).options.price["cached"] == 2
    with pytest.raises(UsageError, match="give a price"):
        make(max_cost=1)


async def test_a_model_and_its_judges_are_counted_stored_and_reported(tmp_path):
    async with billing() as server:
        scores = {"score": server.judge(), "metrics": {"style": server.judge()}}
        result = await play(server.model(), out=tmp_path / "run", **scores)
    for episode in result.played:
        assert (episode.usage, episode.judge_usage) == (counts(2), counts(2))
        assert episode.reasons == dict.fromkeys(["reward", "style"], 'Good. {"score": 1}')
        assert episode.cost == approx(4 * CALL)
    report = rollout.report(tmp_path / "run")
    for cell in result.cells[0], report.cells[0]:
        assert (cell.usage, cell.judge_usage) == (counts(8), counts(8))
        assert cell.requests == {"sent": 8, "retried": 0, "rate_limited": 0}
        assert cell.cost == approx(len(server.bodies) * CALL)
    assert result.cost == result.spent == report.cost == approx(16 * CALL)
    report.write_csv(tmp_path / "cells.csv")
    report.write_episodes_csv(tmp_path / "episodes.csv")
    for name, calls in ("cells", 8), ("episodes", 2):
        line = next(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        assert float(line["cost"]) == approx(2 * calls * CALL)
        assert (line["requests.sent"], line["judge_usage.cached"]) == (f"{calls}", f"{20 * calls}")
    report.write_html(page := tmp_path / "page.html")
    assert "480 in (160 cached), 48 out (32 reasoning)" in page.read_text()


async def test_cached_and_reasoning_tokens_are_not_counted_twice_in_run_tokens():
    async with billing() as server:
        result = await play(server.model(run_tokens=66 * 7 + 1), concurrency=1)
    assert (result.ok, len(server.bodies)) == (True, 8)


async def test_retries_and_earlier_attempts_are_counted(tmp_path):
    broken_off = completion("", choice={"finish_reason": "error"}, usage=USAGE)
    first, steps = iter([web.Response(status=429), broken_off]), itertools.count()

    async def lose_the_first(socket, action):
        if next(steps) == 0:
            return await socket.close()
        await socket.send(observation(done=True))

    async with (
        billing(lambda body: next(first, None) or reply(body)) as server,
        scripted(lose_the_first) as env,
    ):
        policy = server.model(retry=QUICKLY, instructions="Act.")
        result = await play(
            policy, 1, env=env.url, adapter=rollout.Adapter(replayable=False), out=tmp_path
        )
    [episode], [row] = result.played, rows(tmp_path)
    assert episode.attempts == 2
    assert episode.requests == row["requests"] == {"sent": 4, "retried": 2, "rate_limited": 1}
    assert episode.cost == row["cost"] == approx(3 * CALL)


@pytest.mark.parametrize(
    "unknown",
    ["model's price", "judge's price", "usage", "lost reply", "gateway timeout", "broken off"],
)
async def test_a_cost_with_an_unknown_part_is_unknown(unknown, tmp_path):
    faults = {"usage": [completion('{"wait_seconds": 0}', usage=None)], "lost reply": [None]}
    faults["gateway timeout"] = [web.Response(status=504)]
    faults["broken off"] = [completion("Half", choice={"finish_reason": "error"}, usage=None)]
    first = iter(faults.get(unknown, []))
    async with billing(lambda body: next(first, reply(body))) as server:
        model = server.model(price=None if unknown == "model's price" else PRICE, retry=QUICKLY)
        judge = server.judge(price=None if unknown == "judge's price" else PRICE)
        result = await play(model, 2, score=judge, out=tmp_path, concurrency=1)
    assert result.played[0].cost is None
    [stored] = (report := rollout.report(tmp_path)).cells
    assert result.cost is result.cells[0].cost is stored.cost is report.cost is None
    assert stored.known_cost == (approx(3 * CALL) if unknown in faults else None)
    assert "counts as spent" in report.notes[-1]


async def test_a_function_costs_what_its_judge_does_unless_it_reports_tokens():
    async def reporting(episode):
        return rollout.Decision({}, info={"usage": {"prompt": 1, "completion": 1}})

    async with billing() as server:
        assert (await play(idle)).cost is None
        assert (await play(idle, score=server.judge())).cost == approx(4 * CALL)
        assert (await play(reporting, score=server.judge())).cost is None


async def test_a_priced_episode_that_sent_no_request_is_free(tmp_path):
    tasks = [{"seed": [1]}]  # so the reset fails
    async with billing() as server:
        played = []
        options = {"tasks": tasks, "on_episode": played.append, "out": tmp_path}
        result = await rollout.run("builtin:guess", server.model(), max_steps=1, **options)
    assert not server.bodies
    assert played[0].cost == result.cost == rollout.report(tmp_path).cost == 0


async def test_a_free_model_needs_no_usage():
    async with billing(lambda body: completion('{"wait_seconds": 0}', usage=None)) as server:
        result = await play(server.model(price={"input": 0, "output": 0}, max_cost=1))
    assert (result.ok, result.cost) == (True, 0)


async def test_copies_keep_the_figures_and_give_no_wrong_cost(tmp_path):
    async def on_a_copy(episode):
        return await model(copy.deepcopy(episode))

    async with billing() as server:
        result = await play(server.model(), 1, out=tmp_path)
        [episode] = result.played
        assert (
            dataclasses.asdict(episode)["cost"] == copy.deepcopy(result).spent == approx(2 * CALL)
        )
        for each in copy.deepcopy(episode), pickle.loads(pickle.dumps(episode)):
            assert (each, each.timing) == (episode, episode.timing)
            await server.judge()(each)
            assert each.cost == approx(3 * CALL)
        await server.judge()(replaced := dataclasses.replace(episode))
        assert replaced.cost is None
        model = server.model(instructions="Act.")
        async with model:
            result = await play(on_a_copy, 1, 1, score=server.judge())
    assert result.played[0].error is None
    assert (result.cost, result.spent) == (None, approx(2 * CALL))


async def test_an_unreadable_verdict_is_counted_and_kept(tmp_path):
    async with billing(lambda body: completion("No idea.", usage=USAGE)) as server:
        result = await play(idle, 1, score=server.judge(), out=tmp_path)
    [row] = rows(tmp_path)
    assert (row["reward"], row["reasons"]) == (None, {"reward": "No idea."})
    assert (result.cost, result.cells[0].judge_usage) == (approx(CALL), counts(1))


@pytest.mark.parametrize("where", ["on the loop", "on a thread", "in a fork"])
async def test_a_judge_that_a_scorer_calls_is_counted_under_that_score(where):
    async def twice(episode):
        return await judge(episode) + await judge(copy.deepcopy(episode))

    def blocking(episode):
        if where == "in a fork":
            signal.alarm(0)
        return asyncio.run(twice(episode))

    async with billing() as server:
        judge = server.judge()
        result = await play(idle, 2, metrics={"two": twice if where == "on the loop" else blocking})
    for episode in result.played:
        assert (episode.metrics, episode.judge_usage) == ({"two": 2}, counts(2))
        assert episode.reasons["two"].count("Good.") == 2
    assert result.cost == result.spent == approx(4 * CALL)


async def test_a_judge_that_a_policy_calls_is_counted_too():
    async def consulting(episode):
        return {"wait_seconds": 1 - await judge(episode)}

    async with billing() as server:
        judge = server.judge()
        assert (await play(consulting, 1, score=judge)).cost == approx(3 * CALL)


async def test_collect_counts_in_its_episodes_metrics_and_record(tmp_path):
    async with billing() as server, rollout.Pool("builtin:wait", size=2) as pool:
        options = {"score": server.judge(), "out": tmp_path}
        async with rollout.collect(pool, server.model(), [{"steps": 2}] * 3, **options) as groups:
            costs = [group.episodes[0].cost async for group in groups]
            metrics = groups.metrics()
    assert costs == [row["cost"] for row in rows(tmp_path)] == approx([3 * CALL] * 3)
    assert metrics["episodes/cost"] == approx(3 * CALL)
    assert (metrics["requests/sent"], metrics["tokens/judge_prompt"]) == (2, 60)
    assert metrics["timing/scoring"] > 0


async def test_a_rescore_keeps_the_judges_that_it_leaves_and_replaces_the_others(tmp_path):
    async with billing() as server:
        await play(server.model(), score=server.judge(), out=tmp_path / "0")
        changes = [{"score": server.judge()}, {"metrics": {"m": server.judge()}}, {"score": "max"}]
        for at, (change, judges) in enumerate(zip(changes, (1, 2, 1), strict=True)):
            result = await rollout.rescore(tmp_path / f"{at}", out=tmp_path / f"{at + 1}", **change)
            assert result.cells[0].judge_usage == counts(4 * judges)
            assert result.cost == approx(4 * (2 + judges) * CALL)
    assert list(rows(tmp_path / "3")[0]["reasons"]) == ["m"]
    assert rollout.report(tmp_path / "3").cells[0].timing == approx(
        rollout.report(tmp_path / "0").cells[0].timing
    )


async def test_a_rescore_is_held_to_its_judges_bound_and_goes_on(tmp_path):
    async with billing() as server:
        await play(idle, 10, out=tmp_path / "run")
        rescore = partial(rollout.rescore, tmp_path / "run", out=tmp_path / "new")
        with pytest.raises(UsageError, match="higher"):
            await rescore(score=server.judge(max_cost=4.5 * CALL))
        assert len(server.bodies) == len(rows(tmp_path / "new")) == 4
        result = await rescore(score=server.judge(max_cost=1))
    assert result.cost == result.spent == approx(10 * CALL)


@pytest.mark.slow
async def test_max_cost_buys_whole_episodes_across_resumes_with_256_sessions(tmp_path):
    async with billing(latency=0.002) as server:

        async def play_up_to(calls):
            model = server.model(max_cost=calls * CALL)
            return await play(model, 400, score=server.judge(), concurrency=256, out=tmp_path)

        for calls, finished in (100, 33), (100, 33), (1000, 333):
            [cell] = (result := await play_up_to(calls)).cells
            assert (cell.finished, len(server.bodies)) == (finished, 3 * finished)
            assert not result.ok
            assert "same directory with a higher" in cell.stopped
        assert [row["task_index"] for row in rows(tmp_path)] == list(range(333))
        assert (await play_up_to(1201)).ok


async def test_requests_are_held_back_when_episodes_turn_out_to_cost_more(tmp_path):
    tasks = [{"steps": 1}] * 10 + [{"steps": 50}] * 256
    async with billing(latency=0.01) as server:
        model = server.model(max_cost=600.5 * CALL)
        result = await rollout.run(
            "builtin:wait", model, tasks=tasks, concurrency=256, out=tmp_path
        )
    assert 599 <= len(server.bodies) <= 600
    assert "may favour short ones" in result.cells[0].stopped
    assert (result.spent, result.cost) == approx((len(server.bodies) * CALL, 10 * CALL))
    assert "In all, $6.1" in rollout.report(tmp_path).notes[-1]


async def test_a_generous_bound_does_not_keep_episodes_from_playing_together():
    async def once_all_have_asked(body):
        if len(server.bodies) > 1:
            await until(lambda: len(server.bodies) > 16)
        return reply(body)

    async with chat_server(once_all_have_asked) as server:
        model = rollout.ModelPolicy("m", base_url=server.url, price=PRICE, max_cost=1e4)
        result = await play(model, 16, concurrency=16)
    assert result.cells[0].requests == {"sent": 32, "retried": 0, "rate_limited": 0}


async def test_one_bound_holds_all_the_cells_of_a_sweep(tmp_path):
    async with billing() as server:
        table = {"model": "m", "base_url": server.url, "price": PRICE}
        result = await rollout.sweep(
            {
                "envs": {"wait": {"url": "builtin:wait"}},
                "policies": {"a": table | {"max_cost": 21 * CALL}, "b": table},
                "tasks": [{"seed": n, "steps": 2} for n in range(20)],
            },
            out=tmp_path,
        )
    assert len(server.bodies) == 20
    assert all(cell.finished and cell.stopped for cell in result.cells)


@pytest.mark.parametrize("hidden", [False, True])
async def test_a_judge_alone_can_bound_a_run(hidden):
    async def through_a_function(episode):
        return await judge(episode)

    async with billing() as server:
        judge = server.judge(max_cost=5.5 * CALL)
        result = await play(idle, 50, score=through_a_function if hidden else judge)
    assert (len(server.bodies), result.ok) == (5, False)


async def test_a_bound_holds_in_collect():
    async with billing() as server, rollout.Pool("builtin:wait", size=8) as pool:
        with pytest.raises(UsageError, match="allowed is spent"):
            await collect_all(pool, [{"steps": 2}] * 50, server.model(max_cost=11 * CALL))
    assert len(server.bodies) == 10


async def test_a_bound_counts_what_a_directory_or_a_checkpoint_has_spent(tmp_path):
    tasks = [{"steps": 1}] * 50
    async with billing() as server, rollout.Pool("builtin:wait", size=1) as pool:
        model = server.model(max_cost=10.5 * CALL)
        for _ in range(3):
            with pytest.raises(UsageError, match="allowed is spent"):
                await collect_all(pool, tasks, model, out=tmp_path)
        assert len(server.bodies) == 11  # nothing is known of a job's first request
        async with rollout.Feeder(pool, model, tasks[:4]) as feeder:
            await feeder.take(4)
            state = json.loads(json.dumps(feeder.state_dict()))
        server.bodies.clear()
        with pytest.raises(UsageError, match="allowed is spent"):
            async with rollout.Feeder(pool, model, tasks) as feeder:
                feeder.load_state_dict(state)
                await feeder.take(20)
    assert 0 < len(server.bodies) <= 6


async def test_a_first_episode_that_hangs_does_not_hold_up_a_bounded_run(monkeypatch):
    monkeypatch.setattr("rollout.episodes.spending._WAIT_FOR_FIRST_COST", 0.05)

    async def first_waits_for_the_others(episode):
        await until(lambda: episode.task_index or len(server.bodies) == 3)
        return {}

    async with billing() as server:
        result = await play(first_waits_for_the_others, score=server.judge(max_cost=100))
    assert [each.outcome for each in result.played] == ["done"] * 4


async def test_a_server_that_gives_no_usage_stops_a_bounded_run():
    async with billing(lambda body: completion('{"wait_seconds": 0}', usage=None)) as server:
        result = await play(server.model(max_cost=100), 300)
    assert len(server.bodies) == 1
    assert "did not say how many tokens" in result.cells[0].stopped


async def test_replaced_rows_and_another_price_leave_each_figure_right(tmp_path):
    first = iter([completion("No idea.", usage=USAGE)])
    async with billing(lambda body: next(first, None) or reply(body)) as server:
        await play(idle, 2, score=server.judge(), out=tmp_path)
        doubled = server.judge(price={name: 2 * each for name, each in PRICE.items()})
        result = await play(idle, 2, score=doubled, out=tmp_path, retry_failed=True)
    assert (result.cost, result.spent) == approx((3 * CALL, 4 * CALL))


@pytest.mark.slow
async def test_what_a_killed_run_spent_counts_and_the_command_shows_it(tmp_path):
    stuck = anyio.Event()

    async def third_hangs(body):
        if len(server.bodies) == 3:
            await stuck.wait()
        await anyio.sleep(0.7 * stuck.is_set())  # so that it runs long enough to have a limit
        return reply(body)

    async with chat_server(third_hangs) as server:
        command = ["run", "builtin:wait", "--model", "m", "--base-url", server.url, "--episodes", 2]
        command += ["--price", json.dumps(PRICE), "--max-cost", 7.9 * CALL, "--max-steps", 3]
        command += ["--concurrency", 1, "--out", tmp_path]
        with runs.started(*command):
            await until(lambda: len(server.bodies) == 3)
        stuck.set()
        done = await anyio.to_thread.run_sync(partial(runs.rollout, *command))
    assert (done.returncode, len(rows(tmp_path)), len(server.bodies)) == (1, 1, 6)
    assert 6 * CALL <= float((tmp_path / "spent.json").read_text()) < 7 * CALL
    said = " ".join((done.stdout + done.stderr).split())
    for text in (
        "cost $0.0306",
        "3 sent, 0 retried",
        "counts as spent",
        "--max-cost",
        "limited by",
    ):
        assert text in said


async def test_a_released_directory_has_unknown_figures_even_once_resumed(tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/released/default", tmp_path / "old")
    [before] = rollout.report(old).cells
    [after] = (await rollout.run(episodes=3, max_steps=2, out=old)).cells
    for cell in before, after:
        assert cell.cost is cell.timing is cell.requests is cell.judge_usage is None
    assert before.limited_by is None
