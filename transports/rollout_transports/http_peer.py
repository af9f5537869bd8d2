"""What the client knows of one env server that it reaches over HTTP."""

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
from .wire.routes import EpisodeKeys, Request, Routes
from .wire.shape import wire_hint

if TYPE_CHECKING:
    from .http_client import HttpClient

ONE_ENV = "the server keeps one env for all its callers"
_DEFAULT_DURATION = 3  # seconds that a request may take, until one of its kind has been timed
_MARGIN = 0.1
_GATEWAY_ERRORS = (502, 503, 504)
_MAY_HAVE_RUN = (408, *_GATEWAY_ERRORS)
_MAX_REFUSALS = 10_000
_MIN_ABANDONED_WAIT = 10
_CHECK_EVERY = 0.25  # seconds, which is less than a Python server takes to start


class HttpPeer:
    """The state that all links to one HTTP server share, which keeps their episodes apart.

    It records whether the server has one env or many, which link holds which session id, and which
    abandoned requests may still change the env.
    """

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
        """Whether a step runs in the env that was reset. `None` until the first step shows it."""
        self.first_state: dict[str, Any] = {}
        """A stock server's state before any step, to compare with its state after one."""
        self.state_shows_restarts = True
        """Whether reading the state can show a restart."""
        self.has_stable_id: bool | None = None
        """Whether the state's `episode_id` is the same when it is read twice."""
        self.state_keys: frozenset[str] = frozenset()
        """The fields of the state just after a reset."""
        self.nonempty_keys: frozenset[str] = frozenset()
        """The `state_keys` whose values were not null, 0 or empty."""
        self.clears_state: bool | None = None
        """Whether the env empties its state when an episode ends, as the first one showed."""
        self.answered: set[Kind] = set()
        """The kinds of request that have succeeded, and so have a route."""
        self._counter_path = self.settings.dialect.wire.counter
        self._counter: StepCounter | None = None
        self.saw_declared_action = False
        self.ids = frozenset(f"{at}{name}" for name in routes.id_names for at in ("", "metadata."))
        self.one_at_a_time: str | None = None
        """Why the server can hold only one session, or `None` if it can hold more."""
        if keeps_state and not routes.has_session_ids:
            self.one_at_a_time = self._explain_one_env()
        elif keeps_state is None and not routes.is_stock:
            self.one_at_a_time = "the server does not say whether its callers share one env"
        self._refused: dict[int, float] = {}
        self._holders: dict[str, Link] = {}
        self._held: dict[Link, str] = {}
        self._ids_seen: set[str] = set()
        self._resets = asyncio.Lock()
        self._slowest: dict[str, float] = {}
        self._abandoned: dict[asyncio.Task[Any], float] = {}
        self._likely_ended_at = self._may_land_until = 0.0

    @property
    def wire(self) -> dict[str, str]:
        shape, routes = self.routes.wire, self.routes
        if routes.session and routes.has_session_ids and not self.one_at_a_time:
            shape["session"] = routes.session.name
        return shape | ({"counter": self._counter_path} if self._counter_path else {})

    def counter(self, first_step: Parts | None) -> StepCounter | None:
        """Return the counter of steps. If none is stated, the first good step shows its field."""
        if self._counter_path is None and first_step is not None:
            self._counter_path = propose_counter(first_step) or "none"
        if self._counter is None and self._counter_path not in (None, "none"):
            self._counter = StepCounter(str(self._counter_path))
        return self._counter

    @property
    def has_abandoned_requests(self) -> bool:
        """Whether a request that was never answered may yet change the env."""
        return bool(self._abandoned) or monotonic() < self._may_land_until

    async def read_state(self) -> dict[str, Any]:
        timeout = self.settings.connect_timeout
        try:
            return await self.http.fetch_optional("/state", timeout=timeout) or {}
        except ConnectFailed as error:
            raise LinkLost(error.message) from None

    async def watch_for_outages(self) -> None:
        """Drop idle links when the server is down: without episode ids, no restart shows later."""
        while True:
            await anyio.sleep(_CHECK_EVERY)
            if any(link.is_idle_for(_CHECK_EVERY) for link in self.links) and await self._is_down():
                for link in [each for each in self.links if each.is_idle_for(0)]:
                    link.abort("the server was down between two steps")

    async def _is_down(self) -> bool:
        with anyio.move_on_after(self.settings.connect_timeout):
            try:  # OPTIONS runs none of the env's code
                response = await self.http.send(Request("OPTIONS", "/health"))
                return response.status in _GATEWAY_ERRORS
            except RolloutError as error:
                return isinstance(error, ConnectFailed | LinkLost)
        return False

    def warn_stateless(self) -> None:
        log(endpoint=self.endpoint.url).warning(
            "stateless_http", caution="the step runs in a new env, which never saw the reset"
        )

    def advice(self, kind: Kind) -> str | None:
        """Return advice for a request of this `kind` that the server refused."""
        routes = self.routes
        if kind == "state" or routes.is_stock:
            return None
        if kind == "reset":
            if routes.declares_reset:
                return f"its reset takes: {', '.join(routes.reset.names()) or 'any object':.300}"
            return f"check the arguments, or try {wire_hint('reset', 'query')}"
        if routes.declares_action:
            fields = routes.list_action_fields()
            return f"its action has: {fields}" if fields else "check the action"
        other = "bare" if routes.action == "wrapped" else "wrapped"
        return f"check the action, or try {wire_hint('action', other)}"

    @asynccontextmanager
    async def reset_turn(self) -> AsyncIterator[None]:
        """Make resets take turns, until the server has given out two different session ids."""
        if self._ids_unproven():
            async with self._resets:
                if self._ids_unproven():
                    yield
                    return
        yield

    async def wait_for_unproven_reset(self) -> None:
        """Wait for a reset whose reply may show that it took over the env of the last step."""
        if self._resets.locked():
            async with self._resets:
                pass

    def claim(self, link: Link, keys: EpisodeKeys) -> None:
        """Record that `link` holds a session id. A missing or repeated id means a shared env."""
        if self.one_at_a_time or not self.keeps_state:
            return
        name = str(keys.session[1]) if keys.session else str(keys.cookies or "")
        if not name or name in self._holders or (self._ids_unproven() and name in self._ids_seen):
            self.note_shared_env(link, "the server does not give each reset an id of its own")
            return
        self._holders[name], self._held[link] = link, name
        if self._ids_unproven():
            self._ids_seen.add(name)

    def was_refused_before(self, action: bytes, began: float) -> bool:
        """Return whether `action` was also refused before `began`, and not accepted since."""
        if len(self._refused) > _MAX_REFUSALS:
            self._refused.clear()
        return self._refused.setdefault(hash(action), monotonic()) < began

    def note_accepted(self, action: bytes) -> None:
        if self._refused:  # hashing a large action is not free
            self._refused.pop(hash(action), None)

    def release(self, link: Link) -> None:
        self._holders.pop(self._held.pop(link, ""), None)

    def note_shared_env(self, link: Link, why: str) -> None:
        """Allow one session from now on, and drop all links if their episodes may have mixed."""
        self.one_at_a_time = self.one_at_a_time or why
        if others := self.links - {link}:
            for other in others:
                other.abort(why)
            raise LinkLost(why)

    def _ids_unproven(self) -> bool:
        return bool(self.keeps_state and not self.one_at_a_time and len(self._ids_seen) < 2)

    def _explain_one_env(self) -> str:
        if self.routes.session and not self.settings.dialect.wire.session:
            fix = wire_hint("session", self.routes.session.name)
            return f"{ONE_ENV}, as far as it says; if each id has an env of its own, use {fix}"
        return ONE_ENV

    async def send_tracked(self, request: Request) -> Response:
        """Send a reset or a step, and keep track of it even if the caller is cancelled.

        A server goes on running an abandoned request, which may then land in the next episode.
        """
        if not self.one_at_a_time and self.keeps_state is False:
            return await self.http.send(request)
        began = monotonic()
        sending = self.tasks.spawn(self._send_timed(request))
        try:
            await asyncio.wait([sending])
        except asyncio.CancelledError:
            if self.one_at_a_time and not sending.done():
                self._abandoned[sending] = monotonic()
                sending.add_done_callback(self._on_abandoned_done)
            else:
                sending.cancel()
            raise
        outcome = sending.result()
        if isinstance(outcome, LinkLost) or getattr(outcome, "status", 0) in _MAY_HAVE_RUN:
            duration = self._slowest.get(self._kind_of(request))
            wait = _DEFAULT_DURATION if duration is None else 2 * duration + _MARGIN
            self._likely_ended_at = began + min(wait, self.settings.reply_timeout)
            self._may_land_until = began + self.settings.reply_timeout
        if isinstance(outcome, RolloutError):
            raise outcome
        return outcome

    async def wait_for_abandoned(self) -> None:
        """Wait until the abandoned requests have surely, or very likely, ended."""
        limit = max(self.settings.reply_timeout, _MIN_ABANDONED_WAIT)
        while self.one_at_a_time:
            now = monotonic()
            awaited = {task: at for task, at in self._abandoned.items() if at + limit > now}
            if awaited:
                await asyncio.wait(awaited, timeout=max(awaited.values()) + limit - now)
            elif self._likely_ended_at > now:
                await anyio.sleep(self._likely_ended_at - now)
            else:
                return

    async def _send_timed(self, request: Request) -> Response | RolloutError:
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

    def _on_abandoned_done(self, request: asyncio.Task[Any]) -> None:
        del self._abandoned[request]
        if not request.cancelled() and isinstance(request.result(), LinkLost):
            self._likely_ended_at = monotonic() + _DEFAULT_DURATION
            self._may_land_until = monotonic() + self.settings.reply_timeout
        for link in list(self.links):
            link.abort("a request of an earlier episode ended during this one")


async def describe_peer(
    http: "HttpClient", api: Api, links: set[Link], tasks: TaskOwner
) -> HttpPeer:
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
    server = HttpPeer(http, routes, keeps_state, links, tasks)
    if keeps_state is None:
        server.first_state = await server.read_state()
    elif looks_stock and not keeps_state:
        server.warn_stateless()
    return server


async def has_stock_routes(http: "HttpClient") -> bool:
    """Return whether it has `/state`, and `/schema`, which came when HTTP became stateless."""
    for path in ("/schema", "/state"):
        if await http.fetch_optional(path, timeout=http.settings.connect_timeout) is None:
            return False
    return True
