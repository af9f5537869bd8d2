"""A chat as token ids, by the model's own chat template, and its reply as text."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from rollout_envs.adapters.model_text import THINKING
from rollout_transports.errors import UsageError, describe

from ..episodes.episode import Turn
from ..episodes.policy import CannotPlay
from . import reply_formats
from .chat import Message, Messages
from .control_tokens import ControlTokens
from .reply_formats import CALL_TAGS, HARMONY_TAGS, Reader

_PLAIN = "{{ bos_token or '' }}{% for each in messages %}{{ each.content }}\n{% endfor %}"
_MARK = "MARK"
_ASKED: Message = {"role": "user", "content": "."}
_SAID: Message = {"role": "assistant", "content": _MARK}
_REASONED: Message = {**_SAID, "reasoning_content": "So.", "thinking": "So."}
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>")
_THINKING_TAGS = frozenset({*THINKING, *THINKING.values()}) - {"<|end|>"}


class ChatTokens:
    """`eos_ids` end a turn too, and `options` go to the template. Set `tools` if it has calls."""

    def __init__(
        self, processor: Any, eos_ids: Collection[int], options: Mapping[str, Any] | None
    ) -> None:
        self._tokenizer = getattr(processor, "tokenizer", processor)
        template = processor.chat_template or _PLAIN
        self._options = {"chat_template": template, **(options or {})}
        self._control = ControlTokens(self._tokenizer, str(template))
        self.tools: Sequence[dict[str, Any]] = ()
        opening, exchange = self._render([_ASKED]), self._render([_ASKED, _SAID, _ASKED])
        if _MARK not in exchange:
            raise UsageError("the chat template drops the assistant's turns; use one that has them")
        last = self._render([_ASKED, _REASONED], add_generation_prompt=False)
        self._closer, final = self._closer_in(exchange), self._closer_in(last)
        # gpt-oss closes its last turn with <|return|>, and past turns with <|end|>.
        self._final_closer = final if final != self._closer else None
        self._is_harmony = "<|channel|>final" in exchange
        self._thinks_first = next((tag for tag in THINKING if opening.rstrip().endswith(tag)), None)
        self._call_closer = self._closer
        self._call_reader = self._find_call_reader()
        self._closers = self._ids_of([self._closer, self._call_closer, "<|eom_id|>"])
        # What stands between two turns ends one, unless the template also writes it within one.
        between = exchange.rpartition(_MARK)[2].partition(_ASKED["content"])[0]
        within = last[len(commonprefix([opening, last])) :].rpartition(_MARK)[0]
        find = self._control.pattern.findall
        ends = self._closers | self._ids_of([final, *find(between), *_ENDS_OF_TEXT])
        ends -= self._ids_of(find(within))
        self.stop_ids = sorted(ends | {each for each in eos_ids if each is not None})
        """The tokens that end the model's turn, or that begin the user's."""

    @property
    def has_tool_calls(self) -> bool:
        """Whether the template writes them in a form that we can read."""
        return self._call_reader is not None

    def text(self, messages: Sequence[Message]) -> str:
        """Only `encode` may tokenise it."""
        return self._render(messages, self.tools)

    def encode(self, text: str) -> list[int]:
        return self._control.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def encode_after_a_turn(self, text: str) -> list[int]:
        """Some tokenizers put a space before whatever they take for the start of a text."""
        anchor = self._closer or _MARK
        return self.encode(anchor + text)[len(self.encode(anchor)) if self._closer is None else 1 :]

    def joined(self, written: Sequence[int], added: Messages) -> list[int]:
        """The model's turn as it wrote it, and all that the template puts before its next.

        `added` is that turn's message and those after it. Only they are rendered.
        """
        said, *rest = added
        calls = [with_arguments(each, {"a": _MARK}) for each in said.get("tool_calls", ())]
        probe = {**_SAID, "content": "", "tool_calls": calls} if calls else _SAID
        text, closer = (
            self._render([_ASKED, probe, *rest]),
            self._call_closer if calls else self._closer,
        )
        tail = text.split(_MARK, max(len(calls), 1))[-1]
        if closer is None:
            return [*written, *self.encode_after_a_turn(tail)]
        ours, kept = self._control.ids[closer], list(written)
        if kept and kept[-1] in self._ids_of([self._final_closer]):
            kept.pop()
        kept += [] if kept and kept[-1] in self._closers else [ours]
        return kept + self.encode_after_a_turn(tail.partition(closer)[2])

    def read(self, ids: Sequence[int], *, constrained: bool = False) -> Turn:
        """The text, reasoning and tool calls in what the model wrote."""
        text = self.decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)
        if self._is_harmony and "<|message|>" in text:
            return reply_formats.harmony(self._without_control(text, HARMONY_TAGS))
        text = self._without_control(text, (*_THINKING_TAGS, *CALL_TAGS))
        answers_at_once = constrained and text.lstrip().startswith("{")
        if self._thinks_first and not answers_at_once and THINKING[self._thinks_first] not in text:
            text = self._thinks_first + text
        is_read = self.tools and self._call_reader and not self._is_harmony
        return self._call_reader(text) if is_read and self._call_reader else Turn(text=text)

    def _closer_in(self, text: str) -> str | None:
        """The control token that follows the assistant's words in a rendered chat."""
        found = self._control.pattern.match(text.rpartition(_MARK)[2].lstrip())
        return found[0] if found else None

    def _ids_of(self, tokens: Collection[str | None]) -> set[int]:
        return {self._control.ids[each] for each in tokens if each in self._control.ids}

    def _without_control(self, text: str, but: Collection[str]) -> str:
        special = self._control.special
        return self._control.pattern.sub(
            lambda it: it[0] * (it[0] in but or it[0] not in special), text
        )

    def _render(self, messages: Sequence[Message], tools: Sequence[Any] = (), **more: Any) -> str:
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    list(map(self._for_template, messages)),
                    tools=self._control.escape(tools) or None,
                    tokenize=False,
                    **({"add_generation_prompt": True} | self._options | more),
                )
            )
        except Exception as error:  # a template may raise anything
            raise CannotPlay(
                f"the chat template refused the chat ({describe(error):.300}); if it has no system "
                "role, set --system-role user (system_role=)"
            ) from error

    def _for_template(self, message: Message) -> Message:
        if calls := message.get("tool_calls"):
            message = {**message, "tool_calls": [with_arguments(each) for each in calls]}
        # A template must see the model's own tags, to strip its thinking.
        escaped: Message = self._control.escape(
            message, _THINKING_TAGS if message["role"] == "assistant" else ()
        )
        return escaped

    def _find_call_reader(self) -> Reader | None:
        """The one that reads back a call as the template writes it."""
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": "f", "arguments": '{"a": 1}'},
        }
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        with suppress(CannotPlay):
            before = self._render([_ASKED], add_generation_prompt=False)
            text = self._render([_ASKED, called], add_generation_prompt=False).removeprefix(before)
            *_, last = [None, *self._control.pattern.finditer(text)]
            if last is not None:
                header = self._render([_ASKED]).removeprefix(before)
                turn = text[: last.start()].removeprefix(header)
                for reader in reply_formats.harmony, reply_formats.tagged, reply_formats.bare:
                    if [each["function"] for each in reader(turn).tool_calls] == [call["function"]]:
                        self._call_closer = last[0]
                        return reader
        return None


def with_arguments(call: dict[str, Any], arguments: Any = None) -> dict[str, Any]:
    """Templates take them as an object."""
    function = call["function"]
    arguments = arguments or function["arguments"] or {}
    parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
    return {**call, "function": {**function, "arguments": parsed}}
