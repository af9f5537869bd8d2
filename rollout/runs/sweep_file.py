"""The keys of a sweep file, and the messages for a file that gets them wrong."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import Field, FiniteFloat, InstanceOf, ValidationError, model_validator
from pydantic_core import ErrorDetails

from rollout_transports.errors import UsageError

from ..agents.options import ModelOptions
from ..episodes.figures import MAX_UNKNOWN
from ..episodes.rules import MAX_FAILURE_RATE
from ..episodes.scoring import SCORE_TIMEOUT
from ..tasks.task_set import MAX_TASKS
from ..tasks.user_files import read_text
from .env_table import Count, EnvKeys, Names, Seconds, Table

DEFAULT_CONCURRENCY = 32
MAX_FILE_BYTES = 16 * 2**20
MAX_SAMPLES = 1_000_000

Share = Annotated[float, Field(ge=0, le=1)]
T = TypeVar("T", bound=Table)


class Playing(Table):
    """These may be set at the top of the file, and again for one env."""

    episodes: Annotated[int, Field(ge=1, le=MAX_TASKS)] | None = None
    first_seed: int | None = None
    tasks: Any = None
    split: str | None = None
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    same_start: bool = False
    max_steps: Count | None = None
    penalty: FiniteFloat | None = None
    forfeit_reward: FiniteFloat | None = None
    score: Any = None
    score_timeout: Seconds = SCORE_TIMEOUT
    metrics: dict[str, Any] = Field(default_factory=dict)
    missing_reward: FiniteFloat | None = None
    meta: Names = Field(default_factory=list)
    policy_timeout: Seconds | None = None
    reset: dict[str, Any] = Field(default_factory=dict)
    concurrency: Count = DEFAULT_CONCURRENCY
    chaos: Share = 0.0


class EnvTable(Playing, EnvKeys):
    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return dict(given) if isinstance(given, Mapping) else {"url": given}


class PolicyTable(Table, extra="allow"):
    """Its other keys are a model's options."""

    policy: Any = None
    args: dict[str, Any] = Field(default_factory=dict)
    model: str | None = None
    base_url: Any = None
    template_file: str | None = None
    envs: Names | None = None

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return dict(given) if isinstance(given, Mapping) else {"policy": given}


class SweepFile(Playing):
    envs: Annotated[dict[str, EnvTable], Field(min_length=1)]
    policies: Annotated[dict[str, PolicyTable], Field(min_length=1)]
    grid: dict[str, Any] = Field(default_factory=dict)
    out: str | InstanceOf[Path] | None = None
    max_failure_rate: Share = MAX_FAILURE_RATE
    max_unknown: Share = MAX_UNKNOWN


def read_sweep_file(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, MAX_FILE_BYTES))
    except UsageError:
        raise
    except ValueError as error:
        raise UsageError(f"{path} is not TOML: {error}") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply; flatten it") from None


def unknown_key(prefix: str, key: str, known: list[str]) -> str:
    close = difflib.get_close_matches(key[:100], known, n=1, cutoff=0.7)
    fix = f"did you mean {close[0]}?" if close else f"use one of: {', '.join(sorted(known))}"
    if key in SweepFile.model_fields and prefix:
        fix = "move it to the top of the file, above the first [table]"
    return f"unknown key {prefix}{key[:100]} ({fix})"


def parse_table(table: type[T], given: Any) -> T:
    try:
        return table.model_validate(given)
    except ValidationError as error:
        # A misspelt key is also a missing one, and is the better thing to report.
        errors = sorted(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        raise UsageError("; ".join(map(_explain, errors[:3]))) from None


def check_options(prefix: str, table: PolicyTable) -> None:
    known = [*PolicyTable.model_fields, *ModelOptions.model_fields]
    for key in table.model_extra or ():
        if key not in known:
            raise UsageError(unknown_key(prefix, key, known))


def _explain(error: ErrorDetails) -> str:
    *tables, key = map(str, error["loc"] or ["the sweep"])
    prefix = "".join(f"{table}." for table in tables)
    if error["type"] == "extra_forbidden":
        return unknown_key(prefix, key, list((EnvTable if tables else SweepFile).model_fields))
    if not tables and key in ("envs", "policies"):
        return f"{key} needs a table for each, written [{key}.NAME]"
    return f"{prefix}{key}: {error['msg']}"
