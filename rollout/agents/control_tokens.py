"""Tokenises a rendered chat so that only its template can write a control token."""

import re
from collections.abc import Collection
from typing import Any

_BREAK = "\ufdd0"  # a noncharacter, at which tokenising starts anew
_IS_A_TAG = re.compile(r"<\|.*|.*(think|tool).*[>\]]", re.IGNORECASE)


class ControlTokens:
    """A tokenizer's control tokens, and the escaping that keeps an env's text from spelling one.

    They are its special tokens, and the added ones that the template uses or that look like tags.
    """

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._tokenizer = tokenizer
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1
            and (token.special or token.content in template or _IS_A_TAG.fullmatch(token.content))
        }
        added = tokenizer.added_tokens_decoder
        self.special = {text for text, number in self.ids.items() if added[number].special}
        self._control_ids = frozenset(self.ids.values()) - {tokenizer.unk_token_id}
        self.pattern = re.compile(_any_of(self.ids))
        self._starts = re.compile(f"(?=({self.pattern.pattern})).", re.DOTALL)

    def escape(self, value: Any, keep: Collection[str] = ()) -> Any:
        """Return a copy with a break inside each control token in its strings, but for `keep`."""
        if isinstance(value, dict):
            return {self.escape(key): self.escape(each, keep) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(each, keep) for each in value]
        if not isinstance(value, str):
            return value
        text = value.replace(_BREAK, "\ufffd")
        return self._starts.sub(lambda it: it[0] + _BREAK * (it[1] not in keep), text)

    def encode(self, rendered: str) -> list[int]:
        """Return the ids of a rendered chat. No token spans a break that `escape` put in."""
        return [number for piece in rendered.split(_BREAK) for number in self._encode(piece)]

    def _encode(self, piece: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(piece, add_special_tokens=False)
        if sum(map(self._control_ids.__contains__, ids)) <= len(self.pattern.findall(piece)):
            return ids
        # The normaliser made a control token out of look-alikes, so encode each character alone.
        parts = re.findall(f"{self.pattern.pattern}|.", piece, re.DOTALL)
        return [n for each in parts for n in self._tokenizer.encode(each, add_special_tokens=False)]


def _any_of(words: Collection[str]) -> str:
    """Return a regex for any of the words, as a prefix tree since there may be a thousand."""
    if not words:
        return "(?!)"
    after: dict[str, list[str]] = {}
    for word in filter(None, words):
        after.setdefault(word[0], []).append(word[1:])
    branches = [re.escape(first) + _any_of(rests) for first, rests in after.items()]
    branches += [""] * ("" in words)
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
