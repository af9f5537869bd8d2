"""An env for the tests of packing that draws from NumPy in each way."""

import numpy as np

from tests.support.packed_envs import Vault

MODULE_RNG = np.random.default_rng()


class Arrays(Vault):
    def __init__(self):
        super().__init__()
        self.first, self.second = np.random.default_rng(), np.random.default_rng()

    def draw(self):
        generators = np.random, MODULE_RNG, self.first, self.second
        return [*super().draw(), np.random.random(), *(each.normal() for each in generators)]
