"""Builds a run's policy from its options, and describes it for the run directory."""

import inspect
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from rollout_transports.errors import UsageError
from rollout_transports.launchers import split_command
from rollout_transports.redaction import holds_secret, masked_command, secret_arguments

from ..agents.harness.harness import Harness
from ..agents.players import Players
from ..agents.policy import ModelPolicy
from ..episodes.batching import Batched
from ..episodes.episode import Policy
from ..episodes.named_policies import default_name, find_policy
from ..options import HarnessOptions
from ..pool.env_settings import EnvSettings
from ..store.masking import checksum

_LONGEST_COMMAND = 80  # characters in a name, since a command may hold a whole prompt


@dataclass(frozen=True)
class PolicySpec:
    """A policy that is ready to play, with the name that reports give it."""

    policy: Policy
    name: str
    identity: dict[str, Any]
    """What a resume must find unchanged. Its code is among the cell's `sources`."""


def model_spec(policy: ModelPolicy) -> PolicySpec:
    """Describe a model's policy, or the model of a harness."""
    identity = {"model": policy.model, "base_url": policy.base_url, **policy.options.decisive()}
    return PolicySpec(policy, policy.model, identity)


def harness_spec(policy: Harness, given: object = None) -> PolicySpec:
    """Describe a harness. `given` is the name by which its function was found, if there is one."""
    agent: dict[str, Any]
    if callable(policy.agent):
        name, args = describe_function(policy.agent)
        name = given if isinstance(given, str) else name
        if problem := _why_not_callable(policy.agent, {}):
            raise UsageError(f"{name} cannot be called with a context ({problem}); fix it")
        agent = {"harness": name, "args": args}
    else:
        words = split_command(policy.agent)
        program, *arguments = shown = masked_command(words)
        name = shlex.join([os.path.basename(program), *arguments])
        name = name if len(name) <= _LONGEST_COMMAND else f"{name[: _LONGEST_COMMAND - 3]}..."
        # A credential may be replaced, but not what only looks like one, such as a --stop-token.
        hidden = [it for it, flag in secret_arguments(words).items() if not holds_secret(flag, it)]
        doubtful = checksum(shlex.join(hidden)) if hidden else None
        agent = {"harness_command": shlex.join(shown), "masked_arguments": doubtful}
    return PolicySpec(policy, f"{policy.model} under {name}", model_spec(policy).identity | agent)


def players_spec(players: Players, env: EnvSettings) -> PolicySpec:
    """Describe each player's policy, and how the players are seated and paid."""
    own = {}
    for name, each in players.policies.items():
        spec = model_spec(each) if isinstance(each, ModelPolicy) else function_spec(each, {}, env)
        own[name] = spec.identity
    # Apart from the rest, so that `moved` covers them.
    addresses = {name: each.pop("base_url") for name, each in own.items() if "base_url" in each}
    turn = players.turn if isinstance(players.turn, str) else _name_of(players.turn)
    rules = {"turn": turn, "seats": players.seats, **asdict(players.game)}
    identity = {"policy": repr(players), "players": own, "game": rules, "base_url": addresses}
    return PolicySpec(players, repr(players), identity)


def bound_agent(chosen: HarnessOptions, args: Mapping[str, Any]) -> Any:
    """Return the command, or the function with `args` bound, or `None` if there is neither."""
    agent = chosen.agent()
    if isinstance(agent, ModelPolicy):
        raise UsageError(
            "harness is the agent alone; give a Harness or a ModelPolicy as the policy"
        )
    if args and not callable(agent):
        raise UsageError(
            "args are for a function, and not for a model or a command; leave them out"
        )
    return partial(agent, **args) if args else agent


def function_spec(
    given: Policy | str | None, args: Mapping[str, Any], env: EnvSettings
) -> PolicySpec:
    """Bind `args` to a function, which is given as itself, by name, or as `None` for the env's."""
    function = find_policy(given, env)
    if isinstance(function, Harness) and not args:
        return harness_spec(function)
    if isinstance(function, Players) and not args:
        return players_spec(function, env)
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
    function: Callable[..., Any], args: Mapping[str, Any], *, whole: bool = True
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
