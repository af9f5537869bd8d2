"""The pool's session that the gateway leases for one client."""

from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from rollout_envs.frames import lasting_arguments
from rollout_transports.endpoint import redact_json
from rollout_transports.errors import EnvError, EpisodeLost, LinkLost, RolloutError, UsageError
from rollout_transports.host_connector import HostLink, is_kept
from rollout_transports.messages import StepResult, encode
from rollout_transports.websocket import WebSocketLink

from ..pool.pool import Pool
from ..pool.servers import Slot
from ..pool.session import Session

E = TypeVar("E", bound=BaseException)

_MAX_TRIES = 5


class LeasedEnv:
    """One client's env, leased at its first request and released when it is idle or lost.

    Calls must not overlap. The env instance is identified by the pool's slot, which stays the same
    when a dropped link is reattached and changes when the episode is replayed.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._stack = AsyncExitStack()
        self._session: Session | None = None
        self._closed = False
        self._running = False
        self._done = False
        self._loss: RolloutError | None = None  # raised for every request until a reset
        self._last_state: Any = None  # read just before the slot was yielded
        self._tool_slot: Slot | None = None  # where this episode has called a tool
        self._last_arguments: dict[str, Any] = {}
        self._last_slot: Slot | None = None
        self._names_given: set[str] = set()  # the lasting arguments that its env has been given
        self._names_task = False

    @property
    def can_yield(self) -> bool:
        """Whether an env is leased, and no episode or tool call would be lost by releasing it."""
        return self._session is not None and (self._done or not (self._running or self._tool_slot))

    @property
    def may_count_resets(self) -> bool:
        """Whether the next problem may depend on this env instance, since no task was named.

        That is never so on our own host, which numbers the resets itself, or over HTTP, where a
        link has no instance of its own.
        """
        link = self._slot.link if self._slot else None
        has_own_instance = isinstance(link, WebSocketLink) and not isinstance(link, HostLink)
        return has_own_instance and self._done and not self._names_task

    @property
    def is_unused(self) -> bool:
        """Whether the client has neither reset the env nor called a tool."""
        return not (self._running or self._done or self._tool_slot)

    @property
    def cautions(self) -> dict[str, str]:
        session = self._session
        return session.channel.lease.cautions(self._pool.context.settings) if session else {}

    async def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._running = self._done = False
        self._tool_slot = self._last_state = None
        self._loss = EpisodeLost("the last reset failed; reset again")
        result: StepResult = await self._checked((await self._acquire()).reset(**arguments))
        lasting = lasting_arguments(arguments)
        has_seed = arguments.get("seed") is not None
        self._names_task = has_seed or lasting not in ({}, self._last_arguments)
        self._last_arguments, missing = lasting, self._names_given - lasting.keys()
        if self._last_slot is self._slot:
            self._names_given.update(lasting)
        else:
            self._last_slot, self._names_given = self._slot, set(lasting)
            if missing:
                why = (
                    "the env was replaced since the last episode, and the new one was never given "
                    f"{', '.join(sorted(missing)):.200}; reset with all of its arguments"
                )
                raise await self._lose(EpisodeLost(why))
        self._loss, self._running, self._done = None, not result.done, result.done
        return result

    async def step(self, action: dict[str, Any]) -> StepResult:
        if self._done:
            raise UsageError("the episode is done; reset to start another")
        self._raise_if_lost()
        if self._session is None:
            raise UsageError("no episode is running; reset first")
        result: StepResult = await self._checked(self._session.step(action))
        self._running, self._done = not result.done, result.done
        return result

    async def state(self) -> Any:
        if self._last_state is not None:
            return self._last_state
        self._raise_if_lost()
        return await self._checked((await self._acquire()).state())

    async def call(self, rpc: dict[str, Any]) -> dict[str, Any]:
        """Send an MCP call. `tools/list` is retried, and any other call runs at most once."""
        is_listing = rpc.get("method") == "tools/list"
        if not is_listing:
            self._raise_if_lost()
        try:
            body = encode(rpc)
        except ValueError:
            raise UsageError("the call holds NaN or an infinity; send plain JSON") from None
        for tries_left in reversed(range(_MAX_TRIES)):
            slot = await self._live_slot()
            self._tool_slot = self._tool_slot if is_listing else slot
            try:
                reply = await self._send_call(slot, body)
                break
            except LinkLost as error:
                # A host that still has the session would take the next request for this one.
                if not (is_listing and tries_left) or is_kept(slot.link):
                    why = f"{error.message}, so the call may or may not have run"
                    raise await self._lose(EpisodeLost(f"{why}; reset to start again")) from None
            except BaseException as error:
                if slot.link.error or not isinstance(error, RolloutError):
                    await self._lose(error)
                raise
        if "error" in reply:
            reply["error"] = redact_json(slot.server.connector.endpoint, reply["error"])
        return dict(reply)

    async def yield_slot(self) -> None:
        """Release the env for another client. A finished episode's state can still be read."""
        if not self.can_yield:
            return
        if self._done:
            with suppress(RolloutError):
                self._last_state = await self.state()
            self._loss = EpisodeLost(
                "the env went to a waiting client after its episode; reset to start another"
            )
        await self._release()

    async def aclose(self) -> None:
        self._closed = True
        await self._release()

    @property
    def _slot(self) -> Slot | None:
        return self._session.channel.lease.slot if self._session else None

    def _raise_if_lost(self) -> None:
        if self._loss is not None:
            raise self._loss.with_traceback(None)

    async def _acquire(self) -> Session:
        if self._session is None and not self._closed:
            self._session = await self._stack.enter_async_context(self._pool.session())
            self._session.channel.takes_several_rewards = True  # the client may have players
        if self._session is None or self._closed:  # perhaps during the wait
            await self._release()
            raise EpisodeLost("the session was closed; make another")
        return self._session

    async def _live_slot(self) -> Slot:
        """Return the slot, once its link is open and its server may be sent a request."""
        for _ in range(_MAX_TRIES):
            session = await self._acquire()
            if slot := self._slot:
                await slot.server.isolation.over()
                if not slot.link.error:
                    return slot
            try:
                await self._checked(session.state())  # which has the pool recover the env
            except EnvError:
                if self._session is None:  # otherwise the env just has no state to give
                    raise
        raise await self._lose(EpisodeLost("the link keeps dropping; reset to start again"))

    async def _send_call(self, slot: Slot, body: bytes) -> Any:
        """Send a call, and again after a drop if our own host kept the session and runs it once."""
        lease = (await self._acquire()).channel.lease
        for _ in range(_MAX_TRIES):
            try:
                return await slot.link.request("mcp", body)
            except LinkLost:
                if not (is_kept(slot.link) and await lease.reattach()):
                    raise
        return await slot.link.request("mcp", body)

    async def _checked(self, request: Awaitable[Any]) -> Any:
        """Await a request. The episode is lost if it has left the env that had its tool calls."""
        try:
            reply = await request
        except BaseException as error:
            if self._slot is None:  # the pool has ended the episode
                await self._lose(error)
            elif isinstance(error, RolloutError):
                await self._require_tool_slot()
            raise
        await self._require_tool_slot()
        return reply

    async def _require_tool_slot(self) -> None:
        if self._tool_slot and self._tool_slot is not self._slot:
            why = "the link dropped, and a replay cannot repeat a tool call"
            raise await self._lose(EpisodeLost(f"{why}; reset to start again"))

    async def _lose(self, error: E) -> E:
        """End the episode because of an error, and return the error for the caller to raise."""
        why = error.message if isinstance(error, RolloutError) else "a call was abandoned"
        self._loss = EpisodeLost(f"the episode is over, so reset to start again ({why})")
        await self._release()
        return error

    async def _release(self) -> None:
        self._session, self._tool_slot, self._running = None, None, False
        await self._stack.aclose()
