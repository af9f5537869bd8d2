"""verl's own manager, workers, queue, buffer and advantages, on Ray. test_verl.py runs this."""

import os
import runpy
import statistics
import sys
import uuid
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import ray
import torch
import transfer_queue as tq
import verl.trainer
from datasets import Dataset, concatenate_datasets
from hydra import compose, initialize_config_dir
from verl import DataProto
from verl.trainer.ppo.padding_utils import upsample_batch_to_divisible_size
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.trainer.ppo.v1.replay_buffer import ReplayBuffer
from verl.trainer.ppo.v1.utils import compute_advantage_for_multi_trajectories
from verl.utils import tensordict_utils as tu
from verl.utils.dataset.rl_dataset import RLHFDataset, collate_fn
from verl.utils.import_utils import load_class_from_fqn

from rollout import AuthFailed, Mix, Pool, TooManyFailures, Tree, UsageError, training_rows
from rollout.agents.images import image_urls, open_image
from rollout.cluster import ray_shim
from rollout.store.reader import read_rows
from rollout.testing import FaultRelay
from rollout.trainers.verl import RolloutManager, Rollouts
from tests.support import first_prompt, public_names, side_calls, token_player, verl_rig
from tests.support.history import active, is_genuine, seeds
from tests.support.keywords import assert_has_every_keyword
from tests.support.picture_env import PictureAdapter
from tests.support.processes import ROOT, wait_until
from tests.support.token_player import (
    TREE,
    doubling,
    groups_of,
    headers_in,
    irrational,
    logprob,
    note,
)

URL, MODEL = os.environ["ENV_URL"], os.environ["MODEL_PATH"]
PICTURES = "local:tests.support.picture_env:Widening"
PROMPT, RESPONSE = 800, 400


def configured(*more):
    folder = Path(verl.trainer.__file__).with_name("config")
    settings = [
        f"actor_rollout_ref.model.path={MODEL}",
        "actor_rollout_ref.rollout.name=vllm",
        "actor_rollout_ref.rollout.n=4",
        f"actor_rollout_ref.rollout.max_model_len={verl_rig.CONTEXT}",
        "actor_rollout_ref.rollout.agent.num_workers=2",
        "algorithm.adv_estimator=grpo",
        f"data.max_prompt_length={PROMPT}",
        f"data.max_response_length={RESPONSE}",
        "data.filter_overlong_prompts=False",
        "transfer_queue.enable=True",
        "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
    ]
    with initialize_config_dir(str(folder), version_base=None):
        return compose("ppo_trainer", [*settings, *more])


def managing(env):
    return type("Manager", (RolloutManager,), {"env": env})


@pytest.fixture(scope="module")
def workers():
    """They take long to start, so the tests share them."""
    with ray_shim.on_loopback():
        ray.init(
            address="local", num_cpus=4, object_store_memory=10**8, **ray_shim.local_instance()
        )
        try:
            tq.init(configured().transfer_queue)
            manager = managing(Rollouts(URL)).create(configured(), verl_rig.Servers())
            yield manager.agent_loop_workers
        finally:
            tq.close()
            ray.shutdown()


