"""What is read from a training record whose groups are trees, or were scored against each other."""

import asyncio
import csv
import json
import secrets
import statistics

import pytest

import rollout
from rollout import Local, Pool, Tree
from rollout.reports.export import Export
from rollout.store.reader import read_rows
from tests.support.chat_server import chat_server
from tests.support.tree_envs import LENGTH, UP, Cliff, climber, true_value

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TOP = UP**LENGTH


async def record(out, policy=climber, env=Cliff, **options):
    pool = Pool(Local(env, max_sessions=1), size=1, resume="replay", reuse=True)
    async with pool, rollout.collect(pool, policy, out=out, **options) as groups:
        return [group async for group in groups], groups


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    out = tmp_path_factory.mktemp("trees")
    metrics = {"height": "observation.height", "paid": "sum"}
    asyncio.run(record(out, episodes=100, group_size=16, tree=Tree([1, 2, 3]), metrics=metrics))
    return out


def test_a_report_gives_the_policys_figures_where_a_mean_of_leaves_does_not(trees, tmp_path):
    report, rows, true = (
        rollout.report(trees, k=[1, 2, 4]),
        list(read_rows(trees)),
        true_value(0, 0),
    )
    [cell], [curve] = report.cells, report.curves
    assert statistics.fmean(row.reward for row in rows) > true + 0.08
    assert cell.interval[0] < true < cell.interval[1] < true + 0.08
    assert cell.mean_range == pytest.approx((cell.mean, cell.mean))
    assert cell.metrics["paid"] == pytest.approx(cell.mean)
    means, weights = zip(*((each.mean, each.weight) for each in curve.points), strict=True)
    assert statistics.fmean(means, weights) == pytest.approx(cell.mean)
    assert cell.success_rate == pytest.approx(TOP, abs=0.03)
    # Only the first and the third move can end an episode early.
    steps = 1 + UP * 2 + UP * (1 - (1 - UP) ** 2)
    assert cell.mean_steps == pytest.approx(steps, abs=0.2)
    assert statistics.fmean(len(row.steps) for row in rows) > steps + 0.5
    assert cell.pass_at == pytest.approx({1: cell.success_rate, 2: 1 - (1 - TOP) ** 2}, abs=0.08)
    assert any("only the roots" in note for note in report.notes)
    report.write_html(tmp_path / "page.html")
    report.write_episodes_csv(tmp_path / "episodes.csv")
    lines = list(csv.DictReader((tmp_path / "episodes.csv").read_text().splitlines()))
    rewards, weights = ([float(each[name]) for each in lines] for name in ("reward", "weight"))
    assert statistics.fmean(rewards, weights) == pytest.approx(cell.mean)


async def test_an_unknown_leaf_widens_the_range_by_its_weight(tmp_path):
    async def policy(episode):
        return {"by": -1 if episode.sample else 1 / 0}

    await record(tmp_path, policy, episodes=1, group_size=8, tree=Tree([1, 2]))
    [cell] = rollout.report(tmp_path, max_unknown=0.2).cells
    assert (cell.unknown, cell.mean, cell.mean_range, cell.ok) == (1, 0, (0, 0.5), False)


class Ticketed(Cliff):
    """Shows its seed, and an id that is no part of the problem."""

    def reset(self, seed=0):
        return super().reset() | {"seed": seed, "ticket": f"a1{secrets.token_hex(8)}"}


async def test_shared_steps_are_no_evidence_for_a_doubt(tmp_path):
    async def policy(episode):
        return {"by": 1}

    options = {"episodes": 8, "group_size": 8, "tree": Tree([1], width=4), "out": tmp_path}
    async with (
        Pool(Local(Ticketed), size=4) as pool,
        rollout.collect(pool, policy, **options) as groups,
    ):
        assert len([group async for group in groups]) == 8
    [cell] = rollout.report(tmp_path).cells
    assert (groups.doubts, cell.doubts, cell.distinct_starts) == ([], [], 8)


def upside_down(episode):
    return None if episode.sample == 0 else -episode.reward


