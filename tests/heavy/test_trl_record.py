"""What a long job under TRL needs: its own seeds, a bounded context, a readable log, a record."""

import pickle

import pytest
from datasets import Dataset

from rollout import UsageError, report
from rollout.store.reader import read_rows
from rollout.trainers.trl import Rollouts, ToolEnvs, shim
from rollout_envs.builtin.cue import CueAdapter
from tests.support import trl_rigs
from tests.support.history import seeds
from tests.support.trl_async import by_async_loop
from tests.support.trl_rigs import chat_tokenizer, make_trainer, right_word

SMALL = {"max_steps": 2, "per_device_train_batch_size": 8, "num_generations": 4}


def trainer_for(env, out, dataset=None, **settings):
    return make_trainer(
        out,
        dataset or env.dataset(seeds(8)),
        tokenizer=chat_tokenizer(),
        script=right_word,
        settings={**SMALL, "max_completion_length": 400, **settings},
        rollout_func=env,
        reward_funcs=env.reward,
    )


def test_a_datasets_seed_and_meta_columns_reach_the_episode(tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": str(n)}], "seed": n, "tag": -n} for n in range(4)
    ]
    seen = []
    with Rollouts("builtin:cue", meta=["tag"], on_episode=seen.append) as env:
        trainer_for(env, tmp_path, Dataset.from_list(rows)).train()
    got = [(each.task, each.meta, each.turns[0].messages[1]["content"][0]) for each in seen]
    assert sorted(got, key=str) == [
        ({"seed": n}, {"tag": -n}, str(n)) for n in range(4) for _ in "1234"
    ]


def test_the_async_loop_takes_a_seed_column_and_keeps_a_record(tmp_path, monkeypatch):
    rows = [{"prompt": [{"role": "user", "content": ""}], "seed": 70 + n} for n in range(2)]
    monkeypatch.setattr(Rollouts, "dataset", lambda tasks: Dataset.from_list(rows))
    by_async_loop("builtin:cue", tmp_path, (), right_word, 1, [], out=tmp_path / "r")
    stored = [(row.task["seed"], row.policy_version) for row in read_rows(tmp_path / "r")]
    assert sorted(stored) == [(70, 0)] * 4 + [(71, 0)] * 4


def test_every_evaluation_has_the_same_seeds(tmp_path):
    seen = []
    with Rollouts("builtin:cue", on_episode=lambda each: seen.append(each.task["seed"])) as env:
        trainer = trainer_for(env, tmp_path, per_device_eval_batch_size=4)
        for _ in range(2):
            trainer.evaluate(env.dataset([{}] * 3))
    assert seen[:12] == seen[12:]
    assert len(set(seen)) == 3


def test_groups_are_numbered_for_an_env_that_counts_its_resets(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2, "per_device_eval_batch_size": 8}
    for steps, resume in (2, None), (3, str(tmp_path / "checkpoint-2")):
        with Rollouts("builtin:cue", out=tmp_path / "record") as env:
            trainer = trainer_for(env, tmp_path, max_steps=steps, **saving)
            trainer.train(resume_from_checkpoint=resume)
            if resume:
                trainer.evaluate(env.dataset(seeds(3)))
    deals = [row.deal for row in read_rows(tmp_path / "record")]
    assert deals == [each for each in (*range(6), *range(3)) for _ in range(4)]


def test_an_episode_that_fills_the_context_ends_unfinished(tmp_path):
    seen = []
    with Rollouts("builtin:cue", on_episode=seen.append, unfinished_reward=-1) as env:
        trainer = trainer_for(env, tmp_path, max_steps=1)
        trainer.train()
        third = max(len(each.turns[2].prompt_ids) for each in seen)
        trainer.model.config.max_position_embeddings = size = third - 12
        seen.clear()
        trainer.train()
    assert {(each.outcome, len(each.steps)) for each in seen} == {("truncated", 2)}
    assert [each.reward for each in seen] == pytest.approx([2 / 3 - 1] * 8)
    assert max(len(t.prompt_ids) + len(t.completion_ids) for e in seen for t in e.turns) <= size


def test_a_missing_logprob_trains_and_none_at_all_is_named_under_vllm(tmp_path, monkeypatch):
    def with_holes(prompts, trainer):
        ids, _ = trl_rigs.scripted(right_word)(prompts, trainer)
        return ids, [[None] + [-0.5] * (len(each) - 1) for each in ids]

    with Rollouts("builtin:cue", generate=with_holes) as env:
        (trainer := trainer_for(env, tmp_path)).train()
    assert trainer.batches[0]["sampling_per_token_logps"][:, 0].isnan().all()
    monkeypatch.setattr(shim, "needs_logprobs", lambda trainer: True)
    with Rollouts("builtin:cue") as env, pytest.raises(UsageError, match="gave no logprobs"):
        trainer_for(env, tmp_path).train()


def test_the_completion_log_says_who_said_what_after_a_system_message(tmp_path):
    seen = []
    with Rollouts("builtin:cue", on_episode=seen.append) as env:
        dataset = env.dataset(seeds(8), system="Be brief.")
        (trainer := trainer_for(env, tmp_path, dataset, log_completions=True)).train()
    system = {"role": "system", "content": f"Be brief.\n\n{CueAdapter().instructions(None)}"}
    assert seen[0].turns[0].messages[0] == system
    said, last = trainer._logs["completion"][-1], seen[-1]
    assert [each["role"] for each in said] == ["assistant", "user"] * 2 + ["assistant"]
    assert [each["content"] for each in said[::2]] == [each.action["word"] for each in last.steps]


@pytest.mark.parametrize("kind", [Rollouts, ToolEnvs])
def test_a_resumed_trainer_leaves_one_curve(kind, tmp_path):
    def train(resume):
        with pickle.loads(pickle.dumps(kind("builtin:cue", out=tmp_path / "record"))) as env:
            is_tools = kind is ToolEnvs
            hooks = (
                {"environment_factory": env}
                if is_tools
                else {"rollout_func": env, "reward_funcs": env.reward}
            )
            saving = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4}
            trainer = make_trainer(
                tmp_path,
                env.dataset(seeds(8)),
                tokenizer=chat_tokenizer(),
                script=trl_rigs.three_right_calls if is_tools else right_word,
                settings={**SMALL, "max_completion_length": 900, **saving},
                **hooks,
            )
            trainer.train(resume_from_checkpoint=resume)
            trainer.evaluate(env.dataset(seeds(2)))

    train(None)
    with pytest.warns(UserWarning, match="held 16 episode"):
        train(str(tmp_path / "checkpoint-2"))
    curves = {each.env: each.points for each in report(tmp_path / "record").curves}
    assert [(p.first, p.episodes) for p in curves["builtin:cue"]] == [(n, 8) for n in range(4)]
    assert [(p.first, p.episodes) for p in curves["builtin:cue (evaluation)"]] == [(4, 8)]
    rows = [row for row in read_rows(tmp_path / "record") if row.cell == "training"]
    assert sorted(row.task["seed"] for row in rows) == sorted([*range(8)] * 4)
