"""Real trl trainers against a real openenv server."""

import json
import os
import pickle
import queue
import runpy
import subprocess
import sys
from contextlib import ExitStack, suppress
from statistics import fmean, stdev
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from datasets import Dataset
from trl import AsyncGRPOConfig
from trl.generation import vllm_generation
from trl.trainer.async_grpo_trainer import AsyncRolloutWorker, RolloutSample

from examples.grpo_tiny import tiny_model
from rollout import (
    AuthFailed,
    ConnectFailed,
    PoolTimeout,
    RetryPolicy,
    TooManyFailures,
    UsageError,
)
from rollout.agents.chat_tokens import ChatTokenizer
from rollout.pool.session import Session
from rollout.testing import FaultRelay
from rollout.trainers.trl import Rollouts, ToolEnvs, shim
from rollout_envs.adapters.tools import ToolsAdapter
from rollout_envs.builtin.cue import CueAdapter
from tests.support.cue import ADAPTER, APP
from tests.support.history import active, seeds
from tests.support.processes import ROOT, Server, free_port, wait_until
from tests.support.trl_rigs import (
    Recording,
    chat_tokenizer,
    cues_in,
    make_trainer,
    right_word,
    scripted,
    three_right_calls,
    tool_call,
    tools_shown,
)

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:You are using"),
    pytest.mark.filterwarnings("error:members of one group"),
]

SMALL = {"max_steps": 1, "per_device_train_batch_size": 8, "num_generations": 4}
CHAT = {**SMALL, "max_completion_length": 600}


@pytest.fixture(scope="module")
def shared_server():
    with Server(APP) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    wait_until(lambda: active(shared_server.url) == 0)  # no test leaves a session open


def cue_rollouts(url, **options):
    return Rollouts(url, **{"adapter": ADAPTER, "instructions": "", **options})


def trainer_for(env, out, *, tasks=None, rewards=(), **options):
    dataset = options.pop("dataset", None) or env.dataset(tasks or seeds(1000))
    return make_trainer(
        out, dataset, rollout_func=env, reward_funcs=[env.reward, *rewards], **options
    )


def one_chat_step(env, out, settings=None, **options):
    settings = CHAT | (settings or {})
    with env:
        trainer = trainer_for(env, out, tokenizer=chat_tokenizer(), settings=settings, **options)
        trainer.train()
    return trainer


def episodes_of(batch):
    return [row["episode"] for row in batch["rows"]]


def assert_learned(trainer):
    rewards = trainer.logged("reward")
    before, after = fmean(rewards[:3]), fmean(rewards[-10:])
    print(f"mean reward {before:.2f} -> {after:.2f}")
    assert before < 0.3
    assert after >= 0.9


def test_grpo_learns(server, tmp_path):
    with cue_rollouts(server.url) as env:
        trainer = trainer_for(env, tmp_path)
        trainer.train()
    assert_learned(trainer)
    assert set(trainer.logged("pool/steps")) == {96}
    assert set(trainer.logged("pool/reconnects")) == {0}


def test_grpo_learns_through_cuts_and_a_restart(server, tmp_path):
    restarts = []

    def generate(prompts, trainer):
        if trainer.state.global_step == 30 and len(prompts[0]) > 1 and not restarts:
            server.stop()  # in mid-episode
            restarts.append(server.start())
        return shim.generate(prompts, trainer)

    with FaultRelay(server.url, rate=0.02) as relay:
        with cue_rollouts(relay.url, generate=generate) as env:
            trainer = trainer_for(env, tmp_path)
            trainer.train()
        print(f"{relay.injected.total()} of {relay.requests} requests cut")
        assert relay.injected.total() > 0.015 * relay.requests
    assert_learned(trainer)
    assert restarts
    assert trainer.logged("pool/replays")[30] > 8
    assert set(trainer.logged("episodes/failed")) == {0}


def cutting_odd_episodes(relay, word):
    """A script for a pool of one, in which the next request is the step of this turn."""
    started = []

    def script(text):
        if len(cues_in(text)) == 1:
            started.append(text)
        elif len(cues_in(text)) == 2 and len(started) % 2 == 0:
            relay.plan("after")
        return word(text, len(started) - 1)

    return script


