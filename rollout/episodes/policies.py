"""Policies by name, as the command line and sweep files give them."""

from collections.abc import Sequence
from typing import Any

from rollout_envs.adapter import Adapter
from rollout_envs.embedded import ENVS, find_env
from rollout_envs.registry import load_object
from rollout_transports.errors import UsageError

from ..pool.targets import Target
from .episode import Episode, Policy


def find_policy(name: str | None, target: Target, adapter: Adapter) -> Policy:
    """`module:function`, or a builtin env's policy. Without a name, the env's default."""
    env = find_env(target.url) if target.url.startswith("builtin:") else None
    if name is None:
        if env is not None:
            return next(iter(env.policies.values()))
        if adapter.default_action is not None:
            return repeating([adapter.default_action])
        raise UsageError("this env has no default policy; give one as --policy module:function")
    if ":" in name:
        policy: Policy = load_object(name)
        if not callable(policy):
            raise UsageError(f"{name} is not a function; a policy takes the episode")
        return policy
    # Any builtin env's will do for a URL, which may be `rollout serve`.
    envs = [env] if env else reversed(ENVS.values())
    named = {key: policy for each in envs for key, policy in each.policies.items()}
    if name not in named:
        raise UsageError(f"no policy is named {name!r}; use module:function or {', '.join(named)}")
    return named[name]


def default_name(target: Target) -> str:
    """What to call the policy that `find_policy` picks when it is given no name."""
    embedded = target.url.startswith("builtin:")
    return next(iter(find_env(target.url).policies)) if embedded else "default action"


def repeating(actions: Sequence[Any]) -> Policy:
    """A policy that plays these actions in turn, round and round."""

    async def policy(episode: Episode) -> Any:
        return actions[len(episode.steps) % len(actions)]

    return policy
