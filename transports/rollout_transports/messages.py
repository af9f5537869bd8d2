"""The types of requests and replies, and their encoding as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from pydantic_core import from_json

from .errors import ProtocolError, how_to_set
from .json_values import strict_fallback
from .speedups import json_encoder

Kind: TypeAlias = Literal["reset", "step", "state", "mcp", "fork", "get", "files", "replay"]
"""The kind of a request. Only rollout's host answers `fork`, `get` and `files`.

`replay` is never sent: it asks the pool to rebuild an episode on a new link.
"""


@dataclass(slots=True)
class StepResult:
    """The env's answer to a reset or a step.

    Attributes:
        observation: What the env shows, as a dict or as the adapter's own type.
        reward: The reward, or `None` if the env gave none.
        done: Whether the episode has ended.
        metadata: Any other information that came with the reply.
        truncated: Whether the episode ended because the env cut it short, as at a time limit.
    """

    observation: Any
    reward: float | None = None
    done: bool = False
    metadata: dict[str, Any] = field(default_factory=dict)
    truncated: bool = False


Reply: TypeAlias = StepResult | dict[str, Any]
"""A `StepResult` answers a reset or a step, and a dict answers the other kinds."""


class Encoded(bytes):
    """The body of a request that is not JSON, which no adapter is to convert."""

    __slots__ = ()


@dataclass(frozen=True)
class Response:
    """An HTTP reply. The names in `headers` are in lower case."""

    status: int
    body: bytes
    headers: Mapping[str, str]
    cookies: Mapping[str, str]


# The standard encoder is strict: faster ones quietly turn sets, bytes and NaN into something else.
_to_json = json_encoder(strict_fallback)


def encode(payload: dict[str, Any]) -> bytes:
    """Return compact JSON. Raise TypeError, ValueError or RecursionError if there is none."""
    return "".join(_to_json(payload, 0)).encode()


def decode(raw: bytes) -> dict[str, Any]:
    """Parse one JSON object, or raise `ProtocolError`. Big integers stay exact."""
    try:
        message = from_json(raw)
    except ValueError as error:
        raise invalid_reply(f"is not JSON, or is nested over 200 deep ({error})") from None
    if type(message) is not dict:
        raise invalid_reply("is not a JSON object")
    return message


def decode_any(raw: bytes) -> Any:
    """Parse any JSON value, or raise `ProtocolError`."""
    try:
        return from_json(raw)
    except ValueError:
        return decode(raw)  # which raises the usual error


def invalid_reply(problem: str) -> ProtocolError:
    return ProtocolError(
        f"the reply {problem}; check that this is an OpenEnv server and that the adapter fits it"
    )


def reply_too_big(limit: int, endpoint: str | None = None) -> ProtocolError:
    setting = how_to_set("max_reply_bytes", "max_reply_bytes=")
    return ProtocolError(
        f"a reply is over {limit:,} bytes; raise the limit ({setting})", endpoint=endpoint
    )
