"""The process's random generators: seeded with the reset, and otherwise unlike any other's.

One that the import or the constructor gave a fixed seed is left alone, as on a stock server.
"""

import ctypes
import gc
import os
import pickle
import random
import secrets
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from numbers import Real
from typing import Any
from weakref import WeakKeyDictionary

from .audit import acts
from .entropy import Entropy, global_bits, seed_sequence

_GLOBAL: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_plain_seed, _plain_setstate = random.Random.seed, random.Random.setstate
_NUMPY_BITS = 128  # what NumPy asks `secrets` for, when a generator is given no seed


def state_of(generator: Any) -> bytes:
    """Of Python's generator, torch's, or the bit generator in NumPy's."""
    if isinstance(generator, random.Random):
        return pickle.dumps(random.Random.getstate(generator))
    is_torch = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state().tolist() if is_torch else generator.state)


class Draws:
    """What was drawn at random since the last `scatter`."""

    def __init__(self) -> None:
        self.states: dict[Any, bytes] = {}
        """Each unseeded generator's, when it was last seeded."""
        self.from_generator = self.from_clock = False
        self.from_system: set[str] = set()
        """What the system's own entropy was used for."""

    def check(self, generator: Any) -> None:
        if generator in self.states:
            self.from_generator |= self.states.pop(generator) != state_of(generator)


