"""The dataset that the cookbook trains on. It raises the errors that a strategy would swallow."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import chz
from tinker_cookbook.rl.rollout_strategy import MinViableGroup
from tinker_cookbook.rl.train import Config
from tinker_cookbook.rl.types import EnvGroupBuilder, RLDataset, RLDatasetBuilder
from tinker_cookbook.tokenizer_utils import get_tokenizer

from rollout_transports.errors import UsageError

from ...agents.chat import Messages
from ...collection.group_size import require_comparable
from ...collection.mix import Mix
from ...options import TaskOptions, accepts, require_counts
from ...pool.targets import Targets
from ..bridge import OPTIONS, UNSUPPORTED, Bridge
from ..player import Player
from ..prompts import prompts_for
from . import step_credit
from .groups import USE_MIN_VIABLE_GROUP, Batch, TaskGroup
from .inputs import ChunkTokenizer

_UNSUPPORTED = UNSUPPORTED | {
    "restarts": f"Tinker keeps every turn that was played; to retry, {USE_MIN_VIABLE_GROUP}",
    **dict.fromkeys(("structured", "max_chars"), "Tinker's sampler takes no schema"),
}


class Rollouts(Bridge):
    """An env for tinker-cookbook. Its `dataset` is the `dataset_builder` of the trainer's `Config`.

    Train inside its `with` block, or call `close`.

    Args:
        endpoints: As for `Pool`, or a `Mix` of pools that need not be open.
        tokenizer: The model's name, or its Hugging Face tokenizer.
        context_tokens: The size of the model's context at the service.
        stop: Token ids that end a turn, besides the tokenizer's end token and the template's.
        chat_template_kwargs: Options for the tokenizer's chat template.
        **options: As for `rollout.trainers.trl.Rollouts`, less `restarts` and `structured`.
            With `images`, the image processor is loaded from where the tokenizer was.

    Raises:
        UsageError: An argument is bad.
    """

    _unsupported = _UNSUPPORTED

    @accepts(*OPTIONS, without=_UNSUPPORTED)
    def __init__(
        self,
        endpoints: Targets | Mix,
        *,
        tokenizer: Any,
        context_tokens: int = 32_768,
        stop: Sequence[int] = (),
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not all(isinstance(each, int) for each in stop):
            raise UsageError("stop is a list of token ids; use tokenizer.convert_tokens_to_ids")
        super().__init__(endpoints, context_tokens=context_tokens, **options)
        tokenizer = get_tokenizer(tokenizer) if isinstance(tokenizer, str) else tokenizer
        if not hasattr(tokenizer, "added_tokens_decoder"):
            raise UsageError("that is no Hugging Face tokenizer; choose a model that has one")
        ends = [tokenizer.eos_token_id, *stop]
        self._tokenizer = ChunkTokenizer(tokenizer, ends, chat_template_kwargs)
        if self.settings.model.images:
            self._tokenizer.accept_images()

    @accepts(TaskOptions, without=["split"])
    def dataset(
        self,
        tasks: Any = None,
        *,
        batch_size: int,
        group_size: int = 8,
        test_tasks: Any = None,
        prompt: str = "",
        system: str = "",
        **options: Any,
    ) -> Any:
        """Return an `RLDatasetBuilder`. A batch has `batch_size` tasks, played `group_size` times.

        Each evaluation plays `test_tasks` once. They are given as `tasks` are, and share `reset`.
        The other arguments and the errors are those of `rollout.trainers.trl.Rollouts.dataset`.
        """
        require_counts(batch_size=batch_size, group_size=group_size)
        require_comparable(self.settings.bridge, group_size)
        train = prompts_for(TaskOptions(tasks=tasks, **options), prompt, system, self.meta)
        test = None
        if test_tasks is not None:
            shared = {"reset": options["reset"]} if "reset" in options else {}
            test = prompts_for(TaskOptions(tasks=test_tasks, **shared), prompt, system, self.meta)
        return _Builder(
            build=lambda strategy: (
                _Dataset(self._player, train, batch_size, group_size, strategy, trains=True),
                test and _Dataset(self._player, test, len(test), 1, strategy, trains=False),
            )
        )

    def close(self) -> None:
        """Free every session. Raises any error that should have stopped the training."""
        player, self._trainer_state = self._trainer_state, None
        super().close()
        if player is not None:
            player.check()

    def __exit__(self, *exc_info: object) -> None:
        if exc_info[0] is not None:
            self._trainer_state = None  # the training has stopped, and its own error says why
        self.close()

    def _player(self) -> Player:
        if self.settings.bridge.credits_steps:
            step_credit.install()  # not before, since a Config may be sent to another process
        player = self._trainer_state or Player(self.connect(), self._tokenizer)
        self._trainer_state = player
        return player


@chz.chz
class _Builder(RLDatasetBuilder):
    """Builds the training and test datasets, once the strategy for failed episodes is known."""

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
            raise UsageError(f"one lost episode would stop the training; {USE_MIN_VIABLE_GROUP}")
        return self.build(strategy)


@dataclass
class _Dataset(RLDataset):
    """Cuts the prompts into batches. Unless it `trains`, its episodes are not recorded."""

    get_player: Callable[[], Player]
    prompts: list[Messages]
    batch_size: int
    group_size: int
    strategy: Any
    trains: bool
    steps: Iterator[int] | None = None

    def __len__(self) -> int:
        return math.ceil(len(self.prompts) / self.batch_size)

    def get_batch(self, index: int) -> Sequence[Any]:
        (player := self.get_player()).check()
        start = range(0, len(self.prompts), self.batch_size)[index]
        rows = slice(start, start + self.batch_size)
        self.steps = self.steps or itertools.count(index)  # the index wraps at each epoch
        if (step := next(self.steps) if self.trains else None) is not None:
            player.connection.thread.call(player.connection.set_version, step)
        batch = Batch(player, range(len(self.prompts))[rows], self.group_size, self.strategy, step)
        return [TaskGroup(batch, prompt, index) for index, prompt in enumerate(self.prompts[rows])]
