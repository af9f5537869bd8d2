"""The options that say how to reach an env, shared by every command that takes one."""

import functools
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import click
from pydantic import SecretStr

from rollout_envs.adapter import Adapter
from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker

from ..pool.settings import Timeouts
from ..pool.targets import Target, adapter_for

COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


@dataclass(frozen=True)
class EnvOptions:
    targets: list[Target]
    adapter: Adapter
    adapter_name: str | None
    transport: Literal["ws", "http"]
    timeouts: Timeouts


def json_object(text: str, option: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"{option} is not JSON ({error}); quote it like '{{\"key\": 1}}'"
        ) from None
    if not isinstance(value, dict):
        raise UsageError(f"{option} must be a JSON object, like '{{\"key\": 1}}'")
    return value


def secret_from(variable: str) -> str:
    if not (value := os.environ.get(variable)):
        # Not echoed: a common slip is to give the secret itself in place of its variable's name.
        raise UsageError("an environment variable named for a secret is unset or empty; export it")
    return value


_OPTIONS = [
    click.option("--adapter", metavar="NAME", help="A registered adapter, or module:Class."),
    click.option(
        "--volatile", metavar="FIELD", multiple=True, help="A field that a replay may change."
    ),
    click.option("--transport", type=click.Choice(["ws", "http"]), default="ws", show_default=True),
    click.option("--header", metavar="'NAME: VALUE'", multiple=True, help="A request header."),
    click.option(
        "--header-env", metavar="NAME=VAR", multiple=True, help="A secret header, from a variable."
    ),
    click.option("--token-env", metavar="VAR", help="The variable that holds a bearer token."),
    click.option("--modal", is_flag=True, help="Send MODAL_PROXY_KEY and MODAL_PROXY_SECRET."),
    click.option("--step-timeout", type=SECONDS, metavar="S", help="Seconds to wait for a reply."),
    click.option("--no-keepalive", is_flag=True, help="Send no pings."),
    click.option(
        "--ca-file",
        type=click.Path(exists=True, dir_okay=False),
        metavar="PEM",
        help="A private certificate authority.",
    ),
    click.option(
        "--command", metavar="'CMD {port}'", help="Start this local server, in place of ENV."
    ),
    click.option("--replicas", type=COUNT, metavar="N", help="Servers or containers to start."),
    click.option(
        "--env-var", metavar="NAME[=VALUE]", multiple=True, help="A variable for what is started."
    ),
    click.option(
        "--container-port",
        type=click.IntRange(1, 65535),
        metavar="PORT",
        help="The port inside docker:IMAGE.  [default: 8000]",
    ),
    click.option("--docker-arg", metavar="ARG", multiple=True, help="An argument for docker run."),
    click.option(
        "--startup-timeout",
        type=SECONDS,
        metavar="S",
        help="Seconds for a server or Space to start.",
    ),
]


def env_options(default: str | None = None) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add ENV and its options to a command, which receives them as its first argument.

    Several ENVs are replicas of one env.
    """

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def wrapper(env: tuple[str, ...], **options: Any) -> None:
            if not env and options["command"] is None:
                if default is None:
                    raise click.UsageError("Missing argument 'ENV': give an address or --command.")
                env = (default,)
            command(_take_env_options(env, options), **options)

        decorated: Callable[..., None] = wrapper
        for option in reversed(_OPTIONS):
            decorated = option(decorated)
        return click.argument("env", nargs=-1)(decorated)

    return decorate


def _take_env_options(envs: tuple[str, ...], options: dict[str, Any]) -> EnvOptions:
    targets = _take_targets(envs, options)
    adapter_name = options.pop("adapter")
    adapter = adapter_for(targets, adapter_name)
    adapter.volatile = frozenset({*adapter.volatile, *options.pop("volatile")})

    timeouts: dict[str, Any] = {"keepalive": None} if options.pop("no_keepalive") else {}
    if step := options.pop("step_timeout"):
        timeouts["step"] = step
    if startup := options.pop("startup_timeout"):
        timeouts["startup"] = startup
    return EnvOptions(
        targets, adapter, adapter_name, options.pop("transport"), Timeouts(**timeouts)
    )


def _take_targets(envs: tuple[str, ...], options: dict[str, Any]) -> list[Target]:
    auth, ca_file = _take_auth(options), options.pop("ca_file")
    endpoints = [Endpoint(env, ca_file=ca_file, **auth) for env in envs]
    images = [each for each in endpoints if each.url.startswith("docker:")]
    command = options.pop("command")
    if command is not None and envs:
        raise UsageError("--command takes the place of ENV; give one, with the command in quotes")
    for name in ("container_port", "docker_arg", "replicas", "env_var"):
        either = name in ("replicas", "env_var")
        if options[name] and not (images or (either and command is not None)):
            needs = "docker:IMAGE or --command" if either else "docker:IMAGE"
            raise UsageError(f"--{name.replace('_', '-')} needs {needs}; add that or leave it out")

    variables = dict(map(_variable, options.pop("env_var")))
    launch = {"env": variables, "replicas": options.pop("replicas") or 1, **auth}
    inside = {"port": options.pop("container_port") or 8000, "run_args": options.pop("docker_arg")}
    if command is not None:
        return [Command(command, **launch)]
    return [Docker(each.url, **inside, **launch) if each in images else each for each in endpoints]


def _take_auth(options: dict[str, Any]) -> dict[str, Any]:
    headers: dict[str, str | SecretStr] = {}
    if options.pop("modal"):
        headers.update(modal_headers(required=True))
    for each in options.pop("header"):
        name, value = _pair(each, ":", "--header 'NAME: VALUE'")
        headers[name] = value
    for each in options.pop("header_env"):
        name, variable = _pair(each, "=", "--header-env NAME=VAR")
        headers[name] = SecretStr(secret_from(variable))
    token_env = options.pop("token_env")
    return {"headers": headers, "token": secret_from(token_env) if token_env else None}


def _variable(text: str) -> tuple[str, str | SecretStr]:
    name, given, value = text.partition("=")
    return name, value if given else SecretStr(secret_from(name))


def _pair(text: str, separator: str, form: str) -> tuple[str, str]:
    name, found, value = text.partition(separator)
    if not found:
        raise UsageError(f"a {separator!r} is missing; write {form}")
    return name.strip(), value.strip()
