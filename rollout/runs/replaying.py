"""Sends a run's stored actions to an env, and compares each reply. It calls no model."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rollout_envs.adapters.tools import is_tool_call
from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import UsageError
from rollout_transports.hosting import CRASHED
from rollout_transports.open_files import reserving
from rollout_transports.redaction import (
    REDACTED,
    distinctive_secrets,
    known_secrets,
    remember,
    secrets_in,
)

from ..episodes.episode import EndEpisode, Episode, Job
from ..episodes.rules import ANSWER, REWARD, Rules, is_scorable
from ..episodes.runner import PoolRunner
from ..episodes.scoring import Scoring
from ..pool.pool import Pool
from ..store.format import REWARD_RULE, Row
from ..store.masking import was_redacted
from ..store.reader import read_manifest, read_rows
from ..store.rows import to_job, to_row, without_secrets
from ..store.writer import RunWriter
from .replay_plan import ReplayPlan
from .reply_changes import Change, changes
from .rescoring import batches_of, rescored, with_new_credit
from .resume import stored_manifest

_MAX_FIELDS = 200


@dataclass
class FieldChanges:
    """How many `episodes` changed in one field, and the first of them."""

    episodes: int
    episode: str
    first: Change
    """The change in `episode`, whose `place` in the order of cells and tasks is the earliest."""
    place: tuple[int, int, int]


@dataclass
class ReplayResult:
    """The result of a replay. `counts` has the `same`, `different`, `lost` and `skipped` ones."""

    counts: Counter[str] = field(default_factory=Counter)
    fields: dict[str, FieldChanges] = field(default_factory=dict)
    stored: int = 0
    fatal: int = 0
    """The number of episodes whose last action hung or crashed the env, and is not sent again."""
    first_loss: str | None = None


class Replayer:
    """Replays the episodes in `source`, and with `out` stores them with their new rewards."""

    def __init__(
        self, source: Path, plans: Sequence[ReplayPlan], out: Path | None, reset: Mapping[str, Any]
    ) -> None:
        self.result = ReplayResult()
        self._reset = reset
        """The secret reset arguments, which the user gives again since they are not stored."""
        self._source, self._plans, self._out = source, plans, out
        self._writer: RunWriter | None = None

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            if self._out is not None:
                self._require_storable(self._out)
                self._writer = writer = stack.enter_context(RunWriter(self._out))
                cells = {"cells": [plan.new_cell for plan in self._plans]}
                writer.write_manifest(read_manifest(self._source).model_copy(update=cells))
                writer.start(0)
            for place, plan in enumerate(self._plans):
                await self._replay_cell(place, plan)

    def _require_storable(self, out: Path) -> None:
        if unscored := next((plan for plan in self._plans if plan.scoring is None), None):
            raise UsageError(f"{unscored.cell.id} was scored by a function; give --score as well")
        if stored_manifest(out) and next(read_rows(out), None):
            raise UsageError(f"{out} holds episodes already; give --out a new directory")

    async def _replay_cell(self, place: int, plan: ReplayPlan) -> None:
        rows = (row for row in read_rows(self._source) if row.cell == plan.cell.id)
        batches = batches_of(rows, read_manifest(self._source).kind)
        playing: dict[tuple[int, int], Row] = {}
        secrets = distinctive_secrets(known_secrets())

        async def stored_action(episode: Episode) -> Any:
            steps = _sent_actions(playing[episode.task_index, episode.sample])
            if len(episode.steps) == len(steps):
                raise EndEpisode("there are no more stored actions")
            return steps[len(episode.steps)].get("action")

        async def replay_row(row: Row, runner: PoolRunner, scoring: Scoring | None) -> Row | None:
            if row.first is None or row.outcome == "lost":
                self.result.counts["skipped"] += 1
                return None
            playing[row.task_index, row.sample] = row
            episode = await runner.play(job := with_secrets(to_job(row), self._reset))
            del playing[row.task_index, row.sample]
            pair = [without_secrets(it, secrets) for it in (row, to_row(row.cell, job, episode))]
            return await self._compare(place, plan, scoring, *pair)

        async def replay_rows(runner: PoolRunner, scoring: Scoring | None) -> None:
            for batch in batches:
                kept = [now for row in batch if (now := await replay_row(row, runner, scoring))]
                if self._writer:
                    for row in with_new_credit(kept, plan.new_cell):
                        self._writer.append(row)
                    self.result.stored += len(kept)

        async with AsyncExitStack() as stack:
            stack.enter_context(reserving(plan.env.size * plan.env.files_per_session))
            pool = await stack.enter_async_context(Pool.from_settings(plan.env))
            scoring = plan.scoring and await stack.enter_async_context(
                plan.scoring.opened(pool.adapter)
            )
            runner = PoolRunner(pool, stored_action, Rules(reads=scoring.reads if scoring else ()))
            await run_concurrently(replay_rows(runner, scoring) for _ in range(pool.size))

    async def _compare(
        self, place: int, plan: ReplayPlan, scoring: Scoring | None, old: Row, new: Row
    ) -> Row | None:
        """Count what changed, and return the row with its new scores if it may be stored."""
        result, now = self.result, None
        if new.outcome == "lost":
            result.counts["lost"] += 1
            result.first_loss = result.first_loss or new.error
            return None
        found = changes(old, new, plan.new_cell)
        if scoring and not any(each.policy_could_see for each in found):
            now = await rescored(_with_replies(old, new), scoring)
            found = found or list(_changed_scores(plan, old, now))
        result.fatal += _is_fatal(old)
        result.counts["different" if found else "same"] += 1
        name = f"{old.cell}:{old.task_index}.{old.sample}"
        order = place, old.task_index, old.sample
        for change in found:
            if known := result.fields.get(change.field):
                known.episodes += 1
                if order < known.place:
                    known.episode, known.first, known.place = name, change, order
            elif len(result.fields) < _MAX_FIELDS:
                result.fields[change.field] = FieldChanges(1, name, change, order)
        return now


def require_no_side_effects(plans: Sequence[ReplayPlan], rows: Iterable[Row]) -> None:
    """Raise `UsageError` if a replay of the rows may repeat the env's side effects."""
    envs = {plan.cell.id: plan.env for plan in plans}
    why = None if all(it.replay for it in envs.values()) else "its adapter is not replayable"
    if not why and (unseeded := {name for name, env in envs.items() if not env.seeded}):
        rows = (row for row in rows if row.cell in unseeded)
        if any(is_tool_call(each.get("action")) for row in rows for each in _sent_actions(row)):
            why = "its episodes call tools"
    if why:
        raise UsageError(
            f"a replay would repeat this env's side effects, since {why}; if that does no "
            "harm, add --force"
        )


