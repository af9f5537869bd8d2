"""`Session`: the handle on one env instance that a caller holds during a lease."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal

import anyio

from rollout_transports.errors import (
    ConnectFailed,
    EnvError,
    EpisodeLost,
    LinkLost,
    ProtocolError,
    StepTimeout,
    UsageError,
)
from rollout_transports.host_connector import HostLink
from rollout_transports.messages import StepResult, decode_any

from ..options import require_counts
from .channel import Channel, run_one
from .forks import forks_of
from .lender import Lender


class Session:
    """One env instance, for one call at a time. Get it from `Pool.session` or `Pool.sessions`."""

    __slots__ = ("_lender", "channel")

    def __init__(self, channel: Channel, lender: Lender | None = None) -> None:
        self.channel = channel
        self._lender = lender

    @property
    def endpoint(self) -> str:
        """The server that the session is on. A recovery can move it."""
        return self.channel.lease.url

    async def reset(self, /, **arguments: Any) -> StepResult:
        """Start an episode with these reset `arguments`, and return the first observation.

        This also makes a session usable again after any error. Raises as `step` does, and as
        `Pool.session` does if the link has to be replaced.
        """
        result: StepResult = await run_one("reset", self.channel, arguments)
        return result

    async def step(self, action: Any) -> StepResult:
        """Send `action`, a dict or a pydantic model, and return the env's reply.

        Raises:
            InvalidAction: The action cannot be encoded. Nothing was sent.
            UsageError: No episode is running, or another call is under way.
            EnvError: The env refused the action, or raised.
            StepTimeout: No reply came in time.
            ProtocolError: The reply does not fit the protocol or the adapter.
            EpisodeLost: The link dropped, and the episode could not be resumed.
        """
        result: StepResult = await run_one("step", self.channel, action)
        return result

    async def state(self) -> Any:
        """Return the env's state, as the adapter reads it. Raises as `step` does."""
        return await run_one("state", self.channel, None)

    @asynccontextmanager
    async def fork(
        self, n: int, *, by: Literal["replay"] | None = None
    ) -> AsyncIterator[list["Session"]]:
        """Lease `n` more sessions at this point of the episode, for an `async with` block.

        They count against the pool's size. On rollout's host they are clones of the env's process
        and files, or checked replays if it has a subprocess or a thread. An env that may act on
        the outside, or is on any other server, is replayed only if it has been declared seeded.
        `by="replay"` asks for replays in any case.

        Raises:
            UsageError: No episode is running, the env cannot be forked, or they can never fit.
            PoolTimeout: There was no room for them in time.
            EpisodeLost: A replay differed, or this session was lost.
        """
        if n != 0:
            require_counts(n=n)
        if by not in (None, "replay"):
            raise UsageError(f"by is {by!r}; use 'replay', or leave it out")
        assert self._lender is not None
        async with forks_of(self._lender, self.channel, n, by_replay=bool(by)) as forks:
            yield [Session(each, self._lender) for each in forks]

    def __repr__(self) -> str:
        return f"<Session {self.channel.number} on {self.endpoint}>"


async def fetch_episode_json(session: Session, path: str) -> Any:
    """Return the JSON at `path` on the session's server, such as the grade of its episode.

    Raises:
        EpisodeLost: The server no longer holds the session's env.
        ProtocolError: The path did not answer with HTTP 200 and JSON.
        StepTimeout: No reply came in time.
    """
    with suppress(EnvError, UsageError):
        await session.state()  # which brings the env back if its link has dropped
    if (slot := session.channel.lease.slot) is None:
        raise EpisodeLost(f"the session ended before {path} was read")
    if isinstance(slot.link, HostLink):  # only the session's own process knows
        reply = await run_one("get", session.channel, {"path": path})
        return _decode_response(path, reply.get("status"), str(reply.get("body")).encode())
    with anyio.move_on_after(slot.server.connector.settings.reply_timeout):
        try:
            response = await slot.server.connector.http.send(slot.link.lookup(path))
        except (LinkLost, ConnectFailed) as error:
            raise EpisodeLost(f"{path} could not be read: {error.message}") from None
        if slot.link.error is not None:
            raise EpisodeLost(f"the link dropped while {path} was read")
        return _decode_response(path, response.status, response.body)
    raise StepTimeout(f"no reply to {path} in time; raise the step timeout")


def _decode_response(path: str, status: object, body: bytes) -> Any:
    if status != 200:
        raise ProtocolError(f"{path} answered HTTP {status}; check the path")
    return decode_any(body)  # it may be a bare number
