"""Targets: the places where an env can be, and how each is started or woken to give endpoints."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self, TypeAlias

from pydantic import SecretStr

from rollout_envs.builtin import find_env
from rollout_host.loading import require_present
from rollout_transports.auth import modal_headers
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker, Launcher

from ..options import EnvOptions, Timeouts
from .local import HostLauncher, Local, local_in, names_a_local_env

Where: TypeAlias = str | PathLike[str] | Endpoint | Docker | Command | Local
Targets: TypeAlias = Where | Sequence[Where]
Opening: TypeAlias = AbstractAsyncContextManager[list[Endpoint]]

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


class Target:
    """A running server at a URL, and the base of the kinds that must be started or woken.

    The subclasses import their servers and clients late, because aiohttp would double our import
    time.
    """

    started_here = False
    """Whether rollout starts the server, which then listens only on this machine's loopback."""
    in_process = False
    """Whether the server runs inside the process that opens the target."""
    own_copy = False
    """Whether each process that opens the target gets a server of its own."""
    adapter: str | None = None
    """The adapter to use when none is given."""
    policies: Mapping[str, Callable[[Any], Any]] = {}
    """The policies that come with the env, by name. The first is the default."""
    variables: Mapping[str, str] = {}
    """The server's environment variables, without secrets. A resume must find them unchanged."""
    max_disk: int | None = None
    """The megabytes that one episode may write, if the user has set that."""
    reuse = False
    """Whether it is a host that was told to play several episodes in one process."""
    pack: bool | None = None
    """Whether it is a host that was told to play many sessions in one process, or not to."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.label = endpoint.url
        """A name that is safe to show and store."""
        self.max_sessions = endpoint.max_sessions

    @property
    def is_local(self) -> bool:
        return self.started_here or self.endpoint.address.is_loopback

    def limited_to(self, sessions: int) -> Self:
        """Return a copy that holds at most this many sessions."""
        limited = copy.copy(self)
        limited.endpoint = self.endpoint.derive()
        limited.max_sessions = limited.endpoint.max_sessions = sessions
        return limited

    def open(self, timeouts: Timeouts) -> Opening:
        """Yield its endpoints once the first is ready. Any task may leave the block."""
        return nullcontext([self.endpoint])


class Space(Target):
    """A Hugging Face Space, which is woken if it sleeps."""

    @property
    def is_local(self) -> bool:
        return False

    @asynccontextmanager
    async def open(self, timeouts: Timeouts) -> AsyncIterator[list[Endpoint]]:
        from rollout_transports.spaces import wake

        yield [
            await wake(self.endpoint, timeout=timeouts.startup, connect_timeout=timeouts.connect)
        ]


class Builtin(Target):
    """An env that comes with rollout, and is served inside this process."""

    started_here = in_process = own_copy = True

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._env = find_env(endpoint.url)
        self.adapter, self.policies = self._env.adapter, self._env.policies

    @asynccontextmanager
    async def open(self, timeouts: Timeouts) -> AsyncIterator[list[Endpoint]]:
        from rollout_envs.builtin.server import serve

        async with serve(self._env) as url:
            yield [self.endpoint.derive(url=url)]


class Launched(Target):
    """Servers that the pool starts from a `Command` or a `Docker` image."""

    started_here = True

    def __init__(self, launcher: Launcher) -> None:
        if not hasattr(os, "killpg"):
            raise UsageError(
                "a launcher needs process groups to stop its server, and Windows has none; use "
                "WSL, or start the server yourself and give its address",
                endpoint=launcher.url,
            )
        super().__init__(launcher.endpoint)
        self._launcher = launcher
        self.label, self.variables = launcher.url, launcher.variables
        self.max_sessions = None  # the launcher's is for each replica

    def open(self, timeouts: Timeouts) -> Opening:
        from rollout_transports.replicas import running

        return running(self._launcher, timeout=timeouts.startup, connect_timeout=timeouts.connect)


class Hosted(Target):
    """A `Local` env on rollout's host, which translates its messages to standard frames."""

    started_here = own_copy = True

    def __init__(self, local: Local) -> None:
        host = self._host = local.settings
        self._local, self.spec, self.registration = local, host.spec, host.registration
        self.max_disk, self.reuse, self.pack = host.max_disk, host.reuse, local.pack
        require_present(self.spec, local.url)
        super().__init__(Endpoint("127.0.0.1", max_sessions=self._host.max_sessions))
        self.label, self.variables = local.url, HostLauncher(local, self._host).variables

    def with_settings(self, **changes: Any) -> Self:
        """Return a copy whose host has these of its `HostSettings` changed."""
        target = copy.copy(self)
        target._host = replace(self._host, **changes)
        return target

    def open(self, timeouts: Timeouts) -> Opening:
        launcher = HostLauncher(self._local, self._host)
        launcher.endpoint.max_sessions = self.max_sessions
        return Launched(launcher).open(timeouts)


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
        if not endpoint.url.startswith("docker:"):
            return endpoint
        return Docker(address, port=options.container_port, run_args=options.docker_args, **launch)

    if command is not None:
        built = [Command(command, cwd=folder, **launch)]
    else:
        several = isinstance(url, Sequence) and not isinstance(url, str)
        built = [build(each) for each in (url if several else [url])]
    if not built:
        raise UsageError("there is no endpoint; give at least one")
    forms = {Docker: "docker:IMAGE", Command: spell("command"), Local: "a local env"}
    forms[Endpoint] = "a URL"
    for name, kinds in _APPLIES_TO.items():
        if name in chosen and not any(isinstance(t, kinds) for t in built):
            needs = " or ".join(forms[each] for each in kinds)
            raise UsageError(f"{spell(name)} needs {needs}; add that or leave it out")
    return as_targets(built)


def as_targets(places: Iterable[Endpoint | Launcher | Local]) -> tuple[Target, ...]:
    """Return the right kind of target for each of the `places`."""
    return tuple(map(_as_target, places))


def _as_target(place: object) -> Target:
    if isinstance(place, Target):
        return place
    if isinstance(place, Launcher):
        return Launched(place)
    if isinstance(place, Local):
        return Hosted(place)
    if not isinstance(place, Endpoint):
        raise UsageError(f"an endpoint is a string or an Endpoint, not {type(place).__name__}")
    if place.url.startswith("docker:"):
        container = Docker(place.url)
        container.endpoint = place  # with its headers and its limit
        return Launched(container)
    if place.url.startswith("builtin:"):
        return Builtin(place)
    return Space(place) if place.is_space else Target(place)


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
