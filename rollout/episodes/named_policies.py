"""Policies by name, as the command line and sweep files give them."""

import random
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rollout_envs.adapter import action_schema
from rollout_envs.embedded import ENVS
from rollout_envs.registry import load_object
from rollout_transports.errors import ProtocolError, UsageError

from ..pool.env_settings import EnvSettings
from .episode import Episode, Policy
from .policy import CannotPlay, EnvInfo, NeedsOpening, require_policy
from .random_actions import Draw, Unbounded, drawing

_WRITE_ONE = "write a policy, and give it as module:function"


def find_policy(given: Policy | str | None, env: EnvSettings) -> Policy:
    """A function as it is, `module:function`, or a builtin one. `None` is the env's default."""
    own = env.targets[0].policies
    if given is None:
        if own:
            return next(iter(own.values()))
        if env.adapter.default_action is not None:
            return _Repeat(env.adapter.default_action)
        raise UsageError("this env has no default policy; give one as --policy module:function")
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
    return own.get(given) or _OnAnyServer(given)


def default_name(env: EnvSettings) -> str:
    """What to call the policy that `find_policy` picks when it is given no name."""
    return next(iter(env.targets[0].policies), "default action")


@dataclass(frozen=True)
class _Repeat:
    action: Any

    async def __call__(self, episode: Episode) -> Any:
        return self.action


@dataclass(frozen=True)
class _OnAnyServer(NeedsOpening):
    """A builtin env's policy if the server is that env. Else `random` draws from its schema."""

    name: str
    schema: Mapping[str, Any] | None = None

    @asynccontextmanager
    async def _open_for(self, env: EnvInfo, task: Mapping[str, Any]) -> AsyncIterator[Policy]:
        served = None
        with suppress(ProtocolError):  # it speaks only WebSocket
            served = await env.schema()
        yield replace(self, schema=action_schema(env.adapter, served))

    async def __call__(self, episode: Episode) -> Any:
        seen, fields = episode.observation, (self.schema or {}).get("properties")
        for env in ENVS.values():
            acts_alike = not fields or env.action_model.model_fields.keys() <= fields.keys()
            looks_alike = not env.reads or (isinstance(seen, Mapping) and env.reads <= seen.keys())
            if self.name in env.policies and acts_alike and looks_alike:
                return await env.policies[self.name](episode)
        return self._draw(random.Random(f"{episode.task} {episode.sample} {len(episode.steps)}"))

    @cached_property
    def _draw(self) -> Draw:
        if self.name != "random":
            raise CannotPlay(f"the policy {self.name} plays only builtin envs; {_WRITE_ONE}")
        if not self.schema:
            raise CannotPlay(f"the server gives no schema to draw actions from; {_WRITE_ONE}")
        try:
            return drawing(self.schema)
        except Unbounded as field:
            raise CannotPlay(
                f"random cannot play this env, since its schema gives {str(field)[:100]} neither "
                f"choices nor bounds; {_WRITE_ONE}"
            ) from None
