"""Builds a run's policy from its options, and describes it for the run directory."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from rollout_transports.errors import UsageError

from ..agents.policy import ModelPolicy
from ..episodes.batching import Batched
from ..episodes.episode import Policy
from ..episodes.named_policies import default_name, find_policy
from ..models.addresses import BaseUrl
from ..pool.env_settings import EnvSettings
from ..store.masking import checksum


@dataclass(frozen=True)
class PolicySpec:
    """A policy that is ready to play, with the name that reports give it."""

    policy: Policy
    name: str
    identity: dict[str, Any]
    """What a resume must find unchanged. Its code is among the cell's `sources`."""


def model_spec(model: str, base_url: BaseUrl, options: Mapping[str, Any]) -> PolicySpec:
    """Build a model's policy."""
    policy = ModelPolicy(model, base_url=base_url, **options)
    identity = {"model": model, "base_url": policy.base_url, **policy.options.decisive()}
    return PolicySpec(policy, model, identity)


def function_spec(
    given: Policy | str | None, args: Mapping[str, Any], env: EnvSettings
) -> PolicySpec:
    """Bind `args` to a function, which is given as itself, by name, or as `None` for the env's."""
    function = find_policy(given, env)
    name, known = describe_function(given if callable(given) else given or default_name(env))
    known |= args
    if problem := _why_not_callable(function, args):
        raise UsageError(
            f"{name} cannot be called with the episode"
            f"{' and its args' if args else ''} ({problem}); fix its parameters"
        )
    identity = {"policy": name, "args": known}
    inner = f"({_name_of(given.model)})" if isinstance(given, Batched) else ""
    if isinstance(given, ModelPolicy) and given.needs_schema:
        identity["prompt"] = "has the env's actions"  # an open policy may have been given none
    return PolicySpec(partial(function, **args) if args else function, name + inner, identity)


def describe_function(given: Any) -> tuple[str, dict[str, Any]]:
    """Return a function's name, and the arguments that are bound to it."""
    bound: dict[str, Any] = {}
    if isinstance(given, partial):
        # With no name to go by, any text among the positional ones may be a secret.
        placed = [checksum(each) if isinstance(each, str) else each for each in given.args]
        bound = {str(at): each for at, each in enumerate(placed)} | given.keywords
    elif isinstance(given, ModelPolicy):
        bound = given.options.decisive()
    return _name_of(given) if callable(given) else given, bound


def takes_keyword(function: Policy, keyword: str) -> bool:
    """Return whether the policy can be called with this keyword besides the episode."""
    return not _why_not_callable(function, {keyword: None}, whole=False)


def _name_of(policy: Any) -> str:
    while isinstance(policy, partial):
        policy = policy.func
    if isinstance(policy, ModelPolicy):
        return repr(policy)
    if isinstance(policy, Batched):
        return "rollout:batched"
    named = policy if hasattr(policy, "__qualname__") else type(policy)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def _why_not_callable(
    function: Policy, args: Mapping[str, Any], *, whole: bool = True
) -> str | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # compiled code may have none
        return None
    try:
        (signature.bind if whole else signature.bind_partial)(None, **args)
    except TypeError as error:
        return str(error)
    return None
