"""A policy as a run is told of it: a function, or a model behind an endpoint."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rollout_envs.adapter import Adapter
from rollout_transports.endpoint import Endpoint
from rollout_transports.errors import UsageError

from ..agents.options import ModelOptions
from ..agents.policy import ModelPolicy
from ..episodes.episode import Policy
from ..episodes.policies import default_name, find_policy
from ..pool.targets import Target
from .masking import checksum


@dataclass(frozen=True)
class FunctionSpec:
    """The function itself, its name, or `None` for the env's default. `args` are its keywords."""

    function: Policy | str | None = None
    args: Mapping[str, Any] = field(default_factory=dict)

    def load(self, target: Target, adapter: Adapter) -> Policy:
        given = self.function
        if not (callable(given) or isinstance(given, str | None)):
            raise UsageError(f"a policy is a function of the episode, not {type(given).__name__}")
        function = given if callable(given) else find_policy(given, target, adapter)
        if problem := _cannot_take(function, self.args):
            raise UsageError(
                f"{self.name(target)} cannot be called with the episode"
                f"{' and its args' if self.args else ''} ({problem}); fix its parameters"
            )
        return partial(function, **self.args) if self.args else function

    def takes(self, keyword: str, target: Target, adapter: Adapter) -> bool:
        given = self.function
        function = given if callable(given) else find_policy(given, target, adapter)
        return not _cannot_take(function, {keyword: None}, whole=False)

    def name(self, target: Target) -> str:
        given = self.function
        while isinstance(given, partial):
            given = given.func
        if isinstance(given, ModelPolicy):
            return repr(given)
        if given is None or isinstance(given, str):
            return given or default_name(target)
        named: Any = given if hasattr(given, "__qualname__") else type(given)
        return f"{named.__module__}:{named.__qualname__}"

    def identity(self, target: Target) -> dict[str, Any]:
        """What a resume must find unchanged. The function's code is beyond us."""
        given, args = self.function, dict(self.args)
        if isinstance(given, partial):
            # With no name to go by, any text among the positional ones may be a secret.
            placed = [checksum(each) if isinstance(each, str) else each for each in given.args]
            args = {str(at): each for at, each in enumerate(placed)} | given.keywords | args
        elif isinstance(given, ModelPolicy):
            args = given._options.decisive()
        return {"policy": self.name(target), "args": args}


@dataclass(frozen=True)
class ModelSpec:
    model: str
    base_url: str | Endpoint
    options: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `ModelOptions`."""

    @property
    def concurrency(self) -> int:
        return ModelOptions(**self.options).concurrency

    def load(self, target: Target, adapter: Adapter) -> Policy:
        """Only as a check: the one that plays is made when the env can be asked for its actions."""
        return ModelPolicy(self.model, base_url=self.base_url, adapter=adapter, **self.options)

    def name(self, target: Target) -> str:
        return self.model

    def identity(self, target: Target) -> dict[str, Any]:
        where = self.base_url if isinstance(self.base_url, Endpoint) else Endpoint(self.base_url)
        decisive = ModelOptions(**self.options).decisive()
        return {"model": self.model, "base_url": where.url, **decisive}


PolicySpec = FunctionSpec | ModelSpec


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
