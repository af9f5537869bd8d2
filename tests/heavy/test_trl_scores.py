"""Scores and doubts in the three hooks, with real trl against a real openenv server."""

import asyncio
import itertools
from statistics import fmean
from types import SimpleNamespace

import pytest

from rollout import Pool, TooManyFailures, UsageError
from rollout.trainers.trl import Rollouts, ToolEnvs, shim
from rollout_envs.builtin.cue import CueAdapter
from tests.heavy import quiz
from tests.support.history import collect_all, seeds
from tests.support.processes import Server
from tests.support.trl_async import GROUP, by_async_loop
from tests.support.trl_rigs import chat_tokenizer, cues_in, make_trainer, right_word, tool_call

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:You are using"),
    pytest.mark.filterwarnings("error::UserWarning:rollout"),  # a healthy run raises no doubt
]

QUIT = "I give up"
LONE_WIN = [1, -1 / 3, -1 / 3, -1 / 3]  # advantages, over the largest


@pytest.fixture(scope="module")
def url():
    with Server(quiz.APP) as server:
        yield server.url


def learned(url, out, **options):
    """The mean of each figure over the first steps, and over the last."""
    metrics = {"won": "observation.won", "total": "sum"}
    with Rollouts(url, adapter=CueAdapter, instructions="", metrics=metrics, **options) as env:
        hooks = {"rollout_func": env, "reward_funcs": env.reward}
        trainer = make_trainer(out, env.dataset(seeds(1000)), settings={"max_steps": 80}, **hooks)
        trainer.train()
    logs = {name: trainer.logged(name) for name in ("reward", "metrics/won", "metrics/total")}
    before = {name: fmean(each[:3]) for name, each in logs.items()}
    after = {name: fmean(each[-10:]) for name, each in logs.items()}
    print(*(f"{name} {before[name]:.2f} -> {after[name]:.2f}" for name in logs), sep=", ")
    return before, after


def test_grpo_learns_when_only_a_win_is_paid(url, tmp_path):
    before, after = learned(f"{url}/win_only", tmp_path)
    assert before["reward"] == pytest.approx(before["metrics/won"])
    assert before["reward"] < 0.45
    assert after["reward"] >= 0.9


@pytest.mark.parametrize(("score", "stalled"), [("sum", 1.8), ("max", 0.6)])
async def test_the_sum_prefers_stalling_and_max_does_not(url, score, stalled):
    async with Pool(f"{url}/marked", size=1) as pool:
        [win] = await collect_all(pool, seeds(1), quiz.winning, score=score)
        [stall] = await collect_all(pool, seeds(1), quiz.stalling, score=score)
    assert (win.reward, stall.reward) == (1, pytest.approx(stalled))


def test_grpo_learns_to_win_by_max_although_the_sum_falls(url, tmp_path):
    before, after = learned(f"{url}/marked", tmp_path, score="max")
    assert before["metrics/won"] < 0.45
    assert after["metrics/won"] >= 0.9
    assert after["metrics/total"] < 1.4 < before["metrics/total"]


def one_win_in_four():
    """A script. Episodes must begin in the order of their rows."""
    begun = itertools.count()

    def script(text):
        wins = len(cues_in(text)) == 1 and next(begun) % GROUP == 0
        return right_word(text) if wins else "no"

    return script


def train(out, dataset, script, steps, **hooks):
    settings = {"max_steps": steps, "per_device_train_batch_size": 2 * GROUP}
    settings |= {"num_generations": GROUP, "max_completion_length": 600, "shuffle_dataset": False}
    trainer = make_trainer(
        out, dataset, tokenizer=chat_tokenizer(), script=script, settings=settings, **hooks
    )
    trainer.train()
    advantages = [each for batch in trainer.batches for each in batch["advantages"].tolist()]
    return SimpleNamespace(logged=trainer.logged, advantages=advantages)


def by_rollouts(url, out, tasks, script, steps, rewards, **options):
    with Rollouts(url, instructions="", size=1, **options) as env:
        hooks = {"rollout_func": env, "reward_funcs": [env.reward, *rewards]}
        return train(out, env.dataset(tasks), script, steps, **hooks)


def by_tools(url, out, tasks, script, steps, rewards, **options):
    def calling(text):
        if "is over" in text or (word := script(text)) == QUIT:
            return "done"
        return tool_call("act", word=word)

    with ToolEnvs(url, **options) as envs:
        hooks = {"environment_factory": envs, "reward_funcs": list(rewards) or None}
        return train(out, envs.dataset(tasks, prompt="Play."), calling, steps, **hooks)


@pytest.fixture(params=[by_rollouts, by_tools, by_async_loop])
def play(request, url, tmp_path):
    """Each step is two groups, of which the first episode wins and the other three stall."""

    def play(path, *, script=None, steps=1, rewards=(), adapter=CueAdapter, **options):
        tasks, script = quiz.weighted_tasks(2 * steps), script or one_win_in_four()
        arguments = f"{url}/{path}", tmp_path, tasks, script, steps, rewards
        return request.param(*arguments, adapter=adapter, **options)

    return play


