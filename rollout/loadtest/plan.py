"""What the user asked for, checked in full before anything is sent."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from rollout_envs.payloads import encode_action
from rollout_envs.registry import AdapterLike
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError, describe
from rollout_transports.link import MAX_REPLY_BYTES, LinkSettings
from rollout_transports.wire.shape import WireLike

from ..episodes.episode import Policy
from ..episodes.named_policies import find_policy
from ..pool.env_settings import EnvSettings, with_transport
from ..pool.settings import Timeouts
from ..pool.targets import Target, Targets
from .checks import Check, Checks, read_checks
from .level import Level, Script
from .resets import Reset, Tasks, read_resets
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
    """The plain arguments of `load`."""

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
    transport: Annotated[Several[Literal["ws", "http"]], Field(min_length=1)] = []


class LoadPlan:
    """Takes the arguments of `load`. Those that are `None` get their defaults."""

    def __init__(
        self,
        endpoints: Targets | Sequence[Target],
        *,
        action: Any = None,
        policy: Policy | str | None = None,
        task: Mapping[str, Any] | None = None,
        tasks: Tasks | None = None,
        meta: str | Iterable[str] = (),
        checks: Checks | None = None,
        adapter: AdapterLike = None,
        wire: WireLike = None,
        timeouts: Timeouts | None = None,
        max_reply_bytes: int = MAX_REPLY_BYTES,
        **given: Any,
    ) -> None:
        try:
            options = LoadOptions(**{name: v for name, v in given.items() if v is not None})
        except ValidationError as error:
            raise UsageError(f"bad load settings: {describe(error)}") from None
        _refuse_conflicts(options)
        self.options = options
        self.env = EnvSettings.of(
            endpoints,
            adapter=adapter,
            transport=next(iter(options.transport), None),
            wire=wire,
            timeouts=timeouts,
            max_reply_bytes=max_reply_bytes,
        )
        if self.env.hosted and "http" in options.transport:
            raise UsageError(
                "a local env's host speaks only WebSocket; for HTTP, start the env's own server"
            )
        self.sessions = options.sessions or ([] if options.rate else [1])
        self.duration = 0 if options.burst else options.duration or (3 if self.searches else 10)
        self.ceiling = self._ceiling()
        self._checks: tuple[Check, ...] = read_checks(checks)
        self._read_thresholds()
        resets = read_resets(self.env.adapter, {} if task is None else task, tasks, meta)
        self.scripts = self._scripts(action, policy, resets)
        levels = len(self.scripts) * len(self.sessions or options.rate) * options.repeat
        if levels > _MOST_LEVELS:
            raise UsageError(f"this grid has {levels:,} levels; the most is {_MOST_LEVELS:,}")

    @property
    def searches(self) -> bool:
        return self.options.find_capacity

    @property
    def in_process(self) -> bool:
        return any(target.in_process for target in self.env.targets)

    async def find_transport(self, endpoint: Endpoint) -> None:
        """Make first contact before any level, so that no figure includes it."""
        if not self.options.transport:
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

    def _scripts(
        self, action: Any, policy: Policy | str | None, resets: tuple[Reset, ...]
    ) -> list[Script]:
        steps = self.options.steps
        if steps is None:  # stock HTTP builds a new env for each request
            stock_http = "http" in self.options.transport and self.env.adapter.dialect == "standard"
            steps = 1 if stock_http else 10
        return [
            Script(
                name=name,
                adapter=self.env.adapter,
                link=_unscored(replace(self.env, transport=transport)),
                resets=resets,
                action=body,
                policy=chooser,
                steps=steps,
                think=(self.options.think[0], self.options.think[-1]),
                checks=self._checks,
                reuse_sockets=self.options.reuse_sockets,
            )
            for name, body, chooser in self._players(action, policy, steps)
            for transport in dict.fromkeys(self.options.transport) or [self.env.transport]
        ]

    def _players(
        self, action: Any, policy: Policy | str | None, steps: int
    ) -> list[tuple[str, bytes | None, Policy | None]]:
        actions = [] if action is None else _listed(action)
        if actions and policy is not None:
            raise UsageError("both an action and a policy are given; choose one")
        if callable(policy):
            return [(getattr(policy, "__name__", type(policy).__name__), None, policy)]
        if policy is not None or (self.in_process and not actions):
            found = find_policy(policy, self.env)
            return [(policy or "default policy", None, found)]
        if not actions and self.env.adapter.default_action is None:
            if steps:
                raise UsageError(
                    "there is nothing to send as a step; give --action JSON, --policy "
                    "module:function, or an --adapter that has a default action"
                )
            return [("no action", b"{}", None)]
        bodies = dict.fromkeys(
            encode_action(self.env.adapter, each)
            for each in actions or [self.env.adapter.default_action]
        )
        return [(body.decode()[:200], body, None) for body in bodies]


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
