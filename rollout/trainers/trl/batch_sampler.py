"""Episodes play on the I/O thread, while their turns are generated on the trainer's own."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from accelerate.utils import gather_object

from rollout_transports.errors import UsageError

from ...episodes.batch_queue import Batch, BatchQueue, answer
from ...episodes.episode import Episode, Job, Turn
from ...episodes.runner import Runner
from ...episodes.scheduler import Scheduler
from ..bridge import Connection
from . import shim

GenerateMany = Callable[[list[list[int]], Any], tuple[list[list[int]], list[list[float]] | None]]

_LEAST_WAIT = 0.05


class Turns:
    """The sampler of one batch of episodes."""

    def __init__(
        self, connection: Connection, trainer: Any, generate: GenerateMany, max_wait: float | None
    ) -> None:
        self._connection = connection
        self._trainer = trainer
        self._generate = generate
        self._max_wait = max_wait
        self._queue = BatchQueue[list[int]]()
        self._episodes: dict[tuple[int, int], Episode] = {}
        self._failure: BaseException | None = None

    async def context_size(self) -> float:
        return shim.context_size(self._trainer)

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
        """The trainer's own generation takes no limit for one prompt."""
        turn: Turn = await self._queue.ask(prompt)
        return turn

    def play(self, runner: Runner, jobs: Sequence[Job]) -> list[Episode]:
        """The episodes, in the order of the jobs."""
        thread, scoring, took = self._connection.thread, self._connection.scoring, 0.0
        self._scheduler = Scheduler(runner, scoring, [self._keep], self._fail, self._queue.wake)
        try:
            thread.call(lambda: [self._scheduler.start(job) for job in jobs])
            while True:
                # Waiting as long as a generation takes never costs more than one extra generation.
                wait = max(took, _LEAST_WAIT) if self._max_wait is None else self._max_wait
                batch = thread.run(self._next_batch, wait)
                if not any(gather_object([bool(batch)])):
                    return [self._episodes[job.task_index, job.sample] for job in jobs]
                started = monotonic()
                # Sharded weights and vLLM servers need every rank to take part in every call.
                turns = self._turns(list(batch.values()) or [self._trainer.eos_token_ids[:1]])
                took = monotonic() - started
                thread.call(answer, batch, turns[: len(batch)])
        finally:
            with suppress(UsageError):  # closed by another thread, which ended them
                thread.run(self._scheduler.aclose)

    def _keep(self, job: Job, episode: Episode) -> None:
        self._episodes[job.task_index, job.sample] = episode

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error

    async def _next_batch(self, wait: float) -> Batch[list[int]]:
        """Empty once every episode has ended."""

        def full() -> int:
            # While the last ones are being scored it waits, for a turn that never comes.
            playing = self._scheduler.playing or min(len(self._scheduler.unfinished), 1)
            return 0 if self._failure else min(playing, self._connection.pool.size)

        batch = await self._queue.take(full, wait)
        if self._failure:
            raise self._failure
        return batch

    def _turns(self, prompts: list[list[int]]) -> list[Turn]:
        match self._generate(prompts, self._trainer):
            case (completions, logprobs) if len(completions) == len(prompts):
                if logprobs is None and shim.needs_logprobs(self._trainer):
                    raise UsageError(
                        "generate gave no logprobs, and under vLLM trl corrects its loss with "
                        "them; return them, or set vllm_importance_sampling_correction=False"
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