class Trainer:
    """The rollout side of a step, in the calls that verl's trainer makes."""

    def __init__(self, manager, workers, folder):
        self.manager, self._file = manager(configured(), None), str(folder / "tasks.parquet")
        self.manager.agent_loop_workers = self._workers = workers

    def play(self, dataset, *, validate=False, step=5):
        for partition, left in (tq.kv_list() or {}).items():
            if left:
                tq.kv_clear(keys=list(left), partition_id=partition)
        dataset.to_parquet(self._file)
        rows = RLHFDataset(self._file, token_player.tokenizer(), configured().data)
        columns = collate_fn([rows[at] for at in range(len(rows))])
        self.uids = [str(uuid.uuid4()) for _ in range(len(rows))]
        batch = tu.get_tensordict(columns | {"uid": np.array(self.uids, dtype=object)})
        tu.assign_non_tensor_data(batch, "global_steps", step)
        if validate:
            tu.assign_non_tensor_data(batch, "validate", True)
        partition = "val" if validate else "train"
        tags = [{"is_prompt": True, "status": "pending", "global_steps": step} for _ in self.uids]
        tq.kv_batch_put(keys=self.uids, partition_id=partition, tags=tags)
        self.manager.generate_sequences(batch)
        buffer = ReplayBuffer("sync", {}, None, "drop", {}, poll_interval=0.05)
        try:
            self.batch, _ = buffer.sample(
                global_steps=step, partition_id=partition, batch_size=len(rows)
            )
        finally:
            taken = ray.get([it.__ray_call__.remote(verl_rig.take_played) for it in self._workers])
            self.episodes = [episode for each in taken for episode in each]
        return groups_of(self.episodes)

    def get(self, *fields):
        keys, partition = self.batch.keys, self.batch.partition_id
        return tq.kv_batch_get(keys=keys, partition_id=partition, select_fields=list(fields))

    def rows(self, field):
        """By the task's place, the sample and the row."""
        places = (key.split("_") for key in self.batch.keys)
        places = ((self.uids.index(uid), int(sample), int(row)) for uid, sample, row in places)
        return dict(zip(places, list(self.get(field)[field]), strict=True))

    def advantages(self, task, size=4):
        data = DataProto(batch=self.get("uid", "response_mask", "rm_scores").to_padded_tensor())
        data.batch["token_level_rewards"] = data.batch["rm_scores"]
        data.non_tensor_batch["uid"] = np.array(data.batch.pop("uid").tolist(), dtype=object)
        data = compute_advantage_for_multi_trajectories(data, self.batch.keys, "grpo")
        found = dict(zip(self.batch.keys, data.batch["advantages"][:, 0].tolist(), strict=True))
        return [found.get(f"{self.uids[task]}_{sample}_0") for sample in range(size)]

    def step(self, *settings):
        """Run the trainer's own padding, advantages and metrics. Return each row's `turns_in`."""
        config = configured("critic.enable=False", *settings)
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
        trainer._get_n_gpus_for_throughput = lambda: 1
        batch, self.metrics = upsample_batch_to_divisible_size(self.batch, 7, 2), {}
        old = tq.kv_batch_get(batch.keys, batch.partition_id, ["rollout_log_probs"])
        old.rename_key_("rollout_log_probs", "old_log_probs")
        tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=old)
        batch = trainer._compute_advantage(batch, metrics=self.metrics)
        trainer._compute_metrics(batch, self.metrics, {"step": 1}, global_steps=5, epoch=0)
        ids, masks, advantages = map(self.rows, ("input_ids", "response_mask", "advantages"))
        return {
            key: token_player.turns_in(*(it[key].tolist() for it in (ids, masks, advantages)))
            for key in sorted(ids)
        }


@pytest.fixture
def trainer(workers, tmp_path):
    def trainer(url=URL, *, count=1, **options):
        env = Rollouts(url, on_episode=note, **{"instructions": "Add.", **options})
        return Trainer(managing(env), workers[:count], tmp_path)

    yield trainer
    ray.get([each.__ray_call__.remote(verl_rig.close_pool) for each in workers])
    wait_until(lambda: active(URL) == active(f"{URL}/unseeded") == 0)


def close_to(advantages):
    return pytest.approx(advantages, abs=1e-3)  # verl adds 1e-6 to the deviation, and we 1e-4


