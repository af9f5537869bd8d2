"""Applies the options for credentials, containers and hosted envs to the addresses of an env."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker

from ..options import EnvOptions
from .local import Local, local_in, names_a_local_env
from .targets import Target, names_an_image, parse_targets

_APPLIES_TO: dict[str, tuple[type, ...]] = {
    "container_port": (Docker,),
    "docker_args": (Docker,),
    "env_vars": (Docker, Command, Local),
    "replicas": (Docker, Command),
    "import_each": (Local,),
    "shared": (Local,),
    "max_disk": (Local,),
    "ca_file": (Endpoint,),
    **dict.fromkeys(["headers", "header_env", "token_env", "modal"], (Endpoint, Docker, Command)),
}
"""The options that only some kinds of target have a use for."""


def targets_for(
    url: Any, command: Any, options: EnvOptions, folder: Path, spell: Callable[[str], str]
) -> tuple[Target, ...]:
    """Return the targets at `url`, or the one that `command` starts.

    Paths are relative to `folder`. `spell` gives an option's name as the user wrote it, for errors.
    """
    if (url is None) == (command is None):
        raise UsageError("give either a url or a command")
    access = _access(options, spell)
    chosen = [name for name, value in options.changed().items() if value]
    variables = {
        name: value if has_value else _read_secret(spell("env_vars"), name)
        for name, has_value, value in (each.partition("=") for each in options.env_vars)
    }
    launch = {"env": variables, "replicas": options.replicas, **access}

    def build(address: Any) -> Any:
        if names_a_local_env(address):
            own = ("max_sessions", "import_each", "shared", "max_disk")
            return local_in(folder, address, env=variables, **{k: getattr(options, k) for k in own})
        if not isinstance(address, str):
            if stray := [name for name in chosen if name in (*_APPLIES_TO, "max_sessions")]:
                kind = type(address).__name__
                raise UsageError(
                    f"{stray[0]} is for an address given as text; set it on the {kind}"
                )
            return address
        endpoint = Endpoint(address, ca_file=options.ca_file and folder / options.ca_file, **access)
        if not names_an_image(endpoint):
            return endpoint
        return Docker(address, port=options.container_port, run_args=options.docker_args, **launch)

    if command is not None:
        built = [Command(command, cwd=folder, **launch)]
    else:
        several = isinstance(url, Sequence) and not isinstance(url, str)
        built = [build(each) for each in (url if several else [url])]
    forms = {Docker: "docker:IMAGE", Command: spell("command"), Local: "a local env"}
    forms[Endpoint] = "a URL"
    for name, kinds in _APPLIES_TO.items():
        if name in chosen and not any(isinstance(t, kinds) for t in built):
            needs = " or ".join(forms[each] for each in kinds)
            raise UsageError(f"{spell(name)} needs {needs}; add that or leave it out")
    return parse_targets(built)


def _access(options: EnvOptions, spell: Callable[[str], str]) -> dict[str, Any]:
    """Return the arguments that `Endpoint`, `Docker` and `Command` all take."""
    headers: dict[str, str | SecretStr] = {
        **(modal_headers(required=True) if options.modal else {}),
        **options.headers,
        **{name: _read_secret(spell("header_env"), v) for name, v in options.header_env.items()},
    }
    token = options.token_env and _read_secret(spell("token_env"), options.token_env)
    return {"headers": headers, "token": token, "max_sessions": options.max_sessions}


def _read_secret(option: str, variable: str) -> SecretStr:
    if not (value := os.environ.get(variable)):
        # Not echoed: a common slip is to give the secret itself in place of its variable's name.
        raise UsageError(f"a variable that {option} names is unset or empty; export it")
    return SecretStr(value)
