"""The pass of the shared-price stage."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.execution.partitions import add_all
from mcqr_dist.kernels import kernel
from mcqr_dist.passes.frame import Residuals
from mcqr_dist.passes.terms import Term
from mcqr_dist.products import inner
from mcqr_dist.transport.curvature import Curvature, curvature
from mcqr_dist.transport.shared import Coupling, assign
from mcqr_dist.transport.sums import Tally, tally

_SLAB_ROWS = 2**15
_SLAB_CELLS = 2**23  # bounds a slab's coupling even if every row is shared among all points


class Band(NamedTuple):
    """How close another point's score must come for a row to share its mass."""

    width: float  # for a typical row; it grows with the row's pilot residual, or heavy tails starve the outer cells
    floor: float = 0.0  # for every row, to smooth over rounded responses
    rare: float = 0.0  # times the leverage of a row far out in x, whose kinks no other row fills in

    def is_close_to(self, narrower: "Band") -> bool:
        return self.width + self.floor < 2 * (narrower.width + narrower.floor)


@kernel
def _place(
    pilot: Floats, moves: Floats, squares: Floats, weights: Floats, far: float, width: float, floor: float, rare: float
) -> Floats:
    """Turn `moves` (k, n) into the residuals that they leave, and return each row's band."""
    k, n = moves.shape
    bands, growth = np.zeros(n), width / (2 * np.sqrt(k))
    for a in range(k):
        for i in range(n):
            bands[i] += pilot[a, i] * pilot[a, i]
            moves[a, i] = pilot[a, i] - moves[a, i]
    for i in range(n):
        bands[i] = growth * np.sqrt(bands[i]) + width / 2 + floor + rare * weights[i] * max(squares[i] - far, 0.0)
    return bands


class PriceSums(NamedTuple):
    value: float  # the smoothed dual objective, less the mean price
    slack: float  # the coupling's duality gap
    gain: float  # the coupling's mean of u·r, with far residuals at their true size
    moment: Floats  # (k, p): UᵀπZ
    variance: float  # of the rows' reference points, which a wide band draws towards the centre
    mass: Floats  # (m,)
    curvature: Curvature


@dataclass(frozen=True)
class PriceQuery:
    """Assign every row under these slopes (k, p) and prices (m,)."""

    term: Term
    slopes: Floats
    prices: Floats
    band: Band

    def __call__(self, rows: Residuals) -> PriceSums:
        width = max(self.term.size, self.term.dim**2)  # a row's shares, or the scatter of its points
        return add_all(*(self._sums(slab) for slab in slabs(rows, width)))

    def couple(self, rows: Residuals) -> tuple[Coupling, Tally, Floats]:
        """The rows' coupling, its tally, and their bands."""
        pilot, points, residuals = rows.y[self.term.columns], self.term.points, self.slopes @ rows.z
        bands = _place(pilot, residuals, rows.squares, rows.weights, 10.0 * len(rows.z), *self.band)
        coupling = assign(residuals, bands, points, self.prices)
        return coupling, tally(coupling, residuals, bands, rows.weights, points, self.prices), bands

    def _sums(self, rows: Residuals) -> PriceSums:
        coupling, sums, bands = self.couple(rows)
        bend = curvature(coupling, bands, rows.weights, rows.z, self.term.points)
        gain, moment = sums.gain + clipped_gain(sums.weighted, rows, self.term), inner(sums.weighted, rows.z)
        return PriceSums(sums.value, sums.slack, gain, moment, sums.squares / self.term.dim, sums.mass, bend)


def clipped_gain(weighted: Floats, rows: Residuals, term: Term) -> float:
    """The part of Σ w u·r that clipping hides, given each row's weighted reference point (k, n)."""
    if not rows.stretch.any():
        return 0.0
    far = np.flatnonzero(rows.stretch)
    return float(np.sum(weighted[:, far] * rows.y[term.columns, far] * rows.stretch[far]))


def slabs(rows: Residuals, width: int) -> Iterator[Residuals]:
    """The rows in runs short enough to stay in cache and to hold `width` numbers each."""
    size = min(_SLAB_ROWS, _SLAB_CELLS // width)
    if len(rows) <= size:
        yield rows
    else:
        yield from (rows[start : start + size] for start in range(0, len(rows), size))
