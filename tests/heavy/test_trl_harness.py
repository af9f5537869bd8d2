"""TRL's trainers play with the user's own agent."""

import asyncio
import itertools
import pickle
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from rollout import Harness, Mix, Pool, UsageError, training_rows
from rollout.agents.harness import attempt
from rollout.trainers.trl import Rollouts, ToolEnvs
from tests.heavy.test_trl_agent import trained, trainer_for
from tests.support import side_calls
from tests.support.history import is_genuine, seeds
from tests.support.processes import until, wait_until
from tests.support.side_calls import ask, user, with_side_calls
from tests.support.trl_async import by_async_loop
from tests.support.trl_rigs import Recording, chat_tokenizer, right_word, scripted

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:You are using")]


def adding():
    numbers = itertools.count()
    return lambda text: f'{{"add": {next(numbers)}}}'


def trained_ids(batch):
    kept = (batch["completion_mask"] * batch["tool_mask"]).bool()
    return [ids[mask].tolist() for ids, mask in zip(batch["completion_ids"], kept, strict=True)]


@pytest.mark.parametrize("loss", ["dapo", "grpo"])
def test_grpo_draws_a_row_and_weighs_it_for_the_rest(openenv_url, tmp_path, monkeypatch, loss):
    losses, compute = [], Recording._compute_loss
    monkeypatch.setattr(
        Recording, "_compute_loss", lambda *given: losses.append(given[2]) or compute(*given)
    )
    env = pickle.loads(pickle.dumps(Rollouts(openenv_url, harness=with_side_calls)))
    settings = {"per_device_train_batch_size": 32, "num_generations": 4, "loss_type": loss}
    with pytest.warns(match="RolloutLoop, verl and Tinker") as warned:
        trainer = trained(env, tmp_path, env.dataset(seeds(8, length=2)), adding(), **settings)
    assert sum("several_rows" in str(each.message) for each in warned) == 1

    [batch], [inputs], shares, expected, tokens = trainer.batches, losses, [], [], 0
    for row, ids, advantage in zip(
        batch["rows"], trained_ids(batch), batch["advantages"].tolist(), strict=True
    ):
        episode = row["episode"]
        rows = [[*itertools.compress(it.completion_ids, it.mask)] for it in training_rows(episode)]
        side_calls.assert_has_three_rows(episode, rows)
        assert ids in rows and is_genuine(episode)
        tokens += (total := sum(map(len, rows)))
        shares.append(len(ids) / total)
        expected.append((len(ids), advantage / shares[-1] if loss == "dapo" else advantage))
    assert min(shares) < 0.2 and sum(each > 0.5 for each in shares) > 16
    assert trainer.logged("episodes/trained_share") == [pytest.approx(sum(shares) / 32)]
    assert inputs["num_items_in_batch"].item() == pytest.approx(tokens)
    assert set(inputs["tool_mask"].unique().tolist()) == {0, 1}
    found = zip(map(len, trained_ids(inputs)), inputs["advantages"].tolist(), strict=True)
    torch.testing.assert_close(torch.tensor(sorted(found)), torch.tensor(sorted(expected)))


def test_grpo_goes_on_past_an_agent_that_calls_no_model_or_crashes(openenv_url, tmp_path):
    env = Rollouts(openenv_url, harness="tests.support.side_calls:odd_ones")
    with pytest.warns(match="no_model_calls"):
        dataset = env.dataset(seeds(2, length=1))
        trainer = trained(env, tmp_path, dataset, adding(), per_device_train_batch_size=4)
    assert trained_ids(trainer.batches[0]) == [[]] * 4
    assert trainer.logged("episodes/failed") == [0.5]


