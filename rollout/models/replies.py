"""Reads a model server's response as a `Turn`, or as the failure that it reports."""

from typing import TypeAlias

from pydantic import ValidationError

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import ConnectFailed, ProtocolError, RolloutError, describe
from rollout_transports.messages import Response

from ..episodes.episode import Episode, Turn
from .budget import Bill
from .completion import Billed, ChatCompletion, TokenCompletion, read_body
from .providers import means_a_full_context
from .refusals import error_in, message_in, rejection

ReplyType: TypeAlias = type[ChatCompletion | TokenCompletion]

ABORTED = "abort"
"""The `finish_reason` of a generation that the server was told to stop, as for a weight update."""
_BROKEN_OFF = ("error", ABORTED, "insufficient_system_resource")
_TIMED_OUT = (408, 504, 524)  # a gateway's, of which the last is Cloudflare's


def read_reply(
    endpoint: Endpoint, response: Response, reply_type: ReplyType, episode: Episode, bill: Bill
) -> Turn:
    """Return the response's turn, and bill its tokens. Raises the error that it reports."""
    if response.status != 200:
        raise _rejection(endpoint, response.status, response, episode, bill)
    bill.may_be_billed = True
    try:
        reply = read_body(response.body)
        bill.note_usage(billed := Billed.model_validate(reply).counts() or {})
        if error := error_in(reply):  # a gateway may report one inside a 200
            began = bool(billed.get("completion"))  # perhaps only on hidden reasoning
            code = error.get("code")
            may_be_transient = code or error.get("type") or reply.get("choices")
            may_be_transient = may_be_transient and not means_a_full_context(error)
            match reply:
                case {"choices": [{"message": {"content": str(text)}}, *_]} if text:
                    began = True
            episode.redrawn |= began and bool(may_be_transient)
            status = code if type(code) is int and code >= 400 else 502 if may_be_transient else 200
            bill.may_be_billed = began
            raise _rejection(endpoint, status, response, episode, bill)
        return reply_type.model_validate(reply).turn()
    except RolloutError:
        raise
    except ValueError as error:
        why = describe(error) if isinstance(error, ValidationError) else "it is not JSON"
        raise ProtocolError(
            f"the reply is not a chat completion ({why}); check base_url. "
            f"It was: {message_in(endpoint, response)}"
        ) from None


def has_written(turn: Turn) -> bool:
    return bool(turn.text or turn.reasoning or turn.tool_calls or turn.completion_ids)


def require_whole(endpoint: Endpoint, turn: Turn, episode: Episode) -> None:
    """Raise a transient error if the server broke off the turn."""
    wrote = has_written(turn)
    if turn.finish_reason in _BROKEN_OFF or not (wrote or turn.finish_reason):
        episode.redrawn |= wrote or bool(turn.usage and turn.usage["completion"])
        why = turn.finish_reason or "it is empty"
        message = f"the model server broke off its reply ({why}); check its log"
        raise ConnectFailed(message, endpoint=endpoint.url, status=200)


def _rejection(
    endpoint: Endpoint, status: int, response: Response, episode: Episode, bill: Bill
) -> RolloutError:
    if status == 429:
        bill.note_rate_limited()
    bill.may_be_billed |= status in _TIMED_OUT
    episode.redrawn |= status in _TIMED_OUT  # a second try favours short replies
    return rejection(endpoint, status, response)
