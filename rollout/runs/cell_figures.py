"""The counts, means and doubts of one cell, which a run and its report compute alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from rollout_transports.wire.replies import REWARD_PARTS

from ..episodes.doubts import Doubt, DoubtFinder
from ..episodes.episode import Episode, Job, shared_steps
from ..episodes.figures import Mean, Number, Range, SeenScores, Standing, Success
from ..episodes.group_scoring import OWN_SCORE
from ..episodes.rules import has_failed, is_cut, reaches
from ..episodes.score_fields import OwnScores
from ..episodes.scoring import is_made_of_steps
from ..episodes.tally import Tally
from ..options.jobs import MAX_UNKNOWN
from ..store.format import Cell, Row
from ..store.rows import to_episode, to_job
from .player_scores import PlayerFigures, PlayerScore
from .score_spec import is_group_scored

SHARED_STATE = "shared_state"

_ENV_FAULT_REMEDY = (
    "raised or hung in the env: if the actions cause that, price it with --penalty, and after an "
    "outage use --retry-failed"
)
_REMEDIES = {
    "env_error": _ENV_FAULT_REMEDY,
    "timeout": _ENV_FAULT_REMEDY,
    "policy_error": (
        "failed in the policy or its provider: fix the error, or after an outage use --retry-failed"
    ),
    "lost": "were lost: host the env, or make it honour its seed so that it can be replayed",
    "unscored": "could not be scored: fix the score, and use `rollout rescore`",
    "cut": "reached the default limit on steps: set it with --max-steps, and run afresh",
    "quit": (
        "were forfeits on an env with negative rewards, where quitting would pay: price them with "
        "--forfeit-reward (forfeit_reward=)"
    ),
    "redrawn": (
        "were second tries, which favour the short and the lucky: remove the cause of the first "
        "failures (a seed that the env honours, a model server that stays up, a longer "
        "--model-timeout, a lower --model-concurrency), and run afresh"
    ),
}


class CellFigures(Tally):
    """A cell's tally, with its doubts and the means of its reward, success rate and metrics.

    `number` is the type to sum in: with `Fraction`, the order of the episodes cannot matter.
    `whole` has the figures of the whole cell, if these are of a part of it.
    """

    def __init__(
        self,
        cell: Cell,
        success: Success,
        number: Number = float,
        whole: "CellFigures | None" = None,
    ) -> None:
        super().__init__()
        self.cell, metrics = cell, cell.settings.get("metrics", {})
        self.finder = DoubtFinder(self, cell.volatile, grouped=cell.samples > 1)
        self.finder.replies.trial = cell.trial
        self.doubts: list[Doubt] = []
        self.is_relative = is_group_scored(cell.settings)
        """Whether its rewards only compare the episodes of a group, and so show no progress."""
        self.success_rule = success = success_in(cell.settings.get("score"), success)
        self._number, self._has_own_score = number, False
        self.reward: Mean = Mean(whole.reward.seen if whole else SeenScores(), number=number)
        self.players = PlayerFigures(self.reward.seen, number)
        self.success = Mean(SeenScores() if success.metric else self.reward.seen, (0, 1), int)
        self.metrics: dict[str, Mean] = {}
        self._whole = whole
        for name in metrics:
            self._metric(name)
        self.null_rewards = 0
        """The steps that paid `null`, in episodes where other steps paid a number."""
        self._own = None if whole or "score" in cell.settings else OwnScores()
        self._step_metrics = {name for name, spec in metrics.items() if is_made_of_steps(spec)}
        self._cut = self._unpriced_forfeits = 0

    def add_row(self, row: Row) -> None:
        self.add(to_job(row), to_episode(row, with_turns=False))

    def add(self, job: Job, episode: Episode, key: Hashable = None) -> Standing:
        """Count a finished episode under `key`, and return how it stands in the mean reward."""
        category = self.count(episode)
        if self._whole is None:  # a part of a cell has no doubts of its own
            self.finder.observe(job, episode, category)
        standing = self.reward.add_reward(episode, episode.reward, has_failed(episode), key)
        self.players.add(job, episode, key)
        self.add_success(self.success, episode, standing, key)
        for name in self.metrics | episode.metrics:
            mean, value = self._metric(name), episode.metrics.get(name)
            if name in self._step_metrics:
                failed = name in episode.score_errors or name not in episode.metrics
                mean.add_reward(episode, value, failed, key)
            else:
                known = Standing.OPEN if value is None else Standing.SCORED
                mean.add(known, episode, value or 0.0, key)
        if self._own and not episode.game:  # whose a final score is would be a guess
            self._own.add(episode)
        nulls = [
            step.reward is None and not (episode.game and REWARD_PARTS in step.metadata)
            for step in episode.steps
        ]
        self.null_rewards += 0 if all(nulls) else sum(nulls[shared_steps(episode) :])
        self._has_own_score |= bool(episode.metrics.get(OWN_SCORE))
        self._cut += standing is Standing.OPEN and is_cut(episode)
        self._unpriced_forfeits += standing is Standing.UNPRICED_FORFEIT
        return standing

    def add_success(self, mean: Mean, episode: Episode, standing: Standing, key: Hashable) -> None:
        """Add whether an episode was a success, given how it stands in the mean reward."""
        won = self.success_rule.of(episode)
        by_metric = Standing.OPEN if won is None else Standing.SCORED
        mean.add(by_metric if self.success_rule.metric else standing, episode, int(bool(won)), key)

    @property
    def has_success(self) -> bool:
        """Whether the rule for a success means anything for this cell."""
        if self.is_relative and self.success_rule.metric == OWN_SCORE:
            return self._has_own_score  # the env may pay nothing at all
        return self.success_rule.metric in (None, *self.metrics)

    @property
    def missing(self) -> int:
        """The number of planned episodes that are still to be played."""
        return 0 if self._whole else max(self.cell.episodes - self.episodes, 0)

    @property
    def only_forfeits(self) -> bool:
        return 0 < self.forfeited == self.completed

    def metric_means(self) -> dict[str, float | None]:
        return {name: mean.value for name, mean in self.metrics.items()}

    def player_scores(self) -> list[PlayerScore]:
        """Return each player's results, in all its seats and then in each."""
        return self.players.scores(self.missing)

    def own_scores(self) -> dict[str, float]:
        """Return the means of the env's own final scores, where they differ from the sum."""
        means, summed = self._own.means() if self._own else {}, self.reward.value
        return {
            path: mean
            for path, mean in means.items()
            if summed is None or not math.isclose(mean, summed, abs_tol=1e-9)
        }

    def ranges(self) -> dict[str, Range | None]:
        """Return the range of each figure that a threshold can name."""
        failures = self.failed / self.episodes if self.episodes else None
        return {
            "mean": self.reward.range(),
            "success_rate": self.success.range() if self.has_success else None,
            "failure_rate": None if failures is None else (failures, failures),
            **{name: mean.range() for name, mean in self.metrics.items()},
        }

    def why_not_ok(self, max_unknown: float) -> str | None:
        """Return why the mean cannot be relied on and how to fix that, or `None`."""
        if self.only_forfeits:
            return (
                f"{self.forfeited:,} of {self.episodes:,} episodes were forfeits, and the policy "
                "played none to its end. Fix its prompt or its actions. --forfeit-reward "
                "(forfeit_reward=) prices a forfeit, but forfeits alone are never ranked"
            )
        unknown, weight = self.reward.unknown, self.reward.unknown_weight
        if not reaches(max_unknown * self.episodes, weight):
            span = self.reward.range()
            so = f" (as leaves of trees, they stand for {weight:,.4g})" * (weight != unknown)
            so += f", so the mean is between {span[0]:.4g} and {span[1]:.4g}" if span else ""
            return (
                f"{unknown:,} of {self.episodes:,} episodes are unknown{so}. Of those, "
                f"{'; and '.join(self._remedies(unknown))}. The share that may be unknown is "
                f"{max_unknown * 100:g}%, and --max-unknown (max_unknown=) sets another"
            )
        return None

    def _metric(self, name: str) -> Mean:
        if name not in self.metrics:
            seen = self._whole._metric(name).seen if self._whole else SeenScores()
            self.metrics[name] = Mean(seen, number=self._number)
        return self.metrics[name]

    def _remedies(self, unknown: int) -> Iterator[str]:
        causes = Counter(self.failures)
        causes.update(cut=self._cut, unscored=-self._cut)
        causes["quit"] = self._unpriced_forfeits if self.reward.seen.costs else 0
        causes["redrawn"] = unknown - causes.total()
        remedies: Counter[str] = Counter()
        for cause, count in causes.items():
            remedies[_REMEDIES[cause]] += count
        return (f"{count:,} {remedy}" for remedy, count in remedies.most_common() if count)


