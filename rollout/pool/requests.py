"""The fast path: send every request, then wake once. Only a session in recovery gets a task."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any

from rollout_transports.errors import RolloutError, UsageError
from rollout_transports.messages import Kind

from .channel import Channel


async def run_batch(kind: Kind, channels: Sequence[Channel], arguments: Iterable[Any]) -> list[Any]:
    """One outcome per channel, in order. Errors are returned, not raised."""
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    refused: dict[Channel, UsageError] = {}
    started: list[Channel] = []
    answered = 0

    def notify() -> None:
        nonlocal answered
        answered += 1
        if answered == len(started) and not settled.done():
            settled.set_result(None)

    try:
        for channel, argument in zip(channels, arguments, strict=True):
            try:
                channel.start(kind, argument, notify)
            except UsageError as error:
                refused[channel] = error
            else:
                started.append(channel)
        await (settled if started else asyncio.sleep(0))
    except BaseException:
        for channel in started:
            channel.abandon()
        raise
    return [refused[channel] if channel in refused else channel.finish() for channel in channels]


async def run_one(kind: Kind, channel: Channel, argument: Any) -> Any:
    """A batch of one, without a batch's bookkeeping. Its error is raised."""
    settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def notify() -> None:
        if not settled.done():
            settled.set_result(None)

    channel.start(kind, argument, notify)
    try:
        await settled
    except BaseException:
        channel.abandon()
        raise
    if isinstance(outcome := channel.finish(), RolloutError):
        raise outcome
    return outcome
