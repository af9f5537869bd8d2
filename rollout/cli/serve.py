"""`rollout serve`: runs a builtin env, hosts an env's code, or puts a gateway before servers."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import click
from click.core import ParameterSource

from rollout_envs.builtin import ENVS, find_env
from rollout_envs.listening import Listener, bind
from rollout_host.secret_variables import take
from rollout_host.settings import GRACE, HASH_SEED, HostSettings, hash_seed, require_fork
from rollout_transports import hosting
from rollout_transports.address import space_id
from rollout_transports.errors import UsageError
from rollout_transports.launchers import secrets_to_withhold
from rollout_transports.open_files import reserve_files
from rollout_transports.wire.shape import as_wire

from ..pool.gym_ids import GYM
from ..pool.local import Local, names_a_local_env, resolve_spec, shared_paths
from .flags import PAUSE, Command, flag_of, option
from .main import OWN_PROCESS
from .options import env_parameters, env_settings, json_option
from .terminal import err, plain, show_json

_DEFAULT_SOCKETS = 16_384
_POOL_SIZE = 1024

_BUILTIN, _HOST, _GATEWAY = "a builtin env", "hosted code", "a gateway"
_CODE_SPEC = re.compile(r"[^:]*\.py(:[\w.]+)?|(?!docker:)[\w.]+:[^\W\d][\w.]*")

# A pool's options that this command declares with another meaning, or has no use for.
_LEFT_OUT = ("token_env", "max_sessions", "reuse", "pack", "idle_timeout", "chaos")
_POOL_FLAGS = [each for each in env_parameters(pooled=True) if each.name not in _LEFT_OUT]
_FLAGS_BY_KINDS = {
    (_BUILTIN, _HOST, _GATEWAY): ["host", "port", "max-sessions", "json", "help-all", "help"],
    (_HOST, _GATEWAY): ["token-env", "public", "env-var", "step-timeout", "transport", "wire"],
    (_HOST,): ["import-each", "share", "max-disk", "reuse", "grace"],
}


def _kinds_for(parameter: click.Parameter) -> tuple[str, ...]:
    """Return the kinds of server that a flag applies to."""
    fitting = (kinds for kinds, flags in _FLAGS_BY_KINDS.items() if flag_of(parameter) in flags)
    return next(fitting, (_GATEWAY,))


def _heading(parameter: click.Parameter) -> str:
    kinds = _kinds_for(parameter)
    return "Options" if _BUILTIN in kinds else f"For {' or '.join(kinds)}"


@click.command(
    "serve",
    cls=Command,
    common=["host", "port", "max-sessions", "token-env", "public", "env-var", "share", "json"],
    heading=_heading,
    help=f"""Serve an env to any OpenEnv client, until Ctrl-C.

    \b
    A builtin env:  {", ".join(ENVS)}
    Hosted code:    ./FOLDER, FILE.py:NAME, MODULE:NAME or gym:ID
    A gateway:      URL..., owner/space, docker:IMAGE or --command

    A gateway queues its clients, spreads them over the servers, and recovers their episodes.
    """,
)
@click.argument("name", nargs=-1, metavar="ENV...")
@option("--host ADDRESS", "The address to listen on.", default="127.0.0.1", show_default=True)
@option("--port N", "By default 8000; 0 takes any.", type=click.IntRange(0, 65535), default=8000)
@option(
    "--max-sessions N",
    f"Refuse sessions past this many. A gateway queues them, by default past {_POOL_SIZE}.",
)
@json_option
@option("--token-env VAR", "The variable with the token that clients need.")
@option("--public", "Let in anyone who can reach --host, with no token.")
@option("--reuse", "Let one env instance, with its files, play several episodes.")
@option(
    "--grace S",
    f"How long a session may outlive its socket, in seconds.  [default: {GRACE:g}]",
    type=PAUSE,
    default=GRACE,
)
@option("--upstream-token-env VAR", "The variable with the servers' token.")
@option(
    "--yield-after S",
    "Seconds that a client may stay idle after done before a waiting client gets its env, "
    "or inf.  [default: 1, or inf if its resets name no task]",
    type=PAUSE,
)
@click.pass_context
def command(ctx: click.Context, /, name: tuple[str, ...], **flags: Any) -> None:
    kinds = [_kind_of(each) for each in name]
    if len(kinds) > 1 and set(kinds) != {_GATEWAY}:
        raise UsageError("only servers can be replicas; give a builtin env or an env's code alone")
    kind = kinds[0] if kinds else _GATEWAY
    for each in ctx.command.params:
        given = ctx.get_parameter_source(each.name or "") is ParameterSource.COMMANDLINE
        if given and isinstance(each, click.Option) and kind not in _kinds_for(each):
            fits = " or ".join(_kinds_for(each))
            raise UsageError(f"{each.opts[0]} is for {fits}, and this is {kind}; leave it out")
    with suppress(KeyboardInterrupt):
        {_BUILTIN: _serve_builtin, _HOST: _serve_code, _GATEWAY: _serve_gateway}[kind](name, flags)


command.params += _POOL_FLAGS


def _kind_of(target: str) -> str:
    """Return the kind of server that an ENV argument asks for."""
    if target in ENVS or target.startswith("builtin:"):
        return _BUILTIN
    if names_a_local_env(target) or _CODE_SPEC.fullmatch(target):
        return _HOST
    if os.path.isdir(target):
        if space_id(target):
            raise UsageError(
                f"{target} is a folder here, and may be a Space too; write ./{target}, or "
                f"https://huggingface.co/spaces/{target}"
            )
        return _HOST
    is_a_word = re.fullmatch(r"[\w-]*", target) and target != "localhost"
    return _BUILTIN if is_a_word else _GATEWAY  # for an error that lists the builtin envs


def _serve_builtin(name: tuple[str, ...], flags: dict[str, Any]) -> None:
    from rollout_envs.builtin.server import serve

    env, most = find_env(name[0]), flags["max_sessions"]
    server = serve(env, host=flags["host"], port=flags["port"], max_sessions=most)
    _run_until_stopped(server, most or _DEFAULT_SOCKETS, lambda url: _announce(url, name[0], flags))


def _fix_hash_seed(given: dict[str, str]) -> None:
    """Restart this process with a fixed hash seed, which Python reads only as it starts."""
    seed = given.get(HASH_SEED) or hash_seed()
    if seed != os.environ.get(HASH_SEED) and click.get_current_context().obj == OWN_PROCESS:
        again = [sys.executable, "-P", "-m", "rollout", *sys.argv[1:]]
        os.execve(sys.executable, again, os.environ | {HASH_SEED: seed})


def _serve_code(name: tuple[str, ...], flags: dict[str, Any]) -> None:
    """Host an env's code. The host forks, so no thread, event loop or aiohttp may precede it."""
    require_fork()
    from rollout_host.master import serve

    given = {}
    for variable, has_value, value in (each.partition("=") for each in flags["env_var"]):
        if not (variable and (has_value or variable in os.environ)):
            raise UsageError("a variable that --env-var names is unset; export it")
        given[variable] = value if has_value else os.environ[variable]
    _fix_hash_seed(given)
    if name[0].startswith(GYM):
        code = _look_up_in_fork(name[0])
    else:
        code = HostSettings(spec=resolve_spec(name[0].removeprefix("local:"), Path()))
    values = {each.name: flags[each.name] for each in fields(HostSettings) if each.name in flags}
    values["wire"] = as_wire(flags["wire"])
    settings = replace(code, shared=shared_paths(flags["share"], code.spec, Path()), **values)
    listener = _listen(flags)
    if hosting.WITHHELD not in os.environ:  # or else a pool has started this, and withheld them
        os.environ[hosting.WITHHELD] = " ".join(names := secrets_to_withhold(given))
        for each in names:
            take(each)
    os.environ.update(given)
    serve(settings, listener, partial(_announce, listener.url, name[0], flags))


