"""Episodes play on the I/O thread, while their turns are generated on the trainer's own."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from accelerate.utils import gather_object

from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import UsageError
from rollout_transports.loop_thread import LoopThread

from ...episodes.batch_queue import Batch, BatchQueue, answer
from ...episodes.episode import Decision, Episode
from ...episodes.player import Job, Player

GenerateMany = Callable[[list[list[int]], Any], tuple[list[list[int]], list[list[float]] | None]]

_LEAST_WAIT = 0.05


class Turns:
    """Serves one batch of episodes."""

    def __init__(
        self, thread: LoopThread, trainer: Any, generate: GenerateMany, max_wait: float | None
    ) -> None:
        self._thread = thread
        self._trainer = trainer
        self._generate = generate
        self._max_wait = max_wait
        self._queue = BatchQueue[list[int]]()
        self._tasks = TaskOwner()
        self._playing: list[asyncio.Task[Episode]] = []
        self._unfinished = 0
        self._failure: BaseException | None = None

    async def ask(self, prompt: list[int]) -> Decision:
        turn: Decision = await self._queue.ask(prompt)
        return turn

    def play(self, player: Player, jobs: Sequence[Job]) -> list[Episode]:
        """The episodes, in the order of the jobs."""
        thread, took = self._thread, 0.0
        try:
            thread.call(self._start, player, jobs)
            while True:
                # Waiting as long as a generation takes never costs more than one extra generation.
                wait = max(took, _LEAST_WAIT) if self._max_wait is None else self._max_wait
                batch = thread.run(self._next_batch, player.pool.size, wait)
                if not self._any_rank(bool(batch)):
                    return [each.result() for each in self._playing]
                started = monotonic()
                # Sharded weights and vLLM servers need every rank to take part in every call.
                turns = self._turns(list(batch.values()) or [self._trainer.eos_token_ids[:1]])
                took = monotonic() - started
                thread.call(answer, batch, turns[: len(batch)])
        finally:
            with suppress(UsageError):  # closed by another thread, which ended them
                thread.run(self._tasks.aclose)

    def _start(self, player: Player, jobs: Sequence[Job]) -> None:
        self._unfinished = len(jobs)
        self._playing = [self._tasks.spawn(player.play(job)) for job in jobs]
        for each in self._playing:
            each.add_done_callback(self._on_finish)

    def _on_finish(self, task: asyncio.Task[Episode]) -> None:
        self._unfinished -= 1
        if not task.cancelled() and (error := task.exception()):
            self._failure = self._failure or error
        self._queue.wake()

    async def _next_batch(self, size: int, wait: float) -> Batch[list[int]]:
        """Empty once every episode has ended."""
        batch = await self._queue.take(
            lambda: 0 if self._failure else min(self._unfinished, size), wait
        )
        if self._failure:
            raise self._failure
        return batch

    def _any_rank(self, busy: bool) -> bool:
        return any(gather_object([busy])) if self._trainer.accelerator.num_processes > 1 else busy

    def _turns(self, prompts: list[list[int]]) -> list[Decision]:
        match self._generate(prompts, self._trainer):
            case (completions, logprobs) if len(completions) == len(prompts):
                scores: Sequence[Any] = [None] * len(prompts) if logprobs is None else logprobs
                version = self._trainer.state.global_step
                return [
                    Decision(None, completion_ids=ids, logprobs=each, policy_version=version)
                    for ids, each in zip(completions, scores, strict=True)
                ]
        raise UsageError(
            f"generate was given {len(prompts)} prompts; return (completion ids, logprobs or None) "
            "with one list for each"
        )
