"""Scores a run's stored episodes another way, into a new directory. It needs no env."""

import asyncio
import itertools
from collections.abc import Iterable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from rollout_envs.adapters.adapter import Adapter
from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import UsageError

from ..episodes.credit import give_credit
from ..episodes.episode import add_up_cost
from ..episodes.group_scoring import GROUP_SCORE
from ..episodes.rules import FINISHED, REWARD, is_scorable
from ..episodes.score_calls import NoScore
from ..episodes.scoring import Scoring
from ..episodes.spending import Admission, Spending
from ..options import GateOptions, ScoreOptions, split_keywords
from ..store.format import Cell, Kind, Manifest, Row
from ..store.masking import was_redacted
from ..store.migration import drop_fingerprints
from ..store.reader import EpisodeSet, read_manifest, read_rows, read_spent
from ..store.rows import costs_of, to_episode
from ..store.writer import RunWriter
from .cell_figures import find_doubts
from .code_sources import describe_code_change, drop_changed_state, with_scores
from .gate import Gate
from .result import RunResult, new_cell_result
from .resume import changed_code_error, stored_manifest, without_defaults
from .score_spec import score_settings, scoring_for

_CONCURRENCY = 64  # a judge has its own limit besides


class NewScores(ScoreOptions, frozen=True):
    """The scores to apply to stored episodes. What is `None` or empty stays as it is stored."""

    def missing_reward_for(self, cell: Cell) -> float | None:
        given = self.missing_reward
        return cell.settings.get("missing_reward") if given is None else given

    def for_cell(self, cell: Cell) -> tuple[Scoring, Cell]:
        """Return the scoring for a stored cell, and the cell's entry in the new manifest."""
        stored, score = cell.settings, self.score
        missing = self.missing_reward_for(cell)
        if score is None and self.missing_reward is not None:
            score = stored.get("score", "sum")
            if not names_no_code(score):
                raise UsageError(f"{cell.id} was scored by a function; give --score as well")
        scoring = scoring_for(Adapter(), self.replace(score=score, missing_reward=missing))
        new = score_settings(scoring)
        new["metrics"] = stored.get("metrics", {}) | new["metrics"]
        if score is None:
            del scoring.scorers[REWARD], new["score"]
        if unread := set(scoring.reads) - set(cell.readings):
            raise UsageError(
                f"{min(unread)} was not read when {cell.id} was played, and its envs are gone; "
                "play the run again with that score"
            )
        sources = with_scores(cell.sources, scoring)
        update = {"settings": without_defaults(stored | new), "sources": sources, "retried_from": 0}
        return scoring, cell.model_copy(update=update | {"limited_by": None})


def names_no_code(score: Any) -> bool:
    """Return whether a stored score names no code. Code is never run because a file names it."""
    return isinstance(score, str) and (":" not in score or score.startswith("/"))


