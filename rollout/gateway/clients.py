"""The gateway's clients: what each is answered, and when an idle one gives way to another."""

import asyncio
import secrets
from time import monotonic

from rollout_envs.frames import (
    BAD_REQUEST,
    CLOSE,
    CREATE,
    NO_METHOD,
    Frame,
    error_frame,
    rpc_error,
    rpc_result,
)
from rollout_envs.serving import unknown_type
from rollout_transports.concurrency import TaskOwner
from rollout_transports.errors import RolloutError
from rollout_transports.events import log

from ..pool.pool import Pool
from .errors import frame_for
from .leased_env import Tenancy
from .passthrough import frame_of

_TICK = 0.05
_YIELD_AFTER = 1.0
_UNATTENDED = 600  # seconds that a session with no socket may go without a call
_NAME_A_TASK = (
    "their resets name no task, so the env may deal its problems by counting them. Give each reset "
    "a seed or a task, or use --yield-after 1 if the env does not count"
)


class Client:
    """One socket, or one session made over `/mcp`. Its requests may come both ways."""

    def __init__(self, pool: Pool, warned: set[str]) -> None:
        self.id = secrets.token_hex(16)
        self.has_socket = False
        self.tenancy = Tenancy(pool)
        self._has_mcp = pool.context.settings.is_standard
        self._warned = warned
        self._turn = asyncio.Lock()
        self._answered = monotonic()

    @property
    def idle_for(self) -> float:
        return -1 if self._turn.locked() else monotonic() - self._answered

    async def answer(self, request: Frame) -> Frame | bytes:
        async with self._turn:
            try:
                return await self._dispatch(request)
            except RolloutError as error:
                return frame_for(error)
            finally:
                self._answered = monotonic()

    async def give_way(self) -> None:
        async with self._turn:
            await self.tenancy.give_way()

    async def _dispatch(self, request: Frame) -> Frame | bytes:
        kind = request.get("type")
        if kind not in ("reset", "step", "state", "mcp"):
            return unknown_type(request)
        data = request.get("data", {} if kind in ("reset", "state") else None)
        if not isinstance(data, dict) or request.keys() - {"type", "data"}:
            return error_frame("VALIDATION_ERROR", f'send {{"type": "{kind}", "data": {{...}}}}')
        if kind == "state":
            return {"type": "state", "data": await self.tenancy.state()}
        if kind == "mcp":
            return {"type": "mcp", "data": await self._call(data)}
        result = await (self.tenancy.step(data) if kind == "step" else self.tenancy.reset(data))
        self._log_doubts()
        return frame_of(result)

    async def _call(self, call: Frame) -> Frame:
        if call.get("method") == CREATE:
            return rpc_result(call, {"session_id": self.id})
        if call.get("method") == CLOSE:  # it could name any session of the server's
            return rpc_error(call, BAD_REQUEST, "close a session with POST /mcp, or a close frame")
        if not self._has_mcp:
            return rpc_error(call, NO_METHOD, "this env has no MCP frames; send steps")
        if isinstance(params := call.get("params"), dict):
            params.pop("session_id", None)
        return await self.tenancy.call(call)

    def _log_doubts(self) -> None:
        """A frame has no place for a doubt, so the gateway's log has each kind once."""
        for kind, caution in self.tenancy.cautions.items():
            if kind not in self._warned:
                self._warned.add(kind)
                log().warning("doubt", reason=caution)


class Clients:
    def __init__(self, pool: Pool, yield_after: float | None) -> None:
        self._pool = pool
        self._yield_after = yield_after
        self._by_id: dict[str, Client] = {}
        self._warned: set[str] = set()
        self._giving_way: set[asyncio.Task[None]] = set()
        self._tasks = TaskOwner()
        self._tasks.spawn(self._watch())

    def __len__(self) -> int:
        return len(self._by_id)

    def add(self) -> Client:
        client = Client(self._pool, self._warned)
        self._by_id[client.id] = client
        return client

    def find(self, session_id: object) -> Client | None:
        return self._by_id.get(session_id) if isinstance(session_id, str) else None

    async def remove(self, client: Client) -> None:
        self._by_id.pop(client.id, None)
        await client.tenancy.aclose()

    async def aclose(self) -> None:
        await self._tasks.aclose()
        for client in list(self._by_id.values()):
            await self.remove(client)

    async def _watch(self) -> None:
        refusals, swept = 0, monotonic()
        while True:
            await asyncio.sleep(_TICK)
            stats = self._pool.stats()
            # A client also waits while its env is being built, which is no reason to take one.
            room = min(self._pool.size, self._pool.lender.ceiling)
            if stats.waiting and (stats.leased >= room or stats.refusals > refusals):
                self._make_room(stats.waiting)
            refusals = stats.refusals
            if monotonic() - swept > _UNATTENDED / 10:
                swept = monotonic()
                for client in list(self._by_id.values()):
                    if not client.has_socket and client.idle_for > _UNATTENDED:
                        await self.remove(client)

    def _make_room(self, wanted: int) -> None:
        after = _YIELD_AFTER if self._yield_after is None else self._yield_after
        idle = [
            client
            for client in self._by_id.values()
            if client.tenancy.can_yield
            and client.idle_for >= (0 if client.tenancy.is_unused else after)
        ]
        if self._yield_after is None and idle:
            idle = [client for client in idle if not client.tenancy.may_count_resets]
            if not idle and "kept" not in self._warned:
                self._warned.add("kept")
                log().warning("idle_clients_keep_their_envs", advice=_NAME_A_TASK)
        idle.sort(key=lambda client: (client.tenancy.is_unused, client.idle_for), reverse=True)
        self._giving_way = {task for task in self._giving_way if not task.done()}
        for client in idle[: max(wanted - len(self._giving_way), 0)]:
            self._giving_way.add(self._tasks.spawn(client.give_way()))
