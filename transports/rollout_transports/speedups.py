"""The private names of other libraries that a session uses, each for a measured gain."""

import asyncio
from _json import encode_basestring_ascii, make_encoder
from collections.abc import Callable, Sequence
from typing import Any

# Masks a frame without building a `Frame`, whose generators would be the largest cost of a step.
from websockets.frames import apply_mask  # type: ignore[attr-defined]

__all__ = ["apply_mask", "json_encoder", "read_buffer", "share_tls_buffer"]


def json_encoder(default: Callable[[Any], Any]) -> Callable[[Any, int], Sequence[str]]:
    """The C core of `json.dumps`, which builds one for each call, at twice the cost of using it."""
    return make_encoder(None, default, encode_basestring_ascii, None, ":", ",", False, False, False)


def read_buffer() -> memoryview:
    """One for many connections. asyncio's TLS would replace a smaller one with its own."""
    return memoryview(bytearray(256 * 1024))


def share_tls_buffer(transport: asyncio.BaseTransport | None, buffer: memoryview) -> None:
    """asyncio gives each TLS connection 256 KiB to read into, and copies every read out at once."""
    tls = getattr(transport, "_ssl_protocol", None)
    if tls is not None and hasattr(tls, "_ssl_buffer_view"):
        tls._ssl_buffer = tls._ssl_buffer_view = buffer
