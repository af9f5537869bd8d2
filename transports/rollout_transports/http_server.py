"""What the links to one HTTP server share: its shape, its sessions, and its unanswered requests."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from time import monotonic
from typing import TYPE_CHECKING, Any

import anyio

from .concurrency import TaskOwner
from .continuity import Parts, StepCounter, propose_counter
from .errors import ConnectFailed, LinkLost, RolloutError, WrongWire
from .events import log
from .link import Link
from .messages import Kind, Response
from .wire.openapi import Api
from .wire.routes import Request, Routes, Ticket
from .wire.shape import how_to_state

if TYPE_CHECKING:
    from .http_client import HttpClient

ONE_ENV = "the server keeps one env for all its callers"
_UNKNOWN_PACE = 3  # seconds that a request may take, until one of its kind has been timed
_MARGIN = 0.1
_NO_SERVER = (502, 503, 504)
_MOST_REFUSALS = 10_000
_LEAST_PATIENCE = 10
_LOOK_EVERY = 0.25  # seconds, which is less than a Python server takes to start


class HttpServer:
    def __init__(
        self,
        http: "HttpClient",
        routes: Routes,
        keeps_state: bool | None,
        links: set[Link],
        tasks: TaskOwner,
    ) -> None:
        self.http, self.endpoint, self.settings = http, http.endpoint, http.settings
        self.routes, self.links, self.tasks = routes, links, tasks
        self.keeps_state = keeps_state
        """`None` until the first step has shown it."""
        self.first_state: dict[str, Any] = {}
        self.state_tells = True
        """Whether reading the state can show a restart."""
        self.steady_id: bool | None = None
        """Whether the state's `episode_id` is the same when it is read twice."""
        self.state_keys: frozenset[str] = frozenset()
        """The fields of its state just after a reset, if it has one."""
        self.filled_keys: frozenset[str] = frozenset()
        """Those of them that were not null, 0 or empty."""
        self.clears_state: bool | None = None
        """Whether the first episode to end left no state, which is then the env's own way."""
        self.answered: set[Kind] = set()
        """The kinds of request that have succeeded, and so have a route."""
        self._counter_path = self.settings.dialect.wire.counter
        self._counter: StepCounter | None = None
        self.knows_an_action = False
        self.ids = frozenset(f"{at}{name}" for name in routes.id_names for at in ("", "metadata."))
        self.one_at_a_time: str | None = None
        """Why it can hold only one session, if so."""
        if keeps_state and not routes.names_sessions:
            self.one_at_a_time = self._why_one()
        elif keeps_state is None and not routes.is_stock:
            self.one_at_a_time = "the server does not say whether its callers share one env"
        self._refused: dict[int, float] = {}
        self._holders: dict[str, Link] = {}
        self._held: dict[Link, str] = {}
        self._ids_seen: set[str] = set()
        self._resets = asyncio.Lock()
        self._slowest: dict[str, float] = {}
        self._strays: dict[asyncio.Task[Any], float] = {}
        self._quiet_at = self._wary_until = 0.0

    @property
    def wire(self) -> dict[str, str]:
        shape, routes = self.routes.wire, self.routes
        if routes.session and routes.names_sessions and not self.one_at_a_time:
            shape["session"] = routes.session.name
        return shape | ({"counter": self._counter_path} if self._counter_path else {})

    def counter(self, first_step: Parts | None) -> StepCounter | None:
        """Unless it is stated, the first step that succeeds shows which field counts steps."""
        if self._counter_path is None and first_step is not None:
            self._counter_path = propose_counter(first_step) or "none"
        if self._counter is None and self._counter_path not in (None, "none"):
            self._counter = StepCounter(str(self._counter_path))
        return self._counter

    @property
    def is_wary(self) -> bool:
        """Whether a request that was never answered may yet change the env."""
        return bool(self._strays) or monotonic() < self._wary_until

    async def read_state(self) -> dict[str, Any]:
        timeout = self.settings.connect_timeout
        try:
            return await self.http.fetch_optional("/state", timeout=timeout) or {}
        except ConnectFailed as error:
            raise LinkLost(error.message) from None

    async def watch_for_outages(self) -> None:
        """With no episode id to read, a restart between steps may show only while it lasts."""
        while True:
            await anyio.sleep(_LOOK_EVERY)
            if any(link.is_silent(_LOOK_EVERY) for link in self.links) and await self._is_down():
                for link in [each for each in self.links if each.is_silent(0)]:
                    link.drop("the server was down between two steps")

    async def _is_down(self) -> bool:
        with anyio.move_on_after(self.settings.connect_timeout):
            try:  # OPTIONS runs none of the env's code
                return (await self.http.send(Request("OPTIONS", "/health"))).status in _NO_SERVER
            except RolloutError as error:
                return isinstance(error, ConnectFailed | LinkLost)
        return False

    def warn_stateless(self) -> None:
        log(endpoint=self.endpoint.url).warning(
            "stateless_http", caution="the step runs in a new env, which never saw the reset"
        )

    def advice(self, kind: Kind) -> str | None:
        """For a request that was refused."""
        routes = self.routes
        if kind == "state" or routes.is_stock:
            return None
        if kind == "reset":
            if routes.says_reset:
                return f"its reset takes: {', '.join(routes.reset.names()) or 'any object':.300}"
            return f"check the arguments, or try {how_to_state('reset', 'query')}"
        if routes.says_action:
            return f"its action has: {routes.takes()}" if routes.takes() else "check the action"
        other = "bare" if routes.action == "wrapped" else "wrapped"
        return f"check the action, or try {how_to_state('action', other)}"

    # Sessions. A server that seems to name them is believed once it has given two different ids.

    @asynccontextmanager
    async def resetting(self) -> AsyncIterator[None]:
        if self._ids_in_doubt():
            async with self._resets:
                if self._ids_in_doubt():
                    yield
                    return
        yield

    async def no_reset_in_doubt(self) -> None:
        """Wait for a reset whose reply may show that it took over the env of the step just made."""
        if self._resets.locked():
            async with self._resets:
                pass

    def claim(self, link: Link, ticket: Ticket) -> None:
        if self.one_at_a_time or not self.keeps_state:
            return
        name = str(ticket.session[1]) if ticket.session else str(ticket.cookies or "")
        if not name or name in self._holders or (self._ids_in_doubt() and name in self._ids_seen):
            self.find_shared(link, "the server does not give each reset an id of its own")
            return
        self._holders[name], self._held[link] = link, name
        if self._ids_in_doubt():
            self._ids_seen.add(name)

    def was_refused_before(self, action: bytes, began: float) -> bool:
        """Whether an older episode was refused it too, and none since has had it accepted."""
        if len(self._refused) > _MOST_REFUSALS:
            self._refused.clear()
        return self._refused.setdefault(hash(action), monotonic()) < began

    def note_accepted(self, action: bytes) -> None:
        if self._refused:
            self._refused.pop(hash(action), None)

    def release(self, link: Link) -> None:
        self._holders.pop(self._held.pop(link, ""), None)

    def find_shared(self, link: Link, why: str) -> None:
        """From now on, one at a time. Episodes that were side by side may have mixed."""
        self.one_at_a_time = self.one_at_a_time or why
        if others := self.links - {link}:
            for other in others:
                other.drop(why)
            raise LinkLost(why)

    def _ids_in_doubt(self) -> bool:
        return bool(self.keeps_state and not self.one_at_a_time and len(self._ids_seen) < 2)

    def _why_one(self) -> str:
        if self.routes.session and not self.settings.dialect.wire.session:
            fix = how_to_state("session", self.routes.session.name)
            return f"{ONE_ENV}, as far as it says; if each id has an env of its own, use {fix}"
        return ONE_ENV

    # Strays. A server goes on with a request that nobody waits for, in whatever episode is next.

    async def change(self, request: Request) -> Response:
        """Send a request that changes the env. If the caller leaves, it is still listened to."""
        if not self.one_at_a_time and self.keeps_state is False:
            return await self.http.send(request)
        began = monotonic()
        sending = self.tasks.spawn(self._timed(request))
        try:
            await asyncio.wait([sending])
        except asyncio.CancelledError:
            if self.one_at_a_time and not sending.done():
                self._strays[sending] = monotonic()
                sending.add_done_callback(self._landed)
            else:
                sending.cancel()
            raise
        outcome = sending.result()
        if isinstance(outcome, LinkLost) or getattr(outcome, "status", 0) in (408, *_NO_SERVER):
            pace = self._slowest.get(self._kind_of(request))
            wait = _UNKNOWN_PACE if pace is None else 2 * pace + _MARGIN
            self._quiet_at = began + min(wait, self.settings.reply_timeout)
            self._wary_until = began + self.settings.reply_timeout
        if isinstance(outcome, RolloutError):
            raise outcome
        return outcome

    async def quiet(self) -> None:
        """Wait until the requests that were left unanswered have surely, or very likely, ended."""
        patience = max(self.settings.reply_timeout, _LEAST_PATIENCE)
        while self.one_at_a_time:
            now = monotonic()
            awaited = {task: at for task, at in self._strays.items() if at + patience > now}
            if awaited:
                await asyncio.wait(awaited, timeout=max(awaited.values()) + patience - now)
            elif self._quiet_at > now:
                await anyio.sleep(self._quiet_at - now)
            else:
                return

    async def _timed(self, request: Request) -> Response | RolloutError:
        began, kind = monotonic(), self._kind_of(request)
        try:
            response = await self.http.send(request)
        except RolloutError as error:
            return error
        if response.status < 300:
            self._slowest[kind] = max(self._slowest.get(kind, 0), monotonic() - began)
        return response

    def _kind_of(self, request: Request) -> str:
        return "reset" if request.path.startswith(self.routes.reset.path.split("{")[0]) else "step"

    def _landed(self, stray: asyncio.Task[Any]) -> None:
        del self._strays[stray]
        if not stray.cancelled() and isinstance(stray.result(), LinkLost):
            self._quiet_at = monotonic() + _UNKNOWN_PACE
            self._wary_until = monotonic() + self.settings.reply_timeout
        for link in list(self.links):
            link.drop("a request of an earlier episode ended during this one")


