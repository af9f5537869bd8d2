"""Gives each session of a pack its own draws from the generators that all of them can reach.

Otherwise an env that calls `random.choice` would depend on its neighbours, and could be neither
seeded nor replayed. The states are swapped at every step, so a Mersenne Twister's is copied as
bytes: `getstate` and `setstate` would cost more than the rest of a quick step.
"""

import _random
import ctypes
import math
import random
import struct
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from ..entropy import global_bit_generator, global_random_state, keyed_source, new_key
from ..seeding import Generators, Known

_Part: TypeAlias = tuple[Callable[[], Any], Callable[[Any], object]]
"""The functions that read and write one part of a generator's state."""

_TWISTER_BYTES = 4 * 625  # its words and its position


@dataclass(eq=False, slots=True)
class RandomState:
    """What one session's next draws depend on, as it was when another session took over."""

    parts: list[Any]
    entropy: Callable[[int], bytes]
    seeds_checksum: int = 0


class RandomStates:
    """Switches the `common` generators, and `os.urandom`, from one session's state to another's."""

    def __init__(self, generators: Generators, common: Known) -> None:
        self.common: Known = {}
        self._generators = generators
        self._readers: list[Callable[[], Any]] = []
        self._writers: list[Callable[[Any], object]] = []
        self._initial: list[Any] = []
        self._add(common)
        self._current = self.new_state()

    def new_state(self) -> RandomState:
        """Return a state with the generators as the import left them."""
        self.find_new_globals()
        return RandomState(self._initial, keyed_source(new_key()))

    def find_new_globals(self) -> bool:
        """Return whether an env has imported NumPy or torch since the last call."""
        before = len(self.common)
        self._add(self._generators.known_globals())
        return len(self.common) > before

    def switch_to(self, state: RandomState) -> None:
        if (last := self._current) is not state:
            generators, self._current = self._generators, state
            last.parts = self.read()
            last.entropy, last.seeds_checksum = generators.entropy.source, generators.seeds_checksum
            self.write(state.parts)
            generators.entropy.source = state.entropy
            generators.seeds_checksum = state.seeds_checksum

    def read(self) -> list[Any]:
        return [read() for read in self._readers]

    def write(self, parts: list[Any]) -> None:
        for write, part in zip(self._writers, parts):  # noqa: B905  # older states have fewer
            write(part)

    def _add(self, known: Known) -> None:
        for generator in [each for each in known if each not in self.common]:
            self.common[generator] = known[generator]
            for read, write in _parts_of(generator):
                self._readers.append(read)
                self._writers.append(write)
                self._initial.append(read())


def _parts_of(generator: Any) -> Iterator[_Part]:
    if isinstance(generator, random.Random):
        header = object.__basicsize__
        yield _bytes_at(id(generator) + header, _random.Random.__basicsize__ - header)
        yield _attribute(generator, "gauss_next")
    elif hasattr(generator, "get_state"):  # torch's
        yield generator.get_state, generator.set_state
    elif type(generator).__name__ != "MT19937":
        yield _attribute(generator, "state")
    else:
        yield _bytes_at(generator.ctypes.state_address, _TWISTER_BYTES)
        if generator is global_bit_generator(numpy := sys.modules["numpy"]):
            yield _spare_normal(global_random_state(numpy))


def _spare_normal(legacy: Any) -> _Part:
    """Find where NumPy keeps the second of each pair of normal draws, after a flag for it."""
    state, marker = legacy.get_state(), struct.pack("d", math.pi)
    legacy.set_state((*state[:3], 1, math.pi))
    offset = ctypes.string_at(id(legacy), type(legacy).__basicsize__).index(marker)
    legacy.set_state(state)
    return _bytes_at(id(legacy) + offset - len(marker), 2 * len(marker))


def _bytes_at(address: int, size: int) -> _Part:
    view = memoryview((ctypes.c_char * size).from_address(address)).cast("B")
    return view.tobytes, partial(view.__setitem__, slice(None))


def _attribute(owner: object, name: str) -> _Part:
    return partial(getattr, owner, name, None), partial(setattr, owner, name)
