"""What a caller holds while it leases an env instance."""

from typing import Any

from rollout_transports.messages import StepResult

from .channel import Channel
from .requests import run_one


class Session:
    """One env instance, for one call at a time. Get it from `Pool.session` or `Pool.sessions`."""

    __slots__ = ("_channel",)

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    @property
    def endpoint(self) -> str:
        """The server that the session is on. A recovery can move it."""
        return self._channel.lease.url

    async def reset(self, /, **arguments: Any) -> StepResult:
        """Start an episode with these reset `arguments`, and return the first observation.

        This also makes a session usable again after any error. Raises as `step` does, and as
        `Pool.session` does if the link has to be replaced.
        """
        result: StepResult = await run_one("reset", self._channel, arguments)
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
        result: StepResult = await run_one("step", self._channel, action)
        return result

    async def state(self) -> Any:
        """The env's state, as the adapter reads it. Raises as `step` does."""
        return await run_one("state", self._channel, None)

    def __repr__(self) -> str:
        return f"<Session {self._channel.number} on {self.endpoint}>"


def channel_of(session: Session) -> Channel:
    return session._channel