in_text = pytest.mark.parametrize("play", [by_rollouts, by_async_loop], indirect=True)


def scaled(advantages):
    return pytest.approx([each / max(advantages) for each in advantages], abs=1e-3)


def constant(completions, **kwargs):
    return [0.5] * len(completions)


@pytest.mark.parametrize("play", [by_rollouts, by_tools], indirect=True)
def test_a_model_is_not_trained_on_an_observation_that_shows_nothing(play):
    with pytest.raises(UsageError, match="empty but for its metadata"):
        play("blank", adapter=None)


def test_a_finished_episode_that_was_paid_nothing_counts_as_0(play):
    played = play("win_only")
    assert played.logged("reward") == [0.25]
    assert scaled(played.advantages) == LONE_WIN * 2
    assert played.logged("episodes/failed") == played.logged("doubts/unrewarded") == [0]


def test_missing_reward_prices_it(play):
    assert play("win_only", missing_reward=-1).logged("reward") == [-0.5]


def test_a_rule_makes_the_reward_and_each_metric_is_logged_as_a_mean(play):
    # The async trainer would sum a figure whose name has "count", and likewise for "max" and "min".
    metrics = {"total": "sum", "min_spare": "state.tally.spare", "try_count": quiz.tries}
    played = play("marked", score="max", metrics=metrics)
    assert played.logged("reward") == [pytest.approx(0.7)]
    assert scaled(played.advantages) == LONE_WIN * 2
    figures = [figure for name in metrics for figure in played.logged(f"metrics/{name}")]
    assert figures == pytest.approx([1.6, 0.5, 2.5])


@pytest.mark.parametrize("waits", [False, True])
def test_a_function_scores_by_columns_that_the_env_never_sees(play, waits):
    seen = []

    def score(episode):
        seen.append((episode.task, episode.meta, episode.first.observation["given"]))
        return quiz.weighted(episode)

    async def slow_score(episode):
        await asyncio.sleep(0.3)  # past the wait for a turn, with no episode left in play
        return score(episode)

    played = play("marked", score=slow_score if waits else score, meta=["weight"])
    assert played.logged("reward") == [(2 + 3) / 8]
    assert sorted(seen, key=lambda each: each[0]["seed"]) == [
        ({"seed": seed, "level": 1}, {"weight": seed + 2}, ["level"])
        for seed in range(2)
        for _ in range(GROUP)
    ]


def test_an_episode_that_cannot_be_scored_is_shown_and_left_out(play):
    def score(episode):
        return {}["answer"] if episode.sample == 3 else episode.observation["won"]

    with pytest.warns(UserWarning, match="unscored: KeyError: 'answer'") as caught:
        played = play("win_only", score=score, rewards=[constant])
    assert len(said(caught, "unscored")) == 1
    assert played.logged("reward") == [pytest.approx(0.5 + 1 / 3)]
    assert played.logged("episodes/failed") == [0.25]
    assert scaled([each for each in played.advantages if each]) == [1, -0.5, -0.5] * 2


def said(caught, kind):
    return [each for each in caught if str(each.message).startswith(f"{kind}: ")]


def test_an_env_that_is_done_at_every_reset_stops_training(play):
    with (
        pytest.warns(UserWarning, match="no_steps: .* were done at the reset"),
        pytest.raises(TooManyFailures, match=r"50 no_steps.*done at its reset"),
    ):
        play("keyless", steps=7, rewards=[constant])


def test_a_doubt_is_one_warning_and_a_metric(play):
    with pytest.warns(UserWarning, match="identical_tasks: ") as caught:
        played = play("copies", steps=5)  # doubts are looked for after 20 episodes, and after 40
    assert len(said(caught, "identical_tasks")) == 1
    assert played.logged("doubts/identical_tasks")[-1] > 0
    assert played.logged("doubts/identical_tasks")[0] < 1
    assert set(played.logged("doubts/forfeits")) == {0}


class Choosy(CueAdapter):
    def parse(self, text):
        if text == "no":
            raise ValueError("that is no answer")
        return super().parse(text)


@in_text
def test_a_parsers_value_error_is_an_invalid_action(play):
    played = play("marked", adapter=Choosy, unfinished_reward=-1)
    assert played.logged("reward") == [-0.5]
    assert scaled(played.advantages) == LONE_WIN * 2
    assert (played.logged("episodes/unfinished"), played.logged("episodes/failed")) == ([0.75], [0])


