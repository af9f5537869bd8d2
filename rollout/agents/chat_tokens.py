"""Renders a chat to token ids with the model's own chat template, and reads its replies."""

import copy
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from os.path import commonprefix
from typing import Any, Self

from rollout_envs.adapters.model_text import THINKING
from rollout_transports.errors import UsageError, describe

from ..episodes.episode import Turn
from ..episodes.policy import CannotPlay
from ..models.completion import read_body
from .chat import Message, Messages
from .control_tokens import ControlTokens
from .images import ImageTokens
from .reply_formats import CALL_TAGS, HARMONY_TAGS, READERS, Reader, read_harmony

_NO_TEMPLATE = "{{ bos_token or '' }}{% for each in messages %}{{ each.content }}\n{% endfor %}"
_MARK = "MARK"  # stands for the assistant's words in the sample chats below
_QUESTION: Message = {"role": "user", "content": "."}
_REPLY: Message = {"role": "assistant", "content": _MARK}
_REASONED_REPLY: Message = {**_REPLY, "reasoning_content": "So.", "thinking": "So."}
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
_THINKING_TAGS = frozenset({*THINKING, *THINKING.values()}) - {"<|end|>"}


class TemplateRefused(CannotPlay):
    """The chat template raised an error, which is this one's cause."""


class NotByTheModel(Message):
    """An assistant's message that someone else wrote, so that even its thinking tags are text."""


