"""Sums of products over many rows."""

from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel

_RUN = 1024
_SMALL = 500  # NumPy keeps the GIL for a product with up to this many entries, however long the rows are


def gram_precision(size: int, count: int) -> type[np.floating[Any]]:
    """For a (size, size) sum of `count` outer products of standardised vectors.

    Single precision is twice as fast, and its rounding is lost in the sampling noise once the terms are many.
    """
    return np.float32 if size >= 32 and count >= 4 * size else np.float64


def gram(values: Floats) -> Floats:
    """values·valuesᵀ. Unlike `@`, `np.dot` always releases the GIL, but it is slow on a few long lines."""
    return inner(values, values) if len(values) < 10 else np.asarray(np.dot(values, values.T), float)


def inner(left: Floats, right: Floats) -> Floats:
    """left·rightᵀ for arrays (k, n) and (p, n), returned in double precision."""
    if len(left) * len(right) > _SMALL or left.shape[1] < _RUN:
        return np.asarray(left @ right.T, float)
    return _inner(left, right)


@kernel
def _inner(left: Floats, right: Floats) -> Floats:
    out = np.zeros((len(left), len(right)))
    for start in range(0, left.shape[1], _RUN):
        for b in range(len(right)):
            two = np.ascontiguousarray(right[b, start : start + _RUN])  # no copy, but the loop can then use vectors
            for a in range(len(left)):
                one, total = np.ascontiguousarray(left[a, start : start + _RUN]), 0.0
                for i in range(len(one)):
                    total += one[i] * two[i]
                out[a, b] += total
    return out
