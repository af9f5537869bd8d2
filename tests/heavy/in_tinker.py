"""The cookbook's own rollouts, advantages and loop, with no service. test_tinker.py runs this."""

import asyncio
import io
import itertools
import json
import os
import pickle
import runpy
import sys
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from PIL import Image
from tinker_cookbook.image_processing_utils import get_image_processor
from tinker_cookbook.renderers import get_renderer
from tinker_cookbook.rl import data_processing, train
from tinker_cookbook.rl.data_processing import (
    assemble_training_data,
    compute_advantages,
    trajectory_to_data,
)
from tinker_cookbook.rl.metric_util import compute_trajectory_metrics
from tinker_cookbook.rl.rollout_strategy import FailFast, MinViableGroup, RetryOnFailure
from tinker_cookbook.rl.rollouts import (
    do_group_rollout_and_filter_constant_reward,
    set_rollout_executor,
)
from tinker_cookbook.rl.types import EnvGroupBuilder
from transformers import Qwen2VLImageProcessorPil

from rollout import AuthFailed, Mix, Pool, RolloutError, TooManyFailures, Tree, UsageError
from rollout.agents.harness import attempt
from rollout.agents.images import image_urls
from rollout.agents.training_rows import turns_by_row
from rollout.store.reader import read_rows
from rollout.testing import FaultRelay
from rollout.trainers.tinker import Rollouts, step_credit
from tests.support import first_prompt, public_names, side_calls, token_player
from tests.support.history import active, is_genuine, seeds
from tests.support.keywords import assert_has_every_keyword
from tests.support.picture_env import PictureAdapter
from tests.support.processes import ROOT, until, wait_until
from tests.support.token_player import (
    TREE,
    doubling,
    groups_of,
    headers_in,
    irrational,
    logprob,
    note,
    played,
    tokenizer,
)

URL, MODEL = os.environ["ENV_URL"], os.environ["MODEL_PATH"]
PICTURES = "local:tests.support.picture_env:Widening"
NO_RETRY = MinViableGroup(max_retries=0)


class Sampler:
    """In place of a `SamplingClient`."""

    def __init__(self, failing=()):
        self._calls, self._failing = itertools.count(), failing

    async def sample(self, prompt, num_samples, sampling_params):
        if (call := next(self._calls)) in self._failing:
            raise ConnectionError("the service is away")
        assert tokenizer().eos_token_id in sampling_params.stop
        text = [token for chunk in prompt.chunks for token in getattr(chunk, "tokens", ())]
        ids, logprobs = token_player.reply(text, call, sampling_params.max_tokens)
        reason = "stop" if ids[-1] in sampling_params.stop else "length"
        drawn = SimpleNamespace(tokens=ids, logprobs=logprobs, stop_reason=reason, sequence_id=None)
        return SimpleNamespace(sequences=[drawn], prompt_cache_hit_tokens=0)


class Done(Future):
    def __init__(self, **fields):
        super().__init__()
        self.set_result(fields.get("value") or SimpleNamespace(**fields))

    def __await__(self):
        return asyncio.wrap_future(self).__await__()


class Service:
    """In place of a `ServiceClient` and its `TrainingClient`. It keeps what it is to train on."""

    def __init__(self):
        self.batches = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        pass

    def create_lora_training_client(self, *args, **kwargs):
        return Done(value=self)

    def save_weights_and_get_sampling_client(self, **kwargs):
        return Done(value=Sampler())

    def create_sampling_client(self, *args, **kwargs):
        return Done(value=Sampler())

    def forward_backward(self, data, **kwargs):
        self.batches.append(data)
        return Done(loss_fn_outputs=[each.loss_fn_inputs for each in data], metrics={})

    def optim_step(self, parameters):
        return Done(metrics={})

    def save_state(self, name, **kwargs):
        return Done(path=name)

    save_weights_for_sampler = save_state


@pytest.fixture(autouse=True)
def service():
    played.clear()
    with (
        patch("tinker.ServiceClient", return_value=Service()) as client,
        patch.object(train, "fetch_model_pricing", return_value=None),
    ):
        yield client.return_value
    wait_until(lambda: active(URL) == active(f"{URL}/unseeded") == 0)


def rollouts(url=URL, **options):
    return Rollouts(url, on_episode=note, **{"instructions": "Add.", "tokenizer": MODEL, **options})


