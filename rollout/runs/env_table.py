"""From an env's table in a sweep to the way of reaching it."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker

from ..pool.settings import Timeouts
from ..pool.targets import Target, adapter_for, parse_targets
from .plan import EnvSpec
from .sweep_file import EnvTable

_FOR_DOCKER = {"container_port", "docker_args"}
_FOR_LAUNCHERS = {"replicas", "env_vars"}


def env_spec(name: str, table: EnvTable, folder: Path) -> EnvSpec:
    targets = _targets(table, folder)
    adapter = copy.copy(adapter_for(targets, table.adapter))
    adapter.volatile = frozenset({*adapter.volatile, *table.volatile})
    given = {"step": table.step_timeout, "startup": table.startup_timeout}
    timeouts: dict[str, Any] = {key: seconds for key, seconds in given.items() if seconds}
    if not table.keepalive:
        timeouts["keepalive"] = None
    return EnvSpec(
        name=name,
        targets=targets,
        adapter=adapter,
        timeouts=Timeouts(**timeouts),
        transport=table.transport,
        resume=table.resume,
        reuse=table.reuse,
        concurrency=table.concurrency,
        chaos=table.chaos,
    )


def _targets(table: EnvTable, folder: Path) -> list[Target]:
    if (table.url is None) == (table.command is None):
        raise UsageError("give either a url or a command")
    access, launch = _access(table), {"env": _variables(table), "replicas": table.replicas}

    def target(given: Any) -> Any:
        if not isinstance(given, str):
            return given
        if given.strip().startswith("docker:"):
            inside = {"port": table.container_port, "run_args": table.docker_args}
            return Docker(given, **{**inside, **launch, **access})
        return Endpoint(given, ca_file=table.ca_file and folder / table.ca_file, **access)

    if table.command is not None:
        targets: list[Target] = [Command(table.command, cwd=folder, **{**launch, **access})]
    else:
        several = isinstance(table.url, Sequence) and not isinstance(table.url, str)
        targets = parse_targets([target(each) for each in (table.url if several else [table.url])])

    idle = set() if any(isinstance(each, Docker) for each in targets) else set(_FOR_DOCKER)
    idle |= _FOR_LAUNCHERS if all(isinstance(each, Endpoint) for each in targets) else set()
    if key := min(idle & table.model_fields_set, default=None):
        needs = "a docker:IMAGE" if key in _FOR_DOCKER else "a docker:IMAGE or a command"
        raise UsageError(f"{key} needs {needs}; add that or leave it out")
    return targets


def _access(table: EnvTable) -> dict[str, Any]:
    headers: dict[str, str | SecretStr] = {
        **(modal_headers(required=True) if table.modal else {}),
        **table.headers,
        **{name: _secret("header_env", variable) for name, variable in table.header_env.items()},
    }
    token = table.token_env and _secret("token_env", table.token_env).get_secret_value()
    return {"headers": headers, "token": token, "max_sessions": table.max_sessions}


def _variables(table: EnvTable) -> dict[str, str | SecretStr]:
    parts = (each.partition("=") for each in table.env_vars)
    return {name: value if given else _secret("env_vars", name) for name, given, value in parts}


def _secret(key: str, variable: str) -> SecretStr:
    if not (value := os.environ.get(variable)):
        # Not echoed: a common slip is to give the secret itself in place of its variable's name.
        raise UsageError(f"a variable that {key} names is unset or empty; export it")
    return SecretStr(value)
