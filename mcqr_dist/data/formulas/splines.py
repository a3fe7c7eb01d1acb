"""The bases behind bs and cr, and the knots that they learn from a whole table."""

import numpy as np

from mcqr_dist.arrays import Floats

_DISTINCT_VALUES = 2**18  # a tally is exact up to this many


class ValueCounts:
    """How often each value occurs, in bounded memory.

    Values lose the fewest trailing bits that leave `_DISTINCT_VALUES` different ones. That number depends only on
    the set of values, so neither the order of the rows nor their batches change the result.
    """

    def __init__(self) -> None:
        self.values, self.counts = np.empty(0), np.empty(0)
        self.low, self.high = np.inf, -np.inf
        self._mask = -1
        self._waiting: list[Floats] = []

    def add(self, values: Floats) -> None:
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self._waiting.append(values)
        if sum(map(len, self._waiting)) > _DISTINCT_VALUES:
            self._merge()

    def knots(self, count: int) -> list[float]:
        """The extremes, and knots between them at evenly spaced quantiles of the rows, as in R's bs and ns.

        If ties would leave no value between two knots, the quantiles are those of the different values instead.
        """
        self._merge()
        for counts in (self.counts, np.ones(len(self.values))):
            ends = np.cumsum(counts)
            ranks = np.linspace(0, ends[-1] - 1, count)
            below, above = (self.values[np.searchsorted(ends, near(ranks), "right")] for near in (np.floor, np.ceil))
            knots = below + (above - below) * (ranks % 1)
            if np.diff(np.searchsorted(self.values, knots, "right")).all():
                break
        return [float(self.low), *knots[1:-1].tolist(), float(self.high)]

    def distinct(self) -> int:
        self._merge()
        return len(self.values)

    def _merge(self) -> None:
        values = np.concatenate([self.values, *self._waiting])
        counts = np.concatenate([self.counts, np.ones(len(values) - len(self.counts))])
        order = np.argsort(values)
        values, counts, self._waiting = values[order], counts[order], []
        while True:
            values = (values.view(np.int64) & self._mask).view(float) + 0.0  # adding zero turns -0 into 0
            starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
            values, counts = values[starts], np.add.reduceat(counts, starts)
            if len(values) <= _DISTINCT_VALUES:
                break
            self._mask <<= 1
        self.values, self.counts = values, counts


def spline_basis(kind: str, knots: Floats, df: int, x: Floats) -> Floats:
    """The columns (df, n) of a spline that is zero at the first knot and straight beyond the outer ones.

    For "bs" they are the B-splines after the first, of the degree that `df` leaves. For "cr" each is the natural
    cubic spline that is 1 at one knot and 0 at the others, so that its coefficient is the curve's height there.
    """
    from scipy.interpolate import BSpline, CubicSpline

    heights = np.eye(df + 1)[:, 1:]
    if kind == "bs":
        degree = df + 2 - len(knots)
        spline = BSpline(np.pad(knots, degree, "edge"), heights, degree)
    else:
        spline = CubicSpline(knots, heights, bc_type="natural")
    inside = np.clip(x, knots[0], knots[-1])
    basis = spline(inside)
    beyond = np.flatnonzero(x != inside)
    basis[beyond] += spline(inside[beyond], 1) * (x - inside)[beyond, None]
    return basis.T
