"""Finds whether an env counts its resets, so that its n-th reset always gives its n-th problem.

It does if some value changes from one reset to the next, and changes the same way in every fork.
"""

import ast
import copy
import inspect
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import ModuleType
from typing import Any, TypeAlias

from ..instance import Instance
from ..seeding import Generators, state_of
from . import try_env
from .snapshots import LENGTH, Location, Snapshot, env_modules, roots_of, snapshot

_Candidates: TypeAlias = dict[Location, list[int | None]]
"""The values that may be counters, each with its hash after each reset, or `None` if absent."""

_RESETS_PER_FORK, _SLOW_RESETS_PER_FORK = 4, 2
_SLOW_RESET_SECONDS = 0.5
_OTHER_SEEDS = 6  # a constructor's coin toss goes unnoticed once in 64 times
_MATCHING_RESETS = 8  # in a row, which a coin toss would give once in 256 times


def counts_resets(
    start: Callable[[], Instance],
    arguments: dict[str, Any],
    generators: Generators,
    progress: Callable[[], None],
) -> bool | None:
    """Return whether the env counts its resets, or `None` if its first reset fails or crashes.

    Each of several forks calls `start` for its env, and `progress` before each reset.
    """

    def snapshots(env: Instance) -> Iterator[Snapshot]:
        while True:
            progress()
            yield _reset_and_snapshot(env, arguments, generators, arguments.get("seed"))

    def find_candidates(env: Instance) -> Iterator[_Candidates]:
        seen, began = [], time.monotonic()
        for each in snapshots(env):
            seen.append(each)
            yield _changing_values(seen, env_modules(roots_of(env)).values())
            is_slow = time.monotonic() - began > _SLOW_RESET_SECONDS * len(seen)
            if len(seen) == _RESETS_PER_FORK or (len(seen) == _SLOW_RESETS_PER_FORK and is_slow):
                return

    def keep_repeating(left: _Candidates, resets: int, env: Instance) -> Iterator[_Candidates]:
        for n, seen in enumerate(islice(snapshots(env), resets)):
            left = {where: hashes for where, hashes in left.items() if hashes[n] == seen.get(where)}
            yield left
            if not left:
                return

    candidates, matches = try_env(start, find_candidates), 0
    # Among many random values some match by chance, so the count restarts when any is ruled out.
    while candidates and matches < _MATCHING_RESETS:
        resets = len(next(iter(candidates.values())))
        left = try_env(start, partial(keep_repeating, candidates, resets))
        if left is None or len(left) == len(candidates):
            matches += resets
        else:
            candidates, matches = left, 0
    return None if candidates is None else bool(candidates)


def draws_survive_reset(
    start: Callable[[int], Instance], arguments: dict[str, Any], generators: Generators
) -> bool:
    """Return whether what the constructor draws at random still shows after a reset.

    Each of several forks calls `start` with a seed for the constructor.
    """

    def reset(env: Instance) -> Iterator[Snapshot]:
        yield _reset_and_snapshot(env, arguments, generators, 0)

    def snapshot_for(seed: int) -> Snapshot:
        return try_env(partial(start, seed), reset) or {}

    repeatable = snapshot_for(0).items() & snapshot_for(0).items()
    return any(not repeatable <= snapshot_for(seed + 1).items() for seed in range(_OTHER_SEEDS))


def _reset_and_snapshot(
    env: Instance, arguments: dict[str, Any], generators: Generators, seed: object
) -> Snapshot:
    generators.before_reset(seed)
    reply, roots = env.reset(copy.deepcopy(arguments)).get("data"), list(roots_of(env))
    modules = env_modules(roots)
    variables = {f"root {n}": each for n, each in enumerate(roots)} | modules
    fixed = b"".join(map(state_of, generators.select(fixed=True)))
    whole: Snapshot = {("whole reply",): hash(repr(reply)), ("fixed seeds",): hash(fixed)}
    return snapshot({"reply": reply}) | snapshot(variables, modules) | whole


def _changing_values(seen: list[Snapshot], modules: Iterable[ModuleType]) -> _Candidates:
    changing = {}
    for where in set().union(*seen):
        hashes = [each[where] for each in seen if where in each]
        # A container that only grows is a leak and no counter, and must not be passed on.
        if len(set(hashes)) > 1 and not (where[-1] is LENGTH and hashes == sorted(hashes)):
            changing[where] = [each.get(where) for each in seen]
    unread = only_incremented({str(where[-1]) for where in changing}, modules)
    return {where: history for where, history in changing.items() if where[-1] not in unread}


def only_incremented(keys: set[str], modules: Iterable[ModuleType]) -> set[str]:
    """Return the keys of attributes and globals that the env's code adds to and never reads."""
    names = [key[1:] for key in keys if key.startswith(".")]
    added, read = set(), set()
    for module in modules if names else ():
        with suppress(OSError, SyntaxError):  # the module has no source
            text = inspect.getsource(module)
            for node in ast.walk(ast.parse(text if any(each in text for each in names) else "")):
                if isinstance(node, ast.AugAssign):
                    added.add(_key(node.target))
                elif isinstance(node, ast.Constant) or type(getattr(node, "ctx", 0)) is ast.Load:
                    read.add(_key(node))  # a constant may be a name for getattr
    return added - read


def _key(node: Any) -> str:
    """Return the key that a snapshot has for the attribute, name or string in a syntax node."""
    return f".{getattr(node, 'attr', None) or getattr(node, 'id', None) or vars(node).get('value')}"
