"""Which headers are secrets, and where the ones in the environment may go."""

import os
import re
from collections.abc import Mapping

from pydantic import SecretStr

from .errors import UsageError

_SECRET_NAME = re.compile("auth|token|key|secret|cookie|pass|credential|signature", re.IGNORECASE)
_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_VALUE = re.compile(r"[\t\x20-\x7e]*")


def split_headers(headers: Mapping[str, str | SecretStr]) -> tuple[dict[str, str], set[str]]:
    """The headers as they are sent, and the values among them that are secrets."""
    plain: dict[str, str] = {}
    secrets: set[str] = set()
    for name, given in headers.items():
        # Neither message quotes its input: a misplaced secret could be in it.
        if not _NAME.fullmatch(name):
            raise UsageError("a header's name has a space or a colon; give name and value apart")
        value = (given.get_secret_value() if isinstance(given, SecretStr) else str(given)).strip()
        if not _VALUE.fullmatch(value):
            raise UsageError(f"the {name} header has a line break or non-ASCII text; remove it")
        plain[name] = value
        if value and (isinstance(given, SecretStr) or _SECRET_NAME.search(name)):
            secrets |= {value, value.split()[-1]}
    return plain, secrets


def modal_headers() -> dict[str, str]:
    """Modal's proxy credentials from the environment: both, or none."""
    key, secret = os.environ.get("MODAL_PROXY_KEY"), os.environ.get("MODAL_PROXY_SECRET")
    return {"Modal-Key": key, "Modal-Secret": secret} if key and secret else {}
