"""`group_score=`: a function or a judge that scores a group's episodes against each other."""

import asyncio
import json
import signal

import pytest

import rollout
from rollout import Decision, EndEpisode, Feeder, Judge, Local, Pool, Tree, UsageError
from rollout.store.reader import read_manifest, read_rows
from rollout_transports.errors import TooManyFailures
from tests.support.chat_server import chat_server
from tests.support.processes import until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PRICE = {"input": 1e5, "output": 0}  # a dollar for each request to the stand-in


class Payer:
    """Pays what the second action asks for."""

    def reset(self, seed=0):
        self.moves = 0
        return {}

    def step(self, action: dict):
        self.moves += 1
        return {}, action["ask"] * (self.moves == 2), self.moves == 2


async def asker(episode):
    return {"ask": 100 + episode.sample}


def reverse_ranks(episodes):
    return [sum(other.reward > each.reward for other in episodes) for each in episodes]


def with_an_alarm(episodes):
    signal.alarm(0)
    return reverse_ranks(episodes)


async def awaited(episodes):
    return iter(reverse_ranks(episodes))


def by_ask(body):
    shown = json.loads(body["messages"][-1]["content"])
    scores = {k: (each["steps"][-1]["action"]["ask"] - 100) // 2 for k, each in shown.items()}
    return f"The greedy are best. {json.dumps({'scores': scores})}"


@pytest.fixture
async def pool():
    async with Pool(Local(Payer), size=2) as pool:
        yield pool
        await until(lambda: not pool.stats().leased)
        assert not pool.starts.groups


async def collected(pool, policy=asker, episodes=1, group_size=4, **options):
    options |= {"episodes": episodes, "group_size": group_size}
    async with rollout.collect(pool, policy, **options) as groups:
        return [group async for group in groups], groups.metrics()


async def test_everything_sees_the_final_reward(pool, tmp_path):
    seen = []
    for scorer in (reverse_ranks, awaited, with_an_alarm, f"{__name__}:reverse_ranks"):
        [group], metrics = await collected(
            pool, group_score=scorer, on_episode=lambda e: seen.append(e.reward), out=tmp_path
        )
        assert group.rewards == seen[-4:] == [3, 2, 1, 0]
        assert [each.steps[0].advantage for each in group.episodes] == [1.5, 0.5, -0.5, -1.5]
        assert (metrics["episodes/reward"], metrics["metrics/own_score"]) == (1.5, 101.5)
    assert [(r.reward, r.metrics["own_score"]) for r in read_rows(tmp_path)][:2] == [
        (3, 100),
        (2, 101),
    ]
    assert len(read_manifest(tmp_path).cells) == 3  # one for each rule
    groups, metrics = await collected(pool, group_score=lambda e: [1] * 4, drop_uniform=True)
    assert (groups, metrics["groups/dropped"]) == ([], 1)


async def test_failures_are_not_shown_and_prices_are_paid_once(pool):
    async def policy(episode):
        if episode.sample == 0:
            raise RuntimeError("no")
        if episode.sample == 1:
            raise EndEpisode("no action", Decision(None))
        return {"ask": episode.sample * episode.task["seed"]}

    def plus_ten(episodes):
        assert [each.sample for each in episodes] == [1, 2, 3]
        return [each.reward + 10 for each in episodes]

    options = {"group_score": plus_ten, "first_seed": -1}
    [priced], _ = await collected(pool, policy, forfeit_reward=-5, **options)
    assert priced.rewards == [None, 5, 8, 7]
    [unpriced], _ = await collected(pool, policy, **options)
    assert unpriced.advantages()[1] == unpriced.advantages()[3] < 0


async def test_ranks_do_not_hide_that_the_tasks_are_one(pool):
    async def same(episode):
        return {"ask": 1}

    options = {"episodes": 12, "group_size": 2, "group_score": lambda _: [1, 2]}
    async with rollout.collect(pool, same, **options) as groups:
        assert len([group async for group in groups]) == 12
    assert "identical_tasks" in [each.kind for each in groups.doubts]


async def hanging(episodes):
    await asyncio.Event().wait()


async def test_a_scorer_that_fails_leaves_the_group_unscored(pool):
    for scorer, why in [
        (lambda e: 1 / 0, "ZeroDivisionError"),
        (lambda e: [1, 2, 3], "one number for each"),
        (lambda e: 1, "one number for each"),
        (lambda e: dict.fromkeys(range(4), 1), "one number for each"),
        (lambda e: [1, 2, 3, float("nan")], "no finite number"),
        (hanging, "score_timeout="),
    ]:
        timeout = 0.05 if scorer is hanging else 60
        [group], metrics = await collected(pool, group_score=scorer, score_timeout=timeout)
        assert group.rewards == group.advantages() == [None] * 4
        assert why in group.episodes[3].score_errors["reward"]
        assert (metrics["episodes/failed"], metrics["metrics/own_score"]) == (1, 101.5)
    with pytest.raises(TooManyFailures, match="its group has no score"):
        await collected(pool, episodes=50, group_score=lambda e: [])


async def test_a_judge_ranks_each_group_in_one_shuffled_request(pool, tmp_path):
    async with chat_server(by_ask) as server:
        judge = Judge("m", base_url=server.url, rubric="Greed.", price=PRICE)
        groups, metrics = await collected(
            pool, episodes=12, group_score=judge, tree=Tree([1]), out=tmp_path
        )
    assert [group.rewards for group in groups] == [[0, 0, 1, 1]] * 12
    shown = [body["messages"][-1]["content"] for body in server.bodies]
    assert len(shown) == 12 and not any("sample" in each or "reward" in each for each in shown)
    assert len({json.loads(each)["E1"]["steps"][-1]["action"]["ask"] for each in shown}) > 1
    assert (metrics["episodes/cost"], metrics["tokens/judge_prompt"]) == (1 / 4, 10 / 4)
    rows = list(read_rows(tmp_path))
    [reason] = [row.reasons["group_score"] for row in rows[:4] if row.reasons]
    assert sum(row.cost for row in rows) == 12 and "is sample 3" in reason and "greedy" in reason


async def test_a_judge_must_score_every_label_and_keep_to_max_cost(pool):
    async with chat_server(lambda body: '{"scores": {"E1": 1, "E2": 0}}') as server:
        judge = Judge("m", base_url=server.url, rubric="Greed.", price=PRICE, max_cost=3.5)
        [group], _ = await collected(pool, group_score=judge)
        assert group.rewards == [None] * 4 and group.episodes[0].cost == 1
        with pytest.raises(UsageError, match="max_cost"):
            await collected(pool, episodes=20, group_size=2, group_score=judge)
    assert len(server.bodies) == 1 + 3


@pytest.mark.parametrize(
    ("reply", "scores"),
    [
        ('```json\n{\n  "scores": {"E2": 0.25, "E1": 1}\n}\n```', [0.25, 1]),
        ('Not {"scores": {"E1": 0, "E2": 0}} but **{"E1": 1, "E2": 0.25}**.', [0.25, 1]),
        ('{"scores": {"E1": 1, "E2": 0.25}, "why": {"E1": "right", "E2": "wrong"}}', [0.25, 1]),
        ('{"scores": {"E1": 1, "E2": 2}}', None),
        ('{"scores": [1, 0]}', None),
        ('{"scores": {"E1": 1, "E2": 0, "E3": 0}}', None),
        # A model of 135M parameters wrote these two.
        ('The best episode would be item 2 "2+2", with "5" score.', None),
        ('{"E1": {"q": "2+2", "steps": [{"action": "5"}, {"action": "4"}]}}', None),
    ],
)
async def test_a_messy_verdict_is_read_or_gives_no_score(reply, scores):
    group = [rollout.Episode({}), rollout.Episode({})]
    async with chat_server(lambda body: reply) as server:
        judge = Judge("m", base_url=server.url, rubric="Be right.")
        if scores:
            assert sorted(await judge(group)) == scores
        else:
            with pytest.raises(rollout.RolloutError, match="2 labelled scores"):
                await judge(group)


class Writer(Payer):
    def step(self, action: dict):
        with open("asks.txt", "a") as file:
            file.write(str(action["ask"]))
        return super().step(action)


async def test_a_scorer_reads_each_leafs_own_files(tmp_path, monkeypatch):
    def written(episodes):
        return [int((each.files / "asks.txt").read_text()) for each in episodes]

    monkeypatch.chdir(tmp_path)
    async with Pool(Local(Writer), size=2) as pool:
        [group], _ = await collected(pool, group_score=written, tree=Tree([1]))
    assert group.rewards == [100100, 100101, 102102, 102103]


async def test_groups_hold_no_session_while_judged_and_can_be_put_back(pool):
    judging, release = set(), asyncio.Event()

    async def slow(episodes):
        judging.add(task := asyncio.current_task())
        try:
            await release.wait()
        finally:
            judging.remove(task)
        return reverse_ranks(episodes)

    options = {"group_size": 3, "group_score": slow, "max_staleness": 0}
    async with Feeder(pool, asker, episodes=4, **options) as feeder:
        taking = asyncio.create_task(feeder.take(3))
        await until(lambda: len(judging) == 3 and not pool.stats().leased)
        taking.cancel()
        async with feeder.updating():
            pass
        await until(lambda: not judging)
        release.set()
        groups = await feeder.take(3)
        assert [group.rewards for group in groups] == [[2, 1, 0]] * 3 and feeder.put_back == 3
        release.clear()
        taking = asyncio.create_task(feeder.take(1))
        await until(lambda: judging)
        taking.cancel()
    assert not judging


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_score": reverse_ranks, "group_size": 1}, "raise group_size"),
        ({"group_score": "sum"}, "MODULE:FUNCTION"),
        ({"group_score": 3}, "the type int"),
        ({"tree": [2, 5]}, r"^tree is a Tree, such as rollout.Tree\(at=\[2, 5\]\)"),
        ({"tree": {"at": [2]}}, "^tree is a Tree"),
        ({"group_score": lambda: 0}, "takes only the episodes"),
        ({"group_score": reverse_ranks, "metrics": {"own_score": "last"}}, "another"),
    ],
)
async def test_bad_options_are_refused_before_play(options, message):
    with pytest.raises(UsageError, match=message):
        await collected(Pool("ws://127.0.0.1:1", size=1), **options)