def test_calls_at_once_share_a_generation_and_one_that_is_given_up_holds_nothing_up(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(attempt, "SECONDS_AFTER_THE_END", 0.1)
    generating, sizes = threading.Event(), []

    async def agent(context):
        await asyncio.gather(*(ask(context, [user("red")]) for _ in range(5)))
        if context.task["seed"] == 0:
            slow = asyncio.create_task(ask(context, [user("Slow red")]))
            await until(generating.is_set)
            slow.cancel()

    def generate(prompts, trainer):
        sizes.append(len(prompts))
        if all("Slow" in trainer.processing_class.decode(each) for each in prompts):
            generating.set()
            wait_until(lambda: env.stats().leased == 0)
        return scripted(right_word)(prompts, trainer)

    seen = []
    env = Rollouts("builtin:cue", harness=agent, generate=generate, on_episode=seen.append)
    with env, pytest.warns(match="several_rows"):
        trainer = trainer_for(env, tmp_path, dataset := env.dataset(seeds(2)), None)
        env([dataset[0]["prompt"], dataset[1]["prompt"]], trainer)
    assert [len(each.turns) for each in seen] == [5, 5] and max(sizes) == 2


def test_a_command_plays_each_env_of_a_mix_with_the_options_of_its_harness(tmp_path):
    command = [sys.executable, side_calls.__file__]
    harness = Harness(command, "m", base_url="http://127.0.0.1:1/v1", max_tokens=2, temperature=0)
    mix, seen = Mix({name: (Pool("builtin:cue", size=2), seeds(1), 1) for name in "ab"}), []
    env = Rollouts(mix, harness=harness, on_episode=seen.append)
    trainer = trained(
        env, tmp_path, env.dataset(mix), lambda _: "sky", per_device_train_batch_size=4
    )
    assert [(each.env, each.answer) for each in seen] == [("a", "sk")] * 2 + [("b", "sk")] * 2
    assert trained_ids(trainer.batches[0]) == [chat_tokenizer().encode("sk")] * 4


@pytest.mark.parametrize(
    ("bridge", "options", "reason"),
    [
        (ToolEnvs, {"harness": with_side_calls}, "its own loop"),
        (ToolEnvs, {"agent_timeout": 5}, "its own loop"),
        (Rollouts, {"harness": with_side_calls, "history": 1}, "builds its own chat"),
        (Rollouts, {"harness": "nowhere:agent"}, "cannot load"),
        (Rollouts, {"harness": with_side_calls, "harness_command": "true"}, "choose one"),
    ],
)
def test_a_harness_that_cannot_play_is_refused_at_once(bridge, options, reason):
    with pytest.raises(UsageError, match=reason):
        bridge("builtin:cue", **options)


def rows_by_sample(played):
    """`by_sample` is the score, so a row's reward says whose it is."""
    found = {}
    for row in played.rows:
        ids = row.input_ids[row.completion_mask == 1].tolist()
        found.setdefault((row.group_id, row.metrics["reward_trained"]), []).append(ids)
    return found


def by_sample(episode):
    return episode.sample


def test_the_async_loop_trains_on_every_row(openenv_url, tmp_path):
    seen, options = [], {"harness": with_side_calls, "score": by_sample}
    tasks = seeds(2, length=3)
    played = by_async_loop(
        openenv_url, tmp_path, tasks, adding(), 1, (), on_episode=seen.append, **options
    )
    found = rows_by_sample(played)
    assert len(found) == len(seen) == 8
    for episode in seen:
        side_calls.assert_has_three_rows(episode, found[episode.task_index, episode.sample])


def test_the_async_loop_keeps_the_recent_turns_of_a_group_that_trl_would_drop(tmp_path):
    version, seen = SimpleNamespace(value=0), []

    def script(text):  # the weights are updated during every turn
        version.value += 1
        return right_word(text)

    options = {"score": by_sample, "on_episode": seen.append, "version": version}
    with pytest.warns(match="raise max_staleness"):
        played = by_async_loop("builtin:cue", tmp_path, seeds(2), script, 1, (), **options)
    [row] = (each for each in played.rows if each.group_id == 1)
    assert (version.value, row.model_version) == (24, 21)
    recent = [turn for each in seen for turn in each.turns if turn.policy_version >= 21]
    written = [token for turn in recent for token in turn.completion_ids]
    assert len(recent) == 3 and row.input_ids[row.completion_mask == 1].tolist() == written
    assert 0 < played.logged("episodes/trained_share")[0] < 0.3


def test_grpo_does_not_take_a_reply_that_ends_on_a_stop_string_for_a_truncated_one(tmp_path):
    async def agent(context):
        await ask(context, [user("red")], stop=["k"], max_tokens=1 + context.task["seed"] * 5)

    env = Rollouts("builtin:cue", harness=agent)
    settings = {"per_device_train_batch_size": 4, "mask_truncated_completions": True}
    trainer = trained(env, tmp_path, env.dataset(seeds(2)), lambda _: "sky", **settings)
    assert sorted(trained_ids(trainer.batches[0])) == [[]] * 2 + [chat_tokenizer().encode("sk")] * 2
