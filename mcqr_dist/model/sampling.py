"""The sample on which a fit does most of its iterating.

An even one comes with the first pass. If the covariates have rare or far rows that it misses, a second pass draws one
that favours rows of high leverage.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from mcqr_dist.arrays import Floats, Integers
from mcqr_dist.data.rows import Rows
from mcqr_dist.execution.partitions import Partitions
from mcqr_dist.execution.passes import in_slabs
from mcqr_dist.model.design import Columns, Moments, centred, content_hashes, ridged_whitener, viewed
from mcqr_dist.products import gram, whiten

_PILOT_ROWS, _ROWS_PER_COVARIATE = 4096, 30
_ROWS_PER_ROOT, _SAMPLE_CELLS = 16, 2**22  # with 16·√n rows in the sample, one correction usually leaves little enough
_HELD_ROWS = 40_000  # the driver holds an eighth of the rows up to this many, or as many as the pilot needs
# Of many millions, one row in so many is refined on and held, up to a limit. One correction and three passes of
# Newton's method then usually do.
_REFINED_ONE_IN, _HELD_ONE_IN, _MOST_ROWS = 128, 32, 2**18
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # its multiples are evenly spread, also along any period of the rows
# An even sample must have this share of the rows' scatter in every direction, and no row with more than this leverage,
# or than this many times the mean.
_LEAST_SHARE, _MOST_LEVERAGE, _MOST_OVER_MEAN = 0.5, 0.02, 2.5
_DIRECTIONS = 16  # random ones, which give a leverage to within a third
_HASHES = 4096


class SampleSizes(NamedTuple):
    pilot: int  # on which it is found
    refined: int  # on which it is refined, so that one correction is enough
    held: int

    @classmethod
    def of(cls, n_rows: int, p: int, d: int) -> SampleSizes:
        few = max(_PILOT_ROWS, _ROWS_PER_COVARIATE * p)
        room, by_root = _SAMPLE_CELLS // (p + d), int(_ROWS_PER_ROOT * np.sqrt(n_rows))
        refined = max(few, min(by_root, room), min(n_rows // _REFINED_ONE_IN, _MOST_ROWS, room))
        held = max(refined, min(n_rows // 8, _HELD_ROWS), min(n_rows // _HELD_ONE_IN, _MOST_ROWS, room))
        return cls(few, refined, held if n_rows > 2 * held else n_rows)


def even_sample(share: float, rows: Rows) -> Columns:
    """The rows' part of a sample of this share, with z = x. Every row is taken to have the usual leverage."""
    columns = viewed(1.0, rows)
    if share < 1:
        columns = columns.where(rows.index.astype(np.uint64) * _GOLDEN < np.uint64(share * 2**64))
    return replace(columns, squares=np.full(len(columns), float(len(columns.z))))


def samples(even: Columns, rows: Partitions[Rows], moments: Moments, seed: int) -> tuple[Columns, Columns, Columns]:
    """One of each of the `SampleSizes`, as data sets of their own, with z = x."""
    sizes = SampleSizes.of(moments.n_rows, len(even.z), len(even.y))
    if len(even) == moments.n_rows <= 2 * sizes.pilot:
        return (held := even.normalised()), held, held
    whitener = ridged_whitener(moments.x_scatter / moments.weight)
    if 2 * len(even) > sizes.held and 2 * moments.weight**2 > moments.squared_weight * moments.n_rows:
        pilot = (held := even.normalised()).thinned(sizes.pilot, seed)
        if _represents(pilot, moments, whitener):
            return pilot, held.thinned(sizes.refined, seed), held
    if (p := len(whitener)) > _DIRECTIONS:
        whitener = np.random.default_rng(p).standard_normal((_DIRECTIONS, p)) @ whitener / np.sqrt(_DIRECTIONS)
    held = rows.total(partial(_by_leverage, moments, whitener, sizes.held, seed)).normalised()
    return held.thinned(sizes.pilot, seed), held.thinned(sizes.refined, seed), held


def _represents(sample: Columns, moments: Moments, whitener: Floats) -> bool:
    if (p := len(whitener)) == 0:
        return True
    white, squares = whiten(whitener, sample.z - moments.x_mean[:, None])
    if np.max(sample.weights * (1 + squares)) > max(_MOST_LEVERAGE, _MOST_OVER_MEAN * (1 + p) / len(sample)):
        return False
    whole = whitener @ (moments.x_scatter / moments.weight) @ whitener.T
    spare = gram(white * np.sqrt(sample.weights)) - _LEAST_SHARE * whole + 1e-3 * np.eye(p)
    return not lapack.dpotrf(spare)[1]


def _by_leverage(moments: Moments, sketch: Floats, size: int, seed: int, rows: Rows) -> Columns:
    """‖sketch·(x - mean)‖² is about the squared Mahalanobis distance, whatever the rank."""

    def draw(slab: Columns) -> Columns:
        white = sketch @ centred(slab.z.T, moments.x_mean)
        slab = replace(slab, squares=np.einsum("ij,ij->j", white, white))
        return slab if size == moments.n_rows else slab.sample(size, seed)

    return in_slabs(draw, viewed(moments.weight, rows), 32 * sketch.shape[1])


@dataclass(frozen=True)
class Distinct:
    """Counts a group's copies of a row once, from the smallest hashes: exactly up to 4,096, and to 2% beyond."""

    smallest: Integers

    @classmethod
    def of(cls, rows: Rows) -> Distinct | None:
        return None if rows.groups is None else cls._among(content_hashes(rows, rows.groups))

    @classmethod
    def _among(cls, hashes: Integers) -> Distinct:
        hashes = np.sort(hashes)
        return cls(np.append(hashes[:1], hashes[1:][hashes[1:] != hashes[:-1]][: _HASHES - 1]))

    def __add__(self, other: Distinct) -> Distinct:
        return self._among(np.append(self.smallest, other.smallest))

    def count(self) -> float:
        if len(self.smallest) < _HASHES:
            return len(self.smallest)
        return (_HASHES - 1) * 2.0**64 / float(self.smallest[-1])
