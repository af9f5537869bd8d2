"""The fast path: a whole batch of episodes at once, as `GRPOTrainer`'s `rollout_func`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rollout_transports.errors import UsageError

from ...agents.chat import said_in
from ...agents.chat_tokens import ChatTokens
from ...agents.tokens import flatten
from ...episodes.episode import Episode
from ...episodes.rules import RESTARTS, is_left_out, training_reward
from ...pool.arguments import require_counts
from ...pool.targets import Targets
from ..bridge import Connection, connected
from ..player import AgentHook, Prompting
from ..prompts import Prompt, dataset, task_in
from . import shim
from .batch_sampler import GenerateMany, Turns
from .batches import Batches


class Rollouts(AgentHook):
    """Pass it as `rollout_func`, and its `reward` among the `reward_funcs`.

    It pickles, and connects when it is first used. Leave its `with` block or call `close`.

    Args:
        endpoints: As for `Pool`.
        task: Maps a prompt to reset arguments, for a dataset that `dataset` did not make.
        instructions: Replaces the adapter's, and an MCP env's list of tools.
        max_tokens: Bounds an episode after its first prompt, as `episode_tokens` does.
        generate: `generate(prompts, trainer)` replaces the trainer's generation.
        max_wait: Seconds that ready episodes wait for slow ones. By default, as long as the last
            generation took.
        restarts: As for `collect`.
        **options: `unfinished_reward` is added to an episode that the model did not bring to its
            end: it gave no valid action, stopped, or ran out of steps or tokens. `template`,
            `observations`, `show_metadata`, `plain_text`, `reprompts` and `episode_tokens` are as
            for `ModelPolicy`, and in a `RolloutLoop` so are `history` and `thinking`. `max_steps`,
            `penalty`, `max_failure_rate`, `score`, `metrics`, `missing_reward`, `score_timeout`,
            `forfeit_reward`, `meta`, `same_start`, `out`, `keep` and `on_episode` are as for
            `collect`. The rest go to the `Pool`.

    Raises:
        UsageError: An argument is bad, or the trainer's settings would bias the gradient.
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
        restarts: int = RESTARTS,
        **options: Any,
    ) -> None:
        require_counts(max_tokens=max_tokens)
        options = {"episode_tokens": max_tokens, **options}
        super().__init__(endpoints, restarts, task=task, instructions=instructions, **options)
        self._generate = generate
        self._max_wait = max_wait

    dataset = staticmethod(dataset)

    def __call__(self, prompts: Sequence[Prompt], trainer: Any) -> dict[str, Any]:
        connection = connected(self)
        batches, prompting = self._meet(trainer, connection)
        batches.begin()
        jobs = [
            batches.job(at, len(prompts), prompting.task_of(prompt, row), prompt)
            for at, (prompt, row) in enumerate(zip(prompts, shim.rows_of(prompts), strict=True))
        ]
        turns = Turns(connection, trainer, self._generate, self._max_wait)
        by_index = {job.task_index: prompt for job, prompt in zip(jobs, prompts, strict=True)}
        budget = trainer.max_completion_length
        runner = connection.thread.run(prompting.runner, turns, by_index, jobs[0], budget)
        with shim.engine_awake(trainer):
            episodes = turns.play(runner, jobs)
        batches.end(jobs, episodes)
        return _rows(episodes, trainer.eos_token_ids[0])

    @staticmethod
    def reward(episode: Sequence[Episode], **kwargs: Any) -> list[float | None]:
        """The env's reward for each row. Any reward function can take `episode` in this way."""
        return list(map(training_reward, episode))

    def _meet(self, trainer: Any, connection: Connection) -> tuple[Batches, Prompting]:
        known = self._met if self._met and self._met[0].trainer is trainer else None
        if known and known[1].connection is connection:
            return known[0], known[1]
        if trainer.tools:
            raise UsageError("Rollouts plays whole episodes; drop `tools`, or use ToolEnvs instead")
        tokens = ChatTokens(
            trainer.processing_class, trainer.eos_token_ids, trainer.chat_template_kwargs
        )
        prompting = Prompting(self, connection, tokens)
        if prompting.options.history is not None or prompting.options.thinking == "strip":
            raise UsageError(
                "history and thinking='strip' give an episode several rows, and GRPOTrainer takes "
                "one; leave them out, or use a RolloutLoop"
            )
        shim.check_sampling(trainer)
        shim.stop_at(trainer, tokens.stop_ids)
        connection.reads_answers |= trainer.reward_funcs != [self.reward]
        batches = known[0] if known else Batches(self, trainer)
        if not known:
            shim.around_rewards(trainer, lambda *_: None, partial(_settle, batches))
        self._met = batches, prompting
        return batches, prompting


def _settle(batches: Batches, rows: shim.Rows, logged: list[Any], rewards: Any) -> Any:
    episodes = [row["episode"] for row in rows]
    logged[:] = map(said_in, episodes)  # or trl would log all of the text as the model's
    return batches.settle(rewards, episodes)


def _rows(episodes: list[Episode], eos: int) -> dict[str, Any]:
    """One row each. An episode with nothing to train on gets one token, which is masked."""
    records = [None if is_left_out(episode) else flatten(episode) for episode in episodes]
    records = [record if record and record.completion_ids else None for record in records]
    logprobs = [record.logprobs if record else [0.0] for record in records]
    return {
        "prompt_ids": [record.prompt_ids if record else [eos] for record in records],
        "completion_ids": [record.completion_ids if record else [eos] for record in records],
        "env_mask": [record.mask if record else [0] for record in records],
        "logprobs": None if None in logprobs else logprobs,
        "episode": episodes,
    }
