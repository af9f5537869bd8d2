"""The trainer's side: its batches, and the errors that its rollout strategies would swallow."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import chz
from tinker_cookbook.rl.rollout_strategy import MinViableGroup
from tinker_cookbook.rl.train import Config
from tinker_cookbook.rl.types import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rollout_transports.errors import UsageError

from ...agents.chat import Messages
from ...agents.chat_tokens import ChatTokens
from ...pool.arguments import require_counts
from ...pool.targets import Targets
from ..player import AgentHook, PromptingThread
from ..prompts import prompts_for
from .groups import FIX, Batch


class Rollouts(AgentHook):
    """Its `dataset` is a `dataset_builder`. Train inside its `with` block, or call `close`.

    Args:
        endpoints: As for `Pool`.
        tokenizer: The model's name, or its Hugging Face tokenizer.
        context_tokens: The most that the service takes for the model, with a turn's reply.
        stop: Token ids that end a turn, besides the tokenizer's end token and the template's.
        chat_template_kwargs: Go to the tokenizer's chat template.
        **options: As for `rollout.trainers.trl.Rollouts` in a `RolloutLoop`, less `restarts`.
    """

    def __init__(
        self,
        endpoints: Targets,
        *,
        tokenizer: Any,
        context_tokens: int = 32_768,
        stop: Sequence[int] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        require_counts(context_tokens=context_tokens)
        if "restarts" in options:
            raise UsageError(f"Tinker keeps every turn, so no episode can restart; to retry, {FIX}")
        if not all(isinstance(each, int) for each in stop):
            raise UsageError("stop is a list of token ids; use tokenizer.convert_tokens_to_ids")
        super().__init__(endpoints, 0, **options)
        tokenizer = get_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise UsageError("that is no Hugging Face tokenizer; choose a model that has one")
        self._tokens = ChatTokens(tokenizer, [tokenizer.eos_token_id, *stop], chat_template_kwargs)
        self._context_tokens = context_tokens

    def dataset(
        self,
        tasks: Iterable[Mapping[str, Any]],
        *,
        batch_size: int,
        group_size: int = 8,
        test_tasks: Iterable[Mapping[str, Any]] | None = None,
        prompt: str = "",
        system: str = "",
    ) -> Any:
        """An `RLDatasetBuilder`. A batch plays `batch_size` tasks, each `group_size` times.

        An evaluation plays each of `test_tasks` once. `prompt` comes before the env's own text,
        and `system` is a system message.
        """
        require_counts(batch_size=batch_size, group_size=group_size)
        train = prompts_for(tasks, prompt, system)
        test = None if test_tasks is None else prompts_for(test_tasks, prompt, system)
        return _Builder(
            build=lambda strategy: (
                _Dataset(self._meet, train, batch_size, group_size, strategy, trains=True),
                test and _Dataset(self._meet, test, len(test), 1, strategy, trains=False),
            )
        )

    def close(self) -> None:
        """Free every session. Raises any error that should have stopped the training."""
        prompting, self._met = self._met, None
        super().close()
        if prompting is not None:
            prompting.check()

    def __exit__(self, *exc_info: object) -> None:
        if exc_info[0] is not None:
            self._met = None  # the training has stopped, and its own error says why
        self.close()

    def _meet(self) -> PromptingThread:
        met = self._met = self._met or PromptingThread(self, self._tokens, self._context_tokens)
        return met


@chz.chz
class _Builder(RLDatasetBuilder):
    build: Callable[[Any], Any]  # a function, so that the trainer's saved config skips the tasks

    async def __call__(self) -> Any:
        # Nothing that the cookbook hands a dataset names its strategy, so look in its caller.
        config = inspect.stack(0)[1].frame.f_locals.get("config")
        strategy = MinViableGroup(max_retries=0)  # a second try would favour short episodes
        groups_choose = hasattr(EnvGroupBuilder, "rollout_strategy")  # from cookbook 0.8 on
        if isinstance(config, Config) and (
            config.rollout_error_tolerance is not None or not groups_choose
        ):
            strategy = config.effective_rollout_strategy()
        if not strategy.catches_group_errors:
            raise UsageError(f"one lost episode would stop the training; {FIX}")
        return self.build(strategy)


@dataclass
class _Dataset(RLDataset):
    meet: Callable[[], PromptingThread]
    prompts: list[Messages]
    batch_size: int
    group_size: int
    strategy: Any
    trains: bool
    steps: Iterator[int] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.prompts) / self.batch_size)

    def get_batch(self, index: int) -> Sequence[Any]:
        prompting, start = self.meet(), range(0, len(self.prompts), self.batch_size)[index]
        prompting.check()
        self.steps = self.steps or itertools.count(index)  # the index wraps at each epoch
        step = next(self.steps) if self.trains else None
        prompts = self.prompts[start : start + self.batch_size]
        return Batch(prompting, prompts, start, self.group_size, step, self.strategy).groups
