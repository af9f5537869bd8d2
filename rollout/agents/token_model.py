"""A model that is sent token ids. The ids that it wrote are kept, and never tokenised again."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, Protocol, cast

from rollout_envs.adapters.schemas import Schema

from ..episodes.episode import EndEpisode, Episode, Turn, add_counts
from ..models.budget import ContextFull
from ..models.completion import STOP_SEQUENCE
from ..options import ModelOptions
from .agent import BUDGET_SPENT, OUT_OF_TOKENS
from .chat import Asked, Chat, ChatRequest
from .chat_tokens import ChatTokenizer
from .images import image_urls

END_TOKEN_REPLACED = "end_token_replaced"
"""A key of `Turn.extra`: whether later prompts close the turn with another token than it did."""


@dataclass(frozen=True, slots=True)
class SampleRequest:
    """What a `Sampler` needs to generate one turn."""

    episode: Episode
    prompt: list[int]
    max_tokens: float
    stop_ids: Sequence[int]
    schema: Schema | None
    """The JSON schema that the reply must fit, under `structured`."""
    images: Sequence[str] = ()
    """The data URL of each image that the prompt has placeholders for, in order."""
    starts_row: bool = False
    """Whether the turn begins a training row, since it is not the next of any earlier one."""
    asked: Asked = field(default_factory=Asked)
    """What a harness's agent asked for. A trainer keeps to its own sampling."""


class Sampler(Protocol):
    """Generates tokens for a `TokenModel`. It is a model server, or a trainer."""

    async def context_size(self) -> float:
        """Return the most tokens that a prompt and its completion may have together."""

    async def generate(self, request: SampleRequest) -> Turn:
        """Return a turn with only its tokens. The caller drops any past the limit or a stop id."""


class PromptIds(Sequence[int]):
    """A turn's prompt, as a prefix of one list that all the turns of an episode share.

    It reads, compares and adds as a list does. A list for each turn would take quadratic memory.
    """

    __slots__ = ("_ids", "_length")

    def __init__(self, ids: list[int]) -> None:
        self._ids, self._length = ids, len(ids)

    def followed_by(self, more: Sequence[int]) -> "PromptIds":
        """Return a longer prompt, which shares this one's list unless another already does."""
        ids = self._ids if self._length == len(self._ids) else self.tolist()
        ids += more
        return PromptIds(ids)

    def tolist(self) -> list[int]:
        return self._ids[: self._length]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.tolist()[index]
        return self._ids[range(self._length)[index]]

    def __iter__(self) -> Iterator[int]:
        return islice(self._ids, self._length)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PromptIds) and self.tolist() == list(other)

    def __add__(self, other: Sequence[int]) -> list[int]:
        return [*self, *other]

    def __radd__(self, other: Sequence[int]) -> list[int]:
        return [*other, *self]

    def __repr__(self) -> str:
        return repr(self.tolist())


