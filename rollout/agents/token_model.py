"""A model that is sent token ids. While the chat only grows, what it wrote is kept as it came."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, cast

from ..episodes.episode import Episode, Turn
from ..models.budget import ContextFull
from .agent import OUT_OF_TOKENS, out_of_tokens, spent_before
from .chat import Chat, Request
from .chat_tokens import ChatTokens
from .prompt_ids import PromptIds

RECLOSED = "reclosed"
"""In a turn's `extra`: whether the template has another token for its last."""


class Sampler(Protocol):
    async def context_size(self) -> float:
        """The most tokens that a prompt and its completion may have."""

    async def generate(
        self, prompt: list[int], room: float, episode: Episode, stop_ids: Sequence[int]
    ) -> Turn:
        """The tokens of one turn, with no text yet. Any past `room` or a stop id are dropped."""


@dataclass(frozen=True)
class TokenModel:
    tokens: ChatTokens
    sampler: Sampler
    strips_thinking: bool = False
    constrained: bool = False
    """Whether a schema holds its replies, which may leave it no way to close its reasoning."""

    async def reply(self, request: Request, budget: int | None) -> Turn:
        prompt = self._context(request)
        left = budget - spent_before(request, len(prompt)) if budget else math.inf
        if left <= 0:
            raise out_of_tokens()
        size = await self.sampler.context_size()
        if (room := min(left, size - len(prompt))) <= 0:
            raise ContextFull(
                f"the chat has {len(prompt):,} tokens, and the model's context holds {size:,}; use "
                "a longer context, a shorter prompt or history="
            )
        stop_ids = self.tokens.stop_ids
        drawn = await self.sampler.generate(prompt.tolist(), room, request.episode, stop_ids)
        written = list(drawn.completion_ids or ())
        # A sampler that ignores the stop ids goes on to write the env's turn.
        end = next((at for at, each in enumerate(written, 1) if each in stop_ids), math.inf)
        kept = int(min(room, end, len(written)))
        turn = self.tokens.read(written[:kept], constrained=self.constrained)
        turn.prompt_ids, turn.completion_ids = prompt, written[:kept]
        turn.logprobs = None if drawn.logprobs is None else drawn.logprobs[:kept]
        turn.usage, turn.policy_version = drawn.usage, drawn.policy_version
        turn.extra |= drawn.extra
        is_cut = len(written) > room or (len(written) == room and not drawn.finish_reason)
        turn.finish_reason = "stop" if kept == end else "length" if is_cut else drawn.finish_reason
        if turn.finish_reason == "length" and kept >= left:
            turn.finish_reason = OUT_OF_TOKENS
        return turn

    def preview(self, request: Request) -> dict[str, Any]:
        prompt = self._context(request).tolist()
        return {"prompt": prompt, "text": self.tokens.decode(prompt)}

    def _context(self, request: Request) -> PromptIds:
        tokens, previous = self.tokens, request.previous
        if previous is None or request.added is None:
            return PromptIds(tokens.encode(tokens.text(request.chat)))
        assert isinstance(previous.prompt_ids, PromptIds) and previous.completion_ids is not None
        before, written = previous.prompt_ids, previous.completion_ids
        if not self.strips_thinking:
            joined = tokens.joined(written, request.added)
            previous.extra[RECLOSED] = joined[: len(written)] != written
            return before.followed_by(joined)
        text = tokens.text(request.chat)
        request.chat.text, earlier = text, cast(Chat, previous.messages)
        known = (earlier.text or tokens.text(earlier)) + tokens.decode(written)
        earlier.text = None  # or each turn would hold the whole chat's
        if text.startswith(known):
            return before.followed_by([*written, *tokens.encode_after_a_turn(text[len(known) :])])
        return PromptIds(tokens.encode(text))
