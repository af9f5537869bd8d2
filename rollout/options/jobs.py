"""The options of a run: what plays, how often, where it is stored and what it must reach."""

from os import PathLike
from typing import Annotated, Any, Self

from pydantic import model_validator

from rollout_envs.adapters.registry import load_object
from rollout_transports.errors import UsageError

from .base import (
    Names,
    Options,
    Share,
    Table,
    option,
    whole,
)
from .play import PlayOptions, TaskOptions

MAX_UNKNOWN = 0.01


class RunOptions(PlayOptions, TaskOptions, frozen=True):
    """What a run plays on one env. A sweep file has these at its top, or in an env's table."""

    samples: Annotated[int, whole(1, 1_000_000)] = option(
        1, "Episodes of each task. They share a seed."
    )
    concurrency: Annotated[int, whole(1, 2**31 - 1)] = option(32, "Sessions at once.")


class HarnessOptions(Options, frozen=True):
    """Which agent plays with the model, if it is one with its own loop and its own client."""

    harness: Any = option(
        None, "An agent of your own that plays the episode with the model.", "MODULE:FUNCTION"
    )
    harness_command: str | list[str] | None = option(
        None, "The same, as a program that is run for each episode.", "'CMD'", secret=True
    )

    @model_validator(mode="after")
    def _refuse_conflicts(self) -> Self:
        if self.harness is not None and self.harness_command is not None:
            raise ValueError("both a harness and a harness_command are given; choose one")
        return self

    def agent(self) -> Any:
        """Return the function, the command or `None`. Raises `UsageError` for a bad name."""
        found = self.harness
        if found is None:
            return self.harness_command
        if isinstance(found, str) and ":" in found and " -" not in found:
            found = load_object(found)
        if not callable(found):  # not echoed, since it may be a command with a secret
            raise UsageError(
                "harness is a function, or its name as module:function; "
                "give a program as --harness-command (harness_command=)"
            )
        return found


class PolicyOptions(HarnessOptions, frozen=True):
    """Which function or model plays. A policy's table in a sweep file adds `ModelOptions`."""

    policy: Any = option(
        None, "A function of the episode, or random, or a builtin env's best.", "MODULE:FUNCTION"
    )
    args: Table = option({}, "More arguments for that function.", flag=False, secret=True)
    model: str | None = option(None, "Play this model, in place of a function.", "NAME")
    base_url: Any = option(
        (), "The model's OpenAI-compatible endpoint. Several are replicas.", "URL", secret=True
    )
    template_file: str | None = option(None, "A file with the model's template.", "FILE")
    envs: Names | None = option(None, "Play only these envs of the sweep.", flag=False)


class StorageOptions(Options, frozen=True):
    """Where a run is stored, and how it is resumed."""

    out: str | PathLike[str] | None = option(
        None, "Store the episodes here. If it holds this run, play only what is missing.", "DIR"
    )
    retry_failed: bool = option(False, "Go on with the directory's failed episodes.")
    retry_episodes: Any = option(
        (), "Retry these: penalised, an outcome, TASK or TASK.SAMPLE.", "NAME"
    )
    moved: bool = option(False, "Resume although a server's address is new.")
    accept_changes: bool = option(
        False, "Resume although the code of the policy, a scorer or a hosted env has changed."
    )


class GateOptions(Options, frozen=True):
    """What a result must meet to be `ok`. A command exits with 1 if it is not."""

    thresholds: Names = option(
        (), "Fail unless this holds, like 'mean>=0.8'.", "BOUND", flag="threshold"
    )
    strict: bool = option(False, "Fail if a score is in doubt.")
    max_unknown: Share = option(MAX_UNKNOWN, "Fail if more of a cell's episodes are unknown.")
