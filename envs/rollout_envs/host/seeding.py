"""The process's random generators: seeded with the reset, and otherwise unlike any other's."""

import gc
import random
import sys
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_LONGEST_SEED = 2**64  # NumPy draws 128 bits for a generator that is given none


class Generators:
    def __init__(self) -> None:
        self._python: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self._numpy: list[Any] = []
        self._predictable = False

    @contextmanager
    def noting_new_ones(self) -> Iterator[None]:
        """Those that an import makes with no seed, which every fork would draw the same from."""
        plain = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            plain(generator, a, version)
            (self._python.add if a is None else self._python.discard)(generator)

        random.Random.seed = seed  # type: ignore[assignment,method-assign]
        try:
            yield
        finally:
            random.Random.seed = plain  # type: ignore[method-assign]
        if numpy := sys.modules.get("numpy.random"):
            every = (
                each for each in gc.get_objects() if issubclass(type(each), numpy.BitGenerator)
            )
            self._numpy = [each for each in every if _was_given_no_seed(each)]

    def scatter(self) -> None:
        self._predictable = False
        for own in self._python:
            own.seed()
        for bits in self._numpy:
            bits.state = type(bits)().state
        _seed_globals(random.SystemRandom().getrandbits(64))

    def before_reset(self, seed: Any) -> None:
        if seed is not None:
            _seed_globals(seed if type(seed) is int else zlib.crc32(ascii(seed).encode()))
            self._predictable = True
        elif self._predictable:
            self.scatter()

    @contextmanager
    def cloning(self) -> Iterator[None]:
        """Python reseeds `random` in a fork, and a clone must draw what its parent will."""
        state, self._predictable = random.getstate(), True
        try:
            yield
        finally:
            random.setstate(state)


def _was_given_no_seed(bits: Any) -> bool:
    entropy = getattr(getattr(bits, "seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy >= _LONGEST_SEED


def _seed_globals(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed % 2**64)
