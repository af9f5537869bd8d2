"""`tree`, `credit` and `group_score` in real trl trainers, checked on what the loss is given."""

import itertools
import math
import random
from collections import Counter
from dataclasses import replace
from statistics import fmean, pstdev, stdev

import pytest
import torch

from rollout import Tree, UsageError
from rollout.store.reader import read_rows
from rollout.store.rows import to_episode
from rollout.trainers.trl import RolloutLoop, Rollouts, ToolEnvs
from tests.support.cue import ADAPTER, APP
from tests.support.history import seeds
from tests.support.processes import Server
from tests.support.side_calls import ask, user
from tests.support.trl_async import by_async_loop
from tests.support.trl_rigs import (
    chat_tokenizer,
    make_trainer,
    right_word,
    scripted,
    three_right_calls,
    trained_tokens,
)

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:You are using"),
    pytest.mark.filterwarnings("ignore:lost"),
]

CUE = "builtin:cue"
TREE = Tree([1, 2])
# Two passes over a batch of two groups, so that trl shuffles, splits and trims its rows.
SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "num_generations": 8,
    "max_completion_length": 600,
}
EVALUATED = {
    "settings": {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 8},
    "hooks": {"eval_dataset": Rollouts.dataset(seeds(1))},
}


@pytest.fixture(scope="module")
def url():
    with Server(APP) as server:
        yield server.url


def guesser(crashes=()):
    """A script that is right half of the time. No two wrong turns have the same tokens."""
    draw, numbers = random.Random(0), itertools.count()

    def script(text):
        if (number := next(numbers)) in crashes:
            return "crash"
        return right_word(text) if draw.random() < 0.5 else "n" * (number % 5) + str(number)

    return script


def train(out, script, *, target=CUE, settings=None, rewards=(), hooks=None, **options):
    """With no limit on the wait, a sampler that waits for a leaf that cannot begin would hang."""
    options = {"instructions": "", "max_wait": math.inf, "out": out / "record", **options}
    with Rollouts(target, **options) as env:
        trainer = make_trainer(
            out,
            env.dataset(seeds(8)),
            tokenizer=chat_tokenizer(),
            script=script,
            settings=SETTINGS | (settings or {}),
            rollout_func=env,
            reward_funcs=[env.reward, *rewards],
            **hooks or {},
        )
        trainer.train()
    return trainer, [row["episode"] for row in trainer.batches[0]["rows"]]


def each_turn_once(episodes, scale):
    """Every token that the model wrote for a scored leaf, with its step's advantage."""
    turns = {
        id(turn): (turn, leaf.steps[turn.step].advantage / scale(leaf))
        for leaf in episodes
        if leaf.last_advantage is not None
        for turn in leaf.turns
    }
    return sorted(
        ((*turn.prompt_ids, *turn.completion_ids[:end]), advantage)
        for turn, advantage in turns.values()
        for end in range(1, len(turn.completion_ids) + 1)
    )


def assert_same(trained, expected):
    assert [tokens for tokens, _ in trained] == [tokens for tokens, _ in expected]
    assert [it for _, it in trained] == pytest.approx([it for _, it in expected], abs=1e-4)
    assert any(it for _, it in expected)


def by_group(episodes, spread=stdev):
    def scale(leaf):
        group = [each for each in episodes if each.task_index == leaf.task_index]
        return spread([each.reward for each in group if each.reward is not None]) + 1e-4

    return scale


def stored(out):
    return [to_episode(row) for row in read_rows(out / "record")]


def advantages_of(episodes):
    return [[step.advantage for step in each.steps] for each in episodes]


@pytest.mark.parametrize("size", [1, 3, 32])
def test_each_turn_is_generated_once_and_trained_once_with_its_advantage(tmp_path, size):
    asked, script = [], guesser()

    def generate(prompts, trainer):
        asked.append(len(prompts))
        return scripted(script)(prompts, trainer)

    trainer, episodes = train(tmp_path, None, tree=TREE, size=size, generate=generate)
    expected = each_turn_once(episodes, by_group(episodes))
    assert_same(trained_tokens(trainer), expected)
    assert sum(asked) == trainer.logged("pool/steps")[0] == 4 * (1 + 2 + 4)
    assert size < 16 or asked == [4, 8, 16]
    assert trainer.logged("tokens/completion") == [len(expected) / 16]
    assert {each["num_items_in_batch"].item() for each in trainer.losses} == {len(expected)}
    assert advantages_of(stored(tmp_path)) == advantages_of(episodes)