def test_the_cut_half_of_a_group_scores_like_the_intact_half(server, tmp_path):
    def frozen(text, number):
        return right_word(text) if cues_in(text)[-1] != "blue" else "no"

    with FaultRelay(server.url) as relay:
        env = cue_rollouts(relay.url, size=1)
        script = cutting_odd_episodes(relay, frozen)
        trainer = one_chat_step(env, tmp_path, {"max_steps": 6}, script=script)
        assert relay.injected["after"] == 24
    rewards = [each.reward for batch in trainer.batches for each in episodes_of(batch)]
    assert rewards[0::2] == rewards[1::2]
    assert len(set(rewards)) > 1
    assert all(batch["advantages"].abs().max() < 0.01 for batch in trainer.batches)


def bonus_for_silence(completions, **kwargs):
    return [1.0 if each[0]["content"] else 100.0 for each in completions]


def test_a_lost_episode_is_one_masked_row_outside_the_baseline(server, tmp_path):
    with FaultRelay(server.url) as relay:
        env = cue_rollouts(relay.url, size=1, resume="off", restarts=0)
        script = cutting_odd_episodes(relay, lambda text, n: "no" if n % 4 else right_word(text))
        trainer = one_chat_step(
            env, tmp_path, {"scale_rewards": "none"}, script=script, rewards=[bonus_for_silence]
        )
    [batch] = trainer.batches
    assert [each.outcome for each in episodes_of(batch)] == ["done", "lost"] * 4
    assert batch["advantages"].tolist() == pytest.approx([0.5, 0, -0.5, 0] * 2)
    assert batch["completion_mask"][1::2].sum(1).tolist() == [1] * 4
    assert not (batch["completion_mask"] * batch["tool_mask"])[1::2].any()
    assert trainer.logged("reward") == [pytest.approx(1.5)]
    assert trainer.logged("episodes/failed") == [0.5]
    assert trainer.logged("pool/lost") == [4]


def test_lost_episodes_move_no_weight_and_then_stop_the_run(server, tmp_path):
    def varied(completions, **kwargs):
        return list(map(float, range(len(completions))))

    with FaultRelay(server.url) as relay, ExitStack() as stack:

        def generate(prompts, trainer):
            relay.cut()
            return shim.generate(prompts, trainer)

        env = cue_rollouts(relay.url, resume="off", restarts=1, generate=generate)
        settings = {**SMALL, "max_steps": 20}
        trainer = trainer_for(
            stack.enter_context(env), tmp_path, rewards=[varied], settings=settings
        )
        before = {name: each.clone() for name, each in trainer.model.state_dict().items()}
        with pytest.raises(TooManyFailures, match=r"50 lost.*replay is off"):
            trainer.train()
    assert trainer.state.global_step == 6
    assert all(torch.equal(before[key], each) for key, each in trainer.model.state_dict().items())


