"""The pass of the shared-price stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.terms import Term
from mcqr_dist.transport import shared

_SLAB_ROWS = 2**15
_SLAB_CELLS = 2**23  # bounds a slab's coupling even if every row is shared among all points


class Band(NamedTuple):
    """How close another point's score must come for a row to share its mass."""

    width: float  # for a typical row; it grows with the row's pilot residual, or heavy tails starve the outer cells
    floor: float = 0.0  # for every row, to smooth over rounded responses
    rare: float = 0.0  # times the leverage of a row far out in x, whose kinks no other row fills in

    def is_close_to(self, narrower: "Band") -> bool:
        return self.width + self.floor < 2 * (narrower.width + narrower.floor)

    def of(self, pilot: Floats, rows: Residuals) -> Floats:
        bands = np.sqrt(np.einsum("ij,ij->j", pilot, pilot))
        bands *= self.width / (2 * np.sqrt(len(pilot)))
        bands += self.width / 2 + self.floor
        if len(far := np.flatnonzero(rows.squares > 10 * len(rows.z))):
            bands[far] += self.rare * rows.weights[far] * (rows.squares[far] - 10 * len(rows.z))
        return bands


class PriceSums(NamedTuple):
    value: float  # the smoothed dual objective, less the mean price
    slack: float  # the coupling's duality gap
    gain: float  # the coupling's mean of u·r, with far residuals at their true size
    moment: Floats  # (k, p): UᵀπZ
    variance: float  # of the rows' reference points, which a wide band draws towards the centre
    mass: Floats  # (m,)
    curvature: shared.Curvature


@dataclass(frozen=True)
class PriceQuery:
    """Assign every row under these slopes (k, p) and prices (m,)."""

    term: Term
    slopes: Floats
    prices: Floats
    band: Band
    effort: float = np.inf

    def __call__(self, rows: Residuals) -> PriceSums:
        return add_all(*(self._sums(slab) for slab in slabs(rows, self.term.size)))

    def couple(self, rows: Residuals) -> tuple[shared.Coupling, shared.Tally, Floats, Floats]:
        """The rows' coupling, its tally, and their residuals and bands."""
        pilot, points = rows.y[self.term.columns], self.term.points
        residuals, bands = np.subtract(pilot, self.slopes @ rows.z, order="C"), self.band.of(pilot, rows)
        coupling = shared.assign(residuals, bands, points, self.prices)
        return (coupling, shared.tally(coupling, residuals, bands, rows.weights, points, self.prices), residuals, bands)

    def _sums(self, rows: Residuals) -> PriceSums:
        coupling, tally, residuals, bands = self.couple(rows)
        weighted = tally.matched * rows.weights
        curvature = shared.curvature(coupling, rows.weights / bands, rows.z, self.term.points, self.effort)
        gain = float(np.vdot(weighted, residuals)) + clipped_gain(weighted, rows, self.term)
        variance = float(np.vdot(weighted, tally.matched)) / len(weighted)
        return PriceSums(tally.value, tally.slack, gain, weighted @ rows.z.T, variance, tally.mass, curvature)


def clipped_gain(weighted: Floats, rows: Residuals, term: Term) -> float:
    """The part of Σ w u·r that clipping hides, given each row's weighted reference point (k, n)."""
    far = np.flatnonzero(rows.stretch)
    return float(np.sum(weighted[:, far] * rows.y[term.columns, far] * rows.stretch[far]))


def slabs(rows: Residuals, width: int) -> Iterator[Residuals]:
    """The rows in runs short enough to stay in cache and to hold `width` numbers each."""
    size = min(_SLAB_ROWS, _SLAB_CELLS // width)
    if len(rows) <= size:
        yield rows
    else:
        yield from (rows[start : start + size] for start in range(0, len(rows), size))
