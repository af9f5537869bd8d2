"""The options that several commands share: how to reach an env, where to store, and Ray."""

import functools
from typing import Any

import click

from rollout_transports.errors import UsageError

from ..episodes.backend import Cluster
from ..pool.env_settings import EnvSettings
from ..runs.env_table import EnvKeys
from ..runs.sweep_file import parse_table
from .flags import PAUSE, Command, Options, gathered, json_object, option, parameters_of, together

_LOCAL_RAY = "local"

json_option = option("--json", "Print one JSON object.", "as_json")


_ENV_OPTIONS = together(
    option("--adapter NAME", "A registered adapter, or module:Class."),
    option("--volatile FIELD", "A field that a replay may change.", multiple=True),
    option("--transport [ws|http]", "WebSocket or HTTP.  [default: found out at first contact]"),
    option(
        "--wire KEY=VALUE",
        "The shape of a server written by hand, such as action=bare. Repeatable.",
        multiple=True,
    ),
    option("--header 'NAME: VALUE'", "A request header.", multiple=True),
    option("--header-env NAME=VAR", "A secret header, from a variable.", multiple=True),
    option("--token-env VAR", "The variable that holds a bearer token."),
    option("--modal", "Send MODAL_PROXY_KEY and MODAL_PROXY_SECRET."),
    option("--connect-timeout S", "The wait for one connection, in seconds."),
    option("--step-timeout S", "The wait for one reply, in seconds."),
    option("--keepalive S", "How long a server may leave pings unanswered, in seconds."),
    option("--no-keepalive", "Send no pings."),
    option("--max-reply-bytes N", "The longest reply to accept."),
    option("--ca-file PEM", "A private certificate authority."),
    option("--command 'CMD {port}'", "Start this local server, in place of ENV."),
    option("--import-each", "Import a local env in every process."),
    option("--share PATH", "A path that a local env's episodes all write for real.", multiple=True),
    option("--max-disk MB", "The most that one episode of a local env may write."),
    option("--replicas N", "Servers or containers to start."),
    option("--env-var NAME[=VALUE]", "A variable for what is started.", multiple=True),
    option(
        "--container-port PORT",
        "The port inside docker:IMAGE.  [default: 8000]",
        type=click.IntRange(1, 65535),
    ),
    option("--docker-arg ARG", "An argument for docker run.", multiple=True),
    option("--startup-timeout S", "The wait for a server or Space to start, in seconds."),
)

pool_options = together(
    _ENV_OPTIONS,
    option("--resume [attach|replay|off]", "How an episode goes on after its link drops."),
    option(
        "--reuse/--no-reuse",
        "Whether one env instance may play several episodes.  [default: yes, unless it is hosted]",
        default=None,
    ),
    option("--max-sessions N", "The most on any one server."),
    option("--max-handshakes N", "Connection attempts at once."),
    option("--acquire-timeout S", "The wait for a free session, in seconds."),
    option("--idle-timeout S", "How long an unused socket keeps its slot, in seconds."),
    option(
        "--first-contact S",
        "The wait for a server that has never answered, in seconds.",
        type=PAUSE,
    ),
    option(
        "--retry-deadline S", "The wait for a server that has gone down, in seconds.", type=PAUSE
    ),
    option("--retry-attempts N", "The most tries in that wait."),
    option("--retry-backoff S", "The first pause between those tries, in seconds.", type=PAUSE),
    option("--retry-max-backoff S", "The longest pause between them, in seconds.", type=PAUSE),
)
_FLAGS = {
    "headers": "header",
    "env_vars": "env_var",
    "docker_args": "docker_arg",
    "shared": "share",
}
"""The keys that hold several values, and the flags that each give one."""


def env_options(default: str | None = None, *, pooled: bool = False) -> Options:
    """Add ENV and its options to a command, which gets `EnvSettings` as its first argument.

    Several ENVs are replicas of one env. `pooled` adds the options that only a pool has.
    """

    def with_settings(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(env: tuple[str, ...], flags: dict[str, Any], **others: Any) -> None:
            command(env_settings(env, flags, default), **others)

        return wrapper

    flags = gathered("flags", dict, pool_options if pooled else _ENV_OPTIONS)
    return together(click.argument("env", nargs=-1), flags, with_settings)


def env_parameters(*, pooled: bool) -> list[click.Parameter]:
    return parameters_of(pool_options if pooled else _ENV_OPTIONS)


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
    keys["reuse"] = flags.get("reuse")
    return keys


def _as_flag(key: str) -> str:
    return "--" + _FLAGS.get(key, key).replace("_", "-")


def _pair(text: str, separator: str, form: str) -> tuple[str, str]:
    name, found, value = text.partition(separator)
    if not found:
        raise UsageError(f"a {separator!r} is missing; write {form}")
    return name.strip(), value.strip()


storage_options = gathered(
    "storage",
    dict,
    option(
        "--out DIR", "Store the episodes here. If DIR holds this run, play only what is missing."
    ),
    option("--retry-failed", "Play DIR's failed episodes again."),
    option(
        "--retry-episodes NAME",
        "Play these again: penalised, an outcome, TASK or TASK.SAMPLE. Repeatable.",
        multiple=True,
    ),
    option("--moved", "Resume although a server's address is new."),
    option(
        "--accept-changes",
        "Resume although the code of the policy, a scorer or a hosted env has changed.",
    ),
)


figure_options = together(
    option("--success-at R", "The least successful reward.", default=1.0, show_default=True),
    option("--success METRIC", "Hold this to --success-at, not the reward."),
    option("--by COLUMN", "Score each value of a task's column as well."),
)


score_options = together(
    option(
        "--score SPEC",
        "sum, last, mean, max, observation.PATH, metadata.PATH, state.PATH, /URL#PATH, "
        "MODULE:FUNCTION, or a judge as JSON.",
        callback=lambda _context, _option, text: _score(text),
    ),
    option(
        "--metric NAME=SPEC",
        "Another score, kept beside the reward. Repeatable.",
        "metrics",
        multiple=True,
        callback=lambda _context, _option, texts: _metrics(texts),
    ),
    option("--missing-reward R", "For an episode that was not paid."),
)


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
    option("--ray-actors N", "How many: one for each CPU."),
)
