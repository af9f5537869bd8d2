"""Wire formats, as pure functions: a request to bytes, and bytes to a reply or a typed error."""

import math
from typing import Any

from .errors import EnvError, RolloutError, ServerFull
from .messages import Kind, Reply, StepResult, decode, not_the_protocol

BAD_REWARD = "non_finite_reward"
"""The key in `metadata` for a reward that was NaN or infinite."""
SESSION_ENDING_CODES = ("SESSION_ERROR", "FACTORY_ERROR")
_ADVICE = {
    "VALIDATION_ERROR": "compare the action with the server's /schema",
    "SESSION_ERROR": "the server ended the session, so check the action and reset",
    "FACTORY_ERROR": "the server could not build the env, so read its log",
}


class Dialect:
    """Standard OpenEnv frames, and the base of the other formats."""

    goodbye: bytes | None = b'{"type":"close"}'
    refuses_when_full = True
    http_link: type[Any] | None = None
    """The kind of `HttpLink` that carries it. Without one, the server is asked what it is."""

    def recognises(self, first: Any) -> bool:
        """Whether this first observation proves that a server is of this dialect."""
        return False

    def frame(self, kind: Kind, body: bytes) -> bytes:
        if kind == "step":
            return b'{"type":"step","data":%b}' % body
        if kind == "state":
            return b'{"type":"state"}'
        return b'{"type":"%b","data":%b}' % (kind.encode(), body)

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        message = decode(raw)
        label, data = message.get("type"), message.get("data")
        if type(data) is not dict:
            raise not_the_protocol("has no 'data' object")
        if label == "observation" and (kind == "step" or kind == "reset"):
            return step_result(data.get("observation"), data)
        if label == "error":
            raise server_error(data)
        if label == kind and kind in ("state", "mcp"):
            return data
        raise not_the_protocol(f"is of the wrong type for a {kind} request")


class StockHttp(Dialect):
    """The bodies of OpenEnv's `/reset`, `/step` and `/state`."""

    def frame(self, kind: Kind, body: bytes) -> bytes:
        return b'{"action":%b}' % body if kind == "step" else body

    def parse(self, kind: Kind, raw: bytes) -> Reply:
        data = decode(raw)
        return data if kind == "state" else step_result(data.get("observation"), data)


def as_reward(value: Any) -> float | None:
    """Servers send `true`, `3`, `1.0` or `null`. What is not finite is no reward."""
    if value is None:
        return None
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, OverflowError):
        raise not_the_protocol("has a reward that is not a usable number") from None


def with_reward(result: StepResult, sent: Any) -> StepResult:
    """NaN or an infinity is no reward, but it must not pass for a step that was paid nothing."""
    result.reward = as_reward(sent)
    if result.reward is None and sent is not None:
        result.metadata = {**result.metadata, BAD_REWARD: str(sent)}
    return result


def step_result(observation: Any, envelope: dict[str, Any]) -> StepResult:
    done = envelope.get("done", False)
    if type(observation) is not dict or type(done) is not bool:
        raise not_the_protocol("needs an 'observation' object and a true or false 'done'")
    metadata = envelope.get("metadata") or observation.get("metadata")
    metadata = metadata if type(metadata) is dict else {}
    reward = envelope.get("reward")
    if type(reward) is not float or not math.isfinite(reward):
        return with_reward(StepResult(observation, None, done, metadata), reward)
    return StepResult(observation, reward, done, metadata)


def server_error(details: dict[str, Any]) -> RolloutError:
    code = str(details.get("code", "UNKNOWN"))
    if code == "CAPACITY_REACHED":
        capacity = details.get("max_sessions")
        capacity = capacity if type(capacity) is int else None
        return ServerFull(f"the server is full (it allows {capacity} sessions)", capacity=capacity)
    said = str(details.get("message") or "no message")[:2000]
    if isinstance(problems := details.get("errors"), list):
        said += "".join(f" [{_problem(each)}]" for each in problems[:5] if type(each) is dict)
    advice = _ADVICE.get(code, "the server's log has more")
    return EnvError(f"{code}: {said}; {advice}", code=code, details=details)


def _problem(entry: dict[str, Any]) -> str:
    where = entry.get("loc")
    path = ".".join(map(str, where)) if isinstance(where, list) else "?"
    return f"{path}: {entry.get('msg')}"[:200]