def test_a_lost_leaf_leaves_the_loss_and_a_sibling_trains_what_it_shared(url, tmp_path):
    options = {"target": url, "adapter": ADAPTER, "resume": "replay", "size": 1, "tree": Tree([2])}
    trainer, episodes = train(tmp_path, guesser({2}), rewards=[brevity], **options)
    lost, sibling = episodes[:2]
    assert (lost.reward, sibling.branched_from, sibling.trained_from) == (None, (0, 2), 0)
    assert sibling.steps[2].advantage == 0  # no other leaf is left at its fork
    totals = [each.reward + brevity([each])[0] for each in episodes[1:8]]
    values = [totals[0], *(fmean(totals[at : at + 2]) for at in (1, 3, 5))]
    assert sibling.steps[0].advantage == pytest.approx(totals[0] - fmean(values), abs=1e-6)
    written = {id(turn): turn for each in episodes[1:] for turn in each.turns}.values()
    assert len(trained_tokens(trainer)) == sum(len(each.completion_ids) for each in written)


def brevity(episode, **kwargs):
    return [-len(each.turns[-1].text) / 7 for each in episode]


def odd_ones(episode, **kwargs):
    return [each.sample if each.sample % 2 else None for each in episode]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"multi_objective_aggregation": "normalize_then_sum"},
    ],
)
def test_a_tree_that_forks_at_its_reset_has_the_advantages_of_trl_itself(tmp_path, settings):
    settings = settings | {"reward_weights": [2.0, 0.5, -0.1]}
    options = {"tree": Tree([0], 8), "rewards": [brevity, odd_ones], "settings": settings}
    trainer, episodes = train(tmp_path, guesser(), **options)
    own = trainer.batches[0]["advantages"].tolist()
    expected = sorted(
        ((*turn.prompt_ids, *turn.completion_ids[:end]), advantage)
        for episode, advantage in zip(episodes, own, strict=True)
        for turn in episode.turns
        for end in range(1, len(turn.completion_ids) + 1)
    )
    assert_same(trained_tokens(trainer), expected)
    assert list(trainer._logs["advantages"]) == pytest.approx(own, abs=1e-4)


def test_the_record_has_the_advantages_that_other_reward_functions_gave(tmp_path):
    settings = {"reward_weights": [0.0, 3.0], "scale_rewards": "none"}
    options = {"tree": Tree([2]), "rewards": [odd_ones], "settings": settings}
    trainer, episodes = train(tmp_path, guesser(), **options)
    assert_same(trained_tokens(trainer), each_turn_once(episodes, lambda _: 1))
    assert advantages_of(stored(tmp_path))[:2] == [[-4.5, -4.5, -1.5], [-4.5, -4.5, 1.5]]


def test_a_truncated_leaf_does_not_take_its_shared_turns_out_of_the_loss(tmp_path):
    script, numbers = guesser(), itertools.count()

    def generate(prompts, trainer):
        [ids], _ = scripted(script)(prompts, trainer)
        return [ids[:-1] if next(numbers) == 2 else ids], None

    options = {"tree": Tree([2]), "size": 1, "settings": {"mask_truncated_completions": True}}
    trainer, episodes = train(tmp_path, None, generate=generate, **options)
    assert episodes[1].trained_from == 0
    assert_same(trained_tokens(trainer), each_turn_once(episodes[1:], by_group(episodes)))


def test_the_logged_reward_is_weighted_and_an_evaluation_is_not_forked(url, tmp_path):
    options = {"target": url, "adapter": ADAPTER, "resume": "replay", "size": 1, "penalty": -1}
    trainer, episodes = train(tmp_path, guesser({0}), tree=TREE, **options, **EVALUATED)
    rewards, weights = [each.reward for each in episodes], [each.weight for each in episodes]
    assert (rewards[0], weights[:4]) == (-1, [4, 0, 0, 0])
    for name in ("reward", "rewards/reward/mean", "episodes/reward"):
        assert trainer.logged(name) == pytest.approx([fmean(rewards, weights)])
    evaluated = [row["episode"] for row in trainer.batches[1]["rows"]]
    assert [(each.branched_from, each.weight) for each in evaluated] == [(None, 1)] * 8
    assert trainer.logged("eval_reward") == pytest.approx([fmean(e.reward for e in evaluated)])


def test_equal_states_give_credit_without_forks(tmp_path):
    trainer, episodes = train(tmp_path, guesser(), credit="states")
    assert_same(trained_tokens(trainer), each_turn_once(episodes, by_group(episodes)))
    assert any(len(set(each)) > 1 for each in advantages_of(episodes))


