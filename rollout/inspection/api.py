"""A whole check, from first contact to the settings."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import anyio

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.registry import OTHER_DIALECTS, AdapterLike, find_adapter, name_of
from rollout_transports.dialects import recognises
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import (
    AuthFailed,
    EnvError,
    LinkLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    UsageError,
    WrongWire,
)
from rollout_transports.hosting import DISK_CAVEATS
from rollout_transports.link import MAX_REPLY_BYTES
from rollout_transports.messages import StepResult, decode
from rollout_transports.redaction import remember, secrets_in
from rollout_transports.wire.routes import Routes
from rollout_transports.wire.shape import Wire, WireLike

from ..episodes.episode import Policy
from ..episodes.named_policies import find_policy
from ..episodes.policy import EnvInfo, opened
from ..pool.arguments import require_counts
from ..pool.env_settings import EnvSettings, Transport, with_transport
from ..pool.settings import Timeouts
from ..pool.targets import Target, Where
from .advice import never_replays, settings_for
from .findings import CheckReport
from .probe import Probe, Recording, Trace, backwards, script_of
from .repeatability import Behaviour, replays_tools_unasked
from .requests import Arrival
from .rewards import find_scoring
from .server import find_attach, find_capacity, find_tools

STEPS = 5
MAX_SESSIONS = 32
_TO_SEE_AN_EXIT = 2  # seconds


async def check(
    endpoint: Where | Sequence[Target],
    *,
    actions: Sequence[Any] = (),
    policy: Policy | str | None = None,
    task: Mapping[str, Any] | None = None,
    steps: int = STEPS,
    max_sessions: int = MAX_SESSIONS,
    adapter: AdapterLike = None,
    transport: Transport | None = None,
    wire: WireLike = None,
    timeouts: Timeouts | None = None,
    max_reply_bytes: int = MAX_REPLY_BYTES,
    progress: Callable[[str], None] | None = None,
) -> CheckReport:
    """Play one short episode many times over, and report what the env does.

    `endpoint`, `adapter`, `transport`, `wire`, `timeouts` and `max_reply_bytes` are as for `Pool`.

    Args:
        actions: Played in turn. They are repeated many times, so they should be harmless.
            With none and no policy, no step is taken, and only resets are compared.
        policy: Chooses the actions instead, for two seeds. `"random"` draws them from the schema.
        task: The reset's arguments. A seed is added.
        steps: The length of the episode.
        max_sessions: The most to hold at once, which is where the capacity probe stops.
        progress: Called with a few words as each experiment starts.

    Returns:
        The findings. A server that fails is reported in their `problem`.

    Raises:
        UsageError: An argument is bad, or the policy raised.
    """
    require_counts(steps=steps, max_sessions=max_sessions)
    if isinstance(actions, Mapping | str) or not isinstance(actions, Sequence):
        raise UsageError("actions is a list, such as [{'add': 1}]")
    if actions and policy:
        raise UsageError("there are both actions and a policy; give one or the other")
    if not isinstance(task, Mapping | None):
        raise UsageError("task is a dict of reset arguments, such as {'seed': 1}")
    remember(secrets_in(task))
    env = EnvSettings.of(
        endpoint,
        adapter=adapter,
        transport=transport,
        wire=wire,
        timeouts=timeouts,
        max_reply_bytes=max_reply_bytes,
    )
    if len(env.targets) > 1:
        raise UsageError("a check is of one env; check each endpoint in turn")
    script_of(actions, env.adapter, steps)  # a bad action is refused before anything is started
    is_played = policy or (not actions and env.targets[0].policies)  # a builtin env does no harm
    checking = _Check(
        report=CheckReport(endpoint=env.label),
        env=env,
        adapter_name=adapter if isinstance(adapter, str) else name_of(env.adapter),
        given=task or {},
        actions=actions,
        policy=find_policy(policy, env) if is_played else None,
        steps=steps,
        max_sessions=max_sessions,
        progress=progress or (lambda doing: None),
    )
    try:
        async with env.open_targets() as endpoints:
            life, died = endpoints[0].life, anyio.Event()
            life.on_death.append(died.set)
            await life.hand_over(restarts=False)  # one would hide a death
            try:
                await checking.conduct(endpoints[0])
            except LinkLost:  # a server's exit, with its last output, is seen a little later
                with anyio.move_on_after(_TO_SEE_AN_EXIT * env.targets[0].started_here):
                    await died.wait()
                    await life.settled()
                raise
    except UsageError:
        raise
    except RolloutError as error:
        checking.report.problem = error.message
    if policy == "random":
        checking.report.drawn_actions = [decode(body) for body in checking.sent]
    return checking.conclude()


@dataclass(kw_only=True)
class _Check:
    report: CheckReport
    env: EnvSettings
    adapter_name: str | None
    given: Mapping[str, Any]
    """The user's own arguments for the reset."""
    actions: Sequence[Any]
    policy: Policy | None
    steps: int
    max_sessions: int
    progress: Callable[[str], None]
    sent: list[bytes] = field(default_factory=list)
    """The actions of the first episode, whether or not the env took them."""
    untouched: Trace | None = None
    """The given actions played backwards, before any step of ours could leave something behind."""

    async def conduct(self, endpoint: Endpoint) -> None:
        self.env = await with_transport(self.env, endpoint)
        self.progress("finding the dialect and the schema")
        await self._identify(endpoint)
        report = self.report
        bound = min(self.max_sessions, endpoint.max_sessions or self.max_sessions)
        opening = await self._open(endpoint)
        async with self._probe(endpoint) as probe:
            try:
                script, first = opening or await self._first_run(probe)
                self.progress("counting the sessions")
                await find_capacity(probe, bound, report)
                report.private_files = probe.disk
                if caveat := DISK_CAVEATS.get(probe.disk):
                    report.notes["private_files"] = caveat
                behaviour = Behaviour(probe, script, first, report, alone=bound == 1)
                rival = await self._rival_script(probe) if script else []
                untouched = self.untouched if opening and script else None
                await behaviour.examine(self.progress, rival or script, untouched)
            finally:
                report.latency = probe.latency
            self.progress("playing a longer episode for its rewards")
            await find_scoring(probe, script, report)
            if probe.stateless:
                report.notes["dialect"] = "over HTTP each request gets a new env: one step only"
            if why := probe.connector.one_at_a_time:
                report.notes["capacity"] = why
            if self.env.is_standard:
                self.progress("dropping a socket to attach again")
                await find_attach(probe, report)
            else:
                report.attach = False
                report.notes["attach"] = "it needs standard frames over WebSocket"

    async def _open(self, endpoint: Endpoint) -> tuple[list[bytes], Trace] | None:
        """The first episode, or `None` if it was played in a shape that the env does not read."""
        report, opening, failure = self.report, None, None
        self.progress("playing the first episode")
        async with self._probe(endpoint) as probe:
            routes = Routes(probe.connector.settings.dialect.wire, await probe.connector.api())
            if script := backwards(script_of(self.actions, self.env.adapter, self.steps)):
                with suppress(RolloutError):  # an env may not take them in this order
                    self.untouched = await probe.play(0, script)
            try:
                opening = await self._first_run(probe)
            except (LinkLost, ProtocolError) as error:  # which an action of the wrong shape may do
                if routes.is_stock or isinstance(error, WrongWire):
                    raise
                failure = error
            finally:
                report.latency = probe.latency
        self.progress("proving that actions and arguments arrive")
        refusal, report.problem = report.problem, None
        arrival = Arrival(probe, routes, report, self.sent, list(self.given))
        await arrival.examine()
        if arrival.wire != self.env.wire:
            self.env = replace(self.env, wire=arrival.wire)
            return None
        if failure:
            raise failure
        report.problem = refusal or report.problem
        return opening

    def conclude(self) -> CheckReport:
        report = self.report
        if "replayable" in report.notes:  # advice from half a check could mislead
            name = None if self.adapter_name == "generic" else self.adapter_name
            env = self.env
            report.settings = settings_for(report, env.adapter, name, env.transport, env.wire)
            if report.attach and not report.replayable and not never_replays(self.env.adapter):
                report.notes["attach"] += (
                    "; it falls back on replay, so use it with an adapter class that sets "
                    "replayable = False"
                )
        return report

    async def _identify(self, endpoint: Endpoint) -> None:
        """Find the dialect and the tools, and change to the adapter for them if none was chosen."""
        report, generic = self.report, type(self.env.adapter) is Adapter
        async with self._probe(endpoint) as probe:
            try:
                await probe.play(0, [])
            except ServerFull as full:
                report.reachable, report.capacity = True, full.capacity
                raise ServerFull(f"{full.message}; check it when a session is free") from None
            except (AuthFailed, ProtocolError, EnvError, LinkLost) as error:
                report.reachable = isinstance(error, EnvError) or error.status is None
                other = generic and report.reachable and await _other_dialect(probe)
                if other:
                    self._change_adapter(other)
                elif not (isinstance(error, EnvError) and await self._other_reset(probe)):
                    raise
            else:
                own = probe.has_own_frames or await _is_http_by_hand(probe)
                if generic and own and (other := await _other_dialect(probe)):
                    self._change_adapter(other)
            dialect = self.env.adapter.dialect
            report.reachable = True
            report.dialect = dialect if isinstance(dialect, str) else type(dialect).__name__
            with suppress(RolloutError):
                report.schema = await probe.connector.schema()
            if self.env.is_standard and not probe.has_own_frames:
                await find_tools(probe, report)
        # A policy was written for the adapter that it came with.
        if generic and replays_tools_unasked(report, self.env.adapter) and self.policy is None:
            self._change_adapter("tools")

    async def _other_reset(self, probe: Probe) -> bool:
        """Whether a reset that was refused is taken in the other shape, which is then kept."""
        wire = replace(self.env.wire, reset="query" if self.env.transport == "http" else "bare")
        with suppress(RolloutError):
            async with probe.changed(wire=wire) as other:
                await other.play(0, [])
            self.env = other.env
            return True
        return False

    def _change_adapter(self, name: str) -> None:
        given, found = self.env.adapter, find_adapter(name)
        found.volatile = {*found.volatile, *given.volatile}
        if not given.replayable:
            found.replayable = False
        self.env, self.adapter_name = replace(self.env, adapter=found), name

    async def _first_run(self, probe: Probe) -> tuple[list[bytes], Trace]:
        self.sent = script = script_of(self.actions, self.env.adapter, self.steps)
        if self.policy is None:
            run = await probe.play(0, script)
        else:
            run = await self._follow(self.policy, probe, script, variant=0)
        replies = run.replies[1:]
        if replies and not any(isinstance(reply, StepResult) for reply in replies):
            # Errors that repeat would pass for an env that is deterministic.
            assert isinstance(replies[0], EnvError)
            self.report.problem = f"the env took none of the actions: {replies[0].message}"
            return [], await probe.play(0, [])
        return script, run

    async def _rival_script(self, probe: Probe) -> list[bytes]:
        """What the policy does with another seed. Equal actions would write equal things."""
        script: list[bytes] = []
        if self.policy is not None:
            await self._follow(self.policy, probe, script, variant=1)
        return script

    async def _follow(
        self, policy: Policy, probe: Probe, script: list[bytes], variant: int
    ) -> Trace:
        async def schema() -> dict[str, Any] | None:
            return self.report.schema

        async with (
            opened(policy, EnvInfo(self.env.adapter, schema)) as playing,
            probe.session() as trial,
        ):
            await Recording(trial, script).follow(playing, self.steps, variant)
        return trial.run

    def _probe(self, endpoint: Endpoint) -> Probe:
        task = {"seed": 1, **self.given}  # not 0, which an env may take for no seed
        return Probe(endpoint, self.env, task)


async def _is_http_by_hand(probe: Probe) -> bool:
    is_http = probe.env.transport == "http"
    return is_http and not Routes(Wire(), await probe.connector.api()).is_stock


async def _other_dialect(probe: Probe) -> str | None:
    for name in OTHER_DIALECTS:
        with suppress(RolloutError):
            async with probe.changed(adapter=find_adapter(name)) as other:
                first = (await other.play(0, [])).latest
            if first and recognises(other.connector.settings.dialect, first.observation):
                return name
    return None
