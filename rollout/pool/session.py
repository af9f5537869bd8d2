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
        """Start an episode. This also makes a session usable again after any error."""
        result: StepResult = await run_one("reset", self._channel, arguments)
        return result

    async def step(self, action: Any) -> StepResult:
        result: StepResult = await run_one("step", self._channel, action)
        return result

    async def state(self) -> Any:
        return await run_one("state", self._channel, None)

    def __repr__(self) -> str:
        return f"<Session {self._channel.number} on {self.endpoint}>"
