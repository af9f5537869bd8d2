"""One episode against the server, timed phase by phase. Nothing here is ever retried."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from rollout_transports.connector import Connector
from rollout_transports.errors import (
    EpisodeLost,
    InvalidAction,
    ProtocolError,
    RolloutError,
    ServerFull,
)
from rollout_transports.link import Answer, Link
from rollout_transports.messages import StepResult, encode

from ..episodes.episode import Decision, EndEpisode, Episode, Step
from ..episodes.player import snapshot
from .causes import Cause, Phase
from .level import Script
from .measurement import Measurement


class TimedEpisode:
    """`begin`, `play` and `leave`, in that order. The first two raise what ended the episode."""

    def __init__(self, script: Script, measurement: Measurement, planned: float) -> None:
        self.phase: Phase = "connect"
        self.admitted = False
        self._script = script
        self._measurement = measurement
        self._planned = planned
        self._asked: float | None = planned  # when the present wait on the server began
        self._link: Link | None = None
        self._placed = False
        self._steps_left = script.steps

    async def begin(self, connector: Connector) -> None:
        """Connect and reset. Only the reset's reply proves that the server had a slot."""
        measured = self._measurement
        self._connector = connector
        self._link = await connector.open()
        measured.time(measured.connect, monotonic() - self._planned)
        self.phase = "reset"
        self._asked = monotonic()
        measured.requests += 1
        reply = await self._link.request("reset", self._script.reset)
        measured.time(measured.reset, monotonic() - self._asked)
        self.admitted = True
        measured.admit()
        self._first = self._read(reply)

    async def play(self, policy: Callable[[Episode], Awaitable[Any]] | None, number: int) -> None:
        script = self._script
        self.phase = "step"
        if self._first.done:
            return
        if policy is not None:
            await self._follow(policy, Episode(dict(script.task), number, first=self._first))
            return
        assert script.action is not None
        while self._steps_left:
            await self._think()
            await self._steps(script.action, 1 if script.think else self._steps_left)

    async def leave(self) -> bool:
        """Close the session, and say whether its slot is known to be free."""
        if self._link is None:
            return True
        await self._connector.close(self._link)
        if self._script.link.transport == "http":  # it keeps no slots
            return True
        error = self._link.error
        return isinstance(error, ServerFull) or getattr(error, "close_code", None) == 1000

    def end(self) -> None:
        self._measurement.open -= self.admitted

    def succeed(self) -> None:
        self._measurement.succeeded += 1
        self._measurement.episode.add(monotonic() - self._planned)

    def fail(self, cause: Cause, example: str) -> None:
        measured = self._measurement
        measured.fail(cause, example)
        if cause.kind in ("timeout", "unfinished"):  # leaving out the slowest would flatter
            measured.episode.add(monotonic() - self._planned)
            if self._asked is not None:
                measured.time(getattr(measured, self.phase), monotonic() - self._asked)

    async def _follow(self, policy: Callable[[Episode], Awaitable[Any]], episode: Episode) -> None:
        while self._steps_left:
            await self._think()
            try:
                choice = await policy(episode)
                decision = choice if isinstance(choice, Decision) else None
                action = snapshot(decision.action if decision else choice)
                body = encode(self._script.adapter.action_payload(action))
            except EndEpisode:
                return
            except Exception as error:  # the user's code
                raise InvalidAction(f"the policy failed: {type(error).__name__}: {error}") from None
            got = await self._steps(body, 1)
            episode.steps.append(
                Step(action, got.observation, got.reward, got.done, got.metadata, decision)
            )

    async def _think(self) -> None:
        if self._script.think:
            await asyncio.sleep(self._script.think)

    def _steps(self, body: bytes, count: int) -> asyncio.Future[StepResult]:
        """Send an action up to `count` times. Each reply sends the next, with no task switch."""
        link, measured = self._link, self._measurement
        assert link is not None
        last: asyncio.Future[StepResult] = asyncio.get_running_loop().create_future()
        until = self._steps_left - count

        def send() -> None:
            measured.requests += 1
            if link.error is not None:
                last.set_exception(link.error)
                return
            self._asked = monotonic()
            link.send("step", body, receive)

        def receive(outcome: Answer, raw: bytes) -> None:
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
            if self._steps_left > until:
                send()
            else:
                last.set_result(result)

        send()
        return last

    def _read(self, reply: Any) -> StepResult:
        self._asked = None
        if not self._placed and self._steps_left == self._script.steps:  # the reset or first step
            self._placed = self._measurement.place(reply.observation)
        adapter = self._script.adapter
        try:
            result = adapter.result(reply)
            fault = adapter.fault(result.observation)
        except Exception as error:  # an adapter is the user's code
            raise ProtocolError(
                f"the adapter cannot read the observation ({type(error).__name__}); "
                "check that it is the right one for this env"
            ) from None
        if fault:
            raise EpisodeLost(f"the env reported an infrastructure fault: {fault}")
        return result
