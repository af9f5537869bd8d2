"""Policies by name, including `random`, which draws actions from a JSON schema."""

import math
import random
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from rollout_envs.adapters.adapter import action_schema
from rollout_envs.adapters.registry import load_object
from rollout_envs.builtin import ENVS
from rollout_transports.errors import RolloutError, UsageError

from ..pool.env_settings import EnvSettings
from .episode import Episode, Policy
from .policy import CannotPlay, EnvInfo, NeedsOpening, require_policy

_ADVICE = "write a policy, and give it as module:function"
Draw: TypeAlias = Callable[[random.Random], Any]

_MAX_DEPTH = 8  # a schema can refer to itself
_MAX_ITEMS = 1000


def find_policy(given: Policy | str | None, env: EnvSettings) -> Policy:
    """Return the policy for a function, `module:function` or a builtin policy's name.

    `None` gives the env's default. Raises `UsageError` if there is no such policy.
    """
    own = env.targets[0].policies
    if given is None:
        if own:
            return next(iter(own.values()))
        if env.adapter.default_action is not None:
            return _FixedAction(env.adapter.default_action)
        raise UsageError(
            "this env has no default policy; give one as --policy module:function, or try "
            "--policy random"
        )
    if not isinstance(given, str):
        require_policy(given)
        return given
    if ":" in given:
        policy: Policy = load_object(given)
        if not callable(policy):
            raise UsageError(f"{given} is not a function; a policy takes the episode")
        return policy
    names = own or dict.fromkeys(name for each in ENVS.values() for name in each.policies)
    if given not in names:
        raise UsageError(f"no policy is named {given!r}; use module:function or {', '.join(names)}")
    return own.get(given) or _BuiltinPolicyByName(given)


def default_name(env: EnvSettings) -> str:
    """Return the name of the policy that `find_policy` picks by default."""
    return next(iter(env.targets[0].policies), "default action")


@dataclass(frozen=True)
class _FixedAction:
    """A policy that always sends the same action."""

    action: Any

    async def __call__(self, episode: Episode) -> Any:
        return self.action


@dataclass
class _BuiltinPolicyByName(NeedsOpening):
    """A builtin policy that is used on a server, which may or may not be a builtin env.

    If the observation is not a builtin env's, `random` draws actions from the server's schema.
    """

    name: str
    env: EnvInfo | None = None
    draw: Draw | None = None

    def open_for(self, env: EnvInfo, task: Mapping[str, Any]) -> nullcontext[Policy]:
        return nullcontext(replace(self, env=env))

    async def __call__(self, episode: Episode) -> Any:
        fields = episode.observation.keys() if isinstance(episode.observation, Mapping) else set()
        for env in ENVS.values():
            if self.name in env.policies and env.reads <= fields:
                return await env.policies[self.name](episode)
        self.draw = self.draw or await self._sampler_from_schema()
        return self.draw(random.Random(f"{episode.task} {episode.sample} {len(episode.steps)}"))

    async def _sampler_from_schema(self) -> Draw:
        if self.name != "random" or self.env is None:
            raise CannotPlay(f"the policy {self.name} plays only builtin envs; {_ADVICE}")
        adapter, why = self.env.adapter, "the server gives no schema"
        try:
            schema = action_schema(adapter, None) or action_schema(adapter, await self.env.schema())
            if schema:
                return action_sampler(schema)
        except RolloutError as error:
            why = f"its schema cannot be had ({error.message})"
        except Unbounded as field:
            why = f"its schema gives {str(field)[:100]} neither choices nor bounds"
        raise CannotPlay(f"random cannot play this env, since {why}; {_ADVICE}")


class Unbounded(Exception):
    """The schema gives a field neither choices nor bounds, and a guess would distort scores."""


def action_sampler(schema: Mapping[str, Any]) -> Draw:
    """Return a function that draws one action. An unbounded optional field keeps its default."""
    return _field_sampler(schema, schema, "the action", _MAX_DEPTH)


def _field_sampler(field: Any, root: Mapping[str, Any], name: str, depth: int) -> Draw:
    def inner(part: Any, name: str = name) -> Draw:
        return _field_sampler(part, root, name, depth - 1)

    match field if depth else None:
        case {"$ref": str(reference)}:
            return inner(root.get("$defs", {}).get(reference.rpartition("/")[2]))
        case {"const": value}:
            return lambda rng: value
        case {"enum": [_, *_] as values}:
            return lambda rng: rng.choice(values)
        case {"type": "boolean"}:
            return inner({"enum": [False, True]})
        case {"anyOf": list(choices)} | {"oneOf": list(choices)} | {"allOf": [_] as choices}:
            if kinds := [inner(each) for each in choices if each != {"type": "null"}]:
                return lambda rng: rng.choice(kinds)(rng)
        case {"type": "integer" | "number"} if bounds := _bounds(field):
            whole = field["type"] == "integer"
            return lambda rng: rng.randint(*bounds) if whole else rng.uniform(*bounds)
        case {"items": items, "maxItems": int(most)} if most <= _MAX_ITEMS:
            item, least = inner(items), field.get("minItems", 0)
            return lambda rng: [item(rng) for _ in range(rng.randint(least, most))]
        case {"properties": dict(fields)} if fields:
            drawn = {key: inner(fields.get(key), key) for key in field.get("required", ())}
            for key in sorted(fields.keys() - drawn.keys()):
                with suppress(Unbounded):
                    drawn[key] = inner(fields[key], key)
            if any("const" not in fields[key] for key in drawn) or len(drawn) == len(fields):
                return lambda rng: {key: each(rng) for key, each in drawn.items()}
            name = next(key for key in fields if key not in drawn)
    raise Unbounded(name)


def _bounds(field: Mapping[str, Any]) -> tuple[Any, Any] | None:
    low = field.get("minimum", field.get("exclusiveMinimum"))
    high = field.get("maximum", field.get("exclusiveMaximum"))
    if not all(type(each) in (int, float) and abs(each) < 1e300 for each in (low, high)):
        return None
    if field["type"] == "integer":
        low = math.ceil(low) if "minimum" in field else math.floor(low) + 1
        high = math.floor(high) if "maximum" in field else math.ceil(high) - 1
    return (low, high) if low <= high else None
