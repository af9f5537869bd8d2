"""Takes secrets out of errors and stored data, by their known values and by their names."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from .auth import blank_out, is_secret

REDACTED = "***"

_CREDENTIAL = re.compile(
    r"(api.?key|password|authorization|client.?secret|(access|api|auth|bearer|hf).?token)s?$", re.I
)
_IDENTIFIER = re.compile(r"^key$|answer|task|_(id|name|env)$", re.I)
_KEY = re.compile(r"(sk-|hf_)[\w-]+|(?![A-Za-z]+$|\d+$)[\w.~+/=-]{16,}", re.ASCII)
_UNLIKE_A_WORD = re.compile(r"(sk-|hf_)\S+|\S{16,}|(?=.*\d)(?=.*[A-Za-z])\S{6,}")
_NAMED = re.compile(r"""\b([\w-]{1,80})["']?\s*[=:]\s*(?=["']?(?:Basic )?([^\s"'=:,;&)}]+))""")
_UNNAMED = re.compile(r"""(?:\bBearer |://[^/:@\s]*:(?=[^/@\s]+@)|\b(?=sk-\S{12}))([^\s@'"]+)""")

_given = deque[str](maxlen=1000)  # bounded, since each task may have a key of its own


def holds_secret(name: object, value: object) -> bool:
    """Narrower than `is_secret`, so that a game's `secret` word or a `token` count stays data."""
    if not (isinstance(value, str) and value and is_secret(str(name), value)):
        return False
    is_a_login_url = is_secret("", value) and " " not in value
    if is_a_login_url or _CREDENTIAL.search(str(name)):
        return True
    key = _KEY.fullmatch(value)
    return bool(key and (key[1] or not _IDENTIFIER.search(str(name))))


def secrets_in(value: Any, name: object = "") -> set[str]:
    """The values that are secrets by their names, at any depth of a task or of settings."""
    if isinstance(value, Mapping):
        return {found for key, each in value.items() for found in secrets_in(each, key)}
    if isinstance(value, list | tuple):
        return {found for each in value for found in secrets_in(each, name)}
    return {value, *value.split()[-1:]} if holds_secret(name, value) else set()


def remember(secrets: Iterable[str]) -> None:
    """From now on, this process takes these values out of its errors and stored data."""
    _given.extend([each for each in secrets if each not in _given])


def remembered() -> set[str]:
    return set(_given)


def known_secrets() -> set[str]:
    """Those that were remembered, and the values of variables that are named like secrets."""
    return remembered() | {it.strip() for name, it in os.environ.items() if is_secret(name, it)}


def redacted_text(text: str) -> str:
    """For an error or a traceback, where it does no harm to take out too much."""
    named = [value for name, value in _NAMED.findall(text) if holds_secret(name, value)]
    return blank_out(text, known_secrets() | unlike_words([*named, *_UNNAMED.findall(text)]))


def unlike_words(secrets: Iterable[str]) -> set[str]:
    """Those that can be taken out of data. A password such as `postgres` is also a word."""
    return set(filter(_UNLIKE_A_WORD.fullmatch, secrets))


def redacted(value: Any, secrets: Iterable[str], *, by_name: bool = False, name: str = "") -> Any:
    """A copy of plain JSON without these values, and if `by_name`, without the `secrets_in` it."""
    if isinstance(value, dict):
        return {k: redacted(v, secrets, by_name=by_name, name=k) for k, v in value.items()}
    if isinstance(value, list):
        return [redacted(each, secrets, by_name=by_name, name=name) for each in value]
    if not isinstance(value, str):
        return value
    return REDACTED if by_name and holds_secret(name, value) else blank_out(value, secrets)
