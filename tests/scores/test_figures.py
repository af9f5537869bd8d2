"""What each kind of episode counts as. A run and its report must agree on every figure."""

import asyncio
import json
import os
import random
import shutil
import statistics
import threading
from functools import partial

import psutil
import pytest

import rollout
from rollout import Episode, Group, report, run
from tests.support import figure_envs as envs
from tests.support import runs
from tests.support.chat_server import chat_server
from tests.support.figure_envs import WIN, wins_or
from tests.support.history import collect_all, seeds
from tests.support.processes import ROOT, Server
from tests.support.run_folders import row, rows_of, write_run

POLICIES = "tests.support.figure_envs"


@pytest.fixture(scope="module")
def known():
    with Server(envs.APP) as server:
        yield server.url


async def both(url, policy, out, **options):
    """The cell of a run, once its report has been seen to say the same."""
    [cell] = (await run(url, policy, out=out, **options)).cells
    [score] = report(out, max_unknown=cell.max_unknown).cells
    assert (score.mean, score.mean_range) == (
        pytest.approx(cell.mean_reward),
        pytest.approx(cell.mean_range),
    )
    for name in "scored", "unknown", "null_rewards", "own_scores", "distinct_starts":
        assert getattr(score, name) == pytest.approx(getattr(cell, name))
    assert score.ok == cell.ok or cell.stopped
    return cell


@pytest.mark.parametrize(
    ("otherwise", "in_100", "mean"),
    [("unpaid", 70, 0.3), ("refused", 70, 0.3), ("refused", 4, 0.96), ("unsendable", 70, 0.3)],
)
async def test_unpaid_episodes_and_refused_actions_are_in_the_mean(
    known, tmp_path, otherwise, in_100, mean
):
    cell = await both(known, partial(wins_or, otherwise=otherwise, in_100=in_100), tmp_path)
    assert (cell.mean_reward, cell.mean_range, cell.ok) == (mean, (mean, mean), True)
    assert (cell.scored, cell.forfeited) == (100, 0 if otherwise == "unpaid" else in_100)


async def test_an_env_that_pays_nothing_has_no_mean_even_beside_a_forfeit(known, tmp_path):
    async def policy(episode):
        return {"done": True} if episode.task_index else {"no_such_field": 1}

    cell = await both(known, policy, tmp_path, episodes=5)
    assert (cell.mean_reward, cell.mean_range, cell.ok) == (None, None, True)


@pytest.mark.parametrize("otherwise", ["raise", "env raises"])
async def test_open_episodes_widen_the_range_and_fail_the_run(known, tmp_path, otherwise):
    policy = partial(wins_or, otherwise=otherwise)
    cell = await both(known, policy, tmp_path)
    assert (cell.mean_reward, cell.mean_range, cell.unknown, cell.ok) == (1, (0.3, 1), 70, False)
    assert ("--penalty" in report(tmp_path).cells[0].problem) == (otherwise == "env raises")
    assert (await both(known, policy, tmp_path, max_unknown=0.7)).ok


async def test_a_penalty_prices_what_it_did_before(known, tmp_path):
    for otherwise in "env raises", "refused":
        policy = partial(wins_or, otherwise=otherwise)
        cell = await both(known, policy, tmp_path / otherwise, penalty=-1)
        assert (cell.mean_range, cell.penalised, cell.ok) == ((-0.4, -0.4), 70, True)


@pytest.mark.parametrize(("in_100", "ok"), [(1, True), (2, False)])
async def test_one_in_a_hundred_may_be_unknown(known, tmp_path, in_100, ok):
    cell = await both(known, partial(wins_or, otherwise="raise", in_100=in_100), tmp_path)
    assert (cell.mean_range, cell.ok) == ((1 - in_100 / 100, 1), ok)


def test_the_command_leads_with_the_range_and_holds_thresholds_to_its_worse_end(known, tmp_path):
    command = ["run", known, "--policy", f"{POLICIES}:raises_in_70", "--out", tmp_path]
    done = runs.rollout(*command)
    assert done.returncode == 1
    assert "0.3 to 1 (70 of 100 unknown)" in done.stdout and "--retry-failed" in done.stderr
    printed = json.loads(runs.rollout(*command, "--json").stdout)
    assert (printed["mean_range"], printed["ok"]) == ([0.3, 1], False)
    shown = runs.rollout("report", tmp_path)
    assert shown.returncode == 1 and "0.300 to 1.000" in shown.stdout
    assert "0.300 to 1.000" in (tmp_path / "report.html").read_text()
    for bound, code in {
        "mean>=0.3": 0,
        "mean>=0.5": 1,
        "mean<0.5": 1,
        "success_rate>50%": 1,
    }.items():
        gate = ["--max-unknown", 1, "--threshold", bound]
        assert runs.rollout("report", tmp_path, "--no-html", *gate).returncode == code, bound
    assert runs.rollout(*command, "--max-unknown", 1, "--threshold", "mean>=0.5").returncode == 1