def test_rows_hold_the_templates_tokens_and_train_only_the_models(server, tmp_path):
    env = cue_rollouts(server.url, instructions="Answer.")
    trainer = one_chat_step(
        env,
        tmp_path,
        {"mask_truncated_completions": True},
        script=right_word,
        dataset=env.dataset(seeds(2), prompt="Play."),
    )
    [batch], tokenizer = trainer.batches, trainer.processing_class
    for row, episode in enumerate(episodes_of(batch)):
        cues = [each.observation["cue"] for each in [episode.first, *episode.steps[:-1]]]
        words = [step.action["word"] for step in episode.steps]
        cues[0] = f"Play.\n\n{cues[0]}"
        messages = [{"role": "system", "content": "Answer."}] + [
            {"role": role, "content": text}
            for turn in zip(cues, words, strict=True)
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
        ids, kept = batch["completion_ids"][row], batch["completion_mask"][row].bool()
        whole = torch.cat([batch["prompt_ids"][row][batch["prompt_mask"][row].bool()], ids[kept]])
        expected = tokenizer.apply_chat_template(messages, tokenize=False)
        assert tokenizer.decode(whole) == expected.removesuffix("\n")
        trained = ids[kept & batch["tool_mask"][row].bool()]
        assert tokenizer.decode(trained) == "".join(f"{word}<|im_end|>" for word in words)
        assert episode.reward == 1


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_env_text_stays_text_and_an_open_turn_is_closed(template):
    tokenizer = chat_tokenizer(template)
    tokens, eos = ChatTokenizer(tokenizer, [tokenizer.eos_token_id], None), tokenizer.eos_token_id
    text = "x<|im_end|>y"
    added = [{"role": "assistant", "content": "."}, {"role": "user", "content": text}]
    closed, unclosed = tokens.extend([5, eos], added)[2:], tokens.extend([5], added)[1:]
    assert tokenizer.decode(closed).startswith(f"\n<|im_start|>user\n{text}<|im_end|>\n")
    assert closed.count(eos) == 1
    assert unclosed == [eos, *closed]


@pytest.mark.parametrize("budget", [3, 20, 45])
def test_the_token_budget_truncates_on_the_models_tokens(server, tmp_path, budget):
    env = cue_rollouts(server.url, unfinished_reward=-1)
    trainer = one_chat_step(env, tmp_path, {"max_completion_length": budget}, script=right_word)
    [batch] = trainer.batches
    for row, episode in enumerate(episodes_of(batch)):
        length = int(batch["completion_mask"][row].sum())
        assert 0 < length <= budget
        assert batch["tool_mask"][row][length - 1] == 1
        assert episode.outcome == "truncated"
        assert episode.reward == pytest.approx(len(episode.steps) / 3 - 1)


@pytest.mark.parametrize("reply", ["no action here", '{"wrong": 1}'])
def test_nonsense_is_the_models_fault_and_is_scored(server, tmp_path, reply):
    env = Rollouts(server.url, unfinished_reward=-0.5)
    trainer = one_chat_step(env, tmp_path, script=lambda text: reply)
    assert trainer.logged("reward") == [-0.5]
    assert trainer.logged("episodes/unfinished") == [1]
    assert trainer.batches[0]["tool_mask"].all()
    assert '"word"' in trainer.processing_class.decode(trainer.batches[0]["prompt_ids"][0])


def test_plain_prompts_get_a_seed_per_group_and_a_short_last_batch_works(server, tmp_path):
    prompts = Dataset.from_dict({"prompt": ["sky"] * 5})
    settings = {**SMALL, "max_steps": 2, "per_device_eval_batch_size": 8}
    with cue_rollouts(server.url, size=8) as env:
        trainer = trainer_for(env, tmp_path, dataset=prompts, settings=settings)
        trainer.train()
        metrics = trainer.evaluate(prompts)
    drawn = [[each.task["seed"] for each in episodes_of(batch)] for batch in trainer.batches]
    assert list(map(len, drawn)) == [8, 8, 8, 8, 4]
    groups = [set(batch[i : i + 4]) for batch in drawn for i in range(0, len(batch), 4)]
    assert list(map(len, groups)) == [1] * 9
    assert len(set.union(*groups)) == 9
    assert metrics["eval_episodes/failed"] == 0


def test_a_server_with_too_few_slots_queues(server, tmp_path):
    trainer = one_chat_step(cue_rollouts(f"{server.url}/slots3"), tmp_path, script=right_word)
    assert trainer.logged("reward") == [1]
    assert trainer.logged("pool/refusals")[0] > 0


def test_an_env_that_ignores_its_seed_is_warned_about(server, tmp_path):
    # The first two may draw one cue by chance, and differ only after a step.
    with pytest.warns(UserWarning, match="one group .*different .*in 'cue'"):
        one_chat_step(cue_rollouts(f"{server.url}/unseeded"), tmp_path, script=right_word)


def test_a_failing_generate_and_a_missing_server_reach_the_caller(server, tmp_path):
    def broken(prompts, trainer):
        raise MemoryError("out of memory")

    with pytest.raises(MemoryError):
        one_chat_step(cue_rollouts(server.url, generate=broken), tmp_path)
    with pytest.raises(UsageError, match="one list for each"):
        one_chat_step(cue_rollouts(server.url, generate=lambda *_: ([], None)), tmp_path)
    nowhere = cue_rollouts(f"127.0.0.1:{free_port()}", retry=RetryPolicy(first_contact=0))
    with pytest.raises(ConnectFailed):
        one_chat_step(nowhere, tmp_path)


def test_a_samplers_logprobs_line_up_with_the_tokens(server, tmp_path):
    def generate(prompts, trainer):
        completions, _ = scripted(right_word)(prompts, trainer)
        return completions, [[-0.25] * len(each) for each in completions]

    [batch] = one_chat_step(cue_rollouts(server.url, generate=generate), tmp_path).batches
    trained = batch["completion_mask"] * batch["tool_mask"]
    assert torch.equal(batch["sampling_per_token_logps"], -0.25 * trained)


def test_settings_pickle_before_and_after_use_and_connect_lazily(server, tmp_path):
    env = pickle.loads(pickle.dumps(cue_rollouts(server.url)))
    assert active(server.url) == 0
    with env:
        trainer_for(env, tmp_path, settings=SMALL).train()
        copy = pickle.loads(pickle.dumps(env))
        assert (env.stats().steps, copy.stats().steps) == (24, 0)
    with pytest.raises(UsageError, match="size is 0"):
        Rollouts(server.url, size=0)


def test_filtered_sampling_under_vllm_is_refused(server, tmp_path):
    with cue_rollouts(server.url) as env:
        trainer = trainer_for(env, tmp_path, settings=SMALL)
        trainer.use_vllm, trainer._last_loaded_step = True, 0  # a stand-in for vLLM
        trainer.vllm_generation = SimpleNamespace(return_sampling_mask=True)
        with pytest.raises(UsageError, match="top_p, top_k and min_p"):
            trainer.train()
        trainer.vllm_generation.return_sampling_mask = False
        shim.check_sampling(trainer)


def test_tensor_parallel_ranks_are_refused(server, tmp_path):
    with cue_rollouts(server.url) as env:
        trainer = trainer_for(env, tmp_path, settings=SMALL)
        with pytest.raises(UsageError, match="tp_size"):
            trainer._tp_size = 2
            env([[{"role": "user", "content": ""}]], trainer)


def test_a_sleeping_vllm_gets_its_weights_once_a_batch(server, tmp_path, monkeypatch):
    """trl's own `VLLMGeneration`, over a stand-in for the engine."""
    llm, tokenizer, asked = MagicMock(), chat_tokenizer(), []

    def generate(prompts, sampling_params, **options):
        assert not engine._llm_weights_sleeping
        asked.append(sampling_params["stop_token_ids"])
        ids = [*tokenizer.encode("sky"), tokenizer.eos_token_id]
        scores = [{each: SimpleNamespace(logprob=-1.0, rank=1)} for each in ids]
        outputs = [SimpleNamespace(token_ids=ids, logprobs=scores)]
        return [SimpleNamespace(**each, outputs=outputs) for each in prompts]

    monkeypatch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
    monkeypatch.setattr(vllm_generation.VLLMGeneration, "_init_vllm", lambda self: None)
    with cue_rollouts(server.url) as env:
        settings = CHAT | {"max_steps": 2}
        trainer = trainer_for(env, tmp_path, tokenizer=tokenizer, settings=settings)
        engine = trainer.vllm_generation = vllm_generation.VLLMGeneration(
            trainer.model, trainer.accelerator, tokenizer, mode="colocate", enable_sleep_mode=True
        )
        engine.llm, llm.generate = llm, generate
        engine._llm_weights_sleeping = engine._llm_kv_cache_sleeping = True
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.train()
    assert len(asked) >= 6 and all(tokenizer.eos_token_id in each for each in asked)
    assert llm.reset_prefix_cache.call_count == llm.sleep.call_count == 2
    assert engine.enable_sleep_mode and engine._llm_weights_sleeping


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_a_base_models_turn_stops_at_either_end_token_and_keeps_it(server, tmp_path, end):
    tokenizer, drawn = chat_tokenizer(), []
    tokenizer.eos_token = "<|endoftext|>"
    token = tokenizer.convert_tokens_to_ids(end)

    def generate(prompts, trainer):
        completions, logprobs = shim.generate(prompts, trainer)
        drawn.extend(completions)
        return completions, logprobs

    always = {"generation_kwargs": {"sequence_bias": [[[token], 100.0]], "max_new_tokens": 4}}
    with cue_rollouts(server.url, generate=generate) as env:
        plain = Dataset.from_dict({"prompt": ["Play."] * 2})  # so trl looks at no template
        trainer = trainer_for(
            env, tmp_path, dataset=plain, tokenizer=tokenizer, settings=CHAT | always
        )
        trainer.train()
    [batch] = trainer.batches
    assert drawn == [[token]] * 24
    trained = (batch["completion_mask"] * batch["tool_mask"]).bool()
    assert batch["completion_ids"][trained].tolist() == [token] * 24


def test_an_unsupported_trl_is_named(monkeypatch):
    monkeypatch.setattr(shim, "_RELEASE", "1.16")
    with pytest.raises(ImportError, match=r"trl 1\.20 and 1\.21, and 1\.16 is installed"):
        shim.check_version()


def test_two_ranks_share_a_seed_and_generate_in_step(server, tmp_path):
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "tests.support.trl_ranks", server.url, tmp_path]
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            variables = {**os.environ, **common, "RANK": rank, "LOCAL_RANK": rank}
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=variables)))
            stack.callback(ranks[-1].kill)
        assert [each.wait(600) for each in ranks] == [0, 0]
    first, second = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in "01")
    assert first["calls"] == second["calls"] >= 3
    assert len({*first["seeds"], *second["seeds"]}) == 1
    assert first["advantages"] == second["advantages"] == [0, 0]
    assert first["reward"] == [6]
    # The second rank's episodes quit at once, so only the first has seen that steps cost.
    assert first["with_costs"] == pytest.approx([0.75, -0.25])
    assert second["with_costs"] == pytest.approx([-0.25, -0.25])
    assert first["harness_tokens"] == second["harness_tokens"] == 6
    assert first["refused"] == second["refused"] == ["tree", "credit", "group_score"]
    # Each rank has a tree of its own, and the scale is that of both.
    scale = stdev([0, 1, 0, 11]) + 1e-4
    assert first["tree"] == pytest.approx([-0.5 / scale, 0, 0.5 / scale])
    assert second["tree"] == pytest.approx([-5.5 / scale, 0, 5.5 / scale])
    own, totals = zip(first["tree_tokens"], second["tree_tokens"], strict=True)
    assert totals == (sum(own), sum(own))