class ChatTokenizer:
    """Converts between chats and token ids, for any chat template.

    It learns how the template closes a turn and writes a tool call by rendering sample chats.
    `eos_ids` are further tokens that end a turn, and `options` are passed to the template.
    """

    images: ImageTokens | None = None
    """How images stand among the tokens. A trainer that can take them sets it."""

    def __init__(
        self, processor: Any, eos_ids: Collection[int], options: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        template = processor.chat_template or _NO_TEMPLATE
        self.options = {"chat_template": template, **(options or {})}
        self._control = ControlTokens(self._tokenizer, str(template))
        self._tools: Sequence[dict[str, Any]] = ()
        opening, exchange = self._render([_QUESTION]), self._render([_QUESTION, _REPLY, _QUESTION])
        if _MARK not in exchange:
            raise UsageError("the chat template drops the assistant's turns; use one that has them")
        last = self._render([_QUESTION, _REASONED_REPLY], add_generation_prompt=False)
        self._closer, final = self._closer_in(exchange), self._closer_in(last)
        # gpt-oss closes its last turn with <|return|>, and past turns with <|end|>.
        self._final_closer = final if final != self._closer else None
        self._is_harmony = "<|channel|>final" in exchange
        self._opened_thinking_tag = next(
            (tag for tag in THINKING if opening.rstrip().endswith(tag)), None
        )
        self._call_closer, self._sample_call = self._closer, ""
        self._call_reader = self._find_call_reader()
        self._closers = self._ids_of([self._closer, self._call_closer, "<|eom_id|>"])
        # What stands between two turns ends one, unless the template also writes it within one.
        between = exchange.rpartition(_MARK)[2].partition(_QUESTION["content"])[0]
        within = last[len(commonprefix([opening, last])) :].rpartition(_MARK)[0]
        find = self._control.pattern.findall
        ends = self._closers | self._ids_of([final, *find(between), *_ENDS_OF_TEXT])
        ends -= self._ids_of(find(within))
        self.stop_ids = sorted(ends | {each for each in eos_ids if each is not None})
        """The tokens that end the model's turn, or that begin the user's."""

    @property
    def reads_tool_calls(self) -> bool:
        """Whether the template writes tool calls in a format that `read` knows."""
        return self._call_reader is not None

    def call_opening(self, name: str | None) -> list[int]:
        """Return the ids with which a reply begins to call this tool, or any. Empty if unknown."""
        before, _, after = self._sample_call.partition(_MARK)
        if name is None:
            return self.encode_mid_chat(before)
        named = before + self._control.escape(name) + after.partition("{")[0].rstrip()
        return self.encode_mid_chat(named) if before else []

    def with_tools(self, tools: Sequence[dict[str, Any]]) -> Self:
        """Return a tokenizer that lists these tools in each prompt, and reads calls of them."""
        if not (tools or self._tools):
            return self
        copied = copy.copy(self)
        copied._tools = tools
        return copied

    def render(self, messages: Sequence[Message]) -> str:
        """Return the prompt as text. It holds escapes, so only `encode` may tokenise it."""
        return self._render(messages, self._tools)

    def encode(self, text: str) -> list[int]:
        return self._control.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode_mid_chat(self, text: str) -> list[int]:
        """Encode text that follows a turn, without the space that some tokenizers put first."""
        anchor = self._closer or _MARK
        return self.encode(anchor + text)[len(self.encode(anchor)) if self._closer is None else 1 :]

    def extend(self, written: Sequence[int], added: Messages) -> list[int]:
        """Return the ids that a model has `written`, and then those up to its next turn.

        `added` is the written turn's message and the messages after it. Only they are rendered.
        """
        reply, *rest = added
        calls = [with_parsed_arguments(each, {"a": _MARK}) for each in reply.get("tool_calls", ())]
        probe = {**_REPLY, "content": "", "tool_calls": calls} if calls else _REPLY
        text = self._render([_QUESTION, probe, *rest])
        closer = self._call_closer if calls else self._closer
        tail = text.split(_MARK, max(len(calls), 1))[-1]
        if closer is None:
            return [*written, *self.encode_mid_chat(tail)]
        ours, kept = self._control.ids[closer], list(written)
        if kept and kept[-1] in self._ids_of([self._final_closer]):
            kept.pop()
        kept += [] if kept and kept[-1] in self._closers else [ours]
        return kept + self.encode_mid_chat(tail.partition(closer)[2])

    def read(
        self, ids: Sequence[int], *, constrained: bool = False, stop: str | None = None
    ) -> Turn:
        """Return the text, reasoning and tool calls in the ids that a model wrote, up to `stop`.

        A reply that was `constrained` by a schema may have had no way to close its reasoning.
        """
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        text = text.partition(stop)[0] if stop else text
        if self._is_harmony and "<|message|>" in text:
            return read_harmony(self._without_control(text, HARMONY_TAGS))
        text = self._without_control(text, (*_THINKING_TAGS, *CALL_TAGS))
        answers_at_once = constrained and text.lstrip().startswith("{")
        if (
            self._opened_thinking_tag
            and not answers_at_once
            and THINKING[self._opened_thinking_tag] not in text
        ):
            text = self._opened_thinking_tag + text
        if self._tools and self._call_reader and not self._is_harmony:
            return self._call_reader(text)
        return Turn(text=text)

    def _closer_in(self, text: str) -> str | None:
        """Return the control token that follows the assistant's words in a rendered chat."""
        found = self._control.pattern.match(text.rpartition(_MARK)[2].lstrip())
        return found[0] if found else None

    def _ids_of(self, tokens: Collection[str | None]) -> set[int]:
        return {self._control.ids[each] for each in tokens if each in self._control.ids}

    def _without_control(self, text: str, keep: Collection[str]) -> str:
        """Remove the special tokens from a text, apart from those to `keep`."""
        special = self._control.special
        return self._control.pattern.sub(
            lambda it: it[0] * (it[0] in keep or it[0] not in special), text
        )

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] = (), **more: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(self._for_template, messages)),
                    tools=self._control.escape(tools) or None,
                    tokenize=False,
                    **({"add_generation_prompt": True} | self.options | more),
                )
            )
        except Exception as error:  # a template may raise anything
            raise TemplateRefused(
                f"the chat template refused the chat ({describe(error):.300}); if it has no system "
                "role, set --system-role user (system_role=)"
            ) from error

    def _for_template(self, message: Message) -> Message:
        """Return the message with its calls' arguments parsed, and its control tokens escaped."""
        escaped: Message = self._control.escape(message)
        if calls := message.get("tool_calls"):
            escaped["tool_calls"] = self._control.escape(list(map(with_parsed_arguments, calls)))
        if message["role"] == "assistant" and not isinstance(message, NotByTheModel):
            # A template must see the model's own tags, to strip its thinking.
            escaped["content"] = self._control.escape(message["content"], _THINKING_TAGS)
        return escaped

    def _find_call_reader(self) -> Reader | None:
        """Return the reader that can read back a sample call as the template writes it."""
        function = {"name": _MARK, "arguments": '{"a": 1}'}
        call = {"id": "a" * 9, "type": "function", "function": function}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(CannotPlay):
            before = self._render([_QUESTION], add_generation_prompt=False)
            text = self._render([_QUESTION, called], add_generation_prompt=False).removeprefix(
                before
            )
            *_, last = [None, *self._control.pattern.finditer(text)]
            if last is not None:
                header = self._render([_QUESTION]).removeprefix(before)
                turn = text[: last.start()].removeprefix(header)
                for reader in READERS:
                    if [each["function"] for each in reader(turn).tool_calls] == [function]:
                        self._call_closer = last[0]
                        self._sample_call = turn if text.startswith(header) else ""
                        return reader
        return None


def with_parsed_arguments(call: dict[str, Any], arguments: Any = None) -> dict[str, Any]:
    """Return a tool call with its arguments, or those given, as the object that templates take."""
    function = call["function"]
    arguments = arguments or function["arguments"] or {}
    if isinstance(arguments, str):
        arguments = read_body(arguments.encode(errors="replace"))
    return {**call, "function": {**function, "arguments": arguments}}


def load_tokenizer(given: Any) -> Any:
    """Return a transformers tokenizer, given one or its name or folder. This may block."""
    if isinstance(given, str | os.PathLike):
        return _load_by_name(os.fspath(given))
    if not hasattr(given, "apply_chat_template"):
        raise UsageError("tokenizer is a model's name, its folder, or a transformers tokenizer")
    return given


@lru_cache(maxsize=4)
def _load_by_name(name: str) -> Any:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise UsageError(
            "a tokenizer needs transformers; in the clone, run pip install '.[tokens]'"
        ) from None
    try:
        return AutoTokenizer.from_pretrained(name)
    except Exception as error:  # the library raises many kinds
        raise UsageError(
            f"cannot load the tokenizer {name} ({describe(error):.300}); check its name or folder"
        ) from None
