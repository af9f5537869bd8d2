"""One env as training sees it: its rules, scores, failure budget, doubts and figures."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import asdict, dataclass, fields
from functools import cached_property

from rollout_transports.errors import UsageError

from ..episodes.doubts import KINDS, Doubt, Warner
from ..episodes.episode import Episode, Job
from ..episodes.group import meta_names
from ..episodes.policy import is_async
from ..episodes.rules import (
    MAX_FAILURE_RATE,
    RESTARTS,
    FailureBudget,
    Rules,
    fair_rewards,
    is_unpriced_forfeit,
    training_reward,
)
from ..episodes.scoring import SCORE_TIMEOUT, Score, Scoring
from ..pool.pool import Pool
from ..runs.resume import cell_settings
from ..runs.sources import score_sources
from ..store.format import Cell
from .meter import Meter


@dataclass(frozen=True, kw_only=True)
class PlayOptions:
    """As the user gave them, so that they pickle. `collect` explains them."""

    max_steps: int | None = None
    restarts: int = RESTARTS
    penalty: float | None = None
    max_failure_rate: float = MAX_FAILURE_RATE
    policy_timeout: float | None = None
    score: Score | None = None
    metrics: Mapping[str, Score] | None = None
    missing_reward: float | None = None
    score_timeout: float = SCORE_TIMEOUT
    forfeit_reward: float | None = None
    meta: Iterable[str] = ()
    same_start: bool = False
    unfinished_reward: float | None = None
    on_episode: Callable[[Episode], object] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "meta", meta_names(self.meta))
        if (call := self.on_episode) is not None and (not callable(call) or is_async(call)):
            raise UsageError("on_episode is a plain function of the episode, and not an async one")


PLAY_OPTIONS = frozenset(each.name for each in fields(PlayOptions))


class TrainingEnv:
    """`name` is its name in a mix. Episodes that are done at the reset fail if `needs_steps`."""

    def __init__(
        self,
        pool: Pool,
        options: PlayOptions,
        name: str = "",
        *,
        grouped: bool = True,
        needs_steps: bool = True,
    ) -> None:
        if not isinstance(pool, Pool):
            raise UsageError(f"this needs a Pool, not {type(pool).__name__}")
        self.pool, self.name, self.meter = pool, name, Meter()
        adapter = pool.context.settings.adapter
        self.scoring = Scoring(
            adapter, options.score, options.metrics, options.missing_reward, options.score_timeout
        )
        self.scoring.require_fit(pool)
        shared = {e.name: getattr(options, e.name) for e in fields(Rules) if e.name in PLAY_OPTIONS}
        self.rules = Rules(**shared, reads=self.scoring.reads, env=name or None)
        self._on_episode = options.on_episode
        self.budget = FailureBudget(options.max_failure_rate, training=needs_steps)
        self._warner = Warner(pool, grouped=grouped, name=name)
        self._reported = asdict(pool.context.counters)
        self.steps_cost = False
        """Whether it has seen a negative reward, so that an episode might gain by ending early."""
        self._lowest = math.inf

    @property
    def doubts(self) -> list[Doubt]:
        return self._warner.doubts

    @cached_property
    def cell(self) -> Cell:
        """What a record knows it by. Not by its address, which a restart may change."""
        settings = self.pool.context.settings
        return Cell(
            id=self.name or "training",
            env=self.name or settings.label,
            policy="training",
            episodes=0,
            settings=cell_settings(settings, self.rules, self.scoring),
            sources=score_sources(self.scoring),
            keeps_turns=True,
            readings=list(self.rules.reads),
            volatile=sorted(settings.adapter.volatile),
        )

    @asynccontextmanager
    async def scoring_opened(self) -> AsyncIterator[None]:
        async with (
            aclosing(self._warner),
            self.scoring.opened(self.pool.adapter) as self.scoring,
        ):
            yield

    def observe(self, job: Job, episode: Episode) -> None:
        """Raises what the user's `on_episode` does."""
        self.steps_cost |= episode.steps_cost
        if (reward := training_reward(episode)) is not None:
            self._lowest = min(self._lowest, reward)
        self._warner.observe(job, episode)
        if self._on_episode is not None:
            self._on_episode(episode)

    def has_quit(self, episode: Episode) -> bool:
        """Whether it may have avoided costs by ending early, with no price put on that."""
        return self.steps_cost and is_unpriced_forfeit(episode)

    def settle(self, group: Sequence[Episode]) -> None:
        """Fix what the members of a group that has ended are trained on."""
        scored = [each for each in group if training_reward(each) is not None]
        own, quits = list(map(training_reward, scored)), list(map(self.has_quit, scored))
        # If all of them quit, a trainer's baseline over several groups must not favour them either.
        fair = [self._lowest] * len(own) if all(quits) else fair_rewards(own, quits)
        for episode, before, after in zip(scored, own, fair, strict=True):
            if after != before:
                episode.reward_in_group = after

    def metrics(self, *, suffix: str = "") -> dict[str, float]:
        """Since the last call. `suffix` ends the names of the pool's counts."""
        totals = asdict(self.pool.context.counters)
        before, self._reported = self._reported, totals
        doubted = {each.kind for each in self.doubts}
        return {
            **self.meter.read(),
            **{f"doubts/{kind}": float(kind in doubted) for kind in KINDS},
            **{f"pool/{name}{suffix}": float(totals[name] - before[name]) for name in totals},
            "pool/open": float(self.pool.stats().open),
        }