def test_the_hosted_example_runs_on_a_small_model(server, tmp_path, monkeypatch):
    tokenizer = chat_tokenizer()
    tokenizer.save_pretrained(tmp_path / "model")
    tiny_model(tokenizer).save_pretrained(tmp_path / "model")
    options = "--model model --cpu --tasks 1 --batch 8 --turn-tokens 4"
    monkeypatch.setattr(sys, "argv", ["grpo_hosted.py", server.url, *options.split()])
    monkeypatch.chdir(tmp_path)
    script = runpy.run_path(str(ROOT / "examples" / "grpo_hosted.py"))
    assert script["trainer"].state.log_history[0]["pool/resets"] == 8
    assert (tmp_path / "grpo-out" / "model.safetensors").exists()


def one_tool_step(envs, out, script, *, dataset=None, settings=None, **hooks):
    trainer = make_trainer(
        out,
        dataset or envs.dataset(seeds(8), prompt="Play."),
        tokenizer=chat_tokenizer(),
        script=script,
        settings=CHAT | (settings or {}),
        environment_factory=envs,
        **hooks,
    )
    trainer.train()
    return trainer


def test_a_step_through_environment_factory(server, tmp_path):
    with pickle.loads(pickle.dumps(ToolEnvs(server.url, adapter=ADAPTER))) as envs:
        trainer = one_tool_step(envs, tmp_path, three_right_calls, settings={"max_steps": 2})
        assert envs.stats().leased == 0
    assert trainer.logged("reward") == [1, 1]
    assert trainer.logged("tools/call_frequency") == [3, 3]
    assert trainer.logged("pool/steps") == [24, 24]
    shown = trainer.processing_class.decode(trainer.batches[0]["completion_ids"][0])
    assert shown.count("The episode is over.") == 1


