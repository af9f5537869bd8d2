"""Seeds the process's random generators: from the reset's seed, or else differently in each fork.

It covers Python's `random`, NumPy and torch. A generator that the env's import or constructor gave
a constant seed is called "fixed", and is left alone as it would be on a stock server.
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
from functools import cache, partial
from numbers import Real
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from .audit import auditor
from .entropy import EntropyRecorder, global_bit_generator, seed_sequence

_GLOBAL: random.Random = random.seed.__self__  # type: ignore[attr-defined]
_plain_seed, _plain_setstate = random.Random.seed, random.Random.setstate
_library = cache(ctypes.CDLL)
_NUMPY_SEED_BITS = 128  # what NumPy asks `secrets` for, when a generator is given no seed
_COLLECTIONS_PER_AGE = 10  # of one generation for each of the next, as is Python's default

Known: TypeAlias = dict[Any, bool]
"""Some generators, each with whether it is fixed."""


def state_of(generator: Any) -> bytes:
    """Return the state of a Python or torch generator, or of a NumPy bit generator."""
    if isinstance(generator, random.Random):
        return pickle.dumps(random.Random.getstate(generator))
    is_torch = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state().tolist() if is_torch else generator.state)


class Draws:
    """The kinds of randomness that an import or a constructor has used since the last `reseed`."""

    def __init__(self) -> None:
        self.states: dict[Any, bytes] = {}
        """The state of each generator that is not fixed, as it was just after it was seeded."""
        self.from_generator = self.from_clock = False
        self.from_system: set[str] = set()
        """What `os.urandom` was used for: "name", "secret" or both."""

    def check(self, generator: Any) -> None:
        """Record a draw if the generator has moved on since it was seeded."""
        if generator in self.states:
            self.from_generator |= self.states.pop(generator) != state_of(generator)


class Generators:
    """Tracks and seeds the random generators. Make it before the env is imported.

    It patches the functions that seed generators, for the life of the process.
    """

    def __init__(self) -> None:
        self.entropy = EntropyRecorder()
        self._python_is_fixed = WeakKeyDictionary[random.Random, bool]({_GLOBAL: False})
        self._other_is_fixed: dict[Any, bool] = {}  # NumPy's and torch's allow no weak reference
        self._global_seeders: dict[Any, Callable[[int], object]] = {
            _GLOBAL: partial(_plain_seed, _GLOBAL)
        }
        self._seeds_given_to_numpy: dict[int, Any] = {}  # each with the generator that asked
        self._fixed_states: dict[Any, bytes] = {}  # as they were before the reset
        self._draws: Draws | None = None
        self._start_seed: Any = None
        self.seeds_checksum = 0
        """A checksum of the seeds that the env has given since `begin`."""
        self._seed_source: random.Random | None = None  # derives seeds from the start seed
        self._needs_reseed = False  # whether another episode may have the same states
        self._is_packed = False
        self._was_reset = self._is_cloning = self._is_new_fork = False
        vars(random).update(
            seed=partial(self._seed_python, _GLOBAL), setstate=partial(self._set_python, _GLOBAL)
        )
        patched: Any = random.Random
        patched.seed = lambda generator, a=None, version=2: self._seed_python(generator, a, version)
        patched.setstate = lambda generator, state: self._set_python(generator, state)
        secrets.randbits = self._randbits
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        self._find_global_generators()

    @contextmanager
    def tracking(self) -> Iterator[Draws]:
        """Find the generators that the block, an import or a constructor, makes and draws from."""
        draws = self._draws = Draws()
        try:
            yield draws
            self._find_new_generators()
            for each in list(draws.states):
                draws.check(each)
        finally:
            self._draws = None

    def begin(self, seed: Any = None, recording: str | None = None) -> None:
        """Start an episode's process, with a seed for its constructor or a recording to replay."""
        self._restore_after_fork()
        self._start_seed, self.seeds_checksum = seed, 0
        self.entropy.start(recording)
        auditor().clear()

    def reseed(self) -> None:
        """Seed each generator that is not fixed, from `begin`'s seed if there was one."""
        self._find_new_generators()
        seed = self._start_seed
        self._needs_reseed = seed is not None
        self._seed_source = None if seed is None else _untracked_generator(f"start {seed!a}")
        _reseed_sqlite()
        seeds = _untracked_generator(self._new_seed())
        for each in self.select(fixed=False):
            self._seed_quietly(each, seeds.getrandbits(64))
        if draws := self._draws:
            draws.from_generator = draws.from_clock = False
            draws.from_system.clear()
            draws.states = {each: state_of(each) for each in self.select(fixed=False)}

    def before_reset(self, seed: Any) -> None:
        """Seed the generators that are not fixed from a reset's seed, or afresh if it has none."""
        self._find_new_generators()
        self._was_reset, self._start_seed, self._seed_source = True, None, None
        if seed is not None:
            number = seed if type(seed) is int else zlib.crc32(ascii(seed).encode())
            seeds = _untracked_generator(f"reset {number}")
            for each in self.select(fixed=False):
                is_global = each in self._global_seeders
                self._seed_quietly(each, number if is_global else seeds.getrandbits(64))
            self._needs_reseed = True
        elif self._needs_reseed:
            self.reseed()
        self._fixed_states = {each: state_of(each) for each in self.select(fixed=True)}

    def after_reset(self, task_number: int | None) -> None:
        """Reseed by the task's number each fixed generator that the reset did not use.

        Otherwise an env that draws only in its steps would draw the same in every episode. Task 0
        keeps the draws that a stock server's first episode would have.
        """
        for each, state in self._fixed_states.items():
            if task_number != 0 and state == state_of(each):
                self._seed_quietly(each, zlib.crc32(state, task_number or self._new_seed() % 2**32))

    def select(self, *, fixed: bool) -> list[Any]:
        """Return the generators that have a fixed seed, or else those that do not."""
        return [generator for generator, is_fixed in self.known().items() if is_fixed == fixed]

    def known(self) -> Known:
        return {**self._python_is_fixed, **self._other_is_fixed}

    def known_globals(self) -> Known:
        """Return the generators behind the functions of `random`, NumPy and torch."""
        self._find_global_generators()
        return {each: fixed for each, fixed in self.known().items() if each in self._global_seeders}

    @contextmanager
    def only_for(self, known: Known) -> Iterator[None]:
        """In a pack, seed none but these generators and the new ones that the block makes."""
        python = {each: known[each] for each in known if isinstance(each, random.Random)}
        self._python_is_fixed = WeakKeyDictionary(python)
        self._other_is_fixed = {each: known[each] for each in known if each not in python}
        self._was_reset, self._is_packed, collects = False, True, gc.isenabled()
        # Collections this frequent keep Python from starting any, so the older ages are ours too.
        _, young, middle = gc.get_count()
        gc.collect(2 if middle >= _COLLECTIONS_PER_AGE else int(young >= _COLLECTIONS_PER_AGE))
        gc.disable()  # so the youngest objects are exactly those of the block
        try:
            yield
        finally:
            self._was_reset, self._start_seed, self._seed_source = True, None, None
            if collects:
                gc.enable()

    @contextmanager
    def cloning(self) -> Iterator[None]:
        """Make a fork in the block draw what its parent would, and keep its parent's recording."""
        self._is_cloning, self._needs_reseed, self._is_new_fork = True, True, False
        try:
            yield
        finally:
            self._is_cloning = False
            self._restore_after_fork()

    def _before_fork(self) -> None:
        if not self._is_new_fork:
            self._state_before_fork = random.getstate()

    def _after_fork(self) -> None:
        """Note that Python has reseeded `random`, which must be undone if the host forked."""
        self._is_new_fork, self._seed_source = True, None
        if not self._is_cloning:
            self.entropy.stop()

    def _restore_after_fork(self) -> None:
        if self._is_new_fork:
            _plain_setstate(_GLOBAL, self._state_before_fork)
        self._is_new_fork = False

    def _new_seed(self) -> int:
        if self._seed_source:
            return self._seed_source.getrandbits(_NUMPY_SEED_BITS)
        return int.from_bytes(self.entropy.take(_NUMPY_SEED_BITS // 8))

    def _seed_quietly(self, generator: Any, seed: int) -> None:
        """Seed a generator without recording that the env did so."""
        if generator in self._global_seeders:
            self._global_seeders[generator](seed)
        elif isinstance(generator, random.Random):
            _plain_seed(generator, seed)
        else:
            generator.state = type(generator)(seed).state

    @contextmanager
    def _seeding(self, generator: Any, seed: Any) -> Iterator[None]:
        """Record that the env seeds a generator in the block. After a reset, none is registered."""
        self._fixed_states.pop(generator, None)
        text = ascii(isinstance(seed, Real | str) and seed)
        self.seeds_checksum = zlib.crc32(text.encode(), self.seeds_checksum)
        if self._draws:
            self._draws.check(generator)
        yield
        if not self._was_reset:
            self._register(generator, seed)

    def _register(self, generator: Any, seed: Any) -> None:
        from_clock = _is_from_clock(seed)
        is_fixed = seed is not None and not from_clock
        is_python = isinstance(generator, random.Random)
        known = self._python_is_fixed if is_python else self._other_is_fixed
        known[generator] = is_fixed
        self._needs_reseed |= from_clock  # episodes that start together read the same time
        if self._draws:
            self._draws.from_clock |= from_clock
            if not is_fixed:
                self._draws.states[generator] = state_of(generator)

    def _seed_python(self, generator: random.Random, a: Any = None, version: int = 2) -> None:
        with self._seeding(generator, a):
            _plain_seed(generator, self._new_seed() if a is None else a, version)

    def _set_python(self, generator: random.Random, state: Any) -> None:
        # A copied generator counts as fixed. The global one does not, since code that sets its
        # state is restoring it after a brief use of a constant seed.
        with self._seeding(generator, None if generator is _GLOBAL else state):
            _plain_setstate(generator, state)

    def _seed_global(self, generator: Any, plain: Callable[[Any], Any], seed: Any = None) -> Any:
        with self._seeding(generator, seed):
            return plain(self._new_seed() % 2**32 if seed is None else seed)

    def _randbits(self, k: int) -> int:
        """Replace `secrets.randbits`, to learn which NumPy generators were given no seed."""
        if k != _NUMPY_SEED_BITS or self._was_reset:
            return random.SystemRandom().getrandbits(k)
        # The generator that asks is among the youngest objects, and has no seed yet.
        young = (each for age in (0, 1) for each in reversed(_bit_generators(age)))
        seed = self._new_seed()
        self._seeds_given_to_numpy[seed] = next((it for it in young if _seed_of(it) is None), None)
        return seed

    def _find_global_generators(self) -> None:
        """Track NumPy's and torch's global generators, which the import may already have seeded."""
        if numpy := sys.modules.get("numpy"):
            bits, seed_numpy = global_bit_generator(numpy), numpy.random.seed
            if bits not in self._global_seeders:
                self._global_seeders[bits] = lambda seed: seed_numpy(seed % 2**32)
                self._seeds_given_to_numpy.pop(_seed_of(bits), None)
                self._register(bits, 0 if _seed_of(bits) is None else None)
                numpy.random.seed = partial(self._seed_global, bits, seed_numpy)
                numpy.random.bit_generator.randbits = self._randbits
        if torch := sys.modules.get("torch"):
            default, seed_torch = torch.default_generator, torch.manual_seed
            if default not in self._global_seeders:
                self._global_seeders[default] = lambda seed: seed_torch(seed % 2**64)
                seed = default.initial_seed()  # a larger one is torch's own choice
                self._register(default, seed if seed < 2**32 else None)
                vars(torch).update(manual_seed=partial(self._seed_global, default, seed_torch))

    def _find_new_generators(self) -> None:
        """Register the NumPy generators made since the last call, by searching the heap."""
        if self._was_reset:
            return
        self._find_global_generators()
        given, self._seeds_given_to_numpy = self._seeds_given_to_numpy, {}
        found = _bit_generators(0 if self._is_packed else None)
        new = [each for each in found if each not in self._other_is_fixed]
        if self._other_is_fixed and not self._is_packed:
            gc.freeze()  # so that the next search meets only newer objects
        for each in new:
            self._register(each, None if _seed_of(each) in given else _seed_of(each) or 0)
            if self._draws and each in self._draws.states:
                self._draws.states[each] = state_of(type(each)(seed_sequence(each)))
        # RandomState(0) asks for a seed too, and drops it. If any other seed has no generator now,
        # that generator was drawn from and thrown away.
        asked = {seed for seed, it in given.items() if it is None or _seed_of(it) == seed}
        if self._draws and asked - set(map(_seed_of, new)):
            self._draws.from_generator = True


def _reseed_sqlite() -> None:
    """Reseed SQLite's own generator, which would otherwise draw the same in every fork."""
    if module := sys.modules.get("_sqlite3"):
        with suppress(OSError, AttributeError):
            _library(getattr(module, "__file__", None)).sqlite3_randomness(0, None)


def _untracked_generator(seed: int | str) -> random.Random:
    """Return a generator for the host's own use, which `Generators` does not register."""
    made = random.Random.__new__(random.Random)
    _plain_seed(made, seed)
    return made


def _bit_generators(age: int | None) -> list[Any]:
    kind = getattr(sys.modules.get("numpy.random.bit_generator"), "BitGenerator", None)
    return [each for each in gc.get_objects(age) if issubclass(type(each), kind)] if kind else []


def _seed_of(bits: Any) -> Any:
    """Return a bit generator's seed: 0 if it is no number, or `None` if the legacy API set it."""
    entropy = getattr(seed_sequence(bits), "entropy", None)
    return entropy if entropy is None or isinstance(entropy, Real) else 0


def _is_from_clock(seed: Any) -> bool:
    """Return whether a seed is about the present time, in seconds or a usual fraction of one."""
    if not isinstance(seed, Real) or seed < 10**6 or not seed < 2**64:
        return False
    now, given = time.time(), float(seed)
    is_near = any(abs(given / 10**digits - now) < 3600 for digits in (0, 3, 6, 9))
    return is_near or (now * 1000 - given) % 2**32 < 60_000  # milliseconds, cut to 32 bits
