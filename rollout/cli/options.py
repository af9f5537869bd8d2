"""The flags that several commands share: the env, the run directory, requirements and Ray."""

import functools
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..options import POOL_ONLY, EnvOptions, GateOptions, StorageOptions
from ..pool.env_settings import EnvSettings
from .flags import (
    Callback,
    Decorator,
    declare_flags,
    flag_for,
    flags_of,
    gathered,
    given_options,
    option,
    parameters_of,
    together,
)

_LOCAL_RAY = "local"
_ENV = "Reaching the env"

json_option = option("--json", "Print one JSON object.", "as_json")
storage_options = flags_of(StorageOptions, "storage", "The run directory")
gate_options = flags_of(GateOptions, "gate", "Requirements")
figure_options = together(
    option("--success-at R", "The least successful reward.", default=1.0, show_default=True),
    option("--success METRIC", "Hold this metric to --success-at, in place of the reward."),
    option("--by COLUMN", "Also score the tasks by each value of this column."),
)


def env_flags(*, pooled: bool) -> Decorator:
    """Declare the flags of an env. `pooled` adds those that only a pool has a use for."""
    others = EnvOptions.model_fields.keys() - POOL_ONLY
    return together(
        option("--command 'CMD {port}'", "Start this local server, in place of ENV.", heading=_ENV),
        declare_flags(EnvOptions, _ENV, without=POOL_ONLY),
        *[declare_flags(EnvOptions, "Sessions and recovery", without=others)] * pooled,
    )


def env_parameters(*, pooled: bool) -> list[click.Parameter]:
    """Return the parameters that `env_flags` declares."""
    return parameters_of(env_flags(pooled=pooled))


def env_options(default: str | None = None, *, pooled: bool = False) -> Decorator:
    """Add ENV and its flags to a command, which gets `EnvSettings` as its first argument."""

    def with_settings(command: Callback) -> Callback:
        @functools.wraps(command)
        def wrapper(env: tuple[str, ...], flags: dict[str, Any], **others: Any) -> None:
            command(env_settings(env, flags, default), **others)

        return wrapper

    flags = gathered("flags", dict, env_flags(pooled=pooled))
    return together(click.argument("env", nargs=-1), flags, with_settings)


def env_settings(
    env: tuple[str, ...],
    flags: dict[str, Any],
    default: str | None = None,
    renamed: dict[str, str] | None = None,
) -> EnvSettings:
    """Build the settings from ENV, or else `default`, and the values of `env_flags`.

    Several ENVs are replicas. `renamed` has the options for which a command has another flag.
    """
    command, spellings = flags["command"], {"command": "--command", **(renamed or {})}
    if command is not None and env:
        raise UsageError("--command takes the place of ENV; give one, with the command in quotes")
    if command is None and not (env or default):
        raise click.UsageError("Missing argument 'ENV': give an address or --command.")
    return EnvSettings.from_options(
        list(env or [default]) if command is None else None,
        EnvOptions(**given_options(EnvOptions, flags)),
        command=command,
        spell=lambda name: spellings.get(name) or flag_for(EnvOptions, name),
    )


def _cluster(ray: str | None, ray_actors: int | None) -> Cluster | None:
    if ray is None:
        if ray_actors:
            raise UsageError("--ray-actors needs --ray; add that or leave it out")
        return None
    from ..cluster.cluster import RayCluster

    return RayCluster(None if ray == _LOCAL_RAY else ray, actors=ray_actors)


ray_options = gathered(
    "ray",
    _cluster,
    option(
        "--ray [ADDRESS]",
        "Spread over Ray actors: a local instance, or the cluster at ADDRESS.",
        is_flag=False,
        flag_value=_LOCAL_RAY,
    ),
    option("--ray-actors N", "How many actors. By default one for each CPU."),
)
