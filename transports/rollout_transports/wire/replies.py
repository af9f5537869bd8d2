"""Finds the observation, the reward, done and `info` in a reply of any common shape."""

import math
import re
from typing import Any

from .. import hosting
from ..errors import (
    EnvError,
    EpisodeLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    StepTimeout,
    WrongWire,
)
from ..messages import Kind, StepResult, not_the_protocol
from .shape import Wire, how_to_state

BAD_REWARD = "non_finite_reward"
"""The key in `metadata` for a reward that was NaN or infinite."""
REWARD_PARTS = "reward_parts"
"""The key in `metadata` for a reward that came as an object."""

_ABSENT: Any = object()
_OBSERVATIONS = ("obs", "state", "next_state", "next_observation", "initial_observation")
_ENDINGS: tuple[str, ...] = ("done", "is_done", "terminated", "truncated")
_RESULT = frozenset({"observation", "reward", *_ENDINGS})
_BESIDE_A_RESET = re.compile(r"info|message|status|success|ok|seed|task\w*|\w+_id|reward|done")
_WHOLE = re.compile(
    r"value|reward|score|total|amount|scalar|net|overall"
    r"|(total|final|step|net|overall|normali[sz]ed|immediate)_(reward|score|value)"
)
_BESIDE_A_TOTAL = ("step", "immediate", "delta", "current", "last")
_TUPLES = {
    2: ("observation", "info"),
    3: ("observation", "reward", "done"),
    4: ("observation", "reward", "done", "info"),
    5: ("observation", "reward", "terminated", "truncated", "info"),
}
_ADVICE = {
    "VALIDATION_ERROR": "compare the action with the server's /schema",
    "SESSION_ERROR": "the server ended the session, so check the action and reset",
    "FACTORY_ERROR": "the server could not build the env, so read its log",
    hosting.CRASHED: "this request crashed the env, so read the host's output",
}


def as_object(kind: Kind, reply: Any) -> dict[str, Any]:
    """Names the parts of what Gym's `reset` or `step` returns, which FastAPI sends as a list."""
    match reply:
        case [said, int(status)] if 400 <= status < 600:  # Flask's way to fail, sent by FastAPI
            raise server_error({"code": "EXECUTION_ERROR", "message": said})
    if type(reply) is list and len(reply) in {"reset": (2,), "step": (3, 4, 5)}.get(kind, ()):
        return dict(zip(_TUPLES[len(reply)], reply, strict=True))
    if type(reply) is not dict:
        raise not_the_protocol("is not a JSON object")
    return reply


def read_result(kind: Kind, reply: dict[str, Any], wire: Wire) -> StepResult:
    """Raises `WrongWire` if every reply would be as unclear."""
    body, at = _unwrapped(reply)
    if not (wire.reward or wire.observation or _RESULT & body.keys()):
        said = body.get("error") or body.get("message") or body.get("detail")
        failed = body.get("status") == "error" or body.get("success") is False or body.get("error")
        if said and failed and (kind == "step" or len(body) <= 3):
            raise server_error({"code": "EXECUTION_ERROR", "message": said})
        if not body or (kind == "step" and not _observation_key(kind, body)):
            raise ProtocolError(
                f"the reply has no 'observation', 'reward' or 'done' (it has {_keys(body)}); say "
                f"where they are, with {how_to_state('reward', 'PATH')}"
            )
    key = _observation_key(kind, body)
    observation = _stated(kind, reply, "observation", wire.observation)
    if observation is _ABSENT:
        flat = {name: body[name] for name in body if name != "info" or kind == "reset"}
        observation = body[key] if key else flat
    if type(observation) is not dict:
        observation = {"observation": observation}

    sent, where = body.get("reward"), f"{at}reward"
    inside = sent is None and key is not None
    if wire.reward:  # it may come only with the last step
        sent, where = _found(reply, wire.reward, None), wire.reward
    elif inside:
        sent, where = observation.get("reward"), f"{at}{key}.reward"

    done = _stated(kind, reply, "done", wire.done)
    # Beside `done` alone, `truncated` may well be about some output.
    names = _ENDINGS[:3] if "done" in body and "terminated" not in body else _ENDINGS
    endings = [body[name] for name in names if name in body] if done is _ABSENT else [done]
    if done is _ABSENT and (inside or not endings):
        names = ("done",) if endings else _ENDINGS
        endings += [observation[n] for n in names if type(observation.get(n)) is bool]
    if any(type(each) is not bool for each in endings) and (kind == "step" or key):
        raise not_the_protocol("needs an 'observation' object and a true or false 'done'")

    own = body.get("metadata") or observation.get("metadata")
    info = _found(reply, wire.info, None) if wire.info else body.get("info")
    taken = {key, "metadata", "info", "type", *_RESULT}
    metadata = {name: body[name] for name in body if name not in taken} if key else {}
    metadata |= info if type(info) is dict else {} if info is None else {"info": info}
    metadata |= own if type(own) is dict else {}
    if type(sent) is dict:
        metadata[REWARD_PARTS] = sent
        sent = None if kind == "reset" else _number_in(sent, where)
    elif wire.reward and type(body.get("reward")) is dict:
        metadata[REWARD_PARTS] = body["reward"]
    result = StepResult(observation, None, any(each is True for each in endings), metadata)
    return with_reward(
        result, None if kind == "reset" and not key and not _is_number(sent) else sent
    )