def test_a_few_refusals_miss_a_threshold(known):
    command = ["run", known, "--policy", f"{POLICIES}:refused_in_4", "--strict"]
    done = runs.rollout(*command, "--threshold", "mean>=0.99")
    assert done.returncode == 1 and "was 0.96" in done.stderr


async def pays_to_play(episode):
    return {"pay": -1.33, "done": len(episode.steps) == 2}


async def test_a_model_that_writes_no_action_is_not_ranked(known, tmp_path):
    def answer(body):
        turn = sum(each["role"] == "assistant" for each in body["messages"])
        action = json.dumps({"pay": -1.33, "done": turn == 2})
        return action if body["model"] == "plays" else "I would rather not."

    async with chat_server(answer) as server:
        policies = {name: {"model": name, "base_url": server.url} for name in ("mute", "plays")}
        sweep = {"episodes": 10, "envs": {"costly": known}, "policies": policies}
        result = await rollout.sweep(sweep, out=tmp_path)
    assert not result.ok and [cell.ok for cell in result.cells] == [False, True]
    scores = report(tmp_path)
    plays, mute = scores.cells
    assert (plays.label, plays.mean) == ("plays", pytest.approx(-3.99))
    assert (mute.mean, mute.ranked, scores.comparisons) == (None, False, [])
    assert "forfeit_reward" in mute.problem


async def test_a_policy_that_quits_what_it_would_lose_does_not_win(known, tmp_path):
    async def plays(episode):
        return WIN if episode.task_index % 2 else {"pay": -5, "done": True}

    async def quits(episode):
        return WIN if episode.task_index % 2 else {"no_such_field": 1}

    sweep = {"episodes": 40, "envs": {"e": known}, "policies": {"plays": plays, "quits": quits}}
    result = await rollout.sweep(sweep, out=tmp_path / "unpriced")
    assert [(it.mean_range, it.ok) for it in result.cells] == [((-2, -2), True), ((-2, 1), False)]
    assert report(tmp_path / "unpriced").comparisons[0].better is None

    result = await rollout.sweep(sweep | {"forfeit_reward": -9}, out=tmp_path / "priced")
    assert result.ok and result.cells[1].mean_range == (-4, -4)
    assert report(tmp_path / "priced").comparisons[0].better == "plays"


@pytest.mark.filterwarnings("ignore:forfeits")
@pytest.mark.parametrize("quit_at", [(0,), (0, 1), (0, 1, 2, 2)])
async def test_a_forfeit_never_has_the_advantage_where_steps_cost(known, quit_at):
    async def policy(episode):
        if episode.sample < len(quit_at) and len(episode.steps) == quit_at[episode.sample]:
            return {"no_such_field": 1}
        return {"pay": -1.33, "done": len(episode.steps) == episode.sample}

    async with (
        rollout.Pool(known, size=4) as pool,
        rollout.collect(pool, policy, seeds(1), group_size=4) as groups,
    ):
        advantages = (await anext(groups)).advantages()
    forfeits, played = advantages[: len(quit_at)], advantages[len(quit_at) :]
    assert max(forfeits) <= min([0, *played])


def test_rewards_that_differ_by_rounding_are_uniform():
    for rewards in [0.1 + 0.2, 0.3], [0.1 + 0.2 - 0.3, 0.0], [1e9, 1e9 + 1e-7]:
        group = Group({}, [Episode({}, outcome="done", reward=each) for each in rewards])
        assert group.uniform and group.advantages() == [0, 0]
    assert not Group({}, [Episode({}, outcome="done", reward=r) for r in (0, 1e-6)]).uniform


async def test_a_limit_that_the_user_did_not_set_gives_no_score(known, tmp_path):
    play = partial(both, f"{known}/long", envs.steps_on, episodes=1)
    cell = await play(tmp_path / "default")
    assert (cell.mean_reward, cell.mean_range, cell.ok) == (None, (0, 1), False)
    assert "--max-steps" in report(tmp_path / "default").cells[0].problem
    assert (await play(tmp_path / "set", max_steps=1000)).mean_range == (0, 0)
    again = await play(tmp_path / "default", max_steps=1200, retry_failed=True)
    assert (again.mean_range, again.ok) == ((1, 1), True)


async def test_retrying_a_policys_own_failures_does_not_raise_its_range(known, tmp_path):
    policy = envs.coin(seed=1)
    first = await both(known, policy, tmp_path)
    same = await both(known, policy, tmp_path, retry_failed=True)  # it sends the same actions
    assert (same.failed, same.mean_range) == (first.failed, first.mean_range)
    for _ in range(4):
        cell = await both(known, policy, tmp_path, retry_failed=True, resume="off")
    assert (cell.mean_reward, cell.mean_range, cell.ok) == (1, first.mean_range, False)
    assert cell.failed < 10 and cell.mean_range[0] <= 0.5


