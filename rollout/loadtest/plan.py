"""What the user asked for, checked in full before anything is sent."""

from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from rollout_envs.adapters.payloads import encode_action
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError, describe
from rollout_transports.link import LinkSettings

from ..episodes.episode import Policy
from ..episodes.named_policies import find_policy
from ..pool.env_settings import EnvSettings, Transport, with_transport
from .checks import read_checks
from .level import Level, Script
from .resets import read_resets
from .thresholds import OF_THE_WHOLE_TEST, SHARES, Threshold

LOCAL_CEILING = 16_384
REMOTE_CEILING = 64
_MOST_LEVELS = 1000
_DAY = 86_400

T = TypeVar("T")


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple | range) else [value]


Several = Annotated[list[T], BeforeValidator(_listed)]
Seconds = Annotated[float, Field(ge=0, le=_DAY)]


class LoadOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The arguments of `load`, apart from those that say how to reach the env."""

    action: Any = None
    policy: Any = None
    task: Any = {}
    tasks: Any = None
    meta: Any = ()
    checks: Any = None
    sessions: Several[Annotated[int, Field(ge=1)]] = []
    rate: Several[Annotated[float, Field(gt=0)]] = []
    burst: bool = False
    find_capacity: bool = False
    duration: Annotated[Seconds, Field(gt=0)] | None = None
    ramp: Seconds = 0
    repeat: int = Field(default=1, ge=1)
    steps: Annotated[int, Field(ge=0, le=10**9)] | None = None
    think: Annotated[Several[Seconds], Field(min_length=1, max_length=2)] = [0]
    reuse_sockets: bool = False
    stop_early: bool = False
    thresholds: Several[str] = []
    max_sessions: Annotated[int, Field(ge=1, le=10**7)] | None = None
    grace: Annotated[Seconds, Field(gt=0)] | None = None
    drain: Seconds = 60
    transports: Annotated[list[Transport], Field(min_length=1)] = []
    """Those to compare, in place of the env's own."""


