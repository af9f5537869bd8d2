"""Chooses the steps at which an episode forks, as its `Tree` asks."""

import math
import random
import statistics
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Protocol, runtime_checkable

from rollout_transports.errors import UsageError

from ..options import Tree
from .episode import Decision, Episode, up_to
from .policy import as_async
from .rules import error_text

_random = random.Random()  # not the global generator, which trainers seed
_RECENT = 256


@runtime_checkable
class Forkable(Protocol):
    """The env of a tree's leaf."""

    async def branch_out(self, so_far: Episode, *, saw_turn: bool = False) -> None:
        """Have other leaves go on from `so_far`, which is where the env stands, if any remain.

        `saw_turn` says that the fork was chosen after a look at this leaf's next turn.
        """


class ForkChoice:
    """Chooses the forks of one job's episodes. It learns how long they are, and how sure."""

    def __init__(self, tree: Tree) -> None:
        self.at = tree.at
        self.function: Callable[[Episode], Awaitable[object]] | None
        self.function = as_async(tree.at) if callable(tree.at) else None
        self.steps = frozenset(tree.at if isinstance(tree.at, tuple) else ())
        self._lengths = deque[int](maxlen=_RECENT)
        self._surprisals = deque[float](maxlen=_RECENT)

    def note_length(self, steps: int) -> None:
        self._lengths.append(steps)

    def chance_at(self, step: int) -> float:
        """Return the chance to fork here that spreads one fork evenly over a typical episode."""
        if not self._lengths:
            return 0.5
        return 1 / max(statistics.median_low(self._lengths) - step, 1)

    def share_less_sure(self, decision: Decision) -> float:
        """Return the share of the recent turns whose tokens were less likely than this one's."""
        if decision.logprobs is None:
            raise UsageError(
                "at='entropy' needs each turn's logprobs; give the model logprobs=True or a "
                "tokenizer, or have your policy return Decision(action, logprobs=...)"
            )
        known = [each for each in decision.logprobs if each is not None and math.isfinite(each)]
        self._surprisals.append(own := -statistics.fmean(known or [0.0]))
        ahead = sum((each > own) + (each == own) / 2 for each in self._surprisals)
        return ahead / len(self._surprisals)


class EpisodeForks:
    """Forks one episode. Each step is considered once, however many tries its action takes."""

    def __init__(self, choice: ForkChoice, env: Forkable, episode: Episode) -> None:
        self._choice, self._env, self._episode = choice, env, episode
        self._has_forked = episode.branched_from is not None
        self._considered = len(episode.steps) if self._has_forked else -1
        self._is_first_try = False

    async def before_turn(self) -> None:
        choice, step = self._choice, len(self._episode.steps)
        self._is_first_try, self._considered = step > self._considered, step
        if not self._is_first_try:
            return
        if choice.function:
            try:
                is_chosen = bool(await choice.function(self._episode))
            except Exception as error:
                raise UsageError(f"the tree's function at= raised {error_text(error)}") from error
        elif choice.at == "random":
            is_chosen = not self._has_forked and _random.random() < choice.chance_at(step)
        else:
            is_chosen = step in choice.steps
        if is_chosen:
            await self._fork(saw_turn=False)

    async def after_turn(self, decision: Decision | None) -> None:
        """Fork before the action is sent, if the model was unsure of it."""
        choice, episode = self._choice, self._episode
        if choice.at != "entropy" or not self._is_first_try:
            return
        if episode.game and decision and decision.player not in episode.game.trained:
            return
        if episode.turns and episode.turns[-1].step < len(episode.steps):
            return  # a later call of a reply that made several, which the model did not choose now
        share = choice.share_less_sure(decision or Decision(None))
        if not self._has_forked and share < min(choice.chance_at(len(episode.steps)), 0.5):
            await self._fork(saw_turn=True)

    async def _fork(self, *, saw_turn: bool) -> None:
        if self._episode.on_end:
            raise UsageError(NO_HARNESS)
        self._has_forked = True
        self._episode.clock.switch("env")
        await self._env.branch_out(
            up_to(self._episode, len(self._episode.steps)), saw_turn=saw_turn
        )


NO_HARNESS = (
    "a tree cannot fork a Harness, since its agent's own memory cannot be copied; play a "
    "ModelPolicy, or give credit='states' in place of the tree"
)