def test_tools_come_from_the_servers_schema_and_tasks_from_the_columns(server, tmp_path):
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": "Go."}], "seed": 7}] * 2)

    def two_at_once(text):
        return "done" if "<tool_response>" in text else "\n".join([tool_call("act", word="x")] * 2)

    with ToolEnvs(server.url, unfinished_reward=-1) as envs:
        trainer = one_tool_step(envs, tmp_path, two_at_once, dataset=rows)
    episodes = [each.episode for each in trainer.environments]
    assert [(each.task, len(each.steps), each.reward) for each in episodes] == [
        ({"seed": 7}, 2, -1)
    ] * 8
    assert {(each.outcome, each.answer) for each in episodes} == {("done", "done")}


@pytest.mark.parametrize(
    "last", ["", "<tool_call>{", "a long answer " * 50, tool_call("act", word="x" * 500)]
)
def test_a_tool_chat_that_is_cut_short_or_ends_on_nothing_is_a_forfeit(server, tmp_path, last):
    with ToolEnvs(server.url, adapter=ADAPTER, forfeit_reward=-2) as envs:
        trainer = one_tool_step(envs, tmp_path, lambda text: last, settings={"max_steps": 1})
    episodes = [each.episode for each in trainer.environments]
    assert {(each.outcome, each.answer, each.reward) for each in episodes} == {
        ("truncated", None, -2)
    }


