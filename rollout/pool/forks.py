"""Forks a session: by cloning it on rollout's host, and elsewhere by a checked replay."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from rollout_transports import hosting
from rollout_transports.backoff import Backoff
from rollout_transports.concurrency import run_concurrently
from rollout_transports.errors import EnvError, EpisodeLost, PoolTimeout, UsageError, how_to_set
from rollout_transports.host_connector import HostConnector, HostLink, HostSocket

from .channel import Channel, ForkPoint, run_one
from .journal import ForkEvidence, calls_tools
from .lender import Lender

_FULL_BACKOFF = Backoff(0.02, 0.25)
_REPLAY_ADVICE = (
    "if its seed alone decides its episodes, say so with "
    f"{how_to_set('resume', 'resume=')} set to replay, and forks are replayed"
)


class NoRoom(Exception):
    """The host has no room for a clone, and the caller must not wait for some."""


@asynccontextmanager
async def forks_of(
    lender: Lender, parent: Channel, count: int, *, by_replay: bool = False
) -> AsyncIterator[list[Channel]]:
    """Yield `count` channels at the point where `parent` is. `Session.fork` lists the errors."""
    point = parent.point()  # raises at once if the episode cannot be forked now
    if not by_replay:
        require_forkable(parent, point.journal.is_seeded)
    parents, forks = lender.queue.parents, []
    parents[parent.lease] += 1
    try:
        lender.queue.require_room(count + 1, f"a session with {count} fork(s)")
        forks = await lender.reserve(count, goes_first=True)
        point, left = parent.point(), list(forks)
        if by_replay:
            _keep_evidence(point, await _ask_for_evidence(parent))
        while left and not by_replay and await clone(lender, parent, left[0], point):
            del left[0]
        await run_concurrently(replay(fork, point) for fork in left)
        yield forks
    finally:
        parents[parent.lease] -= 1
        if parents[parent.lease] <= 0:
            del parents[parent.lease]
        lender.release(forks)


def can_clone(channel: Channel) -> bool:
    return bool(channel.lease.slot and isinstance(channel.lease.slot.link, HostLink))


def require_forkable(channel: Channel, is_seeded: bool) -> None:
    """Raise `UsageError` unless the env can be cloned, or its seed decides its episodes."""
    if not (can_clone(channel) or is_seeded):
        raise UsageError(
            "this server cannot clone a session, and a replay cannot see hidden state. Host the "
            f"env, as ./folder or with `rollout serve`; or {_REPLAY_ADVICE}",
            endpoint=channel.lease.url,
        )


async def clone(
    lender: Lender,
    parent: Channel,
    fork: Channel,
    point: ForkPoint,
    *,
    may_wait: Callable[[], bool] | None = None,
) -> bool:
    """Give `fork` a clone of `parent`, which is at `point`. Return false if it must be replayed.

    It waits for room on the host, but raises `NoRoom` once `may_wait` returns false.
    """
    if not can_clone(parent):
        require_forkable(parent, point.journal.is_seeded)
        return False
    answer = await _request_clone(lender, parent, may_wait)
    if "refused" in answer:
        why = f"the env has {answer['refused']}, which a clone cannot have a copy of"
        _allow_replay(lender, point, answer, why)
        return False
    name, slot = answer.get("session"), parent.lease.slot
    if name is None or slot is None:  # it was replayed on another server
        require_forkable(parent, point.journal.is_seeded)
        return False
    assert isinstance(slot.server.connector, HostConnector) and isinstance(slot.link, HostSocket)
    if (link := await slot.server.connector.claim(name, slot.link)) is None:
        raise EpisodeLost("the link to a new clone could not be opened", endpoint=slot.server.url)
    fork.lease.take(lender.queue.supply.adopt(slot.server, link))
    fork.start_from(point)
    return True


async def replay(fork: Channel, point: ForkPoint) -> None:
    fork.start_from(point)
    await run_one("replay", fork, None)


async def allow_replay(lender: Lender, parent: Channel, point: ForkPoint) -> None:
    """Let forks replay to `point`, as no clone fits. Raises `UsageError` if that is not safe."""
    why = "the host has no room for a clone, for which max_sessions must be higher"
    _allow_replay(lender, point, await _ask_for_evidence(parent), why)


async def _ask_for_evidence(parent: Channel) -> dict[str, Any]:
    return await run_one("fork", parent, {"by": "replay"}) if can_clone(parent) else {}


def _allow_replay(lender: Lender, point: ForkPoint, answer: dict[str, Any], why: str) -> None:
    risk = answer.get("risk") or (calls_tools(point.journal.requests()) and "call its tools again")
    if risk and not point.journal.is_seeded:
        message = f"cannot fork: {why}, and a replay would {risk}; {_REPLAY_ADVICE}"
        raise UsageError(message, endpoint=lender.context.settings.label)
    _keep_evidence(point, answer)


def _keep_evidence(point: ForkPoint, answer: dict[str, Any]) -> None:
    journal = point.journal
    journal.evidence = ForkEvidence(len(journal), *map(answer.get, ("entropy", "files", "seeds")))


async def _request_clone(
    lender: Lender, parent: Channel, may_wait: Callable[[], bool] | None
) -> dict[str, Any]:
    """Ask for a clone, waiting for room. The answer names it, or says why there is none."""
    supply, timeout = lender.queue.supply, lender.context.settings.timeouts.acquire

    async def ask() -> dict[str, Any]:
        assert parent.lease.slot is not None
        server = parent.lease.slot.server
        if server.limit < 2 and may_wait is None:
            raise UsageError(
                "a fork needs a second session; raise max_sessions", endpoint=server.url
            )
        try:
            if server.load < server.limit:
                return dict(await run_one("fork", parent, None))
        except EnvError as error:
            if error.code != hosting.FORK_FULL:
                raise
        supply.free_one(server)
        if may_wait and not (server.closing or may_wait()):
            raise NoRoom
        raise PoolTimeout(
            f"waited {timeout:g} s for room for a fork on {server}; fork fewer, or raise the limit"
        )

    waiting = replace(_FULL_BACKOFF, deadline=timeout)
    return await waiting.retry(ask, when=lambda error: isinstance(error, PoolTimeout))
