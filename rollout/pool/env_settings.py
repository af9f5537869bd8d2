"""All that says how to reach one env. Arguments, flags, sweep files and Ray each build this."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

from rollout_envs.adapters.adapter import Adapter, says_whether_to_replay
from rollout_envs.adapters.registry import (
    AdapterLike,
    dialect_for,
    find_adapter,
    http_setting,
    wire_for,
)
from rollout_transports.attach import AttachConnector
from rollout_transports.auth import modal_headers
from rollout_transports.concurrency import side_by_side, uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.dialects import Dialect, assuming, has_standard_frames
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.host_connector import HostConnector
from rollout_transports.link import MAX_REPLY_BYTES, LinkSettings
from rollout_transports.wire.shape import Wire, WireLike, as_wire

from .arguments import require_counts
from .settings import RetryPolicy, Timeouts, backoff_of
from .targets import Hosted, Target, Targets, parse_targets

Resume: TypeAlias = Literal["attach", "replay", "off"]
Transport: TypeAlias = Literal["ws", "http"]

MAX_HANDSHAKES = 64


def _has_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """The arguments of a `Pool`, checked. It pickles, and `pool_for` makes the pool."""

    targets: tuple[Target, ...]
    adapter: Adapter
    size: int = 1
    resume: Resume | None = None
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    timeouts: Timeouts = field(default_factory=Timeouts)
    transport: Transport | None = None
    """With `None`, each connector finds out at first contact."""
    wire: Wire = field(default_factory=Wire)
    reuse: bool | None = None
    """`None` keeps sockets, `True` also asks our host to keep its processes, `False` neither."""
    max_handshakes: int = MAX_HANDSHAKES
    max_reply_bytes: int = MAX_REPLY_BYTES
    chaos: float = 0.0
    """The share of a pool's requests to cut, through a relay on loopback."""
    shared: bool = field(default_factory=_has_ranks)
    """Whether other pools of ours or a trainer's other ranks use the same servers.

    No step is then surely alone.
    """
    one_per_server: bool = False
    """Whether a score is read from a URL, which can only be a server's one session's."""
    links: LinkSettings = field(init=False)

    @classmethod
    def of(
        cls,
        endpoints: Targets | Target | Sequence[Target],
        *,
        adapter: AdapterLike = None,
        retry: RetryPolicy | None = None,
        timeouts: Timeouts | None = None,
        wire: WireLike = None,
        **others: Any,
    ) -> Self:
        """From the values as users give them."""
        targets = parse_targets(endpoints)
        adapter = find_adapter(targets[0].adapter if adapter is None else adapter)
        if any(isinstance(each, Hosted) for each in targets):
            targets = _shaped(targets, adapter, others.pop("transport", None), as_wire(wire))
        return cls(
            targets=targets,
            adapter=adapter,
            retry=retry or RetryPolicy(),
            timeouts=timeouts or Timeouts(),
            wire=as_wire(wire),
            **others,
        )

    def __post_init__(self) -> None:
        require_counts(
            size=self.size, max_handshakes=self.max_handshakes, max_reply_bytes=self.max_reply_bytes
        )
        if self.resume not in (None, "attach", "replay", "off"):
            raise UsageError(f"resume is {self.resume!r}; use 'attach', 'replay' or 'off'")
        timeouts = self.timeouts
        transport = self.transport or self._implied_transport()
        dialect = Dialect() if self.hosted else dialect_for(self.adapter, transport, self.wire)
        usual = None if "step" in timeouts.model_fields_set else self.adapter.step_timeout
        links = LinkSettings(
            transport=transport,
            dialect=dialect,
            attach=self.resume == "attach",
            connect_timeout=timeouts.connect,
            reply_timeout=usual or timeouts.step,
            keepalive=timeouts.keepalive,
            max_reply_bytes=self.max_reply_bytes,
        )
        object.__setattr__(self, "links", links)
        object.__setattr__(self, "reuse", None if self.reuse is None else bool(self.reuse))
        if links.attach and not self.is_standard:
            raise UsageError("attach needs standard frames over WebSocket; use resume='replay'")

    def _implied_transport(self) -> Transport | None:
        if self.own_copies or self.resume == "attach":
            return "ws"
        return "http" if http_setting(wire_for(self.adapter, self.wire)) else None

    @property
    def label(self) -> str:
        return ", ".join(target.label for target in self.targets)

    @property
    def hosted(self) -> bool:
        return all(isinstance(each, Hosted) for each in self.targets)

    @property
    def own_copies(self) -> bool:
        return all(each.own_copy for each in self.targets)

    @property
    def seeded(self) -> bool:
        """Whether the user says that a replay brings back the env's hidden state too."""
        return self.resume == "replay" or (self.replay and says_whether_to_replay(self.adapter))

    @property
    def is_standard(self) -> bool:
        """Whether it speaks openenv's own frames over WebSocket, as far as is known beforehand."""
        return self.links.transport != "http" and has_standard_frames(self.links.dialect)

    @cached_property
    def other_ranks(self) -> bool:
        """Whether a trainer's other ranks may be playing on the same servers."""
        own = all(each.started_here or each.max_sessions == 1 for each in self.targets)
        return _has_ranks() and not own

    @property
    def replay(self) -> bool:
        return self.resume == "replay" or (self.resume != "off" and self.adapter.replayable)

    @property
    def files_per_session(self) -> int:
        """The ends of a session's sockets that are in this process."""
        return 1 + any(target.in_process for target in self.targets) + 2 * bool(self.chaos)

    @asynccontextmanager
    async def open_targets(self) -> AsyncIterator[list[Endpoint]]:
        """Yield endpoints that have addresses. It may be left from another task than entered it."""
        stack = AsyncExitStack()
        try:
            opened = await side_by_side(
                stack.enter_async_context(target.open(self.timeouts)) for target in self.targets
            )
            endpoints = [self._with_adapter_auth(each) for group in opened for each in group]
            if self.one_per_server:
                endpoints = [each.derive() for each in endpoints]
                for each in endpoints:
                    each.max_sessions = 1
            yield endpoints
        finally:
            await uninterrupted(stack.aclose())

    def _with_adapter_auth(self, endpoint: Endpoint) -> Endpoint:
        if self.adapter.modal_auth and endpoint.address.keeps_secrets:
            return endpoint.derive(headers=modal_headers())
        return endpoint