def rival_reward(result: StepResult) -> str | None:
    """What to tell of an observation whose own reward is not the reply's."""
    ours, inner = result.reward, result.observation.get("reward")
    if ours is None or not _is_number(inner) or not abs(inner) < 1e300:
        return None
    if math.isclose(ours, inner, rel_tol=0.01, abs_tol=0.01):  # one of them is often rounded
        return None
    return (
        f"a reply's reward was {ours:g} and its observation.reward {inner:g}, and the first was "
        f"taken. Choose with {how_to_state('reward', 'reward', 'observation.reward')}"
    )


def both_places() -> str:
    return (
        "some replies had a reward, and others only an observation.reward, which was then taken. "
        f"Choose with {how_to_state('reward', 'reward', 'observation.reward')}"
    )


def with_reward(result: StepResult, sent: Any) -> StepResult:
    """Servers send `true`, `3`, `1.0` or `null`.

    NaN or an infinity is no reward, but it must not pass for a step that was paid nothing.
    """
    try:
        result.reward = float(sent) if sent is not None and math.isfinite(sent) else None
    except (TypeError, OverflowError):
        raise not_the_protocol("has a reward that is not a usable number") from None
    if result.reward is None and sent is not None:
        result.metadata = {**result.metadata, BAD_REWARD: str(sent)}
    return result


def server_error(details: dict[str, Any], advice: str | None = None) -> RolloutError:
    code = str(details.get("code", "UNKNOWN"))
    if code == "CAPACITY_REACHED":
        capacity = details.get("max_sessions")
        capacity = capacity if type(capacity) is int else None
        return ServerFull(f"the server is full (it allows {capacity} sessions)", capacity=capacity)
    said = str(details.get("message") or details.get("error") or "no message")[:2000]
    if code == hosting.EPISODE_LOST:
        return EpisodeLost(said, restartable=details.get("restartable") is not False)
    if code == hosting.STEP_KILLED:
        return StepTimeout(f"{said}; if the env is just slow, raise the step timeout")
    if code in (hosting.WRONG_WIRE, hosting.BAD_REPLY):
        return WrongWire(said) if code == hosting.WRONG_WIRE else ProtocolError(said)
    if isinstance(problems := details.get("errors"), list):
        said += "".join(f" [{_problem(each)}]" for each in problems[:5] if type(each) is dict)
    advice = advice or _ADVICE.get(code, "the server's log has more")
    return EnvError(f"{code}: {said}; {advice}", code=code, details=details)


def _problem(entry: dict[str, Any]) -> str:
    where = entry.get("loc")
    path = ".".join(map(str, where)) if isinstance(where, list) else "?"
    return f"{path}: {entry.get('msg')}"[:200]


def _unwrapped(reply: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The part that holds the result, and its path."""
    for name in () if _RESULT & reply.keys() else ("data", "result"):
        if type(inner := reply.get(name)) is dict and _RESULT & inner.keys():
            return inner, f"{name}."
    return reply, ""


def _observation_key(kind: Kind, body: dict[str, Any]) -> str | None:
    """`None` if the reply is flat. A bare observation may have a `state` among its own fields."""
    if type(body.get("observation")) is dict:
        return "observation"
    for name in _OBSERVATIONS:
        others = (each for each in body if each != name and each not in _ENDINGS)
        if type(body.get(name)) is dict and all(map(_BESIDE_A_RESET.fullmatch, others)):
            return name
    return None


def _number_in(parts: dict[str, Any], where: str) -> Any:
    numbers = [name for name, value in parts.items() if _is_number(value)]
    named = [n for n in parts if _WHOLE.fullmatch(n) and (n in numbers or parts[n] is None)]
    if any("total" in name or "score" in name for name in named):  # which may be running ones
        named += [name for name in numbers if name in _BESIDE_A_TOTAL]
    choices = named or numbers
    if choices and all(parts[name] == parts[choices[0]] for name in choices):
        return parts[choices[0]]
    if not parts:
        return None
    paths = [f"{where}.{name[:60]}" for name in choices[:6]]
    seen = ", ".join(
        f"{path} = {parts[name]!r:.30}" for path, name in zip(paths, choices, strict=False)
    )
    problem = f"could be any of {seen}" if choices else f"has no number, only {_keys(parts)}"
    fix = how_to_state("reward", *paths or [f"{where}.PATH"])
    raise WrongWire(f"the reward {problem}; choose with {fix}")


def _stated(kind: Kind, reply: dict[str, Any], key: str, path: str | None) -> Any:
    """What a stated path leads to. A reset may lack it, since many have no envelope."""
    value = _ABSENT if path is None else _found(reply, path, _ABSENT)
    if path and value is _ABSENT and kind == "step":
        fix = how_to_state(key, "PATH")
        raise WrongWire(f"the reply has no {path}, only {_keys(reply)}; correct {fix}")
    return value


def _found(value: Any, path: str, default: Any) -> Any:
    for key in filter(None, path.split(".")):
        try:
            value = value[int(key) if type(value) is list else key]
        except (LookupError, TypeError, ValueError):
            return default
    return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _keys(fields: dict[str, Any]) -> str:
    return ", ".join(fields)[:300] or "nothing"
