"""A worker's side: it plays each group whole, since who is trained on depends on who is left."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any
from uuid import uuid4

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.workers.rollout.utils import get_max_position_embeddings

from rollout_transports.concurrency import side_by_side
from rollout_transports.errors import RolloutError

from ...agents.chat_tokens import ChatTokens
from ...agents.tokens import training_rows
from ...episodes.episode import Episode, Turn
from ...episodes.rules import is_left_out, why_failed
from ...models.budget import ContextFull
from ..player import AgentHook, PromptingThread, run_on

NAME = "rollout"
VALIDATING = "rollout_validating"
_NEWEST = "max_global_steps"

_player: "Player"  # verl builds a loop for each episode, so the process holds what they share


def install(worker: Any, env: AgentHook, place: int, workers: int) -> None:
    global _player
    _player = Player(worker, env)
    _player.group_numbers = itertools.count(place, workers)  # so that no two get the same deals
    register(NAME)(Loop)


def report(worker: Any) -> dict[str, float]:
    _player.check()
    return _player.connection.thread.call(_player.connection.metrics)


class Loop(AgentLoopBase):
    def __init__(self, **given: Any) -> None:
        """The base's would build a tokenising helper for each episode, and we use none."""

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
        return [] if is_left_out(episode) else _outputs(episode)


class Player(PromptingThread):
    def __init__(self, worker: Any, env: AgentHook) -> None:
        model, self.rollout = worker.model_config, worker.rollout_config
        ends = getattr(model.generation_config, "eos_token_id", None)
        ends = [worker.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        templated = worker.tokenizer if worker.tokenizer.chat_template else worker.processor
        options = worker.config.data.get("apply_chat_template_kwargs")
        tokens = ChatTokens(templated or worker.tokenizer, ends, options)
        served = self.rollout.max_model_len or get_max_position_embeddings(model.hf_config)
        # SGLang keeps one place free.
        context_size = min(served - 1, self.rollout.prompt_length + self.rollout.response_length)
        super().__init__(env, tokens, context_size)
        self.client = worker.llm_client
        self._sizes: Counter[str] = Counter()
        self._playing: dict[str, asyncio.Task[list[Episode]]] = {}

    async def group_of(self, row: dict[str, Any], sampling: dict[str, Any]) -> list[Episode]:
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
        connection = self.connection
        prompt, number = list(row["raw_prompt"]), next(self.group_numbers)
        version = int(row["global_steps"]) - 1  # step 1 is played by the weights of step 0
        if not row[VALIDATING]:
            connection.record.go_on_from(connection.cell, version)
        jobs = [self.job(prompt, row, number, at, size, row["uid"]) for at in range(size)]
        budget = self.rollout.response_length
        group = await side_by_side(
            self.play(job, prompt, _Sampler(self, sampling, loop), budget) for job in jobs
        )
        connection.settle(group)
        if not row[VALIDATING]:
            connection.record.add(connection.cell, jobs[0], group, version)
        return group


class _Sampler:
    """Of one episode, whose turns go to one server, for its cache."""

    def __init__(self, player: Player, sampling: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._player, self._sampling, self._loop, self._id = player, sampling, loop, uuid4().hex

    async def context_size(self) -> float:
        return self._player.context_size

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
        player = self._player
        if not episode.turns and len(prompt) > player.rollout.prompt_length:
            raise ContextFull(
                f"the first prompt has {len(prompt):,} tokens with the env's text, and "
                f"data.max_prompt_length is {player.rollout.prompt_length:,}; raise that"
            )
        sampling = {**self._sampling, "max_tokens": int(room), "stop_token_ids": list(stop_ids)}
        asking = player.client.generate(self._id, prompt_ids=prompt, sampling_params=sampling)
        drawn = await run_on(self._loop, asking)
        if not drawn.token_ids or drawn.stop_reason in ("aborted", "abort"):
            raise RolloutError("verl's server gave up on a turn; see its log for why")
        return Turn(
            completion_ids=drawn.token_ids,
            logprobs=drawn.log_probs or None,
            policy_version=drawn.extra_fields.get("min_global_steps"),
            extra={_NEWEST: drawn.extra_fields.get(_NEWEST)},
        )


def _outputs(episode: Episode) -> list[Any]:
    """verl takes the last row's reward as the episode's, and shares its advantage with the rest."""
    figures = {f"metrics/{name}": value for name, value in episode.metrics.items()}
    figures["episodes/unfinished"] = float(episode.outcome == "truncated")
    return [
        AgentLoopOutput(
            prompt_ids=row.prompt_ids,
            response_ids=row.completion_ids,
            response_mask=row.mask,
            response_logprobs=row.logprobs,
            reward_score=row.reward,
            num_turns=2 * len(episode.turns),
            metrics={},
            extra_fields={
                "reward_extra_info": figures,
                "min_global_steps": episode.turns[0].policy_version,
                _NEWEST: episode.turns[-1].extra[_NEWEST],
            },
        )
        for row in training_rows(episode)
    ]