class Rescorer:
    """Rescores `source` into `out`. If it is stopped, the same arguments continue from there."""

    def __init__(self, source: Path, out: Path, accept_changes: bool, /, **options: Any) -> None:
        scores, required = split_keywords(options, NewScores, GateOptions)
        if scores.score is None and scores.missing_reward is None and not scores.metrics:
            raise UsageError(
                "there is nothing to change; give --score, --metric or --missing-reward"
            )
        gate = Gate(required)
        if source.resolve() == out.resolve():
            raise UsageError(f"{source} is left as it is; give --out a new directory")
        old = read_manifest(source)
        planned = {cell.id: scores.for_cell(cell) for cell in old.cells}
        cells = [cell for _, cell in planned.values()]
        gate.require_known({name for cell in cells for name in cell.settings.get("metrics", ())})
        results = [new_cell_result(cell, 1, gate.max_unknown) for cell in cells]
        self.result = RunResult(directory=out, cells=results, gate=gate)
        self.started = False
        self._scored_before: dict[tuple[str, int, int], Row] = {}
        """Rows that need only new advantages, since another of their group is scored again."""
        self._source, self._out, self._accept_changes = source, out, accept_changes
        self._manifest = old.model_copy(update={"cells": cells})
        self._scorings = {name: scoring for name, (scoring, _) in planned.items()}
        self._results = {each.id: each for each in self.result.cells}

    async def run(self) -> RunResult:
        began = monotonic()
        async with AsyncExitStack() as stack:
            writer = stack.enter_context(RunWriter(self._out))
            done = self._resume(writer)
            for name, each in self._scorings.items():
                self._scorings[name] = await stack.enter_async_context(each.opened(Adapter()))
            spending = Spending(spent=read_spent(self._out), save=writer.note_spent)
            scorers = (it for each in self._scorings.values() for it in each.functions)
            admission = Admission(spending, scorers)
            self.started = True
            batches = self._batches_missing_from(done)

            async def rescore_row(row: Row) -> Row:
                if earlier := self._scored_before.pop((row.cell, row.task_index, row.sample), None):
                    return earlier
                with await admission.admit() as charges:
                    scored = await rescored(row, self._scorings[row.cell])
                if is_scorable(row):
                    admission.note_ended(charges.dollars)
                return scored

            async def rescore_rows() -> None:
                for batch in batches:
                    figures = self._results[batch[0].cell].figures
                    rows = [await rescore_row(row) for row in batch]
                    if REWARD in self._scorings[batch[0].cell].scorers:
                        rows = with_new_credit(rows, figures.cell, figures.reward.seen.costs)
                    for row in rows:
                        writer.append(row)
                        figures.add_row(row)
                    await asyncio.sleep(0)  # for Ctrl-C

            try:
                await run_concurrently(rescore_rows() for _ in range(_CONCURRENCY))
            finally:
                self.result.spent = spending.total
                cells = [(cell, self._scorings[cell.id]) for cell in self._manifest.cells]
                if sum(
                    drop_changed_state(cell, with_scores(cell.sources, it)) for cell, it in cells
                ):
                    writer.write_manifest(self._manifest)
        find_doubts([cell.figures for cell in self.result.cells])
        for cell in self.result.cells:
            if not cell.scored and (why := cell.errors.get("unscored")):
                cell.stopped = f"no episode could be scored: {why}"
        self.result.seconds = monotonic() - began
        return self.result

    def _batches_missing_from(self, done: EpisodeSet) -> Iterator[list[Row]]:
        """Yield the batches that have a row still to score."""
        rows = (row for row in read_rows(self._source) if row.cell in self._results)
        for batch in batches_of(rows, self._manifest.kind):
            if not all(done.has(row.cell, row.task_index, row.sample) for row in batch):
                yield batch

    def _resume(self, writer: RunWriter) -> EpisodeSet:
        """Keep what an earlier try scored, except its failures, and return those episodes."""
        if earlier := stored_manifest(self._out):
            self._require_same_scores(earlier)
        writer.write_manifest(self._manifest)
        if earlier:
            self._set_aside_unfinished(writer)
        writer.start(None)
        done = EpisodeSet()
        for row in read_rows(self._out):
            done.add(row.cell, row.task_index, row.sample)
            self._results[row.cell].figures.add_row(row)
            self._results[row.cell].resumed += 1
        return done

    def _set_aside_unfinished(self, writer: RunWriter) -> None:
        """Take out the rows to write again. A group's advantages need all its scores."""
        if self._manifest.kind != "training":  # its episode may have been retried since
            writer.set_aside(lambda row: row.outcome not in FINISHED or _has_failed_score(row))
            return
        good, redo = EpisodeSet(), EpisodeSet()
        for row in itertools.filterfalse(_has_failed_score, read_rows(self._out)):
            good.add(row.cell, row.task_index, row.sample)
        for row in itertools.chain.from_iterable(self._batches_missing_from(good)):
            redo.add(row.cell, row.task_index, row.sample)
        for row in itertools.filterfalse(_has_failed_score, read_rows(self._out)):
            if redo.has(*(key := (row.cell, row.task_index, row.sample))):
                self._scored_before[key] = row
        writer.set_aside(lambda row: redo.has(row.cell, row.task_index, row.sample))

    def _require_same_scores(self, earlier: Manifest) -> None:
        if _without_code(earlier) != _without_code(self._manifest):
            raise UsageError(f"{self._out} holds other scores; give --out a new directory")
        for was, now in zip(earlier.cells, self._manifest.cells, strict=True):
            if not (change := describe_code_change(was.sources, now.sources)):
                now.sources = was.sources or now.sources
            elif not self._accept_changes:
                raise changed_code_error(f"finish {self._out}", change)


