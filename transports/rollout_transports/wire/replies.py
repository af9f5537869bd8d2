"""Learns where a server puts the observation, the reward and done, and reads replies by that."""

import math
import re
from typing import Any, Protocol

from .. import hosting
from ..errors import (
    AuthFailed,
    EnvError,
    EpisodeLost,
    ProtocolError,
    RolloutError,
    ServerFull,
    StepTimeout,
    WrongWire,
)
from ..messages import Kind, StepResult, invalid_reply
from .shape import Wire, wire_hint

BAD_REWARD = "non_finite_reward"
"""The key in `metadata` that holds a reward that was NaN or infinite."""
REWARD_PARTS = "reward_parts"
"""The key in `metadata` that holds a reward that came as an object or a list of parts."""
SEVERAL_REWARDS = "several_rewards"
"""The key in `metadata` that says why such parts are not one reward. They may be the players'."""

_ABSENT: Any = object()
_OBSERVATION_KEYS = ("obs", "state", "next_state", "next_observation", "initial_observation")
_WRAPPER_KEYS = ("data", "result")
_DONE_KEYS = ("done", "is_done", "terminated")
_RESULT_KEYS = frozenset({"observation", "reward", "truncated", *_DONE_KEYS})
_ENVELOPE_KEYS = _RESULT_KEYS | {"info", "metadata", "type"}
_BOOKKEEPING_KEYS = _ENVELOPE_KEYS | {
    "status",
    "success",
    "ok",
    "session_id",
    "env_id",
    "episode_id",
}
_REWARD_NAME = re.compile(
    r"value|reward|score|total|amount|scalar|net|overall"
    r"|(total|final|step|net|overall|normali[sz]ed|immediate)_(reward|score|value)"
)
_STEP_REWARD_NAMES = ("step", "immediate", "delta", "current", "last")
_GYM_TUPLES = {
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


class _HasMetadata(Protocol):
    metadata: dict[str, Any]


class Reader:
    """Reads one server's replies.

    Each part's path is stated, or is fixed by the first reply that has that part. After that no
    reply is searched, and one that does not fit raises `ProtocolError`.
    """

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self.learned: dict[str, str] = {}
        """The paths that have been fixed so far, as settings of a `Wire`."""
        self._truncated: str | None = None
        self._other_rewards: dict[str, float] = {}
        """Other paths that could be the reward, each with the tolerance within which it agrees."""

    def read(self, kind: Kind, reply: Any) -> StepResult:
        """Read a decoded reply, which is an object, or Gym's tuple as a list.

        Raises:
            WrongWire: The reward could be at several paths, or a stated path is wrong.
            ProtocolError: The reply does not fit the paths that earlier replies fixed.
            EnvError: The reply holds an error in place of a result.
        """
        is_tuple, reply, paths = type(reply) is list, as_object(kind, reply), self.learned
        key = "observation" if kind == "step" else "reset_observation"
        if not (self._wire.reward or self._wire.observation):
            _require_result(kind, reply)
        if key not in paths:
            paths[key] = self._find_observation(kind, reply)
        observation, body, metadata = self._split(paths[key], self._get_part(key, reply), reply)
        if type(reward := body.get("reward")) is dict:
            metadata[REWARD_PARTS] = reward
        result = StepResult(observation, metadata=metadata)
        if kind != "step":
            result.done = _at_path(reply, self._wire.done or "done", body.get("done")) is True
            return with_reward(result, reward if _is_number(reward) else None)
        # Gym's positions are exact, so a tuple's observation is not looked into.
        inner = None if is_tuple or _is_flat(paths[key]) else paths[key]
        if "done" not in paths:
            self._find_done(reply, inner)
        self._read_done(reply, result)
        places = [f"{_unwrapped(reply)[1]}reward", *([f"{inner}.reward"] if inner else [])]
        for place in [self._wire.reward, *places] if self._wire.reward else places:
            if _may_be_by_player(parts := _at_path(reply, place)):
                return self._read_parts(reply, result, place, parts)
            if parts is not None and not self._wire.reward:
                break
        return self._read_reward(reply, result, places)

    def _find_observation(self, kind: Kind, reply: dict[str, Any]) -> str:
        wire = self._wire
        if kind != "step" and wire.reset_observation:
            return wire.reset_observation
        if wire.observation and (kind == "step" or _at_path(reply, wire.observation) is not None):
            return wire.observation
        body, at = _unwrapped(reply)
        if isinstance(body.get("observation", ""), dict | None):
            return f"{at}observation"
        # Any other field beside it may be something that the policy needs, such as its task.
        for name in ("observation", *_OBSERVATION_KEYS):
            fits = name == "observation" or type(body.get(name)) is dict
            if fits and name in body and body.keys() <= _BOOKKEEPING_KEYS | {name}:
                return f"{at}{name}"
        return at.removesuffix(".") or "."

    def _find_done(self, reply: dict[str, Any], inner: str | None) -> None:
        body, at = _unwrapped(reply)
        done = [f"{at}{name}" for name in _DONE_KEYS if name in body]
        if inner and (not done or body.get("reward") is None):
            inside = [f"{inner}.{name}" for name in _DONE_KEYS[: 1 if done else None]]
            done += [path for path in inside if type(_at_path(reply, path)) is bool]
        if not (ending := self._wire.done or ",".join(done)):
            return
        self.learned["done"] = ending
        # In a flat reply with `done` alone, `truncated` may well be about some output.
        is_gyms = "terminated" in ending or not _is_flat(self.learned["observation"])
        beside = "".join(ending.split(",")[0].rpartition(".")[:2]) + "truncated"
        self._truncated = self._wire.truncated or (beside if is_gyms else None)

    def _find_reward(self, reply: dict[str, Any], places: list[str]) -> None:
        places = [self._wire.reward] if self._wire.reward else places
        for place in places:
            if (sent := _at_path(reply, place)) not in (None, {}):
                first, *others = _reward_candidates(sent, place) if type(sent) is dict else [place]
                self.learned["reward"] = first
                rounded = {each: 0.01 for each in places if each != place}
                self._other_rewards = dict.fromkeys(others, 0.0) | rounded
                return

    def _get_part(self, key: str, reply: dict[str, Any]) -> Any:
        path = self.learned[key].partition(",")[0]
        if (value := _at_path(reply, path, _ABSENT)) is _ABSENT:
            raise self._mismatch(key, f"has no {path}, only {_list_keys(reply)}")
        return value

    def _split(
        self, path: str, observed: Any, reply: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        """Return the observation, the object that holds the other parts, and the metadata."""
        wire, (parent, _, key) = self._wire, path.rpartition(".")
        if _is_flat(path) and type(observed) is dict:
            if type(observed.get("observation")) is dict and not wire.observation:
                raise self._mismatch("observation", "has an 'observation', which the first had not")
            stated = (wire.reward, wire.done, wire.truncated, wire.info)
            hidden = {"reward", *_DONE_KEYS, *(e.removeprefix(f"{path}.") for e in stated if e)}
            hidden |= {"truncated"} if "terminated" in observed else set()
            hidden |= {"info"} if type(observed.get("info")) is dict else set()
            body, metadata = observed, {}
            observed = {k: v for k, v in body.items() if k not in hidden}
        else:
            body = holder if type(holder := _at_path(reply, parent)) is dict else {}
            metadata = {k: v for k, v in body.items() if k != key and k not in _ENVELOPE_KEYS}
        observation = observed if type(observed) is dict else {"observation": observed}
        info = _at_path(reply, wire.info) if wire.info else body.get("info")
        metadata |= info if type(info) is dict else {} if info is None else {"info": info}
        own = body.get("metadata") or observation.get("metadata")
        return observation, body, metadata | own if type(own) is dict else metadata

    def _read_done(self, reply: dict[str, Any], result: StepResult) -> None:
        if "done" not in self.learned:
            return
        if type(self._get_part("done", reply)) is not bool:
            raise self._mismatch("done", "needs a true or false 'done'")
        ended = [path for path in self.learned["done"].split(",") if _at_path(reply, path) is True]
        cut = self._truncated is not None and _at_path(reply, self._truncated) is True
        result.done = cut or bool(ended)
        result.truncated = cut and not any(path.endswith("terminated") for path in ended)

    def _read_parts(
        self, reply: dict[str, Any], result: StepResult, place: str, parts: Any
    ) -> StepResult:
        """Read a reward that may have a part for each player.

        Only the job knows whether it has players, so where the parts are not one reward, the result
        says so and nothing is raised.
        """
        result.metadata[REWARD_PARTS] = parts
        items = enumerate(parts) if type(parts) is list else parts.items()
        numbers = {f"{place}.{key}": each for key, each in items if _is_number(each)}
        known = self._wire.reward or self.learned.get("reward", place)
        try:
            if known != place or (type(parts) is dict and len(numbers) == 1):
                return self._read_reward(reply, result, [place])
            if not numbers or any(with_reward(result, n).reward is None for n in numbers.values()):
                return result
            if type(parts) is list or len(set(numbers.values())) > 1:
                raise _ambiguous_reward(numbers)
        except ProtocolError as error:
            result.reward = None
            result.metadata[SEVERAL_REWARDS] = (
                f"{error.message}. If the env pays each of several players, play it with "
                "rollout.Players"
            )
        return result

    def _read_reward(
        self, reply: dict[str, Any], result: StepResult, places: list[str]
    ) -> StepResult:
        """Read the reward, if any. Raise if it has moved, or another candidate disagrees."""
        if "reward" not in self.learned:
            self._find_reward(reply, places)
        if (path := self.learned.get("reward")) is None:
            return result
        sent, parent = _at_path(reply, path, _ABSENT), path.rpartition(".")[0]
        if sent is _ABSENT and parent.endswith("reward") and _at_path(reply, parent):
            raise self._mismatch("reward", f"has a {parent} with no {path}")
        reward = with_reward(result, None if sent is _ABSENT else sent).reward
        for other, tolerance in self._other_rewards.items():
            candidate = _at_path(reply, other)
            if (
                not _is_number(candidate)
                or not abs(candidate) < 1e300
                or BAD_REWARD in result.metadata
            ):
                continue
            if not math.isclose(reward or 0, candidate, rel_tol=tolerance, abs_tol=tolerance):
                raise _ambiguous_reward({path: reward, other: candidate})
        return result

    def _mismatch(self, key: str, problem: str) -> ProtocolError:
        fix = wire_hint(key, "PATH")
        if getattr(self._wire, key):
            return WrongWire(f"the reply {problem}; correct {fix}")
        return ProtocolError(f"the reply {problem}; make the env's replies alike, or state {fix}")


def as_object(kind: Kind, reply: Any) -> dict[str, Any]:
    """Return a reply as a dict, naming the items of a Gym tuple, which FastAPI sends as a list."""
    match reply:
        case dict():
            return reply
        case [message, int(status)] if 400 <= status < 600:  # Flask's way to fail, sent by FastAPI
            raise server_error({"code": "EXECUTION_ERROR", "message": message})
        case [observed, dict() | None as info] if kind == "reset":
            return {"observation": observed, "info": info}
        case list() if kind == "step" and len(reply) in _GYM_TUPLES:
            return dict(zip(_GYM_TUPLES[len(reply)], reply, strict=True))
    raise invalid_reply("is not a JSON object")


def with_reward(result: StepResult, sent: Any) -> StepResult:
    """Set the reward of `result` from a JSON number, boolean or null, and return `result`.

    NaN and the infinities become `None`, and are recorded in `metadata` so that the step is not
    mistaken for an unrewarded one. Any other value raises `ProtocolError`.
    """
    try:
        result.reward = float(sent) if sent is not None and math.isfinite(sent) else None
    except (TypeError, OverflowError):
        raise invalid_reply("has a reward that is not a usable number") from None
    if result.reward is None and sent is not None:
        result.metadata = {**result.metadata, BAD_REWARD: str(sent)}
    return result


def require_one_reward(result: _HasMetadata) -> None:
    """Raise `WrongWire` if the reward has several parts, which only `Players` can share out."""
    if SEVERAL_REWARDS in result.metadata:
        raise WrongWire(str(result.metadata[SEVERAL_REWARDS]))


def server_error(details: dict[str, Any], advice: str | None = None) -> RolloutError:
    """Return the typed error for the `details` of a server's error reply."""
    code = str(details.get("code", "UNKNOWN"))
    if code == "CAPACITY_REACHED":
        capacity = details.get("max_sessions")
        capacity = capacity if type(capacity) is int else None
        return ServerFull(f"the server is full (it allows {capacity} sessions)", capacity=capacity)
    message = str(details.get("message") or details.get("error") or "no message")[:2000]
    if code == hosting.EPISODE_LOST:
        return EpisodeLost(message, restartable=details.get("restartable") is not False)
    if code == hosting.UNAUTHORIZED:
        return AuthFailed(message)
    if code == hosting.STEP_KILLED:
        return StepTimeout(f"{message}; if the env is just slow, raise the step timeout")
    if code in (hosting.WRONG_WIRE, hosting.BAD_REPLY):
        return WrongWire(message) if code == hosting.WRONG_WIRE else ProtocolError(message)
    if isinstance(problems := details.get("errors"), list):
        message += "".join(
            f" [{_describe_problem(each)}]" for each in problems[:5] if type(each) is dict
        )
    advice = advice or _ADVICE.get(code, "the server's log has more")
    return EnvError(f"{code}: {message}; {advice}", code=code, details=details)


def _describe_problem(entry: dict[str, Any]) -> str:
    where = entry.get("loc")
    path = ".".join(map(str, where)) if isinstance(where, list) else "?"
    return f"{path}: {entry.get('msg')}"[:200]


def _require_result(kind: Kind, reply: dict[str, Any]) -> None:
    """Raise if the reply holds no result. Many servers send an error with HTTP 200."""
    if _RESULT_KEYS & _unwrapped(reply)[0].keys():
        return
    message = reply.get("error") or reply.get("message") or reply.get("detail")
    failed = reply.get("status") == "error" or reply.get("success") is False or reply.get("error")
    if message and failed and (kind == "step" or len(reply) <= 3):
        raise server_error({"code": "EXECUTION_ERROR", "message": message})
    if not reply or (kind == "step" and reply.keys().isdisjoint(_OBSERVATION_KEYS)):
        raise ProtocolError(
            f"the reply has no 'observation', 'reward' or 'done' (it has {_list_keys(reply)}); say "
            f"where they are, with {wire_hint('reward', 'PATH')}"
        )


def _unwrapped(reply: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """Return the object that holds the result, and its path as a prefix."""
    for name in () if _RESULT_KEYS & reply.keys() else _WRAPPER_KEYS:
        if type(inner := reply.get(name)) is dict and _RESULT_KEYS & inner.keys():
            return inner, f"{name}."
    return reply, ""


def _is_flat(observation_path: str) -> bool:
    """Return whether the reward and done are among the observation's own fields."""
    return observation_path in (".", *_WRAPPER_KEYS)


def _may_be_by_player(sent: Any) -> bool:
    """Return whether a reward is a list of numbers, or an object with none named like a reward."""
    if type(sent) is list:
        return bool(sent) and all(each is None or _is_number(each) for each in sent)
    if not (sent and type(sent) is dict) or any(map(_REWARD_NAME.fullmatch, sent)):
        return False
    return any(map(_is_number, sent.values())) or all(each is None for each in sent.values())


def _reward_candidates(parts: dict[str, Any], where: str) -> list[str]:
    """Return the paths in a reward object that could be the reward. Raise if they disagree."""
    numbers = [name for name, value in parts.items() if _is_number(value) and "." not in name]
    named = [n for n in parts if _REWARD_NAME.fullmatch(n) and (n in numbers or parts[n] is None)]
    if any("total" in name or "score" in name for name in named):  # these may be cumulative
        named += [name for name in numbers if name in _STEP_REWARD_NAMES]
    choices = {f"{where}.{name}": parts[name] for name in named or numbers}
    if len(set(choices.values())) > 1:
        raise _ambiguous_reward(choices)
    if not choices:
        fix = wire_hint("reward", f"{where}.PATH")
        raise WrongWire(f"the reward has no number, only {_list_keys(parts)}; choose with {fix}")
    return list(choices)


def _ambiguous_reward(rewards: dict[str, Any]) -> WrongWire:
    shown = {path[:80]: rewards[path] for path in list(rewards)[:6]}
    observed = ", ".join(f"{path} = {value!r:.30}" for path, value in shown.items())
    fix = wire_hint("reward", *shown)
    return WrongWire(f"the reward could be any of {observed}; choose with {fix}")


def _at_path(value: Any, path: str, default: Any = None) -> Any:
    for key in filter(None, path.split(".")):
        try:
            value = value[int(key) if type(value) is list else key]
        except (LookupError, TypeError, ValueError):
            return default
    return value


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _list_keys(fields: dict[str, Any]) -> str:
    return ", ".join(fields)[:300] or "nothing"
