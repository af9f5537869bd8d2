"""TRL's trainers play with an evaluation's agent, on task files and on mixes of envs."""

import asyncio
import pickle
from collections import Counter
from types import SimpleNamespace

import pytest
from datasets import Dataset

from rollout import Mix, Pool, SyncPool, UsageError
from rollout.store.reader import read_rows
from rollout.trainers.trl import Rollouts, ToolEnvs, shim
from tests.support import first_prompt
from tests.support.history import seeds
from tests.support.keywords import assert_has_every_keyword
from tests.support.mcp_server import mcp_url
from tests.support.processes import wait_until
from tests.support.trl_async import by_async_loop
from tests.support.trl_rigs import chat_tokenizer, make_trainer, right_word, scripted, tool_call

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:You are using")]

SETTINGS = {
    "max_steps": 1,
    "per_device_train_batch_size": 2,
    "num_generations": 2,
    "max_completion_length": 400,
    "shuffle_dataset": False,
}


def trainer_for(env, out, dataset, script, **settings):
    hooks = {"environment_factory": env}
    if isinstance(env, Rollouts):
        hooks = {"rollout_func": env, "reward_funcs": env.reward}
    return make_trainer(
        out,
        dataset,
        tokenizer=chat_tokenizer(),
        script=script,
        settings=SETTINGS | settings,
        **hooks,
    )


def trained(env, out, dataset, script, **settings):
    with env:
        (trainer := trainer_for(env, out, dataset, script, **settings)).train()
    return trainer


def first_row(trainer):
    [batch] = trainer.batches
    return batch["prompt_ids"][0][batch["prompt_mask"][0].bool()].tolist()


@pytest.mark.parametrize(
    ("has_tools", "options"),
    [
        *((False, each) for each in first_prompt.OPTIONS),
        (True, {}),
        (True, {"native_tools": False}),
    ],
)
def test_the_first_prompt_is_an_evaluations(tmp_path, has_tools, options):
    url, tasks = f"{mcp_url()}/stock" if has_tools else first_prompt.ENV, [first_prompt.TASK]
    expected = first_prompt.evaluated(chat_tokenizer(), url, **options)
    trainer = trained(Rollouts(url, **options), tmp_path, Rollouts.dataset(tasks), lambda _: "no")
    assert first_row(trainer) == expected
    seen, options = [], {"instructions": None, **options}
    by_async_loop(url, tmp_path, tasks, lambda _: "no", 1, (), on_episode=seen.append, **options)
    assert seen[0].turns[0].prompt_ids == expected
    text = chat_tokenizer().decode(expected)
    assert ("<tools>" in text) == (has_tools and "native_tools" not in options)


def test_a_datasets_system_text_is_the_option_of_that_name(tmp_path):
    dataset = Rollouts.dataset([first_prompt.TASK], system="Be brief.")
    trainer = trained(Rollouts(first_prompt.ENV), tmp_path, dataset, lambda _: "no")
    assert first_row(trainer) == first_prompt.evaluated(chat_tokenizer(), system="Be brief.")


def test_tool_envs_have_an_evaluations_messages(tmp_path):
    url, options = (
        f"{mcp_url()}/stock",
        {"system": "Be brief.", "template": "See {{ observation }}"},
    )
    tokenizer, dataset = chat_tokenizer(), ToolEnvs.dataset([first_prompt.TASK])
    ours = first_row(trained(ToolEnvs(url, **options), tmp_path, dataset, lambda _: "done"))
    expected = first_prompt.evaluated(tokenizer, url, **options)
    # The tools' schemas differ, since trl is given them without references.
    ours, expected = (tokenizer.decode(each).split("<tools>\n") for each in (ours, expected))
    assert ours[0] == expected[0] and "Be brief.\n\nAct by calling the tools." in ours[0]
    assert ours[1].split("\n</tools>")[1] == expected[1].split("\n</tools>")[1]


