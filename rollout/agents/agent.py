"""The agent shows a model the episode as a chat, and reads the action in its reply."""

from dataclasses import dataclass
from typing import Any, Protocol

from ..episodes.episode import Decision, EndEpisode, Episode, Turn, decision_at, produced_decision
from ..episodes.prefix import REPLAYED
from ..episodes.progress import keep_failed_try
from ..models.budget import ContextFull, token_counts
from ..options import ModelOptions
from .actions import ActionFormat
from .chat import ChatBuilder, ChatRequest, pending_tool_call
from .stored_chat import own_requests
from .turn import decision_of

OUT_OF_TOKENS = "budget"
"""The `finish_reason` of a turn that was cut by the episode's token budget."""
BUDGET_SPENT = "the token budget is spent"


class Model(Protocol):
    """Whatever answers an agent's chat."""

    async def reply(self, request: ChatRequest, budget: int | None) -> Turn:
        """Return the next turn. `budget` is the most tokens that the whole episode may use."""

    def preview(self, request: ChatRequest) -> dict[str, Any]:
        """Return what `reply` would send, without sending it."""

    def take_over(self, request: ChatRequest, turn: Turn) -> bool:
        """Return whether the model can go on from a stored reply to the request, and prepare it."""


@dataclass(frozen=True, eq=False)
class Agent:
    """A policy that asks a model, and forfeits the episode if no try gives a valid action."""

    model: Model
    chats: ChatBuilder
    actions: ActionFormat
    options: ModelOptions
    budget: int | None
    """The most tokens after the first prompt: `episode_tokens`, or else the trainer's own limit."""

    async def __call__(self, episode: Episode) -> Decision:
        actions, forfeit = self.actions, self.options.forfeit_reward
        if episode.turns and not self.chats.has_asked(episode):
            self._take_over(episode)
        if call := pending_tool_call(episode):
            return Decision(actions.from_call(call), reward_if_refused=forfeit)
        while True:
            turn = await self._take_turn(self.chats.next_request(episode))
            try:
                return decision_of(turn, actions.read(turn), forfeit)
            except ValueError as error:
                turn.error = str(getattr(error, "message", error))
            if not turn.tries_left:
                reason = f"the model gave no valid action{actions.hint(turn)}: {turn.error}"
                raise EndEpisode(reason, decision_of(turn), forfeit)
            await keep_failed_try()

    def preview(self, episode: Episode) -> dict[str, Any]:
        """Return the request for the episode's next action, without sending it."""
        return self.model.preview(self.chats.next_request(episode))

    def _take_over(self, episode: Episode) -> None:
        """Make replayed turns the agent's own, as far as it would have sent their requests."""
        for request, turn in own_requests(self.chats, episode):
            if not self.model.take_over(request, turn):
                return
            del turn.extra[REPLAYED]
            self._attach(request, turn)
            if produced_decision(turn, made := decision_at(episode, turn.step)) and made:
                made.prompt_ids = turn.prompt_ids  # one object, so that it is stored once

    def _attach(self, request: ChatRequest, turn: Turn) -> None:
        turn.messages = request.chat
        if self.budget:
            prompt, completion = token_counts(turn)
            request.chat.spent = request.tokens_spent(prompt) + completion

    async def _take_turn(self, request: ChatRequest) -> Turn:
        """Get one reply and add it to the episode. Raises `EndEpisode` at a limit on tokens."""
        episode, previous, options = request.episode, request.previous, self.options
        failed_try = previous if previous and previous.step == len(episode.steps) else None
        try:
            if self.budget and request.tokens_spent() >= self.budget:
                raise EndEpisode(BUDGET_SPENT)
            turn = await self.model.reply(request, self.budget)
        except ContextFull as error:
            if not (episode.steps or episode.turns):
                raise  # the first prompt is too long, which is not the model's fault
            reason = "the model's context is full"
            raise EndEpisode(reason, no_room(), options.forfeit_reward) from error
        except EndEpisode as end:
            # Both are forfeits, or a long enough reply would avoid the price of an invalid one.
            if failed_try:
                end.decision, end.reward = decision_of(failed_try), options.forfeit_reward
            elif not options.episode_tokens:  # the trainer's row is full
                end.decision = no_room()
            raise
        self._attach(request, turn)
        turn.step = len(episode.steps)
        turn.tries_left = failed_try.tries_left - 1 if failed_try else options.reprompts
        episode.turns.append(turn)
        episode.tools = self.actions.tools or episode.tools
        if turn.finish_reason == OUT_OF_TOKENS:
            turn.error = BUDGET_SPENT
            raise EndEpisode(turn.error, decision_of(turn), options.forfeit_reward)
        return turn


def no_room() -> Decision:
    """Return the last decision of an episode that forfeits because its context is full."""
    return Decision(None, info={"finish_reason": "context"})