def play(env, tasks, strategy=NO_RETRY, sampler=None, executor=None, group_size=4, **options):
    """The cookbook's groups, for one batch of all the tasks."""

    async def batch():
        set_rollout_executor(executor)
        builder = env.dataset(tasks, batch_size=len(tasks), group_size=group_size, **options)
        dataset, _ = await builder()
        arguments = {"max_tokens": 500, "temperature": 1, "strategy": strategy}
        arguments["do_remove_constant_reward_groups"] = False
        client = sampler or Sampler()
        return await asyncio.gather(
            *(
                do_group_rollout_and_filter_constant_reward(client, each, **arguments)
                for each in dataset.get_batch(0)
            )
        )

    return asyncio.run(batch())


def run_training(env, folder, tasks, test_tasks=None, **settings):
    dataset = env.dataset(tasks, batch_size=15, group_size=4, test_tasks=test_tasks)
    names = {"model_name": MODEL, "recipe_name": "test", "log_path": str(folder)}
    config = train.Config(
        dataset_builder=dataset, learning_rate=1, max_tokens=50, **names, **settings
    )
    asyncio.run(train.main(config))


def tokens_of(trajectory):
    last = trajectory.transitions[-1]
    return [*last.ob.to_ints(), *last.ac.tokens]


def assert_same_advantages(theirs, ours):
    """The cookbook orders a group as it ended, and does not divide by the deviation."""
    found = zip(theirs.trajectories_G, compute_advantages([theirs])[0].tolist(), strict=True)
    found = {tuple(tokens_of(trajectory)): advantage for trajectory, advantage in found}
    last_turns = (each.turns[-1] for each in ours.episodes)
    found = [found.get((*each.prompt_ids, *each.completion_ids)) for each in last_turns]
    assert found == pytest.approx(ours.advantages(scale=False), abs=1e-5)
    return found


def test_rows_and_advantages_are_exact_under_cuts(tmp_path):
    with FaultRelay(URL, rate=0.15) as relay, rollouts(relay.url, out=tmp_path) as env:
        groups = play(env, seeds(4, length=3), prompt="Go.", system="Be brief.")
        stats = env.stats()
    assert len(played) == 16 and all(map(is_genuine, played)) and stats.replays > 0
    for seed, ours in groups_of(played).items():
        assert_same_advantages(groups[seed], ours)
        paid = [sum(step.reward for step in each.steps) for each in ours.episodes]
        assert sorted(groups[seed].get_total_rewards()) == sorted(paid)
        for trajectory in groups[seed].trajectories_G:
            [datum] = trajectory_to_data(trajectory, 1.0)  # one, as the context only grew
            inputs = {name: each.to_torch() for name, each in datum.loss_fn_inputs.items()}
            written = [token for each in trajectory.transitions for token in each.ac.tokens]
            assert inputs["target_tokens"][inputs["mask"].bool()].tolist() == written
            assert inputs["logprobs"][inputs["mask"].bool()].tolist() == list(map(logprob, written))
    logged = compute_trajectory_metrics(groups, [[]] * 4)
    assert logged["env/all/episodes/count"] == 16
    assert logged["env/all/pool/replays"] == stats.replays
    assert sorted(row.task["seed"] for row in read_rows(tmp_path)) == sorted([0, 1, 2, 3] * 4)


@pytest.mark.parametrize("options", first_prompt.OPTIONS)
def test_the_first_prompt_is_an_evaluations(options):
    with rollouts(first_prompt.ENV, **{"instructions": None, **options}) as env:
        [group] = play(env, [first_prompt.TASK], group_size=1)
    shown = group.trajectories_G[0].transitions[0].ob.to_ints()
    assert shown == first_prompt.evaluated(tokenizer(), **options)


@pytest.mark.parametrize("native", [True, False])
def test_the_first_prompt_with_mcp_tools_is_an_evaluations(native):
    url, tokens = f"{os.environ['MCP_URL']}/stock", token_player.vision_tokenizer()
    with rollouts(url, tokenizer=tokens, instructions=None, native_tools=native) as env:
        [group] = play(env, [first_prompt.TASK], group_size=1)
    shown = group.trajectories_G[0].transitions[0].ob.to_ints()
    assert shown == first_prompt.evaluated(tokens, url, native_tools=native)
    assert ("<tools>" in tokens.decode(shown)) == native


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("model"))
    token_player.vision_tokenizer().save_pretrained(folder)
    Qwen2VLImageProcessorPil().save_pretrained(folder)
    return folder