@in_text
@pytest.mark.parametrize("error", [KeyError, ValueError])
def test_an_error_in_render_is_shown_and_not_charged_to_the_model(play, error):
    class Broken(CueAdapter):
        def render(self, observation):
            if observation["stalled"]:
                raise error("no such field")
            return super().render(observation)

        def result(self, result):
            result.observation["stalled"] = result.reward == 0.6
            return result

    shown = rf"policy_error: {error.__name__}: .*no such field.*test_trl_scores\.py:\d+"
    with pytest.warns(UserWarning, match=shown) as caught:
        played = play("marked", adapter=Broken, unfinished_reward=-1)
    assert len(said(caught, "policy_error")) == 1
    assert (played.logged("reward"), played.logged("episodes/failed")) == ([1], [0.75])


@pytest.mark.parametrize("play", [by_tools], indirect=True)
def test_a_reward_function_finds_the_tool_envs_already_scored(play):
    seen = []

    def reading(environments, **kwargs):
        seen.extend((each.episode.reward, {**each.episode.metrics}) for each in environments)
        return [0.0] * len(environments)

    play("marked", score="max", metrics={"tries": quiz.tries}, rewards=[reading])
    assert seen == [(1, {"tries": 1}), *[(0.6, {"tries": 3})] * 3] * 2


def test_same_start_makes_one_reset_for_each_group(play):
    result = play("win_only", same_start=True, resume="replay")
    assert result.logged("pool/resets") + result.logged("pool/resets_count") == [2]


@in_text
def test_the_hooks_have_the_agents_options(play):
    prompts = []

    def script(text):
        prompts.append(text)
        return right_word(text) if "Try again" in text[-90:] else ""

    result = play(
        "win_only",
        script=script,
        reprompts=1,
        template="TURN {{ turn }}: {{ observation }}",
        adapter=Picky,
    )
    assert "TURN 1: " in prompts[0] and any("say a word. Try again" in each for each in prompts)
    assert result.logged("episodes/unfinished") == [0]


class Picky(CueAdapter):
    def parse(self, text):
        if not text:
            raise ValueError("say a word")
        return super().parse(text)


class Quitting(CueAdapter):
    def parse(self, text):
        if text == QUIT:
            raise ValueError("that is no answer")
        return super().parse(text)


def one_win_one_quit():
    """A script. Of each four, the first wins, the second quits, and the others pay for 3 tries."""
    begun = itertools.count()

    def script(text):
        place = next(begun) % GROUP if len(cues_in(text)) == 1 else None
        return {0: right_word(text), 1: QUIT}.get(place, "no")

    return script


def brevity(completion_ids, **kwargs):
    return [1.0 * (len(each) < 14) for each in completion_ids]


@pytest.mark.parametrize("rewards", [[], [brevity]])
def test_quitting_never_pays_whatever_the_other_reward_functions_say(play, rewards):
    played = play("costly", script=one_win_one_quit(), adapter=Quitting, rewards=rewards)
    assert scaled(played.advantages) == LONE_WIN * 2
    assert played.logged("episodes/reward") == [(1 + 0 - 3 - 3) / 4]


def test_a_price_on_quitting_is_the_users_word(play):
    played = play("costly", script=one_win_one_quit(), adapter=Quitting, unfinished_reward=0)
    assert scaled(played.advantages) == [1, 5 / 9, -7 / 9, -7 / 9] * 2


def test_with_no_costs_quitting_keeps_its_score(play):
    played = play("marked", script=one_win_one_quit(), adapter=Quitting)
    assert played.logged("reward") == [pytest.approx((1 + 0 + 1.8 + 1.8) / 4)]


@pytest.mark.parametrize("play", [by_rollouts], indirect=True)
def test_using_up_the_trainers_row_to_avoid_costs_never_pays(play):
    begun, seen = itertools.count(), []

    def script(text):
        rambles = len(cues_in(text)) == 1 and next(begun) % GROUP == 0
        return "x" * 590 if rambles else "no"

    played = play("costly", script=script, on_episode=seen.append)
    assert [each.reward for each in seen] == [-1, -3, -3, -3] * 2
    assert played.advantages == [0] * 8


def test_rewards_that_differ_by_rounding_teach_nothing(play):
    played = play("win_only", score=lambda episode: (0.1 + 0.2 - 0.3) * (episode.sample == 0))
    assert not any(played.advantages)


def test_a_scorer_that_hangs_leaves_its_episode_out(play):
    async def score(episode):
        await asyncio.sleep(600 * (episode.sample == 3))
        return episode.observation["won"]

    with pytest.warns(UserWarning, match="unscored: .*score_timeout"):
        played = play("win_only", score=score, score_timeout=0.5)
    assert played.logged("reward") == [pytest.approx(1 / 3)]


def test_the_async_loop_plays_on_when_a_whole_turn_would_not_fit(url, tmp_path, monkeypatch):
    async def small(loop):
        return 400  # far under trl's max_completion_length

    monkeypatch.setattr(shim, "served_context_size", small)
    arguments = f"{url}/win_only", tmp_path, seeds(2), one_win_in_four(), 1, ()
    played = by_async_loop(*arguments, adapter=CueAdapter)
    assert (played.logged("reward"), played.logged("episodes/unfinished")) == ([0.25], [0])