def test_rows_and_advantages_are_exact_under_cuts(trainer, tmp_path, capsys):
    with FaultRelay(URL, rate=0.15) as relay:
        verl = trainer(relay.url, count=2, out=tmp_path / "out", instructions=None)
        groups = verl.play(Rollouts.dataset(seeds(4, length=3), prompt="Go.", system="Be brief."))
        fields = ("prompts", "responses", "response_mask", "rollout_log_probs", "rm_scores")
        prompts, responses, masks, logprobs, scores = map(verl.rows, fields)
        assert len(prompts) == 16 and all(map(is_genuine, verl.episodes))
        for (seed, sample, _), response in responses.items():
            episode, key = groups[seed].episodes[sample], (seed, sample, 0)
            last = episode.turns[-1]
            whole = [*prompts[key].tolist(), *response.tolist()]
            assert whole == [*last.prompt_ids, *last.completion_ids] and len(episode.steps) == 3
            written = [token for turn in episode.turns for token in turn.completion_ids]
            assert response[masks[key].bool()].tolist() == written
            assert logprobs[key][masks[key].bool()].tolist() == list(map(logprob, written))
            assert scores[key].sum() == scores[key][-1] == sum(it.reward for it in episode.steps)
        for seed, group in groups.items():
            assert verl.advantages(seed) == close_to(group.advantages())
        assert {(it["min_global_steps"], it["max_global_steps"]) for it in verl.batch.tags} == {
            (4, 5)
        }
        verl.play(Rollouts.dataset(seeds(2, length=1)), validate=True)

    lines = [each for each in capsys.readouterr().out.splitlines() if each.startswith("worker-")]
    figures = [dict(each.split(":") for each in line.split(" - ")[1:]) for line in lines]
    assert [each["episodes/count"] for each in figures] == ["8", "8"]
    assert sum(int(each["pool/replays"]) for each in figures) > 0
    for name, own in {"worker-0": [0, 1], "worker-1": [2, 3]}.items():  # and none of validation
        stored = [(it.task["seed"], it.policy_version) for it in read_rows(tmp_path / "out" / name)]
        assert sorted(stored) == sorted([(seed, 4) for seed in own] * 4)


@pytest.mark.parametrize("options", first_prompt.OPTIONS)
def test_the_first_prompt_is_an_evaluations(trainer, options):
    verl = trainer(first_prompt.ENV, **{"instructions": None, **options})
    verl.play(Rollouts.dataset([first_prompt.TASK]))
    expected = first_prompt.evaluated(token_player.tokenizer(), **options)
    assert verl.rows("prompts")[0, 0, 0].tolist() == expected


@pytest.fixture
def vision_model(workers):
    ray.get(workers[0].__ray_call__.remote(verl_rig.use_vision_model, True))
    yield
    ray.get(workers[0].__ray_call__.remote(verl_rig.use_vision_model, False))


@pytest.mark.parametrize("native", [True, False])
def test_the_first_prompt_with_mcp_tools_is_an_evaluations(trainer, vision_model, native):
    url, tokenizer = f"{os.environ['MCP_URL']}/stock", token_player.vision_tokenizer()
    verl = trainer(url, instructions=None, native_tools=native)
    verl.play(Rollouts.dataset([first_prompt.TASK]))
    expected = first_prompt.evaluated(tokenizer, url, native_tools=native)
    assert verl.rows("prompts")[0, 0, 0].tolist() == expected
    assert ("<tools>" in tokenizer.decode(expected)) == native


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, [[100, 110]]), ({"history": 0}, [[100], [110]]), ({"thinking": "strip"}, None)],
)
def test_the_loss_gets_the_images_that_the_sampler_got(
    trainer, workers, vision_model, options, rows
):
    verl = trainer(PICTURES, adapter=PictureAdapter, images=True, **options)
    ray.get(workers[0].__ray_call__.remote(verl_rig.take_asked))
    verl.play(Rollouts.dataset([{"seed": 1}]))
    asked = ray.get(workers[0].__ray_call__.remote(verl_rig.take_asked))
    sent = {tuple(ids): more["image_data"] for ids, more in asked}
    fields = ("input_ids", "responses", "response_mask", "multi_modal_inputs", "position_ids")
    ids, responses, masks, pixels, positions = map(verl.rows, fields)
    [first] = (each for each in verl.episodes if each.sample == 0)
    processor, turns, reds = verl_rig.vision_processor(), first.turns, []
    assert len(turns) == 2 and len(ids) % 4 == 0
    for key in sorted(key for key in ids if key[1] == 0):
        whole = ids[key].tolist()
        [last] = (it for it in turns if [*it.prompt_ids, *it.completion_ids] == whole)
        images = sent[tuple(last.prompt_ids)]
        reds.append([each.getpixel((0, 0))[0] for each in images])
        text = processor.apply_chat_template(list(last.messages), add_generation_prompt=True)
        theirs = processor(text=[text], images=images, return_tensors="pt")
        assert processor.decode(theirs["input_ids"][0]) == processor.decode(list(last.prompt_ids))
        assert torch.equal(pixels[key]["pixel_values"], theirs["pixel_values"])
        assert not masks[key][responses[key] == processor.image_token_id].any()
        assert positions[key].shape == (4, len(whole)) and positions[key][1, -1] < len(whole) - 1
    assert reds == rows if rows else reds[-1] == [100, 110]


