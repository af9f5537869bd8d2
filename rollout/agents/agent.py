"""The agent shows a model the episode as a chat, and reads the action in its reply."""

from typing import Any, Protocol

from ..episodes.episode import Decision, EndEpisode, Episode, Turn
from ..models.budget import ContextFull, sizes_of
from .actions import Actions
from .chat import Chat, Chats, Opening, Request, waiting_call
from .options import AgentOptions
from .turn import decision_of

OUT_OF_TOKENS = "budget"
"""The `finish_reason` of a turn that the episode's budget cut."""


class Model(Protocol):
    async def reply(self, request: Request, budget: int | None) -> Turn:
        """`budget` is the whole episode's."""

    def preview(self, request: Request) -> dict[str, Any]:
        """What it would send."""


def out_of_tokens() -> EndEpisode:
    return EndEpisode("the token budget is spent")


def spent_before(request: Request, prompt: int | None = None) -> int:
    """The episode's tokens after its first prompt, with the env's in a `prompt` of that size."""
    if (previous := request.latest) is None:
        return 0
    assert isinstance(previous.messages, Chat)
    grown = 0 if prompt is None else prompt - sum(sizes_of(previous))
    return previous.messages.spent + max(grown, 0)


class Agent:
    """A policy. When its tries give no valid action, it ends the episode with the forfeit."""

    def __init__(
        self, model: Model, prompt: Opening, actions: Actions, options: AgentOptions
    ) -> None:
        self._model, self._actions, self._options = model, actions, options
        self._chats = Chats(prompt, actions.adapter, options)

    async def __call__(self, episode: Episode) -> Decision:
        actions, forfeit = self._actions, self._options.forfeit_reward
        if call := waiting_call(episode):
            return Decision(actions.of_call(call), reward_if_refused=forfeit)
        while True:
            turn = await self._take_turn(self._chats.next(episode))
            try:
                return decision_of(turn, actions.read(turn), forfeit)
            except ValueError as error:
                turn.error = str(getattr(error, "message", error))
            if not turn.tries_left:
                reason = f"the model gave no valid action{actions.hint(turn)}: {turn.error}"
                raise EndEpisode(reason, decision_of(turn), forfeit)

    def preview(self, episode: Episode) -> dict[str, Any]:
        return self._model.preview(self._chats.next(episode))

    async def _take_turn(self, request: Request) -> Turn:
        episode, previous, options = request.episode, request.previous, self._options
        is_a_retry = previous is not None and previous.step == len(episode.steps)
        try:
            if (budget := options.episode_tokens) and spent_before(request) >= budget:
                raise out_of_tokens()
            turn = await self._model.reply(request, budget)
        except ContextFull as error:
            if not (episode.steps or episode.turns):
                raise  # the model never had its turn
            full = Decision(None, info={"finish_reason": "context"})
            raise EndEpisode("the model's context is full", full, options.forfeit_reward) from error
        except EndEpisode as end:
            if is_a_retry and previous:  # or a slip would cost nothing, if only it were long enough
                end.decision, end.reward = decision_of(previous), options.forfeit_reward
            raise
        turn.messages, turn.step = request.chat, len(episode.steps)
        turn.tries_left = previous.tries_left - 1 if is_a_retry and previous else options.reprompts
        episode.turns.append(turn)
        episode.tools = self._actions.tools or episode.tools
        if budget:
            prompt, completion = sizes_of(turn)
            request.chat.spent = spent_before(request, prompt) + completion
        if turn.finish_reason == OUT_OF_TOKENS:
            turn.error = "the token budget is spent"
            raise EndEpisode(turn.error, decision_of(turn), options.forfeit_reward)
        return turn
