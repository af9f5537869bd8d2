"""Plays one episode of a load test and times each phase. Nothing is ever retried."""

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
from rollout_transports.wire.replies import require_one_reward

from ..episodes.episode import Episode
from ..episodes.group import copy_task
from ..episodes.loop import EpisodeLoop
from .causes import Cause, Phase
from .level import Script
from .measurement import Measurement

_think_random = random.Random()  # so that a seed that the user set is not disturbed


class TimedEpisode:
    """One episode on a bare link. Call `start`, `play` and `close`, in that order.

    `start` and `play` raise the error that ended the episode. `reset` and `step` exist so that
    `EpisodeLoop` can drive it for a policy.
    """

    def __init__(
        self, script: Script, measurement: Measurement, planned: float, number: int
    ) -> None:
        self.phase: Phase = "connect"
        self.admitted = False
        self._script = script
        self._measurement = measurement
        self._planned = planned
        self._sent_at: float | None = planned  # `None` unless a reply is due
        self._link: Link | None = None
        self._worker_known = False
        self._steps_left = script.steps
        self._number = number
        self._episode: Episode | None = None
        self._reset = script.resets[number % len(script.resets)]
        self._checked: set[str | None] = set()
        self._problems: dict[str, tuple[Phase, str]] = {}

    def reuse_link_of(self, previous: "TimedEpisode") -> None:
        """Reuse the socket and the slot of an episode that was not closed."""
        self._link, self.admitted = previous._link, previous.admitted

    async def start(self, connector: Connector) -> None:
        """Connect and reset. Only the reset's reply proves that the server had a slot."""
        measured = self._measurement
        self._connector = connector
        if self._link is None:
            self._link = await connector.open()
            measured.record_wait(measured.connect, monotonic() - self._planned)
        self.phase = "reset"
        self._sent_at = monotonic()
        measured.requests += 1
        reply = await self._link.request("reset", self._reset.body)
        measured.record_wait(measured.reset, monotonic() - self._sent_at)
        if not self.admitted:
            self.admitted = True
            measured.admit()
        self._reset_result = self._read(reply)

    async def play(self, loop: EpisodeLoop | None) -> None:
        """Take the steps: those of the policy in `loop`, or else the script's one action."""
        script = self._script
        self.phase = "step"
        if self._reset_result.done or not script.steps:
            return
        if loop is not None:
            tasks, reset = len(script.resets), self._reset
            sample, index = divmod(self._number, tasks) if tasks > 1 else (0, self._number)
            episode = Episode(copy_task(reset.task), index, sample, meta=copy_task(reset.meta))
            self._episode = episode
            if await loop.take_turns(self, episode, strict=True) == "policy_error":
                assert episode.error is not None
                raise InvalidAction(f"the policy failed: {describe(episode.error)}")
            return
        assert script.action is not None
        while self._steps_left:
            await self._think()
            await self._send_steps(script.action, 1 if script.think[1] else self._steps_left)

    async def close(self) -> bool:
        """Close the session, and return whether its slot is known to be free."""
        self._measurement.open -= self.admitted
        if self._link is None:
            return True
        await self._connector.close(self._link)
        if self._script.transport == "http":  # an HTTP server keeps no slots
            return True
        error = self._link.error
        return isinstance(error, ServerFull) or getattr(error, "close_code", None) == 1000

    def count_finished(self) -> None:
        """Count an episode that was played to its end: a success, unless it failed a check."""
        if self._problems:
            names = sorted(self._problems)
            phase, example = self._problems[names[0]]
            self.count_failure(Cause("check", phase, ", ".join(names)), example)
            return
        self._measurement.succeeded += 1
        self._measurement.episode.add(monotonic() - self._planned)

    def count_failure(self, cause: Cause, example: str) -> None:
        measured = self._measurement
        measured.fail(cause, example)
        if cause.kind in ("timeout", "unfinished"):  # or the latencies would omit the slowest
            measured.episode.add(monotonic() - self._planned)
            if self._sent_at is not None:
                measured.record_wait(getattr(measured, self.phase), monotonic() - self._sent_at)

    async def reset(self, /, **arguments: Any) -> StepResult:
        return self._reset_result  # `start` has already sent the reset

    async def step(self, action: Any) -> StepResult:
        body = encode_action(self._script.adapter, action)
        await self._think()
        return await self._send_steps(body, 1)

    async def _think(self) -> None:
        if self._script.think[1]:
            await asyncio.sleep(_think_random.uniform(*self._script.think))

    def _send_steps(self, body: bytes, count: int) -> asyncio.Future[StepResult]:
        """Send an action up to `count` times. Each reply sends the next, with no task switch."""
        self._batch: asyncio.Future[StepResult] = asyncio.get_running_loop().create_future()
        self._stop_at = self._steps_left - count
        self._body = body
        self._send()
        return self._batch

    def _send(self) -> None:
        link = self._link
        assert link is not None
        self._measurement.requests += 1
        if link.error is not None:
            self._batch.set_exception(link.error)
            return
        self._sent_at = monotonic()
        link.send("step", self._body, self._receive)

    def _receive(self, outcome: Answer, raw: bytes) -> None:
        batch, measured = self._batch, self._measurement
        if batch.done():  # cancelled
            return
        try:
            if isinstance(outcome, RolloutError):
                raise outcome
            assert self._sent_at is not None
            measured.record_wait(measured.step, monotonic() - self._sent_at)
            measured.steps += 1
            result = self._read(outcome)
        except RolloutError as error:
            batch.set_exception(error)
            return
        self._steps_left = 0 if result.done else self._steps_left - 1
        if self._steps_left > self._stop_at:
            self._send()
        else:
            batch.set_result(result)

    def _read(self, reply: Any) -> StepResult:
        self._sent_at = None
        if not self._worker_known and self._steps_left == self._script.steps:  # up to step 1
            self._worker_known = self._measurement.count_worker(reply.observation)
        result = read_reply(self._script.adapter, reply)
        if result.reward is None and not (self._episode and self._episode.game):
            require_one_reward(result)
        if self._script.checks:
            self._check(result)
        return result

    def _check(self, reply: StepResult) -> None:
        """Apply the checks. A failure does not end the episode, which would lighten the load."""
        measured = self._measurement
        for check in self._script.checks:
            applies = self.phase != "reset" or check.applies_to_resets
            if check.name in self._problems or not applies:
                continue
            if check.name not in self._checked:
                measured.checked.update({check.name, None} - self._checked)
                self._checked |= {check.name, None}
            if problem := check.problem(reply):
                measured.check_failures[check.name] += 1
                measured.check_failures[None] += not self._problems
                self._problems[check.name] = self.phase, redact(self._connector.endpoint, problem)