def test_each_row_of_a_harness_has_the_images_of_its_own_chat(trainer, vision_model):
    verl = trainer(PICTURES, adapter=PictureAdapter, images=True, harness=side_calls.with_pictures)
    verl.play(Rollouts.dataset([{"seed": 1}]))
    ids, pixels = map(verl.rows, ("input_ids", "multi_modal_inputs"))
    [first] = (each for each in verl.episodes if each.sample == 0)
    processor, (_, last, aside) = verl_rig.vision_processor(), first.turns
    chat, side = sorted(key for key in ids if key[1] == 0)
    images = list(map(open_image, image_urls(last.messages)))  # the processor changes the messages
    text = processor.apply_chat_template(list(last.messages), add_generation_prompt=True)
    theirs = processor(text=[text], images=images, return_tensors="pt")
    assert processor.decode(theirs["input_ids"][0]) == processor.decode(list(last.prompt_ids))
    assert ids[chat].tolist() == [*last.prompt_ids, *last.completion_ids] and len(images) == 2
    assert torch.equal(pixels[chat]["pixel_values"], theirs["pixel_values"])
    assert ids[side].tolist() == [*aside.prompt_ids, *aside.completion_ids]
    assert "pixel_values" not in (pixels[side] or {})


def test_a_reply_with_an_images_placeholder_is_left_out(trainer, vision_model):
    verl = trainer(PICTURES, adapter=PictureAdapter, images=True)
    parts = [Rollouts.dataset([{"seed": n}], prompt=p) for n, p in enumerate(["", "PAINT"])]
    groups = verl.play(concatenate_datasets(parts))
    assert {task for task, _, _ in verl.rows("responses")} == {0}
    assert "only an image may fill" in str(groups[1].episodes[0].error)


def test_images_are_refused_for_a_model_that_cannot_see(trainer):
    with pytest.raises(UsageError, match="need a Qwen vision model"):
        trainer(images=True).play(Rollouts.dataset(seeds(1)))


def test_each_env_of_a_mix_numbers_its_own_resets(trainer, tmp_path):
    mix = Mix({name: (Pool(URL, size=4), seeds(3, length=1), 1) for name in "ab"})
    trainer(mix, count=2, out=tmp_path / "out").play(Rollouts.dataset(mix))
    rows = [row for each in (tmp_path / "out").iterdir() for row in read_rows(each)]
    found = {(row.cell, row.task["seed"], row.deal) for row in rows}
    assert found == {(name, number, number) for name in "ab" for number in range(3)}


def test_a_mix_plays_each_row_on_its_own_env(trainer):
    pools = Pool(URL, size=4), Pool(f"{URL}/unseeded", size=4)
    mix = Mix(
        {
            "a": (pools[0], seeds(9, length=1), 2),
            "b": (pools[1], seeds(1, length=2), 1, {"score": token_player.costly}),
        }
    )
    verl = trainer(mix)
    verl.play(Rollouts.dataset(mix, episodes=3))
    found = Counter((each.env, len(each.steps), each.reward < 0) for each in verl.episodes)
    assert found == {("a", 1, False): 8, ("b", 2, True): 4} and len(verl.batch.keys) == 12


