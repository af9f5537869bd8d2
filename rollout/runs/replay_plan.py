"""Where each cell of a stored run is to be replayed, and how it is to be scored."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from rollout_envs.adapters.registry import bundled_name_for_class
from rollout_transports.errors import UsageError
from rollout_transports.wire.shape import as_wire

from ..episodes.scoring import Scoring
from ..options.env import Transport
from ..pool.env_settings import EnvSettings
from ..store.format import REWARD_RULE, Cell
from ..store.migration import drop_fingerprints
from .code_sources import env_sources, with_scores
from .rescoring import NewScores, names_no_code
from .resume import adapter_name, env_identity, is_unnamed, without_defaults
from .score_spec import score_settings, scoring_for

_ADDRESS = re.compile(r"builtin:\w+|(https?|wss?)://\S+|\w[\w.-]*/[\w.-]+", re.ASCII)


class ReplayPlan:
    """How to replay one stored `cell` on `env`. What `scores` leaves out stays as it is stored."""

    def __init__(self, cell: Cell, env: EnvSettings, scores: NewScores, concurrency: int) -> None:
        drop_fingerprints(cell)
        stored = cell.settings
        now = stored | env_identity(env)
        wire = cell.wire if now["env"] == stored.get("env") and not env.hosted else {}
        if env.transport in (None, wire.get("transport")) and wire:  # read it as the run did
            learned = as_wire({key: wire[key] for key in wire if key != "transport"}, env.wire)
            env = replace(env, transport=cast(Transport, wire["transport"]), wire=learned)
        self.cell, self.env = cell, replace(env, size=concurrency)
        self.scoring = scoring = _scoring_for(cell, env, scores)
        """`None` if the user's function scored the cell. No code is run because a file names it."""
        self.new_cell = new = cell.model_copy(update={"retried_from": 0, "wire": wire})
        """The cell with the env and the scores of the replay."""
        new.env = env.label if is_unnamed(cell) else cell.env
        new.settings = without_defaults(now | score_settings(scoring) if scoring else now)
        new.volatile = sorted({*cell.volatile, *env.adapter.volatile})
        if scoring:
            sources = {k: v for k, v in cell.sources.items() if k.startswith("policy: ")}
            new.sources = with_scores(sources | env_sources(env), scoring)
            new.readings = list(scoring.reads)
            if scoring.reads_a_url:
                self.env = self.env.scored_by_url()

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

    def require_adapter(self) -> None:
        """Raise `UsageError` unless the adapter is the stored one, as every reply would differ."""
        was = self.cell.settings.get("adapter", "Adapter")
        if was not in ("Adapter", adapter_name(self.env.adapter)):
            raise UsageError(f"{self.cell.id} was played through {was}; give that as --adapter")


def _scoring_for(cell: Cell, env: EnvSettings, scores: NewScores) -> Scoring | None:
    score = cell.settings.get("score", "sum") if scores.score is None else scores.score
    if scores.score is None and not names_no_code(score):
        # The adapter is ours, or the user has named it, so its own function may run.
        if score != score_settings(scoring_for(env.adapter, NewScores()))["score"]:
            return None
        score = None
    rules = {
        name: each for name, each in cell.settings.get("metrics", {}).items() if names_no_code(each)
    }
    missing = scores.missing_reward_for(cell)
    chosen = scores.replace(score=score, metrics=rules | scores.metrics, missing_reward=missing)
    return scoring_for(env.adapter, chosen)


def with_stored_options(cell: Cell, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the env, taking from the stored cell what `given` leaves out."""
    options, wire = dict(given), cell.settings.get("wire")
    if not options.get("adapter"):
        options["adapter"] = bundled_name_for_class(cell.settings.get("adapter"))
    if not options.get("wire") and isinstance(wire, dict):
        options["wire"] = {key: str(value) for key, value in wire.items()}
    if cell.reads_shapes and not options.get("transport"):
        options["transport"] = "http"
    return options


def stored_addresses(cell: Cell) -> tuple[str, ...]:
    """Return the stored env's addresses. Raises `UsageError` if one would start a program."""
    if has_program(cell):
        raise UsageError(
            "its env was a program, and a stored command is never run; give ENV (env=)"
        )
    return tuple(cell.settings["env"])


def has_program(cell: Cell) -> bool:
    """Return whether the stored env is anything but a list of addresses."""
    stored = cell.settings.get("env")
    listed = stored if isinstance(stored, list) else []
    return not (listed and all(isinstance(e, str) and _ADDRESS.fullmatch(e) for e in listed))
