"""Validates a load test before anything is sent, and decides which levels it runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rollout_envs.adapters.payloads import encode_action, encode_reset
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError
from rollout_transports.link import LinkSettings
from rollout_transports.redaction import remember, secrets_in

from ..episodes.episode import Policy
from ..episodes.named_policies import find_policy
from ..pool.env_settings import EnvSettings, with_transport
from ..tasks.task_set import load_tasks
from .checks import read_checks
from .level import Level, Reset, Script
from .options import DAY, LOCAL_CEILING, REMOTE_CEILING, LoadOptions, as_list
from .thresholds import RATE_METRICS, TEST_METRICS, Threshold

MAX_TASKS_IN_MEMORY = 100_000  # tasks are read in advance, so that no episode waits for a file
_MAX_LEVELS = 1000


class LoadPlan:
    """A validated load test, built without I/O to the server from the fields of `LoadOptions`."""

    def __init__(self, env: EnvSettings, **given: Any) -> None:
        options = LoadOptions(**{name: value for name, value in given.items() if value is not None})
        if env.hosted and "http" in options.transports:
            raise UsageError(
                "a local env's host speaks only WebSocket; for HTTP, start the env's own server"
            )
        if env.options.volatile:
            raise UsageError("volatile is for replays, and a load test makes none; leave it out")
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
        if levels > _MAX_LEVELS:
            raise UsageError(f"this grid has {levels:,} levels; the most is {_MAX_LEVELS:,}")

    async def find_transport(self, endpoint: Endpoint) -> None:
        """Make first contact before any level, so that no figure includes it."""
        if not self.options.transports:
            link = _link_settings(await with_transport(self.env, endpoint))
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
            grace=self.options.grace or min(waits + script.steps * script.think[1], DAY),
            files_per_session=self.env.files_per_session,
        )

    def _ceiling(self) -> int:
        remote = next((each.label for each in self.env.targets if not each.is_local), None)
        ceiling = self.options.max_sessions or (REMOTE_CEILING if remote else LOCAL_CEILING)
        why = f"{remote} is not on this machine, so " if remote else ""
        why = "" if self.options.max_sessions else why
        fix = "if the server is yours to load, raise it with --max-sessions (max_sessions=)"
        # Sessions are spread evenly, so the tightest endpoint bounds them all.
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
        thresholds = [Threshold.parse(each) for each in self.options.thresholds]
        metrics = {each.metric for each in thresholds}
        if self.searches and metrics.isdisjoint(RATE_METRICS):
            thresholds.insert(0, Threshold.parse("success_rate>=95%"))
        if (found := metrics & {"capacity", "slots"}) and not self.searches:
            raise UsageError(f"a threshold on {min(found)} needs a search; add --find-capacity")
        names = [check.name.lower() for check in self._checks]
        for each in thresholds:
            if each.is_on_checks and not (each.check in names if each.check else names):
                raise UsageError(
                    f"the threshold {each.text!r} is on a check that is not given; add "
                    f"--check {each.check + '=' if each.check else ''}CHECK (checks=)"
                )
        self.level_thresholds = [each for each in thresholds if each.metric not in TEST_METRICS]
        self.test_thresholds = [each for each in thresholds if each.metric in TEST_METRICS]
        if self.options.stop_early and not self.level_thresholds:
            raise UsageError(
                "stopping early needs a threshold on each level; add one like "
                "--threshold 'error_rate<1%'"
            )

    def _scripts(self) -> list[Script]:
        options, adapter = self.options, self.env.adapter
        resets = self._resets()
        transports = dict.fromkeys(options.transports) or [self.env.transport]
        steps = options.steps
        if steps is None:  # stock HTTP builds a new env for each request
            steps = 1 if "http" in transports and adapter.dialect == "standard" else 10
        return [
            Script(
                name=name,
                adapter=adapter,
                link=_link_settings(replace(self.env, transport=transport)),
                resets=resets,
                action=body,
                policy=policy,
                steps=steps,
                think=(options.think[0], options.think[-1]),
                checks=self._checks,
                reuse_sockets=options.reuse_sockets,
            )
            for name, body, policy in self._actions_or_policy(steps)
            for transport in transports
        ]

    def _resets(self) -> tuple[Reset, ...]:
        """Encode `task` alone, or each of `tasks` with `task` added to it."""
        adapter, task, tasks = self.env.adapter, self.options.task, self.options.tasks
        hidden = self.options.meta
        remember(secrets_in(task))
        if tasks is None:
            if hidden:
                raise UsageError("meta names columns of the tasks; give --tasks (tasks=) too")
            return (Reset(encode_reset(adapter, task), dict(task), {}),)
        if not isinstance(task, Mapping):
            raise UsageError("task is a dict of reset arguments, which is added to each task")
        resets = []
        for row in load_tasks(tasks, limit=MAX_TASKS_IN_MEMORY, meta=hidden):
            row.update(task)
            remember(secrets_in(row))
            meta = {name: row.pop(name) for name in hidden if name in row}
            resets.append(Reset(encode_reset(adapter, row), row, meta))
        return tuple(resets)

    def _actions_or_policy(self, steps: int) -> list[tuple[str, bytes | None, Policy | None]]:
        """Return a name, an encoded action and a policy for each thing that the test compares."""
        action, policy, adapter = self.options.action, self.options.policy, self.env.adapter
        actions = as_list(action)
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


def _link_settings(env: EnvSettings) -> LinkSettings:
    """Return settings for links that never resend a request and need no reward."""
    return replace(env.links, scored=False, resends=False)


class Search:
    """Picks the `next` number of sessions: it doubles until a level fails, and then bisects."""

    def __init__(self, start: int, ceiling: int) -> None:
        self.best = 0
        self.next: int | None = min(start, ceiling)
        self._ceiling = ceiling
        self._failed_at: int | None = None
        self._hints: list[int] | None = None

    def record(self, passed: bool, *, slots: int | None = None) -> None:
        """Record how the `next` level went, and pick another, or `None` when the search is over.

        `slots` is how many sessions were held while others were refused, which is tried first.
        """
        assert self.next is not None
        if passed:
            self.best = self.next
        else:
            self._failed_at = self.next
        if slots is not None and self._hints is None:
            self._hints = [slots, slots + 1]
        if self._failed_at is None:
            self.next = min(2 * self.best, self._ceiling) if self.best < self._ceiling else None
        else:
            guesses = [*(self._hints or []), (self.best + self._failed_at) // 2]
            self.next = next((each for each in guesses if self.best < each < self._failed_at), None)