def pictures(model, **options):
    return rollouts(PICTURES, adapter=PictureAdapter, tokenizer=model, images=True, **options)


def images_in(model_input):
    """The shade of red of each, to the nearest ten since they are JPEGs, and its tokens."""
    chunks = [each for each in model_input.chunks if each.type == "image"]
    return [
        (round(Image.open(io.BytesIO(it.data)).getpixel((0, 0))[0], -1), it.length) for it in chunks
    ]


def as_text(model_input):
    decode = token_player.vision_tokenizer().decode
    return "".join(
        str(hash(each.data)) if each.type == "image" else decode(list(each.tokens))
        for each in model_input.chunks
    )


@pytest.mark.parametrize(
    ("options", "rows"), [({}, [[(100, 4), (110, 6)]]), ({"history": 0}, [[(100, 4)], [(110, 6)]])]
)
def test_images_are_where_the_cookbook_puts_them_and_not_in_the_loss(vision_model, options, rows):
    with pictures(vision_model, **options) as env:
        [group] = play(env, [{"seed": 1}], group_size=1)
    [trajectory], [episode] = group.trajectories_G, played
    pixels = get_image_processor(vision_model)
    renderer = get_renderer("qwen3_vl_instruct", token_player.vision_tokenizer(), pixels)
    for turn, transition in zip(episode.turns, trajectory.transitions, strict=True):
        chat = [dict(each) for each in turn.messages]
        for each in chat:
            if urls := image_urls([each]):
                each["content"] = [*each["content"][:-1], {"type": "image", "image": urls[0]}]
        assert as_text(transition.ob) == as_text(renderer.build_generation_prompt(chat))
        assert transition.ob.length == len(turn.prompt_ids)  # so the limits count the images
    data = trajectory_to_data(trajectory, 1.0)
    assert [images_in(each.model_input) for each in data] == rows
    trained = [token for row in trained_ids(trajectory) for token in row]
    assert trained == [token for turn in episode.turns for token in turn.completion_ids]


def test_each_row_of_a_harness_has_the_images_of_its_own_chat(vision_model):
    with pictures(vision_model, harness=side_calls.with_pictures) as env:
        [group] = play(env, [{"seed": 1}], group_size=1)
    [trajectory], [episode] = group.trajectories_G, played
    data = trajectory_to_data(trajectory, 1.0)
    assert [images_in(each.model_input) for each in data] == [[(100, 4), (110, 6)], []]
    trained = [token for row in trained_ids(trajectory) for token in row]
    assert trained == [token for turn in episode.turns for token in turn.completion_ids]


def test_the_loop_trains_on_images(vision_model, service, tmp_path):
    with pictures(vision_model) as env:
        run_training(env, tmp_path, [{"seed": 1}], rollout_error_tolerance=NO_RETRY)
    shown = [images_in(each.model_input) for each in service.batches[0]]
    assert shown == [[(100, 4), (110, 6)]] * 4


def test_a_reply_with_an_images_placeholder_is_left_out(vision_model):
    with pictures(vision_model) as env, pytest.raises(RolloutError, match="only an image may"):
        play(env, [{"seed": 1}], FailFast(), group_size=1, prompt="PAINT")


def test_images_are_refused_for_a_model_that_cannot_see():
    with pytest.raises(UsageError, match="use a Qwen vision model"):
        rollouts(images=True)


def test_a_mix_plays_each_task_on_its_own_env(service, tmp_path):
    pools = Pool(URL, size=4), Pool(f"{URL}/unseeded", size=4)
    mix = Mix(
        {
            "a": (pools[0], seeds(9, length=1), 2),
            "b": (pools[1], seeds(1, length=2), 1, {"score": token_player.costly}),
        }
    )
    with rollouts(mix) as env:
        run_training(env, tmp_path, mix, rollout_error_tolerance=NO_RETRY)
    found = Counter((each.env, len(each.steps), each.reward < 0) for each in played)
    assert found == {("a", 1, False): 12, ("b", 2, True): 4} and len(service.batches[0]) == 16
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert (logged["env/all/a/pool/steps"], logged["env/all/b/pool/steps"]) == (12, 8)


