"""A policy as a run is told of it, and what a resume knows it by."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio

from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError

from ..agents.options import ModelOptions
from ..agents.policy import ModelPolicy, options_of, will_ask_env
from ..episodes.batching import Batched
from ..episodes.episode import Policy
from ..episodes.named_policies import default_name, find_policy
from ..models.budget import RunBudget
from ..pool.env_settings import EnvSettings
from ..store.masking import checksum

BATCHED = "rollout:batched"


@dataclass(frozen=True)
class PolicySpec:
    policy: Policy
    name: str
    identity: dict[str, Any]
    """What a resume must find unchanged. Its code is among the cell's `sources`."""


def model_spec(
    model: str,
    base_url: str | Endpoint,
    options: Mapping[str, Any],
    limiter: anyio.Semaphore | None,
    budget: RunBudget,
) -> PolicySpec:
    policy = ModelPolicy(model, base_url=base_url, limiter=limiter, **options)
    policy.budget = budget
    where = base_url if isinstance(base_url, Endpoint) else Endpoint(base_url)
    identity = {"model": model, "base_url": where.url, **ModelOptions(**options).decisive()}
    return PolicySpec(policy, model, identity)


def function_spec(
    given: Policy | str | None, args: Mapping[str, Any], env: EnvSettings
) -> PolicySpec:
    """`given` is the function, its name, or `None` for the env's default."""
    function = find_policy(given, env)
    name, known = describe_function(given if callable(given) else given or default_name(env))
    known |= args
    if problem := _cannot_take(function, args):
        raise UsageError(
            f"{name} cannot be called with the episode"
            f"{' and its args' if args else ''} ({problem}); fix its parameters"
        )
    identity = {"policy": name, "args": known}
    inner = f"({_name_of(given.model)})" if isinstance(given, Batched) else ""
    if isinstance(given, ModelPolicy) and will_ask_env(given):
        identity["prompt"] = "has the env's actions"  # which one that is already open may lack
    return PolicySpec(partial(function, **args) if args else function, name + inner, identity)


def describe_function(given: Any) -> tuple[str, dict[str, Any]]:
    """Its name, and the arguments that are bound to it."""
    bound: dict[str, Any] = {}
    if isinstance(given, partial):
        # With no name to go by, any text among the positional ones may be a secret.
        placed = [checksum(each) if isinstance(each, str) else each for each in given.args]
        bound = {str(at): each for at, each in enumerate(placed)} | given.keywords
    elif options := options_of(given):
        bound = options.decisive()
    return _name_of(given) if callable(given) else given, bound


def takes(function: Policy, keyword: str) -> bool:
    return not _cannot_take(function, {keyword: None}, whole=False)


def _name_of(policy: Any) -> str:
    while isinstance(policy, partial):
        policy = policy.func
    if isinstance(policy, ModelPolicy):
        return repr(policy)
    if isinstance(policy, Batched):
        return BATCHED
    named = policy if hasattr(policy, "__qualname__") else type(policy)
    return f"{getattr(named, '__module__', None)}:{named.__qualname__}"


def _cannot_take(function: Policy, args: Mapping[str, Any], *, whole: bool = True) -> str | None:
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # compiled code may have none
        return None
    try:
        (signature.bind if whole else signature.bind_partial)(None, **args)
    except TypeError as error:
        return str(error)
    return None