def test_structured_sends_the_schema_and_max_tokens_bounds_a_reply(trainer, workers):
    ray.get(workers[0].__ray_call__.remote(verl_rig.use_engine, "sglang"))
    try:
        verl = trainer(first_prompt.ENV, structured=True, max_steps=1)
        verl.play(Rollouts.dataset([first_prompt.TASK]))
    finally:
        ray.get(workers[0].__ray_call__.remote(verl_rig.use_engine, "vllm"))
        ray.get(workers[0].__ray_call__.remote(verl_rig.close_pool))
    assert [each.steps[0].action for each in verl.episodes] == [{"guess": 50}] * 4
    verl = trainer(max_tokens=5, reprompts=1)
    verl.play(Rollouts.dataset(seeds(1), prompt="RAMBLE"))
    assert [len(turn.completion_ids) for turn in verl.episodes[0].turns] == [5, 5]


def test_a_lost_member_is_in_neither_the_loss_nor_the_baseline(trainer):
    with FaultRelay(f"{URL}/unseeded") as relay:
        relay.plan(*[None] * 14, "after")  # of 16 requests, so a step
        verl = trainer(relay.url, restarts=0, score=lambda episode: [1, 2, 4, 8][episode.sample])
        [group] = verl.play(Rollouts.dataset(seeds(1, length=3))).values()
    assert sorted(each.outcome for each in group.episodes) == ["done"] * 3 + ["lost"]
    assert len(verl.batch.keys) == 3 and verl.advantages(0) == close_to(group.advantages())
    print("verl:", group.rewards, verl.advantages(0), group.advantages())


UNSCALED = "algorithm.norm_adv_by_std_in_grpo=False"


def advantages_in(rows):
    return [[advantage for _, _, advantage in row] for row in rows.values()]


@pytest.mark.parametrize("options", [{}, {"size": 1}, {"history": 0}])
def test_a_tree_generates_and_trains_on_each_turn_once(trainer, workers, tmp_path, options):
    verl = trainer(**TREE, score=doubling, out=tmp_path / "out", **options)
    ray.get(workers[0].__ray_call__.remote(verl_rig.take_asked))
    [group] = verl.play(Rollouts.dataset(seeds(1, length=3), prompt="VARY")).values()
    assert len(ray.get(workers[0].__ray_call__.remote(verl_rig.take_asked))) == 10
    written = {id(turn): len(turn.completion_ids) for it in group.episodes for turn in it.turns}
    assert sum(each.usage["completion"] for each in group.episodes) == sum(written.values())
    assert all(map(is_genuine, group.episodes))
    assert len({turn.extra["request_id"] for it in group.episodes for turn in it.turns}) == 2
    rows, expected = verl.step(UNSCALED), token_player.WHOLE_TREE
    assert list(chain(*advantages_in(rows))) == list(chain(*expected))
    assert len(rows) == (10 if "history" in options else 4)
    token_player.assert_each_turn_is_trained_once(rows.values(), group.episodes)
    assert verl.metrics["critic/score/mean"] == 3.75
    assert token_player.stored_advantages(tmp_path / "out/worker-0") == expected


def test_a_failed_root_leaves_its_shared_step_to_its_branch(trainer):
    verl = trainer(**TREE, score=token_player.doubling_but_the_first)
    [group] = verl.play(Rollouts.dataset(seeds(1, length=3), prompt="VARY")).values()
    assert advantages_in(verl.step(UNSCALED)) == token_player.WITHOUT_A_ROOT
    scale = statistics.stdev([2, 4, 8])
    token_player.assert_each_turn_is_trained_once(verl.step().values(), group.episodes, scale)


