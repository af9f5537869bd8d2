"""Checks that a load test applies to each reply: a function, or a bound such as `reward>=0`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias

from rollout_envs.adapters.registry import load_object
from rollout_transports.errors import UsageError, describe
from rollout_transports.messages import StepResult

from ..episodes.bounds import Bound
from ..episodes.policy import is_async

CheckLike: TypeAlias = Callable[[StepResult], object] | str
Checks: TypeAlias = CheckLike | Sequence[CheckLike] | Mapping[str, CheckLike]

_NAMED = re.compile(r"\s*(\w+)\s*=(?!=)(.*)", re.DOTALL)
_OBSERVATION = "observation."


@dataclass(frozen=True)
class Check:
    """A named test of whether a reply is right."""

    name: str
    test: Callable[[StepResult], object] | Bound

    @property
    def applies_to_resets(self) -> bool:
        """Whether the check applies to a reset's reply, which has no reward."""
        return not (isinstance(self.test, Bound) and self.test.metric == "reward")

    def problem(self, reply: StepResult) -> str | None:
        """Return what is wrong with the reply, or `None` if it passes."""
        try:
            if isinstance(self.test, Bound):
                value = _metric_value(reply, self.test.metric)
                if isinstance(value, Real):
                    return self.test.breach(float(value))
                return f"{self.test.text} (was {value!r:.100}, which is not a number)"
            verdict = self.test(reply)
            # Either object is truthy, so the check would always pass.
            if inspect.iscoroutine(verdict) or inspect.isgenerator(verdict):
                verdict.close()
                return f"it returned a {type(verdict).__name__}; a check cannot be async, or yield"
            return None if verdict else f"it returned {verdict!r:.50} for {reply!r:.400}"
        except (Exception, SystemExit) as error:
            return f"it raised {describe(error)}"


def read_checks(given: Checks | None) -> tuple[Check, ...]:
    """Parse one check, a list or a dict of them. Raises `UsageError` for a bad one."""
    if isinstance(given, Mapping):
        checks = [_parse_check(each, str(name)) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        checks = [_parse_check(each) for each in given]
    else:
        checks = [] if given is None else [_parse_check(given)]
    names = [check.name.lower() for check in checks]  # thresholds ignore case
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two checks are named {twice!r}; name each, as NAME=CHECK or in a dict")
    return tuple(checks)


def _parse_check(given: Any, name: str | None = None) -> Check:
    if isinstance(given, str):
        if named := _NAMED.fullmatch(given):
            name, given = name or named[1], named[2].strip()
        bound = Bound.read(given)
        if bound and (bound.metric == "reward" or bound.metric.startswith(_OBSERVATION)):
            return Check(name or bound.text, bound)
        if ":" in given:
            name, given = name or given.rpartition(":")[2], load_object(given)
    if not callable(given):
        raise UsageError(
            f"cannot read the check {given!r:.100}; give module:function, or a bound with <, <=, > "
            "or >= like 'reward>=0' or 'observation.FIELD<10', in quotes"
        )
    if is_async(given) or inspect.isasyncgenfunction(given):
        raise UsageError("a check cannot be async; write it as a plain function of the reply")
    return Check(name or str(getattr(given, "__name__", type(given).__name__)), given)


def _metric_value(reply: StepResult, metric: str) -> object:
    if metric == "reward":
        return reply.reward
    observation, name = reply.observation, metric.removeprefix(_OBSERVATION)
    if isinstance(observation, Mapping):
        return observation.get(name)
    return getattr(observation, name, None)
