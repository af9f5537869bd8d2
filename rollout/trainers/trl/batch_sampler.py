"""Plays a batch of episodes on the I/O thread, and generates their turns on the trainer's."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from accelerate.utils import gather_object

from rollout_transports.concurrency import TaskOwner, run_concurrently
from rollout_transports.errors import UsageError

from ...agents.token_model import SampleRequest
from ...episodes.batch_queue import Batch, BatchQueue, answer
from ...episodes.episode import Episode, Turn
from ..connection import PromptJob
from ..player import Player
from . import shim
from .batches import groups_of

Generate = Callable[[list[list[int]], Any], tuple[list[list[int]], list[list[float]] | None]]

_LEAST_WAIT = 0.05  # seconds


class BatchSampler:
    """The `Sampler` of one batch of episodes. Turns that are ready are generated together.

    It waits for as many prompts as there are episodes in play. An agent may send several at once,
    and one generation takes no more than the batch has episodes, which bounds its memory.
    """

    def __init__(
        self, player: Player, trainer: Any, generate: Generate, max_wait: float | None
    ) -> None:
        self._player, self._trainer = player, trainer
        tree = player.connection.settings.bridge.tree
        self._forks_by_entropy = bool(tree and tree.at == "entropy" and trainer.model.training)
        if self._forks_by_entropy and generate is shim.generate:
            generate = shim.generate_with_logprobs
        self._generate, self._max_wait = generate, max_wait
        self._queue, self._tasks = BatchQueue[list[int]](), TaskOwner()

    async def context_size(self) -> float:
        return shim.context_size(self._trainer)

    async def generate(self, request: SampleRequest) -> Turn:
        turn: Turn = await self._queue.ask(request.prompt)  # trl has no limit for a single prompt
        return turn

    def play(self, jobs: Sequence[PromptJob]) -> list[Episode]:
        """Play and score the jobs, and return their episodes in the same order."""
        thread, took = self._player.connection.thread, 0.0
        try:
            thread.call(self._start, jobs)
            while True:
                # Waiting as long as a generation takes never costs more than one extra generation.
                wait = max(took, _LEAST_WAIT) if self._max_wait is None else self._max_wait
                batch = thread.run(self._next_batch, wait, len(jobs))
                if not any(gather_object([bool(batch)])):
                    return self._episodes.result()
                started = monotonic()
                # Sharded weights and vLLM servers need every rank to take part in every call.
                turns = self._turns(list(batch.values()) or [self._trainer.eos_token_ids[:1]])
                took = monotonic() - started
                thread.call(answer, batch, turns[: len(batch)])
        finally:
            with suppress(UsageError):  # another thread has closed the bridge, which ended them
                thread.run(self._tasks.aclose)

    def _start(self, jobs: Sequence[PromptJob]) -> None:
        self._playing = Counter(job.env.pool for job in jobs)
        self._episodes = self._tasks.spawn(self._play_all(jobs))
        self._episodes.add_done_callback(lambda _: self._queue.wake())

    async def _play_all(self, jobs: Sequence[PromptJob]) -> list[Episode]:
        groups = await run_concurrently(map(self._play_group, groups_of(jobs, jobs)))
        return [episode for group in groups for episode in group]

    async def _play_group(self, jobs: Sequence[PromptJob]) -> list[Episode]:
        episodes = await run_concurrently(map(self._play_one, jobs))
        if jobs[0].env.is_scored_in_group(jobs[0].job):
            await jobs[0].env.score_group(episodes)
        return episodes

    async def _play_one(self, job: PromptJob) -> Episode:
        episode = await self._player.play_unscored(job, self)
        self._playing[job.env.pool] -= 1
        self._queue.wake()
        await job.env.scoring.apply(episode)
        return episode

    async def _next_batch(self, wait: float, room: int) -> Batch[list[int]]:
        """Return the prompts to generate for, or none once every episode is scored."""
        while not self._episodes.done():
            if batch := await self._queue.take(self._in_play, wait, room=room):
                return batch
        self._episodes.result()  # raises the error that stopped them, if there is one
        return {}

    def _in_play(self) -> int:
        """Count the episodes that can be waiting for a turn at the same time."""
        if self._episodes.done():
            return 0
        # A leaf that waits for its fork needs the others' turns, so they must not wait for it.
        begun = (min(n - pool.starts.waiting, pool.size) for pool, n in self._playing.items())
        # While the last episodes are being scored, `take` waits for a prompt that never comes.
        return max(sum(begun), 1)

    def _turns(self, prompts: list[list[int]]) -> list[Turn]:
        match self._generate(prompts, self._trainer):
            case (completions, logprobs) if len(completions) == len(prompts):
                if logprobs is None and shim.needs_logprobs(self._trainer):
                    raise UsageError(
                        "generate gave no logprobs, and under vLLM trl corrects its loss with "
                        "them; return them, or set vllm_importance_sampling_correction=False"
                    )
                if logprobs is None and self._forks_by_entropy:
                    raise UsageError(
                        "generate gave no logprobs, and Tree(at='entropy') chooses its forks by "
                        "them; return them, or fork in another way"
                    )
                scores: Sequence[Any] = [None] * len(prompts) if logprobs is None else logprobs
                version = self._trainer.state.global_step
                return [
                    Turn(completion_ids=ids, logprobs=each, policy_version=version)
                    for ids, each in zip(completions, scores, strict=True)
                ]
        raise UsageError(
            f"generate was given {len(prompts)} prompts; return (completion ids, logprobs or None) "
            "with one list for each"
        )