@pytest.mark.parametrize("at", [[1, 2], "entropy"])
def test_forks_bias_neither_the_logged_score_nor_validation(trainer, at):
    with FaultRelay(URL, rate=0.02) as relay:
        verl = trainer(relay.url, tree=Tree(at), resume="replay", reprompts=0, score=irrational)
        dataset = Rollouts.dataset(seeds(8, length=4), prompt="VARY QUIT")
        verl.play(dataset)
        token_player.assert_each_turn_is_trained_once(verl.step(UNSCALED).values(), verl.episodes)
        token_player.assert_forks_would_bias(verl.episodes, verl.metrics["critic/score/mean"])
        assert any(it.branched_from for it in verl.episodes) and all(map(is_genuine, verl.episodes))
        verl.play(dataset.select([0, 1]).add_column("__rollout_n__", [4, 4]), validate=True)
    assert [(it.branched_from, it.weight) for it in verl.episodes] == [(None, 1)] * 8


def test_equal_states_give_each_turn_its_credit(trainer):
    verl = trainer(credit="states", score=doubling, size=1)
    [group] = verl.play(Rollouts.dataset(seeds(1, length=2), prompt="VARY PAIRS")).values()
    rows = verl.step(UNSCALED)
    token_player.assert_each_turn_is_trained_once(rows.values(), group.episodes)
    assert any(first != second for first, second in advantages_in(rows))


def test_a_group_score_is_the_reward_except_in_validation(trainer):
    verl = trainer(**TREE, score=doubling, group_score=token_player.reversed_order)
    dataset = Rollouts.dataset(seeds(1, length=3), prompt="VARY")
    verl.play(dataset)
    expected = [[-each for each in leaf] for leaf in token_player.WHOLE_TREE]
    assert advantages_in(verl.step(UNSCALED)) == expected
    assert verl.metrics["critic/score/mean"] == -3.75
    verl.play(dataset.add_column("__rollout_n__", [4]), validate=True)
    assert sorted(each.sum() for each in verl.rows("rm_scores").values()) == [1, 2, 4, 8]


def test_quitting_never_pays(trainer):
    verl = trainer(score=token_player.costly)
    groups = verl.play(Rollouts.dataset(seeds(8, length=2), prompt="QUIT"))
    token_player.assert_quitting_never_pays(groups, verl.advantages)


def test_a_turn_stops_at_the_templates_end_whatever_the_models_own(workers):
    asking = workers[0].__ray_call__.remote(verl_rig.stop_ids_for_a_base_model, Rollouts(URL))
    stops = token_player.tokenizer().convert_ids_to_tokens(ray.get(asking))
    assert {"<|im_end|>", "<|endoftext|>"} <= set(stops)


def test_a_lone_survivor_is_left_out_too_except_in_validation(trainer):
    def score(episode):
        return 1 / (episode.sample == 0 or episode.task["seed"])

    verl, dataset = trainer(score=score), Rollouts.dataset(seeds(2, length=1))
    dataset = dataset.add_column("__rollout_n__", [3, 2])
    assert verl.play(dataset)[0].rewards == [1, None, None]
    assert set(verl.rows("rm_scores")) == {(1, 0, 0), (1, 1, 0)}
    verl.play(dataset, validate=True)
    assert set(verl.rows("rm_scores")) == {(0, 0, 0), (1, 0, 0), (1, 1, 0)}


def test_a_group_shares_a_seed_and_a_seed_column_is_used(trainer):
    verl = trainer()
    groups = verl.play(Rollouts.dataset([{"length": 1}] * 3).add_column("seed", [77, None, None]))
    assert 77 in groups and [len(each.episodes) for each in groups.values()] == [4, 4, 4]
    assert all(map(is_genuine, verl.episodes))