def test_each_env_of_a_mix_numbers_its_own_resets(service, tmp_path):
    """A hosted env picks its problem by that number, so with gaps it would skip some."""
    mix = Mix({name: (Pool(URL, size=4), seeds(2, length=1), 1) for name in "ab"})
    with rollouts(mix, out=tmp_path / "record") as env:
        run_training(env, tmp_path, mix, rollout_error_tolerance=NO_RETRY)
    found = {(row.cell, row.deal) for row in read_rows(tmp_path / "record")}
    assert found == {("a", 0), ("a", 1), ("b", 0), ("b", 1)}


def test_max_tokens_bounds_a_reply_and_structured_is_refused():
    with rollouts(max_tokens=5, reprompts=1) as env:
        [group] = play(env, seeds(1), group_size=1, prompt="RAMBLE")
    assert [len(each.ac.tokens) for each in group.trajectories_G[0].transitions] == [5, 5]
    with pytest.raises(UsageError, match="takes no schema"):
        rollouts(structured=True)


def test_a_turn_that_takes_too_long_leaves_its_episode_out():
    class Slow(Sampler):
        is_first = True

        async def sample(self, *args, **kwargs):
            is_first, self.is_first = self.is_first, False
            while is_first and not any(each.outcome == "policy_error" for each in played):
                await asyncio.sleep(0.01)
            return await super().sample(*args, **kwargs)

    with rollouts(policy_timeout=3) as env:
        [group] = play(env, seeds(1, length=1), sampler=Slow())
    assert len(group.trajectories_G) == 3
    assert [each.error_type for each in group.rollout_errors] == ["EpisodeLeftOut"]


def trained_ids(trajectory):
    """The ids that are trained on, in each row."""
    data = trajectory_to_data(trajectory, 1.0)
    inputs = [{name: it.to_torch() for name, it in each.loss_fn_inputs.items()} for each in data]
    return [each["target_tokens"][each["mask"].bool()].tolist() for each in inputs]


def test_a_harness_is_trained_on_the_ids_that_were_sampled_in_all_its_rows():
    with rollouts(harness=side_calls.with_side_calls) as env:
        [group] = play(env, seeds(1, length=3))
    assert len(played) == len(group.trajectories_G) == 4 and all(map(is_genuine, played))
    for trajectory, reward in zip(group.trajectories_G, group.get_total_rewards(), strict=True):
        main, *side = trained_ids(trajectory)
        [episode] = (
            each
            for each in played
            if main == [token for turn in turns_by_row(each)[0] for token in turn.completion_ids]
        )
        side_calls.assert_has_three_rows(episode, [main, *side])
        assert reward == episode.reward


def test_a_harness_is_not_trained_on_a_call_that_it_gave_up_or_past_its_stop_string(monkeypatch):
    monkeypatch.setattr(attempt, "SECONDS_AFTER_THE_END", 0.1)
    sampling, given_up = threading.Event(), threading.Event()

    class Slow(Sampler):
        async def sample(self, prompt, *args, **kwargs):
            if "Slow" in tokenizer().decode(prompt.to_ints()):
                sampling.set()
                await until(given_up.is_set)
            return await super().sample(prompt, *args, **kwargs)

    async def agent(context):
        await side_calls.ask(context, [side_calls.user("Add.")], stop=[":"])
        slow = asyncio.create_task(side_calls.ask(context, [side_calls.user("Slow")]))
        await until(sampling.is_set)
        slow.cancel()
        await context.step({"add": 1})

    def score(episode):
        given_up.set()
        return 1

    with rollouts(harness=agent, score=score) as env:
        [group] = play(env, seeds(1, length=1), sampler=Slow(), group_size=1)
    [[row]] = map(trained_ids, group.trajectories_G)
    assert tokenizer().decode(row) == '{"add":' and group.get_total_rewards() == [1]


def test_a_harness_that_calls_no_model_or_crashes_is_left_out():
    with rollouts(harness=side_calls.odd_ones) as env, pytest.warns(match="no_model_calls"):
        groups = play(env, seeds(3, length=1))
    assert [each and len(each.trajectories_G) for each in groups] == [None, None, 4]