@pytest.mark.filterwarnings("ignore:several_rows")
def test_a_drawn_row_of_a_harness_keeps_its_weight_under_credit(tmp_path):
    async def agent(context):
        for _ in range(2):  # two rows of one length
            await ask(context, [user("red")])

    options = {"harness": agent, "credit": "states", "score": lambda episode: episode.sample}
    trainer, _ = train(tmp_path, lambda _: "sky", settings={"scale_rewards": "none"}, **options)
    found = Counter(advantage for _, advantage in trained_tokens(trainer))
    assert found == {2 * (sample - 3.5): 2 * 4 for sample in range(8)}
    assert trainer.losses[0]["num_items_in_batch"] == 16 * 8


def ranks(episodes):
    return [float(each.sample) for each in episodes]


def test_a_group_score_is_what_is_trained_on_counted_and_stored(tmp_path):
    seen = []
    options = {"group_score": ranks, "on_episode": lambda each: seen.append(each.reward)}
    trainer, episodes = train(tmp_path, guesser(), tree=TREE, **options, **EVALUATED)
    assert seen == [each.reward for each in stored(tmp_path)]
    assert seen[:16] == [*range(8)] * 2 and max(seen[16:]) <= 1  # an evaluation keeps its own
    assert advantages_of(episodes)[0] == [-2, -1, -0.5]
    assert_same(trained_tokens(trainer), each_turn_once(episodes, by_group(episodes)))


def test_tool_envs_take_a_group_score(tmp_path):
    settings = {"max_steps": 1, "per_device_train_batch_size": 4, "num_generations": 2}
    settings |= {"max_completion_length": 900, "scale_rewards": "none"}
    with ToolEnvs(CUE, group_score=ranks) as envs:
        trainer = make_trainer(
            tmp_path,
            envs.dataset(seeds(2)),
            tokenizer=chat_tokenizer(),
            script=three_right_calls,
            settings=settings,
            environment_factory=envs,
        )
        trainer.train()
    assert trainer.batches[0]["advantages"].tolist() == [-0.5, 0.5] * 2
    assert trainer.logged("metrics/own_score") == [1]


def test_what_cannot_work_is_refused_with_the_reason(tmp_path):
    for option in ({"tree": TREE}, {"credit": "states"}):
        with pytest.raises(UsageError, match="which tokens made which step; use Rollouts"):
            ToolEnvs(CUE, **option)
    with pytest.raises(UsageError, match="cannot fork a Harness"):
        Rollouts(CUE, tree=TREE, harness_command="true")
    with pytest.raises(UsageError, match="generate gave no logprobs, and Tree"):
        train(tmp_path, None, tree=Tree("entropy"), generate=scripted(right_word))
    with pytest.raises(UsageError, match="infinite reward"):
        train(tmp_path, guesser(), tree=TREE, rewards=[lambda **_: [-math.inf] * 16])
    with pytest.raises(UsageError, match="importance_sampling_level='sequence' gives every token"):
        train(tmp_path, guesser(), tree=TREE, settings={"importance_sampling_level": "sequence"})


def test_forks_by_entropy_get_the_models_logprobs(tmp_path):
    with Rollouts(CUE, instructions="", tree=Tree("entropy")) as env:
        hooks = {"rollout_func": env, "reward_funcs": env.reward}
        settings = {"max_steps": 1, "learning_rate": 0.0, "per_device_train_batch_size": 16}
        trainer = make_trainer(tmp_path, env.dataset(seeds(8)), settings=settings, **hooks)
        trainer.train()
    episodes = [row["episode"] for row in trainer.batches[0]["rows"]]
    assert any(each.branched_from for each in episodes)
    for turn in (turn for each in episodes for turn in each.turns):
        logits = trainer.model(torch.tensor([list(turn.prompt_ids)])).logits[0, -1]
        own = logits.log_softmax(-1)[turn.completion_ids].tolist()
        assert turn.logprobs == pytest.approx(own, abs=1e-3)


def test_grpo_learns_from_trees(tmp_path):
    with Rollouts(CUE, instructions="", tree=TREE) as env:
        hooks = {"rollout_func": env, "reward_funcs": env.reward}
        trainer = make_trainer(tmp_path, env.dataset(seeds(1000)), **hooks)
        trainer.train()
    rewards = trainer.logged("reward")
    print(f"mean reward {fmean(rewards[:3]):.2f} -> {fmean(rewards[-10:]):.2f}")
    assert fmean(rewards[:3]) < 0.3 and fmean(rewards[-10:]) >= 0.9


