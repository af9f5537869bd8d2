"""Targets: the places where an env can be, and how each is started or woken to give endpoints."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any, Self, TypeAlias, cast

from rollout_envs.builtin import find_env
from rollout_host.loading import require_present
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.launchers import Command, Docker, Launcher
from rollout_transports.wire.shape import Wire

from ..options import Timeouts
from .local import HostLauncher, Local, names_a_local_env

Where: TypeAlias = str | PathLike[str] | Endpoint | Docker | Command | Local
Targets: TypeAlias = Where | Sequence[Where]
Opening: TypeAlias = AbstractAsyncContextManager[list[Endpoint]]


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
        return _run(self._launcher, timeouts)


class Hosted(Target):
    """A `Local` env on rollout's host, which translates its messages to standard frames."""

    started_here = own_copy = True

    def __init__(self, local: Local) -> None:
        self._local, self._host = local, local.settings
        self.spec, self.max_disk, self.reuse = (
            self._host.spec,
            self._host.max_disk,
            self._host.reuse,
        )
        require_present(self.spec, local.url)
        super().__init__(Endpoint("127.0.0.1", max_sessions=self._host.max_sessions))
        self.label, self.variables = local.url, HostLauncher(local, self._host).variables

    def shaped(self, transport: str | None, wire: Wire) -> Self:
        """Return a copy whose host talks to the env with this `transport` and `wire`."""
        shaped = copy.copy(self)
        shaped._host = replace(self._host, transport=transport, wire=wire)
        return shaped

    def open(self, timeouts: Timeouts) -> Opening:
        launcher = HostLauncher(self._local, self._host)
        launcher.endpoint.max_sessions = self.max_sessions
        return _run(launcher, timeouts)


def _run(launcher: Launcher, timeouts: Timeouts) -> Opening:
    from rollout_transports.replicas import running

    return running(launcher, timeout=timeouts.startup, connect_timeout=timeouts.connect)


def parse_targets(given: Targets | Target | Sequence[Target]) -> tuple[Target, ...]:
    """Return a target for each address or object given. Raise `UsageError` for a bad one."""
    several = isinstance(given, Sequence) and not isinstance(given, str)
    listed: Any = given if several else [given]
    if not listed:
        raise UsageError("there is no endpoint; give at least one")
    return tuple(map(_parse, listed))


def names_an_image(endpoint: Endpoint) -> bool:
    return endpoint.url.startswith("docker:")


def _parse(given: Where | Target) -> Target:
    if isinstance(given, Target):
        return given
    if isinstance(given, Launcher):
        return Launched(given)
    if isinstance(given, Local) or names_a_local_env(given):
        return Hosted(given if isinstance(given, Local) else Local(given))
    endpoint = given if isinstance(given, Endpoint) else Endpoint(cast(str, given))
    if names_an_image(endpoint):
        container = Docker(endpoint.url)
        container.endpoint = endpoint  # with its headers and its limit
        return Launched(container)
    if endpoint.url.startswith("builtin:"):
        return Builtin(endpoint)
    return Space(endpoint) if endpoint.is_space else Target(endpoint)
