"""An env's options once they are resolved: its targets, its adapter and how links to it behave."""

import copy
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rollout_envs.adapters.adapter import Adapter, sets_replayable
from rollout_envs.adapters.registry import dialect_for, find_adapter, http_setting, wire_for
from rollout_transports import hosting
from rollout_transports.attach import AttachConnector
from rollout_transports.auth import modal_headers
from rollout_transports.concurrency import run_concurrently, uninterrupted
from rollout_transports.connector import Connector
from rollout_transports.dialects import Dialect
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.host_connector import HostConnector
from rollout_transports.link import LinkSettings
from rollout_transports.packs import PackConnector
from rollout_transports.resources import cores
from rollout_transports.wire.shape import Wire, as_wire

from ..options import EnvOptions, RetryPolicy, Timeouts, require_counts
from ..options.env import Transport
from .retries import backoff_of
from .targets import Builtin, Hosted, Target, targets_for


def _is_one_of_several_ranks() -> bool:
    return os.environ.get("WORLD_SIZE", "1") != "1"


@dataclass(frozen=True, kw_only=True)
class EnvSettings:
    """All that a pool needs to reach one env. It pickles, for `Pool.from_settings` elsewhere."""

    options: EnvOptions
    """As the user gave them. Read those that have a field below from the field."""
    targets: tuple[Target, ...]
    adapter: Adapter
    size: int
    retry: RetryPolicy
    timeouts: Timeouts
    transport: Transport | None
    """With `None`, each connector finds out at first contact."""
    wire: Wire
    shared: bool = field(default_factory=_is_one_of_several_ranks)
    """Whether other pools or a trainer's other ranks may send steps to the same servers."""
    one_per_server: bool = False
    """Whether each server may hold only one session, since a score is read from its URL."""
    gym_frames: Dialect | None = None
    """The format in which a vector env plays a hosted Gymnasium env, in place of JSON."""
    links: LinkSettings = field(init=False)

    @classmethod
    def of(cls, endpoints: Any, *, size: int = 1, **options: Any) -> Self:
        """Resolve the arguments of a `Pool`. Raises `UsageError` for a bad one."""
        return replace(cls.from_options(endpoints, EnvOptions(**options)), size=size)

    @classmethod
    def from_options(
        cls,
        endpoints: Any,
        options: EnvOptions,
        *,
        command: Any = None,
        folder: Path = Path(),
        spell: Callable[[str], str] = str,
    ) -> Self:
        """Resolve the options for a pool of one session. `targets_for` explains the arguments."""
        targets = targets_for(endpoints, command, options, folder, spell)
        adapter = find_adapter(targets[0].adapter if options.adapter is None else options.adapter)
        if options.volatile:
            adapter = copy.copy(adapter)
            adapter.volatile = frozenset({*adapter.volatile, *options.volatile})
        transport, wire = options.transport, as_wire(options.wire)
        if any(isinstance(each, Hosted) for each in targets):
            targets, transport = _pass_to_hosts(targets, adapter, transport, wire), None
        elif options.pack:
            raise UsageError(
                f"{spell('pack')} needs a local env, such as ./my_env or gym:ID; give one or leave "
                "it out"
            )
        return cls(
            options=options,
            targets=targets,
            adapter=adapter,
            size=1,
            retry=options.retry_policy(),
            timeouts=options.all_timeouts(),
            transport=transport,
            wire=wire,
        )

    def __post_init__(self) -> None:
        require_counts(size=self.size)
        timeouts, transport = self.timeouts, self.transport or self._implied_transport()
        of_adapter = None if "step" in timeouts.model_fields_set else self.adapter.step_timeout
        links = LinkSettings(
            transport=transport,
            dialect=self._dialect(transport),
            attach=self.options.resume == "attach",
            connect_timeout=timeouts.connect,
            reply_timeout=of_adapter or timeouts.step,
            keepalive=timeouts.keepalive,
            max_reply_bytes=self.options.max_reply_bytes,
        )
        object.__setattr__(self, "links", links)
        if links.attach and not self.is_standard:
            raise UsageError("attach needs standard frames over WebSocket; use resume='replay'")

    def _dialect(self, transport: str | None) -> Dialect:
        if self.hosted:
            return self.gym_frames or Dialect()
        return dialect_for(self.adapter, transport, self.wire)

    def _implied_transport(self) -> Transport | None:
        if self.own_copies or self.options.resume == "attach":
            return "ws"
        return "http" if http_setting(wire_for(self.adapter, self.wire)) else None

    @property
    def label(self) -> str:
        """The env's addresses, in a form that is safe to show and store."""
        return ", ".join(target.label for target in self.targets)

    @property
    def hosted(self) -> bool:
        """Whether the pool starts rollout's host for the env's code."""
        return all(isinstance(each, Hosted) for each in self.targets)

    @property
    def packs(self) -> bool:
        """Whether many sessions share each of the host's processes."""
        chosen = self.options.pack
        return any(each.pack for each in self.targets) if chosen is None else chosen

    @property
    def own_copies(self) -> bool:
        """Whether each process that opens the targets gets servers of its own."""
        return all(each.own_copy for each in self.targets)

    @property
    def replay(self) -> bool:
        """Whether an episode may be replayed after its link drops."""
        resume = self.options.resume
        return resume == "replay" or (resume != "off" and self.adapter.replayable)

    @property
    def seeded(self) -> bool:
        """Whether the user says that a replay brings back the env's hidden state too."""
        chosen = self.options.resume == "replay"
        return chosen or (self.replay and sets_replayable(self.adapter))

    def scored_by_url(self) -> Self:
        """Return the settings under which a server's route can know which episode to score."""
        if self.packs:
            raise UsageError(
                "a packed episode cannot be scored by a URL, since the route knows no session; "
                "leave out --pack (pack=True)"
            )
        return replace(self, one_per_server=not self.hosted)

    def replays_exactly(self, reset: Mapping[str, Any]) -> bool:
        """Return whether a replay of an episode with this reset has its hidden state too."""
        if self.seeded:
            return True
        builtin = all(isinstance(each, Builtin) for each in self.targets)
        return builtin and self.replay and reset.get("seed") is not None

    @property
    def is_standard(self) -> bool:
        """Whether the env speaks OpenEnv's frames over WebSocket, as far as is known beforehand."""
        return self.links.transport != "http" and self.links.dialect.is_standard

    @cached_property
    def other_ranks(self) -> bool:
        """Whether a trainer's other ranks may be playing on the same servers."""
        own = all(each.started_here or each.max_sessions == 1 for each in self.targets)
        return _is_one_of_several_ranks() and not own

    @property
    def files_per_session(self) -> int:
        """How many of this process's file descriptors each session takes."""
        return 1 + any(each.in_process for each in self.targets) + 2 * bool(self.options.chaos)

    @asynccontextmanager
    async def open_targets(self) -> AsyncIterator[list[Endpoint]]:
        """Start or wake the servers, and yield their endpoints. Any task may leave the block."""
        stack = AsyncExitStack()
        try:
            opened = await run_concurrently(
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
        if self.adapter.modal_auth and endpoint.address.is_secure:
            return endpoint.derive(headers=modal_headers())
        return endpoint


def _pass_to_hosts(
    targets: Sequence[Target], adapter: Adapter, transport: str | None, wire: Wire
) -> tuple[Target, ...]:
    """Hand the transport and the wire to each host, since the host is what talks to the env."""
    hosted = [each for each in targets if isinstance(each, Hosted)]
    if len(hosted) < len(targets):
        raise UsageError("a local env cannot be a replica beside a server; give one or the other")
    dialect_for(adapter, "http" if transport in (None, "ws") else transport, wire)  # for its errors
    if adapter.dialect != "standard":
        raise UsageError(
            "the host cannot use an adapter's own dialect; start the env's server with --command"
        )
    wire = wire_for(adapter, wire)
    return tuple(each.with_settings(transport=transport, wire=wire) for each in hosted)


def pooled_connector_for(endpoint: Endpoint, env: EnvSettings) -> Connector:
    """Return a pool's connector. Unless `resume` was chosen, it asks a host to keep sessions."""
    retry, reuse = None if env.options.resume else backoff_of(env.retry), env.options.reuse is True
    if env.packs or env.gym_frames:
        form = hosting.ARRAYS if env.gym_frames else hosting.JSON
        most = cores() if env.packs else env.size
        return PackConnector(endpoint, env.links, retry, form=form, most=most, reuse=reuse)
    if not env.is_standard or env.links.attach:
        return (AttachConnector if env.links.attach else Connector)(endpoint, env.links)
    return HostConnector(endpoint, env.links, retry, reuse=reuse)


async def with_transport(env: EnvSettings, endpoint: Endpoint) -> EnvSettings:
    """Return the settings with the transport found out, for a job with several connectors."""
    connector = connector_for(endpoint, env.links)
    try:
        if env.links.transport is None:
            with suppress(RolloutError):  # the job meets the error again, and reports it
                await connector.learn()
    finally:
        await uninterrupted(connector.aclose())
    return replace(env, transport="http" if connector.settings.transport == "http" else "ws")


def connector_for(endpoint: Endpoint, links: LinkSettings, *, deals: bool = False) -> Connector:
    """Return a connector for a check or a load test, which may guess a server's shape.

    They can afford to guess because they score nothing. With `deals`, a link to rollout's host can
    number its resets.
    """
    links = replace(links, assumes=True, dialect=links.dialect.guessing_actions())
    if deals and not links.attach:
        return HostConnector(endpoint, links, None)
    return (AttachConnector if links.attach else Connector)(endpoint, links)
