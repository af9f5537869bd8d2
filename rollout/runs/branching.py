"""Goes on from the steps of a stored episode many times, and says where it was lost."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial
from typing import NoReturn

from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.open_files import reserving
from rollout_transports.redaction import redacted_text

from ..agents.harness.harness import Harness
from ..episodes.backend import Backend
from ..episodes.episode import EndEpisode, Episode, Job
from ..episodes.files import MOST_BYTES
from ..episodes.prefix import ReplayDiffered
from ..episodes.rules import FailureBudget, ended_by_env, error_text, reaches
from ..episodes.runner import Player, PoolRunner
from ..episodes.scheduler import Scheduler
from ..episodes.scoring import Scoring
from ..episodes.spending import Admission, Spending
from ..options import PlayOptions
from ..pages.units import counted
from ..pool.pool import Pool
from ..store.curves import BRANCHES, BranchPoint, Curve, add_curve, digest_of
from ..store.format import REWARD_RULE
from .branch_plan import BranchPlan
from .branch_result import BranchResult
from .branch_verdict import chance_in_words, give_verdict, steps_in_doubt
from .cell_figures import CellFigures
from .driver import sockets_for
from .losing_step import lowest_chance
from .rescoring import rescored

MOST_POINTS = 64
"""A longer episode is first tried at this many steps, or its cost would grow with its square."""
_MORE_BATCHES = 32  # of `samples` episodes each, at the steps that are in doubt
_CHECKS = 8  # replays of the whole episode, where one could agree by chance

_HIDDEN_STATE = (
    "These are the chances of episodes that look the same so far: the replies agree, but the env's "
    "hidden state is not known to. If its seed decides that, say so with --resume replay (resume=)."
)
_FRESH_AGENT = (
    "The harness's agent starts at the last kept step, and does not remember the steps before it."
)


class Brancher:
    """Carries out a plan. After `run`, `result` has what was played, even if it was interrupted."""

    def __init__(self, plan: BranchPlan) -> None:
        self._plan = plan
        row, options, rule = plan.row, plan.options, plan.success
        terms = "" if plan.player is None else f" for the player {plan.player}"
        for name in "penalty", "forfeit_reward":
            if (price := getattr(options, name)) is not None:
                terms += f", with a {name} of {price:g}"
        self.result = BranchResult(
            cell=row.cell,
            task_index=row.task_index,
            sample=row.sample,
            steps=len(row.steps),
            policy=redacted_text(plan.policy.name),
            success=f"{rule.metric or 'a reward'} of {rule.at:g} or more" + terms,
            same_hidden_state=plan.env.replays_exactly(row.task) or None,
        )
        self.first_steps = _spread(plan.last_step) if options.step is None else [options.step]
        """The numbers of steps to keep, before any are chosen by the results."""
        self.has_succeeded = None if self._has_new_rule else plan.has_succeeded(row)
        """Whether the stored episode was a success. `None` if that is not known, or not yet."""
        self.started, self.finished = False, 0
        self.planned = len(self.first_steps) * options.samples
        self._figures: dict[int, CellFigures] = {}
        self._begun, self._best = Counter[int](), -math.inf
        self._all = CellFigures(plan.replay.new_cell, plan.success, whole=plan.stored_figures)
        # A seeded policy draws by sample, so no two episodes share one, nor do the stored ones.
        self._samples = itertools.count(max(plan.replay.cell.samples, row.sample + 1))
        self._budget, self._spending = FailureBudget(PlayOptions().max_failure_rate), Spending()

    @property
    def most_extra(self) -> int:
        """The most episodes that may be added to the first ones, to find the losing step."""
        if self._plan.options.step is not None or self.has_succeeded:
            return 0
        return min(_MORE_BATCHES, 4 * len(self.first_steps)) * self._plan.options.samples

    async def run(self) -> BranchResult:
        """Check the replay, play the episodes, and store the curve.

        Raises `UsageError` if the replay differs, before the policy is asked for anything.
        """
        plan = self._plan
        rules = plan.rules.replace(file_bytes=MOST_BYTES * plan.scoring.is_slow)
        player = Player(plan.policy.policy, rules, plan.job(0, 0).task)
        async with AsyncExitStack() as stack:
            stack.enter_context(reserving(sockets_for(plan.env, [player])))
            pool = await stack.enter_async_context(Pool.from_settings(plan.env))
            scoring = await stack.enter_async_context(plan.scoring.opened(pool.adapter))
            await self._check_replay(pool, scoring)
            if self._has_new_rule and plan.options.step is None:
                self.has_succeeded = plan.has_succeeded(await rescored(plan.row, scoring))
            [runner] = await stack.enter_async_context(Backend().runners(pool, [player]))
            admission = Admission(self._spending, [player.policy, *scoring.functions])
            scheduler = Scheduler(runner, scoring, [], self._stop, lambda: None, admission)
            await stack.enter_async_context(aclosing(scheduler))
            self.started = True
            try:
                await self._search(scheduler)
            finally:
                self._sum_up()
        self._conclude()
        return self.result

    @property
    def _has_new_rule(self) -> bool:
        replay, metric = self._plan.replay, self._plan.success.metric
        return metric not in replay.kept_metrics() if metric else not replay.keeps(*REWARD_RULE)

    async def _check_replay(self, pool: Pool, scoring: Scoring) -> None:
        """Replay the whole episode, since its later replies are evidence of its earlier state."""
        plan, row = self._plan, self._plan.row
        is_comparable = ended_by_env(plan.episode) and row.reward is not None
        is_comparable &= plan.replay.keeps(*REWARD_RULE) and not scoring.is_slow

        async def end(episode: Episode) -> NoReturn:
            raise EndEpisode

        async def check() -> None:
            episode = await runner.play(plan.job(len(row.steps), row.sample))
            if episode.outcome not in ("done", "truncated"):
                assert episode.error is not None
                raise self._cannot_replay(episode.error)
            if is_comparable:
                episode.game = plan.episode.game
                await scoring.apply(episode)
                if episode.reward is None or not math.isclose(episode.reward, row.reward or 0):
                    raise UsageError(
                        f"cannot go on from this episode: its score was {row.reward}, and that of "
                        f"its replay is {episode.reward}; seed the env, or use the stored one"
                    )

        with closing(PoolRunner(pool, end, plan.rules.replace(file_bytes=0))) as runner:
            await check()
            if not self.result.same_hidden_state:
                await run_concurrently(check() for _ in range(_CHECKS - 1))

    def _cannot_replay(self, error: Exception) -> RolloutError:
        if not isinstance(error, ReplayDiffered):
            return RolloutError(f"the stored episode could not be replayed: {error_text(error)}")
        same = self._plan.replay.keeps("env_vars")
        hint = "" if same else ". The run's env had other variables; give them as --env-var"
        return UsageError(f"cannot go on from this episode: {redacted_text(error.message)}{hint}")

    async def _search(self, scheduler: Scheduler) -> None:
        await self._play(scheduler, self.first_steps)
        batches = self.most_extra // self._plan.options.samples
        for number in itertools.count():
            if not batches or self.result.problem:
                return
            steps = steps_in_doubt(self._points(), self.has_succeeded, is_first=not number)
            if not (steps := steps[:batches]):
                return
            batches -= len(steps)
            self.planned += len(steps) * self._plan.options.samples
            await self._play(scheduler, steps)

    async def _play(self, scheduler: Scheduler, steps: Sequence[int]) -> None:
        options = self._plan.options
        queue = (step for _ in range(options.samples) for step in steps)

        async def play_in_turn() -> None:
            while not self.result.problem and (step := next(queue, None)) is not None:
                self._begun[step] += 1
                job = self._plan.job(step, next(self._samples))
                await scheduler.start(job, partial(self._count, step))

        workers = min(options.concurrency, options.samples * len(steps))
        await run_concurrently(play_in_turn() for _ in range(workers))

    def _count(self, step: int, job: Job, episode: Episode) -> None:
        episode.branched_from = self._plan.row.sample, step  # so the kept steps are not counted
        for figures in self._all, self._figures_at(step):
            figures.add(job, episode)
        self.finished += 1
        self._best = max(self._best, -math.inf if episode.reward is None else episode.reward)
        if isinstance(episode.error, ReplayDiffered):  # so those that agreed did so by chance
            raise self._cannot_replay(episode.error)
        self._budget.spend(episode)

    def _stop(self, error: BaseException) -> None:
        reason = str(error) if isinstance(error, RolloutError) else error_text(error)
        self.result.problem = self.result.problem or redacted_text(reason)

    def _figures_at(self, step: int) -> CellFigures:
        if step not in self._figures:
            plan = self._plan
            self._figures[step] = CellFigures(
                plan.replay.new_cell, plan.success, whole=plan.stored_figures
            )
        return self._figures[step]

    def _points(self) -> list[BranchPoint]:
        return [_point(step, n, self._figures_at(step)) for step, n in sorted(self._begun.items())]

    def _sum_up(self) -> None:
        result, policy = self.result, self._plan.policy.policy
        result.points, result.errors = self._points(), dict(self._all.errors)
        result.usage, result.cost = dict(self._all.usage), self._all.cost
        result.notes = [_HIDDEN_STATE] * (not result.same_hidden_state)
        result.notes += [_FRESH_AGENT] * isinstance(policy, Harness)
        rule = self._plan.success
        if (
            not rule.metric
            and self._best not in (0, -math.inf)
            and not reaches(self._best, rule.at)
        ):
            result.notes.append(
                f"The best new episode had a reward of {self._best:.4g}. If that is a success, "
                "lower --success-at (success_at=)."
            )
        if forfeits := self._all.forfeited:
            result.notes.append(f"{forfeits:,} of the new episodes ended with no valid action.")

    def _conclude(self) -> None:
        result, plan = self.result, self._plan
        if result.problem:
            return
        unknown = sum(point.unknown for point in result.points)
        most = plan.options.max_unknown
        if not reaches(most * result.episodes, unknown):
            result.problem = (
                f"{unknown:,} of {counted(result.episodes, 'episode')} are unknown, and widen the "
                f"intervals{self._why_unknown()}. The share that may be unknown is "
                f"{most * 100:g}%, and --max-unknown (max_unknown=) sets another"
            )
        if self._all.only_forfeits:
            result.problem = self._all.why_not_ok(most)
        if plan.options.step is not None:
            result.finding = chance_in_words(result.points[0])
            return
        give_verdict(result, self.has_succeeded)
        fields = {name: getattr(result, name) for name in Curve.model_fields if name != "digest"}
        try:
            add_curve(plan.directory, Curve(digest=digest_of(plan.row), **fields))
            result.stored_in = plan.directory / BRANCHES
        except OSError as error:
            result.problem = f"the curve cannot be stored in {plan.directory} ({error.strerror})"

    def _why_unknown(self) -> str:
        figures = self._all
        if figures.success.range() is None:
            return ", since the env gave no reward; name the score with --score (score=)"
        causes = {**figures.failures, "second tries": figures.redrawn}
        if figures.reward.seen.costs and self._plan.rules.forfeit_reward is None:
            causes["forfeits with no price"] = figures.forfeited
        listed = ", ".join(f"{count:,} {cause}" for cause, count in causes.items() if count)
        said = f" ({listed})" if listed else ""
        if causes.get("env_error") or causes.get("timeout"):
            said += ". If the actions make the env fail, price that with --penalty (penalty=)"
        if causes.get("forfeits with no price"):
            said += ". Price a forfeit with --forfeit-reward (forfeit_reward=)"
        return said


def _spread(last: int) -> list[int]:
    """Return every step up to `last`, or as many as `MOST_POINTS` at even distances."""
    if last < MOST_POINTS:
        return list(range(last + 1))
    return [last * each // (MOST_POINTS - 1) for each in range(MOST_POINTS)]


def _point(step: int, episodes: int, figures: CellFigures) -> BranchPoint:
    """Return the figures of one step. An episode that was begun and dropped is unknown."""
    dropped = episodes - figures.episodes
    low, high = figures.success.range(dropped) or (0.0, 1.0)
    successes, at_most = round(low * episodes), round(high * episodes)
    known = episodes - (at_most - successes)
    return BranchPoint(
        step=step,
        episodes=episodes,
        successes=successes,
        unknown=episodes - known,
        chance=successes / known if known else None,
        range=(low, high),
        interval=(
            lowest_chance(successes, episodes),
            1 - lowest_chance(episodes - at_most, episodes),
        ),
        mean_reward=figures.reward.value,
        mean_range=figures.reward.range(dropped),
    )
