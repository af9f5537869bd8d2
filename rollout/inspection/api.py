"""The `check` function, which runs the experiments in order and ends by advising settings."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from inspect import signature
from itertools import cycle, islice
from typing import Any, Self

import anyio
from pydantic import model_validator

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.payloads import encode_action
from rollout_envs.adapters.registry import OTHER_DIALECTS, find_adapter, name_of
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
from rollout_transports.messages import StepResult, decode
from rollout_transports.redaction import remember, secrets_in
from rollout_transports.wire.routes import Routes
from rollout_transports.wire.shape import Wire

from ..episodes.episode import Policy
from ..episodes.named_policies import find_policy
from ..episodes.policy import EnvInfo, opened
from ..options import POOL_ONLY, EnvOptions, Options, accepts
from ..options.base import Count, option, require_known
from ..pool.env_settings import EnvSettings, with_transport
from ..pool.targets import Target, Where
from .findings import CheckReport, never_replays, settings_for
from .probe import Probe, Trace, reversed_script
from .repeatability import RepeatabilityExperiments, would_replay_tools
from .requests import RequestExperiments
from .rewards import find_scoring
from .server import find_attach, find_capacity, find_tools

_EXIT_WAIT_SECONDS = 2


class CheckOptions(Options, frozen=True):
    """What `check` plays. The other options of a check are those of `EnvOptions`."""

    actions: Any = option((), "An action to play, in turn with others.", "JSON", flag="action")
    policy: Any = option(None, "Chooses the actions instead; or random.", "MODULE:FUNCTION")
    task: Any = option(
        None, "The reset's arguments. A seed is added.", "JSON", flag="reset", secret=True
    )
    steps: Count = option(5, "The steps in each run of the episode.")
    max_sessions: Count = option(32, "The most sessions to open when looking for the capacity.")

    @model_validator(mode="after")
    def _refuse_bad_values(self) -> Self:
        if isinstance(self.actions, Mapping | str) or not isinstance(self.actions, Sequence):
            raise ValueError("actions is a list, such as [{'add': 1}]")
        if self.actions and self.policy:
            raise ValueError("there are both actions and a policy; give one or the other")
        if not isinstance(self.task, Mapping | None):
            raise ValueError("task is a dict of reset arguments, such as {'seed': 1}")
        return self


@accepts(CheckOptions, EnvOptions, without=POOL_ONLY - {"max_sessions"})
async def check(
    endpoint: Where | Sequence[Target],
    *,
    progress: Callable[[str], None] | None = None,
    **options: Any,
) -> CheckReport:
    """Play one short episode many times over, and report what the env does.

    Args:
        endpoint: The env, as for `Pool`.
        progress: Is called with a few words as each experiment starts.
        **options: Those of `rollout check --help-all`, with `actions` as a list and `task` for
            `--reset`. The actions are repeated many times, so they should be harmless. With no
            actions and no policy, no step is taken and only resets are compared.

    Returns:
        The findings. A server that fails is reported in their `problem`.

    Raises:
        UsageError: An argument is bad, or the policy raised.
    """
    require_known(options, signature(check).parameters)
    own = CheckOptions.take(options)
    env = EnvSettings.of(endpoint, **options)
    return await EnvCheck(env, own, progress).run()


class EnvCheck:
    """One check in progress. `env` changes as the right adapter and wire are found."""

    def __init__(
        self,
        env: EnvSettings,
        options: CheckOptions,
        progress: Callable[[str], None] | None,
    ) -> None:
        if len(env.targets) > 1:
            raise UsageError("a check is of one env; check each endpoint in turn")
        self.env, self.options, adapter = env, options, env.options.adapter
        self.report = CheckReport(endpoint=env.label)
        self.adapter_name = adapter if isinstance(adapter, str) else name_of(env.adapter)
        self.progress = progress or (lambda doing: None)
        self.task: Mapping[str, Any] = options.task or {}
        remember(secrets_in(self.task))
        self.sent = self._script()
        """The actions of the first episode, whether or not the env accepted them."""
        # A builtin env has no side effects, so its own policy may play without being asked for.
        has_policy = options.policy or (not options.actions and env.targets[0].policies)
        self.policy = find_policy(options.policy, env) if has_policy else None
        self.pristine: Trace | None = None
        """The actions played in reverse, before any other step could leave something behind."""

    async def run(self) -> CheckReport:
        """Start the env if need be, run every experiment, and return the report."""
        try:
            async with self.env.open_targets() as endpoints:
                lifecycle, died = endpoints[0].lifecycle, anyio.Event()
                lifecycle.on_death.append(died.set)
                await lifecycle.hand_over(restarts=False)  # a restart would hide a crash
                try:
                    await self._run_experiments(endpoints[0])
                except LinkLost:  # wait to learn of the server's exit, with its last output
                    with anyio.move_on_after(_EXIT_WAIT_SECONDS * self.env.targets[0].started_here):
                        await died.wait()
                        await lifecycle.settled()
                    raise
        except UsageError:
            raise
        except RolloutError as error:
            self.report.problem = error.message
        return self._conclude()

    async def _run_experiments(self, endpoint: Endpoint) -> None:
        self.env = await with_transport(self.env, endpoint)
        self.progress("finding the dialect and the schema")
        await self._identify(endpoint)
        report = self.report
        bound = min(filter(None, [self.options.max_sessions, endpoint.max_sessions]))
        first_run = await self._first_run_and_shape(endpoint)
        async with self._probe(endpoint) as probe:
            try:
                script, first = first_run or await self._first_run(probe)
                self.progress("counting the sessions")
                await find_capacity(probe, bound, report)
                report.private_files = probe.disk
                if caveat := DISK_CAVEATS.get(probe.disk):
                    report.notes["private_files"] = caveat
                experiments = RepeatabilityExperiments(probe, script, first, report, bound)
                other: list[bytes] = []
                if script and self.policy is not None:  # equal actions could hide a leak
                    await self._record_policy(self.policy, probe, other, variant=1)
                pristine = self.pristine if first_run and script else None
                await experiments.examine(self.progress, other or script, pristine)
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

    async def _first_run_and_shape(self, endpoint: Endpoint) -> tuple[list[bytes], Trace] | None:
        """Play the first episode, and find the request shape that the env reads.

        Returns the script and its trace, or `None` if they were sent in another shape than that.
        """
        report, first_run, failure = self.report, None, None
        self.progress("playing the first episode")
        async with self._probe(endpoint) as probe:
            routes = Routes(probe.connector.settings.dialect.wire, await probe.connector.api())
            if script := reversed_script(self._script()):
                with suppress(RolloutError):  # an env may refuse actions out of order
                    self.pristine = await probe.play(0, script)
            try:
                first_run = await self._first_run(probe)
            except (LinkLost, ProtocolError) as error:  # a wrong shape can cause either
                if routes.is_stock or isinstance(error, WrongWire):
                    raise
                failure = error
            finally:
                report.latency = probe.latency
        self.progress("proving that actions and arguments arrive")
        refusal, report.problem = report.problem, None
        experiments = RequestExperiments(probe, routes, report, self.sent, list(self.task))
        await experiments.examine()
        if experiments.wire != self.env.wire:
            self.env = replace(self.env, wire=experiments.wire)
            return None
        if failure:
            raise failure
        report.problem = refusal or report.problem
        return first_run

    def _conclude(self) -> CheckReport:
        """Return the report, with settings if the check got far enough to advise them."""
        report = self.report
        if self.options.policy == "random":
            report.drawn_actions = [decode(body) for body in self.sent]
        if "replayable" in report.notes:  # advice from half a check could mislead
            name = None if self.adapter_name == "generic" else self.adapter_name
            report.settings = settings_for(report, self.env, name)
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
                await probe.play(0)
            except ServerFull as full:
                report.reachable, report.capacity = True, full.capacity
                raise ServerFull(f"{full.message}; check it when a session is free") from None
            except (AuthFailed, ProtocolError, EnvError, LinkLost) as error:
                report.reachable = isinstance(error, EnvError) or error.status is None
                other = generic and report.reachable and await _find_other_dialect(probe)
                if other:
                    self._change_adapter(other)
                elif not (isinstance(error, EnvError) and await self._try_other_reset(probe)):
                    raise
            else:
                own = probe.saw_custom_frames or await _has_custom_routes(probe)
                if generic and own and (other := await _find_other_dialect(probe)):
                    self._change_adapter(other)
            dialect = self.env.adapter.dialect
            report.reachable = True
            report.dialect = dialect if isinstance(dialect, str) else type(dialect).__name__
            with suppress(RolloutError):
                report.schema = await probe.connector.schema()
            if self.env.is_standard and not probe.saw_custom_frames:
                await find_tools(probe, report)
        # A policy expects the adapter that it was given with, so that one is kept.
        if generic and would_replay_tools(report, self.env.adapter) and self.policy is None:
            self._change_adapter("tools")

    async def _try_other_reset(self, probe: Probe) -> bool:
        """Try a refused reset in the other shape. If that works, keep it and return true."""
        wire = replace(self.env.wire, reset="query" if self.env.transport == "http" else "bare")
        with suppress(RolloutError):
            async with probe.with_settings(wire=wire) as other:
                await other.play(0)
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
        """Play the episode. If the env refuses every action, report that and go on without them."""
        self.sent = script = self._script()  # empty for a policy, which appends to it
        if self.policy is None:
            run = await probe.play(0, script)
        else:
            run = await self._record_policy(self.policy, probe, script, variant=0)
        replies = run.replies[1:]
        if replies and not any(isinstance(reply, StepResult) for reply in replies):
            # Errors that repeat would pass for an env that is deterministic.
            assert isinstance(replies[0], EnvError)
            self.report.problem = f"the env took none of the actions: {replies[0].message}"
            return [], await probe.play(0)
        return script, run

    async def _record_policy(
        self, policy: Policy, probe: Probe, script: list[bytes], variant: int
    ) -> Trace:
        async def schema() -> dict[str, Any] | None:
            return self.report.schema

        async with (
            opened(policy, EnvInfo(self.env.adapter, schema)) as playing,
            probe.session() as session,
        ):
            return await session.record(playing, variant, self.options.steps, script)

    def _script(self) -> list[bytes]:
        """Encode the actions, repeating them in order until there are at least `steps`."""
        bodies = [encode_action(self.env.adapter, each) for each in self.options.actions]
        return list(islice(cycle(bodies), max(self.options.steps, len(bodies))))

    def _probe(self, endpoint: Endpoint) -> Probe:
        task = {"seed": 1, **self.task}  # not 0, which an env may take for no seed
        return Probe(endpoint, self.env, task)


async def _has_custom_routes(probe: Probe) -> bool:
    is_http = probe.env.transport == "http"
    return is_http and not Routes(Wire(), await probe.connector.api()).is_stock


async def _find_other_dialect(probe: Probe) -> str | None:
    for name in OTHER_DIALECTS:
        with suppress(RolloutError):
            async with probe.with_settings(adapter=find_adapter(name)) as other:
                first = (await other.play(0)).latest
            if first and other.connector.settings.dialect.recognises(first.observation):
                return name
    return None
