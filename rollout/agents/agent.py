"""The agent shows a model the episode as a chat, and reads the action in its reply."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rollout_envs.adapter import Adapter
from rollout_envs.tools import CallTool
from rollout_transports.errors import ProtocolError

from ..episodes.episode import Decision, EndEpisode, Episode
from .chat import Chat, Messages
from .turn import Turn


class Model(Protocol):
    async def reply(self, chat: Chat) -> Turn: ...


class ContextFull(ProtocolError):
    """The conversation has outgrown the model's context."""


@dataclass(frozen=True)
class Agent:
    """A policy. A turn with no valid action ends the episode, and `forfeit` joins its rewards."""

    model: Model
    adapter: Adapter
    prompt: Callable[[Episode], Messages]
    forfeit: float = 0.0

    async def __call__(self, episode: Episode) -> Decision:
        chat = Chat(episode, self.adapter, self.prompt(episode))
        if call := chat.waiting_call():
            return Decision(CallTool.from_openai(call), reward_if_refused=self.forfeit)
        try:
            turn = await self.model.reply(chat)
        except ContextFull as error:
            if not episode.steps:
                raise  # the model never had its turn
            full = Decision(None, info={"finish_reason": "context"})
            raise EndEpisode("the model's context is full", full, self.forfeit) from error
        try:
            calls = [CallTool.from_openai(call) for call in turn.tool_calls]
            return turn.decision(calls[0] if calls else self.adapter.parse(turn.text), self.forfeit)
        except ValueError as error:  # what any parser raises for text that it cannot read
            cut = " (it was cut at max_tokens)" * (turn.finish_reason == "length")
            reason = f"the model gave no valid action{cut}: {getattr(error, 'message', error)}"
            raise EndEpisode(reason, turn.decision(), self.forfeit) from None
