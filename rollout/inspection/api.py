"""A whole check, from first contact to the settings."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from rollout_envs.adapter import Adapter
from rollout_envs.registry import AdapterLike, find_adapter, name_of
from rollout_transports.concurrency import uninterrupted
from rollout_transports.connect import connector_for
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import (
    AuthFailed,
    EnvError,
    LinkLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    UsageError,
)
from rollout_transports.messages import StepResult

from ..episodes.episode import Episode, Policy
from ..episodes.policies import find_policy
from ..pool.settings import Timeouts, link_settings, require_counts
from ..pool.targets import Target, adapter_for, open_targets, parse_targets
from .advice import never_replays, settings_for
from .behaviour import Behaviour, replays_tools_unasked
from .findings import CheckReport
from .probe import Probe, Trace
from .script import record, script_of
from .server import fetch, find_attach, find_capacity, find_tools

STEPS = 5
MAX_SESSIONS = 32


async def check(
    endpoint: str | Target,
    *,
    actions: Sequence[Any] = (),
    policy: Policy | None = None,
    task: Mapping[str, Any] | None = None,
    steps: int = STEPS,
    max_sessions: int = MAX_SESSIONS,
    adapter: AdapterLike = None,
    transport: Literal["ws", "http"] = "ws",
    timeouts: Timeouts | None = None,
) -> CheckReport:
    """Play one short episode many times over, and report what the env does.

    The episode is `task`, then `steps` steps of `actions` in turn or of what `policy` chooses.
    At most `max_sessions` are held at once. A server that fails is reported in `problem`;
    only bad arguments raise.
    """
    require_counts(steps=steps, max_sessions=max_sessions)
    if isinstance(actions, Mapping | str) or not isinstance(actions, Sequence):
        raise UsageError("actions is a list, such as [{'add': 1}]")
    if actions and policy:
        raise UsageError("there are both actions and a policy; give one or the other")
    if not isinstance(task, Mapping | None):
        raise UsageError("task is a dict of reset arguments, such as {'seed': 1}")
    target, *others = parse_targets(endpoint)
    if others:
        raise UsageError("a check is of one env; check each endpoint in turn")
    chosen, timeouts = adapter_for([target], adapter), timeouts or Timeouts()
    if not actions and not policy and target.url.startswith("builtin:"):
        policy = find_policy(None, target, chosen)
    script_of(actions, chosen, steps)  # a bad action is refused before anything is started
    checking = _Check(
        report=CheckReport(endpoint=target.url),
        adapter=chosen,
        adapter_name=adapter if isinstance(adapter, str) else name_of(chosen),
        transport=transport,
        timeouts=timeouts,
        task={"seed": 1, **(task or {})},  # not 0, which an env may take for no seed
        actions=actions,
        policy=policy,
        steps=steps,
        max_sessions=max_sessions,
    )
    try:
        async with open_targets([target], chosen, timeouts) as endpoints:
            await checking.conduct(endpoints[0])
    except UsageError:
        raise
    except RolloutError as error:
        checking.report.problem = error.message
    return checking.conclude()


@dataclass(kw_only=True)
class _Check:
    report: CheckReport
    adapter: Adapter
    adapter_name: str | None
    transport: str
    timeouts: Timeouts
    task: Mapping[str, Any]
    actions: Sequence[Any]
    policy: Policy | None
    steps: int
    max_sessions: int

    async def conduct(self, endpoint: Endpoint) -> None:
        await self._identify(endpoint)
        report = self.report
        bound = min(self.max_sessions, endpoint.max_sessions or self.max_sessions)
        async with self._probe(endpoint, self.adapter) as probe:
            try:
                script, first = await self._first_run(probe)
                await find_capacity(probe, bound, report)
                await Behaviour(probe, script, first, report, alone=bound == 1).examine()
            finally:
                report.latency = {kind: median(each) for kind, each in probe.seconds.items()}
            if probe.stateless:
                report.notes["dialect"] = "over HTTP each request gets a new env: one step only"
            if (self.transport, self.adapter.dialect) == ("ws", "standard"):
                await find_attach(probe, report)
            else:
                report.attach = False
                report.notes["attach"] = "it needs standard frames over WebSocket"

    def conclude(self) -> CheckReport:
        report = self.report
        if "replayable" in report.notes:  # advice from half a check could mislead
            name = None if self.adapter_name == "generic" else self.adapter_name
            report.settings = settings_for(report, self.adapter, name, self.transport)
            if report.attach and not report.replayable and not never_replays(self.adapter):
                report.notes["attach"] += (
                    "; it falls back on replay, so use it with an adapter class that sets "
                    "replayable = False"
                )
        return report

    async def _identify(self, endpoint: Endpoint) -> None:
        """Find the dialect and the tools, and change to the adapter for them if none was chosen."""
        report, generic = self.report, type(self.adapter) is Adapter
        async with self._probe(endpoint, self.adapter) as probe:
            try:
                await self._greet(probe)
            except ServerFull as full:
                report.reachable, report.capacity = True, full.capacity
                raise ServerFull(f"{full.message}; check it when a session is free") from None
            except (AuthFailed, ProtocolError, EnvError, LinkLost) as error:
                report.reachable = isinstance(error, EnvError) or error.status is None
                if error.status == 403 and self.transport == "ws":
                    await self._look_for_first_release(probe)
                if not (generic and report.reachable and await self._is_codesensei(endpoint)):
                    raise
                self._change_adapter("codesensei")
            report.reachable, report.dialect = True, self.adapter.dialect
            schema = await fetch(probe.connector, "/schema")
            report.schema = schema if isinstance(schema, dict) else None
            if (self.transport, report.dialect) == ("ws", "standard"):
                await find_tools(probe, report)
        # A policy was written for the adapter that it came with.
        if generic and replays_tools_unasked(report, self.adapter) and self.policy is None:
            self._change_adapter("tools")

    async def _greet(self, probe: Probe) -> None:
        async with probe.session() as trial:
            await probe.reset(trial, 0)

    async def _is_codesensei(self, endpoint: Endpoint) -> bool:
        try:
            async with self._probe(endpoint, find_adapter("codesensei")) as probe:
                run = await probe.play(0, [])
        except RolloutError:
            return False
        return run.latest is not None and run.latest.observation.buggy_code is not None

    async def _look_for_first_release(self, probe: Probe) -> None:
        """OpenEnv 0.1 has no WebSocket. Its one env may be in use, so HTTP is left to the user."""
        state = await fetch(probe.connector, "/state")
        schema = await fetch(probe.connector, "/schema")
        if isinstance(state, dict) and isinstance(schema, RolloutError) and schema.status == 404:
            self.report.reachable, self.report.dialect = True, "standard"
            self.report.settings = {"size": 1, "transport": "http"}
            raise ProtocolError(
                "this server has no WebSocket, like OpenEnv 0.1; check it with the http transport"
            )

    def _change_adapter(self, name: str) -> None:
        given = self.adapter
        self.adapter, self.adapter_name = find_adapter(name), name
        self.adapter.volatile = {*self.adapter.volatile, *given.volatile}
        if not given.replayable:
            self.adapter.replayable = False

    async def _first_run(self, probe: Probe) -> tuple[list[bytes], Trace]:
        # Listing tools, their default action, shows nothing of what they do.
        default = None if self.report.tools else self.adapter.default_action
        script = script_of(
            self.actions or ([] if default is None else [default]), self.adapter, self.steps
        )
        if self.policy is None:
            run = await probe.play(0, script)
        else:
            async with probe.session() as trial:
                await probe.reset(trial, 0)
                episode = Episode(dict(self.task))
                script = await record(probe, trial, self.policy, episode, self.steps)
                run = trial.run
        replies = run.replies[1:]
        if replies and not any(isinstance(reply, StepResult) for reply in replies):
            # Errors that repeat would pass for an env that is deterministic.
            assert isinstance(replies[0], EnvError)
            self.report.problem = f"the env took none of the actions: {replies[0].message}"
            return [], await probe.play(0, [])
        return script, run

    @asynccontextmanager
    async def _probe(self, endpoint: Endpoint, adapter: Adapter) -> AsyncIterator[Probe]:
        settings = link_settings(adapter, self.timeouts, transport=self.transport)
        connector = connector_for(endpoint, settings)
        try:
            yield Probe(connector, adapter, self.task)
        finally:
            await uninterrupted(connector.aclose())
