"""Recognises secrets by their names, and reads Hugging Face's and Modal's credentials."""

import os
import re
from collections.abc import Iterable, Mapping

from pydantic import SecretStr

from .address import Address
from .errors import UsageError

_WORD = re.compile("[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = re.compile(
    r"(auth|authori[sz]ation|authentication|token|(api|auth|access|hf) tokens|signature"
    r"|(key|secret|cookie|credential|password)s?|passwd|passphrase|passcode)\b"
    r"|(?<!by)pass$| (pat|pwd|jwt|dsn|protection bypass)$"
)
_PATH_SUFFIXES = (" path", " file", " dir")
_BOOLEANS = ("0", "1", "true", "false")
_URL_WITH_PASSWORD = re.compile(r"://[^/:@\s]*:[^/@\s]+@")
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_MAX_TOKEN_LENGTH = 10_000
_MIN_SECRET_LENGTH = 6  # blanking out anything shorter would garble ordinary words


def is_secret(name: str, value: str | SecretStr = "") -> bool:
    """Return whether a header, variable or argument is named like a secret, or holds one."""
    if isinstance(value, SecretStr) or _URL_WITH_PASSWORD.search(str(value)):
        return True
    words = " ".join(_WORD.findall(str(name))).lower()
    is_a_setting = words.endswith(_PATH_SUFFIXES) or str(value).lower() in _BOOLEANS
    return not is_a_setting and bool(_SECRET_WORDS.search(words))


def reveal(value: str | SecretStr) -> str:
    return value.get_secret_value() if isinstance(value, SecretStr) else str(value)


def mask_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replace each of the `secrets` in `text` with asterisks, unless it is very short."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return text


def split_headers(headers: Mapping[str, str | SecretStr]) -> tuple[dict[str, str], set[str]]:
    """Return the headers as plain text, and the secrets among them. Raise `UsageError` if bad."""
    plain: dict[str, str] = {}
    secrets: set[str] = set()
    for name, given in headers.items():
        # Neither message quotes its input: a misplaced secret could be in it.
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise UsageError("a header's name has a space or a colon; give name and value apart")
        if given is None:  # what os.environ.get gives for an unset variable
            raise UsageError(f"the {name} header is None; give it a value or leave it out")
        value = reveal(given).strip()
        if not _HEADER_VALUE.fullmatch(value):
            raise UsageError(f"the {name} header has a line break or non-ASCII text; remove it")
        plain[name] = value
        if value and is_secret(name, given):
            secrets |= {value, value.split()[-1]}
    return plain, secrets


def is_hugging_face(address: Address) -> bool:
    """Return whether the address is Hugging Face's over TLS, so that `HF_TOKEN` may go there."""
    is_hub_host = address.host in ("huggingface.co", "hf.co") or address.is_space
    return is_hub_host and address.tls


def hub_token() -> str:
    """Return `HF_TOKEN`, or else the token that `hf auth login` saved, or else ""."""
    get = os.environ.get
    if token := get("HF_TOKEN", "").strip():
        return token
    if get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper() in ("1", "ON", "YES", "TRUE"):
        return ""
    home = get("HF_HOME") or os.path.join(get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    path = os.path.expandvars(get("HF_TOKEN_PATH") or os.path.join(home, "token"))
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            return file.read(_MAX_TOKEN_LENGTH).strip()
    except (OSError, ValueError):
        return ""


def modal_headers(*, required: bool = False) -> dict[str, str]:
    """Return Modal's key and secret from the environment as headers: both, or neither."""
    key, secret = os.environ.get("MODAL_PROXY_KEY"), os.environ.get("MODAL_PROXY_SECRET")
    if required and not (key and secret):
        raise UsageError("Modal auth needs MODAL_PROXY_KEY and MODAL_PROXY_SECRET; set both")
    return {"Modal-Key": key, "Modal-Secret": secret} if key and secret else {}
