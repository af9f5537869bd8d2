"""A conversation kept as token ids. What the model wrote is never tokenised again."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from rollout_envs.adapter import Adapter
from rollout_transports.errors import InvalidAction, UsageError

from ...episodes.episode import Decision, EndEpisode, Episode
from .prompts import Messages, Prompt, opening

Generate = Callable[[list[int]], Awaitable[Decision]]
"""Returns the tokens of one turn, as a `Decision` that has no action yet."""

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


class ChatPolicy:
    """Shows a model the adapter's text and plays its reply. `prompts` is keyed by `task_index`.

    `max_tokens` bounds everything after the first prompt, the env's tokens too.
    """

    def __init__(
        self,
        tokens: ChatTokens,
        generate: Generate,
        adapter: Adapter,
        *,
        instructions: str,
        max_tokens: int | None,
    ) -> None:
        self.prompts: dict[int, Prompt] = {}
        self._tokens = tokens
        self._generate = generate
        self._adapter = adapter
        self._instructions = instructions
        self._max_tokens = max_tokens

    async def __call__(self, episode: Episode) -> Decision:
        context, used = self._context(episode)
        room = None if self._max_tokens is None else self._max_tokens - used
        if room is not None and room <= 0:
            raise EndEpisode("the token budget is spent")
        turn = await self._generate(context)
        written = list(turn.completion_ids or ())
        turn.prompt_ids, turn.completion_ids = context, written[:room]
        turn.logprobs = None if turn.logprobs is None else turn.logprobs[:room]
        turn.info["text"] = text = self._tokens.decode(written[:room])
        if room is not None and len(written) > room:
            raise EndEpisode("the token budget is spent", turn)
        turn.reward_if_refused = 0.0
        try:
            turn.action = self._adapter.parse(text)
        except InvalidAction as error:
            raise EndEpisode(error.message, turn) from error
        return turn

    def _context(self, episode: Episode) -> tuple[list[int], int]:
        """The prompt of the next turn, and how much of it counts against the budget."""
        text = self._adapter.render(episode.observation)
        if not episode.steps:
            messages = opening(self.prompts[episode.task_index], self._instructions, text)
            return self._tokens.encode(messages), 0
        first, last = episode.steps[0].decision, episode.steps[-1].decision
        assert first and first.prompt_ids and last and last.prompt_ids
        written = list(last.completion_ids or ())
        context = [*last.prompt_ids, *written, *self._tokens.reply(text, written)]
        return context, len(context) - len(first.prompt_ids)
