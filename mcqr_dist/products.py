"""Products with a few lines of many rows, on which BLAS spends most of its time packing."""

from typing import Any

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel, line_of

_RUN = 1024
_SMALL = 1200  # BLAS is faster for a sum with more entries. NumPy would also keep the GIL for one with up to 500.
_FEW_LINES = 8  # and for a matrix with more lines than this
_PANEL = 48  # lines of a triangular matrix that are multiplied at once


def gram_precision(size: int, count: int) -> type[np.floating[Any]]:
    """For a (size, size) sum of `count` outer products of standardised vectors.

    Single precision is twice as fast, and its rounding is lost in the sampling noise once the terms are many.
    """
    return np.float32 if count >= (4 * size if size >= 32 else 4 * _RUN) else np.float64


def gram(values: Floats) -> Floats:
    """values·valuesᵀ, in double precision."""
    if len(values) ** 2 > _SMALL:
        return np.asarray(np.dot(values, values.T), float)
    return _inner(values, values, True)


def inner(left: Floats, right: Floats) -> Floats:
    """left·rightᵀ for arrays (k, n) and (p, n), in double precision."""
    if len(left) * len(right) > _SMALL or left.shape[1] < _RUN:
        return np.asarray(left @ right.T, float)
    return _inner(left, right, False)


def less_product(values: Floats, matrix: Floats, z: Floats) -> Floats:
    """values - matrix·z, for arrays (k, n), (k, p) and (p, n)."""
    if len(matrix) > _FEW_LINES:
        return values - matrix @ z
    return _less_product(values, np.ascontiguousarray(matrix), z)


def whiten(matrix: Floats, z: Floats) -> tuple[Floats, Floats]:
    """matrix·z, for a square matrix, and the squared norm of each column. Overflow is left for the caller to see."""
    if len(matrix) <= 2 * _FEW_LINES:
        return _whiten(np.ascontiguousarray(matrix), z)
    white = np.empty(z.shape)
    with np.errstate(over="ignore", invalid="ignore"):
        for start in range(0, len(matrix), _PANEL):
            panel = matrix[start : start + _PANEL]
            used = 1 + np.flatnonzero(panel.any(axis=0)).max(initial=0)  # about half of a triangle
            np.matmul(panel[:, :used], z[:used], out=white[start : start + _PANEL])
        return white, np.einsum("ij,ij->j", white, white)


@kernel
def _whiten(matrix: Floats, z: Floats) -> tuple[Floats, Floats]:
    p, n = z.shape
    white, squares = np.empty((p, n)), np.zeros(n)
    for start in range(0, n, _RUN):
        for a in range(p):  # cleared only now, so that it is still in cache
            line = line_of(white, a, start, _RUN)
            for i in range(len(line)):
                line[i] = 0
        _subtract(white, -1.0, matrix, z, start)
        norms = squares[start:]
        for a in range(p):
            line = line_of(white, a, start, _RUN)
            for i in range(len(line)):
                norms[i] += line[i] * line[i]
    return white, squares


@kernel
def _inner(left: Floats, right: Floats, symmetric: bool) -> Floats:
    """Eight sums at a time share their loads. Lines past the last repeat it."""
    k, p = len(left), len(right)
    out = np.zeros((k + 1, p + 3))
    for start in range(0, left.shape[1], _RUN):
        for b in range(0, p, 4):
            r0, r1 = line_of(right, b, start, _RUN), line_of(right, min(b + 1, p - 1), start, _RUN)
            r2, r3 = line_of(right, min(b + 2, p - 1), start, _RUN), line_of(right, min(b + 3, p - 1), start, _RUN)
            for a in range(b * symmetric, k, 2):
                one, two = line_of(left, a, start, _RUN), line_of(left, min(a + 1, k - 1), start, _RUN)
                s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = left.dtype.type(0)
                for i in range(len(one)):
                    s0, s1, s2, s3 = s0 + one[i] * r0[i], s1 + one[i] * r1[i], s2 + one[i] * r2[i], s3 + one[i] * r3[i]
                    t0, t1, t2, t3 = t0 + two[i] * r0[i], t1 + two[i] * r1[i], t2 + two[i] * r2[i], t3 + two[i] * r3[i]
                for at, total in enumerate((s0, s1, s2, s3, t0, t1, t2, t3)):
                    out[a + at // 4, b + at % 4] += total
    sums = np.empty((k, p))
    for a in range(k):
        for b in range(p):
            sums[a, b] = out[b, a] if symmetric and b > a else out[a, b]
    return sums


@kernel
def _less_product(values: Floats, matrix: Floats, z: Floats) -> Floats:
    k, n = values.shape
    out = np.empty((k, n))
    for start in range(0, n, _RUN):
        for a in range(k):
            line, given = line_of(out, a, start, _RUN), line_of(values, a, start, _RUN)
            for i in range(len(line)):
                line[i] = given[i]
        _subtract(out, 1.0, matrix, z, start)
    return out


@kernel
def _subtract(out: Floats, sign: float, matrix: Floats, z: Floats, start: int) -> None:
    """Take sign·matrix·z from one run of `out`, four lines of z at a time."""
    p = len(z)
    for c in range(0, p, 4):
        c1, c2, c3 = min(c + 1, p - 1), min(c + 2, p - 1), min(c + 3, p - 1)
        z0, z1 = line_of(z, c, start, _RUN), line_of(z, c1, start, _RUN)
        z2, z3 = line_of(z, c2, start, _RUN), line_of(z, c3, start, _RUN)
        for a in range(len(out)):
            line, m0, m1 = line_of(out, a, start, _RUN), sign * matrix[a, c], sign * matrix[a, c1] * (c + 1 < p)
            m2, m3 = sign * matrix[a, c2] * (c + 2 < p), sign * matrix[a, c3] * (c + 3 < p)
            for i in range(len(line) if m0 or m1 or m2 or m3 else 0):
                line[i] -= m0 * z0[i] + m1 * z1[i] + m2 * z2[i] + m3 * z3[i]