@pytest.mark.parametrize("options", [{"tree": Tree([1, 2])}, {"credit": "states"}])
async def test_a_rescore_gives_the_advantages_that_play_would_have(tmp_path, options):
    options = options | {"episodes": 6, "group_size": 4}
    await record(tmp_path / "old", **options)
    await record(tmp_path / "played", score=upside_down, **options)

    def credit(name):
        rows = sorted(read_rows(tmp_path / name), key=lambda row: (row.task_index, row.sample))
        return [
            (r.trained_from, r.last_advantage, [step.get("advantage") for step in r.steps])
            for r in rows
        ]

    for _ in range(2):  # the second finishes one that was killed in the middle of a group
        await rollout.rescore(tmp_path / "old", out=tmp_path / "new", score=upside_down)
        assert credit("new") == credit("played") != credit("old")
        lines = (stored := tmp_path / "new/episodes.jsonl").read_text().splitlines(keepends=True)
        stored.write_text("".join(lines[:-2]))


async def test_finishing_a_rescore_pays_only_for_the_scores_that_failed(tmp_path):
    calls = []

    def flaky(episode):
        calls.append(episode.sample)
        return 1 / 0 if calls == [0, 1] else episode.sample

    await record(tmp_path / "old", episodes=1, group_size=4)
    for _ in range(2):
        await rollout.rescore(tmp_path / "old", out=tmp_path / "new", score=lambda e: flaky(e))
    assert calls == [0, 1, 2, 3, 1]
    assert [row.last_advantage for row in read_rows(tmp_path / "new")] == [-1.5, -0.5, 0.5, 1.5]


@pytest.mark.parametrize("min_score", [None, 1])
@pytest.mark.parametrize("history", [None, 1])
async def test_each_turn_of_a_tree_is_exported_for_training_once(tmp_path, min_score, history):
    def answer(body):
        return f'{secrets.token_hex(8)} {{"by": 1}}'

    async with chat_server(answer) as server:
        policy = rollout.ModelPolicy("m", base_url=server.url, history=history, system="Climb.")
        options = {"episodes": 2, "group_size": 4, "tree": Tree([1, 3])}
        groups, _ = await record(tmp_path, policy, score=lambda e: e.sample % 2, **options)
    Export([tmp_path], min_score).write_chats(tmp_path / "chats.jsonl")
    chats = list(map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines()))
    said = [each for chat in chats for each in chat["messages"] if each["role"] == "assistant"]
    trained = [each["content"] for each in said if each.get("weight") != 0]
    kept = [each for group in groups for each in group.episodes if each.reward >= (min_score or 0)]
    assert sorted(trained) == sorted({turn.text for each in kept for turn in each.turns})
    completions = [each for chat in chats for each in chat["completion"]]
    assert [each["content"] for each in completions if each["role"] == "assistant"] == trained
    assert all(chat["prompt"] + chat["completion"] == chat["messages"] for chat in chats)


async def test_chats_without_a_tree_are_exported_plain(tmp_path):
    async with chat_server(lambda _: '{"by": 1}') as server:
        policy = rollout.ModelPolicy("m", base_url=server.url, history=2, system="Climb.")
        await record(tmp_path, policy, episodes=1, group_size=2)
    Export([tmp_path], None).write_chats(path := tmp_path / "chats.jsonl")
    assert '"weight"' not in path.read_text() and '"prompt"' not in path.read_text()


async def test_ranks_are_not_reported_as_progress(tmp_path):
    async def learner(episode):
        return {"by": 1 if episode.task_index else -1}

    await record(tmp_path, learner, episodes=2, group_size=2, group_score=lambda _: [0, 1])
    report = rollout.report(tmp_path)
    [cell], [curve] = report.cells, report.curves
    assert (curve.metric, [each.mean for each in curve.points]) == ("own_score", [0, 1])
    assert (cell.mean, cell.ranked, cell.pass_at) == (0.5, False, {1: 0.5, 2: 0.5})
    assert any("group_score" in note for note in report.notes)
    await record(
        tmp_path / "unpaid", learner, episodes=1, group_size=2, group_score=lambda _: [0, 1]
    )
    assert rollout.report(tmp_path / "unpaid").cells[0].success_rate is None
    await rollout.rescore(tmp_path, out=tmp_path / "new", score="sum")
    assert rollout.report(tmp_path / "new").cells[0].ranked