def losing_one(strategy, **options):
    def score(episode):
        return 2**episode.sample

    with FaultRelay(f"{URL}/unseeded") as relay, rollouts(relay.url, score=score, **options) as env:
        relay.plan(*[None] * 14, "after")  # of 16 requests, so a step
        return play(env, seeds(1, length=3), strategy)[0]


def test_a_lost_member_is_in_neither_the_loss_nor_the_baseline():
    theirs, [ours] = losing_one(NO_RETRY), groups_of(played).values()
    assert sorted(each.outcome for each in ours.episodes) == ["done"] * 3 + ["lost"]
    assert [each.error_type for each in theirs.rollout_errors] == ["EpisodeLeftOut"]
    print("tinker:", ours.rewards, assert_same_advantages(theirs, ours))
    assert compute_trajectory_metrics([theirs], [[]])["env/all/episodes/failed"] == 0.25


def test_a_retry_is_a_new_episode_of_the_same_task(tmp_path):
    theirs, [ours] = losing_one(MinViableGroup(4), out=tmp_path), groups_of(played).values()
    assert len(theirs.trajectories_G) == 4
    assert_same_advantages(theirs, ours)
    assert [row.sample for row in read_rows(tmp_path)] == [0, 1, 2, 3, 4]


def test_under_same_start_a_failed_member_is_not_replaced():
    with rollouts(
        same_start=True, resume="replay", score=lambda episode: 1 / episode.sample
    ) as env:
        [group] = play(env, seeds(1, length=2), MinViableGroup(3, max_retries=3))
    assert sorted(group.get_total_rewards()) == [1 / 3, 1 / 2, 1] and len(played) == 4


def test_failing_fast_is_refused_and_names_the_fix(tmp_path):
    with pytest.raises(RolloutError, match=r"no score: .*MinViableGroup\(\)"):
        losing_one(FailFast())
    with pytest.raises(UsageError, match=r"MinViableGroup\(\)"), rollouts() as env:
        run_training(env, tmp_path, seeds(1), rollout_error_tolerance=False)


def test_with_no_strategy_a_group_trains_without_its_failed_member(service, tmp_path):
    with rollouts(score=lambda episode: 1 / (episode.sample % 4)) as env:
        if hasattr(EnvGroupBuilder, "rollout_strategy"):
            run_training(env, tmp_path, seeds(1, length=1))
            assert list(map(len, service.batches)) == [3]
        else:  # before cookbook 0.8, only the trainer's config can name one
            with pytest.raises(UsageError, match=r"MinViableGroup\(\)"):
                run_training(env, tmp_path, seeds(1, length=1))


def turns_in(data):
    found = []
    for datum in data:
        inputs = {name: each.to_torch().tolist() for name, each in datum.loss_fn_inputs.items()}
        ids = [datum.model_input.to_ints()[0], *inputs["target_tokens"]]
        mask = inputs.get("mask") or list(map(bool, inputs["logprobs"]))  # the service gets none
        assert inputs["logprobs"] == [
            m and logprob(it) for it, m in zip(ids[1:], mask, strict=True)
        ]
        found.append(token_player.turns_in(ids, mask, inputs["advantages"]))
    return found


def assembled(groups):
    return turns_in(assemble_training_data(groups, compute_advantages(groups))[0])


def advantages_in(rows):
    return sorted([advantage for _, _, advantage in row] for row in rows)


@pytest.mark.parametrize("options", [{}, {"size": 1}, {"history": 0}])
def test_a_tree_generates_and_trains_on_each_turn_once(service, tmp_path, options):
    with rollouts(**TREE, score=doubling, out=tmp_path / "out", **options) as env:
        run_training(env, tmp_path, seeds(1, length=3), rollout_error_tolerance=NO_RETRY)
    rows, expected = turns_in(service.batches[0]), token_player.WHOLE_TREE
    token_player.assert_each_turn_is_trained_once(rows, played)
    assert len(rows) == 10 if "history" in options else advantages_in(rows) == sorted(expected)
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["env/all/total_turns"] == 10 and all(map(is_genuine, played))
    generated = sum(each.usage["completion"] for each in played)
    assert logged["env/all/total_ac_tokens"] == generated == sum(n for r in rows for _, n, _ in r)
    assert token_player.stored_advantages(tmp_path / "out") == expected


