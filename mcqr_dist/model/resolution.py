"""What a column's own values say about it: where it lies, how far it spreads, and how it is tied."""

from typing import NamedTuple

import numpy as np

from mcqr_dist.arrays import Floats
from mcqr_dist.kernels import kernel

_EXACT, _LAST_DIGITS = 1e-9, 1e-13  # of the spread and of the median: residuals below these are floating-point error
# A point mass with this share of the rows ties as many pairs as rounding to 2·share residual scales does.
SCALES_PER_ATOM = 2.0


class Floors(NamedTuple):
    """What columns showed before absorbed effects were swept out of them, which hides their ties."""

    spreads: Floats  # (p,): the least for each covariate
    steps: Floats  # (d,): the least for each response
    free_share: float = 1.0  # of the rows' degrees of freedom, which the effects leave


class Marginals(NamedTuple):
    """One number for each column."""

    median: Floats
    spread: Floats  # the median distance from the median, among the rows that differ from it
    mode: Floats  # the value with the most weight
    share: Floats  # of the weight, at the mode
    runner_up: Floats  # the share of the next most common value
    distinct: Floats  # how many values

    @classmethod
    def of(cls, values: Floats, weights: Floats) -> Marginals:
        """For columns (k, n)."""
        if weights.min() == weights.max():  # sorting values is six times as fast as sorting their places
            return cls(*_summarise(np.sort(np.ascontiguousarray(values)), np.full(values.shape, 1 / len(weights))))
        order = np.argsort(values, axis=1)
        return cls(*_summarise(np.take_along_axis(values, order, 1), (weights / weights.sum())[order]))

    def about(self, columns: list[int], origin: Floats) -> Marginals:
        """Of these columns alone, with `origin` subtracted."""
        chosen = Marginals(*(values[columns] for values in self))
        return chosen._replace(median=chosen.median - origin, mode=chosen.mode - origin)


@kernel
def _summarise(ordered: Floats, weights: Floats) -> Floats:
    out, levels, mass = np.zeros((6, len(ordered))), np.empty(ordered.shape[1]), np.empty(ordered.shape[1])
    for j in range(len(ordered)):
        count = 0
        for i in range(ordered.shape[1]):
            if count == 0 or ordered[j, i] != levels[count - 1]:
                levels[count], mass[count] = ordered[j, i], 0.0
                count += 1
            mass[count - 1] += weights[j, i]
        middle, below = 0, mass[0]
        while below < 0.5 - 1e-12:
            middle += 1
            below += mass[middle]
        median = levels[middle]
        low, high, left = middle - 1, middle + 1, (1 - mass[middle]) / 2
        spread = abs(median) if median != 0 else 1.0  # stands for a constant column
        while left > 1e-12 and (low >= 0 or high < count):
            if high == count or (low >= 0 and median - levels[low] <= levels[high] - median):
                spread, left, low = median - levels[low], left - mass[low], low - 1
            else:
                spread, left, high = levels[high] - median, left - mass[high], high + 1
        mode, share, runner_up = 0.0, 0.0, 0.0
        for at in range(count):
            if mass[at] > share:
                mode, share, runner_up = levels[at], mass[at], share
            else:
                runner_up = max(runner_up, mass[at])
        out[0, j], out[1, j], out[2, j], out[3, j], out[4, j], out[5, j] = median, spread, mode, share, runner_up, count
    return out


class Resolution(NamedTuple):
    """How finely each response tells rows apart. Rounding, point masses and exact fits all leave tied residuals."""

    median: Floats
    spread: Floats
    step: Floats  # the spacing of a rounded response, or 0
    atom: Floats  # the most common value, or NaN if no value is tied

    @classmethod
    def of(cls, y: Floats, marks: Floats, weights: Floats, least_step: Floats | float = 0.0) -> Resolution:
        """For responses (d, n). `marks` tells rows with different covariates apart: mere copies of a row are no tie."""
        marginals = Marginals.of(y, weights)
        ties = [
            _ties(values, marks, weights) if count < len(values) else (0.0, np.nan)
            for values, count in zip(y, marginals.distinct, strict=True)
        ]
        step, atom = np.transpose(ties)
        return cls(marginals.median, marginals.spread, np.maximum(step, least_step), atom)

    @property
    def rounding_error(self) -> Floats:
        return _EXACT * self.spread + _LAST_DIGITS * np.abs(self.median)

    @property
    def least_scale(self) -> Floats:
        """Below this, a residual scale would reflect ties or rounding error and not noise."""
        return np.hypot(self.rounding_error, self.step / np.sqrt(12))

    def widths(self, scales: Floats, atom_shares: Floats) -> Floats:
        """The distance below which each response is not resolved, given the scale of its residuals."""
        return np.maximum(np.hypot(self.step, self.rounding_error), SCALES_PER_ATOM * atom_shares * scales)


def _ties(values: Floats, marks: Floats, weights: Floats) -> tuple[float, float]:
    """The typical gap between a tied value and its neighbour, and the most common tied value."""
    order = np.argsort(values)
    levels, firsts = np.unique(values[order], return_index=True)
    if len(levels) == 1:
        return 0.0, levels[0]
    mass = np.add.reduceat(weights[order], firsts)
    tied = np.maximum.reduceat(marks[order], firsts) - np.minimum.reduceat(marks[order], firsts) > 1e-9

    gaps = np.diff(levels / 2) * 2
    nearest = np.minimum(np.r_[np.inf, gaps], np.r_[gaps, np.inf])
    counted = np.where(mass > mass.sum() / 2, 0, mass)  # one dominant value is a point mass, not a lattice
    step = np.quantile(nearest * tied, np.linspace(0.25, 0.75, 51), weights=counted, method="inverted_cdf").mean()
    tied &= np.diff(firsts, append=len(values)) > 2  # two rows are no point mass, however heavy
    return float(step), levels[np.argmax(mass * tied)] if tied.any() else np.nan
