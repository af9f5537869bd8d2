"""The options that several commands share: how to reach an env, where to store, and Ray."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import click

from rollout_transports.errors import UsageError

from ..pool.env_settings import EnvSettings
from ..runs.env_table import EnvKeys
from ..runs.sweep_file import parse_table

COUNT = click.IntRange(min=1)
SECONDS = click.FloatRange(min=0, min_open=True)

PAUSE = click.FloatRange(min=0)
_LOCAL_RAY = "local"

Command: TypeAlias = Callable[..., None]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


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


def _seconds(flag: str, meaning: str, kind: click.FloatRange = SECONDS) -> Any:
    return click.option(flag, type=kind, metavar="S", help=f"{meaning}, in seconds.")


_OPTIONS = [
    click.option("--adapter", metavar="NAME", help="A registered adapter, or module:Class."),
    click.option(
        "--volatile", metavar="FIELD", multiple=True, help="A field that a replay may change."
    ),
    click.option(
        "--transport",
        type=click.Choice(["ws", "http"]),
        help="WebSocket or HTTP.  [default: found out at first contact]",
    ),
    click.option(
        "--wire",
        metavar="KEY=VALUE",
        multiple=True,
        help="The shape of a server written by hand, such as action=bare. Repeatable.",
    ),
    click.option("--header", metavar="'NAME: VALUE'", multiple=True, help="A request header."),
    click.option(
        "--header-env", metavar="NAME=VAR", multiple=True, help="A secret header, from a variable."
    ),
    click.option("--token-env", metavar="VAR", help="The variable that holds a bearer token."),
    click.option("--modal", is_flag=True, help="Send MODAL_PROXY_KEY and MODAL_PROXY_SECRET."),
    _seconds("--connect-timeout", "The wait for one connection"),
    _seconds("--step-timeout", "The wait for one reply"),
    _seconds("--keepalive", "How long a server may leave pings unanswered"),
    click.option("--no-keepalive", is_flag=True, help="Send no pings."),
    click.option("--max-reply-bytes", type=COUNT, metavar="N", help="The longest reply to accept."),
    click.option(
        "--ca-file",
        type=click.Path(exists=True, dir_okay=False),
        metavar="PEM",
        help="A private certificate authority.",
    ),
    click.option(
        "--command", metavar="'CMD {port}'", help="Start this local server, in place of ENV."
    ),
    click.option("--import-each", is_flag=True, help="Import a local env in every process."),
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
    _seconds("--startup-timeout", "The wait for a server or Space to start"),
]


_POOL_OPTIONS = [
    click.option(
        "--resume",
        type=click.Choice(["attach", "replay", "off"]),
        help="How an episode goes on after its link drops.",
    ),
    click.option("--no-reuse", is_flag=True, help="Give every episode a new socket."),
    click.option("--max-sessions", type=COUNT, metavar="N", help="The most on any one server."),
    click.option("--max-handshakes", type=COUNT, metavar="N", help="Connection attempts at once."),
    _seconds("--acquire-timeout", "The wait for a free session"),
    _seconds("--idle-timeout", "How long an unused socket keeps its slot"),
    _seconds("--first-contact", "The wait for a server that has never answered", PAUSE),
    _seconds("--retry-deadline", "The wait for a server that has gone down", PAUSE),
    click.option("--retry-attempts", type=COUNT, metavar="N", help="The most tries in that wait."),
    _seconds("--retry-backoff", "The first pause between those tries", PAUSE),
    _seconds("--retry-max-backoff", "The longest pause between them", PAUSE),
]
_FLAGS = {"headers": "header", "env_vars": "env_var", "docker_args": "docker_arg"}
"""The keys that hold several values, and the flags that each give one."""


def env_options(
    default: str | None = None, *, pooled: bool = False
) -> Callable[[Command], Command]:
    """Add ENV and its options to a command, which gets `EnvSettings` as its first argument.

    Several ENVs are replicas of one env. `pooled` adds the options that only a pool has.
    """

    def decorate(command: Command) -> Command:
        names = [parameter.name for parameter in env_parameters(pooled=pooled)]

        @functools.wraps(command)
        def wrapper(env: tuple[str, ...], **options: Any) -> None:
            flags = {name: options.pop(name) for name in names if name}
            command(env_settings(env, flags, default), **options)

        return click.argument("env", nargs=-1)(
            with_options(_OPTIONS + _POOL_OPTIONS * pooled, wrapper)
        )

    return decorate


def env_flags(command: Command) -> Command:
    """For a command that makes its own `env_settings`."""
    return with_options(_OPTIONS + _POOL_OPTIONS, command)


def parameters_of(options: list[Any]) -> list[click.Parameter]:
    return click.command()(with_options(options, lambda: None)).params


def env_parameters(*, pooled: bool) -> list[click.Parameter]:
    return parameters_of(_OPTIONS + _POOL_OPTIONS * pooled)


def env_settings(
    env: tuple[str, ...],
    flags: dict[str, Any],
    default: str | None = None,
    renamed: dict[str, str] | None = None,
) -> EnvSettings:
    """From the values of `env_parameters`. `renamed` has the flags that a command spells anew."""
    if flags["command"] is not None and env:
        raise UsageError("--command takes the place of ENV; give one, with the command in quotes")
    if flags["command"] is None and not (env or default):
        raise click.UsageError("Missing argument 'ENV': give an address or --command.")
    url = None if flags["command"] is not None else list(env or [default])
    keys = parse_table(EnvKeys, _as_keys({**flags, "url": url}))
    return keys.settings(spell=lambda key: (renamed or {}).get(key) or _as_flag(key))


def wire_keys(texts: tuple[str, ...]) -> dict[str, str]:
    return dict(_pair(each, "=", "--wire KEY=VALUE") for each in texts)


def with_options(options: list[Any], command: Command) -> Command:
    for option in reversed(options):
        command = option(command)
    return command


def _as_keys(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the keys of an env's table in a sweep file."""
    keys: dict[str, Any] = {}
    for name, value in flags.items():
        if name.startswith("no_") and value:
            keys[name.removeprefix("no_")] = False
        elif value is not None and value is not False and value != ():
            key = next((key for key, flag in _FLAGS.items() if flag == name), name)
            keys[key] = list(value) if isinstance(value, tuple) else value
    keys["headers"] = dict(_pair(each, ":", "--header 'NAME: VALUE'") for each in flags["header"])
    keys["header_env"] = dict(
        _pair(each, "=", "--header-env NAME=VAR") for each in flags["header_env"]
    )
    keys["wire"] = wire_keys(flags["wire"])
    return keys