def test_an_episode_of_several_rows_counts_once(trainer):
    verl = trainer(history=0, metrics={"acc": lambda episode: len(episode.steps)})
    [group] = verl.play(Rollouts.dataset(seeds(1, length=3))).values()
    responses = verl.rows("responses")
    assert len(responses) == 12 and verl.advantages(0) == close_to(group.advantages())
    for (_, sample, row), response in responses.items():
        assert response.tolist() == training_rows(group.episodes[sample])[row].completion_ids
    extra = verl.rows("extra_fields")[0, 0, 2]
    assert extra["reward_extra_info"] == {"metrics/acc": 3, "episodes/unfinished": 0}


def trained_ids(verl):
    """By the task's place and the sample, the ids in each row that are trained on."""
    masks, found = verl.rows("response_mask"), defaultdict(list)
    for key, response in verl.rows("responses").items():
        found[key[:2]].append(response[masks[key].bool()].tolist())
    return found


def test_a_harness_is_trained_on_the_ids_that_were_sampled_in_all_its_rows(trainer):
    verl = trainer(harness="tests.support.side_calls:with_side_calls", count=2)
    groups = verl.play(Rollouts.dataset(seeds(2, length=3)))
    found = trained_ids(verl)
    assert len(found) == 8 and all(map(is_genuine, verl.episodes))
    for (seed, sample), rows in found.items():
        side_calls.assert_has_three_rows(groups[seed].episodes[sample], rows)
    assert verl.advantages(1) == close_to(groups[1].advantages())


def test_a_harness_that_calls_no_model_crashes_or_overfills_a_side_call(trainer):
    verl = trainer(harness=side_calls.odd_ones)
    groups = verl.play(Rollouts.dataset(seeds(3, length=1)))
    found = trained_ids(verl)
    assert found[0, 0] == [[]] and verl.rows("rm_scores")[0, 0, 0].sum() == groups[0].rewards[0]
    assert groups[1].rewards == [None] * 4 and {task for task, _ in found} == {0, 2}
    assert found[2, 0] == [list(groups[2].episodes[0].turns[0].completion_ids)]


def test_an_aborted_turn_goes_on_under_the_next_weights(trainer):
    verl = trainer()
    [group] = verl.play(Rollouts.dataset(seeds(1, length=2), prompt="ABORT")).values()
    for (_, sample), [row] in trained_ids(verl).items():
        episode = group.episodes[sample]
        assert row == [token for turn in episode.turns for token in turn.completion_ids]
        assert len(episode.steps) == 2 and episode.turns[0].logprobs[:5] == [*map(logprob, row[:5])]
    assert {(it["min_global_steps"], it["max_global_steps"]) for it in verl.batch.tags} == {(4, 6)}


def test_the_envs_text_is_never_a_control_token(trainer):
    verl = trainer(observations="text")
    verl.play(Rollouts.dataset(seeds(1, length=2), prompt="ECHO"))
    response = verl.rows("responses")[0, 0, 0].tolist()
    assert "<|im_start|>system" in token_player.tokenizer().decode(response)
    assert headers_in(response) == 2  # the env's turn, and the model's second


def test_each_limit_ends_an_episode_unfinished_or_leaves_it_out(trainer):
    prompts = ["", "RAMBLE", "RAMBLE" + " a" * 650, " a" * PROMPT, "EMPTY"]
    parts = [Rollouts.dataset([{"seed": n, "length": 99}], prompt=p) for n, p in enumerate(prompts)]
    verl = trainer(unfinished_reward=-100)
    groups = verl.play(concatenate_datasets(parts))
    prompts, responses, scores = map(verl.rows, ("prompts", "responses", "rm_scores"))
    assert {task for task, _, _ in responses} == {0, 1, 2}
    long = groups[0].episodes[0]
    assert long.outcome == "truncated" and len(responses[0, 0, 0]) <= RESPONSE
    assert scores[0, 0, 0].sum() == sum(step.reward for step in long.steps) - 100 > -100
    assert (len(responses[1, 0, 0]), scores[1, 0, 0].sum()) == (RESPONSE, -100)
    assert len(prompts[2, 0, 0]) + len(responses[2, 0, 0]) == verl_rig.CONTEXT - 1
    assert "data.max_prompt_length is 800" in str(groups[3].episodes[0].error)
    assert groups[4].rewards == [None] * 4