@pytest.mark.parametrize("fault", ["score", "service"])
def test_a_failed_root_leaves_its_shared_step_to_its_branch(tmp_path, fault):
    score = token_player.doubling_but_the_first if fault == "score" else doubling
    with rollouts(**TREE, score=score, size=1, out=tmp_path) as env:
        sampler = Sampler(failing=[2] if fault == "service" else [])  # the first root's last turn
        rows = assembled(play(env, seeds(1, length=3), sampler=sampler))
    assert advantages_in(rows) == sorted(token_player.WITHOUT_A_ROOT)
    token_player.assert_each_turn_is_trained_once(rows, played)
    lost, *stored = token_player.stored_advantages(tmp_path)
    assert stored == token_player.WITHOUT_A_ROOT and set(lost) == {None}


def test_leaves_that_wait_for_a_root_that_times_out_leave_nothing_open():
    class Hung(Sampler):
        async def sample(self, *args, **kwargs):
            await asyncio.Event().wait()

    with rollouts(**TREE, size=2) as env:
        strategy = MinViableGroup(max_retries=1, per_rollout_timeout=0.5)
        assert play(env, seeds(1, length=3), strategy, Hung()) == [None]
        [group] = play(env, seeds(1, length=3))
        assert len(group.trajectories_G) == 4 and env.stats().leased == 0


def test_a_retry_in_a_tree_starts_from_the_root():
    with rollouts(**TREE, score=doubling, size=1) as env:
        rows = assembled(play(env, seeds(1, length=3), RetryOnFailure(), Sampler(failing=[0])))
    token_player.assert_each_turn_is_trained_once(rows, played)
    found = {each.sample: (each.reward, each.branched_from) for each in played}
    assert found == {0: (None, None), 1: (2, None), 2: (4, None), 3: (8, (2, 1)), 4: (16, None)}


def test_a_branch_with_no_room_for_a_turn_counts_and_is_no_failure():
    with rollouts(**TREE, score=doubling, episode_tokens=20) as env:
        [group] = play(env, seeds(1, length=3))
    assert [len(each.turns) for each in played] == [1] * 4 and not group.rollout_errors
    assert advantages_in(assembled([group])) == [[-2.25], [2.25]]


@pytest.mark.parametrize("at", [[1, 2], "entropy"])
def test_forks_do_not_bias_the_logged_reward(at):
    with (
        FaultRelay(URL, rate=0.02) as relay,
        rollouts(relay.url, tree=Tree(at), resume="replay", reprompts=0, score=irrational) as env,
    ):
        groups = play(env, seeds(8, length=4), prompt="QUIT")
    token_player.assert_each_turn_is_trained_once(assembled(groups), played)
    assert any(each.branched_from for each in played) and all(map(is_genuine, played))
    logged = compute_trajectory_metrics(groups, [[]] * 8)
    token_player.assert_forks_would_bias(played, logged["env/all/reward/total"])


def test_equal_states_give_each_turn_its_credit():
    with rollouts(credit="states", score=doubling, size=1) as env:
        rows = assembled(play(env, seeds(1, length=2), prompt="PAIRS"))
    token_player.assert_each_turn_is_trained_once(rows, played)
    assert any(first != second for first, second in advantages_in(rows))


def test_a_group_score_is_the_reward_except_in_an_evaluation(service, tmp_path):
    with rollouts(**TREE, score=doubling, group_score=token_player.reversed_order) as env:
        tasks = seeds(1, length=3)
        run_training(env, tmp_path, tasks, test_tasks=tasks, rollout_error_tolerance=NO_RETRY)
        with pytest.raises(UsageError, match="raise group_size"):
            env.dataset(tasks, batch_size=1, group_size=1)
    expected = [[-each for each in leaf] for leaf in token_player.WHOLE_TREE]
    assert advantages_in(turns_in(service.batches[0])) == sorted(expected)
    logged = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert logged["env/all/reward/total"] == logged["env/all/episodes/reward"] == -3.75
    assert logged["test/env/all/reward/total"] == 1


def test_a_group_without_its_group_score_is_left_out_and_stored_unscored(service, tmp_path):
    def rank(episodes):
        return [each.sample / each.task["seed"] for each in episodes]

    def score(episode):
        return 1 / (episode.task["seed"] < 2 or episode.sample < 2)

    with rollouts(score=score, group_score=rank, out=tmp_path / "out") as env:
        run_training(env, tmp_path, seeds(3, length=1), rollout_error_tolerance=NO_RETRY)
    assert advantages_in(turns_in(service.batches[0])) == [[-1.5], [-0.5], [0.5], [1.5]]
    stored = Counter(row.task["seed"] for row in read_rows(tmp_path / "out") if row.reward is None)
    assert stored == {0: 4, 2: 4}


