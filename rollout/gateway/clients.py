"""Answers the gateway's clients, and takes envs from idle ones when others are waiting."""

import asyncio
import secrets
from time import monotonic

from rollout_envs import frames
from rollout_envs.frames import Frame
from rollout_transports import errors, hosting
from rollout_transports.concurrency import TaskOwner
from rollout_transports.events import log

from ..pool.pool import Pool
from ..pool.recovery import is_unexplained_timeout
from .leased_env import LeasedEnv
from .passthrough import frame_of

_TICK = 0.05
_YIELD_AFTER = 1.0
_SOCKETLESS_TIMEOUT = 600  # seconds that a session with no socket may go without a call
_COUNTING_ADVICE = (
    "their resets name no task, so the env may choose problems by counting them. Give each reset "
    "a seed or a task, or use --yield-after 1 if the env does not count"
)
# An error gets the code of the first class that it is an instance of.
_CODES: dict[type, str] = {
    errors.InvalidAction: "VALIDATION_ERROR",
    errors.UsageError: "EXECUTION_ERROR",
    errors.PoolTimeout: "CAPACITY_REACHED",
    errors.ConnectFailed: "FACTORY_ERROR",
    errors.AuthFailed: "FACTORY_ERROR",
    errors.StepTimeout: hosting.STEP_KILLED,
    errors.WrongWire: hosting.WRONG_WIRE,
    errors.ProtocolError: hosting.BAD_REPLY,
    errors.RolloutError: hosting.EPISODE_LOST,
}


class Client:
    """One client's session, which takes requests from its WebSocket and from `POST /mcp`.

    `warned` holds the kinds of warning that the gateway has already logged.
    """

    def __init__(self, pool: Pool, warned: set[str]) -> None:
        self.id = secrets.token_hex(16)
        self.has_socket = False
        self.env = LeasedEnv(pool)
        self._has_mcp = pool.context.settings.is_standard
        self._warned = warned
        self._lock = asyncio.Lock()
        self._answered_at = monotonic()

    @property
    def idle_for(self) -> float:
        """The seconds since the last reply, or -1 during a request."""
        return -1 if self._lock.locked() else monotonic() - self._answered_at

    async def answer(self, request: Frame) -> Frame | bytes:
        async with self._lock:
            try:
                return await self._dispatch(request)
            except errors.RolloutError as error:
                return _error_frame_for(error)
            finally:
                self._answered_at = monotonic()

    async def yield_slot(self) -> None:
        async with self._lock:
            await self.env.yield_slot()

    async def _dispatch(self, request: Frame) -> Frame | bytes:
        kind = request.get("type")
        if kind not in ("reset", "step", "state", "mcp"):
            return frames.unknown_type(kind)
        data = request.get("data", {} if kind in ("reset", "state") else None)
        if not isinstance(data, dict) or request.keys() - {"type", "data"}:
            fix = f'send {{"type": "{kind}", "data": {{...}}}}'
            return frames.error_frame("VALIDATION_ERROR", fix)
        if kind == "state":
            return {"type": "state", "data": await self.env.state()}
        if kind == "mcp":
            return {"type": "mcp", "data": await self._call(data)}
        result = await (self.env.step(data) if kind == "step" else self.env.reset(data))
        self._log_doubts()
        return frame_of(result)

    async def _call(self, call: Frame) -> Frame:
        if call.get("method") == frames.CREATE_SESSION:
            return frames.rpc_result(call, {"session_id": self.id})
        if call.get("method") == frames.CLOSE_SESSION:  # it could name any session of the server's
            fix = "close a session with POST /mcp, or a close frame"
            return frames.rpc_error(call, frames.BAD_REQUEST, fix)
        if not self._has_mcp:
            why = "this env has no MCP frames; send steps"
            return frames.rpc_error(call, frames.NO_METHOD, why)
        if isinstance(params := call.get("params"), dict):
            params.pop("session_id", None)
        return await self.env.call(call)

    def _log_doubts(self) -> None:
        """Log each kind of doubt once, since a standard frame has no place for one."""
        for kind, caution in self.env.cautions.items():
            if kind not in self._warned:
                self._warned.add(kind)
                log().warning("doubt", reason=caution)


class Clients:
    """All the gateway's clients, with a task that frees idle ones' envs and ends abandoned ones."""

    def __init__(self, pool: Pool, yield_after: float | None) -> None:
        self._pool = pool
        self._yield_after = yield_after
        self.by_id: dict[str, Client] = {}
        self._warned: set[str] = set()
        self._yielding: set[asyncio.Task[None]] = set()
        self._tasks = TaskOwner()
        self._tasks.spawn(self._watch())

    def add(self) -> Client:
        client = Client(self._pool, self._warned)
        self.by_id[client.id] = client
        return client

    def find(self, session_id: object) -> Client | None:
        return self.by_id.get(session_id) if isinstance(session_id, str) else None

    async def remove(self, client: Client) -> None:
        self.by_id.pop(client.id, None)
        await client.env.aclose()

    async def aclose(self) -> None:
        await self._tasks.aclose()
        for client in list(self.by_id.values()):
            await self.remove(client)

    async def _watch(self) -> None:
        refusals, swept_at = 0, monotonic()
        while True:
            await asyncio.sleep(_TICK)
            stats = self._pool.stats()
            # A client also waits while its env is being built, which is no reason to take one.
            room = min(self._pool.size, self._pool.lender.ceiling)
            if stats.waiting and (stats.leased >= room or stats.refusals > refusals):
                self._make_room(stats.waiting)
            refusals = stats.refusals
            if monotonic() - swept_at > _SOCKETLESS_TIMEOUT / 10:
                swept_at = monotonic()
                for client in list(self.by_id.values()):
                    if not client.has_socket and client.idle_for > _SOCKETLESS_TIMEOUT:
                        await self.remove(client)

    def _make_room(self, wanted: int) -> None:
        """Have up to `wanted` idle clients yield their envs, the unused and longest idle first."""
        after = _YIELD_AFTER if self._yield_after is None else self._yield_after
        idle = [
            client
            for client in self.by_id.values()
            if client.env.can_yield and client.idle_for >= (0 if client.env.is_unused else after)
        ]
        if self._yield_after is None and idle:
            idle = [client for client in idle if not client.env.may_count_resets]
            if not idle and "kept" not in self._warned:
                self._warned.add("kept")
                log().warning("idle_clients_keep_their_envs", advice=_COUNTING_ADVICE)
        idle.sort(key=lambda client: (client.env.is_unused, client.idle_for), reverse=True)
        self._yielding = {task for task in self._yielding if not task.done()}
        for client in idle[: max(wanted - len(self._yielding), 0)]:
            self._yielding.add(self._tasks.spawn(client.yield_slot()))


def _error_frame_for(error: errors.RolloutError) -> Frame:
    """Return the error frame for an error. The link has already redacted any secrets in it."""
    if isinstance(error, errors.EnvError):
        data = {"message": error.message, "code": error.code} | error.details
        return {"type": "error", "data": data}
    code = next(code for kind, code in _CODES.items() if isinstance(error, kind))
    if is_unexplained_timeout(error):  # a silent network is not the step's fault
        code = hosting.EPISODE_LOST
    if isinstance(error, errors.EpisodeLost):
        where = {"step": error.step, "field": error.field, "restartable": error.restartable}
        return frames.error_frame(code, error.message, **where)
    return frames.error_frame(code, error.message)