def _shaped(
    targets: Sequence[Target], adapter: Adapter, transport: str | None, wire: Wire
) -> tuple[Target, ...]:
    """The transport and the wire are for the host, which is what talks to the env."""
    hosted = [each for each in targets if isinstance(each, Hosted)]
    if len(hosted) < len(targets):
        raise UsageError("a local env cannot be a replica beside a server; give one or the other")
    dialect_for(adapter, "http" if transport in (None, "ws") else transport, wire)  # for its errors
    if adapter.dialect != "standard":
        raise UsageError(
            "the host cannot use an adapter's own dialect; start the env's server with --command"
        )
    return tuple(each.shaped(transport, wire_for(adapter, wire)) for each in hosted)


def pooled_connector_for(endpoint: Endpoint, env: EnvSettings) -> Connector:
    """Only a pool asks a host to keep its sessions, and only if no `resume` was chosen."""
    if not env.is_standard or env.links.attach:
        return (AttachConnector if env.links.attach else Connector)(endpoint, env.links)
    retry = None if env.resume else backoff_of(env.retry)
    return HostConnector(endpoint, env.links, retry, reuse=env.reuse is True)


async def with_transport(env: EnvSettings, endpoint: Endpoint) -> EnvSettings:
    """The settings with the transport filled in, for a job that makes several connectors."""
    connector = connector_for(endpoint, env.links)
    try:
        if env.links.transport is None:
            with suppress(RolloutError):  # the job meets the error again, and reports it
                await connector.learn()
    finally:
        await uninterrupted(connector.aclose())
    return replace(env, transport="http" if connector.settings.transport == "http" else "ws")


def connector_for(endpoint: Endpoint, links: LinkSettings, *, deals: bool = False) -> Connector:
    """For checks and load tests, which score nothing and so may try a shape that is not proven.

    With `deals`, a link to our host can number its resets.
    """
    links = replace(links, assumes=True, dialect=assuming(links.dialect))
    if deals and not links.attach:
        return HostConnector(endpoint, links, None)
    return (AttachConnector if links.attach else Connector)(endpoint, links)
