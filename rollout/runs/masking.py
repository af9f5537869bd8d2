"""Settings as they may be stored: a resume must notice a change, and no secret may be kept."""

import os
import re
import zlib
from collections.abc import Mapping
from typing import Any

from rollout_transports.auth import is_secret

_CREDENTIAL = re.compile(
    r"(.*[_.-])?(api_?key|secret|password|authorization|(access|api|auth|bearer|hf)_token)"
    r"|(.*\.)?token",
    re.IGNORECASE,
)


def is_credential(name: object) -> bool:
    return _CREDENTIAL.fullmatch(str(name)) is not None


def checksum(value: str) -> str:
    return f"crc {zlib.crc32(os.fsencode(value)) & 0xFFFF:04x}"


def masked(value: Any, name: object = "") -> Any:
    """A credential may be replaced freely. What only might be one, like `stop_token`, may not."""
    if isinstance(value, Mapping):
        return {key: masked(item, key) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [masked(item, name) for item in value]
    if isinstance(value, str) and is_secret(str(name), ""):
        return "***" if is_credential(name) else f"*** ({checksum(value)})"
    return value