def _as_flag(key: str) -> str:
    return "--" + _FLAGS.get(key, key).replace("_", "-")


def _pair(text: str, separator: str, form: str) -> tuple[str, str]:
    name, found, value = text.partition(separator)
    if not found:
        raise UsageError(f"a {separator!r} is missing; write {form}")
    return name.strip(), value.strip()


def storage_options(command: Command) -> Command:
    options = [
        click.option(
            "--out",
            type=click.Path(path_type=Path),
            metavar="DIR",
            help="Store the episodes here. If DIR holds this run, play only what is missing.",
        ),
        click.option("--retry-failed", is_flag=True, help="Play DIR's failed episodes again."),
        click.option(
            "--retry-episodes",
            metavar="NAME",
            multiple=True,
            help="Play these again: penalised, an outcome, TASK or TASK.SAMPLE. Repeatable.",
        ),
        click.option("--moved", is_flag=True, help="Resume although a server's address is new."),
        click.option(
            "--accept-changes",
            is_flag=True,
            help="Resume although the code of the policy, a scorer or a hosted env has changed.",
        ),
    ]
    return with_options(options, command)


def figure_options(command: Command) -> Command:
    options = [
        click.option(
            "--success-at",
            default=1.0,
            show_default=True,
            metavar="R",
            help="The least successful reward.",
        ),
        click.option(
            "--success", metavar="METRIC", help="Hold this to --success-at, not the reward."
        ),
        click.option("--by", metavar="COLUMN", help="Score each value of a task's column as well."),
    ]
    return with_options(options, command)


def score_options(command: Command) -> Command:
    options = [
        click.option(
            "--score",
            metavar="SPEC",
            callback=lambda _context, _option, text: _score(text),
            help="sum, last, mean, max, observation.PATH, metadata.PATH, state.PATH, /URL#PATH, "
            "MODULE:FUNCTION, or a judge as JSON.",
        ),
        click.option(
            "--metric",
            "metrics",
            metavar="NAME=SPEC",
            multiple=True,
            callback=lambda _context, _option, texts: _metrics(texts),
            help="Another score, kept beside the reward. Repeatable.",
        ),
        click.option(
            "--missing-reward", type=float, metavar="R", help="For an episode that was not paid."
        ),
    ]
    return with_options(options, command)


def _score(text: str | None) -> Any:
    return json_object(text, "a judge") if text and text.lstrip().startswith("{") else text


def _metrics(texts: tuple[str, ...]) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for text in texts:
        name, _, spec = text.partition("=")
        if not spec or name in metrics:
            raise UsageError("give each --metric a name of its own and a score, like best=max")
        metrics[name] = _score(spec)
    return metrics


def ray_options(command: Command) -> Command:
    """Gives the command `ray`, a `RayCluster` or `None`."""

    @click.option(
        "--ray",
        is_flag=False,
        flag_value=_LOCAL_RAY,
        metavar="[ADDRESS]",
        help="Spread over Ray actors: a local instance, or the cluster at ADDRESS.",
    )
    @click.option("--ray-actors", type=COUNT, metavar="N", help="How many: one for each CPU.")
    @functools.wraps(command)
    def with_cluster(*, ray: str | None, ray_actors: int | None, **others: Any) -> None:
        if ray is None:
            if ray_actors:
                raise UsageError("--ray-actors needs --ray; add that or leave it out")
            return command(ray=None, **others)
        from ..cluster.cluster import RayCluster

        return command(
            ray=RayCluster(None if ray == _LOCAL_RAY else ray, actors=ray_actors), **others
        )

    return with_cluster