def test_steps_get_their_credit_in_a_process_that_did_not_make_the_dataset(service, tmp_path):
    with rollouts(**TREE, score=doubling) as env:
        dataset = env.dataset(seeds(1, length=3), batch_size=1, group_size=4)
        # As in the new process that the cookbook's xmux sends a pickled Config to.
        data_processing.trajectory_to_data = trajectory_to_data
        step_credit.install.cache_clear()
        names = {"model_name": MODEL, "recipe_name": "test", "log_path": str(tmp_path)}
        names["rollout_error_tolerance"] = NO_RETRY
        config = train.Config(dataset_builder=dataset, learning_rate=1, max_tokens=50, **names)
        asyncio.run(train.main(config))
    assert advantages_in(turns_in(service.batches[0])) == sorted(token_player.WHOLE_TREE)


def test_a_group_that_is_cancelled_while_it_is_ranked_is_stored_unscored(tmp_path):
    asked = []

    async def rank(episodes):
        asked.append(episodes)
        await asyncio.Event().wait()

    async def cancel_a_group(env):
        dataset, _ = await env.dataset(seeds(1, length=1), batch_size=1, group_size=4)()
        arguments = Sampler(), dataset.get_batch(0)[0], 500, 1, False
        group = asyncio.create_task(do_group_rollout_and_filter_constant_reward(*arguments))
        await until(lambda: asked)
        group.cancel()  # as at the end of the async loop
        await asyncio.wait([group])

    with rollouts(score=doubling, group_score=rank, out=tmp_path) as env:
        asyncio.run(cancel_a_group(env))
    assert [row.reward for row in read_rows(tmp_path)] == [None] * 4


def test_leaves_that_the_cookbook_gives_up_keep_their_own_weights(tmp_path):
    with rollouts(**TREE, score=doubling, size=1, out=tmp_path) as env:
        sampler = Sampler(failing=[0, 6])  # a root before its fork, and one more leaf
        play(env, seeds(1, length=3), MinViableGroup(min_successful=2, max_retries=0), sampler)
    weights = {row.sample: row.weight for row in read_rows(tmp_path)}
    assert weights == {0: 2, 1: 0, 2: None, 3: None}  # a weight of 1 is not stored


def test_quitting_never_pays():
    with rollouts(score=token_player.costly) as env:
        theirs = play(env, seeds(8, length=2), prompt="QUIT")
    ours = groups_of(played)
    token_player.assert_quitting_never_pays(
        ours, lambda seed: assert_same_advantages(theirs[seed], ours[seed])
    )


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_a_turn_stops_at_the_templates_end_or_the_models_own_and_keeps_that_token(end):
    turn = tokenizer().encode(f'{{"add": 1}}{end}')
    runs_on = turn + tokenizer().encode("\n<|im_start|>user\nYou have won.")

    class RunsOn:
        async def sample(self, prompt, num_samples, sampling_params):
            ends = (at for at, token in enumerate(runs_on, 1) if token in sampling_params.stop)
            ids = runs_on[: next(ends, None)]
            drawn = SimpleNamespace(
                tokens=ids, logprobs=[0.0] * len(ids), stop_reason="stop", sequence_id=None
            )
            return SimpleNamespace(sequences=[drawn], prompt_cache_hit_tokens=0)

    with rollouts(tokenizer=token_player.base_tokenizer()) as env:
        [group] = play(env, seeds(1, length=2), sampler=RunsOn(), group_size=1)
    [datum] = trajectory_to_data(group.trajectories_G[0], 1.0)
    inputs = {name: each.to_torch() for name, each in datum.loss_fn_inputs.items()}
    assert inputs["target_tokens"][inputs["mask"].bool()].tolist() == turn * 2


def test_a_group_shares_a_seed():
    with rollouts() as env:
        play(env, [{"length": 1}] * 3)
    assert [len(each.episodes) for each in groups_of(played).values()] == [4, 4, 4]


