"""One env as training sees it: its rules, scores, failure budget, doubts and figures."""

import math
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, nullcontext
from functools import cached_property

from rollout_transports.errors import UsageError

from ..episodes.credit import give_credit
from ..episodes.doubts import KINDS, Doubt, TrainingWarnings
from ..episodes.episode import Episode, Job
from ..episodes.rules import (
    FailureBudget,
    Rules,
    is_unpriced_forfeit,
    lower_quit_rewards,
    training_reward,
)
from ..episodes.tally import Sum, Tally, training_metrics
from ..options import GroupOptions, PlayOptions
from ..pool.pool import Pool
from ..runs.code_sources import score_sources
from ..runs.resume import cell_settings
from ..runs.score_spec import group_scoring_for, scoring_for, with_group_score
from ..store.format import PROMPT_VERSION, Cell


class Meter:
    """Holds a tally of episodes, and any other `counts` and averages, until they are read.

    A meter that is made from `parts` starts with everything that those hold, and leaves them as
    they are.
    """

    def __init__(self, parts: Iterable["Meter"] = ()) -> None:
        self.counts: Counter[str] = Counter()
        self._averages: defaultdict[str, Sum] = defaultdict(Sum)
        self._tallies = [Tally()]
        for part in parts:
            self.counts.update(part.counts)
            self._tallies += part._tallies
            for name, values in part._averages.items():
                self._averages[name].merge(values)

    def average(self, name: str, value: float) -> None:
        self._averages[name].add(value)

    def add(self, episode: Episode) -> None:
        self.counts["episodes/count"] += 1
        self._tallies[0].count(episode)

    def read(self) -> dict[str, float]:
        """Return the metrics and start again. A count that has been seen before is always there."""
        metrics = training_metrics(self._tallies)
        metrics |= {name: values.mean for name, values in self._averages.items()}
        metrics |= {name: float(count) for name, count in self.counts.items()}
        self.counts = Counter(dict.fromkeys(self.counts, 0))
        self._averages.clear()
        self._tallies = [Tally()]
        return metrics


class TrainingEnv:
    """Scores and counts the episodes of one env for a trainer.

    `name` is its name in a mix. `grouped` says that tasks are played in groups. With `needs_steps`,
    an episode that is done at its reset counts as failed.
    """

    def __init__(
        self,
        pool: Pool,
        options: PlayOptions,
        groups: GroupOptions,
        name: str = "",
        *,
        grouped: bool = True,
        needs_steps: bool = True,
    ) -> None:
        if not isinstance(pool, Pool):
            raise UsageError(f"this needs a Pool, not {type(pool).__name__}")
        self.pool, self.name, self.meter = pool, name, Meter()
        self.scoring = scoring_for(pool.adapter, options)
        self.scoring.require_fit(pool)
        self.group_scoring = group_scoring_for(groups.group_score, options)
        self.scores_groups = self.group_scoring is not None
        """Whether an episode's reward is final only after `score_group`."""
        self.rules = Rules.of(options, reads=self.scoring.reads, env=name or None, tree=groups.tree)
        _require_reachable_forks(self.rules)
        self._credit = groups.credit
        self.credits_steps = groups.credits_steps
        self._on_episode = options.on_episode
        self.budget = FailureBudget(options.max_failure_rate, training=needs_steps)
        self._warner = TrainingWarnings(pool, grouped=grouped, name=name)
        self._reported = dict(pool.context.counters)
        self.steps_cost = False
        """Whether it has seen a negative reward, so that an episode might gain by ending early."""
        self._lowest = math.inf

    @property
    def doubts(self) -> list[Doubt]:
        """The reasons so far to distrust this env's rewards."""
        return self._warner.doubts

    @cached_property
    def cell(self) -> Cell:
        """The env's entry in a record. Its id is not the address, which a restart may change."""
        settings, of_groups = self.pool.context.settings, self.group_scoring
        stored = cell_settings(settings, self.rules, self.scoring)
        stored |= {"credit": self._credit} if self._credit else {}  # which rescoring needs
        return Cell(
            id=self.name or "training",
            env=self.name or settings.label,
            policy="training",
            episodes=0,
            settings=with_group_score(stored, of_groups),
            sources=score_sources(self.scoring, of_groups),
            keeps_turns=True,
            prompt_version=PROMPT_VERSION,
            readings=list(self.rules.reads),
            volatile=sorted(settings.adapter.volatile),
        )

    @asynccontextmanager
    async def scoring_opened(self) -> AsyncIterator[None]:
        """Keep the scorers, such as a judge, open for the block."""
        async with (
            aclosing(self._warner),
            self.scoring.opened(self.pool.adapter) as self.scoring,
            self.group_scoring.opened(self.pool.adapter) if self.group_scoring else nullcontext(),
        ):
            yield

    async def score_group(self, group: Sequence[Episode]) -> None:
        """Apply any `group_score` to a group whose episodes have their own scores.

        Only then may they be observed or counted, and the group be settled.
        """
        if self.group_scoring:
            await self.group_scoring.apply(group)

    def observe(self, job: Job, episode: Episode) -> None:
        """Take note of a scored episode, and call the user's `on_episode`, which may raise."""
        self.steps_cost |= episode.steps_cost
        if (reward := training_reward(episode)) is not None:
            self._lowest = min(self._lowest, reward)
        self._warner.observe(job, episode)
        if self._on_episode is not None:
            self._on_episode(episode)

    def has_quit(self, episode: Episode) -> bool:
        """Return whether the episode may have avoided costs by a forfeit that has no price."""
        return self.steps_cost and is_unpriced_forfeit(episode)

    def settle(self, group: Sequence[Episode]) -> None:
        """Set the rewards that a finished group is trained on, so that quitting never pays."""
        scored = [each for each in group if training_reward(each) is not None]
        own, quits = list(map(training_reward, scored)), list(map(self.has_quit, scored))
        # If all of them quit, a trainer's baseline over several groups must not favour them either.
        fair = [self._lowest] * len(own) if all(quits) else lower_quit_rewards(own, quits)
        for episode, before, after in zip(scored, own, fair, strict=True):
            if after != before:
                episode.reward_in_group = after

    def give_credit(self, group: Sequence[Episode]) -> None:
        """Set the advantage of each step of a group that has been settled."""
        give_credit(group, self._credit, self.pool.adapter.volatile)

    def metrics(self, *, suffix: str = "") -> dict[str, float]:
        """Return the figures since the last call. `suffix` ends the names of the pool's counts."""
        totals = dict(self.pool.context.counters)
        before, self._reported = self._reported, totals
        doubted = {each.kind for each in self.doubts}
        return {
            **self.meter.read(),
            **{f"doubts/{kind}": float(kind in doubted) for kind in KINDS},
            **{f"pool/{name}{suffix}": float(totals[name] - before[name]) for name in totals},
            "pool/open": float(self.pool.stats().open),
        }


def _require_reachable_forks(rules: Rules) -> None:
    at = rules.tree.at if rules.tree else None
    if isinstance(at, tuple) and rules.max_steps and at[-1] >= rules.max_steps:
        raise UsageError(
            f"the tree forks after {at[-1]:,} steps, but max_steps ends each episode at "
            f"{rules.max_steps:,}; fork earlier, or raise max_steps"
        )