def test_a_reply_may_make_several_calls_and_the_log_shows_them(tmp_path):
    def script(text):
        calls = [tool_call("send", word="a"), tool_call("send", word="b")]
        return "done" if "<tool_response>" in text else "\n".join(calls)

    env = Rollouts(f"{mcp_url()}/subclass")
    trainer = trained(env, tmp_path, env.dataset(seeds(1)), script, log_completions=True)
    logged = trainer._logs["completion"][-1]
    assert [each["role"] for each in logged] == ["assistant", "tool", "tool", "assistant"]
    assert [each["content"] for each in logged[1:]] == ["sent a", "sent b", "done"]
    [batch] = trainer.batches
    written = batch["completion_ids"][0][(batch["completion_mask"] * batch["tool_mask"])[0].bool()]
    assert trainer.processing_class.decode(written) == f"{script('')}<|im_end|>done<|im_end|>"


def test_max_tokens_bounds_each_reply_and_the_engine(tmp_path):
    seen, drawn = [], []

    def generate(prompts, trainer):
        completions, logprobs = shim.generate(prompts, trainer)
        drawn.extend(completions)
        return completions, logprobs

    env = Rollouts("builtin:cue", max_tokens=2, generate=generate, on_episode=seen.append)
    endless = {"sequence_bias": [[[chat_tokenizer().encode("a")[0]], 100.0]]}
    trained(env, tmp_path, env.dataset(seeds(1)), None, generation_kwargs=endless)
    assert [len(each) for each in drawn] == [2] * 6
    assert [[turn.text for turn in each.turns] for each in seen] == [["aa"] * 3] * 2


def test_structured_gives_vllm_the_schema_and_is_refused_where_it_cannot_hold(tmp_path):
    def generate(prompts, trainer):
        return scripted(lambda _: '{"guess": 50}')(prompts, trainer)

    with Rollouts("builtin:guess", structured=True, max_steps=1, generate=generate) as env:
        trainer = trainer_for(env, tmp_path, dataset := env.dataset(seeds(1)), None)
        prompts = [dataset[0]["prompt"]] * 2
        with pytest.raises(UsageError, match="use_vllm=True"):
            env(prompts, trainer)
        engine = SimpleNamespace(return_sampling_mask=False, generation_kwargs={}, mode="server")
        trainer.use_vllm, trainer.vllm_generation = True, engine  # a stand-in for vLLM
        with pytest.raises(UsageError, match="vllm_importance_sampling_correction=False"):
            env(prompts, trainer)
        trainer.vllm_importance_sampling_correction = False
        trainer.model.train()
        columns = env(prompts, trainer)
    assert engine.generation_kwargs["structured_outputs"]["json"]["required"] == ["guess"]
    assert columns["prompt_ids"][0] == first_prompt.evaluated(chat_tokenizer(), structured=True)
    with pytest.raises(UsageError, match="leave out structured"):
        by_async_loop("builtin:guess", tmp_path, seeds(1), str, 1, (), structured=True)


def test_a_turn_that_takes_too_long_leaves_its_episode_out(tmp_path):
    seen = []

    def generate(prompts, trainer):
        env.connect().thread.run(asyncio.sleep, 0.2)  # on the loop that has the episodes' timers
        wait_until(lambda: env.stats().leased == 0)  # while the trainer is still generating
        return scripted(right_word)(prompts, trainer)

    env = Rollouts("builtin:cue", policy_timeout=0.1, generate=generate, on_episode=seen.append)
    trainer = trained(env, tmp_path, env.dataset(seeds(1)), None)
    assert [(each.outcome, each.steps) for each in seen] == [("policy_error", [])] * 2
    assert "policy_timeout" in str(seen[0].error) and not trainer.batches[0]["tool_mask"].any()


