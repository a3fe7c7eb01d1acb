"""Random numbers that are a function of a key, so that workers and restarts cannot change them."""

import numpy as np

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.kernels import kernel


def mix(keys: Integers, *salts: int | Integers) -> Integers:
    """Hash integer keys with each salt in turn, to 64 well-spread bits (the SplitMix64 finaliser)."""
    state = keys.astype(np.uint64)
    _scramble(state)
    for salt in salts:
        state += np.asarray(salt).astype(np.uint64)
        _scramble(state)
    return state


def uniform(keys: Integers, *salts: int | Integers) -> Floats:
    """One number strictly between 0 and 1 for each key."""
    return ((mix(keys, *salts) >> np.uint64(12)).astype(np.int64) + 0.5) * 2.0**-52


@kernel
def _scramble(states: Integers) -> None:
    for i in range(len(states)):
        state = states[i] + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        states[i] = state ^ state >> np.uint64(31)
