"""Checks on replies: a function, or a bound such as `reward>=0`."""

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
_FIELD = "observation."


@dataclass(frozen=True)
class Check:
    name: str
    test: Callable[[StepResult], object] | Bound

    @property
    def sees_resets(self) -> bool:
        """A reset pays no reward."""
        return not (isinstance(self.test, Bound) and self.test.metric == "reward")

    def problem(self, reply: StepResult) -> str | None:
        try:
            if isinstance(self.test, Bound):
                value = _field(reply, self.test.metric)
                if isinstance(value, Real):
                    return self.test.breach(float(value))
                return f"{self.test.text} (was {value!r:.100}, which is not a number)"
            verdict = self.test(reply)
            # Either is true, whatever it would have said.
            if inspect.iscoroutine(verdict) or inspect.isgenerator(verdict):
                verdict.close()
                return f"it returned a {type(verdict).__name__}; a check cannot be async, or yield"
            return None if verdict else f"it returned {verdict!r:.50} for {reply!r:.400}"
        except (Exception, SystemExit) as error:
            return f"it raised {describe(error)}"


def read_checks(given: Checks | None) -> tuple[Check, ...]:
    if isinstance(given, Mapping):
        checks = [_check(each, str(name)) for name, each in given.items()]
    elif isinstance(given, list | tuple):
        checks = [_check(each) for each in given]
    else:
        checks = [] if given is None else [_check(given)]
    names = [check.name.lower() for check in checks]  # as a threshold reads them
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"two checks are named {twice!r}; name each, as NAME=CHECK or in a dict")
    return tuple(checks)


def _check(given: Any, name: str | None = None) -> Check:
    if isinstance(given, str):
        if named := _NAMED.fullmatch(given):
            name, given = name or named[1], named[2].strip()
        bound = Bound.read(given)
        if bound and (bound.metric == "reward" or bound.metric.startswith(_FIELD)):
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


def _field(reply: StepResult, metric: str) -> object:
    if metric == "reward":
        return reply.reward
    seen, name = reply.observation, metric.removeprefix(_FIELD)
    return seen.get(name) if isinstance(seen, Mapping) else getattr(seen, name, None)
