"""Plays episodes in one of verl's agent-loop workers.

verl asks for one episode at a time, but each group is played whole, because a member's reward and
whether it is trained on depend on the others.
"""

import asyncio
import importlib
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.utils.tokenizer import build_multimodal_processor_inputs
from verl.workers.rollout.utils import get_max_position_embeddings

from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import RolloutError

from ...agents.chat_tokens import ChatTokenizer
from ...agents.continuation import generate_whole
from ...agents.images import ImageTokens, image_urls, open_image
from ...agents.token_model import SampleRequest
from ...agents.training_rows import training_rows, turns_by_row
from ...episodes.episode import Episode, Turn
from ...episodes.rules import is_left_out, training_reward, why_failed
from ...models.budget import ContextFull
from ...models.replies import ABORTED
from ..connection import Connection, ConnectionSettings
from ..player import Player, run_on
from . import shim

NAME = "rollout"
VALIDATING = "rollout_validating"
_NEWEST_VERSION = "max_global_steps"
_REQUEST_ID = "request_id"

_player: "GroupPlayer"  # verl builds a loop for each episode, so the process holds what they share


def install(worker: Any, settings: ConnectionSettings, index: int, workers: int) -> None:
    """Open the pools in one of verl's workers, and register the agent loop there."""
    global _player
    _player = GroupPlayer(worker, settings)
    # No two workers share a group number, which picks a hosted env's problem.
    _player.group_numbers = itertools.count(index, workers)
    register(NAME)(Loop)


def report(worker: Any) -> dict[str, float]:
    """Return the worker's metrics, or raise the error that should stop the training."""
    _player.check()
    return _player.connection.thread.call(_player.connection.metrics)


class Loop(AgentLoopBase):
    """The agent loop that verl builds for each episode."""

    def __init__(self, **given: Any) -> None:
        """Skip the base class's, which builds a tokenising helper that is not used here."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> list[Any]:
        group = await _player.group_of(row, sampling_params)
        scored = sum(not is_left_out(each) for each in group)
        # verl would give a lone member its whole reward as its advantage.
        if scored < min(len(group), 1 if row[VALIDATING] else 2):
            why = next(filter(None, map(why_failed, filter(is_left_out, group))), None)
            raise RolloutError(
                f"a group is left out, since only {scored} of its {len(group)} episodes have a "
                f"score: {why or 'the env was done at its reset'}"
            )
        episode = group[row["session_id"]]
        if is_left_out(episode):
            return []
        bridge = _player.connection.settings.bridge
        credits_steps = bridge.credits_steps and not row[VALIDATING]
        deviation = shim.deviation_of(group) if credits_steps else None
        return _outputs(episode, _version_of(row), deviation)


class GroupPlayer(Player):
    """Plays the groups of one of verl's workers, with that worker's tokenizer and servers."""

    def __init__(self, worker: Any, settings: ConnectionSettings) -> None:
        model, self.rollout = worker.model_config, worker.rollout_config
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = [worker.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        is_own = worker.tokenizer.chat_template and not settings.model.images
        templated = worker.tokenizer if is_own else worker.processor
        options = worker.config.data.get("apply_chat_template_kwargs")
        tokenizer = ChatTokenizer(templated or worker.tokenizer, ends, options)
        self.image_options = worker.mm_processor_kwargs
        if settings.model.images:
            pixels = getattr(worker.processor, "image_processor", None)
            count = partial(_count_tokens, worker.processor, self.image_options)
            tokenizer.images = ImageTokens(worker.tokenizer, pixels, count)
        served = self.rollout.max_model_len or get_max_position_embeddings(model.hf_config)
        # SGLang keeps one place free.
        row_tokens = self.rollout.response_length
        self.context_size: int = min(served - 1, self.rollout.prompt_length + row_tokens)
        super().__init__(Connection(settings).open_on_thread(), tokenizer, row_tokens)
        self.client, self.takes_schemas = worker.llm_client, can_hold_to_schema(worker.config)
        self._sizes: Counter[str] = Counter()
        self._playing: dict[str, asyncio.Task[list[Episode]]] = {}

    async def group_of(self, row: dict[str, Any], sampling: dict[str, Any]) -> list[Episode]:
        """Return the episodes of a row's group, which is played once for all who ask."""
        self.check()
        self._sizes[uid := row["uid"]] += 1
        await asyncio.sleep(0)  # verl starts a group's members at once, so now all are counted
        if size := self._sizes.pop(uid, 0):
            play = self._play(row, size, sampling, asyncio.get_running_loop())
            self._playing[uid] = asyncio.create_task(self.run(play))
            self._playing[uid].add_done_callback(lambda _: self._playing.pop(uid))
        return await self._playing[uid]

    async def _play(
        self, row: dict[str, Any], size: int, sampling: Any, loop: asyncio.AbstractEventLoop
    ) -> list[Episode]:
        connection, number = self.connection, next(self.group_numbers)
        version = _version_of(row)
        if not row[VALIDATING]:
            connection.set_version(version)
        member = partial(connection.job, list(row["raw_prompt"]), row, seed_key=[row["uid"]])
        jobs = [
            member(group=number, sample=each, group_size=size, is_evaluation=row[VALIDATING])
            for each in range(size)
        ]
        group = await run_concurrently(
            self.play(job, _Sampler(self, sampling, loop)) for job in jobs
        )
        await jobs[0].env.finish_group([each.job for each in jobs], group)
        if not row[VALIDATING]:
            connection.store(jobs[0], group, version)
        return group


