"""One client's hold on an env: taken at its first request, and given up when it is idle or lost."""

from collections.abc import Awaitable
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from rollout_transports.endpoint import redact_json
from rollout_transports.errors import EnvError, EpisodeLost, LinkLost, RolloutError, UsageError
from rollout_transports.host_connector import HostLink, is_kept
from rollout_transports.messages import StepResult, encode
from rollout_transports.websocket import WebSocketLink

from ..pool.hosts import Slot
from ..pool.pool import Pool
from ..pool.session import Session

E = TypeVar("E", bound=BaseException)

_MOST_TRIES = 5
_OF_ONE_EPISODE = frozenset({"seed", "episode_id"})


class Tenancy:
    """For one call at a time. A slot stands for an env instance, since a reattach keeps it."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._stack = AsyncExitStack()
        self._session: Session | None = None
        self._closed = False
        self._running = False
        self._done = False
        self._gone: RolloutError | None = None  # why nothing may act on the env until a reset
        self._last_state: Any = None  # of an env that was given up after its episode
        self._pinned: Slot | None = None  # where a tool was called, which no replay repeats
        self._told: tuple[Slot | None, set[str]] = None, set()  # the reset arguments it has had
        self._task: dict[str, Any] = {}  # those of its last reset
        self._names_task = False

    @property
    def can_yield(self) -> bool:
        """Whether it holds an env that nothing is under way in."""
        return self._session is not None and (self._done or not (self._running or self._pinned))

    @property
    def may_count_resets(self) -> bool:
        """Whether the next problem may depend on this instance, since no task was named.

        Our own host numbers the resets itself, and over HTTP a link has no instance of its own.
        """
        link = self._slot.link if self._slot else None
        has_own_instance = isinstance(link, WebSocketLink) and not isinstance(link, HostLink)
        return has_own_instance and self._done and not self._names_task

    @property
    def is_unused(self) -> bool:
        return not (self._running or self._done or self._pinned)

    @property
    def cautions(self) -> dict[str, str]:
        return (
            self._session.channel.lease.cautions(self._pool.context.settings)
            if self._session
            else {}
        )

    async def reset(self, arguments: dict[str, Any]) -> StepResult:
        self._running = self._done = False
        self._pinned = self._last_state = None
        self._gone = EpisodeLost("the last reset failed; reset again")
        result: StepResult = await self._checked((await self._held()).reset(**arguments))
        task = {
            name: value
            for name, value in arguments.items()
            if name != "episode_id" and value is not None
        }
        self._names_task = "seed" in task or task not in ({}, self._task)
        self._task = task
        (slot, told), names = self._told, arguments.keys() - _OF_ONE_EPISODE
        self._told = self._slot, (told | names if slot is self._slot else names)
        if slot is not self._slot and told - names:  # some envs keep a data set from reset to reset
            raise await self._lose(
                EpisodeLost(
                    "the env was replaced since the last episode, and the new one was never given "
                    f"{', '.join(sorted(told - names)):.200}; reset with all of its arguments"
                )
            )
        self._gone, self._running, self._done = None, not result.done, result.done
        return result

    async def step(self, action: dict[str, Any]) -> StepResult:
        if self._done:
            raise UsageError("the episode is done; reset to start another")
        self._require_env()
        if self._session is None:
            raise UsageError("no episode is running; reset first")
        result: StepResult = await self._checked(self._session.step(action))
        self._running, self._done = not result.done, result.done
        return result

    async def state(self) -> Any:
        if self._last_state is not None:
            return self._last_state
        self._require_env()
        return await self._checked((await self._held()).state())

    async def call(self, rpc: dict[str, Any]) -> dict[str, Any]:
        """A listing changes nothing, so it may be repeated. Any other call runs once at most."""
        listing = rpc.get("method") == "tools/list"
        if not listing:
            self._require_env()
        try:
            body = encode(rpc)
        except ValueError:
            raise UsageError("the call holds NaN or an infinity; send plain JSON") from None
        for left in reversed(range(_MOST_TRIES)):
            slot = await self._live_slot()
            self._pinned = self._pinned if listing else slot
            try:
                reply = await self._exchange(slot, body)
                break
            except LinkLost as error:
                # A host that still has the session would take the next request for this one.
                if not (listing and left) or is_kept(slot.link):
                    why = f"{error.message}, so the call may or may not have run"
                    raise await self._lose(EpisodeLost(f"{why}; reset to start again")) from None
            except BaseException as error:
                if slot.link.error or not isinstance(error, RolloutError):
                    await self._lose(error)
                raise
        if "error" in reply:
            reply["error"] = redact_json(slot.host.connector.endpoint, reply["error"])
        return dict(reply)

    async def give_way(self) -> None:
        """Let another client have the slot. A finished episode's state can still be read."""
        if not self.can_yield:
            return
        if self._done:
            with suppress(RolloutError):
                self._last_state = await self.state()
            self._gone = EpisodeLost(
                "the env went to a waiting client after its episode; reset to start another"
            )
        await self._release()

    async def aclose(self) -> None:
        self._closed = True
        await self._release()

    @property
    def _slot(self) -> Slot | None:
        return self._session.channel.lease.slot if self._session else None

    def _require_env(self) -> None:
        if self._gone is not None:
            raise self._gone.with_traceback(None)

    async def _held(self) -> Session:
        if self._session is None and not self._closed:
            self._session = await self._stack.enter_async_context(self._pool.session())
        if self._session is None or self._closed:  # perhaps during the wait
            await self._release()
            raise EpisodeLost("the session was closed; make another")
        return self._session

    async def _live_slot(self) -> Slot:
        """The slot, once its link is open and its server may be sent a request."""
        for _ in range(_MOST_TRIES):
            session = await self._held()
            if slot := self._slot:
                await slot.host.isolation.over()
                if not slot.link.error:
                    return slot
            try:
                await self._checked(session.state())  # which has the pool recover the env
            except EnvError:
                if self._session is None:  # otherwise the env just has no state to give
                    raise
        raise await self._lose(EpisodeLost("the link keeps dropping; reset to start again"))

    async def _exchange(self, slot: Slot, body: bytes) -> Any:
        """Our own host keeps a session through a drop, and runs a resent request once."""
        lease = (await self._held()).channel.lease
        for _ in range(_MOST_TRIES):
            try:
                return await slot.link.request("mcp", body)
            except LinkLost:
                if not (is_kept(slot.link) and await lease.reattach()):
                    raise
        return await slot.link.request("mcp", body)

    async def _checked(self, request: Awaitable[Any]) -> Any:
        """The reply, if it is from the instance that has had the episode's tool calls."""
        try:
            reply = await request
        except BaseException as error:
            if self._slot is None:  # the pool has ended the episode
                await self._lose(error)
            elif isinstance(error, RolloutError):
                await self._require_pinned()
            raise
        await self._require_pinned()
        return reply

    async def _require_pinned(self) -> None:
        if self._pinned and self._pinned is not self._slot:
            why = "the link dropped, and a replay cannot repeat a tool call"
            raise await self._lose(EpisodeLost(f"{why}; reset to start again"))

    async def _lose(self, error: E) -> E:
        why = error.message if isinstance(error, RolloutError) else "a call was abandoned"
        self._gone = EpisodeLost(f"the episode is over, so reset to start again ({why})")
        await self._release()
        return error

    async def _release(self) -> None:
        self._session, self._pinned, self._running = None, None, False
        await self._stack.aclose()