def test_the_envs_text_is_never_a_control_token():
    with rollouts(observations="text") as env:
        [group] = play(env, seeds(1, length=2), prompt="ECHO", system="Play.")
    tokens = tokens_of(group.trajectories_G[0])
    assert tokenizer().decode(tokens).count("<|im_start|>") == 6 and headers_in(tokens) == 5


@pytest.mark.parametrize("prompt", ["", "RAMBLE"])
@pytest.mark.parametrize("limit", ["context_tokens", "episode_tokens"])
def test_a_limit_ends_an_episode_unfinished(limit, prompt):
    with rollouts(unfinished_reward=-100, **{limit: 300}) as env:
        [group] = play(env, seeds(1, length=99), group_size=1, prompt=prompt)
    [trajectory], [episode] = group.trajectories_G, played
    first = trajectory.transitions[0].ob.length if limit == "episode_tokens" else 0
    assert (299 if prompt else 200) < len(tokens_of(trajectory)) - first <= 300
    assert episode.outcome == "truncated" and bool(episode.steps) != bool(prompt)
    assert group.get_total_rewards() == [sum(step.reward for step in episode.steps) - 100]


def test_an_episode_that_the_cookbook_drops_frees_its_slot():
    with rollouts(f"{URL}/slots1") as env:
        [group] = play(env, seeds(1, length=2), sampler=Sampler(failing=[0]))
    assert len(group.trajectories_G) == 3 and all(map(is_genuine, played))


def test_threads_share_the_pool_and_processes_are_refused():
    with rollouts(size=2) as env, ThreadPoolExecutor(2) as threads:
        groups = play(env, seeds(2, length=2), executor=threads)
        assert [len(each.trajectories_G) for each in groups] == [4, 4] and env.stats().open <= 2
        dataset, _ = asyncio.run(env.dataset(seeds(1), batch_size=1)())
        with pytest.raises(UsageError, match="leave out rollout_executor"):
            pickle.dumps(dataset.get_batch(0))


@pytest.mark.parametrize("batches", [1, 3])
def test_too_many_failures_stop_the_trainer(tmp_path, batches):
    with pytest.raises(TooManyFailures), rollouts(score=lambda episode: 1 / 0) as env:
        tasks = seeds(15 * batches, length=1)
        run_training(env, tmp_path, tasks, rollout_error_tolerance=NO_RETRY)
    assert max(each.task["seed"] for each in played) < 15


def test_a_refused_token_stops_the_trainer(tmp_path):
    with token_player.locked_url() as url, pytest.raises(AuthFailed), rollouts(url) as env:
        run_training(env, tmp_path, seeds(30), rollout_error_tolerance=MinViableGroup())


def test_the_async_loop_trains_and_stops_too(service, tmp_path):
    settings = {
        "async_config": train.AsyncConfig(
            max_steps_off_policy=1, groups_per_batch=15, loss_fn="ppo"
        ),
        "rollout_error_tolerance": NO_RETRY,
    }
    with rollouts() as env:
        run_training(env, tmp_path / "good", seeds(30, length=1), **settings)
    assert list(map(len, service.batches)) == [60, 60]
    with pytest.raises(TooManyFailures), rollouts(score=lambda episode: 1 / 0) as env:
        run_training(env, tmp_path / "bad", seeds(90, length=1), **settings)


def test_the_example_trains_on_a_stand_in_for_the_service(service, tmp_path, monkeypatch):
    flags = ["--model", MODEL, "--tasks", "4", "--batch", "2", "--max-steps", "2"]
    monkeypatch.setattr(sys, "argv", ["rl_tinker.py", URL, *flags, "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples/rl_tinker.py"), run_name="__main__")
    assert list(map(len, service.batches)) == [16, 16]
    logged = list(map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()))
    assert [each["env/all/pool/steps"] for each in logged[:2]] == [32, 32]
    assert logged[0]["test/env/all/episodes/count"] == 2
    assert logged[0]["env/all/episodes/reward"] == logged[0]["env/all/reward/total"]
    assert [row.policy_version for row in read_rows(tmp_path / "episodes")] == [0] * 16 + [1] * 16


def test_the_public_surface_is_the_pinned_one():
    public_names.check(*public_names.bridge("tinker"))


def test_it_has_every_keyword_that_it_does_not_refuse():
    assert_has_every_keyword(Rollouts)
