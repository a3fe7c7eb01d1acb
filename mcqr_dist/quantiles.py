"""A summary of each response's distribution that partitions can add up."""

from dataclasses import dataclass

import numpy as np

from mcqr_dist.arrays import Floats

_POINTS = 4096  # a share of the rows is then right to about 0.0002


@dataclass(frozen=True)
class Quantiles:
    """Weighted values (d, m) that stand for the rows: the rows themselves if they are few."""

    values: Floats
    weights: Floats  # (m,)

    @classmethod
    def of(cls, values: Floats, weights: Floats | None, *, runs: bool = False) -> Quantiles:
        n = values.shape[1]
        if n <= _POINTS:
            return cls(np.ascontiguousarray(values), np.ones(n) if weights is None else weights)
        levels = (np.arange(_POINTS) + 0.5) / _POINTS
        if weights is None:
            return cls(
                np.array([np.sort(line)[(levels * n).astype(int)] for line in values]), np.full(_POINTS, n / _POINTS)
            )
        chosen = [quantile(line, weights, levels, runs=runs) for line in values]
        return cls(np.array(chosen), np.full(_POINTS, weights.sum() / _POINTS))

    def __add__(self, other: Quantiles) -> Quantiles:
        values, weights = np.hstack([self.values, other.values]), np.append(self.weights, other.weights)
        both = Quantiles(values, weights)
        return both if len(weights) <= 8 * _POINTS else both.condensed()

    def condensed(self) -> Quantiles:
        return Quantiles.of(self.values, self.weights, runs=True)


def quantile(values: Floats, weights: Floats, levels: Floats | float, *, runs: bool = False) -> Floats:
    """The least values at which the weight reaches these shares. NumPy's own takes five times as long on 100 rows.

    `runs` says that the values lie in a few sorted runs, which need only be merged.
    """
    order = values.argsort(stable=runs)
    below = weights[order].cumsum()
    return values[order[below.searchsorted(levels * below[-1])]]