class LoadPlan:
    """Takes the fields of `LoadOptions`. Those that are `None` get their defaults."""

    def __init__(self, env: EnvSettings, **given: Any) -> None:
        try:
            options = LoadOptions(**{name: v for name, v in given.items() if v is not None})
        except ValidationError as error:
            raise UsageError(f"bad load settings: {describe(error)}") from None
        _refuse_conflicts(options)
        if env.hosted and "http" in options.transports:
            raise UsageError(
                "a local env's host speaks only WebSocket; for HTTP, start the env's own server"
            )
        self.env, self.options = env, options
        self.searches = options.find_capacity
        self.in_process = any(target.in_process for target in env.targets)
        self.sessions = options.sessions or ([] if options.rate else [1])
        self.duration = 0 if options.burst else options.duration or (3 if self.searches else 10)
        self.ceiling = self._ceiling()
        self._checks = read_checks(options.checks)
        self._read_thresholds()
        self.scripts = self._scripts()
        levels = len(self.scripts) * len(self.sessions or options.rate) * options.repeat
        if levels > _MOST_LEVELS:
            raise UsageError(f"this grid has {levels:,} levels; the most is {_MOST_LEVELS:,}")

    async def find_transport(self, endpoint: Endpoint) -> None:
        """Make first contact before any level, so that no figure includes it."""
        if not self.options.transports:
            link = _unscored(await with_transport(self.env, endpoint))
            self.scripts = [replace(script, link=link) for script in self.scripts]

    def level(
        self, endpoints: list[Endpoint], script: Script, sessions: int, rate: float | None = None
    ) -> Level:
        waits = script.link.connect_timeout + script.link.reply_timeout
        return Level(
            endpoints=tuple(endpoints),
            script=script,
            sessions=sessions,
            rate=rate,
            ramp=self.options.ramp,
            duration=self.duration,
            grace=self.options.grace or min(waits + script.steps * script.think[1], _DAY),
            files_per_session=self.env.files_per_session,
        )

    def _ceiling(self) -> int:
        remote = next((each.label for each in self.env.targets if not each.is_local), None)
        ceiling = self.options.max_sessions or (REMOTE_CEILING if remote else LOCAL_CEILING)
        why = f"{remote} is not on this machine, so " if remote else ""
        why = "" if self.options.max_sessions else why
        fix = "if the server is yours to load, raise it with --max-sessions (max_sessions=)"
        # Sessions are dealt out evenly, so the tightest endpoint bounds them all.
        caps = [each.max_sessions for each in self.env.targets if each.max_sessions]
        if caps and min(caps) * len(self.env.targets) < ceiling:
            ceiling, why = min(caps) * len(self.env.targets), ""
            fix = "raise the endpoint's max_sessions"
        if max(self.sessions, default=0) > ceiling:
            raise UsageError(f"{why}the ceiling is {ceiling:,} sessions; {fix}")
        fastest = max(ceiling, 0 if remote else LOCAL_CEILING)
        if max(self.options.rate, default=0) > fastest:
            raise UsageError(f"{why}the ceiling is {fastest:,} arrivals a second; {fix}")
        return ceiling

    def _read_thresholds(self) -> None:
        every = [Threshold.parse(each) for each in self.options.thresholds]
        metrics = {each.metric for each in every}
        if self.searches and metrics.isdisjoint(SHARES):
            every.insert(0, Threshold.parse("success_rate>=95%"))
        if (found := metrics & {"capacity", "slots"}) and not self.searches:
            raise UsageError(f"a threshold on {min(found)} needs a search; add --find-capacity")
        names = [check.name.lower() for check in self._checks]
        for each in every:
            if each.is_on_checks and not (each.check in names if each.check else names):
                raise UsageError(
                    f"the threshold {each.text!r} is on a check that is not given; add "
                    f"--check {each.check + '=' if each.check else ''}CHECK (checks=)"
                )
        self.level_thresholds = [each for each in every if each.metric not in OF_THE_WHOLE_TEST]
        self.test_thresholds = [each for each in every if each.metric in OF_THE_WHOLE_TEST]
        if self.options.stop_early and not self.level_thresholds:
            raise UsageError(
                "stopping early needs a threshold on each level; add one like "
                "--threshold 'error_rate<1%'"
            )

    def _scripts(self) -> list[Script]:
        options, adapter = self.options, self.env.adapter
        resets = read_resets(adapter, options.task, options.tasks, options.meta)
        transports = dict.fromkeys(options.transports) or [self.env.transport]
        steps = options.steps
        if steps is None:  # stock HTTP builds a new env for each request
            steps = 1 if "http" in transports and adapter.dialect == "standard" else 10
        return [
            Script(
                name=name,
                adapter=adapter,
                link=_unscored(replace(self.env, transport=transport)),
                resets=resets,
                action=body,
                policy=chooser,
                steps=steps,
                think=(options.think[0], options.think[-1]),
                checks=self._checks,
                reuse_sockets=options.reuse_sockets,
            )
            for name, body, chooser in self._players(steps)
            for transport in transports
        ]

    def _players(self, steps: int) -> list[tuple[str, bytes | None, Policy | None]]:
        action, policy, adapter = self.options.action, self.options.policy, self.env.adapter
        actions = [] if action is None else _listed(action)
        if actions and policy is not None:
            raise UsageError("both an action and a policy are given; choose one")
        if callable(policy):
            return [(getattr(policy, "__name__", type(policy).__name__), None, policy)]
        if policy is not None or (self.in_process and not actions):
            return [(policy or "default policy", None, find_policy(policy, self.env))]
        if not actions and adapter.default_action is None:
            if steps:
                raise UsageError(
                    "there is nothing to send as a step; give --action JSON, --policy "
                    "module:function, or an --adapter that has a default action"
                )
            return [("no action", b"{}", None)]
        bodies = [encode_action(adapter, each) for each in actions or [adapter.default_action]]
        return [(body.decode()[:200], body, None) for body in dict.fromkeys(bodies)]


def _unscored(env: EnvSettings) -> LinkSettings:
    return replace(env.links, scored=False, resends=False)


def _refuse_conflicts(options: LoadOptions) -> None:
    if options.rate and (options.sessions or options.burst or options.find_capacity):
        raise UsageError(
            "a rate cannot go with sessions, a burst or a capacity search; choose one "
            "(--max-sessions bounds the sessions that a rate may open)"
        )
    if options.think[0] > options.think[-1]:
        raise UsageError("the range of think times is backwards; give the least first")
    if options.reuse_sockets and (options.rate or options.burst):
        raise UsageError(
            "with a rate or a burst a session plays one episode, so it has no socket to reuse; "
            "use --sessions with a duration"
        )
    if options.burst and options.duration:
        raise UsageError("a burst is one episode from each session; leave out the duration")
    if options.find_capacity and len(options.sessions) > 1:
        raise UsageError("a capacity search picks its own levels; give only the first")
