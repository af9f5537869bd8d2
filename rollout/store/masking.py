"""Masks secrets in stored settings, in a way that still lets a resume notice a change."""

import os
import zlib
from collections.abc import Mapping
from typing import Any

from rollout_transports.auth import is_secret, mask_secrets
from rollout_transports.redaction import (
    REDACTED,
    distinctive_secrets,
    holds_secret,
    known_secrets,
    remember,
    secrets_in,
)


def checksum(value: str) -> str:
    """Return a checksum that shows a change, but has too few bits to reveal the text."""
    return f"crc {zlib.crc32(os.fsencode(value)) & 0xFFFF:04x}"


def masked(value: Any, name: object = "") -> Any:
    """Return the setting with its secrets masked.

    A credential becomes `***`, and so may be replaced freely. A value that only might be one, such
    as a `stop_token`, keeps a checksum.
    """
    if isinstance(value, Mapping):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
    if not isinstance(value, str):
        return value
    remember(secrets := secrets_in(value, name))
    if holds_secret(name, "any text") or (secrets and name in ("token", "secret")):
        return REDACTED
    if is_secret(str(name), value) or holds_secret("key", value):
        return f"{REDACTED} ({checksum(value)})"
    return mask_secrets(value, distinctive_secrets(known_secrets()))


def was_redacted(value: Any, name: str) -> bool:
    """Return whether a secret was taken out of this stored value."""
    if isinstance(value, dict):
        return any(was_redacted(each, key) for key, each in value.items())
    return is_secret(name) and REDACTED in (value if isinstance(value, list) else [value])


def is_same_setting(stored: Any, now: Any, name: str = "") -> bool:
    """Compare a stored setting with a masked one, although it may have been masked differently."""
    if isinstance(stored, dict) and isinstance(now, dict) and stored.keys() == now.keys():
        return all(is_same_setting(stored[key], now[key], key) for key in now)
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return all(is_same_setting(*pair, name) for pair in zip(stored, now, strict=True))
    if not (isinstance(stored, str) and isinstance(now, str)):
        return bool(stored == now)
    if REDACTED in (stored, now) and stored.startswith(REDACTED) and is_secret(name):
        return True
    return stored in (now, f"{REDACTED} ({checksum(now)})") or masked(stored, name) == now
