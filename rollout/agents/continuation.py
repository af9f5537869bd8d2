"""Goes on with a generation that its server aborted, as it does for a weight update."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from rollout_transports.errors import ConnectFailed

from ..episodes.episode import Turn
from ..episodes.pausing import outside_gate
from ..models.replies import ABORTED
from ..models.retries import Retries
from ..options import RetryPolicy, ServerOptions
from .token_model import SampleRequest


async def generate_whole(
    generate: Callable[[SampleRequest], Awaitable[Turn]],
    request: SampleRequest,
    *,
    retry: RetryPolicy | None = None,
    can_continue: bool = True,
) -> Turn:
    """Generate one turn, going on from the tokens so far each time that it is aborted.

    The turn has the oldest `policy_version` of its pieces. A schema's grammar starts anew with each
    request, so a turn that has one is sampled again, and its episode counts as redrawn.

    Args:
        generate: Samples once. If aborted, it returns what it has, with that `finish_reason`.
        request: What to generate.
        retry: How long to keep trying while no token is gained. By default as for a model server.
        can_continue: False if sampling treats the reply's tokens differently from the prompt's.

    Raises:
        ConnectFailed: The aborts went on for longer than `retry` allows.
    """
    pieces: list[Turn] = []
    rest, retries = request, None
    while (piece := await generate(rest)).finish_reason == ABORTED:
        ids = list(piece.completion_ids or ())
        if not set(ids).isdisjoint(request.stop_ids) or len(ids) >= rest.max_tokens:
            piece.finish_reason = "length"  # the caller finds a stop id itself
            break
        if ids and can_continue and not request.schema:
            pieces.append(piece)
            rest = replace(rest, prompt=rest.prompt + ids, max_tokens=rest.max_tokens - len(ids))
            retries = None
            async with outside_gate():  # leaving it waits for the end of any pause
                continue
        request.episode.redrawn |= bool(ids or piece.text)
        retries = retries or Retries(retry or ServerOptions().retry)
        await retries.pause_after(
            ConnectFailed("the model server keeps aborting its reply; check its log")
        )
    return _joined([*pieces, piece], len(request.prompt)) if pieces else piece


def _joined(pieces: list[Turn], prompt_tokens: int) -> Turn:
    ids: list[int] = []
    logprobs: list[float | None] = []
    for piece in pieces:
        own = piece.completion_ids or ()
        ids += own
        logprobs += piece.logprobs or [None] * len(own)
    versions = [each.policy_version for each in pieces if each.policy_version is not None]
    return replace(
        pieces[-1],
        text="".join(each.text for each in pieces),
        completion_ids=ids,
        logprobs=logprobs if any(each.logprobs for each in pieces) else None,
        policy_version=min(versions, default=None),
        usage={**(pieces[0].usage or {}), "prompt": prompt_tokens, "completion": len(ids)},
    )