async def describe_server(
    http: "HttpClient", api: Api, links: set[Link], tasks: TaskOwner
) -> HttpServer:
    """Learn a server's shape from what the user states and what the server declares."""
    wire = http.settings.dialect.wire
    routes = Routes(wire, api)
    if "/mcp" in api.paths and not (api.find("step", "POST") or wire.step_route):
        raise WrongWire(
            "this server has no /reset or /step, as with OPENENV_MODE=production; use "
            "WebSocket, by leaving out --transport http",
            endpoint=http.endpoint.url,
        )
    keeps_state: bool | None = wire.session != "stateless"
    looks_stock = routes.is_stock or (
        not api.paths and not wire.action and await has_stock_routes(http)
    )
    if looks_stock and not wire.session:
        keeps_state = None if http.settings.scored else False
    server = HttpServer(http, routes, keeps_state, links, tasks)
    if keeps_state is None:
        server.first_state = await server.read_state()
    elif looks_stock and not keeps_state:
        server.warn_stateless()
    return server


async def has_stock_routes(http: "HttpClient") -> bool:
    """`/schema` came in the release in which HTTP became stateless."""
    for path in ("/schema", "/state"):
        if await http.fetch_optional(path, timeout=http.settings.connect_timeout) is None:
            return False
    return True