def require_secrets(rows: Iterable[Row], reset: Mapping[str, Any]) -> None:
    """Raise `UsageError` unless `reset` gives exactly the secrets that were not stored."""
    sent = set[str]()
    for row in rows:
        sent |= {key for key, value in row.task.items() if REDACTED in str(value)}
        for key in row.task.keys() - reset.keys():
            if was_redacted(row.task[key], key):
                raise UsageError(
                    f"the reset's {key} held a secret, which was not stored; give it again, "
                    f"as in --reset '{json.dumps({key: '...'})}'"
                )
    if stray := reset.keys() - sent:
        raise UsageError(f"--reset gives back secrets, and {min(stray)} held none; remove it")


def with_secrets(job: Job, reset: Mapping[str, Any]) -> Job:
    """Return a stored job with the secret reset arguments that the user has given again."""
    remember(secrets_in(reset))
    return replace(job, task={key: reset.get(key, value) for key, value in job.task.items()})


def _sent_actions(row: Row) -> list[dict[str, Any]]:
    """Return the row's steps, and any last action that the env refused or raised on."""
    has_raised = row.outcome == "env_error" and not _is_fatal(row)
    failed = row.last_decision if has_raised or "the env refused" in (row.error or "") else None
    return [*row.steps, failed] if failed else row.steps


def _is_fatal(row: Row) -> bool:
    """Return whether the last action hung or crashed the env, going by the error's text."""
    crashed = re.search(f" {CRASHED}: |is crashing the env", row.error or "")
    return row.outcome == "timeout" or (row.outcome == "env_error" and bool(crashed))


def _changed_scores(plan: ReplayPlan, old: Row, now: Row) -> Iterator[Change]:
    for name in [REWARD] * plan.keeps(*REWARD_RULE) + plan.kept_metrics():
        values = [it.reward if name == REWARD else it.metrics.get(name) for it in (old, now)]
        if not _is_same(*values):
            was, shown = (
                row.score_errors.get(name, "none") if value is None else repr(value)
                for row, value in zip((old, now), values, strict=True)
            )
            label = "(score)" if name == REWARD else f"(metric {name})"
            yield Change(label, len(old.steps), was, shown)


def _with_replies(old: Row, new: Row) -> Row:
    """Return the stored row, with its model's turns, but with the replies of the replay."""
    steps = [
        {key: each for key, each in was.items() if key != "metadata"} | now
        for was, now in zip(old.steps, new.steps, strict=True)
    ]
    fresh = {"first": new.first, "steps": steps, "metrics": {}, "readings": new.readings}
    row = old.model_copy(update=fresh | {"non_finite": new.non_finite})
    if not _is_fatal(old):  # a fatal action is not replayed, so its files would differ
        row.files = new.files
    if is_scorable(old):
        of_agent = {key: each for key, each in old.score_errors.items() if key == ANSWER}
        row.score_errors, row.error = of_agent | new.score_errors, old.own_error
    return row


def _is_same(was: float | None, now: float | None) -> bool:
    return was == now or (was is not None and now is not None and math.isclose(was, now))