def test_too_many_failures_stop_the_trainer(trainer):
    verl = trainer(score=lambda episode: 1 / (episode.task["seed"] == 0))
    verl.play(Rollouts.dataset(seeds(1, length=1)))
    with pytest.raises(RuntimeError, match="no materializable trajectories"):
        verl.play(Rollouts.dataset(seeds(15, length=1)[1:]))
    with pytest.raises(TooManyFailures, match="of the last 50 episodes failed"):
        verl.play(Rollouts.dataset(seeds(1)))


def test_a_refused_token_stops_the_trainer(trainer):
    with token_player.locked_url() as url:
        verl = trainer(url)
        with pytest.raises(RuntimeError, match="no materializable trajectories"):
            verl.play(Rollouts.dataset(seeds(1)))
        with pytest.raises(AuthFailed, match="401"):
            verl.play(Rollouts.dataset(seeds(1)))


@pytest.mark.parametrize(
    ("setting", "options", "fix"),
    [
        ("trainer.use_v1=False", {}, "set trainer.use_v1=True"),
        ("reward.reward_model.enable=True", {}, "call the reward model from score="),
        ("actor_rollout_ref.rollout.enable_rollout_routing_replay=True", {}, "replay=False"),
        ("data.max_response_length=9", {"episode_tokens": 10}, "leave episode_tokens out"),
        ("algorithm.rollout_correction.rollout_is=token", {"structured": True}, "structured out"),
        ("algorithm.adv_estimator=rloo", {"history": 1}, "adv_estimator=grpo"),
        ("algorithm.adv_estimator=rloo", {"harness_command": "true"}, "adv_estimator=grpo"),
        ("algorithm.adv_estimator=gae", {"tree": Tree()}, "adv_estimator=grpo"),
        ("algorithm.use_kl_in_reward=True", {"credit": "states"}, "use_kl_loss=True"),
        ("actor_rollout_ref.actor.policy_loss.loss_mode=geo_mean", {"tree": Tree()}, "loss_mode"),
        ("actor_rollout_ref.rollout.n=1", {"tree": Tree()}, "rollout.n to 2 or more"),
    ],
)
def test_settings_that_would_spoil_the_rewards_are_refused(setting, options, fix):
    with pytest.raises(UsageError, match=fix):
        managing(Rollouts(URL, **options)).create(configured(setting), None)


def test_the_example_passes_verls_checks_and_its_manager_plays(workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])
    monkeypatch.setattr(sys, "argv", ["grpo_verl.py", f"actor_rollout_ref.model.path={MODEL}"])
    with patch("verl.trainer.main_ppo.run_ppo") as run_ppo:
        runpy.run_path(str(ROOT / "examples/grpo_verl.py"), run_name="__main__")
    config = run_ppo.call_args.args[0]
    name = config.actor_rollout_ref.rollout.agent.agent_loop_manager_class
    manager = load_class_from_fqn(name, "AgentLoopManager")
    manager(config, None)
    verl = Trainer(manager, workers, tmp_path)
    verl.play(Dataset.from_parquet(config.data.train_files).select(range(2)))
    assert len(verl.batch.keys) == 8
    assert len(list(read_rows(tmp_path / "grpo-out/episodes/worker-1"))) == 4

    assert active(URL) > 0
    for worker in workers:  # as Ray ends them with their trainer
        ray.kill(worker)
    wait_until(lambda: active(URL) == 0)


def test_the_public_surface_is_the_pinned_one():
    public_names.check(*public_names.bridge("verl"))


def test_it_has_every_keyword_that_it_does_not_refuse():
    assert_has_every_keyword(Rollouts)
