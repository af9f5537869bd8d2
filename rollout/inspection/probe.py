"""Episodes played on bare links, where no retry or replay can hide what the server does."""

import copy
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from statistics import median
from time import monotonic
from typing import Any, Self

import anyio

from rollout_envs.adapters.adapter import Adapter
from rollout_envs.adapters.payloads import encode_action, encode_reset, read_reply
from rollout_transports.backoff import Backoff
from rollout_transports.concurrency import uninterrupted
from rollout_transports.dialects import has_own_frames
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import EnvError, RolloutError, ServerFull, Stateless, UsageError
from rollout_transports.host_connector import Deal, HostLink, new_series
from rollout_transports.link import Link
from rollout_transports.messages import Kind, StepResult

from ..episodes.episode import Episode, Policy
from ..episodes.group import copy_task
from ..episodes.loop import EpisodeLoop
from ..episodes.rules import Rules
from ..pool.env_settings import EnvSettings, connector_for

# The only retry: a slot that we have just given up takes the server a moment to free.
_WAIT_FOR_SLOT = Backoff(0.05, 0.5, deadline=3)


@dataclass
class Trace:
    """The replies of one episode, and when they came, on the monotonic clock."""

    began: float
    """When its session was asked for."""
    replies: list[StepResult | EnvError] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    latest: StepResult | None = None
    """The last result, as the adapter gives it to a policy."""
    over: bool = False


class Probe:
    """Plays the task on one endpoint, with one set of settings. Leaving its block closes it."""

    def __init__(self, endpoint: Endpoint, env: EnvSettings, task: Mapping[str, Any]) -> None:
        self.connector = connector_for(endpoint, env.links, deals=env.is_standard)
        self.env = env
        self.task, self.series = task, new_series()
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        self.stateless = False
        self.disk: str | None = None
        """How the server keeps an episode's files private, if it is our host."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await uninterrupted(self.connector.aclose())

    def changed(self, **settings: Any) -> "Probe":
        """Another probe, which differs in these settings."""
        return Probe(self.connector.endpoint, replace(self.env, **settings), self.task)

    def variant(self, number: int) -> dict[str, Any]:
        """Variant 0 is the task with its own seed, and each other one has another."""
        task = dict(self.task)
        if number:
            task["seed"] = (task["seed"] if type(task["seed"]) is int else 1) + number
        return task

    @property
    def has_own_frames(self) -> bool:
        """Whether the replies so far showed a WebSocket that is not OpenEnv's."""
        return has_own_frames(self.connector.settings.dialect)

    @property
    def latency(self) -> dict[str, float]:
        return {kind: median(each) for kind, each in self.seconds.items()}

    @asynccontextmanager
    async def session(self, *, patient: bool = True) -> AsyncIterator["Trial"]:
        began = monotonic()
        link = await _WAIT_FOR_SLOT.retry(
            self._admit, when=lambda error: patient and isinstance(error, ServerFull)
        )
        try:
            yield Trial(self, link, Trace(began))
        finally:
            await uninterrupted(self.connector.close(link))

    async def play(
        self, variant: int, script: Sequence[bytes], *, pause: float = 0, deal: int | None = None
    ) -> Trace:
        """One episode on a session of its own."""
        async with self.session() as trial:
            return await trial.play(variant, script, pause=pause, deal=deal)

    async def _admit(self) -> Link:
        started = monotonic()
        link = await self.connector.open()
        try:
            await self.connector.prove(link)
        except BaseException:
            link.abort()
            raise
        self.disk = link.disk if isinstance(link, HostLink) else None
        self.seconds["connect"].append(monotonic() - started)
        return link


@dataclass
class Trial:
    """One session, and the episode that is being played on it."""

    probe: Probe
    link: Link
    run: Trace

    async def play(
        self, variant: int, script: Sequence[bytes], *, pause: float = 0, deal: int | None = None
    ) -> Trace:
        """`pause` is a wait after the reset."""
        await self.reset(variant, deal)
        await anyio.sleep(pause)
        for body in script:
            await self.step(body)
        return self.run

    async def reset(self, variant: int, deal: int | None = None) -> None:
        """Start a variant of the task. Each has a deal of its own, unless one is given."""
        await self.start(self.probe.variant(variant), variant if deal is None else deal)

    async def start(self, task: Mapping[str, Any], deal: int = 0) -> None:
        """On our host, `deal` is which problem an env that counts its resets gives."""
        if isinstance(self.link, HostLink):
            self.link.deal = Deal(deal, self.probe.series)
        self.run = Trace(self.run.began)
        await self._send("reset", encode_reset(self.probe.env.adapter, task))

    async def step(self, body: bytes) -> None:
        """Does nothing once the episode is over."""
        if not self.run.over:
            await self._send("step", body)

    async def state(self) -> dict[str, Any] | None:
        outcome, _ = await self.link.exchange("state")
        return outcome if isinstance(outcome, dict) else None

    async def _send(self, kind: Kind, body: bytes) -> None:
        run, started = self.run, monotonic()
        outcome, _ = await self.link.exchange(kind, body)
        if isinstance(outcome, Stateless):
            run.over = self.probe.stateless = True
            return
        if isinstance(outcome, StepResult):
            self.probe.seconds[kind].append(monotonic() - started)
            run.latest = read_reply(self.probe.env.adapter, copy.deepcopy(outcome))
            run.over = run.latest.done
        elif isinstance(outcome, EnvError) and kind == "step":
            run.over = self.link.error is not None
        else:
            assert isinstance(outcome, RolloutError)
            raise outcome
        run.replies.append(outcome)
        run.times.append(monotonic())


@dataclass
class Recording:
    """A trial as the episode loop sees it. What the policy sends is added to `script`."""

    trial: Trial
    script: list[bytes]

    async def follow(self, policy: Policy, steps: int, variant: int) -> None:
        """Let the policy choose the actions that every later run sends."""
        await self.trial.reset(variant)
        episode = Episode(copy_task(self.trial.probe.variant(variant)))
        loop = EpisodeLoop(policy, Rules(max_steps=steps))
        with suppress(EnvError):  # the trace has it
            if await loop.take_turns(self, episode, strict=True) == "policy_error":
                error = episode.error
                raise UsageError(f"the policy raised {error!r:.500}; fix it") from error

    async def reset(self, /, **arguments: Any) -> StepResult:
        return self._latest()

    async def step(self, action: Any) -> StepResult:
        self.script.append(encode_action(self.trial.probe.env.adapter, action))
        await self.trial.step(self.script[-1])
        return self._latest()

    def _latest(self) -> StepResult:
        run = self.trial.run
        if isinstance(run.replies[-1], EnvError):
            raise run.replies[-1]
        assert run.latest is not None
        return replace(run.latest, done=run.over)


def backwards(script: Sequence[bytes]) -> list[bytes]:
    """The different actions, last first, so that one which reads comes before one which writes.

    It is empty if there is no other order.
    """
    different = list(dict.fromkeys(script))
    return different[::-1] if len(different) > 1 else []


def script_of(actions: Sequence[Any], adapter: Adapter, steps: int) -> list[bytes]:
    """The actions in turn, round and round until there are `steps` of them."""
    bodies = [encode_action(adapter, action) for action in actions]
    count = max(steps, len(bodies)) if bodies else 0
    return [bodies[index % len(bodies)] for index in range(count)]
