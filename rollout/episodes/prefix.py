"""Replays a job's stored steps on a new session, so that its policy can go on from their end."""

import copy
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

from rollout_envs.adapters.adapter import Adapter, typed_action
from rollout_envs.adapters.tools import CallTool, is_tool_call
from rollout_transports.errors import EpisodeLost, RolloutError
from rollout_transports.json_values import to_json_value
from rollout_transports.messages import StepResult
from rollout_transports.redaction import distinctive_secrets, known_secrets, redacted, secrets_in

from ..pool.env_settings import EnvSettings
from ..pool.session import Session
from .blame import blame_for
from .episode import Decision, Episode, Step, continue_from
from .loop import REFUSED, REFUSED_ACTION, Env
from .rules import FINISHED, error_text
from .stored_replies import changed_fields, session_fields

REPLAYED = "replayed"
"""A key of `Turn.extra`, on a stored turn that no agent has yet taken as its own.

Its value is whether the env's replies had the stored values in their volatile fields too.
"""
_REPLY_FIELDS = ("observation", "reward", "done", "metadata")


class ReplayDiffered(EpisodeLost):
    """The env did not give a stored episode's replies again."""


def may_replay(settings: EnvSettings, prefix: Episode) -> bool:
    """Return whether the stored actions may be sent again, as they may after a link has dropped."""
    if settings.replays_exactly(prefix.task):
        return True
    actions = [step.action for step in prefix.steps]
    actions += [turn.extra.get(REFUSED_ACTION) for turn in prefix.turns]
    actions.append(prefix.last_decision and prefix.last_decision.action)
    return settings.replay and not any(map(is_tool_call, to_json_value(actions)))


class Replay:
    """Gives a new episode the env's live replies to a prefix, with the stored decisions and turns.

    If the prefix has finished, the episode ends as it did. If it has not, its `last_decision` is
    left for the episode loop to send.
    """

    def __init__(self, prefix: Episode, episode: Episode, adapter: Adapter) -> None:
        self._prefix, self._episode, self._adapter = prefix, episode, adapter
        self._is_identical = True

    async def run(self, env: Env, session: Session) -> None:
        """Replay on `env`, which uses `session`. Raises `ReplayDiffered`, or the env's error.

        The episode keeps its `first` only if it is still at its reset.
        """
        prefix, episode, began = self._prefix, self._episode, monotonic()
        episode.first = first = await env.reset(**episode.task)
        episode.replay = "other_start"
        self._check(0, prefix.first or first, first, session)
        episode.first, replies = None, []
        refused = defaultdict[int, list[Any]](list)
        for turn in prefix.turns:
            if REFUSED_ACTION in turn.extra:
                refused[turn.step].append(turn.extra[REFUSED_ACTION])
        if (last := prefix.last_decision) and _ended_with_refusal(prefix):
            refused[len(prefix.steps)].append(last.action)
        for number, step in enumerate([*prefix.steps, None], 1):
            for action in refused[number - 1]:
                await _send(env, number, action, was_refused=True)
            if step and (reply := await _send(env, number, step.action)):
                self._check(number, step, reply, session)
                replies.append(reply)
        self._hand_over(first, replies)
        episode.seconds = monotonic() - began

    def _check(
        self, number: int, stored: Step | StepResult, live: StepResult, session: Session
    ) -> None:
        names = (*_REPLY_FIELDS, "truncated") if number else _REPLY_FIELDS
        was, now = (to_json_value({n: getattr(it, n) for n in names}) for it in (stored, live))
        if was != now:
            given = secrets_in([self._episode.task, self._episode.meta])
            was, now = redacted([was, now], distinctive_secrets(known_secrets() | given))
            self._is_identical &= was == now
        volatile = [*self._adapter.volatile, *session_fields(session.channel.lease.wire)]
        for path, old, new in changed_fields(was, now, volatile):
            raise ReplayDiffered(
                f"the replay differed at step {number} in {path[:200]!r}, which was {old[:200]} "
                f"and is {new[:200]}; seed the env, or declare the field volatile if it is only a "
                "clock or an id",
                step=number,
                field=path,
                restartable=False,
            )

    def _hand_over(self, first: StepResult, replies: list[StepResult]) -> None:
        prefix, episode = self._prefix, self._episode
        continue_from(prefix, episode, 0)
        is_chat = any(not turn.by_harness for turn in prefix.turns)
        for step, reply in zip(prefix.steps, replies, strict=True):
            action = self._action(step.action, is_chat)
            fields = reply.observation, reply.reward, reply.done, reply.metadata
            episode.steps.append(
                Step(action, *fields, _with_action(step.decision, action), reply.truncated)
            )
        if last := prefix.last_decision:
            episode.last_decision = _with_action(last, self._action(last.action, is_chat))
        for turn in prefix.turns:
            # Several jobs may share a prefix, and an agent changes the turns that it takes.
            own = replace(turn, extra=turn.extra | {REPLAYED: self._is_identical})
            episode.turns.append(own)
        episode.first, episode.replay = first, "same"
        if prefix.outcome in FINISHED:
            episode.outcome, episode.error = prefix.outcome, prefix.error
            episode.answer, episode.bonus = prefix.answer, prefix.bonus

    def _action(self, stored: Any, is_chat: bool) -> Any:
        """Return a copy of a stored action, in the type that an agent gives it."""
        action = copy.deepcopy(stored)
        if not (is_chat and type(action) is dict):
            return action
        with suppress(ValueError):
            if action.get("type") == "call_tool":
                return CallTool.model_validate(action)
            return typed_action(self._adapter, action)
        return action


async def _send(
    env: Env, number: int, action: Any, *, was_refused: bool = False
) -> StepResult | None:
    """Send a stored action, and return its reply, or `None` if the env refuses it as before."""
    try:
        reply = await env.step(action)
    except RolloutError as error:
        if (blame := blame_for(error)) is None or blame.outcome == "lost":
            raise
        if was_refused and blame.refused:
            return None
        what = f"the stored action now fails: {error_text(error)}"
    else:
        if not was_refused:
            return reply
        what = "the env took an action that it had refused"
    message = f"the replay differed at step {number}, where {what}"
    raise ReplayDiffered(message, step=number, restartable=False)


def _ended_with_refusal(episode: Episode) -> bool:
    was_sent = episode.last_decision is not None and episode.last_decision.action is not None
    return was_sent and episode.outcome in FINISHED and REFUSED in str(episode.error)


def _with_action(decision: Decision | None, action: Any) -> Decision | None:
    return decision and replace(decision, action=action, info=copy.copy(decision.info))
