"""Scores a run's stored episodes another way, into a new directory. It needs no env."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import anyio

from rollout_envs.adapter import Adapter
from rollout_transports.errors import RolloutError, UsageError

from ..episodes.rules import FINISHED, REWARD, is_forfeit
from ..episodes.scoring import Scoring
from .cell_doubts import CellDoubts
from .episode_set import EpisodeSet
from .format import REWARD_RULE, Cell, Row
from .reader import read_manifest, read_rows
from .result import RunResult, count_episode, new_cell_result
from .resume import stored_manifest, without_defaults
from .rows import to_episode
from .score_spec import score_settings, scoring_for
from .writer import RunWriter

_AT_ONCE = 64  # a judge has its own limit besides


@dataclass(frozen=True)
class NewScores:
    """What is left out stays as it is stored."""

    score: Any
    metrics: Mapping[str, Any]
    missing_reward: float | None

    def for_cell(self, cell: Cell) -> tuple[Scoring, Cell]:
        stored, score = cell.settings, self.score
        missing = (
            stored.get("missing_reward") if self.missing_reward is None else self.missing_reward
        )
        if score is None and self.missing_reward is not None:
            score = stored.get("score", "sum")
            if not isinstance(score, str) or ":" in score:  # no code is run on a file's word
                raise UsageError(f"{cell.id} was scored by a function; give --score as well")
        scoring = scoring_for(Adapter(), score, self.metrics, missing)
        new = score_settings(scoring)
        new["metrics"] = stored.get("metrics", {}) | new["metrics"]
        if score is None:
            del scoring.scorers[REWARD], new["score"]
        if unread := set(scoring.reads) - set(cell.readings):
            raise UsageError(
                f"{min(unread)} was not read when {cell.id} was played, and its envs are gone; "
                "play the run again with that score"
            )
        return scoring, cell.model_copy(update={"settings": without_defaults(stored | new)})


class Rescorer:
    """If it is stopped, the same arguments go on from there."""

    def __init__(self, source: Path, out: Path, scores: NewScores) -> None:
        if source.resolve() == out.resolve():
            raise UsageError(f"{source} is left as it is; give --out a new directory")
        old = read_manifest(source)
        planned = {cell.id: scores.for_cell(cell) for cell in old.cells}
        cells = [cell for _, cell in planned.values()]
        self.result = RunResult(directory=out, cells=[new_cell_result(cell, 1) for cell in cells])
        self.started = False
        self._source, self._out = source, out
        self._manifest = old.model_copy(update={"cells": cells})
        self._scorings = {name: scoring for name, (scoring, _) in planned.items()}
        self._summed = {c.id for c in old.cells if is_summed(c)}
        self._results = {each.id: each for each in self.result.cells}
        self._doubts = {cell.id: CellDoubts(cell) for cell in cells}

    def oldest(self, cell: str) -> None:
        return None

    async def run(self) -> RunResult:
        began = monotonic()
        async with AsyncExitStack() as stack:
            writer = stack.enter_context(RunWriter(self._out))
            done = self._take_over(writer)
            for name, each in self._scorings.items():
                self._scorings[name] = await stack.enter_async_context(each.opened(Adapter()))
            self.started = True
            rows = (
                row
                for row in read_rows(self._source)
                if row.cell in self._results and not done.has(row.cell, row.task_index, row.sample)
            )

            async def work() -> None:
                for row in rows:
                    scored = await rescored(row, self._scorings[row.cell], row.cell in self._summed)
                    writer.append(scored)
                    self._count(scored)
                    await asyncio.sleep(0)  # for Ctrl-C

            try:
                async with anyio.create_task_group() as workers:
                    for _ in range(_AT_ONCE):
                        workers.start_soon(work)
            except* RolloutError as errors:
                raise errors.exceptions[0] from None
        for name, doubts in self._doubts.items():
            self._results[name].doubts = doubts.among(self._doubts.values())
        for cell in self.result.cells:
            if not cell.scored and (why := cell.errors.get("unscored")):
                cell.stopped = f"no episode could be scored: {why}"
        self.result.seconds = monotonic() - began
        return self.result

    def _take_over(self, writer: RunWriter) -> EpisodeSet:
        """Keep what an earlier try scored, but not where it failed, as when a judge was down."""
        if (earlier := stored_manifest(self._out)) not in (None, self._manifest):
            raise UsageError(f"{self._out} holds other scores; give --out a new directory")
        writer.write_manifest(self._manifest)
        if earlier:
            writer.set_aside(_may_change)
        writer.start(None)
        done = EpisodeSet()
        for row in read_rows(self._out):
            done.add(row.cell, row.task_index, row.sample)
            self._count(row)
            self._results[row.cell].resumed += 1
        if any(cell.resumed and self._scorings[cell.id].is_slow for cell in self.result.cells):
            self.result.notes.append(
                f"The scores that {self._out} already held were kept. If a function has changed "
                "since, give --out a new directory."
            )
        return done

    def _count(self, row: Row) -> None:
        count_episode(self._results[row.cell], row)
        self._doubts[row.cell].add(row)


def is_summed(cell: Cell) -> bool:
    return cell.settings.keys().isdisjoint(REWARD_RULE)


async def rescored(row: Row, scoring: Scoring, was_summed: bool) -> Row:
    if row.outcome not in FINISHED:
        return row
    # A function may change the transcript that it is given.
    episode = to_episode(row.model_copy(deep=True) if scoring.is_slow else row)
    if row.bonus is None and was_summed:
        episode.bonus = bonus_within(row)
    await scoring.apply(episode)
    # A score's error is the row's only if the episode had none of its own.
    own = None if row.error == row.score_errors.get(REWARD) else row.error
    scores = ("reward", "metrics", "score_errors", "bonus")
    changes = {name: getattr(episode, name) for name in scores}
    return row.model_copy(update=changes | {"error": own or episode.score_errors.get(REWARD)})


def _may_change(row: Row) -> bool:
    """One that did not finish is only a copy, and its episode may have been retried since."""
    return row.outcome not in FINISHED or not row.score_errors.keys().isdisjoint(
        [REWARD, *row.metrics]
    )


def bonus_within(row: Row) -> float | None:
    """Rows from before `bonus` was stored have it only as a part of their sum."""
    if row.outcome != "truncated" or row.reward is None:
        return None
    paid = [each for step in row.steps if isinstance(each := step.get("reward"), int | float)]
    rest = row.reward - sum(paid)
    return rest if rest or not paid or is_forfeit(row) else None