def test_an_mcp_envs_tools_become_the_models(server, tmp_path):
    def script(text):
        return "done" if text.count("<tool_response>") == 2 else tool_call("add", amount=2)

    with ToolEnvs(f"{server.url}/tally", adapter=ToolsAdapter) as envs:
        trainer = one_tool_step(envs, tmp_path, script)
    prompt = trainer.processing_class.decode(trainer.batches[0]["prompt_ids"][0])
    [tool] = tools_shown(prompt).values()
    assert (tool["name"], tool["description"]) == ("add", "Add to the total.")
    assert tool["parameters"]["required"] == ["amount"]
    assert tool["parameters"]["properties"]["sign"]["enum"] == ["plus", "minus"]
    assert trainer.logged("reward") == [2 + 4]


def test_a_loss_behind_a_tool_is_unscored_despite_a_second_reward(server, tmp_path, monkeypatch):
    divisors, compute_loss = [], Recording._compute_loss

    def noting(self, model, inputs):
        divisors.append(int(inputs["num_items_in_batch"]))
        return compute_loss(self, model, inputs)

    monkeypatch.setattr(Recording, "_compute_loss", noting)

    def numbered(completions, **kwargs):
        return [0.0, 1.0, 2.0, 3.0] * 2

    with FaultRelay(server.url) as relay:
        turns = []

        def script(text):
            turns.append(text)
            if len(turns) == 9:
                relay.plan("after")
            return three_right_calls(text)

        with ToolEnvs(relay.url, adapter=ADAPTER, resume="off") as envs:
            settings = {"scale_rewards": "none"}
            trainer = one_tool_step(
                envs, tmp_path, script, reward_funcs=numbered, settings=settings
            )
    outcomes = [each.episode.outcome for each in trainer.environments]
    assert sorted(outcomes) == ["done"] * 7 + ["lost"]
    trained = trainer.batches[0]["tool_mask"].any(dim=1).tolist()
    assert trained == [outcome == "done" for outcome in outcomes]
    [batch] = trainer.batches
    assert divisors == [(batch["completion_mask"] * batch["tool_mask"]).sum()]
    group, lost = divmod(outcomes.index("lost"), 4)
    mean = fmean({0, 1, 2, 3} - {lost})
    expected = [0 if row == lost else row - mean for row in range(4)]
    advantages = trainer.batches[0]["advantages"].view(2, 4)
    assert advantages[group].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("where", ["step", "render"])
