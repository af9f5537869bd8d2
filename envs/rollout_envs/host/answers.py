"""From a request's bytes to the env and back, with the standard protocol's errors."""

import json
import os
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, from_json, to_json

from rollout_transports import hosting
from rollout_transports.errors import EnvError, LinkLost, ProtocolError, RolloutError, WrongWire

from ..frames import (
    BAD_PARAMS,
    CLOSE,
    CREATE,
    SERVER_ERROR,
    Frame,
    error_frame,
    rpc_error,
    rpc_result,
)
from . import tracebacks, withheld
from .disk import Disk
from .instance import Instance
from .objects import as_plain
from .seeding import Generators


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
    def __init__(self, env: Instance, generators: Generators, disk: Disk) -> None:
        self._env, self._generators, self._disk = env, generators, disk
        self._was_reset = False

    def to_frame(self, kind: Any, data: Any, name: str) -> bytes:
        """Raises `LinkLost` if an app written by hand has lost the episode."""
        try:
            if type(data) is not dict:
                return write_error("VALIDATION_ERROR", "'data' must be a JSON object")
            if kind == "step":
                changed = self._disk.changed_by_another() if self._disk.written else None
                return self._played(self._env.step(data), changed)
            if kind == "reset":
                self._was_reset = True
                self._generators.before_reset(data.get("seed"))
                return self._played(self._env.reset(data), None)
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

    def _played(self, frame: Frame, changed: str | None) -> bytes:
        if withheld.refusals:
            raise withheld.refusals[0]
        if self._disk.written:
            self._disk.remember()
        cautions = frame.pop(hosting.CAUTIONS, {}) | withheld.cautions
        if changed is not None:
            cautions["shared_state"] = (
                f"the env writes {os.path.basename(changed)!r}, and another session changed that "
                "file during an episode. Give each env a folder of its own, or use --max-sessions 1"
            )
        return write({hosting.CAUTIONS: cautions, **frame} if cautions else frame)

    def to_rpc(self, request: dict[str, Any] | None, name: str) -> dict[str, Any]:
        if request is None or request.get("method") == CLOSE:
            return rpc_error(request or {}, BAD_PARAMS, "send one call of a tool, as JSON-RPC")
        if request.get("method") == CREATE:
            return rpc_result(request, {"session_id": name})
        reply = self._env.call(request)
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
    if isinstance(error, WrongWire | withheld.SecretWithheld):  # only a setting can mend these
        return write_error(hosting.WRONG_WIRE, error.message)
    if isinstance(error, ProtocolError):
        return write_error(hosting.BAD_REPLY, error.message)
    said = error.message if isinstance(error, RolloutError) else str(error)
    return write_error("EXECUTION_ERROR", said)
