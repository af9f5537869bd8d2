"""A conversation kept as token ids. What the model wrote is never tokenised again."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from rollout_transports.errors import UsageError

from ..episodes.episode import EndEpisode
from .chat import Chat, Messages
from .turn import Turn

Generate = Callable[[list[int]], Awaitable[Turn]]
"""Returns the tokens of one turn, which has no text yet."""

_PLAIN = "{{ bos_token or '' }}{% for each in messages %}{{ each.content }}\n{% endfor %}"
_MARK = "MARK"


class ChatTokens:
    """The tokens that a chat template puts around the model's turns."""

    def __init__(
        self, processor: Any, eos_ids: Collection[int], options: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer = tokenizer = getattr(processor, "tokenizer", processor)
        self._eos_ids = eos_ids
        self._options = {
            "chat_template": processor.chat_template or _PLAIN,
            "add_generation_prompt": True,
            **(options or {}),
        }
        text = tokenizer.apply_chat_template(self._exchange("."), tokenize=False, **self._options)
        if _MARK not in text:
            raise UsageError("the chat template drops the assistant's turns; use one that has them")
        before = text[: text.rindex(_MARK) + len(_MARK)]
        self._cut = len(tokenizer.encode(before, add_special_tokens=False))

    def encode(self, messages: Messages) -> list[int]:
        # Sanitised, so that an env's text which spells a control token stays text.
        options = {"sanitize_control_tokens": True, "return_dict": False, **self._options}
        return list(self._tokenizer.apply_chat_template(messages, **options))

    def decode(self, ids: list[int]) -> str:
        body = ids[:-1] if ids and ids[-1] in self._eos_ids else ids
        return str(self._tokenizer.decode(body, skip_special_tokens=True))

    def reply(self, text: str, after: list[int]) -> list[int]:
        """What comes between the model's turn `after` and its next one, if the env says `text`."""
        ids = self.encode(self._exchange(text))[self._cut :]
        if after and after[-1] in self._eos_ids:  # the model has closed its turn itself
            for position, token in enumerate(ids):
                if token in self._eos_ids:
                    return ids[position + 1 :]
                if self._tokenizer.decode([token]).strip():
                    break
        return ids

    @staticmethod
    def _exchange(text: str) -> Messages:
        turns = [("user", "."), ("assistant", _MARK), ("user", text)]
        return [{"role": role, "content": content} for role, content in turns]


@dataclass(frozen=True)
class TokenModel:
    """`max_tokens` bounds everything after the first prompt, the env's tokens too."""

    tokens: ChatTokens
    generate: Generate
    max_tokens: int | None

    async def reply(self, chat: Chat) -> Turn:
        context, used = self._context(chat)
        room = None if self.max_tokens is None else self.max_tokens - used
        if room is not None and room <= 0:
            raise EndEpisode("the token budget is spent")
        turn = await self.generate(context)
        written = list(turn.completion_ids or ())
        turn.prompt_ids, turn.completion_ids = context, written[:room]
        turn.logprobs = None if turn.logprobs is None else turn.logprobs[:room]
        turn.text = self.tokens.decode(written[:room])
        if room is not None and len(written) > room:
            raise EndEpisode("the token budget is spent", turn.decision())
        return turn

    def _context(self, chat: Chat) -> tuple[list[int], int]:
        """The prompt of the next turn, and how much of it counts against the budget."""
        if not (steps := chat.episode.steps):
            return self.tokens.encode(chat.opening()), 0
        first, last = steps[0].decision, steps[-1].decision
        assert first and first.prompt_ids and last and last.prompt_ids
        written = list(last.completion_ids or ())
        context = [*last.prompt_ids, *written, *self.tokens.reply(chat.latest(), written)]
        return context, len(context) - len(first.prompt_ids)
