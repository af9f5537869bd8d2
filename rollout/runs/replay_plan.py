"""Where each cell of a stored run is to be replayed, and how it is to be scored."""

import re
from dataclasses import dataclass, replace
from typing import cast

from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import as_wire

from ..episodes.scoring import Scoring
from ..options.env import Transport
from ..pool.env_settings import EnvSettings
from ..store.format import REWARD_RULE, Cell
from ..store.migration import drop_fingerprints
from .code_sources import env_sources, with_scores
from .rescoring import NewScores, is_rule
from .resume import adapter_name, env_identity, is_unnamed, without_defaults
from .score_spec import score_settings, scoring_for

_ADDRESS = re.compile(r"builtin:\w+|(https?|wss?)://\S+|\w[\w.-]*/[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class Plan:
    """How to replay one stored `cell`."""

    cell: Cell
    env: EnvSettings
    scoring: Scoring | None
    """`None` if a function scored the cell. Code is never run because a stored file names it."""
    new_cell: Cell
    """The cell with the env and the scores of the replay."""

    def keeps(self, *keys: str) -> bool:
        """Return whether the replay leaves these settings as they were stored."""
        return all(self.cell.settings.get(key) == self.new_cell.settings.get(key) for key in keys)

    def kept_metrics(self) -> list[str]:
        was, now = (each.settings.get("metrics", {}) for each in (self.cell, self.new_cell))
        return [name for name in now if now[name] == was.get(name)]

    @property
    def has_new_scores(self) -> bool:
        """Whether the replay changes the reward's rule or any metric."""
        metrics = self.new_cell.settings.get("metrics", ())
        return not self.keeps(*REWARD_RULE) or len(self.kept_metrics()) < len(metrics)


def plan_for(cell: Cell, env: EnvSettings, scores: NewScores, concurrency: int) -> Plan:
    """Return the plan for replaying a cell on `env`. What `scores` leaves out stays as stored."""
    drop_fingerprints(cell)
    stored = cell.settings
    now = stored | env_identity(env)
    wire = cell.wire if now["env"] == stored.get("env") and not env.hosted else {}
    if env.transport in (None, wire.get("transport")) and wire:  # read the server as the run did
        learned = {key: each for key, each in wire.items() if key != "transport"}
        env = replace(
            env, transport=cast(Transport, wire["transport"]), wire=as_wire(learned, env.wire)
        )
    sources = {k: v for k, v in cell.sources.items() if k.startswith("policy: ")} | env_sources(env)
    new_cell = cell.model_copy(update={"retried_from": 0, "wire": wire})
    new_cell.env = env.label if is_unnamed(cell) else cell.env
    new_cell.settings = without_defaults(now)
    new_cell.volatile = sorted({*cell.volatile, *env.adapter.volatile})
    score = stored.get("score", "sum") if scores.score is None else scores.score
    if scores.score is None and not is_rule(score):
        return Plan(cell, replace(env, size=concurrency), None, new_cell)
    metrics = {name: each for name, each in stored.get("metrics", {}).items() if is_rule(each)}
    missing = scores.missing_reward_for(cell)
    chosen = scores.replace(score=score, metrics=metrics | scores.metrics, missing_reward=missing)
    scoring = scoring_for(env.adapter, chosen)
    new_cell.settings = without_defaults(now | score_settings(scoring))
    new_cell.readings, new_cell.sources = list(scoring.reads), with_scores(sources, scoring)
    env = replace(env, size=concurrency, one_per_server=scoring.reads_a_url and not env.hosted)
    return Plan(cell, env, scoring, new_cell)


def require_adapter(plan: Plan) -> None:
    """Raise `UsageError` unless the adapter is the stored one, as every reply would differ."""
    was = plan.cell.settings.get("adapter", "Adapter")
    if was not in ("Adapter", adapter_name(plan.env.adapter)):
        raise UsageError(f"{plan.cell.id} was played through {was}; give that as --adapter")


def stored_addresses(cell: Cell) -> tuple[str, ...]:
    """Return the stored env's addresses, or none if one of them would start a program."""
    stored = cell.settings.get("env")
    listed = stored if isinstance(stored, list) else []
    is_safe = all(isinstance(e, str) and _ADDRESS.fullmatch(e) for e in listed)
    return tuple(listed) if is_safe else ()
