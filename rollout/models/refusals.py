"""Turns a model server's refusal into the error that says what to do about it."""

from contextlib import suppress
from typing import Any

from rollout_transports.endpoint import Endpoint, redact
from rollout_transports.errors import AuthFailed, ConnectFailed, ProtocolError, RolloutError
from rollout_transports.failures import rejected, seconds_in
from rollout_transports.messages import Response

from ..episodes.policy import CannotPlay
from .budget import ContextFull
from .completion import read_body
from .providers import means_a_full_context, remedy_for

RATE_LIMITED = (402, 429)
BUSY = (*RATE_LIMITED, 503)
"""The statuses of a server that is full."""


def rejection(endpoint: Endpoint, status: int, response: Response) -> RolloutError:
    """Return the error for a status. Its class decides whether the request is retried."""
    if 300 <= status < 400:
        return rejected(endpoint, status, response.headers)
    error = _refusal(endpoint, status, response)
    error.endpoint, error.status = endpoint.url, status
    return error


def _refusal(endpoint: Endpoint, status: int, response: Response) -> RolloutError:
    details, words = _error_details(response), message_in(endpoint, response)
    said = f"the model server answered HTTP {status} ({words})"
    pause, codes = _retry_after(response), (details.get("code"), details.get("type"))
    if (status == 402 and pause is None) or "insufficient_quota" in codes:
        return CannotPlay(f"{said}; its quota is spent, so add credit and run it again")
    if status == 403 and details.get("metadata"):  # OpenRouter's moderation or guardrails
        return ProtocolError(f"{said}; the provider will not take this chat")
    if status in (401, 403):
        return AuthFailed(
            f"{said}; name the variable that holds its key with --api-key-env (api_key_env=), "
            "and any header that it goes in with --api-key-header. Unless it is named, "
            "OPENAI_API_KEY is sent only to OpenAI and to OPENAI_BASE_URL"
        )
    if status != 429 and means_a_full_context(details):
        return ContextFull(f"{said}; use a longer context, fewer steps or a lower max_tokens")
    if status in (402, 408, 429) or status >= 500:
        advice = "lower concurrency" if status in RATE_LIMITED else "check its log"
        return ConnectFailed(f"{said}; {advice}", retry_after=pause)
    return ProtocolError(f"{said}; {remedy_for(words)}")


def is_misconfigured(error: RolloutError) -> bool:
    """Return whether an error that no retry will mend is due to the address, not to the request."""
    if isinstance(error, ProtocolError):  # it has no status if the reply could not be read
        return error.status in (None, 404, 405) or error.status in range(300, 400)
    return isinstance(error, AuthFailed)


def message_in(endpoint: Endpoint, response: Response) -> str:
    """Return the server's error message, shortened and without secrets."""
    text = str(_error_details(response).get("message") or response.body.decode(errors="replace"))
    return " ".join(redact(endpoint, text)[:300].split()) or "no body"


def error_in(reply: Any) -> dict[str, Any] | None:
    """Return the error object in a reply's JSON, wherever the provider puts it."""
    match reply:
        case {"error": error} if error:
            return error if isinstance(error, dict) else {"message": error}
        case {"choices": [dict(choice), *_]} if choice.get("error"):
            return error_in(choice)
        case [dict(first), *_]:  # Gemini wraps its error in a list
            return error_in(first)
    return None


def _error_details(response: Response) -> dict[str, Any]:
    with suppress(ValueError):
        reply = read_body(response.body)
        return error_in(reply) or (reply if isinstance(reply, dict) else {})
    return {}


def _retry_after(response: Response) -> float | None:
    if (milliseconds := response.headers.get("retry-after-ms", "")).replace(".", "", 1).isdecimal():
        return float(milliseconds) / 1000
    return seconds_in(response.headers.get("retry-after"))
