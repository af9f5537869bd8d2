"""Finds whether an env deals its problems in order, by trying resets in throwaway forks.

It does if something differs from one reset to the next, and differs alike in every fork.
"""

import ast
import copy
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

from ..instance import Instance
from ..seeding import Generators, state_of
from . import in_a_fork
from .snapshots import LENGTH, Place, own_modules, roots_of, snapshot

_Candidates: TypeAlias = dict[Place, list[int | None]]
"""What may be counting, with its value after each reset, or `None` where it was not found."""

_RESETS, _SLOW_RESETS = 4, 2  # in each fork
_SLOW = 0.5  # seconds for a reset
_OTHER_SEEDS = 6  # a coin that a constructor tosses goes unseen once in 64 times
_AGREEING = 8  # resets in a row that must go as before, which a coin does once in 256 times


def counts_resets(
    start: Callable[[], Instance],
    arguments: dict[str, Any],
    generators: Generators,
    progress: Callable[[], None],
) -> bool | None:
    """`start` is called in each fork. Returns `None` if the first reset fails or crashes."""

    def resets(env: Instance) -> Iterator[dict[Place, int]]:
        while True:
            progress()
            generators.before_reset(arguments.get("seed"))
            yield _after_reset(env, arguments, generators)

    def first(env: Instance) -> Iterator[_Candidates]:
        seen, began = [], time.monotonic()
        for each in resets(env):
            seen.append(each)
            yield _changing(seen, own_modules(roots_of(env)).values())
            is_slow = time.monotonic() - began > _SLOW * len(seen)
            if len(seen) == _RESETS or (len(seen) == _SLOW_RESETS and is_slow):
                return

    def again(left: _Candidates, env: Instance) -> Iterator[_Candidates]:
        for n, seen in zip(range(_length(left)), resets(env), strict=False):
            yield (left := {it: was for it, was in left.items() if was[n] == seen.get(it)})
            if not left:
                return

    candidates, agreed = in_a_fork(start, first), 0
    # Many random values may agree once, so the count starts again whenever any is ruled out.
    while candidates and agreed < _AGREEING:
        left = in_a_fork(start, partial(again, candidates))
        if left is None or len(left) == len(candidates):
            agreed += _length(candidates)
        else:
            candidates, agreed = left, 0
    return None if candidates is None else bool(candidates)


def keeps_draws(
    start: Callable[[int], Instance], arguments: dict[str, Any], generators: Generators
) -> bool:
    """Say whether what a constructor draws still shows after a reset. `start` takes its seed."""

    def reset(env: Instance) -> Iterator[dict[Place, int]]:
        generators.before_reset(0)
        yield _after_reset(env, arguments, generators)

    first, again = [in_a_fork(partial(start, 0), reset) or {} for _ in range(2)]
    steady = first.items() & again.items()
    others = (in_a_fork(partial(start, seed), reset) or {} for seed in range(1, _OTHER_SEEDS + 1))
    return any(not steady <= each.items() for each in others)


def _after_reset(
    env: Instance, arguments: dict[str, Any], generators: Generators
) -> dict[Place, int]:
    reply, roots = env.reset(copy.deepcopy(arguments)).get("data"), list(roots_of(env))
    own = own_modules(roots)
    held = {f"root {n}": each for n, each in enumerate(roots)} | own
    fixed = b"".join(map(state_of, generators.fixed()))
    whole: dict[Place, int] = {("whole reply",): hash(repr(reply)), ("fixed seeds",): hash(fixed)}
    return snapshot({"reply": reply}) | snapshot(held, own) | whole


def _length(candidates: _Candidates) -> int:
    return len(next(iter(candidates.values())))


def _changing(seen: list[dict[Place, int]], own: Iterable[ModuleType]) -> _Candidates:
    changing = {}
    for place in set().union(*seen):
        found = [each[place] for each in seen if place in each]
        # A container that only grows is a leak, which must not build up.
        if len(set(found)) > 1 and not (place[-1] is LENGTH and found == sorted(found)):
            changing[place] = [each.get(place) for each in seen]
    unread = _only_incremented({str(place[-1]) for place in changing}, own)
    return {place: values for place, values in changing.items() if place[-1] not in unread}


def _only_incremented(keys: set[str], own: Iterable[ModuleType]) -> set[str]:
    """Return those of the attributes and globals that the env's code adds to and never reads."""
    names = [key[1:] for key in keys if key.startswith(".")]
    added, read = set(), set()
    for module in own if names else ():
        with suppress(OSError, SyntaxError):  # it has no source
            text = inspect.getsource(module)
            for node in ast.walk(ast.parse(text if any(each in text for each in names) else "")):
                if isinstance(node, ast.AugAssign):
                    added.add(_key(node.target))
                elif isinstance(node, ast.Constant) or type(getattr(node, "ctx", 0)) is ast.Load:
                    read.add(_key(node))  # a constant may be a name for getattr
    return added - read


def _key(node: Any) -> str:
    return f".{getattr(node, 'attr', None) or getattr(node, 'id', None) or vars(node).get('value')}"
