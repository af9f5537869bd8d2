"""One agent's attempt at one episode: its steps, its model calls, and how it ends."""

import asyncio
import contextvars
import json
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import anyio

from rollout_envs.adapters.adapter import action_schema
from rollout_envs.adapters.schemas import Schema
from rollout_envs.adapters.tools import CallTool
from rollout_transports.auth import mask_secrets
from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import (
    InvalidAction,
    ProtocolError,
    RolloutError,
    UsageError,
    describe,
    how_to_set,
)
from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult

from ...episodes.episode import Answered, Decision, EndEpisode, Episode, Outcome, Turn
from ...episodes.pausing import gate_pass
from ...episodes.policy import CannotPlay, PolicyTimeout, PolicyTimer, as_episode_error
from ...episodes.rules import ANSWER, FINISHED, ended_by_env
from ...models.apis.call import CallFailed, ModelCall
from ...models.apis.writing import CONTEXT_FULL
from ...models.budget import ContextFull
from ...options import ModelOptions
from ..agent import no_room
from .calls import Answer
from .context import AgentContext, EnvText
from .mcp import ToolResult

MAX_CALLS_FOR_A_STEP = 1000
MAX_CALLS_AFTER_THE_END = 5
SECONDS_AFTER_THE_END = 10.0
"""How long an agent may then be idle, and how long the calls still in flight are waited for."""
_REFUSED = (400, 413, 422)  # the statuses that another request may avoid
_RESENT_AFTER = 1.0  # seconds; parallel tool calls come together, and a retry after a timeout
_OVER = "the episode is over"
_STALE_CLIENT = (
    "the agent seems to use a client from an earlier episode, whose address no longer works; "
    "make its clients anew in each episode"
)


@dataclass(slots=True)
class _Step:
    """An action that the agent is waiting on, and the number of steps before it once it is sent."""

    action: Any
    result: asyncio.Future[StepResult]
    number: int = 0


@dataclass(slots=True, eq=False)
class _ToolCall:
    """An MCP call whose result has not yet been sent to the agent."""

    action: Any
    result: asyncio.Task[ToolResult]
    given_up_at: float
    """The time from which an equal call is taken to be this one, sent again."""