def success_in(score: object, given: Success) -> Success:
    """Return the rule for a success under a cell's `score`. The best of a group may be none."""
    is_relative = is_group_scored({"score": score})
    return Success(given.at, given.metric or OWN_SCORE) if is_relative else given


def find_doubts(cells: Sequence[CellFigures]) -> None:
    """Fill in each cell's `doubts`, using what other cells have shown of the same env and tasks."""
    comparable: defaultdict[tuple[str, str], list[SeenScores]] = defaultdict(list)
    for each in cells:
        comparable[each.cell.env, each.cell.reward_rule].append(each.reward.seen)
    # A policy that forfeits whenever it would lose may never have met a negative reward itself.
    for group in comparable.values():
        lowest, highest = min(it.lowest for it in group), max(it.highest for it in group)
        costs = any(it.costs for it in group)
        for seen in group:
            seen.lowest, seen.highest, seen.costs = lowest, highest, costs
    for each in cells:
        peers = (other.finder for other in cells if _tasks_of(other.cell) == _tasks_of(each.cell))
        each.doubts = each.finder.find(peers)
        kinds = {doubt.kind for doubt in each.doubts}
        if each.cell.shared_state and SHARED_STATE not in kinds:
            each.doubts.insert(0, Doubt(kind=SHARED_STATE, message=each.cell.shared_state))
        gaps = {name: mean.unknown - each.reward.unknown for name, mean in each.metrics.items()}
        if "failures" not in kinds and max(gaps.values(), default=0) > MAX_UNKNOWN * each.episodes:
            name = max(gaps, key=gaps.__getitem__)
            message = (
                f"the metric {name} has no value for {gaps[name]:,} of {each.episodes:,} "
                f"episodes, and its mean leaves them out. `rollout report --success {name}` counts "
                "them as misses"
            )
            each.doubts.append(Doubt(kind="unrewarded", message=message))


def _tasks_of(cell: Cell) -> object:
    return cell.env, cell.tasks_sha256, cell.settings.get("reset")