class Generators:
    """It watches how generators are seeded from now on, so make it before the env is imported."""

    def __init__(self) -> None:
        self.source = Entropy()
        # Whether each has a fixed seed. NumPy's and torch's cannot be held weakly.
        self._python: WeakKeyDictionary[random.Random, bool] = WeakKeyDictionary({_GLOBAL: False})
        self._others: dict[Any, bool] = {}
        self._globals: dict[Any, Callable[[int], object]] = {_GLOBAL: partial(_plain_seed, _GLOBAL)}
        self._numpy_seeds: dict[int, Any] = {}
        self._unused: dict[Any, bytes] = {}
        self._draws: Draws | None = None
        self._seed: Any = None
        self._seeds = 0
        self._from_seed: random.Random | None = None
        self._was_reset = self._predictable = self._is_cloning = self._is_new_fork = False
        vars(random).update(
            seed=partial(self._seed_python, _GLOBAL), setstate=partial(self._set_python, _GLOBAL)
        )
        python: Any = random.Random
        python.seed = lambda it, a=None, version=2: self._seed_python(it, a, version)
        python.setstate = lambda it, state: self._set_python(it, state)
        secrets.randbits = self._randbits
        os.register_at_fork(before=self._before_fork, after_in_child=self._in_fork)
        self._find_globals()

    @contextmanager
    def noting_new_ones(self) -> Iterator[Draws]:
        """Run an import or a constructor, and find the generators that it makes and draws from."""
        draws = self._draws = Draws()
        try:
            yield draws
            self._find_new_ones()
            for each in list(draws.states):
                draws.check(each)
        finally:
            self._draws = None

    def begin(self, seed: Any = None, entropy: str | None = None) -> None:
        """Start an episode's process. `entropy` is a recording to repeat."""
        self._undo_fork()
        self._seed, self._seeds = seed, 0
        self.source.start(entropy)
        acts().clear()

    def entropy(self) -> str | None:
        """Return all the entropy since `begin`, or `None` if it was too much to keep."""
        return self.source.recording()

    def seeds_digest(self) -> str:
        """Return a digest of the seeds that the env has given since `begin`."""
        return str(self._seeds)

    def scatter(self) -> None:
        """Seed each generator that has no fixed seed, from `begin`'s seed if there was one."""
        self._find_new_ones()
        self._predictable = self._seed is not None
        self._from_seed = _generator(f"start {self._seed!a}") if self._predictable else None
        _reseed_sqlite()
        seeds = _generator(self._new_seed())
        for each in self._unseeded():
            self._reseed(each, seeds.getrandbits(64))
        if draws := self._draws:
            draws.from_generator = draws.from_clock = False
            draws.from_system.clear()
            draws.states = {each: state_of(each) for each in self._unseeded()}

    def before_reset(self, seed: Any) -> None:
        self._find_new_ones()
        self._was_reset, self._seed, self._from_seed = True, None, None
        if seed is not None:
            number = seed if type(seed) is int else zlib.crc32(ascii(seed).encode())
            seeds = _generator(f"reset {number}")
            for each in self._unseeded():
                self._reseed(each, number if each in self._globals else seeds.getrandbits(64))
            self._predictable = True
        elif self._predictable:
            self.scatter()
        self._unused = {each: state_of(each) for each in self.fixed()}

    def after_reset(self, deal: int | None) -> None:
        """Move on each fixed generator that the reset did not use, by the episode's number.

        Otherwise an env that draws only in its steps would draw the same in every episode.
        """
        for each, state in self._unused.items():
            if deal != 0 and state == state_of(each):
                self._reseed(each, zlib.crc32(state, deal or self._new_seed() % 2**32))

    def fixed(self) -> list[Any]:
        """Return the generators that the import or the constructor gave a fixed seed."""
        return [it for it, is_fixed in (*self._python.items(), *self._others.items()) if is_fixed]

    @contextmanager
    def cloning(self) -> Iterator[None]:
        """A clone must draw what its parent will, and it goes on with its parent's recording."""
        self._is_cloning, self._predictable, self._is_new_fork = True, True, False
        try:
            yield
        finally:
            self._is_cloning = False
            self._undo_fork()

    def _before_fork(self) -> None:
        if not self._is_new_fork:
            self._state = random.getstate()

    def _in_fork(self) -> None:
        """Python has just reseeded `random`, which is right only if the env itself forked."""
        self._is_new_fork, self._from_seed = True, None
        if not self._is_cloning:
            self.source.stop()

    def _undo_fork(self) -> None:
        if self._is_new_fork:
            _plain_setstate(_GLOBAL, self._state)
        self._is_new_fork = False

    def _unseeded(self) -> list[Any]:
        return [
            it for it, is_fixed in (*self._python.items(), *self._others.items()) if not is_fixed
        ]

    def _new_seed(self) -> int:
        if self._from_seed:
            return self._from_seed.getrandbits(_NUMPY_BITS)
        return int.from_bytes(self.source.take(_NUMPY_BITS // 8))

    def _reseed(self, generator: Any, seed: int) -> None:
        if generator in self._globals:
            self._globals[generator](seed)
        elif isinstance(generator, random.Random):
            _plain_seed(generator, seed)
        else:
            generator.state = type(generator)(seed).state

    @contextmanager
    def _seeding(self, generator: Any, seed: Any) -> Iterator[None]:
        """Note that the env seeds a generator. Those that it makes in a reset are its own."""
        self._unused.pop(generator, None)
        self._seeds = zlib.crc32(ascii(isinstance(seed, Real | str) and seed).encode(), self._seeds)
        if self._draws:
            self._draws.check(generator)
        yield
        if not self._was_reset:
            self._note(generator, seed)

    def _note(self, generator: Any, seed: Any) -> None:
        from_clock = _is_the_time(seed)
        is_fixed = seed is not None and not from_clock
        known = self._python if isinstance(generator, random.Random) else self._others
        known[generator] = is_fixed
        self._predictable |= from_clock  # episodes that start together read the same time
        if self._draws:
            self._draws.from_clock |= from_clock
            if not is_fixed:
                self._draws.states[generator] = state_of(generator)

    def _seed_python(self, generator: random.Random, a: Any = None, version: int = 2) -> None:
        with self._seeding(generator, a):
            _plain_seed(generator, self._new_seed() if a is None else a, version)

    def _set_python(self, generator: random.Random, state: Any) -> None:
        """A copy has a fixed state. The global one is being put back after a fixed seed's use."""
        with self._seeding(generator, None if generator is _GLOBAL else state):
            _plain_setstate(generator, state)

    def _seed_global(self, generator: Any, plain: Callable[[Any], Any], seed: Any = None) -> Any:
        with self._seeding(generator, seed):
            return plain(self._new_seed() % 2**32 if seed is None else seed)

    def _randbits(self, k: int) -> int:
        if k != _NUMPY_BITS or self._was_reset:
            return random.SystemRandom().getrandbits(k)
        # The generator that asks is among the youngest objects, and has no seed yet.
        young = (each for age in (0, 1) for each in reversed(_bit_generators(age)))
        seed = self._new_seed()
        self._numpy_seeds[seed] = next((it for it in young if _seed_of(it) is None), None)
        return seed

    def _find_globals(self) -> None:
        """A library that was imported just now may have been seeded before we could watch."""
        if numpy := sys.modules.get("numpy"):
            bits, seed_numpy = global_bits(numpy), numpy.random.seed
            if bits not in self._globals:
                self._globals[bits] = lambda seed: seed_numpy(seed % 2**32)
                self._numpy_seeds.pop(_seed_of(bits), None)
                self._note(bits, 0 if _seed_of(bits) is None else None)
                numpy.random.seed = partial(self._seed_global, bits, seed_numpy)
                numpy.random.bit_generator.randbits = self._randbits
        if torch := sys.modules.get("torch"):
            own, seed_torch = torch.default_generator, torch.manual_seed
            if own not in self._globals:
                self._globals[own] = lambda seed: seed_torch(seed % 2**64)
                self._note(own, own.initial_seed() if own.initial_seed() < 2**32 else None)
                vars(torch).update(manual_seed=partial(self._seed_global, own, seed_torch))

    def _find_new_ones(self) -> None:
        if self._was_reset:
            return
        self._find_globals()
        given, self._numpy_seeds = self._numpy_seeds, {}
        new = [each for each in _bit_generators(None) if each not in self._others]
        if self._others:
            gc.freeze()  # so that the next search meets only newer objects
        for each in new:
            self._note(each, None if _seed_of(each) in given else _seed_of(each) or 0)
            if self._draws and each in self._draws.states:
                self._draws.states[each] = state_of(type(each)(seed_sequence(each)))
        # RandomState(0) asks for a seed too, and drops it. Any other that is gone was used up.
        asked = {seed for seed, it in given.items() if it is None or _seed_of(it) == seed}
        if self._draws and asked - set(map(_seed_of, new)):
            self._draws.from_generator = True


def _reseed_sqlite() -> None:
    """SQLite seeds its own generator once, and every fork would go on alike from there."""
    if module := sys.modules.get("_sqlite3"):
        with suppress(OSError, AttributeError):
            ctypes.CDLL(getattr(module, "__file__", None)).sqlite3_randomness(0, None)


def _generator(seed: int | str) -> random.Random:
    """One of our own, which is not noted."""
    made = random.Random.__new__(random.Random)
    _plain_seed(made, seed)
    return made


def _bit_generators(age: int | None) -> list[Any]:
    kind = getattr(sys.modules.get("numpy.random.bit_generator"), "BitGenerator", None)
    return [each for each in gc.get_objects(age) if issubclass(type(each), kind)] if kind else []


def _seed_of(bits: Any) -> Any:
    """`None` if NumPy's older functions seeded it."""
    entropy = getattr(seed_sequence(bits), "entropy", None)
    return entropy if entropy is None or isinstance(entropy, Real) else 0


def _is_the_time(seed: Any) -> bool:
    """In seconds or any usual part of one. Milliseconds are often cut to 32 bits for NumPy."""
    if not isinstance(seed, Real) or seed < 10**6 or not seed < 2**64:
        return False
    now, given = time.time(), float(seed)
    is_near = any(abs(given / 10**digits - now) < 3600 for digits in (0, 3, 6, 9))
    return is_near or (now * 1000 - given) % 2**32 < 60_000