async def test_a_retry_that_is_interrupted_is_still_a_second_try(known, tmp_path):
    policy = envs.coin(seed=1)
    first = await both(known, policy, tmp_path)
    kept = runs.stored(tmp_path).splitlines(keepends=True)
    await run(known, policy, out=tmp_path, retry_failed=True, resume="off")
    (tmp_path / "episodes.jsonl").write_bytes(b"".join(it for it in kept if b'"done",' in it))
    assert (await both(known, policy, tmp_path, resume="off")).mean_range == first.mean_range


async def test_a_retry_after_a_providers_outage_is_no_second_try(known, tmp_path):
    from aiohttp import web

    down = [True]

    def answer(body):
        is_odd = json.loads(body["messages"][-1]["content"])["question"] % 2
        return web.Response(status=503) if down and is_odd else json.dumps(WIN)

    async with chat_server(answer) as server:
        model = {"model": "m", "base_url": server.url, "retry": rollout.RetryPolicy(attempts=1)}
        assert (await both(known, model, tmp_path, episodes=10)).mean_range == (0.5, 1)
        down.clear()
        cell = await both(known, model, tmp_path, episodes=10, retry_failed=True)
    assert (cell.mean_range, cell.ok, cell.doubts) == ((1, 1), True, [])


async def test_restarts_that_favour_short_wins_are_unknown(url, tmp_path):
    options = {"episodes": 150, "chaos": 0.04, "reset": {"run": str(tmp_path)}}
    cell = await both(f"{url}/fated", envs.steps_on, tmp_path, **options)
    first_tries = [it for it in runs.rows(tmp_path) if not it.get("redrawn")]
    assert first_tries and all(it["reward"] == (it["task"]["seed"] % 2 == 0) for it in first_tries)
    low, high = cell.mean_range
    assert low < 0.5 < high and cell.mean_reward > 0.55 and not cell.ok


async def test_a_null_among_numbers_is_counted_and_shown(known, tmp_path):
    async def policy(episode):
        return {"pay": [1, "NaN", 1][len(episode.steps)], "done": len(episode.steps) == 2}

    cell = await both(known, policy, tmp_path, episodes=4)
    assert (cell.mean_reward, cell.null_rewards) == (2, 4)
    assert "null rewards: 4 steps" in runs.rollout("report", tmp_path, "--no-html").stdout


@pytest.mark.parametrize("path", ["observation.episode_score", "state.final_score"])
async def test_an_envs_own_score_is_shown_beside_the_sum(known, tmp_path, path):
    options = {"episodes": 40, "concurrency": 4, "reset": {"place": path.partition(".")[0]}}
    cell = await both(f"{known}/graded", envs.steps_on, tmp_path, **options)
    assert (cell.mean_reward, cell.own_scores) == (-1.8, {path: pytest.approx(0.283)})
    assert b"kept out of rows" not in runs.stored(tmp_path)
    shown = runs.rollout("report", tmp_path, "--no-html").stdout
    assert all(each in shown for each in ("sum of the steps' rewards", "-1.800", "0.283", path))
    [cell] = (await run(f"{known}/graded", envs.steps_on, score=path, **options)).cells
    assert (cell.mean_reward, cell.own_scores) == (0.283, {})


async def win(episode):
    return WIN


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_a_scorer_that_never_returns_leaves_its_episode_open(known, tmp_path, kind):
    release = threading.Event()

    def plain(episode):
        return episode.task_index or release.wait()

    async def awaited(episode):
        return episode.task_index or await asyncio.Event().wait()

    score = plain if kind == "plain" else awaited
    cell = await both(known, win, tmp_path, episodes=2, score=score, score_timeout=1)
    release.set()
    assert (cell.mean_range, cell.ok) == ((0.5, 1), False)
    assert "--score-timeout" in cell.errors["unscored"]


async def test_a_scorer_with_an_alarm_gives_its_true_scores_and_leaves_no_process(known):
    before = psutil.Process().children()
    async with rollout.Pool(known, size=4) as pool:
        episodes = await collect_all(pool, seeds(6), win, score=envs.with_an_alarm)
    assert {it.task_index: it.reward for it in episodes} == dict(enumerate([1, 0, 1, 0, 1, 0]))
    assert psutil.Process().children() == before


def test_an_async_scorer_with_an_alarm_does_so_off_the_main_thread(known):
    async def score(episode):
        await asyncio.sleep(0)
        return envs.with_an_alarm(episode)

    with (
        rollout.SyncPool(known, size=2) as pool,
        rollout.SyncFeeder(pool, win, seeds(3), score=score) as feeder,
    ):
        assert sorted(group.rewards for group in feeder.take(3)) == [[0], [1], [1]]


