"""From a request's bytes to the env and back, with the standard protocol's errors."""

import json
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from rollout_envs.frames import (
    BAD_PARAMS,
    CLOSE,
    CREATE,
    SERVER_ERROR,
    Frame,
    error_frame,
    rpc_error,
    rpc_result,
)
from rollout_transports import hosting
from rollout_transports.errors import EnvError, LinkLost, ProtocolError, RolloutError, WrongWire

from . import files, tracebacks, withheld
from .disk import DiskFull, SharedFile
from .env_objects import as_plain
from .importing import Imported
from .instance import Instance


def parse(raw: bytes) -> dict[str, Any] | None:
    try:
        message = from_json(raw, cache_strings=False)
    except ValueError:
        try:
            message = json.loads(raw)  # slower, but takes half a surrogate pair as openenv does
        except (ValueError, RecursionError):
            return None
    return message if type(message) is dict else None


def write(frame: Frame) -> bytes:
    return to_json(frame, inf_nan_mode="null", fallback=as_plain)


def write_error(code: str, message: str, **details: Any) -> bytes:
    """Whatever is in it."""
    return json.dumps(error_frame(code, message, **details), default=str).encode()


class Answers:
    def __init__(self, env: Instance, imported: Imported) -> None:
        self.has_called_tools = False
        self._env, self._disk = env, imported.disk
        self._is_public = imported.settings.public
        self._was_reset = False

    def to_frame(self, kind: Any, data: Any, request: bytes, name: str) -> bytes:
        """Raises `LinkLost` if an app written by hand has lost the episode."""
        try:
            if type(data) is not dict:
                return write_error("VALIDATION_ERROR", "'data' must be a JSON object")
            if kind == "step":
                return self._play(self._env.step, data, request)
            if kind == "reset":
                self._was_reset = True
                return self._play(self._env.reset, data, request)
            if kind == "files":
                if self._is_public:
                    return write_error("UNKNOWN_TYPE", "a host with --public hands out no files")
                return write(files.answer(self._disk, data))
            if kind == "state":
                return write(self._env.state())
            if kind == "mcp":
                return write({"type": "mcp", "data": self.to_rpc(data, name)})
            if kind == "get":
                if type(data.get("path")) is not str:
                    return write_error("VALIDATION_ERROR", "'data' must have a 'path'")
                got = self._env.get(data["path"])
                return write({"type": "get", "data": {"status": got.status, "body": got.body}})
            return write_error("UNKNOWN_TYPE", f"Unknown message type: {kind}")
        except LinkLost:
            raise
        except Exception as error:
            # A pool asks a new session for its state, which many envs lack until a reset.
            if not isinstance(error, RolloutError) and (self._was_reset or kind != "state"):
                tracebacks.show(error)
            return _to_error(withheld.refusals[0] if withheld.refusals else error)

    def _play(self, call: Callable[[Any], Frame], data: dict[str, Any], request: bytes) -> bytes:
        try:
            frame = call(data)
        finally:
            self._disk.check(request)  # which explains an error of the env's too
        if withheld.refusals:
            raise withheld.refusals[0]
        cautions = frame.pop(hosting.CAUTIONS, {}) | withheld.cautions
        return write({hosting.CAUTIONS: cautions, **frame} if cautions else frame)

    def to_rpc(self, request: dict[str, Any] | None, name: str) -> dict[str, Any]:
        if request is None or request.get("method") == CLOSE:
            return rpc_error(request or {}, BAD_PARAMS, "send one call of a tool, as JSON-RPC")
        if request.get("method") == CREATE:
            return rpc_result(request, {"session_id": name})
        self.has_called_tools |= request.get("method") == "tools/call"
        reply = self._env.call(request)
        try:
            self._disk.check(write(request))
        except (DiskFull, SharedFile) as error:
            return rpc_error(request, SERVER_ERROR, error.message)
        if withheld.refusals:
            return rpc_error(request, SERVER_ERROR, withheld.refusals[0].message)
        return reply


def _to_error(error: Exception) -> bytes:
    if isinstance(error, ValidationError):
        problems = error.errors(include_url=False)
        return write_error("VALIDATION_ERROR", "Invalid message", errors=problems)
    if isinstance(error, EnvError) and error.details:
        return json.dumps({"type": "error", "data": error.details}).encode()
    if isinstance(error, PydanticSerializationError):  # the step itself went well
        return write_error(hosting.BAD_REPLY, f"the env's reply is not JSON ({error}); fix the env")
    if isinstance(error, DiskFull):
        return write_error(hosting.DISK_FULL, error.message)
    if isinstance(error, WrongWire | SharedFile | withheld.SecretWithheld):  # these stop the run
        return write_error(hosting.WRONG_WIRE, error.message)
    if isinstance(error, ProtocolError):
        return write_error(hosting.BAD_REPLY, error.message)
    said = error.message if isinstance(error, RolloutError) else str(error)
    return write_error("EXECUTION_ERROR", said)
