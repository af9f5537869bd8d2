"""Plays one episode of a session, and hands the next reset over to a new process."""

import json
import os
import socket
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from rollout_envs.frames import INVALID_JSON, lasting_arguments
from rollout_transports import hosting

from . import control, tracebacks
from .audit import auditor
from .connection import http_error, http_reply
from .disks import archive
from .disks.base import DiskFull
from .forking import fork_clone
from .preparation import EnvProcess
from .replies import Responder, dump, dump_error, parse
from .request_loop import BecameClone, RequestLoop
from .status import signature_of
from .worker import Arguments, Reset, Setup

_CLAIM_TIMEOUT = 30  # seconds for a client to connect to its clone, or to read an HTTP reply


class Session(RequestLoop):
    """Answers one client from this process's env."""

    def __init__(self, process: EnvProcess) -> None:
        super().__init__(process)
        assert process.env is not None
        worker, self._env = process.worker, process.env
        self._responder = Responder(process.env, process.imported, worker)
        self._play, self._step = self._responder.play, None if worker.speaks_rpc else self._env.step
        self._prepared_for = None if worker.setup is Setup.BUILD_ENV else worker.reset
        self._played: Reset | None = None
        self._is_env_used = self._is_reused = False
        process.record_memory()

    def _begin(self) -> None:
        if creation := self._worker.request:  # the socket is that of an HTTP request
            self._answer_over_http(self._process.link, creation.body or b"")
        else:
            super()._begin()

    def _close(self) -> None:
        self._env.close()

    def _answer(self, request: bytes) -> bytes | None:
        try:
            message = from_json(request, cache_strings=False)  # as `parse` does, with no call
        except ValueError:
            message = parse(request)
        if type(message) is not dict:
            message = None
        elif self._step and message.get("type") == "step":
            self._is_env_used = True
            if type(action := message.get("data")) is dict:
                return self._play(self._step, action, request)
        if self._worker.speaks_rpc:
            return dump(self._responder.answer_rpc(message))
        if message is None:
            return dump(INVALID_JSON)
        if (kind := message.get("type")) == "step":
            return self._responder.answer(kind, None, request)  # which refuses it
        if kind == "close":
            return None
        if type(data := message.get("data", {})) is dict and kind == "reset":
            reply = self._reset(request, message, data)
        elif kind == "fork":
            reply = self._fork(by_replay=data == {"by": "replay"})
        else:
            reply = self._responder.answer(kind, data, request)
        self._choose_how_to_wait()
        return reply

    def _reset(self, request: bytes, message: dict[str, Any], data: dict[str, Any]) -> bytes | None:
        """Reset the env, or return `None` after handing the session over to a new process."""
        worker, generators = self._worker, self._imported.generators
        self._is_env_used |= self._responder.has_called_tools
        try:
            reset = self._parse_reset(request, message, data)
        except ValueError as error:
            return dump_error("VALIDATION_ERROR", str(error))
        if not self._may_play(reset):
            assert self._connection is not None
            reset.unread = self._connection.unread_from(request)
            reset.replies_sent, reset.link_version = self._replies_sent, self._link_version
            control.send(self._process.channel, attachment=reset, handed_over=True)
            return None
        if self._is_env_used:
            self._is_reused = True
            self._imported.disk.mark_start()
        self._is_env_used, self._played = True, reset
        generators.before_reset(self._process.seed_for(reset, data))
        reply = self._responder.answer("reset", data, request)
        self._outlives_link = worker.is_kept or worker.over_http
        if not self._is_reused:
            generators.after_reset(reset.number)
            self._process.record_memory()
        return reply

    def _parse_reset(self, request: bytes, message: dict[str, Any], arguments: Arguments) -> Reset:
        """Parse a reset's frame. Raises `ValueError` if a key that our client adds is invalid."""
        number, series, entropy = map(message.get, (hosting.DEAL, hosting.SERIES, hosting.ENTROPY))
        if not (number is None or (type(number) is int and number >= 0)):
            raise ValueError(f"'{hosting.DEAL}' must be a whole number from 0 up")
        if not (isinstance(series, str | None) and isinstance(entropy, str | None)):
            raise ValueError(f"'{hosting.SERIES}' and '{hosting.ENTROPY}' must be text")
        # Some envs keep a data set from one reset to the next, so a later one may leave it out.
        last, earlier = self._played or self._worker.reset, []
        if last and not (message.get(hosting.ANEW) or self._worker.reuse):
            earlier = [*last.prerequisites, last.arguments] if self._played else last.prerequisites
        given = {name for name, value in arguments.items() if value is not None}
        needed = [each for each in earlier if lasting_arguments(each).keys() - given]
        signature = signature_of(*needed, arguments)
        if needed and self._process.status.counts_resets(signature):
            needed = earlier
        return Reset(request, arguments, number, series, entropy, needed, signature)

    def _may_play(self, reset: Reset) -> bool:
        """Return whether this process is in the state that the reset's episode must start from."""
        if self._prepared_for and not self._is_env_used:
            return self._prepared_for.request == reset.request
        status, reuse, last = self._process.status, self._worker.reuse, self._played
        counts = status.counts_resets(reset.signature)
        if reset.entropy or reset.prerequisites or counts is None:
            return False
        if status.imports_late.value and not self._process.has_late_imports:
            return False  # the reset would import a library after its generator should be seeded
        if counts:
            if not reuse or last is None or last.number is None:
                return False
            return (reset.series, reset.number) == (last.series, last.number + 1)
        must_rebuild = status.constructor_draws.value and reset.arguments.get("seed") is not None
        return reuse or not (self._is_env_used or must_rebuild)

    def _read_channel(self) -> control.Message | None:
        if not ((message := super()._read_channel()) and "rpc" in message):
            return message
        self._answer_over_http(control.as_socket(message["descriptors"][0]), message["attachment"])
        return None

    def _answer_over_http(self, link: socket.socket, body: bytes) -> None:
        self._activity[self._worker.slot] += 1
        try:
            answer = self._responder.answer_rpc(parse(body))
            reply = http_reply(200, dump(answer))
        except Exception as error:
            reply = http_error(500, tracebacks.report(error))
        self._activity[self._worker.slot] += 1
        with link, suppress(OSError):
            link.settimeout(_CLAIM_TIMEOUT)
            link.sendall(reply)

    def _fork(self, *, by_replay: bool) -> bytes | None:
        """Clone this process, or else tell the client what it needs to replay the episode."""
        assert self._connection is not None
        pending = [each for message in self._new_links for each in message["descriptors"]]
        obstacle = self._process.fork_obstacle(self._connection.socket.fileno(), *pending)
        if not (obstacle or by_replay):
            return self._clone()
        generators, risk = self._imported.generators, None  # a risk follows "a replay would"
        # A replay draws the same random names, so it would use its parent's remote resources.
        if obstacle == "a socket" or auditor().connected:
            risk = "act on the outside again"
        elif self._responder.has_called_tools:
            risk = "call its tools again"
        elif self._played and self._played.prerequisites:
            risk = "lack what the session's earlier resets set up"
        entropy = None if risk or self._is_reused else generators.entropy.recording()
        if entropy is None:
            risk = risk or "draw other random numbers"
        data = {"refused": obstacle, "risk": risk, "entropy": entropy}
        data["seeds"] = entropy and str(generators.seeds_checksum)
        frame = {"type": "fork", "data": data | {"files": archive.digests(self._imported.disk)}}
        return json.dumps(frame).encode()  # `dump` refuses a file name that is not Unicode

    def _clone(self) -> bytes | None:
        """Fork this process, and return a reply with the id that connects a client to the clone.

        Returns `None` if the master has ended the session meanwhile.
        """
        control.send(self._process.channel, wants_clone=True)
        try:
            while not (grant := self._read_channel()):
                pass
        except EOFError:
            return None
        if not grant["descriptors"]:
            return dump_error(hosting.FORK_FULL, "the host has no room for a clone")
        channel, is_clone = control.as_socket(grant["descriptors"][0]), False
        try:
            with self._imported.generators.cloning():
                is_clone = fork_clone(channel, self._imported.disk)
        except OSError:
            return dump_error(hosting.FORK_FULL, "the system has no room for a process")
        except DiskFull as error:
            return dump_error(hosting.DISK_FULL, f"cannot fork: {error.message}")
        finally:
            if not is_clone:
                channel.close()
        if not is_clone:
            return dump({"type": "fork", "data": {"session": grant["session_id"]}})
        assert self._connection is not None
        for parents in self._connection.socket, self._process.channel:
            parents.close()
        while self._new_links:
            os.close(self._new_links.pop()["descriptors"][0])
        self._loop.after_fork()
        worker = self._worker
        worker.slot, worker.session_id, worker.over_http = grant["slot"], grant["session_id"], False
        self._process.channel, self._connection, self._replies_sent = channel, None, 0
        if not self._await_link(_CLAIM_TIMEOUT):
            os._exit(1)
        self._outlives_link = self._worker.is_kept
        raise BecameClone