@pytest.mark.parametrize(("fate", "words"), [("raise", "KeyError"), ("die", "process died")])
async def test_a_forked_scorer_that_fails_gives_no_score(known, fate, words):
    def score(episode):
        envs.with_an_alarm(episode)
        return {}["answer"] if fate == "raise" else os._exit(1) if os.getpid() != ours else 0

    ours = os.getpid()
    [cell] = (await run(known, win, episodes=2, score=score)).cells
    assert cell.mean_reward is None and words in cell.errors["unscored"]


def test_a_verdict_needs_the_lead_at_the_unfavourable_end(tmp_path):
    def verdict(name, a, b):
        [pair] = report(write_run(tmp_path / name, rows_of("a", a) + rows_of("b", b))).comparisons
        return pair.better, pair.withheld

    poor = [[0.5]] * 20 + [[0.4]] * 20
    assert verdict("few", [[1]] * 38 + [[None]] * 2, poor) == ("a", None)
    better, withheld = verdict("many", [[1]] * 12 + [[None]] * 28, poor)
    assert better is None and "unknown episodes of a" in withheld
    assert [cell.label for cell in report(tmp_path / "many").cells] == ["b", "a"]


def test_rows_of_the_release_are_reported_by_the_same_rules(tmp_path):
    def mean_range(name, lines, **settings):
        folder = write_run(tmp_path / name, lines, a={"settings": settings, "samples": 1})
        return report(folder).cells[0].mean_range

    won = row("a", 0, 0, 1.0)
    assert mean_range("unpaid", [won, row("a", 1, 0, None, outcome="done")]) == (0.5, 0.5)
    assert mean_range("restarted", [won, row("a", 1, 0, 1.0, attempts=2)]) == (0.5, 1)
    long = row("a", 1, 0, 0.0, outcome="truncated", steps=[{"reward": 0}] * 1000)
    assert mean_range("cut", [won, long], max_steps=1000) == (0.5, 1)
    mute = row("a", 1, 0, 0.0, outcome="truncated", steps=[], last_decision={}, bonus=0.0)
    assert mean_range("forfeit", [row("a", 0, 0, -4.0), mute], model="m") == (-4, -1.5)

    folder = write_run(tmp_path / "retried", [won, row("a", 1, 0, 1.0)])
    (folder / "retried.jsonl").write_text(json.dumps(row("a", 1, 0, None, outcome="env_error")))
    assert report(folder).cells[0].mean_range == (0.5, 1)


def test_a_report_changes_no_stored_byte(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/format1", tmp_path / "old")
    before = runs.stored(folder)
    scores = report(folder)
    assert sum(cell.episodes for cell in scores.cells) == before.count(b"\n")
    assert all(cell.mean_range or not cell.scored for cell in scores.cells)
    assert runs.stored(folder) == before


def failing(draw, tasks, how, share):
    """A policy and a scorer that fail more often the better, or the worse, a task would score."""
    on_wins = draw.random() < 0.5

    def fails(episode, way):
        score = tasks[episode.task_index]["score"]
        return way in how and draw.random() < share * (score if on_wins else 1 - score)

    async def policy(episode):
        if fails(episode, "policy"):
            raise RuntimeError("the policy broke")
        return {"fault": "raise"} if fails(episode, "env") else {}

    async def score(episode):
        return 1 / (not fails(episode, "scorer")) * (episode.reward or 0)

    return policy, score if "scorer" in how else None


@pytest.mark.parametrize("seed", range(24))
async def test_every_range_holds_the_true_mean_and_a_healthy_run_has_none(known, tmp_path, seed):
    draw, healthy = random.Random(seed), seed % 4 == 0
    scores = [draw.choice([0, 1, draw.random()]) for _ in range(draw.randrange(20, 60))]
    shape = {"sparse": draw.random() < 0.5, "steady": healthy or draw.random() < 0.5}
    tasks = [{"score": score, "seed": n, **shape} for n, score in enumerate(scores)]
    how = [] if healthy else draw.sample(["policy", "env", "scorer", "cuts"], draw.randint(1, 4))
    policy, score = failing(draw, tasks, how, share=draw.choice([0.05, 0.3, 0.9]))
    options = {"tasks": tasks, "score": score, "samples": draw.choice([1, 2])}
    options["chaos"] = 0.05 * ("cuts" in how)
    truth = statistics.fmean(scores)
    for retry in range(1 + draw.randrange(3)):
        cell = await both(f"{known}/known", policy, tmp_path, retry_failed=retry > 0, **options)
        low, high = cell.mean_range
        assert low - 1e-9 <= truth <= high + 1e-9
        assert not cell.ok or high - low <= 0.01 + 1e-9
        if healthy:
            assert (cell.ok, low, cell.doubts) == (True, high, [])