@pytest.mark.parametrize(
    ("bridge", "option", "reason"),
    [
        (Rollouts, {"images": True}, "use ToolEnvs"),
        (Rollouts, {"temperature": 0}, "the trainer's own config"),
        (Rollouts, {"max_step": 3}, "did you mean max_steps"),
        (ToolEnvs, {"reprompts": 1}, "use Rollouts"),
        (ToolEnvs, {"policy_timeout": 60}, "the quickest episodes would time out"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_with_the_reason(bridge, option, reason):
    with pytest.raises(UsageError, match=reason):
        bridge("builtin:cue", **option)


@pytest.mark.parametrize("option", [{"generate": scripted(str)}, {"max_wait": 0}])
def test_the_async_loop_refuses_the_options_for_batches(tmp_path, option):
    with pytest.raises(UsageError, match="override generate_one_turn"):
        by_async_loop("builtin:cue", tmp_path, seeds(1), str, 1, (), **option)


def test_a_bridges_settings_do_not_show_its_secrets():
    env = Rollouts("http://127.0.0.1:1", headers={"Authorization": "Bearer hunter2"})
    assert "hunter2" not in repr(vars(env))


def test_a_task_file_is_read_as_a_run_reads_it(tmp_path):
    (file := tmp_path / "tasks.csv").write_text("seed,answer\n5,1.50\n6,2.5\n7,3.5\n")
    seen = []
    env = Rollouts("builtin:cue", meta="answer", on_episode=seen.append)
    dataset = env.dataset(file, episodes=2)
    trained(env, tmp_path, dataset, right_word)
    assert len(dataset) == 2 and (seen[0].task, seen[0].meta) == ({"seed": 5}, {"answer": "1.50"})


def two_envs():
    cue, guess = Pool("builtin:cue", size=4), SyncPool("builtin:guess", size=4)
    own = {"max_steps": 1, "score": seven}
    return Mix({"cue": (cue, seeds(100), 3), "guess": (guess, iter(seeds(100)), 1, own)})


def seven(episode):
    return 7


def either(text):
    return '{"guess": 50}' if '"guess"' in text else right_word(text)


def test_each_env_of_a_mix_has_its_own_prompt_score_metrics_and_record(tmp_path):
    env = pickle.loads(pickle.dumps(Rollouts(mix := two_envs(), out=tmp_path / "record")))
    trainer = trained(env, tmp_path, env.dataset(mix), either, per_device_train_batch_size=8)
    rewards = trainer.logged("cue/episodes/reward") + trainer.logged("guess/episodes/reward")
    assert rewards == [pytest.approx(1), 7]
    assert trainer.logged("cue/pool/steps") + trainer.logged("guess/pool/steps") == [18, 2]
    stored = Counter((row.cell, row.task["seed"]) for row in read_rows(tmp_path / "record"))
    assert stored == {("cue", 0): 2, ("cue", 1): 2, ("cue", 2): 2, ("guess", 0): 2}


def test_each_env_of_a_mix_numbers_its_own_resets_in_any_order_of_rows(tmp_path):
    mix = Mix({name: (Pool("builtin:cue", size=4), seeds(2), 1) for name in "ab"})
    env, settings = Rollouts(mix, out=tmp_path / "record"), {"shuffle_dataset": True}
    trained(env, tmp_path, env.dataset(mix), right_word, per_device_train_batch_size=8, **settings)
    found = {(row.cell, row.task["seed"], row.deal) for row in read_rows(tmp_path / "record")}
    assert found == {(name, number, number) for name in "ab" for number in range(2)}


def by_sample(episode):
    """Fail the last member of a group of 4, and pay the others less the longer they played."""
    if episode.sample == 3:
        raise ValueError("no score")
    return episode.sample - len(episode.steps)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_in_a_mix_failures_are_left_out_and_quitting_is_judged_by_env(tmp_path):
    def member(name, score):  # with one session, so that its episodes start in order
        return Pool("builtin:guess", size=1), [{"seed": 0, "name": name}], 1, {"score": score}

    def template(meta, turn):
        resets[meta["name"]] += turn == 1
        return "QUIT" if resets[meta["name"]] == 3 else "Guess."

    def script(text):
        return "no" if "QUIT" in text else '{"guess": 1}'

    resets = Counter()
    mix = Mix({"a": member("a", by_sample), "b": member("b", lambda it: by_sample(it) + 10)})
    env = Rollouts(mix, template=template, meta="name", max_steps=3)
    groups = {"per_device_train_batch_size": 8, "num_generations": 4, "scale_rewards": "none"}
    [batch] = trained(env, tmp_path, env.dataset(mix), script, **groups).batches
    costly, free = batch["advantages"].view(2, 4).tolist()
    assert costly == pytest.approx([-1 / 3, 2 / 3, -1 / 3, 0])  # of -3, -2, and 2 lowered to -3
    assert free == pytest.approx([-2, -1, 3, 0])  # of 7, 8 and 12
    is_trained = (batch["completion_mask"] * batch["tool_mask"]).any(dim=1)
    assert is_trained.tolist() == [True, True, True, False] * 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_batch_frees_the_sessions_of_every_env(tmp_path, error):
    def generate(prompts, trainer):
        assert env.stats().leased == 8
        raise error

    with Rollouts(mix := two_envs(), generate=generate, max_wait=60) as env:
        trainer = trainer_for(env, tmp_path, dataset := env.dataset(mix), None)
        with pytest.raises(error):
            env([dataset[0]["prompt"]] * 4 + [dataset[2]["prompt"]] * 4, trainer)
        assert (env.stats().leased, env.stats().waiting) == (0, 0)


def test_the_async_loop_plays_a_mix(tmp_path):
    played = by_async_loop(mix := two_envs(), tmp_path, mix, either, 2, (), instructions=None)
    assert played.logged("cue/episodes/count") + played.logged("guess/episodes/count") == [12, 4]
    assert played.logged("guess/episodes/reward") == [7]


def test_a_mix_and_its_dataset_must_go_together(tmp_path):
    mixed, plain = Rollouts.dataset(two_envs()), Rollouts.dataset(seeds(2))
    assert len(mixed) == 100 + 33  # it ends with the first env's tasks, so the weights hold
    with pytest.raises(UsageError, match="made from a Mix"):
        trained(Rollouts("builtin:cue"), tmp_path, mixed, either)
    with pytest.raises(UsageError, match="names no env, and the Mix has cue, guess"):
        trained(Rollouts(two_envs()), tmp_path, plain, either)
    own = Dataset.from_list([{"prompt": "Play.", "env": "guess"}])
    assert trained(Rollouts(two_envs()), tmp_path, own, either).logged("reward") == [7]
    with pytest.raises(UsageError, match="give size to that"):
        Rollouts(two_envs(), size=4)
    with pytest.raises(UsageError, match="a dict of ToolEnvs"):
        ToolEnvs(two_envs())
    endless = Mix({"cue": (Pool("builtin:cue", size=1), iter(dict, None), 1)})
    with pytest.raises(UsageError, match="episodes="):
        Rollouts.dataset(endless)
    assert len(Rollouts.dataset(endless, episodes=5)) == 5


@pytest.mark.parametrize(("prompt", "asked"), [(10, 20), (95, 5)])
def test_the_async_loop_asks_for_no_more_than_max_tokens_or_the_context(prompt, asked):
    loop = SimpleNamespace(_post=lambda path, payload: payload["max_tokens"])
    shim.limit_async_turns(loop, context=100, max_tokens=20)
    assert loop._post("/v1/completions", {"prompt": [0] * prompt, "max_tokens": 50}) == asked


@pytest.mark.parametrize("bridge", [Rollouts, ToolEnvs])
def test_it_has_every_keyword_that_it_does_not_refuse(bridge):
    assert_has_every_keyword(bridge)