@pytest.mark.parametrize(
    "options", [{"tree": TREE}, {"credit": "states"}, {"tree": TREE, "group_score": ranks}]
)
@pytest.mark.parametrize("at_once", [1, 4])
def test_the_async_loop_trains_each_turn_once_with_its_advantage(tmp_path, options, at_once):
    def length(completion_ids, **kwargs):
        return [len(each) / 10 for each in completion_ids]

    episodes = []
    options = {**options, "on_episode": episodes.append, "out": tmp_path / "record"}
    run = by_async_loop(CUE, tmp_path, seeds(2), guesser(), 1, [length], at_once=at_once, **options)
    episodes.sort(key=lambda each: (each.task_index, each.sample))

    def total(leaf):
        return leaf.reward + sum(len(turn.completion_ids) for turn in leaf.turns) / 10

    def scale(leaf):
        return pstdev(total(each) for each in episodes if each.task_index == leaf.task_index)

    trained = sorted(
        (tuple(row.input_ids[: end + 1].tolist()), row.advantage)
        for row in run.rows
        for end in row.completion_mask.nonzero()[0]
    )
    assert_same(trained, each_turn_once(episodes, scale))
    if "tree" in options:
        last = (total(episodes[0]) - total(episodes[1])) / 2
        assert episodes[0].steps[2].advantage == pytest.approx(last)
    assert sorted(advantages_of(stored(tmp_path))) == sorted(advantages_of(episodes))
    assert run.logged("episodes/trained_share") == [1]


def test_the_async_loop_has_the_logprobs_that_forks_by_entropy_need(tmp_path):
    episodes = []
    options = {"tree": Tree("entropy"), "on_episode": episodes.append}
    by_async_loop(CUE, tmp_path, seeds(2), guesser(), 1, [], **options)
    assert [each.outcome for each in episodes] == ["done"] * 8
    assert {it for each in episodes for turn in each.turns for it in turn.logprobs} == {-0.5}


@pytest.mark.filterwarnings("ignore:unscored")
def test_the_async_loop_leaves_out_a_group_that_could_not_be_scored(tmp_path):
    calls = itertools.count()

    def fails_once(episodes):
        return ranks(episodes) if next(calls) else 1 / 0

    def flat(completions, **kwargs):
        return [5.0] * len(completions)

    run = by_async_loop(CUE, tmp_path, seeds(2), right_word, 1, [flat], group_score=fails_once)
    assert sorted(run.advantages) == pytest.approx([(n - 1.5) / pstdev(range(4)) for n in range(4)])
    assert run.logged("episodes/failed") == [0.5]


def test_the_async_loop_weighs_the_leaves_in_the_rewards_that_trl_logs(url, tmp_path):
    def length(completion_ids, **kwargs):
        return list(map(len, completion_ids))

    episodes = []
    options = {"adapter": ADAPTER, "resume": "replay", "penalty": -1, "on_episode": episodes.append}
    run = by_async_loop(url, tmp_path, seeds(2), guesser({0}), 1, [length], tree=TREE, **options)
    weights = [each.weight for each in episodes]
    assert sorted(weights) == [0, 0, 0, 1, 1, 1, 1, 4]
    own = fmean([each.reward for each in episodes], weights)
    tokens = fmean([sum(len(it.completion_ids) for it in each.turns) for each in episodes], weights)
    assert run.logged("rewards/rollout/mean") == pytest.approx([own])
    assert run.logged("rewards/length/mean") == pytest.approx([tokens])
    assert run.logged("reward") == pytest.approx([own + tokens])


def test_the_async_loop_keeps_a_reward_that_a_subclass_has_changed(tmp_path):
    class Shaped(RolloutLoop):
        async def generate_one(self, *args, **kwargs):
            rollout = await super().generate_one(*args, **kwargs)
            return replace(rollout, reward=rollout.reward + 10)

    run = by_async_loop(CUE, tmp_path, seeds(2), right_word, 1, [], base=Shaped)
    assert run.logged("reward") == [11]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_the_async_loop_refuses_an_infinite_reward_only_where_steps_need_credit(tmp_path):
    def endless(completions, **kwargs):
        return [-math.inf] * len(completions)

    assert not by_async_loop(CUE, tmp_path, seeds(2), right_word, 1, [endless]).rows
    with pytest.raises(UsageError, match="infinite reward"):
        by_async_loop(CUE, tmp_path, seeds(2), right_word, 1, [endless], tree=TREE)
