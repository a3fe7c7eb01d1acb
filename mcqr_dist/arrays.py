"""Names for array types, and the one product that dominates wide models."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]


def gram_precision(size: int, count: int) -> type[np.floating[Any]]:
    """For a (size, size) sum of `count` outer products of standardised vectors.

    Single precision is twice as fast, and its rounding is lost in the sampling noise once the terms are many.
    """
    return np.float32 if size >= 32 and count >= 4 * size else np.float64


def gram(values: Floats) -> Floats:
    """values·valuesᵀ, in the precision of `values` and returned in double."""
    return np.asarray(values @ values.T, float)
