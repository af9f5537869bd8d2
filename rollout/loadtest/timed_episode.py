"""One episode against the server, timed phase by phase. Nothing here is ever retried."""

import asyncio
import random
from time import monotonic
from typing import Any

from rollout_envs.adapters.payloads import encode_action, read_reply
from rollout_transports.connector import Connector
from rollout_transports.endpoint import redact
from rollout_transports.errors import InvalidAction, RolloutError, ServerFull, describe
from rollout_transports.link import Answer, Link
from rollout_transports.messages import StepResult

from ..episodes.episode import Episode
from ..episodes.group import copy_task
from ..episodes.loop import EpisodeLoop
from .causes import Cause, Phase
from .level import Script
from .measurement import Measurement

_pauses = random.Random()  # the user's own seeded generator is left alone


class TimedEpisode:
    """`begin`, `play` and `leave`, in that order. The first two raise what ended the episode."""

    def __init__(
        self, script: Script, measurement: Measurement, planned: float, number: int
    ) -> None:
        self.phase: Phase = "connect"
        self.admitted = False
        self._script = script
        self._measurement = measurement
        self._planned = planned
        self._asked: float | None = planned  # when the present wait on the server began
        self._link: Link | None = None
        self._placed = False
        self._steps_left = script.steps
        self._number = number
        self._reset = script.resets[number % len(script.resets)]
        self._checked: set[str | None] = set()
        self._problems: dict[str, tuple[Phase, str]] = {}

    def follow(self, last: "TimedEpisode") -> None:
        """Take over the socket and the slot of an episode that has not left."""
        self._link, self.admitted = last._link, last.admitted

    async def begin(self, connector: Connector) -> None:
        """Connect and reset. Only the reset's reply proves that the server had a slot."""
        measured = self._measurement
        self._connector = connector
        if self._link is None:
            self._link = await connector.open()
            measured.time(measured.connect, monotonic() - self._planned)
        self.phase = "reset"
        self._asked = monotonic()
        measured.requests += 1
        reply = await self._link.request("reset", self._reset.body)
        measured.time(measured.reset, monotonic() - self._asked)
        if not self.admitted:
            self.admitted = True
            measured.admit()
        self._first = self._read(reply)

    async def play(self, loop: EpisodeLoop | None) -> None:
        script = self._script
        self.phase = "step"
        if self._first.done or not script.steps:
            return
        if loop is not None:
            tasks, reset = len(script.resets), self._reset
            sample, index = divmod(self._number, tasks) if tasks > 1 else (0, self._number)
            episode = Episode(copy_task(reset.task), index, sample, meta=copy_task(reset.meta))
            if await loop.take_turns(self, episode, strict=True) == "policy_error":
                assert episode.error is not None
                raise InvalidAction(f"the policy failed: {describe(episode.error)}")
            return
        assert script.action is not None
        while self._steps_left:
            await self._think()
            await self._steps(script.action, 1 if script.think[1] else self._steps_left)

    async def leave(self) -> bool:
        """Close the session, and say whether its slot is known to be free."""
        self._measurement.open -= self.admitted
        if self._link is None:
            return True
        await self._connector.close(self._link)
        if self._script.transport == "http":  # it keeps no slots
            return True
        error = self._link.error
        return isinstance(error, ServerFull) or getattr(error, "close_code", None) == 1000

    def finish(self) -> None:
        """Count an episode that was played to its end."""
        if self._problems:
            names = sorted(self._problems)
            phase, example = self._problems[names[0]]
            self.fail(Cause("check", phase, ", ".join(names)), example)
            return
        self._measurement.succeeded += 1
        self._measurement.episode.add(monotonic() - self._planned)

    def fail(self, cause: Cause, example: str) -> None:
        measured = self._measurement
        measured.fail(cause, example)
        if cause.kind in ("timeout", "unfinished"):  # leaving out the slowest would flatter
            measured.episode.add(monotonic() - self._planned)
            if self._asked is not None:
                measured.time(getattr(measured, self.phase), monotonic() - self._asked)

    async def reset(self, /, **arguments: Any) -> StepResult:
        return self._first  # `begin` has sent it

    async def step(self, action: Any) -> StepResult:
        body = encode_action(self._script.adapter, action)
        await self._think()
        return await self._steps(body, 1)

    async def _think(self) -> None:
        if self._script.think[1]:
            await asyncio.sleep(_pauses.uniform(*self._script.think))

    def _steps(self, body: bytes, count: int) -> asyncio.Future[StepResult]:
        """Send an action up to `count` times. Each reply sends the next, with no task switch."""
        self._last: asyncio.Future[StepResult] = asyncio.get_running_loop().create_future()
        self._until = self._steps_left - count
        self._body = body
        self._send()
        return self._last

    def _send(self) -> None:
        link = self._link
        assert link is not None
        self._measurement.requests += 1
        if link.error is not None:
            self._last.set_exception(link.error)
            return
        self._asked = monotonic()
        link.send("step", self._body, self._receive)

    def _receive(self, outcome: Answer, raw: bytes) -> None:
        last, measured = self._last, self._measurement
        if last.done():  # cancelled
            return
        try:
            if isinstance(outcome, RolloutError):
                raise outcome
            assert self._asked is not None
            measured.time(measured.step, monotonic() - self._asked)
            measured.steps += 1
            result = self._read(outcome)
        except RolloutError as error:
            last.set_exception(error)
            return
        self._steps_left = 0 if result.done else self._steps_left - 1
        if self._steps_left > self._until:
            self._send()
        else:
            last.set_result(result)

    def _read(self, reply: Any) -> StepResult:
        self._asked = None
        if not self._placed and self._steps_left == self._script.steps:  # the reset or first step
            self._placed = self._measurement.place(reply.observation)
        result = read_reply(self._script.adapter, reply)
        if self._script.checks:
            self._check(result)
        return result

    def _check(self, reply: StepResult) -> None:
        """The episode plays on after a failure, so that the load and the other checks are whole."""
        measured = self._measurement
        for check in self._script.checks:
            if check.name in self._problems or (self.phase == "reset" and not check.sees_resets):
                continue
            if check.name not in self._checked:
                measured.checked.update({check.name, None} - self._checked)
                self._checked |= {check.name, None}
            if problem := check.problem(reply):
                measured.check_failures[check.name] += 1
                measured.check_failures[None] += not self._problems
                self._problems[check.name] = self.phase, redact(self._connector.endpoint, problem)