def _without_code(manifest: Manifest) -> dict[str, Any]:
    """Return the manifest's fields without its digests and fingerprints of code."""
    copy = manifest.model_copy(deep=True)
    for cell in copy.cells:
        drop_fingerprints(cell)
        cell.sources = {}
    return copy.model_dump()


class _StoredColumns(dict[str, Any]):
    """A task's columns, which raise if a redacted one is read, as its score would be wrong."""

    def __getitem__(self, key: str) -> Any:
        if was_redacted(value := super().__getitem__(key), key):
            raise NoScore(
                f"the task's {key} is named like a secret, and was not stored; if it is data, "
                "rename the column and run afresh"
            )
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


async def rescored(row: Row, scoring: Scoring) -> Row:
    """Return the row with its new scores."""
    if not is_scorable(row):
        return row
    # A function may change the transcript that it is given.
    episode = to_episode(row.model_copy(deep=True) if scoring.is_slow else row)
    episode.task, episode.meta = _StoredColumns(episode.task), _StoredColumns(episode.meta)
    replaced = {*scoring.scorers}
    if REWARD in replaced and GROUP_SCORE not in row.metrics:
        replaced.add(GROUP_SCORE)
    for name in episode.costs.judges.keys() & replaced:
        del episode.costs.judges[name]
        episode.reasons.pop(name, None)
        add_up_cost(episode)
    await scoring.apply(episode)
    scores = ("reward", "metrics", "score_errors", "bonus")
    changes = {name: getattr(episode, name) for name in scores} | costs_of(episode)
    changes["rewards"] = {str(name): each for name, each in episode.rewards.items()}
    changes["error"] = row.own_error or episode.score_errors.get(REWARD)
    return row.model_copy(update=changes)


def _has_failed_score(row: Row) -> bool:
    return not row.score_errors.keys().isdisjoint([REWARD, *row.metrics])


def _has_credit(group: list[Row]) -> bool:
    return any(row.last_advantage is not None or row.branched_from for row in group)


def batches_of(rows: Iterable[Row], kind: Kind) -> Iterator[list[Row]]:
    """Yield the rows to store together: each alone, or a whole group if it has advantages."""
    for _, members in itertools.groupby(rows, lambda row: (row.cell, row.task_index)):
        group = list(members) if kind == "training" else []
        yield from [group] if _has_credit(group) else ([row] for row in group or members)


def with_new_credit(group: list[Row], cell: Cell, steps_cost: bool = False) -> list[Row]:
    """Return a batch with the advantages that its rewards now give, if it had any."""
    if not _has_credit(group):
        return group
    episodes = [to_episode(row, with_turns=False) for row in group]
    for episode in episodes:
        episode.steps_cost = steps_cost
    give_credit(episodes, cell.settings.get("credit"), cell.volatile)
    rows = []
    for row, episode in zip(group, episodes, strict=True):
        steps = [{k: v for k, v in step.items() if k != "advantage"} for step in row.steps]
        for stored, step in zip(steps, episode.steps, strict=True):
            stored |= {} if step.advantage is None else {"advantage": step.advantage}
        changes = {"steps": steps, "trained_from": episode.trained_from or None}
        rows.append(row.model_copy(update=changes | {"last_advantage": episode.last_advantage}))
    return rows
