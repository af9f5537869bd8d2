"""Turns a client's request into a call of the env, and its result or error into a reply."""

import json
from collections.abc import Callable
from time import monotonic
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from rollout_envs import frames
from rollout_envs.frames import Frame
from rollout_transports import hosting
from rollout_transports.errors import EnvError, LinkLost, ProtocolError, RolloutError, WrongWire
from rollout_transports.hosting import CAUTIONS

from . import tracebacks
from .connection import data_frame, http_error, http_reply
from .disks import archive
from .disks.base import Disk, DiskFull, SharedFile
from .env_objects import array_as_list
from .importing import ImportedEnv
from .instance import CannotPack, Instance
from .secret_variables import SecretWithheld, cautions, refusals
from .worker import Worker


def parse(raw: bytes) -> dict[str, Any] | None:
    """Return the JSON object in a request, or `None` if the request is anything else."""
    try:
        message = from_json(raw, cache_strings=False)
    except ValueError:
        try:
            message = json.loads(raw)  # slower, but takes half a surrogate pair as openenv does
        except (ValueError, RecursionError):
            return None
    return message if type(message) is dict else None


def dump(frame: Frame) -> bytes:
    """Encode a frame. Raises `PydanticSerializationError` if JSON cannot hold one of its values."""
    return to_json(frame, inf_nan_mode="null", fallback=array_as_list)


def dump_error(code: str, message: str, **details: Any) -> bytes:
    """Encode an error frame. A value that JSON cannot hold is written as text."""
    return json.dumps(frames.error_frame(code, message, **details), default=str).encode()


def refusal_for(worker: Worker, code: str, why: str, details: dict[str, Any]) -> bytes:
    """Return what tells a worker's client that it gets no env, in the protocol that it used."""
    if worker.request is None:
        return data_frame(dump_error(code, why, **details))
    if not worker.is_session:
        return http_error(503 if code == "CAPACITY_REACHED" else 500, why)
    call = parse(worker.request.body or b"") or {}
    error = frames.rpc_error(call, frames.SERVER_ERROR, why, **details)
    return http_reply(401 if code == hosting.UNAUTHORIZED else 200, json.dumps(error).encode())


class Responder:
    """Answers the requests that concern only the env and its files."""

    def __init__(self, env: Instance, imported: ImportedEnv, worker: Worker) -> None:
        self.has_called_tools = False
        self._env, self._disk, self._worker = env, imported.disk, worker
        self._is_public = imported.settings.public
        self._was_reset = False

    def answer(self, kind: Any, data: Any, request: bytes) -> bytes:
        """Return the reply to a frame. Raises `LinkLost` if a custom app has lost the episode."""
        try:
            if type(data) is not dict:
                return dump_error("VALIDATION_ERROR", "'data' must be a JSON object")
            if kind in ("step", "reset"):
                self._was_reset |= kind == "reset"
                return self.play(getattr(self._env, kind), data, request)
            if kind == "files":
                if self._is_public:
                    return dump_error("UNKNOWN_TYPE", "a host with --public hands out no files")
                return dump(archive.answer(self._disk, data))
            if kind == "state":
                return dump(self._env.state())
            if kind == "mcp":
                return dump({"type": "mcp", "data": self.answer_rpc(data)})
            if kind == "get":
                if type(data.get("path")) is not str:
                    return dump_error("VALIDATION_ERROR", "'data' must have a 'path'")
                got = self._env.get(data["path"])
                return dump({"type": "get", "data": {"status": got.status, "body": got.body}})
            return json.dumps(frames.unknown_type(kind)).encode()
        except LinkLost:
            raise
        except Exception as error:
            # A pool asks a new session for its state, which many envs lack until a reset.
            return report(error) if self._was_reset or kind != "state" else _dump_exception(error)

    def answer_rpc(self, call: Frame | None) -> Frame:
        """Return the reply to a JSON-RPC call, such as of an MCP tool."""
        if call is None or call.get("method") == frames.CLOSE_SESSION:
            why = "send one call of a tool, as JSON-RPC"
            return frames.rpc_error(call or {}, frames.BAD_PARAMS, why)
        if call.get("method") == frames.CREATE_SESSION:
            return frames.rpc_result(call, {"session_id": self._worker.session_id})
        self.has_called_tools |= call.get("method") == "tools/call"
        reply = self._env.call(call)
        try:
            require_valid(self._disk, dump(call))
        except (DiskFull, SharedFile, SecretWithheld) as error:
            return frames.rpc_error(call, frames.SERVER_ERROR, error.message)
        return reply

    def play(self, method: Callable[[Any], Frame], data: dict[str, Any], request: bytes) -> bytes:
        """Return the reply of the env's `reset` or `step`. Raises as `answer` does.

        It calls as little as it can: with a process for each session, every call misses the cache.
        """
        try:
            try:
                frame = method(data)
            finally:  # an error from here is also the likely cause of one from the env
                if monotonic() >= self._disk.check_due:
                    self._disk.check(request)
            if refusals:
                raise refusals[0]
            if cautions or CAUTIONS in frame:
                found = frame.pop(CAUTIONS, {}) | cautions
                frame = {CAUTIONS: found, **frame} if found else frame
            return to_json(frame, inf_nan_mode="null", fallback=array_as_list)
        except LinkLost:
            raise
        except Exception as error:
            return report(error)


def require_valid(disk: Disk, request: bytes) -> None:
    """Raise if a full disk, a shared file or a withheld secret may have changed a result."""
    disk.check(request)
    if refusals:
        raise refusals[0]


def report(error: Exception) -> bytes:
    """Return the error frame for what an env has raised, and print it if it is the env's own."""
    if not isinstance(error, RolloutError):
        tracebacks.show(error)
    return _dump_exception(error)


def _dump_exception(error: Exception) -> bytes:
    error = refusals[0] if refusals else error  # the env may have raised another in its place
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False)
        return dump_error("VALIDATION_ERROR", "Invalid message", errors=problems)
    if isinstance(error, EnvError) and error.details:
        return json.dumps({"type": "error", "data": error.details}).encode()
    if isinstance(error, PydanticSerializationError):  # the step itself went well
        return dump_error(hosting.BAD_REPLY, f"the env's reply is not JSON ({error}); fix the env")
    if isinstance(error, DiskFull):
        return dump_error(hosting.DISK_FULL, error.message)
    if isinstance(
        error, WrongWire | SharedFile | SecretWithheld | CannotPack
    ):  # these stop the run
        return dump_error(hosting.WRONG_WIRE, error.message)
    if isinstance(error, ProtocolError):
        return dump_error(hosting.BAD_REPLY, error.message)
    message = error.message if isinstance(error, RolloutError) else str(error)
    return dump_error("EXECUTION_ERROR", message)