def can_hold_to_schema(config: Any) -> bool:
    """Return whether the engine takes a schema, and the loss does not rely on its logprobs."""
    correction = config.algorithm.get("rollout_correction") or {}
    corrects = any(map(correction.get, ("rollout_is", "rollout_rs", "bypass_mode")))
    return config.actor_rollout_ref.rollout.name in ("vllm", "sglang") and not corrects


def _version_of(row: dict[str, Any]) -> int:
    return int(row["global_steps"]) - 1  # step 1 is played by the weights of step 0


class _Sampler:
    """The `Sampler` of one episode. Its id keeps its turns on one server, for the prefix cache."""

    def __init__(self, player: GroupPlayer, sampling: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._player, self._sampling, self._loop, self._id = player, sampling, loop, uuid4().hex

    async def context_size(self) -> float:
        return self._player.context_size

    async def generate(self, request: SampleRequest) -> Turn:
        player, prompt = self._player, request.prompt
        is_harness = player.connection.settings.harness is not None
        is_first = request.starts_row if is_harness else not request.episode.turns
        if is_first and len(prompt) > player.rollout.prompt_length:
            raise ContextFull(
                f"a row's first prompt has {len(prompt):,} tokens with the env's text, and "
                f"data.max_prompt_length is {player.rollout.prompt_length:,}; raise that"
            )
        # A branch goes to its parent's server, unless the engine needs each id to be unique.
        if request.episode.branched_from and not player.rollout.full_determinism:
            turns = request.episode.turns
            self._id = turns[0].extra[_REQUEST_ID] if turns else self._id
        # Only the clients of verl's async trainers continue an aborted turn themselves.
        return await generate_whole(self._sample, request)

    async def _sample(self, request: SampleRequest) -> Turn:
        player, prompt = self._player, request.prompt
        sampling = {**self._sampling, "stop_token_ids": list(request.stop_ids)}
        sampling["max_tokens"] = int(request.max_tokens)
        if request.schema and player.rollout.name == "sglang":
            sampling["json_schema"] = json.dumps(request.schema)
        elif request.schema:
            vllm = importlib.import_module("vllm.sampling_params")
            sampling["structured_outputs"] = vllm.StructuredOutputsParams(json=request.schema)
        inputs = {"prompt_ids": prompt, "sampling_params": sampling}
        if images := list(map(open_image, request.images)):
            inputs |= {"image_data": images, "mm_processor_kwargs": player.image_options}
        asking = player.client.generate(self._id, **inputs)
        output = await run_on(self._loop, asking)
        is_aborted = output.stop_reason in ("aborted", "abort")
        if not (output.token_ids or is_aborted):
            raise RolloutError("verl's server gave a turn with no tokens; see its log for why")
        return Turn(
            finish_reason=ABORTED if is_aborted else None,
            completion_ids=output.token_ids,
            logprobs=output.log_probs or None,
            policy_version=output.extra_fields.get("min_global_steps"),
            extra={
                _NEWEST_VERSION: output.extra_fields.get(_NEWEST_VERSION),
                _REQUEST_ID: self._id,
            },
        )


def _count_tokens(processor: Any, options: Any, url: str) -> int:
    """Count an image's tokens, with the call that verl makes for the loss."""
    inputs = build_multimodal_processor_inputs(
        processor,
        text=[processor.image_token],
        images=[open_image(url)],
        mm_processor_kwargs=options,
    )
    return int((inputs["input_ids"] == processor.image_token_id).sum())


def _outputs(episode: Episode, version: int, deviation: float | None) -> list[Any]:
    """Return an episode's rows. verl gives all of them the advantage of the last.

    With the `deviation` of its group's rewards, they carry their steps' advantages instead.
    An episode with no turns has one masked row, so that its reward counts. That row has `version`.
    """
    metrics = {f"metrics/{name}": value for name, value in episode.metrics.items()}
    metrics["episodes/unfinished"] = float(episode.outcome == "truncated")

    weights = iter([episode.weight])

    def output(turns: Sequence[Turn], advantages: list[float] | None = None, **tokens: Any) -> Any:
        # The chat of a row's last turn has all of that row's images.
        urls = image_urls(turns[-1].messages) if turns else []
        first, last = (turns[0], turns[-1]) if turns else (None, None)
        credit = {}
        if deviation is not None:
            credit[shim.FIELD] = shim.RowCredit(
                advantages=advantages or [0.0] * len(tokens["response_ids"]),
                deviation=deviation,
                weight=next(weights, 0.0),
            )
        return AgentLoopOutput(
            **tokens,
            multi_modal_data={"images": list(map(open_image, urls))} if urls else None,
            reward_score=training_reward(episode),
            num_turns=2 * len(episode.turns),
            metrics={},
            extra_fields={
                "reward_extra_info": metrics,
                "min_global_steps": first.policy_version if first else version,
                _NEWEST_VERSION: last.extra[_NEWEST_VERSION] if last else version,
                **credit,
            },
        )

    if not (rows := training_rows(episode)):
        end = _player.tokenizer.stop_ids[:1]
        scores = [0.0] if _player.rollout.calculate_log_probs else None
        return [
            output(
                [], prompt_ids=end, response_ids=end, response_mask=[0], response_logprobs=scores
            )
        ]
    return [
        output(
            turns,
            row.advantages,
            prompt_ids=row.prompt_ids,
            response_ids=row.completion_ids,
            response_mask=row.mask,
            response_logprobs=row.logprobs,
        )
        for row, turns in zip(rows, turns_by_row(episode), strict=True)
    ]
