"""The link over HTTP, where no socket stands for the env, so each reply is checked."""

import asyncio
import copy
import json
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Any

import anyio

from .backoff import Backoff
from .continuity import EpisodeWatch, Parts, propose_counter, shows_one_env
from .dialects import HttpBodies, unknown_action
from .endpoint import redact
from .errors import (
    ConnectFailed,
    EnvError,
    LinkLost,
    RolloutError,
    Stateless,
    UsageError,
    WrongWire,
)
from .http_server import ONE_ENV, HttpServer
from .link import Link
from .messages import Kind, Reply, Response, StepResult, decode
from .wire.replies import server_error
from .wire.routes import UNKNOWN_FIELDS, Request, Ticket, is_about_the_task
from .wire.shape import how_to_state

_WHEN_LIMITED = Backoff(0.25, 5)
_REFUSALS = (400, 404, 409, 410, 422)


class HttpLink(Link):
    def __init__(self, server: HttpServer) -> None:
        super().__init__(server.endpoint, server.settings, server.links)
        self.ids = server.ids
        self._server = server
        self._task: asyncio.Task[None] | None = None
        self._ticket = Ticket({})
        self._cautions: dict[str, str] = {}
        self._watch: EpisodeWatch | None = None
        self._replies: list[StepResult] = []  # the first and the latest
        self._filled: frozenset[str] = frozenset()  # the state's fields that held something
        self._stepped = False
        self._began = 0.0

    @property
    def may_replay_steps(self) -> bool:
        """With a dialect of an adapter's own, we cannot tell what its reset starts anew."""
        return self._server.keeps_state is True and isinstance(self.dialect, HttpBodies)

    @property
    def cautions(self) -> dict[str, str]:
        return dict(self._cautions)

    @property
    def wire(self) -> dict[str, str]:
        return {"transport": "http", **self._server.wire, **self.dialect.known_wire}

    def lookup(self, path: str) -> Request:
        return self._server.routes.lookup(path, self._ticket)

    def is_silent(self, seconds: float) -> bool:
        is_playing = self._watch is not None and not self._replies[-1].done
        return is_playing and super().is_silent(seconds)

    async def aclose(self) -> None:
        try:
            if not self.busy:
                await self._end_session()
        finally:
            self.abort()

    def _write(self, kind: Kind, body: bytes) -> None:
        self._task = self._server.tasks.spawn(self._run(kind, body))

    def _disconnect(self) -> None:
        self._server.release(self)
        if self._task is not None:
            self._task.cancel()

    async def _run(self, kind: Kind, body: bytes) -> None:
        converse = {"reset": self._reset, "step": self._step}.get(kind, self._state)
        try:
            reply, raw = await converse(body)
        except UsageError as error:
            self._answer(self._signed(error))
        except ConnectFailed as error:
            # A gateway's 5xx can come after the env ran the request; 429 and no answer cannot.
            lost = LinkLost(error.message, status=error.status, retry_after=error.retry_after)
            self._fail(lost, sent=error.status not in (None, 429))
        except RolloutError as error:
            self._receive_error(error)
        except Exception as error:
            self._fail_to_read(error)
        else:
            self._deliver(reply, raw)

    async def _reset(self, body: bytes) -> tuple[Reply, bytes]:
        server, task = self._server, json.loads(body)
        await self._end_session()
        request, proposed = server.routes.reset_request(task)
        self._watch, self._stepped, self._began = None, False, monotonic()
        async with server.resetting():
            response = await self._call("reset", request)
            first = self._result("reset", response)
            sources = [first.metadata, first.observation, response.headers]
            self._ticket = replace(
                server.routes.ticket(proposed, sources), cookies=response.cookies
            )
            server.claim(self, self._ticket)
        self._replies = [copy.copy(first)] * 2  # an adapter changes the one that it is given
        self._cautions = dict(server.routes.cautions(task, stateless=not server.keeps_state))
        await self._start_watching(first)
        return first, response.body

    async def _step(self, body: bytes) -> tuple[Reply, bytes]:
        server = self._server
        if self._stepped and not server.keeps_state:
            raise _stateless()
        if not self._stepped:
            self._require_shape(body)
        request = server.routes.step_request(body, self._ticket)
        try:
            response = await self._call("step", request)
            result = self._result("step", response)
        except EnvError as error:
            if error.status not in (None, 422, 500) and await self._has_lost_the_episode(body):
                raise LinkLost(
                    f"the server may have lost the episode ({error.message:.200})"
                ) from None
            await self._confirm(None)
            raise
        server.note_accepted(body)
        if self._replies and not self._stepped:
            self._require_our_task(result)
        self._stepped = True
        self._note_fields(body)
        if server.keeps_state is None:
            await self._look_for_state()
            self._require_shape(body)
        await self._confirm(result)
        await server.no_reset_in_doubt()
        if result.done:
            server.release(self)
        return result, response.body

    async def _state(self, body: bytes) -> tuple[Reply, bytes]:
        route = self._server.routes.state
        if not self._server.keeps_state:
            raise _stateless()
        if route is None or self._kind not in ("state", "step"):
            raise _no_state()
        if route.names("path") and not self._replies:
            raise EnvError(f"{route.path} needs what a reset gives; reset first")
        response = await self._call("state", self._server.routes.lookup(route, self._ticket))
        state = self.dialect.parse("state", response.body)
        if self._watch and (objection := self._watch.objection_to_state(self._id_in(state))):
            raise self._not_ours(objection)
        return state, response.body

    def _result(self, kind: Kind, response: Response) -> StepResult:
        result = self.dialect.parse(kind, response.body)
        assert isinstance(result, StepResult)
        return result

    def _require_shape(self, action: bytes) -> None:
        """A step of the wrong shape is often accepted, so none is sent on a guess."""
        server, wire = self._server, self.dialect.wire
        if self._settings.assumes or not server.keeps_state:
            return
        if not (server.routes.says_action or wire.action or wire.action_key):
            raise unknown_action("its step declares no fields")
        server.routes.require_task(self._ticket, action)

    def _require_our_task(self, result: StepResult) -> None:
        """A server with an env for each task steps its default one, unless it is told which."""
        if self._server.routes.says_action or self.dialect.wire.session or self._settings.assumes:
            return
        was, now = ({**each.observation, **each.metadata} for each in (self._replies[0], result))
        for name, given in self._ticket.values.items():
            if is_about_the_task(name) and was.get(name) == given != now.get(name, given):
                raise WrongWire(
                    f"the first step was answered for another {name}, {now[name]!r:.100}. Say "
                    "whether each step must name it, or the server has one env, with "
                    + how_to_state("session", name, "global")
                )

    def _note_fields(self, action: bytes) -> None:
        """pydantic drops the keys that it does not know, and plays the default action."""
        server, key = self._server, UNKNOWN_FIELDS
        server.knows_an_action = server.knows_an_action or server.routes.knows(action)
        if server.knows_an_action:
            self._cautions.pop(key, None)
        else:
            self._cautions[key] = (
                "the action has none of the fields that the server takes, so it may play its "
                f"default. Use these: {server.routes.takes()}"
            )

    async def _start_watching(self, first: StepResult) -> None:
        server = self._server
        if not server.keeps_state or self.dialect.wire.watch == "off":
            return
        state = await self._peek() if server.state_tells else {}
        if server.steady_id is None:  # some servers make one up each time that they are asked
            again = await self._peek() if state else {}
            server.steady_id = state.get("episode_id") == again.get("episode_id")
            counter = server.counter(None)
            counts = (
                counter.read({"state": state}) if counter else propose_counter({"state": state})
            )
            server.state_tells &= bool(self._id_in(state)) or counts is not None
            server.state_keys, server.filled_keys = frozenset(state), _filled(state)
            if self._settings.scored and not self._id_in(state):
                server.tasks.spawn(server.watch_for_outages())
        self._filled = _filled(state) if state else server.filled_keys
        self._watch = EpisodeWatch(_parts(first, state), self._id_in(state))

    async def _confirm(self, result: StepResult | None) -> None:
        """Raise `LinkLost` if the step ran in another episode. `None` is for one that failed."""
        if result is not None:
            if self._is_anothers(result):
                self._server.find_shared(self, "a step was answered from another session")
                raise LinkLost("the server answered from another session")
            if self._replies and not self.dialect.continues(
                self._replies[0], self._replies[1], result
            ):
                raise LinkLost("the server has started the session afresh")
            self._replies[1:] = [copy.copy(result)] if self._replies else []
        if self._watch is not None:
            server, done = self._server, result is not None and result.done
            state = await self._state_after_a_step(done)
            parts = _parts(result, state)
            objection = self._watch.objection(
                server.counter(parts if result else None),
                parts,
                self._id_in(state),
                done=done,
                wary=server.is_wary,
            )
            if objection:
                raise self._not_ours(objection)

    async def _state_after_a_step(self, done: bool) -> dict[str, Any]:
        """A restarted server may answer a step with a 200, but its state is then gone."""
        server = self._server
        if not (server.state_tells or (done and server.state_keys)):
            return {}
        state = await self._peek()
        self._filled = _filled(state)
        is_gone = bool(server.state_keys) and server.state_keys.isdisjoint(state)
        if done and server.clears_state is None:
            server.clears_state = is_gone
        if is_gone and not (done and server.clears_state):
            raise self._not_ours("its state has none of the fields that it had")
        return state

    def _is_anothers(self, result: StepResult) -> bool:
        name, ours = self._ticket.session or (None, None)
        echoed = result.metadata.get(name or "") or result.observation.get(name)
        return bool(
            name
            and echoed
            and not is_about_the_task(name)
            and str(echoed) != str(ours)
            and not result.done
        )

    async def _has_lost_the_episode(self, action: bytes) -> bool:
        """A refusal may be of the action, or come from a server that has been restarted.

        The state shows which. Without one, or if a field of it has been emptied, the refusal is
        the action's once it has come twice.
        """
        server = self._server
        if not server.keeps_state or self.dialect.wire.watch == "off":
            return False
        has_one_state = server.state_keys and not self._ticket.session
        if not (has_one_state or server.routes.state_names_the_session):
            return not server.was_refused_before(action, self._began)
        try:
            state, _ = await self._state(b"")
        except EnvError:
            return True
        if not (isinstance(state, dict) and state.keys() >= server.state_keys):
            return True
        is_emptied = not self._id_in(state) and self._filled - _filled(state)
        return bool(is_emptied) and not server.was_refused_before(action, self._began)

    def _not_ours(self, objection: str) -> LinkLost:
        return LinkLost(
            f"the server's env was restarted, or reset by another client ({objection}; if the env "
            f"does that by itself, use {how_to_state('watch', 'off')})"
        )

    def _id_in(self, state: Any) -> Any:
        return state.get("episode_id") if self._server.steady_id else None

    async def _peek(self) -> dict[str, Any]:
        """The state, or nothing if it tells nothing. A session's own id is guard enough."""
        server, route = self._server, self._server.routes.state
        if route is None or not server.one_at_a_time:
            return {}
        try:
            return decode(
                (await self._call("state", server.routes.lookup(route, self._ticket))).body
            )
        except (LinkLost, ConnectFailed) as error:
            raise LinkLost(f"cannot confirm whose episode this is: {error.message}") from None
        except RolloutError:
            return {}

    async def _look_for_state(self) -> None:
        """A stock server's factory may return one env each time, which only its state shows."""
        server = self._server
        tells = server.first_state.keys() & {"episode_id", "step_count"}
        states = [await server.read_state() if tells else {} for _ in range(2)]
        if server.keeps_state is None:
            server.keeps_state = shows_one_env(server.first_state, *states)
            if server.keeps_state:
                self._cautions = dict(server.routes.cautions(self._ticket.values, stateless=False))
                server.find_shared(self, ONE_ENV)
            else:
                server.warn_stateless()

    async def _end_session(self) -> None:
        ticket, self._ticket = self._ticket, Ticket({})
        self._server.release(self)
        with suppress(RolloutError), anyio.move_on_after(self._settings.connect_timeout):
            if request := self._server.routes.close_request(ticket):
                await self._server.http.send(request)

    async def _call(self, kind: Kind, request: Request) -> Response:
        if not self._settings.resends:
            return await self._call_once(kind, request)
        # A 429 was not run, so it can be sent again, while half of the time to reply remains.
        last_try = self._deadline - self._settings.reply_timeout / 2
        return await _WHEN_LIMITED.retry(
            lambda: self._call_once(kind, request),
            when=lambda error: isinstance(error, ConnectFailed) and error.status == 429,
            until=lambda: last_try,
        )

    async def _call_once(self, kind: Kind, request: Request) -> Response:
        server = self._server
        response = await (server.http.send(request) if kind == "state" else server.change(request))
        if response.cookies and kind == "step":
            self._ticket = replace(
                self._ticket, cookies={**self._ticket.cookies, **response.cookies}
            )
        if 200 <= response.status < 300:
            server.answered.add(kind)
            return response
        if response.status not in (*_REFUSALS, 405, 500):
            raise server.http.rejection(response)
        said = redact(self._endpoint, response.body[:20_000].decode(errors="replace"))
        has_route = kind in server.answered or server.routes.is_declared(kind)
        if response.status == 405 or (response.status == 404 and not has_route):
            if kind == "state":
                raise _no_state()
            raise WrongWire(
                f"HTTP {response.status} for {request.method} {request.path:.200} ({said:.200}); "
                f"check the address and its path, or give {how_to_state(f'{kind}_route', '/PATH')}",
                status=response.status,
            )
        code = "EXECUTION_ERROR" if response.status == 500 else "VALIDATION_ERROR"
        advice = (
            None if response.status == 500 and server.routes.says_action else server.advice(kind)
        )
        error = server_error({"code": code, "message": said}, advice)
        error.status = response.status
        raise error


def _parts(result: StepResult | None, state: dict[str, Any]) -> Parts:
    reply = {"observation": result.observation, "metadata": result.metadata} if result else {}
    return {"state": state, **reply}


def _filled(state: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in state.items() if value)


def _stateless() -> Stateless:
    return Stateless(
        "this server builds a new env for each HTTP request, so it keeps no state and cannot carry "
        "an episode past one step; use the WebSocket transport. If it does keep one env, say so "
        f"with {how_to_state('session', 'global')}"
    )


def _no_state() -> UsageError:
    fix = how_to_state("state_route", "/PATH")
    return UsageError(f"this server has no /state; do without it, or give {fix}")
