"""The episode loop: a policy against anything that has `reset` and `step`."""

import copy
import math
import traceback
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

from rollout_transports.events import log
from rollout_transports.messages import StepResult
from rollout_transports.redaction import redacted_text

from .blame import blame_for
from .episode import (
    Answered,
    Decision,
    EndEpisode,
    Episode,
    Outcome,
    Policy,
    Step,
    produced_decision,
)
from .fork_choice import EpisodeForks, Forkable, ForkChoice
from .policy import as_async, as_episode_error
from .progress import Keeper, keeping, next_keeper
from .rules import FINISHED, Rules

REFUSED = "the env refused the action"
REFUSED_ACTION = "refused_action"
"""A key of `Turn.extra`: the turn's action, if the env refused it and the model tried again."""
_IMMUTABLE = frozenset({str, int, float, bool, type(None)})


class Env(Protocol):
    """What an episode is played on: a pool's session, or a bare link in a load test or a check."""

    async def reset(self, /, **arguments: Any) -> StepResult: ...

    async def step(self, action: Any) -> StepResult: ...


class EpisodeLoop:
    """Plays episodes with one policy under one set of rules."""

    def __init__(self, policy: Policy, rules: Rules) -> None:
        self._policy = as_async(policy, rules.policy_timeout)
        self._rules = rules
        self._traceback = FirstTraceback()
        self._fork_choice = rules.tree and ForkChoice(rules.tree)

    async def play(self, env: Env, episode: Episode) -> None:
        """Play the episode and set its outcome. Raise only an error that would fail every one."""
        started = monotonic()
        try:
            episode.outcome = await self.take_turns(env, episode)
        except Exception as error:
            if (blame := blame_for(error)) is None:
                raise
            episode.outcome, episode.error = blame.outcome, error
        episode.seconds += monotonic() - started
        self._rules.charge(episode)
        if self._fork_choice and episode.outcome in FINISHED:
            self._fork_choice.note_length(len(episode.steps))

    async def take_turns(self, env: Env, episode: Episode, *, strict: bool = False) -> Outcome:
        """Reset, step until the end, and return the outcome. The env's errors are raised.

        An episode that has begun goes on from its last step, where `env` must stand already.
        If it has a `last_decision`, that is sent before the policy is asked.
        With `strict`, a refused action is raised too, and does not count as a forfeit.
        """
        outcome: Outcome | None = None
        try:
            if keeper := next_keeper.get():
                with keeping(keeper, episode):
                    outcome = await self._take_turns(env, episode, strict, keeper)
            else:
                outcome = await self._take_turns(env, episode, strict, None)
        finally:
            if on_end := episode.on_end:
                episode.on_end = episode.on_refusal = None
                episode.clock.switch("policy")
                outcome = await on_end(outcome)
            episode.clock.switch("env")
        assert outcome is not None
        return outcome

    async def _take_turns(
        self, env: Env, episode: Episode, strict: bool, keeper: Keeper | None
    ) -> Outcome:
        switch = episode.clock.switch
        switch("env")
        episode.first = episode.first or await env.reset(**episode.task)
        steps, max_steps = episode.steps, self._rules.max_steps or math.inf
        reply: Step | StepResult = steps[-1] if steps else episode.first
        forks, decided = None, episode.last_decision
        episode.last_decision = None
        if self._fork_choice and isinstance(env, Forkable):
            forks = EpisodeForks(self._fork_choice, env, episode)
        while not reply.done:
            if len(steps) >= max_steps:
                return "truncated"
            if forks:
                await forks.before_turn()
            if keeper and not decided and keeper.note(episode):
                await keeper.save()
            switch("policy")
            try:
                choice, decided = decided or await self._policy(episode), None
                decision = choice if isinstance(choice, Decision) else None
                action = _snapshot(decision.action if decision else choice)
            except Answered as end:
                episode.last_decision, episode.answer = end.decision, end.answer
                return "done"
            except EndEpisode as end:
                episode.last_decision, episode.error = end.decision, end
                return "truncated"
            except BaseException as error:
                episode.error = as_episode_error(error)
                self._traceback.show(episode.error)
                return "policy_error"
            switch("env")
            if keeper and keeper.note(episode, _with_action(decision, action)):
                await keeper.save()
            if forks:
                await forks.after_turn(decision)
            try:
                reply = await env.step(action)
            except Exception as error:
                episode.last_decision = last = decision or Decision(action)
                if strict or not self._rules.forfeits(error, episode):
                    raise
                if _tries_again(episode, error):
                    episode.last_decision = None
                    continue
                reason = f"{REFUSED}: {error}"
                episode.error = EndEpisode(reason, last, last.reward_if_refused)
                return "truncated"
            fields = reply.observation, reply.reward, reply.done, reply.metadata
            steps.append(Step(action, *fields, decision, reply.truncated))
        return "truncated" if reply.truncated else "done"


def _with_action(decision: Decision | None, action: Any) -> Decision:
    """Return the decision with the copy of its action, which its policy cannot change."""
    return replace(decision, action=action) if decision else Decision(action)


def _tries_again(episode: Episode, error: Exception) -> bool:
    """Tell the policy that the env refused its last action, and return whether it may try again."""
    if episode.on_refusal:
        return episode.on_refusal(error)
    if not (episode.turns and produced_decision(turn := episode.turns[-1], episode.last_decision)):
        return False
    turn.error = f"{REFUSED}: {getattr(error, 'message', error)}"
    if turn.tries_left and episode.last_decision:
        turn.extra[REFUSED_ACTION] = episode.last_decision.action  # it may have changed the env
    return turn.tries_left > 0


class FirstTraceback:
    """Logs the traceback of a policy's first error. The later ones are nearly always the same."""

    _shown = False

    def show(self, error: BaseException | str) -> None:
        if not self._shown:
            self._shown = True
            log().info("policy_raised", traceback=traceback_of(error))


def traceback_of(error: BaseException | str) -> str:
    text = error if isinstance(error, str) else "".join(traceback.format_exception(error))
    return redacted_text(text)


def _snapshot(action: Any) -> Any:
    """Copy the action, since a policy may reuse the same dict for its next turn."""
    flat = type(action) is dict and _IMMUTABLE.issuperset(map(type, action.values()))
    return action.copy() if flat else copy.deepcopy(action)
