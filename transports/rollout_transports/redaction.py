"""Removes secrets from errors and stored data, finding them by value and by the field's name."""

import os
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

from .auth import is_secret, mask_secrets

REDACTED = "***"

_CREDENTIAL_NAME = re.compile(
    r"(api.?key|password|authorization|client.?secret|(access|api|auth|bearer|hf).?token)s?$", re.I
)
_IDENTIFIER_NAME = re.compile(r"^key$|answer|task|_(id|name|env)$", re.I)
_LOOKS_LIKE_KEY = re.compile(r"(sk-|hf_)[\w-]+|(?![A-Za-z]+$|\d+$)[\w.~+/=-]{16,}", re.ASCII)
_DISTINCTIVE = re.compile(r"(sk-|hf_)\S+|\S{16,}|(?=.*\d)(?=.*[A-Za-z])\S{6,}")
_NAME_AND_VALUE = re.compile(
    r"""\b([\w-]{1,80})["']?\s*[=:]\s*(?=["']?(?:Basic )?([^\s"'=:,;&)}]+))"""
)
_BARE_CREDENTIAL = re.compile(
    r"""(?:\bBearer |://[^/:@\s]*:(?=[^/@\s]+@)|\b(?=sk-\S{12}))([^\s@'"]+)"""
)

_registered = deque[str](maxlen=1000)  # bounded, since each task may have a key of its own


def holds_secret(name: object, value: object) -> bool:
    """Return whether a field holds a credential.

    This is narrower than `is_secret`, so that a game's `secret` word or a `token` count is kept.
    """
    if not (isinstance(value, str) and value and is_secret(str(name), value)):
        return False
    is_a_login_url = is_secret("", value) and " " not in value
    if is_a_login_url or _CREDENTIAL_NAME.search(str(name)):
        return True
    key = _LOOKS_LIKE_KEY.fullmatch(value)
    return bool(key and (key[1] or not _IDENTIFIER_NAME.search(str(name))))


def secrets_in(value: Any, name: object = "") -> set[str]:
    """Return the credentials in a task or in settings, at any depth."""
    if isinstance(value, Mapping):
        return {found for key, each in value.items() for found in secrets_in(each, key)}
    if isinstance(value, list | tuple):
        return {found for each in value for found in secrets_in(each, name)}
    return {value, *value.split()[-1:]} if holds_secret(name, value) else set()


def remember(secrets: Iterable[str]) -> None:
    """Register `secrets`, so that this process removes them from its errors and stored data."""
    _registered.extend([each for each in secrets if each not in _registered])


def remembered() -> set[str]:
    return set(_registered)


def known_secrets() -> set[str]:
    """Return the registered secrets, and the values of variables that are named like secrets."""
    return remembered() | {it.strip() for name, it in os.environ.items() if is_secret(name, it)}


def redacted_text(text: str) -> str:
    """Remove all that may be a secret from an error or a traceback, even if that is too much."""
    named = [value for name, value in _NAME_AND_VALUE.findall(text) if holds_secret(name, value)]
    return mask_secrets(
        text, known_secrets() | distinctive_secrets([*named, *_BARE_CREDENTIAL.findall(text)])
    )


def secret_arguments(words: Sequence[str]) -> dict[str, str]:
    """Return each secret in arguments like `--api-key VALUE` and `TOKEN=VALUE`, and its name."""
    # One word may hold a whole command, as it does after `sh -c`.
    inner = [part.strip("\"';") for word in words for part in word.split()]
    pairs = [*pairwise(words), *pairwise(inner)]
    apart = [(flag, value) for flag, value in pairs if re.fullmatch(r"-[\w-]+", flag)]
    split = (word.partition("=") for word in [*words, *inner])
    joined = [(name, value.strip("\"'")) for name, _, value in split if " " not in name]
    return {value: name for name, value in apart + joined if value and is_secret(name, value)}


def masked_command(words: Sequence[str]) -> list[str]:
    """Return a command's words without their secrets, and `remember` those."""
    secrets = secret_arguments(words)
    credentials = {each for word in words for each in _BARE_CREDENTIAL.findall(word)}
    remember(distinctive_secrets([*secrets, *credentials]))
    for secret in sorted([*secrets, *credentials], key=len, reverse=True):
        alone = re.compile(rf"(?<![\w./-]){re.escape(secret)}(?![\w./-])")
        words = [alone.sub(REDACTED, word) for word in words]
    return list(map(redacted_text, words))


def distinctive_secrets(secrets: Iterable[str]) -> set[str]:
    """Return the secrets that are safe to remove from data. `postgres`, say, is also a word."""
    return set(filter(_DISTINCTIVE.fullmatch, secrets))


def redacted(value: Any, secrets: Iterable[str], *, by_name: bool = False, name: str = "") -> Any:
    """Return a copy of plain JSON without `secrets`, and with `by_name` without any credential."""
    if isinstance(value, dict):
        return {k: redacted(v, secrets, by_name=by_name, name=k) for k, v in value.items()}
    if isinstance(value, list):
        return [redacted(each, secrets, by_name=by_name, name=name) for each in value]
    if not isinstance(value, str):
        return value
    return REDACTED if by_name and holds_secret(name, value) else mask_secrets(value, secrets)
