"""The trainer's side: its batches, and the errors that its rollout strategies would swallow."""

import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import chz
from tinker_cookbook.rl.train import Config
from tinker_cookbook.rl.types import RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rollout_transports.errors import UsageError

from ...agents.chat import Messages
from ...agents.chat_tokens import ChatTokens
from ...pool.arguments import require_counts
from ...pool.targets import Targets
from ..agent_hook import AgentHook, PromptingThread
from ..prompts import prompts_for
from .groups import FIX, Batch, Sampling


class Rollouts(AgentHook):
    """Its `dataset` is a `dataset_builder`. Train inside its `with` block, or call `close`.

    Args:
        endpoints: As for `Pool`.
        tokenizer: The model's name, or its Hugging Face tokenizer.
        context_tokens: The most that the service takes for the model, with a turn's reply.
        stop: The token ids that end a turn. By default, the tokenizer's end token.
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
        self._stop, self._context_tokens = list(stop) or [tokenizer.eos_token_id], context_tokens
        self._tokens = ChatTokens(tokenizer, self._stop, chat_template_kwargs)
        self._sampling: Sampling | None = None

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
            build=lambda: (
                _Dataset(self._meet, train, batch_size, group_size, trains=True),
                test and _Dataset(self._meet, test, len(test), 1, trains=False),
            )
        )

    def close(self) -> None:
        """Free every session. Raises any error that should have stopped the training."""
        sampling, self._sampling = self._sampling, None
        super().close()
        if sampling is not None:
            sampling.prompter.check()

    def __exit__(self, *exc_info: object) -> None:
        if exc_info[0] is not None:
            self._sampling = None  # the training has stopped, and its own error says why
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_sampling": None}

    def _meet(self) -> Sampling:
        if self._sampling is None:
            self._sampling = Sampling(
                PromptingThread(self, self._tokens), self._stop, self._context_tokens
            )
        return self._sampling


@chz.chz
class _Builder(RLDatasetBuilder):
    build: Callable[[], Any]  # a function, so that the trainer's copy of its config skips the tasks

    async def __call__(self) -> Any:
        # Nothing that the cookbook hands a dataset names its strategy, so look in its caller.
        config = inspect.stack(0)[1].frame.f_locals.get("config")
        strategy = config.effective_rollout_strategy() if isinstance(config, Config) else None
        if strategy and not strategy.catches_group_errors:
            raise UsageError(f"one lost episode would stop the training; {FIX}")
        return self.build()


class _Dataset(RLDataset):
    def __init__(
        self,
        meet: Callable[[], Sampling],
        prompts: list[Messages],
        batch_size: int,
        group_size: int,
        *,
        trains: bool,
    ) -> None:
        self._meet, self._group_size, self._trains = meet, group_size, trains
        self._batches = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]
        self._steps: itertools.count[int] | None = None

    def __len__(self) -> int:
        return len(self._batches)

    def get_batch(self, index: int) -> Sequence[Any]:
        sampling = self._meet()
        sampling.prompter.check()
        self._steps = self._steps or itertools.count(index)  # the index wraps at each epoch
        step = next(self._steps) if self._trains else None
        return Batch(sampling, self._batches[index], self._group_size, step).groups
