"""The fast path: a whole batch of episodes at once, as `GRPOTrainer`'s `rollout_func`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollout_transports.errors import UsageError

from ...agents.tokens import flatten
from ...episodes.episode import Episode
from ...episodes.group import has_failed
from ...pool.pool import Pool
from ...pool.settings import require_counts
from ...pool.targets import Targets
from . import shim
from .batches import Batches
from .chat import ChatPolicy, ChatTokens, Generate
from .prompts import Prompt, task_in
from .settings import EnvSettings
from .turns import GenerateMany, Turns


@dataclass(frozen=True, slots=True)
class _Known:
    """What is kept about the trainer from one batch to the next."""

    batches: Batches
    tokens: ChatTokens
    instructions: str


class Rollouts(EnvSettings):
    """Pass it as `rollout_func`, and its `reward` among the `reward_funcs`.

    `task` maps a prompt to reset arguments, for a dataset that `dataset` did not make.
    `instructions` replaces the adapter's. `max_tokens` bounds an episode after its first prompt.
    `generate(prompts, trainer)` replaces the trainer's generation. `max_wait` is how many seconds
    ready episodes wait for slow ones; by default, as long as the last generation took. For the
    other options see `EnvSettings`.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        task: Callable[[Any], Mapping[str, Any]] = task_in,
        instructions: str | None = None,
        max_tokens: int | None = None,
        generate: GenerateMany = shim.generate,
        max_wait: float | None = None,
        restarts: int = 5,
        **options: Any,
    ) -> None:
        require_counts(max_tokens=max_tokens)
        if not callable(task):
            raise UsageError("task is a function of the prompt; for a list of tasks, use dataset")
        super().__init__(endpoints, **options)
        self._task = task
        self._instructions = instructions
        self._max_tokens = max_tokens
        self._generate = generate
        self._max_wait = max_wait
        self._restarts = restarts
        self._known: _Known | None = None

    def __call__(self, prompts: Sequence[Prompt], trainer: Any) -> dict[str, Any]:
        connection = self._connected()
        known = self._meet(trainer)
        known.batches.begin()
        jobs = [
            known.batches.job(row, len(prompts), self._task(prompt), prompt)
            for row, prompt in enumerate(prompts)
        ]
        turns = Turns(connection.thread, trainer, self._generate, self._max_wait)
        budget = self._max_tokens or trainer.max_completion_length
        policy = self._policy(connection.pool, known.tokens, turns.ask, known.instructions, budget)
        policy.prompts = {job.task_index: prompt for job, prompt in zip(jobs, prompts, strict=True)}
        episodes = turns.play(self._player(connection.pool, policy, self._restarts), jobs)
        known.batches.end(episodes, connection.referee)
        return _rows(episodes, trainer.eos_token_ids[0])

    @staticmethod
    def reward(episode: Sequence[Episode], **kwargs: Any) -> list[float | None]:
        """The env's reward for each row. Any reward function can take `episode` in this way."""
        return [each.reward for each in episode]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known": None}

    def _meet(self, trainer: Any) -> _Known:
        if self._known is not None and self._known.batches.trainer is trainer:
            return self._known
        if trainer.tools:
            raise UsageError("Rollouts plays whole episodes; drop `tools`, or use ToolEnvs instead")
        shim.check_sampling(trainer)
        connection = self._connected()
        self._known = _Known(
            Batches(trainer, connection.pool.adapter.volatile),
            ChatTokens(
                trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
            ),
            connection.thread.run(self._instructions_for, connection.pool),
        )
        shim.unscore(trainer, lambda rows: [has_failed(row["episode"]) for row in rows])
        return self._known

    async def _instructions_for(self, pool: Pool) -> str:
        if self._instructions is not None:
            return self._instructions
        return pool.adapter.instructions(await pool.schema())

    def _policy(
        self, pool: Pool, tokens: ChatTokens, generate: Generate, text: str, max_tokens: int | None
    ) -> ChatPolicy:
        return ChatPolicy(tokens, generate, pool.adapter, instructions=text, max_tokens=max_tokens)


def _rows(episodes: list[Episode], eos: int) -> dict[str, Any]:
    """One row each. An episode with nothing to train on gets one token, which is masked."""
    records = [None if has_failed(episode) else flatten(episode) for episode in episodes]
    records = [record if record and record.completion_ids else None for record in records]
    logprobs = [record.logprobs if record else [0.0] for record in records]
    return {
        "prompt_ids": [record.prompt_ids if record else [eos] for record in records],
        "completion_ids": [record.completion_ids if record else [eos] for record in records],
        "env_mask": [record.mask if record else [0] for record in records],
        "logprobs": None if None in logprobs else logprobs,
        "episode": episodes,
    }