@dataclass(frozen=True)
class TokenModel:
    """A `Model` that renders the chat template itself, and has a `Sampler` generate the tokens."""

    tokenizer: ChatTokenizer
    sampler: Sampler
    options: ModelOptions
    schema: Schema | None
    prefill: Sequence[int] = ()
    """The ids that begin the reply. They count as prompt, since the model did not pick them."""

    async def reply(self, request: ChatRequest, budget: int | None) -> Turn:
        prompt, options, stop_ids = self._prompt(request), self.options, self.tokenizer.stop_ids
        prompt, asked = prompt.followed_by(self.prefill), request.asked
        layout, images = self.tokenizer.images, list[str]()
        if layout:
            images = image_urls(request.chat)
            prompt = PromptIds(layout.expand(prompt, images))
        left = budget - request.tokens_spent(len(prompt)) if budget else math.inf
        if left <= 0:
            raise EndEpisode(BUDGET_SPENT)
        size = min(await self.sampler.context_size(), options.context_tokens or math.inf)
        most = min(options.max_tokens or math.inf, asked.max_tokens or math.inf)
        if (limit := min(left, size - len(prompt), most)) <= 0:
            raise ContextFull(
                f"the chat has {len(prompt):,} tokens, and the model's context holds {size:,}; use "
                "a longer context, a shorter prompt or history="
            )
        ids = prompt.tolist()
        starts_row = asked.branches or not _extends(ids, request.previous)
        sampled = await self.sampler.generate(
            SampleRequest(
                request.episode, ids, limit, stop_ids, self.schema, images, starts_row, asked
            )
        )
        written = list(sampled.completion_ids or ())
        if sampled.usage is None:  # a server counts its own, and a trainer does not
            add_counts(request.episode.usage, {"prompt": len(ids), "completion": len(written)})
        # A sampler that ignores the stop ids goes on to write the env's turn.
        end = next((at for at, each in enumerate(written, 1) if each in stop_ids), math.inf)
        kept = int(min(limit, end, len(written)))
        text_ids = written[: kept - (kept == end)]
        if found := self._first_stop(text_ids, asked.fields.get("stop") or ()):
            kept = end = found[0]
        if layout:
            layout.check_reply(written[:kept])
        stop, constrained = found and found[1], options.structured or bool(self.schema)
        reply = [*self.prefill, *written[:kept]]
        turn = self.tokenizer.read(reply, constrained=constrained, stop=stop)
        turn.prompt_ids, turn.completion_ids = prompt, written[:kept]
        turn.logprobs = None if sampled.logprobs is None else sampled.logprobs[:kept]
        turn.usage, turn.policy_version = sampled.usage, sampled.policy_version
        turn.extra |= sampled.extra | ({STOP_SEQUENCE: stop} if stop else {})
        reason = sampled.finish_reason
        is_cut = len(written) > limit or (len(written) == limit and not reason)
        turn.finish_reason = "stop" if kept == end else "length" if is_cut else reason
        if turn.finish_reason == "length" and kept >= left:
            turn.finish_reason = OUT_OF_TOKENS
        return turn

    def preview(self, request: ChatRequest) -> dict[str, Any]:
        prompt = self._prompt(request).tolist()
        return {"prompt": prompt, "text": self.tokenizer.decode(prompt)}

    def take_over(self, request: ChatRequest, turn: Turn) -> bool:
        if turn.completion_ids is None:
            return False
        prompt = self._prompt(request).followed_by(self.prefill)
        if layout := self.tokenizer.images:
            prompt = PromptIds(layout.expand(prompt, image_urls(request.chat)))
        if prompt != turn.prompt_ids:  # another tokenizer made them
            return False
        if not isinstance(turn.prompt_ids, PromptIds):
            turn.prompt_ids = prompt
        return True

    def _first_stop(self, written: list[int], stops: Sequence[str]) -> tuple[int, str] | None:
        """Return the first of the stop strings in a reply, after how many tokens it is complete."""

        def stop_within(count: int) -> str:
            text = self.tokenizer.decode(written[:count])
            return min((each for each in stops if each in text), key=text.find, default="")

        if not (stops and stop_within(len(written))):
            return None
        count = bisect_left(range(len(written)), True, key=lambda it: bool(stop_within(it)))
        return count, stop_within(count)

    def _prompt(self, request: ChatRequest) -> PromptIds:
        """Return the chat's ids. They extend the previous turn's wherever the chat only grew."""
        tokenizer, previous = self.tokenizer, request.previous
        if previous is None or request.added is None:
            return PromptIds(tokenizer.encode(tokenizer.render(request.chat)))
        assert isinstance(previous.prompt_ids, PromptIds) and previous.completion_ids is not None
        before, written = previous.prompt_ids, previous.completion_ids
        if self.options.thinking == "keep":
            extension = tokenizer.extend(written, request.added)
            previous.extra[END_TOKEN_REPLACED] = extension[: len(written)] != written
            return before.followed_by(extension)
        text = request.chat.text = tokenizer.render(request.chat)
        earlier = cast(Chat, previous.messages)
        known = (earlier.text or tokenizer.render(earlier)) + tokenizer.decode(written)
        earlier.text = None  # or each turn would keep the whole chat's text
        if text.startswith(known):
            return before.followed_by([*written, *tokenizer.encode_mid_chat(text[len(known) :])])
        return PromptIds(tokenizer.encode(text))


def _extends(prompt: list[int], turn: Turn | None) -> bool:
    """Return whether the prompt begins with the turn's prompt and completion."""
    known = [*(turn.prompt_ids or ()), *(turn.completion_ids or ())] if turn else None
    return known is not None and prompt[: len(known)] == known
