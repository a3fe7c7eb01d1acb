"""Random numbers that are a function of a key, so that workers and restarts cannot change them."""

import numpy as np

from mcqr_dist.arrays import Floats, Integers


def mix(keys: Integers, *salts: int | Integers) -> Integers:
    """Hash integer keys with each salt in turn, to 64 well-spread bits (the SplitMix64 finaliser)."""
    state = _scramble(keys.astype(np.uint64))
    for salt in salts:
        state += np.asarray(salt).astype(np.uint64)
        state = _scramble(state)
    return state


def uniform(keys: Integers, *salts: int | Integers) -> Floats:
    """One number strictly between 0 and 1 for each key."""
    return ((mix(keys, *salts) >> np.uint64(12)).astype(np.int64) + 0.5) * 2.0**-52


def generic_direction(size: int) -> Floats:
    """Weights under which different rows have different sums, even rows of whole numbers."""
    return np.sin(np.arange(1.0, size + 1))


def rounded(values: Floats, bits: int) -> Integers:
    """Numbers as keys that rounding error does not change. The offset keeps round numbers off the boundaries."""
    return np.floor(values * 2**bits + 0.37).astype(np.int64)


def _scramble(state: Integers) -> Integers:
    state += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state ^= state >> np.uint64(shift)
        state *= np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