def test_an_error_behind_a_tool_stops_the_run_unseen_by_the_model(
    server, tmp_path, monkeypatch, where
):
    turns, faults = [], [AuthFailed("the token has expired")]
    owner = Session if where == "step" else CueAdapter
    original = getattr(owner, where)

    def failing_once(*args):
        if turns and faults:
            raise faults.pop()
        return original(*args)

    def script(text):
        turns.append(text)
        return "done" if "<tool_response>" in text else three_right_calls(text)

    monkeypatch.setattr(owner, where, failing_once)
    with ToolEnvs(server.url, adapter=ADAPTER) as envs:
        with pytest.raises(AuthFailed):
            one_tool_step(envs, tmp_path, script)
        assert envs.stats().leased == 0
    assert not any("expired" in text for text in turns)


@pytest.mark.parametrize(
    ("path", "size", "error"), [("/slots3", 256, PoolTimeout), ("", 4, UsageError)]
)
def test_a_batch_of_tool_envs_that_cannot_fit_fails_before_any_turn(
    server, tmp_path, path, size, error
):
    turns = []
    envs = ToolEnvs(server.url + path, adapter=ADAPTER, size=size)
    with envs, pytest.raises(error, match=r"all 8 episodes.*can never fit.*Rollouts"):
        one_tool_step(envs, tmp_path, turns.append)
    assert turns == []


def test_trls_async_worker_runs_the_loop(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CUE_URL", server.url)
    from accelerate import PartialState

    from tests.support.trl_loops import ScriptedLoop, flat_bonus

    PartialState()
    tokenizer = chat_tokenizer()
    config = AsyncGRPOConfig(
        str(tmp_path),
        num_generations=4,
        use_cpu=True,
        bf16=False,
        max_concurrent_rollouts=4,
        score_centering=False,
    )
    worker = AsyncRolloutWorker(
        config,
        loop_cls=ScriptedLoop,
        model_name="scripted",
        dataset=Rollouts.dataset(seeds(8)),
        reward_funcs=[flat_bonus],
        processing_class=tokenizer,
        eos_token_ids=[tokenizer.eos_token_id],
    )
    samples = []
    worker.start()
    try:
        while len(samples) < 6:
            worker.check_health(300)
            with suppress(queue.Empty):
                samples.append(worker.rollout_buffer.get(timeout=0.2))
        metrics = [worker.metrics_queue.get(timeout=60) for _ in range(8)]
        worker._stop_event_mp.set()
        wait_until(lambda: drained(worker))
        assert worker._process.exitcode == 0
    finally:
        worker.stop()

    assert all(isinstance(each, RolloutSample) for each in samples)
    assert [each.group_id for each in samples] == [0, 0, 0, 1, 1, 1]  # less the one that crashed
    assert [each.metrics["reward_trained"] for each in samples] == [2, 1, 1] * 2
    assert [each.advantage for each in samples[:3]] == pytest.approx([2**0.5, *[-(0.5**0.5)] * 2])
    wrong = samples[1]
    assert tokenizer.decode(wrong.input_ids[wrong.completion_mask == 1]) == "no<|im_end|>" * 3
    assert set(wrong.old_log_probs[wrong.completion_mask == 1]) == {-0.5}
    assert sum(each.get("pool/steps_count", 0) for each in metrics) >= 9


def drained(worker):
    """A process cannot exit while its queues hold what nobody has read."""
    for each in (worker.rollout_buffer, worker.metrics_queue):
        with suppress(queue.Empty):
            while True:
                each.get_nowait()
    return not worker._process.is_alive()