def _look_up_in_fork(name: str) -> HostSettings:
    """Look up `gym:ID` in a fork, since the host must watch the env's first import."""
    from rollout_host.trials import run_in_fork

    def look_up() -> Iterator[HostSettings | str]:
        try:
            found = Local(name).settings
            yield HostSettings(spec=found.spec, registration=found.registration)
        except UsageError as error:
            yield error.message

    if not isinstance(found := run_in_fork(look_up), HostSettings):
        raise UsageError(found or f"importing {name} crashes")
    return found


def _serve_gateway(name: tuple[str, ...], flags: dict[str, Any]) -> None:
    from ..gateway.server import serve

    for_pool = {each.name: flags[each.name] for each in _POOL_FLAGS if each.name}
    for_pool["token_env"] = flags["upstream_token_env"]
    settings = env_settings(name, for_pool, renamed={"token_env": "--upstream-token-env"})
    settings = replace(settings, size=flags["max_sessions"] or _POOL_SIZE)
    listener = _listen(flags)
    with listener.socket:
        _run_until_stopped(
            serve(settings, listener, yield_after=flags["yield_after"]),
            settings.size + max(settings.size, _DEFAULT_SOCKETS),
            lambda _: _announce(listener.url, settings.label, flags),
        )


def _listen(flags: dict[str, Any]) -> Listener:
    """Bind the port, and take the token out of the environment, where the env could read it."""
    variable, token = flags["token_env"], None
    if variable is not None and not (token := take(variable).strip()):
        # Not echoed: a common slip is to give the secret itself in place of its variable's name.
        raise UsageError("the variable that --token-env names is unset or empty; export it")
    return bind(flags["host"], flags["port"], token=token, public=flags["public"])


def _run_until_stopped(
    server: AbstractAsyncContextManager[Any], sockets: int, on_ready: Callable[[Any], None]
) -> None:
    with suppress(UsageError):  # a lower limit still serves fewer clients
        reserve_files(sockets)

    async def run() -> None:
        async with server as opened:
            on_ready(opened)
            await anyio.sleep_forever()

    anyio.run(run)


def _announce(url: str, what: str, flags: dict[str, Any], disk: str | None = None) -> None:
    show_json({"url": url}) if flags["as_json"] else click.echo(url)
    err.print(plain(f"Serving {what}. Ctrl-C stops it."))
    if caveat := hosting.DISK_CAVEATS.get(disk):
        err.print(plain(f"Note: {caveat}."))