class Attempt:
    """Connects the episode's loop, which asks for actions, to an agent, which sends them.

    The agent's side is `step`, `act` and `answer`. The loop's side is `next_action`, `retries` and
    `end`. Everything runs on the job's event loop.
    """

    def __init__(
        self, episode: Episode, env: EnvText, model: str, options: ModelOptions, answer: Answer
    ) -> None:
        self.model = model
        self._episode, self._env, self._options, self._answer = episode, env, options, answer
        self._loop = asyncio.get_running_loop()
        self._agent, self._calls = TaskOwner(), TaskOwner()
        self._queued: deque[_Step] = deque()
        self._playing: _Step | None = None
        self._tool_calls: list[_ToolCall] = []
        self._tries_left = options.reprompts
        self._replies: set[asyncio.Future[Turn]] = set()  # one for each call in flight
        self._calls_left = MAX_CALLS_FOR_A_STEP
        self._refusal: RolloutError | None = None  # of a call, until a later one succeeds
        self._ending: BaseException | None = None  # once it is set, nothing more is served
        self._failure: Exception | None = None  # the provider's, or one that stops the job
        self._has_ended_itself = False
        self._changed = asyncio.Event()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._policy_timer, self._gate = PolicyTimer(), gate_pass()

    def start(self, run: Callable[[AgentContext], Awaitable[Any]], context: AgentContext) -> None:
        """Start the agent."""
        self._context = context
        self._agent.spawn(self._run(run))

    async def next_action(self) -> Decision:
        """Give the agent the last step's result, and wait for its next action or its end."""
        with self._policy_timer.taking_over():
            self._variables = contextvars.copy_context()
            self._finish_step(is_last=False)
            async with self._gate.outside():
                step = await self._next_step()
        if self._ending:  # it came while the gate was closed
            raise self._ending
        step.number = len(self._episode.steps)
        return self._decision(step.action)

    def retries(self, error: Exception) -> bool:
        """Raise the env's refusal of an action in the agent, if it has a try left."""
        if not (self._tries_left and self._playing):
            return False
        self._tries_left -= 1
        step, self._playing = self._playing, None
        reason = getattr(error, "message", error)
        _settle(step.result, InvalidAction(f"the env refused the action: {reason}"))
        return True

    async def end(self, outcome: Outcome | None) -> Outcome | None:
        """Let the agent give its answer, stop it, and return the final outcome."""
        episode = self._episode
        try:
            if outcome in FINISHED and episode.error is None:
                self._finish_step(is_last=True)
                while not self._ending:
                    await self._wait_for_change()
                if remedy := self._remedy_for_no_answer():
                    reason = f"the agent was stopped before it gave its answer; {remedy}"
                    episode.score_errors[ANSWER] = reason
            self._close(UsageError(_OVER))
            if outcome and not (self._failure or isinstance(episode.error, PolicyTimeout)):
                with anyio.move_on_after(SECONDS_AFTER_THE_END):
                    await self._calls.join()
        finally:
            await self.aclose()
        if self._ending is self._refusal and not isinstance(self._refusal, ContextFull):
            self._failure = self._failure or self._refusal
        if outcome in FINISHED and self._failure:  # what the agent would have done is not known
            episode.error, episode.last_decision = as_episode_error(self._failure), None
            return "policy_error"
        return outcome

    async def aclose(self) -> None:
        """Stop the agent and its calls at once."""
        self._close(UsageError(_OVER))
        try:
            await self._calls.aclose()
        finally:
            self._context.detach()
            await self._agent.aclose()

    @property
    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        return self._env.spec.tools

    @property
    def action_schema(self) -> Schema | None:
        spec = self._env.spec
        if not spec.tools:
            return action_schema(spec.adapter, spec.schema) or None
        return {"anyOf": list(spec.other_actions.values())} if spec.other_actions else None

    async def step(self, action: Any) -> StepResult:
        """Play the agent's action after those that it sent before, and return the result."""
        return await self._play(_Step(action, self._loop.create_future()))

    async def act(self, action: Any) -> ToolResult:
        """Play the action of an MCP client, and return what its model is shown.

        A call that is sent again after the client's timeout gets the result of the first.
        """
        now = self._loop.time()
        given_up = (each for each in self._tool_calls if each.given_up_at <= now)
        if call := next((each for each in given_up if each.action == action), None):
            self._episode.redrawn = True  # the agent may have acted on the timeout
        else:
            self._tool_calls = [each for each in self._tool_calls if not each.result.done()]
            call = _ToolCall(action, self._calls.spawn(self._act(action)), now + _RESENT_AFTER)
            self._tool_calls.append(call)
        try:
            result = await asyncio.shield(call.result)
        except asyncio.CancelledError:
            call.given_up_at = self._loop.time()
            self._episode.redrawn |= not self._context.done
            raise
        self._tool_calls = [each for each in self._tool_calls if each is not call]
        return result

    async def answer(self, call: ModelCall) -> Turn:
        """Return the model's reply to the agent. Raises `CallFailed` if there is none."""
        self._count_call()
        if self._ending:
            raise CallFailed(_OVER, 410)
        reply: asyncio.Future[Turn] = self._loop.create_future()
        self._replies.add(reply)
        self._restart_idle_timer()
        # In a task of its own, so that the reply is recorded even if the client hangs up.
        self._variables.run(self._calls.spawn, self._call_model(call, reply))
        try:
            return await reply
        except asyncio.CancelledError:
            # Clients give up on long replies most, so whatever comes next favours short ones.
            self._episode.redrawn |= not (self._ending or self._refusal)
            raise

    def note_refusal(self, failure: CallFailed) -> None:
        """Count a request that the proxy itself refused."""
        self._failure_for(failure)
        self._count_call()

    def note_stale_request(self) -> None:
        """Take note that some agent has called the address of an episode that had ended.

        The proxy cannot tell which. It is taken to be this one if it has no turn or no step.
        """
        if not (self._episode.turns and self._episode.steps):
            self._failure = self._failure or RolloutError(_STALE_CLIENT)

    async def _run(self, run: Callable[[AgentContext], Awaitable[Any]]) -> None:
        key, value, error = self._context.api_key, None, None
        try:
            value = await run(self._context)
        except Answered as end:
            value = end.answer
        except BaseException as raised:
            error = raised
        if self._ending:
            return
        self._has_ended_itself = True
        # It gave up on these calls, although the proxy has not yet seen it hang up.
        self._episode.redrawn |= bool(self._replies) and not (self._context.done or self._refusal)
        if value is not None:
            text = value if isinstance(value, str) else _as_json(value)
            self._episode.answer = mask_secrets(text, [key])
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # their variables hold the agent's sockets
            if key in "".join(traceback.format_exception(error)):  # its causes are logged too
                masked = RuntimeError(mask_secrets(describe(error), [key]))
                error = masked.with_traceback(error.__traceback__)
        self._close(self._ending_for(error))

    def _ending_for(self, error: BaseException | None) -> BaseException:
        """Return what ends the episode when the agent has raised this error, or has returned."""
        episode, spec = self._episode, self._env.spec
        if isinstance(error, CannotPlay):
            return error
        if isinstance(self._refusal, ContextFull) and (episode.steps or episode.turns):
            return self._forfeit("the model's context is full", **no_room().info)
        if self._refusal:
            return self._refusal
        if isinstance(error, InvalidAction):
            return self._forfeit(f"the agent gave no valid action: {error}")
        if error is not None:
            return error
        if spec.tools and not spec.other_actions and (episode.steps or episode.answer):
            return Answered(episode.answer or "", self._decision())
        when = "before the episode was done" if episode.steps else "without taking a step"
        return self._forfeit(f"the agent returned {when}")

    def _remedy_for_no_answer(self) -> str | None:
        """Return what would have let the agent answer, if its answer is unknown."""
        if self._has_ended_itself or self._failure:
            return None
        if isinstance(self._ending, PolicyTimeout):
            setting = how_to_set("agent_timeout", "agent_timeout=")
            return f"have it return sooner, or give it longer with {setting}"
        if not ended_by_env(self._episode):
            return None  # it was still playing at the job's limit, so it had no answer
        if isinstance(self._ending, EndEpisode):
            setting = how_to_set("episode_tokens", "episode_tokens=")
            return f"allow it more tokens, as with {setting}"
        return f"have it return within {MAX_CALLS_AFTER_THE_END} calls once the episode is done"

    def _forfeit(self, reason: str, **info: Any) -> EndEpisode:
        return EndEpisode(reason, self._decision(**info), self._options.forfeit_reward)

    def _decision(self, action: Any = None, **info: Any) -> Decision:
        """Return a decision with no turn, since we cannot know which reply the agent acted on."""
        price = self._options.forfeit_reward
        return Decision(action, reward_if_refused=price, info={"by_harness": True, **info})

    async def _act(self, action: Any) -> ToolResult:
        presenter, step = self._env.presenter, _Step(action, self._loop.create_future())
        try:
            result = await self._play(step)
            if isinstance(action, CallTool):
                text, images = presenter.show(result.observation)
            else:
                text, images = presenter.show_step(self._episode, step.number + 1)
        except UsageError as error:
            if isinstance(error, CannotPlay):
                self._close(error)
            return ToolResult(error.message, is_error=True)
        return ToolResult(f"{text}\n\nThe episode is over." if result.done else text, images)

    async def _play(self, step: _Step) -> StepResult:
        if self._refusal and not (self._context.done or isinstance(self._refusal, ContextFull)):
            self._close(self._refusal)  # the action is a fallback, and not the model's
        if self._context.done:
            await asyncio.sleep(0)  # or an agent that retries for ever would block the loop
            raise UsageError(f"{_OVER}, so no more steps can be taken")
        self._refusal = None
        self._queued.append(step)
        self._changed.set()
        self._restart_idle_timer()
        return await step.result

    async def _next_step(self) -> _Step:
        while not self._ending:
            if not self._queued:
                self._restart_idle_timer()
                await self._wait_for_change()
            elif not (step := self._queued.popleft()).result.cancelled():
                self._playing = step
                return step
        raise self._ending

    def _finish_step(self, *, is_last: bool) -> None:
        """Give the agent the result of the step that was played, if there was one."""
        step, self._playing, steps = self._playing, None, self._episode.steps
        if step and len(steps) > step.number:
            last = steps[step.number]
            is_cut = last.truncated or (is_last and not last.done)
            result = StepResult(last.observation, last.reward, is_last, last.metadata, is_cut)
            _settle(step.result, result)
            self._tries_left, self._calls_left = self._options.reprompts, MAX_CALLS_FOR_A_STEP
        elif step:  # a policy that wraps the harness dropped it
            _settle(step.result, InvalidAction("the action was not played"))
        if is_last:
            self._calls_left = MAX_CALLS_AFTER_THE_END
            self._take_no_more_steps()
            self._restart_idle_timer()

    def _count_call(self) -> None:
        self._calls_left -= 1
        if self._calls_left < 0:
            setting = how_to_set("episode_tokens", "episode_tokens=")
            self._close(
                RolloutError(
                    f"the agent called the model {MAX_CALLS_FOR_A_STEP:,} times without a step; "
                    f"if it needs more, bound its tokens instead ({setting})"
                )
            )

    async def _call_model(self, call: ModelCall, reply: asyncio.Future[Turn]) -> None:
        earlier_refusal = self._refusal
        try:
            async with self._gate.inside():
                turn = await self._answer(call)
        except Exception as error:
            _settle(reply, self._failure_for(error))
        else:
            self._refusal = None if self._refusal is earlier_refusal else self._refusal
            self._calls_left += bool(self._options.episode_tokens) and not self._context.done
            _settle(reply, turn)
        finally:
            self._replies.discard(reply)
            self._restart_idle_timer()

    def _failure_for(self, error: Exception) -> CallFailed:
        """Note what a call's error means for the episode, and return what the agent is told."""
        if isinstance(error, CallFailed):
            self._refusal = ProtocolError(f"the agent's request was refused: {error}")
            return error
        if isinstance(error, ContextFull):
            self._refusal = error
            return CallFailed(error.message, 400, CONTEXT_FULL)
        if isinstance(error, ProtocolError) and error.status in _REFUSED:
            self._refusal = error
            return CallFailed(error.message, error.status)
        if not isinstance(error, EndEpisode):
            self._failure = self._failure or error
        self._close(error)
        return CallFailed(_OVER, 410)

    def _restart_idle_timer(self) -> None:
        """Time the agent from now, unless it is waiting for a step or for the model."""
        if self._idle_timer:
            self._idle_timer.cancel()
        if not (self._ending or self._queued or self._playing or self._replies):
            seconds = self._options.agent_timeout
            if self._context.done and "agent_timeout" not in self._options.model_fields_set:
                seconds = SECONDS_AFTER_THE_END
            self._idle_timer = self._loop.call_later(seconds, self._time_out)

    def _time_out(self) -> None:
        seconds = self._options.agent_timeout
        setting = how_to_set("agent_timeout", "agent_timeout=")
        self._close(
            PolicyTimeout(
                f"the agent neither stepped nor called the model for {seconds:g} s; "
                f"if it is just slow, raise {setting}"
            )
        )

    async def _wait_for_change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _close(self, ending: BaseException) -> None:
        """Fail all that the agent waits for or asks for from now on. The first `ending` holds."""
        if self._ending:
            return
        self._ending = ending
        if isinstance(ending, CannotPlay):
            self._failure = ending
        self._take_no_more_steps()
        if self._playing:
            _settle(self._playing.result, UsageError(_OVER))
        for reply in self._replies:
            _settle(reply, CallFailed(_OVER, 410))
        self._restart_idle_timer()
        self._changed.set()

    def _take_no_more_steps(self) -> None:
        self._context.done = True
        while self._queued:
            _settle(self._queued.popleft().result, UsageError(f"{_OVER}, so it was not played"))


def _settle(future: asyncio.Future[Any], outcome: Any) -> None:
    """Give a future its result or its error, unless whoever waited for it has left."""
    with suppress(asyncio.InvalidStateError):
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)


def _as_json(value: Any) -> str:
    return json.dumps(to_json_value(value), ensure_ascii=False)
