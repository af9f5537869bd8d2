"""The link to an env over HTTP."""

import asyncio
import copy
import json
from contextlib import suppress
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
from .http_peer import ONE_ENV, HttpPeer
from .link import Link
from .messages import Kind, Reply, Response, StepResult, decode
from .wire.replies import server_error
from .wire.routes import UNKNOWN_FIELDS, EpisodeKeys, Request, is_task_field
from .wire.shape import wire_hint

_RATE_LIMIT_BACKOFF = Backoff(0.25, 5)
_REFUSALS = (400, 404, 409, 410, 422)


class HttpLink(Link):
    """A `Link` that sends each request over HTTP.

    No socket ties it to one env instance, so it checks each reply for signs that the server was
    restarted, or that another client reset the env.
    """

    def __init__(self, server: HttpPeer) -> None:
        super().__init__(server.endpoint, server.settings, server.links)
        self.ids = server.ids
        self._server = server
        self._task: asyncio.Task[None] | None = None
        self._keys = EpisodeKeys({})
        self._cautions: dict[str, str] = {}
        self._watch: EpisodeWatch | None = None
        self._replies: list[StepResult] = []  # the first and the latest
        self._nonempty: frozenset[str] = frozenset()  # the state's fields that held something
        self._stepped = False
        self._began = 0.0

    @property
    def may_replay_steps(self) -> bool:
        """False with an adapter's own dialect, since we cannot tell what its reset clears."""
        return self._server.keeps_state is True and isinstance(self.dialect, HttpBodies)

    @property
    def cautions(self) -> dict[str, str]:
        return dict(self._cautions)

    @property
    def wire(self) -> dict[str, str]:
        return {"transport": "http", **self._server.wire, **self.dialect.known_wire}

    def lookup(self, path: str) -> Request:
        return self._server.routes.lookup(path, self._keys)

    def is_idle_for(self, seconds: float) -> bool:
        is_playing = self._watch is not None and not self._replies[-1].done
        return is_playing and super().is_idle_for(seconds)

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
        handle = {"reset": self._reset, "step": self._step}.get(kind, self._state)
        try:
            reply, raw = await handle(body)
        except UsageError as error:
            self._deliver_error(self._with_endpoint(error))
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
        async with server.reset_turn():
            response = await self._call("reset", request)
            first = self._result("reset", response)
            sources = [first.metadata, first.observation, response.headers]
            self._keys = server.routes.episode_keys(proposed, sources)
            self._keys.cookies.update(response.cookies)
            server.claim(self, self._keys)
        self._replies = [copy.copy(first)] * 2  # an adapter changes the one that it is given
        self._cautions = dict(server.routes.cautions(task, stateless=not server.keeps_state))
        await self._start_watching(first)
        return first, response.body

    async def _step(self, body: bytes) -> tuple[Reply, bytes]:
        server = self._server
        if self._stepped and not server.keeps_state:
            raise _stateless_error()
        if not self._stepped:
            self._require_shape(body)
        request = server.routes.step_request(body, self._keys)
        try:
            response = await self._call("step", request)
            result = self._result("step", response)
        except EnvError as error:
            if error.status not in (None, 422, 500) and await self._has_lost_the_episode(body):
                raise LinkLost(
                    f"the server may have lost the episode ({error.message:.200})"
                ) from None
            await self._require_same_episode(None)
            raise
        server.note_accepted(body)
        if self._replies and not self._stepped:
            self._require_our_task(result)
        self._stepped = True
        self._warn_of_unknown_fields(body)
        if server.keeps_state is None:
            await self._detect_shared_env()
            self._require_shape(body)
        await self._require_same_episode(result)
        await server.wait_for_unproven_reset()
        if result.done:
            server.release(self)
        return result, response.body

    async def _state(self, body: bytes) -> tuple[Reply, bytes]:
        route = self._server.routes.state
        if not self._server.keeps_state:
            raise _stateless_error()
        if route is None or self._kind not in ("state", "step"):
            raise _no_state_error()
        if route.names("path") and not self._replies:
            raise EnvError(f"{route.path} needs what a reset gives; reset first")
        response = await self._call("state", self._server.routes.lookup(route, self._keys))
        state = self.dialect.parse("state", response.body)
        if self._watch and (problem := self._watch.check_episode_id(self._id_in(state))):
            raise self._episode_replaced(problem)
        return state, response.body

    def _result(self, kind: Kind, response: Response) -> StepResult:
        result = self.dialect.parse(kind, response.body)
        assert isinstance(result, StepResult)
        return result

    def _require_shape(self, action: bytes) -> None:
        """Raise `WrongWire` if an action's shape is unknown: servers often accept a wrong one."""
        server, wire = self._server, self.dialect.wire
        if self._settings.assumes or not server.keeps_state:
            return
        if not (server.routes.declares_action or wire.action or wire.action_key):
            raise unknown_action("its step declares no fields")
        server.routes.require_task(self._keys, action)

    def _require_our_task(self, result: StepResult) -> None:
        """Raise `WrongWire` if the first step was answered for another task than the reset's."""
        is_settled = self._server.routes.declares_action or self.dialect.wire.session
        if is_settled or self._settings.assumes:
            return
        was, now = ({**each.observation, **each.metadata} for each in (self._replies[0], result))
        for name, given in self._keys.values.items():
            if is_task_field(name) and was.get(name) == given != now.get(name, given):
                raise WrongWire(
                    f"the first step was answered for another {name}, {now[name]!r:.100}. Say "
                    "whether each step must name it, or the server has one env, with "
                    + wire_hint("session", name, "global")
                )

    def _warn_of_unknown_fields(self, action: bytes) -> None:
        """Warn of an action with no declared field, for which pydantic plays the default one."""
        server = self._server
        if server.saw_declared_action or server.routes.fits_declared_action(action):
            server.saw_declared_action = True
            self._cautions.pop(UNKNOWN_FIELDS, None)
        else:
            self._cautions[UNKNOWN_FIELDS] = (
                "the action has none of the fields that the server takes, so it may play its "
                f"default. Use these: {server.routes.list_action_fields()}"
            )

    async def _start_watching(self, first: StepResult) -> None:
        server = self._server
        if not server.keeps_state or self.dialect.wire.watch == "off":
            return
        state = await self._read_shared_state() if server.state_shows_restarts else {}
        if server.has_stable_id is None:  # some servers make one up each time that they are asked
            again = await self._read_shared_state() if state else {}
            server.has_stable_id = state.get("episode_id") == again.get("episode_id")
            counter, parts = server.counter(None), _reply_parts(None, state)
            counts = counter.read(parts) if counter else propose_counter(parts)
            server.state_shows_restarts &= bool(self._id_in(state)) or counts is not None
            server.state_keys, server.nonempty_keys = frozenset(state), _nonempty(state)
            if self._settings.scored and not self._id_in(state):
                server.tasks.spawn(server.watch_for_outages())
        self._nonempty = _nonempty(state) if state else server.nonempty_keys
        self._watch = EpisodeWatch(_reply_parts(first, state), self._id_in(state))

    async def _require_same_episode(self, result: StepResult | None) -> None:
        """Raise `LinkLost` if the step ran in another episode. A failed step has no `result`."""
        if result is not None:
            if self._is_from_other_session(result):
                self._server.note_shared_env(self, "a step was answered from another session")
                raise LinkLost("the server answered from another session")
            if self._replies and not self.dialect.continues(
                self._replies[0], self._replies[1], result
            ):
                raise LinkLost("the server has started the session afresh")
            self._replies[1:] = [copy.copy(result)] if self._replies else []
        if self._watch is not None:
            server, done = self._server, result is not None and result.done
            state = await self._state_after_a_step(done)
            parts = _reply_parts(result, state)
            problem = self._watch.check_step(
                server.counter(parts if result else None),
                parts,
                self._id_in(state),
                done=done,
                late=server.has_abandoned_requests,
            )
            if problem:
                raise self._episode_replaced(problem)

    async def _state_after_a_step(self, done: bool) -> dict[str, Any]:
        """Read the state, and raise if it is gone: a restarted server may still accept a step."""
        server = self._server
        if not (server.state_shows_restarts or (done and server.state_keys)):
            return {}
        state = await self._read_shared_state()
        self._nonempty = _nonempty(state)
        is_gone = bool(server.state_keys) and server.state_keys.isdisjoint(state)
        if done and server.clears_state is None:
            server.clears_state = is_gone
        if is_gone and not (done and server.clears_state):
            raise self._episode_replaced("its state has none of the fields that it had")
        return state

    def _is_from_other_session(self, result: StepResult) -> bool:
        name, session_id = self._keys.session or (None, None)
        if not name or is_task_field(name) or result.done:
            return False
        echoed = result.metadata.get(name) or result.observation.get(name)
        return bool(echoed) and str(echoed) != str(session_id)

    async def _has_lost_the_episode(self, action: bytes) -> bool:
        """Return whether a step was refused because of a restart, and not because of its action.

        The state shows which. If there is none, or a field of it has been emptied, the action is
        blamed once it has been refused in two episodes.
        """
        server = self._server
        if not server.keeps_state or self.dialect.wire.watch == "off":
            return False
        has_one_state = server.state_keys and not self._keys.session
        if not (has_one_state or server.routes.state_takes_session_id):
            return not server.was_refused_before(action, self._began)
        try:
            state, _ = await self._state(b"")
        except EnvError:
            return True
        if not (isinstance(state, dict) and state.keys() >= server.state_keys):
            return True
        is_emptied = not self._id_in(state) and self._nonempty - _nonempty(state)
        return bool(is_emptied) and not server.was_refused_before(action, self._began)

    def _episode_replaced(self, problem: str) -> LinkLost:
        return LinkLost(
            f"the server's env was restarted, or reset by another client ({problem}; if the env "
            f"does that by itself, use {wire_hint('watch', 'off')})"
        )

    def _id_in(self, state: Any) -> Any:
        return state.get("episode_id") if self._server.has_stable_id else None

    async def _read_shared_state(self) -> dict[str, Any]:
        """Return the state of a single shared env, or `{}`. A session id needs no such check."""
        server, route = self._server, self._server.routes.state
        if route is None or not server.one_at_a_time:
            return {}
        try:
            return decode((await self._call("state", server.routes.lookup(route, self._keys))).body)
        except (LinkLost, ConnectFailed) as error:
            raise LinkLost(f"cannot confirm whose episode this is: {error.message}") from None
        except RolloutError:
            return {}

    async def _detect_shared_env(self) -> None:
        """Find out from its state whether a stock server's factory returns one env every time."""
        server = self._server
        telling_keys = server.first_state.keys() & {"episode_id", "step_count"}
        states = [await server.read_state() if telling_keys else {} for _ in range(2)]
        if server.keeps_state is None:
            server.keeps_state = shows_one_env(server.first_state, *states)
            if server.keeps_state:
                self._cautions = dict(server.routes.cautions(self._keys.values, stateless=False))
                server.note_shared_env(self, ONE_ENV)
            else:
                server.warn_stateless()

    async def _end_session(self) -> None:
        keys, self._keys = self._keys, EpisodeKeys({})
        self._server.release(self)
        with suppress(RolloutError), anyio.move_on_after(self._settings.connect_timeout):
            if request := self._server.routes.close_request(keys):
                await self._server.http.send(request)

    async def _call(self, kind: Kind, request: Request) -> Response:
        if not self._settings.resends:
            return await self._call_once(kind, request)
        # A 429 was not run, so it can be sent again, while half of the time to reply remains.
        last_try = self._deadline - self._settings.reply_timeout / 2
        return await _RATE_LIMIT_BACKOFF.retry(
            lambda: self._call_once(kind, request),
            when=lambda error: isinstance(error, ConnectFailed) and error.status == 429,
            until=lambda: last_try,
        )

    async def _call_once(self, kind: Kind, request: Request) -> Response:
        server = self._server
        response = await (
            server.http.send(request) if kind == "state" else server.send_tracked(request)
        )
        if kind == "step":
            self._keys.cookies.update(response.cookies)
        if 200 <= response.status < 300:
            server.answered.add(kind)
            return response
        if response.status not in (*_REFUSALS, 405, 500):
            raise server.http.rejection(response)
        text = redact(self._endpoint, response.body[:20_000].decode(errors="replace"))
        has_route = kind in server.answered or server.routes.is_declared(kind)
        if response.status == 405 or (response.status == 404 and not has_route):
            if kind == "state":
                raise _no_state_error()
            raise WrongWire(
                f"HTTP {response.status} for {request.method} {request.path:.200} ({text:.200}); "
                f"check the address and its path, or give {wire_hint(f'{kind}_route', '/PATH')}",
                status=response.status,
            )
        code = "EXECUTION_ERROR" if response.status == 500 else "VALIDATION_ERROR"
        is_env_crash = response.status == 500 and server.routes.declares_action
        advice = None if is_env_crash else server.advice(kind)
        error = server_error({"code": code, "message": text}, advice)
        error.status = response.status
        raise error


def _reply_parts(result: StepResult | None, state: dict[str, Any]) -> Parts:
    reply = {"observation": result.observation, "metadata": result.metadata} if result else {}
    return {"state": state, **reply}


def _nonempty(state: dict[str, Any]) -> frozenset[str]:
    return frozenset(name for name, value in state.items() if value)


def _stateless_error() -> Stateless:
    return Stateless(
        "this server builds a new env for each HTTP request, so it keeps no state and cannot carry "
        "an episode past one step; use the WebSocket transport. If it does keep one env, say so "
        f"with {wire_hint('session', 'global')}"
    )


def _no_state_error() -> UsageError:
    fix = wire_hint("state_route", "/PATH")
    return UsageError(f"this server has no /state; do without it, or give {fix}")
